"""All that differs between the kinds of engine, short of their kernels. Engine, Stream and Memory ask these objects."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from rnnl.base.errors import InvalidArguments, Unimplemented, integer, mismatch
from rnnl.descriptors.enums import EngineKind
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.engines.memory import buffers, device_buffers, dlpack, driver
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.device_queue import Queue

OLDEST_GPU = (8, 0)


class HostQueue:
    """The host runs each piece of work at once, so there is never any to wait for."""

    handle = None

    def wait(self) -> None:
        pass


_HOST_QUEUE = HostQueue()


@dataclass(frozen=True)
class ComputeDevice(ABC):
    """One device of a kind. Making the object touches no hardware."""

    index: int
    dlpack_kind: ClassVar[int]
    is_host: ClassVar[bool]  # NumPy can read its memory in place

    @staticmethod
    @abstractmethod
    def census() -> int | str:
        """How many devices there are of this kind, or why there are none."""

    @abstractmethod
    def check_supported(self) -> None: ...

    @abstractmethod
    def queue(self, handle: object) -> Queue | HostQueue:
        """A new queue, or that of another library's stream."""

    @abstractmethod
    def idle_queue(self) -> contextlib.AbstractContextManager[Queue | HostQueue]:
        """A queue for work without a stream. Its work follows all earlier work, and is done when the context ends."""

    @abstractmethod
    def allocate(self, name: str, size: int) -> Array:
        """Zeroed bytes."""

    @abstractmethod
    def bytes_at(self, address: int, size: int) -> Array:
        """An array that owns nothing."""

    @abstractmethod
    def borrow(self, name: str, data: object) -> Array:
        """An array over the very bytes of ``data``, which must lie on this device."""

    @abstractmethod
    def aligned(self, name: str, array: Array, desc: MemoryDesc) -> Array:
        """``array``, if kernels can read ``desc`` at its address."""

    @abstractmethod
    def to_numpy(self, array: Array, may_copy: bool = True) -> Array:
        """The values on the host, once all queued work is done."""

    @abstractmethod
    def to_dlpack(self, array: Array, **options: Any) -> object: ...

    def cuda_array_interface(self, array: Array) -> dict[str, Any]:
        raise AttributeError("only memory on a GPU has __cuda_array_interface__")


class Cpu(ComputeDevice):
    dlpack_kind = dlpack.CPU
    is_host = True

    @staticmethod
    def census() -> int:
        return 1

    def check_supported(self) -> None:
        pass

    def queue(self, handle: object) -> HostQueue:
        if handle is not None:
            raise mismatch("handle", "None for a CPU engine", repr(handle))
        return _HOST_QUEUE

    def idle_queue(self) -> contextlib.AbstractContextManager[HostQueue]:
        return contextlib.nullcontext(_HOST_QUEUE)

    allocate = staticmethod(buffers.allocate)
    bytes_at = staticmethod(buffers.bytes_at)
    borrow = staticmethod(buffers.borrow)
    to_dlpack = staticmethod(dlpack.give)

    def aligned(self, name: str, array: Array, desc: MemoryDesc) -> Array:
        return array

    def to_numpy(self, array: Array, may_copy: bool = True) -> Array:
        return array.view()


class Gpu(ComputeDevice):
    dlpack_kind = dlpack.CUDA
    is_host = False

    @staticmethod
    def census() -> int | str:
        return driver.census()

    @property
    def _driver(self) -> driver.Device:
        return driver.device(self.index)

    def check_supported(self) -> None:
        if (found := self._driver.capability) < OLDEST_GPU:
            raise Unimplemented(f"GPU {self.index} has compute capability {found}, and the kernels need {OLDEST_GPU}")

    def queue(self, handle: object) -> Queue:
        return Queue(self._driver, None) if handle is None else _borrowed_queue(self._driver, _stream_address(handle))

    @contextlib.contextmanager
    def idle_queue(self) -> Iterator[Queue]:
        queue = _default_queue(self._driver)
        queue.device.synchronize()
        try:
            yield queue
        finally:
            queue.wait()

    def allocate(self, name: str, size: int) -> Array:
        return device_buffers.allocate(self._driver, name, size)

    def bytes_at(self, address: int, size: int) -> Array:
        return buffers.bytes_at(address, size).view(device_buffers.DeviceArray)

    def borrow(self, name: str, data: object) -> Array:
        return device_buffers.borrow(self._driver, name, data)

    def aligned(self, name: str, array: Array, desc: MemoryDesc) -> Array:
        return device_buffers.aligned(name, array, array.itemsize if desc.strides else device_buffers.ALIGNMENT)

    def to_numpy(self, array: Array, may_copy: bool = True) -> Array:
        if not may_copy:
            raise InvalidArguments("GPU memory becomes a NumPy array only by a copy")
        self._driver.synchronize()
        return device_buffers.download(self._driver, array, driver.LEGACY_STREAM)

    def to_dlpack(self, array: Array, **options: Any) -> object:
        if options.get("copy") or options.get("dl_device") not in (None, (self.dlpack_kind, self.index)):
            raise BufferError("GPU memory is exported only in place; memory.numpy() and reorder() make copies")
        if options.get("stream") != -1:  # which asks for no synchronization
            self._driver.synchronize()
        return dlpack.give_from_device(array, self.index, options.get("max_version"))

    def cuda_array_interface(self, array: Array) -> dict[str, Any]:
        return device_buffers.interface_of(self._driver, array)


DEVICES: dict[EngineKind, type[ComputeDevice]] = {EngineKind.cpu: Cpu, EngineKind.gpu: Gpu}


@functools.lru_cache(maxsize=256)
def _borrowed_queue(device: driver.Device, handle: int) -> Queue:
    """One queue for each handle, so that wrapping a framework's stream at every call allocates nothing."""
    return Queue(device, handle)


@functools.cache
def _default_queue(device: driver.Device) -> Queue:
    """A queue on the default stream, apart from a borrowed one, whose wait reports only what its own work met."""
    return Queue(device, driver.LEGACY_STREAM)


def _stream_address(handle: Any) -> int:
    if protocol := getattr(handle, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    address = integer("handle", getattr(handle, "cuda_stream", handle))
    # One address names each thread's own default stream. The legacy one is in order with them all.
    return driver.LEGACY_STREAM if address == driver.PER_THREAD_STREAM else address
