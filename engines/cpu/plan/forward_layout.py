"""Lays out a forward pass: its job, its workspace, and the record of the whole call."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.cells.compiler.program import Ref
from rnnl.engines.contract import contents
from rnnl.engines.contract.formulas import Size, choose, most
from rnnl.engines.contract.strips import dense_strides
from rnnl.engines.cpu.abi import pool
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.images import Place, draft
from rnnl.engines.cpu.abi.kernels import Kernels
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    COMPARES_STAMP,
    F32,
    WRITES_STAMP,
    CallRecord,
    Carried,
    Flags,
    Job,
    Record,
)
from rnnl.engines.cpu.plan.choices import TAPE_FORMAT, Choices
from rnnl.engines.cpu.plan.frame import Frame
from rnnl.engines.cpu.plan.launches import launch, transfer
from rnnl.engines.cpu.plan.partition import divide_up
from rnnl.engines.cpu.plan.routines import RoutineLayout

_WORKSPACE = Place("workspace", contents.STAMP_BYTES)


class ForwardLayout(Frame):
    """The backward one adds to it."""

    def __init__(self, choices: Choices, kernels: Kernels) -> None:
        super().__init__(choices, kernels)
        self._root, self.job = self.new_records()
        job, spread = self.job, self.partition.spread
        self.team.take(BLOCK)  # a shift may read a block before its buffer, or after it
        self._describe()
        self.fill()
        self.team.take(BLOCK)
        job.by_wave, job.by_thread = self.team.take_pages(0), self.private.take_pages(0)
        job.by_team = job.by_wave * spread.waves
        job.scratch = Place(SCRATCHPAD, self.scratch.take_pages(spread.teams * job.by_team))
        job.private = Place(SCRATCHPAD, self.scratch.take_pages(spread.threads * job.by_thread))

    def new_records(self) -> tuple[Record, Job]:
        job = draft(Job)
        return job, job

    def phases(self) -> tuple[Size, Size]:
        """Those of a chunk, and the others of a sweep."""
        waves = self.job.waves
        return choose(waves > 1, 2, 1 + self.extent.layers * self.job.routine.phases), 2 * waves - 1

    def fill(self) -> None:
        routine = RoutineLayout(self, self.operation.forward, self.job.routine, False, self.job.tape.rows)
        routine.lay_sequences(outputs=not self.operation.is_backward)
        routine.lay_phases()
        if stack := self.operation.forward.stack:
            self.job.stack = routine.area(Ref(stack.input))
        self.lay_checkpoints(self.job.routine.states)

    def lay_checkpoints(self, states: Sequence[Carried], offset: int = 0) -> None:
        if self.operation.interval:
            _, batch, layers, directions = self.extent
            shape = (1, layers, directions, batch, self.operation.forward.state_floats())
            self.job.by_checkpoint, *strides = dense_strides(shape, F32)
            for saved in (state.saved for state in states):
                saved.by_outer, saved.by_direction, saved.by_row, saved.by_channel = strides
                saved.address = _WORKSPACE.shifted(offset - self.job.by_checkpoint)  # chunk 0 needs none
                offset += saved.buffer.width * F32

    def call_record(self) -> CallRecord:
        choices, kernels, threads, backward = (
            self.choices,
            self.kernels,
            self.choices.machine.threads,
            self.operation.is_backward,
        )
        call = draft(CallRecord, steps=-1, scratchpad_needed=self.scratch.size, pool=pool.workers().address)
        main = launch(
            kernels.loop("backward" if backward else "forward"), self._root, self.partition.spread, 2 * threads
        )
        if choices.isa.amx:
            main.finish = kernels.release(choices.isa) * (self.slots >= choices.dot.fewest_amx_rows)
        call.phases_by_chunk, call.other_phases = (self.partition.sweeps * count for count in self.phases())
        main.phases = self.job.ranking.chunks * call.phases_by_chunk + call.other_phases
        later = [each for copies in self.after for each in transfer(kernels, copies, threads)]
        call.launches = [*transfer(kernels, self.before, threads), main, *later]
        call.main, call.job, call.threads = main, self._root, most(*[each.threads for each in call.launches])
        for each in call.launches:
            each.pool = call.pool
        self._describe_contents(call)
        return call

    def _describe(self) -> None:
        """What both passes need."""
        job, tape, operation, (steps, batch, layers, directions) = self.job, self.job.tape, self.operation, self.extent
        job.steps, job.batch, job.layers = steps, self.batch, layers
        job.reversed = operation.desc.direction == "right2left"
        job.splits, job.rows, _, job.chunk, _, spread = self.partition
        job.parts, job.tasks, job.copy, job.zeros = spread.parts, self.tasks, self.kernels.move(), self.zeros
        job.waves, job.ranking.chunks = spread.waves, most(1, divide_up(steps * (batch > 0), job.chunk))
        floats = operation.forward.tape_floats()
        if operation.tapes and operation.interval:
            tape.by_layer, tape.by_step, _ = dense_strides((layers, job.chunk, job.rows * floats), F32)
            tape.rows, tape.local, tape.address = job.rows, True, self.team.take(layers * tape.by_layer)
        elif operation.tapes:
            tape.rows, tape.address = most(1, batch), _WORKSPACE
            tape.by_layer, tape.by_direction, tape.by_step, _ = dense_strides(
                (layers, directions, steps, batch * floats), F32
            )

    def _describe_contents(self, call: CallRecord) -> None:
        layouts, operation, (steps, batch, *_) = self.choices.layouts, self.operation, self.extent
        call.masked = "mask" in layouts
        call.validity, call.resets = self._flags("mask" if call.masked else "seq_lengths"), self._flags("resets")
        if call.masked or "seq_lengths" in layouts:  # four words for each row, one for each length, and the valid times
            call.ranked = self.batch if call.masked else batch
            call.tables_needed = 8 * (1 + call.ranked * (4 + steps * call.masked) + (steps + 1) * (call.ranked > 0))
        if "resets" in layouts:
            call.tables_needed += 1 + steps * self.batch
        call.stamp = contents.stamp_of(operation, TAPE_FORMAT, self.extent._replace(steps=0, batch=0))
        call.stamp += contents.validity_kind(operation).to_bytes(8, "little")
        if operation.desc.prop_kind != "forward_inference":
            call.workspace, call.stamping = (
                Place("workspace"),
                COMPARES_STAMP if operation.is_backward else WRITES_STAMP,
            )

    def _flags(self, name: str) -> Flags:
        if name not in self.choices.layouts:
            return draft(Flags, by_row=-1)
        *_, by_step, by_row = 0, *self.view(name).strides
        return draft(Flags, address=Place(name), by_step=by_step, by_row=by_row)
