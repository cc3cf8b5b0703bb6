"""The arguments of each kind of kernel. An emitter declares one of these, and a caller's types are checked against it.

They are passed flat and in order. Addresses and strides count bytes.
"""

import functools
import typing
from typing import Annotated, NamedTuple

from rnnl.engines.cpu.abi.records import StageRecord, Tiles

Address = Annotated[int, "address"]


class Strided(NamedTuple):
    address: Address
    by_row: int
    by_column: int


class MoveCall(NamedTuple):
    dst: Strided
    src: Strided
    rows: int
    columns: int
    adds: int
    quantizer: Address


class ConvertCall(NamedTuple):
    dst: Address
    dst_row: int
    src: Address
    src_row: int
    rows: int
    depth: int


class ProductCall(NamedTuple):
    a: Strided
    b: Strided
    c: Strided  # its stride by column is that of a block of 16
    rows: int
    columns: int
    depth: int
    adds: int


class Panel(NamedTuple):
    address: Address
    stride: int  # of its rows; of B, of its strips
    by_repeat: int


class TileCall(NamedTuple):
    a: Panel
    b: Panel
    c: Panel
    c_strip: int
    rows: int
    depth: int
    adds: int
    repeats: int  # it runs so often, moving on in each panel
    ahead: Address  # it prefetches strips from here on,
    ahead_step: int  # so many bytes for each STRIDE_BYTES that it reads
    tiles: Tiles


class Cursor(NamedTuple):
    """One step of one layer of a team."""

    layer: int
    rows: int  # that run it
    slot: int  # of its first row
    previous: int  # likewise for the step before; negative for the state before the chunk
    tape: Address
    tape_row: int  # the tape has the team's row r at tape_row + r * tape_spacing
    tape_spacing: int
    step: int  # among all of its rows' steps
    first_rank: int


class StageCall(NamedTuple):
    stage: StageRecord
    scratch: Address  # the team's
    private: Address  # the thread's
    team: int
    owner: int  # the share that has these units, or the task that has these rows
    at: Cursor
    first_row: int
    last_row: int  # the one after
    first_block: int
    last_block: int
    blocks_ahead: int  # the next call begins so many blocks further on (a grid: its task began so many heads before),
    tape_ahead: int  # and so far on in the tape, which is worth prefetching


class TaskCall(NamedTuple):
    job: Address
    team: int
    phase: int
    task: int  # share * parts + part
    thread: int
    again: int  # this thread's last task was of the same phase


class FillCall(NamedTuple):
    table: Address


class EmptyCall(NamedTuple):
    """The arguments of a kernel that takes none."""


@functools.cache
def fields_of(signature: type) -> list[type]:
    """The types of a signature's fields. Each is int, Address, a record, or a nested signature."""
    return list(typing.get_type_hints(signature, include_extras=True).values())


def is_nested(field: type) -> bool:
    return hasattr(field, "_fields")
