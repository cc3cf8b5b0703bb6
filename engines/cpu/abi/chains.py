"""Lays a chain out as one image: a record that fills in the arguments of each link, and the links' own images."""

from __future__ import annotations

from collections.abc import Sequence

from rnnl.engines.contract.formulas import Sheet
from rnnl.engines.contract.plan import Link, Wiring
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.calls import SCRATCHPAD, Template
from rnnl.engines.cpu.abi.images import Place, draft
from rnnl.engines.cpu.abi.records import ArgumentWord, CallRecord, LinkRecord


def chained(links: Sequence[Link], templates: Sequence[Template], wiring: Wiring) -> Template:
    """The template of a whole chain. ``templates`` are those of its links."""
    sheet = Sheet()
    wired = wiring.ports(sheet.steps, sheet.batch)
    records = []
    for link, template, ports in zip(links, templates, wired):
        extent = link.extent or (sheet.steps, sheet.batch)
        addresses = [Place(str(port.slot), port.offset) for port in ports]
        words = [*extent, 0, 0, Place(SCRATCHPAD), *addresses]  # as in ``Arguments``; the entry fills in the zeros
        arguments = [draft(ArgumentWord, value=word) for word in words]
        records.append(draft(LinkRecord, entry=kernels.loop("entry"), call=template.image, arguments=arguments))
    root = draft(CallRecord, steps=-1, links=records)
    return Template(root, sheet, [str(slot) for slot in range(wiring.slots)], "chain")
