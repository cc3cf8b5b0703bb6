"""The gradients of the matrices for one chunk: an operand's transpose times some planes, summed where the job says.

The columns are the units of all the planes, one after another without padding.
"""

import ctypes

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK, F32, Area, BackwardJob, OuterOperand, OuterRecord, Transposed
from rnnl.engines.cpu.abi.signatures import ProductCall, Strided
from rnnl.engines.cpu.loops.chunks import Chunk, blocks_of, clear, copy, locate, part_of
from rnnl.engines.cpu.loops.intrinsics import call, record_at
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.loops.product import Operand, Result, multiply, prepared

_OUTER_BYTES, _OPERAND_BYTES, _TRANSPOSED_BYTES = map(ctypes.sizeof, (OuterRecord, OuterOperand, Transposed))
_outer_at, _operand_at, _transposed_at = record_at(OuterRecord), record_at(OuterOperand), record_at(Transposed)


@native
def transpose_operands(back: BackwardJob, chunk: Chunk, task: int) -> None:
    job = back.forward
    slots = locate(job, chunk, job.chunk)[0]
    for address in range(back.transposes.first, back.transposes.end, _TRANSPOSED_BYTES):
        source, target = _transposed_at(address).source, chunk.scratch + _transposed_at(address).target
        first, last = blocks_of(job, task, source.width * _transposed_at(address).needed)
        to = Strided(target + first * WIDTH * back.transposed_pitch, back.transposed_pitch, F32)
        of = Strided(chunk.scratch + source.offset + first * BLOCK, F32, source.by_row)
        copy(job.copy, to, of, (last - first) * WIDTH, slots)


@native
def _pack(back: BackwardJob, planes: Area, to: int, of: int, slots: int, first: int, last: int, indent: int) -> None:
    """Packs some columns as a strip, after ``indent`` columns of zeros."""
    job, paired, multiple = back.forward, back.pack_multiple > 1, back.pack_multiple
    lines, padded = (slots // 2, ((slots + multiple - 1) & -multiple) // 2) if paired else (slots, slots)
    blank = 0 if last - first < WIDTH else lines
    if blank < padded:
        clear(job, to + blank * BLOCK, BLOCK, padded - blank, WIDTH)
    to += indent * F32
    while first < last:
        plane, unit = divmod(first, planes.width)
        source, columns = of + plane * planes.by_plane + unit * F32, min(last - first, planes.width - unit)
        copy(back.pack, Strided(to, BLOCK, F32), Strided(source, planes.by_row << paired, F32), lines, columns)
        if paired and slots & 1:  # the last row is paired with the zeros
            source += (slots - 1) * planes.by_row
            pair = Strided(source, 2 * (job.zeros - source), F32)
            copy(back.pack, Strided(to + lines * BLOCK, BLOCK, F32), pair, 1, columns)
        to += columns * F32
        first += columns


@native
def _sum_columns(
    back: BackwardJob,
    chunk: Chunk,
    outer: OuterRecord,
    layer: int,
    task: int,
    first: int,
    count: int,
    opening: int,
    again: int,
) -> None:
    """Sums the gradient for whole strips of columns, or for the few after the last whole strip.

    The strip of those few is moved left to end with the row, so that the caller's tensor needs no padding. It adds
    zeros to the strip before it, or overwrites a part of that strip, which must therefore come after it.
    """
    job, shared = back.forward, _operand_at(outer.operands.first).matrix
    slots, strips = locate(job, chunk, job.chunk)[0], (count + WIDTH - 1) // WIDTH
    packed, indent = job.private + chunk.thread * job.by_thread + shared.address, min(first, strips * WIDTH - count)
    for strip in range(strips):
        to, column, planes = packed + strip * shared.by_strip, first + strip * WIDTH, outer.gradient
        _pack(back, planes, to, chunk.scratch + planes.offset, slots, column, column + min(count, WIDTH), indent)
    for address in range(outer.operands.first, outer.operands.end, _OPERAND_BYTES):
        part = _operand_at(address)
        top, bottom = blocks_of(job, task, part.inputs) if outer.divides_inputs else (0, part.inputs)
        top, rows = top * WIDTH, max(0, min(bottom * WIDTH, part.inputs) - top * WIDTH)
        operand = Operand(
            chunk.scratch + part.transposed + top * back.transposed_pitch, back.transposed_pitch, rows, slots
        )
        operand = prepared(job, part.matrix, chunk.thread, again, operand)
        target = part.others if chunk.team_in_direction else part.first
        to = target.address + layer * target.by_layer + chunk.direction * target.by_direction + top * target.by_input
        to += max(0, chunk.team_in_direction - 1) * part.by_team + (first - indent) * F32
        adds = 1 if target.adds or not opening else 0
        if slots or not adds:
            multiply(
                part.matrix.tiles,
                operand,
                strips,
                packed,
                shared.by_strip,
                packed,
                Result(to, target.by_input, BLOCK, adds),
            )


@native
def _sum_in_place(back: BackwardJob, chunk: Chunk, outer: OuterRecord, layer: int, task: int, opening: int) -> None:
    """Sums a few slots straight into the caller's matrix. Tasks divide its rows, which are its inputs or its units."""
    job, planes = back.forward, outer.gradient
    slots = locate(job, chunk, job.chunk)[0]
    for address in range(outer.operands.first, outer.operands.end, _OPERAND_BYTES):
        part = _operand_at(address)
        target, by_units = part.tensor, part.by_unit != F32
        rows, columns, by_row = (
            (planes.width, part.inputs, part.by_unit) if by_units else (part.inputs, planes.width, target.by_input)
        )
        first, last = part_of(job, task, rows)
        for plane in range(outer.planes):
            operand = Strided(chunk.scratch + part.operand.offset, part.operand.by_row, F32)
            gradient = Strided(chunk.scratch + planes.offset + plane * planes.by_plane, planes.by_row, F32)
            left, right = (gradient, operand) if by_units else (operand, gradient)
            to = (
                target.address + layer * target.by_layer + chunk.direction * target.by_direction + plane * part.by_plane
            )
            transposed, result = (
                Strided(left.address + first * F32, F32, left.by_row),
                Strided(to + first * by_row, by_row, BLOCK),
            )
            call(
                outer.kernel,
                ProductCall(transposed, right, result, last - first, columns, slots, target.adds + 1 - opening),
            )


@native
def sum_weights(back: BackwardJob, chunk: Chunk, layer: int, task: int, opening: bool) -> None:
    """Adds a task's part of a chunk to the matrices' gradients. ``opening`` marks the team's first chunk."""
    for address in range(back.outers.first, back.outers.end, _OUTER_BYTES):
        outer = _outer_at(address)
        again = 0
        if outer.in_place:
            _sum_in_place(back, chunk, outer, layer, task, opening)
            continue
        whole, rest = divmod(outer.planes * outer.gradient.width, WIDTH)
        start, stop = (0, whole) if outer.divides_inputs else part_of(back.forward, task, whole)
        if rest and (outer.divides_inputs or (start < stop == whole) or task == whole == 0):
            _sum_columns(back, chunk, outer, layer, task, whole * WIDTH, rest, opening, again)
            again = 1
        for block in range(start, stop, back.pack_blocks):
            count = min(back.pack_blocks, stop - block) * WIDTH
            _sum_columns(back, chunk, outer, layer, task, block * WIDTH, count, opening, again)
            again = 1
