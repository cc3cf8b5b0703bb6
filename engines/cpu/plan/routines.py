"""Lays a Program out as a Routine: a place for each buffer, and a record for each stage and tensor."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from rnnl.cells.compiler.program import Carry, Link, Phase, Product, Program, Ref, Stage
from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.operations import Op
from rnnl.cells.windows import Window
from rnnl.engines.contract.formulas import Size, choose, equal, least
from rnnl.engines.contract.strips import WIDTH, Section, blocks
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.images import Place, changed, draft
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    BY_PREVIOUS_SLOT,
    BY_ROW,
    BY_SLOT,
    F32,
    Area,
    Carried,
    Exchange,
    PhaseRecord,
    ProductRecord,
    Routine,
    StageRecord,
)
from rnnl.engines.cpu.plan.frame import Frame, pitch
from rnnl.engines.cpu.plan.launches import PAGE
from rnnl.engines.cpu.plan.partition import divide_up

_TALL_ROWS = 24  # from here on, a product's results lie strip by strip, so that a step reads long runs


class RoutineLayout:
    def __init__(self, frame: Frame, program: Program, routine: Routine, backward: bool, tape_rows: Size) -> None:
        self._frame, self.program, self._routine, self._backward = frame, program, routine, backward
        self._inputs: dict[int, Exchange] = {}  # by buffer
        self._areas: dict[int, Area] = {}
        self._operands = {product.operand.buffer for product in program.products(program.step)}
        self._by_rows = {ref.buffer for it in program.stages() if it.kernel and it.kernel.by_rows for ref in it.refs}
        self._lay_tape(tape_rows)
        self._lay_stack()
        for number, buffer in enumerate(program.buffers):
            if number not in self._areas and buffer.kind != "fresh":
                self._areas[number] = self._new_area(number, frame.extent.layers)
        routine.vectors = [self._vector(*vector) for vector in program.vectors]
        routine.states = [self.carried(state) for state in program.states]

    def lay_sequences(self, outputs: bool = True) -> None:
        """Without ``outputs``, the steps run only for their tape."""
        frame, program, routine, top = self._frame, self.program, self._routine, self._frame.extent.layers - 1
        for link in program.inputs:
            if link.tensor == CUTS:
                routine.cuts = self.area(Ref(link.buffer))
                continue
            lowest = not self._backward or (program.stack and link.buffer == program.stack.below)
            record = self._inputs[link.buffer] = self._exchange(link, 0 if lowest else top, writes=False)
            record.layer = choose(self._is_an_operand(record, link), -1, record.layer)
        routine.inputs, routine.outputs, routine.reverse_outputs = list(self._inputs.values()), [], []
        for link in program.outputs if outputs else ():
            routine.outputs.append(first := self._exchange(link, 0 if self._backward else top, writes=True))
            if frame.extent.directions == 2:
                sums, narrow = (
                    self._backward or frame.operation.desc.direction == "bidirectional_sum",
                    program.buffers[link.buffer].narrow,
                )
                routine.reverse_outputs.append(frame.summand(first, link.tensor, narrow) if sums else changed(first))

    def lay_phases(self) -> None:
        program, routine, partition, slots = self.program, self._routine, self._frame.partition, self._frame.slots
        before, last = program.before, program.stages(program.before[-1:]) if program.before else []
        # If each share multiplies just the units that it goes on with, no meeting need lie between the two.
        local = all(not it.kernel and program.buffers[it.products[0].result].local for it in last)
        if last and local and program.step and not program.step[0].by_rows:
            before, routine.opening = before[:-1], self.stages(last, slots)
        routine.before, routine.after = self._phases(before, slots), self._phases(program.after, slots)
        routine.step = self._phases(program.step, partition.rows)
        routine.backward, routine.by_step = self._backward, choose(partition.fused, 0, len(program.step))
        routine.before_phases = len(before)
        routine.step_phases = choose(partition.fused, 1, partition.chunk * len(program.step))
        routine.phases = routine.step_phases + (len(before) + max(len(program.after), self._backward))

    def area(self, ref: Ref) -> Area:
        whole = self._areas[ref.buffer]
        index = BY_PREVIOUS_SLOT if ref.previous else whole.index
        area = changed(whole, offset=whole.offset + ref.plane * whole.by_plane, plane=ref.plane, index=index)
        area.offset = (
            Place(SCRATCHPAD, area.offset) if self.program.buffers[ref.buffer].kind == "total" else area.offset
        )
        return area

    def carried(self, state: Carry) -> Carried:
        frame, buffer, area = self._frame, self.program.buffers[state.buffer], self.area(Ref(state.buffer))
        record = draft(Carried, history=buffer.kind == "history", restarts=frame.operation.restarts(state))
        area.offset -= record.history * frame.partition.rows * area.by_row
        record.source = frame.exchange(state.source, state.start, buffer.narrow, writes=False)
        record.target = frame.exchange(state.target, state.start, buffer.narrow, writes=True)
        record.source.buffer = record.target.buffer = record.saved.buffer = area
        held = frame.choices.held if buffer.narrow else "f32"
        record.copy, record.saved.held_size = frame.kernels.move(held, held), record.source.held_size
        if frame.operation.interval:  # backward, which reads the checkpoints, holds f32
            record.saved.move = frame.kernels.move(src=held)
        return record

    def stages(self, stages: Sequence[Stage], rows: Size) -> list[StageRecord]:
        """``rows`` is the most that a product multiplies at once."""
        return [self._stage(stage, rows) for stage in stages]

    def _phases(self, phases: Sequence[Phase], rows: Size) -> list[PhaseRecord]:
        return [draft(PhaseRecord, by_rows=phase.by_rows, stages=self.stages(phase.stages, rows)) for phase in phases]

    def _stage(self, stage: Stage, rows: Size) -> StageRecord:
        frame, record = self._frame, draft(StageRecord, units=stage.units, group=blocks(stage.units))
        if matrices := [frame.matrix(Section(product.weights, self._backward), rows) for product in stage.products]:
            record.group = frame.group(matrices[0], sum(matrix.planes for matrix in matrices))
        group = least(record.group, blocks(stage.units))
        record.products = [
            changed(self._product(it, group), matrix=matrix) for it, matrix in zip(stage.products, matrices)
        ]
        if stage.kernel:
            record.kernel = frame.kernels.stage(stage.kernel, frame.choices.held)
            record.ports = [self.area(ref) for ref in stage.refs]
            record.numbers = struct.pack(f"{len(stage.numbers)}f", *stage.numbers)
            record.shifts = struct.pack(f"{len(stage.shifts)}q", *stage.shifts)
            for instruction in () if self._backward else stage.kernel.code:
                if instruction.op is Op.store and stage.refs[instruction.port].buffer in self._operands:
                    record.awaited = self.area(stage.refs[instruction.port])
        return record

    def _product(self, product: Product, group: Size) -> ProductRecord:
        frame, buffer = self._frame, self.program.buffers[product.result]
        record = draft(ProductRecord, fresh=buffer.kind == "fresh", adds=product.adds, late=product.late)
        if record.fresh:
            offset = frame.private.take(group * frame.partition.rows * (buffer.planes * BLOCK))
            self._areas[product.result] = draft(Area, offset=offset, planes=buffer.planes)
        record.operand, record.result = self.area(product.operand), self.area(Ref(product.result))
        record.source = self._inputs.get(product.operand.buffer, 0)
        return record

    def _exchange(self, link: Link, layer: int, writes: bool) -> Exchange:
        record = self._frame.exchange(link.tensor, link.start, self.program.buffers[link.buffer].narrow, writes)
        record.buffer, record.layer = self.area(Ref(link.buffer)), layer
        return record

    def _is_an_operand(self, x: Exchange, link: Link) -> Size:
        """Whether only hoisted products read an input, whose slots are evenly spaced and as their tiles take them."""
        frame, program, choices = self._frame, self.program, self._frame.choices
        dots = {choices.dots[it.weights.tensor] for it in program.products() if it.operand.buffer == link.buffer}
        if frame.operation.is_backward or len(dots) != 1 or choices.layouts.keys() & {"seq_lengths", "mask"}:
            return False
        (dot,), forwards, rows = dots, frame.operation.desc.direction == "left2right", frame.partition.rows
        steps_adjoin = forwards & equal(rows, frame.batch) & equal(x.by_outer, rows * x.by_row)
        fits = (
            not any(ref.buffer == link.buffer for stage in program.stages() for ref in stage.refs)
            and (frame.side(link.tensor, True), x.by_channel) == (dot.operand, dot.operand_size)
            and choices.held == dot.operand
            and x.buffer.width % dot.weave.depth_multiple == 0
        )
        return fits & ((rows < 2) | (frame.partition.chunk < 2) | steps_adjoin)

    def _lay_tape(self, rows: Size) -> None:
        floats = 0
        for number in self.program.tape:
            _, width, planes, *_ = self.program.buffers[number]
            area = self._areas[number] = draft(Area, offset=rows * (floats * F32), width=width, planes=planes)
            area.by_row, area.by_block = width * F32, rows * (planes * BLOCK)
            floats += planes * width

    def _lay_stack(self) -> None:
        """One more buffer than there are layers, each of which reads one and writes the next."""
        stack, layers = self.program.stack, self._frame.extent.layers
        if stack and layers > 1:
            upper, lower = (stack.input, stack.output) if self._backward else (stack.output, stack.input)
            area = self._areas[lower] = self._new_area(upper, layers + 1, stacked=True)
            self._areas[upper] = changed(area, offset=area.offset + area.by_layer)

    def _new_area(self, number: int, layers: int, stacked: bool = False) -> Area:
        frame, (kind, width, planes, narrow, gradient, local) = self._frame, self.program.buffers[number]
        rows, size = frame.partition.rows, frame.choices.held_size if narrow else F32
        area = draft(Area, width=width, planes=planes, index=BY_ROW if kind == "rows" else BY_SLOT)
        if kind in ("vector", "total"):
            area.by_plane, area.by_block = pitch(width), BLOCK
            area.by_layer = planes * area.by_plane
            if kind == "vector":
                area.offset = frame.team.take(layers * area.by_layer)
            else:  # where tasks divide the rows, each has totals of its own
                area.by_owner = layers * area.by_layer * (number in self._by_rows)
                area.by_team = layers * area.by_layer * (frame.tasks if area.by_owner else 1)
                area.offset = frame.scratch.take(frame.partition.spread.teams * area.by_team)
            return area
        # Were shares side by side in a row, each core's prefetcher would keep taking the next one's lines.
        shares = frame.partition.spread.shares if local else 1
        area.by_plane, area.by_block = (blocks(width) * BLOCK, BLOCK) if gradient else (BLOCK, planes * WIDTH * size)
        area.by_row = pitch(divide_up(blocks(width), shares) * (WIDTH * planes), size)
        ahead = rows * area.by_row * (kind == "history")
        whole = ahead + (rows if kind == "rows" else frame.slots) * area.by_row
        if local:
            area.by_owner = whole + PAGE  # each share counts blocks from the first of all
            whole = shares * (area.by_owner + area.by_row)
            tall, by_strip = rows >= _TALL_ROWS, pitch(frame.slots * WIDTH)
            area.by_row, area.by_owner = choose(tall, BLOCK, area.by_row), choose(tall, PAGE, area.by_owner)
            area.by_plane = choose(tall, by_strip, BLOCK)
            area.by_block = planes * area.by_plane
            whole = choose(tall, blocks(width) * area.by_block + shares * PAGE, whole)
        if stacked or any(state.buffer == number for state in self.program.states):
            area.by_layer, whole = whole, whole * layers
        area.offset = frame.team.take(whole) + ahead
        return area

    def _vector(self, window: Window, ref: Ref) -> Exchange:
        frame, name = self._frame, window.tensor
        record = draft(Exchange, address=frame.zeros, by_channel=F32, buffer=self.area(ref))
        record.move = frame.kernels.move(src=frame.side(name))
        if name in frame.choices.layouts:
            record.by_outer, record.by_direction, *_ = strides = frame.strides(name)
            record.address, (record.by_channel,) = Place(name, window.offset(strides)), window.strides(strides)
        return record
