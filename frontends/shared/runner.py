"""Runner: a stack's primitives, chained. It works on addresses, for any T and N, and keeps nothing for a shape.

Its callers check their own arrays or tensors, allocate all the memory, and keep it alive until the work is done.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnl.base.lazy import lazy
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.formulas import Size, Whole
from rnnl.engines.contract.plan import Link, Plan, Port, Wiring
from rnnl.engines.contract.strips import round_up
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.frontends.shared.stacks import Part, Stack, described, sequence, width_of
from rnnl.primitives.chain import Chain
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.sums import adder


class _Ports(NamedTuple):
    """The arguments of a chain that are a call's tensors, or their gradients."""

    x: Port
    y: Port
    initial: Sequence[Port]
    final: Sequence[Port]
    weights: Sequence[Sequence[Port]]  # of each part


@functools.lru_cache(maxsize=256)
def runner_of(stack: Stack) -> Runner:
    return Runner(stack)


class Runner:
    """Each pass is planned and compiled on its first use. Threads that race there at worst do the work twice.

    A pass is a Chain. The addresses that it takes are, in order:

    | pass | addresses |
    | --- | --- |
    | ``inference`` | the tensors; the validity; a spare of ``spare_size``, or anything if that is 0 |
    | ``training`` | the tensors; the validity; a reserve of ``reserve_size`` |
    | ``backward`` | the tensors, but for y and the final states; the validity; the reserve; a spare; the gradients |

    The tensors, and likewise their gradients, are x, y, any initial states, the final ones, and each part's weights.
    A final state may be the initial one.
    """

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.parts = [part for level in stack.levels for part in level]
        self.needs_spare = len(stack.levels) > 1  # in inference
        self._itemsize = stack.state_types[0].itemsize
        self._pitches = [width_of(level) * self._itemsize for level in stack.levels]  # of each one's output
        self._widest = max(self.parts[0].dims[2] * self._itemsize, *self._pitches)
        self._state_count = max(part.state + len(part.state_widths) for part in self.parts)
        self._described: dict[tuple[str, bool, bool], list[PrimitiveDesc]] = {}
        self._backward: dict[tuple[bool, bool], Chain] = {}

    def descs(
        self, prop_kind: str = "forward_inference", has_final: bool = True, adds: bool = False
    ) -> list[PrimitiveDesc]:
        """The primitive descriptor of each part. They say how format ``any`` is resolved, and compile nothing."""
        key = prop_kind, has_final, adds
        if key not in self._described:
            hints = self.descs("forward_training") if prop_kind == "backward" else [None] * len(self.parts)
            self._described[key] = [
                described(self.stack, part, width_of(self.stack.levels[level]), *key, hint)
                for (level, _, part), hint in zip(self._positions(), hints)
            ]
        return self._described[key]

    def spare_size(self, steps: int, batch: int, backward: bool = False) -> int:
        """The bytes that inference, or the backward pass, needs between its parts. 0 for one part."""
        count = min(2, len(self._pitches) - 1)  # the levels take turns with two sequences
        if backward and len(self.parts) > len(self._pitches):  # and the parts of one level add up their dx
            count += 1
        size: int = count * self._room(steps, batch)
        return size

    def reserve_size(self, steps: int, batch: int) -> int:
        """The bytes that training keeps for the backward pass."""
        size: int = self._reserve(steps, batch)[-1]
        return size

    @lazy
    def inference(self) -> Chain:
        slots = map(Port, itertools.count())
        tensors = self._tensors(slots)
        *validity, spare = itertools.islice(slots, len(self.stack.validity) + 1)

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            sequences = [tensors.x, *self._taking_turns(spare, steps, batch), tensors.y]
            return self._arguments(tensors, sequences, validity, batch)

        return Chain([Link(pd._plan) for pd in self.descs()], Wiring(spare.slot + 1, ports))

    @lazy
    def training(self) -> Chain:
        slots = map(Port, itertools.count())
        tensors = self._tensors(slots)
        *validity, reserve = itertools.islice(slots, len(self.stack.validity) + 1)

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            between, workspaces = self._within(reserve, steps, batch)
            arguments = self._arguments(tensors, [tensors.x, *between, tensors.y], validity, batch)
            return [[*own, workspace] for own, workspace in zip(arguments, workspaces)]

        return Chain([Link(pd._plan) for pd in self.descs("forward_training")], Wiring(reserve.slot + 1, ports))

    def backward(self, has_final: bool, adds: bool = False) -> Chain:
        """It overwrites the gradients, but ``adds`` to those of the weights if told to.

        Without ``has_final`` it takes no gradients of the final states.
        """
        key = has_final, adds
        return self._backward.get(key) or self._backward.setdefault(key, self._new_backward(has_final, adds))

    def _new_backward(self, has_final: bool, adds: bool) -> Chain:
        slots = map(Port, itertools.count())
        given = self._tensors(slots, has_y=False, has_final=False)
        *validity, reserve, spare = itertools.islice(slots, len(self.stack.validity) + 2)
        gradients = self._tensors(slots, has_final=has_final)
        tensors = given._replace(y=gradients.y, final=gradients.final)  # no kernel reads those, but each is an argument
        descs = self.descs("backward", has_final, adds)
        positions = list(self._positions())

        # The last part of a level writes its dx. Each other one writes a share of it, which is then added.
        has_share = [position + 1 < len(self.stack.levels[level]) for level, position, _ in positions]
        order = range(len(self.parts))[::-1]
        links = []
        for number in order:
            links.append(Link(descs[number]._plan))
            if has_share[number]:
                links.append(Link(adder(sequence(self.stack, self.parts[number].dims[2]), self.stack.engine)))

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            between, workspaces = self._within(reserve, steps, batch)
            inner = self._taking_turns(spare, steps, batch)
            share = spare.shifted(min(2, len(inner)) * self._room(steps, batch))
            forward = self._arguments(tensors, [tensors.x, *between, tensors.y], validity, batch)
            backward = self._arguments(gradients, [gradients.x, *inner, gradients.y], (), batch)
            wired = []
            for number in order:
                dx, *others = backward[number]
                wired.append([*forward[number], share if has_share[number] else dx, *others, workspaces[number]])
                if has_share[number]:
                    wired.append([dx, share, dx])
            return wired

        return Chain(links, Wiring(next(slots).slot, ports))

    def _positions(self) -> Iterator[tuple[int, int, Part]]:
        """Each part, after the number of its level and its position in that."""
        for level, parts in enumerate(self.stack.levels):
            for position, part in enumerate(parts):
                yield level, position, part

    def _tensors(self, slots: Iterator[Port], has_y: bool = True, has_final: bool = True) -> _Ports:
        """Gives the next slots to a call's tensors."""
        x = next(slots)
        y = next(slots) if has_y else x
        initial = list(itertools.islice(slots, self._state_count if self.stack.has_initial else 0))
        final = list(itertools.islice(slots, self._state_count if has_final else 0))
        return _Ports(x, y, initial, final, [list(itertools.islice(slots, len(part.weights))) for part in self.parts])

    def _arguments(
        self, tensors: _Ports, sequences: Sequence[Port], validity: Sequence[Port], batch: Size
    ) -> list[list[Port]]:
        """Those of each part, in a primitive's order. ``sequences`` has each level's input, and the last output."""
        arguments = []
        for (level, position, part), weights in zip(self._positions(), tensors.weights):
            column = width_of(self.stack.levels[level][:position]) * self._itemsize
            output = sequences[level + 1].shifted(column)
            initial, final = (self._states_of(part, states, batch) for states in (tensors.initial, tensors.final))
            arguments.append([sequences[level], *initial, *validity, *weights, output, *final])
        return arguments

    def _states_of(self, part: Part, states: Sequence[Port], batch: Size) -> list[Port]:
        """A part's own rows of a call's states."""
        own = zip(states[part.state :], part.state_widths, self.stack.state_types)
        return [state.shifted(batch * (part.row * width * data_type.itemsize)) for state, width, data_type in own]

    def _room(self, steps: Whole, batch: Whole) -> Whole:
        """The bytes that hold any one sequence."""
        return round_up(steps * batch * self._widest, CACHE_LINE)

    def _taking_turns(self, spare: Port, steps: Size, batch: Size) -> list[Port]:
        """Where the sequences between the levels lie, when each is needed only by the next level."""
        return [spare.shifted(self._room(steps, batch) * (level % 2)) for level in range(len(self._pitches) - 1)]

    def _reserve(self, steps: Whole, batch: Whole) -> list[Whole]:
        """Offsets into the reserve: of the outputs of all levels but the last, of each workspace, and of the end."""
        offsets: list[Whole] = [0]
        for pitch in self._pitches[:-1]:
            offsets.append(offsets[-1] + round_up(steps * batch * pitch, CACHE_LINE))
        for plan, layers, directions in self._training_plans:
            size = plan.workspace_size(Extent(steps, batch, layers, directions))  # type: ignore[arg-type]
            offsets.append(offsets[-1] + round_up(size, CACHE_LINE))
        return offsets

    @lazy
    def _training_plans(self) -> list[tuple[Plan, int, int]]:
        """Each with its layers and directions."""
        return [(pd._plan, part.dims[0], part.dims[1]) for pd, part in zip(self.descs("forward_training"), self.parts)]

    def _within(self, reserve: Port, steps: Size, batch: Size) -> tuple[list[Port], list[Port]]:
        """Where the sequences between the levels lie in the reserve, and where the workspaces do."""
        ports = [reserve.shifted(offset) for offset in self._reserve(steps, batch)[:-1]]
        return ports[: len(self._pitches) - 1], ports[len(self._pitches) - 1 :]
