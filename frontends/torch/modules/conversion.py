"""convert: puts a model's recurrent modules on rnnl's kernels."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from rnnl.base.errors import mismatch
from rnnl.frontends.torch.modules.calls import RecurrentModule
from rnnl.frontends.torch.modules.cells import GRUCell, LSTMCell, RNNCell
from rnnl.frontends.torch.modules.floats import FloatModule
from rnnl.frontends.torch.modules.layers import GRU, LSTM, RNN
from rnnl.frontends.torch.scan.module import Scan

_Model = TypeVar("_Model", bound=nn.Module)

REPLACEMENTS: dict[type, type[FloatModule]] = {
    getattr(nn, kind.__name__): kind for kind in (RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell)
}


def convert(module: _Model, *, freeze: bool = False, devices: Iterable[str | torch.device] = ("cpu",)) -> _Model:
    """Turn every ``torch.nn`` RNN, LSTM and GRU in ``module``, and their cells, into rnnl's, in place, and return it.

    Only their classes change, so parameters, hooks and optimizers carry on. ``freeze`` then freezes all of rnnl's.
    They run rnnl's kernels on ``devices``, of "cpu" and "cuda", and PyTorch's on any other. A warning names the
    recurrent modules that are left alone, or says that there are none to convert.
    """
    if not isinstance(module, nn.Module):
        raise mismatch("module", "a torch.nn.Module", type(module).__name__)
    kinds = _checked_devices(devices)
    for each in module.modules():
        swap_class(each)
        if isinstance(each, RecurrentModule):
            each.kernel_devices = kinds
    reasons = [(name, reason(each)) for name, each in module.named_modules() if not isinstance(each, RecurrentModule)]
    left = [(name, why) for name, why in reasons if why]
    if left:
        warn_of("convert leaves alone", left)
    elif not any(isinstance(each, RecurrentModule | Scan) for each in module.modules()):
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


def swap_class(module: nn.Module) -> None:
    replacement = REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    if replacement and not reason(module):
        if parametrize.is_parametrized(module):  # it has a class of its own, with the properties
            replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
        module.__class__ = replacement
        module._changed()  # type: ignore[operator]


def reason(module: nn.Module) -> str | None:
    """Why a recurrent module cannot be given another class. None for one that can, and for any other module."""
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
        advice = "" if isinstance(module, RecurrentModule) else ": derive it from rnnl's class instead"
        return f"{kind.__name__} is a subclass, whose code may differ{advice}"
    return "it has a forward of its own" if "forward" in vars(module) else None


def warn_of(what: str, reasons: list[tuple[str, str]]) -> None:
    named = "; ".join(f"{repr(name) if name else 'the module'}, as {why}" for name, why in reasons)
    warnings.warn(f"{what} {named}", stacklevel=3)
