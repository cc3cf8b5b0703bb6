"""The file format of a Model, which docs/models.md describes."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.cells.options import CellOptions
from rnnl.descriptors.tensors import MATRICES, PARAMETERS
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks
from rnnl.frontends.model import files
from rnnl.frontends.model.layer import STATES, Layer
from rnnl.frontends.model.report import LayerReport, Report

KEY = "rnnl"  # of the safetensors metadata
VERSION = 2
_GROUPS = {"weights": PARAMETERS, "scales": MATRICES, "initial": STATES}


class SavedModel(NamedTuple):
    layers: Sequence[Layer]
    finish: str | None
    report: Report | None
    required: Sequence[str]


def write(path: Any, stored: SavedModel) -> None:
    arrays = {
        f"{position}.{group}.{name}": np.ascontiguousarray(array)
        for position, layer in enumerate(stored.layers)
        for group in _GROUPS
        for name, array in getattr(layer, group).items()
    }
    report = stored.report
    description = {
        "version": VERSION,
        "layers": [
            {"cell": layer.cell, "direction": layer.direction, "options": layer.options} for layer in stored.layers
        ],
        "finish": stored.finish,
        "report": report and report_entry(report),
        "required": stored.required,
        "crc32": _checksum(arrays),
    }
    save = forks.imported("safetensors.numpy").save
    files.write_atomically(path, save(arrays, {KEY: json.dumps(description)}))


def read(path: Any) -> SavedModel:
    file = files.regular_file("path", path)
    metadata = files.safetensors_metadata(file)
    if metadata is None:
        kind = files.identify(file)
        if kind == files.SAFETENSORS:
            raise damaged(path, ValueError("its safetensors header cannot be read"))
        raise InvalidArguments(f"{path} is not an rnnl model, but not a safetensors file at all. It is {kind}")
    if KEY not in metadata:
        raise InvalidArguments(
            f"{path} is not an rnnl model, but a safetensors file of another program: import it with from_torch"
        )
    try:
        description = json.loads(metadata[KEY])
        version = _field(description, "version", int)
        if version < 1:
            raise ValueError(f"there is no version {version}")
        if version > VERSION:
            raise Unimplemented(f"{path} is of a newer format, version {version}; this rnnl reads up to {VERSION}")
        arrays = files.read_safetensors(file, bool)
        if description["crc32"] != _checksum(arrays):
            raise ValueError("its tensors do not match their checksum")
        layers = [_layer(position, entry, arrays) for position, entry in enumerate(_field(description, "layers", list))]
        if arrays:
            raise ValueError(f"no layer uses the tensor {min(arrays)}")
        report = _field(description, "report", dict, NoneType)
        report = None if report is None else report_of(report, layers)
        required = _field(description, "required", list) if version >= 2 else []
        return SavedModel(layers, _field(description, "finish", str, NoneType), report, required)
    except InvalidArguments:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Any, error: Exception) -> InvalidArguments:
    return InvalidArguments(f"{path} is damaged: {f'it lacks {error}' if isinstance(error, KeyError) else error}")


def _field(entry: Any, name: str, *kinds: type) -> Any:
    """``entry[name]``, which must have one of these types exactly, as a bool would pass for a number."""
    if not isinstance(entry, dict):
        raise TypeError(f"a {type(entry).__name__} stands where an object with {name} belongs")
    if type(entry[name]) not in kinds:
        raise TypeError(f"{name} must be of type {kinds[0].__name__}, not {type(entry[name]).__name__}")
    return entry[name]


def report_entry(report: Report) -> dict[str, Any]:
    return report._asdict() | {"layers": [layer._asdict() for layer in report.layers]}


def report_of(entry: Mapping[str, Any], layers: Sequence[Layer] | None = None) -> Report:
    def figure(owner: Any, name: str, most: float = math.inf) -> float:
        value = float(_field(owner, name, float, int))
        if not 0 <= value <= most:
            raise ValueError(f"its report has {name} = {value}")
        return value

    rows = [LayerReport(_field(row, "precision", dict), figure(row, "error")) for row in _field(entry, "layers", list)]
    if layers is not None and [row.precision for row in rows] != [layer.precision for layer in layers]:
        raise ValueError("its report is of other layers")
    bound = figure(entry, "max_error")
    return Report(tuple(rows), figure(entry, "error", bound), bound, figure(entry, "int8_share", 1))


def _layer(position: int, entry: Mapping[str, Any], arrays: dict[str, Array]) -> Layer:
    """A layer, whose tensors are taken out of ``arrays``. The descriptors check the rest when the Model is made."""
    groups = {
        group: {name: arrays.pop(key) for name in names if (key := f"{position}.{group}.{name}") in arrays}
        for group, names in _GROUPS.items()
    }
    options = tuple(_field(entry, "options", list))
    if not all(isinstance(side, dict) and side.keys() <= {*CellOptions._fields, "flags"} for side in options):
        raise ValueError(f"the options of layer {position} are not those of a cell")
    layer = Layer(_field(entry, "cell", str), _field(entry, "direction", str), options, **groups)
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
