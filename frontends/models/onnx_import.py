"""from_onnx: a Model from a chain of recurrent nodes, anywhere in an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rnnl.cells.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models.layer import STATES, Layer, owned
from rnnl.frontends.models.model import EngineLike, Model
from rnnl.frontends.models.onnx_graph import RESHAPING, Graph, Node
from rnnl.frontends.models.onnx_node import INPUTS, OPERATORS, WEIGHTS, is_batch_first, layer_of

_X, _W, _R, _LENGTHS, _H, _C = map(INPUTS.index, ("X", "W", "R", "sequence_lens", "initial_h", "initial_c"))
_MAX_PROBE = 1 << 26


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
    nodes = [node for node in graph.nodes if node.op in OPERATORS]
    if not nodes:
        loops = sorted({node.op for node in graph.nodes} & {"Loop", "Scan"})
        cause = f"into a {loops[0]}" if loops else "into plain arithmetic"
        raise InvalidArguments(
            f"source: it has no RNN, LSTM or GRU node. If its exporter turned the recurrence {cause}, "
            "import the original with from_torch or from_keras"
        )
    found: dict[int, list[Node]] = {}
    continued = set()
    for node in nodes:
        before = _predecessor(graph, node)
        found[id(node)] = [*found.get(id(before), ()), node]
        continued.add(id(before))
    return [chain for last, chain in found.items() if last not in continued]


def layers_of(graph: Graph, chain: Sequence[Node]) -> list[Layer]:
    layers = []
    for node in chain:
        given = {name: INPUTS.index(name) for name in WEIGHTS if node.input(INPUTS.index(name))}
        for name, position in given.items():
            if not graph.is_constant(node, position):
                raise Unimplemented(f"{name} of {node.name} is known only at run time: use rnnl.frontends.onnx.Backend")
        layer = layer_of(node, {name: graph.value(node, position) for name, position in given.items()})
        _check_lengths(graph, node)
        states = zip(STATES, (_H, _C), layer.state_sizes)
        initial = {name: _stored_state(graph, node, at, (layer.directions, size)) for name, at, size in states}
        layers.append(replace(layer, initial={name: state for name, state in initial.items() if state is not None}))
    return layers


def _stored_state(graph: Graph, node: Node, position: int, ends: tuple[int, int]) -> Array | None:
    """An initial state that the file fixes, unless it is zero. One that depends on the inputs is the caller's."""
    if not node.input(position) or not graph.is_constant(node, position, through_shapes=False):
        return None
    state = graph.value(node, position, any_size=True)
    if not state.any():
        return None
    state = np.array(state, ndmin=3)
    state = state.swapaxes(0, 1) if is_batch_first(node) else state
    state = state[:, :1] if (state == state[:, :1]).all() else state
    try:
        return owned(np.broadcast_to(state, (ends[0], state.shape[1], ends[1])))
    except ValueError:
        raise mismatch(f"{INPUTS[position]} of {node.name}", f"shape ({ends[0]}, N, {ends[1]})", state.shape) from None


def _check_lengths(graph: Graph, node: Node) -> None:
    if node.input(_LENGTHS) and graph.is_constant(node, _LENGTHS):
        lengths = graph.value(node, _LENGTHS)
        if (lengths != _fixed_sizes(graph, node)[0]).any():
            raise Unimplemented(
                f"sequence_lens of {node.name} is a constant, and a Model takes lengths at each call: "
                "make it an input of the graph, or use rnnl.frontends.onnx.Backend"
            )


def _fixed_sizes(graph: Graph, node: Node) -> tuple[int, int]:
    """T and N, each 0 unless the file fixes it."""
    first, second, *_ = *graph.shapes.get(node.input(_X), []), 0, 0
    return (second, first) if is_batch_first(node) else (first, second)


def _predecessor(graph: Graph, node: Node) -> Node | None:
    """The recurrent node whose Y, with its directions concatenated, is this one's X."""
    name, maker = node.input(_X), node.scope.get(node.input(_X))
    for _ in graph.nodes:  # a malformed graph may have a cycle
        if not isinstance(maker, Node) or maker.op not in RESHAPING:
            break
        name, maker = maker.input(0), maker.scope.get(maker.input(0))
    if not isinstance(maker, Node) or maker.op not in OPERATORS or name != maker.proto.output[0]:
        return None
    if bool(maker.input(_LENGTHS)) != bool(node.input(_LENGTHS)):
        return None
    if any(it is maker for position in (_H, _C) for it in graph.ancestors(node, position, through_shapes=False)):
        return None  # a decoder, which starts from the other's final state
    # Numbered elements go through the nodes in between, so that any way of writing the reshape is recognised.
    try:
        directions, *sizes = graph.value(maker, _R).shape
        hidden, channels = min(sizes), graph.value(maker, _W).shape[2 if maker.op in ("RNN", "GRU", "LSTM") else 1]
        steps, batch = (fixed or free for fixed, free in zip(_fixed_sizes(graph, maker), (5, 3)))
        if not 0 < steps * batch * directions * max(hidden, channels) < _MAX_PROBE:
            steps, batch = 5, 3
        y = np.arange(steps * batch * directions * hidden, dtype=np.int32).view(np.float32)
        y, x = y.reshape(steps, batch, directions, hidden), np.zeros((steps, batch, channels), np.float32)
        known = {name: y.swapaxes(1, 2), maker.input(_X): x}
        if is_batch_first(maker):
            known = {name: y.swapaxes(0, 1), maker.input(_X): x.swapaxes(0, 1)}
        got = graph.value(node, _X, known)
    except (Unimplemented, ValueError, IndexError):
        return None
    wanted = y.reshape(steps, batch, -1)
    wanted = wanted.swapaxes(0, 1) if is_batch_first(node) else wanted
    return maker if got.shape == wanted.shape and got.tobytes() == wanted.tobytes() else None
