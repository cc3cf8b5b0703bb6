"""The four modes that cuDNN and PyTorch share, as built-in cells that read their weights in the order they have."""

from typing import Any, NamedTuple


class Mode(NamedTuple):
    cell: str
    gates: int
    options: tuple[tuple[str, Any], ...] = ()  # keywords of the descriptor


MODES = {  # by PyTorch's names; cuDNN's are the same in lower case
    "RNN_RELU": Mode("vanilla_rnn", 1, (("activation", "relu"),)),
    "RNN_TANH": Mode("vanilla_rnn", 1),
    "LSTM": Mode("lstm", 4),
    "GRU": Mode("lbr_gru", 3, (("reset_gate_first", True),)),
}
