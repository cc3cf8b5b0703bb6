"""Rows: a traced array that has a value for each row of the batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnnl.cells.compiler.unrolling import assembled
from rnnl.cells.graph import Term
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern, Units
from rnnl.cells.tracing.arrays import Key, Traced
from rnnl.cells.tracing.layouts import DOUBT, Merge, merges_axes
from rnnl.cells.tracing.strided import strided
from rnnl.cells.tracing.tracer import Tracer


@dataclass(eq=False)
class SharedValue:
    """What an array shares with its views, so that a change in place reaches them as it does in NumPy."""

    term: Term
    is_constant: bool = False  # a change would last into the next step
    merges: list[Merge] = field(default_factory=list)  # all those of its views, and of their copies


class Rows(Traced):
    merges: tuple[Merge, ...] = ()  # those on the way from the storage to this array

    def __init__(
        self, tracer: Tracer, storage: SharedValue, units: Units, row_axis: int, dtype: Any, memory: Units | None = None
    ) -> None:
        """``units`` says where in the storage each element of a row is.

        ``memory`` says where NumPy would have it, if that differs. It decides whether a reshape is a view or a copy.
        """
        tracer.count()
        self.tracer = tracer
        self.storage = storage
        self.units = units
        self._memory = units if memory is None else memory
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

    def put_back(self, order: Sequence[int]) -> Rows:
        """A new array that was computed with its axes in this order, with those back in their places."""
        back = np.argsort(order).tolist()
        units = self.units.transpose(back)
        return Rows(
            self.tracer, self.storage, units, back.index(self._axis), self.dtype, self.units.reshape(units.shape)
        )

    def check_readable(self) -> None:
        super().check_readable()
        for merge in self.storage.merges:
            is_result = merge in self.merges
            if (not is_result) in merge.written:
                if merge.of_turned:
                    self.tracer.refuse(*DOUBT)
                self.tracer.relies_on_order = True

    def flat(self) -> Term:
        """A row's elements, in order."""
        return gathered(self.tracer, self.storage.term, self.units.ravel())

    def storage_order(self) -> list[int] | None:
        """The axes from the slowest to the fastest, as the units lie. None if some are broadcast, or are unrolled."""
        long = [axis for axis, dim in enumerate(self.dims) if dim > 1]
        strides = {axis: abs(int(np.ptp(np.moveaxis(self.units, axis, -1).flat[:2]))) for axis in long}
        if self.tracer.unrolls or not all(strides.values()):
            return None
        ordered = iter(sorted(long, key=strides.__getitem__, reverse=True))
        return [next(ordered) if axis in strides else axis for axis in range(self.ndim)]

    def picked(self, key: Key) -> Rows:
        positions = [position for position, entry in enumerate(key) if entry is not None]
        own = positions[self._axis]
        if not isinstance(key[own], slice) or key[own] not in (slice(None), slice(0, None)):
            self.tracer.mixes_rows("indexing the batch's axis")
        for dim, position in zip(self.dims, positions):
            if isinstance(key[position], list):
                self.tracer.check_width(self.units.size // max(dim, 1) * len(key[position]))
        return self._view(lambda units: units[key], sum(not isinstance(entry, int) for entry in key[:own]))

    def permuted(self, axes: Sequence[int]) -> Rows:
        return self._view(lambda units: units.transpose(axes), list(axes).index(self._axis))

    def reshaped(self, dims: tuple[int, ...], row_axis: int | None) -> Rows:
        if row_axis is None or math.prod(dims[:row_axis]) != math.prod(self.dims[: self._axis]):
            self.tracer.mixes_rows(f"a reshape of {self.shape} that does not keep shape[0]")
        result = self._view(lambda units: units.reshape(dims), row_axis)
        if merges_axes(self.dims, dims):
            self.storage.merges.append(Merge(self.is_turned))
            result.merges += (self.storage.merges[-1],)
        return result

    def expanded(self, dims: tuple[int, ...]) -> Rows:
        self.tracer.check_width(math.prod(dims))
        return self._view(lambda units: np.broadcast_to(units, dims), self._axis + len(dims) - self.ndim)

    def overwrite(self, values: Term) -> None:
        if self.storage.is_constant:
            self.tracer.refuse("changing a constant in place", "carry it in the state")
        for merge in self.storage.merges:
            merge.written.add(merge in self.merges)
        old = self.storage.term
        pattern = Pattern.matching(self.units)
        if self.tracer.takes(pattern) and all(pattern.strides):
            is_new = values.like(1).folded(Op.sum, pattern, old.width)
            self.storage.term = is_new.where(values.folded(Op.sum, pattern, old.width), old)
            return
        sources = np.arange(old.width)
        sources[self.units.ravel()] = old.width + np.arange(values.width)
        self.storage.term = assembled([old, values], sources)

    def _view(self, change: Callable[[Units], Units], row_axis: int) -> Rows:
        units = change(self.units)
        memory = units if self._memory is self.units else change(self._memory)
        copied = not np.may_share_memory(memory, self._memory)
        storage = SharedValue(self.storage.term, merges=self.storage.merges) if copied else self.storage
        view = Rows(self.tracer, storage, units, row_axis, self.dtype, memory)
        view.merges = self.merges
        return view


def gathered(tracer: Tracer, term: Term, units: Units) -> Term:
    """These units of a term."""
    pattern = Pattern.matching(units)
    if pattern and len(units) > 2 and len(pattern.shape) == 1 and pattern.strides[0] > 1:
        span = pattern.span
        if found := strided(term, range(span.start, span.stop, pattern.strides[0])):
            return found
    if not tracer.takes(pattern):
        return assembled([term], units)
    if len(units) <= term.width and is_made_of_views(term) and (found := _viewed_anew(term, units)):
        return found
    return term.viewed(pattern)


def is_made_of_views(term: Term, depth: int = 4) -> bool:
    """Whether a term is a little arithmetic on views, as an outer product is. Its units then have no order to keep."""
    op = term.node.op
    if op.is_elementwise:
        return depth > 0 and all(is_made_of_views(arg, depth - 1) for arg in term.args)
    return op in (Op.view, Op.broadcast, Op.literal, Op.number)


def _viewed_anew(term: Term, units: Units) -> Term | None:
    """Some units of a term that is made of views, by other views. So it need not be stored, and then transposed."""
    op, _, _, attr = node = term.node
    if op is Op.view:
        pattern = Pattern.matching(node.pattern.places()[units])
        return term.args[0].viewed(pattern) if pattern and len(units) > 1 else None
    if not op.is_elementwise:
        return term.builder.add(op, term.args, len(units), attr)
    args = [found for arg in term.args if (found := _viewed_anew(arg, units))]
    return term.builder.add(op, args, len(units), attr) if len(args) == len(term.args) else None
