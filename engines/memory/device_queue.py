"""Queue: the CUDA stream behind a Stream on a GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import numpy as np

from rnnl.base.errors import Error, Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.device_buffers import Allocation, Event, GrowingBuffer, order_of, release
from rnnl.engines.memory.driver import Device

_STATUS_BYTES = 16
_MOST_KEPT = 64


class Queue:
    """A stream of the driver, and a status in which kernels leave four words when they find bad contents."""

    def __init__(self, device: Device, handle: int | None) -> None:
        self.device = device
        self._owned = handle is None
        self.handle = device.new_stream() if handle is None else handle
        self._kept: dict[int, object] = {}
        if self._owned:
            kept = self._kept

            def close(stream: int) -> None:
                device.synchronize(stream)
                kept.clear()
                device.free_stream(stream)

            release(self, close, self.handle)
        self._status: Allocation | None = None
        self._explain: Callable[..., Error] | None = None
        self._lock = threading.Lock()
        self._jobs = GrowingBuffer(device, "the jobs")
        self._default_order = order_of(device)
        self._imports = 0
        self.done = Event(device)  # of all that was noted; it outlasts a borrowed stream

    @property
    def status(self) -> int:
        with self._lock:
            if not self._status:
                self._status = Allocation(self.device, "stream", _STATUS_BYTES)
                self.device.zero(self._status.address, _STATUS_BYTES, self.handle)
            return self._status.address

    def begin(self) -> None:
        """Wait for the imported arrays. This must come before any work on the caller's arrays."""
        if not self._owned:
            if self.device.is_capturing(self.handle):  # a replay would upload whatever a pinned slot holds by then
                raise Unimplemented("the stream is under CUDA graph capture, which rnnl's calls cannot be part of")
            self._imports = self._default_order.catch_up(self.handle, self._imports)

    def note(self, buffers: object, explain: Callable[..., Error] | None = None) -> None:
        """Note that work was queued on ``buffers``. If it may set the status, ``explain`` makes an error of the words.

        A framework reuses memory in the order of its own streams, but knows nothing of ours, so those keep it alive.
        """
        self._explain = explain or self._explain
        self.device.record(self.done.handle, self.handle)
        if not self._owned:
            self._default_order.worked(self.handle, self.done)
        else:
            self._kept[id(buffers)] = buffers
            if len(self._kept) > _MOST_KEPT:
                self._drain()

    @contextlib.contextmanager
    def lend(self, jobs: Array) -> Iterator[int]:
        """The address of ``jobs`` on the device, for the launches that are queued within the context."""
        with self._lock:
            address = self._jobs.address(jobs.nbytes, self.handle)
            self.device.upload(address, jobs, self.handle)
            yield address

    def wait(self) -> None:
        explain = self._explain
        self._explain = None
        self._drain()
        if explain:
            words = self.device.download(self.status, _STATUS_BYTES, self.handle).view(np.int32).tolist()
            if words[0]:
                self.device.zero(self.status, _STATUS_BYTES, self.handle)
                raise explain(*words)

    def _drain(self) -> None:
        done = [self._kept.pop(key, None) for key in list(self._kept)]
        self.device.synchronize(self.handle)
        done.clear()
