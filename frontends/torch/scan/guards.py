"""Guards: PyTorch's native test of whether tensors are like earlier ones, in all but their values and their places.

It compares class, type, device, shape, strides, ``requires_grad`` and flags such as ``is_neg``, and keeps no tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rnnl.frontends.torch.support.internals import TensorGuards

Guard = Callable[..., bool]


def guard_of(tensors: Sequence[Tensor]) -> Guard:
    """A test of as many arguments as there are tensors here."""
    if len({*map(id, tensors)}) == len(tensors):
        return _guard(tensors, None, None)
    guards = [guard_of([tensor]) for tensor in tensors]  # as one guard fails on a tensor that is given twice
    return lambda *others: len(others) == len(guards) and all(map(operator.call, guards, others))


def guard_of_rows(tensor: Tensor, free_axes: int) -> Guard:
    """A test of one tensor, which may have any strides, and any sizes along its first axes."""
    sizes = [None] * free_axes + list(tensor.shape[free_axes:])
    return _guard([tensor], [sizes], [[None] * len(sizes)])


def _guard(tensors: Any, sizes: Any, strides: Any) -> Guard:
    """With None for a size or a stride, any will do. With None for them all, they are the tensors' own."""
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
