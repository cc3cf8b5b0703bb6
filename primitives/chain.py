"""Chain: several plans in a row, as one entry.

Each argument of each link lies in one of the chain's own arguments. Where the engine can, the whole chain is one
native call; otherwise it is a loop over the links' entries.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from rnnl.engines.contract.plan import Addresses, Entry, Link, Plan, Run, Wiring
from rnnl.engines.memory.engine import Stream
from rnnl.primitives import verbose

_Pick = Callable[[Addresses], Addresses]


class Chain(Entry):
    """Runs ``links`` in order. ``wiring`` says where their arguments lie among the addresses that ``run`` is given.

    With ``reports``, RNNL_VERBOSE gets a line for each link. ``Plan.entry`` explains ``shares_scratchpads``.
    """

    def __init__(
        self, links: Sequence[Link], wiring: Wiring, *, shares_scratchpads: bool = True, reports: bool = True
    ) -> None:
        self._links = links
        self._wiring = wiring
        self._reports = reports
        self._entries = [
            verbose.new_entry(link.plan, shares_scratchpads) if reports else link.plan.entry(shares_scratchpads)
            for link in links
        ]
        first_ports = wiring.ports(1, 1)[0]
        if len(links) == 1 and not links[0].extent and not any(port.offset for port in first_ports):
            # A lone link on whole arguments is its own chain, and only needs the addresses in its own order.
            whole: Entry | None = self._entries[0]
            self._pick: _Pick | None = operator.itemgetter(*[port.slot for port in first_ports])
        else:
            whole = links[0].plan.joined(links, wiring, shares_scratchpads)
            self._pick = None
        self._run_whole = whole.run if whole else None

    @classmethod
    def of(cls, plan: Plan) -> Chain:
        """The chain of one plan, on that plan's own arguments."""
        links, wiring, _ = Plan.linked(plan)  # one link, even if the plan has several: it gets one verbose line
        return cls(links, wiring)

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        if self._run_whole and verbose.VARIABLE not in verbose.ENVIRONMENT:
            self._run_whole(stream, steps, batch, self._pick(addresses) if self._pick else addresses, owners)
            return
        # Link by link: the engine cannot join them, or each is to be timed.
        for link, entry, ports in zip(self._links, self._entries, self._wiring.ports(steps, batch)):
            link_steps, link_batch = link.extent or (steps, batch)
            link_addresses = [addresses[port.slot] + cast(int, port.offset) for port in ports]
            run: Run = partial(entry.run, stream, link_steps, link_batch, link_addresses, owners)
            if self._reports:
                run = verbose.timed(run, link.plan, stream, link_steps, link_batch)
            run()
