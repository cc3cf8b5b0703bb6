"""The graph of a step's gradients, by the table of rules. It runs over the steps in reverse.

Its inputs, states and outputs are the ``diff_`` tensors. Of the forward values, it has from the tape those that are
dear to compute, and computes the rest again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.graph import Builder, Channels, Graph, Node, Outer, State, Term, Total, total
from rnnl.cells.operations import TABLE

# An equality is taped because it would not survive a difference in the last bit.
_TAPED = ("state", "plane", "sum", "max", "shift", "equal")
# Their rules only route a gradient, so a zero stays one whatever the values are.
_ROUTING = ("add", "subtract", "negative", "where", "clip", "minimum", "maximum", "round", "surrogate")


def derivative(graph: Graph) -> tuple[Graph, Graph]:
    """The graph with what training must keep, and its derivative, whose ``taped`` nodes index that."""
    backward = _differentiated(graph, ())
    forward = replace(graph, taped=tuple({node.attr: None for node in backward.nodes if node.op == "taped"}))
    return forward, _on_tape_of(forward, backward)


def derivative_ignoring(forward: Graph, ignored: Collection[str]) -> Graph:
    """The derivative, on the same tape, when the named outputs and final states have no gradient.

    Zeros in their place would not do: an infinite slope on the way to one would make NaN of them.
    """
    return _on_tape_of(forward, _differentiated(replace(forward, taped=()), ignored))


def _on_tape_of(forward: Graph, backward: Graph) -> Graph:
    positions = {value: position for position, value in enumerate(forward.taped)}
    nodes = [node._replace(attr=positions[node.attr]) if node.op == "taped" else node for node in backward.nodes]
    return replace(backward, nodes=tuple(nodes))


def _differentiated(graph: Graph, ignored: Collection[str]) -> Graph:
    """The derivative, whose ``taped`` nodes still have the numbers of the forward graph's nodes."""
    builder = Builder()
    values = _recalled(graph, builder)
    parts: dict[object, list[Term]] = defaultdict(list)  # of each value's gradient
    reached: set[int] = set()  # the values that the loss reaches in every step, the last one included

    def gradient(key: object, width: int) -> Term:
        return total(parts[key] or [builder.literal(0, width)])

    inputs = [it._replace(value=values[it.value].number) for it in graph.inputs]
    for tensor, start, value in graph.outputs:
        if tensor in ignored:
            continue
        reached.add(value)
        leaf = builder.add("input", (), graph.nodes[value].width, (_diff(tensor), start))
        inputs.append(Channels(_diff(tensor), start, leaf.number))
        parts[value].append(leaf)
    carried = [builder.add("state", (), graph.nodes[it.value].width, i) for i, it in enumerate(graph.states)]
    for state, leaf in zip(graph.states, carried):
        parts[state.next].append(leaf)
        if state.target not in ignored:
            reached.add(state.next)

    totals, outers = [], []
    for number, node in reversed(list(enumerate(graph.nodes))):
        op, args, width, attr = node
        if number in reached and op in ("products", "plane"):
            reached.add(args[0])
        if op == "products" and any(parts[number, plane] for plane in range(attr.shape[2])):
            planes = [gradient((number, plane), width) for plane in range(attr.shape[2])]
            outers.append(Outer(attr, values[args[0]].number, tuple(plane.number for plane in planes)))
            back = builder.add("products", planes, attr.shape[1], attr.with_axes([2, 3, 0, 1]))
            parts[args[0]].append(builder.add("plane", [back], back.width, 0))
        elif op == "plane":
            parts[args[0], attr] += parts[number]
        elif op == "vector" and parts[number]:
            totals.append(Total(attr, gradient(number, width).number))
        elif args and parts[number]:
            d = gradient(number, width)
            for arg, part in zip(args, _pulled(node, d, values[number], [values[arg] for arg in args])):
                if part is None:
                    continue
                if number in reached:
                    reached.add(arg)
                elif op in TABLE and op not in _ROUTING:
                    part = d.where(part, 0)
                parts[arg].append(part)

    states = [
        State(_diff(it.target), _diff(it.source), it.start, leaf.number, gradient(it.value, leaf.width).number)
        for it, leaf in zip(graph.states, carried)
    ]
    outputs = [
        Channels(_diff(tensor), start, gradient(value, graph.nodes[value].width).number)
        for tensor, start, value in graph.inputs
        if tensor != CUTS
    ]
    return Graph(
        tuple(builder.nodes),
        tuple(inputs),
        tuple(states),
        tuple(outputs),
        stacks=graph.stacks,
        totals=tuple(it for it in totals if it.weights.tensor not in graph.fixed),
        outers=tuple(it for it in outers if it.weights.tensor not in graph.fixed),
    ).rewritten()


def _diff(tensor: str) -> str:
    return tensor and f"diff_{tensor}"


def _recalled(graph: Graph, builder: Builder) -> list[Term]:
    """Each forward value, as the derivative gets it. A sum of products or shifts is taped whole, not term by term."""
    values: list[Term] = []
    sums: set[int] = set()
    # The next layer's gradients need a layer's outputs, so those are kept anyway.
    outputs = {output.value for output in graph.outputs if graph.stacks}
    if graph.stacks and CUTS not in [it.tensor for it in graph.inputs]:  # and a lone step has only the initial state
        outputs |= {state.value for state in graph.states if not state.target}
    for number, (op, args, width, attr) in enumerate(graph.nodes):
        if op in ("plane", "shift") or (op in ("add", "subtract") and not sums.isdisjoint(args)):
            sums.add(number)
        if op == "state" and graph.states[attr].next in outputs:
            values.append(builder.add("previous", (), width, graph.states[attr].source))
        elif op in _TAPED or number in sums:
            values.append(builder.add("taped", (), width, number))
        else:
            values.append(builder.add(op, [values[arg] for arg in args], width, attr))
    return values


def _pulled(node: Node, d: Term, result: Term, args: list[Term]) -> list[Term | None]:
    if node.op == "broadcast":
        return [d.reduced("sum")]
    if node.op == "sum":
        return [d.widened(args[0].width)]
    if node.op == "shift":
        return [d.builder.add("shift", [d], args[0].width, -node.attr)]
    assert node.op != "max", "a maximum over units has the gradient of a surrogate"
    rule = TABLE[node.op].rule
    return list(rule(d, result, *args)) if rule else []
