"""A chunk is some steps of some rows of one direction. Here: where its slots lie, and which a task takes.

Step j of a row is its j-th valid time, counted in the direction's order, so a mask is no more than lengths and a
table of times. The slots of a chunk are numbered step by step, without gaps: padding is never computed.
"""

from typing import NamedTuple

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import F32, Area, Job
from rnnl.engines.cpu.abi.signatures import Cursor, MoveCall, Strided
from rnnl.engines.cpu.loops.intrinsics import call, read
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS


class Chunk(NamedTuple):
    """What a task knows of its chunk. The chunk's row r has the rank ``first_rank + r * rank_step``."""

    direction: int
    team: int
    team_in_direction: int
    scratch: int  # the address of the team's memory
    first_rank: int
    rank_step: int
    rows: int
    number: int  # among the chunks of its round
    first_step: int
    thread: int
    again: int  # this thread's last task was of the same phase
    task: int


@native
def chunk_of(
    job: Job, team: int, round_number: int, number: int, thread: int, again: int, wave: int, task: int
) -> Chunk:
    teams = job.teams_per_direction
    direction, position = (1, team - teams) if team >= teams else (0, team)
    if job.ranking.rows:  # dealt in turn, so that each team gets rows of every length
        first, step = round_number * teams * job.rows + position, teams
        rows = (job.batch - first + step - 1) // step
    else:
        first, step = (position * job.rounds + round_number) * job.rows, 1
        rows = job.batch - first
    scratch = job.scratch + team * job.by_team + wave * job.by_wave
    rows = max(0, min(rows, job.rows))
    return Chunk(direction, team, position, scratch, first, step, rows, number, number * job.chunk, thread, again, task)


@native
def part_of(job: Job, task: int, count: int) -> tuple[int, int]:
    """A task's range among ``count`` things. A single one goes to the caller's thread, which has the data at hand."""
    return (count * task + job.tasks - 1) // job.tasks, (count * (task + 1) + job.tasks - 1) // job.tasks


@native
def exchanged_rows(job: Job, task: int, count: int) -> tuple[int, int]:
    """The range of so many rows or slots that a task exchanges with the caller's tensors."""
    return (0, count) if job.divides_columns else part_of(job, task, count)


@native
def exchanged_columns(job: Job, task: int, area: Area) -> tuple[int, int]:
    """The first of the columns of those that it exchanges, and their number."""
    width = area.width
    if area.heads:
        first, last = part_of(job, task, area.heads)
        return width // area.heads * first, width // area.heads * (last - first)
    if not job.divides_columns:
        return 0, width
    first, last = part_of(job, task, (width + WIDTH - 1) // WIDTH)
    return first * WIDTH, max(0, min(last * WIDTH, width) - first * WIDTH)


@native
def length_of(job: Job, chunk: Chunk, row: int) -> int:
    if not job.ranking.rows:
        return job.steps
    return read(job.ranking.lengths + (chunk.first_rank + row * chunk.rank_step) * 8)


@native
def locate(job: Job, chunk: Chunk, step: int) -> tuple[int, int, int]:
    """The first slot of one of the chunk's steps, the rows that run it, and the rows that ran the one before."""
    if not job.ranking.rows:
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
def cursor_at(job: Job, chunk: Chunk, layer: int, step: int) -> Cursor:
    slot, rows, rows_before = locate(job, chunk, step)
    tape, previous = job.tape, slot - rows_before if step else -job.rows
    address = tape.address + layer * tape.by_layer + step * tape.by_step
    if tape.local:
        return Cursor(
            layer, rows, slot, previous, address + chunk.scratch, 0, 1, chunk.first_step + step, chunk.first_rank
        )
    address += chunk.direction * tape.by_direction + chunk.first_step * tape.by_step
    return Cursor(
        layer,
        rows,
        slot,
        previous,
        address,
        chunk.first_rank,
        chunk.rank_step,
        chunk.first_step + step,
        chunk.first_rank,
    )


@native
def row_in(chunk: Chunk, area: Area, layer: int, row: int) -> int:
    offset: int = area.offset
    return chunk.scratch + offset + layer * area.by_layer + chunk.task * area.by_task + row * area.by_row


@native
def copy(move: int, dst: Strided, src: Strided, rows: int, columns: int) -> None:
    call(move, MoveCall(dst, src, rows, columns, 0, 0))


@native
def clear(job: Job, address: int, by_row: int, rows: int, columns: int) -> None:
    copy(job.copy, Strided(address, by_row, F32), Strided(job.zeros, 0, F32), rows, columns)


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
