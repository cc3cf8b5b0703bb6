"""Python's side of the entry: the image of a plan's records, and a working copy of it for each call at a time."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from rnnl.engines.contract import contents
from rnnl.engines.contract.formulas import Code, Sheet
from rnnl.engines.contract.plan import Addresses, Entry, Run, one_each
from rnnl.engines.cpu.abi import kernels, pool, records
from rnnl.engines.cpu.abi.images import Image
from rnnl.engines.cpu.abi.records import CallRecord, offset_of
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.engines.memory.engine import Stream

SCRATCHPAD = "scratchpad"


class Scratchpad:
    """It only ever grows, so that memory stays flat."""

    __slots__ = ("address", "bytes", "size")

    def __init__(self, name: str = SCRATCHPAD, size: int = 0) -> None:
        self.size = 0
        self.grow(name, size)

    def grow(self, name: str, size: int) -> None:
        size = max(size, self.size * 5 // 4, CACHE_LINE)
        self.bytes, self.size = None, 0  # freed first
        self.bytes = array = buffers.allocate(name, size)
        self.address, self.size = buffers.address_of(array), size

    @classmethod
    def at(cls, address: int, size: int) -> Scratchpad:
        """The caller's, which has room to be aligned."""
        result = cls.__new__(cls)
        result.address, result.size, result.bytes = address + -address % CACHE_LINE, size, None
        return result


_shared: list[Scratchpad] = []  # idle ones. No lock guards them, so a fork cannot strand one.


class Template:
    """``names`` are those of the addresses that a call is given."""

    def __init__(self, root: CallRecord, sheet: Sheet, names: Sequence[str], loop: str = "entry") -> None:
        # To declare its arguments would double the cost of a call, so callers give ctypes objects, bytes or None.
        self.enter: Callable[[object, object], int] = ctypes.CFUNCTYPE(ctypes.c_int)(kernels.loop(loop))
        self.pack = struct.Struct(f"{len(records.Arguments.types) + 1 + len(names)}q").pack
        self.image = image = Image(root)
        code = Code(sheet, [*(size for _, size in image.sizes), *(place.offset for _, place in image.places)])
        given = {name: 8 * position for position, name in enumerate([SCRATCHPAD, *names])}
        at = {size: 8 * register for size, register in code.registers.items()}
        tables: dict[Any, list[Sequence[int]]] = {
            CallRecord.code: [(op, *[8 * arg for arg in args], 0)[:4] for op, *args in code.instructions],
            CallRecord.sizes: [(offset, at[size]) for offset, size in image.sizes],
            CallRecord.places: [(offset, given[place.name], at[place.offset]) for offset, place in image.places],
        }
        for field, rows in tables.items():
            words = [word for row in rows for word in row]
            image.point(offset_of(field), first := image.add(struct.pack(f"{len(words)}q", *words)))
            image.point(offset_of(field) + 8, first + 8 * len(words))
        values = [0, 0, *code.constants, *[0] * len(code.instructions)]
        image.point(offset_of(CallRecord.registers), first := image.add(struct.pack(f"{len(values)}d", *values)))
        image.point(offset_of(CallRecord.results), first + 8 * (2 + len(code.constants)))


class CpuEntry(Entry):
    def __init__(self, template: Template, shares_scratchpads: bool) -> None:
        self._template = template
        self._enter, self._pack = template.enter, template.pack
        self._idle: list[Call] = []
        self._scratchpads = _shared if shares_scratchpads else []

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            call = self._idle.pop()
        except IndexError:
            call = Call(self._template)
        try:
            scratchpad = self._scratchpads.pop()
        except IndexError:
            scratchpad = Scratchpad()
        arguments = self._pack(steps, batch, stream._host, scratchpad.size, scratchpad.address, *addresses)
        if status := self._enter(call.pointer, arguments):
            call.complete(status, (steps, batch, stream._host), scratchpad, addresses)
        self._scratchpads.append(scratchpad)
        self._idle.append(call)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        def bound() -> Run:
            call = Call(self._template)
            scratchpad = Scratchpad(SCRATCHPAD, call.needs(steps, batch))
            return call.bound((steps, batch, stream._host), scratchpad, addresses, owners)

        return one_each(bound)


class EntryWithGivenScratchpad(Entry):
    """The last address is that of the caller's scratchpad."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._idle: list[Call] = []

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            call = self._idle.pop()
        except IndexError:
            call = Call(self._template)
        self._bound(call, stream, steps, batch, addresses, owners)()
        self._idle.append(call)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        return one_each(lambda: self._bound(Call(self._template), stream, steps, batch, addresses, owners))

    def _bound(self, call: Call, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        scratchpad = Scratchpad.at(addresses[-1], call.needs(steps, batch))
        return call.bound((steps, batch, stream._host), scratchpad, addresses[:-1], owners)


class Call:
    def __init__(self, template: Template) -> None:
        self._template, self._words, self._tables = template, template.image.copy(), Scratchpad()
        self.record = CallRecord.from_buffer(self._words.data)
        self.pointer = ctypes.byref(self.record)

    def needs(self, steps: int, batch: int) -> int:
        """The bytes of the scratchpad."""
        self._template.enter(self.pointer, struct.pack("4q", steps, batch, 0, -1))
        return self.record.scratchpad_needed

    def bound(self, leading: Sequence[int], scratchpad: Scratchpad, addresses: Addresses, owners: object) -> Run:
        """A function that runs on arguments which are packed once. ``leading`` has T, N and the host's threads."""
        enter, pointer = self._template.enter, self.pointer
        arguments = self._template.pack(*leading, scratchpad.size, scratchpad.address, *addresses)

        def run(alive: object = owners) -> None:
            if status := enter(pointer, arguments):
                self.complete(status, leading, scratchpad, addresses)

        return run

    def complete(self, status: int, leading: Sequence[int], scratchpad: Scratchpad, addresses: Sequence[int]) -> None:
        """Provide what the entry asks for, until it is done."""
        record, enter = self.record, self._template.enter
        while status:
            if status == records.UNFINISHED:  # Python handles signals here, while no thread touches the buffers
                status = enter(self.pointer, None)
                continue
            if status == records.BAD_LENGTH:
                raise contents.bad_length(record.detail, record.row, record.steps)
            if status == records.STALE_WORKSPACE:
                raise contents.stale_workspace(record.detail)
            if status == records.NEEDS_THREADS:
                pool.workers().hire(record.threads)
            elif status == records.NEEDS_TABLES:
                record.tables_size = 0
                self._tables.grow("the rows' ranks", record.tables_needed)
                record.tables, record.tables_size = self._tables.address, self._tables.size
            else:
                scratchpad.grow(SCRATCHPAD, record.scratchpad_needed)
            status = enter(self.pointer, self._template.pack(*leading, scratchpad.size, scratchpad.address, *addresses))
