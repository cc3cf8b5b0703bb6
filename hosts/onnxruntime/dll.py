"""A DLL whose one function jumps to an address that the process writes into it after loading.

Windows cannot delete a loaded DLL. So the file has no address in it, and all processes share one.
"""

import contextlib
import ctypes
import hashlib
import struct
import tempfile
from pathlib import Path

from rnnl.engines.system.cache_files import cache_folder, draft_in

_PAGE, _SECTOR = 0x1000, 0x200  # the alignment of a section in memory, and in the file
_CODE, _TARGET = _PAGE, 2 * _PAGE  # where the two sections lie in memory
_JUMP = b"\xff\x25" + struct.pack("<i", _TARGET - (_CODE + 6))  # jmp [rip + distance]
_EXPORTS = _CODE + 8

_X86_64, _LARGE_DLL, _PE32_PLUS, _WINDOWED, _MOVABLE_WITHOUT_EXECUTABLE_DATA = 0x8664, 0x2022, 0x20B, 2, 0x160
_RUN_AND_READ, _READ_AND_WRITE = 0x60000020, 0xC0000040
_DIRECTORIES = 16


def exporting(symbol: str, address: int) -> str:
    """The path of the loaded DLL. It lies in the cache, or else in the temporary folder."""
    data = _image(symbol)
    name = f"rnnl-operator-{hashlib.sha256(data).hexdigest()[:16]}.dll"
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            return _loaded(folder.absolute() / name, data, address)
    return _loaded(Path(tempfile.gettempdir(), name), data, address)


def _loaded(path: Path, data: bytes, address: int) -> str:
    if not path.is_file() or path.read_bytes() != data:
        with draft_in(path.parent) as draft, contextlib.suppress(PermissionError):  # another process has loaded it
            draft.write_bytes(data)
            draft.replace(path)
        if path.read_bytes() != data:
            raise OSError(f"{path} is another file, and cannot be replaced")
    ctypes.c_void_p.from_address(ctypes.CDLL(str(path))._handle + _TARGET).value = address
    return str(path)


def _image(symbol: str) -> bytes:
    exports = _exports(symbol)
    sections = [(b".text", _CODE, _JUMP.ljust(8, b"\0") + exports, _RUN_AND_READ)]
    sections += [(b".data", _TARGET, bytes(8), _READ_AND_WRITE)]
    optional = b"".join(
        [
            struct.pack("<H2x5I", _PE32_PLUS, _SECTOR, _SECTOR, 0, 0, _CODE),  # sizes, and no entry point
            struct.pack("<Q2I", 0x180000000, _PAGE, _SECTOR),  # the usual base of a DLL
            struct.pack("<6H4x", 6, 0, 0, 0, 6, 0),  # versions
            struct.pack("<3I2H", _TARGET + _PAGE, _SECTOR, 0, _WINDOWED, _MOVABLE_WITHOUT_EXECUTABLE_DATA),
            struct.pack("<4Q2I", 0, 0, 0, 0, 0, _DIRECTORIES),  # a DLL has no stack or heap
            struct.pack("<2I", _EXPORTS, len(exports)).ljust(8 * _DIRECTORIES, b"\0"),
        ]
    )
    headers = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64) + b"PE\0\0"
    headers += struct.pack("<2H12x2H", _X86_64, len(sections), len(optional), _LARGE_DLL) + optional
    for number, (name, start, body, access) in enumerate(sections, start=1):
        headers += struct.pack("<8s4I12xI", name, len(body), start, _SECTOR, number * _SECTOR, access)
    return b"".join(part.ljust(_SECTOR, b"\0") for part in (headers, *(body for _, _, body, _ in sections)))


def _exports(symbol: str) -> bytes:
    """The directory, then its tables of functions, names and ordinals with one entry each, then the name."""
    functions, names, ordinals, text = (_EXPORTS + 40 + 4 * position for position in range(4))
    directory = struct.pack("<12x7I", text, 1, 1, 1, functions, names, ordinals)
    return directory + struct.pack("<3I", _CODE, text, 0) + symbol.encode() + b"\0"
