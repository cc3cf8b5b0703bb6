"""Notices a step that draws random numbers or counts. One record of it may not stand for all the steps of a loop."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import dis
import enum
import functools
import io
import itertools
import math
import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from rnnl.cells.recording.holders import Holdings, globals_in, with_inner

# What cannot be compiled, and what to write instead.
UNSTEADY = (
    "a step that differs from call to call, as with a random draw, a counter or a flag that it sets,",
    "carry such values in the state, or make them outside and pass them in with x",
)

_RUNS_AFTER_A_DRAW = 4
_FEW = 16  # items or elements. More are taken for data
_DEPTH = 3
_PLAIN = frozenset((bool, int, float, str, type(None)))
_STEP_METHODS = ("__call__", "call", "forward")
_GLOBAL_PYTHON: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__  # of its base class, which is in C
_TWISTER_BYTES = 625 * 4  # the words of a Mersenne Twister, and its position in them


class Effects(enum.Flag):
    DREW = enum.auto()  # or another thread did
    COUNTED = enum.auto()  # it changed a number or a flag that it may read again


NO_EFFECTS = Effects(0)


class EffectGuard:
    """A snapshot of the global generators, and of what some owners hold in closures, defaults, globals and attributes.

    The owners are a step and its parts.
    """

    def __init__(self, owners: Sequence[Any], deeper: Sequence[Any] | None = None) -> None:
        """With ``deeper``, it also has the generators among those values, and looks into small containers."""
        self._owners = owners
        self._deeper = deeper
        self._namespaces: list[Mapping[Any, Any]] = []
        self._held: list[Any] = []
        for owner in owners:
            for namespace in _namespaces_of(owner):
                # A class's namespace copies itself several times as fast as ``dict`` would.
                copy = namespace.copy() if type(namespace) is MappingProxyType else dict(namespace)
                self._namespaces.append(copy)
                self._held += copy.values()
        self._contents = [] if deeper is None else [_contents(value, _DEPTH) for value in self._held]
        values = [*self._held, *deeper] if deeper else self._held
        self._generators = []  # each with the function that reads its state
        if _has_generators(frozenset(map(type, values))):
            self._generators = [(read, value) for value in values if (read := _state_reader(type(value)))]  # type: ignore[arg-type]
        self._states = _states_of(self._generators)

    def effects(self) -> Effects:
        """What has happened since the snapshot was taken."""
        if self._deeper is None and self._holds_the_same():
            return NO_EFFECTS if _states_of(self._generators) == self._states else Effects.DREW
        now = EffectGuard(self._owners, self._deeper)
        effects = NO_EFFECTS if now._states == self._states else Effects.DREW
        if now._values() != self._values() and not _are_only_added_to(self._changed_names(now), self._owners):
            effects |= Effects.COUNTED
        return effects

    def _holds_the_same(self) -> bool:
        """Whether the owners still hold the very same objects."""
        held: list[Any] = []
        for owner in self._owners:
            for namespace in _namespaces_of(owner):
                held += namespace.values()
        return len(held) == len(self._held) and all(map(operator.is_, held, self._held))

    def _values(self) -> list[object]:
        """What may be a counter or a flag."""
        return [value for value in self._held if type(value) in _PLAIN] if self._deeper is None else self._contents

    def _changed_names(self, now: EffectGuard) -> set[str]:
        old, new = self._by_name(), now._by_name()
        return {name for position, name in old | new if old.get((position, name)) != new.get((position, name))}

    def _by_name(self) -> dict[tuple[int, str], object]:
        held = [(position, *item) for position, namespace in enumerate(self._namespaces) for item in namespace.items()]
        if self._deeper is None:
            return {(position, name): value for position, name, value in held if type(value) in _PLAIN}
        return {(position, name): contents for (position, name, _), contents in zip(held, self._contents)}


def _contents(value: Any, depth: int) -> object:
    """What may be a counter in a value: its numbers, if they are few, or the position of an iterator."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.generic):
        return value if value == value else "NaN"
    if kind.__name__ in ("ndarray", "Tensor") and math.prod(value.shape) <= _FEW:
        with contextlib.suppress(RuntimeError, TypeError):  # which a tensor without data raises
            return repr(value.tolist())
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return repr(value) if kind is itertools.count else object()  # others do not tell, so they may have moved
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        value = getattr(value, "__dict__", None)
    if not depth or not isinstance(value, dict | list):
        return None
    items = list(value.values() if isinstance(value, dict) else value) if len(value) <= _FEW else []
    return len(value), [_contents(item, depth - 1) for item in items]


def recurring_effects(
    repeat: Callable[[], object], guard: Callable[[], EffectGuard], first: Effects, steps: int
) -> Effects:
    """The effects that a step has at every run. It runs the step as often as it takes to trust its first run.

    ``repeat`` raises if a run differs from the first, which had the effects ``first``.
    """

    def effects_of_a_run() -> Effects:
        before = guard()
        repeat()
        return before.effects()

    latest = effects_of_a_run()
    runs = 2
    if Effects.DREW in first | latest:  # one draw may be another thread's, or may have made the step's weights
        draws = [Effects.DREW in effects_of_a_run() for _ in range(_RUNS_AFTER_A_DRAW)]
        runs += len(draws)
        if 2 * sum(draws) >= len(draws):
            return Effects.DREW
    while Effects.COUNTED in latest and runs < steps:  # a counter may act at any step of the loop
        latest = effects_of_a_run()
        runs += 1
    return latest & Effects.COUNTED


def _are_only_added_to(names: set[str], owners: Sequence[Any]) -> bool:
    """Whether the owners' code reads these attributes or variables only to add to them, as in ``self.calls += 1``."""
    roots = [root for owner in owners if type(owner) is not dict for root in (owner, getattr(owner, "forward", None))]
    functions = [value for root in roots for value in Holdings(root).values if type(value) is FunctionType]
    uses = [_uses_in(function.__code__) for function in functions]
    return names <= set[str]().union(*(added for added, _ in uses)) and not any(names & read for _, read in uses)


@functools.lru_cache(maxsize=256)
def _uses_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes and outer variables that some code only adds to, and those that it reads in other ways."""
    added, read = set[str](), set[str]()
    for part in with_inner(code):
        read |= {constant for constant in part.co_consts if isinstance(constant, str)}  # as by getattr
        instructions = list(dis.get_instructions(part))
        for position, load in enumerate(instructions):
            if load.opname in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL"):
                (added if _only_adds(instructions[position + 1 : position + 7]) else read).add(load.argval)
    return added, read


def _only_adds(following: Sequence[dis.Instruction]) -> bool:
    """Whether the instructions after a load are ``+= 1``, ``[key] += 1`` or ``.append``."""
    if [instruction.opname for instruction in following[1:3]] == ["COPY", "COPY"]:
        following = following[4:]
    if len(following) < 2:
        return False
    return following[0].argval == "append" or (isinstance(following[0].argval, int) and following[1].argrepr == "+=")


def held_by(step: Any) -> list[Any]:
    """The values that a callable holds itself, or names in its code."""
    return [value for namespace in _namespaces_of(step) for value in namespace.values()]


def _namespaces_of(step: Any) -> list[Any]:
    """What a callable holds itself, or names in its code: dicts, and views of those of classes."""
    kind: Any = type(step)
    if (shared := _shared_by(kind)) is not None:
        namespaces = [getattr(step, "__dict__", {}), *shared[0]]
        for method in shared[1]:
            namespaces.append(_named_by(method))
        return namespaces
    if kind is FunctionType:
        return [_named_by(step)]
    if kind is dict:  # as of a module's buffers
        return [step]
    if kind is MethodType:
        return [{"self": step.__self__}, *_attributes(step.__self__), *_namespaces_of(step.__func__)]
    return [dict(enumerate(step.args)), step.keywords, *_namespaces_of(step.func)]


def _named_by(function: FunctionType) -> dict[Any, Any]:
    """The values of the globals that a function names, of its attributes, of its defaults and of its closure."""
    code, everything = function.__code__, function.__globals__
    values: dict[Any, Any] = {}
    for name in globals_in(code):
        values[name] = everything.get(name)
    values |= function.__dict__
    if function.__defaults__ or function.__kwdefaults__:
        values |= dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
    if function.__closure__ is None:
        return values
    for name, cell in zip(code.co_freevars, function.__closure__):
        try:  # noqa: SIM105, as this runs at every call
            values[name] = cell.cell_contents
        except ValueError:  # a variable that is not bound yet
            pass
    return values


def _attributes(owner: Any) -> list[Mapping[str, Any]]:
    own = getattr(owner, "__dict__", {})
    return [own] if _is_a_frameworks(type(owner)) else [own, vars(type(owner))]  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _shared_by(kind: Any) -> tuple[list[Any], list[FunctionType]] | None:
    """A class's own attributes, and its own methods that make a step. None for a callable of Python's, or a dict."""
    if kind in (FunctionType, MethodType, dict) or issubclass(kind, functools.partial):
        return None
    methods = [getattr(kind, name, None) for name in _STEP_METHODS]
    own = [method for method in methods if type(method) is FunctionType and not _is_a_frameworks(method)]
    return [] if _is_a_frameworks(kind) else [vars(kind)], own


@functools.lru_cache(maxsize=256)
def _is_a_frameworks(definition: type | FunctionType) -> bool:
    """Whether a class or a function is known to keep no generator and no counter outside its objects."""
    return str(definition.__module__).partition(".")[0] in ("torch", "rnnl")


@functools.lru_cache(maxsize=256)
def _has_generators(kinds: frozenset[type]) -> bool:
    return any(map(_state_reader, kinds))


@functools.lru_cache(maxsize=1024)
def _state_reader(kind: type) -> Callable[[Any], object] | None:
    """The function that gives the state of a generator of this type. None for any other type."""
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else _state_of_python
    for base in kind.__mro__:
        package = str(base.__module__).partition(".")[0]
        if reader := _READERS.get((package, base.__name__)):
            return reader
    return None


def _states_of(generators: Sequence[tuple[Callable[[Any], object], Any]]) -> list[object]:
    """The states of Python's and NumPy's global generators, and of these."""
    states: list[object] = [_GLOBAL_WORDS.raw, _GLOBAL_PYTHON.gauss_next]  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        words = _twister_words(bits)
        states.append(_state_of_bits(bits) if words is None else words.raw)
    for read_state, generator in generators:
        states.append(read_state(generator))
    return states


@functools.lru_cache(maxsize=1)
def _twister_words(bits: Any) -> ctypes.Array[ctypes.c_char] | None:
    """A view of the state of NumPy's global bit generator, if that is a Mersenne Twister, as it is by default."""
    is_twister = type(bits) is np.random.MT19937
    return (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address) if is_twister else None


def _words_of(generator: random.Random) -> ctypes.Array[ctypes.c_char]:
    """A view of a generator's state where it lies, as ``getstate`` takes ten times as long."""
    return (ctypes.c_char * _PYTHON_BYTES).from_address(id(generator) + object.__basicsize__)


_GLOBAL_WORDS = _words_of(_GLOBAL_PYTHON)


def _state_of_python(generator: random.Random) -> object:
    return _words_of(generator).raw, getattr(generator, "gauss_next", None)


def _state_of_bits(bits: Any) -> bytes:
    if type(bits) is np.random.MT19937:  # whose attribute ``state`` takes a hundred times as long
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
    return pickle.dumps(bits.state)


# By package and name, so that none has to be imported.
_READERS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("numpy", "BitGenerator"): _state_of_bits,
    ("numpy", "Generator"): lambda generator: _state_of_bits(generator.bit_generator),
    ("numpy", "RandomState"): lambda generator: pickle.dumps(generator.get_state(legacy=False)),
    ("torch", "Generator"): lambda generator: generator.get_state().numpy().tobytes(),
}
