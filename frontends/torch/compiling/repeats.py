"""Finds the stretches of a graph in which the same lines ran again and again. They may be loops; nothing is proved."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from torch import nn

from rnnl.frontends.torch.compiling.examples import parts_of, size_of
from rnnl.frontends.torch.compiling.reading import Operation, Reading, Value

Steps = list[list[Operation]]

_FEWEST_STEPS = 3
_MOST_IN_A_STEP = 3  # times that its rarest line may run, as in a step that is several of the loop's own
_MOST_BEGINNINGS = 3  # that are tried for one stretch


class Stretch(NamedTuple):
    """Operations by their numbers. Its ends may be parts of steps."""

    start: int
    stop: int
    period: int

    @property
    def steps(self) -> int:
        return (self.stop - self.start) // self.period

    def overlaps(self, other: Stretch) -> bool:
        return self.start < other.stop and other.start < self.stop


def stretches_of(reading: Reading) -> list[Stretch]:
    """Those with the most steps come first: of two loops inside each other, that is the one over time."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_token_of(operation), len(numbers)) for operation in reading.operations]
    latest: dict[int, list[int]] = defaultdict(list)
    distances = Counter[int]()
    for position, token in enumerate(tokens):
        distances.update(position - earlier for earlier in latest[token][-_MOST_IN_A_STEP:])
        latest[token].append(position)
    line = np.array(tokens)
    found = []
    for period in (distance for distance, count in distances.items() if count >= _FEWEST_STEPS - 1):
        edges = np.flatnonzero(np.diff(line[period:] == line[:-period], prepend=False, append=False)).tolist()
        found += [Stretch(start, stop + period, period) for start, stop in zip(edges[::2], edges[1::2])]
    return sorted((each for each in found if each.steps >= _FEWEST_STEPS), key=lambda each: (-each.steps, each.start))


def _token_of(operation: Operation) -> Hashable:
    """The parameters count, so that a loop over layers does not look like one over time."""
    parameters = [value for value in operation.values if isinstance(value.example, nn.Parameter)]
    return operation.node.target, operation.node.meta.get("stack_trace"), *parameters


def ways_to_cut(reading: Reading, stretch: Stretch) -> Iterator[Steps]:
    """The likeliest divisions into steps: those that give the most, and carry the least from one to the next."""
    start, stop, period = stretch
    carried = np.zeros(period)  # by where the steps begin
    middle = start + (stretch.steps - 1) // 2 * period
    for operation in reading.operations[middle : middle + period]:
        for path, tensor in parts_of(Value(operation.node).example):
            readers = [each.number for each in reading.readers[Value(operation.node, path)] if each.number < stop]
            crossed = np.arange(operation.number, max(readers, default=0)) + 1 - start
            np.add.at(carried, crossed % period, size_of(tensor))
    offsets = sorted(range(period), key=lambda offset: (-((stop - start - offset) // period), carried[offset], -offset))
    for offset in dict.fromkeys([*offsets[: _MOST_BEGINNINGS - 1], int(carried.argmin())]):
        yield [reading.operations[first : first + period] for first in range(start + offset, stop - period + 1, period)]


def alike_parts(reading: Reading, steps: Steps) -> list[Steps]:
    """The runs of steps that agree in their shapes, numbers and uses, except where every step has its own."""
    region = range(steps[0][0].number, steps[-1][-1].number + 1)
    middle = (len(steps) - 1) // 2
    carried = [_has_reader(reading, each, range(steps[middle][-1].number + 1, region.stop)) for each in steps[middle]]
    after = range(region.stop, len(reading.operations))

    def outline(operation: Operation, is_carried: bool) -> Hashable:
        # A step whose result is not used gets no gradient. In one primitive it would get zeros, and 0 * inf is NaN.
        is_used = not is_carried and _has_reader(reading, operation, after, with_gradient=True)
        return operation.outline, is_used

    outlines = [list(map(outline, step, carried)) for step in steps]
    steady = [place for place, column in enumerate(zip(*outlines)) if len(set(column)) <= max(2, len(steps) // 3)]
    parts: list[Steps] = []
    for number, step in enumerate(steps):
        if not number or any(outlines[number][place] != outlines[number - 1][place] for place in steady):
            parts.append([])
        parts[-1].append(step)
    return [part for part in parts if len(part) >= _FEWEST_STEPS]


def _has_reader(reading: Reading, operation: Operation, among: range, with_gradient: bool = False) -> bool:
    return any(
        reader.number in among
        for path, tensor in parts_of(Value(operation.node).example)
        if tensor.requires_grad or not with_gradient
        for reader in reading.readers[Value(operation.node, path)]
    )
