"""An ONNX file, and the files of external data that belong to it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnnl.base.errors import InvalidArguments
from rnnl.frontends.model import files
from rnnl.frontends.shared.packages import require


def read(path: Path) -> Any:
    """The ModelProto, without its external data."""
    files.expect_format(path, files.ONNX, files.UNKNOWN)  # protobuf has no signature, so only parsing can tell
    model = require("onnx", "reading an ONNX model").ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except require("google.protobuf.message", "ONNX").DecodeError:
        model.Clear()
    if not model.HasField("graph"):
        files.expect_format(path, files.ONNX)
        raise InvalidArguments(f"{path} is truncated or damaged: it starts as an ONNX model, but cannot be read")
    return model


def tensors(model: Any) -> Iterator[Any]:
    """Every one, wherever it lies: in subgraphs, attributes and functions too."""
    pending = [model]
    for message in pending:
        if message.DESCRIPTOR.name == "TensorProto":
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value


def external_data(path: Path) -> set[Path]:
    locations = {entry.value for it in tensors(read(path)) for entry in it.external_data if entry.key == "location"}
    folders = {path.parent, path.resolve().parent}  # a link to a model may lie elsewhere than its data
    return {folder / name for folder in folders for name in locations if isinstance(name, str) and "\0" not in name}
