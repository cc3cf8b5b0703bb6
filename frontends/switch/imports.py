"""Hooks into Python's imports: one that waits for a package, and one that keeps a program's files out of ours."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class ImportWatch:
    """A finder, which is in ``sys.meta_path`` from now until the package has been imported or ``cancel`` is called."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package = package
        self._action = action
        self._is_asking = False  # Python holds its import lock around every finder
        sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        _remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._package or self._is_asking:  # another finder may ask all the others too
            return None
        self._is_asking = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._is_asking = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._fire)  # type: ignore[assignment]
        return spec

    def _fire(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._action()


class _Loader:
    """Stands for a spec's loader until the package's first line runs."""

    def __init__(self, spec: ModuleSpec, afterwards: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._afterwards = afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._afterwards()


class StandardLibraryFirst:
    """A context in which this thread gets the standard library's modules, even if a program has files of their names.

    What rnnl imports in a program's stead would otherwise run its ``profile.py``. The program can still import that.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._borrowed: set[str] = set()

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        _remove(self)
        for name in list(sys.modules) if self._borrowed else ():  # there may be thousands
            if name.partition(".")[0] in self._borrowed:
                del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in sys.stdlib_module_names or threading.get_ident() != self._thread:
            return None
        standard, usual = PathFinder.find_spec(name, [os.path.dirname(os.__file__)]), PathFinder.find_spec(name)
        if not standard or not usual or standard.origin == usual.origin:
            return None
        self._borrowed.add(name)
        return standard


def _remove(finder: object) -> None:
    if finder in sys.meta_path:
        # A new list, as an import in another thread would skip a finder if the one that it walks got shorter.
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
