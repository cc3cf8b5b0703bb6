"""A quick check of the usual arguments on the host, which costs the same for any T and N. It only ever accepts."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, byte_strides, layout_name, pitch_of, type_of
from rnnl.descriptors.rnn_desc import extent_of, is_output
from rnnl.descriptors.tensors import Extent, is_sequence
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.memory import Memory, borrow
from rnnl.primitives.arguments import Signature
from rnnl.primitives.primitive_desc import PrimitiveDesc

_START = operator.itemgetter(0)


class _Expected:
    """One argument, for the quick check."""

    def __init__(self, name: str, pd: PrimitiveDesc) -> None:
        self.name, self.is_output, self._plan = name, is_output(pd.desc, name), pd._plan
        self._layout = layout = pd._plan.layouts.get(name)
        self._dtype = buffers.dtype_of(type_of(layout) if layout and layout.strides else DataType.u8)
        self._fixed = None
        if layout and RUNTIME_DIM not in layout.dims:
            self._fixed = (
                (layout.dims, byte_strides(layout), layout.size)
                if layout.strides
                else ((layout.size,), (1,), layout.size)
            )
        elif layout:  # dense, if it is to take the quick way
            self._dims = [
                (axis == 0 and is_sequence(name)) if dim == RUNTIME_DIM else None
                for axis, dim in enumerate(layout.dims)
            ]
            self._is_dense = pitch_of(layout) == layout.dims[-1]
            self._swapped = layout_name(layout) in ("ntc", "nt")

    def size_of(self, array: Array, extent: Extent, given: object) -> int:
        """The bytes that it spans; 0 unless it is exactly what is expected."""
        layout, flags = self._layout, array.flags
        if array.dtype != self._dtype or (self.is_output and not flags.writeable):
            return 0
        if not layout:
            size = self._plan.workspace_size(extent)
            return size if array.ndim == 1 and flags.c_contiguous and array.size >= size else 0
        if self._fixed:
            shape, strides, size = self._fixed
            fits = array.shape == shape and (
                array.strides == strides or all(dim == 1 or a == b for dim, a, b in zip(shape, array.strides, strides))
            )
            packed_alike = type(given) is not Memory or bool(given._desc._packing) == bool(layout._packing)
            return size if fits and packed_alike else 0
        shape = tuple([dim if timed is None else extent[not timed] for dim, timed in zip(layout.dims, self._dims)])
        if array.shape != shape or not self._is_dense:
            return 0
        return array.nbytes if (array.swapaxes(0, 1).flags if self._swapped else flags).c_contiguous else 0


class UsualArguments:
    def __init__(self, pd: PrimitiveDesc, signature: Signature) -> None:
        self._signature, self._engine = signature, pd.engine
        self._layouts, self._names = pd._plan.layouts, frozenset(pd.args)
        self._described, self._expected = extent_of(pd.desc), [_Expected(name, pd) for name in pd.args]
        self._applies = pd.engine.kind == "cpu" and "scratchpad" not in pd.args
        self._same_states = [
            pair for pair in signature.in_place if len({self._layouts.get(name) for name in pair}) == 1
        ]

    def addresses(self, args: Mapping[str, object]) -> tuple[int, int, list[int]] | None:
        """T, N and the addresses, if the arguments are plainly right. The signature judges all others."""
        if not self._applies or not self._signature.has_passed or type(args) is not dict or args.keys() != self._names:
            return None
        arrays = {}
        for name, value in args.items():
            if type(value) is not Memory:
                arrays[name] = value if type(value) is np.ndarray else borrow(name, self._engine, value)
            elif (
                value._watch
                or value._engine.kind != "cpu"
                or (value._desc._packing and value._desc != self._layouts.get(name))
            ):
                return None
            else:
                arrays[name] = value._array
        steps, batch, _, _ = extent = self._described
        if RUNTIME_DIM in extent:
            given = arrays[self._expected[0].name].shape
            if len(given) != 3 or steps not in (RUNTIME_DIM, given[0]) or batch not in (RUNTIME_DIM, given[1]):
                return None
            steps, batch, _, _ = extent = Extent(given[0], given[1], *extent[2:])
        spans = []
        for expected in self._expected:
            if not (size := expected.size_of(array := arrays[expected.name], extent, args[expected.name])):
                return None
            spans.append((buffers.address_of(array), size, expected))
        return (steps, batch, [span[0] for span in spans]) if self._are_apart(sorted(spans, key=_START)) else None

    def _are_apart(self, spans: list[tuple[int, int, _Expected]]) -> bool:
        end = written_end = earlier_start = 0
        earlier, alone = "", False  # the span before, and whether it met none
        for start, size, expected in spans:
            meets = start < (end if expected.is_output else written_end)
            if meets and not (alone and start == earlier_start and {earlier, expected.name} in self._same_states):
                return False
            alone = start >= end
            end = max(end, start + size)
            if expected.is_output:
                written_end = max(written_end, start + size)
            earlier, earlier_start = expected.name, start
        return True
