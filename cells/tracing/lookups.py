"""Picks by an index that each row of the batch has: rows of a table of weights, or elements of any array."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rnnl.cells.compiler.unrolling import concatenated
from rnnl.cells.operations import Op
from rnnl.cells.tracing.algebra import ALL, elementwise, flat, lifted, reduced, retyped
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.integers import POSITIONS, index_check
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import Tracer, place_in_step
from rnnl.cells.tracing.weights import Weights


def positions(tracer: Tracer, count: int) -> Traced:
    """``np.arange(count)``."""
    if count not in tracer.positions:
        tracer.positions[count] = tracer.capture(np.arange(count, dtype=np.float32), POSITIONS)
    return Weights(tracer, tracer.positions[count], "i8")


def last_position(tracer: Tracer, count: int) -> Traced:
    """``count - 1``, which the kernels read at run time, so that they serve every count."""
    return Weights.computed(tracer, (), "i8", Op.number, (), ("last position", count - 1.0))


def from_start(index: Traced, count: int, counts_from_end: bool = True) -> Traced:
    """An index into ``count`` places, counted from the first. It adds the test that the index is in bounds."""
    tracer = index.tracer
    if index.dtype.kind == "b":
        tracer.refuse("indexing by truth values", "use np.where")
    if index.dtype.kind not in "iu":
        tracer.reject(f"an index of type {index.dtype}, which is no integer")
    if check := index_check(flat(index), -count * counts_from_end, count, tracer.place or place_in_step()):
        tracer.range_checks.append(check)
    return elementwise(tracer, Op.where, index < 0, retyped(index, "f4") + float(count), index, dtype="f4")


def looked_up(table: Traced, index: Traced, counts_from_end: bool = True) -> Rows:
    """``table[index]``. The kernels take the nearest row for a bad index, and the call then raises."""
    tracer = table.tracer
    if not isinstance(table, Weights) or not isinstance(index, Rows) or not table.ndim:
        tracer.refuse("indexing by an array", "index weights by a value of the rows, or use np.take_along_axis")
    return rows_at(table, from_start(index, table.dims[0], counts_from_end))


def rows_at(table: Weights, index: Traced) -> Rows:
    """``table[index]``, for an index that counts from the first row, with no test of it."""
    tracer, indices = table.tracer, flat(index)
    count, width = table.dims[0], math.prod(table.dims[1:])
    window = table.as_it_is().reshaped((count, width)).as_matrix()
    rows = []
    for (position,) in tracer.indices([indices.width]):
        one = indices if indices.width == 1 else tracer.builder.add(Op.slice, [indices], 1, position)
        rows.append(tracer.builder.add(Op.take, [one.widened(width)], width, window))
    assert index.row_axis is not None
    return Rows.of(tracer, concatenated(rows), (*index.dims, *table.dims[1:]), index.row_axis, table.dtype)


def taken(tracer: Tracer, a: Any, indices: Any, axis: int | None = None) -> Traced:
    """``np.take``."""
    if axis is None:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if not isinstance(indices, Traced):
        return retyped(a[(*[ALL] * axis, np.asarray(indices).tolist())], a.dtype)
    rows = looked_up(np.moveaxis(a, axis, 0), indices)
    own, others = range(indices.ndim), range(indices.ndim, rows.ndim)
    return rows.permuted([*others[:axis], *own, *others[axis:]])


def along_axis(tracer: Tracer, arr: Any, indices: Any, axis: int = -1, *, counts_from_end: bool = True) -> Traced:
    """``np.take_along_axis``. Each index is compared with all the positions, and the one that matches is summed."""
    array, index = lifted(tracer, arr), lifted(tracer, indices)
    if axis is None:
        tracer.refuse("np.take_along_axis with axis=None", "give the axis")
    if array.ndim != index.ndim:
        tracer.reject(f"indices of shape {index.shape} for an array of shape {array.shape}, whose axes differ")
    axis = normalize_axis_index(axis, array.ndim)
    if axis == array.row_axis:
        tracer.mixes_rows("indexing the batch's axis")
    if axis == index.row_axis == 0 and isinstance(array, Weights) and math.prod(index.dims) == 1:
        return looked_up(array, index.reshaped((1,), 0), counts_from_end)
    count, before = array.dims[axis], [ALL] * axis
    places = positions(tracer, count)[(ALL, *[None] * (array.ndim - axis - 1))]
    matches = from_start(index, count, counts_from_end)[(*before, ALL, None)] == places
    chosen = elementwise(tracer, Op.where, matches, array[(*before, None)], 0, dtype="f4")
    return retyped(reduced(chosen, Op.sum, axis + 1)[(*before, ALL, 0)], array.dtype)


LOOKUPS: dict[str, Callable[..., Any]] = {"take": taken, "take_along_axis": along_axis}
