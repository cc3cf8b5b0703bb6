"""An entry with tensors that its caller never sees: what is derived from weights, or captured by a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.engines.contract.plan import Addresses, Entry, Run, one_each
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.memory.memory import Memory, address_of
from rnnl.primitives.reorder import reorder_once


class _WorkingState(NamedTuple):
    """An entry and the hidden tensors, for one call at a time."""

    entry: Entry
    memories: list[Memory]


class WithOwnMemory(Entry):
    """Wraps another entry, and gives each concurrent call its own copy of the hidden tensors."""

    def __init__(
        self,
        make: Callable[[], Entry],
        engine: Engine,
        layouts: Sequence[MemoryDesc],
        position: int,
        sources: Sequence[Array] = (),
    ) -> None:
        """``make`` gives an entry that takes the addresses of these tensors at ``position`` among the caller's.

        Each call copies ``sources`` into the first of them, so that edits in place count.
        """
        self._make = make
        self._engine = engine
        self._layouts = layouts
        self._position = position
        self._sources = [source if source.ndim else source[None] for source in sources]
        self._idle: list[_WorkingState] = []
        make()  # so that the kernels are compiled now, and not at the first call

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            state = self._idle.pop()
        except IndexError:
            state = self._new_state()
        self._fill(state, stream)
        state.entry.run(stream, steps, batch, self._with_own(state, addresses), (owners, state))
        self._idle.append(state)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        def bound() -> Run:
            state = self._new_state()
            inner = state.entry.bind(stream, steps, batch, self._with_own(state, addresses), (owners, state))

            def run() -> None:
                self._fill(state, stream)
                inner()

            return run

        return one_each(bound)

    def _new_state(self) -> _WorkingState:
        return _WorkingState(self._make(), [Memory(layout, self._engine) for layout in self._layouts])

    def _fill(self, state: _WorkingState, stream: Stream) -> None:
        for source, memory in zip(self._sources, state.memories):
            reorder_once(source, memory, stream=stream)

    def _with_own(self, state: _WorkingState, addresses: Addresses) -> Addresses:
        return [*addresses[: self._position], *map(address_of, state.memories), *addresses[self._position :]]
