"""The kernel that runs all the steps of a few rows in one block, forward or backward.

A warp owns 16 units of every stage, with its weights and whatever the steps write in registers. What other units read,
which is mostly the operands of products, passes through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from rnnl.cells.compiler.program import Instruction, Ref
from rnnl.cells.operations import Op
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I32, Value, Variable
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, PlaneSums, Position, Words, positions
from rnnl.engines.cuda.kernels.intrinsics import exchange, load_number, store_number
from rnnl.engines.cuda.kernels.records import Reader
from rnnl.engines.cuda.kernels.regions import CHUNK, Region
from rnnl.engines.cuda.kernels.stage import REDUCTIONS, Moment, StageForm, StageJob, Timeline, Unit, live_rows
from rnnl.engines.cuda.kernels.step import weight_words
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction

_WEIGHT_REGISTERS = {"f32": 156, "tf32": 64, "bf16": 96, "f16": 96}  # of a thread's 255, for the weights
_FREE_ACCESSES = 8  # each further value that a step loads or stores takes its registers from the weights


class ResidentProduct(NamedTuple):
    operand: Ref
    runs: int  # the planes of the operand
    chunks: int  # in all of them
    result: int
    stored: bool  # the result is wanted in memory too


class ResidentStage(NamedTuple):
    form: StageForm
    refs: tuple[Ref, ...]
    products: tuple[ResidentProduct, ...]


class ResidentState(NamedTuple):
    start: Ref  # as a step finds it
    type: DataType


class Shared(NamedTuple):
    """A buffer in shared memory, as (copies, rows, planes, units)."""

    buffer: int
    type: DataType
    planes: int
    copies: int  # two, written and read in turn, if a step reads what the one before left

    def pitch(self, width: int) -> int:
        """The bytes of a row: an odd number of chunks, so that rows miss each other's banks."""
        return (self.planes * width * self.type.itemsize // CHUNK | 1) * CHUNK


class ResidentStep(NamedTuple):
    """All that is compiled into the kernel. Its jobs are a Timeline, a StateJob a state, and the stages' jobs."""

    phases: tuple[tuple[ResidentStage, ...], ...]  # with a barrier after each
    states: tuple[ResidentState, ...]
    shared: tuple[Shared, ...]
    kind: str
    width: int  # covers every stage and operand
    backward: bool


class StateJob(NamedTuple):
    values: Region
    units: int


def rows_a_block(kind: str) -> int:
    """The rows that one block takes. Tensor cores do eight for the price of one; FMAs do not."""
    return 1 if kind == "f32" else COLUMNS


def shared_bytes(shared: Sequence[Shared], reductions: int, kind: str, width: int) -> int:
    buffer_bytes = sum(array.copies * array.pitch(width) for array in shared)
    return rows_a_block(kind) * (buffer_bytes + reductions * width // UNITS * 4)


def persistent(k: GpuFunction, form: ResidentStep) -> int:
    block = _Block(k, form)
    k.barrier()
    with k.loop(0, block.timeline.steps) as turn:
        block.begin(turn)
        for phase in form.phases:
            for stage in phase:
                block.run(stage)
            k.barrier()
        for owner in block.owners:
            owner.ran.value = owner.valid
    block.finish()
    return form.width // UNITS * WARP


class _Block:
    def __init__(self, k: GpuFunction, form: ResidentStep) -> None:
        self.k = k
        self.form = form
        self._columns = rows_a_block(form.kind)
        reader = Reader(k, k.job)
        stages = [stage for phase in form.phases for stage in phase]
        self.timeline = reader.take(Timeline)
        self.state_jobs = [reader.take(StateJob) for _ in form.states]
        self.jobs = {stage: StageJob.read(reader, stage.form) for stage in stages}
        number, _, self.direction = k.block()
        self.first_row = number * self._columns
        self.distinct = (k.lane & int(self._columns == 1)).equals(0)
        self.shared = {array.buffer: array for array in form.shared}
        self._arrays = {
            array.buffer: k.shared(array.copies * self._columns * array.pitch(form.width)) for array in form.shared
        }

        # What exceeds the registers is loaded at each step, from the first-level cache.
        planes = sum(product.planes for stage in stages for product in stage.form.products)
        accesses = sum(
            instruction.op in (Op.load, Op.store)
            and stage.form.kernel.ports[instruction.port].kind in ("slots", "vector", "tape", "total")
            for stage in stages
            for instruction in stage.form.kernel.code
        )
        resident_chunks = max(0, _WEIGHT_REGISTERS[form.kind] - 12 * max(0, accesses - _FREE_ACCESSES)) // (8 * planes)
        self._resident = {
            (stage, index): [
                self._weights(stage, index, chunk, True) for chunk in range(min(product.chunks, resident_chunks))
            ]
            for stage in stages
            for index, product in enumerate(stage.products)
        }
        self.turn = self.step = k.constant(I32, 0)
        places = positions(k, self._columns)
        self.owners = [_Owner(self, Position(k.warp * UNITS + unit, column)) for unit, column in places]

    def begin(self, turn: Value) -> None:
        self.turn = turn
        self.step = self.timeline.steps - 1 - turn if self.form.backward else turn
        for owner in self.owners:
            owner.begin()

    def place(self, ref: Ref, earlier: bool, column: Value, offset: Value) -> Value:
        """The place in shared memory ``offset`` bytes into a plane, as this step or the ``earlier`` one writes it."""
        shared = self.shared[ref.buffer]
        width = self.form.width
        row = ((self.turn + int(not earlier)) & (shared.copies - 1)) * self._columns + column
        return self._arrays[ref.buffer](row * shared.pitch(width) + ref.plane * width * shared.type.itemsize + offset)

    def run(self, stage: ResidentStage) -> None:
        for owner in self.owners:
            owner.load(stage)
        for index in range(len(stage.products)):
            self._multiply(stage, index)
        terms = [owner.compute(stage) for owner in self.owners]
        if terms[0]:
            self._reduce(stage, terms)

    def finish(self) -> None:
        """A late product runs once more, for the first step."""
        self.turn = self.timeline.steps
        self.step = self.k.constant(I32, -1)
        for stage in self.jobs:
            for index, product in enumerate(stage.form.products):
                if product.late:
                    self._multiply(stage, index)
        for owner in self.owners:
            owner.finish()

    def _multiply(self, stage: ResidentStage, index: int) -> None:
        k = self.k
        form = stage.form.products[index]
        operand, runs, chunks, *_ = stage.products[index]
        sums = PlaneSums(k, form.kind, form.planes, self._columns)
        resident = self._resident[stage, index]

        def words(chunk: Value | int, column: Value) -> Words:
            run, within = (chunk // (chunks // runs), chunk % (chunks // runs)) if runs > 1 else (0, chunk)
            offset = (k.lane & 3) * QUARTER + within * CHUNK
            offset += run * (self.form.width * self.shared[operand.buffer].type.itemsize)
            return k.load_words(self.place(operand, operand.previous or form.late, column, offset))

        with k.when(self.first_row < live_rows(k, self.timeline, self.direction, self.step + int(form.late))):
            for chunk, weights in enumerate(resident):
                sums.add(weights, partial(words, chunk))
            if len(resident) < chunks:
                with k.loop(len(resident), k.constant(I32, chunks)) as further:
                    sums.add(self._weights(stage, index, further, False), partial(words, further))
        for owner, values in zip(self.owners, sums.results()):
            for plane, value in enumerate(values):
                owner.take(stage, index, plane, value)

    def _reduce(self, stage: ResidentStage, terms: Sequence[dict[Instruction, Value]]) -> None:
        """Reduce over the units: within a warp by exchanges, then over the warps in their order."""
        k, warps, groups = self.k, self.form.width // UNITS, min(len(self.owners), 2)  # owners of one column
        partials = k.shared(len(terms[0]) * self._columns * warps * 4)

        def place(number: int, owner: _Owner, warp: Value | int) -> Value:
            return partials(((owner.position.column + number * self._columns) * warps + warp) * 4)

        for number, instruction in enumerate(terms[0]):
            combine = REDUCTIONS[instruction.op][0]
            for group in range(groups):
                value = reduce(combine, [own[instruction] for own in terms[group::groups]])
                for distance in (16, 8, 4, 2)[: 4 if self._columns == 1 else 3]:
                    value = combine(value, exchange(value, distance))
                with k.when(k.lane < (1 if self._columns == 1 else 4)):
                    k.store(place(number, self.owners[group], k.warp), value)
        k.barrier()
        for number, instruction in enumerate(terms[0]):
            for owner in self.owners:
                parts = [k.load(place(number, owner, warp), F32) for warp in range(warps)]
                owner.write(stage, instruction, reduce(REDUCTIONS[instruction.op][0], parts))

    def _weights(self, stage: ResidentStage, index: int, chunk: Value | int, constant: bool) -> list[list[Words]]:
        given = self.jobs[stage].products[index]
        k = self.k
        first = (k.warp * UNITS).at_most(given.padded_units - UNITS)
        planes = stage.form.products[index].planes
        rows = [given.weights.row(self.direction, given.padded_units * plane + first) for plane in range(planes)]
        return [weight_words(k, self.form.kind, given.weights, row, chunk, constant) for row in rows]


class _Owner:
    """One unit of one row. The last row and the last unit stand in for those that do not exist."""

    def __init__(self, block: _Block, position: Position) -> None:
        self._block = block
        self._k = block.k
        self.position = position
        self._exists: Value = block.distinct & (block.first_row + position.column < block.timeline.batch)
        self._row = (block.first_row + position.column).at_most(block.timeline.batch - 1)
        self.valid = block.turn.differs(0)
        self.ran = Variable(self.valid)  # whether the step before was valid
        self._states: dict[int, Variable] = {}
        self._values: dict[Ref, Value] = {}
        for state, job in zip(block.form.states, block.state_jobs):
            value = load_number(self._address(job), state.type)
            self._publish(state.start, job.units, value, earlier=True)
            self._states[state.start.buffer] = Variable(value)
        self._totals = {
            (stage, instruction): Variable(self._k.constant(F32, 0))
            for stage in block.jobs
            for instruction in stage.form.kernel.code
            if instruction.op.writes_buffer and stage.form.kernel.ports[instruction.port].kind == "total"
        }

    def begin(self) -> None:
        self.valid = self._moment().is_valid(self._k, self._block.timeline)
        self._values = {state.start: self._states[state.start.buffer].value for state in self._block.form.states}

    def load(self, stage: ResidentStage) -> None:
        """Load what comes from outside the steps, so that it is in flight during the products."""
        results = {product.result for product in stage.products}
        for instruction in stage.form.kernel.code:
            if instruction.op is Op.load and (ref := _ref(stage, instruction)).buffer not in results:
                self._values[ref] = self._values.get(ref) or self._unit(stage).read(instruction)

    def take(self, stage: ResidentStage, index: int, plane: int, value: Value) -> None:
        """Take this unit's result in one plane of a product."""
        form, resident, job = stage.form.products[index], stage.products[index], self._block.jobs[stage]
        ref = Ref(resident.result, plane)
        state = self._states.get(resident.result)
        address = job.products[index].result[(*self._moment(), plane, self.position.unit.at_most(job.units - 1))]
        if form.adds:
            value += state.value if state else self._values[ref]
        if state:
            state.value = value = (self.ran.value if form.late else self.valid).select(value, state.value)
        self._values[ref] = value
        self._publish(ref, job.units, value)
        if resident.stored:
            with self._k.when(self._owns(job.units)):
                self._k.store(address, value)

    def compute(self, stage: ResidentStage) -> dict[Instruction, Value]:
        """This unit's terms of the sums and maxima over units. The rest of the stage's results are written."""
        terms = {}
        inside = self.position.unit < self._block.jobs[stage].units
        for instruction, value in self._unit(stage).results(partial(self._given, stage)):
            if instruction.op in REDUCTIONS:
                terms[instruction] = inside.select(value, REDUCTIONS[instruction.op][1])
            else:
                self.write(stage, instruction, value)
        return terms

    def write(self, stage: ResidentStage, instruction: Instruction, value: Value) -> None:
        ref = _ref(stage, instruction)
        port = stage.form.kernel.ports[instruction.port]
        units = self._units(stage, instruction)
        if total := self._totals.get((stage, instruction)):
            total.value = self.valid.select(total.value + value, total.value)
            return
        if state := self._states.get(ref.buffer):
            state.value = value = self.valid.select(value, state.value)
        self._values[ref] = value = self.valid.select(value, 0) if port.gradient else value
        self._publish(ref, units, value)
        if port.kind != "rows":
            with self._k.when(
                self._owns(units) if port.kind == "history" or port.gradient else self._owns(units) & self.valid
            ):
                self._unit(stage).store(instruction, value)

    def finish(self) -> None:
        for state, job in zip(self._block.form.states, self._block.state_jobs):
            if not state.start.previous:
                with self._k.when(self._owns(job.units)):
                    store_number(self._address(job), state.type, self._states[state.start.buffer].value)
        for (stage, instruction), total in self._totals.items():
            with self._k.when(self._owns(self._units(stage, instruction))):
                self._unit(stage).write(instruction, total.value)

    def _given(self, stage: ResidentStage, instruction: Instruction) -> Value | None:
        ref = _ref(stage, instruction)
        block = self._block
        if instruction.op is Op.load:
            return self._values[ref]
        if not (shared := block.shared.get(ref.buffer)):
            return None

        def fetch(unit: Value) -> Value:
            place = block.place(ref, ref.previous, self.position.column, unit * shared.type.itemsize)
            return load_number(place, shared.type)

        return self._unit(stage).read(instruction, fetch)

    def _publish(self, ref: Ref, units: Value, value: Value, earlier: bool = False) -> None:
        if shared := self._block.shared.get(ref.buffer):
            unit, column = self.position
            with self._k.when(self._block.distinct):
                place = self._block.place(ref, earlier, column, unit * shared.type.itemsize)
                store_number(place, shared.type, (unit < units).select(value, 0))

    def _units(self, stage: ResidentStage, instruction: Instruction) -> Value:
        return self._row.like(1 if instruction.op in REDUCTIONS else self._block.jobs[stage].units)

    def _owns(self, units: Value) -> Value:
        return self._exists & (self.position.unit < units)

    def _moment(self) -> Moment:
        return Moment(self._block.direction, self._block.step, self._row)

    def _address(self, state: Any) -> Value:
        address: Value = state.values[
            self._block.direction, 0, self._row, 0, self.position.unit.at_most(state.units - 1)
        ]
        return address

    def _unit(self, stage: ResidentStage) -> Unit:
        job = self._block.jobs[stage]
        steady = set(range(len(stage.refs))) - stage.form.written()
        return Unit(self._k, stage.form, job, self._moment(), self.position.unit.at_most(job.units - 1), steady)


def _ref(stage: ResidentStage, instruction: Instruction) -> Ref:
    ref: Ref = stage.refs[instruction.port]
    return ref._replace(plane=ref.plane + instruction.plane)
