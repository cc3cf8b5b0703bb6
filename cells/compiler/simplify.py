"""The last rewrites of a graph before it is scheduled. They change no value."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from rnnl.cells.graph import Builder, Graph, Node, Term, total
from rnnl.cells.operations import Op


class LateProducts(NamedTuple):
    """The products that complete a state at the start of the next step. See ``Product.late``."""

    products: list[int]
    adds: bool  # the step itself writes a part of the state, to which the first product must add


def simplified(graph: Graph) -> Graph:
    """The graph without surrogates, and with each broadcast moved up to values that are stored anyway.

    A kernel then does the arithmetic on those itself, and no earlier stage has to.
    """
    widened: dict[tuple[int, int], Term] = {}  # by node and width

    def broadcast(builder: Builder, root: int, width: int) -> Term:
        waiting = [root]
        while waiting:
            number = waiting[-1]
            op, args, _, attr = builder.nodes[number]
            if not op.is_elementwise:
                widened[waiting.pop(), width] = builder.term(number).widened(width)
            elif missing := [arg for arg in args if (arg, width) not in widened]:
                waiting += missing
            else:
                widened[waiting.pop(), width] = builder.add(op, [widened[arg, width] for arg in args], width, attr)
        return widened[root, width]

    def rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
        if node.op is Op.surrogate:
            return args[0]
        return broadcast(builder, args[0].number, node.width) if node.op is Op.broadcast else None

    return graph.rewritten(rule)


def with_late_products(graph: Graph) -> tuple[Graph, dict[int, LateProducts]]:
    """The graph without the products that are only added into a state's next value, and those products by state.

    The next step begins with them, which saves a phase.
    """
    builder = Builder.extending(graph)
    readers = Counter(graph.roots())
    readers.update(arg for node in graph.nodes for arg in node.args)
    stateful = graph.needing_state()
    late: dict[int, LateProducts] = {}
    states = []
    for state in graph.states:
        products: list[int] = []
        rest: list[Term] = []
        waiting = [state.next]
        while waiting:
            number = waiting.pop()
            node = graph.nodes[number]
            if node.op is Op.add and readers[number] == 1:
                waiting += node.args
            elif node.op is Op.plane and readers[number] == 1 and number in stateful:
                products.append(node.args[0])
            else:
                rest.append(builder.term(number))
        if products:
            late[state.value] = LateProducts(products, adds=bool(rest))
            state = state._replace(next=total(rest).number if rest else state.value)
        states.append(state)
    return replace(graph, nodes=tuple(builder.nodes), states=tuple(states)), late
