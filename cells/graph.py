"""The graph of one step. Every value is an (N, width) array of real numbers, and no operation mixes rows.

| op | arguments | attr |
| --- | --- | --- |
| input | | the tensor, and the first of its channels |
| state | | its position in ``Graph.states``; the value is that before the step |
| vector | | a Window of one axis; the same in every row |
| literal | | ``float.hex`` of a number |
| number | | a name and a value, which kernels read at run time |
| those of ``operations.TABLE`` | as wide as the result | |
| broadcast | one of width 1 | |
| sum, max | any; the result has width 1 | |
| slice, concatenate, product | any | a slice's first unit; a product's Window (inputs, units) |

``pieces`` and ``products`` replace the last three by:

| shift | any | d: unit i is the argument's unit i + d, or 0 if it has none |
| products | R of one width | a Window (R, that width, G, units); it has G results |
| plane | products | which of the G |

A derivative's graph also has ``taped``, a value of the forward graph, and ``previous``, a state that it recalls from
the output of the step before.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rnnl.base.errors import TooLarge
from rnnl.base.lazy import lazy
from rnnl.cells.windows import Window

MAX_NODES = 20_000
CONSTANT = ("literal", "number", "vector")  # in every row and step


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier nodes
    width: int
    attr: Any = None


class Channels(NamedTuple):
    """A value that is some channels of a (T, N, C) tensor."""

    tensor: str
    start: int
    value: int


class State(NamedTuple):
    """Some channels of a state. It starts from ``source``, or zeros if that is absent, and ends in ``target``.

    One that is constant is its own next value, and has no target.
    """

    source: str
    target: str
    start: int
    value: int
    next: int

    @property
    def name(self) -> str:
        return self.source or self.target


class Total(NamedTuple):
    """The gradient of a vector: a value, summed over rows and steps."""

    weights: Window
    value: int


class Outer(NamedTuple):
    """The gradient of the weights of ``products``: the operand's transpose times each of the G, summed over steps."""

    weights: Window
    operand: int
    gradients: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Channels, ...]
    states: tuple[State, ...]
    outputs: tuple[Channels, ...]
    narrow: tuple[str, ...] = ()  # the tensors whose values are of the data's type at every step
    stacks: bool = False  # a layer's only output is the first input of the next; states and weights lead with (L, D)
    fixed: tuple[str, ...] = ()  # the weights that have no gradient
    data_type: str = "f32"
    taped: tuple[int, ...] = ()  # what training keeps
    totals: tuple[Total, ...] = ()
    outers: tuple[Outer, ...] = ()
    provenance: bytes = b""  # a digest of how its derived weights are computed, for the workspace's stamp

    @lazy
    def digest(self) -> bytes:
        fields = [getattr(self, name) for name in self.__dataclass_fields__]
        return hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def roots(self) -> list[int]:
        """The values that leave the step."""
        gradients = [value for outer in self.outers for value in (outer.operand, *outer.gradients)]
        leaving = [it.value for it in self.outputs] + [it.value for it in self.totals]
        return [*(state.next for state in self.states), *leaving, *self.taped, *gradients]

    def windows(self, *ops: str) -> dict[str, list[Window]]:
        """Those that nodes of these kinds read, by tensor."""
        found: dict[str, list[Window]] = {}
        for window in sorted({node.attr for node in self.nodes if node.op in ops}):
            found.setdefault(window.tensor, []).append(window)
        return found

    def rewritten(self, rule: Callable[[Node, list[Term], Builder], Term | None] | None = None) -> Graph:
        """With each node replaced by what ``rule`` makes of it and its new arguments, and nothing that is unused."""
        builder, terms = Builder(), dict[int, Term]()
        leaves = [it.value for it in self.inputs] + [it.value for it in self.states]
        for number in ancestors(self.nodes, [*leaves, *self.roots()]):
            node = self.nodes[number]
            args = [terms[arg] for arg in node.args]
            terms[number] = (rule and rule(node, args, builder)) or builder.add(node.op, args, node.width, node.attr)
        graph = self.renumbered(builder, lambda value: terms[value].number)
        return graph.rewritten() if rule else graph

    def renumbered(self, builder: Builder, new: Callable[[int], int]) -> Graph:
        return replace(
            self,
            nodes=tuple(builder.nodes),
            inputs=tuple(it._replace(value=new(it.value)) for it in self.inputs),
            states=tuple(it._replace(value=new(it.value), next=new(it.next)) for it in self.states),
            outputs=tuple(it._replace(value=new(it.value)) for it in self.outputs),
            taped=tuple(map(new, self.taped)),
            totals=tuple(it._replace(value=new(it.value)) for it in self.totals),
            outers=tuple(Outer(it.weights, new(it.operand), tuple(map(new, it.gradients))) for it in self.outers),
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
        builder = cls()
        builder.nodes = list(graph.nodes)
        builder._known = {node: Term(builder, number) for number, node in enumerate(graph.nodes)}
        return builder

    def add(self, op: str, args: Sequence[Term], width: int, attr: Any = None) -> Term:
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
        return self.add("literal", (), width, float(value).hex())


class Term:
    """A node of a graph under construction, with Python's operators. Numbers and vectors of weights mix in."""

    __slots__ = ("builder", "number")

    def __init__(self, builder: Builder, number: int) -> None:
        self.builder, self.number = builder, number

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
        return self.node.op == "literal" and float.fromhex(self.node.attr) == value

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        if isinstance(other, Window):
            return self.builder.add("vector", (), other.shape[0], other)
        return self.builder.literal(other, self.width)

    def number_like(self, name: str, value: float) -> Term:
        """Unlike a literal, it can take another value without anything being compiled."""
        return self.builder.add("number", (), self.width, (name, float(value)))

    def widened(self, width: int) -> Term:
        if self.width == width:
            return self
        assert self.width == 1, "only a single unit is broadcast"
        op, _, _, attr = self.node
        spreads = op in ("literal", "number")
        return self.builder.add(op, (), width, attr) if spreads else self.builder.add("broadcast", [self], width)

    def apply(self, op: str, *others: Operand, attr: Any = None) -> Term:
        """An element-wise operation."""
        args = [self, *map(self.like, others)]
        width = max(arg.width for arg in args)
        return self.builder.add(op, [arg.widened(width) for arg in args], width, attr)

    def reduced(self, op: str) -> Term:
        return self if self.width == 1 else self.builder.add(op, [self], 1)

    def where(self, then: Operand, otherwise: Operand) -> Term:
        return self.apply("where", then, otherwise)

    def with_gradient_of(self, surrogate: Operand) -> Term:
        return self.apply("surrogate", surrogate)

    def __matmul__(self, weights: Window) -> Term:
        return self.builder.add("product", [self], weights.shape[1], weights)

    def __add__(self, other: Operand) -> Term:
        return self._unless_neutral("add", self.like(other), 0)

    def __radd__(self, other: Operand) -> Term:
        return self.like(other) + self

    def __mul__(self, other: Operand) -> Term:
        return self._unless_neutral("multiply", self.like(other), 1)

    def __rmul__(self, other: Operand) -> Term:
        return self.like(other) * self

    def __sub__(self, other: Operand) -> Term:
        return self.apply("subtract", other)

    def __rsub__(self, other: Operand) -> Term:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Term:
        return self.apply("divide", other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.args[0] if self.node.op == "negative" else self.apply("negative")

    def __lt__(self, other: Operand) -> Term:
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> Term:
        return self.like(other) < self

    def _unless_neutral(self, op: str, other: Term, neutral: float) -> Term:
        for one, rest in ((other, self), (self, other)):
            if one.is_literal(neutral):
                return rest.widened(max(one.width, rest.width))
        return self.apply(op, other)


Operand = Term | Window | float


def total(terms: Sequence[Term]) -> Term:
    return functools.reduce(Term.__add__, terms)


def sum_of_inputs(count: int, width: int) -> Graph:
    builder = Builder()
    inputs = [builder.add("input", (), width, (f"src_layer.{position}", 0)) for position in range(count)]
    output = Channels("dst_layer", 0, total([builder.literal(0, width), *inputs]).number)
    return Graph(tuple(builder.nodes), tuple(Channels(it.node.attr[0], 0, it.number) for it in inputs), (), (output,))
