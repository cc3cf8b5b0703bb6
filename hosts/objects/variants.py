"""Plans and kernels for the instruction sets of an export, none of which the host need have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec

from rnnl.base.errors import Unimplemented
from rnnl.engines.contract.plan import Plan
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import Pool
from rnnl.engines.cpu.abi.fields import Target
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.abi.records import TABLE_LINE
from rnnl.engines.cpu.implementations import CpuPlan, plan_for
from rnnl.engines.cpu.plan import emitters
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.target.dots import Dot
from rnnl.engines.cpu.target.isa import LOOKAHEAD, Isa
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory import buffers
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.engines.memory.memory import Memory, address_of
from rnnl.hosts.objects import processors
from rnnl.hosts.objects.file import X86_64, ObjectFile
from rnnl.hosts.objects.records import Fill, Variant, Variants
from rnnl.primitives.reorder import reorder_once

P = ParamSpec("P")

_MONOTONIC = 1  # Linux's number for that clock


class Edition:
    """What an object file has for one instruction set, while that is being made."""

    def __init__(self, file: ObjectFile, isa: Isa, plans: Sequence[CpuPlan], pool: Symbol) -> None:
        self.file = file
        self.isa = isa
        self.plans = plans
        self.pool = pool
        self.fills: dict[Symbol, Fill] = {}

    def kernels(self, isa: Isa) -> KernelSet:
        return _FiledKernels(isa, self)

    def weights(self, array: Array, plan: Plan, name: str) -> Symbol:
        """An array as one of a plan's arguments. Editions that lay it out alike share it."""
        packed = reorder_once(array, Memory(plan.layouts[name], Engine("cpu", threads=1)))
        return self.file.constant(buffers.bytes_at(address_of(packed), packed.desc.size).tobytes())


def variants_of(
    file: ObjectFile, targets: Sequence[Isa], plans: Sequence[Plan], threads: int, payload: Callable[[Edition], Target]
) -> Variants:
    """A variant for each target that gains on a lesser one. An edition has ``plans``, made anew for its target."""
    pool = new(Pool, hired=threads, run=file.loop("threads"), clock_id=_MONOTONIC)
    vars(pool).update(clock=file.of_libc("clock_gettime"), give_way=file.of_libc("sched_yield"))
    pool_symbol = file.records(pool, is_written=True)
    made = {isa: [_replanned(plan, isa, threads) for plan in plans] for isa in targets}
    names = {isa: [plan.name for plan in own] for isa, own in made.items()}
    variants = []
    for isa in targets:
        if not any(names.get(lesser) == names[isa] for lesser in list(_downward(isa))[1:]):
            edition = Edition(file, isa, made[isa], pool_symbol)
            variant = new(Variant, name=f"{isa.name}\0".encode(), payload=payload(edition))
            variant.needs, variant.fills = processors.needs_of(file, isa), list(edition.fills.values())
            variants.append(variant)
    return new(Variants, all=variants, foresight=processors.foresight(file))


def _downward(isa: Isa | None) -> Iterator[Isa]:
    """A set, and those that it extends."""
    while isa:
        yield isa
        isa = isa.extends


def _replanned(plan: Plan, target: Isa, threads: int) -> CpuPlan:
    if not isinstance(plan, CpuPlan):
        raise Unimplemented(f"only {plan.name} runs this problem, and it has no native code to export")
    operation = plan.choices.operation
    for isa in _downward(target):
        found = plan_for(isa, operation.desc, operation.attr, threads)
        if isinstance(found, CpuPlan):
            return found
    raise Unimplemented(f"{target.name} does not take this problem: {found}")


class _FiledKernels(KernelSet):
    """Kernels that go into an object file, and not into this process."""

    def __init__(self, isa: Isa, edition: Edition) -> None:
        super().__init__(isa, loads=True)
        self._edition, self._file = edition, edition.file

    def loop(self, name: kernels.Loop) -> Symbol:
        return self._file.loop(name)

    def pool(self) -> Symbol:
        return self._edition.pool

    def tile_table(self, dot: Dot) -> Symbol:
        plain = self._emitted(dot.isa, emitters.tiles, dot, 0)
        ahead = self._emitted(dot.isa, emitters.tiles, dot, LOOKAHEAD) if self._file.triple == X86_64 else plain
        table = self._file.variable(plain.name, (dot.lone_rows + 1) * TABLE_LINE)
        self._edition.fills[table] = new(Fill, table=table, plain=plain, looking_ahead=ahead)
        return table

    def _emitted(self, isa: Isa, emitter: Callable[P, str], *arguments: P.args, **keywords: P.kwargs) -> Symbol:
        name = f"{emitter.__name__}{arguments}"
        return self._file.kernel(name, isa.features, lambda: emitter(*arguments, **keywords))
