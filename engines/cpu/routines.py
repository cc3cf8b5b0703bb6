"""Lays a Program out as a Routine: a place for each buffer, and a record for each stage and tensor."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from rnnl.cells.program import Carry, Link, Phase, Product, Program, Ref, Stage
from rnnl.cells.variants import CUTS
from rnnl.engines.cpu.frame import Frame, pitch
from rnnl.engines.cpu.launches import PAGE, SCRATCHPAD, ZEROS, Place
from rnnl.engines.cpu.partition import divide_up
from rnnl.engines.cpu.records import (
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
    Span,
    StageRecord,
)
from rnnl.engines.runtime.strips import WIDTH, Section, blocks


class RoutineLayout:
    def __init__(self, frame: Frame, program: Program, routine: Routine, backward: bool, tape_rows: int) -> None:
        self._frame, self.program, self._routine, self._backward = frame, program, routine, backward
        self._array = frame.launches.array
        self._in_place: dict[int, int] = {}  # the Exchange of each input that the tiles read where it lies
        self._areas: dict[int, Area] = {}
        self._lay_tape(tape_rows)
        self._lay_stack()
        for number in range(len(program.buffers)):
            if number not in self._areas and program.buffers[number].kind != "fresh":
                self._areas[number] = self._new_area(number, frame.extent.layers)
        self._lay_vectors()
        self.states = self._array(routine.states, Carried, len(program.states))
        for record, state in zip(self.states, program.states):
            self.carry(record, state)

    def lay_sequences(self, outputs: bool = True) -> None:
        """Without ``outputs``, the steps run only for their tape."""
        frame, program, routine, top = self._frame, self.program, self._routine, self._frame.extent.layers - 1
        links = [link for link in program.inputs if link.tensor != CUTS]
        for record, link in zip(self._array(routine.inputs, Exchange, len(links)), links):
            lowest = not self._backward or (program.stack and link.buffer == program.stack.below)
            self._exchange(record, link, 0 if lowest else top, writes=False)
            if self._is_an_operand(record, link):
                self._in_place[link.buffer], record.layer = ctypes.addressof(record), -1
        for link in program.inputs:
            if link.tensor == CUTS:
                routine.cuts = self.area(Ref(link.buffer))
        links = list(program.outputs) if outputs else []
        firsts = self._array(routine.outputs, Exchange, len(links))
        seconds = self._array(routine.reverse_outputs, Exchange, len(links) * (frame.extent.directions - 1))
        for position, (first, link) in enumerate(zip(firsts, links)):
            self._exchange(first, link, 0 if self._backward else top, writes=True)
            if seconds and (self._backward or frame.operation.desc.direction == "bidirectional_sum"):
                frame.summand(first, seconds[position], link.tensor, program.buffers[link.buffer].narrow)
            elif seconds:
                self._exchange(seconds[position], link, top, writes=True)

    def lay_phases(self) -> None:
        program, routine, partition = self.program, self._routine, self._frame.partition
        before, last = program.before, program.stages(program.before[-1:]) if program.before else []
        # If each share multiplies just the units that it goes on with, no meeting need lie between the two.
        local = all(not it.kernel and program.buffers[it.products[0].result].local for it in last)
        if last and local and program.step and not program.step[0].by_rows:
            before = before[:-1]
            self.stages(routine.opening, last, self._frame.slots)
        for span, phases in ((routine.before, before), (routine.step, program.step), (routine.after, program.after)):
            self._phases(span, phases, partition.rows if phases is program.step else self._frame.slots)
        routine.backward, routine.by_step = self._backward, 0 if partition.fused else len(program.step)
        routine.before_phases = len(before)
        routine.step_phases = 1 if partition.fused else partition.chunk * len(program.step)
        routine.phases = len(before) + routine.step_phases + max(len(program.after), self._backward)

    def area(self, ref: Ref) -> Area:
        area = Area.from_buffer_copy(self._areas[ref.buffer])
        area.offset, area.plane = area.offset + ref.plane * area.by_plane, ref.plane
        area.index = BY_PREVIOUS_SLOT if ref.previous else area.index
        return area

    def place(self, record: Area, ref: Ref) -> None:
        """Make ``record`` the area, with its address if it has one."""
        ctypes.pointer(record)[0] = self.area(ref)
        if self.program.buffers[ref.buffer].kind == "total":
            self._frame.launches.link(record, "offset", Place(SCRATCHPAD, record.offset))

    def carry(self, record: Carried, state: Carry) -> None:
        frame, buffer, area = self._frame, self.program.buffers[state.buffer], self.area(Ref(state.buffer))
        record.history, record.restarts = buffer.kind == "history", frame.operation.restarts(state)
        area.offset -= record.history * frame.partition.rows * area.by_row
        record.source.buffer = record.target.buffer = record.saved.buffer = area
        frame.exchange(record.source, state.source, state.start, buffer.narrow, writes=False)
        frame.exchange(record.target, state.target, state.start, buffer.narrow, writes=True)
        held = frame.choices.held if buffer.narrow else "f32"
        record.copy, record.saved.held_size = frame.kernels.move(held, held), record.source.held_size
        if frame.operation.interval:  # backward, which reads the checkpoints, holds f32
            record.saved.move = frame.kernels.move(src=held)

    def stages(self, span: Span, stages: Sequence[Stage], rows: int) -> None:
        """``rows`` is the most that a product multiplies at once."""
        frame, launches = self._frame, self._frame.launches
        for record, stage in zip(self._array(span, StageRecord, len(stages)), stages):
            products = self._array(record.products, ProductRecord, len(stage.products))
            for product, given in zip(products, stage.products):
                frame.matrix(product.matrix, Section(given.weights, self._backward), rows)
            planes = sum(product.matrix.planes for product in products)
            record.units = stage.units
            record.group = frame.group(products[0].matrix, planes) if products else blocks(stage.units)
            for product, given in zip(products, stage.products):
                self._product(product, given, min(record.group, blocks(stage.units)))
            if stage.kernel:
                self._kernel(record, stage)
                record.kernel = frame.kernels.stage(stage.kernel, frame.choices.held)
                record.numbers = launches.table(ctypes.c_float, stage.numbers)
                record.shifts = launches.table(ctypes.c_int64, stage.shifts)

    def _phases(self, span: Span, phases: Sequence[Phase], rows: int) -> None:
        for record, phase in zip(self._array(span, PhaseRecord, len(phases)), phases):
            record.by_rows = phase.by_rows
            self.stages(record.stages, phase.stages, rows)

    def _product(self, record: ProductRecord, product: Product, group: int) -> None:
        buffer = self.program.buffers[product.result]
        record.fresh, record.adds, record.late = buffer.kind == "fresh", product.adds, product.late
        if record.fresh:
            offset = self._frame.private.take(group * buffer.planes * self._frame.partition.rows * BLOCK)
            self._areas[product.result] = Area(offset, planes=buffer.planes, by_plane=0)
        record.operand, record.result = self.area(product.operand), self.area(Ref(product.result))
        record.source = self._in_place.get(product.operand.buffer, 0)

    def _kernel(self, record: StageRecord, stage: Stage) -> None:
        ports = Span()
        for port, ref in zip(self._array(ports, Area, len(stage.refs)), stage.refs):
            self.place(port, ref)
        record.ports = ports.first
        operands = {product.operand.buffer for product in self.program.products(self.program.step)}
        for op, _, attr in stage.kernel.code if stage.kernel and not self._backward else ():
            if op == "store" and stage.refs[attr[0]].buffer in operands:
                record.awaited = self.area(stage.refs[attr[0]])

    def _exchange(self, record: Exchange, link: Link, layer: int, writes: bool) -> None:
        record.buffer, record.layer = self.area(Ref(link.buffer)), layer
        self._frame.exchange(record, link.tensor, link.start, self.program.buffers[link.buffer].narrow, writes)

    def _is_an_operand(self, x: Exchange, link: Link) -> bool:
        """Whether only hoisted products read an input, whose slots are evenly spaced and as their tiles take them."""
        frame, program, choices, (_, rows, _, chunk, *_) = (
            self._frame,
            self.program,
            self._frame.choices,
            self._frame.partition,
        )
        readers = [it for it in program.products() if it.operand.buffer == link.buffer]
        dots = {choices.dots[it.weights.tensor] for it in readers}
        if frame.operation.is_backward or len(dots) != 1 or choices.layouts.keys() & {"seq_lengths", "mask"}:
            return False
        (dot,), forwards = dots, frame.operation.desc.direction == "left2right"
        steps_adjoin = forwards and rows == frame.batch and x.by_outer == rows * x.by_row
        return (
            (rows == 1 or chunk == 1 or steps_adjoin)
            and not any(ref.buffer == link.buffer for stage in program.stages() for ref in stage.refs)
            and (frame.side(link.tensor, True), x.by_channel) == (dot.operand, dot.operand_size)
            and choices.held == dot.operand
            and x.buffer.width % dot.weave.group == 0
            and not dot.isa.amx
        )

    def _lay_tape(self, rows: int) -> None:
        offset = 0
        for number in self.program.tape:
            _, width, planes, *_ = self.program.buffers[number]
            self._areas[number] = Area(
                offset, by_row=width * F32, by_block=rows * planes * BLOCK, width=width, planes=planes
            )
            offset += rows * planes * width * F32

    def _lay_stack(self) -> None:
        """One more buffer than there are layers, each of which reads one and writes the next."""
        stack, layers = self.program.stack, self._frame.extent.layers
        if stack and layers > 1:
            upper, lower = (stack.input, stack.output) if self._backward else (stack.output, stack.input)
            self._areas[lower] = self._new_area(upper, layers + 1, stacked=True)
            self._areas[upper] = self.area(Ref(lower))
            self._areas[upper].offset += self._areas[lower].by_layer

    def _new_area(self, number: int, layers: int, stacked: bool = False) -> Area:
        frame, (kind, width, planes, narrow, gradient, local) = self._frame, self.program.buffers[number]
        rows, size = frame.partition.rows, frame.choices.held_size if narrow else F32
        area = Area(width=width, planes=planes, index=BY_ROW if kind == "rows" else BY_SLOT)
        if kind in ("vector", "total"):
            area.by_plane, area.by_block = pitch(width), BLOCK
            area.by_layer = planes * area.by_plane
            if kind == "vector":
                area.offset = frame.team.take(layers * area.by_layer)
            else:  # where tasks divide the rows, each has totals of its own
                by_rows = any(s.kernel and s.kernel.by_rows and Ref(number) in s.refs for s in self.program.stages())
                area.by_owner = layers * area.by_layer * by_rows
                area.by_team = layers * area.by_layer * (frame.tasks if by_rows else 1)
                area.offset = frame.launches.scratch.take(frame.partition.spread.teams * area.by_team)
            return area
        # Were shares side by side in a row, each core's prefetcher would keep taking the next one's lines.
        shares = frame.partition.spread.shares if local else 1
        area.by_plane, area.by_block = (blocks(width) * BLOCK, BLOCK) if gradient else (BLOCK, planes * WIDTH * size)
        area.by_row = pitch(divide_up(blocks(width), shares) * WIDTH * planes, size)
        ahead = rows * area.by_row * (kind == "history")
        whole = ahead + (rows if kind == "rows" else frame.slots) * area.by_row
        if local:
            area.by_owner = whole + PAGE  # each share counts blocks from the first of all
            whole = shares * (area.by_owner + area.by_row)
        if stacked or any(state.buffer == number for state in self.program.states):
            area.by_layer = whole
        area.offset = ahead + frame.team.take(whole * (layers if area.by_layer else 1))
        return area

    def _lay_vectors(self) -> None:
        frame, vectors = self._frame, self.program.vectors
        for record, (window, ref) in zip(self._array(self._routine.vectors, Exchange, len(vectors)), vectors):
            record.buffer, record.move = self.area(ref), frame.kernels.move(src=frame.side(window.tensor))
            if window.tensor in frame.choices.layouts:
                record.by_outer, record.by_direction, *_ = strides = frame.strides(window.tensor)
                (record.by_channel,) = window.strides(strides)
                frame.launches.link(record, "address", Place(window.tensor, window.offset(strides)))
            else:
                record.by_channel = F32
                frame.launches.link(record, "address", Place(ZEROS))
