"""What ``rnnl.enable`` does to Keras: it replaces ``inner_loop``, and the layers keep their classes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.layers import GRU, LSTM, RNN
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.layers.rnn.conv_lstm import ConvLSTM

from rnnl.frontends.keras import back_ends, exports, layers, own_cells

_back_end = back_ends.load(keras.backend.backend())
_attempt = _back_end.guarded(functools.partial(layers.attempt, _back_end), layers.described)


def _of_a_built_in(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def inner_loop(self: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        # In a symbolic scope, Keras only wants the shapes.
        results = None if in_symbolic_scope() else _attempt(self, sequences, initial_state, mask, training)
        return stock(self, sequences, initial_state, mask, training) if results is None else results

    return inner_loop


def _of_any_cell(stock: Callable[..., Any]) -> Callable[..., Any]:
    of_a_built_in = _of_a_built_in(stock)

    @functools.wraps(stock)
    def inner_loop(self: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        if isinstance(self, LSTM | GRU) or in_symbolic_scope():  # their own inner_loop has declined, and said why
            return stock(self, sequences, initial_state, mask, training)
        if layers.unlike_a_built_in(self.cell) and not isinstance(self, ConvLSTM) and not exports.is_exporting():
            return own_cells.inner_loop(stock, self, sequences, initial_state, mask, training)
        return of_a_built_in(self, sequences, initial_state, mask, training)

    return inner_loop


_WRAPPERS: dict[tuple[type, str], Callable[[Any], Any]] = {
    (RNN, "inner_loop"): _of_any_cell,
    (LSTM, "inner_loop"): _of_a_built_in,
    (GRU, "inner_loop"): _of_a_built_in,
    **dict(exports.wrappers()),
}


@functools.lru_cache(maxsize=64)  # a program may switch at every step
def _wrapped(place: tuple[type, str], method: Any) -> Any:
    return _WRAPPERS[place](method)


def switch_on() -> Callable[[], None]:
    earlier = {(owner, name): vars(owner)[name] for owner, name in _WRAPPERS}
    _put({place: _wrapped(place, method) for place, method in earlier.items()})
    return functools.partial(_put, earlier)


def _put(methods: dict[tuple[type, str], Any]) -> None:
    for (owner, name), method in methods.items():
        setattr(owner, name, method)
