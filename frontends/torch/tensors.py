"""Tensors as rnnl's memory, and the few copies around a primitive. All that differs between CPU and CUDA is here.

Large CPU tensors go through NumPy. PyTorch would share the work among its OpenMP threads, which then spin on the
cores that the primitive is about to need.
"""

from __future__ import annotations

import threading
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from rnnl.cells.errors import mismatch
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides, type_of
from rnnl.engines.runtime import buffers
from rnnl.engines.runtime.buffers import CACHE_LINE, Array
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory, wrap

DATA_TYPES = {torch.float32: DataType.f32, torch.bfloat16: DataType.bf16, torch.float16: DataType.f16}

SERIAL_ELEMENTS = 32768  # PyTorch keeps an element-wise operation of up to so many on one thread
_HUGE_PAGES_FROM = 4 << 20  # NumPy asks for them; PyTorch does not, and takes a fault every 4 KiB

_thread = threading.local()


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def has_bytes(tensor: Tensor) -> bool:
    """Not so for sparse, fake, distributed and other tensors that only stand for their values."""
    return tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, with its values in its bytes: those of a view with the negative bit have the other sign."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def engine_for(device: torch.device, threads: int) -> Engine:
    return Engine("cpu", threads=threads) if device.type == "cpu" else Engine("gpu", device.index)


def stream_for(engine: Engine) -> Stream:
    """PyTorch's current stream, so that its operations and its allocator stay in order with ours."""
    options = {} if engine.kind == "cpu" else {"handle": torch.cuda.current_stream(engine.index).cuda_stream}
    return Stream(engine, **options)


class Slot:
    """An argument of a primitive: the elements of a tensor from ``offset`` on, as ``desc`` lays them out."""

    def __init__(self, name: str, desc: MemoryDesc, engine: Engine, offset: int = 0) -> None:
        self.name, self.desc, self.engine, self.offset = name, desc, engine, offset
        self.dtype, self.strides = buffers.dtype_of(type_of(desc)), byte_strides(desc)

    def memory(self, tensor: Tensor) -> Memory:
        """Valid while ``tensor`` lives, whose shape, strides and type the caller has checked."""
        if on_host(tensor):
            return _memory_at(self, tensor.data_ptr())
        desc, start = self.desc, tensor.storage_offset() + self.offset
        return Memory(desc, self.engine, tensor.detach().as_strided(desc.dims, desc.strides or (), start))


@lru_cache(maxsize=4096)
def _memory_at(slot: Slot, address: int) -> Memory:
    """Owns nothing. Parameters stay put and the allocator repeats itself, so most calls wrap nothing anew."""
    flat = _bytes_at(_checked(slot.name, address) + slot.offset * slot.dtype.itemsize, slot.desc.size)
    return wrap(slot.name, slot.desc, slot.engine, np.ndarray(slot.desc.dims, slot.dtype, flat, 0, slot.strides))


def _checked(name: str, address: int) -> int:
    if not address:
        raise mismatch(name, "a tensor with data", "one whose storage has been freed")
    return address


def _bytes_at(address: int, size: int) -> Array:
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _rows(tensor: Tensor, count: int) -> Array:
    """A contiguous tensor as rows of bytes. ``numpy()`` knows no bf16, and forbids resizing the tensor for good."""
    return _bytes_at(_checked("tensor", tensor.data_ptr()), tensor.nbytes).reshape(count, -1)


def first_bytes(tensor: Tensor, most: int) -> memoryview:
    """A live view of the start of a tensor on the CPU, valid while its address stays. Elsewhere it is empty."""
    if not on_host(tensor) or not tensor.data_ptr() or not tensor.numel():
        return memoryview(b"")
    return _bytes_at(tensor.data_ptr(), min(most, tensor.nbytes if tensor.is_contiguous() else tensor.itemsize)).data


def scratchpad(size: int, like: Tensor) -> Tensor:
    """On the CPU each thread keeps one, which serves all its modules and only ever grows."""
    if not on_host(like):
        return like.new_empty(size, dtype=torch.uint8)
    if getattr(_thread, "size", -1) < size:
        _thread.scratchpad, _thread.size = torch.from_numpy(buffers.allocate("scratchpad", size)), size
    kept: Tensor = _thread.scratchpad
    return kept


def workspace(size: int, like: Tensor) -> Tensor:
    if size < _HUGE_PAGES_FROM or not on_host(like):
        return like.new_empty(size, dtype=torch.uint8)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return torch.from_numpy(raw[-buffers.address_of(raw) % CACHE_LINE :][:size])


def add_to(total: Tensor, part: Tensor) -> None:
    if on_host(total) and total.numel() > SERIAL_ELEMENTS and total.dtype == torch.float32:
        sums = _rows(total, 1).view(np.float32)
        with np.errstate(all="ignore"):
            sums += _rows(part, 1).view(np.float32)
    else:
        total.add_(part)


def gather_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """``tensor[rows]``, for a contiguous matrix."""
    if not on_host(tensor):
        return tensor.index_select(0, rows)
    result = tensor.new_empty(len(rows), tensor.shape[1])
    _rows(tensor, len(tensor)).take(rows.numpy(), 0, _rows(result, len(rows)), "clip")
    return result


def scatter_rows(tensor: Tensor, rows: Tensor, count: int) -> Tensor:
    """A matrix of ``count`` rows with those of a contiguous one at ``rows``. The others are left uninitialized."""
    result = tensor.new_empty(count, tensor.shape[1])
    if not on_host(tensor):
        return result.index_copy_(0, rows, tensor)
    _rows(result, count)[rows.numpy()] = _rows(tensor, len(tensor))
    return result
