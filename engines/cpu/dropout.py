"""Dropout on the pool's threads."""

import ctypes
import math

import numpy as np

from rnnl.descriptors.memory_desc import MAX_RANK, type_of
from rnnl.engines.codegen.dropout import Draw, merged_axes
from rnnl.engines.cpu import isa as instruction_sets
from rnnl.engines.cpu import kernels, pool
from rnnl.engines.cpu.calls import CpuEntry, Template
from rnnl.engines.cpu.images import changed, draft
from rnnl.engines.cpu.launches import launch
from rnnl.engines.cpu.partition import divide_up, spread_transfer
from rnnl.engines.cpu.records import F32, Axis, CallRecord, Record
from rnnl.engines.runtime.engine import Stream
from rnnl.engines.runtime.formulas import Sheet
from rnnl.engines.runtime.memory import Memory, address_of

RUN = 512  # elements whose words are drawn at a time

_NUMBERS = ("dst", "src", "elements", "by_task", "seed", "offset", "threshold", "scale_bits", "rank")


class DropoutJob(Record):
    _fields_ = (*((name, ctypes.c_int64) for name in _NUMBERS), ("axes", Axis * MAX_RANK))  # innermost first


def run(stream: Stream, src: Memory, dst: Memory, draw: Draw) -> None:
    isa = instruction_sets.allowed()[0].vectors
    task = kernels.emitted(isa, "dropout.emit", isa, type_of(dst.desc))
    elements, axes = math.prod(dst.desc.dims), [Axis(*axis) for axis in merged_axes(dst.desc, src.desc)]
    spread = spread_transfer(elements * F32, stream.engine.threads)
    job = DropoutJob(
        dst=address_of(dst),
        src=address_of(src),
        elements=elements,
        by_task=divide_up(elements, spread.shares * spread.parts * RUN) * RUN,
        seed=draw.seed,
        offset=draw.offset,
        threshold=draw.threshold,
        scale_bits=int(np.float32(draw.scale).view(np.int32)),
        rank=len(axes),
        axes=tuple(axes),
    )
    call = draft(CallRecord, steps=-1, stamp=bytes(32), pool=pool.workers().address, threads=spread.threads)
    call.validity.by_row = call.resets.by_row = -1
    call.launches = [changed(launch(task, ctypes.addressof(job), spread, spread.shares), pool=call.pool)]
    CpuEntry(Template(call, Sheet(), ()), shares_scratchpads=True).run(stream, 0, 0, ())
