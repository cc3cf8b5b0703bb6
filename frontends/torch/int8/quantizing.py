"""quantize: a copy of a whole module, with the most int8 in its recurrent layers that an error bound allows."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.torch.twin import undisturbed
from rnnl.frontends.importers.torch.weights import layers_of
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.report import Report
from rnnl.frontends.quantize import driver
from rnnl.frontends.quantize.drift import unseen_drift
from rnnl.frontends.torch.int8.modules import Int8Cell, Int8Recurrent
from rnnl.frontends.torch.int8.sequences import InputRecorder
from rnnl.frontends.torch.modules import conversion
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.support.internals import tree_map_only

_Model = TypeVar("_Model", bound=nn.Module)
_Sample = tuple[Any, ...]


def quantize(model: _Model, samples: Iterable[Any], *, max_error: float = 0.05) -> _Model:
    """A copy of ``model`` in eval mode, whose recurrent layers are int8 as far as ``max_error`` allows.

    ``samples`` are typical calls: each is a tensor, or a tuple of arguments. ``max_error`` bounds the relative L2 error
    of all the model's float outputs, over all of them. The copy's ``report`` has what was measured. It warns if
    they are too short to show how the error grows along a stream.
    """
    if not isinstance(model, nn.Module):
        raise mismatch("model", "a torch.nn.Module", type(model).__name__)
    if any(isinstance(each, Int8Recurrent | Int8Cell) for each in model.modules()):
        raise InvalidArguments("model: it is int8 already; quantize the original")
    if hasattr(model, "report") and not isinstance(model.report, Report):
        raise InvalidArguments("model: its attribute 'report' would be lost, as the copy's has that name: rename it")
    subject = _ModuleSubject(_copy(model, {}).eval())
    quantized = driver.quantize(subject, samples, max_error)
    if subject.left_in_float:
        conversion.warn_of("quantize leaves in float", subject.left_in_float)
    return cast(_Model, quantized)


class _ModuleSubject(driver.Subject[nn.Module, _Sample]):
    """Each trial runs a new copy, as a model may keep a state from call to call."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        reasons = {name: conversion.reason(module) for name, module in model.named_modules()}
        self.left_in_float = [(name, reason) for name, reason in reasons.items() if reason]
        self._recorders: dict[str, InputRecorder] = {}
        self._reached: dict[str, tuple[Form, list[Layer]]] = {}

    def checked(self, samples: Any) -> list[_Sample]:
        if isinstance(samples, Tensor | PackedSequence | Mapping) or not isinstance(samples, Iterable):
            raise mismatch("samples", "an iterable of them; a single one goes in a list", type(samples).__name__)
        checked = []
        for position, sample in enumerate(samples):
            if not isinstance(sample, Tensor | tuple):
                raise mismatch(f"samples[{position}]", "a tensor, or a tuple of arguments", type(sample).__name__)
            checked.append(_cloned((sample,) if isinstance(sample, Tensor | PackedSequence) else tuple(sample)))
        return checked

    def reference(self) -> nn.Module:
        """A copy whose recurrent modules record their inputs."""
        reference = self._copy_with({})
        skipped = dict(self.left_in_float)
        for name, module in reference.named_modules():
            if isinstance(module, nn.RNNBase | nn.RNNCellBase) and name not in skipped:
                self._recorders[name] = InputRecorder(module)
        return reference

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return undisturbed()  # so every trial draws the same random numbers

    def outputs(self, model: nn.Module, sample: _Sample) -> Iterator[Array]:
        for recorder in self._recorders.values():
            recorder.begin_sample()
        return _floats_in(model(*_cloned(sample)))

    def layers(self, reference: nn.Module) -> list[Layer]:
        for name, recorder in self._recorders.items():
            if recorder.was_called:
                self._reached[name] = _read(name, recorder.module)
            else:
                self.left_in_float.append((name, "no sample reaches it"))
        if not self._reached:
            reasons = "".join(f"; {name!r} is left alone, as {reason}" for name, reason in self.left_in_float)
            raise InvalidArguments(f"model: it has no RNN, LSTM or GRU, or cell of one, to quantize{reasons}")
        return [layer for _, layers in self._reached.values() for layer in layers]

    def with_layers(self, layers: Sequence[Layer], report: Report | None = None) -> nn.Module:
        """A copy of the model, in which a module with no int8 at all stays as it is."""
        replacements: dict[nn.Module, nn.Module] = {}
        for name, own_layers in self._int8_modules(layers).items():
            form, _ = self._reached[name]
            int8_class = Int8Cell if form.is_cell else Int8Recurrent
            replacements[self._model.get_submodule(name)] = int8_class(form, own_layers)
        model = self._copy_with(replacements)
        if report is not None:
            model.report = report  # type: ignore[assignment]
        return model

    def drift_warnings(
        self, quantized: nn.Module, layers: Sequence[Layer], samples: Sequence[_Sample], report: Report
    ) -> Iterator[str]:
        """Each module is judged alone, on what it was given, as the rest of the model may not take longer inputs."""
        engine = Engine("cpu", threads=1)  # rnnl's workers would spin against PyTorch's
        for name, own_layers in self._int8_modules(layers).items():
            _, exact = self._reached[name]
            inputs = self._recorders[name].samples()
            if reason := unseen_drift(Model(exact, engine), Model(own_layers, engine), inputs, report.max_error):
                yield f"in {name!r}, {reason}" if name else reason

    def _int8_modules(self, layers: Sequence[Layer]) -> dict[str, list[Layer]]:
        """``layers`` by the name of their module, for the modules that have any int8."""
        remaining = iter(layers)
        by_module = {name: [next(remaining) for _ in exact] for name, (_, exact) in self._reached.items()}
        return {name: own for name, own in by_module.items() if any(layer.scales for layer in own)}

    def _copy_with(self, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
        """A copy of the model that shares its parameters, with some modules replaced."""
        memo: dict[int, Any] = {id(parameter): parameter for parameter in self._model.parameters()}
        memo |= {id(old): new for old, new in replacements.items()}
        model = _copy(self._model, memo)
        for old, new in replacements.items():
            _carry_over(old, new, memo)
        return model


def _cloned(sample: _Sample) -> _Sample:
    """A copy of a sample, as a loader may yield one buffer again and again, and a model may write to its input."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), sample)  # type: ignore[no-any-return]


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    for module in model.modules():  # deepcopy refuses what pruning or weight norm has derived
        for value in vars(module).values():
            for item in value if type(value) in (list, tuple) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:
                    memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def _read(name: str, module: Any) -> tuple[Form, list[Layer]]:
    """The form and the layers of a recorded module. It must have run, so that its hooks have derived the weights."""
    del module.forward
    conversion.swap_class(module)
    form = module._form()
    parameters = dict(zip(module._names(), module._current_parameters()))
    if not all(parameter.isfinite().all() for parameter in parameters.values()):
        raise InvalidArguments(f"model: some weights of {name or type(module).__name__} are NaN or infinite")
    return form, layers_of(name, parameters, "relu" if form.mode == "RNN_RELU" else None)


def _carry_over(old: Any, new: Any, memo: dict[int, Any]) -> None:
    """Give a new module the attributes and hooks of the old one, but for the weights and hooks that derive them."""
    kept = {
        name: value
        for name, value in vars(old).items()
        if name.startswith("_forward_") or not name.startswith(("_", "weight", "bias"))
    }
    hooks = old._forward_pre_hooks
    kept["_forward_pre_hooks"] = type(hooks)(
        (key, hook) for key, hook in hooks.items() if not type(hook).__module__.startswith("torch.nn.")
    )
    vars(new).update(copy.deepcopy(kept, memo))
    if "cpu" not in new.kernel_devices:  # where it is measured
        new.kernel_devices = ("cpu", *new.kernel_devices)


def _floats_in(value: Any) -> Iterator[Array]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value.detach().to("cpu", torch.float64, copy=True).flatten().numpy()
    elif isinstance(value, Mapping):
        yield from _floats_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _floats_in(member)
    elif dataclasses.is_dataclass(value):
        yield from _floats_in([getattr(value, field.name) for field in dataclasses.fields(value)])
