"""The kernel of a stage, over some rows and blocks of units.

Where threads divide the units, it takes a block down all the rows, in the order of the tape, and keeps totals in
registers. Where they divide the rows, it takes a row across all the blocks, and keeps the sums over units there.
"""

from __future__ import annotations

import ctypes
import math
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any

from rnnl.cells.compiler.program import Instruction, Kernel, Port
from rnnl.cells.operations import Op, unhandled
from rnnl.engines.codegen import arithmetic
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi import records
from rnnl.engines.cpu.abi.records import BLOCK, Area, StageRecord
from rnnl.engines.cpu.abi.signatures import StageCall
from rnnl.engines.cpu.codegen import formats, tails
from rnnl.engines.cpu.codegen.activations import Quotient, VectorMath
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, PTR, Function, Value, Variable, vector
from rnnl.engines.cpu.target.isa import Isa

_BLOCK = vector(F32, WIDTH)
_BATCH = 32  # blocks that go through the first half of a long kernel before the second
_DEAR, _MOST_CROSSING = 8, 4
_REDUCTIONS = {Op.sum: (Op.add, 0.0), Op.max: (Op.maximum, -math.inf)}


def emit(isa: Isa, kernel: Kernel, held: str = "f32") -> str:
    """``held`` is the type of the narrow buffers."""
    f = Function(StageCall, isa=isa)
    body = _Body(f, kernel, held, VectorMath(isa, quantized=held not in ("f32", "bf16")))
    (body.by_rows if kernel.by_rows else body.by_blocks)()
    return f.source()


def _needed_for(code: Sequence[Instruction], wanted: Sequence[int], known: Sequence[int] = ()) -> set[int]:
    needed = set(wanted)
    for position in reversed(range(len(code))):
        needed.update(code[position].args if position in needed and position not in known else ())
    return needed


def _first_half(code: Sequence[Instruction]) -> tuple[set[int], list[int]]:
    """The instructions that feed a second activation in a row, and those of their values that the rest takes.

    A core looks too few instructions ahead to overlap such long chains, so each half gets a loop of its own.
    """
    dear, depths = [op.traits.cost >= _DEAR for op, _, _ in code], list[int]()
    for (_, args, _), is_dear in zip(code, dear):
        depths.append(is_dear + max([depths[arg] for arg in args], default=0))
    middle = max(depths) // 2
    early = _needed_for(
        code, [arg for n, it in enumerate(code) if dear[n] and depths[n] == middle + 1 > 1 for arg in it.args]
    )
    late = {arg for n, it in enumerate(code) if n not in early for arg in it.args}
    crossing = sorted(n for n in early & late if code[n].op.is_elementwise)  # the others are read again
    return (early, crossing) if len(crossing) <= _MOST_CROSSING else (set(), [])


class _Place:
    """The addresses of one port."""

    def __init__(self, f: Function, port: Port, record: Value, held: str) -> None:
        given, at = f.given, f.given.at
        self.port, self.on_tape = port, port.kind in ("tape", "kept")
        self.type = held if port.narrow else "f32"
        self._record, zero = record, at.rows.like(0)
        offset, layer = self.field(Area.offset), at.layer * self.field(Area.by_layer)
        self.by_row, self.by_block, self.by_plane = (
            self.field(Area.by_row),
            zero + WIDTH * formats.size(self.type),
            zero + BLOCK,
        )
        if port.kind == "fresh":
            self.by_row, self.by_plane = zero + BLOCK, at.rows * BLOCK
            self.by_block = self.by_plane * self.field(Area.planes)
            self.base = given.private + (
                offset + self.by_plane * self.field(Area.plane) - given.first_block * self.by_block
            )
        elif self.on_tape:
            self.base, self.by_block = (
                at.tape + offset,
                self.field(Area.by_block) if port.kind == "tape" else self.by_block,
            )
        elif port.kind in ("vector", "total"):
            self.by_row, self.by_plane = zero, self.field(Area.by_plane)
            own = given.team * self.field(Area.by_team) + given.owner * self.field(Area.by_owner)
            self.base = (
                given.scratch + offset if port.kind == "vector" else self.field(Area.offset, PTR) + own
            ) + layer
        else:
            first = zero if port.kind == "rows" else at.previous if port.previous else at.slot
            self.base = given.scratch + (offset + layer + first * self.by_row)
            if port.gradient:
                self.by_plane = self.field(Area.by_plane)
            elif port.kind != "history" and not port.narrow:  # it may have the planes of a product
                self.by_block = self.field(Area.by_block)
            if port.local:
                self.by_block, self.by_plane = self.field(Area.by_block), self.field(Area.by_plane)
                self.base += given.owner * self.field(Area.by_owner)
        self._tape_row, self._tape_spacing = at.tape_row, at.tape_spacing
        self._plane, self._planes = self.field(Area.plane), self.field(Area.planes)

    def field(self, field: Any, kind: Any = I64) -> Value:
        return (self._record + records.offset_of(field)).load(kind)

    def at(self, row: Value, block: Value | int, plane: int, lanes: Value | int = WIDTH) -> Value:
        """``lanes`` are those that the block has, as the tape has no padding."""
        if self.on_tape:
            row = self._tape_row + row * self._tape_spacing
        first: Value = self.base + self.by_block * block
        if self.port.kind == "tape":
            return first + (row * self._planes + self._plane + plane) * lanes * records.F32
        within: Value = self.by_row * row + self.by_plane * plane
        return first + within

    def read(self, address: Value) -> Value:
        return formats.widened(address.load(vector(formats.ELEMENTS[self.type], WIDTH)), self.type)


class _Body:
    def __init__(self, f: Function, kernel: Kernel, held: str, math: VectorMath) -> None:
        self._f, self._given, self._code, self._held, self._math = f, f.given, kernel.code, held, math
        table = self._field(StageRecord.ports, PTR)
        self._places = [_Place(f, port, table + n * ctypes.sizeof(Area), held) for n, port in enumerate(kernel.ports)]
        self._units, self._lane_numbers = self._field(StageRecord.units), f.constant(vector(I32, WIDTH), range(WIDTH))
        self._values: dict[int, Value] = {}
        self._sums: dict[int, Variable] = {}  # totals or reductions, by instruction
        self._uses = Counter(arg for _, args, _ in kernel.code for arg in args)
        self._loaded = {access.port for access in kernel.code if access.op.reads_buffer}
        self._writes: dict[int, list[int]] = {position: [] for position in range(len(kernel.code))}
        for position, instruction in enumerate(kernel.code):
            op, args, _ = instruction
            if op.writes_buffer:  # at once, which frees a register, unless the old value may still be read
                self._writes[len(kernel.code) - 1 if instruction.port in self._loaded else args[0]].append(position)
            elif op is Op.literal:
                self._values[position] = f.constant(_BLOCK, instruction.literal)
            elif op is Op.number:
                self._values[position] = (
                    (self._field(StageRecord.numbers, PTR) + instruction.position * 4).load(F32).splat(WIDTH)
                )
        # A block of the tape that is not whole goes by way of the stack, as masked loads and stores are slow.
        moves = [(move.op, move.port, move.plane) for move in kernel.code if move.op in (Op.load, Op.store)]
        taped = [(op, port, plane) for op, port, plane in moves if self._places[port].on_tape]
        self._detours: dict[tuple[Op, int], tuple[Value, list[int]]] = {}
        for op, port in dict.fromkeys((op, port) for op, port, _ in taped):
            planes = [move[2] for move in taped if move[:2] == (op, port)]
            self._detours[op, port] = f.stack((max(planes) + 1) * BLOCK), planes

    def by_blocks(self) -> None:
        f, given = self._f, self._given
        early, crossing = _first_half(self._code)
        if not early:
            self._down_blocks(given.first_block, given.last_block, given.first_row, given.last_row)
            return
        constants, waiting = dict(self._values), f.stack(len(crossing) * _BATCH * BLOCK)
        with f.loop(given.first_row, given.last_row, _BATCH) as top:
            bottom = (top + _BATCH).at_most(given.last_row)
            count = (top.like(_BATCH).cast("trunc", I32) // (bottom - top).cast("trunc", I32)).cast("zext", I64)
            with f.loop(given.first_block, given.last_block, count) as first:
                last, place = (first + count).at_most(given.last_block), Variable(waiting)
                with self._blocks(first, last) as block:
                    self._prepare(top, block, early)
                    with f.loop(top, bottom) as row:
                        self._run(row, block, early)
                        for position in crossing:
                            place.value.store(self._values[position])
                            place.value += BLOCK
                self._values, place.value = constants, waiting
                self._down_blocks(first, last, top, bottom, crossing, place)

    def _down_blocks(
        self,
        first: Value,
        last: Value,
        top: Value,
        bottom: Value,
        crossing: Sequence[int] = (),
        place: Variable | None = None,
    ) -> None:
        """The values that are ``crossing`` from a first half wait at ``place``."""
        needed = _needed_for(self._code, [n for n, it in enumerate(self._code) if it.op is Op.store], crossing)
        with self._blocks(first, last) as block:
            totals = self._start_sums(Op.store)
            self._prepare(top, block, needed - set(crossing))
            with self._f.loop(top, bottom) as row:
                for position in crossing:
                    assert place
                    self._values[position] = place.value.load(_BLOCK)
                    place.value += BLOCK
                self._run(row, block, needed)
            for position in totals:
                port, plane = self._code[position].access
                target = self._places[port].at(top, block, plane)
                target.store(target.load(_BLOCK) + self._sums[position].value)

    def _prepare(self, row: Value, block: Value, needed: Set[int]) -> None:
        for position in self._dear_constants() & needed:  # so that LLVM computes them once for all the rows
            self._values[position] = self._value(position, row, block)

    def by_rows(self) -> None:
        with self._f.loop(self._given.first_row, self._given.last_row) as row:
            reductions = self._start_sums(*_REDUCTIONS)
            for position, instruction in enumerate(self._code):
                if instruction.op is Op.broadcast:
                    self._values[position] = self._value(position, row, self._given.first_block)
            with self._blocks(self._given.first_block, self._given.last_block) as block:
                self._run(row, block, set(self._writes))
            for position in reductions:
                op, lanes = self._code[position].op, self._sums[position].value
                port, plane = self._code[position].access
                for distance in (8, 4, 2, 1):
                    others = lanes.shuffle([lane ^ distance for lane in range(WIDTH)])
                    lanes = arithmetic.apply(self._math, _REDUCTIONS[op][0], None, lanes, others)
                self._places[port].at(row, 0, plane).store(lanes)

    def _field(self, field: Any, kind: Any = I64) -> Any:
        return (self._given.stage + records.offset_of(field)).load(kind)

    @contextmanager
    def _blocks(self, first: Value, last: Value) -> Iterator[Value]:
        with self._f.loop(first, last) as block:
            self._lanes = (self._units - block * WIDTH).at_most(WIDTH)
            self._real = self._lane_numbers < self._lanes.cast("trunc", I32).splat(WIDTH)
            yield block

    def _start_sums(self, *ops: Op) -> list[int]:
        for position, instruction in enumerate(self._code):
            op = instruction.op
            if op in ops and (op is not Op.store or self._places[instruction.port].port.kind == "total"):
                self._sums[position] = Variable(self._f.constant(_BLOCK, _REDUCTIONS.get(op, (op, 0.0))[1]))
        return list(self._sums)

    def _dear_constants(self) -> set[int]:
        """The vectors that are worked on before they meet a row."""
        vectors: dict[int, set[int]] = {}
        for position, instruction in enumerate(self._code):
            op, args, _ = instruction
            if op in (Op.load, Op.broadcast) and self._places[instruction.port].port.kind == "vector":
                vectors[position] = {position}
            elif op in (Op.literal, Op.number) or (op.is_elementwise and all(arg in vectors for arg in args)):
                vectors[position] = set().union(*[vectors[arg] for arg in args])
        return set().union(*[found for position, found in vectors.items() if self._code[position].op.is_elementwise])

    def _run(self, row: Value, block: Value, needed: Set[int]) -> None:
        given, whole = self._given, self._lanes.equals(WIDTH)
        self._tape, used = (
            {},
            {(self._code[n].op, self._code[n].port) for n in needed if self._code[n].op in (Op.load, Op.store)},
        )
        for (op, port), (detour, planes) in self._detours.items():
            if (op, port) not in used:
                continue
            first = self._places[port].at(row, block, 0)
            self._tape[op, port] = whole.select(first, detour)
            for plane in planes:
                ahead = self._places[port].by_block * given.blocks_ahead + given.tape_ahead
                (first + (ahead + plane * BLOCK)).prefetch(2)
        self._take_detours(Op.load, row, block)
        for position, instruction in enumerate(self._code):
            if position in needed and position not in self._values and not instruction.op.writes_buffer:
                self._values[position] = self._value(position, row, block)
            for write in self._writes[position]:
                if write in needed:
                    self._write(write, row, block)
        self._take_detours(Op.store, row, block)

    def _take_detours(self, op: Op, row: Value, block: Value) -> None:
        f, detours = (
            self._f,
            [(port, *rest) for (kind, port), rest in self._detours.items() if kind == op and (op, port) in self._tape],
        )
        if detours:
            tail = tails.Masked(self._real) if f.isa.masks else tails.Unmasked(self._lanes, self._real)
            with f.when(self._lanes < WIDTH):
                for port, detour, planes in detours:
                    for plane in planes:
                        there, here = self._places[port].at(row, block, plane, self._lanes), detour + plane * BLOCK
                        if op is Op.load:
                            tail.fetch(here, there)
                        else:
                            tail.put(there, here)

    def _value(self, position: int, row: Value, block: Value) -> Value:
        op, args, attr = instruction = self._code[position]
        if op is Op.round and attr == self._held == "bf16":  # so that it shares the work of the store
            return formats.widened(formats.fitted(self._values[args[0]], "bf16"), "bf16")
        if op is Op.multiply and self._uses[args[0]] == self._uses[args[1]] == 1:
            first, second = (self._values[arg] for arg in args)
            if isinstance(first, Quotient) and isinstance(second, Quotient):
                return first.times(second)
        if op.is_elementwise:
            return arithmetic.apply(self._math, op, attr, *[self._values[arg] for arg in args])
        place: _Place = self._places[instruction.port]
        plane = instruction.plane
        if op is Op.broadcast:
            address = place.at(row, 0, plane, 1)
            return address.load(F32).splat(WIDTH) if place.type == "f32" else place.read(address).shuffle([0] * WIDTH)
        if op is Op.shift:
            width = place.field(Area.width)
            shift = (self._field(StageRecord.shifts, PTR) + instruction.position * 8).load(I64)
            first = (block * WIDTH + shift).clamp(-WIDTH, width)
            units, end = (number.cast("trunc", I32).splat(WIDTH) for number in (first, width))
            inside = (units + self._lane_numbers >= 0) & (units + self._lane_numbers < end)
            return inside.select(place.read(place.at(row, 0, plane) + first * formats.size(place.type)), 0)
        if op is not Op.load:
            unhandled(op, "the CPU's stage")
        address = (
            self._tape[Op.load, instruction.port] + plane * BLOCK if place.on_tape else place.at(row, block, plane)
        )
        if place.port.local:
            (address + place.by_block * self._given.blocks_ahead).prefetch(2)
        return place.read(address)

    def _write(self, position: int, row: Value, block: Value) -> None:
        op, (arg,), _ = self._code[position]
        port, plane = self._code[position].access
        place, value = self._places[port], self._values[arg]
        if op in _REDUCTIONS:
            combine, neutral = _REDUCTIONS[op]
            total = self._sums[position]
            total.value = arithmetic.apply(self._math, combine, None, total.value, self._real.select(value, neutral))
        elif position in self._sums:
            self._sums[position].value += value
        elif place.on_tape:
            (self._tape[Op.store, port] + plane * BLOCK).store(value)
        else:
            target = place.at(row, block, plane)
            if place.port.kind == "total":
                value += target.load(_BLOCK)
            elif place.port.gradient:
                value = self._real.select(value, 0)
                (target + self._given.blocks_ahead * BLOCK).prefetch(2)
            elif place.type != "f32" and self._code[arg].op is Op.round:  # which fitting it does anyway
                value = self._values[self._code[arg].args[0]]
            target.store(formats.fitted(value, place.type))
