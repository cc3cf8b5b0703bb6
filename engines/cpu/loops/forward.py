"""The forward time loop, as a function from a phase's number to its work.

A team sweeps over its rows chunk by chunk. Before each chunk, and after the last, one phase exchanges data with
the caller's tensors. Then every layer runs the chunk.
"""

from rnnl.engines.cpu.loops.chunks import Chunk, chunk_of, length_of, locate, part_of, row_in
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
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.routine import run_phase
from rnnl.engines.cpu.records import Job


@native
def start_chunk(job: Job, chunk: Chunk, task: int, restores: bool) -> None:
    """Fetch the inputs, and the states if they come from outside: the initial ones, or a checkpoint's."""
    routine, checkpoint = job.routine, chunk.number * job.by_checkpoint
    load_inputs(job, chunk, routine, 0, task)
    for layer in range(job.layers if chunk.number == 0 or job.by_checkpoint else 0):
        load_vectors(job, chunk, routine, layer, task)
        for place in range(routine.states.first, routine.states.end, CARRIED_BYTES):
            state = carried_at(place)
            for row in range(*part_of(job, task, chunk.rows)):
                here = row_in(chunk, state.source.buffer, layer, row)
                if chunk.number == 0:
                    move_state(job, chunk, state.source, 0, layer, row, here, LOAD)
                    restart(job, chunk, state, row, here)
                elif length_of(job, chunk, row) > chunk.first_step:
                    move_state(job, chunk, state.saved, checkpoint, layer, row, here, LOAD if restores else STORE)


@native
def _finish_chunk(job: Job, chunk: Chunk, task: int) -> None:
    """Deliver the outputs, and keep each row's last slot of a history as its state."""
    routine = job.routine
    store_outputs(job, chunk, routine, task)
    located = slot = 0
    for row in range(*part_of(job, task, chunk.rows)):
        steps = min(job.chunk, length_of(job, chunk, row) - chunk.first_step)
        if steps > 0 and steps != located:
            located, slot = steps, locate(job, chunk, steps - 1)[0]
        for place in range(routine.states.first, routine.states.end, CARRIED_BYTES):
            state = carried_at(place)
            for layer in range(job.layers):
                carried = latest = row_in(chunk, state.source.buffer, layer, row)
                if state.history and steps > 0:
                    latest += (job.rows + slot) * state.source.buffer.by_row
                if chunk.number == job.ranking.chunks - 1:
                    move_state(job, chunk, state.target, 0, layer, row, latest, STORE)
                elif latest != carried:
                    copy_state(state, carried, latest)


@native
def enter(job: Job, team: int, phase: int, task: int, thread: int, again: int) -> int:
    by_layer = job.routine.phases
    by_chunk = 1 + job.layers * by_layer
    sweep, phase = divmod(phase, job.ranking.chunks * by_chunk + 1)
    number, phase = divmod(phase, by_chunk)
    chunk = chunk_of(job, team, sweep, number, thread, again)
    if phase:
        layer, phase = divmod(phase - 1, by_layer)
        run_phase(job, chunk, job.routine, layer, phase, task)
        return 0
    if number > 0:
        _finish_chunk(job, chunk_of(job, team, sweep, number - 1, thread, again), task)
    if number < job.ranking.chunks:
        start_chunk(job, chunk, task, False)
    return 0
