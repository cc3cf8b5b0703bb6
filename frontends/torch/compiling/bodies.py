"""Body: the one step that stands for all those of a loop. To make it is to prove that they are the same.

Each argument of each kept operation is compared over all the steps. A place at which one fits no pattern is left.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.compiling.reading import Operation, Value, storages_of
from rnnl.frontends.torch.compiling.slices import Timeline, timeline_of

_LONGEST_DELAY = 8  # steps between a value and its use

# Any operand of these may be broadcast to the result's shape, or be a tensor in place of a number.
ARITHMETIC = frozenset(
    f"{before}{name}{after}"
    for name in ("add", "sub", "mul", "div", "truediv")
    for before, after in (("", ""), ("i", ""), ("", "_"))
)


class Role(enum.Enum):
    RESULT = enum.auto()  # of a call in the same step, by its place
    INPUT = enum.auto()  # each step has its own
    STATE = enum.auto()
    FIXED = enum.auto()  # the same at every step


@dataclass(frozen=True)
class Ref:
    role: Role
    number: int
    path: tuple[int, ...] = ()


class Call(NamedTuple):
    place: int
    operation: Operation  # of the last step
    leaves: list[Any]  # Refs and literals
    has_effects: bool
    is_steady: bool  # it gives the same at every step
    lifted: Callable[[Any, Any], Any] | None = None  # runs it with one more axis, given the values and the batch size


class State(NamedTuple):
    initial: Value
    new: Ref | None  # None for a tensor from outside that the steps change in place


class Sunk(NamedTuple):
    """A product after the loop, of a stack of its results, which the steps compute instead."""

    stack: fx.Node
    product: fx.Node
    output: Ref
    axis: int  # of time


@dataclass
class Body:
    calls: list[Call] = field(default_factory=list)
    inputs: list[Timeline | Sequence[Any]] = field(default_factory=list)  # or a Value or a number for every step
    states: list[State] = field(default_factory=list)
    fixed: list[Value] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)
    sunk: Sunk | None = None

    @property
    def follows_gradients(self) -> bool:
        return any(call.operation.modes.follows_gradients for call in self.calls)

    def giving(self, outputs: Iterable[Ref]) -> Body:
        """The body with these outputs, and without the calls that nothing needs."""
        body = replace(self, calls=[], outputs=list(outputs))
        needed = {*body.outputs, *(state.new for state in self.states if state.new)}
        places = {ref.number for ref in needed if ref.role is Role.RESULT}
        for call in reversed(self.calls):
            if call.has_effects or call.place in places:
                body.calls.insert(0, call)
                places |= {leaf.number for leaf in call.leaves if isinstance(leaf, Ref) and leaf.role is Role.RESULT}
        return body


class _Differs(Exception):
    """The steps differ in a way that one body cannot hold."""


def body_of(loop: Loop) -> Body:
    """The kept places, with all the outputs that anything else may ask for. It leaves those that it cannot take."""
    while True:
        left = len(loop.left)
        builder = _Builder(loop)
        for place, column in enumerate(loop.columns):
            try:
                builder.add(place)
            except _Differs as difference:
                loop.leave(place, f"{column[0].place}: {column[0].name} {difference}")
        if len(loop.left) == left:
            return builder.body.giving(builder.outputs())


class _Builder:
    def __init__(self, loop: Loop) -> None:
        self.body = Body()
        self._loop = loop
        self._key = loop.reading.key
        self._refs: dict[Hashable, Ref] = {}
        self._steady: set[int] = set()  # the free places that give the same at every step

    def add(self, place: int) -> None:
        loop, column = self._loop, self._loop.columns[place]
        is_regular = len({operation.form for operation in column}) == 1
        arguments = list(zip(*(operation.leaves for operation in column)))
        if place in loop.free and is_regular and all(map(self._is_steady, arguments)):
            self._steady.add(place)
            if not self._is_view_of_parameter(column[0]):  # which the kernels read where it lies
                loop.leave(place, "")
        if place in loop.left:
            return
        if not is_regular:
            raise _Differs("has other shapes or modes from step to step")
        leaves = [self._leaf(own, column[0]) for own in arguments]
        has_effects = any(loop.effects[each].writes or loop.effects[each].draws for each in column)
        self.body.calls.append(Call(place, column[-1], leaves, has_effects, place in self._steady))

    def outputs(self) -> list[Ref]:
        """What is read outside the kept places, and what any of that is a view of."""
        loop = self._loop
        found: dict[Ref, None] = {}
        finals = {state.new for state in self.body.states}
        pending = [value for value, readers in loop.reading.readers.items() if any(map(self._is_outside, readers))]
        for value in (each for each in pending if each.node in loop.spots):
            step, place = loop.spots[value.node]
            ref = Ref(Role.RESULT, place, value.path)
            if place in loop.left or place in self._steady:
                continue
            if not isinstance(value.example, Tensor):
                loop.leave(place, f"{loop.columns[place][0].place}: several results are used as one")
            elif ref not in finals or step < len(loop.steps) - 1:
                found[ref] = None
            if is_view(loop, value):
                pending += loop.reading.operation_of[value.node].values
        return list(found)

    def _is_outside(self, reader: Operation) -> bool:
        return reader.node not in self._loop.spots or self._loop.runs_after(self._loop.place_of(reader))

    def _is_steady(self, leaves: Sequence[Any]) -> bool:
        return len(set(map(self._key, leaves))) == 1 or self._source(leaves, 0) in self._steady

    def _is_view_of_parameter(self, operation: Operation) -> bool:
        makers = [self._loop.reading.maker[storage] for storage in storages_of(Value(operation.node))]
        return any(isinstance(Value(maker).example, nn.Parameter) for maker in makers)

    def _source(self, leaves: Sequence[Any], delay: int) -> int | None:
        """The place whose result these are, of the step that is ``delay`` before each. The first come from outside."""
        spots = self._loop.spots
        last = leaves[-1]
        if not all(isinstance(leaf, Value) for leaf in leaves) or last.node not in spots:
            return None
        place = spots[last.node].place
        expected = [Value(operation.node, last.path) for operation in self._loop.columns[place]]
        fits = list(leaves[delay:]) == expected[: len(leaves) - delay]
        return place if fits and not any(leaf.node in spots for leaf in leaves[:delay]) else None

    def _leaf(self, leaves: Sequence[Any], operation: Operation) -> Any:
        """What stands for one argument of all the steps."""
        loop, first, last = self._loop, leaves[0], leaves[-1]
        if not all(isinstance(leaf, Value) for leaf in leaves):
            return first if self._is_steady(leaves) else self._numbers(leaves, operation)
        place = self._source(leaves, 0)
        if place is not None and place not in loop.left:
            return Ref(Role.RESULT, place, last.path)
        if any(loop.is_outside(storage) for leaf in leaves for storage in storages_of(leaf) & loop.written):
            if len(set(leaves)) > 1 or not isinstance(first.example, Tensor):
                raise _Differs("reads parts of a tensor that the loop writes")
            return self._ref(Role.STATE, first, self.body.states, State(first, None))
        if self._is_steady(leaves) and self._are_ready(leaves):
            return self._ref(Role.FIXED, self._key(first), self.body.fixed, first)
        if not all(isinstance(leaf.example, Tensor) for leaf in leaves):
            raise _Differs("is not the same at every step")
        delay = len(leaves) - 1 - loop.spots[last.node].step if last.node in loop.spots else 0
        place = self._source(leaves, delay) if 0 < delay <= _LONGEST_DELAY else None
        if place is not None and place not in loop.left:
            return self._state(leaves[:delay], Ref(Role.RESULT, place, last.path))
        if not self._are_ready(leaves):
            raise _Differs("reads other results from step to step")
        timeline = timeline_of(loop.reading, leaves)  # which is known by its text, as slices have no hash
        return self._ref(Role.INPUT, repr(timeline) if timeline else leaves, self.body.inputs, timeline or leaves)

    def _are_ready(self, values: Sequence[Value]) -> bool:
        """Whether they can be had before the loop."""
        spots = self._loop.spots
        return all(value.node not in spots or spots[value.node].place in self._loop.free for value in values)

    def _numbers(self, numbers: Sequence[Any], operation: Operation) -> Ref:
        """A number that depends on the step is one more input, where a tensor may stand for it."""
        is_operand = operation.name in ARITHMETIC and len(operation.leaves) == 2 and not operation.node.kwargs
        types = {getattr(value.example, "dtype", None) for value in operation.values}
        if not is_operand or types != {torch.float32} or not all(type(number) in (int, float) for number in numbers):
            raise _Differs("is not the same at every step")
        return self._ref(Role.INPUT, repr(numbers), self.body.inputs, numbers)

    def _state(self, initial: Sequence[Value], source: Ref) -> Ref:
        """A result that is used some steps later goes through as many states."""
        new = self._state(initial[1:], source) if initial[1:] else source
        return self._ref(Role.STATE, (self._key(initial[0]), new), self.body.states, State(initial[0], new))

    def _ref(self, role: Role, key: Hashable, listed: list[Any], entry: Any) -> Ref:
        if (role, key) not in self._refs:
            self._refs[role, key] = Ref(role, len(listed))
            listed.append(entry)
        return self._refs[role, key]


def is_view(loop: Loop, value: Value) -> bool:
    """Whether a value lies in memory that another node has made."""
    return any(loop.reading.maker[storage] is not value.node for storage in storages_of(value))
