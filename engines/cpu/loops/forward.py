"""The forward time loop, as a function from a phase's number to its work.

In each *round*, a team takes some rows through all their steps, chunk by chunk. Before each chunk, and after the last,
one phase exchanges data with the caller's tensors. Then every layer runs the chunk; in a wavefront, all in one phase.

    round:  exchange, layer 0, layer 1, ... | exchange, layer 0, layer 1, ... | exchange
            chunk 0                           chunk 1
"""

from rnnl.engines.cpu.abi.records import F32, Area, Job
from rnnl.engines.cpu.abi.signatures import Strided
from rnnl.engines.cpu.loops.chunks import Chunk, chunk_of, copy, exchanged_rows, length_of, locate, row_in
from rnnl.engines.cpu.loops.exchanges import (
    CARRIED_BYTES,
    LOAD,
    STORE,
    carried_at,
    copy_state,
    load_inputs,
    load_vectors,
    move_state,
    restart,
    store_outputs,
)
from rnnl.engines.cpu.loops.intrinsics import read, read_length, write
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.routine import run_phase

_ALL_BUT_SIGN = 0x7FFFFFFF  # of an f32


@native
def start_chunk(job: Job, chunk: Chunk, task: int, lowest: int, end: int, restores: bool) -> None:
    """Loads a chunk's inputs, and the initial states of the layers from ``lowest`` to ``end`` if it is the first.

    At a later chunk it writes a checkpoint, if there are any; or with ``restores``, reads it.
    """
    routine = job.routine
    checkpoint = chunk.number * job.by_checkpoint
    load_inputs(job, chunk, routine, 0, task)
    for layer in range(lowest, end if chunk.number == 0 or job.by_checkpoint else 0):
        load_vectors(job, chunk, routine, layer, task)
        for address in range(routine.states.first, routine.states.end, CARRIED_BYTES):
            state = carried_at(address)
            for row in range(*exchanged_rows(job, task, chunk.rows)):
                here = row_in(chunk, state.source.buffer, layer, row)
                if chunk.number == 0:
                    move_state(job, chunk, state.source, 0, layer, row, here, LOAD)
                    restart(job, chunk, state, row, here)
                elif length_of(job, chunk, row) > chunk.first_step:
                    move_state(job, chunk, state.saved, checkpoint, layer, row, here, LOAD if restores else STORE)


@native
def take_over(job: Job, chunk: Chunk, inputs: Area, layer: int) -> None:
    """Copies a layer's inputs from the memory of the wave before, which has just made them."""
    own = row_in(chunk, inputs, layer, 0)
    size = locate(job, chunk, job.chunk)[0] * inputs.by_row
    copy(job.copy, Strided(own, 0, F32), Strided(own - job.by_wave, 0, F32), 1, size // F32)


@native
def _all_have_ended(job: Job, chunk: Chunk) -> bool:
    """Whether the state that stops the pass is set in every row, after a whole chunk."""
    state = carried_at(job.stop)
    first = job.rows + locate(job, chunk, job.chunk - 1)[0] if state.history else 0
    ended = 0
    for row in range(chunk.rows):
        ended += read_length(row_in(chunk, state.source.buffer, 0, first + row)) & _ALL_BUT_SIGN != 0
    return ended == chunk.rows


@native
def _finish_chunk(job: Job, chunk: Chunk, task: int, lowest: int, end: int, is_last: bool) -> None:
    """Deliver the outputs, and keep each row's last slot of a history as its state."""
    routine = job.routine
    if end == job.layers:
        store_outputs(job, chunk, routine, task)
    located = slot = 0  # the steps of the latest row, and the first slot of the last of them
    for row in range(*exchanged_rows(job, task, chunk.rows)):
        steps = min(job.chunk, length_of(job, chunk, row) - chunk.first_step)
        if steps > 0 and steps != located:
            located, slot = steps, locate(job, chunk, steps - 1)[0]
        for address in range(routine.states.first, routine.states.end, CARRIED_BYTES):
            state = carried_at(address)
            for layer in range(lowest, end):
                carried = latest = row_in(chunk, state.source.buffer, layer, row)
                if state.history and steps > 0:
                    latest += (job.rows + slot) * state.source.buffer.by_row
                if is_last:
                    move_state(job, chunk, state.target, 0, layer, row, latest, STORE)
                elif latest != carried:
                    copy_state(job, chunk, state, carried, latest)


@native
def enter(job: Job, team: int, phase: int, task: int, thread: int, again: int) -> int:
    """Runs one task of a forward pass, or returns 1 if the team has stopped early.

    ``again`` says that this thread's last task was of the same phase.
    """
    by_layer, waves = job.routine.phases, job.waves
    by_chunk = 2 if waves > 1 else 1 + job.layers * by_layer
    round_number, phase = divmod(phase, (job.ranking.chunks + waves - 1) * by_chunk + 1)
    number, phase = divmod(phase, by_chunk)
    wave = 0
    lowest, end = 0, job.layers  # the task's layers
    first, last = phase - 1, phase  # and its phases, counted through all the layers
    if waves > 1:  # a task is a wave, which is one chunk behind the wave before
        wave, task = task, 0
        number -= wave
        lowest, end = job.layers * wave // waves, job.layers * (wave + 1) // waves
        first, last = lowest * by_layer, end * by_layer
    chunk = chunk_of(job, team, round_number, number, thread, again * (waves == 1), wave, task)
    exists = 0 <= number < job.ranking.chunks
    if phase:
        if phase == 1 and job.stop and read(chunk.scratch + job.stopped):
            return 1
        for turn in range(first, last if exists else first):
            layer, phase = divmod(turn, by_layer)
            run_phase(job, chunk, job.routine, layer, phase, task)
        return 0
    if 0 < number <= job.ranking.chunks:
        before = chunk_of(job, team, round_number, number - 1, thread, again, wave, task)
        exists = exists and not (job.stop != 0 and _all_have_ended(job, before))
        _finish_chunk(job, before, task, lowest, end, not exists)
    if job.stop and task == 0 and (number == 0 or not exists):
        write(chunk.scratch + job.stopped, int(not exists))
    if exists:
        start_chunk(job, chunk, task, lowest, end, False)
    if exists and wave:
        take_over(job, chunk, job.stack, lowest)
    return 0
