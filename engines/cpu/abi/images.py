"""Records are first drafted, with formulas for sizes and names for addresses. An image is their bytes, with the lists
of the words that the entry fills in."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from rnnl.engines.contract.formulas import Formula, Size
from rnnl.engines.cpu.abi.records import LINE_PAIR, Record, Span
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array

R = TypeVar("R", bound=Record)


class Place(NamedTuple):
    """An offset into an argument."""

    name: str
    offset: Size = 0

    def shifted(self, distance: Size) -> Place:
        return Place(self.name, self.offset + distance)


class Blank(NamedTuple):
    """Zeroed bytes on cache lines of their own."""

    size: int


class _Draft:
    """A field that is a record comes into being when it is first read, and any other is 0 until it is set.

    A Span takes a list of drafts. A word takes a Size or a Place; or a draft, bytes or a Blank, for their address.
    """

    def __init__(self, kind: Any) -> None:
        vars(self)["_kind"] = kind

    def __getattr__(self, name: str) -> Any:
        kind = self._kind.types[name]
        return vars(self).setdefault(name, _Draft(kind)) if issubclass(kind, Record) else 0


def draft(kind: type[R], **fields: Any) -> R:
    result = _Draft(kind)
    vars(result).update(fields)
    return cast(R, result)


def drafts(kind: type[R], count: int) -> Any:
    return [draft(kind) for _ in range(count)]


def changed(record: R, **fields: Any) -> R:
    """A copy, which shares the records within."""
    kind: type[R] = cast(Any, record)._kind
    return draft(kind, **vars(record) | fields)


class Image:
    def __init__(self, root: Record) -> None:
        """The root comes first."""
        self._bytes = bytearray()
        self._pointers: list[int] = []  # the words that hold offsets into the image
        self._offsets: dict[int, tuple[int, object]] = {}  # by id, with the object, so that no other gets that id
        self.sizes: list[tuple[int, Formula]] = []
        self.places: list[tuple[int, Place]] = []
        self._waiting: list[tuple[int, object]] = []  # pointers to drafts, whose chains are too long for recursion
        self.add(root)
        while self._waiting:
            offset, value = self._waiting.pop()
            self.point(offset, self.add(value))
        self._offsets = {}

    def add(self, value: Any) -> int:
        """The offset of a draft, a list of them, bytes or a Blank, each in one place; or of a copy of an image."""
        if id(value) in self._offsets:
            return self._offsets[id(value)][0]
        if isinstance(value, Image):
            return self._embed(value)
        line = (
            8 if isinstance(value, bytes | list) else LINE_PAIR
        )  # threads write into blanks, and the caller into drafts
        self._bytes += bytes(-len(self._bytes) % line)
        start = len(self._bytes)
        records = [] if isinstance(value, bytes | Blank) else value if isinstance(value, list) else [value]
        size = ctypes.sizeof(records[0]._kind) if records else 0
        self._bytes += (
            value
            if isinstance(value, bytes)
            else bytes(value.size if isinstance(value, Blank) else size * len(records))
        )
        self._bytes += bytes(-len(self._bytes) % line)
        self._offsets[id(value)] = start, value
        self._offsets |= {id(record): (start + position * size, record) for position, record in enumerate(records)}
        for position, record in enumerate(records):
            self._write(record, start + position * size)
        return start

    def _embed(self, image: Image) -> int:
        self._bytes += bytes(-len(self._bytes) % LINE_PAIR)
        start = len(self._bytes)
        self._bytes += image._bytes + bytes(-len(image._bytes) % LINE_PAIR)
        for word in image._pointers:
            self.point(start + 8 * word, start + struct.unpack_from("q", image._bytes, 8 * word)[0])
        return start

    def point(self, offset: int, target: int) -> None:
        self._pointers.append(offset // 8)
        struct.pack_into("q", self._bytes, offset, target)

    def copy(self) -> Array:
        """Words, whose pointers lead into the copy."""
        raw = buffers.allocate("the call's records", len(self._bytes) + LINE_PAIR)
        words = raw[-buffers.address_of(raw) % LINE_PAIR :][: len(self._bytes)].view(np.int64)
        words[:] = np.frombuffer(self._bytes, np.int64)
        words[self._pointers] += buffers.address_of(words)
        return words

    def _write(self, record: Any, start: int) -> None:
        kind = record._kind
        for name, value in vars(record).items():
            if name == "_kind":
                continue
            offset, field = start + getattr(kind, name).offset, kind.types[name]
            if field is Span and isinstance(value, list):
                first = self.add(value)
                self.point(offset, first)
                self.point(offset + 8, first + sum(ctypes.sizeof(item._kind) for item in value))
            elif issubclass(field, Record):
                assert value._kind is field, f"{kind.__name__}.{name} must be a {field.__name__}"
                self._write(value, offset)
            elif type(value) is Formula:
                self.sizes.append((offset, value))
            elif isinstance(value, Place):
                self.places.append((offset, value))
            elif isinstance(value, _Draft):
                self._waiting.append((offset, value))
            elif isinstance(value, list | bytes | Blank | Image):
                self.point(offset, self.add(value))
            else:
                struct.pack_into(field._type_, self._bytes, offset, value if field is ctypes.c_float else int(value))
