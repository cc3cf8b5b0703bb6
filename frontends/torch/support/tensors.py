"""Tensors as addresses, with the checks that the runner leaves to its callers, and their engines and streams."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory import buffers, loans
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.frontends.torch.support.internals import LIBRARY_PATH, _has_storage, _neg_view, current_cuda_stream
from rnnl.primitives.back_ends import guest_stream, lending_stream

DATA_TYPES = {torch.float32: DataType.f32, torch.bfloat16: DataType.bf16, torch.float16: DataType.f16}
TORCH_TYPES = {ours: theirs for theirs, ours in DATA_TYPES.items()}

_HUGE_PAGES_FROM = 4 << 20  # NumPy asks for them; PyTorch does not, and takes a fault every 4 KiB
_NO_DISPATCH = Tensor.__torch_dispatch__


class ShapeError(InvalidArguments, RuntimeError):
    """Also a RuntimeError, which is what ``torch.nn`` raises for most tensors that do not fit."""


def has_bytes(tensor: Tensor) -> bool:
    """Whether a tensor's storage holds its values. That of a sparse, fake or distributed tensor does not."""
    return tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is _NO_DISPATCH


def has_kernels(x: Tensor) -> bool:
    return x.dtype in DATA_TYPES and (x.is_cpu or x.is_cuda) and x.numel() > 0


def needs_gradient(*values: Any) -> bool:
    """Whether autograd records a call on these values. ``torch.compile`` can read this."""
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)


def addresses(
    tensors: Iterable[Any], shapes: Iterable[Sequence[int]], dtype: torch.dtype, device: torch.device
) -> list[int] | None:
    """The tensors' addresses. None unless each is as described, and a kernel can read it where it lies."""
    itemsize = dtype.itemsize
    found = []
    try:
        for tensor, shape in zip(tensors, shapes):
            storage = tensor.untyped_storage()
            offset = tensor.storage_offset() * itemsize
            if not (
                tensor.shape == shape
                and tensor.dtype is dtype
                and tensor.device == device
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and type(tensor).__torch_dispatch__ is _NO_DISPATCH
                and storage.nbytes() >= offset + tensor.nbytes
                and (start := storage.data_ptr())
            ):
                return None
            found.append(start + offset)
    except (AttributeError, RuntimeError):  # it is no tensor, or has no storage
        return None
    return found


def check(name: str, tensor: Any, shape: Sequence[int], like: Tensor) -> None:
    """Raises for a fault that no copy would mend. ``torch.compile`` can read this."""
    if not isinstance(tensor, Tensor):
        raise ShapeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ShapeError(
            f"{name}: expected a dense tensor, got a {'nested one' if tensor.is_nested else tensor.layout}"
        )
    if tensor.shape != shape:
        raise ShapeError(f"{name}: expected shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ShapeError(
            f"{name}: expected {like.dtype} on {like.device}, as the input is, got {tensor.dtype} on {tensor.device}"
        )


def check_storage(name: str, tensor: Tensor) -> None:
    """Raises if a tensor's storage has been freed or shrunk. PyTorch's own operators would read past its end."""
    if not has_bytes(tensor):
        raise ShapeError(f"{name}: expected a dense tensor with data of its own, got {type(tensor)}, {tensor.layout}")
    if _has_storage(tensor) and not tensor._is_zerotensor():
        loans.check_tensor(name, _neg_view(tensor) if tensor.is_neg() else tensor)


def readable(name: str, tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it that ``addresses`` takes."""
    if addresses((tensor,), (tensor.shape,), tensor.dtype, tensor.device):
        return tensor
    return copied(name, tensor)


def as_described(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor, or a copy that a kernel can read where it lies. Raises unless it has this shape, type and device."""
    if addresses((tensor,), (shape,), dtype, device):
        return tensor
    check(name, tensor, shape, torch.empty(0, dtype=dtype, device=device))
    return copied(name, tensor.detach())


def copied(name: str, tensor: Tensor) -> Tensor:
    check_storage(name, tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


def engine_for(device: torch.device, threads: int) -> Engine:
    return Engine("cpu", threads=threads) if device.type == "cpu" else Engine("gpu", device.index)


def stream_for(engine: Engine, like: Tensor | None = None) -> Stream:
    """A stream on PyTorch's threads, or its current CUDA stream, which keeps its work in order with ours.

    On a GPU, a call's scratchpad is then a tensor on the device of ``like``.
    """
    if engine.kind == "cpu":
        return guest_stream(engine, LIBRARY_PATH)
    lend = None if like is None else functools.partial(workspace, like=like)
    return lending_stream(engine, current_cuda_stream(engine.index), lend)


def workspace(size: int, like: Tensor) -> Tensor:
    if size < _HUGE_PAGES_FROM or not like.is_cpu:
        return like.new_empty(size, dtype=torch.uint8)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(raw[-buffers.address_of(raw) % CACHE_LINE :][:size])
