"""Element-wise operators, with PyTorch's gradients at kinks."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from rnnl.cells.operations import Op
from rnnl.cells.recording import ops
from rnnl.cells.tracing.algebra import elementwise
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.ufuncs import nearest_even
from rnnl.frontends.torch.scan.aten.types import Function, cast, numpy_type


def _to_copy(x: Any, dtype: torch.dtype | None = None) -> Any:
    return x.copy() if dtype is None else cast(x, dtype)


def scaled(value: Any, factor: Any) -> Any:
    return value if not isinstance(factor, Traced) and factor == 1 else value * factor


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return a // b
    return np.trunc(a / b) if rounding_mode else a / b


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


def _hardtanh(x: Any, min_val: float = -1, max_val: float = 1) -> Any:
    return np.where(x <= min_val, min_val, np.where(x >= max_val, max_val, x))


def _hardsigmoid(x: Any) -> Any:
    return np.where(x <= -3, 0, np.where(x >= 3, 1, x * (1 / 6) + 0.5))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return scaled(np.where(x > 0, x, scaled(np.expm1(scaled(np.where(x > 0, 0, x), input_scale)), alpha)), scale)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    smooth = scaled(ops.softplus(scaled(x, beta)), 1 / beta)
    if not isinstance(threshold, Traced) and threshold >= 20:  # from where the two agree in f32
        return smooth
    return np.where(x * beta > threshold, x, smooth)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return ops.gelu(x)
    return x * ops.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _fill(value: float, x: Any, dtype: torch.dtype | None = None) -> Any:
    return np.full_like(x, value, None if dtype is None else numpy_type(dtype))


def _plainly(function: Function, count: int) -> Function:
    """The function with a signature of ``count`` parameters, against which an operator's arguments are checked."""
    return (lambda x: function(x)) if count == 1 else (lambda a, b: function(a, b))


_UNARY = "abs ceil cos exp exp2 expm1 floor isnan log log10 log1p log2 logical_not reciprocal sin sqrt tanh trunc"
_BINARY = "logaddexp logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor maximum minimum"

POINTWISE: dict[str, Function] = {
    **{name: _plainly(getattr(np, name), 1) for name in _UNARY.split()},
    **{name: _plainly(getattr(np, name), 2) for name in _BINARY.split()},
    **{name: _plainly(getattr(operator, name), 2) for name in ("mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _plainly(getattr(ops, name), 1) for name in ("sigmoid", "relu", "silu")},
    "add": lambda a, b, alpha=1: a + scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - scaled(a, alpha),
    "div": _divide,
    "floor_divide": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "neg": lambda x: -x,
    **dict.fromkeys(("sign", "sgn"), lambda x: np.where(x != x, 0, np.sign(x))),
    "xlogy": _xlogy,
    "sinc": _sinc,
    "round": nearest_even,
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
}
