"""What a session is opened on, as one model that holds all its data."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import onnx

from rnnl.base.errors import Unimplemented
from rnnl.frontends.importers.onnx import reading
from rnnl.frontends.importers.onnx.reading import graphs_of
from rnnl.frontends.model import files
from rnnl.frontends.onnx.supplied import Supplied

Source = str | os.PathLike[str] | bytes

_MOST_BYTES = 2**31 - 2**20  # that protobuf serializes, less some for our changes


def parsed(source: Source) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        data = source if isinstance(source, bytes) else files.regular_file("model", source).read_bytes()
    except (OSError, ValueError) as error:
        raise Unimplemented(f"it cannot be read as an ONNX model: {error}") from None
    model: onnx.ModelProto | None = reading.parsed(data)
    if model is None:
        raise Unimplemented("it is not in the ONNX format")
    return model


def embed_external_data(model: onnx.ModelProto, source: Source, supplied: Supplied) -> None:
    """Put the external data into the model, as a changed model has no path by which ONNX Runtime could find it."""
    external = _external_tensors(model)
    if not external:
        return
    try:
        if model.ByteSize() + sum(map(_size, external)) > _MOST_BYTES:
            raise Unimplemented("with its external data it is larger than 2 GB")
        if not isinstance(source, bytes) and supplied.leaves_data_beside_model():
            for tensor in external:
                if tensor not in supplied.awaited:
                    _fill(tensor, _read(tensor, Path(source)))
        elif any(map(_external_tensors, list(graphs_of(model))[1:])) and supplied.has_files_in_memory():
            raise Unimplemented("a subgraph has external data, for which files in memory may not count")
        if rest := _external_tensors(model):
            for tensor, data in zip(rest, supplied.external_data(rest)):
                _fill(tensor, data)
    except Unimplemented:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base of their own
        raise Unimplemented(f"its external data cannot be read: {error}") from None


def embed_overrides(model: onnx.ModelProto, supplied: Supplied) -> None:
    """Give the initializers the values that ``add_initializer`` has for them."""
    for graph in graphs_of(model):
        for tensor in graph.initializer:
            if supplied.overrides(tensor.name):
                tensor.CopyFrom(supplied.override(tensor))


def _external_tensors(message: Any) -> list[onnx.TensorProto]:
    return [tensor for tensor in reading.tensors(message) if tensor.data_location == tensor.EXTERNAL]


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


def _read(tensor: onnx.TensorProto, model: Path) -> bytes:
    entries = _entries(tensor)
    location = entries["location"]
    path = files.regular_file("location", (model.parent / location).resolve())
    # A link to a model may lie elsewhere than the model, and so may the links to its data.
    folders = model.parent.resolve(), model.resolve().parent
    if os.path.isabs(location) or not any(map(path.is_relative_to, folders)):
        raise ValueError(f"{location} lies outside the model's folder")
    offset, size = int(entries.get("offset", 0)), _size(tensor)
    if min(offset, size) < 0 or offset + size > path.stat().st_size:
        raise ValueError(f"{location} is too short for {tensor.name}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
