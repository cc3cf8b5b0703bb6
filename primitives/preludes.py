"""The plan of a cell that computes on its weights alone, as in ``u - u.T``.

That work is done once a call, by cells without states on the same engine, into tensors that the main cell then takes
as weights. Backward does it again, runs the main cell, and takes the gradients back through the preludes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rnnl.base.errors import Unimplemented
from rnnl.cells.graph import sum_of_inputs
from rnnl.cells.operations import Op
from rnnl.cells.tracing.trace import Trace
from rnnl.cells.tracing.tracer import Prelude
from rnnl.cells.windows import Window
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.cell_desc import CellDesc, dense, matrices_of
from rnnl.descriptors.enums import DataType, Direction, PropKind
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides, packing_of, type_of
from rnnl.descriptors.rnn_desc import data_type_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.plan import Entry, Implementation, Link, Plan, Port, Wiring, plain_layout, repack_advice
from rnnl.engines.memory.engine import Engine
from rnnl.primitives.chain import Chain
from rnnl.primitives.own_memory import WithOwnMemory


class _Part(NamedTuple):
    plan: Plan
    extent: tuple[int, int] | None  # None for the main cell
    args: Mapping[str, str | Window]  # each is a whole tensor of the call, or a (rows, width) window on one


def plan_with_preludes(
    candidates: Sequence[Implementation], desc: CellDesc, attr: Attributes, engine: Engine
) -> Plan | str:
    """The first candidate runs the main cell, and each prelude goes to the first that takes it."""
    trace, backward = desc.trace, desc.prop_kind == "backward"
    matrices, tensors = matrices_of(trace), desc.tensors
    own = {
        name: dense(dims, data_type_of(desc) if name in matrices else DataType.f32)
        for name, dims in trace.derived.items()
    }
    own |= {f"diff_{name}": dense(dims, DataType.f32) for name, dims in trace.derived.items() if backward}
    for name in {name for prelude in trace.preludes for name in _read_by(prelude)} & tensors.keys():
        if packing_of(tensors[name]):
            return repack_advice(name)
        tensors[name] = plain_layout(name, tensors[name])
    inner = desc.changed(_tensors=(*tensors.items(), *own.items()), trace=replace(trace, preludes=()))
    main = candidates[0].plan(inner, attr, engine)
    return _Composite(main, desc, own, candidates, attr, engine) if isinstance(main, Plan) else main


def _read_by(prelude: Prelude) -> list[str]:
    return [*prelude.graph.windows(Op.vector, Op.product), *(window.tensor for window in prelude.inputs)]


def _sum(target: Window, *terms: Window) -> Prelude:
    return Prelude(sum_of_inputs(len(terms), target.shape[1]), terms, target)


def _diff(window: Window) -> Window:
    return replace(window, tensor=f"diff_{window.tensor}")


class _Composite(Plan):
    def __init__(
        self,
        main: Plan,
        desc: CellDesc,
        own: dict[str, MemoryDesc],
        candidates: Sequence[Implementation],
        attr: Attributes,
        engine: Engine,
    ) -> None:
        super().__init__(main.name, desc, attr, {name: main.layouts[name] for name in desc.tensors})
        self.tape_format, self.own, self.engine = main.tape_format, own, engine
        self._main, self._candidates, self._attr = main, candidates, Attributes(fpmath_mode=attr.fpmath_mode)
        preludes, whole = (
            desc.trace.preludes,
            _Part(main, None, {name: name for name in main.args}),
        )
        if desc.prop_kind != "backward":
            self.parts = [*(self._part(prelude) for prelude in preludes), whole]
            return
        self.parts = [self._part(it, PropKind.forward_training, f"workspace.{n}") for n, it in enumerate(preludes)]
        for name, dims in desc.trace.derived.items() if "diff_weights_overwrite" not in desc.flags else ():
            rest, last = (0,) * (len(dims) - 1), dims[-1]
            everything = Window(f"diff_{name}", (*rest, 0), (math.prod(dims[:-1]), last), ((*rest, last), (*rest, 1)))
            self.parts.append(self._part(_sum(everything)))
        self.parts.append(whole)
        for number, prelude in reversed(list(enumerate(preludes))):
            # Windows may overlap, so an input's gradient is made apart, and then added.
            spares = [Window.whole(f"spare.{number}.{n}", window.shape) for n, window in enumerate(prelude.inputs)]
            own |= {spare.tensor: dense(spare.shape, DataType.f32) for spare in spares}
            self.parts.append(self._part(prelude, PropKind.backward, f"workspace.{number}", spares))
            for window, spare in zip(prelude.inputs, spares):
                if window.tensor not in prelude.graph.fixed:
                    self.parts.append(self._part(_sum(_diff(window), _diff(window), spare)))

    def scratchpad_size(self, extent: Extent) -> int:
        return self._main.scratchpad_size(extent)

    def workspace_size(self, extent: Extent) -> int:
        return self._main.workspace_size(extent)

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        links = [Link(part.plan, part.extent) for part in self.parts]
        ports = [[self._port_of(part.args[name]) for name in part.plan.args] for part in self.parts]
        wiring = Wiring(len(self.args) + len(self.own), lambda steps, batch: ports)
        make = partial(Chain, links, wiring, shares_scratchpads=shares_scratchpads, reports=False)
        return WithOwnMemory(make, self.engine, list(self.own.values()), len(self.args))

    def _port_of(self, argument: str | Window) -> Port:
        """The chain's arguments are the plan's, and then its own tensors."""
        if isinstance(argument, str):
            return Port([*self.args, *self.own].index(argument))
        whole = self.layout_of(argument.tensor)
        return self._port_of(argument.tensor).shifted(argument.offset(byte_strides(whole)))

    def layout_of(self, argument: str | Window) -> MemoryDesc:
        if isinstance(argument, str):
            return self.own.get(argument) or self.layouts[argument]
        whole = self.layout_of(argument.tensor)
        return MemoryDesc((1, *argument.shape), whole.data_type, strides=(0, *argument.strides(whole.strides or ())))

    def _part(
        self,
        prelude: Prelude,
        prop: PropKind = PropKind.forward_inference,
        workspace: str = "",
        spares: Sequence[Window] = (),
    ) -> _Part:
        graph, inputs, output = prelude
        weights = [*graph.windows(Op.vector, Op.product)]
        args: dict[str, str | Window] = {it.tensor: window for it, window in zip(graph.inputs, inputs)}
        args |= {**{name: name for name in weights}, "dst_layer": output}
        if prop == "backward":
            args |= {f"diff_{it.tensor}": spare for it, spare in zip(graph.inputs, spares)} | {
                "diff_dst_layer": _diff(output)
            }
            args |= {f"diff_{name}": f"diff_{name}" for name in weights if name not in graph.fixed}
        tensors, extent = {name: self.layout_of(it) for name, it in args.items()}, Extent(1, output.shape[0])
        data_type = next((type_of(tensors[name]) for name in graph.windows(Op.product)), DataType.f32)
        desc = CellDesc("prelude", Trace(graph), prop, Direction.left2right, tensors, extent, data_type)
        plans = (candidate.plan(desc, self._attr, self.engine) for candidate in self._candidates)
        if not (plan := next((plan for plan in plans if isinstance(plan, Plan)), None)):
            raise Unimplemented(f"no implementation takes the cell's work on {', '.join(_read_by(prelude))}")
        if workspace:
            self.own.setdefault(workspace, MemoryDesc((plan.workspace_size(extent),), "u8", "x"))
        return _Part(plan, extent[:2], args | ({"workspace": workspace} if workspace else {}))
