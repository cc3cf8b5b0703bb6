"""The kernel that reads what the host cannot: the lengths or the mask, the resets, and the workspace's stamp."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.engines.codegen.values import I8, I32, I64, Value, Variable
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.trace import GpuFunction
from rnnl.engines.cuda.regions import Region

THREADS = 128
BEFORE, BETWEEN, VALID = range(3)  # a step's level: before its sequence's first valid step, invalid after it, or valid
NEITHER, LENGTHS, MASK = range(3)
IGNORE, WRITE, COMPARE = range(3)
BAD_LENGTH, BAD_STAMP = 1, 2  # in the status, whose other words tell more
STAMP_WORDS = 4  # of 8 bytes; the last one digests the valid steps and the resets


class ScheduleJob(NamedTuple):
    validity: Region  # (N,) or (T, N)
    resets: Region  # (T, N)
    levels: Region  # (D, T, N), in each direction's own order
    cuts: Region  # likewise: whether a reset lies between a step and the next valid one, or the end
    uncut: Region  # (D, N): whether none precedes the first valid step
    stamp: Region  # the workspace's
    expected: Region  # all its words but the last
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
    with k.loop(k.thread, tasks, THREADS) as task:
        direction, row = task // job.batch, task % job.batch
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
            k.store(job.levels[direction, step, row], level.value.cast("trunc", I8))
            for flag, factor in ((valid, 0x2545F491), (reset, 0x4F1BBCDD)):
                mixed = ((direction * job.steps + step) * job.batch + row + 1) * factor
                digest.value += flag.select((mixed ^ (mixed >> 15)) * 0x6C8E9CF5, 0)
        with k.when(job.has_resets > 0):
            pending = Variable(k.constant(I32, 0))
            with k.loop(0, job.steps) as count:
                k.store(job.cuts[direction, job.steps - 1 - count, row], pending.value.cast("trunc", I8))
                valid, reset = flags(job.steps - 1 - count)
                pending.value = reset.select(count.like(1), valid.select(count.like(0), pending.value))
            k.store(job.uncut[direction, row], (1 - pending.value).cast("trunc", I8))

    findings = k.shared(THREADS * 8)
    k.store(findings(k.thread * 8), digest.value)
    k.store(findings(k.thread * 8 + 4), bad_row.value)
    k.barrier()
    with k.when(k.thread.equals(0)):
        with k.loop(1, (job.directions * job.batch).at_most(THREADS)) as thread:
            digest.value += k.load(findings(thread * 8), I32)
            bad_row.value = bad_row.value.at_most(k.load(findings(thread * 8 + 4), I32))
        for word in reversed(range(STAMP_WORDS)):  # so that the first difference is the one reported
            with k.when(job.stamping > IGNORE):
                last = word == STAMP_WORDS - 1
                expected = digest.value.cast("zext", I64) if last else k.load(job.expected[8 * word,], I64)
                with k.when(job.stamping.equals(WRITE)):
                    k.store(job.stamp[8 * word,], expected)
                with k.when(k.load(job.stamp[8 * word,], I64).differs(expected)):
                    k.store_words(job.status.address, [k.constant(I32, n) for n in (BAD_STAMP, word, 0, 0)])
        with k.when(bad_row.value < job.batch):
            found = k.load(job.validity[bad_row.value,], I32)
            k.store_words(job.status.address, [found.like(BAD_LENGTH), found, bad_row.value, job.steps])
    return THREADS
