"""PyTorch's recurrent cells as plain operations, by its own decompositions, for what cannot look into a cell."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rnnl.frontends.torch.support.internals import gru_cell_data, lstm_cell, rnn_cell_data


def decomposed_cell(
    mode: str, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """After the mode, its arguments are those of ``torch.lstm_cell`` and its kin."""
    if mode == "LSTM":
        h, c = state
        return lstm_cell(functional.linear(x, w_ih, b_ih), h, c, w_hh, b_hh, None, 1)  # type: ignore[no-untyped-call]
    activation = torch.tanh if mode == "RNN_TANH" else torch.relu
    cell: Any = gru_cell_data if mode == "GRU" else rnn_cell_data(activation)  # type: ignore[no-untyped-call]
    return cell(x, state, w_ih, b_ih, w_hh, b_hh)
