"""From a scheduled graph to a Program: a buffer for each value that crosses a cut, and a stage for each set of values
that are computed together."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rnnl.cells.compiler.limits import Budget
from rnnl.cells.compiler.program import (
    Buffer,
    Carry,
    Instruction,
    Kernel,
    Kind,
    Link,
    OuterProduct,
    Phase,
    Port,
    Product,
    Program,
    Ref,
    Stack,
    Stage,
    Vector,
)
from rnnl.cells.compiler.schedule import (
    AFTER,
    BEFORE,
    CROSSING,
    LEAVES,
    REDUCTIONS,
    STEP,
    Schedule,
    Time,
    simplified,
    with_late_products,
)
from rnnl.cells.compiler.variants import is_narrow_leaf
from rnnl.cells.graph import Graph, State
from rnnl.cells.operations import TABLE
from rnnl.cells.windows import Window

Taped = dict[int, Ref]  # by position in ``Graph.taped``


class _Sink(NamedTuple):
    """What a kernel does with a value. Its place on the tape, or among the totals, is settled with the stage."""

    value: int
    op: str  # store, sum, max, tape or total
    target: Ref | int | Window
    state: int | None = None  # the one that it overwrites


def forward_program(graph: Graph, training: bool) -> tuple[Program, Taped]:
    lowering = _Lowering(graph, training)
    return lowering.program(), lowering.taped


def backward_program(graph: Graph, forward: Program, taped: Taped) -> Program:
    """``forward`` is the program that writes the tape."""
    numbers = {buffer: number for number, buffer in enumerate(forward.tape)}
    moved = {position: ref._replace(buffer=numbers[ref.buffer]) for position, ref in taped.items()}
    return _Lowering(graph, False, [forward.buffers[number] for number in forward.tape], moved).program()


class _Lowering:
    def __init__(self, graph: Graph, tapes: bool, tape: list[Buffer] | None = None, taped: Taped | None = None) -> None:
        graph, self._tapes, self._backward = simplified(graph), tapes, tape is not None
        graph, self._late, self._bare = with_late_products(graph) if self._backward else (graph, {}, set())
        self.graph, self.nodes, self.schedule = graph, graph.nodes, Schedule(graph, self._late, self._backward)
        self.buffers, self.taped = list(tape or ()), taped or {}
        self._operands = {self.nodes[number].args[0] for number in self.schedule.product_at}
        self._outputs = {output.value for output in graph.outputs}
        self._completes = {product: state for state, products in self._late.items() for product in products}
        self.vectors: list[Vector] = []
        self.totals: list[Vector] = []
        self.places: dict[int, Ref] = {}  # of what no kernel computes: leaves, reductions and products
        self.spills: dict[int, Ref] = {}
        self._copies: dict[tuple[int, bool], int] = {}
        self._gradients: dict[tuple[int, ...], Ref] = {}
        self._stored: set[Ref | int | Window] = set()  # by the stages so far
        self._budget = Budget()
        self._sinks: dict[Time, list[_Sink]] = defaultdict(list)
        self._products: dict[Time, list[tuple[int, Product]]] = defaultdict(list)  # each with the value that it makes

    def new(self, kind: Kind, width: int, planes: int = 1, **traits: bool) -> int:
        self.buffers.append(Buffer(kind, width, planes, **traits))
        return len(self.buffers) - 1

    def program(self) -> Program:
        graph, schedule = self.graph, self.schedule
        read = {*schedule.live, *(graph.inputs[0].value for _ in range(graph.stacks))}
        inputs = [Link(it.tensor, it.start, self._leaf(it.value)) for it in graph.inputs if it.value in read]
        previous = [
            Carry(self.nodes[number].attr, "", 0, self._leaf(number))
            for number in schedule.live
            if self.nodes[number].op == "previous"
        ]
        states = [Carry(it.source, it.target, it.start, self._state(it)) for it in graph.states]
        outputs = [Link(it.tensor, it.start, self._output(it.value)) for it in graph.outputs]
        self._lay_gradients()
        outers = [
            OuterProduct(self._outer_operand(it.operand), self._gradients[it.gradients], it.weights)
            for it in graph.outers
        ]
        for number in schedule.product_at:
            self._product(number)
        self._remaining_sinks()
        sections: list[list[Phase]] = [[], [], []]
        times = sorted({*self._sinks, *self._products})
        for (section, _), together in itertools.groupby(times, lambda time: time[:2]):
            if stages := [(time, stage) for time in together for stage in self._stages(time)]:
                sections[section].append(Phase(stages[0][0].by_rows, tuple(stage for _, stage in stages)))
        stack = None
        if graph.stacks and self._backward:
            stack = Stack(inputs[-1].buffer, outputs[0].buffer, inputs[0].buffer, *previous)
        elif graph.stacks:
            stack = Stack(inputs[0].buffer, outputs[0].buffer)
        return Program(
            tuple(self.buffers),
            tuple(inputs),
            tuple(states),
            tuple(outputs),
            tuple(self.vectors),
            before=tuple(sections[BEFORE]),
            step=tuple(sections[STEP]),
            after=tuple(sections[AFTER]),
            tape=tuple(number for number, buffer in enumerate(self.buffers) if buffer.kind in ("tape", "kept")),
            totals=tuple(self.totals),
            outers=tuple(outers),
            stack=stack,
        )

    def _is_narrow(self, value: int) -> bool:
        node, data_type = self.nodes[value], self.graph.data_type
        return data_type != "f32" and ((node.op, node.attr) == ("round", data_type) or is_narrow_leaf(self.graph, node))

    def _leaf(self, value: int) -> int:
        self.places[value] = Ref(self.new("slots", self.nodes[value].width, narrow=self._is_narrow(value)))
        return self.places[value].buffer

    def _copy(self, value: int, kind: Kind, time: Time | None = None, narrow: bool | None = None) -> int:
        """A buffer with the value from ``time`` on. One that has it already will do, if it lasts as long."""
        key = (value, self._is_narrow(value) if narrow is None else narrow)
        time = time or self.schedule.stored_at[value]
        number = self._copies.get(key)
        found = None if number is None else self.buffers[number].kind
        too_early = found == "history" and time.section == BEFORE  # only the steps write a state
        if number is None or kind == "history" or (kind, found) == ("slots", "rows") or too_early:
            number = self._copies[key] = self.new(kind, self.nodes[value].width, narrow=key[1])
        self._sinks[time].append(_Sink(value, "store", Ref(number)))
        return number

    def _lasting(self, *times: Time) -> Kind:
        return "rows" if all(time.section == STEP for time in times) else "slots"

    def _state(self, state: State) -> int:
        """In place, unless it is still read once it is written, or every step's value is wanted anyway."""
        schedule, narrow = self.schedule, self._is_narrow(state.value)
        if written := schedule.written_at.get(state.value):
            reads = [time for time in schedule.uses[state.value] if time.section == STEP]
            clashes = any(time > written for time in reads)
            clashes |= any(time >= written for time in schedule.crossings[state.value])
            if self._backward and clashes:
                schedule.write_last(state)
            if not self._backward and (clashes or state.value in self._operands or state.next in self._outputs):
                number = self._copy(state.next, "history", written, narrow)
                self.places[state.value] = Ref(number, previous=True)
                return number
        ref = self.places[state.value] = Ref(self.new("rows", self.nodes[state.value].width, narrow=narrow))
        if written:
            self._sinks[schedule.written_at[state.value]].append(_Sink(state.next, "store", ref, state.value))
        return ref.buffer

    def _output(self, value: int) -> int:
        op, args, width, _ = self.nodes[value]
        whole = op == "plane" and self.nodes[args[0]].attr.shape[2] == 1
        if whole and self.schedule.product_at[args[0]].section != STEP:  # the product itself writes it
            return self.places.setdefault(args[0], Ref(self.new("slots", width))).buffer
        if self.graph.stacks and self._tapes:
            self._sinks[self.schedule.stored_at[value]].append(_Sink(value, "store", Ref(self.new("kept", width))))
        return self._copy(value, "slots")

    def _lay_gradients(self) -> None:
        """The planes that products read together lie together. A run within a longer one needs no more room."""
        runs = [outer.gradients for outer in self.graph.outers]
        runs += [self.nodes[number].args for number in self.schedule.product_at if self._backward]
        lengths = {len(run) for run in runs}
        for run in sorted(dict.fromkeys(runs), key=len, reverse=True):
            if run not in self._gradients:
                number = self.new("slots", self.nodes[run[0]].width, len(run), gradient=True)
                for plane, value in enumerate(run):
                    self._sinks[self.schedule.stored_at[value]].append(_Sink(value, "store", Ref(number, plane)))
                    for length in lengths:
                        self._gradients.setdefault(run[plane : plane + length], Ref(number, plane))

    def _outer_operand(self, value: int) -> int:
        in_a_buffer = self.nodes[value].op in ("input", "previous")
        return self.places[value].buffer if in_a_buffer else self._copy(value, "slots")

    def _product(self, number: int) -> None:
        schedule, (_, args, width, weights) = self.schedule, self.nodes[number]
        time = schedule.product_at[number]
        if self._backward:
            operand = self._gradients[args]
        elif schedule.is_in_a_buffer(args[0], time.section):
            operand = self.places[args[0]]
        else:
            operand = Ref(self._copy(args[0], self._lasting(time, schedule.stored_at[args[0]])))
        if (state := self._completes.get(number)) is not None:
            adds = state not in self._bare or number != self._late[state][0]
            self._products[time].append((state, Product(operand, weights, self.places[state].buffer, adds, late=True)))
            return
        if number not in self.places:
            kind: Kind = "fresh" if number in schedule.fresh else self._lasting(time)
            uses = [use for plane in schedule.planes[number] for use in schedule.uses[plane]]
            local = kind != "fresh" and not any(use.by_rows for use in uses)
            self.places[number] = Ref(self.new(kind, width, weights.shape[2], local=local))
        self._products[time].append((number, Product(operand, weights, self.places[number].buffer)))

    def _remaining_sinks(self) -> None:
        graph, schedule = self.graph, self.schedule
        for position, value in enumerate(graph.taped):
            self._sinks[schedule.stored_at[value]].append(_Sink(value, "tape", position))
        for weights, value in graph.totals:
            self._sinks[schedule.stored_at[value]].append(_Sink(value, "total", weights))
        for number in schedule.live:
            op, args, _, attr = self.nodes[number]
            if op == "taped":
                self.places[number] = self.taped[attr]
            elif op in REDUCTIONS:
                self.places[number] = Ref(self.new(self._lasting(schedule.home[number]), 1))
                self._sinks[schedule.home[number]].append(_Sink(args[0], op, self.places[number]))
            later = [time for time in schedule.uses[number] if schedule.is_reloaded(number, time)]
            first = [schedule.spilled_at(number)] if later else []
            if schedule.crossings[number] and not schedule.is_crossed_in_place(number):
                first, later = [*first, schedule.stored_at[number]], [*later, *schedule.crossings[number]]
            if later:
                self.spills[number] = Ref(self._copy(number, self._lasting(*first, *later), min(first)))

    def parts(self, values: list[int], time: Time) -> list[int]:
        """What a kernel of that time computes or loads to get the values, in order."""
        found, waiting = set(values), list(values)
        while waiting:
            new = set(self._computed_from(waiting.pop(), time)) - found
            found |= new
            waiting += new
        return sorted(found)

    def _computed_from(self, number: int, time: Time) -> tuple[int, ...]:
        op, args, _, _ = self.nodes[number]
        return args if op in TABLE and not self.schedule.is_reloaded(number, time) else ()

    def _stages(self, time: Time) -> Iterator[Stage]:
        """Work that shares no value is a stage apart, so that a cell's heads share one small kernel."""
        groups = _Groups()
        sinks = [it for it in dict.fromkeys(self._sinks.get(time, ())) if it.target not in self._stored]
        self._stored.update(sink.target for sink in sinks if sink.op == "store")
        for part in self.parts([sink.value for sink in sinks], time):
            op, args, _, _ = self.nodes[part]
            for arg in self._computed_from(part, time):
                if arg not in self.schedule.invariant:
                    groups.join(part, arg)
            if op == "plane" and self.schedule.product_at[args[0]] == time:
                groups.join(part, args[0])
        for sink in sinks:
            groups.join(sink, sink.value)
            if sink.state is not None:
                groups.join(sink, sink.state)
        working: dict[int, set[Hashable]] = defaultdict(set)  # by width
        for sink in sinks:
            if self.nodes[sink.value].op not in LEAVES:
                working[self.nodes[sink.value].width].add(groups.leader(sink))
        for sink in sinks:
            if len(found := working[self.nodes[sink.value].width]) == 1:  # a copy is not worth a stage of its own
                groups.join(sink, *found)
        members: dict[Hashable, tuple[list[Product], list[_Sink]]] = defaultdict(lambda: ([], []))
        for value, product in sorted(self._products.get(time, ()), key=lambda pair: pair[1].adds):
            members[groups.leader(value)][0].append(product)
        for sink in sinks:
            members[groups.leader(sink)][1].append(sink)
        for products, own in members.values():
            if own:
                stage = _StageWriter(self, time, own).stage(tuple(products))
                self._budget.spend(stage)  # as it goes, so that a cell far too large is refused early
                yield stage
            else:
                yield Stage(products[0].weights.shape[3], tuple(products), None)


class _Groups:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def leader(self, item: Hashable) -> Hashable:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.leader(first)] = self.leader(second)


class _StageWriter:
    """Numbers the ports and the instructions in the order of their use, so that equal work gives an equal kernel."""

    def __init__(self, lowering: _Lowering, time: Time, sinks: Sequence[_Sink]) -> None:
        self._lowering, self._time, self._sinks, self._nodes = lowering, time, sinks, lowering.nodes
        self._units = self._nodes[sinks[0].value].width
        self._code: list[Instruction] = []
        self._numbers: list[float] = []
        self._shifts: list[int] = []
        self._own: dict[tuple[Kind, int], int] = {}

    def stage(self, products: tuple[Product, ...]) -> Stage:
        lowering, positions = self._lowering, dict[int, int]()
        for number in lowering.parts([sink.value for sink in self._sinks], self._time):
            self._code.append(self._instruction(number, positions))
            positions[number] = len(self._code) - 1
        for value, op, target, _ in self._sinks:
            if isinstance(target, Window):
                lowering.totals.append(Vector(target, ref := self._plane("total", self._units)))
            elif isinstance(target, int):
                ref = lowering.taped[target] = self._plane("tape", self._units)
            else:
                ref = target
            self._code.append(Instruction(op if op in REDUCTIONS else "store", (positions[value],), (ref,)))

        accesses = {i: it.attr for i, it in enumerate(self._code) if isinstance(it.attr, tuple)}
        refs: dict[tuple[int, bool], Ref] = {}
        for ref, *_ in accesses.values():
            key = ref.buffer, ref.previous
            refs[key] = min(refs.setdefault(key, ref), ref)
        ports = {key: port for port, key in enumerate(refs)}
        for position, (ref, *rest) in accesses.items():
            key = ref.buffer, ref.previous
            self._code[position] = self._code[position]._replace(attr=(ports[key], ref.plane - refs[key].plane, *rest))
        kinds = [(lowering.buffers[ref.buffer], ref.previous) for ref in refs.values()]
        described = tuple(Port(it.kind, it.narrow, it.gradient, previous, it.local) for it, previous in kinds)
        kernel = Kernel(self._time.by_rows, described, tuple(self._code))
        return Stage(self._units, products, kernel, tuple(refs.values()), tuple(self._numbers), tuple(self._shifts))

    def _plane(self, kind: Kind, width: int) -> Ref:
        """One more in the stage's own buffer of that kind."""
        buffers = self._lowering.buffers
        if (kind, width) not in self._own:
            self._own[kind, width] = self._lowering.new(kind, width, 0)
        number = self._own[kind, width]
        buffers[number] = buffers[number]._replace(planes=buffers[number].planes + 1)
        return Ref(number, buffers[number].planes - 1)

    def _place(self, number: int) -> Ref:
        op, args, width, attr = self._nodes[number]
        if op == "vector":
            self._lowering.vectors.append(Vector(attr, self._plane("vector", width)))
            return self._lowering.vectors[-1].ref
        return self._lowering.places[args[0]]._replace(plane=attr) if op == "plane" else self._lowering.places[number]

    def _instruction(self, number: int, positions: dict[int, int]) -> Instruction:
        lowering, (op, args, _, attr) = self._lowering, self._nodes[number]
        if lowering.schedule.is_reloaded(number, self._time):
            return Instruction("load", (), (lowering.spills[number],))
        if op in TABLE or op == "literal":
            return Instruction(op, tuple(positions[arg] for arg in args), attr)
        if op == "number":
            self._numbers.append(attr[1])
            return Instruction(op, (), len(self._numbers) - 1)
        if op not in CROSSING:
            return Instruction("load", (), (self._place(number),))
        source = self._place(args[0]) if lowering.schedule.is_crossed_in_place(args[0]) else lowering.spills[args[0]]
        if op == "broadcast":
            return Instruction(op, (), (source,))
        self._shifts.append(attr)
        return Instruction(op, (), (source, len(self._shifts) - 1))
