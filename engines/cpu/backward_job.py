"""Lays out a backward pass: its buffers, and where the gradients of the weights are summed."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.descriptors.enums import DataType
from rnnl.engines.cpu import records
from rnnl.engines.cpu.dots import dot_for
from rnnl.engines.cpu.forward_job import ForwardJob, pitch
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.program import SCRATCHPAD, Copy, Place
from rnnl.engines.cpu.records import BLOCK, F32, Gradients, Job, Matrix
from rnnl.engines.runtime.strips import WIDTH, Section, View, blocks, dense_strides, round_up, with_gate_axis

_TENSORS = ("src_layer", "src_iter", "src_iter_c", "attention", "dst_layer", "dst_iter", "dst_iter_c")


class _Target(NamedTuple):
    place: Place
    strides: tuple[int, ...]
    adds: bool


class BackwardJob(ForwardJob):
    def new_records(self) -> tuple[records.Record, Job]:
        self._back = records.BackwardJob()
        self._accumulates = "diff_weights_overwrite" not in self.problem.desc.flags
        return self._back, self._back.forward

    def phases(self, chunks: int) -> int:
        layers, step_phases = self.sizes.layers, self.partition.chunk * len(self.problem.stages)
        return chunks * (self.job.tape.local * (1 + layers * step_phases) + layers * (step_phases + 3))

    def fill(self) -> None:
        back, job, s, slots, take = self._back, self.job, self.sizes, self.slots, self.team.take
        if job.tape.local:
            self.fill_steps()
        for name in _TENSORS:
            self.tensor(getattr(back, f"diff_{name}"), f"diff_{name}")
        if s.directions == 2:
            self.summand(back.diff_src_layer, back.diff_src_layer_reverse, "diff_src_layer")
        back.mixes_h = any(stage.reads_h for stage in self.problem.stages)

        middles = job.stages - 1
        back.dx, back.dy, back.h_before = take(slots * job.x_pitch), take(slots * job.pitch), take(slots * job.pitch)
        back.dh, back.dc = take(s.layers * job.rows * job.pitch), take(s.layers * job.rows * job.pitch)
        back.middle, back.dmiddle = take(middles * slots * job.pitch), take(middles * job.rows * job.pitch)
        back.dparameters = take(s.layers * (job.bias_rows + job.peephole_rows) * job.pitch)
        back.dattention = take(slots * job.pitch * ("attention" in self.problem.layouts))
        back.transposed_pitch = pitch(slots)
        by_block = WIDTH * back.transposed_pitch
        back.x_transposed, back.h_transposed = take(blocks(s.input) * by_block), take(blocks(s.initial) * by_block)
        back.middle_transposed = take(middles * blocks(s.hidden) * by_block)

        targets = {name: self._targets(f"diff_{name}") for name in self.problem.packed}
        # Where the hardware multiplies no faster in a narrow type, dz might as well keep its precision.
        dot = self.problem.dots["weights_iter"]
        dot = dot if dot.operand == "bf16" else dot_for(self.problem.isa, DataType.f32)
        back.pack_dz = self.kernels.move("pairs" if dot.operand == "bf16" else "f32")
        back.dz_blocks = round_up(
            self.problem.machine.caches.l2 // 4 // (slots * BLOCK) or 1,
            MAX_TILE_STRIPS,
        )
        # Threads that write whole rows of a gradient keep out of each other's prefetches, but each packs all of dz.
        # That pays if there is little to pack, or each has many rows to use it for.
        back.splits_inputs = (s.input + s.initial) // job.tasks >= min(2 * slots, 128 * dot.speed)
        back.dz_multiple = dot.weave.depth_multiple
        for index, (stage, record) in enumerate(zip(self.problem.stages, (back.first_stage, back.second_stage))):
            record.cell = self.kernels.backward_cell(self.problem.stages, index)
            record.gates, record.units = len(stage.recurrent_gates), stage.units(s)
            self.matrix(record.input, "weights_layer", Section(stage.input_gates, True), slots)
            self.matrix(record.recurrent, stage.matrix, Section(stage.recurrent_gates, True), job.rows)
            record.dz_gate = blocks(stage.units(s)) * BLOCK
            record.dz_row = pitch(record.gates * record.dz_gate // F32)
            record.dz = record.dz_recurrent = take(slots * record.dz_row)
            if stage.input_gates_differ:
                record.dz_recurrent = take(slots * record.dz_row)
            dz = Matrix(
                self.private.take(min(back.dz_blocks, blocks(record.gates * record.units)) * by_block),
                by_strip=by_block,
                depth=slots,
            )
            for gradients, name, gates in (
                (record.diff_input, "weights_layer", stage.input_gates),
                (record.diff_recurrent, stage.matrix, stage.recurrent_gates),
            ):
                gradients.dz = dz
                self.tiles(gradients.dz, dot, s.dims(name)[2])
                # Here it is dz that stays in the cache, and the gradient is written row by row, as prefetchers like.
                gradients.dz.tiles.cached_bytes = 1
                self._gradients(gradients, *targets[name], gates)
        # A stage's pullback follows the product of the stage that reads its output.
        back.first_stage.group = self.group((back.second_stage if middles else back.first_stage).recurrent)
        back.second_stage.group = self.group(back.first_stage.recurrent)

    def collect(self) -> None:
        job = self.job
        strides = ((job.bias_rows + job.peephole_rows) * job.pitch, job.lanes * job.by_team, job.pitch, F32)
        for name, row in (("diff_bias", 0), ("diff_weights_peephole", job.bias_rows)):
            if name in self.problem.layouts:
                view = self.view(name)
                sums = View(self._back.dparameters + row * job.pitch, view.shape, strides)
                move = self.kernels.move(self.side(name))
                self.after.append(
                    Copy(Place(name), view, self.teams, sums, move, self._accumulates, job.lanes, job.by_team)
                )

    def _targets(self, name: str) -> tuple[_Target, _Target, int]:
        """Where the first lane and the second sum a matrix's gradient, and the distance on to the next."""
        _, dims, strides = self.view(name)
        shape, strides = with_gate_axis(dims, 1), with_gate_axis(strides, 0)
        by_gate = shape[-1] * F32
        dense = strides[-1] == F32 and (shape[3] == 1 or strides[-2] == by_gate)
        direct = self.side(name) == "f32" and dense and shape[-1] >= WIDTH
        by_lane, *outer = dense_strides((1, *shape[:3]), pitch(shape[3] * shape[4] + WIDTH))
        copies, ours = self.job.lanes - direct, (*outer, by_gate, F32)
        place = Place(SCRATCHPAD, self.program.scratch.take(copies * by_lane))
        move, adds = self.kernels.move(self.side(name)), direct or self._accumulates
        self.after.append(
            Copy(Place(name), View(0, shape, strides), place, View(0, shape, ours), move, adds, copies, by_lane)
        )
        if direct:
            return _Target(Place(name), strides, self._accumulates), _Target(place, ours, False), by_lane
        return _Target(place, ours, False), _Target(place.shifted(by_lane), ours, False), by_lane

    def _gradients(
        self, record: Gradients, first: _Target, second: _Target, by_lane: int, gates: tuple[int, ...]
    ) -> None:
        record.by_lane = by_lane
        for part, (place, strides, adds) in ((record.first, first), (record.others, second)):
            part.by_layer, part.by_direction, part.by_input, by_gate, _ = strides
            part.adds = adds
            self.program.link(part, "address", place.shifted(min(gates, default=0) * by_gate))
