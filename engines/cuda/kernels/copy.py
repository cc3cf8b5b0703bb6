"""The kernel that moves tensors: between layouts and types, into padding, and into and out of the fragment order.

One launch does up to 32 copies, each on its own run of blocks. Types are read at run time, as every thread of a block
takes the same branch.
"""

from __future__ import annotations

from typing import NamedTuple

from rnnl.engines.codegen.values import F32, I8, I32, Value, Variable
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.intrinsics import exchange, load_number, store_number
from rnnl.engines.cuda.kernels.records import TYPES, Addressing, Wide
from rnnl.engines.cuda.kernels.regions import ABSENT, Region
from rnnl.engines.cuda.kernels.schedule import ALL, Selected, Selection
from rnnl.engines.cuda.kernels.trace import GpuFunction

THREADS = 128
AS_IS, QUANTIZE, DEQUANTIZE = range(3)
NEITHER, SOURCE, TARGET = range(3)


class CopyJob(NamedTuple):
    """The tensors have five axes, of which the last two are rows and columns."""

    dst: Region
    src: Region
    by_term: Wide  # the stride from one term of a sum to the next
    levels: Region  # an element is copied if its level is at least ``least``
    tasks: int  # a task is a column of a band of rows
    second: int
    third: int
    bands: int
    band: int
    rows: int
    columns: int
    src_rows: int  # beyond these, dst gets ``fill``
    src_columns: int
    terms: int
    least: int
    adds: int
    conversion: int
    fill: float
    scale: float
    shift: float
    order: Region = ABSENT  # the caller's row of each of ours
    callers: int = NEITHER  # the side that has the caller's order
    selection: Selection = ALL  # of the columns of src and levels; the third axis is then the direction
    first_block: int = 0


def copy(k: GpuFunction) -> int:
    """The kernel's second parameter is the number of jobs."""
    block = k.block()[0]
    begun = (k.lane < k.step) & (block >= records.read(k, CopyJob, k.lane.at_most(k.step - 1)).first_block)
    count = begun.cast("zext", I32)
    for distance in (16, 8, 4, 2, 1):
        count += exchange(count, distance)
    job = records.read(k, CopyJob, count - 1)
    task = (block - job.first_block) * THREADS + k.thread
    with k.when(task < job.tasks):
        digits: list[Value] = []
        for count in (job.columns, job.bands, job.third, job.second):
            task, digits = task // count, [task % count, *digits]
        *outer, band, column = task, *digits
        selected = Selected(k, job.selection, outer[2], job.src_columns)
        src_column = selected[column]
        with k.loop(band * job.band, (band * job.band + job.band).at_most(job.rows)) as row:
            value, callers = Variable(job.fill), Variable(row)
            with k.when(job.callers > NEITHER):
                callers.value = k.load(job.order[row,], I32, constant=True)
            src_row, dst_row = (job.callers.equals(side).select(callers.value, row) for side in (SOURCE, TARGET))
            wanted = Variable((row < job.src_rows) & (column < selected.count))
            with k.when(wanted.value & (job.least > 0)):
                wanted.value = k.load(job.levels[(*outer, row, src_column)], I8) >= job.least
            with k.when(wanted.value):
                source = _element(job.src, outer, src_row, src_column)
                with k.loop(0, job.terms) as term:
                    number = _load(k, job.src, source + term * job.by_term)
                    value.value = (term > 0).select(value.value + number, number)
            with k.when(job.conversion.equals(QUANTIZE)):
                value.value = (value.value * job.scale).unfused() + job.shift
            with k.when(job.conversion.equals(DEQUANTIZE)):
                value.value = (value.value - job.shift) / job.scale
            target = _element(job.dst, outer, dst_row, column)
            with k.when(job.adds > 0):
                value.value += _load(k, job.dst, target)
            for code, data_type in enumerate(TYPES):
                with k.when(job.dst.type.equals(code)):
                    store_number(target, data_type, value.value)
    return THREADS


def _element(view: Addressing, outer: list[Value], row: Value, column: Value) -> Value:
    chunk = column >> view.chunk_bits
    return view.row(*outer, row) + chunk * view.by_chunk + (column - (chunk << view.chunk_bits)) * view.strides[-1]


def _load(k: GpuFunction, view: Addressing, address: Value) -> Value:
    number = Variable(k.constant(F32, 0))
    for code, data_type in enumerate(TYPES):
        with k.when(view.type.equals(code)):
            number.value = load_number(address, data_type)
    return number.value
