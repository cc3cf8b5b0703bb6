"""``keras.layers.RNN`` with a cell of the user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def inner_loop(
    stock: Callable[..., Any], layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any
) -> Any:
    return stock(layer, sequences, initial_state, mask, training)
