"""The plan of a cell that computes on its weights alone, as in ``u - u.T``.

Each piece of such work is a *prelude*: a cell without states, which runs once a call on the same engine. It writes a
*derived* tensor, which the main cell takes as a weight. The plan is a chain:

    forward     preludes, main cell
    backward    preludes, zeroing of the derived gradients, main cell, the preludes' backward passes in reverse
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.cells.graph import sum_of_inputs
from rnnl.cells.operations import PLAIN_READERS, Op
from rnnl.cells.tracing.trace import Trace
from rnnl.cells.tracing.tracer import Prelude
from rnnl.cells.windows import Window
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.cell_desc import CellDesc, hidden_layouts, without_preludes
from rnnl.descriptors.enums import DataType, Direction, PropKind
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides, dense, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc, problem_of
from rnnl.descriptors.tensors import Extent, gradient_name
from rnnl.engines.contract.plan import Entry, Implementation, Link, Linked, Plan, Port, Wiring, repack_advice
from rnnl.engines.memory.engine import Engine
from rnnl.primitives.chain import Chain
from rnnl.primitives.own_memory import WithOwnMemory

# What is passed for an argument of a link: the name of a whole tensor, or a (rows, width) window on one.
_Source = str | Window


class _Part(NamedTuple):
    """A link of the chain, with the source of each of its arguments."""

    link: Link
    sources: Mapping[str, _Source]


def plan_with_preludes(
    candidates: Sequence[Implementation], desc: RnnDesc, attr: Attributes, engine: Engine
) -> Plan | str:
    """The plan, or why the first candidate declines the main cell. Each prelude goes to the first that takes it."""
    problem = problem_of(desc)
    trace = problem.trace
    assert trace, "only a traced cell has preludes"
    derived = hidden_layouts(trace, problem.data_type, trace.derived)
    if desc.prop_kind == "backward":
        learned = _learned(desc, trace) & trace.derived.keys()
        derived |= {gradient_name(name): dense(trace.derived[name], DataType.f32) for name in sorted(learned)}

    tensors = desc.tensors
    for name in {name for prelude in trace.preludes for name in _read_by(prelude)} & tensors.keys():
        if packing_of(tensors[name]):
            return repack_advice(name)
        tensors[name] = problem.tensors[name].plain_layout()  # so that the main cell does not pack it

    main = candidates[0].plan(without_preludes(desc, trace, tensors | derived), attr, engine)
    if isinstance(main, str):
        return main
    return _PlanWithPreludes(main, desc, trace, derived, candidates, attr, engine)


class _PlanWithPreludes(Plan):
    def __init__(
        self,
        main: Plan,
        desc: RnnDesc,
        trace: Trace,
        derived: Mapping[str, MemoryDesc],
        candidates: Sequence[Implementation],
        attr: Attributes,
        engine: Engine,
    ) -> None:
        super().__init__(main.name, desc, attr, {name: main.layouts[name] for name in desc.tensors})
        self.tape_format = main.tape_format
        self._main = main
        self._candidates = candidates
        self._prelude_attr = Attributes(fpmath_mode=attr.fpmath_mode)
        self._engine = engine
        self._hidden = dict(derived)  # the tensors that the entry allocates; making the parts adds to them
        main_part = _Part(Link(main), {name: name for name in main.args})
        if desc.prop_kind == "backward":
            self._parts = self._backward_parts(trace, main_part)
        else:
            self._parts = [*map(self._inference_part, trace.preludes), main_part]

    def scratchpad_size(self, extent: Extent) -> int:
        return self._main.scratchpad_size(extent)

    def workspace_size(self, extent: Extent) -> int:
        return self._main.workspace_size(extent)

    def linked(self) -> Linked:
        links = [part.link for part in self._parts]
        ports = [[self._port_of(sources[name]) for name in link.plan.args] for link, sources in self._parts]
        wiring = Wiring(len(self.args) + len(self._hidden), lambda steps, batch: ports)
        return Linked(links, wiring, list(self._hidden.values()))

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        links, wiring, hidden = self.linked()
        new_chain = partial(Chain, links, wiring, shares_scratchpads=shares_scratchpads, reports=False)
        return WithOwnMemory(new_chain, self._engine, hidden, len(self.args))

    def _backward_parts(self, trace: Trace, main_part: _Part) -> list[_Part]:
        parts = []
        learned = _learned(self.desc, trace)
        for number, prelude in enumerate(trace.preludes):
            parts.append(self._part(prelude, PropKind.forward_training, _sources_of(prelude), f"workspace.{number}"))
        if "diff_weights_overwrite" not in self.desc.flags:  # the main cell will add to the derived gradients
            for name, dims in trace.derived.items():
                if name in learned:
                    parts.append(self._inference_part(_sum(_as_rows(gradient_name(name), dims), terms=())))
        parts.append(main_part)
        for number, prelude in reversed(list(enumerate(trace.preludes))):
            if own := learned.intersection(_read_by(prelude)).difference(prelude.graph.fixed):
                parts += self._gradient_parts(number, prelude, own)
        return parts

    def _gradient_parts(self, number: int, prelude: Prelude, learned: set[str]) -> list[_Part]:
        """The parts that take the gradient of a prelude's output back to those that it reads of ``learned``.

        The windows of its inputs may overlap. So each one's gradient goes to a spare tensor, and is added from there.
        """
        sources = _sources_of(prelude)
        sources[gradient_name("dst_layer")] = _gradient_of(prelude.output)
        sources |= {gradient_name(name): gradient_name(name) for name in _weights_of(prelude) if name in learned}
        sums = []
        for index, (leaf, window) in enumerate(zip(prelude.graph.inputs, prelude.inputs)):
            if window.tensor in learned:
                spare = sources[gradient_name(leaf.tensor)] = Window.whole(f"spare.{number}.{index}", window.shape)
                self._hidden[spare.tensor] = dense(spare.shape, DataType.f32)
                sums.append(_sum(_gradient_of(window), terms=(_gradient_of(window), spare)))
        backward = self._part(prelude, PropKind.backward, sources, f"workspace.{number}")
        return [backward, *map(self._inference_part, sums)]

    def _inference_part(self, prelude: Prelude) -> _Part:
        return self._part(prelude, PropKind.forward_inference, _sources_of(prelude))

    def _part(self, prelude: Prelude, prop: PropKind, sources: dict[str, _Source], workspace: str = "") -> _Part:
        """One pass of a prelude, as one step whose batch is the rows of its output. ``workspace`` names its own."""
        tensors = {name: self._layout_of(source) for name, source in sources.items()}
        extent = Extent(steps=1, batch=prelude.output.shape[0])
        data_type = next((type_of(tensors[name]) for name in prelude.graph.windows(Op.product)), DataType.f32)
        desc = CellDesc("prelude", Trace(prelude.graph), prop, Direction.left2right, tensors, extent, data_type)
        for candidate in self._candidates:
            plan = candidate.plan(desc, self._prelude_attr, self._engine)
            if isinstance(plan, Plan):
                break
        else:
            raise Unimplemented(f"no implementation takes the cell's work on {', '.join(_read_by(prelude))}")
        if workspace:
            self._hidden.setdefault(workspace, MemoryDesc((plan.workspace_size(extent),), "u8", "x"))
            sources = sources | {"workspace": workspace}
        return _Part(Link(plan, (extent.steps, extent.batch)), sources)

    def _layout_of(self, source: _Source) -> MemoryDesc:
        """The layout of a whole tensor, or that of a window as a sequence of one step."""
        if isinstance(source, str):
            return self._hidden.get(source) or self.layouts[source]
        whole = self._layout_of(source.tensor)
        return MemoryDesc((1, *source.shape), whole.data_type, strides=(0, *source.strides(whole.strides or ())))

    def _port_of(self, source: _Source) -> Port:
        """Where a source lies among the chain's arguments, which are the plan's and then the hidden tensors."""
        if isinstance(source, str):
            return Port([*self.args, *self._hidden].index(source))
        offset = source.offset(byte_strides(self._layout_of(source.tensor)))
        return self._port_of(source.tensor).shifted(offset)


def _learned(desc: RnnDesc, trace: Trace) -> set[str]:
    """The tensors whose gradients a backward pass computes: those that it is asked for, and what is derived of them."""
    tensors = desc.tensors
    learned = {name for name in tensors if gradient_name(name) in tensors}
    for prelude in trace.preludes:
        if not learned.isdisjoint(_read_by(prelude)):
            learned.add(prelude.output.tensor)
    return learned


def _weights_of(prelude: Prelude) -> list[str]:
    """The tensors that a prelude reads whole, as a cell reads its weights."""
    return list(prelude.graph.windows(*PLAIN_READERS, Op.product))


def _read_by(prelude: Prelude) -> list[str]:
    return [*_weights_of(prelude), *(window.tensor for window in prelude.inputs)]


def _sources_of(prelude: Prelude) -> dict[str, _Source]:
    """The source of each argument of a prelude's forward pass."""
    sources: dict[str, _Source] = {leaf.tensor: window for leaf, window in zip(prelude.graph.inputs, prelude.inputs)}
    sources |= {name: name for name in _weights_of(prelude)}
    sources["dst_layer"] = prelude.output
    return sources


def _sum(target: Window, terms: tuple[Window, ...]) -> Prelude:
    """A prelude that writes the sum of ``terms`` to ``target``; without terms, it writes zeros."""
    return Prelude(sum_of_inputs(len(terms), target.shape[1]), terms, target)


def _gradient_of(window: Window) -> Window:
    return replace(window, tensor=gradient_name(window.tensor))


def _as_rows(name: str, dims: tuple[int, ...]) -> Window:
    """The (rows, width) window on the whole of a dense tensor."""
    *outer, width = dims
    zeros = (0,) * len(outer)
    return Window(name, (*zeros, 0), (math.prod(outer), width), ((*zeros, width), (*zeros, 1)))
