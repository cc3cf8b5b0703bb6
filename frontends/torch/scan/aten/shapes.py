"""Operators that only move elements: views, joins and pads."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.rows import Rows
from rnnl.cells.tracing.tracer import BatchSize
from rnnl.frontends.torch.scan.aten.reductions import axes_of
from rnnl.frontends.torch.scan.aten.types import Function

_TO_THE_END = 2**62


def _along(x: Any, dim: int, entry: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), entry)]


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    is_open = (isinstance(end, int) and end >= _TO_THE_END) or (isinstance(end, BatchSize) and end is x.shape[dim])
    return _along(x, dim, slice(start, None if is_open else end, None if step == 1 else step))


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    cuts = range(sizes, x.dims[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1].tolist()
    return np.split(x, list(cuts), dim)


def view(x: Any, shape: Sequence[Any]) -> Any:
    result = x.reshape(shape)
    if isinstance(result, Rows):  # PyTorch's strides may allow a view where NumPy would copy
        result.storage, result.merges = x.storage, x.merges
    return result


def _squeeze(x: Any, dim: Any = None) -> Any:
    return np.squeeze(x, tuple(axis for axis in axes_of(x, dim) if x.dims[axis] == 1))


def _repeat(x: Any, repeats: Sequence[Any]) -> Any:
    x = x[(None,) * (len(repeats) - x.ndim)]
    for axis, count in enumerate(repeats):
        if isinstance(count, BatchSize) and x.dims[axis] == 1:
            x = np.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))  # type: ignore[arg-type]
        elif operator.index(count) > 1:
            x.tracer.count(count)  # which refuses a huge one before it is worked through
            x = np.concatenate([x] * count, axis)
    return x.copy()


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


def pad_with(x: Any, pad: Sequence[int], value: float = 0) -> Any:
    for position in range(len(pad) // 2):
        dim = -1 - position
        before, after = pad[2 * position : 2 * position + 2]
        if before or after:
            edge = np.full_like(_slice(x, dim, 0, 1), value)
            ends = [[np.repeat(edge, count, dim)] if count > 0 else [] for count in (before, after)]
            x = np.concatenate([*ends[0], _slice(x, dim, max(-before, 0), min(after, 0) or None), *ends[1]], dim)
    return x.copy()


# Their results share their first argument's memory. ``view`` and ``expand`` are given the shape of their result.
VIEWS: dict[str, Function] = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "t": lambda x: x.T,
    "transpose": lambda x, dim0, dim1: np.swapaxes(x, dim0, dim1),
    "permute": lambda x, dims: np.transpose(x, dims),
    "view": view,
    "_unsafe_view": view,
    "expand": lambda x, shape, implicit=False: np.broadcast_to(x, shape),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
    "squeeze": _squeeze,
    "slice": _slice,
    "select": _along,
    "unbind": lambda x, dim=0: [_along(x, dim, index) for index in range(x.shape[dim])],
    **dict.fromkeys(("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes"), _split),
}


# Their results are new arrays.
COPIES: dict[str, Function] = {
    "cat": lambda tensors, dim=0: np.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "repeat": _repeat,
    "roll": _roll,
    "flip": _flip,
    "constant_pad_nd": pad_with,
    "tril": lambda x, diagonal=0: np.tril(x, diagonal),
    "triu": lambda x, diagonal=0: np.triu(x, diagonal),
    "index_put": _index_put,
}
