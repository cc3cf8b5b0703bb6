"""Lays out a forward pass: its buffers, its tape, and the record that the time loop reads."""

from __future__ import annotations

import math
from typing import NamedTuple

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, byte_strides, packed, type_of, with_dims
from rnnl.descriptors.rnn_desc import RnnDesc, is_output
from rnnl.descriptors.tensors import MATRICES, Sizes, kind_of
from rnnl.engines import strips
from rnnl.engines.cells import Stage, constants_of
from rnnl.engines.contents import STAMP_BYTES
from rnnl.engines.cpu import records
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS, Isa
from rnnl.engines.cpu.partition import Machine, Partition, Work, divide_up, partition
from rnnl.engines.cpu.program import SCRATCHPAD, ZEROS, Arena, Copy, Place, Program
from rnnl.engines.cpu.records import BLOCK, F32, Job, Matrix, Tensor
from rnnl.engines.strips import Section, View, blocks, dense_strides

_GROUP_WEIGHT_BYTES = 64 << 10  # a small part of L2, so that walking the groups backwards finds most of it useful


class Problem(NamedTuple):
    """All that a plan knows before T and N."""

    desc: RnnDesc
    attr: Attributes
    layouts: dict[str, MemoryDesc]
    stages: tuple[Stage, ...]
    isa: Isa
    machine: Machine


class Kernels(NamedTuple):
    """Addresses of compiled code. A job that is only measured has none."""

    loop: int = 0
    transfer: int = 0
    tiles: int = 0
    move: int = 0
    forward_cells: tuple[int, ...] = (0, 0)
    backward_cells: tuple[int, ...] = (0, 0)


def pitch(floats: int) -> int:
    """A row stride of an odd number of cache lines, so that consecutive rows fall into different sets."""
    return (blocks(floats) | 1) * BLOCK


def interval_of(problem: Problem) -> int:
    return 0 if problem.desc.prop_kind == "forward_inference" else problem.attr.checkpoint_interval


def tape_floats(problem: Problem, sizes: Sizes) -> int:
    return sizes.state + sum(stage.taped_planes * stage.units(sizes) for stage in problem.stages)


def checkpoint_floats(problem: Problem, sizes: Sizes) -> int:
    return sizes.state + sizes.hidden * (problem.desc.cell_kind == "lstm")


def workspace_size(problem: Problem, sizes: Sizes) -> int:
    """The stamp, then the tape as (L, D, T, N, ·), or the states at each checkpoint as (checkpoints, L, D, N, ·)."""
    if interval := interval_of(problem):
        floats = max(0, divide_up(sizes.steps, interval) - 1) * checkpoint_floats(problem, sizes)
    else:
        floats = sizes.steps * tape_floats(problem, sizes)
    return STAMP_BYTES + sizes.layers * sizes.directions * sizes.batch * floats * F32


class ForwardJob:
    """Builds the program of a forward pass. The backward one adds to it."""

    def __init__(self, problem: Problem, sizes: Sizes, kernels: Kernels) -> None:
        self.problem, self.sizes, self.kernels = problem, sizes, kernels
        work = Work(sizes, len(problem.stages), problem.desc.prop_kind == "backward", interval_of(problem))
        self.partition: Partition = partition(work, problem.machine)
        self.slots = self.partition.rows * self.partition.chunk
        self.program, self.team = Program(), Arena()
        self.before: list[Copy] = []
        self.after: list[Copy] = []
        self.weights = {name: self._packed(name) for name in MATRICES if name in problem.layouts}
        root, self.job = self.new_records()
        self._describe()
        self.fill()

        program, threads = self.program, problem.machine.threads
        self.job.by_team = self.team.take_pages(0)
        self.teams = Place(SCRATCHPAD, program.scratch.take_pages(self.partition.spread.teams * self.job.by_team))
        program.link(self.job, "scratch", self.teams)
        self.collect()
        program.transfer(kernels.transfer, kernels.move, self.before, threads)
        self._launch = program.launch(kernels.loop, root, self.partition.spread)
        program.transfer(kernels.transfer, kernels.move, self.after, threads)
        self.set_longest(sizes.steps if sizes.batch else 0)

    def set_longest(self, steps: int) -> None:
        """Run only as many chunks as the longest row needs."""
        chunks = self.job.schedule.chunks = max(1, divide_up(steps, self.partition.chunk))
        self._launch.phases = self.partition.sweeps * self.phases(chunks)

    def new_records(self) -> tuple[records.Record, Job]:
        job = Job()
        return job, job

    def phases(self, chunks: int) -> int:
        """Of one sweep."""
        return chunks * (1 + self.sizes.layers * self.partition.chunk * len(self.problem.stages)) + 1

    def fill(self) -> None:
        job = self.job
        self.fill_steps()
        self.tensor(job.dst_iter, "dst_iter")
        self.tensor(job.dst_iter_c, "dst_iter_c")
        self.tensor(job.dst_layer, "dst_layer")
        if self.problem.desc.direction == "bidirectional_sum":
            self.summand(job.dst_layer_reverse, "dst_layer")
        else:
            self.tensor(job.dst_layer_reverse, "dst_layer")

    def collect(self) -> None:
        """Add the copies that read the teams' buffers at the end."""

    def fill_steps(self) -> None:
        """What running the steps forward takes."""
        job, s, rows, take = self.job, self.sizes, self.partition.rows, self.team.take
        job.y = take(s.layers * self.slots * job.pitch)
        job.h, job.c = take(s.layers * rows * job.pitch), take(s.layers * rows * job.pitch)
        job.middle = take(rows * job.pitch * (job.stages - 1))
        job.zh = take(blocks(max(s.hidden, s.state)) * s.gates * rows * BLOCK)
        for stage, record, cell in zip(self.problem.stages, self.stage_records(), self.kernels.forward_cells):
            record.cell = cell
            self.matrix(record.input, "weights_layer", Section(stage.input_gates, False))
            self.matrix(record.recurrent, stage.matrix, Section(stage.recurrent_gates, False))
            record.group = self.group(record.recurrent)
            record.zx_row = pitch(blocks(record.units) * strips.WIDTH * record.input.gates)
            record.zx = take(self.slots * record.zx_row)

    def stage_records(self) -> tuple[records.Stage, records.Stage]:
        return self.job.first_stage, self.job.second_stage

    def group(self, matrix: Matrix) -> int:
        """Few enough blocks that their results are still in L1 for the cell, yet enough for the widest tile."""
        rows, caches = self.partition.rows, self.problem.machine.caches
        granule = MAX_TILE_STRIPS // math.gcd(MAX_TILE_STRIPS, matrix.gates)
        most_strips = min(_GROUP_WEIGHT_BYTES // matrix.by_strip, caches.l1 // 2 // (rows * BLOCK))
        if rows * matrix.depth * F32 > caches.l2 // 2:  # the operand comes in slices, each to be used many times
            most_strips = 8 * MAX_TILE_STRIPS
        return max(1, most_strips // (granule * matrix.gates)) * granule

    def layout(self, name: str) -> MemoryDesc:
        layout = self.problem.layouts[name]
        return with_dims(layout, self.sizes.dims(name)) if RUNTIME_DIM in layout.dims else layout

    def view(self, name: str) -> View:
        layout = self.layout(name)
        return View(0, layout.dims, byte_strides(layout))

    def tensor(self, record: Tensor, name: str) -> None:
        record.move, record.by_channel = self.kernels.move, F32
        if name not in self.problem.layouts:
            if not is_output(self.problem.desc, name) and name != "attention":
                self.program.link(record, "address", Place(ZEROS))
            return
        strides = self.view(name).strides
        record.by_outer, record.by_row, record.by_channel = strides[0], strides[-2], strides[-1]
        if kind_of(name).axes[1] == "directions":
            record.by_direction = strides[1]
        elif name.endswith("dst_layer") and self.problem.desc.direction == "bidirectional_concat":
            record.by_direction = self.sizes.state * strides[-1]
        self.program.link(record, "address", Place(name))

    def summand(self, record: Tensor, name: str) -> None:
        """The second direction's part of an output goes to the scratchpad, and is added to the first's at the end."""
        view = self.view(name)
        strides = dense_strides(view.shape, F32)
        place = Place(SCRATCHPAD, self.program.scratch.take(math.prod(view.shape) * F32))
        record.move, (record.by_outer, record.by_row, record.by_channel) = self.kernels.move, strides
        self.program.link(record, "address", place)
        self.after.append(Copy(Place(name), view, place, View(0, view.shape, strides), adds=True))

    def matrix(self, record: Matrix, name: str, section: Section) -> None:
        if section.gates:
            place, views = self.weights[name]
            offset, shape, strides = views[section]
            record.by_layer, record.by_direction = strides[:2]
            if section.transposed:  # the gates lie one after another within a strip
                record.by_strip, record.gates, record.depth = strides[2], 1, shape[3] * shape[4]
            else:
                record.by_strip, record.gates, record.depth = strides[3], shape[3], shape[4]
            self.program.link(record, "address", place.shifted(offset))

    def _packed(self, name: str) -> tuple[Place, dict[Section, View]]:
        """Plain weights may change between calls, so each call packs them into the scratchpad."""
        layout = self.problem.layouts[name]
        if layout.format_kind == "rnn_packed":
            return Place(name), strips.strips_of(layout).views(layout.dims)
        target = packed(
            layout, strips.strips_for(self.problem.desc, self.problem.attr, name, strips.Weave(type_of(layout)))
        )
        place = Place(SCRATCHPAD, self.program.scratch.take(target.size))
        for here, there in strips.pieces(target, byte_strides(layout)):
            zeros = View(0, here.shape, (0, 0, 0, 0, 0, F32, 0))
            self.before.append(Copy(place, here, Place(name if there else ZEROS), there or zeros))
        return place, strips.strips_of(target).views(layout.dims)

    def _describe(self) -> None:
        """What both passes need."""
        job, s, (desc, attr, layouts, stages, isa, machine) = self.job, self.sizes, self.problem
        job.steps, job.batch, job.layers = s.steps, s.batch, s.layers
        job.input, job.initial, job.hidden, job.state = s.input, s.initial, s.hidden, s.state
        job.reversed, job.repeats = desc.direction == "right2left", "masked_output_repeat" in desc.flags
        for name, value in constants_of(desc, attr)._asdict().items():
            setattr(job, name, value)
        job.has_c = desc.cell_kind == "lstm"
        job.bias_rows, job.peephole_rows = s.bias_rows, 3 * ("weights_peephole" in layouts)
        job.lanes, job.rows, _, job.chunk, spread = self.partition
        job.parts, job.tasks, job.stages = spread.parts, spread.shares * spread.parts, len(stages)
        # L2 holds the left operand in one half, and the current strips and the next in a quarter.
        max_depth = max(64, machine.caches.l2 // 8 // (isa.tile_strips(isa.tile_rows) * BLOCK))
        job.tiles = records.Tiles(self.kernels.tiles, isa.tile_rows, max_depth, machine.caches.l2 // 2)
        job.copy = self.kernels.move
        self.program.link(job, "zeros", Place(ZEROS))
        for name in ("src_layer", "src_iter", "src_iter_c", "attention", "bias"):
            self.tensor(getattr(job, name), name)
        self.tensor(job.peephole, "weights_peephole")

        job.pitch, job.x_pitch = pitch(max(s.initial, s.hidden, s.state)), pitch(s.input)
        job.x, job.attention_column = self.team.take(self.slots * job.x_pitch), self.team.take(self.slots * F32)
        job.parameters = self.team.take((job.bias_rows + job.peephole_rows) * job.pitch)
        job.tape.by_plane = s.hidden * F32
        for stage, record in zip(stages, self.stage_records()):
            record.units = stage.units(s)
            record.tape = job.tape.h
            job.tape.h += stage.taped_planes * record.units * F32
        if desc.prop_kind != "forward_inference":
            self._describe_workspace()

    def _describe_workspace(self) -> None:
        job, tape, s, body = self.job, self.job.tape, self.sizes, Place("workspace", STAMP_BYTES)
        floats = tape_floats(self.problem, s)
        if not interval_of(self.problem):
            shape = (s.layers, s.directions, s.steps, s.batch, floats)
            tape.by_layer, tape.by_direction, tape.by_step, tape.by_row, _ = dense_strides(shape, F32)
            self.program.link(tape, "address", body)
            return
        shape = (1, s.layers, s.directions, s.batch, checkpoint_floats(self.problem, s))
        job.by_checkpoint, *strides = dense_strides(shape, F32)
        for record, offset in ((job.saved_h, 0), (job.saved_c, s.state * F32)):
            record.move, (record.by_outer, record.by_direction, record.by_row, record.by_channel) = job.copy, strides
            self.program.link(record, "address", body.shifted(offset - job.by_checkpoint))  # chunk 0 needs none
        if self.problem.desc.prop_kind == "backward":
            tape.by_layer, tape.by_step, tape.by_row, _ = dense_strides((s.layers, job.chunk, job.rows, floats), F32)
            tape.local, tape.address = True, self.team.take(s.layers * tape.by_layer)
