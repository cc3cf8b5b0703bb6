"""The state of a Model: as the caller holds it, and as a flat list of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import empty, ndarray

from rnnl.base.errors import mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.model.layer import STATES, Layer
from rnnl.frontends.shared.arguments import real_array


class _StateArray(NamedTuple):
    """One h or c in the flat list."""

    name: str
    rows: range  # of the model's L·D
    channels: int
    dtype: np.dtype[Any]


class StateLayout:
    """Converts between a Model's state as the caller holds it and a flat list of arrays.

    The caller has one h, or (h, c), for all layers, as in PyTorch; or a list with one for each, if their widths differ.
    """

    def __init__(self, layers: Sequence[Layer], dtype: np.dtype[Any]) -> None:
        self._listed = len({layer.state_sizes for layer in layers}) > 1
        self._parts: list[_StateArray] = []
        self._counts: list[int] = []  # the arrays of each entry
        self._stored: list[tuple[int, slice, Array]] = []  # the part, its rows, and their default
        row = 0
        for position, group in enumerate([[layer] for layer in layers] if self._listed else [layers]):
            rows = range(row, row + sum(layer.directions for layer in group))
            for layer in group:
                span = slice(row - rows.start, row - rows.start + layer.directions)
                for tensor, values in layer.initial.items():
                    self._stored.append((len(self._parts) + STATES.index(tensor), span, values))
                row += layer.directions
            name = f"state[{position}]" if self._listed else "state"
            sizes = group[0].state_sizes
            names = [name] if len(sizes) == 1 else [f"{name}'s h", f"{name}'s c"]
            self._parts += map(_StateArray, names, (rows, rows), sizes, (dtype, np.dtype(np.float32)))
            self._counts.append(len(sizes))
        self._shapes = [(len(part.rows), part.channels, part.dtype) for part in self._parts]

    def allocate(self, batch: int) -> list[Array]:
        return [np.empty((rows, batch, channels), dtype) for rows, channels, dtype in self._shapes]

    def fields(self) -> list[tuple[str, int, int, bool]]:
        """For each flat array, a name for C, its rows and its channels, and whether it is an h."""
        entries = [(entry, letter) for entry, count in enumerate(self._counts) for letter in "hc"[:count]]
        return [
            (f"{letter}_{entry}" if self._listed else letter, rows, channels, letter == "h")
            for (entry, letter), (rows, channels, _) in zip(entries, self._shapes)
        ]

    def stored(self) -> dict[int, Array]:
        """The flat arrays that do not start from zeros, by their numbers."""
        arrays = self.allocate(max([values.shape[1] for *_, values in self._stored], default=1))
        self._start(arrays)
        return {position: arrays[position] for position, *_ in self._stored}

    def find(self, row: int) -> tuple[int, int]:
        """The number of the array of h that has this row of the model's L·D, and the row's index in it."""
        return next((number, row - part.rows.start) for number, part in enumerate(self._parts) if row in part.rows)

    def before_and_after(self, state: Any, batch: int) -> tuple[Sequence[Array], Sequence[Array]]:
        """The arrays of the initial state, and new arrays for the final one.

        A state like one that a call returns is read in place. Any other is copied into the new arrays, which then serve
        as both.
        """
        given = state if type(state) is tuple and len(self._shapes) > 1 else (state,)
        final = []
        if len(given) == len(self._shapes) and not self._listed:
            for theirs, (rows, channels, dtype) in zip(given, self._shapes):
                shape = rows, batch, channels
                if not (
                    type(theirs) is ndarray
                    and theirs.dtype is dtype
                    and theirs.shape == shape
                    and theirs.flags.c_contiguous
                ):
                    break
                final.append(empty(shape, dtype))
            else:
                return given, final
        final = self.allocate(batch)
        self.fill(final, state)
        return final, final

    def rows(self, arrays: Sequence[Array], rows: range) -> list[Array]:
        """Views of h and of c for these rows of the model's L·D, which must lie in one array."""
        return [
            array[rows.start - part.rows.start :][: len(rows)]
            for part, array in zip(self._parts, arrays)
            if rows.start in part.rows
        ]

    def fill(self, arrays: Sequence[Array], state: Any) -> None:
        """Copy the caller's state into ``arrays``. None stands for the stored initial state, or zeros."""
        if state is None:
            return self._start(arrays)
        if not self._listed:
            given = (state,) if len(arrays) == 1 else _entries("state", state, 2, "the pair (h, c)")
        else:
            given = ()
            for count, entry in zip(self._counts, _entries("state", state, len(self._counts), "one for each layer")):
                given += (entry,) if count == 1 else _entries("state", entry, 2, "a pair (h, c) for an LSTM layer")
        for part, array, values in zip(self._parts, arrays, given):
            values = real_array(part.name, values)
            if values.shape != array.shape:
                raise mismatch(part.name, f"shape (L·D, N, channels) = {array.shape}", values.shape)
            array[...] = values

    def nested(self, arrays: Sequence[Array]) -> Any:
        """The flat arrays as the caller holds them."""
        if not self._listed:
            return arrays[0] if len(arrays) == 1 else tuple(arrays)
        rest = iter(arrays)
        return [next(rest) if count == 1 else (next(rest), next(rest)) for count in self._counts]

    def _start(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            array.fill(0)
        for position, rows, values in self._stored:
            batch = arrays[position].shape[1]
            if values.shape[1] not in (1, batch):
                raise mismatch(
                    "x", f"N = {values.shape[1]}, as in the stored initial state, or a state", f"N = {batch}"
                )
            arrays[position][rows] = values


def _entries(name: str, value: Any, count: int, expected: str) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)):
        raise mismatch(name, expected, type(value).__name__)
    if len(value) != count:
        raise mismatch(name, expected, f"{len(value)} entries")
    return tuple(value)
