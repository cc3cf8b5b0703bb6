"""Lays out a forward pass: its buffers, its tape, and the record that the time loop reads."""

from __future__ import annotations

import math
import sys

from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, byte_strides, with_dims
from rnnl.descriptors.rnn_desc import is_output
from rnnl.descriptors.tensors import VALIDITY, Sizes, kind_of
from rnnl.engines.cells import constants_of
from rnnl.engines.cpu import packing, records
from rnnl.engines.cpu.dots import AMX_FEWEST_ROWS, ROW_HEADER, Dot
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.partition import Partition, Work, divide_up, partition
from rnnl.engines.cpu.problem import Problem
from rnnl.engines.cpu.program import FILLER, PAGE, SCRATCHPAD, ZEROS, Arena, Copy, Place, Program
from rnnl.engines.cpu.records import BLOCK, F32, Job, Matrix, Plain, Quantizer, Tensor
from rnnl.engines.runtime import precision, strips
from rnnl.engines.runtime.contents import STAMP_BYTES
from rnnl.engines.runtime.strips import Section, View, blocks, dense_strides, round_up, with_gate_axis

_PLAIN_BYTES = 64 << 10  # of weights that are packed on the way: a small part of L2


def pitch(count: int, size: int = F32) -> int:
    """A row stride of an odd number of cache lines, so that consecutive rows fall into different sets."""
    return (divide_up(count * size, BLOCK) | 1) * BLOCK


class ForwardJob:
    """Builds the program of a forward pass. The backward one adds to it."""

    def __init__(self, problem: Problem, sizes: Sizes, kernels: Kernels) -> None:
        self.problem, self.sizes, self.kernels = problem, sizes, kernels
        dot, backward = problem.dots["weights_iter"], problem.desc.prop_kind == "backward"
        # Without steps, rows matter only if their states are to be handed on.
        self._batch = sizes.batch if sizes.steps or problem.layouts.keys() & {"dst_iter", "diff_src_iter"} else 0
        work = Work(
            sizes._replace(batch=self._batch),
            len(problem.stages),
            backward,
            problem.interval,
            dot.weave.stored.itemsize,
            dot.speed,
        )
        self.partition: Partition = partition(work, problem.machine)
        self.slots = self.partition.rows * self.partition.chunk
        self.program, self.team, self.private = Program(), Arena(), Arena()
        limits = precision.RANGES.get(problem.stages[0].state_type)
        self._quantizer = Quantizer(*precision.data_qparams(problem.attr), *limits) if limits else None
        self.plain_integers: dict[str, int] = {}  # s8 matrices that the caller is to pack, and where in the scratchpad
        self.before: list[Copy] = []
        self.after: list[Copy] = []
        self.weights = {name: self._packed(name) for name in problem.packed if not self._is_read_once(name)}
        root, self.job = self.new_records()
        self._describe()
        self.fill()

        program, threads = self.program, problem.machine.threads
        self.job.by_team = self.team.take_pages(0)
        self.teams = Place(SCRATCHPAD, program.scratch.take_pages(self.partition.spread.teams * self.job.by_team))
        program.link(self.job, "scratch", self.teams)
        self.job.by_thread = self.private.take_pages(0)
        private = program.scratch.take_pages(self.partition.spread.threads * self.job.by_thread)
        program.link(self.job, "private", Place(SCRATCHPAD, private))
        self.collect()
        program.transfer(kernels, self.before, threads)
        self._launch = program.launch(kernels.loop("backward" if backward else "forward"), root, self.partition.spread)
        if problem.isa.amx:
            matrix_unit = kernels.matrix_unit(problem.isa)  # even if unused, so that no other T or N compiles it
            if backward or self.slots >= AMX_FEWEST_ROWS:
                self._launch.start, self._launch.finish = matrix_unit
        program.transfer(kernels, self.after, threads)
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
        job.x_in_place = self._x_is_an_operand()
        self.tensor(job.dst_iter, "dst_iter")
        self.tensor(job.dst_iter_c, "dst_iter_c")
        self.tensor(job.dst_layer, "dst_layer")
        if self.problem.desc.direction == "bidirectional_sum":
            self.summand(job.dst_layer, job.dst_layer_reverse, "dst_layer")
        else:
            self.tensor(job.dst_layer_reverse, "dst_layer")

    def _x_is_an_operand(self) -> bool:
        """Whether src_layer has the slots of each chunk evenly spaced, and as the tiles take them."""
        job, problem, dot = self.job, self.problem, self.problem.dots["weights_layer"]
        x, forwards = job.src_layer, problem.desc.direction == "left2right"
        steps_adjoin = forwards and job.rows == job.batch and x.by_outer == job.rows * x.by_row
        return (
            (job.rows == 1 or job.chunk == 1 or steps_adjoin)
            and not problem.layouts.keys() & VALIDITY
            and (self.side("src_layer"), x.by_channel) == (dot.operand, dot.operand_size)
            and problem.held == dot.operand
            and job.input % dot.weave.group == 0
            and not dot.isa.amx
        )

    def collect(self) -> None:
        """Add the copies that read the teams' buffers at the end."""

    def fill_steps(self) -> None:
        """What running the steps forward takes."""
        job, s, rows, take = self.job, self.sizes, self.partition.rows, self.team.take
        job.y = take(s.layers * self.slots * job.state_pitch)
        job.h, job.c = take(s.layers * rows * job.state_pitch), take(s.layers * rows * job.pitch)
        job.middle = take(rows * job.state_pitch * (job.stages - 1))
        taped, shares = bool(job.tape.rows), self.partition.spread.shares
        for index, (stage, record) in enumerate(zip(self.problem.stages, self.stage_records())):
            record.cell = self.kernels.forward_cell(self.problem.stages, index, taped, self.problem.held)
            self.matrix(record.input, "weights_layer", Section(stage.input_gates, False), self.slots)
            self.matrix(record.recurrent, stage.matrix, Section(stage.recurrent_gates, False), rows)
            record.group = self.group(record.recurrent)
            record.zh = self.private.take(
                min(record.group, blocks(record.units)) * record.recurrent.gates * rows * BLOCK
            )
            # Were shares side by side in a row, each core's prefetcher would keep taking the next one's lines.
            own_blocks = divide_up(blocks(record.units), shares)
            record.zx_row = pitch(own_blocks * strips.WIDTH * record.input.gates)
            record.zx_by_share = self.slots * record.zx_row + PAGE
            record.zx = take(shares * (record.zx_by_share + record.zx_row))
        # AMX reads whole registers of rows, past the last of a buffer.
        take((self.problem.dots["weights_iter"].row_multiple - 1) * max(job.state_pitch, job.x_pitch))

    def stage_records(self) -> tuple[records.Stage, records.Stage]:
        return self.job.first_stage, self.job.second_stage

    def group(self, matrix: Matrix, most_bytes: int = sys.maxsize) -> int:
        """Few enough blocks that their results are still in L1 for the cell, yet enough for the widest tile."""
        rows, caches = self.partition.rows, self.problem.machine.caches
        granule = MAX_TILE_STRIPS // math.gcd(MAX_TILE_STRIPS, matrix.gates)
        most_strips = min(most_bytes // matrix.by_strip, caches.l1 // 2 // (rows * BLOCK))
        if rows * matrix.depth * F32 > caches.l2 // 2:  # the operand comes in slices, each to be used many times
            most_strips = 8 * MAX_TILE_STRIPS
        return max(1, most_strips // (granule * matrix.gates)) * granule

    def layout(self, name: str) -> MemoryDesc:
        layout = self.problem.layouts[name]
        return with_dims(layout, self.sizes.dims(name)) if RUNTIME_DIM in layout.dims else layout

    def view(self, name: str) -> View:
        layout = self.layout(name)
        return View(0, layout.dims, byte_strides(layout))

    def side(self, name: str) -> str:
        """A tensor's type, as a move knows it. An absent one is zeros of f32."""
        data_type = self.problem.layouts[name].data_type if name in self.problem.layouts else "f32"
        return "real" if self._quantizer and name in precision.STATES and data_type == "f32" else str(data_type)

    def tensor(self, record: Tensor, name: str) -> None:
        side, output = self.side(name), is_output(self.problem.desc, name)
        held, record.held_size = (
            (self.problem.held, self.problem.held_size) if name in precision.STATES else ("f32", F32)
        )
        record.move = self.kernels.move(side, held) if output else self.kernels.move(held, side)
        record.quantizer, record.by_channel = self._quantizer or Quantizer(), F32
        if name not in self.problem.layouts:
            if not output and name != "attention":
                self.program.link(record, "address", Place(ZEROS))
            return
        strides = self.view(name).strides
        record.by_outer, record.by_row, record.by_channel = strides[0], strides[-2], strides[-1]
        if kind_of(name).axes[1] == "directions":
            record.by_direction = strides[1]
        elif name.endswith("dst_layer") and self.problem.desc.direction == "bidirectional_concat":
            record.by_direction = self.sizes.state * strides[-1]
        self.program.link(record, "address", Place(name))

    def summand(self, first: Tensor, second: Tensor, name: str) -> None:
        """The second direction's part of an output goes to the scratchpad, and is added to the first's at the end."""
        view, side = self.view(name), self.side(name)
        strides = dense_strides(view.shape, F32)
        place = Place(SCRATCHPAD, self.program.scratch.take(math.prod(view.shape) * F32))
        second.move, second.held_size = self.kernels.move(src=self.problem.held), first.held_size
        second.by_outer, second.by_row, second.by_channel = strides
        self.program.link(second, "address", place)
        if side == "real":  # the integers are summed, and their shifts with them
            first.move = second.move
            first.quantizer.shift *= 2
        parts = View(0, view.shape, strides)
        self.after.append(
            Copy(Place(name), view, place, parts, self.kernels.move(side), True, quantizer=first.quantizer)
        )

    def matrix(self, record: Matrix, name: str, section: Section, rows: int) -> None:
        """``rows`` is the most that its left operand has."""
        if section.gates:
            layout = self.problem.packed[name]
            offset, shape, strides = strips.strips_of(layout).views(layout.dims)[section]
            record.by_layer, record.by_direction = strides[:2]
            if section.transposed:  # the gates lie one after another within a strip
                record.by_strip, record.gates, record.depth = strides[2], 1, shape[3] * shape[4] * shape[6]
            else:
                record.by_strip, record.gates, record.depth = strides[3], shape[3], layout.dims[2]
            if name in self.weights:
                self.program.link(record, "address", self.weights[name].shifted(offset))
            else:
                self._read_plain(record, name, section)
            self.tiles(record, self.problem.dots[name], rows)

    def tiles(self, record: Matrix, dot: Dot, rows: int) -> None:
        # L2 holds the left operand in one half, and the current strips and the next in a quarter.
        l2, size = self.problem.machine.caches.l2, dot.weave.stored.itemsize
        max_depth = max(64, l2 // 8 // (dot.strips(dot.max_rows) * strips.WIDTH * size))
        if dot.weave.stored == "s8":  # in one slice, so that the sums stay exact
            max_depth = precision.MAX_INT8_DEPTH
        table = self.kernels.tile_table(dot)
        record.tiles = records.Tiles(
            table, dot.max_rows, dot.lone_rows, dot.row_multiple, max_depth, l2 // 2, dot.operand_size, size
        )
        if self._quantizer:
            # The whole part of the shift comes off the exact sums, and only its fraction off the rounded ones.
            shift, tiles = self._quantizer.shift, record.tiles
            whole = round(min(max(shift, self._quantizer.low), self._quantizer.high))
            tiles.centre, tiles.offset, tiles.scale = whole + self.problem.lift, whole - shift, self.job.inverse_scale
        if dot.operand != "f32" and self.problem.held == "f32":
            record.convert = self.kernels.convert(dot)
            record.operand_pitch = dot.operand_pitch(record.depth)
            record.operand = self.private.take(round_up(rows, dot.row_multiple) * record.operand_pitch) + ROW_HEADER

    def _is_read_once(self, name: str) -> bool:
        """Then to pack the whole of a plain matrix first would only send it through memory twice more."""
        layout, split = self.problem.layouts[name], self.partition
        if not layout.strides or self.problem.dots[name].weave.stored != "f32":
            return False
        self.kernels.loop("transfer")  # so that no other T or N has anything to compile
        steps_at_once = split.chunk if name == "weights_layer" else 1
        return self.sizes.steps <= steps_at_once and split.lanes * split.sweeps == 1

    def _read_plain(self, record: Matrix, name: str, section: Section) -> None:
        _, dims, strides = self.view(name)
        _, _, inputs, _, units = with_gate_axis(dims, 1)
        record.by_layer, record.by_direction, by_input, by_gate, by_unit = with_gate_axis(strides, 0)
        group, gates = self.group(record, _PLAIN_BYTES), len(section.gates)
        buffer = self.private.take(group * record.gates * record.by_strip)
        if section.transposed:
            record.plain = Plain(group, buffer, gates, units, record.depth // gates, inputs, by_gate, by_unit, by_input)
        else:
            record.plain = Plain(group, buffer, gates, inputs, inputs, units, by_gate, by_input, by_unit)
        self.program.link(record, "address", Place(name, section.gates[0] * by_gate))

    def _packed(self, name: str) -> Place:
        layout, target = self.problem.layouts[name], self.problem.packed[name]
        if layout == target:
            return Place(name)
        place = Place(SCRATCHPAD, self.program.scratch.take(target.size))
        if layout.data_type == "s8":
            self.plain_integers[name] = place.offset
        else:
            self.before += packing.copies(self.kernels, layout, Place(name), target, place)
        return place

    def _describe(self) -> None:
        """What both passes need."""
        job, s, (desc, attr, layouts, _, _, stages, *_) = self.job, self.sizes, self.problem
        job.steps, job.batch, job.layers = s.steps, self._batch, s.layers
        job.input, job.initial, job.hidden, job.state = s.input, s.initial, s.hidden, s.state
        job.reversed, job.repeats = desc.direction == "right2left", "masked_output_repeat" in desc.flags
        for name, value in constants_of(desc, attr)._asdict().items():
            setattr(job, name, value)
        job.has_c = desc.cell_kind == "lstm"
        job.bias_rows, job.peephole_rows = s.bias_rows, 3 * ("weights_peephole" in layouts)
        job.lanes, job.rows, _, job.chunk, spread = self.partition
        job.parts, job.tasks, job.stages = spread.parts, spread.shares * spread.parts, len(stages)
        job.copy, job.copy_states = self.kernels.move(), self.kernels.move(self.problem.held, self.problem.held)
        self.program.link(job, "filler", Place(FILLER))
        self.program.link(job, "zeros", Place(ZEROS))
        for name in ("src_layer", "src_iter", "src_iter_c", "attention", "bias"):
            self.tensor(getattr(job, name), name)
        self.tensor(job.peephole, "weights_peephole")

        units, job.state_size = max(s.initial, s.hidden, s.state), self.problem.held_size
        job.pitch, job.state_pitch, job.x_pitch = (
            pitch(units),
            pitch(units, job.state_size),
            pitch(s.input, job.state_size),
        )
        job.x, job.attention_column = self.team.take(self.slots * job.x_pitch), self.team.take(self.slots * F32)
        job.parameters = self.team.take((job.bias_rows + job.peephole_rows) * job.pitch)
        if desc.prop_kind != "forward_inference":
            self._describe_workspace()
        for stage, record in zip(stages, self.stage_records()):
            record.units = stage.units(s)
            record.tape, record.tape_by_block = job.tape.h, job.tape.rows * stage.taped_planes * BLOCK
            job.tape.h += job.tape.rows * stage.taped_planes * record.units * F32

    def _describe_workspace(self) -> None:
        job, tape, s, body = self.job, self.job.tape, self.sizes, Place("workspace", STAMP_BYTES)
        floats = self.problem.tape_floats(s)
        if not self.problem.interval:
            tape.rows = max(1, s.batch)
            shape: tuple[int, ...] = (s.layers, s.directions, s.steps, s.batch * floats)
            tape.by_layer, tape.by_direction, tape.by_step, _ = dense_strides(shape, F32)
            self.program.link(tape, "address", body)
            return
        shape = (1, s.layers, s.directions, s.batch, self.problem.checkpoint_floats(s))
        job.by_checkpoint, *strides = dense_strides(shape, F32)
        for record, offset in ((job.saved_h, 0), (job.saved_c, s.state * F32)):
            record.move, record.held_size = job.copy, F32
            record.by_outer, record.by_direction, record.by_row, record.by_channel = strides
            self.program.link(record, "address", body.shifted(offset - job.by_checkpoint))  # chunk 0 needs none
        job.saved_h.move, job.saved_h.held_size = self.kernels.move(src=self.problem.held), job.state_size
        if self.problem.desc.prop_kind == "backward":
            tape.by_layer, tape.by_step, _ = dense_strides((s.layers, job.chunk, job.rows * floats), F32)
            tape.rows, tape.local, tape.address = job.rows, True, self.team.take(s.layers * tape.by_layer)
