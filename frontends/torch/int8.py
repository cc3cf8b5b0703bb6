"""The int8 modules that ``quantize`` makes. Their buffers are the arrays of a Model's layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from rnnl.cells.errors import Unimplemented, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import MATRICES
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.frontends.models.layer import Layer
from rnnl.frontends.models.levels import Levels
from rnnl.frontends.models.state import StateLayout
from rnnl.frontends.torch import operators, tensors
from rnnl.frontends.torch.calls import Called, CalledOnSequences, CalledOnSteps
from rnnl.frontends.torch.floats import run_eagerly
from rnnl.frontends.torch.form import Form
from rnnl.frontends.torch.network import Network, Ready, setting_of
from rnnl.frontends.torch.packed import Packed
from rnnl.frontends.torch.padding import Padding
from rnnl.frontends.torch.versions import any_requires_grad
from rnnl.frontends.torch.watch import Watch

_CELLS = {"RNN_TANH": "vanilla_rnn", "RNN_RELU": "vanilla_rnn", "LSTM": "lstm", "GRU": "lbr_gru"}


class _Int8(Called):
    def __init__(self, form: Form, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size = form.mode, form.input, form.hidden
        self.bias, self.proj_size, self.num_layers = bool(form.bias), form.projection, form.layers
        self.bidirectional, self.batch_first, self.dropout = form.directions == 2, False, 0.0
        self.array_shapes = [{name: array.shape for name, array in layer.weights.items()} for layer in layers]
        for number, layer in enumerate(layers):
            for name, array in layer.weights.items():
                self.register_buffer(f"{name}_l{number}", torch.tensor(array, device="cpu"))
            for name in layer.matrices:
                scales = torch.tensor(layer.scales[name], device="cpu") if name in layer.scales else None
                self.register_buffer(f"{name}_l{number}_scales", scales)
        self._packed = Packed(self)

    def _form(self) -> Form:
        sizes = self.input_size, self.hidden_size, int(self.bias), self.proj_size, self.num_layers
        return Form(self.mode, *sizes, 2 if self.bidirectional else 1, int(isinstance(self, CalledOnSteps)))

    def _attempt(self, network: Network, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
        packed = self._packed
        if not packed or not packed.watch or packed.watch.changed() or (self.training and self.dropout):
            return None
        return None if is_grad_enabled() and any_requires_grad(x, *initial) else network.run(x, initial, packed)

    def _obstacle(self, x: Tensor, tool: str | None) -> bool:
        if tool:
            _refuse(f"under {tool}")
        if self.training and self.dropout and self.num_layers > 1:
            raise Unimplemented("an int8 module has no dropout between its layers: call eval()")
        if not x.is_floating_point() or not (x.is_cpu or x.is_cuda) or x.device != self.weights_iter_l0.device:
            raise tensors.ShapeError(
                f"input: expected floats on {self.weights_iter_l0.device}, got {x.dtype} on {x.device}"
            )
        return False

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
        if not x.numel():
            return [x.new_zeros(shape) for shape in form.result_shapes(x.shape)]
        wide, *states = [tensor.float() for tensor in (x, *initial)]
        if is_dynamo_compiling():
            assert self._packed is not None
            results = operators.packed_recurrence(
                wide, states, self._packed.token, resets, form.mode, list(form[1:]), casts
            )
        else:
            run = partial(self._run_packed, form, casts)
            whole = partial(padding.around, run) if padding else lambda x, states, cuts: run(x, states, None, cuts)
            results = _NoGradient.apply(whole, resets, wide, *states)  # type: ignore[no-untyped-call]
        return [result.to(x.dtype) for result in results]

    def _run_packed(
        self,
        form: Form,
        casts: bool,
        x: Tensor,
        initial: Sequence[Tensor],
        lengths: Tensor | None,
        resets: Tensor | None,
    ) -> Sequence[Tensor]:
        packed, setting = self._packed, setting_of(form, x, len(initial), lengths is not None, resets is not None)
        if not packed or (packed.watch and packed.watch.changed()):
            packed = self._packed = Packed(self)
        if setting not in packed.ready:
            if (engine := tensors.engine_for(x.device, setting.variant)) not in packed.memory:
                layers = [self._layer(number) for number in range(self.num_layers)]
                states = StateLayout(layers, dtype_of(DataType.f32))
                packed.memory.setdefault(engine, Levels(layers, states, DataType.f32, engine, False))
            prepared = packed.memory[engine].prepare("tnc", *setting.validity, has_initial=bool(initial))
            packed.ready[setting], packed.watch = Ready.of(*prepared), packed.watch or Watch(self)
        return run_eagerly(form, x, initial, (), packed, lengths, resets)

    def _layer(self, number: int) -> Layer:
        weights, scales = {}, {}
        for name, shape in self.array_shapes[number].items():
            key = f"{name}_l{number}"
            if name in MATRICES and self._buffers[f"{key}_scales"] is not None:
                scales[name] = self._array(f"{key}_scales", (shape[0], *shape[2:]), torch.float32)
            weights[name] = self._array(key, shape, torch.int8 if name in scales else torch.float32)
        options = {"activation": "relu"} if self.mode == "RNN_RELU" else {}
        direction = "bidirectional_concat" if self.bidirectional else "left2right"
        return Layer(_CELLS[self.mode], direction, (options,) * (1 + self.bidirectional), weights, scales)

    def _array(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Array:
        tensor = self._buffers.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
            found = None if tensor is None else f"{tensor.dtype} of shape {tuple(tensor.shape)}"
            raise mismatch(name, f"{dtype} of shape {tuple(shape)}", found)
        return tensors.readable(name, tensor.detach()).to("cpu", copy=True).numpy()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffers move between devices, but keep their types: scales would overflow float16."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        self._packed = Packed(self)
        return super()._apply(moved, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """A matrix is int8 if it was when it was saved, as other samples may have led to other choices."""
        for number, shapes in enumerate(self.array_shapes):
            for name in shapes.keys() & MATRICES:
                key, shape = f"{name}_l{number}", shapes[name]
                saved, ours = state.get(prefix + key), getattr(self, key)
                if (
                    isinstance(saved, Tensor)
                    and saved.shape == shape
                    and (saved.dtype == torch.int8) != (ours.dtype == torch.int8)
                ):
                    is_int8 = saved.dtype == torch.int8
                    scales = ours.new_full((shape[0], *shape[2:]), torch.nan, dtype=torch.float32) if is_int8 else None
                    self._buffers.update(
                        {key: ours.to(torch.int8 if is_int8 else torch.float32), f"{key}_scales": scales}
                    )
        self._packed = Packed(self)
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._packed = Packed(self)

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse("under torch.jit.script")

    def extra_repr(self) -> str:
        kept = [
            name
            for name, it in self.named_buffers()
            if name.startswith(MATRICES) and it.dim() > 2 and it.is_floating_point() and not name.endswith("_scales")
        ]
        words = [self.mode, str(self.input_size), str(self.hidden_size), *[f"{name} in float32" for name in kept]]
        return ", ".join(words)


class Int8Recurrent(_Int8, CalledOnSequences):
    """What ``quantize`` makes of an RNN, LSTM or GRU. It is called as they are."""

    def flatten_parameters(self) -> None:
        """Does nothing. Many models call it before each forward."""


class Int8Cell(_Int8, CalledOnSteps):
    """What ``quantize`` makes of an RNNCell, LSTMCell or GRUCell. It is called as they are."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        return self._under_dynamo(input, hx) if is_dynamo_compiling() else self._eagerly(input, hx)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, resets: Tensor | None, x: Tensor, *initial: Tensor) -> Any:
        return tuple(run(x, initial, resets))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        raise Unimplemented(operators.NO_INT8_GRADIENT)


def _refuse(where: str) -> NoReturn:
    raise Unimplemented(f"an int8 module does not run {where}: use the float model there")
