"""The gradients of the matrices for one chunk: operandᵀ·dz, summed where the job says.

The columns are the units of all a stage's gates, one after another without padding.
"""

from typing import NamedTuple

from rnnl.engines.cpu.loops.chunks import Chunk, blocks_of, locate, part_of
from rnnl.engines.cpu.loops.intrinsics import call
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Operand, Result, multiply, prepared
from rnnl.engines.cpu.records import BLOCK, F32, BackwardJob, BackwardStage, Gradients
from rnnl.engines.runtime.strips import WIDTH


class _Side(NamedTuple):
    """Some rows of a transposed operand, and where the first gate of their gradient begins."""

    address: int
    pitch: int
    rows: int
    target: int
    by_input: int
    adds: int


@native
def _side(back: BackwardJob, chunk: Chunk, of: Gradients, layer: int, task: int, a: Operand, opening: bool) -> _Side:
    job, first, rows = back.forward, 0, a.rows
    if back.splits_inputs:
        first, last = blocks_of(job, task, a.rows)
        first, rows = first * WIDTH, max(0, min(last * WIDTH, a.rows) - first * WIDTH)
    again = 0 if back.splits_inputs else chunk.again
    a = prepared(job, of.dz, chunk.thread, again, Operand(a.address + first * a.pitch, a.pitch, rows, a.depth))
    target = of.others if chunk.lane else of.first
    to = target.address + layer * target.by_layer + chunk.direction * target.by_direction + first * target.by_input
    to += max(0, chunk.lane - 1) * of.by_lane
    return _Side(a.address, a.pitch, rows, to, target.by_input, 1 if target.adds or not opening else 0)


@native
def _pack(
    back: BackwardJob, stage: BackwardStage, to: int, dz: int, slots: int, first: int, last: int, indent: int
) -> None:
    """Some columns of dz as a strip, after ``indent`` columns of zeros."""
    job, dz_row, paired = back.forward, stage.dz_row, back.dz_multiple > 1
    lines, padded = (
        (slots // 2, ((slots + back.dz_multiple - 1) & -back.dz_multiple) // 2) if paired else (slots, slots)
    )
    blank = 0 if last - first < WIDTH else lines
    if blank < padded:
        call(job.copy, to + blank * BLOCK, BLOCK, F32, job.zeros, 0, F32, padded - blank, WIDTH, 0)
    to += indent * F32
    while first < last:
        gate, unit = divmod(first, stage.units)
        source, columns = dz + gate * stage.dz_gate + unit * F32, min(last - first, stage.units - unit)
        call(back.pack_dz, to, BLOCK, F32, source, 2 * dz_row if paired else dz_row, F32, lines, columns, 0)
        if paired and slots & 1:  # the last row is paired with the zeros
            source += (slots - 1) * dz_row
            call(back.pack_dz, to + lines * BLOCK, BLOCK, F32, source, 2 * (job.zeros - source), F32, 1, columns, 0)
        to += columns * F32
        first += columns


@native
def _sum_columns(
    back: BackwardJob, chunk: Chunk, stage: BackwardStage, x: _Side, h: _Side, slots: int, first: int, count: int
) -> None:
    """For whole strips of columns, or for the few after the last whole strip.

    The strip of those few is moved left to end with the row, so that the caller's tensor needs no padding. It adds
    zeros to the strip before it, or overwrites a part of that strip, which must therefore come after it.
    """
    job, matrix = back.forward, stage.diff_recurrent.dz
    strips, packed = (count + WIDTH - 1) // WIDTH, job.private + chunk.thread * job.by_thread + matrix.address
    indent = min(first, strips * WIDTH - count)
    for recurrent in range(0 if stage.input.gates else 1, 2):
        if not recurrent or stage.dz_recurrent != stage.dz:
            dz = chunk.scratch + (stage.dz_recurrent if recurrent else stage.dz)
            for strip in range(strips):
                to, column = packed + strip * matrix.by_strip, first + strip * WIDTH
                _pack(back, stage, to, dz, slots, column, column + min(count, WIDTH), indent)
        side = h if recurrent else x
        result = Result(side.target + (first - indent) * F32, side.by_input, BLOCK, side.adds)
        if slots or not side.adds:
            rows = Operand(side.address, side.pitch, side.rows, slots)
            multiply(matrix.tiles, rows, strips, packed, matrix.by_strip, packed, result)


@native
def sum_weights(back: BackwardJob, chunk: Chunk, layer: int, task: int, opening: bool) -> None:
    """``opening`` says that this is the team's first chunk."""
    job, scratch = back.forward, chunk.scratch
    slots = locate(job, chunk, job.chunk)[0]
    for second in range(job.stages):
        stage = back.second_stage if second else back.first_stage
        operand, inputs = (back.middle_transposed, job.hidden) if second else (back.h_transposed, job.initial)
        h_rows = Operand(scratch + operand, back.transposed_pitch, inputs, slots)
        x_rows = Operand(scratch + back.x_transposed, back.transposed_pitch, job.input * stage.input.gates, slots)
        h = _side(back, chunk, stage.diff_recurrent, layer, task, h_rows, opening)
        x = _side(back, chunk, stage.diff_input, layer, task, x_rows, opening)
        whole, rest = divmod(stage.gates * stage.units, WIDTH)
        start, stop = (0, whole) if back.splits_inputs else part_of(job, task, whole)
        if rest and (back.splits_inputs or (start < stop == whole) or task == whole == 0):
            _sum_columns(back, chunk, stage, x, h, slots, whole * WIDTH, rest)
        for block in range(start, stop, back.dz_blocks):
            _sum_columns(back, chunk, stage, x, h, slots, block * WIDTH, min(back.dz_blocks, stop - block) * WIDTH)
