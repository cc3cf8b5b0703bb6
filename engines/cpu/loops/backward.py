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
    chunk_of,
    length_of,
    load_parameters,
    load_state,
    locate,
    move_slots,
    store_state,
    tape_address,
)
from rnnl.engines.cpu.loops.forward import run_step, start_chunk
from rnnl.engines.cpu.loops.native import call, native
from rnnl.engines.cpu.loops.product import multiply
from rnnl.engines.cpu.records import BLOCK, F32, BackwardJob, Gradients, Job, Matrix
from rnnl.engines.strips import WIDTH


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
    for step in range(job.chunk * task // job.tasks, job.chunk * (task + 1) // job.tasks):
        slot, rows, _ = locate(job, chunk, step)
        h = scratch + back.h_before + slot * pitch
        if layer > 0:
            tape, tape_row = tape_address(job, chunk, layer - 1, step)
            x = scratch + job.x + slot * job.x_pitch
            call(job.copy, x, job.x_pitch, F32, tape + job.tape.h, tape_row, F32, rows, job.state, 0)
        if step > 0 or (chunk.number > 0 and not job.tape.local):
            tape, tape_row = tape_address(job, chunk, layer, step - 1)
            call(job.copy, h, pitch, F32, tape + job.tape.h, tape_row, F32, rows, job.state, 0)
        else:
            tensor = job.saved_h if chunk.number else job.src_iter
            for row in range(rows):
                load_state(
                    job, chunk, tensor, chunk.number * job.by_checkpoint, layer, row, h + row * pitch, job.initial
                )
    if chunk.number == job.schedule.chunks - 1:
        for row in range(chunk.rows * task // job.tasks, chunk.rows * (task + 1) // job.tasks):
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
def _pull(
    job: Job,
    chunk: Chunk,
    matrix: Matrix,
    layer: int,
    first: int,
    last: int,
    rows: int,
    dz: int,
    dz_row: int,
    to: int,
    to_row: int,
    adds: bool,
) -> None:
    """dz·Wᵀ, for some blocks of W's inputs."""
    b = matrix.address + layer * matrix.by_layer + chunk.direction * matrix.by_direction + first * matrix.by_strip
    to, next_b = to + first * BLOCK, b + (last - first) * matrix.by_strip
    multiply(
        job.tiles, rows, last - first, matrix.depth, dz, dz_row, b, matrix.by_strip, to, to_row, BLOCK, adds, next_b
    )


@native
def _run_step(back: BackwardJob, chunk: Chunk, layer: int, phase: int, task: int) -> None:
    """The pullback of one stage of one step, after the product that completes its output's gradient."""
    job = back.forward
    second = ~phase & (job.stages - 1)
    final, step = second == job.stages - 1, job.chunk - 1 - (phase >> (job.stages - 1))
    stage, shape = (back.second_stage, job.second_stage) if second else (back.first_stage, job.first_stage)
    slot, rows, _ = locate(job, chunk, step)
    backwards = step & 1
    if backwards and job.parts > 1:
        task += job.parts - 1 - 2 * (task % job.parts)
    first, last = blocks_of(job, task, shape.units)
    if rows == 0 or first == last:
        return
    scratch, pitch = chunk.scratch, job.pitch
    state = scratch + layer * job.rows * pitch
    if final:  # its output went into the next step
        source, source_slot, to = back.first_stage, slot + rows, state + back.dh
        source_rows = locate(job, chunk, step + 1)[1] if step + 1 < job.chunk else 0
    else:
        source, source_slot, source_rows, to = back.second_stage, slot, rows, scratch + back.dmiddle
    dz, adds = scratch + source.dz_recurrent + source_slot * source.dz_row, final and back.mixes_h != 0
    tape, tape_row = tape_address(job, chunk, layer, step)
    totals = scratch + back.dparameters + layer * (job.bias_rows + job.peephole_rows) * pitch
    groups = (last - first + stage.group - 1) // stage.group
    for turn in range(groups):
        block = first + (groups - 1 - turn if backwards else turn) * stage.group
        end, at = min(block + stage.group, last), block * BLOCK
        _pull(job, chunk, source.recurrent, layer, block, end, source_rows, dz, source.dz_row, to, pitch, adds)
        here, dz_at = scratch + slot * pitch + at, scratch + slot * stage.dz_row + at
        call(
            stage.cell,
            job,
            rows,
            min(end * WIDTH, shape.units) - block * WIDTH,
            tape + shape.tape + at,
            tape_row,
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
            (shape.units + WIDTH - 1) // WIDTH * BLOCK,
            totals + at,
            scratch + back.dattention + slot * pitch + block * F32,
        )


@native
def _pull_inputs(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    """The gradients of the state before the chunk and of the layer's input, and the transposes that follow need."""
    job, early, late = back.forward, back.first_stage, back.second_stage
    scratch, pitch, slots = chunk.scratch, job.pitch, locate(job, chunk, job.chunk)[0]
    first, last = blocks_of(job, task, job.initial)
    dh, rows = scratch + back.dh + layer * job.rows * pitch, locate(job, chunk, 0)[1]
    dz = scratch + early.dz_recurrent
    _pull(job, chunk, early.recurrent, layer, first, last, rows, dz, early.dz_row, dh, pitch, back.mixes_h != 0)
    first, last = blocks_of(job, task, job.input)
    dx, dx_pitch = (scratch + back.dy, pitch) if layer else (scratch + back.dx, job.x_pitch)
    for stage, adds in ((early, False), (late, True)):
        if stage.input.gates:
            _pull(
                job, chunk, stage.input, layer, first, last, slots, scratch + stage.dz, stage.dz_row, dx, dx_pitch, adds
            )
    for source, source_pitch, target, width in (
        (job.x, job.x_pitch, back.x_transposed, job.input),
        (back.h_before, pitch, back.h_transposed, job.initial),
        (back.middle, pitch, back.middle_transposed, job.hidden * (job.stages - 1)),
    ):
        first, last = blocks_of(job, task, width)
        to, of = scratch + target + first * WIDTH * back.transposed_pitch, scratch + source + first * BLOCK
        call(job.copy, to, back.transposed_pitch, F32, of, F32, source_pitch, (last - first) * WIDTH, slots, 0)
    if back.diff_attention.address:
        first, last = slots * task // job.tasks, slots * (task + 1) // job.tasks
        sums, others = scratch + back.dattention + first * pitch, (job.hidden - 1) // WIDTH
        call(job.copy, sums, pitch, 0, sums + F32, pitch, F32, last - first, others, 1)


@native
def _sum_gradient(
    back: BackwardJob,
    chunk: Chunk,
    gradients: Gradients,
    layer: int,
    gate: int,
    first: int,
    last: int,
    slots: int,
    strips: int,
    operand: int,
    inputs: int,
    opening: bool,
) -> None:
    """operandᵀ·dz for one gate, whose dz is in the task's strips."""
    target = gradients.others if chunk.lane else gradients.first
    to = target.address + layer * target.by_layer + chunk.direction * target.by_direction + gate * target.by_gate
    to += max(0, chunk.lane - 1) * gradients.by_lane + first * BLOCK
    adds, pitch = target.adds != 0 or not opening, back.transposed_pitch
    a, b = chunk.scratch + operand, strips + first * WIDTH * pitch
    if slots or not adds:
        multiply(
            back.forward.tiles,
            inputs,
            last - first,
            slots,
            a,
            pitch,
            b,
            WIDTH * pitch,
            to,
            target.by_input,
            BLOCK,
            adds,
            b,
        )


@native
def _sum_weights(back: BackwardJob, chunk: Chunk, layer: int, task: int, opening: bool) -> None:
    job = back.forward
    slots, by_strip = locate(job, chunk, job.chunk)[0], WIDTH * back.transposed_pitch
    for second in range(job.stages):
        stage, shape = (back.second_stage, job.second_stage) if second else (back.first_stage, job.first_stage)
        operand, inputs = (back.middle_transposed, job.hidden) if second else (back.h_transposed, job.initial)
        first, last = blocks_of(job, task, shape.units)
        strips, by_gate = chunk.scratch + stage.dz_strips, (shape.units + WIDTH - 1) // WIDTH * BLOCK
        for gate in range(stage.gates):
            for recurrent in range(0 if stage.input.gates else 1, 2):
                if not recurrent or stage.dz_recurrent != stage.dz:
                    dz = chunk.scratch + (stage.dz_recurrent if recurrent else stage.dz) + gate * by_gate
                    for block in range(first, last):
                        to = strips + block * by_strip
                        call(job.copy, to, BLOCK, F32, dz + block * BLOCK, stage.dz_row, F32, slots, WIDTH, 0)
                if recurrent:
                    _sum_gradient(
                        back,
                        chunk,
                        stage.diff_recurrent,
                        layer,
                        gate,
                        first,
                        last,
                        slots,
                        strips,
                        operand,
                        inputs,
                        opening,
                    )
                else:
                    _sum_gradient(
                        back,
                        chunk,
                        stage.diff_input,
                        layer,
                        gate,
                        first,
                        last,
                        slots,
                        strips,
                        back.x_transposed,
                        job.input,
                        opening,
                    )


@native
def _deliver(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    job, scratch = back.forward, chunk.scratch
    if layer == 0:
        output = back.diff_src_layer_reverse if chunk.direction else back.diff_src_layer
        move_slots(job, chunk, task, output, scratch + back.dx, job.x_pitch, job.input, STORE)
    if back.diff_attention.address:
        move_slots(job, chunk, task, back.diff_attention, scratch + back.dattention, job.pitch, 1, STORE)
    if chunk.number == 0:
        for row in range(chunk.rows * task // job.tasks, chunk.rows * (task + 1) // job.tasks):
            place = scratch + (layer * job.rows + row) * job.pitch
            store_state(job, chunk, back.diff_src_iter, 0, layer, row, place + back.dh, job.initial)
            store_state(job, chunk, back.diff_src_iter_c, 0, layer, row, place + back.dc, job.hidden)


@native
def enter(back: BackwardJob, team: int, phase: int, task: int) -> int:
    job = back.forward
    step_phases = job.chunk * job.stages
    replay_phases = 1 + job.layers * step_phases if job.tape.local else 0
    turn, phase = divmod(phase, replay_phases + job.layers * (step_phases + 3))
    sweep, remaining = divmod(turn, job.schedule.chunks)
    chunk = chunk_of(job, team, sweep, job.schedule.chunks - 1 - remaining)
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
        _sum_weights(back, chunk, layer, task, turn == 0)
        _deliver(back, chunk, layer, task)
    return 0
