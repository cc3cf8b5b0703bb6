"""What a session is opened on, as one model that holds all its data."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from rnnl.cells.errors import Unimplemented
from rnnl.frontends.models import files, onnx_file

Source = str | os.PathLike[str] | bytes

_MOST_BYTES = 2**31 - 2**20  # that protobuf serializes, less some for our changes


def parsed(source: Source) -> onnx.ModelProto:
    """Without its external data."""
    model = onnx.ModelProto()
    try:
        model.ParseFromString(source if isinstance(source, bytes) else files.regular_file("model", source).read_bytes())
    except (DecodeError, OSError, ValueError) as error:
        raise Unimplemented(f"it cannot be read as an ONNX model: {error}") from None
    if not model.HasField("graph"):
        raise Unimplemented("it is not in the ONNX format")
    return model


def take_in_external_data(model: onnx.ModelProto, source: Source, folder_of_bytes: str) -> None:
    """A changed model has no path, by which ONNX Runtime would find the data."""
    external = [it for it in onnx_file.tensors(model) if it.data_location == onnx.TensorProto.EXTERNAL]
    if not external:
        return
    if isinstance(source, bytes) and not folder_of_bytes:
        raise Unimplemented("it has external data, and was given as bytes: pass its path")
    # A link to a model may lie elsewhere than the model, and so may the links to its data.
    folders = (
        [Path(folder_of_bytes)] if isinstance(source, bytes) else [Path(source).parent, Path(source).resolve().parent]
    )
    try:
        places = [_place(tensor, folders) for tensor in external]
        if model.ByteSize() + sum(size for _, _, size in places) > _MOST_BYTES:
            raise Unimplemented("with its external data it is larger than 2 GB")
        for tensor, (path, offset, size) in zip(external, places):
            with path.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(size)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Unimplemented(f"its external data cannot be read: {error}") from None


def _place(tensor: Any, folders: list[Path]) -> tuple[Path, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = files.regular_file("location", (folders[0] / entries["location"]).resolve())
    if os.path.isabs(entries["location"]) or not any(path.is_relative_to(it.resolve()) for it in folders):
        raise ValueError(f"{entries['location']} lies outside the model's folder")
    offset, size = int(entries.get("offset", 0)), int(entries.get("length", 0))
    if not size:
        size = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for dim in tensor.dims:
            size *= dim
    if min(offset, size) < 0 or offset + size > path.stat().st_size:
        raise ValueError(f"{entries['location']} is too short for {tensor.name}")
    return path, offset, size
