"""Notices a step that draws random numbers. One record of such a step does not stand for all the steps of a loop."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from rnnl.cells.tracing.holders import globals_in

_STEP_METHODS = ("__call__", "call", "forward")
_GLOBAL_PYTHON: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_PYTHON_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__  # of its base class, which is in C
_TWISTER_BYTES = 625 * 4  # the words of a Mersenne Twister, and its position in them


def generator_states(step: Callable[..., Any]) -> object:
    """A value that is equal before and after a run of ``step`` unless something was drawn.

    It covers the global generators of ``random`` and ``np.random``, and those among the step's own closure, defaults,
    globals and attributes. Another thread that draws from one of those changes it too.
    """
    states = [_state_of_python(_GLOBAL_PYTHON)]
    if "numpy.random" in sys.modules:
        states.append(_state_of_bits(np.random.get_bit_generator()))  # type: ignore[attr-defined]
    return states + states_among(_held_by(step))


def states_among(values: Iterable[Any]) -> list[object]:
    """The state of each of these values that is a generator."""
    return [read_state(value) for value in values if (read_state := _state_reader(type(value)))]  # type: ignore[arg-type]


def _held_by(step: Any) -> list[Any]:
    """The values that a callable holds itself, or names in its code."""
    if type(step) is FunctionType:
        return _held_by_function(step)
    if isinstance(step, functools.partial):
        return [*step.args, *step.keywords.values(), *_held_by(step.func)]
    if isinstance(step, MethodType):
        return [step.__self__, *_attributes(step.__self__), *_held_by(step.__func__)]
    values = _attributes(step)
    for name in _STEP_METHODS:
        if isinstance(method := getattr(type(step), name, None), FunctionType):
            values += _held_by_function(method)
    return values


def _held_by_function(function: FunctionType) -> list[Any]:
    values = [*map(function.__globals__.get, globals_in(function.__code__)), *function.__dict__.values()]
    values += function.__defaults__ or ()
    if function.__kwdefaults__:
        values += function.__kwdefaults__.values()
    for cell in function.__closure__ or ():
        try:  # noqa: SIM105, as this runs at every call
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not bound yet
            pass
    return values


def _attributes(owner: Any) -> list[Any]:
    return [*getattr(owner, "__dict__", {}).values(), *vars(type(owner)).values()]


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


def _state_of_python(generator: random.Random) -> object:
    """It is read where it lies, as ``getstate`` takes ten times as long."""
    words = ctypes.string_at(id(generator) + object.__basicsize__, _PYTHON_BYTES)
    return words, getattr(generator, "gauss_next", None)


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
