"""What both kinds of stage kernel share: the addresses of their buffers, their constants, and reductions of lanes."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

from rnnl.cells.compiler.program import Kernel, Port
from rnnl.cells.operations import Op
from rnnl.engines.codegen import arithmetic
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi import records
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import BLOCK, Area, Outside, StageRecord
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, PTR, Function, Type, Value, Variable, vector

VECTOR = vector(F32, WIDTH)
# How each reduction combines two values, and the value that changes nothing.
REDUCTIONS = {
    Op.sum: (Op.add, 0.0),
    Op.fold: (Op.add, -0.0),  # so that a fold which only moves units keeps the signs of zeros
    Op.max: (Op.maximum, -math.inf),
    Op.fold_max: (Op.maximum, -math.inf),
}


def stage_field(f: Function, field: object, kind: Type = I64) -> Value:
    stage: Value = f.given.stage
    return (stage + offset_of(field)).load(kind)


def ports_of(
    f: Function, kernel: Kernel, narrow_type: str, table_types: Sequence[str], is_grid: bool = False
) -> list[PortAddresses]:
    """``table_types`` has the type of each table among the ports, in order."""
    areas, tables = stage_field(f, StageRecord.ports, PTR), iter(table_types)
    ports = []
    for number, port in enumerate(kernel.ports):
        data_type = next(tables) if port.kind == "table" else narrow_type if port.narrow else "f32"
        ports.append(PortAddresses(f, port, areas + number * ctypes.sizeof(Area), data_type, is_grid))
    return ports


def constants_of(f: Function, kernel: Kernel) -> dict[int, Value]:
    """The literals and the numbers, by their positions in the code."""
    values = {}
    for position, instruction in enumerate(kernel.code):
        if instruction.op is Op.literal:
            values[position] = f.constant(VECTOR, instruction.literal)
        elif instruction.op is Op.number:
            number = stage_field(f, StageRecord.numbers, PTR) + instruction.position * records.F32
            values[position] = number.load(F32).splat(WIDTH)
    return values


def first_lanes(count: Value) -> Value:
    """True in so many lanes."""
    return count.function.constant(vector(I32, WIDTH), range(WIDTH)) < count.cast("trunc", I32).splat(WIDTH)


def of_all_lanes(math: arithmetic.Math, combine: Op, lanes: Value) -> Value:
    """The sum or the maximum of the lanes, in each of them."""
    for distance in (8, 4, 2, 1):
        lanes = arithmetic.apply(math, combine, None, lanes, lanes.shuffle([n ^ distance for n in range(WIDTH)]))
    return lanes


def lane_by_lane(f: Function, count: Value, address_of: Callable[[Value], Value], element: Type = F32) -> Value:
    """A vector whose first lanes come each from its own address. The others are zeros."""
    staged, kind = f.stack(BLOCK), vector(element, WIDTH)
    staged.store(f.constant(kind, 0))
    with f.loop(0, count) as lane:
        (staged + lane * (records.F32 if element == F32 else element.width // 8)).store(address_of(lane).load(element))
    return staged.load(kind)


class PortAddresses:
    """Where a kernel finds one of its buffers. Strides that its kind fixes are constants; the rest are in its Area."""

    def __init__(self, f: Function, port: Port, record: Value, data_type: str, is_grid: bool) -> None:
        given, at = f.given, f.given.at
        self.port = port
        self.on_tape = port.kind in ("tape", "kept")
        self.type = data_type
        self._f = f
        self._record = record
        zero = at.rows.like(0)
        offset = self.field(Area.offset)
        layer = at.layer * self.field(Area.by_layer)
        self.by_row = self.field(Area.by_row)
        self.by_block = zero + WIDTH * formats.size(self.type)
        self.by_plane = zero + BLOCK
        if port.kind == "fresh":
            self.by_row = zero + BLOCK
            self.by_plane = at.rows * BLOCK
            self.by_block = self.by_plane * self.field(Area.planes)
            first_plane = offset + self.by_plane * self.field(Area.plane)
            self.base = given.private + (first_plane - given.first_block * self.by_block)
        elif port.kind == "table":
            self.base, self.by_plane = self.field(Area.offset, PTR), self.field(Area.by_plane)
        elif self.on_tape:
            self.base = at.tape + offset
            if port.kind == "tape":
                self.by_block = self.field(Area.by_block)
        elif port.kind in ("vector", "total"):
            self.by_row = zero
            self.by_plane = self.field(Area.by_plane)
            own = given.team * self.field(Area.by_team) + given.owner * self.field(Area.by_owner)
            start = given.scratch + offset if port.kind == "vector" else self.field(Area.offset, PTR) + own
            self.base = start + layer
        else:
            first = zero if port.kind == "rows" else at.previous if port.previous else at.slot
            self.base = given.scratch + (offset + layer + first * self.by_row)
            if is_grid:
                self.base += given.owner * self.field(Area.by_task)
            if port.gradient:
                self.by_plane = self.field(Area.by_plane)
            elif port.kind != "history" and not port.narrow:  # it may have the planes of a product
                self.by_block = self.field(Area.by_block)
            if port.local:
                self.by_block, self.by_plane = self.field(Area.by_block), self.field(Area.by_plane)
                self.base += given.owner * self.field(Area.by_owner)
        self._tape_row, self._tape_spacing = at.tape_row, at.tape_spacing
        self._plane, self._planes = self.field(Area.plane), self.field(Area.planes)

    def field(self, field: object, kind: Type = I64) -> Value:
        return (self._record + offset_of(field)).load(kind)

    def at(self, row: Value, block: Value | int, plane: int, lanes: Value | int = WIDTH) -> Value:
        """The address of a block. ``lanes`` are the units that it really has, as the tape has no padding."""
        if self.on_tape:
            row = self._tape_row + row * self._tape_spacing
        first: Value = self.base + self.by_block * block
        if self.port.kind == "tape":
            return first + (row * self._planes + self._plane + plane) * lanes * records.F32
        within: Value = self.by_row * row + self.by_plane * plane
        return first + within

    def outside(self, row: Value, is_written: bool) -> tuple[Value, Value]:
        """The start of a row that may lie in the caller's tensor, and the bytes from there to the next step's."""
        at, record = self._f.given.at, self._record + offset_of(Area.target if is_written else Area.source)
        by_step, by_row, ahead = (
            (record + offset_of(field)).load(I64) for field in (Outside.by_step, Outside.by_row, Outside.ahead)
        )
        there = (record + offset_of(Outside.address)).load(PTR) + (at.step * by_step + (at.first_rank + row) * by_row)
        return self.field(Area.is_outside).differs(0).select(there, self.at(row, 0, 0)), ahead

    def read(self, address: Value) -> Value:
        """The block at an address, as f32."""
        return formats.widened(address.load(vector(formats.ELEMENTS[self.type], WIDTH)), self.type)

    def shifted(self, start: Value, first: Value) -> Value:
        """The block from unit ``first`` on of the row at ``start``, with zeros for the units that the row lacks."""
        width = self.field(Area.width)
        first = first.clamp(-WIDTH, width)
        inside = first_lanes(width - first) & (first_lanes(-first) ^ 1)
        return inside.select(self.read(start + first * formats.size(self.type)), 0)

    def plane_at(self, index: Value) -> Value:
        """The bytes to the plane that a block's first lane names, or else to the nearest. No index leads outside."""
        number = self._f.emit("extract_element", index, I32(0))
        number = (number > 0).select(number, 0).at_most(2.0**31)  # which makes 0 of NaN
        distance: Value = number.cast("fptosi", I64).at_most(self._planes - 1) * self.by_plane
        return distance

    def looked_up(self, index: Value, first: Value, count: Value) -> Value:
        """So many units of a table's row, from unit ``first`` on. The table is the caller's, and has no padding."""
        f, by_unit = self._f, self.by_row
        start = self.base + (self.plane_at(index) + first * by_unit)
        block = Variable(f.constant(VECTOR, 0))
        with f.either(count.equals(WIDTH) & by_unit.equals(formats.size(self.type))) as (whole, singly):
            with whole:
                block.value = self.read(start)
            with singly:
                stored = lane_by_lane(f, count, lambda lane: start + lane * by_unit, formats.ELEMENTS[self.type])
                block.value = formats.widened(stored, self.type)
        return block.value
