"""When each value of a graph is computed.

A product or a sum over units is *hoisted* before the steps if it needs no state, and *sunk* after them if no state
needs it. Within each section, what must be stored is computed as early as possible, and the rest as late.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from rnnl.cells.graph import CONSTANT, Builder, Graph, Node, State, Term, ancestors, total
from rnnl.cells.operations import TABLE

BEFORE, STEP, AFTER = range(3)
LEAVES = ("input", "state", "taped", "previous")
CROSSING = ("broadcast", "shift")  # they read other units than their own
REDUCTIONS = ("sum", "max")


class Time(NamedTuple):
    """Even levels divide the units among threads, and may begin with products. Odd ones divide the rows, and so can
    sum over units, and use the sum at the next depth, without a meeting. At level 0 nothing runs yet."""

    section: int
    level: int
    depth: int = 0

    @property
    def by_rows(self) -> bool:
        return bool(self.level & 1)

    def started(self) -> Time:
        return self if self.level else Time(self.section, 2)

    def in_rows(self) -> Time:
        return self if self.by_rows else Time(self.section, self.level + 1)

    def then_in_rows(self) -> Time:
        return self._replace(depth=self.depth + 1) if self.by_rows else self.in_rows()

    def then_in_units(self) -> Time:
        return Time(self.section, self.level + 2 & -2)


FIRST_STEP = Time(STEP, 2)


def simplified(graph: Graph) -> Graph:
    """Without surrogates, and with broadcasts moved up to what is stored anyway, so that kernels do the rest."""

    wide: dict[tuple[int, int], Term] = {}

    def rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
        if node.op == "surrogate":
            return args[0]
        if node.op != "broadcast":
            return None
        waiting = [args[0].number]
        while waiting:
            op, parts, _, attr = builder.nodes[number := waiting[-1]]
            missing = [part for part in parts if op in TABLE and (part, node.width) not in wide]
            waiting[-1:] = [number, *missing] if missing else []
            if op not in TABLE:
                wide[number, node.width] = builder.term(number).widened(node.width)
            elif not missing:
                wide[number, node.width] = builder.add(op, [wide[part, node.width] for part in parts], node.width, attr)
        return wide[args[0].number, node.width]

    return graph.rewritten(rule)


def with_late_products(graph: Graph) -> tuple[Graph, dict[int, list[int]], set[int]]:
    """Takes the products that are only added to a state out of its next value. The next step then begins with them,
    which saves a phase. Also gives those products by state, and the states that they alone make."""
    builder, readers = Builder.extending(graph), Counter(graph.roots())
    readers.update(arg for node in graph.nodes for arg in node.args)
    stateful, late, bare, states = _needing_state(graph), {}, set(), []
    for state in graph.states:
        waiting, products, rest = [state.next], [], []
        while waiting:
            op, args, _, _ = graph.nodes[number := waiting.pop()]
            if op == "add" and readers[number] == 1:
                waiting += args
            elif op == "plane" and readers[number] == 1 and number in stateful:
                products.append(args[0])
            else:
                rest.append(builder.term(number))
        if products:
            late[state.value] = products
            bare |= set() if rest else {state.value}
            state = state._replace(next=total(rest).number if rest else state.value)
        states.append(state)
    return replace(graph, nodes=tuple(builder.nodes), states=tuple(states)), late, bare


def _needing_state(graph: Graph) -> set[int]:
    found: set[int] = set()
    for number, node in enumerate(graph.nodes):
        if node.op == "state" or not found.isdisjoint(node.args):
            found.add(number)
    return found


class Schedule:
    def __init__(self, graph: Graph, late: dict[int, list[int]], backward: bool) -> None:
        self.nodes, self._backward = graph.nodes, backward
        late_products = [product for products in late.values() for product in products]
        self.live = ancestors(graph.nodes, [*graph.roots(), *late_products])
        self._stateful = _needing_state(graph)
        self._recurring = set(ancestors(graph.nodes, [*(state.next for state in graph.states), *late_products]))
        self._ready: dict[int, Time] = {}  # when a kernel could first have it
        self._cheap: set[int] = set()  # computed anew wherever it is used
        self._wanted: list[tuple[Time, int]] = []
        self._handed: set[int] = set()  # what the steps store for later, even if it is cheap

        self.invariant: set[int] = set()  # made of constants and broadcasts alone
        self.home: dict[int, Time] = {}  # when it is first computed or read
        self.uses: dict[int, set[Time]] = defaultdict(set)
        self.crossings: dict[int, set[Time]] = defaultdict(set)  # when its units are read by other units
        self.stored_at: dict[int, Time] = {}  # of operands, roots, and what crossings and sunk values read
        self.product_at: dict[int, Time] = dict.fromkeys(late_products, FIRST_STEP)
        self.fresh: set[int] = set()  # the products that go straight into a kernel
        self.written_at: dict[int, Time] = {}  # of each state that changes
        self.closing: Time | None = None  # a phase after all the others of a step

        self.planes: dict[int, list[int]] = defaultdict(list)
        for number in self.live:
            if self.nodes[number].op == "plane":
                self.planes[self.nodes[number].args[0]].append(number)
            self._ready[number] = FIRST_STEP if number in late else self._earliest(number)
        self._place_all(graph)

    def is_reloaded(self, number: int, time: Time) -> bool:
        """Whether a kernel of that time reads the value from where an earlier kernel stored it."""
        if number in self._handed and (time.section == AFTER or time == self.closing):
            return True
        op, args, _, _ = self.nodes[number]
        computed = op in TABLE or (op == "plane" and args[0] in self.fresh)
        return computed and number not in self._cheap and time > self.home.get(number, time)

    def spilled_at(self, number: int) -> Time:
        """Before any kernel reloads it: a sum over units may have computed it earlier than it is handed on."""
        is_due_later = number in self._handed and not self.is_reloaded(number, self.stored_at[number])
        return self.stored_at[number] if is_due_later else self.home[number]

    def is_in_a_buffer(self, number: int, section: int) -> bool:
        """Whether a product of that section reads the value where it is anyway."""
        op = self.nodes[number].op
        return not self._backward and (op == "input" or (op == "state" and section == STEP))

    def is_crossed_in_place(self, number: int) -> bool:
        op, _, width, _ = self.nodes[number]
        return op in (*REDUCTIONS, "input", "state") or (width == 1 and op in ("vector", "taped"))

    def write_last(self, state: State) -> None:
        """Put off the writing of a state until nothing reads it any more."""
        if not self.closing:
            self.closing = max(it for times in self.uses.values() for it in times if it.section == STEP).then_in_units()
        self.stored_at[state.next] = self.written_at[state.value]
        self.written_at[state.value] = self.closing
        self._handed.add(state.next)
        self.uses[state.next].add(self.closing)

    def _store(self, number: int, time: Time | None = None) -> Time:
        if number not in self.stored_at:
            self.stored_at[number] = time or self._ready[number].started()
            self._wanted.append((self.stored_at[number], number))
        return self.stored_at[number]

    def _earliest(self, number: int) -> Time:
        op, args, _, _ = self.nodes[number]
        if op in (*CONSTANT, "broadcast") or (op in TABLE and self.invariant.issuperset(args)):
            self.invariant.add(number)
        if op in (*LEAVES, "shift") or number in self.invariant:
            self._cheap.add(number)
        if not args:
            return Time(STEP if op == "state" else BEFORE, 0)
        section = BEFORE if number not in self._stateful else STEP if number in self._recurring else AFTER
        latest, start = max(self._ready[arg] for arg in args), Time(section, 0)
        if op == "products":
            # A plane that needs no state waits for the others.
            early = {arg for arg in args if self._ready[arg].section < latest.section == STEP}
            stored = [arg for arg in args if not self.is_in_a_buffer(arg, section)]
            times = [self._store(arg, latest.started() if arg in early else None) for arg in stored]
            return max([start, *times]).then_in_units()
        if op in CROSSING:
            if self.is_crossed_in_place(args[0]):
                return latest.in_rows() if latest.level else latest
            return self._store(args[0]).then_in_rows()
        time = max(latest, start).in_rows() if op in REDUCTIONS else latest
        for arg in args if time.section == AFTER else ():
            if self._ready[arg].section == STEP:
                self._handed.add(arg)
                self._store(arg)
        if op in REDUCTIONS:
            self.home[number] = time
            self._wanted.append((time, args[0]))
            return time.then_in_rows()
        return time

    def _place_all(self, graph: Graph) -> None:
        changing = [state for state in graph.states if state.next != state.value]
        operands = [it.operand for it in graph.outers if self.nodes[it.operand].op not in ("input", "previous")]
        gradients = [value for outer in graph.outers for value in outer.gradients]
        leaving = [it.value for it in graph.outputs] + [it.value for it in graph.totals]
        roots = [*(state.next for state in changing), *leaving, *graph.taped, *operands, *gradients]
        for root in roots:
            if self._ready[root] > Time(STEP, 0):
                self._store(root)
        for time, number in sorted(self._wanted):
            if time.section != AFTER:
                self._place(number, time)
        for root in roots:
            if root not in self.stored_at:
                self._place(root, self.stored_at.setdefault(root, self._convenient(root)))
        for state in changing:
            stored = self.stored_at[state.next]
            self.written_at[state.value] = stored if stored.section == STEP else self._convenient(state.next)
            self._place(state.next, self.written_at[state.value])
        for time, number in sorted(self._wanted):
            if time.section == AFTER:
                self._place(number, time)

    def _convenient(self, root: int) -> Time:
        """For a value that any phase of a step could make: the last that has some of its parts at hand."""
        times, seen, waiting = [], set(), [root]
        while waiting:
            number = waiting.pop()
            if number in seen or number in self.invariant:
                continue
            seen.add(number)
            if number in self.home and self.home[number].section == STEP:
                times.append(self.home[number])
            elif self.nodes[number].op in TABLE:
                waiting += self.nodes[number].args
        return max(times, default=FIRST_STEP)

    def _place(self, root: int, time: Time) -> None:
        waiting = [root]
        while waiting:
            number = waiting.pop()
            if time in self.uses[number]:
                continue
            self.uses[number].add(time)
            op, args, _, _ = self.nodes[number]
            if self.is_reloaded(number, time):
                continue
            if op == "plane":
                self._place_product(args[0], time)
            self.home.setdefault(number, self.product_at[args[0]] if op == "plane" else time)
            if op in CROSSING:
                self.crossings[args[0]].add(time)
            waiting += args if op in TABLE else ()

    def _place_product(self, number: int, needed: Time) -> None:
        if number in self.product_at:
            return
        if self._ready[number].section != STEP:
            self.product_at[number] = self._ready[number]
        elif needed.by_rows:
            self.product_at[number] = Time(STEP, needed.level - 1)
        else:
            self.product_at[number] = needed
            self.fresh.add(number)
            self.home |= dict.fromkeys(self.planes[number], needed)
