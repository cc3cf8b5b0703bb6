"""The modules. They inherit everything but the call from ``torch.nn``'s."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from rnnl.cells.errors import InvalidArguments, instance, mismatch
from rnnl.frontends.torch import passes, weights
from rnnl.frontends.torch.padding import Padding
from rnnl.frontends.torch.plans import Plan, Problem, Stack, forward_plan
from rnnl.frontends.torch.replay import Replay
from rnnl.frontends.torch.tensors import DATA_TYPES, dense, has_bytes
from rnnl.frontends.torch.watch import Watch
from rnnl.frontends.torch.weights import Source

_Model = TypeVar("_Model", bound=nn.Module)


class _Recurrent(nn.RNNBase):
    _packed: dict[str, list[Source]] | None = None  # by layout; None unless frozen
    _watch: Watch | None = None  # of the parameters, since they were first packed
    _uses_kernels = True  # from_torch turns it off in the copy that it runs

    @property
    def frozen(self) -> bool:
        return self._packed is not None

    def freeze(self) -> Self:
        """Pack the parameters once, for all calls that record no gradients. After changing them, freeze again."""
        packed, like, stack = {}, self._current_parameters()[0], self._stack()
        if _is_native(like):
            plan = forward_plan(_problem(stack, like.new_empty(1, 1, stack.input), None, []), "forward_inference", True)
            packed[plan.packing] = self._pack(plan, stack, like, False)
        self._keep(packed)
        return self

    def unfreeze(self) -> Self:
        """Read the parameters afresh on every call again."""
        self._keep(None)
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, hx: Any = None) -> Any:
        is_packed = isinstance(input, PackedSequence)
        x = input.data if is_packed else instance("input", input, Tensor)
        if not _is_native(x) or _is_transformed() or not self._uses_kernels:
            return super().forward(input, hx)
        initial = self._states(hx)
        if torch.is_autocast_enabled(device := "cpu" if x.is_cpu else "cuda"):
            dtype = torch.get_autocast_dtype(device)
            x, *initial = [_autocast(tensor, dtype) for tensor in (x, *initial)]
            with torch.autocast(device, enabled=False):
                y, *final = self._arrange(input, x, initial, True)
        else:
            y, *final = self._arrange(input, x, initial, False)
        return input._replace(data=y) if is_packed else y, tuple(final) if self.mode == "LSTM" else final[0]

    def _states(self, hx: Any) -> list[Tensor]:
        if hx is None:
            return []
        if self.mode != "LSTM":
            return [instance("hx", hx, Tensor)]
        if not isinstance(hx, (tuple, list, Tensor)) or len(hx) != 2:
            raise mismatch("hx", "a pair of tensors, (h, c)", type(hx).__name__)
        return [instance("hx[0]", hx[0], Tensor), instance("hx[1]", hx[1], Tensor)]

    def _arrange(self, input: Any, x: Tensor, initial: list[Tensor], casts: bool) -> Sequence[Tensor]:
        """Run on any form of input, by way of (T, N, C)."""
        if x.shape[-1:] != (self.input_size,) or x.dim() not in ((2, 3) if isinstance(input, Tensor) else (2,)):
            forms = "(T, N, C), (N, T, C) with batch_first, or (T, C) if unbatched or packed"
            raise ShapeError(f"input: expected {forms}, with C = input_size = {self.input_size}, got {tuple(x.shape)}")
        if isinstance(input, PackedSequence):
            padding = Padding(input)
            self._check_states(initial, (padding.batch,), x)
            y, *final = self._run(padding.pad(x), padding, initial, casts)
            return padding.unpad(y), *final
        if x.dim() == 2:
            self._check_states(initial, (), x)
            results = self._run(x.unsqueeze(1), None, [state.unsqueeze(1) for state in initial], casts)
            return [result.squeeze(1) for result in results]
        if self.batch_first:
            x = x.transpose(0, 1)
        self._check_states(initial, (x.shape[1],), x)
        y, *final = self._run(x, None, initial, casts)
        return y.transpose(0, 1) if self.batch_first else y, *final

    def _check_states(self, initial: list[Tensor], batch: tuple[int, ...], x: Tensor) -> None:
        rows = self.num_layers * (1 + self.bidirectional)
        for name, state, width in zip(("h_0", "c_0"), initial, (self.proj_size or self.hidden_size, self.hidden_size)):
            _check(name, state, (rows, *batch, width), x)

    def _run(self, x: Tensor, padding: Padding | None, initial: list[Tensor], casts: bool) -> Sequence[Tensor]:
        stack, x, lengths = self._stack(), x.resolve_neg(), padding.lengths if padding else None
        initial = [dense(state) for state in initial]
        drops = self.training and self.dropout and stack.layers > 1
        packed = self._packed
        if packed is not None and not drops and not self._records(x, *initial):
            problem = _problem(stack, x, lengths, initial)
            plan = forward_plan(problem, "forward_inference", True)
            if plan.packing not in packed:
                packed[plan.packing] = self._pack(plan, stack, x, casts)
                self._watch = self._watch or Watch(self)
            if (watch := self._watch) and (changed := watch.changed()):
                advice = "still runs on the weights that it packed: call freeze() again, or unfreeze()"
                warnings.warn(f"{changed} has changed, but this frozen {self.mode} {advice}", stacklevel=1)
            return self._replay.infer(problem, plan, x, lengths, initial, packed[plan.packing])
        parameters = self._checked_parameters(stack, x, casts)
        if not drops:
            return self._run_live(stack, x, lengths, initial, parameters)

        finals, count, rows = [], len(parameters) // stack.layers, stack.directions
        for layer in range(stack.layers):
            if layer:  # on the very tensor that torch.nn drops from, so that a seed gives the same mask
                dropped = nn.functional.dropout(padding.unpad(x) if padding else x, self.dropout)
                x = padding.pad(dropped) if padding else dropped
            one = stack._replace(input=stack.input_of(layer), layers=1)
            states = [state[layer * rows : (layer + 1) * rows] for state in initial]
            x, *final = self._run_live(one, x, lengths, states, parameters[layer * count : (layer + 1) * count])
            finals.append(final)
        return x, *map(torch.cat, zip(*finals))

    def _run_live(
        self, stack: Stack, x: Tensor, lengths: Tensor | None, initial: list[Tensor], parameters: list[Tensor]
    ) -> Sequence[Tensor]:
        problem = _problem(stack, x, lengths, initial)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*parameters, x, *initial)):
            given = *initial, *parameters
            return passes.Recurrence.apply(problem, x, lengths, *given)  # type: ignore[no-any-return, no-untyped-call]
        plan = forward_plan(problem, "forward_inference", False)
        return self._replay.infer(problem, plan, x, lengths, initial, weights.from_parameters(stack, parameters))

    def _records(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *self._current_parameters()))

    @cached_property
    def _replay(self) -> Replay:
        return Replay()

    def _stack(self) -> Stack:
        sizes = self.input_size, self.hidden_size, self.proj_size, self.num_layers, 1 + self.bidirectional
        return Stack(self.mode, *sizes, self.bias)

    def _current_parameters(self) -> list[Any]:
        """Pruning and weight norm put a plain attribute in a parameter's place, and a parametrization a property."""
        own = self._parameters
        return [own[name] if name in own else getattr(self, name) for name in self._flat_weights_names]

    def _checked_parameters(self, stack: Stack, like: Tensor, casts: bool) -> list[Tensor]:
        parameters, shapes = self._current_parameters(), weights.parameter_shapes(stack)
        if len(parameters) != len(shapes):
            raise mismatch("parameters", f"the {len(shapes)} of {self}", len(parameters))
        if casts:
            parameters = [_autocast(parameter, like.dtype) for parameter in parameters]
        for name, parameter, shape in zip(self._flat_weights_names, parameters, shapes):
            _check(name, parameter, shape, like)
        return parameters

    def _pack(self, plan: Plan, stack: Stack, like: Tensor, casts: bool) -> list[Source]:
        with torch.no_grad():
            return weights.pack(plan, weights.from_parameters(stack, self._checked_parameters(stack, like, casts)))

    def _keep(self, packed: dict[str, list[Source]] | None) -> None:
        self._packed, self._watch, self._replay = packed, Watch(self) if packed else None, Replay()

    def _repack_later(self) -> None:
        self._keep({} if self.frozen else None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._repack_later()
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self._repack_later()
        super()._load_from_state_dict(*args, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # torch.ao.quantization sets it on every module, then swaps only torch.nn's own classes
            advice = "to quantize it, do so before convert(), or use rnnl.quantize(rnnl.from_torch(module), samples)"
            warnings.warn(f"PyTorch's quantization leaves rnnl's {self.mode} in float: {advice}", stacklevel=2)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights belong to one machine. A copy stays frozen, and packs its own."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for name in ("_packed", "_replay", "_watch"):
            state.pop(name, None)
        return state | {"frozen": self.frozen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        frozen = state.pop("frozen", False) or state.pop("_packed", None) is not None  # the second is release 0.1.0's
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._keep({} if frozen else None)


class RNN(_Recurrent, nn.RNN):
    """``torch.nn.RNN`` on rnnl's kernels."""


class LSTM(_Recurrent, nn.LSTM):
    """``torch.nn.LSTM`` on rnnl's kernels."""


class GRU(_Recurrent, nn.GRU):
    """``torch.nn.GRU`` on rnnl's kernels."""


_REPLACEMENTS: dict[type, type] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}


def convert(module: _Model) -> _Model:
    """Turn every ``torch.nn`` RNN, LSTM and GRU in ``module`` into rnnl's, in place, and return ``module``.

    Only their classes change, so parameters, hooks and optimizers carry on. Subclasses are left alone.
    """
    for each in instance("module", module, nn.Module).modules():
        replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(each))
        if replacement and parametrize.is_parametrized(each):  # it has a class of its own, with the properties
            each.__class__ = type(type(each).__name__, (replacement,), dict(vars(type(each))))
        elif replacement:
            each.__class__ = replacement
    return module


class ShapeError(InvalidArguments, RuntimeError):
    """Also a RuntimeError, which is what ``torch.nn`` raises for most tensors that do not fit."""


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    if tensor.shape != shape:
        raise ShapeError(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}")
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ShapeError(
            f"{name}: expected {like.dtype} on {like.device}, as the input is, got {tensor.dtype} on {tensor.device}"
        )
    if not has_bytes(tensor):
        raise ShapeError(f"{name}: expected a dense tensor with data of its own, got {type(tensor)}, {tensor.layout}")


def _is_native(x: Tensor) -> bool:
    return x.dtype in DATA_TYPES and (x.is_cpu or x.is_cuda) and has_bytes(x) and x.numel() > 0


def _is_transformed() -> bool:
    """Whether a tracer, ``torch.func`` or forward-mode autograd is at work. They see only PyTorch's operators."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in DATA_TYPES else tensor


def _problem(stack: Stack, x: Tensor, lengths: Tensor | None, initial: list[Tensor]) -> Problem:
    steps, batch, _ = x.shape
    threads = torch.get_num_threads()
    return Problem(stack, x.dtype, x.device, threads, steps, batch, x.stride(), bool(initial), lengths is not None)
