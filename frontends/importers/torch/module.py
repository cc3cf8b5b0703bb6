"""The layers of a module in memory: the weights that it uses in eval mode, proven by running a copy of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from rnnl.base.errors import Error, Unimplemented, mismatch
from rnnl.frontends.importers.proof import probe
from rnnl.frontends.importers.torch import script, script_flow
from rnnl.frontends.importers.torch.call import Caller
from rnnl.frontends.importers.torch.observer import STOCK_MODULES
from rnnl.frontends.importers.torch.twin import twin_of, undisturbed
from rnnl.frontends.importers.torch.weights import PLAIN, layers_of, unpacked
from rnnl.frontends.model.model import Model

_QUANTIZED_ROUNDING = 2.0**-6  # PyTorch rounds activations to 7 bits


def recurrent_names(root: nn.Module) -> list[str]:
    return [name for name, module in root.named_modules() if _is_recurrent(module)]


def proven_model(root: nn.Module, prefix: str, nonlinearity: str | None) -> Model:
    modules = dict(root.named_modules())
    module = modules[prefix]
    parent = modules[prefix.rpartition(".")[0]] if prefix else None
    with undisturbed():
        try:
            return _ModuleImport(module, parent, prefix, nonlinearity).proven()
        except Error:
            raise
        except Exception as error:  # copying it, or reading a weight, runs the user's code too
            raise Unimplemented(f"{_describe(module, prefix)} could not be read: {error!r}") from error


class _ModuleImport:
    """Reads the weights of one module from a copy of it, and proves the Model against that copy."""

    def __init__(self, module: nn.Module, parent: nn.Module | None, prefix: str, nonlinearity: str | None) -> None:
        self._module = module
        self._parent = parent
        self._prefix = prefix
        self._given_nonlinearity = nonlinearity
        self._name = _describe(module, prefix)
        self._twin = twin_of(module)
        self._is_script = isinstance(module, ScriptModule)

    def proven(self) -> Model:
        is_plain = not self._is_script and not _additions(self._module)
        is_inner = self._parent is not None
        if not self._is_script and (not is_plain or self._derived_weights()):
            self._refresh()
        model = self._model(self._weights())
        if self._is_script and script.is_stock_trace(self._twin, is_inner):
            return model
        run = self._caller(script.function_of(self._twin, is_inner) if self._is_script else self._twin, model)
        if self._is_script:
            run.operation = script_flow.first_operation(self._twin, self._name)
        else:
            run.is_watching = True
        takes_lengths = not run.is_cell and not self._is_script
        probes = probe.probes_of_every_form(model, "lengths" if takes_lengths else None)
        run.is_quantized = bool(_packed(self._twin))
        rounding = _QUANTIZED_ROUNDING if run.is_quantized else probe.F32_ROUNDING
        chosen = probe.short_probes(model) if is_plain else probes
        probe.prove(model, self._name, run, chosen, rounding, is_custom=not is_plain)
        return model

    def _weights(self) -> dict[str, Any]:
        twin = self._twin
        if packed := _packed(twin):
            label = f"{self._prefix}." if self._prefix else ""
            return unpacked(label, packed, getattr(twin, "bidirectional", None))
        if self._is_script:  # the proof answers for whatever else it holds
            return {name: value for name, value in script.state_of(twin).items() if PLAIN.match(name)}
        values = {name: getattr(twin, name) for name in filter(PLAIN.fullmatch, dir(twin))}
        return {name: value for name, value in values.items() if value is not None}

    def _model(self, weights: dict[str, Any]) -> Model:
        mode = {"RNN_TANH": "tanh", "RNN_RELU": "relu"}.get(str(getattr(self._twin, "mode", "")))
        known = mode or getattr(self._twin, "nonlinearity", None)
        if known not in ("tanh", "relu"):
            known = script.nonlinearity(self._twin) if self._is_script else None
        layers = layers_of(self._prefix, weights, known or self._given_nonlinearity)
        if known and self._given_nonlinearity not in (None, known) and layers[0].cell == "vanilla_rnn":
            raise mismatch("nonlinearity", f"the module's own, {known!r}", repr(self._given_nonlinearity))
        return Model(layers, required=("batch_first",) if self._is_batch_first() else ())

    def _is_batch_first(self) -> bool:
        return bool(getattr(self._twin, "batch_first", self._is_script and script.batch_first(self._twin)))

    def _caller(self, function: Callable[..., Any], like: Model) -> Caller:
        twin = self._twin
        is_double = any(tensor.dtype == torch.float64 for tensor in twin.parameters())
        is_cell = any(name.startswith("weight_ih") and "_l" not in name for name in self._weights())
        return Caller(function, like, torch.float64 if is_double else torch.float32, is_cell, self._is_batch_first())

    def _derived_weights(self) -> dict[str, Tensor]:
        """The weights that code sets before a call, and which may so be stale, with a tensor of the shape of each."""
        module = self._module
        attributes = {**vars(module), **module._parameters}
        derived = {
            name: value
            for name, value in attributes.items()
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
        }
        raw = {
            name.removesuffix("_raw"): value
            for name, value in self._other_parameters().items()
            if name.endswith("_raw")
        }
        return {name: value for name, value in (raw | derived).items() if PLAIN.fullmatch(name) and not _packed(module)}

    def _other_parameters(self) -> dict[str, nn.Parameter]:
        owners = [self._module] if self._parent is None else [self._parent, self._module]
        found = {name: value for owner in owners for name, value in owner.named_parameters("", False, False)}
        return {name: value for name, value in found.items() if not PLAIN.fullmatch(name)}

    def _refresh(self) -> None:
        """Have the copy's hooks or forward, or else its wrapper's, set the weights that a call would use."""
        derived = self._derived_weights()
        like = self._model(derived | self._weights())
        first, second = probe.short_probes(like)
        stale = self._stale_after(self._twin, like, first, derived)
        if stale and self._parent is not None:
            wrapper = twin_of(self._parent)
            self._twin = wrapper._modules[self._prefix.rpartition(".")[2]]
            stale = self._stale_after(wrapper, like, first, derived)
            before = {name: getattr(self._twin, name).clone() for name in derived if name not in stale}
            self._stale_after(wrapper, like, first._replace(x=second.x), derived)
            for name, value in before.items():
                if not torch.equal(value, getattr(self._twin, name)):
                    raise Unimplemented(f"{self._name} gets another {name} from its wrapper at each call")
        shapes = [parameter.shape for parameter in self._other_parameters().values()]
        for name in stale:
            if derived[name].grad_fn or derived[name].shape in shapes:
                raise Unimplemented(
                    f"{name} of {self._name} is derived by other code, as under weight drop, and may be stale: "
                    "pass the wrapper that sets it, or make its final value a parameter"
                )
            setattr(self._twin, name, derived[name].detach().to("cpu", getattr(self._twin, name).dtype, copy=True))

    def _stale_after(self, called: nn.Module, like: Model, case: probe.Probe, derived: dict[str, Tensor]) -> list[str]:
        twin = self._twin
        for name, value in derived.items():
            unset = torch.full(value.shape, torch.nan, dtype=torch.promote_types(value.dtype, torch.float32))
            setattr(twin, name, nn.Parameter(unset, False) if name in twin._parameters else unset)
        with contextlib.suppress(Exception):  # a wrapper may want other input; the proof reports the module's errors
            self._caller(called, like)(case)
        return [name for name in derived if getattr(twin, name).isnan().all()]


def _is_recurrent(module: nn.Module) -> bool:
    """Whether a module is recurrent, by names alone, as reading a parametrized weight advances spectral norm."""
    if _packed(module):
        return True
    if isinstance(module, ScriptModule):
        names = [name.removeprefix("parametrizations.") for name in module.state_dict()]
        return any(name.startswith("weight_ih") for name in names) and module.original_name != "ModuleDict"
    own = set() if "_orig_mod" in module._modules else set(dir(module))  # torch.compile's wrapper shows its module's
    return bool(own & {"num_layers", "hidden_size"}) and any(name.startswith("weight_ih") for name in own)


def _packed(module: nn.Module) -> dict[str, Any]:
    """The weights of a dynamically quantized module, by their names in its state dict."""
    cells = dict(module.named_children()).get("_all_weight_values", nn.Module())
    packed = {f"_all_weight_values.{name}.param": cell.param for name, cell in cells.named_children()}
    names = [name for name in ("_packed_weight_ih", "_packed_weight_hh") if name in dir(module)]
    return packed | {name: getattr(module, name) for name in names}


def _additions(module: nn.Module) -> list[str]:
    """In words, what may make a module differ from its stock class."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if not type(hook).__module__.startswith("torch.nn.")]
    is_stock = parametrize.type_before_parametrizations(module).__module__ in STOCK_MODULES
    found = {
        "its own forward": not is_stock or "forward" in vars(module),
        "a forward pre-hook": bool(hooks),
        "a forward hook": bool(module._forward_hooks),
    }
    return [addition for addition, is_there in found.items() if is_there]


def _describe(module: nn.Module, prefix: str) -> str:
    name = getattr(module, "original_name", type(module).__name__)
    if prefix:
        name += f" {prefix!r}"
    additions = ["its forward in TorchScript"] if isinstance(module, ScriptModule) else _additions(module)
    return f"{name}, with {' and '.join(additions)}," if additions else name
