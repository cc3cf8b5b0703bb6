"""The object file of a program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from rnnl.descriptors.tensors import is_weight
from rnnl.engines.contract.formulas import FormulaTable, Size
from rnnl.engines.contract.plan import Link, Wiring
from rnnl.engines.contract.strips import View, dense_strides
from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.chains import chained
from rnnl.engines.cpu.abi.fields import Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.implementations import CpuPlan
from rnnl.engines.cpu.plan.forward_layout import ForwardLayout
from rnnl.engines.cpu.plan.launches import Copy, transfer
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.hosts import calls
from rnnl.hosts.c.programs import BATCH, STEPS, Move, Program, Route
from rnnl.hosts.c.records import STATUSES, Calls, Field, Library
from rnnl.hosts.c.regions import region_for
from rnnl.hosts.objects.file import ObjectFile
from rnnl.hosts.objects.processors import targets_named
from rnnl.hosts.objects.variants import Edition, variants_of
from rnnl.hosts.records import EmbeddedCall

_FUNCTIONS = {  # their types as the header has them; a pointer is passed as an i64 is
    "context_size": ("i64", ["i64"] * 2),
    "init": ("i32", ["i64"] * 4),
    "run": ("i32", ["i64"] * 4),
    "error": ("i64", ["i32"]),
    "isa": ("i64", ["i64"]),
}


def object_of(name: str, program: Program, targets: Iterable[str] | None) -> bytes:
    triple, instruction_sets = targets_named(targets)
    file, builder = ObjectFile(triple), _Builder(program)
    plans = [link.plan for route in (program.whole, program.ragged) for link in route.links if isinstance(link, Link)]
    library = new(Library, variants=variants_of(file, instruction_sets, plans, 1, builder.calls))

    sizes = [(tensor, tensor.width * F32) for tensor in program.tensors]
    fields = [
        new(Field, is_written=tensor.is_written, **{"by_slot" if STEPS in tensor.shape else "by_row": size})
        for tensor, size in sizes
    ]
    library.fields = [*fields, new(Field, by_row=np.int32().itemsize)]
    formulas = FormulaTable()
    spares = [[(formulas, size(formulas.steps, formulas.batch))] for size in program.spares]
    library.regions = [region_for(sizes) for sizes in (builder.scratchpads, builder.tables, *spares)]
    library.image_bytes = builder.image_bytes
    library.needs_lengths = program.needs_lengths
    library.checks = program.checks.slot if program.checks else 0
    library.messages = "".join(f"{text}\0" for text in (*STATUSES.values(), "no status of this library")).encode()

    root = file.records(library, is_written=False)
    for function, signature in _FUNCTIONS.items():
        file.publish(f"{name}_{function}", *signature, file.native("c.functions", function), root)
    for tensor, array in program.initial.items():
        file.constant(array.astype("<f4").tobytes(), f"{name}_initial_{tensor}")
    return file.content()


class _Builder:
    """Lays the calls of each edition out, and notes what memory they need."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.scratchpads: list[tuple[FormulaTable, Size]] = []
        self.tables: list[tuple[FormulaTable, Size]] = []
        self.image_bytes = 0

    def calls(self, edition: Edition) -> Calls:
        plans = iter(edition.plans)
        whole, ragged = (self._call(edition, route, plans) for route in (self._program.whole, self._program.ragged))
        return new(Calls, whole=whole, ragged=ragged)

    def _call(self, edition: Edition, route: Route, plans: Iterator[CpuPlan]) -> EmbeddedCall:
        addresses: list[int | Symbol] = [0] * (self._program.first_weight + len(self._program.weights))
        templates = []
        for link, ports in zip(route.links, route.ports(1, 1)):
            if isinstance(link, Move):
                templates.append(_template_of_move(edition, link))
                continue
            plan = next(plans)
            templates.append(self._template(edition, plan))
            for name, (slot, _) in zip(plan.args, ports):
                if slot >= self._program.first_weight and not addresses[slot]:
                    addresses[slot] = self._weights(edition, plan, name, slot)
        extents = [link.extent if isinstance(link, Link) else None for link in route.links]
        template = chained(extents, templates, Wiring(len(addresses), route.ports), edition.file.loop("chain"))
        call = calls.embedded(template, addresses)
        self.image_bytes = max(self.image_bytes, call.image_bytes)
        return call

    def _template(self, edition: Edition, plan: CpuPlan) -> Template:
        kernels = edition.kernels(plan.choices.isa)
        layout = ForwardLayout(plan.choices, kernels)
        call = layout.call_record()
        self.scratchpads.append((layout.formulas, call.scratchpad_needed))
        self.tables.append((layout.formulas, call.tables_needed))
        return Template(call, layout.formulas, plan.names, kernels.loop("entry"))

    def _weights(self, edition: Edition, plan: CpuPlan, name: str, slot: int) -> Symbol:
        """A prelude takes only a window of a tensor, as its input. Such a tensor is dense."""
        array = self._program.weights[slot - self._program.first_weight]
        return edition.weights(array, plan, name) if is_weight(name) else edition.file.constant(array.tobytes())


def _template_of_move(edition: Edition, move: Move) -> Template:
    formulas, kernels = FormulaTable(), edition.kernels(edition.isa)
    extent = {STEPS: formulas.steps, BATCH: formulas.batch}
    dims = tuple(extent[dim] if isinstance(dim, str) else dim for dim in move.shape)
    shape = cast(tuple[int, ...], dims)  # a view takes formulas too
    source, target = (View(0, shape, dense_strides(shape, kind.itemsize)) for kind in (move.source, move.target))
    if move.reverses:
        axis = move.shape.index(STEPS)
        strides = [0 - stride if number == axis else stride for number, stride in enumerate(source.strides)]
        source = View((shape[axis] - 1) * source.strides[axis], source.shape, tuple(strides))
    kernel = kernels.move(move.target, move.source)
    copy = Copy(Relocation("target"), target, Relocation("source"), source, kernel, keeps_order=True)
    call = new(CallRecord, steps=-1, stamp=bytes(32), pool=kernels.pool(), threads=1)
    call.validity.by_row = call.resets.by_row = -1
    call.launches = [changed(launch, pool=call.pool) for launch in transfer(kernels, [copy], 1)]
    return Template(call, formulas, ("source", "target"), kernels.loop("entry"))
