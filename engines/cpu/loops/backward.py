"""The backward time loop, as a function from a phase's number to its work.

Chunks run last to first, and within one the layers top to bottom. With checkpoints, a chunk begins by running
forward again. A layer's routine has one phase before it, which fetches its inputs, and one after it, which sums the
gradients of its weights and delivers the others. In a wavefront, a wave runs all of those in one phase.
"""

import ctypes

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK, F32, Area, BackwardJob, Routine
from rnnl.engines.cpu.abi.signatures import Strided
from rnnl.engines.cpu.loops.chunks import (
    Chunk,
    blocks_of,
    chunk_of,
    clear,
    copy,
    cursor_at,
    exchanged_rows,
    locate,
    part_of,
    row_in,
)
from rnnl.engines.cpu.loops.exchanges import (
    CARRIED_BYTES,
    LOAD,
    STORE,
    carried_at,
    load_inputs,
    load_vectors,
    move_state,
    restart,
    store_outputs,
)
from rnnl.engines.cpu.loops.forward import start_chunk, take_over
from rnnl.engines.cpu.loops.intrinsics import record_at
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.routine import multiply_slots, run_phase
from rnnl.engines.cpu.loops.weight_gradients import sum_weights, transpose_operands

_AREA_BYTES = ctypes.sizeof(Area)
_area_at = record_at(Area)


@native
def _read_back(back: BackwardJob, chunk: Chunk, layer: int, step: int, rows: int, area: Area, slot: int) -> None:
    """Copies a layer's outputs of one step from the tape to a buffer."""
    job, kept = back.forward, back.kept
    at = cursor_at(job, chunk, layer, step)
    source = Strided(at.tape + kept.offset + at.tape_row * kept.by_row, at.tape_spacing * kept.by_row, F32)
    copy(job.copy, Strided(row_in(chunk, area, 0, slot), area.by_row, F32), source, rows, kept.width)


@native
def _read_back_stack(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    job, previous = back.forward, back.previous
    area = previous.source.buffer
    for step in range(*part_of(job, task, job.chunk)):
        slot, rows, _ = locate(job, chunk, step)
        if layer > 0 and back.below.width:
            _read_back(back, chunk, layer - 1, step, rows, back.below, slot)
        if area.width and (step > 0 or (chunk.number > 0 and not job.tape.local)):
            _read_back(back, chunk, layer, step - 1, rows, area, slot)
        elif area.width:
            tensor, checkpoint = previous.saved if chunk.number else previous.source, chunk.number * job.by_checkpoint
            for row in range(rows):
                move_state(job, chunk, tensor, checkpoint, layer, row, row_in(chunk, area, 0, row), LOAD)


@native
def _start_team(back: BackwardJob, chunk: Chunk, layer: int, task: int) -> None:
    """Loads a layer's vectors and clears its totals, at a team's first chunk."""
    job = back.forward
    load_vectors(job, chunk, back.routine, layer, task)
    for address in range(back.totals.first, back.totals.end, _AREA_BYTES):
        totals = _area_at(address)
        first, last = (0, totals.width) if totals.by_owner else blocks_of(job, task, totals.width)
        address = totals.offset + chunk.team * totals.by_team + task * totals.by_owner + layer * totals.by_layer
        clear(
            job,
            address + first * BLOCK,
            totals.by_plane,
            totals.planes,
            min(last * WIDTH, totals.width) - first * WIDTH,
        )


@native
def _move_states(back: BackwardJob, chunk: Chunk, layer: int, task: int, how: int) -> None:
    job, states = back.forward, back.routine.states
    for address in range(states.first, states.end, CARRIED_BYTES):
        state = carried_at(address)
        for row in range(*exchanged_rows(job, task, chunk.rows)):
            here = row_in(chunk, state.source.buffer, layer, row)
            if how == STORE:
                restart(job, chunk, state, row, here)
            move_state(job, chunk, state.target if how == STORE else state.source, 0, layer, row, here, how)


@native
def _run_layer(
    back: BackwardJob, chunk: Chunk, routine: Routine, layer: int, phase: int, task: int, opening: bool
) -> None:
    """Runs one of a layer's phases, which are numbered from -1. ``opening`` marks the team's first chunk."""
    job = back.forward
    if phase < 0:
        load_inputs(job, chunk, routine, layer, task)
        if back.kept.width:
            _read_back_stack(back, chunk, layer, task)
        if chunk.number == job.ranking.chunks - 1:
            _move_states(back, chunk, layer, task, LOAD)
        if opening:
            _start_team(back, chunk, layer, task)
    elif phase < routine.phases:
        if routine.backward and phase == routine.before_phases + routine.step_phases:
            multiply_slots(job, chunk, back.late, layer, task)
            transpose_operands(back, chunk, task)
        run_phase(job, chunk, routine, layer, phase, task)
    else:
        sum_weights(back, chunk, layer, task, opening)
        if layer == 0:
            store_outputs(job, chunk, routine, task)
        if chunk.number == 0:
            _move_states(back, chunk, layer, task, STORE)


@native
def enter(back: BackwardJob, team: int, phase: int, task: int, thread: int, again: int) -> int:
    """Runs one task of a backward pass. ``again`` says that this thread's last task was of the same phase."""
    job, waves = back.forward, back.forward.waves
    by_layer = back.routine.phases + 2
    replay_phases = 1 + job.layers * job.routine.phases if job.tape.local else 0
    turn, phase = divmod(phase, 2 if waves > 1 else replay_phases + job.layers * by_layer)
    round_number, done = divmod(turn, job.ranking.chunks + waves - 1)  # so many chunks
    wave = 0
    first, last = phase, phase + 1  # the task's phases, counted through all the layers from the top
    if waves > 1:  # a task is a wave, which is one chunk behind the wave above
        wave, task = task, 0
        done -= wave
        first, last = job.layers * wave // waves * by_layer, job.layers * (wave + 1) // waves * by_layer
    if not 0 <= done < job.ranking.chunks:
        return 0
    chunk = chunk_of(job, team, round_number, job.ranking.chunks - 1 - done, thread, again * (waves == 1), wave, task)
    if phase == 0 and waves > 1:
        if wave:
            take_over(job, chunk, back.incoming, job.layers - 1 - first // by_layer)
        return 0
    if phase == 0 and replay_phases:
        start_chunk(job, chunk, task, 0, job.layers, True)
        return 0
    for position in range(first, last):
        if position < replay_phases:
            routine = job.routine
            layer, phase = divmod(position - 1, routine.phases)
        else:
            routine = back.routine
            layers_done, phase = divmod(position - replay_phases, by_layer)
            layer, phase = job.layers - 1 - layers_done, phase - 1
        _run_layer(back, chunk, routine, layer, phase, task, round_number == 0 and done == 0)
    return 0
