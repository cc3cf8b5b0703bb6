"""A quick check of the usual arguments on the host, which costs the same for any T and N.

It only ever accepts. Whatever is not plainly right goes to the full check in ``arguments.py``.
It remembers the last forms that it accepted, and addresses at which they lay apart. That keeps no bytes alive.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, byte_strides, layout_name, pitch_of, type_of
from rnnl.descriptors.rnn_desc import problem_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.memory import Form, Handle, Memory, borrow
from rnnl.primitives.arguments import ArgumentCheck
from rnnl.primitives.primitive_desc import PrimitiveDesc


class _Expected:
    """The array that is expected for one argument. This base class expects the workspace."""

    def __init__(self, name: str, pd: PrimitiveDesc) -> None:
        layout = pd._layouts.get(name)
        self.is_output = name in problem_of(pd.desc).outputs
        self.dtype = buffers.dtype_of(type_of(layout) if layout and layout.strides else DataType.u8)
        # The end of a Memory's form. The array of a packed one is flat bytes, which say nothing of their layout.
        self.owner = ("cpu", layout if layout and not layout.strides else None)
        self._plan = pd._plan

    def span(self, array: Array, extent: Extent) -> int:
        """The bytes that the argument spans, or 0 unless its shape and strides are exactly those expected."""
        size = self._plan.workspace_size(extent)
        return size if array.ndim == 1 and array.flags.c_contiguous and array.size >= size else 0


class _Fixed(_Expected):
    """A tensor without runtime dims. A packed one is flat bytes."""

    def __init__(self, name: str, pd: PrimitiveDesc) -> None:
        super().__init__(name, pd)
        layout = pd._layouts[name]
        self._size = layout.size
        self._shape = layout.dims if layout.strides else (layout.size,)
        self._strides = byte_strides(layout) if layout.strides else (1,)

    def span(self, array: Array, extent: Extent) -> int:
        if array.shape != self._shape:
            return 0
        if array.strides == self._strides:
            return self._size
        for dim, have, want in zip(self._shape, array.strides, self._strides):
            if have != want and dim != 1:
                return 0
        return self._size


class _Varying(_Expected):
    """A tensor with a runtime T or N. Only a dense one is accepted here."""

    def __init__(self, name: str, pd: PrimitiveDesc) -> None:
        super().__init__(name, pd)
        layout = pd._layouts[name]
        self._is_dense = pitch_of(layout) == layout.dims[-1]
        self._is_batch_major = layout_name(layout) in ("ntc", "nt")
        # For each axis, the field of the extent that gives its size; None where the size is fixed.
        fields = problem_of(pd.desc).tensors[name].dims_at(Extent(steps=0, batch=1))
        self._axes = [(field if dim == RUNTIME_DIM else None, dim) for field, dim in zip(fields, layout.dims)]

    def span(self, array: Array, extent: Extent) -> int:
        shape = tuple([dim if field is None else extent[field] for field, dim in self._axes])
        if array.shape != shape or not self._is_dense:
            return 0
        in_memory_order = array.swapaxes(0, 1) if self._is_batch_major else array
        return array.nbytes if in_memory_order.flags.c_contiguous else 0


def _expected(name: str, pd: PrimitiveDesc) -> _Expected:
    layout = pd._layouts.get(name)
    if layout is None:
        return _Expected(name, pd)
    return _Varying(name, pd) if RUNTIME_DIM in layout.dims else _Fixed(name, pd)


_MAX_PLACEMENTS = 64  # programs tend to cycle through a few buffers


class _Fit(NamedTuple):
    """The forms of a call's arguments, which are plainly right, and what follows from them."""

    forms: list[Form]
    steps: int
    batch: int
    spans: list[int]  # in bytes
    placements: set[tuple[int, ...]]  # addresses at which they are known not to collide


class QuickCheck:
    """Accepts the arguments of one primitive, for any number of threads."""

    def __init__(self, pd: PrimitiveDesc, full_check: ArgumentCheck) -> None:
        self._full_check = full_check
        self._engine = pd.engine
        self._described = problem_of(pd.desc).extent
        self._names = pd.args
        self._in_order = itemgetter(*pd.args)  # gives a tuple, as there are an input and an output at least
        self._expected = [_expected(name, pd) for name in pd.args]
        self._applies = pd.engine.kind == "cpu" and "scratchpad" not in pd.args
        self._last = _Fit([], 0, 0, [], set())

    def held(self, args: Mapping[str, object]) -> list[Handle | Array] | None:
        """The handle or the array of each argument, to keep during the call; None unless the names are right."""
        if not self._applies or type(args) is not dict or len(args) != len(self._names):
            return None
        try:
            values = self._in_order(args)
        except KeyError:
            return None
        held: list[Handle | Array] = []
        for value in values:
            if type(value) is Memory:
                handle = value._handle
                if handle.watch:
                    handle.watch.check(self._names[len(held)])
                held.append(handle)
            else:
                held.append(value if type(value) is np.ndarray else borrow(self._names[len(held)], self._engine, value))
        return held

    def accepted(self, held: Sequence[Handle | Array]) -> tuple[int, int, list[int]] | None:
        """T, N and the addresses, or None unless the arguments are plainly right."""
        forms = []
        addresses = []
        for each in held:
            if isinstance(each, Handle):
                forms.append(each.form)
                addresses.append(each.address)
            else:
                forms.append((each.shape, each.strides, each.dtype, each.flags.writeable, None))
                addresses.append(buffers.address_of(each))

        fit = self._last
        if forms != fit.forms:
            new_fit = self._fit(held, forms)
            if not new_fit:
                return None
            self._last = fit = new_fit
        placement = tuple(addresses)
        if placement not in fit.placements:
            if self._full_check.collisions(zip(addresses, fit.spans, self._names)):
                return None
            if len(fit.placements) >= _MAX_PLACEMENTS:
                fit.placements.clear()
            fit.placements.add(placement)
        return fit.steps, fit.batch, addresses

    def _fit(self, held: Sequence[Handle | Array], forms: list[Form]) -> _Fit | None:
        """What follows from these forms, or None unless all are plainly right."""
        if not self._applies or not self._full_check.has_passed:
            return None
        extent = self._described
        if RUNTIME_DIM in extent:
            given = self._full_check.extent_from(forms[0][0])
            if given is None:
                return None
            extent = given

        spans = []
        for expected, each, (_, _, dtype, is_writable, owner) in zip(self._expected, held, forms):
            if (
                dtype != expected.dtype
                or (expected.is_output and not is_writable)
                or (owner and owner != expected.owner)
            ):
                return None
            size = expected.span(each.array if isinstance(each, Handle) else each, extent)
            if not size:
                return None
            spans.append(size)
        return _Fit(forms, extent.steps, extent.batch, spans, set())
