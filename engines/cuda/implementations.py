"""The GPU's implementations: the persistent kernel for small cells, and a graph of steps for everything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import cast

from rnnl.base.errors import TooLarge
from rnnl.base.lazy import lazy
from rnnl.cells.operations import Op
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import RUNTIME_DIM
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import precision
from rnnl.engines.contract.formulas import Code, FormulaTable
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.plan import Entry, Implementation, Link, Plan, Wiring
from rnnl.engines.cuda.entry import GpuEntry, GpuLink
from rnnl.engines.cuda.plan import compiler
from rnnl.engines.cuda.plan.backward_pass import BackwardPass
from rnnl.engines.cuda.plan.forward_pass import TAPE_FORMAT, Decisions, ForwardPass
from rnnl.engines.cuda.plan.packing import fragments_for
from rnnl.engines.cuda.plan.phases import residence
from rnnl.engines.memory import driver
from rnnl.engines.memory.device_buffers import ALIGNMENT
from rnnl.engines.memory.engine import Engine

_KEPT_SHAPES = 64


def _plan(persistent: bool, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    return plan_for(persistent, desc, attr, driver.device(engine.index).processors, engine.index)


IMPLEMENTATIONS = (
    Implementation("gpu:persistent", partial(_plan, True)),
    Implementation("gpu:steps", partial(_plan, False)),
)


def plan_for(persistent: bool, desc: RnnDesc, attr: Attributes, processors: int, index: int = 0) -> GpuPlan | str:
    """The plan for a device with so many multiprocessors, or the reason for declining."""
    if objection := precision.objection(desc, attr):
        return objection
    try:
        operation = Operation(desc, attr, unrolls=True)
        for backward in _passes_run_by(operation):  # their kernels may be too large, too
            _ = operation.backward if backward else operation.forward
    except TooLarge:
        return "the GPU engine has no kernels for large values with several axes, such as matrix states and attention"
    if operation.graph.windows(Op.take):
        return "the GPU engine has no kernel for a lookup in a table"
    if persistent:
        if operation.scheme != "float":
            return "it is for floats only"
        for backward in _passes_run_by(operation):
            fit = residence(operation, backward)
            if isinstance(fit, str):
                return fit
    fragments = {name: fragments_for(operation, name) for name in operation.matrices}
    layouts = operation.layouts(fragments)
    if isinstance(layouts, str):
        return layouts
    return GpuPlan(Decisions(operation, layouts, fragments, persistent, processors), index)


def _passes_run_by(operation: Operation) -> list[bool]:
    """For each program that an operation runs, whether it is the backward one."""
    if not operation.is_backward:
        return [False]
    return [True, False] if operation.interval else [True]


class GpuPlan(Plan):
    tape_format = TAPE_FORMAT

    def __init__(self, decisions: Decisions, index: int) -> None:
        self.operation = operation = decisions.operation
        name = "gpu:persistent" if decisions.persistent else "gpu:steps"
        super().__init__(name, operation.desc, operation.attr, decisions.layouts)
        self.index = index
        self._compiled = False
        self.laid_out = partial(BackwardPass if self.operation.is_backward else ForwardPass, decisions)
        self._sizes = lru_cache(_KEPT_SHAPES)(partial(_sizes, self.laid_out))  # where no formula serves

    def scratchpad_size(self, extent: Extent) -> int:
        return self._size(0, extent)

    def workspace_size(self, extent: Extent) -> int:
        return self._size(1, extent)

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        links, wiring, _ = self.linked()
        return _entry(links, wiring)

    def joined(self, links: Sequence[Link], wiring: Wiring, shares_scratchpads: bool) -> Entry | None:
        return _entry(links, wiring) if all(isinstance(link.plan, GpuPlan) for link in links) else None

    def as_link(self) -> GpuLink:
        """The kernels of every T and N are loaded now, as loading one later could wait for the device."""
        operation = self.operation
        extent = operation.problem.extent
        if not self._compiled:
            one_step = extent._replace(steps=1, batch=1 if extent.batch == RUNTIME_DIM else extent.batch)
            for command in self.laid_out(one_step).build().singles():
                compiler.loaded(driver.device(self.index), command.recipe)
            self._compiled = True
        checks = operation.is_backward or "seq_lengths" in self.args
        return GpuLink(self.laid_out, extent, self.args, bool(operation.interval), checks)

    def _size(self, which: int, extent: Extent) -> int:
        steps, batch, _, _ = extent
        if not isinstance(steps, int):  # a chain asks with formulas
            return _sizes(self.laid_out, extent)[which]
        if steps and batch and not self.operation.interval:
            return self._size_functions[which](steps, batch)
        return self._sizes(extent)[which]

    @lazy
    def _size_functions(self) -> list[Callable[[int, int], int]]:
        formulas, extent = FormulaTable(), self.operation.problem.extent
        given = [
            own if own != RUNTIME_DIM else formula for own, formula in zip(extent, (formulas.steps, formulas.batch))
        ]
        sizes = _sizes(self.laid_out, Extent._make([*given, *extent[2:]]))
        return [Code(formulas, [size]).function(size) for size in sizes]


def _entry(links: Sequence[Link], wiring: Wiring) -> GpuEntry:
    plans = [cast(GpuPlan, link.plan) for link in links]
    return GpuEntry(driver.device(plans[0].index), [plan.as_link() for plan in plans], wiring)


def _sizes(lay_out: Callable[[Extent], ForwardPass], extent: Extent) -> tuple[int, int]:
    """The bytes of the scratchpad and of the workspace, with room to align them."""
    laid_out = lay_out(extent)
    return laid_out.scratch.size + ALIGNMENT, laid_out.workspace.size + ALIGNMENT
