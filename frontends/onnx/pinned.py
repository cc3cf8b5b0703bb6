"""A model's files as they were when a session was made. The session reads them again instead of holding a copy."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rnnl.base.errors import Error

_HELD_BYTES = 2**18  # a copy of a file up to this size costs little beside a session
_CHUNK_BYTES = 2**20


class Pinned:
    """Bytes, or a regular file whose reads give what it held at first, or else raise an ``Error``.

    A file that ``stays_open`` may be deleted, moved or replaced. On Windows none does, as that would prevent all three.
    """

    def __init__(self, source: Path | bytes, stays_open: bool = True) -> None:
        self.path = None if isinstance(source, bytes) else source.resolve()
        self._data = source if isinstance(source, bytes) else None
        self._descriptor: int | None = None
        self.size = len(self._data or b"")
        if self.path is None:
            return
        with self.path.open("rb") as file:
            self._first = os.fstat(file.fileno())
            self.size = self._first.st_size
            if stays_open and self.size <= _HELD_BYTES:
                self._data = file.read()
                self.size = len(self._data)
            elif stays_open and hasattr(os, "pread"):
                self._descriptor = os.dup(file.fileno())
                self._close = weakref.finalize(self, os.close, self._descriptor)
                self._close.atexit = False

    def close(self) -> None:
        """It no longer stays open. No read may be under way."""
        if self._descriptor is not None:
            self._descriptor = None
            self._close()

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Whether this path leads to the file, and that is unchanged."""
        try:
            return self.path is not None and self._is_unchanged(os.stat(path))
        except OSError:
            return False

    def stream(self) -> BinaryIO:
        """The file from its start. What is read from that counts only if ``check`` passes afterwards."""
        return self.path.open("rb") if self.path and self._data is None else io.BytesIO(self._data or b"")

    def check(self) -> None:
        self.read(0, 0)

    def read(self, offset: int, size: int) -> bytes:
        if self._data is not None:
            return self._data[offset : offset + size]
        try:
            if self._descriptor is not None:
                data, now = os.pread(self._descriptor, size, offset), os.fstat(self._descriptor)
            else:
                with self.stream() as file:
                    file.seek(offset)
                    data, now = file.read(size), os.fstat(file.fileno())
        except OSError as error:
            raise Error(f"{self.path} can no longer be read, and the session has no copy: {error}") from None
        if len(data) != size or not self._is_unchanged(now):
            raise Error(f"{self.path} has changed since the session was made: open it again")
        return data

    def _is_unchanged(self, now: os.stat_result) -> bool:
        first = self._first
        if not os.path.samestat(first, now) or (first.st_size, first.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return False
        # A writer can set mtime back, but not ctime. That also moves with the file's names and permissions.
        is_explained = any(getattr(first, field) != getattr(now, field) for field in ("st_nlink", "st_mode", "st_uid"))
        return first.st_ctime_ns == now.st_ctime_ns or is_explained or self._has_moved()

    def _has_moved(self) -> bool:
        try:
            return not os.path.samestat(self._first, os.stat(self.path or ""))
        except OSError:
            return True


class Span(NamedTuple):
    """A part of a file."""

    file: Pinned
    offset: int
    size: int

    def chunks(self) -> Iterator[bytes]:
        end = self.offset + self.size
        for start in range(self.offset, end, _CHUNK_BYTES):
            yield self.file.read(start, min(_CHUNK_BYTES, end - start))
