"""Lays out a backward pass: its buffers, and where the gradients of the weights are summed."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.engines.cpu import records
from rnnl.engines.cpu.forward_job import ForwardJob, pitch
from rnnl.engines.cpu.program import SCRATCHPAD, Copy, Place
from rnnl.engines.cpu.records import BLOCK, F32, Gradients, Job
from rnnl.engines.strips import WIDTH, Section, View, blocks, dense_strides, with_gate_axis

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
            self.summand(back.diff_src_layer_reverse, "diff_src_layer")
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

        targets = {name: self._targets(f"diff_{name}") for name in self.weights}
        for stage, record, forward, cell in zip(
            self.problem.stages,
            (back.first_stage, back.second_stage),
            self.stage_records(),
            self.kernels.backward_cells,
        ):
            record.cell, record.gates = cell, len(stage.recurrent_gates)
            self.matrix(record.input, "weights_layer", Section(stage.input_gates, True))
            self.matrix(record.recurrent, stage.matrix, Section(stage.recurrent_gates, True))
            self._gradients(record.diff_input, *targets["weights_layer"], stage.input_gates)
            self._gradients(record.diff_recurrent, *targets[stage.matrix], stage.recurrent_gates)
            record.dz_row = pitch(record.gates * blocks(forward.units) * WIDTH)
            record.dz = record.dz_recurrent = take(slots * record.dz_row)
            if stage.input_gates_differ:
                record.dz_recurrent = take(slots * record.dz_row)
            record.dz_strips = take(blocks(forward.units) * by_block)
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
                self.after.append(Copy(Place(name), view, self.teams, sums, self._accumulates, job.lanes, job.by_team))

    def _targets(self, name: str) -> tuple[_Target, _Target, int]:
        """Where the first lane and the second sum a matrix's gradient, and the distance on to the next."""
        _, dims, strides = self.view(name)
        shape, strides = with_gate_axis(dims, 1), with_gate_axis(strides, 0)
        direct = strides[-1] == F32 and shape[-1] % WIDTH == 0
        by_gate = blocks(shape[-1]) * BLOCK
        by_lane, *outer = dense_strides((1, *shape[:3]), pitch(shape[3] * by_gate // F32))
        copies, ours = self.job.lanes - direct, (*outer, by_gate, F32)
        place = Place(SCRATCHPAD, self.program.scratch.take(copies * by_lane))
        adds = direct or self._accumulates
        self.after.append(
            Copy(Place(name), View(0, shape, strides), place, View(0, shape, ours), adds, copies, by_lane)
        )
        if direct:
            return _Target(Place(name), strides, self._accumulates), _Target(place, ours, False), by_lane
        return _Target(place, ours, False), _Target(place.shifted(by_lane), ours, False), by_lane

    def _gradients(
        self, record: Gradients, first: _Target, second: _Target, by_lane: int, gates: tuple[int, ...]
    ) -> None:
        record.by_lane = by_lane
        for part, (place, strides, adds) in ((record.first, first), (record.others, second)):
            part.by_layer, part.by_direction, part.by_input, part.by_gate, _ = strides
            part.adds = adds
            self.program.link(part, "address", place.shifted(min(gates, default=0) * part.by_gate))
