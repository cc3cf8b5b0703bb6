"""The graph of a step's gradients, by the table of rules. It runs over the steps in reverse.

Its inputs, states and outputs are the ``diff_`` tensors. Of the forward values, it has from the tape those that are
dear to compute, and computes the rest again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.graph import Builder, Channels, Graph, Node, Outer, State, Term, Total, ancestors, total
from rnnl.cells.operations import Op, unhandled


def derivative(graph: Graph) -> tuple[Graph, Graph]:
    """The graph with what training must keep, and its derivative, whose ``taped`` nodes index that."""
    backward = _differentiated(graph, ())
    taped = [node.integer for node in backward.nodes if node.op is Op.taped]
    forward = replace(graph, taped=tuple(dict.fromkeys(taped)))
    return forward, _on_tape_of(forward, backward)


def derivative_without(forward: Graph, absent: Collection[str]) -> Graph:
    """The derivative, on the same tape, when the named tensors have no gradient.

    That of a result is not read. Zeros in its place would not do: an infinite slope on the way would make NaN of them.
    That of an input or a weight is not computed, and neither is that of a state, unless another one needs it.
    """
    whole = _differentiated(replace(forward, taped=(), fixed=(*forward.fixed, *absent)), absent)
    unwanted = {"", *map(_diff, absent)}
    graph = replace(whole, outputs=tuple(output for output in whole.outputs if output.tensor not in unwanted))
    alive = {state for state in graph.states if state.target not in unwanted}
    while True:
        states = [state if state in alive else state._replace(next=state.value) for state in graph.states]
        pruned = replace(graph, states=tuple(states))
        roots = replace(graph, states=tuple(alive)).roots()
        needed = set(ancestors(graph.nodes, roots))
        read = {state for state in graph.states if state.value in needed}
        if read <= alive:
            return _on_tape_of(forward, pruned.rewritten())
        alive |= read


def _on_tape_of(forward: Graph, backward: Graph) -> Graph:
    """The derivative, in which each ``taped`` node has its value's position in ``forward.taped``."""
    positions = {value: position for position, value in enumerate(forward.taped)}
    nodes = [node._replace(attr=positions[node.integer]) if node.op is Op.taped else node for node in backward.nodes]
    return replace(backward, nodes=tuple(nodes))


class _Gradients:
    """Reverse-mode differentiation of one step: each node in turn passes its gradient on to its arguments."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self.builder = Builder()
        self.values = _recalled(graph, self.builder)
        self.totals: list[Total] = []
        self.outers: list[Outer] = []
        # The terms of each gradient: by value, or for a result of ``products`` by that node and the plane.
        self._parts: dict[int | tuple[int, int], list[Term]] = defaultdict(list)
        self._reached: set[int] = set()  # the values that the loss reaches in every step, the last one included

    def add(self, value: int, part: Term, is_reached: bool) -> None:
        """Add a term to a value's gradient. Unless the loss reaches it that way, the term may be zero throughout."""
        self._parts[value].append(part)
        if is_reached:
            self._reached.add(value)

    def of(self, key: int | tuple[int, int], width: int) -> Term:
        """A gradient. It is complete once all the later nodes have been passed."""
        return total(self._parts[key] or [self.builder.literal(0, width)])

    def pass_back(self, number: int) -> None:
        """Pass a node's gradient on to its arguments and its weights."""
        node = self._nodes[number]
        if node.op in (Op.products, Op.plane) and number in self._reached:
            self._reached.add(node.args[0])
        if node.op is Op.products:
            self._through_products(number, node)
        elif node.op is Op.plane:
            self._parts[node.args[0], node.integer] += self._parts[number]
        elif node.op is Op.vector and self._parts[number]:
            self.totals.append(Total(node.window, self.of(number, node.width).number))
        elif node.op is Op.take and self._parts[number]:
            args = [self.of(number, node.width), self.values[node.args[0]]]
            self.totals.append(Total(node.window, self.builder.add(Op.put, args, node.width, node.window).number))
        elif node.args and self._parts[number]:
            self._through_arithmetic(number, node)

    def _through_products(self, number: int, node: Node) -> None:
        weights, (operand,) = node.window, node.args
        _, inputs, count, units = weights.shape
        if any(self._parts[number, plane] for plane in range(count)):
            planes = [self.of((number, plane), units) for plane in range(count)]
            self.outers.append(Outer(weights, self.values[operand].number, tuple(plane.number for plane in planes)))
            transposed = self.builder.add(Op.products, planes, inputs, weights.with_axes([2, 3, 0, 1]))
            self._parts[operand].append(self.builder.add(Op.plane, [transposed], inputs, 0))

    def _through_arithmetic(self, number: int, node: Node) -> None:
        d = self.of(number, node.width)
        is_reached = number in self._reached
        # Where the loss does not reach, d may be 0, and an infinite slope must not make NaN of that.
        is_guarded = not is_reached and node.op.is_elementwise and not node.op.traits.routes
        parts = _argument_gradients(node, d, self.values[number], [self.values[arg] for arg in node.args])
        for arg, part in zip(node.args, parts):
            if part is not None:
                self.add(arg, d.where(part, 0) if is_guarded else part, is_reached)


def _differentiated(graph: Graph, ignored: Collection[str]) -> Graph:
    """The derivative, whose ``taped`` nodes still have the numbers of the forward graph's nodes."""
    gradients = _Gradients(graph)
    builder = gradients.builder
    inputs = [Channels(tensor, start, gradients.values[value].number) for tensor, start, value in graph.inputs]
    for tensor, start, value in graph.outputs:
        if tensor not in ignored:
            leaf = builder.add(Op.input, (), graph.nodes[value].width, (_diff(tensor), start))
            inputs.append(Channels(_diff(tensor), start, leaf.number))
            gradients.add(value, leaf, is_reached=True)
    carried = []
    for position, state in enumerate(graph.states):
        carried.append(builder.add(Op.state, (), graph.nodes[state.value].width, position))
        gradients.add(state.next, carried[-1], is_reached=state.target not in ignored)

    for number in reversed(range(len(graph.nodes))):
        gradients.pass_back(number)

    def gradient(value: int) -> int:
        return gradients.of(value, graph.nodes[value].width).number

    states = [
        State(_diff(state.target), _diff(state.source), state.start, leaf.number, gradient(state.value))
        for state, leaf in zip(graph.states, carried)
    ]
    for state in _carried_constants(graph):
        value = gradients.values[state.value].number
        states.append(state._replace(value=value, next=value))
    outputs = [Channels(_diff(name), start, gradient(value)) for name, start, value in graph.inputs if name != CUTS]
    return Graph(
        tuple(builder.nodes),
        tuple(inputs),
        tuple(states),
        tuple(outputs),
        stacks=graph.stacks,
        totals=tuple(summed for summed in gradients.totals if summed.weights.tensor not in graph.fixed),
        outers=tuple(outer for outer in gradients.outers if outer.weights.tensor not in graph.fixed),
    ).rewritten()


def _diff(tensor: str) -> str:
    """The name of a tensor's gradient. An absent tensor has none."""
    return f"diff_{tensor}" if tensor else ""


def _carried_constants(graph: Graph) -> list[State]:
    """The constants that the derivative has as constants too, after its other states. A memory is too large to tape."""
    return [state for state in graph.states if graph.has_axes and not state.target and state.next == state.value]


def _recalled(graph: Graph, builder: Builder) -> list[Term]:
    """Each forward value, as the derivative gets it. A sum of products or shifts is taped whole, not term by term."""
    kept: set[int] = set()
    if graph.stacks:  # the next layer's gradients need a layer's outputs, so those are kept anyway
        kept = {output.value for output in graph.outputs}
        if all(given.tensor != CUTS for given in graph.inputs):  # and a lone step has only the initial state
            kept |= {state.value for state in graph.states if not state.target}
    values: list[Term] = []
    sums: set[int] = set()
    constants = {state.value: position for position, state in enumerate(_carried_constants(graph), len(graph.states))}
    for number, node in enumerate(graph.nodes):
        op, args, width, attr = node
        if op in (Op.plane, Op.shift) or (op in (Op.add, Op.subtract) and not sums.isdisjoint(args)):
            sums.add(number)
        if number in constants:
            values.append(builder.add(op, (), width, constants[number]))
        elif op is Op.state and graph.states[node.integer].next in kept:
            values.append(builder.add(Op.previous, (), width, graph.states[node.integer].source))
        elif op.traits.taped or number in sums:
            values.append(builder.add(Op.taped, (), width, number))
        else:
            values.append(builder.add(op, [values[arg] for arg in args], width, attr))
    return values


def _argument_gradients(node: Node, d: Term, result: Term, args: list[Term]) -> Sequence[Term | None]:
    """The gradients of a node's arguments, from the gradient ``d`` of its result. None is zero."""
    if node.op.is_elementwise:
        rule = node.op.traits.rule
        options = [] if node.attr is None else [node.attr]
        return cast("Sequence[Term | None]", rule(d, result, *args, *options)) if rule else []
    if node.op is Op.broadcast:
        return [d.reduced(Op.sum)]
    if node.op is Op.sum:
        return [d.widened(args[0].width)]
    if node.op is Op.shift:
        return [d.builder.add(Op.shift, [d], args[0].width, -node.integer)]
    if node.op is Op.view:
        return [d.folded(Op.sum, node.pattern, args[0].width)]
    if node.op is Op.fold:
        return [d.viewed(node.pattern)]
    unhandled(node.op, "the derivative")  # no gradient comes to a max: the tracer gives that a surrogate
