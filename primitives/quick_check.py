"""A quick check of the usual arguments on the host, which costs the same for any T and N.

It only ever accepts. Whatever is not plainly right goes to the full check in ``arguments.py``.
It remembers the last call that it accepted, and does again only the part whose grounds have changed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter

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
        layout = pd._plan.layouts.get(name)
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
        layout = pd._plan.layouts[name]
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
        layout = pd._plan.layouts[name]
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
    layout = pd._plan.layouts.get(name)
    if layout is None:
        return _Expected(name, pd)
    return _Varying(name, pd) if RUNTIME_DIM in layout.dims else _Fixed(name, pd)


Key = tuple[Form, int]  # an argument's form and address
Accepted = tuple[int, int, Sequence[int]]  # T, N and the addresses


class QuickCheck:
    """Accepts arguments of one primitive. Its memories are single tuples, which threads replace whole."""

    def __init__(self, pd: PrimitiveDesc, full_check: ArgumentCheck) -> None:
        self._full_check = full_check
        self._engine = pd.engine
        self._described = problem_of(pd.desc).extent
        self._names = pd.args
        self._in_order = itemgetter(*pd.args)  # gives a tuple, as there are an input and an output at least
        self._expected = [_expected(name, pd) for name in pd.args]
        self._applies = pd.engine.kind == "cpu" and "scratchpad" not in pd.args
        self._last_call: tuple[list[Key], Accepted | None] = ([], None)
        self._last_forms: tuple[Sequence[Form], int, int, list[int]] = ((), 0, 0, [])  # with T, N and the spans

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

    def accepted(self, held: Sequence[Handle | Array]) -> Accepted | None:
        """T, N and the addresses, or None unless the arguments are plainly right."""
        keys = [
            each.key
            if isinstance(each, Handle)
            else ((each.shape, each.strides, each.dtype, each.flags.writeable, None), buffers.address_of(each))
            for each in held
        ]
        last_keys, accepted = self._last_call
        if keys == last_keys:
            return accepted

        forms, addresses = zip(*keys)
        last_forms, steps, batch, spans = self._last_forms
        if forms != last_forms:
            measured = self._measured(held, forms)
            if not measured:
                return None
            steps, batch, spans = measured
            self._last_forms = (forms, steps, batch, spans)
        if self._full_check.collisions(zip(addresses, spans, self._names)):
            return None
        accepted = (steps, batch, addresses)
        self._last_call = (keys, accepted)
        return accepted

    def _measured(self, held: Sequence[Handle | Array], forms: Sequence[Form]) -> tuple[int, int, list[int]] | None:
        """T, N and the bytes that each argument spans, or None unless all the forms are plainly right."""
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
        return extent.steps, extent.batch, spans
