"""The ways between the caller's tensors and a chunk's buffers.

A *position* counts all the times that a direction passes, valid or not.
"""

import ctypes

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK, F32, Carried, Exchange, Job, Routine
from rnnl.engines.cpu.abi.signatures import MoveCall, Strided
from rnnl.engines.cpu.loops.chunks import (
    Chunk,
    blocks_of,
    copy,
    exchanged_columns,
    exchanged_rows,
    length_of,
    locate,
    part_of,
    row_in,
)
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call,
    prefetch,
    prefetch_to_write,
    read,
    read_byte,
    record_at,
    write,
)
from rnnl.engines.cpu.loops.lowering import native

LOAD, LOAD_WITH_GAPS, STORE, STORE_INTO_GAPS = range(4)
EXCHANGE_BYTES, CARRIED_BYTES = ctypes.sizeof(Exchange), ctypes.sizeof(Carried)
_EXPECTED_BYTES = 512
_ONE = 0x3F800000  # as f32

exchange_at = record_at(Exchange)
carried_at = record_at(Carried)


@native
def row_address(job: Job, chunk: Chunk, tensor: Exchange, outer: int, row: int) -> int:
    rank = chunk.first_rank + row * chunk.rank_step
    index = read(job.ranking.rows + rank * 8) if job.ranking.rows else rank
    address: int = tensor.address
    return address + outer * tensor.by_outer + chunk.direction * tensor.by_direction + index * tensor.by_row


@native
def _position(job: Job, chunk: Chunk, row: int, step: int) -> int:
    """How many times, valid or not, the direction passes before this step of the row; T for a step after its last."""
    length = length_of(job, chunk, row)
    if step >= length:
        return job.steps
    backwards = job.reversed + chunk.direction
    time = length - 1 - step if backwards else step
    if job.ranking.times:
        start = read(job.ranking.starts + (chunk.first_rank + row * chunk.rank_step) * 8)
        time = read(job.ranking.times + (start + time) * 8)
    return job.steps - 1 - time if backwards else time


@native
def even_slots(job: Job, chunk: Chunk, tensor: Exchange) -> tuple[int, int]:
    """Where a (T, N, C) tensor has the chunk's first slot, and the stride of the others, if they have one."""
    backwards = job.reversed + chunk.direction
    time = job.steps - 1 - chunk.first_step if backwards else chunk.first_step
    by_step = -tensor.by_outer if backwards else tensor.by_outer
    return row_address(job, chunk, tensor, time, 0), by_step if chunk.rows == 1 else tensor.by_row


@native
def _next_reset(job: Job, chunk: Chunk, row: int, after: int, until: int) -> int:
    """The first position past ``after`` that a reset precedes, if that is at most ``until``; otherwise one more."""
    ranking = job.ranking
    rank = chunk.first_rank + row * chunk.rank_step
    backwards = job.reversed + chunk.direction
    if ranking.resets:
        column = ranking.resets + (read(ranking.rows + rank * 8) if ranking.rows else rank)
        limit = job.steps if ranking.times else length_of(job, chunk, row)
        first, end = (max(after, job.steps - limit) + 1, job.steps) if backwards else (after + 1, limit)
        for position in range(first, min(until + 1, end)):
            if read_byte(column + (job.steps - position if backwards else position) * job.batch):
                return position
    return until + 1


@native
def _is_cut(job: Job, chunk: Chunk, row: int, step: int) -> bool:
    """Whether a reset lies between this step of a row, which may be -1, and its next or its end."""
    until = _position(job, chunk, row, step + 1)
    return _next_reset(job, chunk, row, _position(job, chunk, row, step) if step >= 0 else -1, until) <= until


@native
def _move(
    job: Job, chunk: Chunk, tensor: Exchange, there: int, by_there: int, here: int, by_here: int, rows: int, how: int
) -> None:
    """Copies rows of the tensor to or from rows of the buffer. Loading gaps adds them up."""
    first, count = exchanged_columns(job, chunk.task, tensor.buffer)
    theirs = Strided(there + first * tensor.by_channel, by_there, tensor.by_channel)
    ours = Strided(here + first * tensor.element_size, by_here, tensor.element_size)
    dst, src = (theirs, ours) if how >= STORE else (ours, theirs)
    call(tensor.move, MoveCall(dst, src, rows, count, how == LOAD_WITH_GAPS, address_of(tensor)))


@native
def move_state(
    job: Job, chunk: Chunk, tensor: Exchange, offset: int, layer: int, row: int, here: int, how: int
) -> None:
    if tensor.address and not tensor.buffer.is_outside:
        _move(job, chunk, tensor, row_address(job, chunk, tensor, layer, row) + offset, 0, here, 0, 1, how)


@native
def copy_state(job: Job, chunk: Chunk, state: Carried, to: int, of: int) -> None:
    size = state.source.element_size
    first, count = exchanged_columns(job, chunk.task, state.source.buffer)
    copy(state.copy, Strided(to + first * size, 0, size), Strided(of + first * size, 0, size), 1, count)


@native
def restart(job: Job, chunk: Chunk, state: Carried, row: int, here: int) -> None:
    """Zero an initial state, or its gradient, if a reset precedes the row's first step."""
    if job.ranking.resets and state.restarts and _is_cut(job, chunk, row, -1):
        copy_state(job, chunk, state, here, state.source.blank)


@native
def load_vectors(job: Job, chunk: Chunk, routine: Routine, layer: int, task: int) -> None:
    """Copies a layer's vectors of weights to their buffers. Each task takes the units that it will work on."""
    for address in range(routine.vectors.first, routine.vectors.end, EXCHANGE_BYTES):
        vector = exchange_at(address)
        first, last = blocks_of(job, task, vector.buffer.width)
        source = vector.address + layer * vector.by_outer + chunk.direction * vector.by_direction
        to = Strided(row_in(chunk, vector.buffer, layer, 0) + first * BLOCK, 0, F32)
        of = Strided(source + first * WIDTH * vector.by_channel, 0, vector.by_channel)
        copy(vector.move, to, of, 1, min(last * WIDTH, vector.buffer.width) - first * WIDTH)


@native
def _expect(address: int, size: int, how: int) -> None:
    """Ask for the start of what moves next. The hardware follows a long run, but cannot foresee the jump to it."""
    for line in range(address, address + min(size, _EXPECTED_BYTES), BLOCK):
        if how >= STORE:
            prefetch_to_write(line)
        else:
            prefetch(line)


@native
def _move_slots(job: Job, chunk: Chunk, task: int, tensor: Exchange, how: int) -> None:
    """Move a task's part of the chunk's slots between a (T, N, C) tensor and its buffer.

    A slot's gap is the invalid times that follow it. A store fills the gaps with zeros, or for STORE_INTO_GAPS with
    copies, as far as a reset; LOAD_WITH_GAPS is the transpose of that, and adds them up.
    """
    slots = locate(job, chunk, job.chunk)[0]
    first, last = exchanged_rows(job, task, slots)
    origin, by_position = (job.steps - 1, -tensor.by_outer) if job.reversed + chunk.direction else (0, tensor.by_outer)
    buffer, pitch = row_in(chunk, tensor.buffer, tensor.layer, 0), tensor.buffer.by_row
    plainly = how & STORE  # LOAD or STORE, without regard to gaps
    if not job.ranking.rows:  # no gaps, so a step's rows move at once, or all the steps of a lone row
        run, by_slot = (slots, by_position) if chunk.rows == 1 else (chunk.rows, tensor.by_row)
        while first < last:
            step, row = divmod(first, chunk.rows)
            count = min(run - first % run, last - first)
            there = row_address(job, chunk, tensor, origin, row) + (chunk.first_step + step) * by_position
            if first + count < last:
                _expect(there + by_position, count * by_slot, how)
            _move(job, chunk, tensor, there, by_slot, buffer + first * pitch, pitch, count, plainly)
            first += count
        return
    if plainly and chunk.number == 0:
        for row in range(*exchanged_rows(job, task, chunk.rows)):
            there = row_address(job, chunk, tensor, origin, row)
            _move(job, chunk, tensor, there, by_position, tensor.blank, 0, _position(job, chunk, row, 0), STORE)
    slot = 0
    running = chunk.rows
    step = chunk.first_step
    while slot < last:
        while length_of(job, chunk, running - 1) <= step:
            running -= 1
        for row in range(max(0, first - slot), min(running, last - slot)):
            position = _position(job, chunk, row, step)
            gap = _position(job, chunk, row, step + 1) - position - 1 if how != LOAD else 0
            here = buffer + (slot + row) * pitch
            there = row_address(job, chunk, tensor, origin, row) + position * by_position
            _expect(there + by_position, tensor.buffer.width * tensor.by_channel, how)
            _move(job, chunk, tensor, there, 0, here, 0, 1, plainly)
            if gap:
                copies = _next_reset(job, chunk, row, position, position + gap) - position - 1 if how != plainly else 0
                _move(job, chunk, tensor, there + by_position, by_position, here, 0, copies, how)
                blanks = gap - copies if plainly == STORE else 0
                _move(
                    job, chunk, tensor, there + (1 + copies) * by_position, by_position, tensor.blank, 0, blanks, STORE
                )
        slot += running
        step += 1


@native
def load_inputs(job: Job, chunk: Chunk, routine: Routine, layer: int, task: int) -> None:
    for address in range(routine.inputs.first, routine.inputs.end, EXCHANGE_BYTES):
        tensor = exchange_at(address)
        if tensor.layer == layer and not tensor.buffer.is_outside:
            _move_slots(job, chunk, task, tensor, LOAD_WITH_GAPS if tensor.repeats else LOAD)
    if routine.cuts.width:  # backward, at every layer, as each wave has a buffer of its own
        for step in range(*part_of(job, task, job.chunk)):
            slot, rows, _ = locate(job, chunk, step)
            for row in range(rows):
                write(
                    row_in(chunk, routine.cuts, 0, slot + row), _ONE * _is_cut(job, chunk, row, chunk.first_step + step)
                )


@native
def store_outputs(job: Job, chunk: Chunk, routine: Routine, task: int) -> None:
    outputs = routine.reverse_outputs if chunk.direction else routine.outputs
    for address in range(outputs.first, outputs.end, EXCHANGE_BYTES):
        tensor = exchange_at(address)
        if not tensor.buffer.is_outside:
            _move_slots(job, chunk, task, tensor, STORE_INTO_GAPS if tensor.repeats else STORE)
