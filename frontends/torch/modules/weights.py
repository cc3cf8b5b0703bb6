"""The weights that the kernels read: a module's own parameters, or the packed copy of a frozen or int8 module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.engines.contract.plan import Addresses
from rnnl.engines.memory.engine import device_of
from rnnl.engines.memory.memory import Memory, wrap
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.shared.packed_stack import PackedStack
from rnnl.frontends.torch.modules.form import Form, packed_levels, plain_layout
from rnnl.frontends.torch.modules.launcher import Launcher, Setting, live_launcher
from rnnl.frontends.torch.modules.tally import Tally
from rnnl.frontends.torch.modules.watch import Watch
from rnnl.frontends.torch.support import tensors
from rnnl.primitives.reorder import reorder_once

Binding = tuple[Launcher, Addresses]  # a launcher, and the weights in the order and the layouts that it takes

_OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_IN_GRAPHS: weakref.WeakValueDictionary[tuple[int, ...], LiveWeights] = weakref.WeakValueDictionary()
_parameter_shapes = functools.lru_cache(maxsize=256)(Form.parameter_shapes)


class Weights:
    bindings: dict[Setting, Binding]  # their addresses stay valid while this object lives

    def bind(self, setting: Setting) -> Binding | None:
        """A new binding for a setting. None if these weights do not fit it, or only their module can make one."""
        return None


class LiveWeights(Weights):
    """Parameters that the kernels read where they lie."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.bindings = {}
        self.watch = Watch(parameters)
        self.are_parameters = all(isinstance(parameter, nn.Parameter) for parameter in parameters)
        self._tally: weakref.ref[Tally] | None = None

    @staticmethod
    def of(form: Form, parameters: Sequence[Any], like: Tensor) -> LiveWeights | None:
        """The weights, if the parameters have the type and the device of ``like`` and need no copy."""
        if tensors.has_kernels(like) and _are_readable(form, parameters, like.dtype, like.device):
            return LiveWeights(parameters)
        return None

    @staticmethod
    def in_graphs(form: Form, parameters: Sequence[Any], like: Tensor) -> LiveWeights | None:
        """As ``of``, but those of an earlier call while its graph lives, so that a loop needs no module for a Tally."""
        key = (*map(id, parameters),)
        live = _IN_GRAPHS.get(key)
        if live is None or not live.watch.is_unmoved(parameters):
            live = LiveWeights.of(form, parameters, like)
            if live and live.are_parameters:
                _IN_GRAPHS[key] = live
        return live

    def bind(self, setting: Setting) -> Binding | None:
        if not _are_readable(setting.form, self.watch.aliases, setting.dtype, setting.device):
            return None
        launcher = live_launcher(setting)
        return self.bindings.setdefault(setting, (launcher, launcher.weights_among(self.watch.addresses)))

    def tally(self, parameters: Sequence[Tensor]) -> Tally | None:
        """The Tally in which a step of a loop sums these parameters' gradients. None for derived weights."""
        tally = self._tally() if self._tally else None
        if self.are_parameters and not (tally and tally.serves(parameters)):
            tally = Tally(tuple(parameters))
            self._tally = weakref.ref(tally)
        return tally


class PassingWeights(Weights):
    """Parameters that the kernels read where they lie, in one call that records no gradients."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.bindings = {}
        self._parameters = parameters

    def bind(self, setting: Setting) -> Binding | None:
        shapes = _parameter_shapes(setting.form)
        if len(self._parameters) != len(shapes) or setting.dtype not in tensors.DATA_TYPES:
            return None
        found = tensors.addresses(self._parameters, shapes, setting.dtype, setting.device)
        if not found:
            return None
        launcher = live_launcher(setting)
        return launcher, launcher.weights_among(found)


class PackedWeights(Weights):
    """A copy of a module's weights. When those change, the module makes a new one."""

    def __init__(self, owner: nn.Module, watch: Watch | None = None) -> None:
        """Without the ``watch`` of the tensors to copy, this is a placeholder until the module's next call."""
        _OWNERS[id(owner)] = owner
        self.bindings = {}
        self.token = torch.tensor([id(owner)], device="cpu")  # stands for the owner among a compiled graph's inputs
        self.watch = watch
        self.int8_levels: dict[object, Levels] = {}  # an int8 module packs as a Model does
        self._stack = PackedStack()

    def is_copy_of(self, weights: Sequence[Any]) -> bool:
        return self.watch is not None and self.watch.is_unchanged(weights)

    def add(self, setting: Setting, parameters: Sequence[Tensor]) -> None:
        """Binds checked float parameters to a setting, and packs them into any layouts that are new."""
        names = setting.form.names
        runner = setting.runner(packed_levels)
        engine = runner.stack.engine

        def pack(number: int, name: str, layout: MemoryDesc) -> Memory:
            part = runner.parts[number]
            of_all_rows = parameters[names.index(name) :: len(names)]
            stacked = torch.stack(list(of_all_rows[part.row :][: layout.dims[0] * layout.dims[1]]))
            plain = plain_layout(name, layout.dims, type_of(layout))
            # By address, as DLPack exports only from the current CUDA device.
            source = wrap(name, plain, engine, device_of(engine).bytes_at(stacked.data_ptr(), plain.size))
            stream = tensors.stream_for(engine)
            copy = reorder_once(source, Memory(layout, engine), stream=stream)
            stream.wait()  # later calls may come on other streams
            return copy

        self.bindings[setting] = Launcher(setting, runner), self._stack.addresses(runner, pack)


def owner_of(token: Tensor) -> Any:
    """The module whose PackedWeights have this token."""
    owner = _OWNERS.get(int(token))
    if owner is None:
        raise InvalidArguments("this graph runs on the packed weights of a module that is gone")
    return owner


def _are_readable(form: Form, parameters: Sequence[Any], dtype: torch.dtype, device: torch.device) -> bool:
    shapes = _parameter_shapes(form)
    return len(parameters) == len(shapes) and bool(tensors.addresses(parameters, shapes, dtype, device))
