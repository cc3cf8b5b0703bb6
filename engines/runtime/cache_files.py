"""Compiled code on disk.

A file is a SHA-256 of its key and its code, then the code. So one that is stale, truncated or foreign is never run:
it is compiled again.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path | None:
    if chosen := os.environ.get("RNNL_CACHE_DIR"):
        return Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "rnnl" if base.is_absolute() else None


def cached(name: str, key: bytes, make: Callable[[], bytes]) -> bytes:
    folder = cache_folder()
    code = _read(folder / name, key) if folder else None
    if not code:
        code = make()
        if folder:
            _write(folder / name, hashlib.sha256(key + code).digest() + code)
    return code


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        data = path.read_bytes() if path.is_file() else b""
    except OSError:
        return None
    return data[32:] if data[:32] == hashlib.sha256(key + data[32:]).digest() else None


def _write(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):  # without a writable folder, every process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(data)
            draft.replace(path)
