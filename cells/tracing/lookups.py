"""Looks rows of a table of weights up by an index that each row of the batch has."""

from __future__ import annotations

import math

from rnnl.cells.compiler.unrolling import concatenated
from rnnl.cells.operations import Op
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.integers import index_check
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import place_in_step
from rnnl.cells.tracing.weights import Weights


def looked_up(table: Traced, index: Traced, counts_from_end: bool = True) -> Rows:
    """``table[index]``. The kernels take the nearest row for a bad index, and the call then raises."""
    tracer = table.tracer
    if not isinstance(table, Weights) or not isinstance(index, Rows) or not table.ndim:
        tracer.refuse("indexing by an array", "index weights by a value of the rows, or use np.take_along_axis")
    if index.dtype.kind == "b":
        tracer.refuse("indexing by truth values", "use np.where")
    if index.dtype.kind not in "iu":
        tracer.reject(f"an index of type {index.dtype}, which is no integer")
    count, width = table.dims[0], math.prod(table.dims[1:])
    indices = index.flat()
    lowest = -count if counts_from_end else 0
    if check := index_check(indices, lowest, count, tracer.place or place_in_step()):
        tracer.range_checks.append(check)
    indices = (indices < 0).where(indices + count, indices)
    window = table.as_it_is().reshaped((count, width)).as_matrix()
    rows = []
    for (position,) in tracer.indices([indices.width]):
        one = indices if indices.width == 1 else tracer.builder.add(Op.slice, [indices], 1, position)
        rows.append(tracer.builder.add(Op.take, [one.widened(width)], width, window))
    assert index.row_axis is not None
    return Rows.of(tracer, concatenated(rows), (*index.dims, *table.dims[1:]), index.row_axis, table.dtype)
