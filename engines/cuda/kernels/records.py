"""A job is a NamedTuple of regions, integers, floats and other such tuples. On the device it is 8-byte slots."""

from __future__ import annotations

import functools
import struct
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple, NewType

from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I32, I64, Value
from rnnl.engines.cuda.kernels.regions import CHUNK, TILE, TILE_ROWS, Region
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction

RANK = 5
SLOT = 8
TYPES = tuple(DataType)

Wide = NewType("Wide", int)  # a field of 64 bits

_REGION_SLOTS = RANK + 5


class Addressing:
    """A Region, as a kernel sees it."""

    def __init__(self, reader: Reader) -> None:
        fields: list[Value] = [reader.take(Wide) for _ in range(RANK + 3)]
        self.address, *self.strides, self.by_tile, self.by_chunk = fields
        self.chunk_bits: Value = reader.take(int)
        self.type: Value = reader.take(int)

    def __getitem__(self, indices: Sequence[Value | int]) -> Value:
        """The address of an element."""
        return sum((stride * index for index, stride in zip(indices, self.strides)), self.address)

    def row(self, *indices: Value | int) -> Value:
        """The address of a row of a matrix that may lie in tiles."""
        *outer, last = indices
        row = self.type.like(last)
        return self[(*outer, row % TILE_ROWS)] + (row // TILE_ROWS) * self.by_tile


class Reader:
    """Records that follow each other, with values and addressings as their fields. Unused fields cost nothing."""

    def __init__(self, k: GpuFunction, start: Value) -> None:
        self._k = k
        self._start = start
        self._taken = 0

    @property
    def address(self) -> Value:
        """Of the next record."""
        return self._start + SLOT * self._taken

    def take(self, kind: type) -> Any:
        if kind is Region:
            return Addressing(self)
        if nested := _fields(kind):
            return kind(*map(self.take, nested))
        self._taken += 1
        return self._k.load(self.address - SLOT, {int: I32, Wide: I64}.get(kind, F32), constant=True)


def read(k: GpuFunction, kind: type, position: Value | int = 0) -> Any:
    """One of a kernel's jobs, if they are all of this kind."""
    return Reader(k, k.job + position * size_of(kind)).take(kind)


class SeekJob(NamedTuple):
    dst: Region
    src: Region
    slots: int


def seek(k: GpuFunction) -> int:
    """Each block puts one launch's jobs where a graph's nodes look for them, along with this kernel's step."""
    job = read(k, SeekJob, k.block()[0])
    with k.loop(k.thread, job.slots, WARP) as slot:
        k.store(job.dst.address + slot * SLOT, k.load(job.src.address + slot * SLOT, I64))
    with k.when(k.thread.equals(0)):
        k.store(job.dst.address - SLOT, k.step)
    return WARP


def size_of(*kinds: type) -> int:
    return SLOT * sum(map(_slot_count, kinds))


def write(value: Any, kind: type, slots: list[int], links: list[tuple[int, str]]) -> None:
    """Append a record, and note the slots to which the address of a buffer must be added."""
    if kind in (int, Wide):
        slots.append(value)
    elif kind is Region:
        links.append((len(slots), value.buffer))
        by_row, by_column = (0, 0, *value.strides)[-2:]
        per_chunk = CHUNK // value.type.itemsize
        slots += [value.offset, *value.strides, *[0] * (RANK - len(value.strides))]
        slots += [value.by_tile, TILE] if value.by_tile else [TILE_ROWS * by_row, per_chunk * by_column]
        slots += [per_chunk.bit_length() - 1, TYPES.index(value.type)]
    elif nested := _fields(kind):
        for item, field in zip(value, nested):
            write(item, field, slots, links)
    else:
        slots.append(int.from_bytes(struct.pack("<f", value), "little"))


def _slot_count(kind: type) -> int:
    return _REGION_SLOTS if kind is Region else sum(map(_slot_count, _fields(kind))) or 1


@functools.cache
def _fields(kind: type) -> tuple[type, ...]:
    return tuple(typing.get_type_hints(kind).values()) if hasattr(kind, "_fields") else ()
