"""The kernel that reads what the host cannot: the lengths or the mask, the resets, and the workspace's stamp.

With lengths or a mask it ranks the rows, those with most valid steps first, and all other kernels see them in that
order. The rows of a step up to its last valid one are *live*, and the rest cost no products.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rnnl.engines.codegen.values import I8, I32, I64, Value, Variable
from rnnl.engines.contract.contents import BY_BATCH, BY_STEP
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.regions import ABSENT, Region
from rnnl.engines.cuda.kernels.trace import GpuFunction

THREADS = 128
_RANKED = 512  # rows at a time, as ranking takes the square of this
BEFORE, BETWEEN, VALID = range(3)  # a step's level: before its sequence's first valid step, invalid after it, or valid
NEITHER, LENGTHS, MASK = range(3)
IGNORE, WRITE, COMPARE = range(3)
BAD_LENGTH, BAD_STAMP = 1, 2  # in the status, whose other words tell more
STAMP_WORDS = 4  # of 8 bytes; the last one digests the valid steps and the resets


class RowRanking(NamedTuple):
    counts: Region  # (N,): each row's valid steps
    order: Region  # (N,): the caller's row of each rank
    live: Region  # (D, T): how many rows are live
    slots: Region  # (D, T·N): the live rows, step after step, each as step·N + row
    starts: Region  # (D, T + 1): where each step's slots begin


class Selection(NamedTuple):
    """The live slots of some steps; or all slots, if ``steps`` is 0."""

    slots: Region
    starts: Region  # from the first of those steps on
    steps: int
    first_slot: int


ALL = Selection(ABSENT, ABSENT, 0, 0)


class Selected:
    """A Selection among ``count`` slots, as a kernel sees it."""

    def __init__(self, k: GpuFunction, selection: Any, direction: Value, count: Value) -> None:
        self._k = k
        self._selection = selection
        self._direction = direction
        first, chosen = Variable(count.like(0)), Variable(count)
        with k.when(selection.steps > 0):
            first.value = k.load(selection.starts[direction, 0], I32, constant=True)
            chosen.value = k.load(selection.starts[direction, selection.steps], I32, constant=True) - first.value
        self._first = first.value
        self.count = chosen.value

    def __getitem__(self, position: Value) -> Value:
        k = self._k
        slot = Variable(position)
        with k.when((self._selection.steps > 0) & (position < self.count)):
            place = self._selection.slots[self._direction, self._first + position]
            slot.value = k.load(place, I32, constant=True) - self._selection.first_slot
        chosen: Value = slot.value
        return chosen


class ScheduleJob(NamedTuple):
    ranking: RowRanking
    validity: Region  # (N,) or (T, N)
    resets: Region  # (T, N)
    levels: Region  # (D, T, N), in each direction's own order
    cuts: Region  # likewise: whether a reset lies between a step and the next valid one, or the end
    uncut: Region  # (D, N): whether none precedes the first valid step
    stamp: Region  # the workspace's
    expected: Region  # all its words but the last, before T and N are added
    status: Region
    kind: int
    has_resets: int
    stamping: int
    steps: int
    batch: int
    directions: int
    first_reversed: int  # the first direction that runs right to left


def schedule(k: GpuFunction) -> int:
    job = records.read(k, ScheduleJob)
    digest, bad_row = Variable(k.constant(I32, 0)), Variable(job.batch)
    tasks = ((job.kind > NEITHER) | (job.has_resets > 0)).select(job.directions * job.batch, 0)
    with k.when(job.kind > NEITHER):
        _rank(k, job)
    with k.loop(k.thread, tasks, THREADS) as task:
        direction, rank = task // job.batch, task % job.batch
        callers = Variable(rank)
        with k.when(job.kind > NEITHER):
            callers.value = k.load(job.ranking.order[rank,], I32)
        row = callers.value
        length, level = Variable(job.steps), Variable(k.constant(I32, BEFORE))
        with k.when(job.kind.equals(LENGTHS)):
            length.value = k.load(job.validity[row,], I32)
            bad_row.value = (
                ((length.value < 0) | (length.value > job.steps)).select(row, job.batch).at_most(bad_row.value)
            )

        def flags(step: Value) -> tuple[Value, Value]:
            """Whether the step is valid, and whether a reset precedes it."""
            backwards = direction >= job.first_reversed
            time, boundary = backwards.select(job.steps - 1 - step, step), backwards.select(job.steps - step, step)
            valid, reset = Variable(time < length.value), Variable((job.has_resets > 0) & (boundary < job.steps))
            with k.when(job.kind.equals(MASK)):
                valid.value = k.load(job.validity[time, row], I8, constant=True).differs(0)
            with k.when(reset.value):
                reset.value = k.load(job.resets[boundary, row], I8, constant=True).differs(0) & (
                    boundary < length.value
                )
            return valid.value, reset.value

        with k.loop(0, job.steps) as step:
            valid, reset = flags(step)
            level.value = valid.select(step.like(VALID), reset.select(step.like(BEFORE), level.value.at_most(BETWEEN)))
            k.store(job.levels[direction, step, rank], level.value.cast("trunc", I8))
            for flag, factor in ((valid, 0x2545F491), (reset, 0x4F1BBCDD)):
                mixed = ((direction * job.steps + step) * job.batch + row + 1) * factor
                digest.value += flag.select((mixed ^ (mixed >> 15)) * 0x6C8E9CF5, 0)
        with k.when(job.has_resets > 0):
            pending = Variable(k.constant(I32, 0))
            with k.loop(0, job.steps) as count:
                k.store(job.cuts[direction, job.steps - 1 - count, rank], pending.value.cast("trunc", I8))
                valid, reset = flags(job.steps - 1 - count)
                pending.value = reset.select(count.like(1), valid.select(count.like(0), pending.value))
            k.store(job.uncut[direction, rank], (1 - pending.value).cast("trunc", I8))

    findings = k.shared(THREADS * 8)
    k.store(findings(k.thread * 8), digest.value)
    k.store(findings(k.thread * 8 + 4), bad_row.value)
    k.barrier()
    with k.when(job.kind > NEITHER):
        _list_live(k, job)
    with k.when(k.thread.equals(0)):
        with k.loop(1, (job.directions * job.batch).at_most(THREADS)) as thread:
            digest.value += k.load(findings(thread * 8), I32)
            bad_row.value = bad_row.value.at_most(k.load(findings(thread * 8 + 4), I32))
        for word in reversed(range(STAMP_WORDS)):  # so that the first difference is the one reported
            with k.when(job.stamping > IGNORE):
                last = word == STAMP_WORDS - 1
                expected = digest.value.cast("zext", I64) if last else k.load(job.expected[8 * word,], I64)
                if word == 1:
                    expected += job.steps.cast("zext", I64) * BY_STEP + job.batch.cast("zext", I64) * BY_BATCH
                with k.when(job.stamping.equals(WRITE)):
                    k.store(job.stamp[8 * word,], expected)
                with k.when(k.load(job.stamp[8 * word,], I64).differs(expected)):
                    k.store_words(job.status.address, [k.constant(I32, n) for n in (BAD_STAMP, word, 0, 0)])
        with k.when(bad_row.value < job.batch):
            found = k.load(job.validity[bad_row.value,], I32)
            k.store_words(job.status.address, [found.like(BAD_LENGTH), found, bad_row.value, job.steps])
    return THREADS


def _rank(k: GpuFunction, job: Any) -> None:
    counts = job.ranking.counts
    with k.loop(k.thread, job.batch, THREADS) as row:
        count = Variable(row.like(0))
        with k.when(job.kind.equals(LENGTHS)):
            count.value = k.load(job.validity[row,], I32)
        with k.loop(0, job.kind.equals(MASK).select(job.steps, 0)) as time:
            count.value += k.load(job.validity[time, row], I8, constant=True).differs(0).cast("zext", I32)
        k.store(counts[row,], count.value)
    k.barrier()
    with k.loop(k.thread, job.batch, THREADS) as row:
        first = row - row % _RANKED
        own = k.load(counts[row,], I32)
        rank = Variable(first)
        with k.loop(first, (first + _RANKED).at_most(job.batch)) as other:
            theirs = k.load(counts[other,], I32)
            rank.value += ((theirs > own) | (theirs.equals(own) & (other < row))).cast("zext", I32)
        k.store(job.ranking.order[rank.value,], row)
    k.barrier()


def _list_live(k: GpuFunction, job: Any) -> None:
    _, _, live, slots, starts = job.ranking
    with k.loop(k.thread, job.directions * job.steps, THREADS) as task:
        direction = task // job.steps
        step = task % job.steps
        count = Variable(task.like(0))
        with k.loop(0, job.batch) as row:
            count.value = k.load(job.levels[direction, step, row], I8).equals(VALID).select(row + 1, count.value)
        k.store(live[direction, step], count.value)
    k.barrier()
    with k.loop(k.thread, job.directions * job.batch, THREADS) as task:
        direction = task // job.batch
        row = task % job.batch
        start = Variable(task.like(0))
        with k.loop(0, job.steps) as step:
            count_here = k.load(live[direction, step], I32)
            with k.when(row < count_here):
                k.store(slots[direction, start.value + row], step * job.batch + row)
            with k.when(row.equals(0)):
                k.store(starts[direction, step], start.value)
            start.value += count_here
        with k.when(row.equals(0)):
            k.store(starts[direction, job.steps], start.value)
