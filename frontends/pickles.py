"""The names in pickles: public ones are written, and the private ones that release 0.1.0 wrote are still read."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rnnl.descriptors import pickling
from rnnl.primitives import packings

# What has moved, as "module:name", and where it is now. Whatever tests/data/pickles names must stay or be listed.
OLD_NAMES = {
    "rnnl.descriptors.cell_options:CellOptions": "rnnl:CellOptions",
    "rnnl.descriptors.enums:Activation": "rnnl:Activation",
    "rnnl.descriptors.enums:CellKind": "rnnl:CellKind",
    "rnnl.descriptors.errors:Error": "rnnl:Error",
    "rnnl.descriptors.errors:InvalidArguments": "rnnl:InvalidArguments",
    "rnnl.descriptors.errors:OutOfMemory": "rnnl:OutOfMemory",
    "rnnl.descriptors.errors:Unimplemented": "rnnl:Unimplemented",
    "rnnl.engines.cuda.tiles:Tiles": "rnnl.primitives.packings:OldTiles",
    "rnnl.engines.engine:Engine": "rnnl:Engine",
    "rnnl.engines.engine:Stream": "rnnl:Stream",
    "rnnl.engines.memory:Memory": "rnnl:Memory",
    "rnnl.engines.strips:Section": "rnnl.primitives.packings:OldSection",
    "rnnl.engines.strips:Strips": "rnnl.primitives.packings:OldStrips",
    "rnnl.engines.strips:Weave": "rnnl.engines.runtime.strips:Weave",
    "rnnl.frontends.tf._cudnn:Gradients": "rnnl.frontends.tf:CudnnGradients",
    "rnnl.frontends.tf._cudnn:Outputs": "rnnl.frontends.tf:CudnnOutputs",
    "rnnl.frontends.tf._cudnn_params:Canonical": "rnnl.frontends.tf:CudnnCanonical",
    "rnnl.frontends.torch.modules:_ShapeError": "rnnl.frontends.torch:ShapeError",
    "rnnl.frontends.torch.modules:convert": "rnnl.frontends.torch:convert",
}
_LATE_PACKAGES = ("rnnl.frontends.tf", "rnnl.frontends.torch")  # public, but not imported with rnnl

pickling.PACKINGS.update(packings.CODECS)


def publish(package: str) -> None:
    """End a public package's import with this. Pickles then give it as the home of the names in its ``__all__``."""
    module = sys.modules[package]
    for name in module.__all__:
        value = getattr(module, name)
        if getattr(value, "__name__", name) == name:  # no alias
            value.__module__ = package
    # To find a module, pickle first imports its parents, so these are in place in time.
    for old in {key.partition(":")[0] for key in OLD_NAMES}:
        if next((late for late in _LATE_PACKAGES if old.startswith(f"{late}.")), "rnnl") == package:
            _answer_for(old)


def _answer_for(old: str) -> None:
    """A module that its package has not loaded is gone, and an empty one takes its place."""

    def moved(name: str) -> Any:
        if f"{old}:{name}" not in OLD_NAMES:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        home, _, new_name = OLD_NAMES[f"{old}:{name}"].partition(":")
        return getattr(importlib.import_module(home), new_name)

    if old not in sys.modules:
        sys.modules[old] = ModuleType(old)
        sys.modules[old].__spec__ = ModuleSpec(old, None)
    vars(sys.modules[old])["__getattr__"] = moved
