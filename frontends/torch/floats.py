"""What the float modules share: their parameters, read afresh or frozen, and the ways to run on them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from rnnl.cells.errors import mismatch
from rnnl.frontends.torch import operators, stock, tensors
from rnnl.frontends.torch.calls import Called, autocast
from rnnl.frontends.torch.form import Form
from rnnl.frontends.torch.network import Network, network_of, setting_of
from rnnl.frontends.torch.packed import Packed
from rnnl.frontends.torch.padding import Padding, Run
from rnnl.frontends.torch.versions import any_requires_grad
from rnnl.frontends.torch.watch import Watch

_MOST_HELD = 16 << 20  # bytes of parameters that may outlive their replacement until the next call, to save time


class Float(Called):
    __jit_unused_properties__ = ["all_weights", "frozen"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["_network", "_packed", "_located"]  # noqa: RUF012

    if TYPE_CHECKING:

        def _names(self) -> Sequence[str]:
            """Of the parameters, in PyTorch's order."""

        def _plain_parameters(self) -> Sequence[Any] | None:
            """None unless the call is an ordinary one, and they can be had without running the user's code."""

        def _dropout(self) -> float: ...

    @property
    def frozen(self) -> bool:
        return self._packed is not None

    def freeze(self) -> Self:
        """Pack the parameters once, for all calls that record no gradients. After changing them, freeze again."""
        packed, like = Packed(self), self._current_parameters()[0]
        if tensors.has_kernels(like) and tensors.has_bytes(like) and not self._obstacle(like, None):
            self._pack(packed, self._form(), like, 0, False, False, False)
        self._packed = packed
        return self

    def unfreeze(self) -> Self:
        """Read the parameters afresh on every call again."""
        self._packed = None
        return self

    def _attempt(self, network: Network, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
        if (parameters := self._plain_parameters()) is None or not self._uses_kernels:
            return None
        if (packed := self._packed) is None or (is_grad_enabled() and any_requires_grad(x, *initial, *parameters)):
            if (located := self._located) is None or not located.holds(parameters):
                if (located := network.locate(parameters, x)) is None:
                    return None
                vars(self)["_located"] = located if located.are_parameters and located.bytes <= _MOST_HELD else None
            return network.run(x, initial, located, parameters)
        return network.run(x, initial, packed) if packed.watch and not packed.watch.changed() else None

    def _obstacle(self, x: Tensor, tool: str | None) -> bool:
        return bool(tool) or not tensors.has_kernels(x) or not self._uses_kernels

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

        def live(form: Form, own: Sequence[Tensor]) -> Run:
            return lambda x, states, *validity: (stock.run if on_stock else _run_live)(form, x, states, own, *validity)

        dropout, packed = self._dropout(), self._packed
        if packed is not None and not on_stock and not dropout and not self._records(x, *initial):
            if is_dynamo_compiling():
                sizes = list(form[1:])
                return operators.packed_recurrence(x, list(initial), packed.token, resets, form.mode, sizes, casts)  # type: ignore[no-any-return]
            return through(partial(self._run_packed, form, casts), x, initial)
        parameters = self._checked_parameters(form, x, casts, on_stock)
        if not dropout:
            return through(live(form, parameters), x, initial)

        finals, count, rows = [], len(parameters) // form.layers, form.directions
        for layer in range(form.layers):
            if layer:  # on the very tensor that torch.nn drops from, so that a seed gives the same mask
                x = nn.functional.dropout(x, dropout)
            states = [state[layer * rows : (layer + 1) * rows] for state in initial]
            x, *final = through(live(form.layer(layer), parameters[layer * count : (layer + 1) * count]), x, states)
            finals.append(final)
        return x, *[torch.cat(parts) for parts in zip(*finals)]

    def _run_packed(
        self,
        form: Form,
        casts: bool,
        x: Tensor,
        initial: Sequence[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Sequence[Tensor]:
        packed, kinds = self._packed or Packed(self), (len(initial), lengths is not None, resets is not None)
        if setting_of(form, x, *kinds) not in packed.ready:
            self._pack(packed, form, x, *kinds, casts)
        if packed.watch and (changed := packed.watch.changed()):
            advice = "still runs on the weights that it packed: call freeze() again, or unfreeze()"
            kind = form.mode + " cell" * form.is_cell
            warnings.warn(f"{changed} has changed, but this frozen {kind} {advice}", stacklevel=1)
        return run_eagerly(form, x, initial, (), packed, lengths, resets)

    def _pack(
        self, packed: Packed, form: Form, like: Tensor, states: int, has_lengths: bool, has_resets: bool, casts: bool
    ) -> None:
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            parameters = self._checked_parameters(form, like, casts, False)
            packed.add(form, setting_of(form, like, states, has_lengths, has_resets), parameters)
        packed.watch = packed.watch or Watch(self)

    def _records(self, *inputs: Tensor) -> bool:
        return is_grad_enabled() and any(each.requires_grad for each in (*inputs, *self._current_parameters()))

    def _current_parameters(self) -> list[Any]:
        """Pruning and weight norm put a plain attribute in a parameter's place, and a parametrization a property."""
        return [getattr(self, name) for name in self._names()]

    def _checked_parameters(self, form: Form, like: Tensor, casts: bool, on_stock: bool) -> list[Tensor]:
        parameters, shapes, checked = self._current_parameters(), form.parameter_shapes(), []
        if len(parameters) != len(shapes):
            raise mismatch("parameters", f"the {len(shapes)} of {self}", len(parameters))
        for name, parameter, shape in zip(self._names(), parameters, shapes):
            if not on_stock and not is_dynamo_compiling() and isinstance(parameter, Tensor):
                parameter = tensors.readable(name, parameter)
            checked.append(autocast(parameter, like.dtype) if casts else parameter)
            tensors.check(name, checked[-1], shape, like)
        return checked

    def _repack_later(self) -> None:
        self._changed()
        if self.frozen:
            self._packed = Packed(self)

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
        """Packed weights belong to one machine. A copy stays frozen, and packs its own."""
        return super().__getstate__() | {"frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        frozen = state.pop("frozen", False) or state.pop("_packed", None) is not None  # the second is release 0.1.0's
        super().__setstate__(state)
        self._packed = Packed(self) if frozen else None


def run_eagerly(
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    packed: Packed | None,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Sequence[Tensor]:
    """On checked tensors, of which the parameters are readable."""
    x, *initial = [tensors.readable(name, tensor) for name, tensor in zip(("input", "h_0", "c_0"), (x, *initial))]
    resets = None if resets is None else resets.contiguous()
    source = packed or network_of(form).locate(parameters, x)
    assert source is not None
    results = network_of(form).run(x, initial, source, parameters, lengths, resets)
    assert results is not None
    return results


def _run_live(
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
) -> Sequence[Tensor]:
    if not is_dynamo_compiling():
        return run_eagerly(form, x, initial, parameters, None, lengths, resets)
    trains = is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *initial, *parameters))
    return operators.recurrence(x, list(initial), list(parameters), resets, form.mode, list(form[1:]), trains)[:-1]  # type: ignore[no-any-return]
