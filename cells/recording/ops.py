"""The functions of ``rnnl.ops``. Each takes a traced array or a plain one."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.cells.operations import Op
from rnnl.cells.recording.notes import do_call
from rnnl.cells.recording.stand_ins import StandIn, called
from rnnl.cells.tracing.algebra import elementwise, lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.lookups import last_position, positions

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


def categorical(logits: Any, u: Any) -> Any:
    """The first index at which the running sum of ``softmax(logits)`` exceeds ``u``, which is in [0, 1).

    That is along the last axis, which ``u`` lacks. The index is int64, and never one of probability zero.
    It also takes PyTorch's tensors.
    """
    for operand in (logits, u):
        if type(operand) is StandIn:
            return called(operand.recorder, "ops.categorical", categorical, (logits, u), {})
        if isinstance(operand, Traced):
            tracer = operand.tracer
            logits, u = lifted(tracer, logits), lifted(tracer, u)
            count = _count_of_classes(logits, u)
            return _drawn(np, logits * 1.0, u, positions(tracer, count), last_position(tracer, count))
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(logits, torch.Tensor):
        u = u if isinstance(u, torch.Tensor) else torch.as_tensor(u, device=logits.device)
        count = _count_of_classes(logits, u)
        wide = logits if logits.dtype in (torch.float32, torch.float64) else logits.float()
        return _drawn(torch, wide, u, torch.arange(count, device=logits.device), count - 1)
    logits, u = np.asarray(logits, np.float64), np.asarray(u, np.float64)
    count = _count_of_classes(logits, u)
    with np.errstate(all="ignore"):
        return _drawn(np, logits, u, np.arange(count, dtype=np.int64), count - 1)


def _count_of_classes(logits: Any, u: Any) -> int:
    if not logits.ndim or u.ndim not in (0, logits.ndim - 1) or not (count := int(logits.shape[-1])):
        shapes = f"shapes {tuple(logits.shape)} and {tuple(u.shape)}"
        raise mismatch("ops.categorical", "logits of shape (N, classes), and u of shape (N,)", shapes)
    return count


def _drawn(library: Any, logits: Any, u: Any, places: Any, last: Any) -> Any:
    """``categorical``, in functions that NumPy and PyTorch share. ``places`` count the classes from 0 to ``last``."""
    powers = library.exp(logits - library.amax(logits, -1)[..., None])
    exceeds = powers.cumsum(-1) > (u * powers.sum(-1))[..., None]
    # One maximum finds the first class that exceeds u, or else the last one. Rounding may leave them all short of it.
    distances = last - places
    ranks = library.where(powers > 0, library.where(exceeds, distances, -distances), -last)
    return last - abs(library.amax(ranks, -1))
