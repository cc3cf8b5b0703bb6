"""from_torch: a Model from a PyTorch module, a state dict, a checkpoint or a safetensors file."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.system import forks
from rnnl.frontends.importers.torch import reading
from rnnl.frontends.importers.torch.pickles import Placeholder
from rnnl.frontends.importers.torch.tensors import StoredTensor
from rnnl.frontends.importers.torch.weights import PACKED, is_tensor, layers_of
from rnnl.frontends.model.model import EngineLike, Model

# The prefix, then a parameter's name with whatever pruning or a parametrization has added to it.
_KEY = re.compile(rf"(?:(.*?)\.)??((?:parametrizations\.)?(?:weight|bias)_(?:ih|hh|hr)(?:[_.].*)?|{PACKED.pattern})")
_NOTHING = "source: it holds no RNN, LSTM or GRU, nor a cell of theirs, with float weights such as weight_ih_l0"


def from_torch(
    source: Any, *, prefix: str | None = None, nonlinearity: str | None = None, engine: EngineLike = None
) -> Model:
    """Import an ``RNN``, ``LSTM`` or ``GRU``, or one of their cells. No code in a file is ever run.

    A copy of a module is run, and refused if its own code or its hooks could change a result. ``prefix`` is its name
    in ``source``, if there are several. A plain RNN in a state dict needs its ``nonlinearity``: "tanh" or "relu".
    """
    if nonlinearity not in (None, "tanh", "relu"):
        raise mismatch("nonlinearity", "'tanh' or 'relu'", repr(nonlinearity))
    if hasattr(source, "named_modules") and not isinstance(source, type):
        torch_module = forks.imported("rnnl.frontends.importers.torch.module")  # only now, as it imports PyTorch
        name = _chosen(torch_module.recurrent_names(source), prefix)
        proven: Model = torch_module.proven_model(source, name, nonlinearity)
        return Model(proven.layers, engine, required=proven.required)
    found = candidates(source)
    name = _chosen(list(found), prefix)
    layers = layers_of(name, found[name], nonlinearity)
    if nonlinearity is None and layers[0].cell == "vanilla_rnn":
        raise InvalidArguments(
            "nonlinearity: a state dict does not say which one a plain RNN has. Pass nonlinearity='tanh', which is "
            "PyTorch's default, or 'relu'; the rnnl command takes --nonlinearity"
        )
    return Model(layers, engine)


def candidates(source: Any) -> dict[str, dict[str, Any]]:
    """The recurrent modules in a state dict or a file, by prefix, each with every tensor under that prefix."""
    passed_over: list[str] = []
    if isinstance(source, str | os.PathLike):
        source, passed_over = reading.read(source, _under_recurrent_prefixes)
    elif not isinstance(source, Mapping | list | tuple):
        raise mismatch("source", "a torch module, a state dict or a path", type(source).__name__)
    found: dict[str, dict[str, Any]] = {}
    for leaves in _containers(source):
        own = {key: match for key in leaves if (match := _KEY.fullmatch(key))}
        for key, match in own.items():
            found.setdefault(match[1] or "", {})[match[2]] = leaves[key]
        for name in {match[1] or "" for match in own.values() if "_raw" not in match[2]}:
            start = f"{name}." if name else ""
            for key, value in leaves.items():
                if key.startswith(start) and _is_state(value):
                    found[name][key.removeprefix(start)] = value
    found = {name: parameters for name, parameters in found.items() if any("weight_" in key for key in parameters)}
    for wrapper in [name for name, parameters in found.items() if all(key.endswith("_raw") for key in parameters)]:
        inner = [name for name in found if name and name.rpartition(".")[0] == wrapper]
        if len(inner) == 1:  # weight drop keeps the true weight in its wrapper, and a stale one in the module
            found[inner[0]] |= found.pop(wrapper)
    if not found and passed_over:
        raise InvalidArguments(
            f"{_NOTHING}, outside pickled objects ({', '.join(passed_over[:3])}). Unpickling those would run code; "
            "save module.state_dict() instead"
        )
    if not found:
        raise InvalidArguments(_NOTHING)
    return found


def _chosen(names: list[str], prefix: str | None) -> str:
    if not names:
        raise InvalidArguments(_NOTHING)
    matches = names
    if prefix is not None:
        wanted = str(prefix).rstrip(".")
        matches = [wanted] if wanted in names else [name for name in names if name.endswith(f".{wanted}")]
    if len(matches) != 1:
        raise mismatch("prefix", "one of " + ", ".join(map(repr, names)), repr(prefix))
    return matches[0]


def _under_recurrent_prefixes(keys: Collection[str]) -> list[str]:
    starts = tuple({key.removesuffix(match[2]) for key in keys if (match := _KEY.fullmatch(key))})
    return [key for key in keys if key.startswith(starts)]


def _containers(root: Any) -> Iterator[dict[str, Any]]:
    """What each of the nested mappings and lists holds itself, under keys joined with dots."""
    pending = [("", root)]
    seen = set()
    for path, container in pending:
        if isinstance(container, Mapping | list | tuple) and id(container) not in seen:
            seen.add(id(container))
            items = container.items() if isinstance(container, Mapping) else enumerate(container)
            leaves = {f"{path}.{name}" if path else str(name): item for name, item in items}
            pending += [(key, item) for key, item in leaves.items() if not _KEY.fullmatch(key)]
            yield leaves


def _is_state(value: Any) -> bool:
    """Whether a value could be a parameter or a buffer that changes a result. A counter could not."""
    if isinstance(value, Placeholder):
        return value.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))  # such as a sparse tensor
    is_array = isinstance(value, np.ndarray | StoredTensor) or is_tensor(value)
    return is_array and (value.ndim > 0 or "float" in str(value.dtype))
