"""The packed layout of a weight matrix in host memory.

A strip is 16 columns of a matrix, row after row, so a product reads it from start to end. Every instruction set
reads strips, as many side by side as its registers hold. Where one instruction sums over two or four rows, each
column's elements of those rows lie together.

A section has the weights of one product, in the order

    (L, D, blocks of 16 units, planes, inputs, 16)                   for x·W
    (L, D, blocks of 16 inputs, planes, units padded to 16, 16)      for dz·Wᵀ, the transposed form

Padding is zero. A strip of s8 ends with the sums of its columns, which compensate for the operand's shift, as s32,
and the inverses of their scales, as f32.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rnnl.cells.windows import Window
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of, type_of
from rnnl.descriptors.scales import Scales
from rnnl.engines.contract import precision
from rnnl.engines.contract.formulas import Whole, product
from rnnl.engines.contract.operation import Operation
from rnnl.engines.memory.buffers import Array, dtype_of

WIDTH = 16
_FOOTER_BYTES = 2 * WIDTH * 4


def blocks(count: int) -> int:
    return -(-count // WIDTH)


def round_up(count: Whole, multiple: int) -> Whole:
    return (count + (multiple - 1)) // multiple * multiple


class View(NamedTuple):
    """Strided elements within a buffer, in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def dense_strides(shape: Sequence[Whole], itemsize: Whole) -> tuple[Whole, ...]:
    return tuple([product(shape[axis + 1 :]) * itemsize for axis in range(len(shape))])


def stack_of(dims: Sequence[int], window: Window) -> tuple[int, ...]:
    """The layers and the directions of the tensor that has this window."""
    return tuple(dims[:2]) if len(dims) > len(window.origin) else (1, 1)


class Section(NamedTuple):
    """The weights of one product."""

    weights: Window  # (R, inputs, G, units), where R is 1, or G if it is transposed
    transposed: bool

    @property
    def planes(self) -> int:
        return self.weights.shape[0] * self.weights.shape[2]

    def through(self, strides: Sequence[int]) -> tuple[int, int, int]:
        """The strides of its planes, rows and columns in a plain tensor."""
        by_run, by_row, by_plane, by_column = self.weights.strides(strides)
        return by_run if self.transposed else by_plane, by_row, by_column


class Weave(NamedTuple):
    """How a strip holds its elements."""

    stored: DataType
    group: int = 1  # rows that are interleaved
    depth_multiple: int = 1


@dataclass(frozen=True)
class Strips:
    """The packing of a matrix on the host."""

    engine: ClassVar[str] = "cpu"

    sections: tuple[Section, ...]
    weave: Weave
    scales: Scales | None

    def views(self, dims: Sequence[int]) -> dict[Section, View]:
        """Where each section lies, as (L, D, blocks, planes, groups of rows, 16, rows of a group)."""
        stored, group, multiple = self.weave
        row = WIDTH * stored.itemsize
        views = {}
        offset = 0
        for section in self.sections:
            _, rows, _, columns = section.weights.shape
            planes = section.planes
            if section.transposed:
                depth = round_up(rows, WIDTH)
                by_plane, by_block = depth * row, round_up(planes * depth, multiple) * row
            else:
                depth = round_up(rows, multiple)
                by_plane = depth * row + (_FOOTER_BYTES if stored == "s8" else 0)
                by_block = planes * by_plane
            counts = (*stack_of(dims, section.weights), blocks(columns))
            outer = dense_strides(counts, by_block)
            strides = (*outer, by_plane, group * row, group * stored.itemsize, stored.itemsize)
            views[section] = View(offset, (*counts, planes, depth // group, WIDTH, group), strides)
            offset = round_up(offset + counts[0] * outer[0], 64)
        return views

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int:
        offset, shape, strides = self.views(dims)[self.sections[-1]]
        return offset + shape[0] * strides[0]

    def __repr__(self) -> str:
        planes = "|".join(f"{section.planes}{'T' if section.transposed else ''}" for section in self.sections)
        parts = hashlib.blake2b(repr(self.sections).encode(), digest_size=8).hexdigest()
        stored, group, multiple = self.weave
        text = f"<packed: {planes} planes {parts} in strips of {stored}x{group}/{multiple} {self.scales or ''}"
        return text.strip() + ">"


def strips_for(operation: Operation, name: str, weave: Weave) -> Strips:
    """The layout in which a pass reads a matrix."""
    dims = operation.desc.tensors[name].dims
    scales = precision.matrix_scales(operation.attr, name, dims) if weave.stored == "s8" else None
    return Strips(tuple(map(Section._make, operation.sections(name))), weave, scales)


def strips_of(desc: MemoryDesc) -> Strips:
    packing = packing_of(desc)
    assert isinstance(packing, Strips)
    return packing


class _Rectangle(NamedTuple):
    """The same places in each of some consecutive cells. A cell is a strip's 16 columns, or a group of its rows."""

    cell: int
    cells: int
    place: int
    places: int
    is_real: bool  # not padding


def _rectangles(real: int, size: int, total: int) -> list[_Rectangle]:
    """Rectangles that cover ``total`` cells of ``size`` places, of which the first ``real`` places are not padding."""
    whole, rest = divmod(real, size)
    rectangles = [_Rectangle(0, whole, 0, size, True)]
    if rest:
        rectangles += [_Rectangle(whole, 1, 0, rest, True), _Rectangle(whole, 1, rest, size - rest, False)]
    used = whole + 1 if rest else whole
    rectangles.append(_Rectangle(used, total - used, 0, size, False))
    return [rectangle for rectangle in rectangles if rectangle.cells]


def pieces(desc: MemoryDesc, plain_strides: Sequence[int]) -> Iterator[tuple[View, View | None]]:
    """Views that cover a packed tensor, each with its counterpart in a plain tensor, or None if it is padding."""
    by_layer, by_direction = plain_strides[:2]  # of no account if it has no such axes
    for section, (offset, shape, strides) in strips_of(desc).views(desc.dims).items():
        layers, directions, block_count, planes, groups, _, group_rows = shape
        _, _, block_bytes, plane_bytes, group_bytes, column_bytes, row_bytes = strides
        _, rows, _, columns = section.weights.shape
        plain_offset = section.weights.offset(plain_strides)
        by_plane, by_row, by_column = section.through(plain_strides)
        by_block, by_group = WIDTH * by_column, group_rows * by_row
        plain = (by_layer, by_direction, by_block, by_plane, by_group, by_column, by_row)
        sides = _rectangles(columns, WIDTH, block_count), _rectangles(rows, group_rows, groups)
        for across, down in itertools.product(*sides):
            part = (layers, directions, across.cells, planes, down.cells, across.places, down.places)
            start = offset + across.cell * block_bytes + across.place * column_bytes
            start += down.cell * group_bytes + down.place * row_bytes
            there = View(plain_offset + across.cell * by_block + down.cell * by_group, part, plain)
            yield View(start, part, strides), there if across.is_real and down.is_real else None
        if spare_groups := (block_bytes - planes * plane_bytes) // group_bytes:  # after the last plane's
            part = (layers, directions, block_count, 1, spare_groups, WIDTH, group_rows)
            yield View(offset + planes * plane_bytes, part, strides), None


def pack(plain: Array, desc: MemoryDesc, packed: Array) -> None:
    strips = strips_of(desc)
    stored = dtype_of(strips.weave.stored)
    for here, there in pieces(desc, plain.strides):
        for row in range(here.shape[-1]):  # NumPy is slow over an innermost axis this short
            _packed_view(packed, stored, here)[..., row] = plain_view(plain, there)[..., row] if there else 0
    if strips.scales:
        _fill_footers(plain, desc, packed)


def unpack(packed: Array, desc: MemoryDesc) -> Array:
    plain = np.empty(desc.dims, dtype_of(type_of(desc)))
    stored = dtype_of(strips_of(desc).weave.stored)
    for here, there in pieces(desc, plain.strides):
        if there:
            plain_view(plain, there)[...] = _packed_view(packed, stored, here)
    return plain


def seen_through(plain: Array, window: Window) -> Array:
    """A view of the window's elements, in every layer and direction that ``plain`` has."""
    stack = plain.ndim - len(window.origin)
    shape, strides = plain.shape[:stack] + window.shape, plain.strides[:stack] + window.strides(plain.strides)
    return plain_view(plain, View(window.offset(plain.strides), shape, strides))


def footer(section: View, position: int) -> View:
    """The sums of a section's strips, or at position 1 their scales."""
    offset, shape, strides = section
    return View(offset + shape[4] * strides[4] + position * WIDTH * 4, (*shape[:4], WIDTH), (*strides[:4], 4))


def by_strip(values: Array, section: View) -> Array:
    """A value for each column, from (L, D, planes, units) to the shape of a footer."""
    padded = np.zeros((*values.shape[:3], section.shape[2] * WIDTH), values.dtype)
    padded[..., : values.shape[3]] = values
    return np.ascontiguousarray(padded.reshape(*values.shape[:3], -1, WIDTH).swapaxes(2, 3))


def inverse_scales(desc: MemoryDesc, section: Section) -> Array:
    scales = strips_of(desc).scales
    assert scales
    return seen_through(np.broadcast_to(1 / scales.array, desc.dims), section.weights[0, 0])


def _fill_footers(plain: Array, desc: MemoryDesc, packed: Array) -> None:
    integers = plain.astype(np.int8, copy=False)
    for section, view in strips_of(desc).views(desc.dims).items():
        sums = seen_through(integers, section.weights[0]).sum(2, np.int32)
        for position, values in enumerate((sums, inverse_scales(desc, section))):
            _packed_view(packed, values.dtype, footer(view, position))[...] = by_strip(values, view)


def _packed_view(packed: Array, dtype: np.dtype[np.generic], view: View) -> Array:
    return np.ndarray(view.shape, dtype, packed, view.offset, view.strides)


def plain_view(plain: Array, view: View) -> Array:
    raw = plain.view(f"u{plain.itemsize}") if plain.dtype.kind == "V" else plain  # as_strided knows no bf16
    start = as_strided(raw, (2,), (view.offset,))[1:]
    return as_strided(start, view.shape, view.strides).view(plain.dtype)
