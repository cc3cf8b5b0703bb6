"""The names in pickles: public ones are written, and the private ones that earlier releases wrote are still read."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rnnl.descriptors import pickling
from rnnl.frontends.migrations import packings, states

_TF = "rnnl.frontends.tf"
_TORCH = "rnnl.frontends.torch"

# The modules of release 0.1.0 that are gone or have lost names: where those names are now, and which they are.
_MOVED = {
    "rnnl.descriptors.cell_options": ("rnnl", "CellOptions"),
    "rnnl.descriptors.enums": ("rnnl", "Activation CellKind"),
    "rnnl.descriptors.errors": ("rnnl", "Error InvalidArguments OutOfMemory Unimplemented"),
    "rnnl.engines.engine": ("rnnl", "Engine Stream"),
    "rnnl.engines.memory": ("rnnl", "Memory"),
    "rnnl.engines.strips": ("rnnl.engines.contract.strips", "Weave"),
    "rnnl.frontends.models.keras_import": ("rnnl", "from_keras"),
    "rnnl.frontends.models.layer": ("rnnl", "Layer"),
    "rnnl.frontends.models.model": ("rnnl", "Model load"),
    "rnnl.frontends.models.onnx_import": ("rnnl", "from_onnx"),
    "rnnl.frontends.models.quantizer": ("rnnl", "quantize"),
    "rnnl.frontends.models.report": ("rnnl", "LayerReport Report"),
    "rnnl.frontends.models.torch_import": ("rnnl", "from_torch"),
    "rnnl.frontends.packages": ("rnnl", "MissingPackage"),
    f"{_TF}._backend": (_TF, "rnn"),
    f"{_TF}._builtin_cells": (_TF, "BasicLSTMCell BasicRNNCell GRUCell LSTMCell LSTMStateTuple"),
    f"{_TF}._cells": (_TF, "MultiRNNCell RNNCell"),
    f"{_TF}._cudnn": (_TF, "cudnn_rnn_backprop_v3 cudnn_rnn_v3"),
    f"{_TF}._cudnn_params": (_TF, "cudnn_rnn_canonical_to_params cudnn_rnn_params_size cudnn_rnn_params_to_canonical"),
    f"{_TF}._dynamic": (_TF, "bidirectional_dynamic_rnn dynamic_rnn"),
    f"{_TF}._tensor_array": (_TF, "TensorArray tensor_array_grad"),
    f"{_TF}._vjp": (_TF, "vjp"),
    f"{_TORCH}.modules": (_TORCH, "GRU LSTM RNN convert"),
}
_RENAMED = {
    "rnnl.engines.cuda.tiles:Tiles": "rnnl.frontends.migrations.packings:OldTiles",
    "rnnl.engines.strips:Section": "rnnl.frontends.migrations.packings:OldSection",
    "rnnl.engines.strips:Strips": "rnnl.frontends.migrations.packings:OldStrips",
    f"{_TF}._cudnn:Gradients": f"{_TF}:CudnnGradients",
    f"{_TF}._cudnn:Outputs": f"{_TF}:CudnnOutputs",
    f"{_TF}._cudnn_params:Canonical": f"{_TF}:CudnnCanonical",
    f"{_TF}._layer:Cell": f"{_TF}.support.layer:CellSpec",
    f"{_TF}._wrappers:_Dropout": f"{_TF}.cells.wrappers:_Dropout",  # in a subclass with its own __setstate__
    f"{_TORCH}.modules:_ShapeError": f"{_TORCH}:ShapeError",
}
# Each as "module:name". Whatever the pickles in tests/data name must stay where it was, or be here.
OLD_NAMES = _RENAMED | {
    f"{old}:{name}": f"{home}:{name}" for old, (home, names) in _MOVED.items() for name in names.split()
}
_OPTIONAL_PACKAGES = (_TF, _TORCH)  # public, but not imported with rnnl
_GONE_PACKAGES = ("rnnl.frontends.models",)

pickling.PACKINGS.update(packings.CODECS)
pickling.UPGRADES.update(states.UPGRADES)


class _PublicHome(str):
    """The ``__module__`` of a public class. It reads as the public package, and finds the class's own module.

    Pickles and PyTorch's lists of allowed classes store the text, which must never change. ``inspect`` and ``typing``
    only look it up in ``sys.modules``, where the package would give them the wrong file.
    """

    _own: str

    def __hash__(self) -> int:
        return hash(self._own)

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self._own)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def rehome(cls: type, package: str) -> None:
    """Make pickles name ``package`` as the home of a class, while ``inspect`` still finds its source."""
    home = _PublicHome(package)
    home._own = cls.__module__
    first_line = vars(cls).get("__firstlineno__")
    cls.__module__ = home
    if first_line:  # which Python 3.13 forgets when the module changes
        cls.__firstlineno__ = first_line  # type: ignore[attr-defined]


def publish(package: str) -> None:
    """Make pickles give ``package`` as the home of the names in its ``__all__``. Its import ends with this call."""
    module = sys.modules[package]
    for name in vars(module).keys() & module.__all__:  # one that is loaded later sees to itself
        value = getattr(module, name)
        if isinstance(value, type) and value.__name__ == name:
            rehome(value, package)
        elif getattr(value, "__name__", name) == name:  # no alias
            value.__module__ = package
    # To find a module, pickle first imports its parents, so these are in place in time.
    for old in {key.partition(":")[0] for key in OLD_NAMES}:
        if next((parent for parent in _OPTIONAL_PACKAGES if old.startswith(f"{parent}.")), "rnnl") == package:
            _answer_for(old)


def _answer_for(old: str) -> None:
    """Make the module ``old`` give the names that have moved out of it. If it is gone, an empty one stands in."""

    def moved(name: str) -> Any:
        if f"{old}:{name}" not in OLD_NAMES:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        home, _, new_name = OLD_NAMES[f"{old}:{name}"].partition(":")
        return getattr(importlib.import_module(home), new_name)

    for name in (old.rpartition(".")[0], old):
        if name in _GONE_PACKAGES or (name == old and old not in sys.modules):
            empty = sys.modules.setdefault(name, ModuleType(name))
            empty.__spec__ = ModuleSpec(name, None)
    vars(sys.modules[old])["__getattr__"] = moved
