"""Computing the values around recurrent nodes, with ONNX's reference evaluator.

The evaluator ignores lengths, activations and clip, so it never gets a recurrent node.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import MEASURES, Graph, Node, Value, check_element, contents, is_constant
from rnnl.frontends.importers.onnx.node import OPERATORS, is_batch_first
from rnnl.frontends.importers.onnx.versions import anonymous, lone_node, opsets_of, upgraded
from rnnl.frontends.shared.packages import require

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
_QUANTIZERS_OPSET = 21  # the evaluator lacks their older versions, of which this one is a superset


def evaluate(graph: Graph, node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    """The outputs of a node that is not recurrent."""
    onnx = require("onnx", "ONNX")
    if node.op == "Constant" and (tensors := {"value", "sparse_value"} & node.attributes().keys()):
        return [graph.array(node.attributes()[tensors.pop()])]
    if node.op == "ConstantFill":
        return [_constant_fill(node.attributes(), *inputs)]
    proto = anonymous(node.proto)
    check_element(node.attributes().get("to", 0) if node.op == "Cast" else 0)
    for attribute in proto.attribute:
        if attribute.HasField("t"):  # it may be external data
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(graph.array(attribute.t)))
    opsets = opsets_of(graph.model)
    feeds = {name: value for name, value in zip(proto.input, inputs) if name}
    if node.op in QUANTIZERS:
        proto.domain = ""
        model = lone_node(proto, feeds, {"": max(opsets.get("", 0), _QUANTIZERS_OPSET)})
    else:
        model = upgraded(lone_node(proto, feeds, opsets))
    evaluator = require("onnx.reference", "ONNX").ReferenceEvaluator(model)
    return [value if isinstance(value, list) else np.asarray(value) for value in evaluator.run(None, feeds)]  # type: ignore[misc]


def _constant_fill(attributes: dict[str, Any], source: Array | None = None) -> Array:
    """The result of ConstantFill, an experimental operator up to opset 8 that ONNX has since dropped."""
    shape = attributes.get("shape", ())
    if source is not None:
        shape = [*(source if attributes.get("input_as_shape") else source.shape), *attributes.get("extra_shape", ())]
    return np.full(shape, attributes.get("value", 0.0), _dtype(attributes.get("dtype", 0)))


def _dtype(element: int) -> Any:
    check_element(element)
    return require("onnx", "ONNX").helper.tensor_dtype_to_np_dtype(element) if element else np.float32


class Values:
    """Computes the values that follow from the file's constants."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[tuple[int, str], Array] = {}

    def assume(self, value: Value, array: Array) -> None:
        self._known[value.key] = array

    def of(self, value: Value, role: str) -> Array:
        try:
            return np.asarray(self._compute(value))
        except InvalidArguments:
            raise
        except Exception as error:  # ONNX's evaluator has no error type of its own
            raise Unimplemented(f"cannot compute {role}: {error}") from error

    def _compute(self, value: Value) -> Array:
        if value.key not in self._known:
            node = value.producer
            if not value.op:
                self.assume(value, self._input(value) if node is None else self._graph.array(node))
            else:
                self._known |= {node.output(position).key: array for position, array in enumerate(self._run(node))}
        return self._known[value.key]

    def _run(self, node: Node) -> list[Array]:
        if node.op == "If":
            branch = "then_branch" if self._compute(node.input(0)).item() else "else_branch"
            return list(map(self._compute, node.bodies[branch]))
        if node.op in OPERATORS or node.bodies or node.is_random:
            raise LookupError(f"it comes from the {node.op} node {node.name}")
        if node.op in MEASURES or (node.op == "ConstantFill" and not node.attributes().get("input_as_shape")):
            return self._evaluate(node, list(map(self._shaped_like, node.inputs)))
        if node.op == "CastLike":
            return [self._compute(node.input(0)).astype(self._type_of(node.input(1)))]
        inputs = [self._compute(operand) if operand.name else None for operand in node.inputs]
        if node.op == "Dropout" and len(inputs) > 2 and inputs[2] and inputs[1] != 0:
            raise LookupError(f"the Dropout node {node.name} is in training mode")
        return self._evaluate(node, inputs)

    def _evaluate(self, node: Node, inputs: Sequence[Array | None]) -> list[Array]:
        return evaluate(self._graph, node, inputs)

    def _type_of(self, value: Value) -> Any:
        element = self._graph.declared(value).element
        return _dtype(element) if element else self._shaped_like(value).dtype

    def _input(self, value: Value) -> Array:
        raise LookupError(f"{value.name} is known only at run time")

    def _shaped_like(self, value: Value) -> Array:
        return self._compute(value)


class SizedValues(Values):
    """Also computes the values that follow from shapes, when a stack of recurrent nodes gets T steps of N rows.

    The sizes that the file fixes stand in place of those given. What comes before the stack is not run: a tensor
    there has the shape that ONNX infers. ``guessed`` says that one had a dim not known to be T or N, and got N.
    """

    def __init__(self, graph: Graph, stack: Sequence[Node], steps: int, batch: int) -> None:
        super().__init__(graph)
        self.guessed = False
        self._stack = stack
        # What the file calls T, and what it calls N.
        times, rows = zip(*(pair for node in stack for pair in self._sizes(node)))
        self.steps = next((size for size in times if isinstance(size, int)), steps)
        self.batch = next((size for size in rows if isinstance(size, int)), batch)
        self._named = {name: self.steps for name in times if name} | {name: self.batch for name in rows if name}

    def _sizes(self, node: Node) -> list[tuple[int | str, int | str]]:
        x, y = ([*(self._graph.declared(value).dims or ()), "", "", ""] for value in (node.input(0), node.output(0)))
        return [(x[1], x[0]), (y[1], y[0])] if is_batch_first(node) else [(x[0], x[1]), (y[0], y[2])]

    def _input(self, value: Value) -> Array:
        """N for an input that is a lone integer, which is taken for the size of the batch."""
        element, dims = self._graph.declared(value)
        if dims not in ([], [1]) or np.dtype(_dtype(element)).kind != "i":
            return super()._input(value)
        self.guessed = True
        return np.full([1] * len(dims or ()), self.batch, _dtype(element))

    def _shaped_like(self, value: Value) -> Array:
        if is_constant(value, lambda node: [] if node.output(0).key in self._known else contents(node)):
            with contextlib.suppress(LookupError):
                return self._compute(value)
        element, dims = self._graph.declared(value)
        node = next((member for member in self._stack if member.input(0).key == value.key), None)
        if node is not None:
            sizes = (self.batch, self.steps) if is_batch_first(node) else (self.steps, self.batch)
            shape = [*sizes, dims[-1] if dims and isinstance(dims[-1], int) else 1]
        else:
            dims = ["", "", ""] if dims is None else dims
            self.guessed |= any(isinstance(dim, str) and dim not in self._named for dim in dims)
            shape = [dim if isinstance(dim, int) else self._named.get(dim, self.batch) for dim in dims]
        return np.broadcast_to(np.zeros((), _dtype(element)), shape)
