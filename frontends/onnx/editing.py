"""Changes to a graph and its subgraphs, which leave no node or tensor behind that they made needless."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import onnx

from rnnl.frontends.importers.onnx.graph import Graph, Node, Value, forget_shapes
from rnnl.frontends.importers.onnx.reading import graphs_of

Dims = Sequence[int | str]  # an unknown one has an empty name

_FIRST_OVERRIDING_IR = 4  # before it, every initializer was listed as an input


def overridable(model: onnx.ModelProto) -> set[str]:
    """The names of the inputs, which a run may feed even if they have an initializer."""
    main, *inner = graphs_of(model)
    graphs = inner if model.ir_version < _FIRST_OVERRIDING_IR else [main, *inner]
    return {value.name for graph in graphs for value in graph.input}


class Editor:
    """Collects changes to a model, and applies them in ``finish``. The Graph goes on describing the original."""

    def __init__(self, graph: Graph) -> None:
        self._model = graph.model
        self._graphs = list(graphs_of(graph.model))
        self._graph_of = {id(proto): owner for owner in self._graphs for proto in owner.node}
        self._nodes = graph.nodes
        self._dropped: dict[int, object] = {}
        self._added: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        self._users: dict[tuple[int, str], list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self._users[value.key].append(node)
            for value in (output for body in node.bodies.values() for output in body):
                self._users[value.key].append(None)
        for output in self._model.graph.output:
            self._users[Value(output.name, graph.nodes[0].scope).key].append(None)
        self.definitions = Counter(name for node in graph.nodes for name in node.proto.output)
        self.definitions.update(entry.name for owner in self._graphs for entry in (*owner.input, *owner.initializer))

    def users(self, value: Value) -> list[Node | None]:
        """The nodes that take a value, and None for each output of a graph that it is."""
        return self._users[value.key] if value.name else []

    def new_name(self, hint: str) -> str:
        while hint in self.definitions:
            hint += "_"
        self.definitions[hint] += 1
        return hint

    def add(self, protos: Sequence[onnx.NodeProto], before: Node) -> None:
        self._added[id(before.proto)] += protos

    def add_to_main_graph(self, protos: Sequence[onnx.NodeProto]) -> None:
        """Add nodes at the start of the main graph, where every node sees their outputs."""
        self.add(protos, self._nodes[0])

    def drop(self, node: Node) -> None:
        self._dropped[id(node.proto)] = node.proto

    def release(self, value: Value, user: Node) -> None:
        """Note that ``user`` no longer takes a constant, and drop whatever only served to compute that."""
        pending = [(value, user)]
        for value, user in pending:
            users = self.users(value)
            if not users:
                continue
            del users[list(map(id, users)).index(id(user))]
            producer = value.producer
            if not value.op and not users:
                self._dropped[id(producer)] = producer
            elif value.op and not any(
                self.users(producer.output(index)) for index in range(len(producer.proto.output))
            ):
                self.drop(producer)
                pending += [(operand, producer) for operand in producer.inputs]

    def forget_shapes_from(self, first: Node) -> None:
        """Drop the shapes that the file declares for this node and all later ones, as they may be out of date.

        ONNX Runtime would check them against what it infers for the node, and it infers nothing for one of rnnl's.
        ``get_outputs`` and loops need the shapes of outputs, so those lose only the sizes that could mislead a node.
        """
        start = next(position for position, node in enumerate(self._nodes) if node is first)
        earlier = {name for node in self._nodes[:start] if not node.bodies for name in node.proto.output}
        operands = {name for node in self._nodes for name in node.proto.input}
        for graph in self._graphs:
            forget_shapes(entry for entry in graph.value_info if entry.name not in earlier)
            for entry in graph.output:
                if entry.name in operands and entry.name not in earlier:
                    for dim in entry.type.tensor_type.shape.dim:
                        dim.ClearField("dim_value")

    def declare(self, node: Node, name: str, dims: Dims) -> None:
        """Say what is known of a float output of this node. As in ONNX Runtime, what the file disputes is unknown."""
        owner = self._graph_of[id(node.proto)]
        entries = [entry for entry in (*owner.output, *owner.value_info) if entry.name == name]
        for entry in entries or [owner.value_info.add()]:
            entry.name = name
            tensor = entry.type.tensor_type
            tensor.elem_type = tensor.elem_type or onnx.TensorProto.FLOAT
            if not tensor.HasField("shape"):
                tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in dims)
            if len(dims) != len(tensor.shape.dim):
                tensor.ClearField("shape")
            for theirs, ours in zip(tensor.shape.dim, dims):
                if isinstance(ours, int) and not theirs.HasField("dim_value"):
                    theirs.dim_value = ours
                elif isinstance(ours, int) and theirs.dim_value != ours:
                    theirs.ClearField("dim_value")
                elif isinstance(ours, str) and ours and not theirs.WhichOneof("value"):
                    theirs.dim_param = ours

    def finish(self) -> bytes:
        for owner in reversed(self._graphs):
            for position, proto in reversed(list(enumerate(owner.node))):
                if id(proto) in self._dropped:
                    del owner.node[position]
                for new in reversed(self._added.get(id(proto), [])):
                    owner.node.insert(position, new)
            gone = {entry.name for entry in owner.initializer if id(entry) in self._dropped}
            gone |= {entry.values.name for entry in owner.sparse_initializer if id(entry) in self._dropped}
            for entries in (owner.initializer, owner.input, owner.value_info):
                _delete(entries, [entry.name in gone for entry in entries])
            _delete(owner.sparse_initializer, [entry.values.name in gone for entry in owner.sparse_initializer])
        return bytes(self._model.SerializeToString())


def _delete(entries: Any, flags: Sequence[bool]) -> None:
    for position in reversed(range(len(flags))):
        if flags[position]:
            del entries[position]
