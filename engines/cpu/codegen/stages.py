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

from rnnl.cells.compiler.program import Instruction, Kernel, Port
from rnnl.cells.operations import Op, unhandled
from rnnl.engines.codegen import arithmetic
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi import records
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import BLOCK, Area, StageRecord
from rnnl.engines.cpu.abi.signatures import StageCall
from rnnl.engines.cpu.codegen import formats, tails
from rnnl.engines.cpu.codegen.activations import Quotient, VectorMath
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, PTR, Function, Type, Value, Variable, vector
from rnnl.engines.cpu.target.isa import Isa

_BLOCK = vector(F32, WIDTH)
_BATCH = 32  # blocks that go through the first half of a long kernel before the second
_ACTIVATION_COST = 8  # an operation that costs so much counts as an activation
_MOST_SPILLED = 4  # values that the first half of a long kernel may leave on the stack for the second
_REDUCTIONS = {Op.sum: (Op.add, 0.0), Op.max: (Op.maximum, -math.inf)}


def emit(isa: Isa, kernel: Kernel, narrow_type: str = "f32") -> str:
    """The IR of a stage's kernel. ``narrow_type`` is the type of the narrow buffers."""
    f = Function(StageCall, isa=isa)
    body = _StageEmitter(f, kernel, narrow_type, VectorMath(isa, quantized=narrow_type not in ("f32", "bf16")))
    if kernel.by_rows:
        body.by_rows()
    else:
        body.by_blocks()
    return f.source()


def _needed_for(code: Sequence[Instruction], wanted: Sequence[int], known: Sequence[int] = ()) -> set[int]:
    """The positions of the wanted instructions and of all that they need, short of what only ``known`` ones need."""
    needed = set(wanted)
    for position in reversed(range(len(code))):
        if position in needed and position not in known:
            needed.update(code[position].args)
    return needed


def _first_half(code: Sequence[Instruction]) -> tuple[set[int], list[int]]:
    """The instructions that feed a second activation in a row, and those of their values that the rest takes.

    A core looks too few instructions ahead to overlap such long chains, so each half gets a loop of its own.
    """
    is_activation = [op.traits.cost >= _ACTIVATION_COST for op, _, _ in code]
    depths: list[int] = []  # the most activations on a way to each instruction, itself included
    for position, instruction in enumerate(code):
        depths.append(is_activation[position] + max([depths[arg] for arg in instruction.args], default=0))
    middle = max(depths) // 2
    after_middle = [n for n in range(len(code)) if is_activation[n] and depths[n] == middle + 1 > 1]
    early = _needed_for(code, [arg for position in after_middle for arg in code[position].args])
    late = {arg for position, instruction in enumerate(code) if position not in early for arg in instruction.args}
    spilled = sorted(n for n in early & late if code[n].op.is_elementwise)  # the others are read again
    return (early, spilled) if len(spilled) <= _MOST_SPILLED else (set(), [])


class _PortAddresses:
    """Where a kernel finds one of its buffers. Strides that its kind fixes are constants; the rest are in its Area."""

    def __init__(self, f: Function, port: Port, record: Value, narrow_type: str) -> None:
        given, at = f.given, f.given.at
        self.port = port
        self.on_tape = port.kind in ("tape", "kept")
        self.type = narrow_type if port.narrow else "f32"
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

    def read(self, address: Value) -> Value:
        """The block at an address, as f32."""
        return formats.widened(address.load(vector(formats.ELEMENTS[self.type], WIDTH)), self.type)


class _StageEmitter:
    """Emits the loops of one kernel. An instruction is known by its position in the code."""

    def __init__(self, f: Function, kernel: Kernel, narrow_type: str, math: VectorMath) -> None:
        self._f = f
        self._given = f.given
        self._code = kernel.code
        self._narrow_type = narrow_type
        self._math = math
        areas = self._field(StageRecord.ports, PTR)
        self._ports = [
            _PortAddresses(f, port, areas + number * ctypes.sizeof(Area), narrow_type)
            for number, port in enumerate(kernel.ports)
        ]
        self._units = self._field(StageRecord.units)
        self._lane_numbers = f.constant(vector(I32, WIDTH), range(WIDTH))
        self._values: dict[int, Value] = {}
        self._sums: dict[int, Variable] = {}  # totals or reductions, by instruction
        self._uses = Counter(arg for _, args, _ in kernel.code for arg in args)
        self._loaded = {access.port for access in kernel.code if access.op.reads_buffer}
        # The stores and reductions that are emitted after each instruction.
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
        taped = [(op, port, plane) for op, port, plane in moves if self._ports[port].on_tape]
        self._staged: dict[tuple[Op, int], tuple[Value, list[int]]] = {}
        for op, port in dict.fromkeys((op, port) for op, port, _ in taped):
            planes = [move[2] for move in taped if move[:2] == (op, port)]
            self._staged[op, port] = f.stack((max(planes) + 1) * BLOCK), planes

    def by_blocks(self) -> None:
        """Emits the loops for threads that divide the units. A long kernel runs in two halves, a batch at a time."""
        f, given = self._f, self._given
        early, spilled = _first_half(self._code)
        if not early:
            self._down_blocks(given.first_block, given.last_block, given.first_row, given.last_row)
            return
        constants = dict(self._values)
        spill_area = f.stack(len(spilled) * _BATCH * BLOCK)
        with f.loop(given.first_row, given.last_row, _BATCH) as top:
            bottom = (top + _BATCH).at_most(given.last_row)
            count = (top.like(_BATCH).cast("trunc", I32) // (bottom - top).cast("trunc", I32)).cast("zext", I64)
            with f.loop(given.first_block, given.last_block, count) as first:
                last = (first + count).at_most(given.last_block)
                spill = Variable(spill_area)
                with self._blocks(first, last) as block:
                    self._prepare(top, block, early)
                    with f.loop(top, bottom) as row:
                        self._run(row, block, early)
                        for position in spilled:
                            spill.value.store(self._values[position])
                            spill.value += BLOCK
                self._values = constants
                spill.value = spill_area
                self._down_blocks(first, last, top, bottom, spilled, spill)

    def _down_blocks(
        self,
        first: Value,
        last: Value,
        top: Value,
        bottom: Value,
        spilled: Sequence[int] = (),
        spill: Variable | None = None,
    ) -> None:
        """Emits a loop that takes each block down the rows. What a first half has ``spilled`` waits at ``spill``."""
        needed = _needed_for(self._code, [n for n, it in enumerate(self._code) if it.op is Op.store], spilled)
        with self._blocks(first, last) as block:
            totals = self._start_sums(Op.store)
            self._prepare(top, block, needed - set(spilled))
            with self._f.loop(top, bottom) as row:
                for position in spilled:
                    assert spill
                    self._values[position] = spill.value.load(_BLOCK)
                    spill.value += BLOCK
                self._run(row, block, needed)
            for position in totals:
                port, plane = self._code[position].access
                target = self._ports[port].at(top, block, plane)
                target.store(target.load(_BLOCK) + self._sums[position].value)

    def _prepare(self, row: Value, block: Value, needed: Set[int]) -> None:
        for position in self._row_invariants() & needed:  # so that LLVM computes them once for all the rows
            self._values[position] = self._value(position, row, block)

    def by_rows(self) -> None:
        """Emits the loops for threads that divide the rows. A reduction is kept by lanes until the row ends."""
        with self._f.loop(self._given.first_row, self._given.last_row) as row:
            reductions = self._start_sums(*_REDUCTIONS)
            for position, instruction in enumerate(self._code):
                if instruction.op is Op.broadcast:
                    self._values[position] = self._value(position, row, self._given.first_block)
            with self._blocks(self._given.first_block, self._given.last_block) as block:
                self._run(row, block, set(self._writes))
            for position in reductions:
                op = self._code[position].op
                port, plane = self._code[position].access
                lanes = self._sums[position].value
                for distance in (8, 4, 2, 1):
                    others = lanes.shuffle([lane ^ distance for lane in range(WIDTH)])
                    lanes = arithmetic.apply(self._math, _REDUCTIONS[op][0], None, lanes, others)
                self._ports[port].at(row, 0, plane).store(lanes)

    def _field(self, field: object, kind: Type = I64) -> Value:
        stage: Value = self._given.stage
        return (stage + offset_of(field)).load(kind)

    @contextmanager
    def _blocks(self, first: Value, last: Value) -> Iterator[Value]:
        """Emits a loop over blocks. Within it, ``_lanes`` counts the block's units and ``_real`` masks them."""
        with self._f.loop(first, last) as block:
            self._lanes = (self._units - block * WIDTH).at_most(WIDTH)
            self._real = self._lane_numbers < self._lanes.cast("trunc", I32).splat(WIDTH)
            yield block

    def _start_sums(self, *ops: Op) -> list[int]:
        for position, instruction in enumerate(self._code):
            op = instruction.op
            if op in ops and (op is not Op.store or self._ports[instruction.port].port.kind == "total"):
                self._sums[position] = Variable(self._f.constant(_BLOCK, _REDUCTIONS.get(op, (op, 0.0))[1]))
        return list(self._sums)

    def _row_invariants(self) -> set[int]:
        """The loads of vectors that go into arithmetic which is the same for every row."""
        vectors: dict[int, set[int]] = {}
        for position, instruction in enumerate(self._code):
            op, args, _ = instruction
            if op in (Op.load, Op.broadcast) and self._ports[instruction.port].port.kind == "vector":
                vectors[position] = {position}
            elif op in (Op.literal, Op.number) or (op.is_elementwise and all(arg in vectors for arg in args)):
                vectors[position] = set().union(*[vectors[arg] for arg in args])
        return set().union(*[found for position, found in vectors.items() if self._code[position].op.is_elementwise])

    def _run(self, row: Value, block: Value, needed: Set[int]) -> None:
        """Emits the needed instructions for one block of one row."""
        given = self._given
        whole = self._lanes.equals(WIDTH)
        self._tape = {}  # where each port's loads or stores go: to the tape, or for a partial block to the stack
        used = {(self._code[n].op, self._code[n].port) for n in needed if self._code[n].op in (Op.load, Op.store)}
        for (op, port), (on_stack, planes) in self._staged.items():
            if (op, port) not in used:
                continue
            first = self._ports[port].at(row, block, 0)
            self._tape[op, port] = whole.select(first, on_stack)
            for plane in planes:
                ahead = self._ports[port].by_block * given.blocks_ahead + given.tape_ahead
                (first + (ahead + plane * BLOCK)).prefetch(2)
        self._move_staged(Op.load, row, block)
        for position, instruction in enumerate(self._code):
            if position in needed and position not in self._values and not instruction.op.writes_buffer:
                self._values[position] = self._value(position, row, block)
            for write in self._writes[position]:
                if write in needed:
                    self._write(write, row, block)
        self._move_staged(Op.store, row, block)

    def _move_staged(self, op: Op, row: Value, block: Value) -> None:
        """Emits the copy of a partial block from the tape to the stack, for loads; or back, for stores."""
        f = self._f
        staged = [
            (port, *rest) for (kind, port), rest in self._staged.items() if kind == op and (op, port) in self._tape
        ]
        if staged:
            tail = tails.Masked(self._real) if f.isa.masks else tails.Unmasked(self._lanes, self._real)
            with f.when(self._lanes < WIDTH):
                for port, on_stack, planes in staged:
                    for plane in planes:
                        there = self._ports[port].at(row, block, plane, self._lanes)
                        here = on_stack + plane * BLOCK
                        if op is Op.load:
                            tail.fetch(here, there)
                        else:
                            tail.put(there, here)

    def _value(self, position: int, row: Value, block: Value) -> Value:
        """The value of an instruction, whose arguments have been emitted."""
        op, args, attr = instruction = self._code[position]
        if op is Op.round and attr == self._narrow_type == "bf16":  # so that it shares the work of the store
            return formats.widened(formats.fitted(self._values[args[0]], "bf16"), "bf16")
        if op is Op.multiply and self._uses[args[0]] == self._uses[args[1]] == 1:
            first, second = (self._values[arg] for arg in args)
            if isinstance(first, Quotient) and isinstance(second, Quotient):
                return first.times(second)
        if op.is_elementwise:
            return arithmetic.apply(self._math, op, attr, *[self._values[arg] for arg in args])
        buffer: _PortAddresses = self._ports[instruction.port]
        plane = instruction.plane
        if op is Op.broadcast:
            address = buffer.at(row, 0, plane, 1)
            return address.load(F32).splat(WIDTH) if buffer.type == "f32" else buffer.read(address).shuffle([0] * WIDTH)
        if op is Op.shift:
            width = buffer.field(Area.width)
            shift = (self._field(StageRecord.shifts, PTR) + instruction.position * 8).load(I64)
            first = (block * WIDTH + shift).clamp(-WIDTH, width)
            units, end = (number.cast("trunc", I32).splat(WIDTH) for number in (first, width))
            inside = (units + self._lane_numbers >= 0) & (units + self._lane_numbers < end)
            return inside.select(buffer.read(buffer.at(row, 0, plane) + first * formats.size(buffer.type)), 0)
        if op is not Op.load:
            unhandled(op, "the CPU's stage")
        if buffer.on_tape:
            address = self._tape[Op.load, instruction.port] + plane * BLOCK
        else:
            address = buffer.at(row, block, plane)
        if buffer.port.local:
            (address + buffer.by_block * self._given.blocks_ahead).prefetch(2)
        return buffer.read(address)

    def _write(self, position: int, row: Value, block: Value) -> None:
        """Emits a store, or one block's part of a reduction. Padding never reaches a reduction or a gradient."""
        op, (arg,), _ = self._code[position]
        port, plane = self._code[position].access
        buffer, value = self._ports[port], self._values[arg]
        if op in _REDUCTIONS:
            combine, neutral = _REDUCTIONS[op]
            total = self._sums[position]
            total.value = arithmetic.apply(self._math, combine, None, total.value, self._real.select(value, neutral))
        elif position in self._sums:
            self._sums[position].value += value
        elif buffer.on_tape:
            (self._tape[Op.store, port] + plane * BLOCK).store(value)
        else:
            target = buffer.at(row, block, plane)
            if buffer.port.kind == "total":
                value += target.load(_BLOCK)
            elif buffer.port.gradient:
                value = self._real.select(value, 0)
                (target + self._given.blocks_ahead * BLOCK).prefetch(2)
            elif buffer.type != "f32" and self._code[arg].op is Op.round:  # which fitting it does anyway
                value = self._values[self._code[arg].args[0]]
            target.store(formats.fitted(value, buffer.type))
