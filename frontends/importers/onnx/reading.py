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
    model = parsed(path.read_bytes())
    if model is None:
        files.expect_format(path, files.ONNX)
        raise InvalidArguments(f"{path} is truncated or damaged: it starts as an ONNX model, but cannot be read")
    return model


def parsed(data: bytes) -> Any | None:
    """The ModelProto in ``data``, or None if that is no ONNX model."""
    model = require("onnx", "reading an ONNX model").ModelProto()
    try:
        model.ParseFromString(data)
    except (require("google.protobuf.message", "ONNX").DecodeError, ValueError):
        return None
    return model if model.HasField("graph") else None


def subgraphs(node: Any) -> list[tuple[str, Any]]:
    """Each graph in the attributes of a NodeProto, with its attribute's name."""
    return [(attribute.name, attribute.g) for attribute in node.attribute if attribute.HasField("g")]


def graphs_of(model: Any) -> Iterator[Any]:
    """The main graph, and then the subgraphs."""
    graphs = [model.graph]
    for graph in graphs:
        graphs += [body for node in graph.node for _, body in subgraphs(node)]
        yield graph


def tensors(model: Any) -> Iterator[Any]:
    """Every TensorProto of a model or a graph, wherever it lies: in subgraphs, attributes and functions too."""
    pending = [model]
    for message in pending:
        if message.DESCRIPTOR.name == "TensorProto":
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value


def external_data(path: Path) -> set[Path]:
    """The paths at which the files of a model's external data may lie."""
    entries = (entry for tensor in tensors(read(path)) for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    folders = {path.parent, path.resolve().parent}  # a link to a model may lie elsewhere than its data
    return {folder / name for folder in folders for name in locations if isinstance(name, str) and "\0" not in name}
