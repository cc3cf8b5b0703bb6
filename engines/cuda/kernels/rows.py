"""The kernels that have no product, so that a row needs nothing from another block."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rnnl.cells.operations import Op
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I8, I32, Value, Variable
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.intrinsics import exchange, load_number, store_number
from rnnl.engines.cuda.kernels.regions import Region
from rnnl.engines.cuda.kernels.schedule import BETWEEN, VALID
from rnnl.engines.cuda.kernels.stage import REDUCTIONS, Moment, StageForm, StageJob, Timeline, Unit
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction

THREADS = 128
_WARPS = THREADS // WARP


class RowsJob(NamedTuple):
    """``turns`` steps from the launch's own on, ``stride`` apart, dealt out to ``ways`` blocks for each row.

    The stages follow, each as the position of its form and its job.
    """

    turns: int
    stride: int
    ways: int
    stages: int


def by_rows(k: GpuFunction, forms: tuple[StageForm, ...]) -> int:
    """A block takes one row through the stages in order, step after step."""
    reader = records.Reader(k, k.job)
    direction = k.block()[1]
    timeline, job = reader.take(Timeline), reader.take(RowsJob)
    widest = max(form.uses(Op.sum) + form.uses(Op.max) for form in forms)
    shared = k.shared(max(1, widest) * _WARPS * 4)
    with k.blocks(job.ways * timeline.batch) as task, k.loop(task // timeline.batch, job.turns, job.ways) as turn:
        way = task // timeline.batch
        moment = Moment(direction, k.step + turn * job.stride, task % timeline.batch)
        valid = moment.is_valid(k, timeline)
        cursor = Variable(reader.address)
        with k.loop(0, job.stages):
            start = cursor.value
            for position, form in enumerate(forms):
                own = records.Reader(k, start)
                with k.when(own.take(int).equals(position)):
                    _stage(k, form, StageJob.read(own, form), moment, valid, way, shared)
                    cursor.value = own.address
            k.barrier()
    return THREADS


def _stage(
    k: GpuFunction,
    form: StageForm,
    job: StageJob,
    moment: Moment,
    valid: Value,
    way: Value,
    shared: Callable[[Value], Value],
) -> None:
    reductions = [instruction for instruction in form.kernel.code if instruction.op in REDUCTIONS]
    partial = {instruction: Variable(k.constant(F32, REDUCTIONS[instruction.op][1])) for instruction in reductions}
    with k.loop(k.thread, job.units, THREADS) as number, (unit := Unit(k, form, job, moment, number)).when(valid):
        for instruction, value in unit.results(lambda instruction: None):
            if instruction in partial:
                partial[instruction].value = REDUCTIONS[instruction.op][0](partial[instruction].value, value)
            else:
                unit.write(instruction, value, way)
    if not partial:
        return
    for position, (instruction, variable) in enumerate(partial.items()):
        value = variable.value
        for distance in (16, 8, 4, 2, 1):
            value = REDUCTIONS[instruction.op][0](value, exchange(value, distance))
        with k.when(k.lane.equals(0)):
            k.store(shared((k.warp + position * _WARPS) * 4), value)
    k.barrier()
    with k.when(k.thread.equals(0)), (first := Unit(k, form, job, moment, k.thread)).when(valid, REDUCTIONS):
        for position, instruction in enumerate(partial):
            value, *others = (k.load(shared(k.constant(I32, (position * _WARPS + w) * 4)), F32) for w in range(_WARPS))
            for other in others:
                value = REDUCTIONS[instruction.op][0](value, other)
            first.write(instruction, value)


class RepeatJob(NamedTuple):
    timeline: Timeline
    values: Region  # (D, T, N, units)
    carry: Region  # (D, N, units), between the segments
    units: int


def repeat(k: GpuFunction, data_type: DataType, backward: bool) -> int:
    """Gives each step that is not valid the last valid one's output. Backward, that one gets their gradients."""
    job = records.read(k, RepeatJob)
    row, direction, _ = k.block()
    steps = job.timeline.steps
    with k.loop(k.thread, job.units, THREADS) as unit:
        carry = Variable(k.load(job.carry[direction, row, unit], F32))
        with k.loop(0, steps) as turn:
            moment = Moment(direction, steps - 1 - turn if backward else turn, row)
            level = k.load(job.timeline.levels[moment], I8, constant=True)
            address = job.values[(*moment, unit)]
            value = load_number(address, data_type)
            with k.when(level.equals(VALID)):
                if backward:
                    store_number(address, data_type, value + carry.value)
                carry.value = value.like(0) if backward else value
            with k.when(level.equals(BETWEEN)):
                if backward:
                    carry.value += value
                else:
                    store_number(address, data_type, carry.value)
        k.store(job.carry[direction, row, unit], carry.value)
    return THREADS
