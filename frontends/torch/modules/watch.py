"""Watch: notices that tensors have been moved or written, cheaply enough for every call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from rnnl.engines.memory.buffers import Array, bytes_at
from rnnl.frontends.torch.support.internals import TensorGuards

_MOST_WHOLE = 8 << 10  # bytes of a matrix that are compared as fast as a sample of them is gathered

_data_ptr = Tensor.data_ptr
_nbytes = UntypedStorage.nbytes
_version_of = operator.attrgetter("_version")


class Watch:
    """Keeps the storages of some checked tensors alive, so that no other storage gets the address of one.

    Kernels that read the tensors in place need them to be *unmoved*. A copy needs them to be *unchanged* too.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.aliases = [tensor.detach() for tensor in tensors]
        self.addresses = [tensor.data_ptr() for tensor in tensors]
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self.storage_sizes = [*map(_nbytes, self._storages)]
        self._guard: Callable[..., bool] | None = None  # made at the first question, as many watches get none

    @classmethod
    def of_values(cls, tensors: Sequence[Tensor], are_matrices: Sequence[bool], can_learn: bool) -> Watch:
        """A watch that can also answer ``is_unchanged``.

        If the tensors ``can_learn``, any optimizer's step counts as a write, as a fused one leaves versions alone.
        """
        watch = cls(tensors)
        watch._remember_values(tensors, are_matrices, can_learn)
        return watch

    def _remember_values(self, tensors: Sequence[Tensor], are_matrices: Sequence[bool], can_learn: bool) -> None:
        self._unstepped = _STEPS.until_the_next() if can_learn else [True]
        self._tensors = tensors
        self._versioned = [tensor for tensor in tensors if not torch.is_inference(tensor)]
        self._versions = [*map(_version_of, self._versioned)]
        views = [_compared(tensor, is_matrix) for tensor, is_matrix in zip(tensors, are_matrices) if tensor.is_cpu]
        self._wholes = [(bytearray(view.data), view.data) for view in views if view.flags.c_contiguous]
        self._samples = [(view.tobytes(), view.tobytes) for view in views if not view.flags.c_contiguous]

    def is_unmoved(self, tensors: Sequence[Any]) -> bool:
        """Whether these tensors have the addresses, types and layouts of the watched ones."""
        try:
            return (
                [*map(_data_ptr, tensors)] == self.addresses
                and [*map(_nbytes, self._storages)] == self.storage_sizes
                and ((self._guard and self._guard(*tensors)) or self._have_their_layouts(tensors))
            )
        except (TypeError, RuntimeError):  # one is no tensor, or has no storage
            return False

    def is_unchanged(self, tensors: Sequence[Any]) -> bool:
        """Whether these are the very tensors that are watched, neither moved nor written.

        PyTorch does not count a write through ``.data`` or NumPy, so on the CPU values are compared too: all those of
        a vector, and some in every row and column of a matrix.
        """
        if not (
            self._unstepped
            and self.is_unmoved(tensors)  # before their values are read, as their memory may have been freed
            and all(map(operator.is_, tensors, self._tensors))
            and [*map(_version_of, self._versioned)] == self._versions
        ):
            return False
        for before, now in self._wholes:
            if before != now:  # a bytearray compares by memcmp
                return False
        for sample, gather in self._samples:  # noqa: SIM110  (a generator would take longer than the gathering)
            if sample != gather():
                return False
        return True

    def _have_their_layouts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the layouts are as they were. A guard of Dynamo's then answers faster, until a mode changes."""
        for tensor, alias in zip(tensors, self.aliases):
            if tensor.dtype != alias.dtype or not tensor.is_set_to(alias):
                return False
        self._guard = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return True


class _OptimizerSteps:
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


_STEPS = _OptimizerSteps()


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
