"""An image is the bytes of some records, with lists of the words that depend on where and how it runs.

The planner makes *symbolic* records, whose fields take what ``fields`` describes. Their image lists the sizes and the
relocations, which the entry fills in; the symbols, which hold in this process only; and its pointers into itself.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rnnl.engines.contract.formulas import Formula
from rnnl.engines.cpu.abi.call_records import LINE_PAIR
from rnnl.engines.cpu.abi.fields import Blank, Record, Relocation, Span, Target, Words, offset_of
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array

R = TypeVar("R", bound=Record)


class _SymbolicRecord:
    """A field that is a record comes into being when it is first read, and any other is 0 until it is set."""

    def __init__(self, kind: type[Record]) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> object:
        kind = self._kind.types[name]
        return vars(self).setdefault(name, _SymbolicRecord(kind)) if issubclass(kind, Record) else 0


def new(kind: type[R], **fields: Target | float | Image) -> R:
    """A symbolic record, which passes for one of ``kind``."""
    result = _SymbolicRecord(kind)
    vars(result).update(fields)
    return cast(R, result)


def changed(record: R, **fields: Target | float) -> R:
    """A copy of a symbolic record with some fields replaced. It shares the records within."""
    return cast(R, new(_kind_of(record), **vars(record) | fields))


def _kind_of(record: object) -> type[Record]:
    return cast(_SymbolicRecord, record)._kind


class Image:
    """The image of a symbolic record, which comes first in it, and of all that the record points at."""

    def __init__(self, root: Record) -> None:
        self.sizes: list[tuple[int, Formula]] = []  # each with the offset of its word, as are the next two
        self.relocations: list[tuple[int, Relocation]] = []
        self.symbols: list[tuple[int, Symbol]] = []
        self.pointers: list[int] = []  # the numbers of the words that hold offsets into the image
        self._bytes = bytearray()
        self._offsets: dict[int, tuple[int, object]] = {}  # by id, with the object, so that no other gets that id
        self._waiting: list[tuple[int, object]] = []  # pointers to records, whose chains are too long for recursion
        self.add(root)
        while self._waiting:
            offset, value = self._waiting.pop()
            self.point(offset, self.add(value))
        self._offsets = {}

    def add(self, value: object) -> int:
        """The offset of a record, a list of them, bytes, Words or a Blank, stored once; or of an image's copy."""
        if id(value) in self._offsets:
            return self._offsets[id(value)][0]
        if isinstance(value, Image):
            return self._embed(value)
        records: Sequence[object] = ()
        size = 0
        if isinstance(value, bytes):
            content = value
        elif isinstance(value, Blank):
            content = bytes(value.size)
        elif isinstance(value, Words):
            content = bytes(8 * len(value.values))
        else:
            records = value if isinstance(value, list) else [value]
            size = ctypes.sizeof(_kind_of(records[0])) if records else 0
            content = bytes(size * len(records))
        # Threads write into blanks, and the caller into single records, so those get cache lines of their own.
        start = self._append(content, 8 if isinstance(value, bytes | list) else LINE_PAIR)
        self._offsets[id(value)] = start, value
        self._offsets |= {id(record): (start + position * size, record) for position, record in enumerate(records)}
        for position, record in enumerate(records):
            self._write(record, start + position * size)
        for position, word in enumerate(value.values if isinstance(value, Words) else ()):
            self._write_word(word, start + 8 * position)
        return start

    def point(self, offset: int, target: int) -> None:
        """Makes the word at one offset a pointer to another."""
        self.pointers.append(offset // 8)
        struct.pack_into("q", self._bytes, offset, target)

    def words(self) -> Array:
        """The image as it is: its pointers are offsets."""
        return np.frombuffer(bytes(self._bytes), np.int64)

    def copy(self) -> Array:
        """A working copy as words, whose pointers lead into the copy."""
        raw = buffers.allocate("the call's records", len(self._bytes) + LINE_PAIR)
        words = raw[-buffers.address_of(raw) % LINE_PAIR :][: len(self._bytes)].view(np.int64)
        words[:] = self.words()
        words[self.pointers] += buffers.address_of(words)
        return words

    def _append(self, content: bytes | bytearray, alignment: int) -> int:
        self._bytes += bytes(-len(self._bytes) % alignment)
        start = len(self._bytes)
        self._bytes += content + bytes(-len(content) % alignment)
        return start

    def _embed(self, image: Image) -> int:
        """The offset of a copy of another image, which keeps its own tables of sizes and relocations."""
        start = self._append(image._bytes, LINE_PAIR)
        for word in image.pointers:
            self.point(start + 8 * word, start + struct.unpack_from("q", image._bytes, 8 * word)[0])
        self.symbols += [(start + offset, symbol) for offset, symbol in image.symbols]
        return start

    def _write(self, record: object, start: int) -> None:
        kind = _kind_of(record)
        for name, value in vars(record).items():
            if name == "_kind":
                continue
            offset = start + offset_of(getattr(kind, name))
            field = kind.types[name]
            if field is Span and isinstance(value, list):
                first = self.add(value)
                self.point(offset, first)
                self.point(offset + 8, first + sum(ctypes.sizeof(item._kind) for item in value))
            elif issubclass(field, Record):
                assert value._kind is field, f"{kind.__name__}.{name} must be a {field.__name__}"
                self._write(value, offset)
            elif field is ctypes.c_float:
                struct.pack_into("f", self._bytes, offset, value)
            else:
                self._write_word(value, offset)

    def _write_word(self, value: Any, offset: int) -> None:
        if type(value) is Formula:
            self.sizes.append((offset, value))
        elif isinstance(value, Relocation):
            self.relocations.append((offset, value))
        elif isinstance(value, Symbol):
            self.symbols.append((offset, value))
            struct.pack_into("q", self._bytes, offset, value.address)
        elif isinstance(value, _SymbolicRecord):
            self._waiting.append((offset, value))
        elif isinstance(value, list | bytes | Blank | Words | Image):
            self.point(offset, self.add(value))
        else:
            struct.pack_into("q", self._bytes, offset, int(value))
