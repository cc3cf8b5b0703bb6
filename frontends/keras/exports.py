"""Knows when Keras is exporting a model, whose graph must then have only the back end's own operations."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

_exporters: list[int] = []  # threads


def is_exporting() -> bool:
    return bool(_exporters) and threading.get_ident() in _exporters  # torch.compile can read the first half


def wrappers() -> Iterator[tuple[tuple[type, str], Callable[[Any], Any]]]:
    """For each method in which an export traces the model, its class and its name, and then its wrapper."""
    yield (keras.Model, "export"), _noted
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("keras.src.export.")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    for archive in {base for kind in classes if hasattr(kind, "write_out") for base in kind.__mro__}:
        yield from (((archive, name), _noted) for name in ("add_endpoint", "write_out") if name in vars(archive))
        if "_get_concrete_fn" in vars(archive) and keras.backend.backend() == "tensorflow":
            yield (archive, "_get_concrete_fn"), _traced_afresh


def _noted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def exporting(*args: Any, **kwargs: Any) -> Any:
        _exporters.append(threading.get_ident())
        try:
            return method(*args, **kwargs)
        finally:
            _exporters.remove(threading.get_ident())

    return exporting


def _traced_afresh(method: Callable[..., Any]) -> Callable[..., Any]:
    """A ``tf.function`` may have a trace with rnnl in it. While TensorFlow saves, it uses no earlier trace."""
    saving = sys.modules["tensorflow.python.saved_model.save_context"]
    options = sys.modules["tensorflow"].saved_model.SaveOptions

    @functools.wraps(method)
    def as_if_saving(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if saving.in_save_context() else saving.save_context(options()):
            return method(*args, **kwargs)

    return as_if_saving
