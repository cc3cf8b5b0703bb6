"""Lays a Program out as a Routine: an area for each buffer, and a record for each stage and tensor."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from rnnl.cells.compiler.heads import passing_tape
from rnnl.cells.compiler.program import Buffer, Carry, Link, Phase, Product, Program, Ref, Stage
from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.operations import Op
from rnnl.cells.windows import Window
from rnnl.engines.contract.formulas import Size, choose, equal, is_same, least
from rnnl.engines.contract.strips import Section, blocks
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.fields import Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    BY_PREVIOUS_SLOT,
    BY_ROW,
    BY_SLOT,
    F32,
    Area,
    Carried,
    Exchange,
    Matrix,
    PhaseRecord,
    ProductRecord,
    Routine,
    StageRecord,
)
from rnnl.engines.cpu.plan import areas
from rnnl.engines.cpu.plan.frame import Frame
from rnnl.engines.cpu.plan.grids import grid_of, is_grid
from rnnl.engines.cpu.plan.launches import PAGE
from rnnl.engines.cpu.plan.outside import placements
from rnnl.engines.cpu.plan.partition import heads_at_once

_MOST_COPIED = 8192  # units of a buffer by heads. In a wider one, the tasks' parts meet too seldom to matter


class RoutineLayout:
    """Fills in one Routine. Making it lays out the buffers, the vectors and the states; two methods add the rest."""

    def __init__(self, frame: Frame, program: Program, routine: Routine, backward: bool, tape_rows: Size) -> None:
        self._frame = frame
        self._program = program
        self._routine = routine
        self._backward = backward
        self._inputs: dict[int, Exchange] = {}  # by buffer
        self._areas: dict[int, Area] = {}
        self._step_operands = {product.operand.buffer for product in program.products(program.step)}
        stages_by_rows = [stage for stage in program.stages() if stage.kernel and stage.kernel.by_rows]
        self._used_by_rows = {ref.buffer for stage in stages_by_rows for ref in stage.refs}
        self._outside = placements(frame, program, backward)
        self._lay_tape(tape_rows)
        self._lay_stack()
        self._lay_tables()
        for number, buffer in enumerate(program.buffers):
            if number not in self._areas and buffer.kind != "fresh":
                self._areas[number] = self._new_area(number, frame.extent.layers)
        routine.vectors = [self._vector(*vector) for vector in program.vectors]
        routine.states = self.states = [self.carried(state) for state in program.states]

    def lay_inputs(self) -> None:
        """Lays out the sequences that are read. It must come before ``lay_phases``, whose products may read them."""
        stack = self._program.stack
        for link in self._program.inputs:
            if link.tensor == CUTS:
                self._routine.cuts = self.area(Ref(link.buffer))
                continue
            enters_lowest = not self._backward or (stack and link.buffer == stack.below)
            record = self._exchange(link, 0 if enters_lowest else self._frame.extent.layers - 1, writes=False)
            record.layer = choose(self._is_read_in_place(record, link), -1, record.layer)
            self._inputs[link.buffer] = record
        self._routine.inputs = list(self._inputs.values())

    def lay_outputs(self) -> None:
        """Lays out the sequences that are written. The two directions never write the same bytes."""
        frame = self._frame
        links = [link for link in self._program.outputs if link.tensor in frame.choices.layouts]
        layer = 0 if self._backward else frame.extent.layers - 1
        sums = self._backward or frame.operation.desc.direction == "bidirectional_sum"
        outputs, reverse_outputs = [], []
        for link in links:
            first = self._exchange(link, layer, writes=True)
            outputs.append(first)
            if frame.extent.directions == 2:
                narrow = self._program.buffers[link.buffer].narrow
                reverse_outputs.append(frame.summand(first, link.tensor, narrow) if sums else changed(first))
        self._routine.outputs = outputs
        self._routine.reverse_outputs = reverse_outputs

    def lay_phases(self) -> None:
        """Lays out the stages, and counts the phases of one layer of one chunk as ``loops/routine.py`` numbers them."""
        program, routine = self._program, self._routine
        partition, slots = self._frame.partition, self._frame.slots
        before = program.before
        if self._can_open_steps():
            routine.opening = self.stages(before[-1].stages, slots)
            before = before[:-1]
        routine.before = self._phases(before, slots)
        routine.after = self._phases(program.after, slots)
        routine.step = self._phases(program.step, partition.rows)
        routine.backward = self._backward
        routine.heads = program.heads
        routine.heads_at_once = heads_at_once(program, partition.rows, self._frame.choices.machine)
        routine.by_step = choose(partition.fused, 0, len(program.step))
        routine.before_phases = len(before)
        routine.step_phases = choose(partition.fused, 1, partition.chunk * len(program.step))
        after_phases = max(len(program.after), 1 if self._backward else 0)  # backward transposes in the first
        routine.phases = routine.step_phases + (len(before) + after_phases)

    def area(self, ref: Ref) -> Area:
        """A new Area for a buffer from one of its planes on, which the caller may change."""
        whole = self._areas[ref.buffer]
        if ref in self._table_types:
            return whole
        offset = whole.offset + ref.plane * whole.by_plane
        area = changed(whole, offset=offset, plane=ref.plane, index=BY_PREVIOUS_SLOT if ref.previous else whole.index)
        if self._program.buffers[ref.buffer].kind == "total":
            area.offset = Relocation(SCRATCHPAD, offset)
        return area

    def carried(self, state: Carry) -> Carried:
        """The record of a state. Its buffer starts at the rows that are carried from chunk to chunk."""
        frame = self._frame
        buffer = self._program.buffers[state.buffer]
        area = self.area(Ref(state.buffer))
        record = new(Carried, history=buffer.kind == "history", restarts=frame.operation.restarts(state))
        if record.history:
            area.offset -= frame.partition.rows * area.by_row
        record.source = frame.exchange(state.source, state.start, buffer.narrow, writes=False)
        record.target = frame.exchange(state.target, state.start, buffer.narrow, writes=True)
        record.source.buffer = record.target.buffer = record.saved.buffer = area
        buffer_type = frame.buffer_type(buffer.narrow)
        record.copy = frame.kernels.move(buffer_type, buffer_type)
        record.saved.element_size = record.source.element_size
        if frame.operation.interval:  # backward, which reads the checkpoints, holds f32
            record.saved.move = frame.kernels.move(src=buffer_type)
        return record

    def stages(self, stages: Sequence[Stage], rows: Size) -> list[StageRecord]:
        """The records of some stages. ``rows`` is the most that one of their products multiplies at once."""
        return [self._stage(stage, rows) for stage in stages]

    def _can_open_steps(self) -> bool:
        """Whether the last phase before the steps can be a part of the first step's, which saves a meeting.

        It can if it has only products, and each share multiplies just the units that it goes on with.
        """
        program = self._program
        if not program.before or not program.step or program.step[0].by_rows:
            return False
        stages = program.before[-1].stages
        local = all(not stage.kernel and program.buffers[stage.products[0].result].local for stage in stages)
        return bool(stages) and local

    def _phases(self, phases: Sequence[Phase], rows: Size) -> list[PhaseRecord]:
        records = [new(PhaseRecord, by_rows=phase.by_rows, stages=self.stages(phase.stages, rows)) for phase in phases]
        for record, phase in zip(records, phases):
            record.heads = self._program.heads if phase.stages[0].period else 1
        return records

    def _stage(self, stage: Stage, rows: Size) -> StageRecord:
        """The record of a stage. Its products come first, as they make the areas of results that only it reads."""
        frame = self._frame
        record = new(StageRecord, units=stage.units, group=blocks(stage.units))
        matrices = [frame.matrix(Section(product.weights, self._backward), rows) for product in stage.products]
        if matrices:
            record.group = frame.group(matrices[0], sum(matrix.planes for matrix in matrices))
        group = least(record.group, blocks(stage.units))
        record.products = [self._product(product, matrix, group) for product, matrix in zip(stage.products, matrices)]
        if stage.kernel:
            tables = tuple(self._table_types[ref] for ref in stage.refs if ref in self._table_types)
            if is_grid(stage):
                grid, record.shifts = grid_of(stage, self._program, self._outside)
                record.kernel, record.group = frame.kernels.grid(grid, tables), 1
            else:
                record.kernel = frame.kernels.stage(stage.kernel, frame.choices.narrow_type, tables)
                record.shifts = struct.pack(f"{len(stage.shifts)}q", *stage.shifts)
            record.ports = [self.area(ref) for ref in stage.refs]
            record.numbers = struct.pack(f"{len(stage.numbers)}f", *stage.numbers)
            for instruction in () if self._backward else stage.kernel.code:
                if instruction.op is Op.store and stage.refs[instruction.port].buffer in self._step_operands:
                    record.awaited = self.area(stage.refs[instruction.port])
        return record

    def _product(self, product: Product, matrix: Matrix, group: Size) -> ProductRecord:
        """The record of a product. A result that only its stage reads takes one group of the thread's own memory."""
        frame = self._frame
        buffer = self._program.buffers[product.result]
        record = new(ProductRecord, fresh=buffer.kind == "fresh", adds=product.adds, late=product.late)
        if record.fresh:
            offset = frame.private.take(group * frame.partition.rows * (buffer.planes * BLOCK))
            self._areas[product.result] = new(Area, offset=offset, planes=buffer.planes)
        record.matrix = matrix
        record.lowest_layer = frame.operation.lowest_layer(product)
        record.operand = self.area(product.operand)
        record.result = self.area(Ref(product.result))
        record.source = self._inputs.get(product.operand.buffer, 0)
        return record

    def _exchange(self, link: Link, layer: int, writes: bool) -> Exchange:
        record = self._frame.exchange(link.tensor, link.start, self._program.buffers[link.buffer].narrow, writes)
        record.buffer = self.area(Ref(link.buffer))
        record.layer = layer
        return record

    def _vector(self, window: Window, ref: Ref) -> Exchange:
        """The exchange that loads a vector of weights into its buffer; zeros, if the tensor is absent."""
        frame, name = self._frame, window.tensor
        record = new(Exchange, address=frame.zeros, by_channel=F32, buffer=self.area(ref))
        record.move = frame.kernels.move(src=frame.side(name))
        if name in frame.choices.layouts:
            strides = frame.strides(name)
            record.address = Relocation(name, window.offset(strides))
            record.by_outer, record.by_direction = strides[:2]
            (record.by_channel,) = window.strides(strides)
        return record

    def _is_read_in_place(self, tensor: Exchange, link: Link) -> Size:
        """Whether an input needs no copy: only products read it, and its slots are evenly spaced and of their type."""
        frame, program, choices = self._frame, self._program, self._frame.choices
        readers = [product for product in program.products() if product.operand.buffer == link.buffer]
        dots = {choices.dots[product.weights.tensor] for product in readers}
        if frame.operation.is_backward or len(dots) != 1 or choices.layouts.keys() & {"seq_lengths", "mask"}:
            return False
        (dot,) = dots
        fits = (
            not any(ref.buffer == link.buffer for stage in program.stages() for ref in stage.refs)
            and frame.side(link.tensor, True) == choices.narrow_type == dot.operand
            and is_same(tensor.by_channel, dot.operand_size)
            and tensor.buffer.width % dot.weave.depth_multiple == 0
        )
        rows = frame.partition.rows
        forwards = frame.operation.desc.direction == "left2right"
        steps_adjoin = forwards & equal(rows, frame.batch) & equal(tensor.by_outer, rows * tensor.by_row)
        return fits & ((rows < 2) | (frame.partition.chunk < 2) | steps_adjoin)

    def _lay_tape(self, rows: Size) -> None:
        """Lays out one step's tape: buffer after buffer, without padding, in the same order in both passes."""
        floats = 0
        by_head = self._frame.operation.backward_by_head
        passing = passing_tape(self._frame.operation.forward, by_head) if by_head else set()
        for position, number in enumerate(self._program.tape):
            buffer = self._program.buffers[number]
            area = new(Area, offset=rows * (floats * F32), width=buffer.width, planes=buffer.planes)
            area.is_passing = position in passing
            area.by_row = buffer.width * F32
            area.by_block = rows * (buffer.planes * BLOCK)
            self._areas[number] = area
            floats += buffer.planes * buffer.width

    def _lay_tables(self) -> None:
        """Points the area of each table at the caller's tensor. Its planes are the rows that are looked up."""
        self._table_types = {ref: self._frame.side(window.tensor) for window, ref in self._program.tables}
        for window, ref in self._program.tables:
            strides = self._frame.strides(window.tensor)
            area = new(Area, offset=Relocation(window.tensor, window.offset(strides)), planes=window.shape[0])
            area.by_plane, area.by_row = window.strides(strides)
            self._areas[ref.buffer] = area

    def _lay_stack(self) -> None:
        """Lays out one more buffer than there are layers, so that each layer reads one and writes the next."""
        stack, layers = self._program.stack, self._frame.extent.layers
        if stack and layers > 1:
            assert stack.input is not None and stack.output is not None
            upper, lower = (stack.input, stack.output) if self._backward else (stack.output, stack.input)
            area = self._areas[lower] = self._new_area(upper, layers + 1, stacked=True)
            self._areas[upper] = changed(area, offset=area.offset + area.by_layer)

    def _new_area(self, number: int, layers: int, stacked: bool = False) -> Area:
        """The area of a buffer, in memory of its own. Layers share it, unless it must outlast a layer's turn."""
        frame = self._frame
        buffer = self._program.buffers[number]
        size, *strides = self._layout(buffer)
        area = new(Area, width=buffer.width, planes=buffer.planes, index=BY_ROW if buffer.kind == "rows" else BY_SLOT)
        area.by_row, area.by_block, area.by_plane, area.by_owner = strides
        if number in self._outside:
            area.is_outside, area.source, area.target = self._outside[number]
        is_state = any(state.buffer == number for state in self._program.states)
        if stacked or is_state or buffer.kind in ("vector", "total"):
            area.by_layer = size
            size *= layers
        if buffer.kind == "total":
            if number in self._used_by_rows:  # where tasks divide the rows, each has totals of its own
                area.by_owner = size
                size *= frame.tasks
            area.by_team = size
            area.offset = frame.scratch.take(frame.partition.spread.teams * size)
        elif buffer.by_heads and buffer.width <= _MOST_COPIED:
            area.heads, area.by_task = self._program.heads, size + PAGE * (frame.tasks > 1)
            area.offset = frame.team.take(frame.tasks * (size + PAGE * (frame.tasks > 1)))
        else:
            area.offset = frame.team.take(size)
        if buffer.kind == "history":  # its slots follow the states that it carries
            area.offset += frame.partition.rows * area.by_row
        return area

    def _layout(self, buffer: Buffer) -> areas.BufferLayout:
        """The layout that suits a buffer's readers."""
        if buffer.kind in ("vector", "total"):
            return areas.without_rows(buffer)
        frame = self._frame
        team_rows, shares = frame.partition.rows, frame.partition.spread.shares
        rows = team_rows if buffer.kind == "rows" else frame.slots
        if buffer.kind == "history":
            rows += team_rows
        element_size = frame.choices.narrow_size if buffer.narrow else F32
        if buffer.local:
            few = areas.by_shares(buffer, rows, element_size, shares)
            return areas.for_results(few, areas.by_strips(buffer, frame.slots, shares), team_rows)
        return (areas.by_planes if buffer.gradient else areas.by_rows)(buffer, rows, element_size)
