"""PackedStack: the weights of a stack, copied into the layouts that its primitives choose."""

from __future__ import annotations

from collections.abc import Callable

from rnnl.descriptors.memory_desc import MemoryDesc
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
