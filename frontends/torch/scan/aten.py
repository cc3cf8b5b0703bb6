"""PyTorch's operators as NumPy calls on traced arrays, with PyTorch's gradients at kinks and ties.

Each takes the arguments of its namesake. One that is missing here goes through PyTorch's core decompositions.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rnnl.cells.operations import Op
from rnnl.cells.recording import ops
from rnnl.cells.tracing.algebra import checked, elementwise
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import BatchSize
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory.buffers import dtype_of
from rnnl.frontends.torch.scan.places import MIXES_IN_TRAINING
from rnnl.frontends.torch.support.tensors import DATA_TYPES

Function = Callable[..., Any]

_TO_THE_END = 2**62


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype.is_floating_point:
        return dtype_of(DATA_TYPES.get(dtype, DataType.f32))
    return np.dtype(bool if dtype == torch.bool else np.int64)


def cast(x: Any, dtype: torch.dtype) -> Any:
    """A copy in another type. Integers of every size are traced as int64, with a test of their own type's range."""
    if dtype.is_floating_point or dtype == torch.bool:
        return x.astype(numpy_type(dtype))
    return checked(x.astype(np.int64), False, np.dtype(str(dtype).removeprefix("torch.")))


def in_type(x: Any, dtype: torch.dtype) -> Any:
    """An operator's result, as the kind of number that PyTorch gives. Floats are not rounded to 16 bits."""
    if dtype.is_floating_point:
        return x if x.dtype.kind in "fV" else x.astype(np.float32)
    return x if x.dtype == numpy_type(dtype) and dtype in (torch.bool, torch.int64) else cast(x, dtype)


def with_gradient_of(value: Any, other: Any) -> Any:
    return elementwise(value.tracer, Op.surrogate, value, other)


def _along(x: Any, dim: int, entry: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), entry)]


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    is_open = (isinstance(end, int) and end >= _TO_THE_END) or (isinstance(end, BatchSize) and end is x.shape[dim])
    return _along(x, dim, slice(start, None if is_open else end, None if step == 1 else step))


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    cuts = range(sizes, x.dims[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1].tolist()
    return np.split(x, list(cuts), dim)


def _view(x: Any, shape: Sequence[Any]) -> Any:
    result = x.reshape(shape)
    if isinstance(result, Rows):  # PyTorch's strides may allow a view where NumPy would copy
        result.storage = x.storage
    return result


def _squeeze(x: Any, dim: Any = None) -> Any:
    return np.squeeze(x, tuple(axis for axis in _axes(x, dim) if x.dims[axis] == 1))


def _repeat(x: Any, repeats: Sequence[Any]) -> Any:
    x = x[(None,) * (len(repeats) - x.ndim)]
    for axis, count in enumerate(repeats):
        if isinstance(count, BatchSize) and x.dims[axis] == 1:
            x = np.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))  # type: ignore[arg-type]
        elif operator.index(count) > 1:
            x.tracer.count(count)  # which refuses a huge one before it is worked through
            x = np.concatenate([x] * count, axis)
    return x.copy()


def _index(x: Any, indices: Sequence[Any]) -> Any:
    return x[tuple(slice(None) if index is None else index for index in indices)]


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    mask, *others = indices
    if others or not isinstance(mask, Traced) or mask.dtype != bool or mask.ndim != x.ndim or np.ndim(values):
        x.tracer.refuse("assigning by indices", "use slices, or torch.where")
    return np.where(mask, x + values if accumulate else values, x)


def _roll(x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not dims:
        x.tracer.mixes_rows("a roll of all elements")
    for shift, dim in zip(shifts, dims):
        x = np.roll(x, shift, dim)
    return x


def _flip(x: Any, dims: Sequence[int]) -> Any:
    for dim in dims:
        x = np.flip(x, dim)
    return x.copy()


def _pad(x: Any, pad: Sequence[int], value: float = 0) -> Any:
    for position in range(len(pad) // 2):
        dim = -1 - position
        before, after = pad[2 * position : 2 * position + 2]
        if before or after:
            edge = np.full_like(_slice(x, dim, 0, 1), value)
            ends = [[np.repeat(edge, count, dim)] if count > 0 else [] for count in (before, after)]
            x = np.concatenate([*ends[0], _slice(x, dim, max(-before, 0), min(after, 0) or None), *ends[1]], dim)
    return x.copy()


def _to_copy(x: Any, dtype: torch.dtype | None = None) -> Any:
    return x.copy() if dtype is None else cast(x, dtype)


def _scaled(value: Any, factor: Any) -> Any:
    return value if not isinstance(factor, Traced) and factor == 1 else value * factor


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return np.trunc(a / b) if rounding_mode else a / b


def _round(x: Any) -> Any:
    """The nearest integer. Halves go to the even neighbour."""
    low = np.floor(x)
    return low + np.where(x - low == 0.5, low - 2 * np.floor(low * 0.5), x - low > 0.5)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """The interpolation, taken from the nearer end, so that a weight of 1 gives that end exactly."""
    distance = end - start
    from_start, from_end = start + weight * distance, end - distance * (1 - weight)
    if isinstance(weight, Traced):
        return np.where(abs(weight) < 0.5, from_start, from_end)
    return from_start if abs(weight) < 0.5 else from_end


def _xlogy(x: Any, y: Any) -> Any:
    return x * np.log(np.where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


def _sinc(x: Any) -> Any:
    angle = np.where(x == 0, 1, x * math.pi)
    return np.where(x == 0, 1, np.sin(angle) / angle)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return input @ weight.T if bias is None else input @ weight.T + bias


def _addmm(bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    return _scaled(a @ b, alpha) + (_scaled(bias, beta) if isinstance(beta, Traced) or beta else 0)


def _hardtanh(x: Any, min_val: float = -1, max_val: float = 1) -> Any:
    return np.where(x <= min_val, min_val, np.where(x >= max_val, max_val, x))


def _hardsigmoid(x: Any) -> Any:
    return np.where(x <= -3, 0, np.where(x >= 3, 1, x * (1 / 6) + 0.5))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _scaled(np.where(x > 0, x, _scaled(np.expm1(_scaled(np.where(x > 0, 0, x), input_scale)), alpha)), scale)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    smooth = _scaled(ops.softplus(_scaled(x, beta)), 1 / beta)
    if not isinstance(threshold, Traced) and threshold >= 20:  # from where the two agree in f32
        return smooth
    return np.where(x * beta > threshold, x, smooth)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return ops.gelu(x)
    return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _axes(x: Any, dim: Any) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis % x.ndim for axis in dims)) if x.ndim else ()


def _reduce(function: Function, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = x if dtype is None else cast(x, dtype)
    return function(x, _axes(x, dim), keepdims=keepdim) if x.ndim else x.copy()


def _spread(function: Function, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return _reduce(partial(function, ddof=1 if correction is None else correction), x, dim, keepdim)


def _root(x: Any) -> Any:
    """The square root, with the gradient 0 at zero, which is what PyTorch gives a norm or a deviation."""
    return np.where(x == 0, 0, np.sqrt(np.where(x == 0, 1, x)))


def _vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord not in (1, 2, math.inf):
        x.tracer.refuse(f"a norm of order {ord}", "write it with abs, ** and sum")
    if ord == 2:
        return _root(_reduce(np.sum, x * x, dim, keepdim))
    return _reduce(np.sum if ord == 1 else np.max, abs(x), dim, keepdim)


def _extreme(function: Function, x: Any, *args: Any) -> Any:
    """The maximum or the minimum. With an axis, the first of equal elements has all the gradient."""
    if not args or not isinstance(args[0], int):
        return _reduce(function, x) if not args else (np.maximum if function is np.max else np.minimum)(x, *args)
    dim, keepdim = (*args, False)[:2]
    peak = ops.stop_gradient(function(x, dim, keepdims=True))
    units = np.arange(x.dims[dim], dtype="f4").reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = np.min(np.where(x == peak, units, math.inf), dim, keepdims=True)
    results = with_gradient_of(peak, np.where(first == units, x, 0).sum(dim, keepdims=True)), first
    return results if keepdim else [np.squeeze(result, dim) for result in results]


def _softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    return np.swapaxes(ops.softmax(np.swapaxes(x, dim, -1)), dim, -1)


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    peak = ops.stop_gradient(_reduce(np.max, x, dim, True))
    peak = np.where(abs(peak) == math.inf, 0, peak)
    result = np.log(_reduce(np.sum, np.exp(x - peak), dim, True)) + peak
    return result if keepdim else np.squeeze(result, _axes(x, dim))


def _log_softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    shifted = x - ops.stop_gradient(np.max(x, dim, keepdims=True))
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    """The vectors, shaped to broadcast along the second axis of x. None stays None."""
    return [None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _layer_norm(x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    return [_affine(ops.layer_norm(x.reshape(*x.shape[: -len(shape)], -1), eps).reshape(x.shape), weight, bias)]


def _group_norm(x: Any, weight: Any, bias: Any, batch: Any, channels: int, area: int, groups: int, eps: float) -> Any:
    weight, bias = _by_channel(x, weight, bias)
    return [_affine(ops.layer_norm(x.reshape(batch, groups, -1), eps).reshape(x.shape), weight, bias)]


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float) -> Any:
    if training:
        x.tracer.refuse(*MIXES_IN_TRAINING)
    weight, bias, mean, var = _by_channel(x, weight, bias, mean, var)
    return [_affine((x - mean) * (1 / np.sqrt(var + eps)), weight, bias)]


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    return [v * (g / np.sqrt((v * v).sum(tuple(axis for axis in range(v.ndim) if axis != dim), keepdims=True)))]


def _fill(value: float, x: Any, dtype: torch.dtype | None = None) -> Any:
    return np.full_like(x, value, None if dtype is None else numpy_type(dtype))


def _plainly(function: Function, count: int) -> Function:
    """The function with a signature of ``count`` parameters, against which an operator's arguments are checked."""
    return (lambda x: function(x)) if count == 1 else (lambda a, b: function(a, b))


# Their results share their first argument's memory. ``view`` and ``expand`` are given the shape of their result.
VIEWS: dict[str, Function] = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "t": lambda x: x.T,
    "transpose": lambda x, dim0, dim1: np.swapaxes(x, dim0, dim1),
    "permute": lambda x, dims: np.transpose(x, dims),
    "view": _view,
    "_unsafe_view": _view,
    "expand": lambda x, shape, implicit=False: np.broadcast_to(x, shape),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "squeeze": _squeeze,
    "slice": _slice,
    "select": _along,
    "unbind": lambda x, dim=0: [_along(x, dim, index) for index in range(x.shape[dim])],
    **dict.fromkeys(("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"), _split),
}

PRODUCTS: dict[str, Function] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), lambda input, other: input @ other),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _addmm),
    "linear": _linear,
    "einsum": lambda equation, operands: np.einsum(equation, *operands),
}

_UNARY = "abs ceil cos exp exp2 expm1 floor isnan log log10 log1p log2 logical_not reciprocal sin sqrt tanh trunc"
_BINARY = "logaddexp logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor maximum minimum"

OPERATORS: dict[str, Function] = {
    **VIEWS,
    **PRODUCTS,
    **{name: _plainly(getattr(np, name), 1) for name in _UNARY.split()},
    **{name: _plainly(getattr(np, name), 2) for name in _BINARY.split()},
    **{name: _plainly(getattr(operator, name), 2) for name in ("mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _plainly(getattr(ops, name), 1) for name in ("sigmoid", "relu", "silu")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "div": _divide,
    "floor_divide": lambda a, b: a // b,
    "neg": lambda x: -x,
    **dict.fromkeys(("sign", "sgn"), lambda x: np.where(x != x, 0, np.sign(x))),
    "xlogy": _xlogy,
    "sinc": _sinc,
    "round": _round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: elementwise(x.tracer, Op.erf, x),
    "bitwise_not": lambda x: ~x,
    "clone": lambda x: x.copy(),
    "_to_copy": _to_copy,
    "copy": lambda x, source, non_blocking=False: source + np.zeros_like(x, "f4"),
    "fill": lambda x, value: np.full_like(x, value),
    "zero": partial(_fill, 0),
    "zeros_like": partial(_fill, 0),
    "empty_like": partial(_fill, 0),
    "ones_like": partial(_fill, 1),
    "full_like": lambda x, value, dtype=None: _fill(value, x, dtype),
    "where": lambda condition, a, b: np.where(condition, a, b),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "index": _index,
    "index_put": _index_put,
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "clamp_min": lambda x, min: np.clip(x, min, None),
    "clamp_max": lambda x, max: np.clip(x, None, max),
    "heaviside": lambda x, values: np.where(x == 0, values, x > 0),
    "lerp": _lerp,
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "leaky_relu": lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: [ops.log_sigmoid(x)],
    "gelu": _gelu,
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "repeat": _repeat,
    "roll": _roll,
    "flip": _flip,
    "constant_pad_nd": _pad,
    **{name: partial(_reduce, getattr(np, name)) for name in ("sum", "mean", "amax", "amin")},
    "max": partial(_extreme, np.max),
    "min": partial(_extreme, np.min),
    "var": partial(_spread, np.var),
    "std": partial(_spread, lambda *args, **keywords: _root(np.var(*args, **keywords))),
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda *args: _batch_norm(*(*args[:5], False, *args[5:])),
    "_weight_norm_interface": _weight_norm,
}
# Only their first result is made: the others are for PyTorch's backward.
WITH_BY_PRODUCTS = (
    "log_sigmoid_forward",
    "native_layer_norm",
    "native_group_norm",
    "native_batch_norm",
    "_native_batch_norm_legit_no_training",
    "_weight_norm_interface",
)
