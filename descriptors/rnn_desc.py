"""RnnDesc: one recurrent operation, checked and independent of any engine."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rnnl.base.errors import InvalidArguments, instance
from rnnl.base.lazy import lazy
from rnnl.cells.builtin import CELLS, Widths, built_in_graph, checked_options
from rnnl.cells.graph import Graph
from rnnl.cells.kinds import CellKind
from rnnl.cells.options import CellOptions
from rnnl.descriptors import pickling, rules
from rnnl.descriptors.enums import Direction, PropKind, RnnFlags, checked_flags
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc, type_of
from rnnl.descriptors.problem import Problem
from rnnl.descriptors.tensors import TENSORS, VALIDITY, Extent, Sizes, with_gradients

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
        cell = CellKind(cell_kind)
        prop = PropKind(prop_kind)
        direction = Direction(direction)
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

    @lazy
    def _problem(self) -> Problem:
        sizes = self._sizes
        cell = CELLS[self.cell_kind]
        tensors = self.tensors
        present = frozenset(tensors.keys() & (*cell.required, *cell.optional, "bias_iter"))
        widths = Widths(sizes.input, sizes.initial, sizes.hidden, sizes.state)
        graph = built_in_graph(self.cell_kind, self.options, widths, present)
        extent = Extent(sizes.steps, sizes.batch, sizes.layers, sizes.directions)
        return Problem(graph, extent, type_of(tensors["src_layer"]), self.prop_kind, tensors)

    def _words(self, steps: object, batch: object) -> list[str]:
        """The parts of ``problem_string``, without the flags."""
        sizes = self._sizes
        tensors = self.tensors
        data_type = self._problem.data_type
        optional = ("weights_peephole", "weights_projection", "bias_iter", *VALIDITY)
        extras = [name for name in optional if name in tensors]
        if data_type == "f32":  # accurate int8
            extras += [f"s8_{name}" for name, tensor in tensors.items() if tensor.data_type == "s8"]
        extent = f"l{sizes.layers}t{steps}mb{batch}"
        widths = f"slc{sizes.input}_sic{sizes.initial}_dhc{sizes.hidden}_dic{sizes.state}"
        options = [f"{name}={value}" for name, value in self.options.changed().items()]
        return [self.cell_kind, self.prop_kind, self.direction, data_type, f"{extent}_{widths}", *extras, *options]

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


_Desc = TypeVar("_Desc", bound=RnnDesc)


def changed(desc: _Desc, **attributes: object) -> _Desc:
    """A copy of a descriptor with these attributes replaced, unchecked."""
    result = object.__new__(type(desc))
    vars(result).update(vars(desc), **attributes)
    vars(result).pop("_problem", None)
    return result


def without(desc: _Desc, names: Collection[str]) -> _Desc:
    """A descriptor that lacks these tensors. The engines let any gradient be left out, which users' rules do not."""
    return changed(desc, _tensors=tuple(pair for pair in desc._tensors if pair[0] not in names))


def problem_of(desc: RnnDesc) -> Problem:
    return desc._problem


def extent_of(desc: RnnDesc) -> Extent:
    return desc._problem.extent


def graph_of(desc: RnnDesc) -> Graph:
    return desc._problem.graph


def is_output(desc: RnnDesc, name: str) -> bool:
    """Whether an execution writes the argument of this name."""
    return name in desc._problem.outputs


def problem_string(desc: RnnDesc, extent: Extent | None = None) -> str:
    """The problem in one word: ``lstm:forward_inference:left2right:f32:l1t50mb8_slc80_sic256_dhc256_dic256``."""
    steps, batch = ("*" if dim == RUNTIME_DIM else dim for dim in (extent or extent_of(desc))[:2])
    return ":".join([*desc._words(steps, batch), *sorted(desc.flags)])


def _present_tensors(cell: CellKind, prop: PropKind, tensors: Mapping[str, MemoryDesc | None]) -> dict[str, MemoryDesc]:
    present = {name: desc for name, desc in tensors.items() if desc is not None and instance(name, desc, MemoryDesc)}
    names = rules.tensor_names(cell, prop == "backward")
    known = with_gradients(list(TENSORS))
    for name in tensors:
        if name not in (names if name in present else known):  # code that serves all cells may pass None for the rest
            raise InvalidArguments(f"{name}: not a tensor of {cell} {prop}; expected one of {', '.join(names)}")
    return {name: present[name] for name in names if name in present}
