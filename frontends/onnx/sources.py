"""What a session is opened on: a model in which large tensors only say where their data lies."""

from __future__ import annotations

import copy
import math
import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from rnnl.base.errors import Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx import reading
from rnnl.frontends.importers.onnx.graph import Graph
from rnnl.frontends.importers.onnx.reading import graphs_of
from rnnl.frontends.model import files
from rnnl.frontends.onnx import wire
from rnnl.frontends.onnx.pinned import Pinned, Span
from rnnl.frontends.onnx.supplied import Supplied

Source = str | os.PathLike[str] | bytes

_MOST_BYTES = 2**31 - 2**20  # that protobuf serializes, less some for our changes
_MOST_OPEN_FILES = 16  # of external data; a model may have one for each tensor
_SMALL_BYTES = 1024  # of external data that goes into the outline, as shapes may be computed from it
_INDICES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class _Place(NamedTuple):
    field: int  # of a TensorProto
    data: Span


class StoredModel:
    """A model whose large tensors stay in its files or its bytes.

    In ``outline``, a serialized ModelProto, they count as external data, with one entry that only this object reads.
    """

    def __init__(self, source: Source, settings: Any) -> None:
        self._key = f"rnnl/{secrets.token_hex(8)}"
        self._places: list[_Place] = []
        self._data_files: dict[Path, Pinned] = {}
        self._settings = settings
        self._supplied: Supplied | None = None
        self.is_edited = False
        try:
            self._path = None if isinstance(source, bytes) else files.regular_file("model", source).absolute()
            self._file = Pinned(source if isinstance(source, bytes) else Path(source))
        except (OSError, ValueError) as error:
            raise Unimplemented(f"it cannot be read as an ONNX model: {error}") from None
        try:
            self.outline = wire.without_large_data(self._file, self._lift)
        except (ValueError, RecursionError, DecodeError):
            self.outline = b""
        if (model := reading.parsed(self.outline)) is None:
            raise Unimplemented("it is not in the ONNX format")
        self._problem = ""
        if b"location" in self.outline and (external := self._unplaced(model)):  # the first test is much the faster
            try:
                self._place_external_data(model, external)
            except Exception as error:  # ONNX Runtime's errors have no base of their own
                self._problem = f"its external data cannot be read: {error}"
            self.outline = model.SerializeToString()

    @property
    def supplied(self) -> Supplied:
        if self._supplied is None:
            initializers = onnx.ModelProto.FromString(self.outline).graph.initializer
            self._supplied = Supplied(self._settings, list(filter(self._is_unplaced, initializers)))
        return self._supplied

    def graph(self) -> Graph:
        """A new Graph of the outline. It reads the data of a tensor when that is asked for."""
        return _OutlineGraph(self)

    def edited(self, outline: bytes) -> StoredModel:
        """The model with another outline, which is that of one of its Graphs after some changes."""
        self.supplied  # noqa: B018, which goes by the original's initializers
        other = copy.copy(self)
        other.outline, other.is_edited = outline, True
        return other

    def is_in(self, source: Source) -> bool:
        """Whether ONNX Runtime would find this model, as it was, in the source that it came from."""
        is_same = isinstance(source, bytes) or self._file.is_at(source)
        return is_same and not self.is_edited and self._has_data_files()

    def is_read_from(self, path: Path) -> bool:
        return any(file.is_at(path) for file in (self._file, *self._data_files.values()))

    def close(self) -> None:
        """From now on, its files must stay where they are."""
        for file in (self._file, *self._data_files.values()):
            file.close()

    def check(self) -> None:
        """Raise an ``Error`` if some of its data is lost."""
        if self._problem:
            raise Unimplemented(self._problem)
        for file in (self._file, *self._data_files.values()):
            file.check()

    def data_folder(self) -> Path | None:
        """A folder under which all the files of external data still lie, if there are any."""
        if not self._data_files or not self._has_data_files() or len({path.anchor for path in self._data_files}) > 1:
            return None
        return Path(os.path.commonpath([path.parent for path in self._data_files]))

    def pieces(self, outline: bytes, folder: Path | None = None) -> list[wire.Piece]:
        """An outline with its data, but for what the options supply. With a ``data_folder``, external data stays so."""
        self.check()
        pieces = wire.with_tensors(outline, self._key.encode(), lambda tensor: self._tensor_pieces(tensor, folder))
        if wire.size_of(pieces) > _MOST_BYTES:
            raise Unimplemented("with its external data it is larger than 2 GB")
        return pieces

    def whole(self, outline: bytes) -> bytes:
        """An outline as a model that needs nothing else: with all its data, and what the options supply."""
        model = onnx.ModelProto.FromString(outline)
        if external := self._unplaced(model):
            self.check()
            for tensor, data in zip(external, self.supplied.external_data(external)):
                _fill(tensor, data)
        for graph in graphs_of(model):
            for tensor in graph.initializer:
                if self.supplied.overrides(tensor.name):
                    tensor.CopyFrom(self.supplied.override(self.filled(tensor)))
        return wire.joined(self.pieces(model.SerializeToString()))

    def filled(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """A tensor of the outline, with its data."""
        if tensor.data_location != tensor.EXTERNAL:
            return tensor
        result: onnx.TensorProto = copy.deepcopy(tensor)
        if not self._is_unplaced(tensor):
            result.ParseFromString(wire.joined(self._tensor_pieces(result, None)))
            return result
        self.check()
        _fill(result, self.supplied.external_data([tensor])[0])
        return result

    def _lift(self, tensor: onnx.TensorProto, field: int, data: Span) -> bool:
        if tensor.data_location == tensor.EXTERNAL or (tensor.data_type in _INDICES and len(tensor.dims) < 2):
            return False  # ONNX's inference reads vectors of indices
        self._mark(tensor, _Place(field, data))
        return True

    def _mark(self, tensor: onnx.TensorProto, place: _Place) -> None:
        tensor.data_location = tensor.EXTERNAL
        tensor.ClearField("external_data")
        tensor.external_data.add(key=self._key, value=str(len(self._places)))
        self._places.append(place)

    def _tensor_pieces(self, tensor: onnx.TensorProto, folder: Path | None) -> list[wire.Piece]:
        field, data = self._places[int(_entries(tensor)[self._key])]
        tensor.ClearField("external_data")
        if folder and data.file is not self._file and data.file.path:
            entries = {"location": data.file.path.relative_to(folder), "offset": data.offset, "length": data.size}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
            return [tensor.SerializeToString()]
        tensor.ClearField("data_location")
        return [tensor.SerializeToString(), *wire.field(field, [data])]

    def _is_unplaced(self, tensor: onnx.TensorProto) -> bool:
        """Whether it is external data that lies in no file that this object knows."""
        return tensor.data_location == tensor.EXTERNAL and self._key not in _entries(tensor)

    def _unplaced(self, message: Any) -> list[onnx.TensorProto]:
        return list(filter(self._is_unplaced, reading.tensors(message)))

    def _has_data_files(self) -> bool:
        return all(file.is_at(path) for path, file in self._data_files.items())

    def _place_external_data(self, model: onnx.ModelProto, external: list[onnx.TensorProto]) -> None:
        """Find the files that ONNX Runtime would read."""
        if self.supplied.has_files_in_memory():
            if any(map(self._unplaced, list(graphs_of(model))[1:])):
                raise ValueError("a subgraph has some, for which files in memory may not count")
            return
        folders = self.supplied.data_folders(self._path)
        for tensor in external:
            if tensor not in self.supplied.awaited:
                data = self._external_span(tensor, folders)
                if data.size < _SMALL_BYTES:
                    _fill(tensor, wire.joined([data]))
                else:
                    self._mark(tensor, _Place(wire.RAW_DATA, data))

    def _external_span(self, tensor: onnx.TensorProto, folders: list[Path]) -> Span:
        entries = _entries(tensor)
        location = entries["location"]
        path = files.regular_file("location", (folders[0] / location).resolve())
        if os.path.isabs(location) or not any(map(path.is_relative_to, folders)):
            raise ValueError(f"{location} lies outside the model's folder")
        if path not in self._data_files:
            self._data_files[path] = Pinned(path, stays_open=len(self._data_files) < _MOST_OPEN_FILES)
        data = Span(self._data_files[path], int(entries.get("offset", 0)), _size(tensor))
        if min(data.offset, data.size) < 0 or data.offset + data.size > data.file.size:
            raise ValueError(f"{location} is too short for {tensor.name}")
        return data


class _OutlineGraph(Graph):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(onnx.ModelProto.FromString(stored.outline))
        self._stored = stored

    def array(self, tensor: Any) -> Array:
        return super().array(self._stored.filled(tensor) if isinstance(tensor, onnx.TensorProto) else tensor)


def _fill(tensor: onnx.TensorProto, data: bytes) -> None:
    tensor.raw_data = data
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _size(tensor: onnx.TensorProto) -> int:
    if length := int(_entries(tensor).get("length", 0)):
        return length
    return int(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize * math.prod(tensor.dims))
