"""Unpickles a checkpoint without importing or running anything that it names.

The unpickler never gives a pickle a real class or function. A name in ``builders`` becomes one of rnnl's own functions,
and any other name becomes a subclass of Placeholder, which only keeps what it is given.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

from rnnl.base.errors import Unimplemented

_LONGEST_NAME = 256
# The results of these functions are used as classes, for which pickle accepts nothing but a class.
_RETURNS_CLASS = re.compile(r"(builtins|__builtin__)\.getattr|dill\._dill\._(load|create)_type")


class Placeholder(dict[Any, Any]):
    """Stands for a pickled object. It holds the object's items, if that was a container, and its state."""

    name = ""  # of the class or function that would have made the object
    _state: Any = None

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        if self.name == "collections.OrderedDict":  # Python 2 passed the items as an argument
            self.update(*args)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Placeholder:
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __getstate__(self) -> Any:
        return self._state

    def extend(self, items: Iterable[Any]) -> None:
        self.update(enumerate(list(items), len(self)))

    def add(self, item: Any) -> None:
        """Drop a member of a set, which has no key by which a weight could be named."""


class InertLoader:
    """Loads the pickles of one file. ``placeholders`` has a class for each name in them that ``builders`` lacks."""

    def __init__(self, builders: Mapping[str, Callable[..., Any]], persistent_load: Callable[[Any], Any]) -> None:
        self._builders = builders
        self._persistent_load = persistent_load
        self.placeholders: dict[str, type[Placeholder]] = {}

    def load(self, file: IO[bytes]) -> Any:
        """The object of the next pickle in ``file``."""
        loader = self

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return loader._substitute(f"{module}.{name}"[:_LONGEST_NAME])

            def persistent_load(self, pid: Any) -> Any:
                return loader._persistent_load(pid)

        return Unpickler(io.BytesIO(_checked_pickle(file)), encoding="utf-8", errors="replace").load()

    def _substitute(self, name: str) -> Any:
        if name in self._builders:
            builder = self._builders[name]
            return lambda *args: builder(*args)  # a new function, as a pickle can set the attributes of what it gets
        if name not in self.placeholders:
            self.placeholders[name] = type("Placeholder", (Placeholder,), {"name": name})
        placeholder = self.placeholders[name]
        return (lambda *args: placeholder) if _RETURNS_CLASS.fullmatch(name) else placeholder


def _checked_pickle(file: IO[bytes]) -> bytes:
    """The bytes of the next pickle in ``file``, if it has none of the instructions that the unpickler cannot guard."""
    start = file.tell()
    for count, (instruction, argument, _) in enumerate(pickletools.genops(file)):
        if instruction.name.startswith("EXT"):  # it takes real objects from copyreg's cache, without find_class
            raise Unimplemented(f"pickle's instruction {instruction.name}")
        if instruction.name.endswith("PUT") and int(argument or 0) > count:  # the memo would grow to this size
            raise pickle.UnpicklingError("an index of the memo is out of range")
    size = file.tell() - start
    file.seek(start)
    return file.read(size)
