"""Pattern: how the units of a value with axes correspond to those of another value.

A graph's values are flat. A pattern lays axes over one of them, in C order, and gives each unit a place in the other:

    k[:, :, None] for (2, 3, 4)     shape (6, 4), strides (1, 0)
    v[:, None, :] for (2, 3, 4)     shape (2, 3, 4), strides (4, 0, 1)

``Op.view`` reads each unit from its place, and ``Op.fold`` adds each to its place. So each is the other's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Units = np.ndarray[Any, np.dtype[np.intp]]


class Axis(NamedTuple):
    length: int
    stride: int
    inner: int  # the units of all the axes after it

    @property
    def period(self) -> int:
        """After so many units its index repeats."""
        return self.length * self.inner


@dataclass(frozen=True)
class Pattern:
    """Make one with ``of`` or ``matching``. They drop and merge what axes they can, so equal patterns compare equal."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> Pattern:
        axes: list[tuple[int, int]] = []
        for length, stride in zip(shape, strides, strict=True):
            if axes and axes[-1][1] == length * stride and length > 1:
                axes[-1] = axes[-1][0] * length, stride
            elif length > 1:
                axes.append((length, stride))
        lengths, steps = zip(*axes or [(1, 1)])
        return cls(lengths, steps, offset)

    @classmethod
    def matching(cls, places: Units) -> Pattern | None:
        """The pattern that has these places in this order, if there is one."""
        shape: list[int] = []
        strides: list[int] = []
        starts = places.ravel()
        while len(starts) > 1:
            moves = np.diff(starts)
            length = int(np.argmax(moves != moves[0])) + 1  # of the first even run, or 1 if that is all
            length = len(starts) if length == 1 else length
            if len(starts) % length or (np.append(moves, 0).reshape(-1, length)[:, :-1] != moves[0]).any():
                return None
            shape.insert(0, length)
            strides.insert(0, int(moves[0]))
            starts = starts[::length]
        return cls.of(shape, strides, int(starts[0]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> list[Axis]:
        return [Axis(*axis) for axis in zip(self.shape, self.strides, dense_strides(self.shape))]

    @property
    def runs(self) -> int:
        """How many slices and broadcasts it would take to do the same."""
        return self.size // self.shape[-1] if self.strides[-1] in (0, 1) else self.size

    @property
    def span(self) -> range:
        """The smallest range that has all the places."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides)]
        low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
        return range(self.offset + low, self.offset + high + 1)

    def places(self) -> Units:
        """The place of each unit."""
        places = np.array([self.offset])
        for length, stride in zip(self.shape, self.strides):
            places = np.add.outer(places, np.arange(length) * stride).ravel()
        return places

    def moved(self, distance: int) -> Pattern:
        return Pattern(self.shape, self.strides, self.offset + distance)

    def stride_at(self, unit: int) -> int:
        """How far the place moves from unit 0 to this one, at which only one index is not 0."""
        return next((unit // axis.inner * axis.stride for axis in self.axes if axis.inner <= unit < axis.period), 0)

    def __str__(self) -> str:
        return f"{self.shape} by {self.strides}" + (f" from {self.offset}" if self.offset else "")


def dense_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def unchanged(width: int) -> Pattern:
    """The pattern in which each unit's place is its own number."""
    return Pattern((width,), (1,))


def single(width: int) -> Pattern:
    """The pattern in which all units have place 0."""
    return Pattern((width,), (0,))
