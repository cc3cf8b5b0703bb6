"""The functions of ``rnnl.ops``. Each takes a traced array or a plain one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rnnl.cells.operations import Op
from rnnl.cells.recording.notes import do_call
from rnnl.cells.recording.stand_ins import StandIn, called
from rnnl.cells.tracing.algebra import elementwise
from rnnl.cells.tracing.arrays import Traced

F = TypeVar("F", bound=Callable[..., Any])


def _plain_in_float64(function: F) -> F:
    """The function for every kind of array. A plain one is rounded only at the end, as f16's squares would overflow."""
    name = f"ops.{function.__name__}"
    what = name, function

    @functools.wraps(function)
    def wrapper(x: Any, *args: Any, **keywords: Any) -> Any:
        if type(x) is StandIn:
            if not args and not keywords:  # the usual call, by a shorter way
                return x.recorder.noted((do_call, what, (x.slot,), ()))
            return called(x.recorder, name, function, (x, *args), keywords)
        if isinstance(x, Traced):
            return function(x, *args, **keywords)
        x = np.asanyarray(x)
        with np.errstate(all="ignore"):
            result = function(x.astype(np.float64), *args, **keywords)
            return result.astype(x.dtype if x.dtype.kind in "fV" else np.float64)

    return cast(F, wrapper)


def _apply(op: Op, x: Any) -> Any:
    return elementwise(x.tracer, op, x) if isinstance(x, Traced) else op.compute(x)


def stop_gradient(x: Any) -> Any:
    """``x``, through which no gradient passes."""
    if type(x) is StandIn:
        return called(x.recorder, "ops.stop_gradient", stop_gradient, (x,), {})
    return elementwise(x.tracer, Op.surrogate, x, 0) if isinstance(x, Traced) else x


@_plain_in_float64
def sigmoid(x: Any) -> Any:
    return _apply(Op.logistic, x)


@_plain_in_float64
def softplus(x: Any) -> Any:
    return _apply(Op.softplus, x)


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
    return x * (0.5 * _apply(Op.erf, x * math.sqrt(0.5)) + 0.5)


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
