"""Reading and writing files: safetensors, and a write that is all or nothing."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rnnl.cells.errors import InvalidArguments, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.runtime.buffers import Array, dtype_of

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def regular_file(name: str, path: Any, must_exist: bool = True) -> Path:
    """``path``, unless it is a folder, or a pipe or device, which could block a reader and must not be replaced."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise mismatch(name, "a path", repr(path) if isinstance(path, str) else type(path).__name__)
    file = Path(path)
    if (must_exist or file.exists()) and not stat.S_ISREG(file.stat().st_mode):
        raise mismatch(name, "a regular file", repr(str(path)))
    return file


def write_atomically(path: Any, data: bytes) -> None:
    target = Path(os.path.realpath(regular_file("path", path, must_exist=False)))
    draft = target.with_name(f".rnnl-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                os.chmod(draft, stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None  # the draft's name means nothing to a user
    finally:
        if draft.exists():
            draft.unlink()


def safetensors_metadata(path: Path) -> dict[str, str] | None:
    """None if the file is of another format. The library does not say whether a file was cut short, so this does."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(head[:_LENGTH_BYTES], "little")
        if length > _MAX_HEADER_BYTES or head[_LENGTH_BYTES:] not in (b"{", b""):
            return None
        needed, metadata = _LENGTH_BYTES + max(length, 2), {}
        if size >= needed:
            try:
                header = json.loads(b"{" + file.read(max(length - 1, 0)))
                metadata = dict(header.pop("__metadata__", None) or {})
                needed += max([entry["data_offsets"][1] for entry in header.values()], default=0)
            except (ValueError, TypeError, LookupError, RecursionError):
                raise InvalidArguments(f"{path} is damaged: its safetensors header cannot be read") from None
    if size < needed:
        raise InvalidArguments(f"{path} is truncated: it has {size} bytes, and needs at least {needed}")
    return metadata


def read_safetensors(path: Path, wanted: Callable[[str], object]) -> dict[str, Array]:
    import safetensors

    dtype_of(DataType.bf16)  # which teaches NumPy the type's name
    try:
        with safetensors.safe_open(path, "np") as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise InvalidArguments(f"{path} is damaged, or holds a type that NumPy lacks: {error}") from None
