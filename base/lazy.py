"""A property that is worked out once. ``functools.cached_property`` takes a lock in 3.11, which a fork can strand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """A cached property. Threads that ask at once may each compute the value, but all get the same object."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self.__doc__ = make.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        known: dict[str, T] = vars(instance)
        return known.setdefault(self._make.__name__, self._make(instance))
