"""Dropout on the pool's threads."""

import ctypes
import math
from typing import cast

import numpy as np

from rnnl.descriptors.memory_desc import type_of
from rnnl.engines.codegen.dropout import Draw, merged_axes
from rnnl.engines.contract.formulas import FormulaTable, divide_up
from rnnl.engines.cpu.abi import kernels, pool
from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.calls import CpuEntry, Template
from rnnl.engines.cpu.abi.dropout import RUN, DropoutJob
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import F32, Axis
from rnnl.engines.cpu.plan import emitters
from rnnl.engines.cpu.plan.launches import launch
from rnnl.engines.cpu.plan.partition import spread_transfer
from rnnl.engines.cpu.target import isa as instruction_sets
from rnnl.engines.memory.engine import Stream
from rnnl.engines.memory.memory import Memory, address_of


def run(stream: Stream, src: Memory, dst: Memory, draw: Draw) -> None:
    isa = instruction_sets.allowed()[0].vectors
    task = kernels.emitted(isa, emitters.dropout, isa, type_of(dst.desc))
    elements = math.prod(dst.desc.dims)
    axes = [Axis(*axis) for axis in merged_axes(dst.desc, src.desc)]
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
    call = new(CallRecord, steps=-1, stamp=bytes(32), pool=pool.workers().symbol, threads=spread.threads)
    call.validity.by_row = call.resets.by_row = -1
    call.launches = [changed(launch(task, ctypes.addressof(job), spread, cast(int, spread.shares)), pool=call.pool)]
    CpuEntry(Template(call, FormulaTable(), ()), shares_scratchpads=True).run(stream, 0, 0, ())
