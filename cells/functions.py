"""The functions of ``rnnl.ops``. Each takes a traced array or a plain one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rnnl.cells.operations import TABLE
from rnnl.cells.tracing.algebra import elementwise
from rnnl.cells.tracing.arrays import Traced


def _array(x: Any) -> Any:
    return x if isinstance(x, Traced) else np.asanyarray(x)


def _apply(op: str, x: Any, *others: Any) -> Any:
    if isinstance(x, Traced):
        return elementwise(x.recording, op, x, *others)
    x = np.asanyarray(x)
    with np.errstate(all="ignore"):
        result = TABLE[op].compute(x.astype(np.float64), *others)
        return result.astype(x.dtype if x.dtype.kind in "fV" else np.float64)


def stop_gradient(x: Any) -> Any:
    """``x``, through which no gradient passes."""
    return elementwise(x.recording, "surrogate", x, 0) if isinstance(x, Traced) else x


def sigmoid(x: Any) -> Any:
    return _apply("logistic", x)


def softplus(x: Any) -> Any:
    return _apply("softplus", x)


def log_sigmoid(x: Any) -> Any:
    return -softplus(-_array(x))


def relu(x: Any) -> Any:
    """Its slope at 0 is 0."""
    x = _array(x)
    return np.where(x <= 0, np.zeros_like(x), x)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def gelu(x: Any) -> Any:
    """The exact form, with erf."""
    x = _array(x)
    return x * (0.5 * _apply("erf", x * math.sqrt(0.5)) + 0.5)


def softmax(x: Any) -> Any:
    """Over the last axis."""
    x = _array(x)
    powers = np.exp(x - stop_gradient(x.max(-1, keepdims=True)))
    return powers * (1 / powers.sum(-1, keepdims=True))


def rms_norm(x: Any, eps: float = 1e-5) -> Any:
    """Over the last axis, with no gain."""
    x = _array(x)
    return x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))


def layer_norm(x: Any, eps: float = 1e-5) -> Any:
    """Over the last axis, with no gain."""
    x = _array(x)
    return rms_norm(x - x.mean(-1, keepdims=True), eps)
