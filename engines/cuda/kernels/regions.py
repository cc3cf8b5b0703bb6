"""Region: strided elements at an offset into a named buffer, whose address is known only when a call is bound.

Where a call is laid out for any T and N, the sizes, strides and offsets that depend on those are really formulas.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rnnl.cells.windows import Window
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides, type_of
from rnnl.engines.contract.formulas import divide_up, is_same, least
from rnnl.engines.contract.strips import dense_strides, round_up

CHUNK = 64  # the bytes of a row that a product takes at a time: 16 for each of four lanes
REGION_ALIGNMENT = 256
TILE_ROWS = 8
TILE = TILE_ROWS * CHUNK  # one 16-byte load for each lane of a warp


def ceil_div(count: int, size: int) -> int:
    return divide_up(count, size)


def padded(count: int, data_type: DataType) -> int:
    """The count of elements, rounded up to whole chunks."""
    return round_up(count, CHUNK // data_type.itemsize)


@dataclass(frozen=True)
class Region:
    """Strides count bytes. With ``by_tile``, the last two axes lie in tiles, and that is the stride of eight rows."""

    buffer: str
    offset: int
    type: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    by_tile: int = 0

    @staticmethod
    def dense(buffer: str, offset: int, data_type: DataType, shape: Sequence[int]) -> Region:
        return Region(buffer, offset, data_type, tuple(shape), dense_strides(shape, data_type.itemsize))

    @staticmethod
    def of(buffer: str, desc: MemoryDesc) -> Region:
        return Region(buffer, 0, type_of(desc), desc.dims, byte_strides(desc))

    def __getitem__(self, key: int | slice | tuple[int | slice | None, ...]) -> Region:
        """A part of the region, indexed as in NumPy."""
        axes = list(zip(self.shape, self.strides))
        offset = self.offset
        kept = []
        for item in key if isinstance(key, tuple) else (key,):
            size, stride = (1, 0) if item is None else axes.pop(0)
            if item is None or isinstance(item, slice):
                start, count, step = _chosen(item or slice(None), size)
                kept.append((count, stride * step))
            else:
                start = range(size)[item] if isinstance(size, int) and isinstance(item, int) else item
                assert _is_from_start(start)
            offset += stride * start
        return self._with(kept + axes, offset)

    def through(self, window: Window) -> Region:
        """The window's elements in each layer and direction. Weights that have neither count as having one."""
        stack = list(zip(self.shape, self.strides))[: len(self.shape) - len(window.origin)] or [(1, 0)] * 2
        axes = [*stack, *zip(window.shape, window.strides(self.strides))]
        return self._with(axes, self.offset + window.offset(self.strides))

    def permuted(self, *order: int) -> Region:
        return self._with([(self.shape[axis], self.strides[axis]) for axis in order], self.offset)

    def merged(self, axis: int) -> Region:
        """``axis`` and the next as one. They must be contiguous."""
        axes = list(zip(self.shape, self.strides))
        axes[axis : axis + 2] = [(self.shape[axis] * self.shape[axis + 1], self.strides[axis + 1])]
        return self._with(axes, self.offset)

    def split(self, width: int) -> Region:
        """The last axis as planes of ``width``."""
        *axes, (size, stride) = zip(self.shape, self.strides)
        return self._with([*axes, (size // width, width * stride), (width, stride)], self.offset)

    def repeated(self, axis: int, count: int) -> Region:
        """The one element along ``axis``, ``count`` times over."""
        axes = list(zip(self.shape, self.strides))
        axes[axis] = (count, 0)
        return self._with(axes, self.offset)

    def _with(self, axes: Sequence[tuple[int, int]], offset: int) -> Region:
        shape, strides = tuple([size for size, _ in axes]), tuple([stride for _, stride in axes])
        return Region(self.buffer, offset, self.type, shape, strides, self.by_tile)


def _chosen(part: slice, size: int) -> tuple[int, int, int]:
    """The start, the count and the step of a slice. With formulas, it must go forward by ones, or be all backward."""
    if all(isinstance(number, int | None) for number in (size, part.start, part.stop)):
        chosen = range(size)[part]
        return chosen.start, len(chosen), chosen.step
    if part.step == -1 and part.start is None and part.stop is None:
        return size - 1, size, -1
    assert part.step in (None, 1) and _is_from_start(part.start) and _is_from_start(part.stop)
    start = 0 if part.start is None or is_same(part.start, 0) else least(part.start, size)
    stop = size if part.stop is None or is_same(part.stop, size) else least(part.stop, size)
    return start, stop - start, 1


def _is_from_start(index: object) -> bool:
    return not isinstance(index, int) or index >= 0


ABSENT = Region("", 0, DataType.f32, (), ())


class Space:
    """Hands out the regions of one buffer."""

    def __init__(self, buffer: str) -> None:
        self.buffer = buffer
        self.size = 0

    def take(self, data_type: DataType, *shape: int) -> Region:
        tensor = Region.dense(self.buffer, self.size, data_type, shape)
        self.size += round_up(math.prod(shape) * data_type.itemsize, REGION_ALIGNMENT)
        return tensor

    def take_tiles(self, data_type: DataType, *shape: int) -> Region:
        """Matrices in the order of the tensor cores' fragments. They must be whole tiles."""
        dense = self.take(data_type, *shape)
        strides = (*dense.strides[:-2], CHUNK, data_type.itemsize)
        return replace(dense, strides=strides, by_tile=TILE_ROWS * dense.strides[-2])
