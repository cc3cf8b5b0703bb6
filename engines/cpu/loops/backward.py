"""The backward time loop, as a function from a phase's number to its work.

Chunks run last to first, and within one the layers top to bottom. With checkpoints, a chunk begins by running
forward again. A layer takes a phase to fetch its operands, one for each stage of each step, one for the gradient
of its input, and one for those of its weights.
"""

from rnnl.engines.cpu.loops.chunks import (
    LOAD,
    LOAD_WITH_GAPS,
    STORE,
    Chunk,
    blocks_of,
    blocks_of_step,
    chunk_of,
    length_of,
    load_parameters,
    load_state,
    locate,
    move_slots,
    part_of,
    store_state,
    tape_address,
)
from rnnl.engines.cpu.loops.forward import run_step, start_chunk
from rnnl.engines.cpu.loops.intrinsics import call
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Blocks, Operand, Result, group_of, hand_over, multiply_blocks, prepared
from rnnl.engines.cpu.loops.weight_gradients import sum_weights
from rnnl.engines.cpu.records import BLOCK, F32, BackwardJob, Job
from rnnl.engines.runtime.strips import WIDTH


@native
def _recall_h(job: Job, chunk: Chunk, layer: int, step: int, rows: int, to: int, pitch: int) -> None:
    tape, first_row, row_step = tape_address(job, chunk, layer, step)
    by_row = job.state * F32
    call(job.copy, to, pitch, F32, tape + job.tape.h + first_row * by_row, row_step * by_row, F32, rows, job.state, 0)


@native
def _fetch(back: BackwardJob, chunk: Chunk, layer: int, task: int, opening: bool) -> None:
    """Put the layer's input and each slot's previous h into buffers; at the top, the outputs' gradient too."""
    job = back.forward
    scratch, pitch = chunk.scratch, job.pitch
    if layer == job.layers - 1:
        how = LOAD_WITH_GAPS if job.repeats else LOAD
        move_slots(job, chunk, task, back.diff_dst_layer, scratch + back.dy, pitch, job.state, how)
    if layer == 0:
        move_slots(job, chunk, task, job.src_layer, scratch + job.x, job.x_pitch, job.input, LOAD)
    if job.attention.address:
        move_slots(job, chunk, task, job.attention, scratch + job.attention_column, F32, 1, LOAD)
    for step in range(*part_of(job, task, job.chunk)):
        slot, rows, _ = locate(job, chunk, step)
        h = scratch + back.h_before + slot * pitch
        if layer > 0:
            _recall_h(job, chunk, layer - 1, step, rows, scratch + job.x + slot * job.x_pitch, job.x_pitch)
        if step > 0 or (chunk.number > 0 and not job.tape.local):
            _recall_h(job, chunk, layer, step - 1, rows, h, pitch)
        else:
            tensor = job.saved_h if chunk.number else job.src_iter
            for row in range(rows):
                load_state(
                    job, chunk, tensor, chunk.number * job.by_checkpoint, layer, row, h + row * pitch, job.initial
                )
    if chunk.number == job.schedule.chunks - 1:
        for row in range(*part_of(job, task, chunk.rows)):
            place = scratch + (layer * job.rows + row) * pitch
            load_state(job, chunk, back.diff_dst_iter, 0, layer, row, place + back.dh, job.state)
            load_state(job, chunk, back.diff_dst_iter_c, 0, layer, row, place + back.dc, job.hidden * job.has_c)
            if job.initial != job.state and length_of(job, chunk, row) == 0:
                call(job.copy, place + back.dh, 0, F32, job.zeros, 0, F32, 1, job.initial, 0)
    first, last = blocks_of(job, task, job.hidden)
    units, rows = min(last * WIDTH, job.hidden) - first * WIDTH, job.bias_rows + job.peephole_rows
    if first < last:
        load_parameters(job, chunk, layer, first * WIDTH, units)
        if opening:
            totals = scratch + back.dparameters + layer * rows * pitch + first * BLOCK
            call(job.copy, totals, pitch, F32, job.zeros, 0, F32, rows, units, 0)


@native
def _run_step(back: BackwardJob, chunk: Chunk, layer: int, phase: int, task: int) -> None:
    """The pullback of one stage of one step, after the product that completes its output's gradient."""
    job = back.forward
    second = ~phase & (job.stages - 1)
    final, step = second == job.stages - 1, job.chunk - 1 - (phase >> (job.stages - 1))
    stage, shape = (back.second_stage, job.second_stage) if second else (back.first_stage, job.first_stage)
    slot, rows, _ = locate(job, chunk, step)
    if rows == 0:
        return
    first, last = blocks_of_step(job, task, step, shape.units)
    scratch, pitch = chunk.scratch, job.pitch
    state = scratch + layer * job.rows * pitch
    if final:  # its output went into the next step
        source, source_slot, to = back.first_stage, slot + rows, state + back.dh
        source_rows = locate(job, chunk, step + 1)[1] if step + 1 < job.chunk else 0
    else:
        source, source_slot, source_rows, to = back.second_stage, slot, rows, scratch + back.dmiddle
    u = source.recurrent
    dz = Operand(scratch + source.dz_recurrent + source_slot * source.dz_row, source.dz_row, source_rows, u.depth)
    if job.tasks > job.parts:
        hand_over(dz, 0, BLOCK, 0)
    dz = prepared(job, u, chunk.thread, chunk.again, dz)
    tape, first_row, row_step = tape_address(job, chunk, layer, step)
    totals = scratch + back.dparameters + layer * (job.bias_rows + job.peephole_rows) * pitch
    for turn in range((last - first + stage.group - 1) // stage.group):
        group = group_of(first, last, stage.group, step, turn)
        block, end, at = group.first, group.last, group.first * BLOCK
        multiply_blocks(job, chunk, u, layer, dz, group, Result(to + at, pitch, BLOCK, final * back.mixes_h))
        here, dz_at = scratch + slot * pitch + at, scratch + slot * stage.dz_row + at
        call(
            stage.cell,
            job,
            rows,
            min(end * WIDTH, shape.units) - block * WIDTH,
            scratch + job.parameters + at,
            here + back.h_before,
            scratch + job.attention_column + slot * F32,
            here + back.middle,
            here + back.dy if final else to + at,
            state + back.dh + at,
            state + back.dc + at,
            dz_at + stage.dz,
            dz_at + stage.dz_recurrent,
            stage.dz_row,
            stage.dz_gate,
            totals + at,
            scratch + back.dattention + slot * pitch + block * F32,
            tape + shape.tape + block * shape.tape_by_block,
            first_row,
            row_step,
            group.onward,
            -job.tape.by_step * (group.onward == 0),
        )


@native
def _pull_inputs(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    """The gradients of the state before the chunk and of the layer's input, and the transposes that follow need."""
    job, early, late = back.forward, back.first_stage, back.second_stage
    scratch, pitch, slots = chunk.scratch, job.pitch, locate(job, chunk, job.chunk)[0]
    first, last = blocks_of(job, task, job.initial)
    u, dh = early.recurrent, scratch + back.dh + layer * job.rows * pitch
    dz = Operand(scratch + early.dz_recurrent, early.dz_row, locate(job, chunk, 0)[1], u.depth)
    dz = prepared(job, u, chunk.thread, chunk.again, dz)
    multiply_blocks(
        job, chunk, u, layer, dz, Blocks(first, last, 0, 0), Result(dh + first * BLOCK, pitch, BLOCK, back.mixes_h)
    )
    # Every task reads the whole of one factor, so that should be the smaller.
    (first, last), top, bottom, again = blocks_of(job, task, job.input), 0, slots, chunk.again
    if slots > job.input and not early.input.plain.blocks:
        (top, bottom), first, last, again = part_of(job, task, slots), 0, (job.input + WIDTH - 1) // WIDTH, 0
    dx, dx_pitch = (scratch + back.dy, pitch) if layer else (scratch + back.dx, job.x_pitch)
    dx += top * dx_pitch + first * BLOCK
    for stage, adds in ((early, 0), (late, 1)):
        w = stage.input
        if w.gates:
            dz = Operand(scratch + stage.dz + top * stage.dz_row, stage.dz_row, bottom - top, w.depth)
            dz = prepared(job, w, chunk.thread, again, dz)
            multiply_blocks(job, chunk, w, layer, dz, Blocks(first, last, 0, 0), Result(dx, dx_pitch, BLOCK, adds))
    for source, source_pitch, target, width in (
        (job.x, job.x_pitch, back.x_transposed, job.input),
        (back.h_before, pitch, back.h_transposed, job.initial),
        (back.middle, pitch, back.middle_transposed, job.hidden * (job.stages - 1)),
    ):
        first, last = blocks_of(job, task, width)
        to, of = scratch + target + first * WIDTH * back.transposed_pitch, scratch + source + first * BLOCK
        call(job.copy, to, back.transposed_pitch, F32, of, F32, source_pitch, (last - first) * WIDTH, slots, 0)
    if back.diff_attention.address:
        first, last = part_of(job, task, slots)
        sums, others = scratch + back.dattention + first * pitch, (job.hidden - 1) // WIDTH
        call(job.copy, sums, pitch, 0, sums + F32, pitch, F32, last - first, others, 1)


@native
def _deliver(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    job, scratch = back.forward, chunk.scratch
    if layer == 0:
        output = back.diff_src_layer_reverse if chunk.direction else back.diff_src_layer
        move_slots(job, chunk, task, output, scratch + back.dx, job.x_pitch, job.input, STORE)
    if back.diff_attention.address:
        move_slots(job, chunk, task, back.diff_attention, scratch + back.dattention, job.pitch, 1, STORE)
    if chunk.number == 0:
        for row in range(*part_of(job, task, chunk.rows)):
            place = scratch + (layer * job.rows + row) * job.pitch
            store_state(job, chunk, back.diff_src_iter, 0, layer, row, place + back.dh, job.initial)
            store_state(job, chunk, back.diff_src_iter_c, 0, layer, row, place + back.dc, job.hidden)


@native
def enter(back: BackwardJob, team: int, phase: int, task: int, thread: int, again: int) -> int:
    job = back.forward
    step_phases = job.chunk * job.stages
    replay_phases = 1 + job.layers * step_phases if job.tape.local else 0
    turn, phase = divmod(phase, replay_phases + job.layers * (step_phases + 3))
    sweep, remaining = divmod(turn, job.schedule.chunks)
    chunk = chunk_of(job, team, sweep, job.schedule.chunks - 1 - remaining, thread, again)
    if phase < replay_phases:
        if phase:
            run_step(job, chunk, phase - 1, task)
        else:
            start_chunk(job, chunk, task, True)
        return 0
    layers_done, phase = divmod(phase - replay_phases, step_phases + 3)
    layer = job.layers - 1 - layers_done
    if phase == 0:
        _fetch(back, chunk, layer, task, turn == 0)
    elif phase <= step_phases:
        _run_step(back, chunk, layer, phase - 1, task)
    elif phase == step_phases + 1:
        _pull_inputs(back, chunk, layer, task)
    else:
        sum_weights(back, chunk, layer, task, turn == 0)
        _deliver(back, chunk, layer, task)
    return 0
