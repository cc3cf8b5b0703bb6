"""quantize: a copy of a whole module, with the most int8 in its recurrent layers that an error bound allows."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map_only

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.torch.twin import undisturbed
from rnnl.frontends.importers.torch.weights import layers_of
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model
from rnnl.frontends.model.report import Report
from rnnl.frontends.quantize.drift import unseen_drift
from rnnl.frontends.quantize.search import Choice, Progress, Search, checked_bound, outputs_distance, progress_bar
from rnnl.frontends.torch.int8.modules import Int8Cell, Int8Recurrent
from rnnl.frontends.torch.int8.sequences import Sequences
from rnnl.frontends.torch.modules import conversion
from rnnl.frontends.torch.modules.form import Form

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
    max_error, inputs = checked_bound(max_error), list(_checked(samples))
    if not inputs:
        raise mismatch("samples", "at least one", "none")
    with progress_bar() as progress:
        search = _Search(_copy(model, {}).eval(), inputs, progress)
        choice = search.best(max_error)
        report = search.report_by_layers_alone(choice, max_error)
    if search.left:
        conversion.warn_of("quantize leaves in float", search.left)
    if not any(choice):
        least = f"the least error reached is {search.least_error():.3g}"
        warnings.warn(f"no product can be int8 within max_error = {max_error:g}, so none is: {least}", stacklevel=2)
    for reason in search.unseen_drifts(choice, max_error):
        warnings.warn(reason, stacklevel=2)
    small: _Model = search.model(choice)
    small.report = report  # type: ignore[assignment]
    return small


class _Search(Search):
    """Each trial runs a new copy, as a model may keep a state from call to call."""

    def __init__(self, base: nn.Module, inputs: list[_Sample], progress: Progress) -> None:
        self._base, self._inputs, self._progress = base, inputs, progress
        self.left = [(name, why) for name, each in base.named_modules() if (why := conversion.reason(each))]
        probe, skipped = self._sharing({}), dict(self.left)
        found = {name: it for name, it in probe.named_modules() if isinstance(it, nn.RNNBase | nn.RNNCellBase)}
        self._sequences = {name: Sequences(module) for name, module in found.items() if name not in skipped}
        progress(len(inputs), 0)
        self._wanted = self._outputs(probe, self._sequences.values())
        called = [name for name, sequences in self._sequences.items() if sequences.was_called]
        self.left += [(name, "no sample reaches it") for name in self._sequences if name not in called]
        self._modules = {name: _read(name, found[name]) for name in called}
        if not self._modules:
            reasons = "".join(f"; {name!r} is left alone, as {why}" for name, why in self.left)
            raise InvalidArguments(f"model: it has no RNN, LSTM or GRU, or cell of one, to quantize{reasons}")
        if any(np.isnan(y).any() for y in self._wanted) or not any(y[np.isfinite(y)].any() for y in self._wanted):
            raise InvalidArguments("samples: the model's float outputs on them are NaN, all zero or absent")
        super().__init__([layer for _, layers in self._modules.values() for layer in layers], len(inputs), progress)

    def model(self, choice: Choice) -> Any:
        """A module with no int8 at all stays as it is."""
        replacements = {}
        for name, layers in self._int8_layers(choice).items():
            form, _ = self._modules[name]
            replacements[self._base.get_submodule(name)] = (Int8Cell if form.is_cell else Int8Recurrent)(form, layers)
        return self._sharing(replacements)

    def unseen_drifts(self, choice: Choice, max_error: float) -> Iterator[str]:
        """Each module is judged alone, on what it was given, as the rest of the model may not take longer inputs."""
        engine = Engine("cpu", threads=1)  # rnnl's workers would spin against PyTorch's
        for name, layers in self._int8_layers(choice).items():
            _, exact = self._modules[name]
            samples = self._sequences[name].samples()
            if reason := unseen_drift(Model(exact, engine), Model(layers, engine), samples, max_error):
                yield f"in {name!r}, {reason}" if name else reason

    def _int8_layers(self, choice: Choice) -> dict[str, list[Layer]]:
        """All the layers of each module that has any int8."""
        layers = iter(self.layers(choice))
        by_module = {name: [next(layers) for _ in exact] for name, (_, exact) in self._modules.items()}
        return {name: chosen for name, chosen in by_module.items() if any(layer.scales for layer in chosen)}

    def _sharing(self, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
        """A copy with the same parameters."""
        memo: dict[int, Any] = {id(it): it for it in self._base.parameters()}
        memo |= {id(old): new for old, new in replacements.items()}
        twin = _copy(self._base, memo)
        for old, new in replacements.items():
            _carry_over(old, new, memo)
        return twin

    def _error_of(self, choice: Choice) -> float:
        return outputs_distance(self._outputs(self.model(choice)), self._wanted)

    def _outputs(self, model: nn.Module, recorded: Collection[Sequences] = ()) -> list[Array]:
        outputs: list[Array] = []
        with undisturbed():  # so every trial draws the same random numbers
            for sample in self._inputs:
                outputs += _floats_in(model(*_cloned(sample)))
                for sequences in recorded:
                    sequences.end_sample()
                self._progress(0, 1)
        return outputs


def _checked(samples: Any) -> Iterator[_Sample]:
    if isinstance(samples, Tensor | PackedSequence | Mapping) or not isinstance(samples, Iterable):
        raise mismatch("samples", "an iterable of them; a single one goes in a list", type(samples).__name__)
    for position, sample in enumerate(samples):
        if not isinstance(sample, Tensor | tuple):
            raise mismatch(f"samples[{position}]", "a tensor, or a tuple of arguments", type(sample).__name__)
        yield _cloned((sample,) if isinstance(sample, Tensor | PackedSequence) else tuple(sample))


def _cloned(sample: _Sample) -> _Sample:
    """A loader may yield one buffer again and again, and a model may write to its input."""
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), sample)  # type: ignore[no-any-return]


def _copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    for module in model.modules():  # deepcopy refuses what pruning or weight norm has derived
        held = [it for value in vars(module).values() for it in (value if type(value) in (list, tuple) else [value])]
        memo |= {id(it): it.detach().clone() for it in held if isinstance(it, Tensor) and not it.is_leaf}
    return copy.deepcopy(model, memo)


def _read(name: str, module: Any) -> tuple[Form, list[Layer]]:
    """From a copy that has just run, so that its hooks have derived the weights."""
    del module.forward
    conversion.swap_class(module)
    form, parameters = module._form(), dict(zip(module._names(), module._current_parameters()))
    if not all(parameter.isfinite().all() for parameter in parameters.values()):
        raise InvalidArguments(f"model: some weights of {name or type(module).__name__} are NaN or infinite")
    return form, layers_of(name, parameters, "relu" if form.mode == "RNN_RELU" else None)


def _carry_over(old: Any, new: Any, memo: dict[int, Any]) -> None:
    """Its other attributes and its hooks, but for those that derive a weight."""
    pre_hooks = {
        key: it for key, it in old._forward_pre_hooks.items() if not type(it).__module__.startswith("torch.nn.")
    }
    kept = {name: it for name, it in vars(old).items() if name.startswith("_forward_")} | {
        "_forward_pre_hooks": type(old._forward_pre_hooks)(pre_hooks)
    }
    kept |= {name: it for name, it in vars(old).items() if not name.startswith(("_", "weight", "bias"))}
    vars(new).update(copy.deepcopy(kept, memo))
    if "cpu" not in new.kernel_devices:  # where it is measured
        new.kernel_devices = ("cpu", *new.kernel_devices)


def _floats_in(value: Any) -> Iterator[Array]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value.detach().to("cpu", torch.float64, copy=True).flatten().numpy()
    elif isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value):
        members = (
            value.values()
            if isinstance(value, Mapping)
            else value
            if isinstance(value, list | tuple)
            else [getattr(value, it.name) for it in dataclasses.fields(value)]
        )
        for member in members:
            yield from _floats_in(member)
