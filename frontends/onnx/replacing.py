"""Which recurrent nodes of a model rnnl takes, and the model with its operator in their places."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from rnnl.base.errors import Error, Unimplemented
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.onnx.graph import Graph, Node
from rnnl.frontends.importers.onnx.node import INPUTS, OPERATORS, QUANTIZED, WEIGHTS, is_batch_first, layer_of
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.levels import Levels
from rnnl.frontends.model.model import Model
from rnnl.frontends.onnx import int8
from rnnl.frontends.onnx.editing import Dims, Editor, overridable
from rnnl.frontends.onnx.supplied import Supplied
from rnnl.frontends.onnx.weights import Weights
from rnnl.hosts.onnxruntime import problems as custom_operator
from rnnl.hosts.onnxruntime.problems import Problem, Tensor

_INPUTS = {"X": "src_layer", "sequence_lens": "seq_lengths", "initial_h": "src_iter", "initial_c": "src_iter_c"}
_OUTPUTS = {"Y": "dst_layer", "Y_h": "dst_iter", "Y_c": "dst_iter_c"}
_SURE_ACTIVATIONS = {b"sigmoid", b"tanh", b"relu"}  # ONNX Runtime has defaults of its own for the others' parameters


class Replacement(NamedTuple):
    number: int  # among the Graph's nodes
    name: str
    layer: Layer
    problem: Problem


class Replacer:
    """It changes the Graph's model. ``left`` has the name of each other recurrent node, with the reason."""

    def __init__(self, graph: Graph, engine: Engine, supplied: Supplied) -> None:
        self._graph, self._engine = graph, engine
        self._editor = Editor(graph)
        self._weights = Weights(graph, supplied)
        self._packed: dict[Hashable, tuple[Layer, Levels]] = {}
        self._inputs = overridable(graph.model)
        self.replacements: list[Replacement] = []
        self.left: list[tuple[str, str]] = []
        for number, node in enumerate(graph.nodes):
            if node.op in OPERATORS:
                try:
                    layer, levels = self._shared(self._layer(node))
                    self.replacements.append(Replacement(number, node.name, layer, self._problem(node, levels)))
                except Error as error:
                    self.left.append((node.name, str(error).removeprefix(f"{node.name}: ")))

    def rewritten(self, keys: Sequence[int]) -> bytes:
        nodes = [self._graph.nodes[it.number] for it in self.replacements]
        sizes = [self._sizes(node, it) for node, it in zip(nodes, self.replacements)]  # before anything changes
        self._editor.forget_shapes_from(nodes[0])
        for node, replacement, known, key in zip(nodes, self.replacements, sizes, keys):
            self._replace(node, replacement.problem, known, key)
        self._graph.model.opset_import.add(domain=custom_operator.DOMAIN, version=1)
        return self._editor.finish()

    def _layer(self, node: Node) -> Layer:
        if node.op == QUANTIZED:
            raise Unimplemented("ONNX Runtime has quantized it, and rounds in a way of its own")
        has_c = node.op == "LSTM"
        if len(node.inputs) > 6 + 2 * has_c or len(node.proto.output) > 2 + has_c or not node.input(0).name:
            raise Unimplemented("its inputs or outputs are not those of its operator")
        weights = {}
        for role in WEIGHTS:
            if (value := node.input(INPUTS.index(role))).name:
                weights[role] = self._weights.constant(value, role)
                if weights[role].dtype != np.float32:
                    raise Unimplemented(f"{role} is {weights[role].dtype}, not float32")
        layer = layer_of(node, weights)
        activations = node.attributes().get("activations", ())
        if unsure := [it.decode() for it in activations if it.lower() not in _SURE_ACTIVATIONS]:
            raise Unimplemented(f"its activation {unsure[0]} is not Sigmoid, Tanh or Relu")
        if layer.options[0] != layer.options[-1]:
            raise Unimplemented("its directions have different activations")
        return int8.restored(layer, node, self._weights)

    def _shared(self, layer: Layer) -> tuple[Layer, Levels]:
        """Nodes that compute the same keep one copy of the weights, and one of their packed form."""
        arrays = tuple((name, int8.fingerprint(layer, name)) for name in layer.weights)
        key = layer.cell, layer.direction, tuple(layer.options[0].items()), arrays
        if key not in self._packed:
            self._packed[key] = layer, Model([layer], self._engine)._levels
        return self._packed[key]

    def _problem(self, node: Node, levels: Levels) -> Problem:
        x, y, state = ("ntc", "ntdc", "ndc") if is_batch_first(node) else ("tnc", "tdnc", "dnc")
        if turn := self._turn(node):
            y = "".join(y[axis] for axis in turn.attributes()["perm"])
        given = [bool(node.input(INPUTS.index(role)).name) for role in _INPUTS]
        wanted = [bool(self._editor.users(node.output(position))) for position in range(len(_OUTPUTS))]
        if not any(wanted):
            raise Unimplemented("nothing uses its outputs")
        inputs, outputs = (
            [Tensor(roles[role], f"{role} of {node.name}", order * flag) for role, order, flag in zip(roles, axes, has)]
            for roles, axes, has in ((_INPUTS, (x, "n", state, state), given), (_OUTPUTS, (y, state, state), wanted))
        )
        runner, addresses = levels.prepare(x, *["seq_lengths"] * given[1])
        weights = {name: address for (name, _), address in zip(runner.parts[0].weights, addresses)}
        return custom_operator.problem_of(runner.descs()[0], inputs, outputs, weights, levels)

    def _turn(self, node: Node) -> Node | None:
        """The Transpose that alone takes Y, if the kernels can write its result instead."""
        user, *others = self._editor.users(node.output(0)) or [None]
        if others or not user or user.op != "Transpose" or user.scope is not node.scope or len(user.proto.output) != 1:
            return None
        order = user.attributes().get("perm")
        return user if isinstance(order, list) and sorted(order[:3]) == [0, 1, 2] and order[3:] == [3] else None

    def _sizes(self, node: Node, replacement: Replacement) -> dict[str, Any]:
        """By the letters of the axes. ONNX Runtime infers no shapes for a custom operator, and optimizes by them."""
        model, x, layer = self._graph.model, node.input(0), replacement.layer
        sizes: dict[str, int | str] = {"t": "", "n": "", "d": layer.directions, "c": layer.state_sizes[0]}
        # ONNX's inference goes by names alone, and takes the initializer of an input for its value.
        steered = any(it.name in self._inputs and it.data_type == it.INT64 for it in model.graph.initializer)
        dims: Dims = self._graph.declared(x).dims or ()
        if len(dims) == 3 and self._editor.definitions[x.name] == 1 and not steered:
            named = {dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim}
            known = zip(replacement.problem.inputs[0].axes[:2], dims)
            sizes |= {axis: dim for axis, dim in known if isinstance(dim, int) or dim in named}
        return sizes

    def _replace(self, node: Node, problem: Problem, sizes: dict[str, Any], key: int) -> None:
        editor, proto = self._editor, node.proto
        inputs = [node.input(INPUTS.index(role)).name for role in _INPUTS]
        outputs = [node.output(position).name * bool(it.axes) for position, it in enumerate(problem.outputs)]
        if turn := self._turn(node):
            outputs[0] = turn.output(0).name
            editor.drop(turn)
        for role in WEIGHTS:
            editor.release(node.input(INPUTS.index(role)), node)
        for name, tensor in zip(outputs, problem.outputs):
            if name:
                editor.declare(node, name, [sizes[axis] for axis in tensor.axes])
        for names in (inputs, outputs):
            while not names[-1]:
                names.pop()
        new = onnx.helper.make_node(custom_operator.NAME, inputs, outputs, proto.name, domain=custom_operator.DOMAIN)
        new.attribute.append(onnx.helper.make_attribute(custom_operator.KEY, key))
        editor.add([new], node)
        editor.drop(node)
