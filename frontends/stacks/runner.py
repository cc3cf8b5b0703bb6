"""Runner: a stack's primitives, chained. It works on addresses, for any T and N, and keeps nothing for a shape.

Its callers check their own arrays or tensors, allocate all the memory, and keep it alive until the work is done.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rnnl.descriptors.tensors import Extent
from rnnl.engines.runtime.buffers import CACHE_LINE
from rnnl.engines.runtime.engine import Stream
from rnnl.engines.runtime.plan import Entry
from rnnl.frontends.stacks.parts import Stack, described, sequence, width_of
from rnnl.primitives.entry import entry_of
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.sums import adder

Addresses = Sequence[int]


class Tensors(NamedTuple):
    """The addresses of a call, or of their gradients. ``initial`` and ``final`` are empty where there are none."""

    x: int
    y: int
    initial: Addresses
    final: Addresses
    weights: Sequence[Addresses]  # of each part


class _Seat(NamedTuple):
    """Where a part's tensors lie in the call's, in bytes."""

    level: int
    column: int
    states: tuple[tuple[int, int], ...]  # which of them, and how far in for each row of the batch


@functools.lru_cache(maxsize=256)
def runner_of(stack: Stack) -> Runner:
    return Runner(stack)


class Runner:
    """Each pass is planned and compiled on its first use. Threads that race there at worst do the work twice."""

    def __init__(self, stack: Stack) -> None:
        self.stack, self.parts = stack, [part for level in stack.levels for part in level]
        size, self._seats = stack.state_types[0].itemsize, list[_Seat]()
        self._pitches = [width_of(level) * size for level in stack.levels]  # of each one's output
        self._stacked = [part.dims[:2] for part in self.parts]
        self._input_pitch = self.parts[0].dims[2] * size
        for number, level in enumerate(stack.levels):
            for position, part in enumerate(level):
                sizes = [width * kind.itemsize for width, kind in zip(part.state_widths, stack.state_types)]
                states = tuple((part.state + index, part.row * each) for index, each in enumerate(sizes))
                self._seats.append(_Seat(number, width_of(level[:position]) * size, states))
        self._described: dict[tuple[str, bool, bool], list[PrimitiveDesc]] = {}
        self._entries: dict[tuple[str, bool, bool], list[Entry]] = {}
        self.needs_spare = len(stack.levels) > 1  # in inference
        self._is_one = len(self.parts) == 1 and not self.parts[0].row and not self.parts[0].state  # so needs no seats
        self.lone: Entry | None = None  # its inference, once that has run: x, initial, validity, weights, y, final

    def descs(
        self, prop_kind: str = "forward_inference", has_final: bool = True, adds: bool = False
    ) -> list[PrimitiveDesc]:
        """Of each part. They say how format ``any`` is resolved, and compile nothing."""
        if (key := (prop_kind, has_final, adds)) not in self._described:
            hints = self.descs("forward_training") if prop_kind == "backward" else [None] * len(self.parts)
            self._described[key] = [
                described(self.stack, part, width_of(self.stack.levels[seat.level]), *key, hint)
                for part, seat, hint in zip(self.parts, self._seats, hints)
            ]
        return self._described[key]

    def entries(self, prop_kind: str = "forward_inference", has_final: bool = True, adds: bool = False) -> list[Entry]:
        if (key := (prop_kind, has_final, adds)) not in self._entries:
            self._entries[key] = [entry_of(Primitive(pd)) for pd in self.descs(*key)]
        return self._entries[key]

    def spare_size(self, steps: int, batch: int, backward: bool = False) -> int:
        """The bytes that inference, or the backward pass, needs between its parts. 0 for one part."""
        count = min(2, len(self._pitches) - 1) + (backward and len(self.parts) > len(self._pitches))
        return count * self._room(steps, batch)

    def reserve_size(self, steps: int, batch: int) -> int:
        """The bytes that training keeps for the backward pass."""
        return self._reserve(steps, batch, 0)[1][-1]

    def infer(
        self,
        stream: Stream,
        steps: int,
        batch: int,
        x: int,
        y: int,
        initial: Addresses,
        final: Addresses,
        weights: Sequence[Addresses],
        validity: Addresses = (),
        spare: int = 0,
    ) -> None:
        """A final state may be the initial one. The arguments come one by one, as a single step counts each tuple."""
        if lone := self.lone:
            return lone(stream, steps, batch, (x, *initial, *validity, *weights[0], y, *final))
        room, entries = self._room(steps, batch), self.entries()
        sequences = [x, *[spare + room * (level & 1) for level in range(len(self._pitches) - 1)], y]
        for entry, seat, own in zip(entries, self._seats, weights):
            entry(stream, steps, batch, _seated(seat, batch, sequences, initial, final, (*validity, *own)))
        self.lone = entries[0] if self._is_one else None
        return None

    def train(self, stream: Stream, steps: int, batch: int, call: Tensors, validity: Addresses, reserve: int) -> None:
        if self._is_one:
            addresses: Addresses = (call.x, *call.initial, *validity, *call.weights[0], call.y, *call.final, reserve)
            return self.entries("forward_training")[0](stream, steps, batch, addresses)
        between, workspaces = self._reserve(steps, batch, reserve)
        sequences = [call.x, *between, call.y]
        for entry, seat, own, workspace in zip(self.entries("forward_training"), self._seats, call.weights, workspaces):
            addresses = _seated(seat, batch, sequences, call.initial, call.final, (*validity, *own))
            entry(stream, steps, batch, (*addresses, workspace))
        return None

    def backward(
        self,
        stream: Stream,
        steps: int,
        batch: int,
        call: Tensors,
        gradients: Tensors,
        validity: Addresses,
        reserve: int,
        spare: int,
        adds: bool = False,
    ) -> None:
        """Overwrites the gradients, but ``adds`` to those of the weights if told to. It reads no y or final state."""
        entries = self.entries("backward", bool(gradients.final), adds)
        if self._is_one:
            dx, dy, initial, final, (weights,) = gradients
            ours: Addresses = (call.x, *call.initial, *validity, *call.weights[0], dy, *final)
            return entries[0](stream, steps, batch, (*ours, dx, *initial, *weights, dy, *final, reserve))
        (between, workspaces), room = self._reserve(steps, batch, reserve), self._room(steps, batch)
        inner = [spare + room * (level & 1) for level in range(len(between))]
        sequences, theirs = [call.x, *between, gradients.y], [gradients.x, *inner, gradients.y]
        for number in reversed(range(len(entries))):
            seat = self._seats[number]
            ours = _seated(seat, batch, sequences, call.initial, gradients.final, (*validity, *call.weights[number]))
            dx, *rest = _seated(seat, batch, theirs, gradients.initial, gradients.final, gradients.weights[number])
            if number + 1 < len(entries) and self._seats[number + 1].level == seat.level:  # which has written dx
                share = spare + room * min(2, len(between))
                entries[number](stream, steps, batch, (*ours, share, *rest, workspaces[number]))
                layout = sequence(self.stack, self.parts[number].dims[2])
                adder(layout, self.stack.engine)(stream, steps, batch, (dx, share, dx))
            else:
                entries[number](stream, steps, batch, (*ours, dx, *rest, workspaces[number]))
        return None

    def _room(self, steps: int, batch: int) -> int:
        """For any one sequence."""
        return steps * batch * max(self._input_pitch, *self._pitches) + CACHE_LINE - 1 & -CACHE_LINE

    def _reserve(self, steps: int, batch: int, address: int) -> tuple[list[int], list[int]]:
        """The outputs of all levels but the last; and each part's workspace, then the end."""
        between, workspaces = [], []
        for pitch in self._pitches[:-1]:
            between.append(address)
            address += steps * batch * pitch + CACHE_LINE - 1 & -CACHE_LINE
        for pd, stacked in zip(self.descs("forward_training"), self._stacked):
            workspaces.append(address)
            address += pd._plan.workspace_size(Extent(steps, batch, *stacked)) + CACHE_LINE - 1 & -CACHE_LINE
        return between, [*workspaces, address]


def _seated(
    seat: _Seat, batch: int, sequences: Addresses, initial: Addresses, final: Addresses, others: Addresses
) -> Addresses:
    """In the order of a primitive's arguments."""
    level, column, states = seat
    before = [initial[index] + batch * offset for index, offset in states] if initial else ()
    after = [final[index] + batch * offset for index, offset in states] if final else ()
    return sequences[level], *before, *others, sequences[level + 1] + column, *after
