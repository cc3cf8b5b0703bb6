"""The GPU's implementations: the persistent kernel for small cells, and a graph of steps for everything."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial

from rnnl.base.errors import TooLarge
from rnnl.cells.operations import Op
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import RUNTIME_DIM
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import precision
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.plan import Entry, Implementation, Plan
from rnnl.engines.cuda.entry import GpuEntry, PlannedCall
from rnnl.engines.cuda.plan import compiler
from rnnl.engines.cuda.plan.backward_pass import BackwardPass
from rnnl.engines.cuda.plan.forward_pass import TAPE_FORMAT, Decisions, ForwardPass
from rnnl.engines.cuda.plan.packing import fragments_for
from rnnl.engines.cuda.plan.phases import residence
from rnnl.engines.memory import driver
from rnnl.engines.memory.device_buffers import ALIGNMENT
from rnnl.engines.memory.engine import Engine

_KEPT_SHAPES = 64  # as lists on the host, which only spare Python the planning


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
        _ = operation.forward, operation.is_backward and operation.backward  # which may be too large, too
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
        self._index = index
        self._compiled = False
        self.laid_out = partial(BackwardPass if self.operation.is_backward else ForwardPass, decisions)
        self._sizes = lru_cache(_KEPT_SHAPES)(partial(_sizes, self.laid_out))  # every training call asks

    def scratchpad_size(self, extent: Extent) -> int:
        return self._sizes(extent)[0]

    def workspace_size(self, extent: Extent) -> int:
        return self._sizes(extent)[1]

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        """A new entry. The kernels of every T and N are loaded now, as loading one later could wait for the device."""
        device = driver.device(self._index)
        extent = self.operation.problem.extent
        if not self._compiled:
            one_step = extent._replace(steps=1, batch=1 if extent.batch == RUNTIME_DIM else extent.batch)
            for recipe in self.laid_out(one_step).build().recipes():
                compiler.loaded(device, recipe)
            self._compiled = True
        return GpuEntry(device, lru_cache(_KEPT_SHAPES)(self._call), self)

    def _call(self, extent: Extent) -> PlannedCall:
        laid_out = self.laid_out(extent)
        return PlannedCall(laid_out.build(), laid_out.scratch.size)


def _sizes(lay_out: Callable[[Extent], ForwardPass], extent: Extent) -> tuple[int, int]:
    """The bytes of the scratchpad and of the workspace, with room to align them."""
    laid_out = lay_out(extent)
    return laid_out.scratch.size + ALIGNMENT, laid_out.workspace.size + ALIGNMENT
