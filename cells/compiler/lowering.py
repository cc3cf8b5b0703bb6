"""From a scheduled graph to a Program: a buffer for each value that outlives its kernel, and a stage for each set of
values that are computed together.

``_Storage`` makes the buffers, and lists for each time the products that run and the writes that kernels owe.
``_stages`` groups that work, and ``_StageWriter`` writes each group's kernel. Values are the numbers of nodes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from rnnl.cells.compiler.heads import in_heads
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
    Section,
    Time,
    Times,
    is_crossed_in_place,
    is_fold,
    is_multiplied_in_place,
    schedule,
)
from rnnl.cells.compiler.simplify import LateProducts, simplified, with_late_products
from rnnl.cells.compiler.variants import is_narrow_leaf
from rnnl.cells.graph import Graph, Node, State
from rnnl.cells.operations import Op, unhandled
from rnnl.cells.patterns import Pattern
from rnnl.cells.windows import Window

Taped = dict[int, Ref]  # by position in ``Graph.taped``


class _Write(NamedTuple):
    """What a kernel does with a value."""

    value: int
    # A place, a position in ``Graph.taped``, or the weights whose gradient it adds to. The stage places the last two.
    target: Ref | int | Window
    op: Op = Op.store  # or a reduction
    state: int | None = None  # the one that it overwrites
    pattern: Pattern | None = None  # of a fold


def forward_program(graph: Graph, training: bool) -> tuple[Program, Taped]:
    """The program of a forward pass, and where it puts each taped value."""
    storage = _Storage(simplified(graph), {}, is_training=training)
    return _program(storage), storage.taped


def backward_program(graph: Graph, forward: Program, taped: Taped, tape_is_late: bool = False) -> Program:
    """The program of a derivative. Its first buffers are the tape that the program ``forward`` writes.

    With ``tape_is_late``, nothing before the steps reads that.
    """
    storage = _Storage(*with_late_products(simplified(graph)), is_backward=True, tape_is_late=tape_is_late)
    storage.buffers += [forward.buffers[number] for number in forward.tape]
    numbers = {buffer: number for number, buffer in enumerate(forward.tape)}
    storage.taped |= {position: ref._replace(buffer=numbers[ref.buffer]) for position, ref in taped.items()}
    return _program(storage)


def _program(storage: _Storage) -> Program:
    """The whole program. Buffers are made in the order of their claims, as later values may share earlier ones."""
    graph, live = storage.graph, storage.schedule.live
    read = set(live)
    if graph.stacks and not storage.is_backward:  # the layer below writes its output there, even if nothing reads it
        read.add(graph.inputs[0].value)
    inputs = [Link(tensor, start, storage.leaf(value)) for tensor, start, value in graph.inputs if value in read]
    previous = [
        Carry(graph.nodes[value].tensor, "", 0, storage.leaf(value))
        for value in live
        if graph.nodes[value].op is Op.previous
    ]
    states = [Carry(state.source, state.target, state.start, storage.state(state)) for state in graph.states]
    outputs = [Link(tensor, start, storage.output(value)) for tensor, start, value in graph.outputs]
    outers = storage.outer_products()
    storage.add_products()
    storage.add_remaining_writes()
    phases = _phases(storage)

    stack = None
    if graph.stacks and storage.is_backward:
        buffers = {link.tensor: link.buffer for link in (*inputs, *outputs)}
        stack = Stack(buffers.get("diff_dst_layer"), buffers.get("diff_src_layer"), buffers.get("src_layer"), *previous)
    elif graph.stacks:
        stack = Stack(inputs[0].buffer, outputs[0].buffer)
    program = Program(
        tuple(storage.buffers),
        tuple(inputs),
        tuple(states),
        tuple(outputs),
        tuple(storage.vectors),
        before=tuple(phases[Section.before]),
        step=tuple(phases[Section.step]),
        after=tuple(phases[Section.after]),
        tape=tuple(number for number, buffer in enumerate(storage.buffers) if buffer.kind in ("tape", "kept")),
        totals=tuple(storage.totals),
        outers=tuple(outers),
        stack=stack,
        tables=tuple(Vector(window, ref) for window, ref in storage.tables.items()),
        stop=next((state.buffer for state in states if graph.stop and state.source == graph.stop), None),
    )
    return in_heads(program) if graph.has_axes else program


def _kind_for(*times: Time) -> Kind:
    """The smallest kind of buffer that keeps a value through these times."""
    return "rows" if all(time.section is Section.step for time in times) else "slots"


class _Storage:
    """The buffers of a program. Whatever claims a buffer for a value also lists the write or product that fills it."""

    def __init__(
        self,
        graph: Graph,
        late: dict[int, LateProducts],
        *,
        is_training: bool = False,
        is_backward: bool = False,
        tape_is_late: bool = False,
    ) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.schedule = schedule(graph, late, is_backward, tape_is_late)
        self.times = self.schedule.times
        self.is_backward = is_backward
        self.buffers: list[Buffer] = []
        self.taped: Taped = {}
        self.vectors: list[Vector] = []
        self.totals: list[Vector] = []
        self.tables: dict[Window, Ref] = {}
        self.places: dict[int, Ref] = {}  # of what no kernel computes: leaves, reductions and products
        self.spills: dict[int, Ref] = {}
        self.writes: dict[Time, list[_Write]] = defaultdict(list)
        self.products: dict[Time, list[tuple[int, Product]]] = defaultdict(list)  # each with the value that it makes
        self._is_training = is_training
        self._late = late
        self._operands = {self.nodes[product].args[0] for product in self.times.product_at}
        self._outputs = {output.value for output in graph.outputs}
        self._copies: dict[tuple[int, bool], int] = {}  # by value, and whether the buffer is narrow
        self._gradients: dict[tuple[int, ...], Ref] = {}  # the first plane of each run of values

    def new(self, kind: Kind, width: int, planes: int = 1, **traits: bool) -> int:
        """The number of a new buffer."""
        self.buffers.append(Buffer(kind, width, planes, **traits))
        return len(self.buffers) - 1

    def leaf(self, value: int) -> int:
        """A new buffer for an input or a previous output. The engine fills it."""
        self.places[value] = Ref(self.new("slots", self.nodes[value].width, narrow=self._is_narrow(value)))
        return self.places[value].buffer

    def state(self, state: State) -> int:
        """A new buffer for a state, in which no step overwrites a value that is still to be read.

        It is updated in place, unless a forward step reads it late or multiplies it, or each step's value is an output.
        """
        narrow = self._is_narrow(state.value)
        written = self.times.written_at.get(state.value)
        is_wanted = state.value in self._operands or state.next in self._outputs
        if written and not self.is_backward and (is_wanted or self.times.is_read_after_write(state)):
            history = self._copy(state.next, "history", written, narrow)
            self.places[state.value] = Ref(history, previous=True)
            return history
        ref = self.places[state.value] = Ref(self.new("rows", self.nodes[state.value].width, narrow=narrow))
        if written:
            self.writes[written].append(_Write(state.next, ref, state=state.value))
        return ref.buffer

    def output(self, value: int) -> int:
        """A buffer that has an output for every slot of a chunk."""
        op, args, width, _ = self.nodes[value]
        is_whole_product = op is Op.plane and self.nodes[args[0]].window.shape[2] == 1
        if is_whole_product and self.times.product_at[args[0]].section is not Section.step:  # the product writes it
            return self.places.setdefault(args[0], Ref(self.new("slots", width))).buffer
        if is_fold(self.nodes[value]):
            return self.places.setdefault(value, Ref(self.new("slots", width))).buffer
        if self.graph.stacks and self._is_training:
            self._write(value, Ref(self.new("kept", width)))
        return self._copy(value, "slots")

    def outer_products(self) -> list[OuterProduct]:
        """The gradients of the matrices. Both factors of each are in buffers that last for a chunk."""
        self._lay_out_gradients()
        outers = []
        for weights, operand, gradients in self.graph.outers:
            is_in_a_buffer = self.nodes[operand].op in (Op.input, Op.previous)
            buffer = self.places[operand].buffer if is_in_a_buffer else self._copy(operand, "slots")
            outers.append(OuterProduct(buffer, self._gradients[gradients], weights))
        return outers

    def add_products(self) -> None:
        """List every product at its time, with a buffer for its operand and one for its result."""
        completes = {product: state for state, late in self._late.items() for product in late.products}
        for value, time in self.times.product_at.items():
            operand, weights = self._operand(value, time), self.nodes[value].window
            if value in completes:
                state = completes[value]
                adds = self._late[state].adds or value != self._late[state].products[0]
                product = Product(operand, weights, self.places[state].buffer, adds, late=True)
                self.products[time].append((state, product))
            else:
                self.products[time].append((value, Product(operand, weights, self._result(value, time))))

    def add_remaining_writes(self) -> None:
        """List the writes of the tape, the totals, the reductions and the spills. Then every read has a place."""
        for position, value in enumerate(self.graph.taped):
            self._write(value, position)
        for weights, value in self.graph.totals:
            self._write(value, weights)
        for value in self.schedule.live:
            node = self.nodes[value]
            if node.op is Op.taped:
                self.places[value] = self.taped[node.integer]
            elif is_fold(node):
                time = self.times.home[value]
                if value not in self.places:
                    self.places[value] = Ref(self.new(_kind_for(time, *self.times.uses.get(value, ())), node.width))
                self.writes[time].append(_Write(node.args[0], self.places[value], node.op, pattern=node.pattern))
            elif node.op.is_reduction:
                time = self.times.home[value]
                self.places[value] = Ref(self.new(_kind_for(time), 1))
                self.writes[time].append(_Write(node.args[0], self.places[value], node.op))
            if spill := self.schedule.spills.get(value):
                self.spills[value] = Ref(self._copy(value, "rows" if spill.within_step else "slots", spill.stored))

    def _is_narrow(self, value: int) -> bool:
        """Whether the data's type, if that is narrower than f32, holds the value exactly."""
        node, data_type = self.nodes[value], self.graph.data_type
        is_rounded = node.op is Op.round and node.attr == data_type
        return data_type != "f32" and (is_rounded or is_narrow_leaf(self.graph, node))

    def _write(self, value: int, target: Ref | int | Window) -> None:
        """List a write at the time at which the schedule stores the value."""
        self.writes[self.times.stored_at[value]].append(_Write(value, target))

    def _copy(self, value: int, kind: Kind, time: Time | None = None, narrow: bool | None = None) -> int:
        """A buffer that has the value from ``time`` on. One that has it already is shared, if that lasts as long."""
        time = time or self.times.stored_at[value]
        narrow = self._is_narrow(value) if narrow is None else narrow
        number = self._copies.get((value, narrow))
        found = None if number is None else self.buffers[number].kind
        is_too_brief = found == "rows" and kind == "slots"
        is_too_late = found == "history" and time.section is Section.before  # only the steps write a state
        if number is None or kind == "history" or is_too_brief or is_too_late:
            number = self._copies[value, narrow] = self.new(kind, self.nodes[value].width, narrow=narrow)
        self.writes[time].append(_Write(value, Ref(number)))
        return number

    def _lay_out_gradients(self) -> None:
        """Put the planes that a product reads together into one buffer. A run within a longer one shares its planes."""
        runs = [outer.gradients for outer in self.graph.outers]
        if self.is_backward:
            runs += [self.nodes[product].args for product in self.times.product_at]
        lengths = {len(run) for run in runs}
        for run in sorted(dict.fromkeys(runs), key=len, reverse=True):
            if run not in self._gradients:
                buffer = self.new("slots", self.nodes[run[0]].width, len(run), gradient=True)
                for plane, value in enumerate(run):
                    self._write(value, Ref(buffer, plane))
                    for length in lengths:
                        self._gradients.setdefault(run[plane : plane + length], Ref(buffer, plane))

    def _operand(self, product: int, time: Time) -> Ref:
        """Where a product finds its operand, which an earlier phase has stored."""
        args = self.nodes[product].args
        if self.is_backward:
            return self._gradients[args]
        if is_multiplied_in_place(self.nodes[args[0]], time.section, is_backward=False):
            return self.places[args[0]]
        return Ref(self._copy(args[0], _kind_for(time, self.times.stored_at[args[0]])))

    def _result(self, product: int, time: Time) -> int:
        """The buffer of a product's results: an output's, if one has claimed them, or else a new one."""
        if product not in self.places:
            node = self.nodes[product]
            is_fused = product in self.times.fused
            uses = [use for plane in self.schedule.planes[product] for use in self.times.uses.get(plane, ())]
            local = not is_fused and not any(use.by_rows for use in uses)
            kind: Kind = "fresh" if is_fused else _kind_for(time)
            self.places[product] = Ref(self.new(kind, node.width, node.window.shape[2], local=local))
        return self.places[product].buffer


def _phases(storage: _Storage) -> dict[Section, list[Phase]]:
    """The phases of each section. None is empty, and each place is stored to once, by the first stage that could."""
    phases: dict[Section, list[Phase]] = {section: [] for section in Section}
    stored: set[Ref | int | Window] = set()
    budget = Budget()
    times = sorted({*storage.writes, *storage.products})
    for phase, depths in itertools.groupby(times, lambda time: time._replace(depth=0)):
        stages = []
        for time in depths:
            writes = [write for write in dict.fromkeys(storage.writes[time]) if write.target not in stored]
            stored.update(write.target for write in writes if write.op is Op.store and isinstance(write.target, Ref))
            for stage in _stages(storage, time, writes):
                budget.spend(stage)  # as it goes, so that a cell far too large is refused early
                stages.append(stage)
        if stages:
            phases[phase.section].append(Phase(phase.by_rows, tuple(stages)))
    return phases


def _arguments(times: Times, value: int, time: Time) -> tuple[int, ...]:
    """The values from which a kernel of that time computes this one. There are none if the kernel loads it."""
    op, args, _, _ = times.nodes[value]
    return args if op.is_unitwise and not times.is_reloaded(value, time) else ()


def _parts(times: Times, writes: Sequence[_Write], time: Time) -> list[int]:
    """All that a kernel of that time computes or loads for these writes, with each value after its arguments."""
    waiting = [write.value for write in writes]
    found = set(waiting)
    while waiting:
        new = set(_arguments(times, waiting.pop(), time)) - found
        found |= new
        waiting += new
    return sorted(found)


class _DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def leader(self, item: Hashable) -> Hashable:
        """The one member that stands for the item's set."""
        while (parent := self._parents.get(item, item)) != item:
            grandparent = self._parents.get(parent, parent)
            self._parents[item] = grandparent
            item = grandparent
        return item

    def join(self, first: Hashable, second: Hashable) -> None:
        self._parents[self.leader(first)] = self.leader(second)


def _has_memory(graph: Graph) -> bool:
    """Whether a length may vary between calls. The kernels must not change when it happens to equal another width."""
    return graph.has_axes and any(not state.target and state.next == state.value for state in graph.states)


def _connected(times: Times, time: Time, writes: Sequence[_Write], joins_copies: bool) -> _DisjointSets:
    """The values, products and writes of one time, in sets that share no value but invariant ones."""
    nodes, groups = times.nodes, _DisjointSets()
    for value in _parts(times, writes, time):
        for arg in _arguments(times, value, time):
            if arg not in times.invariant:
                groups.join(value, arg)
        op, args, _, _ = nodes[value]
        if op is Op.plane and times.product_at[args[0]] == time:
            groups.join(value, args[0])
    for write in writes:
        groups.join(write, write.value)
        if write.state is not None:
            groups.join(write, write.state)

    # A mere copy of a leaf is not worth a stage, so it joins the work of its width, if only one set has any.
    working: dict[int, set[Hashable]] = defaultdict(set)
    for write in writes:
        if not nodes[write.value].op.is_leaf:
            working[nodes[write.value].width].add(groups.leader(write))
    for write in writes:
        leaders = working[nodes[write.value].width]
        if len(leaders) == 1 and joins_copies:
            groups.join(write, *leaders)
    return groups


def _stages(storage: _Storage, time: Time, writes: Sequence[_Write]) -> Iterator[Stage]:
    """The stages of one time. Work that shares no value is a stage apart, so that a cell's heads share one kernel."""
    groups = _connected(storage.times, time, writes, joins_copies=not _has_memory(storage.graph))
    products_of: dict[Hashable, list[Product]] = defaultdict(list)
    writes_of: dict[Hashable, list[_Write]] = defaultdict(list)
    for value, product in sorted(storage.products[time], key=lambda pair: pair[1].adds):
        products_of[groups.leader(value)].append(product)
    for write in writes:
        writes_of[groups.leader(write)].append(write)
    for leader in dict.fromkeys([*products_of, *writes_of]):
        products = tuple(products_of[leader])
        if leader in writes_of:
            yield _StageWriter(storage, time, writes_of[leader]).stage(products)
        else:
            yield Stage(products[0].weights.shape[3], products, None)


class _StageWriter:
    """Numbers the ports and the instructions in the order of their use, so that equal work gives an equal kernel."""

    def __init__(self, storage: _Storage, time: Time, writes: Sequence[_Write]) -> None:
        self._storage = storage
        self._time = time
        self._writes = writes
        self._units = storage.nodes[writes[0].value].width
        self._code: list[Instruction] = []
        self._accesses: dict[int, Ref] = {}  # by position in the code
        self._numbers: list[float] = []
        self._shifts: list[int] = []
        self._patterns: list[Pattern] = []
        self._own: dict[tuple[Kind, int], int] = {}  # the stage's own buffers, by kind and width

    def stage(self, products: tuple[Product, ...]) -> Stage:
        """The stage, in whose kernel every load comes before the first store."""
        positions: dict[int, int] = {}
        parts, nodes = _parts(self._storage.times, self._writes, self._time), self._storage.nodes
        if _has_memory(self._storage.graph):  # all values of one width share a literal, so its number says nothing
            parts.sort(key=lambda value: (0, str(nodes[value].attr)) if nodes[value].op is Op.literal else (1, ""))
        for value in parts:
            positions[value] = len(self._code)
            self._code.append(self._instruction(value, positions))
        for write in self._writes:
            more = [self._position_of(write.pattern)] if write.pattern else []
            self._code.append(self._access(write.op, self._target(write), *more, args=(positions[write.value],)))
        refs = self._assign_ports()
        ports = []
        for ref in refs:
            buffer = self._storage.buffers[ref.buffer]
            ports.append(Port(buffer.kind, buffer.narrow, buffer.gradient, ref.previous, buffer.local))
        kernel = Kernel(self._time.by_rows, tuple(ports), tuple(self._code))
        return Stage(
            self._units, products, kernel, refs, tuple(self._numbers), tuple(self._shifts), tuple(self._patterns)
        )

    def _instruction(self, value: int, positions: dict[int, int]) -> Instruction:
        """The next instruction, which gives the value. Its arguments have their ``positions`` in the code already."""
        storage = self._storage
        node = storage.nodes[value]
        if storage.times.is_reloaded(value, self._time):
            return self._access(Op.load, storage.spills[value])
        if node.op.is_elementwise or node.op is Op.literal:
            return Instruction(node.op, tuple(positions[arg] for arg in node.args), node.option)
        if node.op is Op.number:
            self._numbers.append(node.real)
            return Instruction(node.op, (), len(self._numbers) - 1)
        if node.op.is_leaf or node.op.is_reduction or node.op in (Op.vector, Op.plane):
            return self._access(Op.load, self._place(value))
        if node.op is Op.broadcast:
            return self._access(node.op, self._crossed(node))
        if node.op is Op.view:
            return self._access(node.op, self._crossed(node), self._position_of(node.pattern))
        if node.op is Op.take:
            if node.window not in storage.tables:
                storage.tables[node.window] = Ref(storage.new("table", node.width, node.window.shape[0]))
            return self._access(node.op, storage.tables[node.window], args=(positions[node.args[0]],))
        if node.op is Op.put:
            return Instruction(node.op, tuple(positions[arg] for arg in node.args))
        if node.op is Op.shift:
            self._shifts.append(node.integer)
            return self._access(node.op, self._crossed(node), len(self._shifts) - 1)
        unhandled(node.op, "lowering")

    def _position_of(self, pattern: Pattern) -> int:
        """A new position for each use, as patterns that are equal only at some sizes must not change the kernel."""
        self._patterns.append(pattern)
        return len(self._patterns) - 1

    def _access(self, op: Op, ref: Ref, *more: int, args: tuple[int, ...] = ()) -> Instruction:
        """The next instruction, which reads or writes ``ref``. Its attr lacks the port and the plane as yet."""
        self._accesses[len(self._code)] = ref
        return Instruction(op, args, more)

    def _assign_ports(self) -> tuple[Ref, ...]:
        """The place of each port: the lowest plane that the kernel uses of a buffer. It completes the accesses."""
        lowest: dict[tuple[int, bool], Ref] = {}
        for ref in self._accesses.values():
            key = ref.buffer, ref.previous
            lowest[key] = min(lowest.get(key, ref), ref)
        ports = {key: port for port, key in enumerate(lowest)}
        for position, ref in self._accesses.items():
            key = ref.buffer, ref.previous
            instruction = self._code[position]
            access = (ports[key], ref.plane - lowest[key].plane, *instruction.access)
            self._code[position] = Instruction(instruction.op, instruction.args, access)
        return tuple(lowest.values())

    def _target(self, write: _Write) -> Ref:
        """The place of a write. A total or a taped value gets its own here, beside the others of this stage."""
        if isinstance(write.target, Ref):
            return write.target
        if isinstance(write.target, Window):
            *rows, _ = write.target.shape  # a table has a plane for each
            ref = Ref(self._storage.new("total", self._units, *rows)) if rows else self._new_plane("total", self._units)
            self._storage.totals.append(Vector(write.target, ref))
        elif self._storage.graph.has_axes:
            ref = self._storage.taped[write.target] = Ref(self._storage.new("kept", self._units))
        else:
            ref = self._storage.taped[write.target] = self._new_plane("tape", self._units)
        return ref

    def _place(self, value: int) -> Ref:
        """The place of a value that no kernel computes. A vector gets a new one, beside the others of this stage."""
        storage = self._storage
        node = storage.nodes[value]
        if node.op is Op.vector:
            storage.vectors.append(Vector(node.window, self._new_plane("vector", node.width)))
            return storage.vectors[-1].ref
        if node.op is Op.plane:
            return storage.places[node.args[0]]._replace(plane=node.integer)
        return storage.places[value]

    def _crossed(self, crossing: Node) -> Ref:
        """The place from which a crossing reads its argument. All of the row's units are there by now."""
        (value,) = crossing.args
        is_in_place = is_crossed_in_place(self._storage.nodes[value], crossing.op)
        return self._place(value) if is_in_place else self._storage.spills[value]

    def _new_plane(self, kind: Kind, width: int) -> Ref:
        """One more plane in the stage's own buffer of that kind and width."""
        buffers = self._storage.buffers
        if (kind, width) not in self._own:
            self._own[kind, width] = self._storage.new(kind, width, 0)
        number = self._own[kind, width]
        buffers[number] = buffers[number]._replace(planes=buffers[number].planes + 1)
        return Ref(number, buffers[number].planes - 1)
