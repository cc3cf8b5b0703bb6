"""A linker for one x86-64 ELF object, into one block of memory.

It serves Windows. There llvmlite has no JITLink, and its other linker places each section by itself, which aborts the
process if two of them land more than 2 GB apart.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rnnl.base.errors import Unimplemented

_SYMBOLS, _RELOCATIONS = 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # their flags
_ABSOLUTE, _RELATIVE, _CALL = 1, 2, 4  # R_X86_64_64, R_X86_64_PC32 and R_X86_64_PLT32
_JUMP = b"\xff\x25\0\0\0\0"  # to the address that follows, however far that is


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Block:
    """An object's code and constants, side by side. ``outside`` finds the functions that it calls but lacks."""

    def __init__(self, file: bytes, outside: Callable[[str], int | None]) -> None:
        table, count, names = struct.unpack_from("<40xQ12xHH", file)
        self._file, self._bytes = file, bytearray()
        self._sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", file, table + 64 * n)) for n in range(count)]
        self._starts: dict[int, int] = {
            number: self._add_section(section, self._text(names, section.name))
            for number, section in enumerate(self._sections)
            if section.flags & _LOADED
        }
        (symbols,) = (section for section in self._sections if section.kind == _SYMBOLS)
        self._symbols = [
            (self._text(symbols.link, name), self._starts[home] + value if home in self._starts else None)
            for name, home, value in self._entries(symbols, "<I2xHQ8x")
        ]
        self.offsets: dict[str, int] = {name: offset for name, offset in self._symbols if offset is not None}
        self._pointers: list[tuple[int, int]] = []  # where each lies, and the offset that it points at
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._starts:
                self._relocate(section, outside)
        self.size = len(self._bytes)

    def at(self, base: int) -> bytes:
        """The block's bytes, relocated to an address that starts a page."""
        result = self._bytes.copy()
        for place, target in self._pointers:
            struct.pack_into("<Q", result, place, base + target)
        return bytes(result)

    def _add_section(self, section: _Section, name: str) -> int:
        if section.flags & _WRITTEN and section.size and not name.startswith(".data.rel.ro"):
            raise Unimplemented(f"a kernel cannot have variables of its own, as this one has in {name}")
        return self._add(self._contents(section), max(1, section.alignment))

    def _add(self, data: bytes, alignment: int) -> int:
        self._bytes += bytes(-len(self._bytes) % alignment) + data
        return len(self._bytes) - len(data)

    def _relocate(self, section: _Section, outside: Callable[[str], int | None]) -> None:
        for offset, kind, symbol, addend in self._entries(section, "<QIIq"):
            place, (name, target) = self._starts[section.info] + offset, self._symbols[symbol]
            if target is None:
                target = self._jump_to(name, outside)
            if kind == _ABSOLUTE:
                self._pointers.append((place, target + addend))
            elif kind in (_RELATIVE, _CALL):
                struct.pack_into("<i", self._bytes, place, target + addend - place)
            else:
                raise Unimplemented(f"a kernel has a relocation of kind {kind}, which rnnl cannot link")

    def _jump_to(self, name: str, outside: Callable[[str], int | None]) -> int:
        if name not in self.offsets:
            if not (address := outside(name)):
                raise Unimplemented(f"a kernel calls {name}, which the system lacks")
            self.offsets[name] = self._add(_JUMP + struct.pack("<Q", address), 16)
        return self.offsets[name]

    def _contents(self, section: _Section) -> bytes:
        return self._file[section.offset : section.offset + section.size]

    def _entries(self, section: _Section, layout: str) -> Iterator[tuple[Any, ...]]:
        return struct.iter_unpack(layout, self._contents(section))

    def _text(self, table: int, offset: int) -> str:
        start = self._sections[table].offset + offset
        return self._file[start : self._file.index(b"\0", start)].decode()
