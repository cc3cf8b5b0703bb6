"""Which frameworks are enabled."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial

from rnnl.base.errors import mismatch
from rnnl.engines.system import forks
from rnnl.frontends.switch.imports import ImportWatch, StandardLibraryFirst

# By a framework's package, the module whose ``switch_on()`` enables it and returns the function that undoes that.
_FRAMEWORKS = {
    "torch": "rnnl.frontends.torch.enabling",
    "keras": "rnnl.frontends.keras.enabling",
    "onnxruntime": "rnnl.frontends.onnx.enabling",
}

_enabled: dict[str, ImportWatch | None] = {}  # with the watch, for one that had yet to be imported
_undo: dict[str, Callable[[], None]] = {}  # for those of them that are in effect


class _Enabled(AbstractContextManager[None]):
    def __init__(self, earlier: Collection[str]) -> None:
        self._earlier = earlier

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _turn_off([name for name in _FRAMEWORKS if name not in self._earlier])
        _turn_on(self._earlier)


def enable(*frameworks: str) -> AbstractContextManager[None]:
    """Run the recurrent layers of these frameworks, or of all that rnnl knows, on rnnl, in all threads.

    It imports none of them, but takes effect when one is imported. After a ``with`` block, all is as it was before.
    """
    names, earlier = _checked(frameworks), tuple(_enabled)
    _turn_on(names)
    return _Enabled(earlier)


def disable(*frameworks: str) -> None:
    """Undo ``enable`` for these frameworks, or for all."""
    _turn_off(_checked(frameworks))


def _checked(frameworks: tuple[str, ...]) -> Collection[str]:
    for name in frameworks:
        if not isinstance(name, str) or name not in _FRAMEWORKS:
            raise mismatch("frameworks", f"any of {', '.join(map(repr, _FRAMEWORKS))}", repr(name))
    return frameworks or _FRAMEWORKS.keys()


def _turn_on(names: Collection[str]) -> None:
    for name in names:
        with forks.lock:
            is_new, is_imported = name not in _enabled, sys.modules.get(name) is not None
            if is_new:
                _enabled[name] = None if is_imported else ImportWatch(name, partial(_attach, name))
        if is_new and is_imported:
            _attach(name)


def _attach(name: str) -> None:
    try:
        with StandardLibraryFirst():
            adapter = importlib.import_module(_FRAMEWORKS[name])  # outside the lock, as it may wait for another thread
    except Exception as error:  # the program's own import of the framework must not fail
        warnings.warn(f"rnnl leaves {name} as it is: {error}", stacklevel=2)
        return
    with forks.lock:
        if name in _enabled and name not in _undo:
            _undo[name] = adapter.switch_on()


def _turn_off(names: Collection[str]) -> None:
    with forks.lock:
        for name in names:
            if watch := _enabled.pop(name, None):
                watch.cancel()
            if undo := _undo.pop(name, None):
                undo()
