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

from rnnl.cells.operations import Op
from rnnl.cells.tracing import algebra
from rnnl.cells.tracing.algebra import ALL, elementwise, lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.layouts import following
from rnnl.cells.tracing.lookups import LOOKUPS, looked_up, taken
from rnnl.cells.tracing.reductions import REDUCTIONS
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import Tracer
from rnnl.cells.tracing.ufuncs import UFUNCS, truth
from rnnl.cells.tracing.weights import Weights

F = TypeVar("F", bound=Callable[..., Any])

_ADVICE = "write it with the operations in the manual's table, or compute it outside and pass it in with x"
_FUNCTIONS: dict[str, Callable[..., Any]] = REDUCTIONS | LOOKUPS  # of the tracer, and then the arguments
_METHODS = (*REDUCTIONS, "astype", "clip", "copy", "dot", "flatten", "ravel", "repeat", "squeeze", "swapaxes", "take")
_TURNING = ("transpose", "permute_dims", "swapaxes", "moveaxis", "matrix_transpose", "einsum")
_DEFAULTS = {"dtype": None, "out": None, "order": "C", "where": True, "mode": "raise"}  # of NumPy's keywords
_REDUCERS = {"add": "sum", "maximum": "max", "minimum": "min", "logical_or": "any", "logical_and": "all"}
_signature = cache(inspect.signature)


def _implements(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def call(tracer: Tracer, name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if name not in _FUNCTIONS:
        tracer.refuse(f"np.{name}", _ADVICE)
    keywords = _without_defaults(keywords)
    if name in (*REDUCTIONS, "concatenate", "einsum") and (dtype := _real_type(keywords)):
        return _astype(tracer, call(tracer, name, args, keywords), dtype)
    try:
        _signature(_FUNCTIONS[name]).bind(tracer, *args, **keywords)
    except TypeError as error:
        tracer.refuse(f"np.{name} with these arguments ({error})", "give the operands, and an axis if it takes one")
    if args and isinstance(args[0], Traced) and name not in ("shape", "ndim"):
        lifted(tracer, args[0])  # which refuses one that is empty or stale
    if name in (*REDUCTIONS, *LOOKUPS, "dot"):
        result = _unaliased(partial(_FUNCTIONS[name], tracer, **keywords), args)
    else:
        result = _FUNCTIONS[name](tracer, *args, **keywords)
    return result if name in ("copy", "flatten") else following(result, args, turns=name in _TURNING)


def _without_defaults(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if _DEFAULTS.get(name, ...) is not value}


def _real_type(keywords: dict[str, Any]) -> Any:
    """The keyword ``dtype``, which it takes out, if that asks for no other arithmetic than the kernels'. Else None."""
    return np.dtype(keywords.pop("dtype")).name if np.dtype(keywords.get("dtype", int)).char in "fd" else None


def _unaliased(function: Callable[..., Traced], args: Sequence[Any]) -> Traced:
    """The function's result as a new array: the step may change it, or an argument, in place without the other."""
    result = function(*[arg.as_it_is() if isinstance(arg, Weights) else arg for arg in args])
    if isinstance(result, Weights):
        result.is_temporary = True
    return result


def call_ufunc(tracer: Tracer, ufunc: np.ufunc, how: str, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name = ufunc.__name__
    targets = keywords.pop("out", ())
    if how == "reduce" and name in _REDUCERS and not targets:
        return call(tracer, _REDUCERS[name], inputs, {"axis": 0, **keywords})
    keywords = _without_defaults(keywords)
    if dtype := _real_type(keywords):
        inputs = [_astype(tracer, x, dtype) if isinstance(x, Traced) else x for x in inputs]
    if how != "__call__" or keywords or name not in (*UFUNCS, "matmul"):
        what = name if how == "__call__" else f"{name}.{how}"
        tracer.refuse(f"np.{what}" + (f" with {', '.join(keywords)}" if keywords else ""), _ADVICE)
    result = _unaliased(partial(_matmul if name == "matmul" else UFUNCS[name], tracer), inputs)
    if name != "matmul" or result.ndim > 2:
        following(result, inputs)
    if targets and not isinstance(targets[0], Traced):
        tracer.refuse(f"np.{name} into an array from outside", "write a = a + b, and carry values in the state")
    return assign(targets[0], result) if targets else result


def method(value: Traced, name: str) -> Any:
    def bound(*args: Any, **keywords: Any) -> Any:
        if name in ("reshape", "transpose"):  # which take a tuple, or its entries
            args = (args,) if len(args) > 1 else args
        elif name not in _METHODS:
            value.tracer.refuse(f"ndarray.{name}", _ADVICE)
        return call(value.tracer, name, (value, *args), keywords)

    if name == "mT":
        return np.swapaxes(value, -1, -2)
    return bound if callable(getattr(np.ndarray, name)) else bound()


def getitem(value: Traced, key: Any) -> Traced:
    tracer = value.tracer
    entries = list(key) if isinstance(key, tuple) else [key]
    if entries and isinstance(entries[0], Traced) and isinstance(value, Weights):
        if any(isinstance(entry, list) for entry in entries):  # which NumPy would pair with the index
            tracer.refuse("this advanced indexing", "index in two steps")
        return getitem(looked_up(value, entries[0]), (*[ALL] * entries[0].ndim, *entries[1:]))
    if isinstance(value, Weights) and entries[1:] and isinstance(entries[-1], Traced):
        if all(entry is ... for entry in entries[:-1]):  # as in table[..., index]
            return taken(tracer, value, entries[-1], -1)
        if all(isinstance(entry, slice) for entry in entries[:-1]):
            return taken(tracer, getitem(value, tuple(entries[:-1])), entries[-1], len(entries) - 1)
    for position, entry in enumerate(entries):
        if isinstance(entry, Traced | bool | np.bool_) or isinstance(entry, np.ndarray) and entry.ndim:  # noqa: RUF021
            tracer.refuse("indexing by an array", "use slices, a list of numbers, np.where or np.take_along_axis")
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            entries[position] = slice(*[None if bound is None else operator.index(bound) for bound in bounds])
        elif entry is not None and entry is not ...:
            entries[position] = entry if isinstance(entry, list) else operator.index(entry)
    lists = [entry for entry in entries if isinstance(entry, list)]
    if lists and (sum(isinstance(entry, int | list) for entry in entries) > 1 or {*map(type, lists[0])} != {int}):
        tracer.refuse("this advanced indexing", "use slices, or one list of numbers")
    missing = value.ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0:
        tracer.reject(f"too many indices for an array of shape {value.shape}")
    gap = entries.index(...) if ... in entries else len(entries)
    picked = value.picked((*entries[:gap], *[ALL] * missing, *entries[gap + 1 :]))
    return following(picked, [value], turns=bool(lists))


def assign(target: Traced, value: Any, key: Any = None) -> Traced:
    tracer = target.tracer
    if 0 in target.dims:
        return target
    if isinstance(target, Weights) and not target.is_temporary:
        tracer.refuse("changing weights, or a part of them, in place", "make a new array")
    if any(isinstance(entry, list) for entry in (key if isinstance(key, tuple) else [key])):
        tracer.refuse("assigning by a list of indices", "use slices, or np.where")
    (_, values), _ = algebra.aligned(tracer, [target, lifted(tracer, value)])
    if values.dims != target.dims or values.row_axis not in (target.row_axis, None):
        tracer.reject(f"an array of shape {values.shape} does not fit into one of {target.shape}")
    values = _astype(tracer, values, target.dtype) if target.dtype.kind in "biu" else values
    if isinstance(target, Rows):
        target.overwrite(algebra.flat(values))
    else:
        assert isinstance(target, Weights) and isinstance(values, Weights)
        target.overwrite(values)
    return target


@_implements("astype")
def _astype(tracer: Tracer, x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
    wanted = np.dtype(dtype)
    if wanted == x.dtype and not copy:
        return x
    if wanted.kind == "b":
        return _copy(tracer, truth(tracer, x))
    if wanted.kind in "iu":
        whole = elementwise(tracer, Op.trunc, x, dtype=wanted)
        return whole if np.can_cast(x.dtype, wanted) else algebra.checked(whole, False)
    if narrow := {"float16": "f16", "bfloat16": "bf16"}.get(wanted.name):
        return elementwise(tracer, Op.round, x, attr=narrow, dtype=wanted)
    if wanted.kind != "f":
        tracer.refuse(f"astype({wanted})", "use real numbers")
    return elementwise(tracer, Op.multiply, x, 1, dtype=wanted)


@_implements("copy")
def _copy(tracer: Tracer, a: Traced) -> Traced:
    return _unaliased(partial(elementwise, tracer, Op.multiply, dtype=a.dtype), (a, 1))


@_implements("full_like")
def _full_like(tracer: Tracer, a: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    filling = lifted(tracer, fill_value).expanded(a.dims)
    kind = np.dtype(dtype or a.dtype)
    if a.row_axis is not None:
        literal = isinstance(filling, Weights) and filling.op is Op.literal
        term = tracer.builder.literal(float(fill_value), math.prod(a.dims)) if literal else algebra.flat(filling)
        filling = Rows.of(tracer, term, a.dims, a.row_axis, "f4")
    if isinstance(fill_value, int) and fill_value in (0, 1):  # which every type holds
        return elementwise(tracer, Op.multiply, filling, 1, dtype=kind)
    return _astype(tracer, filling, kind)


_FUNCTIONS["zeros_like"] = lambda tracer, a, dtype=None: _full_like(tracer, a, 0, dtype)
_FUNCTIONS["ones_like"] = lambda tracer, a, dtype=None: _full_like(tracer, a, 1, dtype)
_FUNCTIONS["empty_like"] = _FUNCTIONS["zeros_like"]
_FUNCTIONS["shape"] = lambda tracer, a: a.shape
_FUNCTIONS["ndim"] = lambda tracer, a: a.ndim


@_implements("where")
def _where(tracer: Tracer, condition: Any, x: Any, y: Any) -> Traced:
    choices = [lifted(tracer, choice) for choice in (x, y)]
    dtype = bool if all(choice.dtype == bool for choice in choices) else algebra.result_type(choices)
    return elementwise(tracer, Op.where, condition, *choices, dtype=dtype)


@_implements("clip")
def _clip(tracer: Tracer, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    given = [lifted(tracer, x) for x in (a, a_min, a_max, min, max) if x is not None]
    clipped = elementwise(tracer, Op.clip, a, low, high, dtype=algebra.result_type(given))
    for bound in (low, high):  # a bound of NaN gives NaN
        if not isinstance(bound, int | float) or bound != bound:
            clipped = _where(tracer, bound != bound, bound, clipped)
    return clipped


@_implements("reshape")
def _reshape(tracer: Tracer, a: Traced, shape: Any) -> Traced:
    entries = list(shape) if isinstance(shape, tuple | list) else [shape]
    rows = [axis for axis, entry in enumerate(entries) if entry is tracer.batch]
    dims = [1 if entry is tracer.batch else operator.index(entry) for entry in entries]
    size = math.prod(a.dims)
    if dims.count(-1) == 1 and math.prod(dims) < 0:
        free = dims.index(-1)
        dims[free] = size // -math.prod(dims)
        if not rows and a.row_axis is not None and dims[free] == 1:
            rows.append(free)
    if a.row_axis is not None and len(rows) != 1:
        tracer.mixes_rows(f"a reshape of {a.shape} to {tuple(entries)}, without shape[0],")
    if math.prod(dims) != size or min(dims, default=1) < 1:
        tracer.reject(f"an array of shape {a.shape} cannot be reshaped to {tuple(entries)}")
    return a.reshaped(tuple(dims), rows[0] if rows else None)


_FUNCTIONS["ravel"] = lambda tracer, a: _reshape(tracer, a, math.prod(a.dims))
_FUNCTIONS["flatten"] = lambda tracer, a: _copy(tracer, _reshape(tracer, a, math.prod(a.dims)))


@_implements("transpose", "permute_dims")
def _transpose(tracer: Tracer, a: Traced, axes: Any = None) -> Traced:
    return a.T if axes is None else a.permuted(normalize_axis_tuple(axes, a.ndim))


@_implements("swapaxes")
def _swapaxes(tracer: Tracer, a: Traced, axis1: int, axis2: int) -> Traced:
    axes = list(range(a.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return a.permuted(axes)


@_implements("moveaxis")
def _moveaxis(tracer: Tracer, a: Traced, source: Any, destination: Any) -> Traced:
    marked = np.broadcast_to(0, range(a.ndim))  # each axis has its own number as its length
    return a.permuted(np.moveaxis(marked, source, destination).shape)


_FUNCTIONS["matrix_transpose"] = lambda tracer, x: _swapaxes(tracer, x, -1, -2)


def _triangle(is_lower: bool, tracer: Tracer, m: Traced, k: int = 0) -> Traced:
    if m.ndim < 2 or m.row_axis in (m.ndim - 2, m.ndim - 1):
        tracer.refuse(f"a triangle of an array of shape {m.shape}", "give it two axes after the batch's")
    lower = np.tri(m.dims[-2], m.dims[-1], operator.index(k) - (not is_lower), dtype=bool)
    return elementwise(tracer, Op.where, lower if is_lower else ~lower, m, 0, dtype=m.dtype)


_FUNCTIONS["tril"], _FUNCTIONS["triu"] = partial(_triangle, True), partial(_triangle, False)


@_implements("expand_dims")
def _expand_dims(tracer: Tracer, a: Any, axis: int) -> Traced:
    a = lifted(tracer, a)
    return getitem(a, (*[ALL] * normalize_axis_index(axis, a.ndim + 1), None))


@_implements("squeeze")
def _squeeze(tracer: Tracer, a: Traced, axis: Any = None) -> Traced:
    """The array without those axes. With no axis given, NumPy would drop a batch of one, so that is refused."""
    axes = [n for n, dim in enumerate(a.dims) if dim == 1] if axis is None else normalize_axis_tuple(axis, a.ndim)
    if any(a.dims[number] > 1 for number in axes):
        tracer.reject(f"axis {axis} of an array of shape {a.shape} cannot be squeezed")
    return a.picked(tuple(0 if number in axes else ALL for number in range(a.ndim)))


@_implements("broadcast_to")
def _broadcast_to(tracer: Tracer, array: Traced, shape: Sequence[Any]) -> Traced:
    dims = tuple(1 if entry is tracer.batch else operator.index(entry) for entry in shape)
    rows = [axis for axis, entry in enumerate(shape) if entry is tracer.batch]
    if rows:
        tracer.check_width(math.prod(dims))
    result = array.expanded(np.broadcast_shapes(array.dims, dims))
    if (
        result.dims != dims
        or rows[1:]
        or result.row_axis not in (*rows, None)
        or (result.row_axis is not None and not rows)
    ):
        tracer.mixes_rows(f"broadcasting {array.shape} to {tuple(shape)}")
    if rows and result.row_axis is None:
        return Rows.of(tracer, algebra.flat(result), dims, rows[0], array.dtype)
    return result


def _along(a: Traced, axis: int, entry: Any) -> Traced:
    return getitem(a, (*[ALL] * normalize_axis_index(axis, a.ndim), entry))


def _split(even: bool, tracer: Tracer, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    if normalize_axis_index(axis, ary.ndim) == ary.row_axis:
        tracer.refuse("a split of the batch's axis, which mixes rows,", "give the axis, as in np.split(z, 3, -1)")
    if isinstance(indices_or_sections, int | np.integer):
        tracer.indices([int(indices_or_sections)])  # which refuses too many, before NumPy makes them
    parts = (np.split if even else np.array_split)(np.arange(ary.dims[axis]), indices_or_sections)
    return [_along(ary, axis, slice(part[0], part[-1] + 1) if part.size else slice(0, 0)) for part in parts]


_FUNCTIONS["split"], _FUNCTIONS["array_split"] = partial(_split, True), partial(_split, False)
_FUNCTIONS["hsplit"] = lambda tracer, ary, sections: _split(True, tracer, ary, sections, min(ary.ndim - 1, 1))
_FUNCTIONS["flip"] = lambda tracer, m, axis: _along(m, axis, slice(None, None, -1))


@_implements("concatenate", "concat")
def _concatenate(tracer: Tracer, arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    if axis is None:
        tracer.refuse("np.concatenate with axis=None", "give the axis")
    return algebra.joined(tracer, list(arrays), operator.index(axis))


@_implements("stack")
def _stack(tracer: Tracer, arrays: Sequence[Any], axis: int = 0) -> Traced:
    return algebra.joined(tracer, [_expand_dims(tracer, array, axis) for array in arrays], axis)


_FUNCTIONS["hstack"] = lambda tracer, tup: algebra.joined(tracer, tup, min(np.ndim(tup[0]) - 1, 1))


@_implements("roll")
def _roll(tracer: Tracer, a: Traced, shift: int, axis: int) -> Traced:
    if normalize_axis_index(axis, a.ndim) == a.row_axis:
        tracer.mixes_rows("a roll of the batch's axis")
    cut = -shift % a.dims[axis]
    return algebra.joined(
        tracer, [_along(a, axis, slice(cut, None)), *([_along(a, axis, slice(cut))] if cut else [])], axis
    )


@_implements("repeat")
def _repeat(tracer: Tracer, a: Traced, repeats: int, axis: int) -> Traced:
    axis = normalize_axis_index(axis, a.ndim)
    if axis == a.row_axis:
        tracer.mixes_rows("a repeat of the batch's axis")
    spread = _expand_dims(tracer, a, axis + 1).expanded((*a.dims[: axis + 1], repeats, *a.dims[axis + 1 :]))
    return _copy(tracer, spread.reshaped((*a.dims[:axis], a.dims[axis] * repeats, *a.dims[axis + 1 :]), a.row_axis))


def _matmul(tracer: Tracer, left: Any, right: Any) -> Traced:
    a, b = lifted(tracer, left), lifted(tracer, right)
    if not a.ndim or not b.ndim:
        tracer.reject("a matrix product with a single number")
    heads = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    rows = "i" if a.ndim > 1 else ""
    columns = "j" if b.ndim > 1 else ""
    return algebra.contracted(
        a, f"{heads}{rows}k"[-a.ndim :], b, f"{heads}k{columns}"[-b.ndim :], heads + rows + columns
    )


_FUNCTIONS["outer"] = lambda tracer, a, b: np.ravel(lifted(tracer, a))[:, None] * np.ravel(lifted(tracer, b))


@_implements("dot")
def _dot(tracer: Tracer, a: Any, b: Any) -> Any:
    a, b = lifted(tracer, a), lifted(tracer, b)
    if b.ndim > 2:
        tracer.refuse("np.dot with more than two axes on the right", "use np.einsum")
    return _matmul(tracer, a, b) if a.ndim and b.ndim else a * b


@_implements("einsum")
def _einsum(tracer: Tracer, subscripts: Any, *operands: Any, optimize: Any = False) -> Traced:
    if not isinstance(subscripts, str):
        tracer.refuse("np.einsum with lists of axes", "give the subscripts as a string")
    values = [lifted(tracer, operand) for operand in operands]
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    spans = [value.ndim - len(labels.replace("...", "")) for labels, value in zip(given.split(","), values)]
    dots = string.digits[: max(spans)]
    inputs = [labels.replace("...", dots[len(dots) - span :]) for labels, span in zip(given.split(","), spans)]
    alone = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
    wanted = wanted.replace("...", dots) if arrow else dots + "".join(alone)
    fits = [len(labels) for labels in inputs] == [value.ndim for value in values] and given.count(",") < len(values)
    if not fits or len(set(wanted) & set("".join(inputs))) < len(wanted):
        tracer.reject(f"np.einsum: {subscripts!r} does not fit shapes {', '.join(str(x.shape) for x in values)}")
    result, labels = values[0], inputs[0]
    for position in range(1, len(values)):
        later = wanted + "".join(inputs[position + 1 :])
        kept = "".join(label for label in dict.fromkeys(later) if label in labels + inputs[position])
        result, labels = algebra.contracted(result, labels, values[position], inputs[position], kept), kept
    return algebra.arranged(result, labels, wanted)
