"""Knows when Keras is exporting a model, whose graph must then have only the back end's own operations."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import keras

_is_exporting = ContextVar("is_exporting", default=False)
is_exporting = _is_exporting.get


def methods() -> Iterator[tuple[type, str]]:
    """Those in which an export traces the model: ``Model.export``, and some of each class of archive."""
    yield keras.Model, "export"
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("keras.src.export.")]
    archives = {
        kind
        for module in modules
        for _, value in inspect.getmembers(module, lambda value: isinstance(value, type))
        if hasattr(value, "write_out")
        for kind in value.__mro__
    }
    for archive in archives:
        yield from ((archive, name) for name in ("add_endpoint", "write_out") if name in vars(archive))


def noted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def exporting(*args: Any, **kwargs: Any) -> Any:
        token = _is_exporting.set(True)
        try:
            return method(*args, **kwargs)
        finally:
            _is_exporting.reset(token)

    return exporting
