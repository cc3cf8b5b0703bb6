"""Engine and Stream: where primitives run, and in what order."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any

from rnnl.cells.errors import Unimplemented, instance, integer, mismatch
from rnnl.descriptors.enums import EngineKind
from rnnl.engines.runtime import driver, machine
from rnnl.engines.runtime.device_queue import Queue

MAX_THREADS = 1024
OLDEST_GPU = (8, 0)


@dataclass(frozen=True, init=False, repr=False)
class Engine:
    """A device. ``threads`` is the most that one call may use: by default RNNL_NUM_THREADS, or the usable cores."""

    kind: EngineKind
    index: int
    threads: int

    def __init__(self, kind: EngineKind | str, index: int = 0, *, threads: int | None = None) -> None:
        kind = EngineKind(kind)
        if not self.count(kind):
            raise Unimplemented(f"no gpu engine: {driver.census()}")
        vars(self).update(
            kind=kind,
            index=integer("index", index, 0, self.count(kind) - 1),
            threads=_default_threads() if threads is None else integer("threads", threads, 1, MAX_THREADS),
        )
        if kind == "gpu" and (found := driver.device(self.index).capability) < OLDEST_GPU:
            raise Unimplemented(f"GPU {index} has compute capability {found}, and the kernels need {OLDEST_GPU}")

    @staticmethod
    def count(kind: EngineKind | str) -> int:
        """How many devices of this kind there are."""
        found = 1 if EngineKind(kind) == "cpu" else driver.census()
        return found if isinstance(found, int) else 0

    def __repr__(self) -> str:
        return f"Engine({self.kind!r}, {self.index}, threads={self.threads})"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Stream:
    """A queue of work on an engine. A CPU stream runs each piece at once; a GPU stream is asynchronous and in order.

    ``handle`` is a CUDA stream to use instead of a new one: its address, or an object with ``__cuda_stream__`` or
    ``cuda_stream``.
    """

    engine: Engine
    _queue: Queue | None
    _owner: object

    def __init__(self, engine: Engine, *, handle: object = None) -> None:
        queue = None
        if instance("engine", engine, Engine).kind == "gpu":
            device = driver.device(engine.index)
            queue = Queue(device, None) if handle is None else _borrowed_queue(device, _stream_address(handle))
        elif handle is not None:
            raise mismatch("handle", "None for a CPU engine", repr(handle))
        vars(self).update(engine=engine, _queue=queue, _owner=handle)

    @property
    def handle(self) -> int | None:
        """The address of the CUDA stream, or None on the CPU."""
        return self._queue.handle if self._queue else None

    def wait(self) -> None:
        """Return when all the work given to this stream is done. On a GPU, raise if it met bad contents."""
        if self._queue:
            self._queue.wait()

    def __repr__(self) -> str:
        return f"Stream({self.engine})"


def same_device(first: Engine, second: Engine) -> bool:
    return first.kind == second.kind and first.index == second.index


def queue_of(stream: Stream) -> Queue:
    assert stream._queue, "only a GPU stream has a queue"
    return stream._queue


@functools.lru_cache(maxsize=256)
def _borrowed_queue(device: driver.Device, handle: int) -> Queue:
    """Shared, so that wrapping a framework's stream at every call allocates nothing."""
    return Queue(device, handle)


def _stream_address(handle: Any) -> int:
    if protocol := getattr(handle, "__cuda_stream__", None):
        handle = (protocol() if callable(protocol) else protocol)[1]
    return integer("handle", getattr(handle, "cuda_stream", handle))


def _default_threads() -> int:
    text = os.environ.get("RNNL_NUM_THREADS", "").strip()
    if not text:
        return min(machine.usable_cores(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise mismatch("RNNL_NUM_THREADS", f"an integer from 1 to {MAX_THREADS}", repr(text))
    return int(text)
