"""What a descriptor adds to a cell's equations: resets, and the rounding of a narrow data type."""

from __future__ import annotations

from dataclasses import replace

from rnnl.cells.graph import Builder, Channels, Graph, Node, Term

RANGES = {"u8": (0, 255), "s8": (-128, 127)}
CUTS = "resets"  # as an input: nonzero if a reset lies between a valid step and the next, or the end


def with_resets(graph: Graph) -> Graph:
    """A cut zeroes the states after the step. The engine zeroes the initial ones, if a reset precedes the first."""
    builder = Builder.extending(graph)
    cut = builder.add("input", (), 1, (CUTS, 0))
    states = [
        state._replace(next=cut.where(0, builder.term(state.next)).number) if state.target else state
        for state in graph.states
    ]
    inputs = (*graph.inputs, Channels(CUTS, 0, cut.number))
    return replace(graph, nodes=tuple(builder.nodes), inputs=inputs, states=tuple(states))


def in_type(graph: Graph, data_type: str, scale: float = 1.0, shift: float = 0.0) -> Graph:
    """The operands of products and the narrow states and outputs are rounded to the type.

    With u8 and s8 they are the integers themselves, and it is the engine that scales a product.
    """
    if data_type == "f32":
        return graph
    limits, builder, terms, held = RANGES.get(data_type), Builder(), list[Term](), dict[Term, Term]()

    def narrowed(value: Term) -> Term:
        if value not in held:
            if limits:
                scaled = value * value.number_like("scale", scale) + value.number_like("shift", shift)
            held[value] = (scaled.apply("clip", *limits) if limits else value).apply("round", attr=data_type)
        return held[value]

    for node in graph.nodes:
        args = [terms[arg] for arg in node.args]
        term = builder.add(node.op, [*map(narrowed, args)] if node.op == "products" else args, node.width, node.attr)
        if is_narrow_leaf(graph, node):
            leaf = term
            if limits:
                term = (leaf - leaf.number_like("shift", shift)) * leaf.number_like("inverse scale", 1 / scale)
            held[term] = leaf
        terms.append(term)

    def stored(tensor: str, value: int) -> int:
        return (narrowed(terms[value]) if tensor in graph.narrow else terms[value]).number

    inputs, outputs = (
        [it._replace(value=stored(it.tensor, it.value)) for it in side] for side in (graph.inputs, graph.outputs)
    )
    states = [it._replace(value=stored(it.name, it.value), next=stored(it.name, it.next)) for it in graph.states]
    parts = {"inputs": tuple(inputs), "states": tuple(states), "outputs": tuple(outputs)}
    return replace(graph, nodes=tuple(builder.nodes), data_type=data_type, **parts).rewritten()  # type: ignore[arg-type]


def is_narrow_leaf(graph: Graph, node: Node) -> bool:
    if node.op == "state":
        return graph.states[node.attr].name in graph.narrow
    return node.op == "input" and node.attr[0] in graph.narrow
