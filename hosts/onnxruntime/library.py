"""A shared library without a compiler. ONNX Runtime takes custom operators only from the function that one exports.

Under Linux it holds no code: its one symbol is absolute, the address of a function that this process has already.
Under Windows it holds one jump to that function.
"""

import contextlib
import ctypes
import os
import platform
import struct
import sys
import tempfile
from pathlib import Path

from rnnl.base.errors import Unimplemented
from rnnl.hosts.onnxruntime import dll

_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEADER, _SEGMENT, _SYMBOL, _TAG = map(struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<QQ"))
_LOAD, _DYNAMIC, _STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_HASH, _NAMES, _SYMBOLS, _NAMES_SIZE, _SYMBOL_SIZE = 4, 5, 6, 10, 11
_SHARED_OBJECT, _GLOBAL_FUNCTION, _ABSOLUTE = 3, 0x12, 0xFFF1
_LARGEST_PAGE = 1 << 16


def exporting(symbol: str, address: int) -> str:
    """The path of a library that stays loaded. Its file may be gone, but the loader knows it by that name."""
    system, machine = platform.system(), platform.machine()
    try:
        if (system, machine) == ("Windows", "AMD64") and sys.maxsize > 2**32:
            return dll.exporting(symbol, address)
        if system == "Linux" and machine in _MACHINES and sys.maxsize > 2**32:
            return _loaded_elf(_elf(symbol, address, _MACHINES[machine]), symbol, address)
    except (OSError, AttributeError) as error:
        raise Unimplemented(f"the operator's library cannot be loaded: {error}") from None
    supported = "Linux on x86-64 and Arm64, and Windows on x86-64"
    raise Unimplemented(f"rnnl joins ONNX Runtime only under {supported}, and this is {system} on {machine}")


def _loaded_elf(data: bytes, symbol: str, address: int) -> str:
    def load(path: Path) -> str:
        path.write_bytes(data)
        if ctypes.cast(ctypes.CDLL(str(path))[symbol], ctypes.c_void_p).value != address:
            raise Unimplemented("this system's loader moves absolute symbols; that of glibc 2.28 or later is needed")
        return str(path)

    with contextlib.suppress(OSError, AttributeError):  # such as without /proc
        # It is never closed, or the loader would take a later library with the same number for this one.
        return load(Path(f"/proc/self/fd/{os.memfd_create('rnnl-operator')}"))
    with tempfile.TemporaryDirectory(prefix="rnnl-") as folder:
        return load(Path(folder, "operator.so"))


def _elf(symbol: str, address: int, machine: int) -> bytes:
    tables = {
        _SYMBOLS: bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0),
        _HASH: struct.pack("<5I", 1, 2, 1, 0, 0),  # one bucket, which holds the symbol
        _NAMES: b"\0" + symbol.encode() + b"\0",
    }
    tags = {_NAMES_SIZE: len(tables[_NAMES]), _SYMBOL_SIZE: _SYMBOL.size}
    dynamic, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, (len(tags) + len(tables) + 1) * _TAG.size
    end = dynamic + dynamic_size
    for tag, table in tables.items():
        tags[tag], end = end, end + len(table)
    sizes = _HEADER.size, _SEGMENT.size, 3, 0, 0, 0
    parts = [
        _HEADER.pack(b"\x7fELF\x02\x01\x01", _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, 0, *sizes),
        _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, end, end, _LARGEST_PAGE),
        _SEGMENT.pack(_DYNAMIC, _READ_WRITE, dynamic, dynamic, dynamic, dynamic_size, dynamic_size, 8),
        _SEGMENT.pack(_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),  # without it, the loader makes every stack executable
        *(_TAG.pack(*entry) for entry in (*tags.items(), (0, 0))),
        *tables.values(),
    ]
    return b"".join(parts)
