"""The weights of a session's recurrent nodes, as ONNX Runtime would have them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime
from onnx import numpy_helper

from rnnl.base.errors import Unimplemented
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import Graph, Node, Value, ancestors, operands
from rnnl.frontends.importers.onnx.node import QUANTIZED
from rnnl.frontends.importers.onnx.values import Values
from rnnl.frontends.importers.onnx.versions import anonymous, lone_node, opsets_of
from rnnl.frontends.onnx import options
from rnnl.frontends.onnx.editing import overridable
from rnnl.frontends.onnx.supplied import Supplied

# The relative error that a quantized matrix may take on to fit s8: about what rounding its operand to bytes costs.
TOLERANCE = 0.005


def check_types(node: Node, weights: Mapping[str, Array]) -> None:
    """Refuse weights that are not f32, but for the bytes that a quantized node has for a matrix and its zero point."""
    for role, array in weights.items():
        wanted = "float32"
        if node.op == QUANTIZED and role in ("W", "R", "W_zero_point", "R_zero_point"):
            wanted = "uint8" if weights.get(role[0], array).dtype == np.uint8 else "int8"
        if array.dtype != wanted:
            raise Unimplemented(f"{role} is {array.dtype}, not {wanted}")


class SessionWeights(Values):
    """Computes weights by running their nodes in ONNX Runtime, so that each operator means what it does there."""

    def __init__(self, graph: Graph, supplied: Supplied) -> None:
        super().__init__(graph)
        self._supplied = supplied
        self._inputs = overridable(graph.model)

    def constant(self, value: Value, role: str) -> Array:
        """What every run of the session has for this value. ``Unimplemented`` if that is not one known array."""
        nodes = [producer for producer in ancestors(value) if isinstance(producer, Node)]
        sources = [value, *(operand for node in nodes for operand in operands(node) if operand.name)]
        for source in sources:
            if source.name in self._inputs and source.producer is not None and not source.op:
                raise Unimplemented(f"{role} is not constant, as a run may feed {source.name}")
        if value.op in ("", "Constant"):
            return self._overridden(value, role)
        for source in sources:
            if self._supplied.overrides(source.name) and not self._is_unchanged(source, role):
                raise Unimplemented(
                    f"{role} is computed from {source.name}, which add_initializer has changed, "
                    "and ONNX Runtime heeds that only where it folds no constants"
                )
        return self.of(value, role)

    def forget(self) -> None:
        """Free the values that were computed so far."""
        self._known.clear()

    def _is_unchanged(self, value: Value, role: str) -> bool:
        return np.array_equal(self._overridden(value, role), self.of(value, role))

    def _overridden(self, value: Value, role: str) -> Array:
        own = self.of(value, role)
        if not self._supplied.overrides(value.name):
            return own
        return self._graph.array(self._supplied.override(numpy_helper.from_array(own, value.name)))

    def _evaluate(self, node: Node, inputs: Sequence[Array | None]) -> list[Array]:
        if node.op == "Constant":  # it only holds a value
            return super()._evaluate(node, inputs)
        proto = anonymous(node.proto)
        feeds = {name: value for name, value in zip(proto.input, inputs) if name}
        try:
            model = lone_node(proto, feeds, opsets_of(self._graph.model))
            session = options.helper_session(model.SerializeToString(), onnxruntime.SessionOptions())
            return list(session.run(None, feeds))
        except Exception:  # ONNX Runtime exchanges no bf16 and no narrower types with NumPy
            return super()._evaluate(node, inputs)
