"""from_onnx: a Model from a chain of recurrent nodes, anywhere in an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import Graph, Node
from rnnl.frontends.importers.onnx.int8 import restored
from rnnl.frontends.importers.onnx.node import INPUTS, QUANTIZED, WEIGHTS, layer_of
from rnnl.frontends.importers.onnx.required import computes_lengths, is_given_state, takes_batch_first
from rnnl.frontends.importers.onnx.stacks import check_lengths, fixed_state, stacks, weight
from rnnl.frontends.importers.onnx.values import Values
from rnnl.frontends.model.layer import STATES, Layer
from rnnl.frontends.model.model import EngineLike, Model


def from_onnx(source: Any, *, node: str | None = None, engine: EngineLike = None) -> Model:
    """Import the RNN, LSTM and GRU nodes of a ``ModelProto`` or a file, and nothing of what surrounds them.

    Nodes that feed each other are one candidate. If there are several, ``node`` names a node of the one wanted.
    """
    graph = Graph(source)
    found = matches = chains(graph)
    if node is not None:
        matches = [chain for chain in found if any(_is_called(member, node) for member in chain)]
    if len(matches) != 1:
        listed = ", ".join(" -> ".join(repr(member.name) for member in chain) for chain in found)
        raise mismatch("node", f"a name from just one of the candidates {listed}", repr(node))
    layers, required = imported(graph, matches[0])
    return Model(layers, engine, required=required)


def _is_called(node: Node, name: str) -> bool:
    return name in (node.name, *filter(None, node.proto.output))


def chains(graph: Graph) -> list[list[Node]]:
    if found := stacks(graph):
        return found
    loops = sorted({node.op for node in graph.nodes} & {"Loop", "Scan"})
    cause = f"into a {loops[0]}" if loops else "into plain arithmetic"
    raise InvalidArguments(
        f"source: it has no RNN, LSTM or GRU node. If its exporter turned the recurrence {cause}, "
        "import the original with from_torch or from_keras"
    )


def imported(graph: Graph, chain: Sequence[Node]) -> tuple[list[Layer], list[str]]:
    """The layers, and the arguments that a call of them must give."""
    layers = []
    needs_state = False
    for node in chain:
        layer = restored(layer_of(node, _weights(graph, chain, node)), node, Values(graph))
        initial = {}
        for name, position, size in zip(STATES, map(INPUTS.index, ("initial_h", "initial_c")), layer.state_sizes):
            state = fixed_state(graph, chain, node, position, (layer.directions, size))
            if state is None:
                needs_state |= not is_given_state(graph, chain, node.input(position))
            elif state.any():
                initial[name] = state
        layers.append(replace(layer, initial=initial))
    check_lengths(graph, chain)
    needs = {"batch_first": takes_batch_first(chain), "state": needs_state, "lengths": computes_lengths(chain)}
    return layers, [name for name, is_needed in needs.items() if is_needed]


def _weights(graph: Graph, chain: Sequence[Node], node: Node) -> dict[str, Array]:
    given = [name for name in WEIGHTS if node.input(INPUTS.index(name)).name]
    weights = {name: weight(graph, chain, node, INPUTS.index(name)) for name in given}
    for name, array in weights.items():
        if node.op != QUANTIZED and array.dtype.kind != "f" and array.dtype.name != "bfloat16":
            raise mismatch(f"{name} of {node.name}", "float values", array.dtype)
    return weights
