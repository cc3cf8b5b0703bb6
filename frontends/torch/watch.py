"""Notices that a frozen module's parameters have changed, cheaply enough for every call."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rnnl.frontends.torch import tensors

_SAMPLE_BYTES = 256


class _Mark(NamedTuple):
    tensor: Tensor
    alias: Tensor  # keeps the storage alive, so that no later one gets its address
    address: int
    version: int  # negative for an inference tensor, which has none
    head: memoryview
    sample: bytes  # what ``head`` held


class Watch:
    """Sees a tensor that is replaced, moved or written in place.

    PyTorch does not count a write through ``.data`` or by a fused optimizer, so the first values are compared too.
    """

    def __init__(self, module: nn.Module) -> None:
        self._marks = [
            (table, name, *_mark(tensor))
            for each in module.modules()  # a parametrization is a submodule
            for table in (each._parameters, each._buffers)
            for name, tensor in table.items()
            if tensor is not None and tensors.has_bytes(tensor)
        ]

    def changed(self) -> str | None:
        """The name of the first one that has."""
        for table, name, tensor, _, address, version, head, sample in self._marks:
            if table.get(name) is not tensor or tensor.data_ptr() != address:  # first, as head may be freed memory
                return name
            if (version >= 0 and tensor._version != version) or head.tobytes() != sample:
                return name
        return None


def _mark(tensor: Tensor) -> _Mark:
    head, version = tensors.first_bytes(tensor, _SAMPLE_BYTES), -1 if torch.is_inference(tensor) else tensor._version
    return _Mark(tensor, tensor.detach(), tensor.data_ptr(), version, head, head.tobytes())
