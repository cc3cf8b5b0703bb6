"""The int8 modules that ``quantize`` makes. Their buffers are the arrays of a Model's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import MATRICES
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.model.state import StateLayout
from rnnl.frontends.torch.modules import eager, operators
from rnnl.frontends.torch.modules.calls import CellCall, RecurrentModule, SequenceCall
from rnnl.frontends.torch.modules.form import Form, Shape, form_of_layers, mode_of
from rnnl.frontends.torch.modules.launcher import Launcher, setting_of
from rnnl.frontends.torch.modules.padding import Padding
from rnnl.frontends.torch.modules.watch import Watch
from rnnl.frontends.torch.modules.weights import PackedWeights
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.internals import any_requires_grad


class _Int8Module(RecurrentModule):
    _needs_float32 = True
    _packed_names: Sequence[str] = ()  # of the buffers that were packed last
    _transient = (*RecurrentModule._transient, "_packed_names")

    def __init__(self, form: Form, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.mode = form.mode
        self.input_size = form.input
        self.hidden_size = form.hidden
        self.proj_size = form.projection
        self.num_layers = form.layers
        self.bias = bool(form.bias)
        self.bidirectional = form.directions == 2
        self.batch_first = False
        self.dropout = 0.0
        for number, layer in enumerate(layers):
            for name, array in layer.weights.items():
                self.register_buffer(f"{name}_l{number}", torch.tensor(array, device="cpu"))
            for name in layer.matrices:
                scales = torch.tensor(layer.scales[name], device="cpu") if name in layer.scales else None
                self.register_buffer(f"{name}_l{number}_scales", scales)
        self._packed = PackedWeights(self)

    def _form(self) -> Form:
        return form_of_layers(self, isinstance(self, CellCall))

    def _attempt(self, form: Form, x: Tensor, initial: Sequence[Any]) -> Sequence[Tensor] | None:
        packed = self._packed
        if not packed or not packed.watch or (self.training and self.dropout):
            return None
        if ("cpu" if x.is_cpu else x.device.type) not in self.kernel_devices:
            return None
        if not packed.watch.is_unchanged([*map(self._buffers.get, self._packed_names)]):
            return None
        if is_grad_enabled() and any_requires_grad(x, *initial):
            return None
        return eager.attempt(form, x, initial, packed)

    def _must_fall_back(self, x: Tensor, tool: str | None) -> bool:
        if tool:
            _refuse(f"under {tool}")
        if self.training and self.dropout and self.num_layers > 1:
            raise Unimplemented("an int8 module has no dropout between its layers: call eval()")
        if not x.is_floating_point() or not (x.is_cpu or x.is_cuda) or x.device != self.weights_iter_l0.device:
            raise tensors.ShapeError(
                f"input: expected floats on {self.weights_iter_l0.device}, got {x.dtype} on {x.device}"
            )
        if x.device.type not in self.kernel_devices:
            advice = f"ask for rnnl's with convert(model, devices={(*self.kernel_devices, x.device.type)})"
            raise Unimplemented(f"PyTorch has no kernels for an int8 module on {x.device.type}: {advice}")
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
        form = Form(*form[:-1], rounds_operands=0)  # its own products are narrow already
        weights = [getattr(self, name, None) for name in self._weight_names(form)]
        if is_dynamo_compiling():
            assert self._packed is not None
            results = operators.packed_recurrence(
                wide, states, weights, self._packed.token, resets, form.mode, list(form[1:]), casts
            )
        else:
            run = partial(self._run_packed, form, casts, weights)
            whole = partial(padding.around, run) if padding else lambda x, states, flags: run(x, states, None, flags)
            results = _NoGradient.apply(whole, resets, wide, *states)  # type: ignore[no-untyped-call]
        return [result.to(x.dtype) for result in results]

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
        packed = self._packed
        setting = setting_of(form, x, len(initial), lengths is not None, resets is not None)
        is_current = packed is not None and packed.is_copy_of(weights)
        if packed is None or not is_current or setting not in packed.bindings:
            named = dict(zip(self._weight_names(form), weights))
            layers = [_layer(form, number, named) for number in range(form.layers)]
            if packed is None or not is_current:
                are_matrices = [*map(_is_matrix, named)]
                packed = PackedWeights(self, Watch.of_values(weights, are_matrices, can_learn=False))
            engine = tensors.engine_for(x.device, setting.variant)
            if (form, engine) not in packed.int8_levels:
                states = StateLayout(layers, dtype_of(DataType.f32))
                packed.int8_levels.setdefault((form, engine), Levels(layers, states, DataType.f32, engine, False))
            levels = packed.int8_levels[form, engine]
            runner, addresses = levels.prepare("tnc", *setting.validity, has_initial=bool(initial))
            packed.bindings[setting] = Launcher(setting, runner), addresses
            vars(self).update(_packed=packed, _packed_names=list(named))
        return eager.run(form, x, initial, packed, (), lengths, resets)

    def _weight_names(self, form: Form) -> list[str]:
        """The names of the buffers that a call uses."""
        names = []
        for number in range(form.layers):
            arrays = [f"{name}_l{number}" for name in _array_shapes(form, number)]
            names += arrays + [f"{name}_scales" for name in arrays if getattr(self, f"{name}_scales", None) is not None]
        return names

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffers move between devices, but keep their types: scales would overflow float16."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        self._packed = PackedWeights(self)
        return super()._apply(moved, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """A matrix is int8 if it was when it was saved, as other samples may have led to other choices."""
        form = self._form()
        for number in range(form.layers):
            shapes = _array_shapes(form, number)
            for name in shapes.keys() & MATRICES:
                key = f"{name}_l{number}"
                shape = shapes[name]
                saved = state.get(prefix + key)
                ours = getattr(self, key)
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
        self._packed = PackedWeights(self)
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._packed = PackedWeights(self)

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse("under torch.jit.script")

    def extra_repr(self) -> str:
        matrices = [(name, buffer) for name, buffer in self.named_buffers() if _is_matrix(name) and buffer.dim() > 2]
        kept = [name for name, matrix in matrices if matrix.is_floating_point()]
        words = [self.mode, str(self.input_size), str(self.hidden_size), *[f"{name} in float32" for name in kept]]
        return ", ".join(words)


class Int8Recurrent(_Int8Module, SequenceCall):
    """What ``quantize`` makes of an RNN, LSTM or GRU. It is called as they are."""

    def flatten_parameters(self) -> None:
        """Does nothing. Many models call it before each forward."""


class Int8Cell(_Int8Module, CellCall):
    """What ``quantize`` makes of an RNNCell, LSTMCell or GRUCell. It is called as they are."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "nonlinearity" and self.mode.startswith("RNN"):
            self.mode = mode_of(value)
        super().__setattr__(name, value)

    def forward(self, input: Any, hx: Any = None) -> Any:
        return self._under_dynamo(input, hx) if is_dynamo_compiling() else self._eagerly(input, hx)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, resets: Tensor | None, x: Tensor, *initial: Tensor) -> Any:
        return tuple(run(x, initial, resets))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        raise Unimplemented(operators.NO_INT8_GRADIENT)


def _is_matrix(name: str) -> bool:
    return name.startswith(MATRICES) and not name.endswith("_scales")


def _array_shapes(form: Form, number: int) -> dict[str, Shape]:
    """The shapes of one layer's arrays, as a Model has them."""
    directions = form.directions
    units = (form.gates, form.hidden)
    shapes: dict[str, Shape] = {
        "weights_layer": (directions, form.layer(number).input, *units),
        "weights_iter": (directions, form.state_widths[0], *units),
    }
    if form.projection:
        shapes["weights_projection"] = (directions, form.hidden, form.projection)
    if form.bias:
        shapes["bias"] = (directions, 4 if form.mode == "GRU" else form.gates, form.hidden)
    return shapes


def _layer(form: Form, number: int, named: Mapping[str, Any]) -> Layer:
    """Checked copies of one layer's arrays."""
    weights, scales = {}, {}
    for name, shape in _array_shapes(form, number).items():
        key = f"{name}_l{number}"
        if f"{key}_scales" in named:
            scales[name] = _array(named, f"{key}_scales", (shape[0], *shape[2:]), torch.float32)
        weights[name] = _array(named, key, shape, torch.int8 if name in scales else torch.float32)
    options = {"activation": "relu"} if form.mode == "RNN_RELU" else {}
    direction = "bidirectional_concat" if form.directions == 2 else "left2right"
    return Layer(form.cell, direction, (options,) * form.directions, weights, scales)


def _array(named: Mapping[str, Any], name: str, shape: Shape, dtype: torch.dtype) -> Array:
    tensor = named.get(name)
    if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (shape, dtype):
        found = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else None
        raise tensors.ShapeError(f"{name}: expected {dtype} of shape {shape}, got {found}")
    return tensors.readable(name, tensor.detach()).to("cpu", copy=True).numpy()


def _refuse(where: str) -> NoReturn:
    raise Unimplemented(f"an int8 module does not run {where}: use the float model there")
