"""A stage of a cell over some rows and blocks of units, forward or backward, around the function in ``cells``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rnnl.engines.cells import Constants, Inputs, Stage
from rnnl.engines.cpu import records
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.activations import VectorMath
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, VOID, Function, Value, Variable, suffix, vector
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.records import BLOCK, Job, Tape
from rnnl.engines.runtime.strips import WIDTH

_BLOCK = vector(F32, WIDTH)


class _Kernel:
    """What both passes share. Every address that they are given points at the first row and the first block.

    Both end with (tape, first_row, row_step, blocks_ahead, step_ahead). The tape has row r at first_row + r * row_step.
    The last two say where the next call begins, to prefetch it: some blocks further on, or at the tape's next step.
    """

    def __init__(self, isa: Isa, stages: Sequence[Stage], index: int, signature: str, held: str = "f32") -> None:
        self._held, self.math = held, VectorMath(isa, stages[index].state_type, rounds=held == "f32")
        self.stage, self.last = stages[index], index == len(stages) - 1
        self.bias_rows = sum(term.bias_row is not None for stage in stages for term in stage.sums)
        self.f = Function(f"pii{signature}piiii", converts_f16="f16c" in isa.features)
        self.job, self.rows, self.units, *self.arguments = self.f.arguments[:-5]
        self._tape, self._first_row, self._row_step, blocks_ahead, self.step_ahead = self.f.arguments[-5:]
        self.ahead = blocks_ahead * BLOCK
        self.pitch = self.field(Job.pitch)
        self._tape_rows = self.field(Job.tape, Tape.rows)
        self.constants = Constants(*(self.field(getattr(Job, n), kind=F32).splat(WIDTH) for n in Constants._fields))

    def field(self, *path: Any, kind: Any = I64) -> Value:
        return (self.job + records.offset_of(*path)).load(kind)

    @contextmanager
    def blocks(self) -> Iterator[Value]:
        """Gives each block's offset within a row of a buffer."""
        with self.f.loop(0, self.units, WIDTH) as unit:
            left = self.units - unit
            self.whole = left > WIDTH - 1
            lanes = self.f.constant(vector(I32, WIDTH), range(WIDTH))
            self._width = self.whole.select(left.like(WIDTH), left)
            self.real_lanes = lanes < self._width.cast("trunc", I32).splat(WIDTH)
            yield unit * records.F32

    def parameter(self, parameters: Value, row: int) -> Value:
        return (parameters + self.pitch * row).load(_BLOCK)

    def inputs(self, z: list[Value], h: Value, c: Value | None, parameters: Value, attention: Value) -> Inputs:
        stage = self.stage
        peephole = [self.parameter(parameters, self.bias_rows + row) for row in range(3 * stage.peephole)]
        old = (
            formats.widened(h.load(vector(formats.ELEMENTS[self._held], WIDTH)), self._held) if stage.reads_h else None
        )
        return Inputs(
            z, old, c, peephole, attention.load(F32).splat(WIDTH) if stage.attention else None, self.constants
        )

    # The tape has no padding, so the last block of a row goes through masked loads and stores, which are slow.

    def tape_row(self, row: Value) -> Value:
        return self._first_row + row * self._row_step

    def planes(self, block: Value, row: Value) -> list[Value]:
        count, by_plane = self.stage.taped_planes, self._width * records.F32
        first = self._tape + (block * self._tape_rows + self.tape_row(row) * by_plane) * count
        for plane in range(count):
            (first + self.ahead * self._tape_rows * count + self.step_ahead + plane * BLOCK).prefetch(2)
        return [first + by_plane * plane for plane in range(count)]

    def record(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        with self.f.either(self.whole) as (whole, partial):
            with whole:
                for target, value in zip(targets, values):
                    target.store(value)
            with partial:
                for target, value in zip(targets, values):
                    name = f"llvm.masked.store.{suffix(_BLOCK)}.p0"
                    self.f.call(name, VOID, value, target, self.f.constant(I32, 1), self.real_lanes)

    def recall(self, planes: Sequence[Value]) -> list[Value]:
        zero = self.f.constant(_BLOCK, 0)
        sources = [(Variable(zero), plane) for plane in planes]
        with self.f.either(self.whole) as (whole, partial):
            with whole:
                for variable, source in sources:
                    variable.value = source.load(_BLOCK)
            with partial:
                for variable, source in sources:
                    name = f"llvm.masked.load.{suffix(_BLOCK)}.p0"
                    variable.value = self.f.call(name, _BLOCK, source, self.f.constant(I32, 1), self.real_lanes, zero)
        return [variable.value for variable, _ in sources]


def emit_forward(isa: Isa, stages: Sequence[Stage], index: int, taped: bool, held: str = "f32") -> str:
    """cell(job, rows, units, zx, zx_row, zh, parameters, h, c, out, attention, tape_h, ...)"""
    k = _Kernel(isa, stages, index, "pippppppp", held)
    zx, zx_row, zh, parameters, h, c, out, attention, tape_h = k.arguments
    stage, h_row = k.stage, k.field(Job.state) * records.F32
    state_pitch = k.field(Job.state_pitch)
    with k.blocks() as block, k.f.loop(0, k.rows) as row:
        here, z = row * k.pitch + block, []
        state = row * state_pitch + (block >> 2) * formats.size(held)
        for input_gate, recurrent_gate, bias_row in stage.sums:
            terms = [] if bias_row is None else [k.parameter(parameters + block, bias_row)]
            if input_gate is not None:
                strip = block * len(stage.input_gates) + stage.input_gates.index(input_gate) * BLOCK
                terms.append((zx + row * zx_row + strip).load(_BLOCK))
                (zx + row * zx_row + strip + k.ahead * len(stage.input_gates)).prefetch(2)
            if recurrent_gate is not None:
                strip = block * len(stage.recurrent_gates) + stage.recurrent_gates.index(recurrent_gate) * BLOCK
                terms.append((zh + strip * k.rows + row * BLOCK).load(_BLOCK))
            z.append(sum(terms[1:], terms[0]))
        old_c = [(c + here).load(_BLOCK)] * stage.reads_c
        if taped and stage.taped_planes:
            k.record(k.planes(block, row), z + old_c)
        inputs = k.inputs(z, h + state, next(iter(old_c), None), parameters + block, attention + row * records.F32)
        result = stage(k.math, inputs)
        if stage.writes_c:
            (c + here).store(result.c)
        stored = formats.fitted(result.out, held)
        (out + state).store(stored)
        if taped and k.last:
            target = tape_h + k.tape_row(row) * h_row + block
            (target + k.ahead + k.step_ahead).prefetch(2)
            k.record([target], [formats.widened(stored, held)])
    return k.f.source()


def emit_backward(isa: Isa, stages: Sequence[Stage], index: int) -> str:
    """cell(job, rows, units, parameters, h, attention, middle,
    incoming, dh, dc, dz, dz_recurrent, dz_row, dz_gate, dparameters, dattention, ...)

    The gradient of the stage's output is ``incoming``, plus ``dh`` for the last stage.
    """
    k = _Kernel(isa, stages, index, "pppp" + "pppppiipp")
    parameters, h, attention, middle, *gradients = k.arguments
    incoming, dh, dc, dz, dz_recurrent, dz_row, dz_gate, dparameters, dattention = gradients
    stage, f = k.stage, k.f
    biased = {term.bias_row: position for position, term in enumerate(stage.sums) if term.bias_row is not None}
    with k.blocks() as block:
        totals = {
            row: Variable(f.constant(_BLOCK, 0))
            for row in (*biased, *range(k.bias_rows, k.bias_rows + 3 * stage.peephole))
        }
        with f.loop(0, k.rows) as row:
            here, count = row * k.pitch + block, len(stage.sums)
            kept = k.recall(k.planes(block, row)) or [f.constant(_BLOCK, 0)] * count
            old_c = kept[count] if stage.reads_c else None
            inputs = k.inputs(kept[:count], h + here, old_c, parameters + block, attention + row * records.F32)
            result = stage(k.math, inputs)
            d_out = (incoming + here).load(_BLOCK)
            if k.last:
                d_out += (dh + here).load(_BLOCK)
            else:
                (middle + here).store(result.out)
            d = result.pullback(d_out, (dc + here).load(_BLOCK) if stage.writes_c else None)
            if stage.reads_h:
                (dh + here).store(d.h if k.last else d.h + (dh + here).load(_BLOCK))
            if stage.reads_c:
                (dc + here).store(d.c)
            for (input_gate, recurrent_gate, _), value in zip(stage.sums, d.z):
                value = k.real_lanes.select(value, 0)  # the products run over the padding too
                if input_gate is not None:
                    target = dz + row * dz_row + dz_gate * stage.input_gates.index(input_gate) + block
                    target.store(value)
                    (target + k.ahead).prefetch(2)
                if recurrent_gate is not None and stage.input_gates_differ:
                    gate = stage.recurrent_gates.index(recurrent_gate)
                    (dz_recurrent + row * dz_row + dz_gate * gate + block).store(value)
            for total, value in zip(
                totals.values(), [d.z[position] for position in biased.values()] + list(d.peephole)
            ):
                total.value += value
            if stage.attention:
                lanes = k.real_lanes.select(d.attention, 0)
                while lanes.type.count > 1:
                    half = lanes.type.count // 2
                    lanes = lanes.shuffle(range(half)) + lanes.shuffle(range(half, 2 * half))
                (dattention + row * k.pitch + block / WIDTH).store(lanes)
        for parameter_row, total in totals.items():
            target = dparameters + k.pitch * parameter_row + block
            target.store(target.load(_BLOCK) + total.value)
    return f.source()
