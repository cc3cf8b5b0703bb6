"""The packed layout of a weight matrix in host memory.

A strip is 16 columns of a matrix, row after row, so a product reads it from start to end. Every instruction set
reads strips, as many side by side as its registers hold. Where one instruction sums over two or four rows, each
column's elements of those rows lie together.

A section has the gates of one stage, in the order

    (L, D, blocks of 16 units, gates, I, 16)                        for x·W
    (L, D, blocks of 16 inputs, gates, units padded to 16, 16)      for dz·Wᵀ, the transposed form

Padding is zero. A strip of s8 ends with the sums of its columns, which compensate for the operand's shift, as s32,
and the inverses of their scales, as f32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.scales import Scales
from rnnl.engines.cells import stages_of
from rnnl.engines.runtime import precision
from rnnl.engines.runtime.buffers import Array, dtype_of

WIDTH = 16
_FOOTER_BYTES = 2 * WIDTH * 4


def blocks(count: int) -> int:
    return -(-count // WIDTH)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class View(NamedTuple):
    """Strided elements within a buffer, in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))])


def with_gate_axis(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """The dims or strides of a matrix as (L, D, I, G, O); a projection has no G of its own."""
    return tuple(values) if len(values) == 5 else (*values[:3], filler, values[3])


class Section(NamedTuple):
    gates: tuple[int, ...]  # consecutive
    transposed: bool


class Weave(NamedTuple):
    """How a strip holds its elements."""

    stored: DataType
    group: int = 1  # rows that are interleaved
    depth_multiple: int = 1


@dataclass(frozen=True)
class Strips:
    engine: ClassVar[str] = "cpu"

    sections: tuple[Section, ...]
    weave: Weave
    scales: Scales | None

    def views(self, dims: Sequence[int]) -> dict[Section, View]:
        """Where each section lies, as (L, D, blocks, gates, groups of rows, 16, rows of a group)."""
        layers, directions, inputs, _, units = with_gate_axis(dims, 1)
        stored, group, multiple = self.weave
        row, views, offset = WIDTH * stored.itemsize, {}, 0
        for section in self.sections:
            gates = len(section.gates)
            if section.transposed:
                count, depth = blocks(inputs), round_up(units, WIDTH)
                by_gate, by_block = depth * row, round_up(gates * depth, multiple) * row
            else:
                count, depth = blocks(units), round_up(inputs, multiple)
                by_gate = depth * row + _FOOTER_BYTES * (stored == "s8")
                by_block = gates * by_gate
            outer = dense_strides((layers, directions, count), by_block)
            strides = (*outer, by_gate, group * row, group * stored.itemsize, stored.itemsize)
            views[section] = View(offset, (layers, directions, count, gates, depth // group, WIDTH, group), strides)
            offset = round_up(offset + layers * outer[0], 64)
        return views

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int:
        offset, shape, strides = self.views(dims)[self.sections[-1]]
        return offset + shape[0] * strides[0]

    def __repr__(self) -> str:
        names = "|".join("".join(map(str, gates)) + "T" * transposed for gates, transposed in self.sections)
        stored, group, multiple = self.weave
        return f"<packed: gates {names} in strips of {stored}x{group}/{multiple} {self.scales or ''}".strip() + ">"


def strips_for(desc: RnnDesc, attr: Attributes, name: str, weave: Weave) -> Strips:
    """The layout in which a pass reads a matrix. Backward with checkpoints runs forward too, and needs both forms."""
    stages = stages_of(desc)
    if name == "weights_layer":
        groups = [stage.input_gates for stage in stages if stage.input_gates]
    else:
        groups = [stage.recurrent_gates for stage in stages if stage.matrix == name]
    forms = [False] if desc.prop_kind != "backward" else [True, False] if attr.checkpoint_interval else [True]
    scales = precision.matrix_scales(attr, name, desc.tensors[name].dims) if weave.stored == "s8" else None
    return Strips(tuple(Section(gates, transposed) for transposed in forms for gates in groups), weave, scales)


def strips_of(desc: MemoryDesc) -> Strips:
    packing = packing_of(desc)
    assert isinstance(packing, Strips)
    return packing


def _runs(real: int, size: int, total: int) -> list[tuple[int, int, int, int, bool]]:
    """Cover ``total`` cells of ``size`` places, of which the first ``real`` places are not padding, with rectangles.

    Each is: the first cell, the cells, the first place within each, the places, and whether they are real.
    """
    whole, rest = divmod(real, size)
    split = [(whole, 1, 0, rest, True), (whole, 1, rest, size - rest, False)] if rest else []
    used = whole + (rest > 0)
    return [run for run in [(0, whole, 0, size, True), *split, (used, total - used, 0, size, False)] if run[1]]


def pieces(desc: MemoryDesc, plain_strides: Sequence[int]) -> Iterator[tuple[View, View | None]]:
    """Cover a packed tensor with views, each with its counterpart in a plain tensor, or None if it is padding."""
    _, _, inputs, _, units = with_gate_axis(desc.dims, 1)
    by_layer, by_direction, by_input, by_gate, by_unit = with_gate_axis(plain_strides, 0)
    for section, (offset, shape, strides) in strips_of(desc).views(desc.dims).items():
        columns, rows = (inputs, units) if section.transposed else (units, inputs)
        by_column, by_row = (by_input, by_unit) if section.transposed else (by_unit, by_input)
        plain = (by_layer, by_direction, WIDTH * by_column, by_gate, shape[6] * by_row, by_column, by_row)
        for across, down in itertools.product(_runs(columns, WIDTH, shape[2]), _runs(rows, shape[6], shape[4])):
            (block, count, column, width, real_columns), (group, groups, row, height, real_rows) = across, down
            part = (*shape[:2], count, shape[3], groups, width, height)
            start = offset + block * strides[2] + group * strides[4] + column * strides[5] + row * strides[6]
            there = View(block * plain[2] + section.gates[0] * by_gate + group * plain[4], part, plain)
            yield View(start, part, strides), there if real_columns and real_rows else None
        if spare := (strides[2] - shape[3] * strides[3]) // strides[4]:  # rows after the last gate's
            yield View(offset + shape[3] * strides[3], (*shape[:3], 1, spare, *shape[5:]), strides), None


def pack(plain: Array, desc: MemoryDesc, packed: Array) -> None:
    strips = strips_of(desc)
    stored = dtype_of(strips.weave.stored)
    for here, there in pieces(desc, plain.strides):
        for row in range(here.shape[-1]):  # NumPy is slow over an innermost axis this short
            _packed_view(packed, stored, here)[..., row] = _plain_view(plain, there)[..., row] if there else 0
    if strips.scales:
        _fill_footers(plain, desc, strips.scales, packed)


def unpack(packed: Array, desc: MemoryDesc) -> Array:
    plain, stored = np.empty(desc.dims, dtype_of(type_of(desc))), dtype_of(strips_of(desc).weave.stored)
    for here, there in pieces(desc, plain.strides):
        if there:
            _plain_view(plain, there)[...] = _packed_view(packed, stored, here)
    return plain


def _fill_footers(plain: Array, desc: MemoryDesc, scales: Scales, packed: Array) -> None:
    layers, directions, _, gates, units = with_gate_axis(desc.dims, 1)
    sums = plain.astype(np.int8, copy=False).sum(2, np.int32, keepdims=True)
    for position, values in enumerate((sums, np.broadcast_to(1 / scales.array, sums.shape))):
        padded = np.zeros((layers, directions, gates, blocks(units) * WIDTH), values.dtype)
        padded[..., :units] = values.reshape(layers, directions, gates, units)
        by_block = padded.reshape(layers, directions, gates, -1, WIDTH).swapaxes(2, 3)
        for section, (offset, shape, strides) in strips_of(desc).views(desc.dims).items():
            line = View(offset + shape[4] * strides[4] + position * WIDTH * 4, (*shape[:4], WIDTH), (*strides[:4], 4))
            _packed_view(packed, values.dtype, line)[...] = by_block[:, :, :, section.gates]


def _packed_view(packed: Array, dtype: np.dtype[Any], view: View) -> Array:
    return np.ndarray(view.shape, dtype, packed, view.offset, view.strides)


def _plain_view(plain: Array, view: View) -> Array:
    raw = plain.view(f"u{plain.itemsize}") if plain.dtype.kind == "V" else plain  # as_strided knows no bf16
    start = as_strided(raw, (2,), (view.offset,))[1:]
    return as_strided(start, view.shape, view.strides).view(plain.dtype)
