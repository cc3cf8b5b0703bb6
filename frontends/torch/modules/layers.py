"""RNN, LSTM and GRU. They inherit everything but the call from ``torch.nn``'s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from torch import nn

from rnnl.frontends.torch.modules import scripts
from rnnl.frontends.torch.modules.calls import SequenceCall
from rnnl.frontends.torch.modules.floats import FloatModule
from rnnl.frontends.torch.modules.form import Form, form_of_layers


class _FloatLayers(FloatModule, SequenceCall, nn.RNNBase):
    _transient = (*FloatModule._transient, *scripts.ATTRIBUTES)

    def _form(self) -> Form:
        return form_of_layers(self)

    def _names(self) -> Sequence[str]:
        return self._flat_weights_names

    def _plain_parameters(self) -> Sequence[Any] | None:
        if self.dropout and self._dropout():
            return None
        try:
            return [*map(self._parameters.__getitem__, self._flat_weights_names)]
        except KeyError:
            return None

    def _dropout(self) -> float:
        return self.dropout if self.training and self.num_layers > 1 else 0

    def _stock_forward(self, input: Any, hx: Any) -> Any:
        return super(SequenceCall, self).forward(input, hx)

    def __prepare_scriptable__(self) -> Self:
        """This module, with methods that TorchScript can compile. Any other would replace it in the user's model."""
        if type(self).forward is _FloatLayers.forward:
            self._update_flat_weights()
            vars(self).update(scripts.overloads_of(self))
        return self


class RNN(_FloatLayers, nn.RNN):
    """``torch.nn.RNN`` on rnnl's kernels."""


class LSTM(_FloatLayers, nn.LSTM):
    """``torch.nn.LSTM`` on rnnl's kernels."""


class GRU(_FloatLayers, nn.GRU):
    """``torch.nn.GRU`` on rnnl's kernels."""
