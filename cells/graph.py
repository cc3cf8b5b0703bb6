"""The graph of one step. Every value is an (N, width) array of real numbers, and no operation mixes rows.

A ``Graph`` is a tuple of ``Node``s, in which a value is the number of its node. ``operations.Op`` lists the kinds of
node. Graphs never change: a pass builds a new one with a ``Builder``, on whose ``Term``s it can do arithmetic.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rnnl.base.errors import TooLarge
from rnnl.base.lazy import lazy
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern, single, unchanged
from rnnl.cells.windows import Window

MAX_NODES = 20_000

Option = float | str | None  # the attr of an element-wise operation or a literal
Attr = Option | int | Window | Pattern | tuple[str, int] | tuple[str, float]


class Node(NamedTuple):
    """``Op`` says what each kind of node has as its ``attr``. The properties give that with its type."""

    op: Op
    args: tuple[int, ...]  # earlier nodes
    width: int
    attr: Attr = None

    @property
    def window(self) -> Window:
        """The weights of a vector, a lookup or a product."""
        assert isinstance(self.attr, Window)
        return self.attr

    @property
    def pattern(self) -> Pattern:
        assert isinstance(self.attr, Pattern)
        return self.attr

    @property
    def integer(self) -> int:
        """The position of a state, a taped value, a plane or a slice, or the distance of a shift."""
        assert isinstance(self.attr, int)
        return self.attr

    @property
    def real(self) -> float:
        """The value of a literal or a number."""
        if isinstance(self.attr, tuple):
            return self.attr[1]
        assert isinstance(self.attr, str)
        return float.fromhex(self.attr)

    @property
    def tensor(self) -> str:
        """The name of what an input or a previous output is read from."""
        name = self.attr[0] if isinstance(self.attr, tuple) else self.attr
        assert isinstance(name, str)
        return name

    @property
    def channel(self) -> int:
        """The first channel of an input."""
        assert isinstance(self.attr, tuple)
        return int(self.attr[1])

    @property
    def option(self) -> Option:
        assert not isinstance(self.attr, Window | Pattern | tuple)
        return self.attr


class Channels(NamedTuple):
    """A value that is some channels of a (T, N, C) tensor."""

    tensor: str
    start: int
    value: int


class State(NamedTuple):
    """Some channels of a state. It starts from ``source``, or zeros if that is absent, and ends in ``target``.

    A constant is a state that is its own next value, and has no target.
    """

    source: str
    target: str
    start: int
    value: int
    next: int

    @property
    def name(self) -> str:
        """The tensor that the state starts from, or else the one that it ends in."""
        return self.source or self.target


class Total(NamedTuple):
    """The gradient of a vector: a value, summed over rows and steps. That of a table is a ``put``."""

    weights: Window
    value: int


class Outer(NamedTuple):
    """The gradient of the weights of ``products``: the operand's transpose times each of the G, summed over steps."""

    weights: Window
    operand: int
    gradients: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    """One step of a cell, or of its derivative. Graphs are equal if their digests are."""

    nodes: tuple[Node, ...]
    inputs: tuple[Channels, ...]
    states: tuple[State, ...]
    outputs: tuple[Channels, ...]
    narrow: tuple[str, ...] = ()  # the tensors whose values are of the data's type at every step
    stacks: bool = False  # a layer's only output is the first input of the next; states and weights lead with (L, D)
    fixed: tuple[str, ...] = ()  # the weights that have no gradient
    data_type: str = "f32"
    taped: tuple[int, ...] = ()  # the values that training keeps for the backward pass
    totals: tuple[Total, ...] = ()
    outers: tuple[Outer, ...] = ()
    provenance: bytes = b""  # a digest of how its derived weights are computed, for the workspace's stamp
    # A state of one unit. Once it is nonzero in all rows, no state changes and all outputs are zeros. An engine may
    # then stop, and leave those outputs unwritten.
    stop: str = ""

    @lazy
    def digest(self) -> bytes:
        fields = [getattr(self, name) for name in self.__dataclass_fields__]
        return hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @lazy
    def has_axes(self) -> bool:
        return any(node.op.has_pattern for node in self.nodes)

    def roots(self) -> list[int]:
        """The values that leave the step."""
        gradients = [value for outer in self.outers for value in (outer.operand, *outer.gradients)]
        leaving = [output.value for output in self.outputs] + [summed.value for summed in self.totals]
        return [*(state.next for state in self.states), *leaving, *self.taped, *gradients]

    def needing_state(self, others: Iterable[int] = ()) -> set[int]:
        """The states, any other values that count as such, and the values that are computed from those."""
        found = set(others)
        for number, node in enumerate(self.nodes):
            if node.op is Op.state or not found.isdisjoint(node.args):
                found.add(number)
        return found

    def windows(self, *ops: Op) -> dict[str, list[Window]]:
        """The windows of weights that nodes of these kinds read, by tensor."""
        found: dict[str, list[Window]] = {}
        for window in sorted({node.window for node in self.nodes if node.op in ops}):
            found.setdefault(window.tensor, []).append(window)
        return found

    def rewritten(self, rule: Callable[[Node, list[Term], Builder], Term | None] | None = None) -> Graph:
        """A graph with no unused node, in which each node is what ``rule`` makes of it and its new arguments.

        A node stays as it is where the rule gives None.
        """
        builder = Builder()
        terms: dict[int, Term] = {}
        leaves = [given.value for given in self.inputs] + [state.value for state in self.states]
        for number in ancestors(self.nodes, [*leaves, *self.roots()]):
            node = self.nodes[number]
            args = [terms[arg] for arg in node.args]
            terms[number] = (rule and rule(node, args, builder)) or builder.add(node.op, args, node.width, node.attr)
        graph = self._renumbered(builder, lambda value: terms[value].number)
        return graph.rewritten() if rule else graph

    def _renumbered(self, builder: Builder, new: Callable[[int], int]) -> Graph:
        """The graph on the builder's nodes. ``new`` gives the number that each value has there."""
        return replace(
            self,
            nodes=tuple(builder.nodes),
            inputs=tuple(Channels(tensor, start, new(value)) for tensor, start, value in self.inputs),
            states=tuple(state._replace(value=new(state.value), next=new(state.next)) for state in self.states),
            outputs=tuple(Channels(tensor, start, new(value)) for tensor, start, value in self.outputs),
            taped=tuple(map(new, self.taped)),
            totals=tuple(Total(weights, new(value)) for weights, value in self.totals),
            outers=tuple(Outer(weights, new(left), tuple(map(new, right))) for weights, left, right in self.outers),
        )


def ancestors(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The roots and all that they are computed from, in order."""
    needed = set(roots)
    for number in reversed(range(max(needed, default=-1) + 1)):
        if number in needed:
            needed.update(nodes[number].args)
    return sorted(needed)


class Builder:
    """Collects nodes, and merges equal ones."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, Term] = {}

    @classmethod
    def extending(cls, graph: Graph) -> Builder:
        """A builder that has the graph's nodes already, under the same numbers."""
        builder = cls()
        builder.nodes = list(graph.nodes)
        builder._known = {node: Term(builder, number) for number, node in enumerate(graph.nodes)}
        return builder

    def add(self, op: Op, args: Sequence[Term], width: int, attr: Attr = None) -> Term:
        node = Node(op, tuple([arg.number for arg in args]), width, attr)
        if node not in self._known:
            if len(self.nodes) == MAX_NODES:
                raise TooLarge(f"its graph has more than {MAX_NODES} operations")
            self._known[node] = Term(self, len(self.nodes))
            self.nodes.append(node)
        return self._known[node]

    def term(self, number: int) -> Term:
        return self._known[self.nodes[number]]

    def literal(self, value: float, width: int) -> Term:
        return self.add(Op.literal, (), width, float(value).hex())


class Term:
    """A node of a graph under construction, with Python's operators. Numbers and vectors of weights mix in."""

    __slots__ = ("builder", "number")

    def __init__(self, builder: Builder, number: int) -> None:
        self.builder = builder
        self.number = number

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.number]

    @property
    def width(self) -> int:
        return self.node.width

    @property
    def args(self) -> list[Term]:
        return [self.builder.term(arg) for arg in self.node.args]

    def is_literal(self, value: float) -> bool:
        return self.node.op is Op.literal and self.node.real == value

    def like(self, other: Operand) -> Term:
        """The operand as a term of the same graph. A number gets this term's width."""
        if isinstance(other, Term):
            return other
        if isinstance(other, Window):
            return self.builder.add(Op.vector, (), other.shape[0], other)
        return self.builder.literal(other, self.width)

    def number_like(self, name: str, value: float) -> Term:
        """A number of this term's width. Unlike a literal, it can change without anything being compiled."""
        return self.builder.add(Op.number, (), self.width, (name, float(value)))

    def widened(self, width: int) -> Term:
        """The term at that width, which it has already unless it is a single unit."""
        if self.width == width:
            return self
        assert self.width == 1, "only a single unit is broadcast"
        op, _, _, attr = self.node
        if op in (Op.literal, Op.number):
            return self.builder.add(op, (), width, attr)
        return self.builder.add(Op.broadcast, [self], width)

    def apply(self, op: Op, *others: Operand, attr: Attr = None) -> Term:
        """The result of an element-wise operation on this term and the others. Single units are broadcast."""
        args = [self, *map(self.like, others)]
        width = max(arg.width for arg in args)
        return self.builder.add(op, [arg.widened(width) for arg in args], width, attr)

    def reduced(self, op: Op) -> Term:
        """The sum or the maximum of each row's units."""
        return self if self.width == 1 else self.builder.add(op, [self], 1)

    def viewed(self, pattern: Pattern) -> Term:
        """The value that has this one's units at the pattern's places."""
        op, _, _, attr = self.node
        if pattern == unchanged(self.width):
            return self
        if op in (Op.literal, Op.number, Op.broadcast):
            return self.builder.add(op, self.args, pattern.size, attr)
        return (
            self.widened(pattern.size) if self.width == 1 else self.builder.add(Op.view, [self], pattern.size, pattern)
        )

    def folded(self, op: Op, pattern: Pattern, width: int) -> Term:
        """The sum or the maximum of the units at each of ``width`` places."""
        if pattern == unchanged(width):
            return self
        if width == 1 and pattern == single(self.width):
            return self.reduced(op)
        return self.builder.add({Op.sum: Op.fold, Op.max: Op.fold_max}[op], [self], width, pattern)

    def where(self, then: Operand, otherwise: Operand) -> Term:
        return self.apply(Op.where, then, otherwise)

    def with_gradient_of(self, surrogate: Operand) -> Term:
        """The same value, whose gradient goes to ``surrogate`` instead."""
        return self.apply(Op.surrogate, surrogate)

    def __matmul__(self, weights: Window) -> Term:
        return self.builder.add(Op.product, [self], weights.shape[1], weights)

    def __add__(self, other: Operand) -> Term:
        return self._unless_neutral(Op.add, self.like(other), 0)

    def __radd__(self, other: Operand) -> Term:
        return self.like(other) + self

    def __mul__(self, other: Operand) -> Term:
        return self._unless_neutral(Op.multiply, self.like(other), 1)

    def __rmul__(self, other: Operand) -> Term:
        return self.like(other) * self

    def __sub__(self, other: Operand) -> Term:
        return self.apply(Op.subtract, other)

    def __rsub__(self, other: Operand) -> Term:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Term:
        return self.apply(Op.divide, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.args[0] if self.node.op is Op.negative else self.apply(Op.negative)

    def __lt__(self, other: Operand) -> Term:
        return self.apply(Op.less, other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def _unless_neutral(self, op: Op, other: Term, neutral: float) -> Term:
        for one, rest in ((other, self), (self, other)):
            if one.is_literal(neutral):
                return rest.widened(max(one.width, rest.width))
        return self.apply(op, other)


Operand = Term | Window | float


def total(terms: Sequence[Term]) -> Term:
    return functools.reduce(Term.__add__, terms)


def sum_of_inputs(count: int, width: int) -> Graph:
    """A cell without states, whose output is the sum of its inputs."""
    builder = Builder()
    inputs = [builder.add(Op.input, (), width, (f"src_layer.{position}", 0)) for position in range(count)]
    output = Channels("dst_layer", 0, total([builder.literal(0, width), *inputs]).number)
    channels = tuple(Channels(term.node.tensor, 0, term.number) for term in inputs)
    return Graph(tuple(builder.nodes), channels, (), (output,))
