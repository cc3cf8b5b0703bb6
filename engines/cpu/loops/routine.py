"""One layer of a chunk, forward or backward: the phases before its steps, those of each step, and those after."""

import ctypes

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    BY_ROW,
    BY_SLOT,
    Area,
    Job,
    PhaseRecord,
    ProductRecord,
    Routine,
    Span,
    StageRecord,
)
from rnnl.engines.cpu.abi.signatures import Cursor, StageCall
from rnnl.engines.cpu.loops.chunks import Chunk, blocks_of, blocks_of_step, cursor_at, locate, part_of, row_in
from rnnl.engines.cpu.loops.exchanges import even_slots, exchange_at
from rnnl.engines.cpu.loops.intrinsics import call, record_at
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Blocks, Operand, Result, group_of, hand_over, multiply_blocks, prepared

_PHASE_BYTES, _STAGE_BYTES, _PRODUCT_BYTES = map(ctypes.sizeof, (PhaseRecord, StageRecord, ProductRecord))
_phase_at, _stage_at, _product_at = record_at(PhaseRecord), record_at(StageRecord), record_at(ProductRecord)


@native
def _run_kernel(
    job: Job,
    chunk: Chunk,
    stage: StageRecord,
    owner: int,
    at: Cursor,
    top: int,
    bottom: int,
    blocks: Blocks,
    onward: int,
) -> None:
    """``onward`` is 1 if the next step follows this one on the tape, and -1 if it precedes it."""
    call(
        stage.kernel,
        StageCall(
            stage=stage,
            scratch=chunk.scratch,
            private=job.private + chunk.thread * job.by_thread,
            team=chunk.team,
            owner=owner,
            at=at,
            first_row=top,
            last_row=bottom,
            first_block=blocks.first,
            last_block=blocks.last,
            blocks_ahead=blocks.onward,
            tape_ahead=0 if blocks.onward else onward * job.tape.by_step,
        ),
    )


@native
def _in_step(chunk: Chunk, area: Area, at: Cursor) -> int:
    return row_in(
        chunk, area, at.layer, 0 if area.index == BY_ROW else at.slot if area.index == BY_SLOT else at.previous
    )


@native
def _step_stage(
    job: Job, chunk: Chunk, stage: StageRecord, at: Cursor, step: int, task: int, late_rows: int, onward: int
) -> None:
    """A task's blocks of units, a group at a time. The step that ran before has ``late_rows``."""
    first, last = blocks_of_step(job, task, step, stage.units)
    for turn in range(-1, (last - first + stage.group - 1) // stage.group):  # the first only prepares the operands
        group = group_of(first, last, stage.group, step, turn)
        for place in range(stage.products.first, stage.products.end, _PRODUCT_BYTES):
            product = _product_at(place)
            matrix, result, pitch = product.matrix, product.result, product.operand.by_row
            address = _in_step(chunk, product.operand, at) + product.late * at.rows * pitch
            operand = Operand(address, pitch, late_rows if product.late else at.rows, matrix.depth)
            if turn < 0 and job.tasks > job.parts:
                out = stage.awaited
                own = _in_step(chunk, out, at) + first * out.by_block
                hand_over(operand, own, max(out.by_row, BLOCK), (last - first) * out.by_block)
            operand = prepared(job, matrix, chunk.thread, chunk.again or turn >= 0, operand)
            if turn < 0:
                continue
            if product.fresh:
                to = Result(job.private + chunk.thread * job.by_thread + result.offset, BLOCK, at.rows * BLOCK, 0)
            else:
                to = Result(
                    _in_step(chunk, result, at) + group.first * result.by_block, result.by_row, BLOCK, product.adds
                )
            multiply_blocks(job, chunk, matrix, at.layer, operand, group, to)
        if stage.kernel and turn >= 0:
            _run_kernel(job, chunk, stage, task // job.parts, at, 0, at.rows, group, onward)


@native
def multiply_slots(job: Job, chunk: Chunk, stages: Span, layer: int, task: int) -> None:
    """The stages' products for all the slots at once; a late one, for those of the step that ran last."""
    for stage_place in range(stages.first, stages.end, _STAGE_BYTES):
        stage = _stage_at(stage_place)
        for place in range(stage.products.first, stage.products.end, _PRODUCT_BYTES):
            product = _product_at(place)
            matrix, result, again = product.matrix, product.result, chunk.again
            top, bottom = 0, locate(job, chunk, 0)[1] if product.late else locate(job, chunk, job.chunk)[0]
            first, last = blocks_of(job, task, stage.units)
            # Every task reads the whole of one factor, so that should be the smaller.
            free = not (stage.kernel or result.by_owner or product.late or matrix.plain.blocks or matrix.plain.kernel)
            if free and bottom > stage.units * matrix.planes:
                (top, bottom), first, last, again = part_of(job, task, bottom), 0, (stage.units + WIDTH - 1) // WIDTH, 0
            source, pitch = row_in(chunk, product.operand, layer, 0), product.operand.by_row
            if product.source and layer == 0 and exchange_at(product.source).layer < 0:
                source, pitch = even_slots(job, chunk, exchange_at(product.source))
            operand = prepared(
                job, matrix, chunk.thread, again, Operand(source + top * pitch, pitch, bottom - top, matrix.depth)
            )
            to = row_in(chunk, result, layer, top) + task // job.parts * result.by_owner + first * result.by_block
            multiply_blocks(
                job,
                chunk,
                matrix,
                layer,
                operand,
                Blocks(first, last, 0, 0),
                Result(to, result.by_row, result.by_block // matrix.planes, product.adds),
            )


@native
def _run_over_steps(job: Job, chunk: Chunk, phase: PhaseRecord, layer: int, task: int) -> None:
    multiply_slots(job, chunk, phase.stages, layer, task)
    top, bottom = part_of(job, task, locate(job, chunk, job.chunk)[0])
    for place in range(phase.stages.first, phase.stages.end, _STAGE_BYTES):
        stage = _stage_at(place)
        first, last = (0, stage.group) if phase.by_rows else blocks_of(job, task, stage.units)
        for step in range(job.chunk if stage.kernel else 0):
            at = cursor_at(job, chunk, layer, step)
            low, high = (max(0, top - at.slot), min(at.rows, bottom - at.slot)) if phase.by_rows else (0, at.rows)
            owner = task if phase.by_rows else task // job.parts
            if low < high:
                _run_kernel(job, chunk, stage, owner, at, low, high, Blocks(first, last, 0, 0), 1)


@native
def _run_step(job: Job, chunk: Chunk, routine: Routine, layer: int, turn: int, first: int, end: int, task: int) -> None:
    """The phases between two addresses, of the step whose turn it is."""
    step, onward = (job.chunk - 1 - turn, -1) if routine.backward else (turn, 1)
    at = cursor_at(job, chunk, layer, step)
    late_rows = locate(job, chunk, step + 1)[1] if routine.backward and turn else 0
    for phase_place in range(first, end if at.rows else first, _PHASE_BYTES):
        phase = _phase_at(phase_place)
        for place in range(phase.stages.first, phase.stages.end, _STAGE_BYTES):
            stage = _stage_at(place)
            if phase.by_rows:
                top, bottom = part_of(job, task, at.rows)
                _run_kernel(job, chunk, stage, task, at, top, bottom, Blocks(0, stage.group, 0, 0), onward)
            else:  # only weights are worth walking backwards
                _step_stage(
                    job,
                    chunk,
                    stage,
                    at,
                    turn if stage.products.end > stage.products.first else 0,
                    task,
                    late_rows,
                    onward,
                )


@native
def run_phase(job: Job, chunk: Chunk, routine: Routine, layer: int, phase: int, task: int) -> None:
    """``phase`` counts from the layer's first."""
    later = phase - routine.before_phases
    if 0 <= later < routine.step_phases:
        if later == 0:
            multiply_slots(job, chunk, routine.opening, layer, task)
        turn, turns, first, end = 0, job.chunk, routine.step.first, routine.step.end
        if routine.by_step:
            turn, part = divmod(later, routine.by_step)
            turns, first, end = turn + 1, first + part * _PHASE_BYTES, first + (part + 1) * _PHASE_BYTES
        while turn < turns:
            _run_step(job, chunk, routine, layer, turn, first, end, task)
            turn += 1
        return
    span, phase = (routine.before, phase) if later < 0 else (routine.after, later - routine.step_phases)
    if span.first + phase * _PHASE_BYTES < span.end:
        _run_over_steps(job, chunk, _phase_at(span.first + phase * _PHASE_BYTES), layer, task)
