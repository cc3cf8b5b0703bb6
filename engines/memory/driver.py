"""The CUDA driver: allocate, copy, load and launch. This is the only module that needs a real GPU.

Streams, events, functions and graphs are opaque handles. Each call borrows the device's primary context, which
other libraries share, and leaves the thread's current one as it was.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import Error, OutOfMemory
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks

INSTALL_ADVICE = 'pip install ".[cuda13]" in a clone of rnnl, or ".[cuda12]" for a driver of CUDA 12'
LEGACY_STREAM = 1  # the default stream, as the driver, DLPack and __cuda_array_interface__ all number it
PER_THREAD_STREAM = 2

_ATTRIBUTES = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "MEMORY_POOLS_SUPPORTED")
_PARAMETERS = (ctypes.c_uint64, ctypes.c_uint32)
_SLOTS, _SLOT_BYTES = 64, 1 << 18  # of pinned memory, for uploads


class KernelLaunch(NamedTuple):
    function: object
    grid: tuple[int, int, int]
    threads: int
    job: int  # the address of the kernel's records
    step: int


@functools.cache
def census() -> int | str:
    """How many devices there are, or why there are none."""
    if not importlib.util.find_spec("numba_cuda"):
        return f"the package numba-cuda is missing: {INSTALL_ADVICE}"
    try:
        _call("cuInit", 0)
        return int(_call("cuDeviceGetCount")) or "the NVIDIA driver finds no device"
    except (Error, ImportError, OSError, RuntimeError) as error:
        return f"there is no working NVIDIA driver and device ({error})"


@functools.cache
def device(index: int) -> Device:
    return Device(index)


class Device:
    def __init__(self, index: int) -> None:
        handle = _call("cuDeviceGet", index)
        names = _api().CUdevice_attribute
        major, minor, self.processors, self._has_pools = (
            int(_call("cuDeviceGetAttribute", getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
            for name in _ATTRIBUTES
        )
        self.index = index
        self.capability = (major, minor)
        self._context = _call("cuDevicePrimaryCtxRetain", handle)
        self._slots: Iterator[tuple[int, Any]] | None = None
        self._uploading = threading.Lock()

    def allocate(self, size: int, stream: int | None = None) -> int:
        """The address, a multiple of 256, of bytes that may hold anything: at once, or in the order of a stream."""
        if stream is None or not self._has_pools:
            return int(self._do("cuMemAlloc", size))
        return int(self._do("cuMemAllocAsync", size, stream))

    def free(self, address: int, stream: int | None = None) -> None:
        """Free bytes in the order of a stream. Without one, or without memory pools, wait until the device is idle."""
        if stream is None or not self._has_pools:
            self.synchronize()
            self._do("cuMemFree", address)
        else:
            self._do("cuMemFreeAsync", address, stream)

    def owns(self, address: int) -> bool:
        ordinal = _api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            return int(self._do("cuPointerGetAttribute", ordinal, address)) == self.index
        except Error:
            return False

    def zero(self, address: int, size: int, stream: int) -> None:
        self._do("cuMemsetD8Async", address, 0, size, stream)

    def upload(self, address: int, data: Array, stream: int) -> None:
        """Queue a copy to the device. ``data`` is contiguous, and may change once this returns.

        CUDA promises neither that an asynchronous copy has read pageable memory by then, nor that it does not wait for
        the stream. So the bytes go through a ring of pinned slots, each with the event of its last copy.
        """
        with self._uploading:
            if not self._slots:
                pinned = int(self._do("cuMemHostAlloc", _SLOTS * _SLOT_BYTES, 0))
                self._slots = itertools.cycle([(pinned + i * _SLOT_BYTES, self.new_event()) for i in range(_SLOTS)])
            for start, (slot, copied) in zip(range(0, data.nbytes, _SLOT_BYTES), self._slots):
                size = min(_SLOT_BYTES, data.nbytes - start)
                self._do("cuEventSynchronize", copied)
                ctypes.memmove(slot, data.ctypes.data + start, size)
                self._do("cuMemcpyHtoDAsync", address + start, slot, size, stream)
                self.record(copied, stream)

    def download(self, address: int, size: int, stream: int) -> Array:
        data = np.empty(size, np.uint8)
        self._do("cuMemcpyDtoHAsync", data.ctypes.data, address, size, stream)
        self.synchronize(stream)
        return data

    def load(self, ptx: str, entry: str) -> object:
        """The handle of a function, compiled from PTX by the driver."""
        image = np.frombuffer(ptx.encode() + b"\0", np.uint8)
        return self._do("cuModuleGetFunction", self._do("cuModuleLoadData", image.ctypes.data), entry.encode())

    def launch(self, launch: KernelLaunch, stream: int) -> None:
        function, grid, threads, *values = launch
        self._do("cuLaunchKernel", function, *grid, threads, 1, 1, 0, stream, (tuple(values), _PARAMETERS), 0)

    def new_graph(self, launches: Sequence[KernelLaunch]) -> Any:
        """A graph of the launches in order. It is built node by node, as any thread could spoil a capture."""
        graph = self._do("cuGraphCreate", 0)
        try:
            previous: list[Any] = []
            for function, grid, threads, *values in launches:
                node = _api().CUDA_KERNEL_NODE_PARAMS()
                node.func, node.sharedMemBytes = function, 0
                node.gridDimX, node.gridDimY, node.gridDimZ = grid
                node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
                arguments = [kind(value) for kind, value in zip(_PARAMETERS, values)]
                pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
                node.kernelParams = ctypes.addressof(pointers)
                previous = [self._do("cuGraphAddKernelNode", graph, previous, len(previous), node)]
            return self._do("cuGraphInstantiate", graph, 0)
        finally:
            self._do("cuGraphDestroy", graph)

    def replay(self, graph: Any, stream: int) -> None:
        self._do("cuGraphLaunch", graph, stream)

    def free_graph(self, graph: Any) -> None:
        self._do("cuGraphExecDestroy", graph)

    def new_stream(self) -> int:
        """A stream that keeps its order with the default one, where frameworks work unless told otherwise."""
        return int(self._do("cuStreamCreate", 0))

    def free_stream(self, stream: int) -> None:
        self._do("cuStreamDestroy", stream)

    def new_event(self) -> Any:
        return self._do("cuEventCreate", _api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)

    def free_event(self, event: Any) -> None:
        self._do("cuEventDestroy", event)

    def record(self, event: Any, stream: int) -> None:
        self._do("cuEventRecord", event, stream)

    def follow(self, event: Any, stream: int) -> None:
        """What the stream gets from now on waits for the event's latest record."""
        self._do("cuStreamWaitEvent", stream, event, 0)

    def synchronize(self, stream: int | None = None) -> None:
        """Wait for one stream, or for all."""
        if stream is None:
            self._do("cuCtxSynchronize")
        else:
            self._do("cuStreamSynchronize", stream)

    def _do(self, name: str, *arguments: object) -> Any:
        _call("cuCtxPushCurrent", self._context)
        try:
            return _call(name, *arguments)
        finally:
            _api().cuCtxPopCurrent()


@functools.cache
def _api() -> Any:
    return forks.imported("cuda.bindings.driver")


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status.value:
        kind = OutOfMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else Error
        advice = "; the driver is too old for the kernels" if "PTX_VERSION" in status.name else ""
        raise kind(f"the CUDA driver answered {name} with {status.name}{advice}")
    return results[0] if results else None
