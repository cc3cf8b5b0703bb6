"""from_torch: a Model from a PyTorch module, a state dict, a checkpoint or a safetensors file."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models import files
from rnnl.frontends.models.layer import Layer, gates_of, merged_bias, owned
from rnnl.frontends.models.model import EngineLike, Model
from rnnl.frontends.models.state import real_array
from rnnl.frontends.packages import require

# The prefix, then a parameter's name with whatever pruning or a parametrization has added to it.
_KEY = re.compile(r"(?:(.*?)\.)??((?:parametrizations\.)?(?:weight|bias)_(?:ih|hh|hr)(?:[_.].*)?)")
_CELLS = {1: ("vanilla_rnn", [0]), 3: ("lbr_gru", [1, 0, 2]), 4: ("lstm", [0, 1, 2, 3])}  # by the number of gates
_PARAMETERS = ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")


class Candidate(NamedTuple):
    parameters: dict[str, Any]
    nonlinearity: str | None = None  # only a module knows it


def from_torch(
    source: Any, *, prefix: str | None = None, nonlinearity: str | None = None, engine: EngineLike = None
) -> Model:
    """Import an ``RNN``, ``LSTM`` or ``GRU``, or one of their cells. No code in a file is ever run.

    ``prefix`` is its name in ``source``, if there are several. ``nonlinearity`` is that of a plain RNN in a state
    dict: "tanh", the default, or "relu".
    """
    if nonlinearity not in (None, "tanh", "relu"):
        raise mismatch("nonlinearity", "'tanh' or 'relu'", repr(nonlinearity))
    found = candidates(source)
    name = _chosen(list(found), prefix)
    parameters, known = found[name]
    if known and nonlinearity not in (None, known):
        raise mismatch("nonlinearity", f"the module's own, {known!r}", repr(nonlinearity))
    return Model(layers_of(name, parameters, known or nonlinearity), engine)


def candidates(source: Any) -> dict[str, Candidate]:
    """The recurrent modules in ``source``, by prefix."""
    if isinstance(source, str | os.PathLike):
        source = _read(files.regular_file("source", source))
    if hasattr(source, "named_modules"):
        found = {name: _of_module(module) for name, module in source.named_modules()}
    elif isinstance(source, Mapping | list | tuple):
        found = {}
        for key, value in _leaves(source):
            if match := _KEY.fullmatch(key):
                found.setdefault(match[1] or "", Candidate({})).parameters[match[2]] = value
    else:
        raise mismatch("source", "a torch module, a state dict or a path", type(source).__name__)
    found = {name: it for name, it in found.items() if any("weight_" in key for key in it.parameters)}
    if not found:
        raise InvalidArguments(
            "source: it holds no RNN, LSTM or GRU, nor a cell of theirs, with float weights such as weight_ih_l0"
        )
    return found


def _chosen(names: list[str], prefix: str | None) -> str:
    matches = names
    if prefix is not None:
        wanted = str(prefix).rstrip(".")
        matches = [wanted] if wanted in names else [name for name in names if name.endswith(f".{wanted}")]
    if len(matches) != 1:
        raise mismatch("prefix", "one of " + ", ".join(map(repr, names)), repr(prefix))
    return matches[0]


def _read(path: Path) -> Any:
    if files.safetensors_metadata(path) is not None:
        return files.read_safetensors(path, _KEY.fullmatch)
    torch = require("torch", f"reading {path}, which is not a safetensors file,")
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        if "TorchScript" in str(error):
            cause = "is TorchScript, which is code; if you trust it, pass torch.jit.load(path)"
        elif name := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"holds a pickled {name[1]}, and unpickling would run code; save module.state_dict() instead"
        else:
            cause = "is truncated, or is not a PyTorch checkpoint"
        raise InvalidArguments(f"{path} {cause}") from error


def _leaves(root: Any) -> Iterator[tuple[str, Any]]:
    """What nested mappings and lists hold, under keys joined with dots."""
    pending, seen = [("", root)], set()
    for key, value in pending:
        if not isinstance(value, Mapping | list | tuple) or _KEY.fullmatch(key):
            yield key, value
        elif id(value) not in seen:
            seen.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += [(f"{key}.{name}" if key else str(name), item) for name, item in items]


def _of_module(module: Any) -> Candidate:
    """Reads attributes, which are the weights in effect under pruning, weight norm or a parametrization."""
    if hasattr(module, "weight_ih_l0") and hasattr(module, "num_layers"):
        suffixes = [f"_l{layer}{side}" for layer in range(module.num_layers) for side in ("", "_reverse")]
    elif hasattr(module, "weight_ih") and hasattr(module, "hidden_size"):
        suffixes = [""]
    else:
        return Candidate({})
    for hook in module._forward_pre_hooks.values():  # their results are stale after an optimizer's step
        if type(hook).__module__ in ("torch.nn.utils.prune", "torch.nn.utils.weight_norm"):
            hook(module, ())
    values = {name + suffix: getattr(module, name + suffix, None) for suffix in suffixes for name in _PARAMETERS}
    mode = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}.get(getattr(module, "mode", ""))
    parameters = {name: value for name, value in values.items() if value is not None}
    return Candidate(parameters, mode or getattr(module, "nonlinearity", None))


def layers_of(prefix: str, parameters: Mapping[str, Any], nonlinearity: str | None) -> list[Layer]:
    left, label = dict(parameters), f"{prefix}." if prefix else ""
    for name in left:
        if not re.fullmatch(r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?", name):
            raise Unimplemented(
                f"{label}{name} is not a plain parameter: if it comes of pruning, weight norm or a parametrization, "
                "pass the module instead of its state dict"
            )
    is_cell = "weight_ih" in left
    sides = ["", "_reverse"] if any(name.endswith("_reverse") for name in left) else [""]
    used = [name for name in _PARAMETERS if name in _PARAMETERS[:2] or any(key.startswith(name) for key in left)]
    used += [name for name in _PARAMETERS[3:] if name not in used and used[-1].startswith("bias")]
    layers: list[Layer] = []
    while left:
        suffixes = [f"{'' if is_cell and not layers else f'_l{len(layers)}'}{side}" for side in sides]
        arrays = {name: [_take(left, label, name + suffix) for suffix in suffixes] for name in used}
        layers.append(_layer(label, suffixes, arrays, nonlinearity))
    return layers


def _take(parameters: dict[str, Any], label: str, name: str) -> Array:
    if name not in parameters:
        raise InvalidArguments(f"{label}{name} is missing")
    value = parameters.pop(name)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if not value.is_floating_point() or value.is_meta or value.layout != torch.strided:
            raise mismatch(label + name, "dense float values", f"{value.dtype} on {value.device}, {value.layout}")
        value = value.detach().to("cpu", torch.float32).numpy()
    array = real_array(label + name, value)
    if array.ndim != (2 if name.startswith("weight") else 1) or not array.size:
        raise mismatch(label + name, "a matrix" if name.startswith("weight") else "a vector", f"shape {array.shape}")
    return owned(array)


def _layer(label: str, suffixes: list[str], arrays: dict[str, list[Array]], nonlinearity: str | None) -> Layer:
    rows, state = arrays["weight_hh"][0].shape
    hidden = arrays["weight_hr"][0].shape[1] if "weight_hr" in arrays else state
    if rows % hidden or rows // hidden not in ((4,) if "weight_hr" in arrays else _CELLS):
        raise mismatch(f"{label}weight_hh{suffixes[0]}", f"1, 3 or 4 gates of {hidden} rows", f"{rows} rows")
    shapes = {"weight_ih": (rows, arrays["weight_ih"][0].shape[1]), "weight_hh": (rows, state)}
    shapes["weight_hr"] = (state, hidden)
    for name, sides in arrays.items():
        for suffix, array in zip(suffixes, sides):
            if array.shape != shapes.get(name, (rows,)):
                raise mismatch(label + name + suffix, f"shape {shapes.get(name, (rows,))}", array.shape)
    cell, take = _CELLS[rows // hidden]
    both = {name: np.stack(sides) for name, sides in arrays.items()}
    weights = {"weights_layer": gates_of(both["weight_ih"], take), "weights_iter": gates_of(both["weight_hh"], take)}
    if "weight_hr" in both:
        weights["weights_projection"] = owned(both["weight_hr"].swapaxes(1, 2))
    if "bias_ih" in both:
        weights["bias"] = merged_bias(cell, both["bias_ih"], both["bias_hh"], take)
    options = {"activation": "relu"} if (cell, nonlinearity) == ("vanilla_rnn", "relu") else {}
    direction = "bidirectional_concat" if len(suffixes) == 2 else "left2right"
    return Layer(cell, direction, (options,) * len(suffixes), weights)
