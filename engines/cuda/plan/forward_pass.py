"""The launches of a forward pass. Without checkpoints, T and N may be formulas, and then stand for any but 0.

Copies bring the arguments into a frame's buffers, in which each direction has its steps in its own order and the rows
are ranked, and take the results out again. So the other kernels know of no strides, directions or conversions. With
checkpoints the sequence goes through those buffers a segment at a time.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnnl.cells.compiler.program import Carry, Link, Program
from rnnl.cells.compiler.variants import CUTS
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, strides_for, type_of
from rnnl.descriptors.tensors import Extent, gradient_name
from rnnl.engines.contract import precision
from rnnl.engines.contract.contents import STAMP_BYTES, stamp_of
from rnnl.engines.contract.formulas import most
from rnnl.engines.contract.operation import Operation
from rnnl.engines.cuda.kernels import rows, schedule
from rnnl.engines.cuda.kernels.copy import AS_IS, DEQUANTIZE, QUANTIZE, SOURCE, TARGET, CopyJob
from rnnl.engines.cuda.kernels.regions import ABSENT, Region, Space, ceil_div
from rnnl.engines.cuda.plan.compiler import Recipe
from rnnl.engines.cuda.plan.frame import GpuFrame, tape_of
from rnnl.engines.cuda.plan.launches import MAX_COUNT, Launches, Steps, move
from rnnl.engines.cuda.plan.packing import Fragments
from rnnl.engines.cuda.plan.phases import Phases
from rnnl.engines.cuda.plan.validity import ValidityTables

SCRATCHPAD, WORKSPACE, STATUS = "scratchpad", "workspace", "status"
TAPE_FORMAT = "gpu"
F32, U8 = DataType.f32, DataType.u8


class Decisions(NamedTuple):
    """What a plan has settled for every T and N."""

    operation: Operation
    layouts: Mapping[str, MemoryDesc]
    fragments: Mapping[str, Fragments]
    persistent: bool
    processors: int


class ForwardPass:
    """A forward pass. Making it lays out the buffers, and ``build`` lists the launches."""

    def __init__(self, decisions: Decisions, extent: Extent) -> None:
        self.operation = operation = decisions.operation
        self.desc = operation.desc
        self.extent = extent
        self.persistent = decisions.persistent
        self.launches = Launches(decisions.processors, varies=RUNTIME_DIM in operation.problem.extent)
        steps, batch, layers, directions = extent
        self.span = min(operation.interval, steps) if operation.interval else steps
        self.segment_count = max(1, ceil_div(steps, operation.interval)) if operation.interval else 1
        self.args = {
            name: _region_of(name, layout, operation.tensors[name].dims_at(extent))
            for name, layout in decisions.layouts.items()
            if layout.format_kind == "blocked"
        }
        self.scratch = scratch = Space(SCRATCHPAD)
        self.workspace = workspace = Space(WORKSPACE)
        self._stamp = workspace.take(U8, STAMP_BYTES)
        self.validity = self.args.get("seq_lengths") or self.args.get("mask")
        resets = CUTS in self.args
        self.repeats = bool(self.validity) and "masked_output_repeat" in self.desc.flags
        self.tables = ValidityTables(extent, bool(self.validity), resets, scratch, self.launches)
        self.levels = self.tables.levels
        reset_rows = batch if resets else 0
        self._cuts = scratch.take(U8, directions, steps, reset_rows)
        self._uncut = scratch.take(U8, directions, reset_rows)  # the rows in which no reset precedes the first step
        self._packed = {
            name: fragments.place(scratch if name in self.args else Space(name), self.desc.tensors[name].dims)
            for name, fragments in decisions.fragments.items()
        }

        program = operation.forward
        segment = extent._replace(steps=self.span)
        self.tape = tape_of(program, segment, operation.data_type, scratch if operation.interval else workspace)
        self.checkpoints = {}
        for position, carry in enumerate(program.states):
            if carry.target:  # the others are constants
                buffer = program.buffers[carry.buffer]
                shape = (self.segment_count - 1, layers, directions, batch, buffer.width)
                self.checkpoints[position] = workspace.take(operation.data_type if buffer.narrow else F32, *shape)
        self._outputs = {output.tensor for output in operation.graph.outputs}
        # The output that a link of either program stands for: a backward program's inputs are their gradients.
        self._output_of = {alias: name for name in self._outputs for alias in (name, gradient_name(name))}
        self._carries = {
            (link.tensor, link.start): scratch.take(F32, directions, batch, program.buffers[link.buffer].width)
            for link in program.outputs
            if self.repeats
        }
        # Two directions' integers are added before they become real numbers.
        merges = operation.scheme == "static" and self.desc.direction == "bidirectional_sum"
        self._merged = {
            name: scratch.take(operation.data_type, *self.args[name].shape)
            for name in self._outputs
            if merges and name in self.args
        }
        if operation.interval or not operation.is_backward:
            self.frame, self.phases = self.laid_out(program, self.tape, backward=False)

    def laid_out(self, program: Program, placed: Mapping[int, Region], backward: bool) -> tuple[GpuFrame, Phases]:
        segment = self.extent._replace(steps=self.span)
        frame = GpuFrame(program, segment, self.operation.data_type, self.scratch, placed, self._cuts, backward)
        weights = {part.section: part for parts in self._packed.values() for part in parts}
        return frame, Phases(self.operation, frame, weights, self.tables, self.launches, self.scratch, backward)

    def build(self) -> Launches:
        frame = self.frame
        launches = self.launches
        sums = self.desc.direction == "bidirectional_sum"
        targets = {name: self.args[name] for name in self._outputs if name in self.args} | self._merged
        staged = [*self.start(), *self.prepared(frame), *self.initial_states(frame)]
        staged += [move(target) for target in targets.values() if sums and self.segment_count > 1]
        for index in range(self.segment_count):
            steps = self.segment(index)
            for position, checkpoints in self.checkpoints.items() if index else ():
                first, last = (frame.state(frame.program.states[position], after) for after in (0, self.span))
                staged.append(move(checkpoints[index - 1], last))
                if first != last:
                    staged.append(move(first, last))
            launches.copy(*staged, *self.inputs(frame, steps, 0))
            for layer in range(self.extent.layers):
                self.phases.run(layer, steps, self.persistent)
            for link in frame.program.outputs:
                self.repeat(frame, link, steps, backward=False)
            finals = self.final_states(frame, steps.length) if index == self.segment_count - 1 else []
            self.deliver(frame, steps, self.extent.layers - 1, targets, sums, finals)
            staged = []
        merged = self._merged.items()
        launches.copy(*(move(self.args[name], total, conversion=self._decoding(name, 2)) for name, total in merged))
        return launches

    def start(self) -> list[CopyJob]:
        """The copies that pack the weights. The launch that checks the lengths and the stamp is listed first."""
        steps, batch, _, directions = self.extent
        args = self.args
        complaint = f"the GPU kernels take at most {MAX_COUNT} steps in all, over rows and directions"
        self.launches.limit(directions * most(steps, 1) * most(batch, 1), MAX_COUNT, complaint)
        stamping = {"forward_training": schedule.WRITE, "backward": schedule.COMPARE}.get(self.desc.prop_kind, 0)
        if self.validity or stamping or CUTS in args:
            stamp = np.frombuffer(stamp_of(self.operation, TAPE_FORMAT, Extent(0, 0, *self.extent[2:])), np.uint8)
            job = schedule.ScheduleJob(
                self.tables.ranking,
                self.validity or ABSENT,
                args.get(CUTS, ABSENT),
                self.levels,
                self._cuts,
                self._uncut,
                self._stamp if stamping else ABSENT,
                self.launches.constant(stamp, U8),
                Region(STATUS, 0, U8, (), ()),
                schedule.MASK if "mask" in args else schedule.LENGTHS if self.validity else schedule.NEITHER,
                CUTS in args,
                stamping,
                steps,
                batch,
                directions,
                first_reversed=int(self.desc.direction != "right2left"),
            )
            self.launches.launch(Recipe(schedule.schedule), (1, 1, 1), job)
        read = [name for name in self._packed if name in args and self.operation.multiplies_by(name)]
        plain = [(part, args[name]) for name in read for part in self._packed[name]]
        return [
            *(job for part, source in plain for job in part.packed_from(source)),
            *map(move, self._carries.values()),
        ]

    def segment(self, index: int) -> Steps:
        start = index * self.span
        return Steps(start, min(self.span, self.extent.steps - start) if index else self.span)

    def prepared(self, frame: GpuFrame) -> list[CopyJob]:
        """The copies that a frame needs once."""
        jobs = frame.cleared()
        for weights, ref in frame.program.vectors:
            given = self.args.get(weights.tensor)
            jobs.append(move(frame.plane(ref), given and given.through(weights)[:, :, None]))
        return jobs

    def initial_states(self, frame: GpuFrame, restarts: bool = True) -> list[CopyJob]:
        jobs = []
        attr = self.operation.attr
        for carry in frame.program.states:
            state = frame.state(carry)
            given = self.given_state(carry.source, carry.start, state)
            integers = state.type in precision.RANGES
            quantizes = integers and given is not None and given.type == F32
            conversion = (QUANTIZE if quantizes else AS_IS, *precision.data_qparams(attr))
            zero = precision.zero_state(self.desc, attr) if integers and not quantizes else 0.0
            job = self.tables.ranked(move(state, given, fill=zero, conversion=conversion), SOURCE)
            jobs.append(self._restarted(job, carry) if restarts else job)
        return jobs

    def final_states(self, frame: GpuFrame, after: int, restarts: bool = False) -> list[CopyJob]:
        jobs = []
        for carry in frame.program.states:
            state = frame.state(carry, after)
            if target := self.given_state(carry.target, carry.start, state):
                job = self.tables.ranked(move(target, state, conversion=self._decoding(carry.target)), TARGET)
                jobs.append(self._restarted(job, carry) if restarts else job)
        return jobs

    def given_state(self, name: str, start: int, like: Region) -> Region | None:
        """Some channels of an argument, as (L, D, N, units)."""
        if name not in self.args:
            return None
        whole = self.args[name] if self.operation.graph.stacks else self.args[name][None, None]
        return whole[:, :, :, start : start + like.shape[-1]]

    def inputs(self, frame: GpuFrame, steps: Steps, layer: int) -> list[CopyJob]:
        """The copies that bring a segment's inputs into the frame. ``layer`` is the one that runs first."""
        jobs = []
        stack = frame.program.stack
        for link in frame.program.inputs:
            if link.tensor == CUTS:
                continue
            buffer = frame.sequence(link.buffer, layer if stack and link.buffer == stack.input else 0, steps.length)
            given = self.args.get(link.tensor)
            for direction in range(self.extent.directions):
                source = given and self._channels(given, link, buffer.shape[-1], direction, steps)
                jobs.append(self.tables.ranked(self._masked(buffer[direction], source, link, direction, steps), SOURCE))
        return jobs

    def repeat(self, frame: GpuFrame, link: Link, steps: Steps, backward: bool) -> None:
        """List the launch for ``masked_output_repeat``, in the top layer's buffer of an output or its gradient."""
        if carry := self._carries.get((self._output_of.get(link.tensor, ""), link.start)):
            values = frame.sequence(link.buffer, self.extent.layers - 1, steps.length)
            job = rows.RepeatJob(self.tables.timeline(steps), values, carry, values.shape[-1])
            grid = (self.extent.batch, self.extent.directions, 1)
            self.launches.launch(Recipe(rows.repeat, (values.type, backward)), grid, job)

    def deliver(
        self,
        frame: GpuFrame,
        steps: Steps,
        layer: int,
        targets: Mapping[str, Region],
        sums: bool,
        others: list[CopyJob],
    ) -> None:
        """Copy a segment's outputs, along with ``others``. With ``sums``, both directions go to the same channels."""
        wanted = [link for link in frame.program.outputs if link.tensor in targets]
        for direction in range(self.extent.directions):
            for link in wanted:
                values, target = frame.sequence(link.buffer, layer, steps.length)[direction], targets[link.tensor]
                job = self._masked(
                    self._channels(target, link, values.shape[-1], direction, steps), values, link, direction, steps
                )
                job = self.tables.ranked(job, TARGET)
                conversion, scale, shift = self._decoding(target.buffer)
                adds = sums and (direction > 0 or self.segment_count > 1)
                others = [*others, job._replace(adds=adds, conversion=conversion, scale=scale, shift=shift)]
            if sums or direction == self.extent.directions - 1:
                self.launches.copy(*others)
                others = []

    def _channels(self, whole: Region, link: Link, width: int, direction: int, steps: Steps) -> Region:
        """A link's part of a (T, N, C) tensor, for those steps as the direction counts them."""
        halves = self.desc.direction == "bidirectional_concat" and link.tensor in self._output_of
        first = link.start + (direction * whole.shape[-1] // 2 if halves else 0)
        backwards = direction or self.desc.direction == "right2left"
        return whole[:: -1 if backwards else 1][steps.start : steps.stop, :, first : first + width]

    def _masked(self, dst: Region, src: Region | None, link: Link, direction: int, steps: Steps) -> CopyJob:
        """A copy that takes a real zero for each step that is not valid, or has no earlier output to repeat."""
        repeats = self.repeats and link.tensor in self._output_of
        least = (schedule.BETWEEN if repeats else schedule.VALID) if self.validity else 0
        is_narrow = link.tensor in self.operation.graph.narrow
        zero = precision.zero_state(self.desc, self.operation.attr) if is_narrow else 0.0
        return move(dst, src, levels=self.levels[direction, steps.start : steps.stop, :, None], least=least, fill=zero)

    def _restarted(self, job: CopyJob, carry: Carry) -> CopyJob:
        """The copy of a state, without the rows in which a reset precedes the first step."""
        if CUTS not in self.args or not self.operation.restarts(carry):
            return job
        return job._replace(levels=self._uncut[None, None, :, :, None], least=1)

    def _decoding(self, name: str, terms: int = 1) -> tuple[int, float, float]:
        """The conversion, scale and shift of a copy to an argument, whose values are sums of so many ``terms``."""
        operation = self.operation
        scale, shift = precision.data_qparams(self.operation.attr)
        decodes = operation.scheme == "static" and name in operation.graph.narrow and self.args[name].type == F32
        return DEQUANTIZE if decodes else AS_IS, scale, terms * shift


def _region_of(name: str, layout: MemoryDesc, dims: tuple[int, ...]) -> Region:
    """That of an argument, with these dims in place of any runtime ones."""
    if RUNTIME_DIM not in layout.dims:
        return Region.of(name, layout)
    data_type = type_of(layout)
    return Region(name, 0, data_type, dims, tuple(stride * data_type.itemsize for stride in strides_for(layout, dims)))
