"""Staging: how the front ends on NumPy arrays reach an engine whose memory is not the host's."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import CACHE_LINE, Array
from rnnl.engines.memory.engine import Engine, Stream, device_of
from rnnl.engines.memory.memory import Memory, address_of
from rnnl.primitives.reorder import reorder


class Staging:
    """Gives the addresses of one call, and keeps their memory alive. On the host, they are the arrays' own.

    Elsewhere an array must be dense in some order of its axes, unless it comes with a layout.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream, self._in_place = stream, device_of(stream.engine).is_host
        self._alive: list[object] = []
        self._results: list[tuple[Array, Memory]] = []

    def given(self, array: Array, layout: MemoryDesc | None = None) -> int:
        if self._in_place:
            self._alive.append(array)
            return buffers.address_of(array)
        source = array if layout else _bytes(array)
        return address_of(reorder(source, self._memory(layout or array.nbytes), stream=self.stream))

    def result(self, array: Array, layout: MemoryDesc | None = None) -> int:
        """``finish`` fills it."""
        if self._in_place:
            return self.given(array)
        self._results.append((array if layout else _bytes(array), self._memory(layout or array.nbytes)))
        return address_of(self._results[-1][1])

    def all_given(self, arrays: Sequence[Array]) -> list[int]:
        if self._in_place:
            self._alive += arrays
            return buffers.addresses_of(arrays)
        return [*map(self.given, arrays)]

    def all_results(self, arrays: Sequence[Array]) -> list[int]:
        return self.all_given(arrays) if self._in_place else [*map(self.result, arrays)]

    def spare(self, size: int) -> int:
        if not self._in_place:
            return address_of(self._memory(size))
        address = self.given(np.empty(size + CACHE_LINE, np.uint8))
        return address + -address % CACHE_LINE

    def finish(self) -> None:
        self.stream.wait()
        for array, memory in self._results:
            array[...] = memory.numpy()

    def _memory(self, layout: MemoryDesc | int) -> Memory:
        memory = Memory(
            layout if isinstance(layout, MemoryDesc) else MemoryDesc((layout,), "u8", "x"), self.stream.engine
        )
        self._alive.append(memory)
        return memory


@functools.lru_cache(maxsize=16)
def host_stream(engine: Engine) -> Stream | None:
    """A stream that all callers may share. A GPU has none, as it reports errors to whoever waits for it."""
    return Stream(engine) if device_of(engine).is_host else None


def _bytes(array: Array) -> Array:
    return array.ravel("K").view(np.uint8)
