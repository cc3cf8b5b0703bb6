"""Rows: a traced array that has a value for each row of the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnl.cells.graph import Term
from rnnl.cells.operations import Op
from rnnl.cells.tracing.arrays import Key, Traced
from rnnl.cells.tracing.strided import strided
from rnnl.cells.tracing.tracer import Tracer

Units = np.ndarray[Any, np.dtype[np.intp]]


@dataclass(eq=False)
class SharedValue:
    """What an array shares with its views, so that a change in place reaches them as it does in NumPy."""

    term: Term
    is_constant: bool = False  # a change would last into the next step


class Rows(Traced):
    def __init__(self, tracer: Tracer, storage: SharedValue, units: Units, row_axis: int, dtype: Any) -> None:
        """``units`` says where in the storage each element of a row is."""
        tracer.count()
        self.tracer = tracer
        self.storage = storage
        self.units = units
        self.dtype = np.dtype(dtype)
        self.dims = units.shape
        self.row_axis = self._axis = row_axis

    @classmethod
    def of(cls, tracer: Tracer, term: Term, dims: tuple[int, ...], row_axis: int, dtype: Any) -> Rows:
        width = math.prod(dims)
        tracer.check_width(width)
        if width not in tracer.ranges:
            tracer.ranges[width] = np.arange(width)
        return cls(tracer, SharedValue(term), tracer.ranges[width].reshape(dims), row_axis, dtype)

    def flat(self) -> Term:
        """A row's elements, in order."""
        return gathered(self.tracer, self.storage.term, self.units.ravel())

    def picked(self, key: Key) -> Rows:
        positions = [position for position, entry in enumerate(key) if entry is not None]
        own = positions[self._axis]
        if not isinstance(key[own], slice) or key[own] not in (slice(None), slice(0, None)):
            self.tracer.mixes_rows("indexing the batch's axis")
        for dim, position in zip(self.dims, positions):
            if isinstance(key[position], list):
                self.tracer.check_width(self.units.size // max(dim, 1) * len(key[position]))
        return self._view(self.units[key], sum(not isinstance(entry, int) for entry in key[:own]))

    def permuted(self, axes: Sequence[int]) -> Rows:
        return self._view(self.units.transpose(axes), list(axes).index(self._axis))

    def reshaped(self, dims: tuple[int, ...], row_axis: int | None) -> Rows:
        if row_axis is None or math.prod(dims[:row_axis]) != math.prod(self.dims[: self._axis]):
            self.tracer.mixes_rows(f"a reshape of {self.shape} that does not keep shape[0]")
        return self._view(self.units.reshape(dims), row_axis)

    def expanded(self, dims: tuple[int, ...]) -> Rows:
        self.tracer.check_width(math.prod(dims))
        return self._view(np.broadcast_to(self.units, dims), self._axis + len(dims) - self.ndim)

    def overwrite(self, values: Term) -> None:
        if self.storage.is_constant:
            self.tracer.refuse("changing a constant in place", "carry it in the state")
        old = self.storage.term
        sources = np.arange(old.width)
        sources[self.units.ravel()] = old.width + np.arange(values.width)
        self.storage.term = assembled(self.tracer, [old, values], sources)

    def _view(self, units: Units, row_axis: int) -> Rows:
        copied = not np.may_share_memory(units, self.units)
        storage = SharedValue(self.storage.term) if copied else self.storage
        return Rows(self.tracer, storage, units, row_axis, self.dtype)


def gathered(tracer: Tracer, term: Term, units: Units) -> Term:
    if len(units) > 2 and units[1] > units[0] + 1:
        spaced = range(units[0], units[-1] + 1, units[1] - units[0])
        if np.array_equal(units, spaced) and (found := strided(term, spaced)):
            return found
    return assembled(tracer, [term], units)


def assembled(tracer: Tracer, terms: Sequence[Term], units: Units) -> Term:
    """Units of the terms, counted as if those lay end to end, by runs that go up by one or stay."""
    builder = terms[0].builder
    ends = np.cumsum([term.width for term in terms])
    parts = []
    owners = np.searchsorted(ends, units, "right")
    moves = np.append(np.where(np.diff(owners) == 0, np.diff(units), -1), -1)
    # The first of several equal units begins a run, and does not end one.
    moves[:-1][(moves[:-1] == 1) & (moves[1:] == 0)] = -1
    changes = np.flatnonzero(np.diff(moves)) + 1
    start = 0
    while start < len(units):
        tracer.count()
        move, term = moves[start], terms[owners[start]]
        stop = changes[np.searchsorted(changes, start, "right")] + 1 if move in (0, 1) else start + 1
        first = int(units[start] - ends[owners[start]] + term.width)
        width = int(stop - start) if move else 1
        part = term if width == term.width else builder.add(Op.slice, [term], width, first)
        parts.append(part.widened(int(stop - start)))
        start = stop
    return concatenated(parts)


def concatenated(parts: Sequence[Term]) -> Term:
    return (
        parts[0] if len(parts) == 1 else parts[0].builder.add(Op.concatenate, parts, sum(part.width for part in parts))
    )
