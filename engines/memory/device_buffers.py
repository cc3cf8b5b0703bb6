"""Device bytes: allocated, or borrowed from another library without a copy.

They are described by NumPy arrays that point into the device, so that shapes, strides and overlaps are checked by the
same code as on the host. Such an array must never be read, and never leaves the library.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from rnnl.base.errors import Error, InvalidArguments, OutOfMemory, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory import dlpack, loans
from rnnl.engines.memory.buffers import Array, address_of, dtype_of
from rnnl.engines.memory.driver import LEGACY_STREAM, Device

ALIGNMENT = 16  # of what kernels read in whole fragments


class DeviceArray(np.ndarray[Any, Any]):
    """An array that points into a GPU, and so refuses to compute or to print its values."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on a GPU>"

    __str__ = __repr__


def release(owner: object, free: Callable[[Any], None], handle: Any) -> weakref.finalize[[], object]:
    """Free a handle when its owner goes, but not at exit, nor in a forked child, which has no use of the device."""
    process = os.getpid()

    def finish() -> None:
        with contextlib.suppress(Error):  # a device that has failed says so to whoever uses it
            if os.getpid() == process:
                free(handle)

    finalizer = weakref.finalize(owner, finish)
    finalizer.atexit = False
    return finalizer


class Allocation:
    """Bytes on a device, which are freed with this object."""

    def __init__(self, device: Device, name: str, size: int, stream: int | None = None) -> None:
        try:
            self.size = size
            self.address = device.allocate(max(size, 1), stream)
        except OutOfMemory:
            raise OutOfMemory(f"{name}: cannot allocate {size} bytes on GPU {device.index}") from None
        self.finalizer = release(self, device.free, self.address)


class GrowingBuffer:
    """Working memory that is replaced in the order of a stream, so that a larger need makes nobody wait."""

    def __init__(self, device: Device, name: str) -> None:
        self._device = device
        self._name = name
        self._allocation: Allocation | None = None

    def address(self, size: int, stream: int) -> int:
        """The address of at least ``size`` bytes. All work on the earlier ones must come first in ``stream``."""
        if self._allocation and self._allocation.size < size:
            old = self._allocation
            self._allocation = None
            old.finalizer.detach()
            self._device.free(old.address, stream)
        self._allocation = self._allocation or Allocation(self._device, self._name, size, stream)
        return self._allocation.address


class Event:
    def __init__(self, device: Device) -> None:
        self.handle = device.new_event()
        release(self, device.free_event, self.handle)


class DefaultStreamOrder:
    """Keeps streams in order with the default one, in whose order arrays are imported and exported.

    The streams that rnnl makes keep that order by themselves. A borrowed one may be non-blocking, and needs events.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._event = Event(device)
        self._lock = threading.Lock()
        self._imports = 0
        self._unseen: dict[int, Event] = {}  # by stream, the work that the default one has not waited for

    def imported(self, stream: int) -> None:
        """Note the import of an array that is ready in the order of ``stream``."""
        with self._lock:
            self._order(stream, LEGACY_STREAM)
            self._imports += 1

    def catch_up(self, stream: int, seen: int) -> int:
        """The number of imports so far. A stream that has ``seen`` fewer is made to wait for them."""
        with self._lock:
            if seen != self._imports:
                self._order(LEGACY_STREAM, stream)
            return self._imports

    def worked(self, stream: int, done: Event) -> None:
        """Note work on a borrowed stream, which the next export must wait for."""
        self._unseen[stream] = done

    def exporting(self) -> None:
        """Make the default stream wait for all the work that was noted."""
        with self._lock:
            while self._unseen:
                self._device.follow(self._unseen.popitem()[1].handle, LEGACY_STREAM)

    def _order(self, first: int, second: int) -> None:
        if first != second:
            self._device.record(self._event.handle, first)
            self._device.follow(self._event.handle, second)


_ORDERS: dict[Device, DefaultStreamOrder] = {}


def order_of(device: Device) -> DefaultStreamOrder:
    return _ORDERS.get(device) or _ORDERS.setdefault(
        device, DefaultStreamOrder(device)
    )  # one, even if threads meet here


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
        if place and place[0] in dlpack.ON_GPU and place[1] == device.index:
            array, is_bf16 = dlpack.take_from_device(data, LEGACY_STREAM)
            order_of(device).imported(LEGACY_STREAM)
            return array.view(dtype_of(DataType.bf16) if is_bf16 else array.dtype, DeviceArray)
        interface = getattr(data, "__cuda_array_interface__", None)
        if interface and interface.get("mask") is None:
            array = _described(data, interface)
            if not array.size or device.owns(address_of(array)):
                order_of(device).imported(interface.get("stream") or LEGACY_STREAM)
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
        return int(index) if kind in dlpack.ON_GPU else None
    return -1 if hasattr(data, "__cuda_array_interface__") else None


def aligned(name: str, array: Array, alignment: int) -> Array:
    """The array, if its address is aligned. A load from any other would end the process's use of the GPU."""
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


def interface_of(device: Device, array: Array) -> dict[str, Any]:
    order_of(device).exporting()
    return {
        "shape": array.shape,
        "typestr": array.dtype.str,
        "data": (address_of(array) if array.size else 0, not array.flags.writeable),
        "strides": None if array.flags.c_contiguous else array.strides,
        "stream": LEGACY_STREAM,
        "version": 3,
    }


def _described(owner: object, interface: dict[str, Any]) -> Array:
    address, read_only = interface["data"]
    if np.dtype(interface["typestr"]).hasobject:
        raise TypeError("it holds Python objects")
    fields = {key: interface.get(key) for key in ("typestr", "strides")} | {"shape": tuple(interface["shape"])}
    fields |= {"data": (address or ALIGNMENT, read_only), "version": 3}  # NumPy takes no null pointer
    return np.asarray(SimpleNamespace(__array_interface__=fields, owner=owner)).view(DeviceArray)
