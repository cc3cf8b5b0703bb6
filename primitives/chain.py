"""Chain: several plans in a row, as one entry.

Each argument of each link lies in one of the chain's own arguments. Where the engine can, the whole chain is one
native call; otherwise it is a loop over the links' entries.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import cast

from rnnl.engines.contract.plan import Addresses, Entry, Link, Plan, Port, Wiring
from rnnl.engines.memory.engine import Stream
from rnnl.primitives import verbose


class Chain(Entry):
    def __init__(
        self, links: Sequence[Link], wiring: Wiring, *, shares_scratchpads: bool = True, reports: bool = True
    ) -> None:
        """With ``reports``, RNNL_VERBOSE gets a line for each link."""
        self._links = links
        self._wiring = wiring
        self._reports = reports
        self._entries = [
            verbose.new_entry(link.plan, shares_scratchpads) if reports else link.plan.entry(shares_scratchpads)
            for link in links
        ]
        self._pick = None
        ports, *others = wiring.ports(1, 1)
        if others or links[0].extent or any(port.offset for port in ports):
            whole = links[0].plan.joined(links, wiring, shares_scratchpads)
        else:  # a lone link only needs its arguments in its own order
            whole = self._entries[0]
            self._pick = operator.itemgetter(*[port.slot for port in ports])
        self._run_whole = whole.run if whole else None

    @classmethod
    def of(cls, plan: Plan) -> Chain:
        """The chain of one plan, on that plan's own arguments."""
        ports = [Port(slot) for slot in range(len(plan.args))]
        return cls([Link(plan)], Wiring(len(ports), lambda steps, batch: [ports]))

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        if self._run_whole and verbose.VARIABLE not in verbose.ENVIRONMENT:
            self._run_whole(stream, steps, batch, self._pick(addresses) if self._pick else addresses, owners)
            return
        for link, entry, ports in zip(self._links, self._entries, self._wiring.ports(steps, batch)):
            extent = link.extent or (steps, batch)
            own = [addresses[port.slot] + cast(int, port.offset) for port in ports]
            run = partial(entry.run, stream, *extent, own, owners)
            (verbose.timed(run, link.plan, stream, *extent) if self._reports else run)()
