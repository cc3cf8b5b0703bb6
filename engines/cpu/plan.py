"""The tuned implementations, one for each instruction set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, packed, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc, extent_of
from rnnl.descriptors.tensors import Extent, is_weight
from rnnl.engines.cpu import isa as instruction_sets
from rnnl.engines.cpu import pool, ranking
from rnnl.engines.cpu.backward_layout import BackwardLayout
from rnnl.engines.cpu.choices import Choices
from rnnl.engines.cpu.dots import dot_for
from rnnl.engines.cpu.forward_layout import ForwardLayout
from rnnl.engines.cpu.frame import pitch
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.launches import FILLER, SCRATCHPAD, ZEROS
from rnnl.engines.cpu.partition import Machine, work_of
from rnnl.engines.runtime import buffers, machine, precision, strips
from rnnl.engines.runtime.buffers import CACHE_LINE, Array
from rnnl.engines.runtime.contents import Contents, Validity
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory, address_of, array_of
from rnnl.engines.runtime.operation import Operation
from rnnl.engines.runtime.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice

_KEPT_SHAPES = 16


def implementations() -> list[Implementation]:
    return [Implementation(f"cpu:{isa.name}", partial(_plan, isa)) for isa in instruction_sets.allowed()]


def _plan(isa: Isa, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    if reason := precision.objection(desc, attr):
        return reason
    operation, layouts, matrices, dots = Operation(desc, attr), {}, {}, {}
    for name, tensor in desc.tensors.items():
        if name in operation.matrices:
            stored = DataType.bf16 if precision.allows_bf16_products(desc, attr) else type_of(tensor)
            dots[name] = dot_for(isa, stored, operation.scheme == "static")
            matrices[name] = packed(tensor, strips.strips_for(operation, name, dots[name].weave))
        packs = not tensor.strides and operation.can_be_packed(name)
        layouts[name] = matrices[name] if packs else plain_layout(name, tensor)
        if packing_of(tensor) and (not packs or tensor != matrices[name]):
            return repack_advice(name)
    dot = min(dots.values(), key=lambda dot: dot.weave.stored.itemsize, default=dot_for(isa, DataType.f32))
    if dot.isa.name != isa.name:
        return f"it adds no instruction for {dot.weave.stored} products"
    if isa.amx and not instruction_sets.amx_is_granted():
        return "the operating system refuses AMX"
    work = work_of(operation.backward if operation.is_backward else operation.forward)
    work = work._replace(interval=operation.interval, weight_size=dot.weave.stored.itemsize, speed=dot.speed)
    host = Machine(engine.threads, isa.lanes, machine.caches())
    return CpuPlan(Choices(operation, layouts, matrices, dots, dot, isa, host, work))


class CpuPlan(Plan):
    tape_format = "cpu"

    def __init__(self, choices: Choices) -> None:
        self.choices, self.name, self.layouts = choices, f"cpu:{choices.isa.name}", choices.layouts
        self._compiled = False

    def laid_out(self, extent: Extent, loads: bool = True) -> ForwardLayout:
        kind = BackwardLayout if self.choices.operation.is_backward else ForwardLayout
        return kind(self.choices, extent, Kernels(self.choices.isa, loads))

    def scratchpad_size(self, extent: Extent) -> int:
        return self.laid_out(extent, loads=False).launches.scratch.size + CACHE_LINE  # room to align it

    def workspace_size(self, extent: Extent) -> int:
        return self.choices.workspace_size(extent)

    def compile(self) -> Callable[[], Executor]:
        if not self._compiled:  # laying a job out loads its kernels, and all sizes have the same ones
            pool.workers()
            extent = extent_of(self.choices.operation.desc)
            self.laid_out(Extent._make(1 if size == RUNTIME_DIM else size for size in extent))
            self._compiled = True
        return partial(_Executor, self)


class _Call:
    """A job for one T and N, ready to run."""

    def __init__(self, plan: CpuPlan, extent: Extent) -> None:
        self.layout = plan.laid_out(extent)
        self.contents = Contents(plan.choices.operation, plan.tape_format, extent)
        self.run = self.layout.launches.runner()

    def follow(self, validity: Validity) -> None:
        if validity.steps is not None:
            self._tables, longest = ranking.fill(self.layout.job.ranking, validity.steps)
            self.layout.set_longest(longest)
        if validity.resets is not None:
            self.layout.job.ranking.resets = buffers.address_of(validity.resets)


class _Executor:
    def __init__(self, plan: CpuPlan) -> None:
        self._plan = plan
        self._calls: dict[Extent, _Call] = {}
        self._own: dict[str, Array] = {}  # buffers that only ever grow, so that memory stays flat
        self._own_addresses: dict[str, int] = {}

    def bind(self, stream: Stream, memories: Mapping[str, Memory], extent: Extent) -> Run:
        call = self._calls.get(extent) or self._prepare(extent, SCRATCHPAD not in memories)
        addresses = self._own_addresses | {name: address_of(memory) for name, memory in memories.items()}
        addresses[SCRATCHPAD] += -addresses[SCRATCHPAD] % CACHE_LINE
        call.layout.launches.point_at(addresses)
        unpacked = [self._packer(name, offset, memories) for name, offset in call.layout.plain_integers.items()]

        alive = self, memories
        if not unpacked and call.contents.is_idle:  # a single step is short enough for each Python call to count
            return partial(call.run, alive)

        def work(validity: Validity, alive: object = alive) -> None:
            for pack in unpacked:
                pack()
            call.follow(validity)
            call.run()

        return call.contents.guard(memories, work)

    def _packer(self, name: str, offset: int, memories: Mapping[str, Memory]) -> Run:
        """Plain s8 weights need their compensation too, which is the work of a reorder."""
        scratchpad = array_of(memories[SCRATCHPAD]) if SCRATCHPAD in memories else self._own[SCRATCHPAD]
        target = scratchpad[-buffers.address_of(scratchpad) % CACHE_LINE + offset :]
        return partial(strips.pack, array_of(memories[name]), self._plan.choices.packed[name], target)

    def _prepare(self, extent: Extent, owns_scratchpad: bool) -> _Call:
        call, choices = _Call(self._plan, extent), self._plan.choices
        operation = choices.operation
        zero = int(precision.zero_state(operation.desc, operation.attr)) + choices.lift
        weights = [dim for name, layout in choices.layouts.items() if is_weight(name) for dim in layout.dims]
        for name, value in ((ZEROS, 0), (FILLER, zero)):
            if name not in self._own:
                self._reserve(name, pitch(max([*(node.width for node in operation.graph.nodes), *weights])))
                self._own[name].view(np.uint8 if choices.held_size == 1 else np.int16)[:] = value
        if owns_scratchpad:
            self._reserve(SCRATCHPAD, call.layout.launches.scratch.size)
        if len(self._calls) == _KEPT_SHAPES:
            del self._calls[next(iter(self._calls))]
        self._calls[extent] = call
        return call

    def _reserve(self, name: str, size: int) -> None:
        if name not in self._own or len(self._own[name]) < size:
            self._own[name] = buffers.allocate(name, size)
            self._own_addresses[name] = buffers.address_of(self._own[name])
