"""Watch: notices that the tensors of a packed copy have changed, cheaply enough for every call."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from rnnl.engines.memory.buffers import Array, bytes_at
from rnnl.frontends.torch.modules.located import Located

_MOST_WHOLE = 8 << 10  # bytes of a matrix that are compared as fast as a sample of them is gathered

_version_of = operator.attrgetter("_version")


class Watch:
    """Sees a tensor that is replaced, moved, reshaped or written in place.

    PyTorch does not count a write through ``.data`` or NumPy, so on the CPU values are compared too: all those of a
    vector, and some in every row and column of a matrix. The tensors' storages must have been checked.
    """

    __slots__ = ("_counted", "_located", "_samples", "_tensors", "_unstepped", "_versions", "_wholes")

    def __init__(self, tensors: Sequence[Tensor], are_matrices: Sequence[bool], can_learn: bool) -> None:
        """If they ``can_learn``, any optimizer's step counts as a change, as a fused one leaves versions alone."""
        self._unstepped = _STEPS.until_the_next() if can_learn else [True]
        self._tensors = tensors
        self._located = Located(tensors, [tensor.data_ptr() for tensor in tensors])
        self._counted = [tensor for tensor in tensors if not torch.is_inference(tensor)]  # others have no version
        self._versions = [*map(_version_of, self._counted)]
        views = [_compared(tensor, is_matrix) for tensor, is_matrix in zip(tensors, are_matrices) if tensor.is_cpu]
        self._wholes = [(bytearray(view.data), view.data) for view in views if view.flags.c_contiguous]
        self._samples = [(view.tobytes(), view.tobytes) for view in views if not view.flags.c_contiguous]

    def holds(self, tensors: Sequence[Any]) -> bool:
        """Whether these are the tensors that were watched, and as they were."""
        if not (
            self._unstepped
            and self._located.holds(tensors)  # before their values are read, as their memory may have been freed
            and all(map(operator.is_, tensors, self._tensors))
            and [*map(_version_of, self._counted)] == self._versions
        ):
            return False
        for before, now in self._wholes:
            if before != now:  # a bytearray compares by memcmp
                return False
        for sample, gather in self._samples:  # noqa: SIM110  (a generator would take longer than the gathering)
            if sample != gather():
                return False
        return True


class _Steps:
    """Tells the watches of the steps of all optimizers. It adds no hook to PyTorch until one of them asks."""

    def __init__(self) -> None:
        self._flag = [True]
        self._hook: object = None

    def until_the_next(self) -> list[bool]:
        """A list that the next step empties."""
        if self._hook is None:
            self._hook = register_optimizer_step_post_hook(lambda *_: self._flag.clear())
        if not self._flag:
            self._flag = [True]
        return self._flag


_STEPS = _Steps()


def _compared(tensor: Tensor, is_matrix: bool) -> Array:
    """A live view of the memory to compare. A matrix with more than two axes has its directions first."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    memory = bytes_at(tensor.data_ptr(), (last + 1) * tensor.itemsize if tensor.numel() else 0)
    if not is_matrix or len(memory) <= _MOST_WHOLE:
        return memory
    row_bytes = max(tensor.stride() if tensor.dim() == 2 else tensor.stride()[1:]) * tensor.itemsize
    word_bytes = math.gcd(8, row_bytes, len(memory))
    words, columns = memory.view(f"u{word_bytes}"), max(1, row_bytes // word_bytes)
    # An interval of at most a row meets every row. One without a factor in common with a row meets every column.
    interval = max(1, min(columns, len(words) // columns))
    while math.gcd(interval, columns) > 1:
        interval -= 1
    return words[::interval]
