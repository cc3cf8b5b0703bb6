"""Window: the part of a weight tensor that an operation reads, whatever the tensor's layout."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

Index = tuple[int, ...]
T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Window:
    """Evenly spaced elements of a tensor. Its indices leave out the layer and the direction."""

    tensor: str
    origin: Index
    shape: tuple[int, ...]
    steps: tuple[Index, ...]  # how the tensor's indices move along each of the window's axes

    @classmethod
    def whole(cls, tensor: str, dims: Sequence[int]) -> Window:
        axes = range(len(dims))
        return cls(tensor, (0,) * len(dims), tuple(dims), tuple(tuple(int(a == b) for b in axes) for a in axes))

    def part(self, axis: int, start: int, count: int, every: int = 1) -> Window:
        step = self.steps[axis]
        origin = tuple(index + start * move for index, move in zip(self.origin, step))
        wider = tuple(every * move for move in step)
        return Window(self.tensor, origin, _with(self.shape, axis, count), _with(self.steps, axis, wider))

    def __getitem__(self, indices: int | tuple[int | slice, ...]) -> Window:
        """The window without the axes that are indexed by a number. The others stay whole."""
        window = self
        given = indices if isinstance(indices, tuple) else (indices,)
        picked = {axis: index for axis, index in enumerate(given) if isinstance(index, int)}
        for axis, index in picked.items():
            window = window.part(axis, index, 1)
        return window.with_axes([axis for axis in range(len(self.shape)) if axis not in picked])

    def with_axes(self, axes: Sequence[int | None]) -> Window:
        """The window with these axes in this order, with a new one of length 1 for each None."""
        still = (0,) * len(self.origin)
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return replace(self, shape=shape, steps=tuple(still if axis is None else self.steps[axis] for axis in axes))

    def repeated(self, axis: int, count: int, step: Index) -> Window:
        return replace(self, shape=_with(self.shape, axis, count), steps=_with(self.steps, axis, step))

    def offset(self, strides: Sequence[int]) -> int:
        """The first element's offset in a tensor with these strides, which a layer's and a direction's may lead."""
        return _distance(self.origin, strides)

    def strides(self, strides: Sequence[int]) -> tuple[int, ...]:
        return tuple([_distance(step, strides) for step in self.steps])

    def bounds(self) -> list[range]:
        """For each axis of the tensor, a range that has all the window's indices."""
        spans = []
        for axis, first in enumerate(self.origin):
            reaches = [(count - 1) * step[axis] for count, step in zip(self.shape, self.steps)]
            spans.append(range(first + sum(min(0, r) for r in reaches), first + sum(max(0, r) for r in reaches) + 1))
        return spans


def apart(windows: Iterable[Window]) -> bool:
    """Whether no element is in two of the windows of a tensor, or twice in one. In doubt, False."""
    boxes = []
    for window in windows:
        if any(count > 1 and not any(step) for count, step in zip(window.shape, window.steps)):
            return False
        if len(window.shape) == 4:  # a product's, whose planes may lie between another's
            boxes += [window[r, :, g].bounds() for r in range(window.shape[0]) for g in range(window.shape[2])]
        else:
            boxes.append(window.bounds())
    # Along the axis that tells most boxes apart, each is compared only with those that have not ended yet.
    axis = max(range(len(boxes[0])) if boxes else [0], key=lambda axis: len({box[axis].start for box in boxes}))
    unended: list[list[range]] = []
    for box in sorted(boxes, key=lambda box: box[axis].start):
        unended = [other for other in unended if other[axis].stop > box[axis].start]
        if any(all(a.start < b.stop and b.start < a.stop for a, b in zip(box, other)) for other in unended):
            return False
        unended.append(box)
    return True


def cover_once(windows: Sequence[Window], dims: Sequence[int]) -> bool:
    """Whether each element of a tensor is in exactly one of its windows. In doubt, False."""
    size = math.prod(dims[len(dims) - len(windows[0].origin) :]) if windows else -1
    return sum(math.prod(window.shape) for window in windows) == size and apart(windows)


def _with(items: tuple[T, ...], position: int, item: T) -> tuple[T, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _distance(index: Index, strides: Sequence[int]) -> int:
    return sum([move * stride for move, stride in zip(reversed(index), reversed(strides))])
