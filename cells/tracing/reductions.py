"""NumPy's functions that go along an axis of a traced array: sums, extremes and where they are, running sums."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rnnl.cells.graph import Term, total
from rnnl.cells.operations import Op
from rnnl.cells.tracing import algebra
from rnnl.cells.tracing.algebra import ALL, elementwise, retyped
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.lookups import last_position, positions
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import Tracer
from rnnl.cells.tracing.ufuncs import truth
from rnnl.cells.tracing.weights import Weights

_RADIX = 4  # each pass of a running sum adds so many lines
_FEWEST_PASSES = 3  # a first, a middle and a last one, which are all the kernels that any length needs


def _axes(a: Traced, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def _refuse_batch(a: Traced, axes: Collection[int]) -> None:
    if a.row_axis in axes:
        name = a.tracer.operation.removeprefix("ops.") or "reduction"
        what = f"{'an' if name.startswith('a') else 'a'} {name} over the batch's axis, which mixes rows,"
        a.tracer.refuse(what, "work along the last axes, as axis=-1 does")


def _reduce(op: Op, tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis)
    _refuse_batch(a, axes)
    are_last = sorted(axes) == list(range(a.ndim - len(axes), a.ndim))
    if len(axes) > 1 and (op is Op.max or (are_last and isinstance(a, Rows))):  # at once, so that ties count evenly
        order = [*(number for number in range(a.ndim) if number not in axes), *sorted(axes)]
        moved, kept = a.permuted(order), a.ndim - len(axes)
        dims = (*moved.dims[:kept], *[1] * (len(axes) - 1), math.prod(moved.dims[kept:]))
        a = algebra.reduced(moved.reshaped(dims, moved.row_axis), op, a.ndim - 1).permuted(np.argsort(order).tolist())
    else:
        for number in axes:
            a = algebra.reduced(a, op, number)
    return a if keepdims else a.picked(tuple(0 if number in axes else ALL for number in range(a.ndim)))


def _min(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    largest = _reduce(Op.max, tracer, elementwise(tracer, Op.negative, a, dtype="f4"), axis, keepdims=keepdims)
    return elementwise(tracer, Op.negative, largest, dtype=a.dtype)


def _mean(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False, ddof: float = 0) -> Any:
    count = math.prod(a.dims[number] for number in _axes(a, axis))
    a = retyped(a, "f4") if a.dtype.kind in "biu" else a
    return _reduce(Op.sum, tracer, a, axis, keepdims=keepdims) * (1 / (count - ddof) if count > ddof else math.inf)


def _var(tracer: Tracer, a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    centred = a - _mean(tracer, a, axis, keepdims=True)
    return _mean(tracer, centred * centred, axis, keepdims=keepdims, ddof=ddof)


def _std(tracer: Tracer, a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_var(tracer, a, axis, ddof=ddof, keepdims=keepdims))


def _norm(tracer: Tracer, x: Traced, *, axis: int, keepdims: bool = False) -> Any:
    return np.sqrt(_reduce(Op.sum, tracer, x * x, operator.index(axis), keepdims=keepdims))


def _any(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduce(Op.max, tracer, truth(tracer, a), axis, keepdims=keepdims)


def _all(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~_any(tracer, ~truth(tracer, a), axis, keepdims=keepdims)


def _count_nonzero(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduce(Op.sum, tracer, truth(tracer, a), axis, keepdims=keepdims)


def _with_one_axis(a: Traced, axis: Any) -> tuple[Traced, int]:
    """The array and its axis, which is not the batch's. For None, NumPy takes all the elements in a row."""
    number = 0 if axis is None else normalize_axis_index(operator.index(axis), a.ndim)
    _refuse_batch(a, range(a.ndim) if axis is None else [number])
    return a.reshaped((math.prod(a.dims),), None) if axis is None else a, number


def _argmax(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The first place of the largest element. NaN is the largest, as in NumPy."""
    if axis is None and keepdims:
        return _argmax(tracer, a).expanded((1,) * a.ndim)
    a, axis = _with_one_axis(a, axis)
    attains = (a == algebra.reduced(a, Op.max, axis)) | (a != a)
    last = last_position(tracer, a.dims[axis])
    distances = last - positions(tracer, a.dims[axis])[(ALL, *[None] * (a.ndim - axis - 1))]
    return last - np.where(attains, distances, 0).max(axis, keepdims=keepdims)


def _argmin(tracer: Tracer, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _argmax(tracer, elementwise(tracer, Op.negative, a, dtype="f4"), axis, keepdims=keepdims)


def _cumsum(tracer: Tracer, a: Traced, axis: Any = None) -> Traced:
    a, axis = _with_one_axis(a, axis)
    dtype = algebra.checked_type_of_sum(a, axis)
    length = a.dims[axis]
    others = [other for other in range(a.ndim) if other != axis]
    if isinstance(a, Weights):
        target = tracer.derive(a.dims)
        order = [*others, axis]
        a.permuted(order).written_to(target.with_axes(order), lambda term: _running_sum(term, length, False))
        return Weights(tracer, target, dtype)
    order = [axis, *others]
    moved = a.permuted(order)
    assert moved.row_axis is not None
    term = _running_sum(algebra.flat(moved), length, tracer.has_constants)
    return Rows.of(tracer, term, moved.dims, moved.row_axis, dtype).permuted(np.argsort(order).tolist())


def _running_sum(term: Term, lines: int, may_vary: bool) -> Term:
    """The sum of each line and all before it. Each pass adds earlier lines, from further back than the last did.

    Where the number of lines may vary from call to call, padding gives all the passes the same terms whatever it is.
    """
    passes = _FEWEST_PASSES if may_vary else 0
    while _RADIX**passes < lines:
        passes += 1
    padded = max(lines, (_RADIX - 1) * _RADIX ** (passes - 1)) + 1 if may_vary else lines
    line = term.width // lines

    def shifted(value: Term, distance: int, count: int) -> Term:
        is_same = distance == 0 and value.width == count * line
        return value if is_same else value.builder.add(Op.shift, [value], count * line, -distance * line)

    for step in (_RADIX**number for number in range(passes)):
        term = total([shifted(term, distance, padded) for distance in range(0, min(padded, _RADIX * step), step)])
    return shifted(term, 0, lines)


REDUCTIONS: dict[str, Callable[..., Any]] = {  # of the tracer, and then NumPy's arguments
    "sum": partial(_reduce, Op.sum),
    "max": partial(_reduce, Op.max),
    "amax": partial(_reduce, Op.max),
    "min": _min,
    "amin": _min,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "norm": _norm,
    "any": _any,
    "all": _all,
    "count_nonzero": _count_nonzero,
    "argmax": _argmax,
    "argmin": _argmin,
    "cumsum": _cumsum,
}
