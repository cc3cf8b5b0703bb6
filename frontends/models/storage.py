"""The file format of a Model, which docs/models.md describes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.errors import InvalidArguments, Unimplemented
from rnnl.descriptors.tensors import MATRICES, PARAMETERS
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models import files
from rnnl.frontends.models.layer import STATES, Layer
from rnnl.frontends.models.report import LayerReport, Report

KEY = "rnnl"  # of the safetensors metadata
VERSION = 1
_GROUPS = {"weights": PARAMETERS, "scales": MATRICES, "initial": STATES}


class Stored(NamedTuple):
    layers: Sequence[Layer]
    finish: str | None
    report: Report | None


def write(path: Any, stored: Stored) -> None:
    import safetensors.numpy

    arrays = {
        f"{position}.{group}.{name}": np.ascontiguousarray(array)
        for position, layer in enumerate(stored.layers)
        for group in _GROUPS
        for name, array in getattr(layer, group).items()
    }
    report = stored.report
    description = {
        "version": VERSION,
        "layers": [{"cell": it.cell, "direction": it.direction, "options": it.options} for it in stored.layers],
        "finish": stored.finish,
        "report": report and report._asdict() | {"layers": [layer._asdict() for layer in report.layers]},
        "crc32": _checksum(arrays),
    }
    files.write_atomically(path, safetensors.numpy.save(arrays, {KEY: json.dumps(description)}))


def read(path: Any) -> Stored:
    file = files.regular_file("path", path)
    metadata = files.safetensors_metadata(file)
    if metadata is None or KEY not in metadata:
        kind = "not a safetensors file" if metadata is None else "a safetensors file of another program"
        raise InvalidArguments(f"{path} is not an rnnl model, but {kind}: import it with from_torch or from_onnx")
    try:
        description = json.loads(metadata[KEY])
        if (version := description["version"]) > VERSION:
            raise Unimplemented(f"{path} is of a newer format, version {version}; this rnnl reads up to {VERSION}")
        arrays = files.read_safetensors(file, bool)
        if description["crc32"] != _checksum(arrays):
            raise ValueError("its tensors do not match their checksum")
        layers = [_layer(position, entry, arrays) for position, entry in enumerate(description["layers"])]
        if arrays:
            raise ValueError(f"no layer uses the tensor {min(arrays)}")
        if report := description["report"]:
            report = Report(**report | {"layers": tuple(LayerReport(**layer) for layer in report["layers"])})
        return Stored(layers, description["finish"], report)
    except InvalidArguments:
        raise
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Any, error: Exception) -> InvalidArguments:
    return InvalidArguments(f"{path} is damaged: {f'it lacks {error}' if isinstance(error, KeyError) else error}")


def _layer(position: int, entry: Mapping[str, Any], arrays: dict[str, Array]) -> Layer:
    """Takes its tensors out of ``arrays``. The descriptors check the rest when the Model is made."""
    groups = {
        group: {name: arrays.pop(key) for name in names if (key := f"{position}.{group}.{name}") in arrays}
        for group, names in _GROUPS.items()
    }
    layer = Layer(entry["cell"], entry["direction"], tuple(map(dict, entry["options"])), **groups)
    if layer.directions != len(layer.weights["weights_iter"]):
        raise ValueError(f"layer {position} has options for {layer.directions} directions")
    for name, array in layer.weights.items():
        if (array.dtype == np.int8) != (name in layer.scales):
            raise ValueError(f"{name} of layer {position} must be s8 exactly if it has scales")
    widths = dict(zip(STATES, layer.state_sizes))
    for name, array in layer.initial.items():
        if array.ndim != 3 or array.shape[::2] != (layer.directions, widths.get(name)):
            raise ValueError(f"the initial state of layer {position} has shape {array.shape}")
    return layer


def _checksum(arrays: Mapping[str, Array]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum
