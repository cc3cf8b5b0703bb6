"""RNNCell, LSTMCell and GRUCell. They inherit everything but the call from ``torch.nn``'s."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from rnnl.base.errors import integer
from rnnl.frontends.torch.modules.calls import CellCall
from rnnl.frontends.torch.modules.floats import FloatModule
from rnnl.frontends.torch.modules.form import Form, mode_of

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_fetch = operator.itemgetter(*_NAMES)


def _as_stock_forward(forward: Any) -> Any:
    """A copy of ``forward`` with another name, as ``torch.jit.script`` knows a method by that of its function."""
    copy = FunctionType(forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__)
    copy.__annotations__ = forward.__annotations__
    return copy


class _FloatCell(FloatModule, CellCall, nn.RNNCellBase):
    _mode: str

    def _form(self) -> Form:
        sizes = integer("input_size", self.input_size), integer("hidden_size", self.hidden_size)
        return Form(self._mode, *sizes, bias=len(self._names()) // 4, is_cell=1)

    def _names(self) -> Sequence[str]:
        """The names of the parameters. As in ``torch.nn``, the biases count if they exist, whatever ``bias`` says."""
        return [name for name in _NAMES if name not in self._parameters or self._parameters[name] is not None]

    def _plain_parameters(self) -> Sequence[Any] | None:
        try:
            parameters: Sequence[Any] = _fetch(self._parameters)
        except KeyError:
            return None
        return parameters[:2] if parameters[2] is None and parameters[3] is None else parameters

    def _must_fall_back(self, x: Tensor, tool: str | None) -> bool:
        return super()._must_fall_back(x, tool) or len(self._names()) == 3

    def _dropout(self) -> float:
        return 0

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._stock_forward(input, hx)  # type: ignore[no-any-return]
        else:  # which TorchScript does not compile
            return self._under_dynamo(input, hx) if is_dynamo_compiling() else self._eagerly(input, hx)  # type: ignore[no-any-return]


class RNNCell(_FloatCell, nn.RNNCell):
    """``torch.nn.RNNCell`` on rnnl's kernels."""

    __jit_unused_properties__ = ["frozen", "_mode"]  # noqa: RUF012
    _stock_forward = _as_stock_forward(nn.RNNCell.forward)

    @property
    def _mode(self) -> str:  # type: ignore[override]
        return mode_of(self.nonlinearity)


class GRUCell(_FloatCell, nn.GRUCell):
    """``torch.nn.GRUCell`` on rnnl's kernels."""

    _mode = "GRU"
    _stock_forward = _as_stock_forward(nn.GRUCell.forward)


class LSTMCell(_FloatCell, nn.LSTMCell):
    """``torch.nn.LSTMCell`` on rnnl's kernels."""

    _mode = "LSTM"
    _stock_forward = _as_stock_forward(nn.LSTMCell.forward)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._stock_forward(input, hx)  # type: ignore[no-any-return]
        else:
            return self._under_dynamo(input, hx) if is_dynamo_compiling() else self._eagerly(input, hx)  # type: ignore[no-any-return]
