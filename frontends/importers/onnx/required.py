"""What an ONNX graph does before a stack of recurrent nodes that a Model leaves to its caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rnnl.frontends.importers.onnx.graph import CASTS, Graph, Node, Value, ancestors, contents, is_constant, origin
from rnnl.frontends.importers.onnx.node import INPUTS, is_batch_first
from rnnl.frontends.importers.onnx.stacks import SELECTING, is_zero, selected_from

_X, _LENGTHS = map(INPUTS.index, ("X", "sequence_lens"))
_KEEPING_AXES = (*CASTS, "Identity", "Dropout", "Gather", "Slice", "ReverseSequence")


def takes_batch_first(stack: Sequence[Node]) -> bool:
    """Whether X has the layout 1, or comes from the Transpose that exporters write for a batch-first layer."""
    x = origin(stack[0].input(_X), lambda node: node.op in _KEEPING_AXES)
    is_swapped = x.op == "Transpose" and list(x.producer.attributes().get("perm", (2, 1, 0)))[1:2] == [0]
    return is_swapped or any(map(is_batch_first, stack))


def is_given_state(graph: Graph, stack: Sequence[Node], state: Value) -> bool:
    """Whether a state is zero, or is passed on from inputs of its own, so that zeros are a fair default."""
    if _is_times_zero(graph, state):
        return True
    if _inputs(state, selected_from) & _inputs(stack[0].input(_X), contents):
        return False
    return is_zero(graph, state, state.name, inputs_are_zero=True)


def _is_times_zero(graph: Graph, state: Value) -> bool:
    product = origin(state, lambda node: node.op in SELECTING)
    factors = product.producer.inputs if product.op == "Mul" else []
    return any(is_constant(factor) and is_zero(graph, factor, state.name) for factor in factors)


def computes_lengths(stack: Sequence[Node]) -> bool:
    """Whether the lengths are computed from an input's values, such as X's padding or a mask."""
    lengths = stack[0].input(_LENGTHS)
    sources = _inputs(lengths, contents)
    x = origin(stack[0].input(_X), lambda node: node.op in (*_KEEPING_AXES, "Transpose"))  # packing sorts it by length
    passed_on = _inputs(lengths, lambda node: node.inputs[:1] if node.op in (*SELECTING, "TopK") else [])
    return bool(sources - passed_on or sources & _inputs(x, contents))


def _inputs(value: Value, follow: Callable[[Node], list[Value]]) -> set[str]:
    """The names of the graph's inputs that a value is computed from."""
    nodes = [producer for producer in ancestors(value, follow) if isinstance(producer, Node)]
    values = [value, *(operand for node in nodes for operand in follow(node))]
    return {source.name for source in values if source.name and source.producer is None}
