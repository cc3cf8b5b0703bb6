"""Operators that pick elements by indices. A bad index makes the call raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnl.cells.recording import ops
from rnnl.cells.tracing.algebra import ALL
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.lookups import along_axis, from_start, looked_up, positions
from rnnl.frontends.torch.scan.aten.types import Function


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    rows = looked_up(weight, indices, counts_from_end=False)
    return rows if padding_idx < 0 else np.where((indices == padding_idx)[..., None], ops.stop_gradient(rows), rows)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    """Each index is None, a list of numbers, or a traced array."""
    if not any(isinstance(index, Traced) for index in indices):
        return x[tuple(ALL if index is None else index for index in indices)]
    if sum(index is not None for index in indices) > 1 or x.row_axis is not None:
        x.tracer.refuse("this indexing by a tensor", "use gather, or index weights by one tensor")
    axis = next(axis for axis, index in enumerate(indices) if index is not None)
    return np.take(x, indices[axis], axis)


def _index_select(x: Any, dim: int, index: Any) -> Any:
    if x.row_axis is None and index.row_axis is not None:
        rows: Any = looked_up(np.moveaxis(x, dim, 0), index, counts_from_end=False)
        return np.moveaxis(rows, 0, dim)
    places = index[tuple(ALL if axis == dim % x.ndim else None for axis in range(x.ndim))]
    return along_axis(x.tracer, x, places, dim, counts_from_end=False)


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    """Along the other axes PyTorch broadcasts nothing, and takes as much of x as the index has."""
    whole = dim % x.ndim, x.row_axis
    if index.row_axis not in whole or x.row_axis not in (index.row_axis, None):
        x.tracer.mixes_rows(f"a gather from shape {x.shape} by an index of shape {index.shape}")
    x = x[tuple(ALL if axis in whole else slice(length) for axis, length in enumerate(index.dims))]
    return along_axis(x.tracer, x, index, dim, counts_from_end=False)


def _scatter(x: Any, dim: int, index: Any, value: Any) -> Any:
    dim %= x.ndim
    if index.dims != (*x.dims[:dim], 1, *x.dims[dim + 1 :]) or index.row_axis != x.row_axis or dim == x.row_axis:
        x.tracer.refuse("a scatter of anything but one element to each line", "use torch.where")
    chosen = np.moveaxis(_one_hot(np.squeeze(index, dim), x.dims[dim]), -1, dim)
    if np.ndim(value):
        value = value[tuple(ALL if axis == x.row_axis else slice(length) for axis, length in enumerate(index.dims))]
    return np.where(chosen, value, x)


def _one_hot(tensor: Any, num_classes: int) -> Any:
    return from_start(tensor, num_classes, counts_from_end=False)[..., None] == positions(tensor.tracer, num_classes)


LOOKUPS: dict[str, Function] = {
    "embedding": _embedding,
    "index": _index,
    "index_select": _index_select,
    "gather": _gather,
    "scatter": _scatter,
    "one_hot": _one_hot,
}
