"""Engine and Stream: where primitives run, and in what order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rnnl.base.errors import Unimplemented, instance, integer, mismatch
from rnnl.descriptors.enums import EngineKind
from rnnl.engines.memory import device_buffers
from rnnl.engines.memory.device_queue import Queue
from rnnl.engines.memory.devices import DEVICES, ComputeDevice, HostQueue
from rnnl.engines.system import machine

MAX_THREADS = 1024


@dataclass(frozen=True, init=False, repr=False)
class Engine:
    """A device. ``threads`` is the most that one call may use: by default RNNL_NUM_THREADS, or the usable cores."""

    kind: EngineKind
    index: int
    threads: int
    if TYPE_CHECKING:  # no field, so that dataclasses.asdict gives the constructor's arguments
        _device: ComputeDevice

    def __init__(self, kind: EngineKind | str, index: int = 0, *, threads: int | None = None) -> None:
        kind = EngineKind(kind)
        if isinstance(found := DEVICES[kind].census(), str):
            raise Unimplemented(f"no {kind} engine: {found}")
        index = integer("index", index, 0, found - 1)
        self._set(kind, index, _default_threads() if threads is None else integer("threads", threads, 1, MAX_THREADS))
        device_of(self).check_supported()

    def _set(self, kind: EngineKind, index: int, threads: int) -> None:
        vars(self).update(kind=kind, index=index, threads=threads, _device=DEVICES[kind](index))

    @staticmethod
    def count(kind: EngineKind | str) -> int:
        """How many devices of this kind there are."""
        found = DEVICES[EngineKind(kind)].census()
        return found if isinstance(found, int) else 0

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self.kind, "index": self.index, "threads": self.threads}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._set(**state)  # unchecked: a file that names a GPU still opens where there is none

    def __repr__(self) -> str:
        return f"Engine({self.kind!r}, {self.index}, threads={self.threads})"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Stream:
    """A queue of work on an engine. A CPU stream runs each piece at once; a GPU stream is asynchronous and in order.

    ``handle`` is a CUDA stream to use instead of a new one: its address, or an object with ``__cuda_stream__`` or
    ``cuda_stream``.
    """

    engine: Engine
    _queue: Queue | HostQueue
    _owner: object
    _host = 0  # the address of another library's threads, on which a CPU stream runs instead of rnnl's own
    _lend: ClassVar[Any] = None  # on a framework's GPU stream, gives a tensor of so many bytes as a call's scratchpad

    def __init__(self, engine: Engine, *, handle: object = None) -> None:
        queue = device_of(instance("engine", engine, Engine)).queue(handle)
        vars(self).update(engine=engine, _queue=queue, _owner=handle)

    @property
    def handle(self) -> int | None:
        """The address of the CUDA stream, or None on the CPU."""
        return self._queue.handle

    def wait(self) -> None:
        """Return when all the work given to this stream is done. On a GPU, raise if it met bad contents."""
        self._queue.wait()

    def __copy__(self) -> Stream:
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.handle is not None:
            raise TypeError("a CUDA stream belongs to one process: pickle stream.engine instead")
        return {"engine": self.engine}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Stream.__init__(self, state["engine"])

    def __repr__(self) -> str:
        return f"Stream({self.engine})"


def device_of(engine: Engine) -> ComputeDevice:
    return engine._device


def same_device(first: Engine, second: Engine) -> bool:
    return first.kind == second.kind and first.index == second.index


def queue_of(stream: Stream) -> Queue:
    assert isinstance(stream._queue, Queue), "only a GPU stream has a queue of the driver's"
    return stream._queue


def queue_on(engine: Engine, stream: Stream | None) -> contextlib.AbstractContextManager[Queue | HostQueue]:
    """The stream's queue if it is on the engine's device; else one whose work is done when the context ends."""
    if stream and same_device(stream.engine, engine):
        return contextlib.nullcontext(stream._queue)
    return device_of(engine).idle_queue()


def engine_holding(name: str, data: object, near: Engine) -> Engine | None:
    """The GPU engine of another library's array, or None for host memory. ``near`` gives the index, if it has none."""
    if isinstance(data, np.ndarray) or (index := device_buffers.index_of(data)) is None:
        return None
    if not Engine.count("gpu"):
        raise mismatch(name, "host memory, as there is no GPU engine", "a CUDA array")
    return Engine("gpu", near.index if index < 0 else index)


def _default_threads() -> int:
    text = os.environ.get("RNNL_NUM_THREADS", "").strip()
    if not text:
        return min(machine.usable_cores(), MAX_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise mismatch("RNNL_NUM_THREADS", f"an integer from 1 to {MAX_THREADS}", repr(text))
    return int(text)
