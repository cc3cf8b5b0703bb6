"""Snapshot: the arrays and real numbers that a user's step holds, for its hand-written pullback to read later."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments
from rnnl.cells.recording.holders import ABSENT, MAX_ITEMS, Holdings, Slot
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks
from rnnl.frontends.tf.support.arrays import is_float


class Snapshot:
    """Copies of the values that a step holds now, which ``restored`` puts back for a while."""

    def __init__(self, step: Any) -> None:
        holdings = Holdings(step)
        self._name = getattr(step, "__name__", type(step).__name__)
        self._slots = [slot for slot in holdings.slots if _holds_values(slot.value)]
        self._arrays = [(value, value.copy()) for value in holdings.values if _is_real_array(value)]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile the step holds the values of the snapshot. Nothing is written if it holds them still."""
        current = [(slot, slot.get()) for slot in self._slots]
        slots = [(slot, now) for slot, now in current if now is not slot.value and now is not ABSENT]
        edited = [(array, old) for array, old in self._arrays if not _are_equal(array, old)]
        if not slots and not edited:
            yield
        else:
            with forks.lock, self._put_back(slots, edited):
                yield
        # What a pullback writes, such as a sum of gradients, is its own.
        self._arrays = [
            (array, old if any(array is other for other, _ in edited) or _are_equal(array, old) else array.copy())
            for array, old in self._arrays
        ]

    @contextlib.contextmanager
    def _put_back(self, slots: list[tuple[Slot, Any]], edited: list[tuple[Array, Array]]) -> Iterator[None]:
        if not all(array.flags.writeable and array.shape == old.shape for array, old in edited):
            raise self._refusal("that cannot be given its earlier values")
        present = [array.copy() for array, _ in edited]
        try:
            for slot, _ in slots:
                slot.put(slot.value)
            for array, old in edited:
                array[...] = old
            yield
            is_written = any(slot.get() is not slot.value for slot, _ in slots)
            if is_written or not all(_are_equal(array, old) for array, old in edited):
                raise self._refusal("to which its pullback writes too")
        finally:
            for slot, now in slots:
                slot.put(now)
            for (array, _), values in zip(edited, present):
                array[...] = values

    def _refusal(self, why: str) -> InvalidArguments:
        return InvalidArguments(f"{self._name} holds a value that has changed since vjp, and {why}; call vjp again")


def _is_real_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and is_float(value.dtype)


def _holds_values(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return any(isinstance(part, np.ndarray | dict | list | tuple) for part in itertools.islice(parts, MAX_ITEMS))
    return isinstance(value, float | np.floating | np.ndarray)


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
