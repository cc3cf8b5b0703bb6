"""Lays out a forward pass: its job, its workspace, and the record of the whole call."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.cells.compiler.program import Ref
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import contents
from rnnl.engines.contract.formulas import Size, choose, divide_up, most
from rnnl.engines.contract.strips import dense_strides
from rnnl.engines.cpu.abi.call_records import COMPARES_STAMP, WRITES_STAMP, CallRecord, Flags, Launch
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.fields import Record, Relocation
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.abi.records import BLOCK, F32, Carried, Job
from rnnl.engines.cpu.plan.choices import TAPE_FORMAT, Choices
from rnnl.engines.cpu.plan.frame import Frame
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.plan.launches import launch, transfer
from rnnl.engines.cpu.plan.routines import RoutineLayout

_WORKSPACE = Relocation("workspace", contents.STAMP_BYTES)


class ForwardLayout(Frame):
    """The records of a forward pass. Once it is made, ``scratch.size`` is final. The backward layout adds to it."""

    def __init__(self, choices: Choices, kernels: KernelSet) -> None:
        super().__init__(choices, kernels)
        self._root, self.job = self.new_records()
        job, spread = self.job, self.partition.spread
        self.team.take(BLOCK)  # a shift may read a block before its buffer, or after it
        self._describe_job()
        self._describe_tape()
        self.fill()
        self.team.take(BLOCK)
        job.by_wave = self.team.take_pages(0)
        job.by_team = job.by_wave * spread.waves
        job.by_thread = self.private.take_pages(0)
        job.scratch = Relocation(SCRATCHPAD, self.scratch.take_pages(spread.teams * job.by_team))
        job.private = Relocation(SCRATCHPAD, self.scratch.take_pages(spread.threads * job.by_thread))

    def new_records(self) -> tuple[Record, Job]:
        """The record that the time loop takes, and the Job at its start."""
        job = new(Job)
        return job, job

    def phases(self) -> tuple[Size, Size]:
        """The phases of one chunk, and the other phases of one round, as ``loops/forward.py`` numbers them."""
        waves = self.job.waves
        return choose(waves > 1, 2, 1 + self.extent.layers * self.job.routine.phases), 2 * waves - 1

    def fill(self) -> None:
        """Lays out the forward routine. In a backward pass it runs only for its tape, and has no outputs."""
        program = self.operation.forward
        routine = RoutineLayout(self, program, self.job.routine, False, self.job.tape.rows)
        routine.lay_inputs()
        if not self.operation.is_backward:
            routine.lay_outputs()
        routine.lay_phases()
        if program.stack and program.stack.input is not None:
            self.job.stack = routine.area(Ref(program.stack.input))
        if self.choices.work.stops:
            (self.job.stop,) = (it for it, state in zip(routine.states, program.states) if state.buffer == program.stop)
            self.job.stopped = self.team.take(F32)
        self.lay_checkpoints(routine.states)

    def lay_checkpoints(self, states: Sequence[Carried], offset: int = 0) -> None:
        """Points states at their checkpoints, if there are any. They lie side by side from ``offset`` on in a row."""
        if not self.operation.interval:
            return
        _, batch, layers, directions = self.extent
        shape = (1, layers, directions, batch, self.operation.forward.state_floats())
        self.job.by_checkpoint, *strides = dense_strides(shape, F32)
        for state in states:
            saved = state.saved
            saved.by_outer, saved.by_direction, saved.by_row, saved.by_channel = strides
            saved.address = _WORKSPACE.shifted(offset - self.job.by_checkpoint)  # chunk 0 needs none
            offset += saved.buffer.width * F32

    def call_record(self) -> CallRecord:
        """The root of the call's image. Its launches are the copies before the pass, the pass, and the copies after."""
        threads = self.choices.machine.threads
        call = new(CallRecord, steps=-1, job=self._root, scratchpad_needed=self.scratch.size)
        call.phases_by_chunk, call.other_phases = (self.partition.rounds * count for count in self.phases())
        call.main = main = self._main_launch()
        main.phases = self.job.ranking.chunks * call.phases_by_chunk + call.other_phases
        launches = [*transfer(self.kernels, self.before, threads), main]
        for copies in self.after:
            launches += transfer(self.kernels, copies, threads)
        call.launches = launches
        call.threads = most(*[each.threads for each in launches])
        self.choose_threads(call, launches)
        self._describe_validity(call)
        self._describe_stamp(call)
        return call

    def choose_threads(self, call: CallRecord, launches: Sequence[Launch]) -> None:
        """Says whose threads run the launches."""
        call.pool = self.kernels.pool()
        for each in launches:
            each.pool = call.pool

    def _main_launch(self) -> Launch:
        choices = self.choices
        task = self.kernels.loop("backward" if self.operation.is_backward else "forward")
        main = launch(task, self._root, self.partition.spread, 2 * choices.machine.threads)
        main.stops = choices.work.stops
        if choices.isa.amx:
            main.finish = self.kernels.amx_release()
            main.finishes = self.slots >= choices.dot.fewest_amx_rows
        return main

    def _describe_job(self) -> None:
        """Fills in the sizes and the partition, which both passes need."""
        job, partition = self.job, self.partition
        job.steps = self.extent.steps
        job.batch = self.batch
        job.layers = self.extent.layers
        job.reversed = self.operation.desc.direction == "right2left"
        job.teams_per_direction = partition.teams_per_direction
        job.rows = partition.rows
        job.rounds = partition.rounds
        job.chunk = partition.chunk
        job.parts = partition.spread.parts
        job.waves = partition.spread.waves
        job.tasks = self.tasks
        job.divides_columns = max(self.program.heads, self.operation.forward.heads * self.operation.tapes) > 1
        job.copy = self.kernels.move()
        job.zeros = self.zeros
        job.ranking.chunks = most(1, divide_up(self.extent.steps * (self.extent.batch > 0), partition.chunk))

    def _describe_tape(self) -> None:
        """Places the tape: all of it in the workspace, or with checkpoints one chunk of it in each team's memory."""
        if not self.operation.tapes:
            return
        job, tape = self.job, self.job.tape
        steps, batch, layers, directions = self.extent
        floats = self.operation.forward.tape_floats()
        if self.operation.interval:
            tape.by_layer, tape.by_step, _ = dense_strides((layers, job.chunk, job.rows * floats), F32)
            tape.rows = job.rows
            tape.local = True
            tape.address = self.team.take(layers * tape.by_layer)
        else:
            shape = (layers, directions, steps, batch * floats)
            tape.by_layer, tape.by_direction, tape.by_step, _ = dense_strides(shape, F32)
            tape.rows = most(1, batch)
            tape.address = _WORKSPACE

    def _describe_validity(self, call: CallRecord) -> None:
        """Tells the entry of the lengths or the mask and of the resets, and sizes the tables that it makes of them."""
        layouts, steps = self.choices.layouts, self.extent.steps
        call.masked = "mask" in layouts
        call.validity = self._flags("mask" if call.masked else "seq_lengths")
        call.resets = self._flags("resets")
        if call.masked or "seq_lengths" in layouts:
            call.ranked = self.batch if call.masked else self.extent.batch
            by_row = 4 + steps if call.masked else 4  # words: one in each of four tables, and the valid times
            lengths = choose(call.ranked > 0, steps + 1, 0)
            call.tables_needed = 8 * (1 + call.ranked * by_row + lengths)
        if "resets" in layouts:
            call.tables_needed += 1 + steps * self.batch

    def _describe_stamp(self, call: CallRecord) -> None:
        """Gives the entry the stamp that training writes and backward compares. The entry adds T and N to it."""
        operation = self.operation
        stamp = contents.stamp_of(operation, TAPE_FORMAT, Extent(0, 0, self.extent.layers, self.extent.directions))
        call.stamp = stamp + contents.validity_kind(operation).to_bytes(8, "little")
        if operation.desc.prop_kind != "forward_inference":
            call.workspace = Relocation("workspace")
            call.stamping = COMPARES_STAMP if operation.is_backward else WRITES_STAMP

    def _flags(self, name: str) -> Flags:
        if name not in self.choices.layouts:
            return new(Flags, by_row=-1)
        *by_step, by_row = self.view(name).strides
        return new(Flags, address=Relocation(name), by_step=by_step[0] if by_step else 0, by_row=by_row)
