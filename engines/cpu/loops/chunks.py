"""A chunk is some steps of some rows of one direction. Here: where its slots lie, and their ways in and out.

Step j of a row is its j-th valid time, counted in the direction's order, so a mask is no more than lengths and a
table of times. The slots of a chunk are numbered step by step, without gaps: padding is never computed.
"""

from typing import NamedTuple

from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.loops.intrinsics import call, prefetch, prefetch_to_write, read
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.records import BLOCK, F32, Job, Tensor
from rnnl.engines.runtime.strips import WIDTH


class Chunk(NamedTuple):
    direction: int
    lane: int
    scratch: int
    first_rank: int
    rank_step: int
    rows: int
    number: int
    first_step: int
    thread: int
    again: int  # this thread's last task was of the same phase


@native
def chunk_of(job: Job, team: int, sweep: int, number: int, thread: int, again: int) -> Chunk:
    direction, lane = (1, team - job.lanes) if team >= job.lanes else (0, team)
    first = sweep * job.lanes * job.rows
    if job.schedule.rows:  # dealt in turn, so that each lane gets rows of every length
        first, step = first + lane, job.lanes
        rows = (job.batch - first + step - 1) // step
    else:
        first, step = first + lane * job.rows, 1
        rows = job.batch - first
    scratch = job.scratch + team * job.by_team
    rows = max(0, min(rows, job.rows))
    return Chunk(direction, lane, scratch, first, step, rows, number, number * job.chunk, thread, again)


@native
def part_of(job: Job, task: int, count: int) -> tuple[int, int]:
    """A task's range among ``count`` things. A single one goes to the caller's thread, which has the data at hand."""
    return (count * task + job.tasks - 1) // job.tasks, (count * (task + 1) + job.tasks - 1) // job.tasks


@native
def length_of(job: Job, chunk: Chunk, row: int) -> int:
    if not job.schedule.rows:
        return job.steps
    return read(job.schedule.lengths + (chunk.first_rank + row * chunk.rank_step) * 8)


@native
def locate(job: Job, chunk: Chunk, step: int) -> tuple[int, int, int]:
    """For a step of the chunk: its first slot, the rows that run it, and the rows that ran the one before."""
    if not job.schedule.rows:
        left = job.steps - chunk.first_step
        return min(step, left) * chunk.rows, chunk.rows * (step < left), chunk.rows * (step <= left)
    slot = running = ran = 0
    for row in range(chunk.rows):
        left = max(0, length_of(job, chunk, row) - chunk.first_step)
        slot += min(step, left)
        running += step < left
        ran += step <= left
    return slot, running, ran


@native
def row_address(job: Job, chunk: Chunk, tensor: Tensor, outer: int, row: int) -> int:
    rank = chunk.first_rank + row * chunk.rank_step
    index = read(job.schedule.rows + rank * 8) if job.schedule.rows else rank
    return tensor.address + outer * tensor.by_outer + chunk.direction * tensor.by_direction + index * tensor.by_row


@native
def tape_address(job: Job, chunk: Chunk, layer: int, step: int) -> tuple[int, int, int]:
    """Where the tape has a step of the chunk, then the first of the chunk's rows within that, and their spacing."""
    tape = job.tape
    address = tape.address + layer * tape.by_layer + step * tape.by_step
    if tape.local:
        return address + chunk.scratch, 0, 1
    address += chunk.direction * tape.by_direction + chunk.first_step * tape.by_step
    return address, chunk.first_rank, chunk.rank_step


@native
def load_state(job: Job, chunk: Chunk, tensor: Tensor, offset: int, layer: int, row: int, to: int, width: int) -> None:
    source = row_address(job, chunk, tensor, layer, row) + offset
    call(tensor.move, to, 0, tensor.held_size, source, 0, tensor.by_channel, 1, width, 0, tensor)


@native
def store_state(job: Job, chunk: Chunk, tensor: Tensor, offset: int, layer: int, row: int, of: int, width: int) -> None:
    if tensor.address:
        target = row_address(job, chunk, tensor, layer, row) + offset
        call(tensor.move, target, 0, tensor.by_channel, of, 0, tensor.held_size, 1, width, 0, tensor)


@native
def load_parameters(job: Job, chunk: Chunk, layer: int, first: int, count: int) -> None:
    """The bias and the peepholes of ``count`` units."""
    to = chunk.scratch + job.parameters + first * F32
    for tensor, rows in ((job.bias, job.bias_rows), (job.peephole, job.peephole_rows)):
        if rows:
            source = tensor.address + layer * tensor.by_outer + chunk.direction * tensor.by_direction
            source += first * tensor.by_channel
            call(tensor.move, to, job.pitch, F32, source, tensor.by_row, tensor.by_channel, rows, count, 0, tensor)
            to += rows * job.pitch


@native
def _position(job: Job, chunk: Chunk, row: int, step: int) -> int:
    """How many times, valid or not, the direction passes before this step of the row; T for a step after its last."""
    length = length_of(job, chunk, row)
    if step >= length:
        return job.steps
    backwards = job.reversed + chunk.direction
    time = length - 1 - step if backwards else step
    if job.schedule.times:
        start = read(job.schedule.starts + (chunk.first_rank + row * chunk.rank_step) * 8)
        time = read(job.schedule.times + (start + time) * 8)
    return job.steps - 1 - time if backwards else time


@native
def even_slots(job: Job, chunk: Chunk, tensor: Tensor) -> tuple[int, int]:
    """Where a (T, N, C) tensor has the chunk's first slot, and the stride of the others, if they have one."""
    backwards = job.reversed + chunk.direction
    time = job.steps - 1 - chunk.first_step if backwards else chunk.first_step
    by_step = -tensor.by_outer if backwards else tensor.by_outer
    return row_address(job, chunk, tensor, time, 0), by_step if chunk.rows == 1 else tensor.by_row


LOAD, LOAD_WITH_GAPS, STORE, STORE_INTO_GAPS = range(4)
_EXPECTED_BYTES = 512


@native
def _expect(address: int, size: int, how: int) -> None:
    """Ask for the start of what moves next. The hardware follows a long run, but cannot foresee the jump to it."""
    for line in range(address, address + min(size, _EXPECTED_BYTES), BLOCK):
        if how >= STORE:
            prefetch_to_write(line)
        else:
            prefetch(line)


@native
def move_slots(
    job: Job, chunk: Chunk, task: int, tensor: Tensor, buffer: int, pitch: int, width: int, how: int
) -> None:
    """Move a task's part of the chunk's slots between a (T, N, C) tensor and a buffer.

    A slot's gap is the invalid times that follow it. A store fills the gaps with zeros, or with copies for
    STORE_INTO_GAPS; LOAD_WITH_GAPS is the transpose of that, and adds them up.
    """
    slots = locate(job, chunk, job.chunk)[0]
    first, last = part_of(job, task, slots)
    backwards = job.reversed + chunk.direction
    origin, by_position = (job.steps - 1, -tensor.by_outer) if backwards else (0, tensor.by_outer)
    move, by_channel, size = tensor.move, tensor.by_channel, tensor.held_size
    if not job.schedule.rows:  # no gaps, so a step's rows move at once, or all the steps of a lone row
        run, by_slot = (slots, by_position) if chunk.rows == 1 else (chunk.rows, tensor.by_row)
        while first < last:
            step, row = divmod(first, chunk.rows)
            count, here = min(run - first % run, last - first), buffer + first * pitch
            there = row_address(job, chunk, tensor, origin, row) + (chunk.first_step + step) * by_position
            if first + count < last:
                _expect(there + by_position, count * by_slot, how)
            if how >= STORE:
                call(move, there, by_slot, by_channel, here, pitch, size, count, width, 0, tensor)
            else:
                call(move, here, pitch, size, there, by_slot, by_channel, count, width, 0, tensor)
            first += count
        return
    if how >= STORE and chunk.number == 0:
        for row in range(task, chunk.rows, job.tasks):
            there = row_address(job, chunk, tensor, origin, row)
            call(
                move,
                there,
                by_position,
                by_channel,
                job.filler,
                0,
                size,
                _position(job, chunk, row, 0),
                width,
                0,
                tensor,
            )
    slot, running, step = 0, chunk.rows, chunk.first_step
    while slot < last:
        while length_of(job, chunk, running - 1) <= step:
            running -= 1
        for row in range(max(0, first - slot), min(running, last - slot)):
            position = _position(job, chunk, row, step)
            gap = _position(job, chunk, row, step + 1) - position - 1 if how != LOAD else 0
            here = buffer + (slot + row) * pitch
            there = row_address(job, chunk, tensor, origin, row) + position * by_position
            _expect(there + by_position, width * by_channel, how)
            if how >= STORE:
                call(move, there, 0, by_channel, here, 0, size, 1, width, 0, tensor)
                if gap:
                    filler = here if how == STORE_INTO_GAPS else job.filler
                    call(move, there + by_position, by_position, by_channel, filler, 0, size, gap, width, 0, tensor)
            else:
                call(move, here, 0, size, there, 0, by_channel, 1, width, 0, tensor)
                if gap:
                    call(move, here, 0, size, there + by_position, by_position, by_channel, gap, width, 1, tensor)
        slot += running
        step += 1


@native
def blocks_of(job: Job, task: int, units: int) -> tuple[int, int]:
    """The first of a task's blocks of units, and the one after its last."""
    count, parts = (units + WIDTH - 1) // WIDTH, job.parts
    if parts == 1:
        return part_of(job, task, count)
    part = task % parts
    first, last = part_of(job, task - part, count)[0], part_of(job, task - part + parts - 1, count)[1]
    # Shares are even, but their parts are cut between whole tiles, as a narrow one is slow.
    tiles = (last - first + MAX_TILE_STRIPS - 1) // MAX_TILE_STRIPS
    start, stop = tiles * part // parts, tiles * (part + 1) // parts
    return min(first + start * MAX_TILE_STRIPS, last), min(first + stop * MAX_TILE_STRIPS, last)


@native
def blocks_of_step(job: Job, task: int, step: int, units: int) -> tuple[int, int]:
    """Odd steps take a share's parts backwards, as they do its groups and its strips."""
    if step & 1 and job.parts > 1:
        task += job.parts - 1 - 2 * (task % job.parts)
    return blocks_of(job, task, units)
