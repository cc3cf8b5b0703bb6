"""What a descriptor adds to a cell's equations: resets, and the rounding of a narrow data type."""

from __future__ import annotations

from dataclasses import replace

from rnnl.cells.graph import Builder, Channels, Graph, Node, Term
from rnnl.cells.operations import Op

RANGES = {"u8": (0, 255), "s8": (-128, 127)}
CUTS = "resets"  # as an input: nonzero if a reset lies between a valid step and the next, or the end


def with_resets(graph: Graph) -> Graph:
    """The graph with the input ``CUTS``, which zeroes the states after a step.

    The engine zeroes the initial states, if a reset precedes the first step.
    """
    builder = Builder.extending(graph)
    cut = builder.add(Op.input, (), 1, (CUTS, 0))
    states = [
        state._replace(next=cut.where(0, builder.term(state.next)).number) if state.target else state
        for state in graph.states
    ]
    inputs = (*graph.inputs, Channels(CUTS, 0, cut.number))
    return replace(graph, nodes=tuple(builder.nodes), inputs=inputs, states=tuple(states))


def in_type(graph: Graph, data_type: str, scale: float = 1.0, shift: float = 0.0) -> Graph:
    """The graph with the operands of its products, and its narrow states and outputs, rounded to the type.

    With u8 and s8 they are the integers themselves, and it is the engine that scales a product.
    """
    if data_type == "f32":
        return graph
    limits = RANGES.get(data_type)
    builder = Builder()
    terms: list[Term] = []
    rounded: dict[Term, Term] = {}

    def narrowed(value: Term) -> Term:
        if value not in rounded:
            fitted = value
            if limits:
                scaled = value * value.number_like("scale", scale) + value.number_like("shift", shift)
                fitted = scaled.apply(Op.clip, *limits)
            rounded[value] = fitted.apply(Op.round, attr=data_type)
        return rounded[value]

    for node in graph.nodes:
        args = [terms[arg] for arg in node.args]
        term = builder.add(node.op, [*map(narrowed, args)] if node.op is Op.products else args, node.width, node.attr)
        if is_narrow_leaf(graph, node):
            leaf = term
            if limits:
                term = (leaf - leaf.number_like("shift", shift)) * leaf.number_like("inverse scale", 1 / scale)
            rounded[term] = leaf
        terms.append(term)

    def stored(tensor: str, value: int) -> int:
        return (narrowed(terms[value]) if tensor in graph.narrow else terms[value]).number

    def channels(given: tuple[Channels, ...]) -> tuple[Channels, ...]:
        return tuple(Channels(tensor, start, stored(tensor, value)) for tensor, start, value in given)

    inputs, outputs = channels(graph.inputs), channels(graph.outputs)
    states = tuple(
        state._replace(value=stored(state.name, state.value), next=stored(state.name, state.next))
        for state in graph.states
    )
    nodes = tuple(builder.nodes)
    return replace(graph, nodes=nodes, inputs=inputs, states=states, outputs=outputs, data_type=data_type).rewritten()


def is_narrow_leaf(graph: Graph, node: Node) -> bool:
    """Whether a node is a state or an input that comes in the data's type."""
    if node.op is Op.state:
        return graph.states[node.integer].name in graph.narrow
    return node.op is Op.input and node.tensor in graph.narrow
