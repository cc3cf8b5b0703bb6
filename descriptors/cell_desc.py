"""CellDesc: the RnnDesc of a user's own cell, whose tensors and their rules come from its trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from rnnl.base.errors import mismatch
from rnnl.base.lazy import lazy
from rnnl.cells.operations import Op
from rnnl.cells.options import CellOptions
from rnnl.cells.patterns import Pattern
from rnnl.cells.tracing.trace import Trace
from rnnl.descriptors import rules
from rnnl.descriptors.enums import DataType, Direction, PropKind, checked_flags
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, dense, layout_name, type_of
from rnnl.descriptors.problem import Problem
from rnnl.descriptors.rnn_desc import Flags, RnnDesc, changed, problem_of, without
from rnnl.descriptors.tensors import VALIDITY, Extent, Role, gradient_name, is_sequence, is_weight, parse_name

_LONGEST_TAG = 5  # a layout with runtime dims needs a tag


class CellDesc(RnnDesc):
    """The descriptor of a traced cell. ``cell_kind`` is None, and a pickle calls ``origin`` to make it again."""

    name: str
    trace: Trace
    origin: Callable[[], CellDesc] | None
    _extent: Extent
    _data_type: DataType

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
        gradients = {tensor for tensor in typed if parse_name(tensor)[1]}
        narrow = tuple(tensor for tensor in typed if not is_weight(tensor) and tensor not in gradients)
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
            _extent=extent,
            _data_type=data_type,
        )

    def changed(self, **attributes: object) -> Self:
        """A copy with these attributes replaced."""
        return changed(self, **attributes)

    @lazy
    def _problem(self) -> Problem:
        return Problem(self.trace.graph, self._extent, self._data_type, self.prop_kind, self.tensors, self.trace)

    def _words(self, steps: object, batch: object) -> list[str]:
        extras = [name for name in VALIDITY if name in self.tensors]
        cell = f"{self.name}@{self.trace.graph.digest.hex()[:8]}"
        return [cell, self.prop_kind, self.direction, self._data_type, f"t{steps}mb{batch}", *extras]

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
        if self.flags:
            words.append(f"flags={sorted(self.flags)}")
        return f"<{self.name}@{self.trace.digest.hex()}: {', '.join(words)}>"


def leaving_out(desc: CellDesc, names: Collection[str]) -> CellDesc:
    """The descriptor without some results or gradients. A name stands for all the paths under it."""
    tensors = problem_of(desc).tensors
    optional = [name for name, tensor in tensors.items() if tensor.is_result or tensor.is_gradient]
    absent = set()
    for name in [names] if isinstance(names, str) else names:
        found = [path for path in optional if f"{path}.".startswith(f"{name}.")]
        if not found:
            raise mismatch("without", f"names among {', '.join(optional)}", repr(name))
        absent |= {*found, *map(gradient_name, found)}
    result = without(desc, absent)
    if absent and problem_of(result).outputs.isdisjoint(result.tensors):
        raise mismatch("without", "names that leave the pass an output", repr(names))
    return result


def with_captured(desc: RnnDesc) -> RnnDesc:
    """A descriptor that lists the arrays that the step captured among its tensors, and holds neither them nor the cell.

    It is what plans get, so the axes after N are taken as one. That of a built-in cell is returned as it is.
    """
    problem = problem_of(desc)
    if problem.trace is None:
        return desc
    captured = {name: array.shape or (1,) for name, array in problem.trace.captured.items()}
    tensors = {name: _flattened(name, layout) for name, layout in desc.tensors.items()}
    tensors |= hidden_layouts(problem.trace, problem.data_type, captured)
    return changed(desc, _tensors=tuple(tensors.items()), trace=replace(problem.trace, captured={}), origin=None)


def row_shape(name: str, layout: MemoryDesc) -> tuple[int, ...]:
    """A tensor's dims after those of T and N that it has."""
    return layout.dims[0 if is_weight(name) else 1 + is_sequence(name) :]


def has_axes(name: str, layout: MemoryDesc) -> bool:
    """Whether a tensor of a traced cell has a value for each row, with more or fewer axes than one."""
    return name not in VALIDITY and not is_weight(name) and len(row_shape(name, layout)) != 1


def _flattened(name: str, layout: MemoryDesc) -> MemoryDesc:
    """The same elements, with one axis after N. Raises if no stride can step through them in order."""
    if not has_axes(name, layout):
        return layout
    shape = row_shape(name, layout)
    leading = len(layout.dims) - len(shape)
    dims = (*layout.dims[:leading], math.prod(shape))
    if RUNTIME_DIM in dims and len(layout.dims) > _LONGEST_TAG:
        raise mismatch(name, f"at most {_LONGEST_TAG} dims, where T or N is {RUNTIME_DIM!r}", layout.dims)
    if not layout.strides:
        return MemoryDesc(dims, layout.data_type)
    stride, *others = Pattern.of(shape, layout.strides[leading:]).strides
    if others or stride == RUNTIME_DIM:
        expected = "a layout in which the axes after N lie in order and evenly, so that they can be taken as one"
        raise mismatch(name, expected, f"{layout}; reorder it first")
    if RUNTIME_DIM in dims:
        of_sequence = "ntc" if layout_name(layout) == "nt" else "tnc"
        return MemoryDesc(dims, layout.data_type, of_sequence if is_sequence(name) else "nc")
    return MemoryDesc(dims, layout.data_type, strides=(*layout.strides[:leading], stride))


def without_preludes(desc: RnnDesc, trace: Trace, tensors: Mapping[str, MemoryDesc]) -> RnnDesc:
    """The descriptor of a traced cell's steps alone. ``tensors`` must include what the preludes make."""
    return changed(desc, _tensors=tuple(tensors.items()), trace=replace(trace, preludes=()))


def hidden_layouts(trace: Trace, data_type: DataType, dims: Mapping[str, tuple[int, ...]]) -> dict[str, MemoryDesc]:
    """The layouts of tensors that the user does not pass: dense, and f32 unless a product reads them."""
    matrices = matrices_of(trace)
    return {name: dense(dims[name], data_type if name in matrices else DataType.f32) for name in dims}


def matrices_of(trace: Trace) -> set[str]:
    """The names of the tensors that products read."""
    graphs = [trace.graph, *(prelude.graph for prelude in trace.preludes)]
    return {name for graph in graphs for name in graph.windows(Op.product)}


def checked_extent(tensors: Mapping[str, MemoryDesc]) -> Extent:
    """The T and N of the first of the tensors that a user describes. Raises if any other disagrees with them."""
    if not any(parse_name(name)[0] is Role.src_layer for name in tensors):
        raise mismatch("src_layer", "at least one MemoryDesc, which gives T and N", "none")
    leading = next(iter(tensors))
    steps, batch, *_ = *tensors[leading].dims, -1, -1  # too few dims are refused below
    for name, tensor in tensors.items():
        if is_weight(name):
            if not tensor.dims or min(tensor.dims) < 1:
                raise mismatch(name, "positive dims; a single number has dims (1,)", tensor.dims)
            continue
        expected = {"T": steps, "N": batch} if is_sequence(name) else {"N": batch}
        shape = () if name in VALIDITY else row_shape(name, tensor)
        if tensor.dims != (*expected.values(), *[max(dim, 1) for dim in shape]):
            axes = ", ".join([*expected, *["..."] * (name not in VALIDITY)])
            shown = "" if name == leading else f" with {leading} {tensors[leading].dims}"
            rule = f"dims ({axes}){shown}, of which only T and N may be 0 or {RUNTIME_DIM!r}"
            raise mismatch(name, rule, tensor.dims)
        _flattened(name, tensor)
    rules.check_validity(tensors)
    return Extent(steps, batch)


def with_inferred(
    given: Mapping[str, MemoryDesc], trace: Trace, extent: Extent, backward: bool
) -> dict[str, MemoryDesc]:
    """All the tensors of a pass. The outputs have the type of the first input, and each gradient that of its tensor.

    Where every given tensor has one axis after N, so has every output.
    """
    keeps_axes = any(has_axes(name, layout) for name, layout in given.items())
    tensors = dict(given)
    data_type = type_of(next(iter(given.values())))
    for name, shape in trace.output_shapes.items():
        own_type = DataType.f32 if trace.output_types[name].kind in "iu" else data_type  # which would round integers
        tensors[name] = MemoryDesc((*extent[:2], *(shape if keeps_axes else [math.prod(shape)])), own_type)
    for state in trace.graph.states:
        if state.target:  # laid out like its source, so that it may be the same buffer, unless that repeats a row
            source = given[state.source]
            is_writable = source.strides and all(source.strides)
            tensors[state.target] = source if is_writable else MemoryDesc(source.dims, source.data_type)
    if backward:
        tensors |= {
            gradient_name(name): MemoryDesc(tensor.dims, tensor.data_type)
            for name, tensor in tensors.items()
            if name not in VALIDITY
        }
    return tensors
