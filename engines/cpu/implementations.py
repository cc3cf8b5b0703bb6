"""The tuned implementations, one for each instruction set."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from rnnl.base.lazy import lazy
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import packed, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract import precision, strips
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.peaks import Peak
from rnnl.engines.contract.plan import Entry, Implementation, Link, Plan, Wiring
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.calls import SCRATCHPAD, CpuEntry, EntryWithGivenScratchpad, Template
from rnnl.engines.cpu.abi.chains import chained
from rnnl.engines.cpu.plan.backward_layout import BackwardLayout
from rnnl.engines.cpu.plan.choices import TAPE_FORMAT, Choices
from rnnl.engines.cpu.plan.forward_layout import ForwardLayout
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.plan.partition import Machine, with_replay, work_of
from rnnl.engines.cpu.target import isa as instruction_sets
from rnnl.engines.cpu.target.dots import dot_for
from rnnl.engines.cpu.target.isa import Isa
from rnnl.engines.memory.buffers import CACHE_LINE
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import machine


def implementations() -> list[Implementation]:
    return [Implementation(f"cpu:{isa.name}", partial(_plan, isa)) for isa in instruction_sets.allowed()]


def _plan(isa: Isa, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    plan = plan_for(isa, desc, attr, engine.threads)
    is_refused = isinstance(plan, Plan) and isa.amx and not instruction_sets.amx_is_granted()
    return "the operating system refuses AMX" if is_refused else plan


def plan_for(isa: Isa, desc: RnnDesc, attr: Attributes, threads: int) -> CpuPlan | str:
    """The plan for one instruction set, which the host need not have; or the reason why it declines the problem."""
    if reason := precision.objection(desc, attr):
        return reason
    operation = Operation(desc, attr)
    matrices, dots = {}, {}
    for name, tensor in desc.tensors.items():
        if name in operation.matrices:
            stored = DataType.bf16 if precision.allows_bf16_products(desc, attr) else type_of(tensor)
            dots[name] = dot_for(isa, stored, operation.scheme == "static")
            matrices[name] = packed(tensor, strips.strips_for(operation, name, dots[name].weave))
    layouts = operation.layouts({name: packing_of(matrix) for name, matrix in matrices.items()})
    if isinstance(layouts, str):
        return layouts
    dot = min(dots.values(), key=lambda dot: dot.weave.stored.itemsize, default=dot_for(isa, DataType.f32))
    if dot.isa.name != isa.name:
        return f"it adds no instruction for {dot.weave.stored} products"
    work = work_of(operation.backward if operation.is_backward else operation.forward)
    work = work._replace(interval=operation.interval, weight_size=dot.weave.stored.itemsize, speed=dot.speed)
    work = work._replace(may_wave=not operation.interval, stops=operation.stops)
    if operation.is_backward and operation.interval:
        work = with_replay(work, operation.forward)
    host = Machine(threads, isa.lanes, machine.caches())
    kept = operation.forward.state_floats() if operation.interval else operation.forward.tape_floats()
    return CpuPlan(Choices(operation, layouts, matrices, dots, dot, isa, host, work, kept))


def template_of(links: Sequence[Link], wiring: Wiring) -> Template | None:
    """The template of a whole chain, or None unless all its plans are the CPU's, with the library's scratchpads."""
    plans = [link.plan for link in links if isinstance(link.plan, CpuPlan) and SCRATCHPAD not in link.plan.args]
    if len(plans) < len(links):
        return None
    return chained([link.extent for link in links], [plan._compiled for plan in plans], wiring, kernels.loop("chain"))


class CpuPlan(Plan):
    tape_format = TAPE_FORMAT

    def __init__(self, choices: Choices) -> None:
        super().__init__(f"cpu:{choices.isa.name}", choices.operation.desc, choices.operation.attr, choices.layouts)
        self.choices = choices
        self.names = tuple(name for name in self.args if name != SCRATCHPAD)  # whose address is passed separately

    def scratchpad_size(self, extent: Extent) -> int:
        return self._scratchpad.up_to(extent.steps, extent.batch) + CACHE_LINE  # room to align it

    def scratchpad_needed(self, steps: int, batch: int) -> int:
        """The bytes for just this T and N."""
        return self._scratchpad.exactly(steps, batch) + CACHE_LINE

    def workspace_size(self, extent: Extent) -> int:
        return self.choices.workspace_size(extent)

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        if SCRATCHPAD in self.args:
            return EntryWithGivenScratchpad(self._compiled, self._scratchpad.up_to)
        return CpuEntry(self._compiled, shares_scratchpads)

    def joined(self, links: Sequence[Link], wiring: Wiring, shares_scratchpads: bool) -> Entry | None:
        template = template_of(links, wiring)
        return CpuEntry(template, shares_scratchpads) if template else None

    @lazy
    def _scratchpad(self) -> Peak:
        """The size of the scratchpad, found without compiling anything."""
        layout = self._laid_out(loads=False)
        return Peak(layout.formulas, layout.scratch.size)

    @lazy
    def _compiled(self) -> Template:
        """The template of a call. Making it compiles or loads the kernels."""
        layout = self._laid_out(loads=True)
        return Template(layout.call_record(), layout.formulas, self.names)

    def _laid_out(self, loads: bool) -> ForwardLayout:
        kind = BackwardLayout if self.choices.operation.is_backward else ForwardLayout
        return kind(self.choices, KernelSet(self.choices.isa, loads))
