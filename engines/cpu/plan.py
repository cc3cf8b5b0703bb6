"""The tuned implementations, one for each instruction set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, packed, packing_of, type_of
from rnnl.descriptors.rnn_desc import RnnDesc, sizes_of
from rnnl.descriptors.tensors import MATRICES, Sizes
from rnnl.engines.cells import stages_of
from rnnl.engines.cpu import isa as instruction_sets
from rnnl.engines.cpu import pool, schedule
from rnnl.engines.cpu.backward_job import BackwardJob
from rnnl.engines.cpu.dots import dot_for
from rnnl.engines.cpu.forward_job import ForwardJob, pitch
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.partition import Machine
from rnnl.engines.cpu.problem import Problem
from rnnl.engines.cpu.program import FILLER, SCRATCHPAD, ZEROS
from rnnl.engines.runtime import buffers, machine, precision, strips
from rnnl.engines.runtime.buffers import CACHE_LINE, Array
from rnnl.engines.runtime.contents import Contents
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory, address_of, array_of
from rnnl.engines.runtime.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice

_KEPT_SHAPES = 16


def implementations() -> list[Implementation]:
    return [Implementation(f"cpu:{isa.name}", partial(_plan, isa)) for isa in instruction_sets.allowed()]


def _plan(isa: Isa, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    if reason := precision.objection(desc, attr):
        return reason
    layouts, matrices, dots = {}, {}, {}
    for name, tensor in desc.tensors.items():
        if name in MATRICES:
            stored = DataType.bf16 if precision.allows_bf16_products(desc, attr) else type_of(tensor)
            dots[name] = dot_for(isa, stored, precision.scheme_of(desc, attr) == "static")
            matrices[name] = packed(tensor, strips.strips_for(desc, attr, name, dots[name].weave))
        if packing_of(tensor) and tensor != matrices.get(name):
            return repack_advice(name)
        layouts[name] = matrices[name] if name in MATRICES and not tensor.strides else plain_layout(name, tensor)
    if dots["weights_iter"].isa.name != isa.name:
        return f"it adds no instruction for {dots['weights_iter'].weave.stored} products"
    if isa.amx and not instruction_sets.amx_is_granted():
        return "the operating system refuses AMX"
    host = Machine(engine.threads, isa.lanes, machine.caches())
    return CpuPlan(Problem(desc, attr, layouts, matrices, dots, stages_of(desc), isa, host))


class CpuPlan(Plan):
    tape_format = "cpu"

    def __init__(self, problem: Problem) -> None:
        self.problem, self.name, self.layouts = problem, f"cpu:{problem.isa.name}", problem.layouts
        self._compiled = False

    def job(self, sizes: Sizes, loads: bool = True) -> ForwardJob:
        kind = BackwardJob if self.problem.desc.prop_kind == "backward" else ForwardJob
        return kind(self.problem, sizes, Kernels(self.problem.isa, loads))

    def scratchpad_size(self, sizes: Sizes) -> int:
        return self.job(sizes, loads=False).program.scratch.size + CACHE_LINE  # room to align it

    def workspace_size(self, sizes: Sizes) -> int:
        return self.problem.workspace_size(sizes)

    def compile(self) -> Callable[[], Executor]:
        if not self._compiled:  # laying a job out loads its kernels, and all sizes have the same ones
            pool.workers()
            self.job(Sizes._make(1 if size == RUNTIME_DIM else size for size in sizes_of(self.problem.desc)))
            self._compiled = True
        return partial(_Executor, self)


class _Call:
    """A job for one T and N, ready to run."""

    def __init__(self, plan: CpuPlan, sizes: Sizes) -> None:
        self.job = plan.job(sizes)
        self.contents = Contents(plan.problem.desc, plan.problem.attr, plan.tape_format, sizes)
        self.addresses: dict[str, int] = {}
        self.run = self.job.program.runner()

    def follow(self, validity: Array) -> None:
        self._tables, longest = schedule.fill(self.job.job.schedule, validity)
        self.job.set_longest(longest)


class _Executor:
    def __init__(self, plan: CpuPlan) -> None:
        self._plan = plan
        self._calls: dict[Sizes, _Call] = {}
        self._own: dict[str, Array] = {}  # buffers that only ever grow, so that memory stays flat
        self._own_addresses: dict[str, int] = {}

    def bind(self, stream: Stream, memories: Mapping[str, Memory], sizes: Sizes) -> Run:
        call = self._calls.get(sizes) or self._prepare(sizes, SCRATCHPAD not in memories)
        addresses = self._own_addresses | {name: address_of(memory) for name, memory in memories.items()}
        addresses[SCRATCHPAD] += -addresses[SCRATCHPAD] % CACHE_LINE
        if addresses != call.addresses:
            call.job.program.point_at(addresses)
            call.addresses = addresses

        unpacked = [self._packer(name, offset, memories) for name, offset in call.job.plain_integers.items()]

        alive = self, memories
        if not unpacked and call.contents.is_idle:  # a single step is short enough for each Python call to count
            return partial(call.run, alive)

        def work(validity: Array | None, alive: object = alive) -> None:
            for pack in unpacked:
                pack()
            if validity is not None:
                call.follow(validity)
            call.run()

        return call.contents.guard(memories, work)

    def _packer(self, name: str, offset: int, memories: Mapping[str, Memory]) -> Run:
        """Plain s8 weights need their compensation too, which is the work of a reorder."""
        scratchpad = array_of(memories[SCRATCHPAD]) if SCRATCHPAD in memories else self._own[SCRATCHPAD]
        target = scratchpad[-buffers.address_of(scratchpad) % CACHE_LINE + offset :]
        return partial(strips.pack, array_of(memories[name]), self._plan.problem.packed[name], target)

    def _prepare(self, sizes: Sizes, owns_scratchpad: bool) -> _Call:
        call = _Call(self._plan, sizes)
        problem = self._plan.problem
        zero = int(precision.zero_state(problem.desc, problem.attr)) + problem.lift
        for name, value in ((ZEROS, 0), (FILLER, zero)):
            self._reserve(name, pitch(max(sizes.input, sizes.initial, sizes.hidden, sizes.state)))
            self._own[name].view(np.uint8 if problem.held_size == 1 else np.int16)[:] = value
        if owns_scratchpad:
            self._reserve(SCRATCHPAD, call.job.program.scratch.size)
        if len(self._calls) == _KEPT_SHAPES:
            del self._calls[next(iter(self._calls))]
        self._calls[sizes] = call
        return call

    def _reserve(self, name: str, size: int) -> None:
        if name not in self._own or len(self._own[name]) < size:
            self._own[name] = buffers.allocate(name, size)
            self._own_addresses[name] = buffers.address_of(self._own[name])
