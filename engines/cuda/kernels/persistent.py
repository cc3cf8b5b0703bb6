"""The kernel that runs all the steps of a few rows in one block.

A warp owns 16 units of every stage, with its weights and whatever the steps write in registers. The operands of
products pass through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from rnnl.cells.program import Instruction, Ref
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import I32, Value, Variable
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, PlaneSums, Position, Words, positions
from rnnl.engines.cuda.kernels.intrinsics import load_number, store_number
from rnnl.engines.cuda.kernels.records import Reader
from rnnl.engines.cuda.kernels.stage import Moment, StageForm, StageJob, Timeline, Unit
from rnnl.engines.cuda.kernels.step import weight_words
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction
from rnnl.engines.cuda.regions import CHUNK, Region

_HELD_REGISTERS = {"f32": 156, "tf32": 64, "bf16": 96, "f16": 96}  # of a thread's 255, for the weights
_FREE_LOADS = 8  # each further value that a step loads takes its registers from the weights


class HeldProduct(NamedTuple):
    operand: Ref
    result: int
    chunks: int


class HeldStage(NamedTuple):
    form: StageForm
    refs: tuple[Ref, ...]
    products: tuple[HeldProduct, ...]


class HeldState(NamedTuple):
    start: Ref  # as a step finds it
    type: DataType


class HeldStep(NamedTuple):
    """The jobs are a Timeline, a StateJob for each state, and those of the stages."""

    phases: tuple[tuple[HeldStage, ...], ...]
    states: tuple[HeldState, ...]
    kind: str
    width: int  # covers every stage and operand


class StateJob(NamedTuple):
    values: Region
    units: int


def rows_a_block(kind: str) -> int:
    """Tensor cores do eight for the price of one; FMAs do not."""
    return 1 if kind == "f32" else COLUMNS


def persistent(k: GpuFunction, form: HeldStep) -> int:
    block = _Block(k, form)
    k.barrier()
    with k.loop(0, block.timeline.steps) as step:
        owners = [_Owner(block, position, step, states) for position, states in zip(block.positions, block.states)]
        for phase in form.phases:
            for stage in phase:
                block.run(stage, owners, step)
            k.barrier()
    block.finish()
    return form.width // UNITS * WARP


class _Block:
    def __init__(self, k: GpuFunction, form: HeldStep) -> None:
        self.k, self._form, self._columns, reader = k, form, rows_a_block(form.kind), Reader(k, k.job)
        stages = [stage for phase in form.phases for stage in phase]
        self.timeline = reader.take(Timeline)
        self._state_jobs = [reader.take(StateJob) for _ in form.states]
        self._jobs = {stage: StageJob.read(reader, stage.form) for stage in stages}
        number, _, self._direction = k.block()
        self._first_row = number * self._columns
        self.positions = [Position(k.warp * UNITS + unit, column) for unit, column in positions(k, self._columns)]
        self._distinct = (k.lane & int(self._columns == 1)).equals(0)

        # A state that is an operand has two buffers, written and read in turn.
        self._type = DataType(form.kind.replace("tf32", "f32"))
        self._pitch = (
            form.width * self._type.itemsize // CHUNK | 1
        ) * CHUNK  # odd, so that rows miss each other's banks
        operands = dict.fromkeys(product.operand.buffer for stage in stages for product in stage.products)
        self._shared = {buffer: k.shared(2 * self._columns * self._pitch) for buffer in operands}
        self._alternating = {state.start.buffer for state in form.states if state.start.previous}

        # What exceeds the registers is loaded at each step, from the first-level cache.
        planes = sum(product.planes for stage in stages for product in stage.form.products)
        loads = sum(
            it.op == "load" and stage.form.kernel.ports[it.attr[0]].kind in ("slots", "vector")
            for stage in stages
            for it in stage.form.kernel.code
        )
        held_chunks = max(0, _HELD_REGISTERS[form.kind] - 12 * max(0, loads - _FREE_LOADS)) // (8 * planes)
        self._held = {
            (stage, index): [self._weights(stage, index, chunk, True) for chunk in range(min(it.chunks, held_chunks))]
            for stage in stages
            for index, it in enumerate(stage.products)
        }
        self.states = [self._initial(position) for position in self.positions]

    def moment(self, position: Position, step: Value) -> Moment:
        """The last row stands in for those that do not exist."""
        return Moment(self._direction, step, (self._first_row + position.column).at_most(self.timeline.batch - 1))

    def owns(self, position: Position, units: Value) -> Value:
        exists: Value = self._first_row + position.column < self.timeline.batch
        return self._distinct & exists & (position.unit < units)

    def publish(self, buffer: int, position: Position, step: Value, units: Value, value: Value) -> None:
        """For the products that read the buffer as ``step`` begins, or within the step before."""
        if buffer in self._shared:
            with self.k.when(self._distinct):
                place = self._row(buffer, step, position.column) + position.unit * self._type.itemsize
                store_number(self._shared[buffer](place), self._type, (position.unit < units).select(value, 0))

    def run(self, stage: HeldStage, owners: Sequence[_Owner], step: Value) -> None:
        k, job = self.k, self._jobs[stage]
        for owner in owners:
            owner.begin(stage, job)
        for index, (product, (operand, result, chunks)) in enumerate(zip(stage.form.products, stage.products)):
            sums, held = PlaneSums(k, product.kind, product.planes, self._columns), self._held[stage, index]
            words = partial(self._operand, operand.buffer, step if operand.previous else step + 1)
            for chunk, weights in enumerate(held):
                sums.add(weights, partial(words, chunk))
            if len(held) < chunks:
                with k.loop(len(held), k.constant(I32, chunks)) as late:
                    sums.add(self._weights(stage, index, late, False), partial(words, late))
            for owner, values in zip(owners, sums.results()):
                owner.values |= {Ref(result, plane): value for plane, value in enumerate(values)}
        for owner in owners:
            owner.end(stage, job)

    def finish(self) -> None:
        for position, variables in zip(self.positions, self.states):
            for state, job in zip(self._form.states, self._state_jobs):
                if not state.start.previous:
                    with self.k.when(self.owns(position, job.units)):
                        store_number(self._address(job, position), state.type, variables[state.start].value)

    def _initial(self, position: Position) -> dict[Ref, Variable]:
        variables = {}
        for state, job in zip(self._form.states, self._state_jobs):
            value = load_number(self._address(job, position), state.type)
            self.publish(state.start.buffer, position, self.k.step, job.units, value)
            variables[state.start] = Variable(value)
        return variables

    def _address(self, state: Any, position: Position) -> Value:
        address: Value = state.values[(*self.moment(position, self.k.step), 0, position.unit.at_most(state.units - 1))]
        return address

    def _row(self, buffer: int, step: Value, column: Value) -> Value:
        return ((step & int(buffer in self._alternating)) * self._columns + column) * self._pitch

    def _operand(self, buffer: int, step: Value, chunk: Value | int, column: Value) -> Words:
        place = self._row(buffer, step, column) + chunk * CHUNK + (self.k.lane & 3) * QUARTER
        return self.k.load_words(self._shared[buffer](place))

    def _weights(self, stage: HeldStage, index: int, chunk: Value | int, constant: bool) -> list[list[Words]]:
        given, k = self._jobs[stage].products[index], self.k
        first, planes = (k.warp * UNITS).at_most(given.padded_units - UNITS), stage.form.products[index].planes
        rows = [given.weights.row(self._direction, given.padded_units * plane + first) for plane in range(planes)]
        return [weight_words(k, self._form.kind, given.weights, row, chunk, constant) for row in rows]


class _Owner:
    """One unit of one row, for one step."""

    def __init__(self, block: _Block, position: Position, step: Value, states: dict[Ref, Variable]) -> None:
        self._block, self._position, self._moment = block, position, block.moment(position, step)
        self._states = {start.buffer: variable for start, variable in states.items()}
        self._valid = self._moment.is_valid(block.k, block.timeline)
        self.values = {start: variable.value for start, variable in states.items()}

    def begin(self, stage: HeldStage, job: StageJob) -> None:
        """Loads what comes from outside the steps, so that it is in flight during the products."""
        results = {product.result for product in stage.products}
        for instruction in stage.form.kernel.code:
            if instruction.op == "load" and (ref := _ref(stage, instruction)).buffer not in results:
                self.values[ref] = self.values.get(ref) or self._unit(stage, job).read(instruction)

    def end(self, stage: HeldStage, job: StageJob) -> None:
        block, unit = self._block, self._unit(stage, job)
        for instruction, value in unit.results(lambda it: self.values[_ref(stage, it)] if it.op == "load" else None):
            ref = _ref(stage, instruction)
            if state := self._states.get(ref.buffer):
                state.value = value = self._valid.select(value, state.value)
            self.values[ref] = value
            block.publish(ref.buffer, self._position, self._moment.step + 1, job.units, value)
            if stage.form.kernel.ports[instruction.attr[0]].kind != "rows":
                with block.k.when(block.owns(self._position, job.units)):
                    unit.store(instruction, value)

    def _unit(self, stage: HeldStage, job: StageJob) -> Unit:
        number = self._position.unit.at_most(job.units - 1)
        return Unit(self._block.k, stage.form, job, self._moment, number, steady=range(len(stage.refs)))


def _ref(stage: HeldStage, instruction: Instruction) -> Ref:
    ref: Ref = stage.refs[instruction.attr[0]]
    return ref._replace(plane=ref.plane + instruction.attr[1])
