"""NumPy's functions and methods on traced arrays. Each takes what its namesake does, or the call is refused."""

from __future__ import annotations

import inspect
import math
import operator
import string
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from rnnl.cells.tracing import algebra
from rnnl.cells.tracing.algebra import ALL, elementwise, lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import Recording
from rnnl.cells.tracing.ufuncs import UFUNCS, truth
from rnnl.cells.tracing.weights import Weights

F = TypeVar("F", bound=Callable[..., Any])

_ADVICE = "write it with the operations in the manual's table, or compute it outside and pass it in with x"
_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # of the recording, and then the arguments
_METHODS = "astype clip copy dot flatten max mean min ravel repeat squeeze std sum swapaxes var".split()  # noqa: SIM905
_REDUCTIONS = ("sum", "mean", "max", "amax", "min", "amin", "var", "std", "norm")
_DEFAULTS = {"dtype": None, "out": None, "order": "C", "where": True}  # of NumPy's keywords
_REDUCERS = {"add": "sum", "maximum": "max", "minimum": "min"}
_signature = cache(inspect.signature)


def _implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def call(recording: Recording, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if name not in _FUNCTIONS:
        recording.refuse(f"np.{name}", _ADVICE)
    keywords = _without_defaults(keywords)
    if name in (*_REDUCTIONS, "concatenate", "einsum") and (dtype := _real_type(keywords)):
        return _astype(recording, call(recording, name, args, keywords), dtype)
    try:
        _signature(_FUNCTIONS[name]).bind(recording, *args, **keywords)
    except TypeError as error:
        recording.refuse(f"np.{name} with these arguments ({error})", "give the operands, and an axis if it takes one")
    if args and isinstance(args[0], Traced) and name not in ("shape", "ndim"):
        lifted(recording, args[0])  # which refuses one that is empty or stale
    if name in (*_REDUCTIONS, "dot"):
        return _unaliased(partial(_FUNCTIONS[name], recording, **keywords), args)
    return _FUNCTIONS[name](recording, *args, **keywords)


def _without_defaults(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if _DEFAULTS.get(name, ...) is not value}


def _real_type(keywords: dict[str, Any]) -> Any:
    """Takes out a ``dtype`` that asks for no other arithmetic than that of the kernels."""
    return np.dtype(keywords.pop("dtype")).name if np.dtype(keywords.get("dtype", int)).char in "fd" else None


def _unaliased(function: Callable[..., Traced], args: Sequence[Any]) -> Traced:
    """For a function that gives a new array, which the step may then change in place, as it may the arguments."""
    result = function(*[arg.as_it_is() if isinstance(arg, Weights) else arg for arg in args])
    if isinstance(result, Weights):
        result.is_temporary = True
    return result


def call_ufunc(recording: Recording, ufunc: np.ufunc, how: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name, targets = ufunc.__name__, keywords.pop("out", ())
    if how == "reduce" and name in _REDUCERS and not targets:
        return call(recording, _REDUCERS[name], inputs, {"axis": 0, **keywords})
    keywords = _without_defaults(keywords)
    if dtype := _real_type(keywords):
        inputs = [_astype(recording, it, dtype) if isinstance(it, Traced) else it for it in inputs]
    if how != "__call__" or keywords or name not in (*UFUNCS, "matmul"):
        what = name if how == "__call__" else f"{name}.{how}"
        recording.refuse(f"np.{what}" + (f" with {', '.join(keywords)}" if keywords else ""), _ADVICE)
    result = _unaliased(partial(_matmul if name == "matmul" else UFUNCS[name], recording), inputs)
    if targets and not isinstance(targets[0], Traced):
        recording.refuse(f"np.{name} into an array from outside", "write a = a + b, and carry values in the state")
    return assign(targets[0], result) if targets else result


def method(value: Traced, name: str) -> Any:
    def bound(*args: Any, **keywords: Any) -> Any:
        if name in ("reshape", "transpose"):  # which take a tuple, or its entries
            args = (args,) if len(args) > 1 else args
        elif name not in _METHODS:
            value.recording.refuse(f"ndarray.{name}", _ADVICE)
        return call(value.recording, name, (value, *args), keywords)

    if name == "mT":
        return np.swapaxes(value, -1, -2)
    return bound if callable(getattr(np.ndarray, name)) else bound()


def getitem(value: Traced, key: Any) -> Traced:
    recording, entries = value.recording, list(key) if isinstance(key, tuple) else [key]
    for position, entry in enumerate(entries):
        if isinstance(entry, Traced | bool | np.bool_) or isinstance(entry, np.ndarray) and entry.ndim:  # noqa: RUF021
            recording.refuse("indexing by an array", "use slices, a list of numbers, or np.where")
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            entries[position] = slice(*[None if it is None else operator.index(it) for it in bounds])
        elif entry is not None and entry is not ...:
            entries[position] = entry if isinstance(entry, list) else operator.index(entry)
    lists = [entry for entry in entries if isinstance(entry, list)]
    if lists and (sum(isinstance(it, int | list) for it in entries) > 1 or {*map(type, lists[0])} != {int}):
        recording.refuse("this advanced indexing", "use slices, or one list of numbers")
    missing = value.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0:
        recording.reject(f"too many indices for an array of shape {value.shape}")
    gap = entries.index(...) if ... in entries else len(entries)
    return value.picked((*entries[:gap], *[ALL] * missing, *entries[gap + 1 :]))


def assign(target: Traced, value: Any, key: Any = None) -> Traced:
    recording = target.recording
    if 0 in target.dims:
        return target
    if isinstance(target, Weights) and not target.is_temporary:
        recording.refuse("changing weights, or a part of them, in place", "make a new array")
    if any(isinstance(entry, list) for entry in (key if isinstance(key, tuple) else [key])):
        recording.refuse("assigning by a list of indices", "use slices, or np.where")
    (_, values), _ = algebra.aligned(recording, [target, lifted(recording, value)])
    if values.dims != target.dims or values.row_axis not in (target.row_axis, None):
        recording.reject(f"an array of shape {values.shape} does not fit into one of {target.shape}")
    values = _astype(recording, values, target.dtype) if target.dtype.kind in "biu" else values
    if isinstance(target, Rows):
        target.overwrite(algebra.flat(values))
    else:
        assert isinstance(target, Weights) and isinstance(values, Weights)
        target.overwrite(values)
    return target


@_implements("astype")
def _astype(recording: Recording, x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
    wanted = np.dtype(dtype)
    if wanted == x.dtype and not copy:
        return x
    if wanted.kind == "b":
        return _copy(recording, truth(recording, x))
    if wanted.kind in "iu":
        whole = elementwise(recording, "trunc", x, dtype=wanted)
        return whole if np.can_cast(x.dtype, wanted) else algebra.checked(whole, False)
    if narrow := {"float16": "f16", "bfloat16": "bf16"}.get(wanted.name):
        return elementwise(recording, "round", x, attr=narrow, dtype=wanted)
    if wanted.kind != "f":
        recording.refuse(f"astype({wanted})", "use real numbers")
    return elementwise(recording, "multiply", x, 1, dtype=wanted)


@_implements("copy")
def _copy(recording: Recording, a: Traced) -> Traced:
    return _unaliased(partial(elementwise, recording, "multiply", dtype=a.dtype), (a, 1))


@_implements("full_like")
def _full_like(recording: Recording, a: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    filling, kind = lifted(recording, fill_value).expanded(a.dims), np.dtype(dtype or a.dtype)
    if a.row_axis is not None:
        literal = isinstance(filling, Weights) and filling.op == "literal"
        term = recording.builder.literal(float(fill_value), math.prod(a.dims)) if literal else algebra.flat(filling)
        filling = Rows.of(recording, term, a.dims, a.row_axis, "f4")
    if isinstance(fill_value, int) and fill_value in (0, 1):  # which every type holds
        return elementwise(recording, "multiply", filling, 1, dtype=kind)
    return _astype(recording, filling, kind)


_FUNCTIONS["zeros_like"] = lambda recording, a, dtype=None: _full_like(recording, a, 0, dtype)
_FUNCTIONS["ones_like"] = lambda recording, a, dtype=None: _full_like(recording, a, 1, dtype)
_FUNCTIONS["empty_like"] = _FUNCTIONS["zeros_like"]
_FUNCTIONS["shape"] = lambda recording, a: a.shape
_FUNCTIONS["ndim"] = lambda recording, a: a.ndim


@_implements("where")
def _where(recording: Recording, condition: Any, x: Any, y: Any) -> Traced:
    choices = [lifted(recording, choice) for choice in (x, y)]
    dtype = bool if all(choice.dtype == bool for choice in choices) else algebra.result_type(choices)
    return elementwise(recording, "where", condition, *choices, dtype=dtype)


@_implements("clip")
def _clip(
    recording: Recording, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    given = [lifted(recording, it) for it in (a, a_min, a_max, min, max) if it is not None]
    clipped = elementwise(recording, "clip", a, low, high, dtype=algebra.result_type(given))
    for bound in (low, high):  # a bound of NaN gives NaN
        clipped = (
            clipped
            if isinstance(bound, int | float) and bound == bound
            else _where(recording, bound != bound, bound, clipped)
        )
    return clipped


@_implements("reshape")
def _reshape(recording: Recording, a: Traced, shape: Any) -> Traced:
    entries = list(shape) if isinstance(shape, tuple | list) else [shape]
    rows = [axis for axis, entry in enumerate(entries) if entry is recording.batch]
    dims = [1 if entry is recording.batch else operator.index(entry) for entry in entries]
    size = math.prod(a.dims)
    if dims.count(-1) == 1 and math.prod(dims) < 0:
        free = dims.index(-1)
        dims[free] = size // -math.prod(dims)
        rows += [free] if not rows and a.row_axis is not None and dims[free] == 1 else []
    if a.row_axis is not None and len(rows) != 1:
        recording.mixes_rows(f"a reshape of {a.shape} to {tuple(entries)}, without shape[0],")
    if math.prod(dims) != size or min(dims, default=1) < 1:
        recording.reject(f"an array of shape {a.shape} cannot be reshaped to {tuple(entries)}")
    return a.reshaped(tuple(dims), rows[0] if rows else None)


_FUNCTIONS["ravel"] = lambda recording, a: _reshape(recording, a, math.prod(a.dims))
_FUNCTIONS["flatten"] = lambda recording, a: _copy(recording, _reshape(recording, a, math.prod(a.dims)))


@_implements("transpose", "permute_dims")
def _transpose(recording: Recording, a: Traced, axes: Any = None) -> Traced:
    return a.T if axes is None else a.permuted(normalize_axis_tuple(axes, a.ndim))


@_implements("swapaxes")
def _swapaxes(recording: Recording, a: Traced, axis1: int, axis2: int) -> Traced:
    axes = list(range(a.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return a.permuted(axes)


@_implements("expand_dims")
def _expand_dims(recording: Recording, a: Any, axis: int) -> Traced:
    return getitem(a := lifted(recording, a), (*[ALL] * normalize_axis_index(axis, a.ndim + 1), None))


@_implements("squeeze")
def _squeeze(recording: Recording, a: Traced, axis: Any = None) -> Traced:
    """Without an axis it would take that of a batch of one, which is refused."""
    axes = [n for n, dim in enumerate(a.dims) if dim == 1] if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.dims[number] > 1 for number in axes):
        recording.reject(f"axis {axis} of an array of shape {a.shape} cannot be squeezed")
    return a.picked(tuple(0 if number in axes else ALL for number in range(a.ndim)))


@_implements("broadcast_to")
def _broadcast_to(recording: Recording, array: Traced, shape: Sequence[Any]) -> Traced:
    dims = tuple(1 if entry is recording.batch else operator.index(entry) for entry in shape)
    rows = [axis for axis, entry in enumerate(shape) if entry is recording.batch]
    if rows:
        recording.check_width(math.prod(dims))
    result = array.expanded(np.broadcast_shapes(array.dims, dims))
    if (
        result.dims != dims
        or rows[1:]
        or result.row_axis not in (*rows, None)
        or (result.row_axis is not None and not rows)
    ):
        recording.mixes_rows(f"broadcasting {array.shape} to {tuple(shape)}")
    if rows and result.row_axis is None:
        return Rows.of(recording, algebra.flat(result), dims, rows[0], array.dtype)
    return result


def _along(a: Traced, axis: int, entry: Any) -> Traced:
    return getitem(a, (*[ALL] * normalize_axis_index(axis, a.ndim), entry))


def _split(even: bool, recording: Recording, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    if normalize_axis_index(axis, ary.ndim) == ary.row_axis:
        recording.refuse("a split of the batch's axis, which mixes rows,", "give the axis, as in np.split(z, 3, -1)")
    if isinstance(indices_or_sections, int | np.integer):
        recording.indices([int(indices_or_sections)])  # which refuses too many, before NumPy makes them
    parts = (np.split if even else np.array_split)(np.arange(ary.dims[axis]), indices_or_sections)
    return [_along(ary, axis, slice(part[0], part[-1] + 1) if part.size else slice(0, 0)) for part in parts]


_FUNCTIONS["split"], _FUNCTIONS["array_split"] = partial(_split, True), partial(_split, False)
_FUNCTIONS["hsplit"] = lambda recording, ary, sections: _split(True, recording, ary, sections, min(ary.ndim - 1, 1))
_FUNCTIONS["flip"] = lambda recording, m, axis: _along(m, axis, slice(None, None, -1))


@_implements("concatenate", "concat")
def _concatenate(recording: Recording, arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    if axis is None:
        recording.refuse("np.concatenate with axis=None", "give the axis")
    return algebra.joined(recording, list(arrays), operator.index(axis))


@_implements("stack")
def _stack(recording: Recording, arrays: Sequence[Any], axis: int = 0) -> Traced:
    return algebra.joined(recording, [_expand_dims(recording, array, axis) for array in arrays], axis)


_FUNCTIONS["hstack"] = lambda recording, tup: algebra.joined(recording, tup, min(np.ndim(tup[0]) - 1, 1))


@_implements("roll")
def _roll(recording: Recording, a: Traced, shift: int, axis: int) -> Traced:
    if normalize_axis_index(axis, a.ndim) == a.row_axis:
        recording.mixes_rows("a roll of the batch's axis")
    cut = -shift % a.dims[axis]
    return algebra.joined(
        recording, [_along(a, axis, slice(cut, None)), *([_along(a, axis, slice(cut))] if cut else [])], axis
    )


@_implements("repeat")
def _repeat(recording: Recording, a: Traced, repeats: int, axis: int) -> Traced:
    axis = normalize_axis_index(axis, a.ndim)
    if axis == a.row_axis:
        recording.mixes_rows("a repeat of the batch's axis")
    spread = _expand_dims(recording, a, axis + 1).expanded((*a.dims[: axis + 1], repeats, *a.dims[axis + 1 :]))
    return _copy(recording, spread.reshaped((*a.dims[:axis], a.dims[axis] * repeats, *a.dims[axis + 1 :]), a.row_axis))


def _axes(a: Traced, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)


def _reduce(op: str, recording: Recording, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    axes = _axes(a, axis)
    if a.row_axis in axes:
        name = recording.operation.removeprefix("ops.") or "reduction"
        recording.refuse(
            f"a {name} over the batch's axis, which mixes rows,", "work along the last axes, as axis=-1 does"
        )
    are_last = sorted(axes) == list(range(a.ndim - len(axes), a.ndim))
    if len(axes) > 1 and (op == "max" or (are_last and isinstance(a, Rows))):  # at once, so that ties count evenly
        order = [*(number for number in range(a.ndim) if number not in axes), *sorted(axes)]
        moved, kept = a.permuted(order), a.ndim - len(axes)
        dims = (*moved.dims[:kept], *[1] * (len(axes) - 1), math.prod(moved.dims[kept:]))
        a = algebra.reduced(moved.reshaped(dims, moved.row_axis), op, a.ndim - 1).permuted(np.argsort(order).tolist())
    else:
        for number in axes:
            a = algebra.reduced(a, op, number)
    return a if keepdims else a.picked(tuple(0 if number in axes else ALL for number in range(a.ndim)))


_FUNCTIONS["sum"] = partial(_reduce, "sum")
_FUNCTIONS["max"] = _FUNCTIONS["amax"] = partial(_reduce, "max")


@_implements("min", "amin")
def _min(recording: Recording, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    largest = _reduce("max", recording, elementwise(recording, "negative", a, dtype="f4"), axis, keepdims=keepdims)
    return elementwise(recording, "negative", largest, dtype=a.dtype)


@_implements("mean")
def _mean(recording: Recording, a: Traced, axis: Any = None, *, keepdims: bool = False, ddof: float = 0) -> Any:
    count = math.prod(a.dims[number] for number in _axes(a, axis))
    a = _astype(recording, a, "f4") if a.dtype.kind in "biu" else a
    return _reduce("sum", recording, a, axis, keepdims=keepdims) * (1 / (count - ddof) if count > ddof else math.inf)


@_implements("var")
def _var(recording: Recording, a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    centred = a - _mean(recording, a, axis, keepdims=True)
    return _mean(recording, centred * centred, axis, keepdims=keepdims, ddof=ddof)


@_implements("std")
def _std(recording: Recording, a: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_var(recording, a, axis, ddof=ddof, keepdims=keepdims))


@_implements("norm")
def _norm(recording: Recording, x: Traced, *, axis: int, keepdims: bool = False) -> Any:
    return np.sqrt(_reduce("sum", recording, x * x, operator.index(axis), keepdims=keepdims))


def _matmul(recording: Recording, left: Any, right: Any) -> Traced:
    a, b = lifted(recording, left), lifted(recording, right)
    if not a.ndim or not b.ndim:
        recording.reject("a matrix product with a single number")
    heads, rows, columns = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2], "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return algebra.contracted(
        a, f"{heads}{rows}k"[-a.ndim :], b, f"{heads}k{columns}"[-b.ndim :], heads + rows + columns
    )


@_implements("dot")
def _dot(recording: Recording, a: Any, b: Any) -> Any:
    a, b = lifted(recording, a), lifted(recording, b)
    if b.ndim > 2:
        recording.refuse("np.dot with more than two axes on the right", "use np.einsum")
    return _matmul(recording, a, b) if a.ndim and b.ndim else a * b


@_implements("einsum")
def _einsum(recording: Recording, subscripts: Any, *operands: Any, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):
        recording.refuse("np.einsum with lists of axes", "give the subscripts as a string")
    values, (given, arrow, wanted) = (
        [lifted(recording, it) for it in operands],
        subscripts.replace(" ", "").partition("->"),
    )
    spans = [value.ndim - len(labels.replace("...", "")) for labels, value in zip(given.split(","), values)]
    dots = string.digits[: max(spans)]
    inputs = [labels.replace("...", dots[len(dots) - span :]) for labels, span in zip(given.split(","), spans)]
    alone = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
    wanted = wanted.replace("...", dots) if arrow else dots + "".join(alone)
    fits = [len(labels) for labels in inputs] == [value.ndim for value in values] and given.count(",") < len(values)
    if not fits or len(set(wanted) & set("".join(inputs))) < len(wanted):
        recording.reject(f"np.einsum: {subscripts!r} does not fit shapes {', '.join(str(it.shape) for it in values)}")
    result, labels = values[0], inputs[0]
    for position in range(1, len(values)):
        later = wanted + "".join(inputs[position + 1 :])
        kept = "".join(label for label in dict.fromkeys(later) if label in labels + inputs[position])
        result, labels = algebra.contracted(result, labels, values[position], inputs[position], kept), kept
    return algebra.arranged(result, labels, wanted)
