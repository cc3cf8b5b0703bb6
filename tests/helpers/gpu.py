"""A stand-in for rnnl's driver module, on the PTX interpreter, and a stand-in for another library's GPU array."""

import collections
import contextlib
import ctypes
import functools
import itertools
import threading

import numpy as np

import rnnl
from helpers import ptx
from rnnl.base.errors import OutOfMemory
from rnnl.engines.memory import driver

DEFAULT_STREAMS = (0, 1)
WORD = ctypes.c_uint64
LAUNCH_TYPES = WORD, *[ctypes.c_uint] * 7, WORD, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p  # of cuLaunchKernel


def launch_of(function, shape, parameters, extra):
    assert list(shape[4:]) == [1, 1, 0] and not extra
    values = (kind.from_address(parameters[i]).value for i, kind in enumerate((WORD, ctypes.c_uint)))
    return function, tuple(shape[:3]), shape[3], *values


class InterpretedDevice:
    """Work runs as late as CUDA's rules of order allow, so a wait that is missing gives a wrong result."""

    index, processors = 0, 4

    def __init__(self, capability=(8, 0)):
        self.capability, self.machine = capability, ptx.Device()
        self.sizes, self.counts = {}, collections.Counter()
        self._work = collections.defaultdict(collections.deque)  # by stream, for those that have any
        self._given, self._done = collections.Counter(), collections.Counter()
        self._blocking, self._numbers = set(), itertools.count(0x1000, 0x10)
        self._lock, self._running, self._to_free = threading.RLock(), False, []
        self.capturing, self._handles = set(), [None]
        self._callbacks = [
            ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *arguments, call=call: call(*arguments) or 0)
            for call, types in ((lambda _: 0, [WORD]), (self._launch_from_c, LAUNCH_TYPES), (self.replay, [WORD] * 2))
        ]
        nothing, *others = (ctypes.cast(callback, ctypes.c_void_p).value for callback in self._callbacks)
        self.launcher = driver.Launcher(0, nothing, nothing, *others)

    def allocate(self, size, stream=None):
        assert size > 0
        if size >= 2**31:
            raise OutOfMemory
        with self._busy():
            address = self.machine.allocate(size)
            self.sizes[address] = size
        return address

    def free(self, address, stream=None):
        if stream is not None:
            self._enqueue(stream, lambda: (self.sizes.pop(address), self.machine.free(address)))
            return
        with self._lock:
            self._to_free.append(address)
            if not self._running:  # the collector may call this in the middle of a launch
                self.synchronize()
                while self._to_free:
                    del self.sizes[(address := self._to_free.pop())]
                    self.machine.free(address)

    def owns(self, address):
        return address >> 32 << 32 in self.sizes

    def zero(self, address, size, stream):
        self._enqueue(stream, lambda: self.machine.write(address, bytes(size)))

    def upload(self, address, data, stream):
        assert data.flags.c_contiguous
        self.counts["upload"] += 1
        self._enqueue(stream, functools.partial(self.machine.write, address, data.tobytes()))

    def download(self, address, size, stream):
        result = []
        self._enqueue(stream, lambda: result.append(self.machine.read(address, size)))
        self.synchronize(stream)
        return result[0]

    def load(self, text, entry):
        with self._busy():
            return self._handle_of(self.machine.load(text, entry))

    def launch(self, launch, stream):
        self.counts["launch"] += 1
        self._enqueue(stream, lambda: self._execute([launch]))

    def new_graph(self, launches):
        self.counts["new_graph"] += 1
        return self._handle_of(list(launches))

    def replay(self, graph, stream):
        graph = self._handles[graph]
        self.counts["replay"] += 1
        self.counts["nodes"] += len(graph)
        self._enqueue(stream, lambda: self._execute(graph))

    def new_stream(self, blocking=True):
        stream = next(self._numbers)
        self._blocking |= {stream} if blocking else set()
        return stream

    def free_stream(self, stream):
        self._blocking = self._blocking - {stream}

    def is_capturing(self, stream):
        return stream in self.capturing

    def new_event(self):
        return {}

    def record(self, event, stream):
        self._enqueue(stream, list)
        event.clear()
        event[stream or 1] = self._given[stream or 1]

    def follow(self, event, stream):
        self._enqueue(stream, list, event)

    def free_graph(self, handle):
        pass

    free_event = free_graph

    def synchronize(self, stream=None):
        with self._lock:
            if self._running:
                return
            self.counts["device waits" if stream is None else "stream waits"] += 1
            if stream in DEFAULT_STREAMS:
                self._enqueue(stream, list)
            with self._busy():
                for each in list(self._work) if stream is None else [stream or 1]:
                    self._run(each, self._given[each])

    def wait_for(self, event):
        with self._busy():
            for pair in event.items():
                self._run(*pair)

    @contextlib.contextmanager
    def counting(self):
        """Gives a Counter, which afterwards has what the context asked of the driver, and what its kernels did."""
        self.synchronize()
        found, asked, done = collections.Counter(), self.counts.copy(), collections.Counter(self.machine.counts())
        yield found
        found += self.counts - asked
        self.synchronize()
        found += collections.Counter(self.machine.counts()) - done
        found["kernels"] = found["launch"] + found["nodes"]

    @contextlib.contextmanager
    def _busy(self):
        with self._lock:
            self._running = True
            try:
                yield
            finally:
                self._running = False

    def _enqueue(self, stream, work, after=()):
        with self._lock:
            stream = stream or 1
            others = self._blocking & self._work.keys() if stream == 1 else [1] if stream in self._blocking else []
            self._work[stream].append(([*dict(after).items(), *((s, self._given[s]) for s in others)], work))
            self._given[stream] += 1

    def _run(self, stream, count):
        while self._done[stream] < count:
            earlier, work = self._work[stream][0]
            for pair in earlier:
                self._run(*pair)
            self._work[stream].popleft()
            if not self._work[stream]:
                del self._work[stream]
            self._done[stream] += 1
            work()

    def _handle_of(self, value):
        with self._lock:
            self._handles.append(value)
            return len(self._handles) - 1

    def _launch_from_c(self, function, *rest):
        *shape, stream, parameters, extra = rest
        self.launch(launch_of(function, shape, parameters, extra), stream)

    def _execute(self, launches):
        for function, grid, threads, *parameters in launches:
            self.machine.launch(self._handles[function], grid, (threads, 1, 1), 0, parameters)


def install(patch, device):
    """Make ``Engine("gpu")`` this device."""
    patch.setattr(driver, "census", lambda: 1)
    patch.setattr(driver, "device", lambda index: device)
    return rnnl.Engine("gpu")


class Foreign:
    """A GPU array of a library that has only __cuda_array_interface__: bytes of ``owner`` from ``offset`` on."""

    def __init__(self, owner, shape, dtype=np.uint8, offset=0, strides=None, read_only=False, **fields):
        self._owner, address = owner, owner.__cuda_array_interface__["data"][0] + offset
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "data": (address, read_only),
            "strides": strides,
            "version": 3,
        } | fields
