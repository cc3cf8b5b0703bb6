"""A quick check of the usual arguments on the host, which costs the same for any T and N.

It only ever accepts. Whatever is not plainly right goes to the full check in ``arguments.py``.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, byte_strides, layout_name, pitch_of, type_of
from rnnl.descriptors.rnn_desc import problem_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.memory import Memory, borrow
from rnnl.primitives.arguments import ArgumentCheck
from rnnl.primitives.primitive_desc import PrimitiveDesc


class _Expected:
    """The array that is expected for one argument. This base class expects the workspace."""

    def __init__(self, name: str, pd: PrimitiveDesc) -> None:
        layout = pd._plan.layouts.get(name)
        self.name = name
        self.is_output = name in problem_of(pd.desc).outputs
        self.dtype = buffers.dtype_of(type_of(layout) if layout and layout.strides else DataType.u8)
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


class QuickCheck:
    def __init__(self, pd: PrimitiveDesc, full_check: ArgumentCheck) -> None:
        self._full_check = full_check
        self._engine = pd.engine
        self._described = problem_of(pd.desc).extent
        self._expected = [_expected(name, pd) for name in pd.args]
        self._packed = {name: layout for name, layout in pd._plan.layouts.items() if not layout.strides}
        self._applies = pd.engine.kind == "cpu" and "scratchpad" not in pd.args

    def accepted(self, args: Mapping[str, object]) -> tuple[int, int, list[int]] | None:
        """T, N and the addresses, or None unless the arguments are plainly right."""
        full_check = self._full_check
        if not self._applies or not full_check.has_passed or type(args) is not dict or args.keys() != full_check.names:
            return None

        arrays = {}
        for name, value in args.items():
            if type(value) is not Memory:
                arrays[name] = value if type(value) is np.ndarray else borrow(name, self._engine, value)
                continue
            if value._handle.watch or value._engine.kind != "cpu":
                return None
            # The array of a packed Memory is flat bytes, which say nothing of their layout.
            if (value._desc._packing or name in self._packed) and value._desc != self._packed.get(name):
                return None
            arrays[name] = value._handle.array

        extent = self._described
        if RUNTIME_DIM in extent:
            given = full_check.extent_from(arrays[self._expected[0].name].shape)
            if given is None:
                return None
            extent = given

        addresses = []
        spans = []
        for expected in self._expected:
            array = arrays[expected.name]
            if array.dtype != expected.dtype or (expected.is_output and not array.flags.writeable):
                return None
            size = expected.span(array, extent)
            if not size:
                return None
            address = buffers.address_of(array)
            addresses.append(address)
            spans.append((address, address + size, expected.name))
        return None if full_check.collisions(spans) else (extent.steps, extent.batch, addresses)
