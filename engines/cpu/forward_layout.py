"""Lays out a forward pass: its job, its workspace and its launches."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.descriptors.tensors import Extent
from rnnl.engines.cpu.choices import Choices
from rnnl.engines.cpu.dots import AMX_FEWEST_ROWS
from rnnl.engines.cpu.frame import Frame, pitch
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.launches import SCRATCHPAD, ZEROS, Place
from rnnl.engines.cpu.partition import divide_up
from rnnl.engines.cpu.records import BLOCK, F32, Carried, Job, Record
from rnnl.engines.cpu.routines import RoutineLayout
from rnnl.engines.runtime.contents import STAMP_BYTES
from rnnl.engines.runtime.strips import dense_strides

_WORKSPACE = Place("workspace", STAMP_BYTES)


class ForwardLayout(Frame):
    """The backward one adds to it."""

    def __init__(self, choices: Choices, extent: Extent, kernels: Kernels) -> None:
        super().__init__(choices, extent, kernels)
        root, self.job = self.new_records()
        job, launches, spread, threads = self.job, self.launches, self.partition.spread, choices.machine.threads
        self.team.take(BLOCK)  # a shift may read a block before its buffer, or after it
        self._describe()
        self.fill()
        # AMX reads whole registers of rows, past the last of a buffer.
        widest = max(node.width for node in self.operation.graph.nodes)
        self.team.take(BLOCK + (choices.dot.row_multiple - 1) * pitch(widest, choices.held_size))

        job.by_team, job.by_thread = self.team.take_pages(0), self.private.take_pages(0)
        launches.link(job, "scratch", Place(SCRATCHPAD, launches.scratch.take_pages(spread.teams * job.by_team)))
        launches.link(job, "private", Place(SCRATCHPAD, launches.scratch.take_pages(spread.threads * job.by_thread)))
        launches.transfer(kernels, self.before, threads)
        backward = self.operation.is_backward
        self._launch = launches.launch(kernels.loop("backward" if backward else "forward"), root, spread)
        if choices.isa.amx:
            matrix_unit = kernels.matrix_unit(choices.isa)  # even if unused, so that no other T or N compiles it
            if backward or self.slots >= AMX_FEWEST_ROWS:
                self._launch.start, self._launch.finish = matrix_unit
        for copies in self.after:
            launches.transfer(kernels, copies, threads)
        self.set_longest(extent.steps if extent.batch else 0)

    def set_longest(self, steps: int) -> None:
        """Run only as many chunks as the longest row needs."""
        chunks = self.job.ranking.chunks = max(1, divide_up(steps, self.partition.chunk))
        self._launch.phases = self.partition.sweeps * self.phases(chunks)

    def new_records(self) -> tuple[Record, Job]:
        job = Job()
        return job, job

    def phases(self, chunks: int) -> int:
        """Of one sweep."""
        return chunks * (1 + self.extent.layers * self.job.routine.phases) + 1

    def fill(self) -> None:
        routine = RoutineLayout(self, self.operation.forward, self.job.routine, False, self.job.tape.rows)
        routine.lay_sequences(outputs=not self.operation.is_backward)
        routine.lay_phases()
        self.lay_checkpoints(routine.states)

    def lay_checkpoints(self, states: Sequence[Carried], offset: int = 0) -> None:
        if self.operation.interval:
            _, batch, layers, directions = self.extent
            shape = (1, layers, directions, batch, self.operation.forward.state_floats())
            self.job.by_checkpoint, *strides = dense_strides(shape, F32)
            for saved in (state.saved for state in states):
                saved.by_outer, saved.by_direction, saved.by_row, saved.by_channel = strides
                self.launches.link(
                    saved, "address", _WORKSPACE.shifted(offset - self.job.by_checkpoint)
                )  # none for chunk 0
                offset += saved.buffer.width * F32

    def _describe(self) -> None:
        """What both passes need."""
        job, tape, operation, (steps, batch, layers, directions) = self.job, self.job.tape, self.operation, self.extent
        job.steps, job.batch, job.layers = steps, self.batch, layers
        job.reversed = operation.desc.direction == "right2left"
        job.splits, job.rows, _, job.chunk, _, spread = self.partition
        job.parts, job.tasks, job.copy = spread.parts, self.tasks, self.kernels.move()
        self.launches.link(job, "zeros", Place(ZEROS))
        floats = operation.forward.tape_floats()
        if operation.tapes and operation.interval:
            tape.by_layer, tape.by_step, _ = dense_strides((layers, job.chunk, job.rows * floats), F32)
            tape.rows, tape.local, tape.address = job.rows, True, self.team.take(layers * tape.by_layer)
        elif operation.tapes:
            tape.rows = max(1, batch)
            shape = (layers, directions, steps, batch * floats)
            tape.by_layer, tape.by_direction, tape.by_step, _ = dense_strides(shape, F32)
            self.launches.link(tape, "address", _WORKSPACE)
