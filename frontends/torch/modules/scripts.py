"""What ``torch.jit.script`` compiles in place of a module's forward: PyTorch's operators, so the result needs no rnnl.

It cannot take ``torch.nn``'s own, whose overloads it accepts only in the very class that declares them.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

ATTRIBUTES = "__overloads__", "forward__0", "forward__1", "_on_tensor", "_on_packed"


def overloads_of(module: Any) -> dict[str, Any]:
    """The scriptable methods of a module, to be set on the object: ``torch.jit.trace`` would compile a class's."""
    forwards = (_lstm, _lstm_packed) if module.mode == "LSTM" else (_other, _other_packed)
    methods = [MethodType(function, module) for function in (*forwards, _on_tensor, _on_packed)]
    return dict(zip(ATTRIBUTES, [{"forward": list(ATTRIBUTES[1:3])}, *methods]))


@torch.jit.export
def _lstm(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    results = self._on_tensor(input, None if hx is None else [hx[0], hx[1]])
    return results[0], (results[1], results[2])


@torch.jit.export
def _lstm_packed(
    self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
    results = self._on_packed(input, None if hx is None else [hx[0], hx[1]])
    return PackedSequence(results[0], input[1], input[2], input[3]), (results[1], results[2])


@torch.jit.export
def _other(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
    results = self._on_tensor(input, None if hx is None else [hx])
    return results[0], results[1]


@torch.jit.export
def _other_packed(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]:
    results = self._on_packed(input, None if hx is None else [hx])
    return PackedSequence(results[0], input[1], input[2], input[3]), results[1]


@torch.jit.export
def _on_tensor(self, x: Tensor, hx: list[Tensor] | None) -> list[Tensor]:
    is_single = x.dim() == 2
    axis = 0 if self.batch_first else 1
    if x.dim() not in (2, 3) or x.size(-1) != self.input_size:
        raise RuntimeError(f"input: expected 2 or 3 axes, the last of {self.input_size}, got {x.shape}")
    if is_single:
        x = x.unsqueeze(axis)
        hx = None if hx is None else [state.unsqueeze(1) for state in hx]
    rows = self.num_layers * (2 if self.bidirectional else 1)
    states = _start(self.mode, [rows, x.size(axis), self.hidden_size], self.proj_size, x, hx)
    weights = self._flat_weights
    options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
    if self.mode == "LSTM":
        results = list(torch.lstm(x, states, weights, *options, self.batch_first))
    elif self.mode == "GRU":
        results = list(torch.gru(x, states[0], weights, *options, self.batch_first))
    elif self.mode == "RNN_TANH":
        results = list(torch.rnn_tanh(x, states[0], weights, *options, self.batch_first))
    else:
        results = list(torch.rnn_relu(x, states[0], weights, *options, self.batch_first))
    if is_single:
        return [result.squeeze(1 if position else axis) for position, result in enumerate(results)]
    return results


@torch.jit.export
def _on_packed(self, input: PackedSequence, hx: list[Tensor] | None) -> list[Tensor]:
    x, sizes, order, back = input
    if x.dim() != 2 or x.size(-1) != self.input_size:
        raise RuntimeError(f"input: expected packed data of 2 axes, the last of {self.input_size}, got {x.shape}")
    rows = self.num_layers * (2 if self.bidirectional else 1)
    states = _start(self.mode, [rows, int(sizes[0]), self.hidden_size], self.proj_size, x, hx)
    if order is not None:
        states = [state.index_select(1, order) for state in states]
    weights = self._flat_weights
    options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
    if self.mode == "LSTM":
        results = list(torch.lstm(x, sizes, states, weights, *options))
    elif self.mode == "GRU":
        results = list(torch.gru(x, sizes, states[0], weights, *options))
    elif self.mode == "RNN_TANH":
        results = list(torch.rnn_tanh(x, sizes, states[0], weights, *options))
    else:
        results = list(torch.rnn_relu(x, sizes, states[0], weights, *options))
    if back is not None:
        return results[:1] + [state.index_select(1, back) for state in results[1:]]
    return results


def _start(mode: str, shape: list[int], projection: int, x: Tensor, hx: list[Tensor] | None) -> list[Tensor]:
    """The initial states, checked, as PyTorch's operators do not check them."""
    shapes = [[shape[0], shape[1], projection if projection else shape[2]], shape] if mode == "LSTM" else [shape]
    if hx is None:
        return [x.new_zeros(each) for each in shapes]
    for state, each in zip(hx, shapes):
        if state.size() != each:  # type: ignore[comparison-overlap]
            raise RuntimeError(f"hx: expected shape {each}, got {state.size()}")
    return hx
