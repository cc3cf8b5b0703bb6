"""Keras' loop on JAX, with rnnl's ``scan`` in the place of ``lax.scan``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from rnnl.frontends.jax.scanning import scan_layer
from rnnl.frontends.keras.own_cells.rebinding import Overlay, rebound


def loop(layer: Any, stock: Callable[..., Any], report: Callable[[str | None], None]) -> Callable[..., Any]:
    """What stands for ``stock``, the back end's ``rnn``, in one call of a layer."""

    def scan(f: Any, init: Any, xs: Any, reverse: bool) -> Any:
        if (device := jax.default_backend()) != "cpu":
            report(f"on a {device}")
            return jax.lax.scan(f, init, xs, reverse=reverse)
        try:
            results = scan_layer(f, init, xs, reverse=reverse, on_fallback=report)
        except Exception as error:  # of any kind: if the call itself is wrong, JAX will tell in its own words
            report(str(error))
        else:
            report(None)
            return results
        return jax.lax.scan(f, init, xs, reverse=reverse)

    return rebound(stock, lax=Overlay(jax.lax, scan=scan))
