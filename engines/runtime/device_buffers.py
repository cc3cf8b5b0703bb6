"""Device bytes: allocated, or borrowed from another library without a copy.

They are described by NumPy arrays that point into the device, so that shapes, strides and overlaps are checked by the
same code as on the host. Such an array must never be read, and never leaves the library.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rnnl.cells.errors import Error, InvalidArguments, OutOfMemory, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.runtime import dlpack, loans
from rnnl.engines.runtime.buffers import Array, address_of, dtype_of
from rnnl.engines.runtime.driver import LEGACY_STREAM, Device

ALIGNMENT = 16  # of what kernels read in whole fragments


class DeviceArray(np.ndarray[Any, Any]):
    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on a GPU>"

    __str__ = __repr__


def release(owner: object, free: Callable[[Any], None], handle: Any) -> None:
    """Free a handle when its owner goes, but not at exit, nor in a forked child, which has no use of the device."""
    process = os.getpid()

    def finish() -> None:
        with contextlib.suppress(Error):  # a device that has failed says so to whoever uses it
            if os.getpid() == process:
                free(handle)

    weakref.finalize(owner, finish).atexit = False


class Allocation:
    def __init__(self, device: Device, name: str, size: int) -> None:
        try:
            self.size, self.address = size, device.allocate(max(size, 1))
        except OutOfMemory:
            raise OutOfMemory(f"{name}: cannot allocate {size} bytes on GPU {device.index}") from None
        release(self, device.free, self.address)


def allocate(device: Device, name: str, size: int) -> Array:
    """Zeroed bytes, ready for any stream."""
    allocation = Allocation(device, name, size)
    if size:
        device.zero(allocation.address, size, LEGACY_STREAM)
        device.synchronize(LEGACY_STREAM)
    return _described(allocation, {"shape": (size,), "typestr": "|u1", "data": (allocation.address, False)})


def borrow(device: Device, name: str, data: Any) -> Array:
    """A description of the very bytes of ``data``. Work that its library has queued for them comes first."""
    if isinstance(data, DeviceArray):
        return data
    try:
        if loans.is_tensor(data):
            loans.check_tensor(name, data)
        place = tuple(data.__dlpack_device__()) if hasattr(data, "__dlpack_device__") else None
        if place == (dlpack.CUDA, device.index):
            array, is_bf16 = dlpack.take_from_device(data, LEGACY_STREAM)
            return array.view(dtype_of(DataType.bf16) if is_bf16 else array.dtype, DeviceArray)
        interface = getattr(data, "__cuda_array_interface__", None)
        if interface and interface.get("mask") is None:
            array = _described(data, interface)
            if not array.size or device.owns(address_of(array)):
                if interface.get("stream") not in (None, LEGACY_STREAM):
                    device.synchronize(interface["stream"])
                return array.view(dtype_of(DataType.bf16)) if array.dtype == "V2" else array
    except InvalidArguments:
        raise
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArguments(f"{name}: cannot use the memory of this {type(data).__name__}: {error}") from None
    expected = f"an array on GPU {device.index} (DLPack or __cuda_array_interface__, with no mask)"
    raise mismatch(name, expected, f"a {type(data).__name__} that is not; reorder() copies between engines")


def index_of(data: Any) -> int | None:
    """The GPU on which an array says it lies; -1 if it does not say which, and None for host memory."""
    with contextlib.suppress(AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        kind, index = data.__dlpack_device__()
        return int(index) if kind == dlpack.CUDA else None
    return -1 if hasattr(data, "__cuda_array_interface__") else None


def aligned(name: str, array: Array, alignment: int) -> Array:
    """A load from any other address would end the process's use of the GPU."""
    if array.size and address_of(array) % alignment:
        raise mismatch(name, f"device memory at a multiple of {alignment} bytes", f"address {address_of(array):#x}")
    return array.view(DeviceArray)


def download(device: Device, array: Array, stream: int) -> Array:
    """A copy on the host, with the same strides."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    low, high = byte_bounds(array)
    data = device.download(low, high - low, stream)
    return np.ndarray(array.shape, array.dtype, data, address_of(array) - low, array.strides)


def interface_of(array: Array) -> dict[str, Any]:
    return {
        "shape": array.shape,
        "typestr": array.dtype.str,
        "data": (address_of(array) if array.size else 0, not array.flags.writeable),
        "strides": None if array.flags.c_contiguous else array.strides,
        "stream": LEGACY_STREAM,  # which waits for the streams that rnnl makes
        "version": 3,
    }


def _described(owner: object, interface: dict[str, Any]) -> Array:
    address, read_only = interface["data"]
    if np.dtype(interface["typestr"]).hasobject:
        raise TypeError("it holds Python objects")
    fields = {key: interface.get(key) for key in ("typestr", "strides")} | {"shape": tuple(interface["shape"])}
    fields |= {"data": (address or ALIGNMENT, read_only), "version": 3}  # NumPy takes no null pointer
    return np.asarray(SimpleNamespace(__array_interface__=fields, owner=owner)).view(DeviceArray)
