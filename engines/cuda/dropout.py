"""Dropout on a GPU: a thread for each block of the generator."""

from __future__ import annotations

import math
from typing import NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.memory_desc import type_of
from rnnl.engines.codegen.dropout import WORDS, Draw, merged_axes, philox
from rnnl.engines.codegen.values import I64, Variable
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.intrinsics import load_number, store_number
from rnnl.engines.cuda.kernels.records import Wide
from rnnl.engines.cuda.kernels.regions import Region, ceil_div
from rnnl.engines.cuda.kernels.trace import GpuFunction
from rnnl.engines.cuda.plan.compiler import Recipe
from rnnl.engines.cuda.plan.launches import MAX_COUNT, Launches
from rnnl.engines.cuda.transfer import run_once
from rnnl.engines.memory.engine import Stream, queue_of
from rnnl.engines.memory.memory import Memory

_THREADS = 128


class AxisJob(NamedTuple):
    """Dropout's job, once for each axis from the last on."""

    dst: Region
    src: Region
    extent: int
    axes: int
    elements: int
    seed: Wide
    offset: Wide
    threshold: Wide
    scale: float


def run(stream: Stream, src: Memory, dst: Memory, draw: Draw) -> None:
    queue = queue_of(stream)
    data_type = type_of(dst.desc)
    axes = merged_axes(dst.desc, src.desc)
    elements = math.prod(dst.desc.dims)
    if elements > MAX_COUNT:
        raise Unimplemented(f"dropout on a GPU takes at most {MAX_COUNT} elements, not {elements}")
    numbers = (len(axes), elements, Wide(draw.seed), Wide(draw.offset), Wide(draw.threshold), draw.scale)
    jobs = [
        AxisJob(Region("dst", 0, data_type, (n,), (by_dst,)), Region("src", 0, data_type, (n,), (by_src,)), n, *numbers)
        for n, by_dst, by_src in axes
    ]
    launches = Launches(queue.device.processors)
    launches.launch(Recipe(dropout, (data_type,)), (ceil_div(elements, WORDS * _THREADS), 1, 1), *jobs)
    run_once(launches, src, dst, queue)


def dropout(k: GpuFunction, data_type: str) -> int:
    job = records.read(k, AxisJob)
    block = k.block()[0] * _THREADS + k.thread
    for position, word in enumerate(philox(block.cast("zext", I64), job.seed, job.offset)):
        rest, dst, src = Variable(block * WORDS + position), Variable(job.dst.address), Variable(job.src.address)
        with k.when(rest.value < job.elements):
            with k.loop(0, job.axes) as number:
                axis = records.read(k, AxisJob, number)
                index = rest.value % axis.extent
                rest.value = rest.value // axis.extent
                dst.value += index * axis.dst.strides[0]
                src.value += index * axis.src.strides[0]
            kept = (word >= job.threshold).select(load_number(src.value, data_type) * job.scale, 0)
            store_number(dst.value, data_type, kept)
    return _THREADS
