"""``keras.layers.RNN`` with a cell of the user's. Keras' own ``inner_loop`` runs, on another loop of the back end."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import keras

from rnnl.frontends.keras.layers import described
from rnnl.frontends.keras.own_cells.rebinding import Overlay, rebound
from rnnl.frontends.shared.usage import count

_BACK_END = keras.backend.backend()
_loops = importlib.import_module(f"{__name__}.on_{_BACK_END}") if _BACK_END in ("jax", "torch") else None


def inner_loop(
    stock: Callable[..., Any], layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any
) -> Any:
    report = functools.partial(count, "keras", f"{described(layer)} of {type(layer.cell).__name__}")
    if reason := _objection(stock, layer):
        report(reason)
        return stock(layer, sequences, initial_state, mask, training)
    assert _loops
    module = sys.modules[f"keras.src.backend.{_BACK_END}.rnn"]
    loop = _loops.loop(layer, module.rnn, report)
    backend = stock.__globals__["backend"]
    ours = Overlay(backend, rnn=loop if callable(backend.rnn) else Overlay(backend.rnn, rnn=loop))  # by the release
    return rebound(stock, backend=ours)(layer, sequences, initial_state, mask, training)


def _objection(stock: Callable[..., Any], layer: Any) -> str | None:
    if not _loops:
        return "a cell of the user's runs on rnnl only under JAX and PyTorch"
    if "backend" not in stock.__globals__ or stock.__module__ != keras.layers.RNN.__module__:
        return "RNN.inner_loop has been replaced"
    if layer.unroll:
        return "unroll=True"
    return None if layer.compute_dtype == "float32" else f"it computes in {layer.compute_dtype}"
