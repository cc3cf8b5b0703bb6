"""Loop: some steps, and which of their operations may run as one primitive without changing any result.

An operation's *place* is its position in a step. A place is *kept* if it does the same at every step. Any other is
*left* to PyTorch, step by step: before the primitive if it is *free* of the state, and otherwise after it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.frontends.torch.compiling.effects import Effects, effects_of
from rnnl.frontends.torch.compiling.examples import order_of, tensors_in
from rnnl.frontends.torch.compiling.reading import HOOKS, Operation, Reading, Value, storages_of
from rnnl.frontends.torch.compiling.repeats import Steps

_GENERATOR = 0  # counts as a storage that every draw writes


class Spot(NamedTuple):
    step: int
    place: int


class _Tie(NamedTuple):
    """If any of the first places runs after the primitive, all of the second must."""

    causes: frozenset[int]
    followers: frozenset[int]


class Loop:
    def __init__(self, reading: Reading, steps: Steps, known: dict[Hashable, Effects | None]) -> None:
        """``known`` has the effects of the operations that have been tried."""
        self.reading = reading
        self.steps = steps
        self.columns: list[Sequence[Operation]] = list(zip(*steps))
        self.spots = {each.node: Spot(step, place) for step, own in enumerate(steps) for place, each in enumerate(own)}
        self.span = range(reading.position[steps[0][0].node], reading.position[steps[-1][-1].node] + 1)
        self.left: set[int] = set()
        self.reason: str | None = None  # for the first place that had to run after the primitive

        self._sources: list[set[int]] = [set() for _ in self.columns]
        self._readers: list[set[int]] = [set() for _ in self.columns]
        for operation in self._operations():
            for value in operation.values:
                if value.node in self.spots:
                    self._sources[self.place_of(operation)].add(self.spots[value.node].place)
                    self._readers[self.spots[value.node].place].add(self.place_of(operation))
        self._known = known

    def may_carry_a_state(self) -> bool:
        """Whether a step reads an earlier one's result, or memory from outside that is written somewhere."""
        return any(
            self.spots[value.node].step < self.spots[operation.node].step
            if value.node in self.spots
            else storages_of(value) & self.reading.written
            for operation in self._operations()
            for value in operation.values
        )

    def examine(self) -> None:
        """Finds the free places, and leaves those whose writes a primitive could not repeat.

        Raises Unimplemented if the operations must stay in their order.
        """
        self._refuse_numbers_of_values()
        self._refuse_hooks()
        self.effects = {operation: self._effects_of(operation) for operation in self._operations()}
        self.written = {
            storage
            for operation, effects in self.effects.items()
            for leaf in effects.writes
            for storage in storages_of(operation.leaves[leaf])
        }
        touches = self._touches()
        self._ties = {storage: self._tie_of(storage, operations) for storage, operations in touches.items()}
        drawing = frozenset(self.place_of(operation) for operation, effects in self.effects.items() if effects.draws)
        self._ties[_GENERATOR] = _Tie(drawing, drawing)  # so that it is asked in the same order

        bound = {self.place_of(each) for each, effects in self.effects.items() if not effects.are_none}
        bound |= {self.place_of(operation) for operations in touches.values() for operation in operations}
        self.free: set[int] = set()
        unsettled = set(range(len(self.columns))) - bound
        while found := {place for place in unsettled if self._sources[place] <= self.free}:
            self.free |= found
            unsettled -= found

        for storage, operations in touches.items():
            self._check_writes(storage, operations)
        for operation in (each for each, effects in self.effects.items() if effects.draws):
            if any(map(order_of, tensors_in(Value(operation.node).example))):  # it draws in the order of memory
                self.leave(self.place_of(operation), f"{operation.place}: {operation.name} fills a transposed tensor")

    def has_a_cycle(self) -> bool:
        """Whether some place depends on itself, by way of an earlier step or of a tensor that it updates in place."""
        remaining = set(range(len(self.columns)))
        while leaves := {place for place in remaining if remaining.isdisjoint(self._sources[place])}:
            remaining -= leaves
        return bool(remaining) or any(
            len(tie.followers) > 1
            for storage, tie in self._ties.items()
            if storage != _GENERATOR and self.is_outside(storage)
        )

    def place_of(self, operation: Operation) -> int:
        return self.spots[operation.node].place

    def is_outside(self, storage: int) -> bool:
        return self.reading.position[self.reading.maker[storage]] < self.span.start

    def leave(self, place: int, why: str) -> None:
        """Leaves a place to PyTorch. Unless it is free, all that must follow it is left too."""
        if place in self.free:
            self.left.add(place)
            return
        self.reason = self.reason or why
        pending, ties = [place], set(self._ties.values())
        while pending:
            place = pending.pop()
            if place not in self.left:
                self.left.add(place)
                pending += self._readers[place]
                pending += [follower for tie in ties if place in tie.causes for follower in tie.followers]

    def runs_after(self, place: int) -> bool:
        return place in self.left and place not in self.free

    def _operations(self) -> list[Operation]:
        return self.reading.operations[self.steps[0][0].number : self.steps[-1][-1].number + 1]

    def _effects_of(self, operation: Operation) -> Effects:
        key = operation.outline, *[self.reading.key(value) for value in operation.values if value.node.op == "get_attr"]
        if key not in self._known:
            self._known[key] = effects_of(self.reading, operation)
        if (effects := self._known[key]) is None:
            raise Unimplemented(f"{operation.place}: {operation.name} may have effects that cannot be followed")
        return effects

    def _refuse_numbers_of_values(self) -> None:
        """Raises if a number that is taken from a step's tensor is used, as from ``item()``."""
        reading = self.reading
        for node in list(reading.position)[self.span.start : self.span.stop]:
            is_number = node not in self.spots and node not in reading.constants and reading.value(node) == Value(node)
            users = node.users if is_number else ()
            if any(user in reading.operation_of or reading.position[user] not in self.span for user in users):
                raise Unimplemented(f"{self.steps[0][0].place}: a step takes a number out of a tensor")

    def _refuse_hooks(self) -> None:
        """Raises if a step's result is given a hook later. The gradient would not pass it on its way between steps."""
        for hook in (operation for operation in self.reading.operations if operation.name in HOOKS):
            makers = [self.reading.maker[storage] for value in hook.values for storage in storages_of(value)]
            if any(node in self.spots for node in (*makers, *(value.node for value in hook.values))):
                raise Unimplemented(f"{hook.place}: a step's result is given a hook")

    def _touches(self) -> dict[int, list[Operation]]:
        """For each storage that the steps write, the operations that make, read or write it, in order."""
        touches = defaultdict(list)
        for operation in self._operations():
            storages = set[int]().union(*map(storages_of, (Value(operation.node), *operation.values)))
            for storage in storages & self.written:
                touches[storage].append(operation)
        return touches

    def _writers(self, storage: int, operations: list[Operation]) -> list[Operation]:
        return [
            operation
            for operation in operations
            if any(storage in storages_of(operation.leaves[leaf]) for leaf in self.effects[operation].writes)
        ]

    def _tie_of(self, storage: int, operations: list[Operation]) -> _Tie:
        """After the primitive, a tensor only has its last value. Whatever needs an earlier one takes all with it."""
        last = self._writers(storage, operations)[-1].number
        early = [operation for operation in operations if operation.number <= last]
        return _Tie(frozenset(map(self.place_of, early)), frozenset(map(self.place_of, operations)))

    def _check_writes(self, storage: int, operations: list[Operation]) -> None:
        maker, writer = self.reading.maker[storage], self._writers(storage, operations)[-1]
        where = f"{writer.place}: {writer.name}"
        if maker.op in ("placeholder", "get_attr"):  # no guard tells whether it shares memory with another
            raise Unimplemented(f"{where} writes into an input, a parameter or a buffer")
        if self.is_outside(storage):
            names = {each for operation in operations for each in operation.values if storage in storages_of(each)}
            if len([name for name in names if name.node not in self.spots]) > 1:
                self.leave(self.place_of(writer), f"{where} writes into a tensor that the loop has under two names")
        elif self.spots[maker].step != self.spots[writer.node].step:
            self.leave(self.place_of(writer), f"{where} changes a tensor of an earlier step")
