"""The exceptions, and the checks of plain Python values that every floor needs."""

import math
import numbers
import operator
from typing import Any, TypeVar

T = TypeVar("T")


class Error(Exception):
    """The base of everything that rnnl raises."""


class InvalidArguments(Error, ValueError):
    """The request contradicts itself. Nothing was written."""


class Unimplemented(Error, NotImplementedError):
    """The request is well formed, but no kernel takes it."""


class TooLarge(Unimplemented):
    """A cell is past a limit on its size. The tracer adds the step's file."""


class OutOfMemory(InvalidArguments, MemoryError):
    """A buffer is too large to allocate."""


def mismatch(name: str, expected: object, got: object) -> InvalidArguments:
    return InvalidArguments(f"{name}: expected {expected}, got {got}")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise mismatch(name, f"an rnnl.{kind.__name__}", type(value).__name__)
    return value


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise mismatch(name, "an integer", repr(value)) from None
    if isinstance(value, bool) or not least <= number <= most:
        raise mismatch(name, f"an integer from {least} to {most}", repr(value))
    return number


def finite(name: str, value: Any) -> float:
    """``value`` as a float, if it is a real number that stays finite as an f32."""
    try:
        number = float(value) if isinstance(value, numbers.Real) else math.nan
    except OverflowError:
        number = math.inf
    if not abs(number) <= 3.4028235e38:
        raise mismatch(name, "a finite number", repr(value))
    return number
