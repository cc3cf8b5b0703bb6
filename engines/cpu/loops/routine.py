"""One layer of a chunk, forward or backward: the phases before its steps, those of each step, and those after."""

import ctypes

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.fields import Span
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    BY_ROW,
    BY_SLOT,
    Area,
    Job,
    PhaseRecord,
    ProductRecord,
    Routine,
    StageRecord,
)
from rnnl.engines.cpu.abi.signatures import Cursor, StageCall
from rnnl.engines.cpu.loops.chunks import Chunk, blocks_of, blocks_of_step, cursor_at, locate, part_of, row_in
from rnnl.engines.cpu.loops.exchanges import even_slots, exchange_at
from rnnl.engines.cpu.loops.intrinsics import call, record_at
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Blocks, Operand, Result, group_of, multiply_blocks, prefetch_shared, prepared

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
    """Runs a stage's kernel. ``onward`` is 1 if the next step follows this one on the tape, and otherwise -1."""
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
    """The address of a step's first row in a buffer."""
    row = 0 if area.index == BY_ROW else at.slot if area.index == BY_SLOT else at.previous
    return row_in(chunk, area, at.layer, row)


@native
def _step_stage(
    job: Job, chunk: Chunk, stage: StageRecord, at: Cursor, step: int, task: int, late_rows: int, onward: int
) -> None:
    """Runs one stage of one step on a task's blocks, a group at a time. The step that ran before has ``late_rows``."""
    first, last = blocks_of_step(job, task, step, stage.units)
    for turn in range(-1, (last - first + stage.group - 1) // stage.group):  # the first only prepares the operands
        group = group_of(first, last, stage.group, step, turn)
        for address in range(stage.products.first, stage.products.end, _PRODUCT_BYTES):
            product = _product_at(address)
            matrix, result = product.matrix, product.result
            pitch = product.operand.by_row
            source = _in_step(chunk, product.operand, at) + product.late * at.rows * pitch
            operand = Operand(source, pitch, late_rows if product.late else at.rows, matrix.depth)
            if turn < 0 and job.tasks > job.parts:  # there are other shares
                out = stage.awaited
                own = _in_step(chunk, out, at) + first * out.by_block
                prefetch_shared(operand, own, max(out.by_row, BLOCK), (last - first) * out.by_block)
            operand = prepared(job, matrix, chunk.thread, chunk.again or turn >= 0, operand)
            if turn < 0:
                continue
            if product.fresh:
                to = Result(job.private + chunk.thread * job.by_thread + result.offset, BLOCK, at.rows * BLOCK, 0)
            else:
                first_block = _in_step(chunk, result, at) + group.first * result.by_block
                to = Result(first_block, result.by_row, BLOCK, product.adds)
            multiply_blocks(job, chunk, matrix, at.layer, operand, group, to)
        if stage.kernel and turn >= 0:
            _run_kernel(job, chunk, stage, task // job.parts, at, 0, at.rows, group, onward)


@native
def multiply_slots(job: Job, chunk: Chunk, stages: Span, layer: int, task: int) -> None:
    """Runs a task's part of the stages' products on all the slots at once; a late one, on the step that ran last."""
    for stage_address in range(stages.first, stages.end, _STAGE_BYTES):
        stage = _stage_at(stage_address)
        for address in range(stage.products.first, stage.products.end, _PRODUCT_BYTES):
            product = _product_at(address)
            if layer < product.lowest_layer:
                continue
            matrix, result = product.matrix, product.result
            again = chunk.again
            top = 0
            bottom = locate(job, chunk, 0)[1] if product.late else locate(job, chunk, job.chunk)[0]
            first, last = blocks_of(job, task, stage.units)
            # Every task reads the whole of one factor, so that should be the smaller.
            by_units = stage.kernel or result.by_owner or product.late or matrix.plain.blocks or matrix.plain.in_place
            if not by_units and bottom > stage.units * matrix.planes:
                top, bottom = part_of(job, task, bottom)
                first, last = 0, (stage.units + WIDTH - 1) // WIDTH
                again = 0
            source, pitch = row_in(chunk, product.operand, layer, 0), product.operand.by_row
            if product.source and layer == 0 and exchange_at(product.source).layer < 0:
                source, pitch = even_slots(job, chunk, exchange_at(product.source))
            operand = Operand(source + top * pitch, pitch, bottom - top, matrix.depth)
            operand = prepared(job, matrix, chunk.thread, again, operand)
            corner = row_in(chunk, result, layer, top) + task // job.parts * result.by_owner + first * result.by_block
            to = Result(corner, result.by_row, result.by_block // matrix.planes, product.adds)
            multiply_blocks(job, chunk, matrix, layer, operand, Blocks(first, last, 0, 0), to)


@native
def _run_over_steps(job: Job, chunk: Chunk, phase: PhaseRecord, layer: int, task: int) -> None:
    """Runs a phase before the steps or after them: its products at once, and then its kernels step by step."""
    multiply_slots(job, chunk, phase.stages, layer, task)
    slots = locate(job, chunk, job.chunk)[0]
    top, bottom = (0, slots) if phase.heads > 1 else part_of(job, task, slots)
    for address in range(phase.stages.first, phase.stages.end, _STAGE_BYTES):
        stage = _stage_at(address)
        first, last = (0, stage.group) if phase.by_rows else blocks_of(job, task, stage.units)
        if phase.heads > 1:
            first, last = part_of(job, task, phase.heads)
        for step in range(job.chunk if stage.kernel and first < last else 0):
            at = cursor_at(job, chunk, layer, step)
            low, high = (max(0, top - at.slot), min(at.rows, bottom - at.slot)) if phase.by_rows else (0, at.rows)
            owner = task if phase.by_rows else task // job.parts
            if low < high:
                _run_kernel(job, chunk, stage, owner, at, low, high, Blocks(first, last, 0, 0), 1)


@native
def _run_step(
    job: Job, chunk: Chunk, routine: Routine, layer: int, turn: int, first: int, end: int, task: int, heads: Blocks
) -> None:
    """Runs the phases whose records lie from ``first`` to ``end``, for the step whose turn it is."""
    step, onward = (job.chunk - 1 - turn, -1) if routine.backward else (turn, 1)
    at = cursor_at(job, chunk, layer, step)
    late_rows = locate(job, chunk, step + 1)[1] if routine.backward and turn else 0
    for phase_address in range(first, end if at.rows else first, _PHASE_BYTES):
        phase = _phase_at(phase_address)
        for address in range(phase.stages.first, phase.stages.end, _STAGE_BYTES):
            stage = _stage_at(address)
            if routine.heads > 1:
                _run_kernel(job, chunk, stage, task, at, 0, at.rows, heads, onward)
            elif phase.by_rows:
                top, bottom = part_of(job, task, at.rows)
                _run_kernel(job, chunk, stage, task, at, top, bottom, Blocks(0, stage.group, 0, 0), onward)
            else:  # only weights are worth walking backwards
                order = turn if stage.products.end > stage.products.first else 0
                _step_stage(job, chunk, stage, at, order, task, late_rows, onward)


@native
def run_phase(job: Job, chunk: Chunk, routine: Routine, layer: int, phase: int, task: int) -> None:
    """Runs one task of a layer's phase. They are numbered: those before the steps, those of all steps, those after."""
    step_phase = phase - routine.before_phases
    if 0 <= step_phase < routine.step_phases:
        if step_phase == 0:
            multiply_slots(job, chunk, routine.opening, layer, task)
        first_turn, end_turn = 0, job.chunk
        first, end = routine.step.first, routine.step.end
        if routine.by_step:  # just one phase of one step
            first_turn, position = divmod(step_phase, routine.by_step)
            end_turn = first_turn + 1
            first, end = first + position * _PHASE_BYTES, first + (position + 1) * _PHASE_BYTES
        first_head, end_head = part_of(job, task, routine.heads) if routine.heads > 1 else (0, 1)
        head = end_head if job.replays_by_head and not routine.backward else first_head
        while head < end_head:
            earlier = (head - first_head) * job.replays_by_head
            heads = Blocks(head, min(head + routine.heads_at_once, end_head), 0, earlier)
            for turn in range(end_turn * job.replays_by_head):
                _run_step(
                    job, chunk, job.routine, layer, turn, job.routine.step.first, job.routine.step.end, task, heads
                )
            for turn in range(first_turn, end_turn):
                _run_step(job, chunk, routine, layer, turn, first, end, task, heads)
            head = heads.last
        return
    span, position = (routine.before, phase) if step_phase < 0 else (routine.after, step_phase - routine.step_phases)
    if span.first + position * _PHASE_BYTES < span.end:
        _run_over_steps(job, chunk, _phase_at(span.first + position * _PHASE_BYTES), layer, task)
