"""Reads the two formats of ``torch.save`` without PyTorch. All but tensors and containers become placeholders."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import os
import re
import sys
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.frontends.importers.torch.pickles import InertLoader
from rnnl.frontends.importers.torch.tensors import BUILDERS, Storage, element_bytes
from rnnl.frontends.model import files

_OLD_FORMAT_VERSION = 1001
_COUNT_BYTES = 8
_PARTS_OF_STATE_DICTS = re.compile(r"collections\.OrderedDict|torch\.(\w+|(cuda|storage)\.\w+Storage)")


def read(path: Path) -> tuple[Any, list[str]]:
    """What the file holds, and the names of the classes and functions that placeholders stand for.

    Each tensor is a StoredTensor, which takes no memory until its values are asked for.
    """
    files.expect_format(path, files.CHECKPOINT, files.SAFETENSORS)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    checkpoint = _ZipCheckpoint(path) if is_zip else _OldCheckpoint(path)
    loader = InertLoader(BUILDERS, checkpoint.persistent_load)
    with checkpoint.opened() as file:
        contents = checkpoint.load(file, loader)
    return contents, [name for name in loader.placeholders if not _PARTS_OF_STATE_DICTS.fullmatch(name)]


class _Checkpoint(ABC):
    """A file that is opened again for each storage that is read, and must not change meanwhile."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity: tuple[int, int, int] | None = None
        self._storages: dict[str, Storage] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """The open file. Whatever goes wrong while it is read becomes InvalidArguments."""
        with self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            identity = status.st_ino, status.st_size, status.st_mtime_ns
            if self._identity not in (None, identity):
                raise InvalidArguments(f"{self._path} has changed while it was being read")
            self._identity = identity
            try:
                yield file
            except InvalidArguments:
                raise
            except Unimplemented as error:
                advice = "save the state_dict() alone, in protocol 2"
                raise InvalidArguments(f"{self._path} needs {error}, which cannot be read safely; {advice}") from error
            except Exception as error:  # the unpickler raises whatever the bytes lead it to
                raise InvalidArguments(f"{self._path} is truncated, or is a damaged PyTorch checkpoint") from error

    def _storage(self, storage_class: Any, key: str, count: int, byte_order: str) -> Storage:
        kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
        size = operator.index(count) * element_bytes(kind)
        if key not in self._storages:
            read = functools.cache(functools.partial(self._read_storage, key))  # tensors may share a storage
            self._storages[key] = Storage(kind, size, read, is_swapped=byte_order != sys.byteorder)
        if size < 0 or size != self._storages[key].size:
            raise ValueError("a storage has a wrong size")
        return replace(self._storages[key], kind=kind)

    @abstractmethod
    def _read_storage(self, key: str) -> bytes: ...


class _ZipCheckpoint(_Checkpoint):
    """A zip archive with one folder, which holds the pickle as data.pkl and each storage as data/KEY."""

    def load(self, file: IO[bytes], loader: InertLoader) -> Any:
        with zipfile.ZipFile(file) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            self._members = {member.filename.removeprefix(f"{folder}/"): member for member in archive.infolist()}
            if "constants.pkl" in self._members:
                advice = "if you trust it, pass torch.jit.load(path)"
                raise InvalidArguments(f"{self._path} is TorchScript, which is code; {advice}")
            for member in self._members.values():
                if member.CRC == 0:  # torch.save can be told to compute no checksums
                    del member.CRC
            is_big = "byteorder" in self._members and archive.read(self._members["byteorder"]) == b"big"
            self._byte_order = "big" if is_big else "little"
            return loader.load(io.BytesIO(archive.read(self._members["data.pkl"])))

    def persistent_load(self, reference: Any) -> Storage:
        _, storage_class, key, _device, count = reference
        storage = self._storage(storage_class, key, count, self._byte_order)
        if storage.size > self._members[f"data/{key}"].file_size:
            raise ValueError("a storage is larger than its data")
        return storage

    def _read_storage(self, key: str) -> bytes:
        with self.opened() as file, zipfile.ZipFile(file) as archive:
            return archive.read(self._members[f"data/{key}"])


class _OldCheckpoint(_Checkpoint):
    """The format before PyTorch 1.6: five pickles, and then each storage as a count of elements and their bytes."""

    def load(self, file: IO[bytes], loader: InertLoader) -> Any:
        _magic, version, _machine, contents, keys = (loader.load(file) for _ in range(5))
        if version != _OLD_FORMAT_VERSION or set(keys) != set(self._storages):
            raise ValueError("the version or the list of storages is wrong")
        self._starts: dict[str, int] = {}
        for key in keys:
            storage = self._storages[key]
            count = int.from_bytes(file.read(_COUNT_BYTES), "little")
            if count * storage.element_bytes != storage.size:
                raise ValueError("a storage has a wrong size")
            self._starts[key] = file.tell()
            file.seek(storage.size, os.SEEK_CUR)
        if file.tell() > os.fstat(file.fileno()).st_size:
            raise EOFError
        return contents

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the class of a module, with its source
            return reference[1]
        _, storage_class, key, _device, count, view = reference
        storage = self._storage(storage_class, key, count, "little")
        if view is None:
            return storage
        start, size = (operator.index(number) * storage.element_bytes for number in view[1:])
        if min(start, size) < 0 or start + size > storage.size:
            raise ValueError("a view reaches beyond its storage")
        return replace(storage, start=start, size=size)

    def _read_storage(self, key: str) -> bytes:
        with self.opened() as file:
            file.seek(self._starts[key])
            return file.read(self._storages[key].size)
