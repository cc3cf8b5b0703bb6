"""Where each value of a scheduled graph is kept: a buffer for each that outlives its kernel.

``Storage`` makes the buffers, and lists for each time the products that run and the writes that kernels owe.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from rnnl.cells.compiler.program import (
    Buffer,
    Kind,
    OuterProduct,
    Product,
    Ref,
    Vector,
)
from rnnl.cells.compiler.schedule import schedule
from rnnl.cells.compiler.simplify import LateProducts
from rnnl.cells.compiler.times import (
    Section,
    Time,
    is_fold,
    is_multiplied_in_place,
)
from rnnl.cells.compiler.variants import is_narrow_leaf
from rnnl.cells.graph import Graph, State
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern
from rnnl.cells.windows import Window

Taped = dict[int, Ref]  # by position in ``Graph.taped``


class Write(NamedTuple):
    """What a kernel does with a value."""

    value: int
    # A place, a position in ``Graph.taped``, or the weights whose gradient it adds to. The stage places the last two.
    target: Ref | int | Window
    op: Op = Op.store  # or a reduction
    state: int | None = None  # the one that it overwrites
    pattern: Pattern | None = None  # of a fold


def _kind_for(*times: Time) -> Kind:
    """The smallest kind of buffer that keeps a value through these times."""
    return "rows" if all(time.section is Section.step for time in times) else "slots"


class Storage:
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
        self.writes: dict[Time, list[Write]] = defaultdict(list)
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
            self.writes[written].append(Write(state.next, ref, state=state.value))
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
                self.writes[time].append(Write(node.args[0], self.places[value], node.op, pattern=node.pattern))
            elif node.op.is_reduction:
                time = self.times.home[value]
                self.places[value] = Ref(self.new(_kind_for(time), 1))
                self.writes[time].append(Write(node.args[0], self.places[value], node.op))
            if spill := self.schedule.spills.get(value):
                self.spills[value] = Ref(self._copy(value, "rows" if spill.within_step else "slots", spill.stored))

    def _is_narrow(self, value: int) -> bool:
        """Whether the data's type, if that is narrower than f32, holds the value exactly."""
        node, data_type = self.nodes[value], self.graph.data_type
        is_rounded = node.op is Op.round and node.attr == data_type
        return data_type != "f32" and (is_rounded or is_narrow_leaf(self.graph, node))

    def _write(self, value: int, target: Ref | int | Window) -> None:
        """List a write at the time at which the schedule stores the value."""
        self.writes[self.times.stored_at[value]].append(Write(value, target))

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
        self.writes[time].append(Write(value, Ref(number)))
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
