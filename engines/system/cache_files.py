"""Compiled code on disk.

A file is a SHA-256 of its key and its code, then the code. So one that is stale, truncated or foreign is never run:
it is compiled again.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rnnl.engines import system


def cache_folder() -> Path | None:
    if chosen := os.environ.get("RNNL_CACHE_DIR"):
        return Path(chosen)
    base = system.host.cache_home()
    return base / "rnnl" if base.is_absolute() else None


def cached(name: str, key: bytes, make: Callable[[], bytes]) -> bytes:
    """The code in the file ``name`` if that was written under ``key``; otherwise what ``make`` gives, now stored."""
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
    # Without a writable folder, every process compiles for itself. Windows also refuses to replace a file that
    # another process is reading, which then has the same code.
    with contextlib.suppress(OSError), draft_in(path.parent) as temporary:
        temporary.write_bytes(data)
        temporary.replace(path)


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A new, empty file. Where Windows denies access to a folder, ``tempfile`` tries two billion other names."""
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / f".draft-{os.urandom(8).hex()}"
    temporary.touch(exist_ok=False)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
