"""The arrays that a user's step captured. Each run copies them in, so that edits in place count."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory
from rnnl.engines.runtime.plan import Executor, Run
from rnnl.primitives.reorder import reorder


class CapturingExecutor:
    def __init__(
        self,
        make: Callable[[], Executor],
        arrays: Mapping[str, Array],
        layouts: Mapping[str, MemoryDesc],
        engine: Engine,
    ) -> None:
        self._inner, self._arrays = make(), arrays
        self._copies = {name: Memory(layouts[name], engine) for name in arrays}

    def bind(self, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> Run:
        inner = self._inner.bind(stream, {**memories, **self._copies}, extent)

        def run() -> None:
            for name, array in self._arrays.items():
                reorder(array if array.ndim else array[None], self._copies[name], stream=stream)
            inner()

        return run
