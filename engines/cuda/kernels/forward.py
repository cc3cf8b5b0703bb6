"""The forward recurrence: a kernel for one stage of one step, and a persistent one for a whole sequence."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from rnnl.engines.cells import Constants, Inputs, Stage
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, GateSums, Words, places, prepared
from rnnl.engines.cuda.kernels.intrinsics import ScalarMath, load_number, store_number
from rnnl.engines.cuda.kernels.schedule import VALID
from rnnl.engines.cuda.kernels.trace import F32, I8, I32, WARP, Kernel, Value, Variable
from rnnl.engines.cuda.tensor import CHUNK, TILE, Tensor
from rnnl.engines.runtime.precision import RANGES

STEP_THREADS = UNITS * COLUMNS
_STEP_WARPS = STEP_THREADS // WARP
_HELD_REGISTERS = {"f32": 160, "tf32": 72}  # of a thread's 255, for the weights of the persistent kernel


class Products(NamedTuple):
    """The operands' types: f32, tf32, bf16, f16, u8 or s8."""

    input: str
    recurrent: str


class Compensation(NamedTuple):
    """What turns the s32 sums of a matrix into real numbers."""

    weight_units: Tensor  # (D, gates, units): the real value of a weight's integer 1
    totals: Tensor  # likewise: the sums of the weights, for an operand with a shift
    row_units: Tensor  # (D, T, N): the real value of the operand's integer 1


class StageJob(NamedTuple):
    """What both passes know of a stage. Tensors are (D, T, N, ...) in each direction's own order, and padded."""

    weights: Tensor  # in tiles
    operand: Tensor
    h: Tensor  # before the step
    c: Tensor  # as the stage reads it
    tape: Tensor  # (..., sums, units)
    peephole: Tensor  # (D, 3, units)
    attention: Tensor
    levels: Tensor
    chunks: int
    steps: int
    batch: int
    units: int  # without the padding
    constants: Constants


class ForwardJob(NamedTuple):
    common: StageJob
    inputs: Tensor  # (..., gates, units): the input product
    bias: Tensor  # (D, rows, units)
    out: Tensor
    new_c: Tensor
    of_input: Compensation
    of_recurrent: Compensation
    keeps_h: int  # at a step that is not valid; otherwise h becomes ``blank``
    blank: float


def cell_inputs(k: Kernel, stage: Stage, job: Any, place: Sequence[Value], with_h: bool) -> Inputs:
    """All that a stage takes besides its sums. ``place`` is a direction, a step, a row and a unit."""
    direction, *_, unit = place
    return Inputs(
        (),
        load_number(job.h[place], stage.state_type) if with_h else None,
        k.load(job.c[place], F32) if stage.reads_c else None,
        [k.load(job.peephole[direction, gate, unit], F32, constant=True) for gate in range(3 * stage.peephole)],
        k.load(job.attention[place[:3]], F32, constant=True) if stage.attention else None,
        job.constants,
    )


def is_valid(k: Kernel, job: Any, place: Sequence[Value]) -> Value:
    return k.load(job.levels[place[:3]], I8, constant=True).equals(VALID)


def block_product(k: Kernel, kind: str, gates: int, job: Any, rows: Sequence[Value], chunks: Value) -> list[Value]:
    """Each gate's sum at the thread's place. The warps split the depth; ``rows`` has the weights' first row in each."""
    first_row, _, direction = k.block()
    quarter, sums = (k.lane & 3) * QUARTER, GateSums(k, kind, gates)
    operand = job.operand[direction, k.step] + quarter

    def add(chunk: Value) -> None:
        def column(number: Value) -> Words:
            row = (first_row * COLUMNS + number).at_most(job.batch - 1)
            return k.load_words(operand + row * job.operand.strides[2] + chunk * CHUNK, constant=True)

        sums.add([_weights(k, kind, job, row, chunk) for row in rows], column)

    # Several chunks at a time, as far as the registers allow, so that their loads overlap.
    stride = _STEP_WARPS * max(1, (2 if kind == "f32" else 8 if gates > 1 else 4) // gates)
    whole = chunks // stride * stride if stride > _STEP_WARPS else chunks
    with k.loop(k.warp, whole, stride) as chunk:
        for offset in range(0, stride, _STEP_WARPS):
            add(chunk + offset)
    if stride > _STEP_WARPS:
        with k.loop(whole + k.warp, chunks, _STEP_WARPS) as chunk:
            add(chunk)

    pitch = UNITS + 4  # which keeps the columns of a warp's stores in different banks
    shared, plane = k.shared(_STEP_WARPS * gates * COLUMNS * pitch * 4), COLUMNS * pitch * 4
    results = sums.results()
    for place, values in zip(places(k), results):
        for gate, value in enumerate(values):
            k.store(shared((k.warp * gates + gate) * plane + (place.column * pitch + place.unit) * 4), value)
    k.barrier()
    own, totals = (k.thread // UNITS * pitch + k.thread % UNITS) * 4, []
    for gate in range(gates):
        parts = [k.load(shared(own + (w * gates + gate) * plane), results[0][0].type) for w in range(_STEP_WARPS)]
        totals.append(sum(parts[1:], parts[0]))
    return totals


def step_place(k: Kernel, job: Any) -> tuple[tuple[Value, ...], Value]:
    """A thread's direction, step, row and unit, and whether that row exists. The last row stands in for the rest."""
    rows, units, direction = k.block()
    row = rows * COLUMNS + k.thread // UNITS
    return (direction, k.step, row.at_most(job.batch - 1), units * UNITS + k.thread % UNITS), row < job.batch


def forward_step(k: Kernel, stage: Stage, last: bool, products: Products, taped: bool) -> int:
    job = records.read(k, ForwardJob)
    common = job.common
    (_, units, direction), (place, exists) = k.block(), step_place(k, common)
    rows = [common.weights.row(direction, gate, units * UNITS) for gate in stage.recurrent_gates]
    early = _early_terms(k, stage, products, job, place)  # in flight during the product
    recurrent = block_product(k, products.recurrent, len(rows), common, rows, common.chunks)
    with k.when(exists):
        inputs = cell_inputs(k, stage, common, place, last or stage.reads_h)
        z = _sums(k, stage, job, place, early, recurrent)
        out, c = _advance(stage, last, job, place, inputs._replace(z=z), is_valid(k, common, place))
        store_number(job.out[place], stage.state_type, out)
        if stage.writes_c:
            k.store(job.new_c[place], c)
        for plane, value in enumerate(z if taped else ()):
            k.store(common.tape[(*place[:3], plane, place[3])], value)
    return STEP_THREADS


def persistent_columns(kind: str) -> int:
    """The rows of the batch that a block takes. Tensor cores do eight for the price of one; FMAs do not."""
    return 1 if kind == "f32" else COLUMNS


def persistent(k: Kernel, stages: tuple[Stage, ...], kind: str, width: int) -> int:
    """A warp owns 16 units for all steps, with its weights and c in registers. Operands pass through shared memory."""
    jobs = [records.read(k, ForwardJob, position) for position in range(len(stages))]
    first, state_type = jobs[0].common, stages[0].state_type
    block, _, direction = k.block()
    columns, chunks = persistent_columns(kind), width * state_type.itemsize // CHUNK
    pitch = (chunks | 1) * CHUNK  # odd, so that two rows do not meet in the banks
    shared = k.shared(2 * columns * pitch)  # two operands, written and read in turn

    # What exceeds the registers is loaded at each step, from the first-level cache.
    held_chunks = (_HELD_REGISTERS.get(kind, 96) - 32 * stages[0].peephole) // (
        8 * sum(len(stage.recurrent_gates) for stage in stages)
    )
    rows = [
        [job.common.weights.row(direction, gate, k.warp * UNITS) for gate in stage.recurrent_gates]
        for stage, job in zip(stages, jobs)
    ]
    held = [
        [[_weights(k, kind, job.common, row, chunk) for row in gates] for chunk in range(min(chunks, held_chunks))]
        for job, gates in zip(jobs, rows)
    ]

    def operand(turn: Value, chunk: Value | int, column: Value) -> Words:
        return k.load_words(shared(((turn & 1) * columns + column) * pitch + chunk * CHUNK + (k.lane & 3) * QUARTER))

    distinct = (k.lane & int(columns == 1)).equals(0)

    class Cell:
        def __init__(self, unit: Value, column: Value) -> None:
            self.unit, self.row = k.warp * UNITS + unit, (block * columns + column).at_most(first.batch - 1)
            self.owned = distinct & (block * columns + column < first.batch)
            self.slot = column * pitch + self.unit * state_type.itemsize
            start = cell_inputs(k, stages[0], first, self.at(k.step), True)
            self.h, self.c = Variable(start.h), Variable(start.c or start.h)

        def at(self, step: Value) -> tuple[Value, ...]:
            return direction, step, self.row, self.unit

        def publish(self, value: Value, turn: Value) -> None:
            with k.when(distinct):
                store_number(shared((turn & 1) * (columns * pitch) + self.slot), state_type, value)

    cells = [Cell(*place) for place in places(k, columns)]
    for cell in cells:
        cell.publish(cell.h.value, k.step)
    k.barrier()
    with k.loop(0, first.steps) as step:
        for index, (stage, job) in enumerate(zip(stages, jobs)):
            turn, last = step * len(stages) + index, index == len(stages) - 1
            early = [_early_terms(k, stage, Products(kind, kind), job, cell.at(step)) for cell in cells]
            valid = [is_valid(k, first, cell.at(step)) for cell in cells]
            sums = GateSums(k, kind, len(stage.recurrent_gates), columns)
            for chunk, weights in enumerate(held[index]):
                sums.add(weights, partial(operand, turn, chunk))
            with k.loop(len(held[index]), k.constant(I32, chunks)) as late:
                weights = [_weights(k, kind, job.common, row, late, constant=False) for row in rows[index]]
                sums.add(weights, partial(operand, turn, late))
            for cell, terms, counts, recurrent in zip(cells, early, valid, sums.results()):
                place = cell.at(step)
                inputs = cell_inputs(k, stage, job.common, place, False)._replace(h=cell.h.value, c=cell.c.value)
                z = _sums(k, stage, job, place, terms, recurrent)
                out, c = _advance(stage, last, job, place, inputs._replace(z=z), counts)
                cell.publish(out, turn + 1)
                if stage.writes_c:
                    cell.c.value = c
                if last:
                    cell.h.value = out
                    with k.when(cell.owned):
                        store_number(job.out[place], state_type, out)
            k.barrier()
    for cell in cells if stages[0].reads_c else ():
        with k.when(cell.owned):
            k.store(jobs[0].new_c[cell.at(k.step)], cell.c.value)
    return width // UNITS * WARP


def _weights(k: Kernel, kind: str, job: Any, row: Value, chunk: Value | int, constant: bool = True) -> list[Words]:
    """A lane's part of a chunk of the 16 rows from ``row`` on."""
    start = row + k.lane * QUARTER + chunk * TILE
    return [prepared(kind, k.load_words(address, constant)) for address in (start, start + job.weights.by_tile)]


def _early_terms(k: Kernel, stage: Stage, products: Products, job: Any, place: Sequence[Value]) -> list[list[Value]]:
    """The terms of each sum that do not wait for the recurrent product."""
    direction, *_, unit = place
    sums: list[list[Value]] = []
    for gate, _, bias_row in stage.sums:
        sums.append([] if bias_row is None else [k.load(job.bias[direction, bias_row, unit], F32, constant=True)])
        if gate is not None:
            raw = k.load(job.inputs[(*place[:3], gate, unit)], I32 if products.input in RANGES else F32, True)
            sums[-1].append(_real(k, raw, job, job.of_input, gate, place))
    return sums


def _sums(
    k: Kernel, stage: Stage, job: Any, place: Sequence[Value], early: list[list[Value]], recurrent: Sequence[Value]
) -> list[Value]:
    late = {g: _real(k, raw, job, job.of_recurrent, g, place) for g, raw in zip(stage.recurrent_gates, recurrent)}
    sums = [terms + ([] if gate is None else [late[gate]]) for terms, (_, gate, _) in zip(early, stage.sums)]
    return [sum(terms[1:], terms[0]) for terms in sums]


def _real(k: Kernel, raw: Value, job: Any, how: Any, gate: int, place: Sequence[Value]) -> Value:
    if raw.type == F32:
        return raw
    direction, *_, unit = place
    scale, total = (k.load(view[direction, gate, unit], F32, constant=True) for view in (how.weight_units, how.totals))
    centred: Value = raw.cast("sitofp", F32) - job.common.constants.shift * total
    return centred * scale * k.load(how.row_units[place[:3]], F32, constant=True)


def _advance(
    stage: Stage, last: bool, job: Any, place: Sequence[Value], inputs: Inputs, valid: Value
) -> tuple[Value, Value]:
    """The stage's output and c. A step that is not valid leaves the states alone, and padding stays zero."""
    out, c, _ = stage(ScalarMath(), inputs)
    if last:
        out = valid.select(out, (job.keeps_h > 0).select(inputs.h, job.blank))
    if stage.reads_c and stage.writes_c:
        c = valid.select(c, inputs.c)
    return (place[3] < job.common.units).select(out, 0), c
