"""Python's side of the entry: the image of a plan's records, and a working copy of it for each call at a time."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence

from rnnl.engines.contract import contents
from rnnl.engines.contract.formulas import Code, FormulaTable
from rnnl.engines.contract.plan import Addresses, Entry, Run, one_each
from rnnl.engines.cpu.abi import call_records, kernels, pool
from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.images import Image
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.engines.memory.engine import Stream

SCRATCHPAD = "scratchpad"


class Scratchpad:
    """Working memory that only ever grows, so that a series of calls soon stops allocating."""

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
        """A scratchpad in the caller's memory, which has room to be aligned."""
        result = cls.__new__(cls)
        result.address, result.size, result.bytes = address + -address % CACHE_LINE, size, None
        return result


_shared: list[Scratchpad] = []  # idle ones. No lock guards them, so a fork cannot strand one.


class Template:
    """The image of a call with the entry's tables in it, and the entry. ``names`` are those of a call's addresses."""

    def __init__(
        self, root: CallRecord, formulas: FormulaTable, names: Sequence[str], entry: Symbol | None = None
    ) -> None:
        self.entry = entry or kernels.loop("entry")
        # To declare its arguments would double the cost of a call, so callers give ctypes objects, bytes or None.
        self.enter: Callable[[object, object], int] = ctypes.CFUNCTYPE(ctypes.c_int)(self.entry.address)
        self.pack = struct.Struct(f"{len(call_records.Arguments.types) + 1 + len(names)}q").pack
        self.image = image = Image(root)
        code = Code(formulas, [size for _, size in image.sizes] + [target.offset for _, target in image.relocations])
        argument = {name: 8 * position for position, name in enumerate([SCRATCHPAD, *names])}
        register = {size: 8 * number for size, number in code.registers.items()}
        self._add_table(CallRecord.code, [(op, *[8 * arg for arg in args], 0)[:4] for op, *args in code.instructions])
        self._add_table(CallRecord.sizes, [(word, register[size]) for word, size in image.sizes])
        relocations = [(word, argument[name], register[offset]) for word, (name, offset) in image.relocations]
        self._add_table(CallRecord.relocations, relocations)
        values = [0, 0, *code.constants, *[0] * len(code.instructions)]
        registers = image.add(struct.pack(f"{len(values)}d", *values))
        image.point(offset_of(CallRecord.registers), registers)
        image.point(offset_of(CallRecord.results), registers + 8 * (2 + len(code.constants)))

    def _add_table(self, field: object, rows: Sequence[Sequence[int]]) -> None:
        words = [word for row in rows for word in row]
        first = self.image.add(struct.pack(f"{len(words)}q", *words))
        self.image.point(offset_of(field), first)
        self.image.point(offset_of(field) + 8, first + 8 * len(words))


class CpuEntry(Entry):
    """An entry with scratchpads of the library's. Each thread in it has a working copy and a scratchpad to itself."""

    def __init__(self, template: Template, shares_scratchpads: bool) -> None:
        self._template = template
        self._enter, self._pack = template.enter, template.pack
        self._idle: list[WorkingCopy] = []
        self._scratchpads = _shared if shares_scratchpads else []

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            call = self._idle.pop()
        except IndexError:
            call = WorkingCopy(self._template)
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
            call = WorkingCopy(self._template)
            scratchpad = Scratchpad(SCRATCHPAD, call.needs(steps, batch))
            return call.bound((steps, batch, stream._host), scratchpad, addresses, owners)

        return one_each(bound)


class EntryWithGivenScratchpad(Entry):
    """An entry whose last address is that of the caller's scratchpad, which has ``given(T, N)`` bytes once aligned.

    For a few T and N, that falls short (see ``Peak``). The library's memory then takes its place.
    """

    def __init__(self, template: Template, given: Callable[[int, int], int]) -> None:
        self._template = template
        self._given = given
        self._idle: list[WorkingCopy] = []

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        try:
            call = self._idle.pop()
        except IndexError:
            call = WorkingCopy(self._template)
        self._bound(call, stream, steps, batch, addresses, owners)()
        self._idle.append(call)

    def bind(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object) -> Run:
        return one_each(lambda: self._bound(WorkingCopy(self._template), stream, steps, batch, addresses, owners))

    def _bound(
        self, call: WorkingCopy, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object
    ) -> Run:
        needed = call.needs(steps, batch)
        fits = needed <= self._given(steps, batch)
        scratchpad = Scratchpad.at(addresses[-1], needed) if fits else Scratchpad(SCRATCHPAD, needed)
        return call.bound((steps, batch, stream._host), scratchpad, addresses[:-1], owners)


class WorkingCopy:
    """A copy of a template's image, which serves one call at a time."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._words = template.image.copy()
        self._tables = Scratchpad()
        self.record = CallRecord.from_buffer(self._words.data)
        self.pointer = ctypes.byref(self.record)

    def needs(self, steps: int, batch: int) -> int:
        """The bytes of scratchpad that a call with this T and N needs."""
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
            if status == call_records.UNFINISHED:  # Python handles signals here, while no thread touches the buffers
                status = enter(self.pointer, None)
                continue
            if status == call_records.BAD_LENGTH:
                raise contents.bad_length(record.detail, record.row, record.steps)
            if status == call_records.STALE_WORKSPACE:
                raise contents.stale_workspace(record.detail)
            if status == call_records.NEEDS_THREADS:
                pool.workers().hire(record.threads)
            elif status == call_records.NEEDS_TABLES:
                record.tables_size = 0
                self._tables.grow("the rows' ranks", record.tables_needed)
                record.tables, record.tables_size = self._tables.address, self._tables.size
            else:
                scratchpad.grow(SCRATCHPAD, record.scratchpad_needed)
            status = enter(self.pointer, self._template.pack(*leading, scratchpad.size, scratchpad.address, *addresses))
