"""RnnDesc: one recurrent operation, checked and independent of any engine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rnnl.base.errors import InvalidArguments, instance
from rnnl.cells.builtin import CELLS, Widths, built_in_graph, checked_options
from rnnl.cells.graph import Graph
from rnnl.cells.kinds import CellKind
from rnnl.cells.options import CellOptions
from rnnl.descriptors import pickling, rules
from rnnl.descriptors.enums import DataType, Direction, PropKind, RnnFlags, checked_flags
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, type_of, with_dims
from rnnl.descriptors.tensors import TENSORS, VALIDITY, Extent, Sizes, is_sequence

Flags = RnnFlags | str | Iterable[RnnFlags | str] | int | None


@dataclass(frozen=True, init=False, repr=False)
class RnnDesc:
    """What ``<cell>_forward_desc`` and ``<cell>_backward_desc`` return."""

    cell_kind: CellKind
    prop_kind: PropKind
    direction: Direction
    flags: frozenset[RnnFlags]
    options: CellOptions
    _tensors: tuple[tuple[str, MemoryDesc], ...]
    _sizes: Sizes = field(compare=False)

    def __init__(
        self,
        cell_kind: CellKind | str,
        prop_kind: PropKind | str,
        direction: Direction | str,
        keywords: Mapping[str, Any],
        flags: Flags = None,
    ) -> None:
        options = {name: value for name, value in keywords.items() if name in CellOptions._fields}
        tensors = {name: value for name, value in keywords.items() if name not in options}
        cell, prop, direction = CellKind(cell_kind), PropKind(prop_kind), Direction(direction)
        present = _present_tensors(cell, prop, tensors)
        rules.check_presence(cell, prop == "backward", present)
        vars(self).update(
            cell_kind=cell,
            prop_kind=prop,
            direction=direction,
            flags=checked_flags(flags),
            options=checked_options(cell, "weights_projection" in present, options),
            _tensors=tuple(present.items()),
            _sizes=rules.checked_sizes(cell, direction, present),
        )

    @property
    def tensors(self) -> dict[str, MemoryDesc]:
        """The descriptors of the tensors that are present, by name."""
        return dict(self._tensors)

    def _graph(self) -> Graph:
        s, cell = self._sizes, CELLS[self.cell_kind]
        present = frozenset(self.tensors.keys() & (*cell.required, *cell.optional, "bias_iter"))
        return built_in_graph(self.cell_kind, self.options, Widths(s.input, s.initial, s.hidden, s.state), present)

    def _extent(self) -> Extent:
        return Extent(*self._sizes[:4])

    def _data_type(self) -> DataType:
        return type_of(self._tensors[0][1])

    def _words(self, steps: object, batch: object) -> list[str]:
        s, tensors = self._sizes, self.tensors
        extras = [
            name for name in ("weights_peephole", "weights_projection", "bias_iter", *VALIDITY) if name in tensors
        ]
        if self._data_type() == "f32":  # accurate int8
            extras += [f"s8_{name}" for name, tensor in tensors.items() if tensor.data_type == "s8"]
        sizes = f"l{s.layers}t{steps}mb{batch}_slc{s.input}_sic{s.initial}_dhc{s.hidden}_dic{s.state}"
        options = [f"{name}={value}" for name, value in self.options.changed().items()]
        return [self.cell_kind, self.prop_kind, self.direction, self._data_type(), sizes, *extras, *options]

    def __getstate__(self) -> pickling.State:
        return pickling.rnn_desc_state(self)

    def __setstate__(self, state: pickling.State) -> None:
        RnnDesc.__init__(self, **pickling.rnn_desc_arguments(state))

    def __repr__(self) -> str:
        options = self.options.changed() | ({"flags": sorted(self.flags)} if self.flags else {})
        activation = options.pop("activation", "tanh") if self.cell_kind == "vanilla_rnn" else None
        words = [repr(word) for word in (self.prop_kind, activation, self.direction) if word]
        words += [f"{name}={desc}" for name, desc in self._tensors]
        words += [f"{name}={value!r}" for name, value in options.items()]
        return f"{self.cell_kind}_{self.prop_kind.partition('_')[0]}_desc({', '.join(words)})"


def extent_of(desc: RnnDesc) -> Extent:
    return desc._extent()


def graph_of(desc: RnnDesc) -> Graph:
    return desc._graph()


def problem_identity(desc: RnnDesc) -> tuple[object, ...]:
    """What a forward and a backward descriptor must share, besides their extent."""
    return graph_of(desc).digest, desc.direction, data_type_of(desc)


def data_type_of(desc: RnnDesc) -> DataType:
    """That of the input, in which products multiply."""
    return desc._data_type()


def concrete(name: str, layout: MemoryDesc, extent: Extent) -> MemoryDesc:
    """With this T and N for its runtime dims."""
    return with_dims(layout, dims_for(name, layout, extent)) if RUNTIME_DIM in layout.dims else layout


def dims_for(name: str, layout: MemoryDesc, extent: Extent) -> tuple[int, ...]:
    given = [extent.steps if is_sequence(name) and axis == 0 else extent.batch for axis in range(len(layout.dims))]
    return tuple([size if dim == RUNTIME_DIM else dim for dim, size in zip(layout.dims, given)])


def is_output(desc: RnnDesc, name: str) -> bool:
    """Whether an execution writes this argument."""
    if desc.prop_kind == "backward":
        return name == "scratchpad" or (name.startswith("diff_") and not name.startswith("diff_dst"))
    return name.startswith("dst") or name in ("workspace", "scratchpad")


def problem_string(desc: RnnDesc, extent: Extent | None = None) -> str:
    """The problem in one word: ``lstm:forward_inference:left2right:f32:l1t50mb8_slc80_sic256_dhc256_dic256``."""
    steps, batch = ("*" if dim == RUNTIME_DIM else dim for dim in (extent or extent_of(desc))[:2])
    return ":".join([*desc._words(steps, batch), *sorted(desc.flags)])


def _present_tensors(cell: CellKind, prop: PropKind, tensors: Mapping[str, MemoryDesc | None]) -> dict[str, MemoryDesc]:
    present = {name: desc for name, desc in tensors.items() if desc is not None and instance(name, desc, MemoryDesc)}
    names = rules.tensor_names(cell, prop == "backward")
    known = [*TENSORS, *(f"diff_{name}" for name in TENSORS if name not in VALIDITY)]
    for name in tensors:
        if name not in (names if name in present else known):  # code that serves all cells may pass None for the rest
            raise InvalidArguments(f"{name}: not a tensor of {cell} {prop}; expected one of {', '.join(names)}")
    return {name: present[name] for name in names if name in present}
