"""Keras' three cells as rnnl's, for ``from_keras`` and for ``enable``. Keras itself is never imported.

Their gates are in rnnl's order, and their matrices are (inputs, gates, units) as they lie.
"""

from __future__ import annotations

import sys
from typing import Any

from rnnl.cells import builtin
from rnnl.cells.kinds import CellKind
from rnnl.frontends.importers.keras.parts import is_keras, is_of_keras_2, lineage

CELLS = {"SimpleRNNCell": "vanilla_rnn", "LSTMCell": "lstm", "GRUCell": "gru"}
_ACTIVATIONS = {"tanh": "tanh", "sigmoid": "logistic", "relu": "relu", "linear": "identity"}
KNOWN_ACTIVATIONS = ", ".join([*_ACTIVATIONS, "hard_sigmoid"])


def kind_of(cell: Any) -> str | None:
    """The built-in cell that a cell's class is, or derives from."""
    kind = next((CELLS[name] for name in lineage(cell) if name in CELLS), None)
    return "lbr_gru" if kind == "gru" and cell.reset_after else kind


def gates_of(kind: str) -> int:
    return builtin.CELLS[CellKind(kind)].gates


def weight_names(use_bias: bool) -> tuple[str, ...]:
    return ("kernel", "recurrent_kernel", "bias") if use_bias else ("kernel", "recurrent_kernel")


def weight_shapes(kind: str, inputs: int, units: int) -> list[tuple[int, ...]]:
    """In the order of ``weight_names``. A bias of two rows has that of the input product, then the recurrent one's."""
    width = gates_of(kind) * units
    return [(inputs, width), (units, width), (2, width) if kind == "lbr_gru" else (width,)]


def activation_arguments(kind: str) -> dict[str, str]:
    """By each of rnnl's options, the cell's attribute."""
    return {"activation": "activation"} | ({} if kind == "vanilla_rnn" else {"gate_activation": "recurrent_activation"})


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def has_own_name(function: Any) -> bool:
    """Whether a function is the one that its module has by its name. A wrapper may have borrowed both."""
    return function is getattr(sys.modules.get(getattr(function, "__module__", "")), name_of(function), None)


def activation_named_as(function: Any) -> str | None:
    """rnnl's activation for the function of Keras' that has this one's name."""
    if not is_keras(function):
        return None
    if name_of(function) == "hard_sigmoid":  # Keras 3 changed its slope
        return "hard_sigmoid" if is_of_keras_2(function) else "hard_sigmoid6"
    return _ACTIVATIONS.get(name_of(function))
