"""Launch: one pass of a program, run on tensors. It checks all that the pass reads, and allocates what it writes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnl.frontends.shared.scanner import Pass
from rnnl.frontends.torch.scan.guards import Guard, guard_of
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.internals import _empty_strided_cpu, _len_torch_dispatch_stack

_data_ptr = Tensor.data_ptr
_MANY = 2**16  # elements


class Layout(NamedTuple):
    """A dense tensor whose shape is ``(T, N)[first_axis:] + dims``."""

    first_axis: int
    dims: tuple[int, ...]
    dtype: torch.dtype
    is_cleared: bool = False  # a new one is zeros, as the pass may end before it has written it all

    def shape(self, steps: int, batch: int) -> tuple[int, ...]:
        return (steps, batch)[self.first_axis :] + self.dims

    def empty(self, x: Tensor) -> Tensor:
        """A new tensor for a call on ``x``, which may be a tracer's."""
        shape = self.shape(x.shape[0], x.shape[1])
        return zeros(shape, self.dtype, x.device) if self.is_cleared else x.new_empty(shape, dtype=self.dtype)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the CPU they are NumPy's, whose pages take no time and no memory until they are touched."""
    if device.type != "cpu" or math.prod(shape) < _MANY:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


class _Repeated(NamedTuple):
    """What holds for every call whose tensors are like those of an earlier one, which could be read where they lay."""

    are_alike: Guard
    spans: list[tuple[int, int]]  # the bytes of an element of each, and of the whole
    new: list[tuple[Any, ...]]  # the shape, strides and type of each result
    extent: tuple[int, int]


class Launch:
    def __init__(
        self, one_pass: Pass, captured: Mapping[str, Tensor], read: Mapping[str, Layout], written: Mapping[str, Layout]
    ) -> None:
        """``read`` begins with x. ``captured`` has the program's own tensors."""
        self.one_pass = one_pass
        self._read = read
        self._written = list(written.values())
        self._captured = [*map(_data_ptr, captured.values())]
        names = [*captured, *read, *written, "workspace"]
        self._in_order = operator.itemgetter(*map(names.index, one_pass.args))
        engine = self._engine = one_pass.pd.engine
        self._device = torch.device("cpu") if engine.kind == "cpu" else torch.device("cuda", engine.index)
        # Only the CPU's stream is kept, as PyTorch's current stream of a GPU may change.
        self._host_stream = tensors.stream_for(engine) if engine.kind == "cpu" else None
        self._extent = (0, 0)  # of the latest call that was checked in full
        self._repeated: _Repeated | None = None
        self.converts_integers = False  # it has done so, and floats may not hold them

    def run(self, given: Sequence[Tensor], workspace: Tensor | None) -> list[Tensor]:
        """The results. A graph or a hook may hand over any tensor, so each is checked."""
        repeated = self._repeated
        if repeated and repeated.are_alike(*given) and (addresses := _addresses(given, repeated.spans)):
            steps, batch = repeated.extent
            results = [*starmap(_empty_strided_cpu, repeated.new)]  # in half the time of any other way
        else:
            steps, batch, _ = given[0].shape
            addresses, copies = self._checked(given, steps, batch)
            results = [layout.empty(given[0]) for layout in self._written]
            if not copies and not any(layout.is_cleared for layout in self._written):
                self._learn(given, results, (steps, batch))
        addresses = [*self._captured, *addresses, *map(_data_ptr, results)]
        if workspace is not None:
            size = max(workspace.numel(), self.one_pass.workspace_size(steps, batch))
            workspace = tensors.as_described("workspace", workspace, (size,), torch.uint8, self._device)
            addresses.append(workspace.data_ptr())
        stream = self._host_stream or tensors.stream_for(self._engine, given[0])
        self.one_pass.chain.run(stream, steps, batch, self._in_order(addresses))
        return results

    def _checked(self, given: Sequence[Tensor], steps: int, batch: int) -> tuple[list[int], list[Tensor]]:
        """The tensors' addresses, and the copies that some are of, which must outlive the run."""
        addresses, copies = [], []
        leading = (steps, batch), (batch,), ()
        for (name, (first_axis, dims, dtype, _)), tensor in zip(self._read.items(), given, strict=True):
            shape = leading[first_axis] + dims
            found = tensors.addresses((tensor,), (shape,), dtype, self._device)
            if found is None:
                if dtype.is_floating_point and not tensor.is_floating_point():
                    self.converts_integers |= tensor.itemsize > 2
                    tensor = tensor.to(dtype)
                copies.append(tensors.as_described(name, tensor, shape, dtype, self._device))
                found = [copies[-1].data_ptr()]
            addresses += found
        return addresses, copies

    def _learn(self, given: Sequence[Tensor], results: list[Tensor], extent: tuple[int, int]) -> None:
        """Notes what a call was like, unless T and N keep changing, when that would only cost time."""
        is_repeated = extent == self._extent
        self._extent = extent
        if is_repeated and self._host_stream and type(given[0]) is Tensor and not _len_torch_dispatch_stack():
            self._repeated = _Repeated(
                guard_of(given),
                [(tensor.itemsize, tensor.nbytes) for tensor in given],
                [(tuple(result.shape), result.stride(), result.dtype) for result in results],
                extent,
            )


def _addresses(given: Iterable[Tensor], spans: Iterable[tuple[int, int]]) -> list[int] | None:
    """The addresses of some dense tensors. None if the storage of one has been freed or shrunk."""
    found: list[Any] = []
    for tensor, (itemsize, size) in zip(given, spans):
        storage = tensor.untyped_storage()
        offset = tensor.storage_offset() * itemsize
        if storage.nbytes() < offset + size or not (start := storage.data_ptr()):
            return None
        found.append(start + offset)
    return found
