"""Which recurrent nodes of a model rnnl takes, and the model with its operator in their places."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import onnx

from rnnl.base.errors import Error, Unimplemented
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.onnx.graph import Graph, Node
from rnnl.frontends.importers.onnx.int8 import restored
from rnnl.frontends.importers.onnx.node import INPUTS, OPERATORS, QUANTIZED, WEIGHTS, is_batch_first, layer_of
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.model.model import Model
from rnnl.frontends.onnx import int8
from rnnl.frontends.onnx.editing import Dims, Editor, overridable
from rnnl.frontends.onnx.supplied import Supplied
from rnnl.frontends.onnx.weights import TOLERANCE, SessionWeights, check_types
from rnnl.frontends.shared.packed_stack import PackedStack, gathered
from rnnl.hosts import calls
from rnnl.hosts.onnxruntime import problems
from rnnl.hosts.onnxruntime.problems import Problem, Tensor

_INPUTS = {"X": "src_layer", "sequence_lens": "seq_lengths", "initial_h": "src_iter", "initial_c": "src_iter_c"}
_OUTPUTS = {"Y": "dst_layer", "Y_h": "dst_iter", "Y_c": "dst_iter_c"}
_SURE_ACTIVATIONS = {b"sigmoid", b"tanh", b"relu"}  # ONNX Runtime has defaults of its own for the others' parameters


class Replacement(NamedTuple):
    number: int  # among the Graph's nodes
    name: str
    layer: Layer
    problem: Problem
    op: str


class Replacer:
    """Replaces the recurrent nodes in a Graph's model. ``left`` names each one that it cannot, with the reason.

    The kernels read only packed weights. So unless it ``keeps_values``, the replacements' layers have only shapes.
    """

    def __init__(self, graph: Graph, engine: Engine, supplied: Supplied, keeps_values: bool = True) -> None:
        self._graph = graph
        self._engine = engine
        self._editor = Editor(graph)
        self._weights = SessionWeights(graph, supplied)
        self._keeps_values = keeps_values
        self._packed: dict[Hashable, tuple[Layer, PackedStack]] = {}
        self._inputs = overridable(graph.model)
        self.replacements: list[Replacement] = []
        self.left: list[tuple[str, str]] = []
        for number, node in enumerate(graph.nodes):
            if node.op in OPERATORS:
                try:
                    self.replacements.append(self.replacement(number, self._layer(node)))
                except Error as error:
                    self.left.append((node.name, str(error).removeprefix(f"{node.name}: ")))

    def rewritten(self, keys: Sequence[int], domain: str = problems.DOMAIN) -> bytes:
        nodes = [self._graph.nodes[replaced.number] for replaced in self.replacements]
        sizes = [
            self._sizes(node, replaced) for node, replaced in zip(nodes, self.replacements)
        ]  # before anything changes
        self._editor.forget_shapes_from(nodes[0])
        for node, replacement, known, key in zip(nodes, self.replacements, sizes, keys):
            self._replace(node, replacement.problem, known, key, domain)
        self._graph.model.opset_import.add(domain=domain, version=1)
        return self._editor.finish()

    def gather_weights(self) -> None:
        """Move the packed weights of the replacements into one block."""
        block, moves = gathered(packed for _, packed in self._packed.values())
        calls.trim(block)
        for position, node in enumerate(self.replacements):
            weights = {name: moves[cast(int, address)] for name, address in node.problem.weights.items()}
            self.replacements[position] = node._replace(problem=node.problem._replace(weights=weights, owner=block))

    def replacement(self, number: int, layer: Layer) -> Replacement:
        """What stands for the node of this number, if it has this layer."""
        self._weights.forget()  # packing needs the memory
        node = self._graph.nodes[number]
        layer, levels = self._shared(layer)
        return Replacement(number, node.name, layer, self._problem(node, levels), node.op)

    def _layer(self, node: Node) -> Layer:
        most_inputs, most_outputs = {"LSTM": (8, 3), QUANTIZED: (12, 3)}.get(node.op, (6, 2))
        if len(node.inputs) > most_inputs or len(node.proto.output) > most_outputs or not node.input(0).name:
            raise Unimplemented("its inputs or outputs are not those of its operator")
        weights = {}
        for role in WEIGHTS:
            if (value := node.input(INPUTS.index(role))).name:
                weights[role] = self._weights.constant(value, role)
        check_types(node, weights)
        layer = layer_of(node, weights, TOLERANCE)
        activations = node.attributes().get("activations", ())
        if unsure := [name.decode() for name in activations if name.lower() not in _SURE_ACTIVATIONS]:
            raise Unimplemented(f"its activation {unsure[0]} is not Sigmoid, Tanh or Relu")
        if layer.options[0] != layer.options[-1]:
            raise Unimplemented("its directions have different activations")
        return restored(layer, node, self._weights)

    def _shared(self, layer: Layer) -> tuple[Layer, Levels]:
        """The layer and its packed form, which all the nodes that compute the same share."""
        arrays = tuple((name, int8.fingerprint(layer, name)) for name in layer.weights)
        key = layer.cell, layer.direction, tuple(layer.options[0].items()), arrays
        levels = Model([layer], self._engine)._levels
        kept = layer if self._keeps_values else _without_values(layer)
        kept, levels.packed = self._packed.setdefault(key, (kept, levels.packed))
        return kept, levels

    def _problem(self, node: Node, levels: Levels) -> Problem:
        x, y, state = ("ntc", "ntdc", "ndc") if is_batch_first(node) else ("tnc", "tdnc", "dnc")
        if transpose := self._fused_transpose(node):
            y = "".join(y[axis] for axis in transpose.attributes()["perm"])
        given = [bool(node.input(INPUTS.index(role)).name) for role in _INPUTS]
        wanted = [bool(self._editor.users(node.output(position))) for position in range(len(_OUTPUTS))]
        if not any(wanted):
            raise Unimplemented("nothing uses its outputs")
        inputs = _tensors(node, _INPUTS, (x, "n", state, state), given)
        outputs = _tensors(node, _OUTPUTS, (y, state, state), wanted)
        optional = ["seq_lengths"] if given[1] else []
        runner, addresses = levels.prepare(x, *optional)
        weights = {name: address for (name, _), address in zip(runner.parts[0].weights, addresses)}
        return problems.problem_of(runner.descs()[0], inputs, outputs, weights, levels.packed)

    def _fused_transpose(self, node: Node) -> Node | None:
        """The Transpose that alone takes Y, if the kernels can write its result instead."""
        user, *others = self._editor.users(node.output(0)) or [None]
        if others or not user or user.op != "Transpose" or user.scope is not node.scope or len(user.proto.output) != 1:
            return None
        order = user.attributes().get("perm")
        return user if isinstance(order, list) and sorted(order[:3]) == [0, 1, 2] and order[3:] == [3] else None

    def _sizes(self, node: Node, replacement: Replacement) -> dict[str, Any]:
        """The known sizes by the letters of their axes. ONNX Runtime needs them, but infers none for rnnl's nodes."""
        model = self._graph.model
        x = node.input(0)
        layer = replacement.layer
        sizes: dict[str, int | str] = {"t": "", "n": "", "d": layer.directions, "c": layer.state_sizes[0]}
        # ONNX's inference goes by names alone, and takes the initializer of an input for its value.
        may_be_wrong = any(
            tensor.name in self._inputs and tensor.data_type == tensor.INT64 for tensor in model.graph.initializer
        )
        dims: Dims = self._graph.declared(x).dims or ()
        if len(dims) == 3 and self._editor.definitions[x.name] == 1 and not may_be_wrong:
            named = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim}
            known = zip(replacement.problem.inputs[0].axes[:2], dims)
            sizes |= {axis: dim for axis, dim in known if isinstance(dim, int) or dim in named}
        return sizes

    def _replace(self, node: Node, problem: Problem, sizes: dict[str, Any], key: int, domain: str) -> None:
        editor = self._editor
        inputs = [node.input(INPUTS.index(role)).name for role in _INPUTS]
        outputs = [node.output(position).name if tensor.axes else "" for position, tensor in enumerate(problem.outputs)]
        if transpose := self._fused_transpose(node):
            outputs[0] = transpose.output(0).name
            editor.drop(transpose)
        for role in WEIGHTS:
            editor.release(node.input(INPUTS.index(role)), node)
        for name, tensor in zip(outputs, problem.outputs):
            if name:
                editor.declare(node, name, [sizes[axis] for axis in tensor.axes])
        for names in (inputs, outputs):
            while not names[-1]:
                names.pop()
        new = onnx.helper.make_node(problems.NAME, inputs, outputs, node.proto.name, domain=domain)
        new.attribute.append(onnx.helper.make_attribute(problems.KEY, key))
        editor.add([new], node)
        editor.drop(node)


def _without_values(layer: Layer) -> Layer:
    def blank(array: Any) -> Any:
        return np.broadcast_to(np.array(np.nan if array.dtype.kind == "f" else 0, array.dtype), array.shape)

    return replace(layer, weights={name: blank(array) for name, array in layer.weights.items()})


def _tensors(node: Node, roles: Mapping[str, str], axes: Sequence[str], present: Sequence[bool]) -> list[Tensor]:
    """The inputs or the outputs of rnnl's operator. An absent one has no axes."""
    return [
        Tensor(ours, f"{theirs} of {node.name}", order if is_present else "")
        for (theirs, ours), order, is_present in zip(roles.items(), axes, present)
    ]
