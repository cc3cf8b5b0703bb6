"""Reorders that involve a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, dense, detached, packing_of, type_of
from rnnl.engines.contract import convert
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.kernels.records import RANK
from rnnl.engines.cuda.kernels.regions import Region, Space
from rnnl.engines.cuda.plan.launches import Launches, move
from rnnl.engines.cuda.plan.packing import Fragments, Packed
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.device_buffers import download
from rnnl.engines.memory.device_queue import Queue
from rnnl.engines.memory.engine import Engine
from rnnl.engines.memory.memory import Memory, address_of, array_of


def copy(src: Memory, dst: Memory, queue: Queue) -> None:
    """Copy within one device, between bytes that do not overlap. At most one side is packed."""
    if not dst.desc.strides:
        jobs = [job for part in _placed("dst", dst.desc) for job in part.packed_from(Region.of("src", src.desc))]
    elif not src.desc.strides:
        parts = _placed("src", src.desc)
        one_form = [part for part in parts if part.section.transposed == parts[0].section.transposed]
        jobs = [part.unpacked_into(Region.of("dst", dst.desc)) for part in one_form]
    else:
        jobs = list(_moves(Region.of("dst", dst.desc), Region.of("src", src.desc)))
    launches = Launches(queue.device.processors)
    launches.copy(*jobs)
    run_once(launches, src, dst, queue)


def run_once(launches: Launches, src: Memory, dst: Memory, queue: Queue) -> None:
    """Queue a few launches on the buffers named "src" and "dst", without a graph."""
    if launches.commands:
        queue.begin()
        with queue.lend(launches.records({"src": address_of(src), "dst": address_of(dst)})) as address:
            for launch in launches.on_device(queue.device, address):
                queue.device.launch(launch, queue.handle)
        queue.note((src, dst))


def load(memory: Memory, queue: Queue) -> Array:
    """The values on the host, indexed by the logical dims."""
    if not memory.desc.strides:
        packed = memory
        memory = Memory(dense(packed.desc.dims, type_of(packed.desc)), packed.engine)
        copy(packed, memory, queue)
    queue.begin()
    return download(queue.device, array_of(memory), queue.handle)


def store(values: Array, memory: Memory, queue: Queue) -> None:
    desc = memory.desc
    gapless = desc.strides and desc.size == math.prod(desc.dims) * type_of(desc).itemsize
    target = memory if gapless else Memory(dense(desc.dims, type_of(desc)), memory.engine)
    if target.desc.size:
        image = np.empty(target.desc.size, np.uint8)
        convert.store(values, Memory(detached(target.desc), Engine("cpu", threads=1), image))
        queue.begin()
        queue.device.upload(address_of(target), image, queue.handle)
        queue.note(target)
        if not gapless:
            copy(target, memory, queue)


def _placed(buffer: str, desc: MemoryDesc) -> list[Packed]:
    fragments = packing_of(desc)
    assert isinstance(fragments, Fragments)
    return fragments.place(Space(buffer), desc.dims)


def _moves(dst: Region, src: Region) -> Iterator[CopyJob]:
    if dst.type == src.type == "s32":  # numbers pass through f32, but its bits come out as they went in
        dst, src = replace(dst, type=DataType.f32), replace(src, type=DataType.f32)
    if len(dst.shape) <= RANK:
        yield move(dst, src)
        return
    for index in range(dst.shape[0]):
        yield from _moves(dst[index], src[index])
