"""The forward time loop, as a function from a phase's number to its work.

A team sweeps over its rows chunk by chunk. Before each chunk, and after the last, one phase exchanges data with
the caller's tensors. Then every layer runs the chunk, with a phase for each stage of each step.
"""

from rnnl.engines.cpu.loops.chunks import (
    LOAD,
    STORE,
    STORE_INTO_GAPS,
    Chunk,
    blocks_of_step,
    chunk_of,
    even_slots,
    length_of,
    load_parameters,
    load_state,
    locate,
    move_slots,
    part_of,
    store_state,
    tape_address,
)
from rnnl.engines.cpu.loops.intrinsics import call
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Blocks, Operand, Result, group_of, hand_over, multiply_blocks, prepared
from rnnl.engines.cpu.records import BLOCK, F32, Job
from rnnl.engines.runtime.strips import WIDTH


@native
def _state_of(job: Job, chunk: Chunk, layer: int, row: int) -> tuple[int, int]:
    """Where a row has the h from before the chunk, and its c."""
    row += layer * job.rows
    return chunk.scratch + job.h + row * job.state_pitch, chunk.scratch + job.c + row * job.pitch


@native
def start_chunk(job: Job, chunk: Chunk, task: int, restores: bool) -> None:
    """Fetch the inputs, and the states if they come from outside: the initial ones, or a checkpoint's."""
    if not job.x_in_place:
        move_slots(job, chunk, task, job.src_layer, chunk.scratch + job.x, job.x_pitch, job.input, LOAD)
    if job.attention.address:
        move_slots(job, chunk, task, job.attention, chunk.scratch + job.attention_column, F32, 1, LOAD)
    if chunk.number > 0 and not restores and not job.saved_h.address:
        return
    checkpoint = chunk.number * job.by_checkpoint
    for layer in range(job.layers):
        for row in range(*part_of(job, task, chunk.rows)):
            (h, c), length = _state_of(job, chunk, layer, row), length_of(job, chunk, row)
            if chunk.number == 0:
                load_state(job, chunk, job.src_iter, 0, layer, row, h, job.initial)
                load_state(job, chunk, job.src_iter_c, 0, layer, row, c, job.hidden * job.has_c)
                if length == 0 and job.initial != job.state:  # a state of another width cannot be handed on
                    call(job.copy_states, h, 0, job.state_size, job.filler, 0, job.state_size, 1, job.state, 0)
            elif length > chunk.first_step and restores:
                load_state(job, chunk, job.saved_h, checkpoint, layer, row, h, job.state)
                load_state(job, chunk, job.saved_c, checkpoint, layer, row, c, job.hidden * job.has_c)
            elif length > chunk.first_step:
                store_state(job, chunk, job.saved_h, checkpoint, layer, row, h, job.state)
                store_state(job, chunk, job.saved_c, checkpoint, layer, row, c, job.hidden * job.has_c)


@native
def _finish_chunk(job: Job, chunk: Chunk, task: int) -> None:
    """Deliver the outputs, and keep each row's last h as its state."""
    pitch, by_layer = job.state_pitch, job.chunk * job.rows * job.state_pitch
    y, output = chunk.scratch + job.y, job.dst_layer_reverse if chunk.direction else job.dst_layer
    how = STORE_INTO_GAPS if job.repeats else STORE
    move_slots(job, chunk, task, output, y + (job.layers - 1) * by_layer, pitch, job.state, how)
    located = slot = 0
    for row in range(*part_of(job, task, chunk.rows)):
        steps = min(job.chunk, length_of(job, chunk, row) - chunk.first_step)
        if steps > 0 and steps != located:
            located, slot = steps, locate(job, chunk, steps - 1)[0]
        for layer in range(job.layers):
            before, c = _state_of(job, chunk, layer, row)
            h = y + layer * by_layer + (slot + row) * pitch if steps > 0 else before
            if chunk.number == job.schedule.chunks - 1:
                store_state(job, chunk, job.dst_iter, 0, layer, row, h, job.state)
                store_state(job, chunk, job.dst_iter_c, 0, layer, row, c, job.hidden)
            elif steps > 0:
                call(job.copy_states, before, 0, job.state_size, h, 0, job.state_size, 1, job.state, 0)


@native
def run_step(job: Job, chunk: Chunk, phase: int, task: int) -> None:
    """One stage of one step of one layer, for a task's blocks of units. ``phase`` counts from the chunk's first."""
    second = phase & (job.stages - 1)
    layer, step = divmod(phase >> (job.stages - 1), job.chunk)
    stage = job.second_stage if second else job.first_stage
    slot, rows, rows_before = locate(job, chunk, step)
    if rows == 0:
        return
    first, last = blocks_of_step(job, task, step, stage.units)
    scratch, pitch, by_layer = chunk.scratch, job.state_pitch, job.chunk * job.rows * job.state_pitch
    y, w, u = scratch + job.y + layer * by_layer, stage.input, stage.recurrent
    zx = scratch + stage.zx + task // job.parts * stage.zx_by_share
    if step == 0 and w.gates:
        if first < last and not second:
            load_parameters(job, chunk, layer, first * WIDTH, min(last * WIDTH, stage.units) - first * WIDTH)
        source, source_pitch = (y - by_layer, pitch) if layer else (scratch + job.x, job.x_pitch)
        if job.x_in_place and layer == 0:
            source, source_pitch = even_slots(job, chunk, job.src_layer)
        x = Operand(source, source_pitch, locate(job, chunk, job.chunk)[0], w.depth)
        x = prepared(job, w, chunk.thread, chunk.again, x)
        multiply_blocks(
            job,
            chunk,
            w,
            layer,
            x,
            Blocks(first, last, 0, 0),
            Result(zx + first * w.gates * BLOCK, stage.zx_row, BLOCK, 0),
        )

    (before, c), by_block = _state_of(job, chunk, layer, 0), WIDTH * job.state_size
    h = y + (slot - rows_before) * pitch if step else before
    operand = Operand(scratch + job.middle if second else h, pitch, rows, u.depth)
    out = y + slot * pitch if second == job.stages - 1 else scratch + job.middle
    if job.tasks > job.parts:
        hand_over(operand, out + first * by_block, pitch, (last - first) * by_block)
    operand = prepared(job, u, chunk.thread, chunk.again, operand)
    zh = job.private + chunk.thread * job.by_thread + stage.zh
    tape, first_row, row_step = tape_address(job, chunk, layer, step)
    for turn in range((last - first + stage.group - 1) // stage.group):
        group = group_of(first, last, stage.group, step, turn)
        block, end, at = group.first, group.last, group.first * BLOCK
        multiply_blocks(job, chunk, u, layer, operand, group, Result(zh, BLOCK, rows * BLOCK, 0))
        call(
            stage.cell,
            job,
            rows,
            min(end * WIDTH, stage.units) - block * WIDTH,
            zx + slot * stage.zx_row + at * w.gates,
            stage.zx_row,
            zh,
            scratch + job.parameters + at,
            h + block * by_block,
            c + at,
            out + block * by_block,
            scratch + job.attention_column + slot * F32,
            tape + job.tape.h + at,
            tape + stage.tape + block * stage.tape_by_block,
            first_row,
            row_step,
            group.onward,
            job.tape.by_step * (group.onward == 0),
        )


@native
def enter(job: Job, team: int, phase: int, task: int, thread: int, again: int) -> int:
    by_chunk = 1 + job.layers * job.chunk * job.stages
    sweep, phase = divmod(phase, job.schedule.chunks * by_chunk + 1)
    number, phase = divmod(phase, by_chunk)
    chunk = chunk_of(job, team, sweep, number, thread, again)
    if phase:
        run_step(job, chunk, phase - 1, task)
        return 0
    if number > 0:
        _finish_chunk(job, chunk_of(job, team, sweep, number - 1, thread, again), task)
    if number < job.schedule.chunks:
        start_chunk(job, chunk, task, False)
    return 0
