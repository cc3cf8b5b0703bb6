"""Runner: a stack's primitives, chained. It works on addresses, for any T and N, and keeps nothing for a shape.

Its callers check their own arrays or tensors, allocate all the memory, and keep it alive until the work is done.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rnnl.base.lazy import lazy
from rnnl.descriptors.tensors import Extent, gradient_name
from rnnl.engines.contract.formulas import Size, Whole
from rnnl.engines.contract.plan import Link, Linked, Plan, Port, Wiring
from rnnl.engines.contract.strips import round_up
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.frontends.shared.stacks import Gradients, Part, Stack, described, sequence, width_of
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
        self._described: dict[str, list[PrimitiveDesc]] = {}
        self._backward: dict[Gradients, Chain] = {}

    def descs(self, prop_kind: str = "forward_inference") -> list[PrimitiveDesc]:
        """The primitive descriptor of each part's forward pass. They resolve format ``any``, and compile nothing."""
        if prop_kind not in self._described:
            self._described[prop_kind] = [
                described(self.stack, part, width_of(self.stack.levels[level]), prop_kind)
                for level, _, part in self._positions()
            ]
        return self._described[prop_kind]

    def backward_descs(self, gradients: Gradients) -> dict[int, PrimitiveDesc]:
        """The primitive descriptor of each part whose backward pass has anything to compute, by the part's number."""
        descs = {}
        positions = itertools.count()  # of the weights
        lowest = -1 if gradients.x else len(self._pitches)  # the lowest level that needs a gradient
        for number, ((level, _, part), hint) in enumerate(zip(self._positions(), self.descs("forward_training"))):
            wanted = {f"diff_{name}": next(positions) not in gradients.frozen for name, _ in part.weights}
            if self.stack.has_initial:
                wanted.update(zip(("diff_src_iter", "diff_src_iter_c"), gradients.initial[: len(part.state_widths)]))
            wanted["diff_src_layer"] = level > lowest
            if not any(wanted.values()):
                continue
            lowest = min(lowest, level)
            given = dict(zip(("diff_dst_iter", "diff_dst_iter_c"), gradients.final))
            is_top = level == len(self._pitches) - 1
            given["diff_dst_layer"] = gradients.y or not is_top
            absent = [name for name, is_present in (wanted | given).items() if not is_present]
            absent += ["dst_layer", "dst_iter", "dst_iter_c"]  # which no kernel reads
            pitch = width_of(self.stack.levels[level])
            tag = gradients.y_tag if is_top else None
            descs[number] = described(self.stack, part, pitch, "backward", hint, absent, gradients.adds, tag)
        return descs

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
        links, wiring, _ = self.inference_links()
        return Chain(links, wiring)

    def inference_links(self) -> Linked:
        """What ``inference`` is made of. This compiles nothing."""
        slots = map(Port, itertools.count())
        tensors = self._tensors(slots)
        *validity, spare = itertools.islice(slots, len(self.stack.validity) + 1)
        plans = [pd._plan for pd in self.descs()]

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            sequences = [tensors.x, *self._taking_turns(spare, steps, batch), tensors.y]
            return list(map(_in_order, plans, self._arguments(tensors, sequences, validity, batch)))

        return Linked([*map(Link, plans)], Wiring(spare.slot + 1, ports))

    @lazy
    def training(self) -> Chain:
        slots = map(Port, itertools.count())
        tensors = self._tensors(slots)
        *validity, reserve = itertools.islice(slots, len(self.stack.validity) + 1)
        plans = [pd._plan for pd in self.descs("forward_training")]

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            return list(map(_in_order, plans, self._in_training(tensors, validity, reserve, steps, batch)))

        return Chain([*map(Link, plans)], Wiring(reserve.slot + 1, ports))

    def backward(self, gradients: Gradients) -> Chain:
        """It must have something to compute. Any address will do for a gradient that is left out."""
        return self._backward.get(gradients) or self._backward.setdefault(gradients, self._new_backward(gradients))

    def _new_backward(self, which: Gradients) -> Chain:
        slots = map(Port, itertools.count())
        tensors = self._tensors(slots, has_results=False)
        *validity, reserve, spare = itertools.islice(slots, len(self.stack.validity) + 2)
        gradients = self._tensors(slots)
        plans = {number: pd._plan for number, pd in reversed(self.backward_descs(which).items())}

        # The last part of a level writes its dx. Each other one writes a share of it, which is then added.
        is_last = [position + 1 == len(self.stack.levels[level]) for level, position, _ in self._positions()]
        has_share = {number: "diff_src_layer" in plan.args and not is_last[number] for number, plan in plans.items()}
        links = []
        for number, plan in plans.items():
            links.append(Link(plan))
            if has_share[number]:
                links.append(Link(adder(sequence(self.stack, self.parts[number].dims[2]), self.stack.engine)))

        def ports(steps: Size, batch: Size) -> list[list[Port]]:
            inner = self._taking_turns(spare, steps, batch)
            share = spare.shifted(min(2, len(inner)) * self._room(steps, batch))
            forward = self._in_training(tensors, validity, reserve, steps, batch)
            backward = self._arguments(gradients, [gradients.x, *inner, gradients.y], (), batch)
            wired = []
            for number, plan in plans.items():
                arguments = forward[number] | {gradient_name(name): port for name, port in backward[number].items()}
                if has_share[number]:
                    dx = arguments["diff_src_layer"]
                    wired += [_in_order(plan, arguments | {"diff_src_layer": share}), [dx, share, dx]]
                else:
                    wired.append(_in_order(plan, arguments))
            return wired

        return Chain(links, Wiring(next(slots).slot, ports))

    def _positions(self) -> Iterator[tuple[int, int, Part]]:
        """Each part, after the number of its level and its position in that."""
        for level, parts in enumerate(self.stack.levels):
            for position, part in enumerate(parts):
                yield level, position, part

    def _tensors(self, slots: Iterator[Port], has_results: bool = True) -> _Ports:
        """Gives the next slots to a call's tensors."""
        x = next(slots)
        y = next(slots) if has_results else x
        initial = list(itertools.islice(slots, self._state_count if self.stack.has_initial else 0))
        final = list(itertools.islice(slots, self._state_count if has_results else 0))
        return _Ports(x, y, initial, final, [list(itertools.islice(slots, len(part.weights))) for part in self.parts])

    def _arguments(
        self, tensors: _Ports, sequences: Sequence[Port], validity: Sequence[Port], batch: Size
    ) -> list[dict[str, Port]]:
        """The arguments of each part, by name. ``sequences`` has each level's input, and the last output."""
        arguments = []
        for (level, position, part), weights in zip(self._positions(), tensors.weights):
            column = width_of(self.stack.levels[level][:position]) * self._itemsize
            own = {"src_layer": sequences[level], "dst_layer": sequences[level + 1].shifted(column)}
            own.update(zip(("src_iter", "src_iter_c"), self._states_of(part, tensors.initial, batch)))
            own.update(zip(("dst_iter", "dst_iter_c"), self._states_of(part, tensors.final, batch)))
            own.update(zip(self.stack.validity, validity))
            own.update(zip(dict(part.weights), weights))
            arguments.append(own)
        return arguments

    def _in_training(
        self, tensors: _Ports, validity: Sequence[Port], reserve: Port, steps: Size, batch: Size
    ) -> list[dict[str, Port]]:
        """The arguments of each part's training pass. The reserve has the levels' outputs, and then the workspaces."""
        ports = [reserve.shifted(offset) for offset in self._reserve(steps, batch)[:-1]]
        between, workspaces = ports[: len(self._pitches) - 1], ports[len(self._pitches) - 1 :]
        arguments = self._arguments(tensors, [tensors.x, *between, tensors.y], validity, batch)
        return [own | {"workspace": workspace} for own, workspace in zip(arguments, workspaces)]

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


def _in_order(plan: Plan, arguments: Mapping[str, Port]) -> list[Port]:
    return [arguments[name] for name in plan.args]
