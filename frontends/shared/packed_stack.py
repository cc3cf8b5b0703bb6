"""PackedStack: the weights of a stack, copied into the layouts that its primitives choose."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.engines.memory import buffers
from rnnl.engines.memory.memory import Memory, address_of
from rnnl.frontends.shared.runner import Runner

Pack = Callable[[int, str, MemoryDesc], Memory]  # copies one weight, given its part's number, its name and its layout


class PackedStack:
    """Runners that agree on a layout share a copy. No copy is dropped, so addresses stay valid while this lives."""

    def __init__(self) -> None:
        self._copies: dict[object, Memory] = {}

    def addresses(self, runner: Runner, pack: Pack) -> list[int]:
        """The addresses of a runner's weights, in its order. Threads that race here at worst pack one twice."""
        engine = runner.stack.engine
        found = []
        for number, (part, pd) in enumerate(zip(runner.parts, runner.descs())):
            for name, _ in part.weights:
                layout = pd.arg_desc(name)
                key = engine.kind, engine.index, part.state, part.row, name, layout
                if key not in self._copies:
                    self._copies.setdefault(key, pack(number, name, layout))
                found.append(address_of(self._copies[key]))
        return found


def gathered(stacks: Iterable[PackedStack]) -> tuple[buffers.Array, dict[int, int]]:
    """One block with all the copies of these stacks of the CPU, which it empties, and the new address for each old one.

    Apart, each copy would fill up its last huge page.
    """
    tables = [stack._copies for stack in dict.fromkeys(stacks)]
    block = buffers.allocate("weights", sum(_room(copy) for table in tables for copy in table.values()))
    moves, start = {}, 0
    for table in tables:
        while table:
            _, copy = table.popitem()  # one by one, so that the memory is not needed twice
            moves[address_of(copy)] = place = buffers.address_of(block) + start
            ctypes.memmove(place, address_of(copy), copy.desc.size)
            start += _room(copy)
    return block, moves


def _room(copy: Memory) -> int:
    return copy.desc.size + -copy.desc.size % buffers.CACHE_LINE
