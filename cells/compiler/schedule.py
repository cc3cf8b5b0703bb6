"""When each value of a graph is computed, and which values are stored on the way.

``schedule`` runs these passes. Each returns a value, and changes nothing that it is given.

1. ``_sections``: a product or a reduction is *hoisted* before the steps if it needs no state, and *sunk* after them if
   no state needs it.
2. ``_earliest``: the first time at which a kernel could have each value.
3. ``_Placer.times``: what must be stored is computed as early as possible, and the rest as late.
   In a backward pass, ``_with_closing_phase`` then delays each write of a state until nothing reads the old value.
4. ``_spills``: a value that one kernel computes and a later one reads is *spilled* to a buffer in between.

Values are the numbers of nodes throughout. One is *spread* if it is a view, or is computed unit by unit from one. Such
values may be far larger than what they are made of, so they are not stored if that can be helped. Only kernels by rows
have them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rnnl.cells.compiler.simplify import LateProducts
from rnnl.cells.compiler.times import (
    FIRST_IN_STEP,
    Section,
    Spill,
    Time,
    Times,
    is_crossed_in_place,
    is_fold,
    is_multiplied_in_place,
)
from rnnl.cells.graph import Graph, Node, State, ancestors
from rnnl.cells.operations import Op, unhandled

_CHEAPER_THAN_A_SPILL = 6  # multiply-adds


class Schedule(NamedTuple):
    live: list[int]  # the values that the step needs, in order
    planes: dict[int, list[int]]  # of each node ``products``
    times: Times
    spills: dict[int, Spill]


def schedule(graph: Graph, late: Mapping[int, LateProducts], is_backward: bool, tape_is_late: bool = False) -> Schedule:
    """The schedule of a simplified graph. ``late`` has its late products, by state."""
    nodes = graph.nodes
    late_products = [product for products, _ in late.values() for product in products]
    live = ancestors(nodes, [*graph.roots(), *late_products])
    planes = defaultdict[int, list[int]](list)
    for value in live:
        if nodes[value].op is Op.plane:
            planes[nodes[value].args[0]].append(value)

    spread = _spread(nodes, live)
    sections = _sections(graph, live, late_products, spread, tape_is_late)
    in_step = {nodes[value].op for value, section in sections.items() if section is Section.step}
    # With axes and no product, a step is one phase by rows.
    start = Time(Section.step, by_rows=graph.has_axes and Op.products not in in_step)
    earliest = _earliest(nodes, sections, set(late), is_backward, spread, start, tape_is_late)
    earliest = _with_idle_folds_delayed(graph, earliest)
    times = _Placer(graph, earliest, planes, late_products, spread, start).times()
    if is_backward:  # a forward pass gives such states a history instead
        times = _with_closing_phase(times, graph.states, start)
    return Schedule(live, planes, times, _spills(times, live))


def _spread(nodes: Sequence[Node], live: Sequence[int]) -> set[int]:
    found: set[int] = set()
    for value in live:
        op, args, _, _ = nodes[value]
        if op is Op.view or (op.is_unitwise and not found.isdisjoint(args)):
            found.add(value)
    return found


def _sections(
    graph: Graph, live: Sequence[int], late_products: Sequence[int], spread: set[int], tape_is_late: bool
) -> dict[int, Section]:
    """The section of each live value, in order. No value's section is before that of an argument.

    Work on a matrix state, or on its tape, is neither hoisted nor sunk: it is done while the matrix is in the cache.
    """
    nodes = graph.nodes
    widest = max((nodes[state.value].width for state in graph.states), default=0)
    large = {value for value in live if graph.has_axes and 0 < widest < 2 * nodes[value].width}
    stateful = graph.needing_state(
        [value for value in (live if tape_is_late else large) if nodes[value].op is Op.taped]
    )
    anchors = [value for value in graph.roots() if value in large and value in spread]
    anchors += [outer.operand for outer in graph.outers]  # which the engines may read as soon as the steps are done
    for value in live:
        op, args, _, _ = nodes[value]
        if op.is_reduction and args[0] in large and (op.has_pattern or args[0] in spread):
            anchors.append(value)
    recurring = set(ancestors(nodes, [*(state.next for state in graph.states), *late_products, *anchors]))

    def section(value: int) -> Section:
        if value not in stateful:
            return Section.before
        return Section.step if value in recurring else Section.after

    return {value: section(value) for value in live}


class _Earliest(NamedTuple):
    ready: dict[int, Time]  # when a kernel could first have each value
    stored_at: dict[int, Time]  # of what products and crossings read: before any of them is ready
    reduced_at: dict[int, Time]  # when each reduction runs, which is one depth before it is ready


def _earliest(
    nodes: Sequence[Node],
    sections: Mapping[int, Section],
    late: set[int],
    is_backward: bool,
    spread: set[int],
    start: Time,
    tape_is_late: bool,
) -> _Earliest:
    """The earliest times. No value is ready before its arguments. ``late`` has the states with late products.

    The other states are ready at ``start``.
    """
    ready, stored_at, reduced_at = earliest = _Earliest({}, {}, {})

    def of_products(args: Sequence[int], section: Section) -> Time:
        latest = max(ready[arg] for arg in args)
        time = Time(section)
        for arg in args:
            if not is_multiplied_in_place(nodes[arg], section, is_backward):
                # The operands of one product lie together, so one that needs no state waits for the others.
                waits = ready[arg].section < latest.section == Section.step
                stored = latest if waits else ready[arg]
                time = max(time, stored_at.setdefault(arg, stored.in_rows() if arg in spread else stored.running()))
        return time.next_by_units()

    def of_crossing(op: Op, arg: int) -> Time:
        if not is_crossed_in_place(nodes[arg], op):
            return stored_at.setdefault(arg, ready[arg].running()).next_by_rows()
        return ready[arg] if ready[arg].is_start else ready[arg].in_rows()

    for value, section in sections.items():
        op, args, _, _ = nodes[value]
        if op is Op.state:
            ready[value] = FIRST_IN_STEP if value in late else start
        elif op.is_leaf or op.is_constant:
            ready[value] = start if op is Op.taped and tape_is_late else Time(Section.before)
        elif op.is_unitwise or op is Op.plane:
            ready[value] = max(ready[arg] for arg in args)
            if start.by_rows and section is Section.after:  # so that the step has only what its heads need
                ready[value] = max(ready[value], Time(section))
        elif op is Op.products:
            ready[value] = of_products(args, section)
        elif op.is_crossing:
            ready[value] = of_crossing(op, args[0])
        elif op.is_reduction:
            reduced_at[value] = max(ready[args[0]], Time(section)).in_rows()
            ready[value] = reduced_at[value].next_by_rows()
        else:
            unhandled(op, "the schedule")
        if value in spread:
            ready[value] = ready[value].in_rows()
    return earliest


def _with_idle_folds_delayed(graph: Graph, earliest: _Earliest) -> _Earliest:
    """The times, in which a fold that its step does not need waits for a pass that goes over such a matrix anyway."""
    nodes, ready, reduced_at = graph.nodes, earliest.ready, earliest.reduced_at
    needed = {arg for value, time in ready.items() if time.section is Section.step for arg in nodes[value].args}
    needed |= {*earliest.stored_at, *graph.taped, *(state.next for state in graph.states)}
    needed |= {
        *(total.value for total in graph.totals),
        *(v for it in graph.outers for v in (it.operand, *it.gradients)),
    }
    passes = [(nodes[state.next].width, ready[state.next]) for state in graph.states]
    passes += [(nodes[nodes[value].args[0]].width, time) for value, time in reduced_at.items() if value in needed]
    delayed = {}
    for value, time in reduced_at.items():
        if is_fold(nodes[value]) and value not in needed and time.section is Section.step:
            later = [it for width, it in passes if width == nodes[value].pattern.size and it >= time and it.by_rows]
            delayed[value] = min((it for it in later if it.section is Section.step), default=time)
    ready = ready | {value: time.next_by_rows() for value, time in delayed.items()}
    return earliest._replace(ready=ready, reduced_at=reduced_at | delayed)


def _invariants(nodes: Sequence[Node], live: Sequence[int]) -> set[int]:
    """The values that are made of constants and broadcasts alone."""
    found: set[int] = set()
    for value in live:
        op, args, _, _ = nodes[value]
        if op.is_constant or op is Op.broadcast or (op.is_elementwise and found.issuperset(args)):
            found.add(value)
    return found


def _recomputed(graph: Graph, spread: set[int]) -> set[int]:
    """The spread values that take only a few operations. A new state is not one: the old one may be gone."""
    new_states = {state.next for state in graph.states}
    costs: dict[int, int] = {}
    for value in sorted(spread - new_states):
        op, args, _, _ = graph.nodes[value]
        cost = op.traits.cost + sum(costs.get(arg, 0) for arg in args)
        if op.is_elementwise and cost <= _CHEAPER_THAN_A_SPILL:
            costs[value] = cost
    return set(costs)


def _read_after_steps(nodes: Sequence[Node], ready: Mapping[int, Time]) -> set[int]:
    """The values of a step that a kernel after the steps takes as arguments. Folds and the tape last anyway."""
    sunk = [nodes[value] for value, time in ready.items() if time.section is Section.after]
    args = [arg for node in sunk if node.op.is_unitwise or node.op.is_reduction for arg in node.args]
    in_step = {arg for arg in args if ready[arg].section is Section.step}
    return {arg for arg in in_step if not is_fold(nodes[arg]) and nodes[arg].op is not Op.taped}


def _worth_hoisting(nodes: Sequence[Node], ready: Mapping[int, Time], spread: set[int]) -> set[int]:
    """The dear values that need no state. In a step each head would compute its own, in a few lanes of a vector."""
    return {
        value
        for value, time in ready.items()
        if time.section is Section.before
        and value not in spread
        and nodes[value].op.traits.cost > _CHEAPER_THAN_A_SPILL
    }


class _Placer:
    """Gives each value that is stored a time, and each other value the time of the first kernel that needs it."""

    def __init__(
        self,
        graph: Graph,
        earliest: _Earliest,
        planes: Mapping[int, list[int]],
        late_products: Sequence[int],
        spread: set[int],
        start: Time,
    ) -> None:
        self._spread = spread
        self._start = start
        self._graph = graph
        self._earliest = earliest
        self._planes = planes
        saved = _read_after_steps(graph.nodes, earliest.ready)
        hoisted = _worth_hoisting(graph.nodes, earliest.ready, spread) if start.by_rows else set()
        self._times = Times(
            graph.nodes,
            invariant=_invariants(graph.nodes, list(earliest.ready)),
            stored_at={value: earliest.ready[value].running() for value in saved | hoisted} | earliest.stored_at,
            saved=saved,
            home=dict(earliest.reduced_at),
            product_at=dict.fromkeys(late_products, FIRST_IN_STEP),
            fused=set(),
            uses={},
            crossings={},
            copied=set(),
            written_at={},
            recomputed=_recomputed(graph, spread),
        )

    def times(self) -> Times:
        """The times of all values. Those with a fixed time are placed in its order, so a home is the first use."""
        graph, ready, stored_at = self._graph, self._earliest.ready, self._times.stored_at
        changing = [state for state in graph.states if state.next != state.value]
        roots = [*(state.next for state in changing), *self._stored_results()]
        for root in roots:
            if ready[root] > self._start:
                stored_at.setdefault(root, ready[root].running())
        fixed = [(time, value) for value, time in stored_at.items()]
        fixed += [(time, graph.nodes[value].args[0]) for value, time in self._earliest.reduced_at.items()]
        fixed.sort()

        for time, value in fixed:
            if time.section is not Section.after:
                self._place(value, time)
        for root in roots:
            if root not in stored_at:
                stored_at[root] = self._convenient(root)
                self._place(root, stored_at[root])
        for state in changing:
            stored = stored_at[state.next]
            written = stored if stored.section is Section.step else self._convenient(state.next)
            self._times.written_at[state.value] = written
            self._place(state.next, written)
        for time, value in fixed:
            if time.section is Section.after:
                self._place(value, time)
        return self._times

    def _stored_results(self) -> list[int]:
        """The values besides states that leave the step, and are not in a buffer already."""
        graph = self._graph
        operands = [outer.operand for outer in graph.outers]
        return [
            *(output.value for output in graph.outputs),
            *(total.value for total in graph.totals),
            *graph.taped,
            *(value for value in operands if graph.nodes[value].op not in (Op.input, Op.previous)),
            *(value for outer in graph.outers for value in outer.gradients),
        ]

    def _convenient(self, root: int) -> Time:
        """The last time in a step that has some part of a value at hand, for a value that any phase could make."""
        nodes, home = self._graph.nodes, self._times.home
        latest: list[Time] = []
        seen: set[int] = set()
        waiting = [root]
        while waiting:
            value = waiting.pop()
            if value in seen or value in self._times.invariant:
                continue
            seen.add(value)
            if value in home and home[value].section is Section.step:
                latest.append(home[value])
            elif nodes[value].op.is_unitwise:
                waiting += nodes[value].args
        time = max(latest, default=self._start.running())
        return time.in_rows() if root in self._spread else time

    def _place(self, root: int, time: Time) -> None:
        """Give the kernel of that time the value. It computes all the parts that no earlier kernel has."""
        times = self._times
        waiting = [root]
        while waiting:
            value = waiting.pop()
            uses = times.uses.setdefault(value, set())
            if time in uses:
                continue
            uses.add(time)
            if times.is_reloaded(value, time):
                continue
            op, args, _, _ = times.nodes[value]
            times.home.setdefault(value, self._place_product(args[0], time) if op is Op.plane else time)
            if op.is_crossing:
                times.crossings.setdefault(args[0], set()).add(time)
                if not is_crossed_in_place(times.nodes[args[0]], op):
                    times.copied.add(args[0])
            elif op.is_unitwise:
                waiting += args

    def _place_product(self, product: int, needed: Time) -> Time:
        """The time of a product, which its first use settles: in a step, the last phase by units that is not later."""
        times, ready = self._times, self._earliest.ready[product]
        if product not in times.product_at:
            if ready.section is not Section.step:
                times.product_at[product] = ready
            elif needed.by_rows:
                times.product_at[product] = Time(Section.step, needed.level)
            else:
                times.product_at[product] = needed
                times.fused.add(product)
                times.home.update(dict.fromkeys(self._planes[product], needed))
        return times.product_at[product]


def _with_closing_phase(times: Times, states: Sequence[State], start: Time) -> Times:
    """Times in which no state is read after it is written: such a state's new value waits for the closing phase."""
    in_step = [time for uses in times.uses.values() for time in uses if time.section is Section.step]
    for state in states:
        if times.is_read_after_write(state):
            closing = max(in_step).next_by_rows() if start.by_rows else max(in_step).next_by_units()
            times = times._replace(
                closing=closing,
                stored_at=times.stored_at | {state.next: times.written_at[state.value]},
                written_at=times.written_at | {state.value: closing},
                saved=times.saved | {state.next},
                uses=times.uses | {state.next: times.uses[state.next] | {closing}},
            )
    return times


def _spills(times: Times, live: Sequence[int]) -> dict[int, Spill]:
    """The values that a later kernel reloads, or that other units read. Each is stored before any of those reads."""
    spills = {}
    for value in live:
        reads = [time for time in times.uses.get(value, ()) if times.is_reloaded(value, time)]
        writes = []
        if reads:
            # A saved value is stored when it is due, unless it is reloaded by then, as a reduction needed it earlier.
            is_due_later = value in times.saved and not times.is_reloaded(value, times.stored_at[value])
            writes.append(times.stored_at[value] if is_due_later else times.home[value])
        if value in times.copied:
            reads += times.crossings[value]
            writes.append(times.stored_at[value])
        if reads:
            spills[value] = Spill(min(writes), all(time.section is Section.step for time in (*writes, *reads)))
    return spills
