"""A traced cell as a program for C."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rnnl.cells.recording.records import Match
from rnnl.cells.tracing.integers import CHECKS, check_given
from rnnl.cells.tracing.trace import target_of
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract.plan import Port
from rnnl.engines.memory.buffers import dtype_of
from rnnl.frontends.shared.array_scanner import Arguments, scanner_for
from rnnl.hosts.c.programs import BATCH, STEPS, Program, Tensor

# For each role: the name of its fields, their first axes, and whether they are written.
_ROLES = {
    "src_layer": ("x", (STEPS, BATCH), False),
    "dst_layer": ("y", (STEPS, BATCH), True),
    "src_iter": ("state", (BATCH,), True),
    "constants": ("constants", (BATCH,), False),
}


def program_of(name: str, match: Match, given: Arguments) -> Program:
    trace = match.cached.trace
    by_rows = tuple(storage._replace(is_transposed=False) for storage in given.signature.storages)
    scanner, stored = scanner_for(name, match.cached, type(given.signature)(given.signature.example, by_rows), False)
    names = [name for name in (*scanner.arguments, *trace.output_shapes) if name != CHECKS]
    tensors: dict[str, Tensor] = {}
    for role in _ROLES:
        own = [name for name in names if name.partition(".")[0] == role]
        tensors |= {name: _tensor(role, name, own, stored[name].shape, stored[name].returned.kind) for name in own}
    program = Program(list(tensors.values()), [f"The cell {name}. Its states have no default: set them first."])

    ports = {name: program.inside(tensor, scanner.types[name]) for name, tensor in tensors.items()}
    ports |= {target_of(name): port for name, port in ports.items()} | {"seq_lengths": program.lengths}
    if trace.range_checks:
        ports[CHECKS] = program.checks = program.room_for(Tensor("", (STEPS, BATCH), True), DataType.f32)
    options = given.options()[0]._replace(packs=True)
    plans = [scanner.forward(options._replace(validity=own), False).plan for own in ((), ("seq_lengths",))]
    hidden = [_spare(program, layout.size) for layout in plans[0].linked().hidden]

    for name, array in (given.named() | match.captured).items():
        if name not in ports:
            if array.dtype.kind in "iu":
                check_given(name, array.dtype, int(array.min()), int(array.max()))
            with np.errstate(all="ignore"):
                ports[name] = program.weight(array.astype(dtype_of(scanner.types[name])).reshape(scanner.dims[name]))
    program.whole, program.ragged = (
        program.route(plan.linked(), [*map(ports.__getitem__, plan.args), *hidden]) for plan in plans
    )
    return program


def _tensor(role: str, name: str, siblings: Sequence[str], shape: tuple[int, ...], kind: str) -> Tensor:
    field, leading, is_written = _ROLES[role]
    remarks = [] if name == role else [field + name.removeprefix(role)]
    remarks += {"b": ["0 or 1"], "i": ["whole numbers"], "u": ["whole numbers"]}.get(kind, [])
    field = field if name == role else f"{field}_{siblings.index(name)}"
    return Tensor(field, (*leading, *shape), is_written, ", ".join(remarks))


def _spare(program: Program, size: int) -> Port:
    return program.spare(lambda steps, batch: size)
