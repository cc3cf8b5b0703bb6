"""Operators that work along axes: reductions and norms, with PyTorch's gradients at ties."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rnnl.cells.recording import ops
from rnnl.cells.tracing.lookups import positions
from rnnl.cells.tracing.ufuncs import with_gradient_of
from rnnl.frontends.torch.scan.aten.types import Function, cast
from rnnl.frontends.torch.scan.places import MIXES_IN_TRAINING


def axes_of(x: Any, dim: Any) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(axis % x.ndim for axis in dims)) if x.ndim else ()


def _reduce(function: Function, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    x = x if dtype is None else cast(x, dtype)
    return function(x, axes_of(x, dim), keepdims=keepdim) if x.ndim else x.copy()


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


def _extreme(function: Function, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    """The maximum or the minimum. With an axis, the first of equal elements has all the gradient."""
    if not isinstance(dim, int):
        return _reduce(function, x) if dim is None else (np.maximum if function is np.max else np.minimum)(x, dim)
    peak = ops.stop_gradient(function(x, dim, keepdims=True))
    first = (np.argmax if function is np.max else np.argmin)(x, dim, keepdims=True)
    units = positions(x.tracer, x.dims[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    chosen = np.where(first == units, x, 0.0).sum(dim, keepdims=True)
    results = with_gradient_of(peak, chosen), first
    return results if keepdim else [np.squeeze(result, dim) for result in results]


def _topk(x: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if k != 1:
        x.tracer.refuse("topk of several elements", "use k = 1, or do it outside")
    return _extreme(np.max if largest else np.min, x, dim, True)


def _softmax(x: Any, dim: int, half_to_float: bool = False) -> Any:
    return np.swapaxes(ops.softmax(np.swapaxes(x, dim, -1)), dim, -1)


def _logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    peak = ops.stop_gradient(_reduce(np.max, x, dim, True))
    peak = np.where(abs(peak) == math.inf, 0, peak)
    result = np.log(_reduce(np.sum, np.exp(x - peak), dim, True)) + peak
    return result if keepdim else np.squeeze(result, axes_of(x, dim))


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


REDUCTIONS: dict[str, Function] = {
    **{name: partial(_reduce, getattr(np, name)) for name in ("sum", "mean", "amax", "amin", "any", "all")},
    "argmax": lambda x, dim=None, keepdim=False: np.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda x, dim=None, keepdim=False: np.argmin(x, dim, keepdims=keepdim),
    "cumsum": lambda x, dim, dtype=None: np.cumsum(x if dtype is None else cast(x, dtype), dim),
    "max": partial(_extreme, np.max),
    "min": partial(_extreme, np.min),
    "topk": _topk,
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
