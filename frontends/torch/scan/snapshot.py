"""Snapshot: all that a cell's forward can read, and a cheap test that none of it has changed."""

from __future__ import annotations

import dis
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial  # noqa: TID251
from itertools import chain
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "rnnl"}
_SEALED = ("logging", "threading", "rnnl")  # their objects change by themselves, and hold nothing of a cell's
_PLAIN = (type(None), bool, int, str, bytes, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LAYOUT = operator.attrgetter("shape", "dtype", "device", "requires_grad", "layout")
_ABSENT = object()


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


class Snapshot:
    """Of the cell's attributes at every depth, and of its classes with the globals and closures that their code names.

    Cells with equal signatures have the same trace, on the tensors at the same positions in ``tensors``.
    """

    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # which stay alive, so that no other gets the id of one
        self.identified: list[Any] = []  # those that the signature has by id
        self._positions: dict[int, int] = {}
        self._words: list[object] = []
        self._containers: list[tuple[Any, Any]] = []  # each with a copy
        self._views: list[Collection[Any]] = []
        self._probes: list[Callable[[], object]] = []
        self._bulky: list[Any] = []  # arrays and random generators
        self._code: list[Any] = []

        self._word(cell)
        walked = self._walk(0)
        self._own = len(self._containers)
        hooks = torch.nn.modules.module
        self._code += [table for name, table in vars(hooks).items() if name.startswith("_global_") and "hooks" in name]
        while self._code:
            self._open_code(self._code.pop())
            walked = self._walk(walked)

        self._members, self._sizes = self._present(), list(map(len, self._views))
        self._layouts, self._contents = list(map(_LAYOUT, self.tensors)), list(map(_content, self._bulky))
        self.signature = (*self._words, *self._layouts, *self._contents)

    def holds(self) -> bool:
        return (
            list(map(len, self._views)) == self._sizes
            and all(map(operator.is_, self._present(), self._members))
            and list(map(_LAYOUT, self.tensors)) == self._layouts
            and list(map(_content, self._bulky)) == self._contents
        )

    def undo(self) -> tuple[str, str] | None:
        """Put back what a tracing did to the cell, or left of its tensors elsewhere. Gives a place, and what it was."""
        changes: list[object] = []
        for position, (container, copy) in enumerate(self._containers):
            old, new = (it if isinstance(it, dict) else dict(enumerate(it)) for it in (copy, container))
            keys = [key for key in old | new if not _is_same(old.get(key, _ABSENT), new.get(key, _ABSENT))]
            if keys and (position < self._own or any(_holds_a_fake(new.get(key)) for key in keys)):
                changes += [key for key in keys if key not in _recomputed(old)]
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(copy)
        if changes:
            return self._place_of(changes[0]), repr(changes[0]) if isinstance(changes[0], str) else "a container"
        if list(map(_content, self._bulky)) != self._contents:
            return self._place_of(None), "an array, or the state of a random generator"
        if any(_holds_a_fake(probe()) for probe in self._probes) and not any(map(_holds_a_fake, self.tensors)):
            return self._place_of(None), "a variable outside the cell"
        return None

    def _place_of(self, name: object) -> str:
        for code in [it.__code__ for it in self.objects if isinstance(it, FunctionType) and it.__name__ != "__init__"]:
            for it in dis.get_instructions(code):
                if it.opname == "STORE_ATTR" and it.argval == name and it.positions:
                    return f"{code.co_filename}:{it.positions.lineno}"
        return place_of_forward(self.cell)

    def _present(self) -> list[object]:
        return [*chain.from_iterable(self._views), *map(operator.call, self._probes)]

    def _word(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self._words.append((type(value), value))
        elif isinstance(value, float | complex | np.generic):
            self._words.append(repr(value))  # which tells 0.0 from -0.0, and NaN from nothing
        else:
            if id(value) not in self._positions:
                self._positions[id(value)] = len(self.objects)
                self.objects.append(value)
            self._words.append(self._positions[id(value)])

    def _identify(self, value: Any) -> None:
        self.identified.append(value)
        self._words.append(id(value))

    def _walk(self, position: int) -> int:
        while position < len(self.objects):
            self._open(self.objects[position])
            position += 1
        return position

    def _view(self, *views: Collection[Any]) -> None:
        self._views += views
        for view in views:
            self._words.append(len(view))
            for member in view:
                self._word(member)

    def _probe(self, read: Callable[..., object], *args: object) -> None:
        self._probes.append(partial(read, *args))
        self._word(read(*args))

    def _open(self, value: Any) -> None:
        kind = type(value)
        if nn.parameter.is_lazy(value):  # which has no shape, and changes its class when it gets one
            return self._probe(type, value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            for name in () if _holds_a_fake(value) else [it for it in vars(value) if not it.startswith("_")]:
                self._probe(vars(value).get, name)  # the private ones are PyTorch's
            return self._words.append(kind)
        if isinstance(value, (np.ndarray, *_GENERATORS)):
            return self._bulky.append(value)
        if isinstance(value, type | FunctionType | ModuleType):
            self._code.append(value)
            return self._words.append(value)
        self._word(kind)
        if isinstance(value, dict | MappingProxyType):
            self._view(value.keys(), value.values())
        elif isinstance(value, tuple | list | set | frozenset | deque):
            self._view(value)
        elif isinstance(value, MethodType | partial | property | staticmethod | classmethod | cached_property):
            for name in ("__func__", "__self__", "func", "args", "keywords", "fget"):
                self._word(getattr(value, name, None))
        elif kind.__module__.partition(".")[0] in _SEALED and not isinstance(value, nn.Module):
            return self._identify(value)
        elif not hasattr(value, "__dict__"):
            self._identify(value)
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
        if hasattr(value, "__dict__") and kind not in (MethodType, OrderedDict):
            self._probes.append(partial(type, value))
            self._probe(vars, value)
        for base in kind.__mro__ if not is_library(kind.__module__) else ():
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    self._probe(getattr, value, name, _ABSENT)

    def _open_code(self, value: Any) -> None:
        if isinstance(value, dict):
            self._word(value)
        elif isinstance(value, type) and not is_library(value.__module__):
            self._views += [vars(value).values()]
            for name, member in [*vars(value).items(), *(("", base) for base in value.__bases__)]:
                if not name.startswith("__") or (isinstance(member, FunctionType) and name != "__init__"):
                    self._word(name)
                    self._word(member)
        elif isinstance(value, FunctionType):
            if "__wrapped__" in vars(value):
                self._word(vars(value)["__wrapped__"])
            if is_library(value.__globals__.get("__name__")):
                return
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._probe(getattr, value, name)
            for cell in value.__closure__ or ():
                self._probe(_cell_contents, cell)
            uses = list(_names_used(value.__code__))
            self._open_namespace(value.__globals__, [name for name, is_global in uses if is_global], uses, set())

    def _open_namespace(
        self, space: dict[str, Any], names: list[str], uses: list[tuple[str, bool]], seen: set[int]
    ) -> None:
        """Of a module, only what the code names is looked at, as in ``config.scale``."""
        for name in dict.fromkeys(names):
            if name in space:
                self._probe(space.get, name)
                found = space[name]
                if isinstance(found, ModuleType) and not is_library(found.__name__) and id(found) not in seen:
                    self._open_namespace(vars(found), [name for name, _ in uses], uses, seen | {id(found)})


def place_of_forward(cell: nn.Module) -> str:
    code = getattr(cell.forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(cell).__name__


def _names_used(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a global."""
    for it in dis.get_instructions(code):
        if it.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            yield it.argval, it.opname.endswith("GLOBAL")
        elif isinstance(it.argval, CodeType):
            yield from _names_used(it.argval)


def _cell_contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _content(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state())


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (*_PLAIN, float) and old == new)


def _holds_a_fake(value: object) -> bool:
    return any(isinstance(it, torch._subclasses.FakeTensor) for it in torch.utils._pytree.tree_leaves(value))


def _recomputed(attributes: Mapping[Any, Any]) -> list[str]:
    """Weight norm and pruning set an attribute before each call, from parameters alone."""
    hooks = attributes.get("_forward_pre_hooks", {}).values()
    return [it.name for it in hooks if isinstance(it, WeightNorm)] + [
        it._tensor_name for it in hooks if isinstance(it, BasePruningMethod)
    ]
