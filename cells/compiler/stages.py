"""The stages of a program: one for each set of values that are computed together.

``_stages`` groups the products and the writes of one time, and ``_StageWriter`` writes each group's kernel.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rnnl.cells.compiler.limits import Budget
from rnnl.cells.compiler.program import (
    Instruction,
    Kernel,
    Kind,
    Phase,
    Port,
    Product,
    Ref,
    Stage,
    Vector,
)
from rnnl.cells.compiler.storage import Storage, Write
from rnnl.cells.compiler.times import (
    Section,
    Time,
    Times,
    is_crossed_in_place,
)
from rnnl.cells.graph import Graph, Node
from rnnl.cells.operations import Op, unhandled
from rnnl.cells.patterns import Pattern
from rnnl.cells.windows import Window


def phases_of(storage: Storage) -> dict[Section, list[Phase]]:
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


def _parts(times: Times, writes: Sequence[Write], time: Time) -> list[int]:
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


def _connected(times: Times, time: Time, writes: Sequence[Write], joins_copies: bool) -> _DisjointSets:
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


def _stages(storage: Storage, time: Time, writes: Sequence[Write]) -> Iterator[Stage]:
    """The stages of one time. Work that shares no value is a stage apart, so that a cell's heads share one kernel."""
    groups = _connected(storage.times, time, writes, joins_copies=not _has_memory(storage.graph))
    products_of: dict[Hashable, list[Product]] = defaultdict(list)
    writes_of: dict[Hashable, list[Write]] = defaultdict(list)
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

    def __init__(self, storage: Storage, time: Time, writes: Sequence[Write]) -> None:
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

    def _target(self, write: Write) -> Ref:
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
