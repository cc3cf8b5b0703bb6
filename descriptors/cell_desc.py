"""CellDesc: the RnnDesc of a user's own cell, whose tensors and their rules come from its trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rnnl.base.errors import mismatch
from rnnl.cells.graph import Graph
from rnnl.cells.operations import Op
from rnnl.cells.options import CellOptions
from rnnl.cells.tracing.trace import Trace
from rnnl.descriptors import rules
from rnnl.descriptors.enums import DataType, Direction, PropKind, checked_flags
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, type_of
from rnnl.descriptors.rnn_desc import Flags, RnnDesc
from rnnl.descriptors.tensors import VALIDITY, Extent, is_sequence, is_weight


class CellDesc(RnnDesc):
    """Its ``cell_kind`` is None. ``origin`` makes it again, for a pickle."""

    name: str
    trace: Trace
    origin: Callable[[], CellDesc] | None
    _own_extent: Extent
    _own_type: DataType

    def __init__(
        self,
        name: str,
        trace: Trace,
        prop_kind: PropKind,
        direction: Direction,
        tensors: Mapping[str, MemoryDesc],
        extent: Extent,
        data_type: DataType,
        flags: Flags = None,
        typed: Sequence[str] | None = None,
    ) -> None:
        """``typed`` names the tensors of a narrow ``data_type``. A pass that leaves some results out must give it."""
        if typed is None:
            typed = [name for name, tensor in tensors.items() if tensor.data_type == data_type != "f32"]
        narrow = tuple(it for it in typed if not is_weight(it) and not it.startswith("diff_"))
        vars(self).update(
            cell_kind=None,
            prop_kind=prop_kind,
            direction=direction,
            flags=checked_flags(flags),
            options=CellOptions(),
            name=name,
            trace=replace(trace, graph=replace(trace.graph, narrow=narrow)),
            origin=None,
            _tensors=tuple(tensors.items()),
            _own_extent=extent,
            _own_type=data_type,
        )

    def changed(self, **attributes: Any) -> Self:
        result = object.__new__(type(self))
        vars(result).update(vars(self), **attributes)
        return result

    def with_captured(self) -> Self:
        """With the arrays that the step captured among its tensors, and no hold on them or on the cell."""
        matrices = matrices_of(self.trace)
        captured = [
            (name, dense(array.shape or (1,), self._own_type if name in matrices else DataType.f32))
            for name, array in self.trace.captured.items()
        ]
        return self.changed(_tensors=(*self._tensors, *captured), trace=replace(self.trace, captured={}), origin=None)

    def _graph(self) -> Graph:
        return self.trace.graph

    def _extent(self) -> Extent:
        return self._own_extent

    def _data_type(self) -> DataType:
        return self._own_type

    def _words(self, steps: object, batch: object) -> list[str]:
        extras = [name for name in VALIDITY if name in self.tensors]
        cell = f"{self.name}@{self.trace.graph.digest.hex()[:8]}"
        return [cell, self.prop_kind, self.direction, self._own_type, f"t{steps}mb{batch}", *extras]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CellDesc) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        captured = tuple(map(id, self.trace.captured.values()))
        return self.trace.digest, captured, self.prop_kind, self.direction, self.flags, self._tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return self.origin, ()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        words = [repr(self.prop_kind), repr(self.direction), *(f"{name}={desc}" for name, desc in self._tensors)]
        words += [f"flags={sorted(self.flags)}"] * bool(self.flags)
        return f"<{self.name}@{self.trace.digest.hex()}: {', '.join(words)}>"


def dense(dims: tuple[int, ...], data_type: DataType) -> MemoryDesc:
    return MemoryDesc(dims, data_type, strides=[math.prod(dims[axis + 1 :]) for axis in range(len(dims))])


def matrices_of(trace: Trace) -> set[str]:
    """The tensors that products read."""
    return {name for graph in (trace.graph, *(it.graph for it in trace.preludes)) for name in graph.windows(Op.product)}


def checked_extent(tensors: Mapping[str, MemoryDesc]) -> Extent:
    """Of the tensors that the user describes."""
    if not any(name.startswith("src_layer") for name in tensors):
        raise mismatch("src_layer", "at least one MemoryDesc, which gives T and N", "none")
    leading, (steps, batch, *_) = next(iter(tensors)), (*next(iter(tensors.values())).dims, -1, -1)
    for name, tensor in tensors.items():
        if is_weight(name):
            if not tensor.dims or min(tensor.dims) < 1:
                raise mismatch(name, "positive dims; a single number has dims (1,)", tensor.dims)
            continue
        dims: tuple[int, ...]
        if name in VALIDITY:
            axes, dims = ("N", (batch,)) if name == "seq_lengths" else ("T, N", (steps, batch))
        else:
            width = max((*tensor.dims[-1:], 1))
            axes, dims = ("T, N, width", (steps, batch, width)) if is_sequence(name) else ("N, width", (batch, width))
        if tensor.dims != dims:
            shown = "" if name == leading else f" with {leading} {tensors[leading].dims}"
            raise mismatch(
                name, f"dims ({axes}){shown}, of which only T and N may be 0 or {RUNTIME_DIM!r}", tensor.dims
            )
    rules.check_validity(tensors)
    return Extent(steps, batch)


def with_inferred(
    given: Mapping[str, MemoryDesc], trace: Trace, extent: Extent, backward: bool
) -> dict[str, MemoryDesc]:
    """All the tensors of a pass. The outputs have the type of the first input, and each gradient that of its tensor."""
    tensors, data_type = dict(given), type_of(next(iter(given.values())))
    for name, shape in trace.output_shapes.items():
        tensors[name] = MemoryDesc((*extent[:2], math.prod(shape)), data_type)
    for state in trace.graph.states:
        if state.target:  # laid out like its source, so that it may be the same buffer, unless that repeats a row
            source = given[state.source]
            tensors[state.target] = (
                source if source.strides and all(source.strides) else MemoryDesc(source.dims, source.data_type)
            )
    gradients = [name for name in tensors if backward and name not in VALIDITY]
    return tensors | {f"diff_{name}": MemoryDesc(tensors[name].dims, tensors[name].data_type) for name in gradients}
