"""convert: puts a model's recurrent modules on rnnl's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from rnnl.base.errors import mismatch
from rnnl.frontends.importers.keras.parts import lineage
from rnnl.frontends.torch.modules import subclasses
from rnnl.frontends.torch.modules.calls import RecurrentModule
from rnnl.frontends.torch.modules.cells import GRUCell, LSTMCell, RNNCell
from rnnl.frontends.torch.modules.floats import FloatModule
from rnnl.frontends.torch.modules.layers import GRU, LSTM, RNN
from rnnl.frontends.torch.scan.module import Scan
from rnnl.frontends.torch.support import spelling

_Model = TypeVar("_Model", bound=nn.Module)

_OWN_FORWARD = "it has a forward of its own"

REPLACEMENTS: dict[type, type[FloatModule]] = {
    getattr(nn, kind.__name__): kind for kind in (RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell)
}


def convert(module: _Model, *, freeze: bool = False, devices: Iterable[str | torch.device] = ("cpu",)) -> _Model:
    """Turn every ``torch.nn`` RNN, LSTM and GRU in ``module``, and their cells, into rnnl's, in place, and return it.

    Only their classes change, so parameters, hooks and optimizers carry on. ``freeze`` then freezes all of rnnl's.
    They run rnnl's kernels on ``devices``, of "cpu" and "cuda", and PyTorch's on any other. A subclass keeps its own
    code, and the ``forward`` that it inherits runs on rnnl. A warning names the recurrent modules that are left alone,
    or says that there are none to convert.
    """
    if "Layer" in lineage(module):  # on Keras' PyTorch back end it is a Module too
        advice = 'which has nothing to convert. Call rnnl.enable("keras"), or run the program with rnnl exec'
        raise mismatch("module", "a torch.nn.Module", f"Keras' {type(module).__name__}, {advice}")
    if not isinstance(module, nn.Module):
        raise mismatch("module", "a torch.nn.Module", type(module).__name__)
    kinds = _checked_devices(devices)
    left = [(name, why) for name, each in module.named_modules() if (why := _convert_one(each, kinds))]
    if left:
        warn_of("convert leaves alone", left)
    elif not any(isinstance(each, (RecurrentModule, Scan, *REPLACEMENTS)) for each in module.modules()):
        found = f"no RNN, LSTM or GRU, or cell of one, among the modules of this {type(module).__name__}"
        warnings.warn(f"convert found {found}. For a cell of your own, use Scan", stacklevel=2)
    for each in module.modules():
        if freeze and isinstance(each, FloatModule):
            each.freeze()
    return module


def _checked_devices(devices: Any) -> tuple[str, ...]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise mismatch("devices", 'a tuple of device types, such as ("cpu", "cuda")', repr(devices))
    kinds = []
    for device in devices:
        if not isinstance(device, str | torch.device) or str(device) not in ("cpu", "cuda"):
            raise mismatch("devices", '"cpu" or "cuda", without an index', repr(device))
        kinds.append(str(device))
    return tuple(dict.fromkeys(kinds))


def _convert_one(module: nn.Module, devices: tuple[str, ...]) -> str | None:
    """Converts a module if it can. Otherwise, for a recurrent one, the result says why not."""
    swap_class(module)
    if isinstance(module, RecurrentModule):
        module.kernel_devices = devices
        return None
    if not isinstance(module, tuple(REPLACEMENTS)):
        return reason(module)
    if "forward" in vars(module):
        return _OWN_FORWARD
    kind = parametrize.type_before_parametrizations(module)
    try:
        _replace_class(module, subclasses.derived(kind, devices))
    except Exception as error:  # its metaclass and its __init_subclass__ are the user's code
        return f"no class can be derived from {kind.__name__} ({error}): use rnnl.enable() instead"
    if methods := spelling.with_stock_call(kind):
        return f"{kind.__name__}.{min(methods)} calls PyTorch's code by name: use super(), or rnnl.enable()"
    return None


def _replace_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # it has a class of its own, with the properties
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    subclasses.set_class(module, kind)


def swap_class(module: nn.Module) -> None:
    replacement = REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    if replacement and not reason(module):
        _replace_class(module, replacement)
        module._changed()  # type: ignore[operator]


def reason(module: nn.Module) -> str | None:
    """Why one of rnnl's classes cannot stand for a recurrent module. None if one can, and for any other module."""
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, torch.jit.ScriptModule):
        holds_one = any(name.startswith("weight_ih") for name, _ in module.named_parameters(recurse=False))
        return "it is TorchScript: do this before torch.jit.script or torch.jit.trace" if holds_one else None
    if (
        kind.__module__.startswith("torch.ao.nn")
        and kind.__module__.endswith(".rnn")
        and hasattr(module, "hidden_size")
    ):
        return "PyTorch has quantized it"
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return None
    if kind not in REPLACEMENTS and kind not in REPLACEMENTS.values():
        return f"{kind.__name__} is a subclass, whose code may differ"
    return _OWN_FORWARD if "forward" in vars(module) else None


def warn_of(what: str, reasons: list[tuple[str, str]]) -> None:
    named = "; ".join(f"{repr(name) if name else 'the module'}, as {why}" for name, why in reasons)
    warnings.warn(f"{what} {named}", stacklevel=3)
