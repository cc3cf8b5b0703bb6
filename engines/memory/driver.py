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
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rnnl.base.errors import Error, OutOfMemory
from rnnl.engines.memory.buffers import Array, address_of
from rnnl.engines.system import forks

INSTALL_ADVICE = 'pip install ".[cuda13]" in a clone of rnnl, or ".[cuda12]" for a driver of CUDA 12'
LEGACY_STREAM = 1  # the default stream, as the driver, DLPack and __cuda_array_interface__ all number it
PER_THREAD_STREAM = 2

_ATTRIBUTES = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "MEMORY_POOLS_SUPPORTED")
_LAUNCHER = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel", "cuGraphLaunch")
_LAUNCHER_VERSION = 12000  # of CUDA, whose signatures those are called with
_PARAMETERS = (ctypes.c_uint64, ctypes.c_uint32)
_SLOTS, _SLOT_BYTES = 64, 1 << 18  # of pinned memory, for uploads


class KernelLaunch(NamedTuple):
    function: int
    grid: tuple[int, int, int]
    threads: int
    job: int  # the address of the kernel's records
    step: int


class Launcher(NamedTuple):
    """What native code needs to queue work: a context, and the addresses of the driver's functions."""

    context: int
    push_context: int
    pop_context: int
    launch: int
    replay: int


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
        context = _call("cuDevicePrimaryCtxRetain", handle)
        functions = (int(_call("cuGetProcAddress", name.encode(), _LAUNCHER_VERSION, 0)) for name in _LAUNCHER)
        self.launcher = Launcher(int(context), *functions)
        self._current = _Current(self.launcher)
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
            with self._current:
                for start, (slot, copied) in zip(range(0, data.nbytes, _SLOT_BYTES), self._slots):
                    size = min(_SLOT_BYTES, data.nbytes - start)
                    _call("cuEventSynchronize", copied)
                    ctypes.memmove(slot, address_of(data) + start, size)
                    _call("cuMemcpyHtoDAsync", address + start, slot, size, stream)
                    _call("cuEventRecord", copied, stream)

    def download(self, address: int, size: int, stream: int) -> Array:
        data = np.empty(size, np.uint8)
        self._do("cuMemcpyDtoHAsync", data.ctypes.data, address, size, stream)
        self.synchronize(stream)
        return data

    def load(self, ptx: str, entry: str) -> int:
        """The handle of a function, compiled from PTX by the driver."""
        image = np.frombuffer(ptx.encode() + b"\0", np.uint8)
        return int(self._do("cuModuleGetFunction", self._do("cuModuleLoadData", image.ctypes.data), entry.encode()))

    def launch(self, launch: KernelLaunch, stream: int) -> None:
        function, grid, threads, *values = launch
        self._do("cuLaunchKernel", function, *grid, threads, 1, 1, 0, stream, (tuple(values), _PARAMETERS), 0)

    def new_graph(self, launches: Sequence[KernelLaunch]) -> int:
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
            return int(self._do("cuGraphInstantiate", graph, 0))
        finally:
            self._do("cuGraphDestroy", graph)

    def free_graph(self, graph: int) -> None:
        self._do("cuGraphExecDestroy", graph)

    def new_stream(self) -> int:
        """A stream that keeps its order with the default one, where frameworks work unless told otherwise."""
        return int(self._do("cuStreamCreate", 0))

    def free_stream(self, stream: int) -> None:
        self._do("cuStreamDestroy", stream)

    def is_capturing(self, stream: int) -> bool:
        """Whether a stream's work now goes into somebody's graph."""
        return bool(self._do("cuStreamIsCapturing", stream))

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
        with self._current:
            return _call(name, *arguments)


class _Current:
    """Makes a device's context the thread's current one for a while. It is quicker than by the bindings."""

    def __init__(self, launcher: Launcher) -> None:
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        self._push = functools.partial(signature(launcher.push_context), launcher.context)
        self._pop = functools.partial(signature(launcher.pop_context), ctypes.pointer(ctypes.c_void_p()))

    def __enter__(self) -> None:
        if status := self._push():
            _fail("cuCtxPushCurrent", _api().CUresult(status))

    def __exit__(self, *_: object) -> None:
        self._pop()


@functools.cache
def _api() -> Any:
    return forks.imported("cuda.bindings.driver")


def check_launches(status: int) -> None:
    """Raises for what the driver has answered native code."""
    if status:
        _fail("a launch", _api().CUresult(status))


def _call(name: str, *arguments: object) -> Any:
    answer = getattr(_api(), name)(*arguments)
    if answer[0]:
        _fail(name, answer[0])
    return answer[1] if len(answer) > 1 else None


def _fail(name: str, status: Any) -> NoReturn:
    kind = OutOfMemory if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else Error
    advice = "; the driver is too old for the kernels" if "PTX_VERSION" in status.name else ""
    raise kind(f"the CUDA driver answered {name} with {status.name}{advice}")
