"""The kernel of a stage whose values have axes, over some rows and heads. ``abi/grids.py`` has its words.

It takes 16 or 32 lines at a time, as a *band*, and a band a few vectors wide at a time, as a *panel*. What is the same
in all lines, or is summed over them, stays in registers for a panel. A sum along a line waits on the stack as a vector,
until one transposition finishes all 16.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from rnnl.cells.operations import Op, unhandled
from rnnl.engines.codegen import arithmetic
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi import records
from rnnl.engines.cpu.abi.grids import Grid, Mode, band_height
from rnnl.engines.cpu.abi.records import BLOCK, Area, StageRecord
from rnnl.engines.cpu.abi.signatures import StageCall
from rnnl.engines.cpu.codegen import tails
from rnnl.engines.cpu.codegen.activations import VectorMath
from rnnl.engines.cpu.codegen.emit import F32, I64, PTR, Function, Value, Variable
from rnnl.engines.cpu.codegen.stages.ports import (
    REDUCTIONS,
    VECTOR,
    constants_of,
    first_lanes,
    lane_by_lane,
    of_all_lanes,
    ports_of,
    stage_field,
)
from rnnl.engines.cpu.target.isa import Isa

_LONG_KERNEL = 100  # instructions, which keep a core busy without several vectors side by side
_IN_FLIGHT = 20  # operations that a core runs while one addition takes its time
_SAME_IN_ALL_LINES = (Mode.column, Mode.fixed)
_SAME_IN_ALL_LANES = (Mode.by_line, Mode.splat, Mode.fixed)
_LANE_BY_LANE = (Mode.strided, Mode.indexed)


def emit(isa: Isa, grid: Grid, table_types: Sequence[str] = ()) -> str:
    f = Function(StageCall, isa=isa)
    _GridEmitter(f, grid, table_types).emit()
    return f.source()


class _Access:
    """The places of one instruction, as bytes from the start of a row."""

    def __init__(self, mode: Mode, words: Sequence[Value]) -> None:
        self.mode = mode
        self.offset, *self._outer, self.by_line, self.by_lane = words
        self.by_head = self._outer[0]
        if mode is Mode.by_line:
            self.by_line = self.offset.like(records.F32)
        if mode in _SAME_IN_ALL_LINES:
            self.by_line = self.offset.like(0)
        if mode not in (Mode.blocked, *_LANE_BY_LANE):
            self.by_lane = self.offset.like(0 if mode in _SAME_IN_ALL_LANES else records.F32)

    def enter(self, indices: Sequence[Value]) -> None:
        """Moves on to these indices of the heads and the outer axes."""
        self._origin = sum((index * stride for index, stride in zip(indices, self._outer)), self.offset)

    def at(self, line: Value, lane: Value | int) -> Value:
        return self._origin + line * self.by_line + self.by_lane * lane


class _Lanes(NamedTuple):
    """One vector of a panel."""

    first: Value
    size: Value
    tail: tails.Tail | None  # if it is not whole


def _tail(f: Function, count: Value) -> tails.Tail:
    return tails.Masked(first_lanes(count)) if f.isa.masks else tails.Unmasked(count, first_lanes(count))


def _store(address: Value, value: Value, tail: tails.Tail | None) -> None:
    """A store that leaves what follows a line alone: that may be another thread's."""
    if tail:
        tail.store(address, value)
    else:
        address.store(value)


class _GridEmitter:
    """Emits the loops of one grid. An instruction is known by its position in the code."""

    def __init__(self, f: Function, grid: Grid, table_types: Sequence[str]) -> None:
        self._f = f
        self._code = code = grid.kernel.code
        self._cost = max(1, sum(op.traits.size or op.traits.cost for op, _, _ in code if op.is_unitwise))
        self._math = VectorMath(f.isa, quantized=False)
        self._ports = ports_of(f, grid.kernel, "f32", table_types, is_grid=True)
        self._constants = constants_of(f, grid.kernel)
        self._words = stage_field(f, StageRecord.shifts, PTR)
        addresses = (self._words + 8 * number for number in itertools.count())

        def words(count: int) -> list[Value]:
            return [address.load(I64) for address in itertools.islice(addresses, count)]

        *self._outer, self._lines, self._lanes = words(grid.axes)
        self._first_band, self._by_band = words(2)
        self._height = band_height(grid)
        first_head, self._end_head = f.given.first_block, f.given.last_block
        more_lines, more_lanes = (count * (self._end_head - first_head) for count in words(2))
        self._lines += more_lines
        self._lanes += more_lanes
        self._end_head = (more_lines + more_lanes > 0).select(first_head + 1, self._end_head)
        self._outside = grid.outside
        self._own = _Access(Mode.flat, words(grid.axes + 2))
        positions = [n for n, (op, _, _) in enumerate(code) if op.reads_buffer or op.writes_buffer]
        given = {position: _Access(mode, words(grid.axes + 2)) for position, mode in zip(positions, grid.modes)}
        self._shifts = {n: access.offset for n, access in given.items() if code[n].op is Op.shift}
        self._accesses = {n: self._own if access.mode is Mode.flat else access for n, access in given.items()}
        self._folds = {position: words(3) for position in positions if code[position].op.is_reduction}
        self._line_sums = {n: f.stack(WIDTH * BLOCK) for n in self._folds_in(Mode.by_line, Mode.splat)}

    def emit(self) -> None:
        f, given = self._f, self._f.given
        with f.loop(given.first_row, given.last_row) as row, ExitStack() as loops:
            self._begin_row(row)
            self._prepare_targets()
            indices = [loops.enter_context(f.loop(given.first_block, self._end_head))]
            indices += [loops.enter_context(f.loop(0, length)) for length in self._outer]
            for access in dict.fromkeys([self._own, *self._accesses.values()]):
                access.enter(indices)
            with f.loop(0, (self._lines + (self._height - 1)) // self._height) as band:
                top = self._first_band + band * self._by_band
                self._band(top, (top + self._height).at_most(self._lines))

    def _begin_row(self, row: Value) -> None:
        """Finds where each access has its row, and for those outside how far on the next step's is."""
        self._starts: dict[int, Value] = {}
        self._ahead: dict[int, Value] = {}
        for position in self._accesses:
            instruction = self._code[position]
            port = self._ports[instruction.port]
            if instruction.port in self._outside:
                self._starts[position], self._ahead[position] = port.outside(row, instruction.op.writes_buffer)
            else:
                self._starts[position] = port.at(row, 0, instruction.plane)
            if port.on_tape:
                earlier = port.field(Area.is_passing) * self._f.given.blocks_ahead
                self._starts[position] += -earlier * self._accesses[position].by_head

    def _expect(self, position: int, address: Value) -> None:
        """Asks for what the next step has here. A head's part of a sequence is too short for the hardware to follow."""
        if position in self._ahead and self._ports[self._code[position].port].port.kind == "slots":
            (address + self._ahead[position]).prefetch(3)

    def _load(self, position: int, address: Value, tail: tails.Tail | None) -> Value:
        """A vector. Buffers have padding, but the tape and the caller's tensors may end right after a line."""
        is_padded = position not in self._ahead and not self._ports[self._code[position].port].on_tape
        return tail.load(address) if tail and not is_padded else address.load(VECTOR)

    def _folds_in(self, *modes: Mode) -> list[int]:
        return [position for position in self._folds if self._accesses[position].mode in modes]

    def _reads_in(self, *modes: Mode) -> list[int]:
        return [n for n, access in self._accesses.items() if access.mode in modes and self._code[n].op.reads_buffer]

    def _neutral(self, fold: int) -> Value:
        return self._f.constant(VECTOR, REDUCTIONS[self._code[fold].op][1])

    def _combined(self, fold: int, first: Value, second: Value) -> Value:
        return arithmetic.apply(self._math, REDUCTIONS[self._code[fold].op][0], None, first, second)

    def _prepare_targets(self) -> None:
        """Emits the clearing of these heads' part of each fold, and of the padding of each gradient."""
        f, given = self._f, self._f.given
        for position, (size, period, part) in self._folds.items():
            with f.loop(0, size, period) as run:
                start = self._starts[position] + (run + given.first_block * part)
                self._fill(
                    position, start, ((given.last_block - given.first_block) * part) >> 2, self._neutral(position)
                )
        units = stage_field(f, StageRecord.units)
        for position, start in self._starts.items():
            if self._code[position].op is Op.store and self._ports[self._code[position].port].port.gradient:
                self._fill(position, start + units * records.F32, -units & (WIDTH - 1), f.constant(VECTOR, 0))

    def _fill(self, position: int, start: Value, count: Value, value: Value) -> None:
        whole = count & -WIDTH
        with self._f.loop(0, whole, WIDTH) as unit:
            (start + unit * records.F32).store(value)
            self._expect(position, start + unit * records.F32)
            self._f.forget_memory()  # or LLVM would call the C library
        with self._f.when(whole < count):
            _tail(self._f, count - whole).store(start + whole * records.F32, value)

    def _band(self, top: Value, bottom: Value) -> None:
        f, lanes = self._f, self._lanes
        for position, sums in self._line_sums.items():
            for line in range(WIDTH):
                (sums + line * BLOCK).store(self._neutral(position))
        self._band_sums = {position: Variable(self._neutral(position)) for position in self._folds_in(Mode.fixed)}

        for position, access in self._accesses.items():
            if access.mode is Mode.by_line:
                for line in range(0, self._height, WIDTH):
                    self._expect(position, self._starts[position] + access.at(top + line, 0))

        is_slow = self._cost > _LONG_KERNEL or any(access.mode in _LANE_BY_LANE for access in self._accesses.values())
        done = lanes.like(0)
        for vectors in [count for count in (4, 2, 1) if count <= (1 if is_slow else f.isa.lanes // 4)]:
            end = lanes & -(vectors * WIDTH)
            with f.loop(done, end, vectors * WIDTH) as first:
                self._panel(top, bottom, [_Lanes(first + n * WIDTH, first.like(WIDTH), None) for n in range(vectors)])
            done = end
        with f.when(done < lanes):
            self._panel(top, bottom, [_Lanes(done, lanes - done, _tail(f, lanes - done))])

        for position, total in self._band_sums.items():
            value = of_all_lanes(self._math, REDUCTIONS[self._code[position].op][0], total.value)
            self._fold_singly(position, value, top.like(1), self._address_of(position, top, top.like(0)))
        for position in self._line_sums:
            self._finish_lines(position, top, bottom - top)

    def _panel(self, top: Value, bottom: Value, vectors: Sequence[_Lanes]) -> None:
        kept = self._reads_in(*_SAME_IN_ALL_LINES)
        known = [self._constants | {n: self._read(n, top, lanes) for n in kept} for lanes in vectors]
        folds = self._folds_in(*_SAME_IN_ALL_LINES)
        # Lines take turns among several sums, or each would wait for the addition of the one before.
        turns = max(1, min(self._f.isa.lanes // 2, _IN_FLIGHT // self._cost) // len(vectors)) if folds else 1
        sums = [{n: [Variable(self._neutral(n)) for _ in range(turns)] for n in folds} for _ in vectors]

        def run_line(line: Value, turn: int) -> None:
            places = {n: stack + (line - top) * BLOCK for n, stack in self._line_sums.items()}
            of_line = {n: Variable(place.load(VECTOR)) for n, place in places.items()}
            shared = {n: self._read(n, line, vectors[0]) for n in self._reads_in(Mode.by_line, Mode.splat)}
            for lanes, values, of_columns in zip(vectors, known, sums):
                self._run(line, lanes, values | shared, {n: own[turn] for n, own in of_columns.items()} | of_line)
            for position, place in places.items():
                place.store(of_line[position].value)

        rest = top if turns == 1 else top + (bottom - top) // turns * turns
        if turns > 1:
            with self._f.loop(top, rest, turns) as first:
                for turn in range(turns):
                    run_line(first + turn, turn)
        with self._f.loop(rest, bottom) as line:
            run_line(line, 0)
        for lanes, of_columns in zip(vectors, sums):
            for position, ring in of_columns.items():
                column = functools.reduce(functools.partial(self._combined, position), [it.value for it in ring])
                if total := self._band_sums.get(position):
                    total.value = self._combined(position, total.value, column)
                else:
                    self._fold_in_memory(position, column, top, lanes)

    def _run(self, line: Value, lanes: _Lanes, values: dict[int, Value], sums: dict[int, Variable]) -> None:
        """Emits the code for one vector of one line. The folds that have ``sums`` go there."""
        for position, instruction in enumerate(self._code):
            op, args, attr = instruction
            operands = [values[arg] for arg in args]
            if op.is_elementwise:
                values[position] = arithmetic.apply(self._math, op, attr, *operands)
            elif op is Op.take:
                unit = self._own.at(line, lanes.first) >> 2
                values[position] = self._ports[instruction.port].looked_up(operands[0], unit, lanes.size)
            elif op is Op.put:
                values[position] = operands[0]
            elif op is Op.store:
                self._write(position, values, line, lanes)
            elif position in sums:
                (value,) = operands
                if lanes.tail:
                    value = first_lanes(lanes.size).select(value, self._neutral(position))
                sums[position].value = self._combined(position, sums[position].value, value)
            elif op.is_reduction:
                self._fold_in_memory(position, operands[0], line, lanes)
            elif position not in values:
                values[position] = self._read(position, line, lanes)

    def _address_of(self, position: int, line: Value, first: Value) -> Callable[[Value], Value]:
        """The address of each lane of the vector that begins at ``first``."""
        access, start = self._accesses[position], self._starts[position]
        if access.mode is Mode.indexed:
            return lambda lane: start + (self._words + access.at(line, first + lane)).load(I64)
        return lambda lane: start + access.at(line, first + lane)

    def _read(self, position: int, line: Value, lanes: _Lanes) -> Value:
        instruction, access = self._code[position], self._accesses[position]
        if not instruction.op.reads_buffer:
            unhandled(instruction.op, "the CPU's grid")
        port, offset = self._ports[instruction.port], access.at(line, lanes.first)
        if instruction.op is Op.shift:
            return port.shifted(self._starts[position], (offset >> 2) + self._shifts[position])
        if access.mode in _LANE_BY_LANE:
            return lane_by_lane(self._f, lanes.size, self._address_of(position, line, lanes.first))
        address = self._starts[position] + offset
        if access.mode in _SAME_IN_ALL_LANES:
            return address.load(F32).splat(WIDTH)
        self._expect(position, address)
        return self._load(position, address, lanes.tail)

    def _write(self, position: int, values: dict[int, Value], line: Value, lanes: _Lanes) -> None:
        (arg,) = self._code[position].args
        port, value = self._ports[self._code[position].port], values[arg]
        address = self._starts[position] + self._own.at(line, lanes.first)
        if self._code[arg].op is Op.put:
            address += port.plane_at(values[self._code[arg].args[1]])
        self._expect(position, address)
        _store(address, value + address.load(VECTOR) if port.port.kind == "total" else value, lanes.tail)

    def _fold_in_memory(self, position: int, value: Value, line: Value, lanes: _Lanes) -> None:
        address_of = self._address_of(position, line, lanes.first)
        if self._accesses[position].mode in _LANE_BY_LANE:
            self._fold_singly(position, value, lanes.size, address_of)
        else:
            address = address_of(line.like(0))
            _store(address, self._combined(position, self._load(position, address, lanes.tail), value), lanes.tail)

    def _fold_singly(self, position: int, value: Value, count: Value, address_of: Callable[[Value], Value]) -> None:
        """Emits the fold of a vector's first lanes, each at its own address. Several may have the same."""
        staged = self._f.stack(BLOCK)
        staged.store(value)
        with self._f.loop(0, count) as lane:
            address = address_of(lane)
            address.store(self._combined(position, address.load(F32), (staged + lane * records.F32).load(F32)))

    def _finish_lines(self, position: int, top: Value, count: Value) -> None:
        """Emits the reduction of each line's vector to one lane of a single vector, and the fold of that."""
        vectors = [(self._line_sums[position] + line * BLOCK).load(VECTOR) for line in range(WIDTH)]
        while distance := len(vectors) // 2:  # a lane with this bit goes on with the later vector of a pair
            own = [lane + WIDTH * bool(lane & distance) for lane in range(WIDTH)]
            vectors = [
                self._combined(position, a.shuffle(own, b), a.shuffle([lane ^ distance for lane in own], b))
                for a, b in zip(vectors[:distance], vectors[distance:])
            ]
        access, start = self._accesses[position], self._starts[position]
        if access.mode is Mode.splat:
            self._fold_singly(position, vectors[0], count, lambda line: start + access.at(top + line, 0))
            return
        address = start + access.at(top, 0)
        with self._f.either(count < WIDTH) as (partial, whole):
            with partial:
                tail = _tail(self._f, count)
                tail.store(address, self._combined(position, self._load(position, address, tail), vectors[0]))
            with whole:
                address.store(self._combined(position, address.load(VECTOR), vectors[0]))
