"""Holdings: the variables, attributes and items that a step's code names, and what those hold in turn.

No result of a forward pass rests on this search, which may miss something. It serves gradients: NumPy shows nobody
what is done with a plain array, so a weight must be found where the step holds it.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.tracing.tracer import is_in_library

MAX_ITEMS = 1024  # a longer container is taken for data
_MAX_VALUES = 10_000
_CALLED_BY_US = ("__call__", "call", "vjp", "weights", "cell", "_cells", "_function", "_step", "__wrapped__")
_READ_ANY_ATTRIBUTE = frozenset(("getattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict", "astuple"))
_IMPLICIT = ("__getattr__", "__getitem__", "__iter__", "__init__", "__post_init__")  # which no caller names
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, np.ndarray, np.ufunc))
_NEVER_FOLLOWED = ("rnnl", "keras", "torch")  # they only wrap a step, and to search them would take seconds
ABSENT = object()


class Slot(NamedTuple):
    """A place that can be assigned to, and what it held when it was found."""

    holder: Any
    key: Any
    value: Any

    def get(self) -> Any:
        """What the place holds now, or ``ABSENT``."""
        try:
            if isinstance(self.holder, dict | list | deque):
                return self.holder[self.key]
            return getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):
            return ABSENT

    def put(self, value: Any) -> None:
        if isinstance(self.holder, dict | list | deque):
            self.holder[self.key] = value
        elif isinstance(self.holder, functools.partial):
            call = self.holder
            call.__setstate__((call.func, value, call.keywords, vars(call)))  # type: ignore[attr-defined]
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)  # past a frozen dataclass's own


class Holdings:
    """What a step holds. ``values`` has each thing that was found once, and ``slots`` every place that holds one."""

    def __init__(self, step: Any) -> None:
        self.values: list[Any] = []
        self.slots: list[Slot] = []
        self._names = set(_CALLED_BY_US)
        self._unnamed = defaultdict[str, list[Slot]](list)  # attributes that no code found so far names
        self._waiting = deque([step])
        self._package = _package_of(getattr(step, "__module__", None))
        seen = set()
        while self._waiting and len(self.values) < _MAX_VALUES:
            value = self._waiting.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                self.values.append(value)
                if type(value) not in _ATOMS:
                    self._enter(value)
            if not self._waiting and not self._names.isdisjoint(_READ_ANY_ATTRIBUTE):
                self._name([name for name in self._unnamed if not name.startswith("__")])

    def _enter(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._enter_function(value)
        elif issubclass(kind, dict | list | deque | tuple):
            self._enter_container(value)
        elif kind is types.MethodType:
            self._waiting += (value.__self__, value.__func__)
        elif kind is types.MappingProxyType:
            self._waiting += gc.get_referents(value)
        elif kind is weakref.ref:
            self._waiting.append(value())
        elif kind is property:
            self._waiting.append(value.fget)
        elif kind in (staticmethod, classmethod):
            self._waiting.append(value.__func__)
        elif issubclass(kind, types.ModuleType):
            if self._is_users(value.__name__):
                self._add_attributes(vars(value), vars(value))
        elif issubclass(kind, type):
            self._enter_class(value, _IMPLICIT)
        elif not issubclass(kind, np.ndarray | np.generic):
            self._enter_object(value)

    def _enter_function(self, function: types.FunctionType) -> None:
        self._add_attributes(vars(function), vars(function))
        for cell in function.__closure__ or ():
            self._add(Slot(cell, "cell_contents", Slot(cell, "cell_contents", None).get()))
        if not self._is_users(function.__globals__.get("__name__")):
            return
        for name in globals_in(function.__code__):
            if name in function.__globals__:
                self._add(Slot(function.__globals__, name, function.__globals__[name]))
        self._add(Slot(function, "__defaults__", function.__defaults__))
        self._waiting.append(function.__kwdefaults__)
        self._name(_names_in(function.__code__))

    def _enter_container(self, container: Any) -> None:
        if len(container) > MAX_ITEMS:
            return
        if isinstance(container, tuple):
            self._waiting += container
            return
        for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
            self._add(Slot(container, key, item))

    def _enter_class(self, kind: type, implicit: tuple[str, ...]) -> None:
        for base in kind.__mro__:
            if self._is_users(base.__module__):
                self._add_attributes(base, vars(base))
                self._waiting += map(vars(base).get, implicit)

    def _enter_object(self, value: Any) -> None:
        if issubclass(type(value), functools.partial):
            self._waiting += (value.func, value.keywords)
            self._add(Slot(value, "args", value.args))
        attributes = {}
        with contextlib.suppress(Exception):  # which a proxy, or an object that makes up its attributes, may raise
            attributes = vars(value)
        if issubclass(type(value), Mapping | Sequence):  # whose methods, if a library's, name nothing for us
            self._enter_container(attributes)
        else:
            self._add_attributes(attributes, attributes)
        for name in _slot_names(type(value)):  # type: ignore[arg-type]
            self._add_attributes(value, {name: Slot(value, name, None).get()})
        self._enter_class(type(value), _IMPLICIT[:-2])  # its constructor has run already

    def _add_attributes(self, holder: Any, attributes: Mapping[str, Any]) -> None:
        for name, value in list(attributes.items()):
            if name in self._names:
                self._add(Slot(holder, name, value))
            else:
                self._unnamed[str(name)].append(Slot(holder, name, value))

    def _add(self, slot: Slot) -> None:
        self.slots.append(slot)
        self._waiting.append(slot.value)

    def _name(self, names: Iterable[str]) -> None:
        self._names.update(names)
        for name in names:
            for slot in self._unnamed.pop(name, ()):
                self._add(slot)

    def _is_users(self, module: Any) -> bool:
        """Whether a module's code is followed. That of libraries is not, unless the step is part of one."""
        package = _package_of(module)
        return package not in _NEVER_FOLLOWED and (package == self._package or not _is_library(package))


@functools.lru_cache(maxsize=256)
def globals_in(code: types.CodeType) -> frozenset[str]:
    """The names of the globals that some code reads."""
    instructions = (instruction for part in with_inner(code) for instruction in dis.get_instructions(part))
    return frozenset(instruction.argval for instruction in instructions if instruction.opname == "LOAD_GLOBAL")


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for part in with_inner(code) for name in part.co_names)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _is_library(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None)
    return is_in_library(path) if path else package in sys.builtin_module_names


@functools.lru_cache(maxsize=256)
def _slot_names(kind: type) -> tuple[str, ...]:
    def names() -> Iterator[str]:
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                yield from (name for name, member in vars(base).items() if type(member) is types.MemberDescriptorType)

    return tuple(names())
