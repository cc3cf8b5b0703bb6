"""The packed layout of a weight matrix in device memory: the order in which warps load it as fragments.

A tile is a 64-byte chunk of each of eight rows. A matrix has one form for each pass that reads it:

    (L, D, G, units, inputs)        for x·W
    (L, D, inputs, G and units)     for dz·Wᵀ, the transposed form

Inputs and units are padded with zeros. An s8 matrix ends with the sum of each unit's weights, as f32.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.scales import Scales
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.program import move
from rnnl.engines.cuda.tensor import CHUNK, TILE, Arena, Tensor, round_up


def gradient_type(data_type: DataType) -> DataType:
    """Of the operands of a backward pass. Gradients would leave the range of f16, so they are multiplied as tf32."""
    return DataType.bf16 if data_type == "bf16" else DataType.f32


class Forms(NamedTuple):
    """Both forms are indexed by (L, D, G, row, column). One that is not kept is empty."""

    forward: Tensor
    transposed: Tensor
    totals: Tensor

    def packed_from(self, plain: Tensor) -> list[CopyJob]:
        ldgio = _by_gate(plain)
        return [
            move(self.forward, ldgio.permuted(0, 1, 2, 4, 3)),
            move(self.transposed, ldgio),
            move(self.totals, ldgio.permuted(3, 0, 1, 2, 4), summed=True),
        ]

    def unpacked_into(self, plain: Tensor) -> CopyJob:
        if self.forward.shape[0]:
            return move(_by_gate(plain).permuted(0, 1, 2, 4, 3), self.forward)
        return move(_by_gate(plain), self.transposed)


@dataclass(frozen=True)
class Tiles:
    engine: ClassVar[str] = "gpu"

    forward: bool
    transposed: bool
    multiple: int  # of the padded dims
    scales: Scales | None

    def place(self, arena: Arena, dims: tuple[int, ...], data_type: DataType) -> Forms:
        layers, directions, gates = dims[0], dims[1], dims[3] if len(dims) == 5 else 1
        inputs, units = round_up(dims[2], self.multiple), round_up(dims[-1], self.multiple)
        forward = arena.take_tiles(data_type, layers * self.forward, directions, gates, units, inputs)
        wide = arena.take_tiles(gradient_type(data_type), layers * self.transposed, directions, inputs, gates * units)
        strides = (*wide.strides[:2], units * wide.type.itemsize // CHUNK * TILE, *wide.strides[2:])
        transposed = replace(wide, shape=(*wide.shape[:2], gates, inputs, units), strides=strides)
        totals = arena.take(DataType.f32, layers, directions, gates, units * (data_type == "s8"))
        return Forms(forward, transposed, totals)

    def size(self, dims: tuple[int, ...], data_type: DataType) -> int:
        self.place(arena := Arena(""), dims, data_type)
        return arena.size

    def __repr__(self) -> str:
        forms = " and ".join(["forward"] * self.forward + ["transposed"] * self.transposed)
        return f"<packed: {forms} in GPU fragments of {self.multiple} {self.scales or ''}".strip() + ">"


def _by_gate(plain: Tensor) -> Tensor:
    return plain.permuted(0, 1, 3, 2, 4) if len(plain.shape) == 5 else plain[:, :, None]
