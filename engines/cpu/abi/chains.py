"""Lays a chain out as one image: a record that fills in the arguments of each link, and the links' own images."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.engines.contract.formulas import FormulaTable
from rnnl.engines.contract.plan import Wiring
from rnnl.engines.cpu.abi.call_records import CallRecord, LinkRecord
from rnnl.engines.cpu.abi.calls import SCRATCHPAD, Template
from rnnl.engines.cpu.abi.fields import Relocation, Words
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.target.jit import Symbol


def chained(
    extents: Sequence[tuple[int, int] | None], templates: Sequence[Template], wiring: Wiring, entry: Symbol
) -> Template:
    """The template of a whole chain, from the extents and templates of its links. ``entry`` is the loop "chain"."""
    formulas = FormulaTable()
    wired = wiring.ports(formulas.steps, formulas.batch)
    records = []
    for own, template, ports in zip(extents, templates, wired):
        extent = own or (formulas.steps, formulas.batch)
        addresses = [Relocation(str(port.slot), port.offset) for port in ports]
        arguments = Words([*extent, 0, 0, Relocation(SCRATCHPAD), *addresses])  # the entry fills in the zeros
        records.append(new(LinkRecord, entry=template.entry, call=template.image, arguments=arguments))
    root = new(CallRecord, steps=-1, links=records)
    return Template(root, formulas, [str(slot) for slot in range(wiring.slots)], entry)
