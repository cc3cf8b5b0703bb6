"""The packed layout of a weight matrix in host memory.

A strip is 16 columns of a matrix, row after row: one cache line of f32 for each step of a product. Every
instruction set reads the same strips, as many side by side as its registers hold.

A section has the gates of one stage. Its shape in memory is

    (L, D, blocks of 16 units, gates, I, 16)                        for x·W
    (L, D, blocks of 16 inputs, gates, units padded to 16, 16)      for dz·Wᵀ, the transposed form

so that the gates of a block of units lie together. Padding is zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.engines.buffers import Array, dtype_of
from rnnl.engines.cells import stages_of

WIDTH = 16


def blocks(count: int) -> int:
    return -(-count // WIDTH)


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

    def shape(self, dims: Sequence[int]) -> tuple[int, ...]:
        layers, directions, inputs, _, units = with_gate_axis(dims, 1)
        columns, depth = (inputs, blocks(units) * WIDTH) if self.transposed else (units, inputs)
        return layers, directions, blocks(columns), len(self.gates), depth, WIDTH


@dataclass(frozen=True)
class Strips:
    sections: tuple[Section, ...]

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int:
        return sum(math.prod(section.shape(dims)) for section in self.sections) * data_type.itemsize

    def __repr__(self) -> str:
        names = ("".join(map(str, gates)) + "T" * transposed for gates, transposed in self.sections)
        return f"<packed in strips of gates {'|'.join(names)}>"


def strips_for(desc: RnnDesc, attr: Attributes, name: str) -> Strips:
    """The layout in which a pass reads a matrix. Backward with checkpoints runs forward too, and needs both forms."""
    stages = stages_of(desc)
    if name == "weights_layer":
        groups = [stage.input_gates for stage in stages if stage.input_gates]
    else:
        groups = [stage.recurrent_gates for stage in stages if stage.matrix == name]
    forms = [False] if desc.prop_kind != "backward" else [True, False] if attr.checkpoint_interval else [True]
    return Strips(tuple(Section(gates, transposed) for transposed in forms for gates in groups))


def sections(desc: MemoryDesc) -> dict[Section, View]:
    """Where each section of a packed tensor lies."""
    packing, itemsize = packing_of(desc), type_of(desc).itemsize
    assert isinstance(packing, Strips)
    views, offset = {}, 0
    for section in packing.sections:
        shape = section.shape(desc.dims)
        views[section] = View(offset, shape, dense_strides(shape, itemsize))
        offset += math.prod(shape) * itemsize
    return views


def pieces(desc: MemoryDesc, plain_strides: Sequence[int]) -> Iterator[tuple[View, View | None]]:
    """Cover a packed tensor with views, each with its counterpart in a plain tensor, or None if it is padding."""
    _, _, inputs, _, units = with_gate_axis(desc.dims, 1)
    by_layer, by_direction, by_input, by_gate, by_unit = with_gate_axis(plain_strides, 0)
    for section, (offset, shape, strides) in sections(desc).items():
        columns, rows = (inputs, units) if section.transposed else (units, inputs)
        by_column, by_row = (by_input, by_unit) if section.transposed else (by_unit, by_input)
        plain = (by_layer, by_direction, WIDTH * by_column, by_gate, by_row, by_column)
        whole, rest = divmod(columns, WIDTH)
        for block, count, row, height, column, width in (
            (0, whole, 0, rows, 0, WIDTH),
            (whole, rest > 0, 0, rows, 0, rest),
            (whole, rest > 0, 0, rows, rest, WIDTH - rest),
            (0, shape[2], rows, shape[4] - rows, 0, WIDTH),
        ):
            part = (*shape[:2], int(count), shape[3], height, width)
            if all(part):
                there = View(block * plain[2] + section.gates[0] * by_gate, part, plain)
                here = View(offset + block * strides[2] + row * strides[4] + column * strides[5], part, strides)
                yield here, None if row or column else there


def pack(plain: Array, desc: MemoryDesc, packed: Array) -> None:
    for here, there in pieces(desc, plain.strides):
        _packed_view(packed, desc, here)[...] = _plain_view(plain, there) if there else 0


def unpack(packed: Array, desc: MemoryDesc) -> Array:
    plain = np.empty(desc.dims, dtype_of(type_of(desc)))
    for here, there in pieces(desc, plain.strides):
        if there:
            _plain_view(plain, there)[...] = _packed_view(packed, desc, here)
    return plain


def _packed_view(packed: Array, desc: MemoryDesc, view: View) -> Array:
    return np.ndarray(view.shape, dtype_of(type_of(desc)), packed, view.offset, view.strides)


def _plain_view(plain: Array, view: View) -> Array:
    start = as_strided(plain, (2,), (view.offset,))[1:]
    return as_strided(start, view.shape, view.strides)
