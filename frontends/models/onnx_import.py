"""from_onnx: a Model from a chain of recurrent nodes, anywhere in an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rnnl.cells.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models.layer import STATES, Layer
from rnnl.frontends.models.model import EngineLike, Model
from rnnl.frontends.models.onnx_graph import Graph, Node, is_constant
from rnnl.frontends.models.onnx_node import INPUTS, QUANTIZED, WEIGHTS, layer_of
from rnnl.frontends.models.onnx_stacks import check_lengths, stacks, stored_state
from rnnl.frontends.models.onnx_values import Values


def from_onnx(source: Any, *, node: str | None = None, engine: EngineLike = None) -> Model:
    """Import the RNN, LSTM and GRU nodes of a ``ModelProto`` or a file, and nothing of what surrounds them.

    Nodes that feed each other are one candidate. If there are several, ``node`` names a node of the one wanted.
    """
    graph = Graph(source)
    found = matches = chains(graph)
    if node is not None:
        matches = [chain for chain in found if any(node in (it.name, *filter(None, it.proto.output)) for it in chain)]
    if len(matches) != 1:
        listed = ", ".join(" -> ".join(repr(it.name) for it in chain) for chain in found)
        raise mismatch("node", f"a name from just one of the candidates {listed}", repr(node))
    return Model(layers_of(graph, matches[0]), engine)


def chains(graph: Graph) -> list[list[Node]]:
    if found := stacks(graph):
        return found
    loops = sorted({node.op for node in graph.nodes} & {"Loop", "Scan"})
    cause = f"into a {loops[0]}" if loops else "into plain arithmetic"
    raise InvalidArguments(
        f"source: it has no RNN, LSTM or GRU node. If its exporter turned the recurrence {cause}, "
        "import the original with from_torch or from_keras"
    )


def layers_of(graph: Graph, chain: Sequence[Node]) -> list[Layer]:
    layers = []
    for node in chain:
        layer = layer_of(node, _weights(graph, node))
        states = zip(STATES, map(INPUTS.index, ("initial_h", "initial_c")), layer.state_sizes)
        initial = {name: stored_state(graph, chain, node, at, (layer.directions, size)) for name, at, size in states}
        layers.append(replace(layer, initial={name: state for name, state in initial.items() if state is not None}))
    check_lengths(graph, chain)
    return layers


def _weights(graph: Graph, node: Node) -> dict[str, Array]:
    values, weights = Values(graph), {}
    for name, value in zip(INPUTS, node.inputs):
        if name in WEIGHTS and value.name:
            role = f"{name} of {node.name}"
            if not is_constant(value):
                raise Unimplemented(f"{role} is known only at run time: use rnnl.frontends.onnx.Backend")
            weights[name] = values.of(value, role)
            if node.op != QUANTIZED and weights[name].dtype.kind != "f" and weights[name].dtype.name != "bfloat16":
                raise mismatch(role, "float values", weights[name].dtype)
    return weights
