"""A job is a NamedTuple of tensors, integers, floats and other such tuples. On the device it is 8-byte slots."""

from __future__ import annotations

import functools
import struct
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NewType

from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I32, I64, Value
from rnnl.engines.cuda.kernels.trace import Kernel
from rnnl.engines.cuda.tensor import CHUNK, TILE, TILE_ROWS, Tensor

RANK = 5
SLOT = 8
TYPES = tuple(DataType)

Wide = NewType("Wide", int)  # a field of 64 bits

_TENSOR_SLOTS = RANK + 5


class View:
    """A Tensor, as a kernel sees it."""

    def __init__(self, k: Kernel, slots: Iterator[Value]) -> None:
        self.address, *self.strides, self.by_tile, self.by_chunk = (
            k.load(next(slots), I64, constant=True) for _ in range(RANK + 3)
        )
        self.chunk_bits, self.type = (k.load(next(slots), I32, constant=True) for _ in range(2))

    def __getitem__(self, indices: Sequence[Value | int]) -> Value:
        """The address of an element."""
        return sum((stride * index for index, stride in zip(indices, self.strides)), self.address)

    def row(self, *indices: Value | int) -> Value:
        """The address of a row of a matrix that may lie in tiles."""
        *outer, last = indices
        row = self.type.like(last)
        return self[(*outer, row % TILE_ROWS)] + (row // TILE_ROWS) * self.by_tile


def read(k: Kernel, kind: type, position: Value | int = 0) -> Any:
    """One of the kernel's jobs, with values and views as its fields. Those that go unused cost nothing."""
    count = _slot_count(kind)
    start = k.job + position * (count * SLOT)
    slots = (start + SLOT * slot for slot in range(count))

    def field(kind: type) -> Any:
        if kind is Tensor:
            return View(k, slots)
        if nested := _fields(kind):
            return kind(*map(field, nested))
        return k.load(next(slots), {int: I32, Wide: I64}.get(kind, F32), constant=True)

    return field(kind)


def write(value: Any, kind: type, slots: list[int], links: list[tuple[int, str]]) -> None:
    """Append a record, and note the slots to which the address of a buffer must be added."""
    if kind in (int, Wide):
        slots.append(value)
    elif kind is Tensor:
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
    return _TENSOR_SLOTS if kind is Tensor else sum(map(_slot_count, _fields(kind))) or 1


@functools.cache
def _fields(kind: type) -> tuple[type, ...]:
    return tuple(typing.get_type_hints(kind).values()) if hasattr(kind, "_fields") else ()
