"""The packed layout of a weight matrix in device memory: the order in which warps load it as fragments.

A tile is a 64-byte chunk of each of eight rows. A section has the weights of one product, (R, inputs, G, units), as

    (L, D, G and units, R and inputs)

Inputs and units are padded with zeros. A section of s8 ends with the sum of each unit's weights, as f32.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.scales import Scales
from rnnl.engines.contract import precision
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.strips import Section, round_up, stack_of
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.kernels.fragments import UNITS
from rnnl.engines.cuda.kernels.regions import CHUNK, TILE, TILE_ROWS, Region, Space, padded
from rnnl.engines.cuda.plan.launches import move


def gradient_type(data_type: DataType) -> DataType:
    """The type of a backward pass's operands. Gradients would leave the range of f16, so they multiply as tf32."""
    return DataType.bf16 if data_type == "bf16" else DataType.f32


class Packed(NamedTuple):
    """Where a section lies."""

    section: Section
    tiles: Region
    totals: Region  # (L, D, G, units)

    def packed_from(self, plain: Region) -> list[CopyJob]:
        seen = self._seen(plain)
        return [move(self._by_plane(), seen), move(self.totals, seen.permuted(4, 0, 1, 2, 3), summed=True)]

    def unpacked_into(self, plain: Region) -> CopyJob:
        return move(self._seen(plain), self._by_plane())

    def _seen(self, plain: Region) -> Region:
        """The section's part of a plain tensor, as (L, D, planes, units, inputs)."""
        return plain.through(self.section.weights.with_axes([0 if self.section.transposed else 2, 3, 1]))

    def _by_plane(self) -> Region:
        """The tiles as (L, D, planes, units, inputs)."""
        tiles = self.tiles
        runs, _, planes, _ = self.section.weights.shape
        rows, columns = tiles.shape[2] // planes, tiles.shape[3] // runs
        by_plane = columns * tiles.type.itemsize // CHUNK * TILE if runs > 1 else rows // TILE_ROWS * tiles.by_tile
        strides = (*tiles.strides[:2], by_plane, *tiles.strides[2:])
        return replace(tiles, shape=(*tiles.shape[:2], runs * planes, rows, columns), strides=strides)


@dataclass(frozen=True)
class Fragments:
    engine: ClassVar[str] = "gpu"

    sections: tuple[Section, ...]
    stored: DataType  # in the sections that are not transposed
    scales: Scales | None = None

    def place(self, space: Space, dims: tuple[int, ...]) -> list[Packed]:
        parts = []
        for section in self.sections:
            runs, inputs, planes, units = section.weights.shape
            stack = stack_of(dims, section.weights)
            stored = gradient_type(self.stored) if section.transposed else self.stored
            units = round_up(units, UNITS)
            tiles = space.take_tiles(stored, *stack, planes * units, runs * padded(inputs, stored))
            totals = space.take(DataType.f32, *stack, planes, units if stored == "s8" else 0)
            parts.append(Packed(section, tiles, totals))
        return parts

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int:
        space = Space("")
        self.place(space, dims)
        return space.size

    def __repr__(self) -> str:
        parts = hashlib.blake2b(repr(self.sections).encode(), digest_size=8).hexdigest()
        return f"<packed: sections {parts} in GPU fragments of {self.stored} {self.scales or ''}".strip() + ">"


def fragments_for(operation: Operation, name: str) -> Fragments:
    """The layout in which a pass reads a matrix."""
    tensor = operation.desc.tensors[name]
    sections = tuple(map(Section._make, operation.sections(name)))
    if tensor.data_type == "s8":
        return Fragments(sections, DataType.s8, precision.matrix_scales(operation.attr, name, tensor.dims))
    return Fragments(sections, operation.data_type)
