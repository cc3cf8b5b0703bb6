"""Reach: all that a step can read besides its arguments, through attributes, closures, globals and containers.

While that stays the same, so does the step's trace. And the step may hold a weight in any of these places, not only in
``weights``, so tracing puts a traced array in each.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.tracing.arrays import Traced
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.tf._cells import SteppedCell

Path = tuple[Hashable, ...]
Slot = tuple[int, Hashable]  # the id of a container, and a key

# Their globals and classes are taken to be constant.
_LIBRARIES = {*sys.stdlib_module_names, *"rnnl numpy scipy ml_dtypes tensorflow keras tf_keras torch jax".split()}  # noqa: SIM905
_READ_BY_US = {"call", "weights", "state_size", "output_size", "__wrapped__"}
_READ_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict", "astuple"}
_NO_PART_OF_A_STEP = {"__init__", "__post_init__", "__repr__", "__getstate__", "__setstate__"}
_VALUES = (type(None), int, float, complex, str, bytes, range, slice, np.dtype)


class _Place(NamedTuple):
    path: Path
    value: Any
    slot: Slot | None = None
    put: Callable[[Any], object] | None = None  # None where nothing can be assigned


class Reach:
    """``facts`` describes it by value, but ``weights`` by shape and type alone.

    An attribute counts once some code that is reached has its name, so a step may live in an object that has much else.
    """

    def __init__(self, root: Any, weights: Sequence[Any]) -> None:
        self.facts: dict[Path, object] = {}
        self.arrays: list[Array] = []  # other than the weights
        self.opaque: list[object] = []  # known by their ids, which last as long as this list
        self._root, self._places = root, list[_Place]()
        self._weights = {id(weight): number for number, weight in reversed(list(enumerate(weights)))}
        self._seen: dict[int, Path] = {}
        self._names, self._unnamed = set(_READ_BY_US), defaultdict[str, list[_Place]](list)
        self._queue, self._attributes = deque([_Place((), root)]), list[_Place]()
        while self._queue:
            self._visit(self._queue.popleft())
            if not self._queue and self._names & _READ_ANY_ATTRIBUTE:
                self._queue += [place for place in self._attributes if place.path not in self.facts]
                self._attributes.clear()

    def changed_in(self, later: Reach) -> set[Path]:
        return {path for path in self.facts | later.facts if self.facts.get(path) != later.facts.get(path)}

    def without(self, ignored: Set[Path]) -> list[tuple[Path, object]]:
        """The facts, less those at or below these paths."""
        facts = self.facts.items()
        return [it for it in facts if not ignored or all(it[0][:end] not in ignored for end in range(len(it[0]) + 1))]

    @contextlib.contextmanager
    def with_weights(self, others: Sequence[Any], slots: Mapping[Slot, int]) -> Iterator[Any]:
        """The root, while each weight is replaced. ``slots`` tells apart the entries that hold one and the same."""

        def swapped(value: Any, slot: Slot | None = None) -> Any:
            if id(value) in self._weights:
                return others[slots[slot] if slot and slot in slots else self._weights[id(value)]]
            old, make = _frozen_parts(value)
            new = [swapped(part, (id(value), key)) for key, part in old.items()]
            return value if all(map(operator.is_, new, old.values())) else make(new)

        with contextlib.ExitStack() as undo:
            for _, value, slot, put in self._places:
                if put and (new := swapped(value, slot)) is not value:
                    undo.callback(put, value)
                    put(new)
            yield swapped(self._root)

    def _visit(self, place: _Place) -> None:
        path, value = place[:2]
        if path in self.facts:
            return
        self._places.append(place)
        if id(value) in self._weights:
            self.facts[path] = self._weights[id(value)], value.shape, value.dtype
        elif isinstance(value, _VALUES):
            self.facts[path] = type(value), repr(value)
        elif self._seen.setdefault(id(value), path) is not path:
            self.facts[path] = self._seen[id(value)]
        else:
            self.facts[path] = self._entered(path, value)

    def _entered(self, path: Path, value: Any) -> object:
        """The fact about the value itself. Its parts join the queue."""
        if isinstance(value, np.ndarray | np.generic):
            return self._contents(value)
        if isinstance(value, types.FunctionType):
            return self._function(path, value)
        if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, np.ndarray):
            return value.__name__, self._contents(value.__self__)
        if isinstance(value, types.ModuleType | type):
            if not _is_library(value.__name__ if isinstance(value, types.ModuleType) else value.__module__):
                self._add_attributes(path, value, vars(value), functools.partial(setattr, value))
                self._add(path, {"__bases__": value.__bases__} if isinstance(value, type) else {})
            return self._identity(value)
        if parts := _fixed_attributes(value):
            self._add(path, parts)
            return type(value), getattr(value, "__name__", None)
        return self._instance(path, value)

    def _function(self, path: Path, function: types.FunctionType) -> object:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._add((*path, name), {"cell_contents": cell.cell_contents}, functools.partial(setattr, cell))
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        self._add(path, defaults, functools.partial(setattr, function))
        self._add_attributes(path, function, vars(function), vars(function).__setitem__)
        if not _is_library((scope := function.__globals__).get("__name__")):
            names = _names_in(function.__code__)
            self._add((*path, "__globals__"), {name: scope[name] for name in names if name in scope}, scope.__setitem__)
            imported = [name for name in names if name in sys.modules and not _is_library(name)]
            self._add((*path, "__import__"), {name: sys.modules[name] for name in imported})
            self._names.update(names)
            self._queue += [place for name in names for place in self._unnamed.pop(name, ())]
        return function.__code__

    def _instance(self, path: Path, value: Any) -> object:
        kind = type(value)
        self._add(path, {"__class__": kind})
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._add_attributes(path, value, attributes, attributes.__setitem__)
        for base in kind.__mro__:
            if vars(base).get("__slots__"):
                members = [name for name, it in vars(base).items() if isinstance(it, types.MemberDescriptorType)]
                filled = {name: getattr(value, name) for name in members if hasattr(value, name)}
                self._add_attributes(path, value, filled, functools.partial(object.__setattr__, value))
        if isinstance(value, functools.partial):
            state = value.func, value.args, value.keywords, vars(value)
            rebind = value.__setstate__  # type: ignore[attr-defined]
            self._add(path, {"__setstate__": state[:3]}, lambda _, new: rebind((*new, state[3])))
            return kind
        if isinstance(value, Mapping | list | tuple | deque):
            put = value.__setitem__ if isinstance(value, MutableMapping | MutableSequence) else None
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                self._queue.append(_Place((*path, (key,)), item, (id(value), key), put and functools.partial(put, key)))
            return kind if isinstance(value, Mapping) else (kind, len(value))
        if isinstance(value, Set):
            return frozenset(value)
        if hasattr(kind, "__array__") and not isinstance(value, Traced):  # such as a framework's variable
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return self._contents(value)
        is_plain = kind is types.SimpleNamespace or isinstance(value, SteppedCell) or not _is_library(kind.__module__)
        return kind if is_plain and attributes is not None else self._identity(value)

    def _add(self, path: Path, parts: Mapping[str, Any], put: Callable[[str, Any], object] | None = None) -> None:
        for name, value in parts.items():
            self._queue.append(_Place((*path, name), value, None, put and functools.partial(put, name)))

    def _add_attributes(self, path: Path, owner: Any, parts: Mapping[str, Any], put: Callable[[str, Any], Any]) -> None:
        for name, value in parts.items():
            place, special = _Place((*path, name), value, None, functools.partial(put, name)), name.startswith("__")
            implicit = special and isinstance(value, types.FunctionType) and name not in _NO_PART_OF_A_STEP
            if implicit or name in self._names or isinstance(owner, SteppedCell):
                self._queue.append(place)
            else:
                self._unnamed[name].append(place)
                self._attributes += [] if special or isinstance(owner, types.ModuleType) else [place]

    def _contents(self, value: Any) -> object:
        self.arrays.append(array := np.asarray(value))
        return type(value), array.dtype, array.shape, array.tobytes()

    def _identity(self, value: object) -> object:
        self.opaque.append(value)
        return id(value)


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """With its strings, which may be names too."""
    inner = [name for it in code.co_consts if isinstance(it, types.CodeType) for name in _names_in(it)]
    return tuple(dict.fromkeys([*code.co_names, *(it for it in code.co_consts if isinstance(it, str)), *inner]))


def _fixed_attributes(value: Any) -> dict[str, Any]:
    """Of the things that only lead to a function."""
    for kind, names in (
        (types.MethodType, ("__func__", "__self__")),
        (types.BuiltinMethodType, ("__self__",)),
        (functools.cached_property, ("func",)),  # noqa: TID251
        (property, ("fget",)),
        ((staticmethod, classmethod), ("__func__",)),
    ):
        if isinstance(value, kind):
            return {name: getattr(value, name) for name in names}
    return {}


def _frozen_parts(value: Any) -> tuple[Mapping[Any, Any], Callable[[list[Any]], Any]]:
    """Those of a value that cannot be assigned to, and how to make one like it from others."""
    if isinstance(value, tuple):
        return dict(enumerate(value)), getattr(value, "_make", tuple)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return dict(value), lambda parts: dict(zip(value, parts))
    if isinstance(value, types.MethodType):
        return _fixed_attributes(value), lambda parts: types.MethodType(*parts)
    return {}, list
