"""What float calls and modules share: their parameters, read afresh or frozen, and the ways to run on them."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from rnnl.base.errors import mismatch
from rnnl.descriptors.pickling import UPGRADES
from rnnl.frontends.torch.modules import autocasting, eager, operators, stock
from rnnl.frontends.torch.modules.calls import Call, RecurrentModule
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.launcher import Setting, setting_of
from rnnl.frontends.torch.modules.padding import Padding, Run
from rnnl.frontends.torch.modules.watch import Watch
from rnnl.frontends.torch.modules.weights import LiveWeights, PackedWeights
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.internals import any_requires_grad
from rnnl.frontends.torch.support.tensors import needs_gradient

_MOST_KEPT = 16 << 20  # bytes of parameters that may outlive their replacement until the next call, to save time


class FloatCall(Call):
    """A call on float parameters."""

    if TYPE_CHECKING:

        def _names(self) -> Sequence[str]:
            """The names of the parameters, in PyTorch's order."""

        def _current_parameters(self) -> list[Any]: ...

        def _dropout(self) -> float: ...

        def _run_packed(
            self,
            form: Form,
            casts: bool,
            weights: Sequence[Any],
            x: Tensor,
            initial: Sequence[Tensor],
            lengths: Tensor | None,
            resets: Tensor | None,
        ) -> Sequence[Tensor]:
            """Only needed where there are packed weights."""

    def _must_fall_back(self, x: Tensor, tool: str | None) -> bool:
        return bool(tool) or not (
            tensors.has_kernels(x) and self._uses_kernels and x.device.type in self.kernel_devices
        )

    def _run(
        self,
        form: Form,
        x: Tensor,
        initial: Sequence[Tensor],
        padding: Padding | None,
        resets: Tensor | None,
        casts: bool,
        on_stock: bool,
    ) -> Sequence[Tensor]:
        def through(run: Run, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
            return padding.around(run, x, states, resets) if padding else run(x, states, None, resets)

        def live(form: Form, x: Tensor, states: Sequence[Tensor], own: Sequence[Tensor]) -> Sequence[Tensor]:
            run = stock.run if on_stock else _run_live
            return through(lambda x, states, *validity: run(form, x, states, own, *validity), x, states)

        dropout = self._dropout()
        packed = self._packed
        parameters = self._current_parameters()
        if packed is not None and not on_stock and not dropout and not needs_gradient(x, *initial, *parameters):
            if not is_dynamo_compiling():
                return through(partial(self._run_packed, form, casts, parameters), x, initial)
            self._checked(parameters, form, x, casts, False)
            return operators.packed_recurrence(  # type: ignore[no-any-return]
                x, list(initial), parameters, packed.token, resets, form.mode, list(form[1:]), casts
            )
        parameters = self._checked(parameters, form, x, casts, on_stock)
        return with_dropout(live, form, x, initial, parameters, dropout)

    def _checked(
        self, parameters: Sequence[Any], form: Form, like: Tensor, casts: bool, on_stock: bool
    ) -> list[Tensor]:
        shapes = form.parameter_shapes()
        checked = []
        if len(parameters) != len(shapes):
            raise mismatch("parameters", f"the {len(shapes)} of {self}", len(parameters))
        for name, parameter, shape in zip(self._names(), parameters, shapes):
            if not on_stock and not is_dynamo_compiling() and isinstance(parameter, Tensor):
                parameter = tensors.readable(name, parameter)
            checked.append(autocasting.cast(parameter, like.dtype) if casts else parameter)
            tensors.check(name, checked[-1], shape, like)
        return checked


class FloatModule(FloatCall, RecurrentModule):
    __jit_unused_properties__ = ["all_weights", "frozen"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_known_form", "_packed", "_live", "kernel_devices"]  # noqa: RUF012

    if TYPE_CHECKING:

        def _plain_parameters(self) -> Sequence[Any] | None:
            """The parameters, if the call is an ordinary one and they can be had without running the user's code."""

    @property
    def frozen(self) -> bool:
        return self._packed is not None

    def freeze(self) -> Self:
        """Run all calls that record no gradients on a packed copy of the parameters, made again when they change."""
        parameters = self._plain_parameters()
        like = parameters[0] if parameters else None
        if parameters and isinstance(like, Tensor) and tensors.has_bytes(like) and not self._must_fall_back(like, None):
            self._packed = self._packing(None, setting_of(self._form(), like, 0, False, False), parameters, like, False)
        else:
            self._packed = PackedWeights(self)
        return self

    def unfreeze(self) -> Self:
        """Read the parameters afresh on every call again."""
        self._packed = None
        return self

    def _attempt(self, form: Form, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
        parameters = self._plain_parameters()
        if parameters is None or not self._uses_kernels:
            return None
        if ("cpu" if x.is_cpu else x.device.type) not in self.kernel_devices:
            return None
        packed = self._packed
        if packed is not None and not (is_grad_enabled() and any_requires_grad(x, *initial, *parameters)):
            is_current = packed.watch and packed.watch.is_unchanged(parameters)
            return eager.attempt(form, x, initial, packed) if is_current else None
        live = self._live
        if live is None or not live.watch.is_unmoved(parameters):
            live = LiveWeights.of(form, parameters, x)
            if live is None:
                return None
            vars(self)["_live"] = live if live.are_parameters and sum(live.watch.storage_sizes) <= _MOST_KEPT else None
        return eager.attempt(form, x, initial, live, parameters)

    def _run_packed(
        self,
        form: Form,
        casts: bool,
        weights: Sequence[Any],
        x: Tensor,
        initial: Sequence[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Sequence[Tensor]:
        """The results on the packed copy of ``weights``, which is made first if it is missing or stale."""
        own = self._plain_parameters()
        packed = self._packed
        if packed is None or own is None or not all(map(operator.is_, weights, own)):
            # Derived weights are new at every call, and to compare them would take as long as to read them in place.
            return eager.run(form, x, initial, None, self._checked(weights, form, x, casts, False), lengths, resets)
        setting = setting_of(form, x, len(initial), lengths is not None, resets is not None)
        is_current = packed.is_copy_of(weights)
        if not is_current or setting not in packed.bindings:
            packed = self._packed = self._packing(packed if is_current else None, setting, weights, x, casts)
        return eager.run(form, x, initial, packed, (), lengths, resets)

    def _packing(
        self, packed: PackedWeights | None, setting: Setting, parameters: Sequence[Any], like: Tensor, casts: bool
    ) -> PackedWeights:
        """``packed``, or a new copy of the parameters, made ready for this setting."""
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            checked = self._checked(parameters, setting.form, like, casts, False)
            if packed is None:
                are_matrices = [parameter.dim() > 1 for parameter in checked]
                packed = PackedWeights(self, Watch.of_values(parameters, are_matrices, can_learn=True))
            packed.add(setting, checked)
        return packed

    def _current_parameters(self) -> list[Any]:
        """The weights, read as attributes, as pruning, weight norm and parametrizations replace parameters."""
        return [getattr(self, name) for name in self._names()]

    def _repack_later(self) -> None:
        self._changed()
        if self.frozen:
            self._packed = PackedWeights(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._repack_later()
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self._repack_later()
        super()._load_from_state_dict(*args, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # torch.ao.quantization sets it on every module, then swaps only torch.nn's own classes
            advice = "to quantize it, do so before convert(), or use rnnl.frontends.torch.quantize"
            warnings.warn(
                f"PyTorch's quantization leaves rnnl's {type(self).__name__} in float: {advice}", stacklevel=2
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """The state without the packed weights, which fit only one machine. A copy packs its own."""
        return super().__getstate__() | {"frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(UPGRADES["torch module"](state))
        frozen = state.pop("frozen", False)
        super().__setstate__(state)
        self._packed = PackedWeights(self) if frozen else None


def with_dropout(
    run: Callable[[Form, Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    dropout: float,
) -> Sequence[Tensor]:
    """The results of ``run``, which is given one layer at a time if there is dropout between them."""
    if not dropout:
        return run(form, x, initial, parameters)
    count = len(parameters) // form.layers
    rows = form.directions
    finals = []
    for layer in range(form.layers):
        if layer:  # on the very tensor that torch.nn drops from, so that a seed gives the same mask
            x = nn.functional.dropout(x, dropout)
        states = [state[layer * rows : (layer + 1) * rows] for state in initial]
        x, *final = run(form.layer(layer), x, states, parameters[layer * count : (layer + 1) * count])
        finals.append(final)
    return x, *[torch.cat(parts) for parts in zip(*finals)]


def _run_live(
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Sequence[Tensor]:
    if not is_dynamo_compiling():
        return eager.run(form, x, initial, None, parameters, lengths, resets)
    trains = needs_gradient(x, *initial, *parameters)
    return operators.recurrence(x, list(initial), list(parameters), resets, form.mode, list(form[1:]), trains)[:-1]  # type: ignore[no-any-return]
