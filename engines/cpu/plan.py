"""The tuned implementations, one for each instruction set."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import packed, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import MATRICES, Sizes
from rnnl.engines import buffers, machine
from rnnl.engines.buffers import CACHE_LINE, Array
from rnnl.engines.cells import stages_of
from rnnl.engines.contents import Contents
from rnnl.engines.cpu import isa as instruction_sets
from rnnl.engines.cpu import kernels, pool, schedule
from rnnl.engines.cpu.backward_job import BackwardJob
from rnnl.engines.cpu.forward_job import ForwardJob, Kernels, Problem, interval_of, pitch, workspace_size
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.partition import Machine
from rnnl.engines.cpu.program import SCRATCHPAD, ZEROS
from rnnl.engines.engine import Engine, Stream
from rnnl.engines.memory import Memory, address_of
from rnnl.engines.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice
from rnnl.engines.precision import objection
from rnnl.engines.strips import Weave, strips_for

_KEPT_SHAPES = 16


def implementations() -> list[Implementation]:
    return [Implementation(f"cpu:{isa.name}", partial(_plan, isa)) for isa in instruction_sets.allowed()]


def _plan(isa: Isa, desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    for name, tensor in desc.tensors.items():
        if name in MATRICES and tensor.data_type != "f32":
            return objection(desc, attr) or "it takes f32 only"
        if packing_of(tensor) and (
            name not in MATRICES or packing_of(tensor) != strips_for(desc, attr, name, Weave(DataType.f32))
        ):
            return repack_advice(name)
    return objection(desc, attr) or CpuPlan(isa, desc, attr, engine.threads)


class CpuPlan(Plan):
    tape_format = "cpu"

    def __init__(self, isa: Isa, desc: RnnDesc, attr: Attributes, threads: int) -> None:
        self.name = f"cpu:{isa.name}"
        self.layouts = {
            name: packed(tensor, strips_for(desc, attr, name, Weave(DataType.f32)))
            if name in MATRICES and tensor.format_kind == "any"
            else plain_layout(name, tensor)
            for name, tensor in desc.tensors.items()
        }
        host = Machine(threads, isa.lanes, machine.caches())
        self.problem = Problem(desc, attr, self.layouts, stages_of(desc), isa, host)
        self._kernels = Kernels()

    def job(self, sizes: Sizes) -> ForwardJob:
        kind = BackwardJob if self.problem.desc.prop_kind == "backward" else ForwardJob
        return kind(self.problem, sizes, self._kernels)

    def scratchpad_size(self, sizes: Sizes) -> int:
        return self.job(sizes).program.scratch.size + CACHE_LINE  # room to align it

    def workspace_size(self, sizes: Sizes) -> int:
        return workspace_size(self.problem, sizes)

    def compile(self) -> Callable[[], Executor]:
        if not self._kernels.loop:
            pool.workers()
            self._kernels = self._load_kernels()
        return partial(_Executor, self)

    def _load_kernels(self) -> Kernels:
        desc, _, layouts, stages, isa, _ = self.problem
        backward, checkpoints = desc.prop_kind == "backward", bool(interval_of(self.problem))
        taped = checkpoints if backward else desc.prop_kind == "forward_training" and not checkpoints
        indices = range(len(stages))
        transfers = (
            backward
            or desc.direction == "bidirectional_sum"
            or any(layouts[n].strides for n in MATRICES if n in layouts)
        )
        return Kernels(
            loop=kernels.loop("backward" if backward else "forward"),
            transfer=kernels.loop("transfer") if transfers else 0,
            tiles=kernels.tile_table(isa),
            move=kernels.move(isa),
            forward_cells=tuple(kernels.forward_cell(isa, stages, i, taped) for i in indices if taped or not backward),
            backward_cells=tuple(kernels.backward_cell(isa, stages, i) for i in indices if backward),
        )


class _Call:
    """A job for one T and N, ready to run."""

    def __init__(self, plan: CpuPlan, sizes: Sizes) -> None:
        self.job = plan.job(sizes)
        self.contents = Contents(plan.problem.desc, plan.problem.attr, plan.tape_format, sizes)
        self.addresses: dict[str, int] = {}
        self._runners = self.job.program.runners()

    def run(self, validity: Array | None) -> None:
        if validity is not None:
            self._tables, longest = schedule.fill(self.job.job.schedule, validity)
            self.job.set_longest(longest)
        for runner in self._runners:
            runner()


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

        def work(validity: Array | None, alive: object = (self, memories)) -> None:
            call.run(validity)

        return call.contents.guard(memories, work)

    def _prepare(self, sizes: Sizes, owns_scratchpad: bool) -> _Call:
        call = _Call(self._plan, sizes)
        self._reserve(ZEROS, pitch(max(sizes.input, sizes.initial, sizes.hidden, sizes.state)))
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
