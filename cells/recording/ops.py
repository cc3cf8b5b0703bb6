"""The functions of ``rnnl.ops``. Each takes a traced array or a plain one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rnnl.cells.operations import TABLE
from rnnl.cells.recording.stand_ins import StandIn, called
from rnnl.cells.tracing.algebra import elementwise
from rnnl.cells.tracing.arrays import Traced

F = TypeVar("F", bound=Callable[..., Any])


def _plain_in_float64(function: F) -> F:
    """A plain array is rounded to its own type once, at the end: in f16, the squares of a norm would overflow."""
    name = f"ops.{function.__name__}"

    @functools.wraps(function)
    def wrapper(x: Any, *args: Any, **keywords: Any) -> Any:
        if type(x) is StandIn:
            return called(x.recording, name, function, (x, *args), keywords)
        if isinstance(x, Traced):
            return function(x, *args, **keywords)
        x = np.asanyarray(x)
        with np.errstate(all="ignore"):
            result = function(x.astype(np.float64), *args, **keywords)
            return result.astype(x.dtype if x.dtype.kind in "fV" else np.float64)

    return cast(F, wrapper)


def _apply(op: str, x: Any) -> Any:
    return elementwise(x.recording, op, x) if isinstance(x, Traced) else TABLE[op].compute(x)


def stop_gradient(x: Any) -> Any:
    """``x``, through which no gradient passes."""
    if type(x) is StandIn:
        return called(x.recording, "ops.stop_gradient", stop_gradient, (x,), {})
    return elementwise(x.recording, "surrogate", x, 0) if isinstance(x, Traced) else x


@_plain_in_float64
def sigmoid(x: Any) -> Any:
    return _apply("logistic", x)


@_plain_in_float64
def softplus(x: Any) -> Any:
    return _apply("softplus", x)


@_plain_in_float64
def log_sigmoid(x: Any) -> Any:
    return -softplus(-x)


@_plain_in_float64
def relu(x: Any) -> Any:
    """Its slope at 0 is 0."""
    return np.where(x <= 0, np.zeros_like(x), x)


@_plain_in_float64
def silu(x: Any) -> Any:
    return x * sigmoid(x)


@_plain_in_float64
def gelu(x: Any) -> Any:
    """The exact form, with erf."""
    return x * (0.5 * _apply("erf", x * math.sqrt(0.5)) + 0.5)


@_plain_in_float64
def softmax(x: Any) -> Any:
    """Over the last axis."""
    powers = np.exp(x - stop_gradient(x.max(-1, keepdims=True)))
    return powers * (1 / powers.sum(-1, keepdims=True))


@_plain_in_float64
def rms_norm(x: Any, eps: float = 1e-5) -> Any:
    """Over the last axis, with no gain."""
    return x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))


@_plain_in_float64
def layer_norm(x: Any, eps: float = 1e-5) -> Any:
    """Over the last axis, with no gain."""
    return rms_norm(x - x.mean(-1, keepdims=True), eps)
