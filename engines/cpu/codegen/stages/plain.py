"""The kernel of a stage, over some rows and blocks of units.

Where threads divide the units, it takes a block down all the rows, in the order of the tape, and keeps totals in
registers. Where they divide the rows, it takes a row across all the blocks, and keeps the sums over units there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from rnnl.cells.compiler.program import Instruction, Kernel
from rnnl.cells.operations import Op, unhandled
from rnnl.engines.codegen import arithmetic
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK, StageRecord
from rnnl.engines.cpu.abi.signatures import StageCall
from rnnl.engines.cpu.codegen import formats, tails
from rnnl.engines.cpu.codegen.activations import Quotient, VectorMath
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, PTR, Function, Value, Variable
from rnnl.engines.cpu.codegen.stages.ports import (
    REDUCTIONS,
    VECTOR,
    constants_of,
    first_lanes,
    of_all_lanes,
    ports_of,
    stage_field,
)
from rnnl.engines.cpu.target.isa import Isa

_BATCH = 32  # blocks that go through the first half of a long kernel before the second
_ACTIVATION_COST = 8  # an operation that costs so much counts as an activation
_MOST_SPILLED = 4  # values that the first half of a long kernel may leave on the stack for the second


def emit(isa: Isa, kernel: Kernel, narrow_type: str = "f32", table_types: Sequence[str] = ()) -> str:
    """The IR of a stage's kernel. ``narrow_type`` is the type of the narrow buffers."""
    f = Function(StageCall, isa=isa)
    body = _StageEmitter(f, kernel, narrow_type, table_types)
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


class _StageEmitter:
    """Emits the loops of one kernel. An instruction is known by its position in the code."""

    def __init__(self, f: Function, kernel: Kernel, narrow_type: str, table_types: Sequence[str]) -> None:
        self._f = f
        self._given = f.given
        self._code = kernel.code
        self._narrow_type = narrow_type
        self._math = VectorMath(f.isa, quantized=narrow_type not in ("f32", "bf16"))
        self._ports = ports_of(f, kernel, narrow_type, table_types)
        self._units = stage_field(f, StageRecord.units)
        self._values = constants_of(f, kernel)
        self._sums: dict[int, Variable] = {}  # totals or reductions, by instruction
        self._uses = Counter(arg for _, args, _ in kernel.code for arg in args)
        self._loaded = {access.port for access in kernel.code if access.op.reads_buffer}
        # The stores and reductions that are emitted after each instruction.
        self._writes: dict[int, list[int]] = {position: [] for position in range(len(kernel.code))}
        for position, instruction in enumerate(kernel.code):
            op, args, _ = instruction
            if op.writes_buffer:  # at once, which frees a register, unless the old value may still be read
                self._writes[len(kernel.code) - 1 if instruction.port in self._loaded else args[0]].append(position)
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
                    self._values[position] = spill.value.load(VECTOR)
                    spill.value += BLOCK
                self._run(row, block, needed)
            for position in totals:
                port, plane = self._code[position].access
                target = self._ports[port].at(top, block, plane)
                target.store(target.load(VECTOR) + self._sums[position].value)

    def _prepare(self, row: Value, block: Value, needed: Set[int]) -> None:
        for position in self._row_invariants() & needed:  # so that LLVM computes them once for all the rows
            self._values[position] = self._value(position, row, block)

    def by_rows(self) -> None:
        """Emits the loops for threads that divide the rows. A reduction is kept by lanes until the row ends."""
        with self._f.loop(self._given.first_row, self._given.last_row) as row:
            reductions = self._start_sums(*REDUCTIONS)
            for position, instruction in enumerate(self._code):
                if instruction.op is Op.broadcast:
                    self._values[position] = self._value(position, row, self._given.first_block)
            with self._blocks(self._given.first_block, self._given.last_block) as block:
                self._run(row, block, set(self._writes))
            for position in reductions:
                combine, _ = REDUCTIONS[self._code[position].op]
                port, plane = self._code[position].access
                self._ports[port].at(row, 0, plane).store(of_all_lanes(self._math, combine, self._sums[position].value))

    @contextmanager
    def _blocks(self, first: Value, last: Value) -> Iterator[Value]:
        """Emits a loop over blocks. Within it, ``_lanes`` counts the block's units and ``_real`` masks them."""
        with self._f.loop(first, last) as block:
            self._lanes = (self._units - block * WIDTH).at_most(WIDTH)
            self._real = first_lanes(self._lanes)
            yield block

    def _start_sums(self, *ops: Op) -> list[int]:
        for position, instruction in enumerate(self._code):
            op = instruction.op
            is_total = op is Op.store and self._ports[instruction.port].port.kind == "total"
            if op in ops and (op is not Op.store or (is_total and self._code[instruction.args[0]].op is not Op.put)):
                self._sums[position] = Variable(self._f.constant(VECTOR, REDUCTIONS.get(op, (op, 0.0))[1]))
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
        if op is Op.put:
            return self._values[args[0]]
        buffer = self._ports[instruction.port]
        plane = instruction.plane
        if op is Op.broadcast:
            address = buffer.at(row, 0, plane, 1)
            return address.load(F32).splat(WIDTH) if buffer.type == "f32" else buffer.read(address).shuffle([0] * WIDTH)
        if op is Op.shift:
            shift = (stage_field(self._f, StageRecord.shifts, PTR) + instruction.position * 8).load(I64)
            return buffer.shifted(buffer.at(row, 0, plane), block * WIDTH + shift)
        if op is Op.take:
            return buffer.looked_up(self._values[args[0]], block * WIDTH, self._lanes)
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
        if op in REDUCTIONS:
            combine, neutral = REDUCTIONS[op]
            total = self._sums[position]
            total.value = arithmetic.apply(self._math, combine, None, total.value, self._real.select(value, neutral))
        elif position in self._sums:
            self._sums[position].value += value
        elif buffer.on_tape:
            (self._tape[Op.store, port] + plane * BLOCK).store(value)
        else:
            target = buffer.at(row, block, plane)
            if self._code[arg].op is Op.put:
                target += buffer.plane_at(self._values[self._code[arg].args[1]])
            if buffer.port.kind == "total":
                value += target.load(VECTOR)
            elif buffer.port.gradient:
                value = self._real.select(value, 0)
                (target + self._given.blocks_ahead * BLOCK).prefetch(2)
            elif buffer.type != "f32" and self._code[arg].op is Op.round:  # which fitting it does anyway
                value = self._values[self._code[arg].args[0]]
            target.store(formats.fitted(value, buffer.type))
