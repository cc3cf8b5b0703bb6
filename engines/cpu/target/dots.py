"""How an instruction set multiplies by a matrix of one type.

To the time loop every product is the same: rows of states go in, and rows of f32 come out. Buffers hold the states
as the dot takes them where they can; otherwise they hold f32, which is converted first. An int8 dot scales its exact
sums on their way out.
"""

from __future__ import annotations

from dataclasses import dataclass

from rnnl.descriptors.enums import DataType
from rnnl.engines.contract.formulas import Size
from rnnl.engines.contract.strips import WIDTH, Weave, round_up
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS, Instruction, Isa, Operand

AMX_ROWS = 16
_TILE_ROW_BYTES = 64  # of an AMX register
ROW_HEADER = 4 * WIDTH  # a row of dynamic int8 follows its scale, which takes one block of f32
LIFTS = {"s8+128": 128, "u8-128": -128}  # the types of buffers that hold static int8 with the other signedness

_TALL_STRIPS = 2
_OPERAND_SIZES = {"f32": 4, "bf16": 2, "s16": 2, "u8": 1, "s8": 1}


@dataclass(frozen=True)
class Dot:
    isa: Isa
    weave: Weave
    static: bool = False  # of int8: all rows have one scale and shift

    @property
    def instruction(self) -> Instruction:
        return self.isa.instruction(self.weave.stored)

    @property
    def operand(self) -> Operand:
        return self.instruction.operand

    @property
    def speed(self) -> int:
        return self.instruction.speed

    @property
    def operand_size(self) -> int:
        return _OPERAND_SIZES[self.operand]

    @property
    def max_rows(self) -> int:
        return 2 * AMX_ROWS if self.isa.amx else self.isa.tile_rows

    @property
    def lone_rows(self) -> int:
        """The most rows that are one tile, which reads the weights once: two low tiles would each wait for them."""
        return max(self.max_rows, self.isa.accumulators * self.isa.lanes // (WIDTH * _TALL_STRIPS))

    @property
    def fewest_amx_rows(self) -> int:
        """The fewest rows for AMX. With fewer, int8's vector tiles keep up with the weights, and start sooner."""
        return 4 if self.operand == "u8" else 1

    def strips(self, rows: int) -> int:
        if self.isa.amx:
            return 2 if rows > AMX_ROWS else MAX_TILE_STRIPS
        if self.instruction.tile == "pairs":
            return self.isa.tile_strips(rows + rows % 2)
        return _TALL_STRIPS if rows > self.max_rows else self.isa.tile_strips(rows)

    def operand_bytes(self, depth: Size) -> Size:
        """The bytes of one converted row of a left operand."""
        return ROW_HEADER + round_up(depth, max(16, self.weave.depth_multiple)) * self.operand_size


def dot_for(isa: Isa, stored: DataType, static: bool = False) -> Dot:
    """The dot for a type of weights. Its ``isa`` is the given one only if that adds an instruction for the type."""
    instruction = isa.instruction(stored)
    while isa.extends and isa.extends.instruction(stored) == instruction:
        isa = isa.extends
    multiple = _TILE_ROW_BYTES // stored.itemsize if instruction.tile == "amx" else instruction.group
    return Dot(isa, Weave(stored, instruction.group, multiple), static and stored == "s8")
