"""Questions about an ONNX graph: what makes a value, whether it is constant, and what it is."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.errors import Error, InvalidArguments, Unimplemented, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models import files, onnx_file
from rnnl.frontends.packages import require

RESHAPING = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose", "Dropout")
_MOVING = (*RESHAPING, "Slice", "Split", "Gather", "Expand", "Tile", "Cast", "CastLike")
_RANDOM = ("Random", "Multinomial", "Bernoulli")


class Node(NamedTuple):
    proto: Any
    scope: Mapping[str, Any]  # from each visible name to its Node or its TensorProto; None for an input

    @property
    def name(self) -> str:
        return str(self.proto.name or next(filter(None, self.proto.output), self.proto.op_type))

    @property
    def op(self) -> str:
        domain = self.proto.domain
        return str(self.proto.op_type if domain in ("", "ai.onnx") else f"{domain}.{self.proto.op_type}")

    def input(self, position: int) -> str:
        """Empty for one that is absent."""
        return str(self.proto.input[position]) if position < len(self.proto.input) else ""

    def attributes(self) -> dict[str, Any]:
        helper = require("onnx", "ONNX").helper
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}


class Graph:
    """``nodes`` has those of the subgraphs too."""

    def __init__(self, source: Any) -> None:
        self._onnx = onnx = require("onnx", "reading an ONNX model")
        self._folder: str | None = None
        if isinstance(source, str | os.PathLike):
            path = files.regular_file("source", source)
            self._folder, source = str(path.parent), onnx_file.read(path)
        elif not isinstance(source, onnx.ModelProto):
            raise mismatch("source", "an onnx.ModelProto or a path", type(source).__name__)
        if source.functions:
            with contextlib.suppress(RuntimeError, onnx.checker.ValidationError):
                source = require("onnx.inliner", "ONNX").inline_local_functions(source)
        self.model = source
        self.nodes = list(self._walk(source.graph, ChainMap()))

    def _walk(self, graph: Any, outer: ChainMap[str, Any]) -> Iterator[Node]:
        scope = outer.new_child({value.name: None for value in graph.input})
        scope.update({tensor.name: tensor for tensor in graph.initializer})
        for proto in graph.node:
            node = Node(proto, scope)
            scope.update({name: node for name in proto.output if name})
            yield node
            for subgraph in _subgraphs(proto):
                yield from self._walk(subgraph, scope)

    def ancestors(self, node: Node, position: int, through_shapes: bool = True) -> Iterator[Any]:
        """The nodes and tensors that an input is computed from, and None for what is known only at run time."""
        pending, seen = [(node.scope, node.input(position))], set()
        for scope, name in pending:
            maker = scope.get(name)
            if not name or id(maker) in seen:
                continue
            seen.add(id(maker))
            yield maker
            if isinstance(maker, Node):
                if maker.op.startswith(_RANDOM) or _subgraphs(maker.proto):
                    yield None
                elif through_shapes or maker.op not in ("Shape", "Size"):
                    pending += [
                        (maker.scope, name) for name in maker.proto.input[: 1 if maker.op == "CastLike" else None]
                    ]

    def is_constant(self, node: Node, position: int, through_shapes: bool = True) -> bool:
        return all(maker is not None for maker in self.ancestors(node, position, through_shapes))

    def value(
        self, node: Node, position: int, known: Mapping[str, Array] | None = None, any_size: bool = False
    ) -> Array:
        """An input's value. With ``any_size``, one that is repeated to a size known at run time comes unrepeated."""
        try:
            return self._value(node.scope, node.input(position), dict(known or {}), any_size)
        except Error:
            raise
        except Exception as error:  # ONNX's evaluator has no error type of its own
            raise Unimplemented(f"cannot compute the input {node.input(position)} of {node.name}: {error}") from error

    def _value(self, scope: Mapping[str, Any], name: str, known: dict[str, Array], any_size: bool) -> Array:
        if name in known:
            return known[name]
        maker = scope.get(name)
        if maker is None:
            raise LookupError(f"{name} is known only at run time")
        if not isinstance(maker, Node):
            return known.setdefault(name, self.array(maker))
        if any_size and maker.op == "ConstantOfShape" and not self.is_constant(maker, 0):
            fill = maker.attributes().get("value")
            return np.zeros(()) if fill is None else self.array(fill).reshape(())
        if (
            any_size
            and maker.op in _MOVING
            and not all(self.is_constant(maker, n) for n in range(len(maker.proto.input)))
        ):
            data = self._value(maker.scope, maker.input(0), known, any_size)
            if data.size and (data == data.flat[0]).all():
                return np.asarray(data.flat[0])
            if maker.op in ("Expand", "Tile"):
                return data
        inputs = [self._value(maker.scope, it, known, any_size) if it else None for it in maker.proto.input]
        known.update(zip(maker.proto.output, self.evaluate(maker, inputs)))
        return known[name]

    def evaluate(self, node: Node, inputs: Sequence[Array | None]) -> list[Array]:
        """The outputs of a node that is not recurrent."""
        if node.op == "Constant" and "value" in (attributes := node.attributes()):
            return [self.array(attributes["value"])]
        feeds = {name: value for name, value in zip(node.proto.input, inputs) if name}
        helper = self._onnx.helper
        ends = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.proto.output))
        opsets = {"" if it.domain == "ai.onnx" else it.domain: it.version for it in self.model.opset_import}
        evaluator = require("onnx.reference", "ONNX").ReferenceEvaluator(
            helper.make_graph([node.proto], "", *ends), opsets
        )
        return [np.asarray(value) for value in evaluator.run(None, feeds)]

    def array(self, tensor: Any) -> Array:
        if self._onnx.external_data_helper.uses_external_data(tensor) and self._folder is None:
            raise InvalidArguments(f"{tensor.name} is external data that was not loaded: pass the model's path")
        try:
            return np.asarray(self._onnx.numpy_helper.to_array(tensor, self._folder or ""))
        except (ValueError, TypeError, KeyError, OSError, self._onnx.checker.ValidationError) as error:
            raise InvalidArguments(f"cannot read the tensor {tensor.name}: {error}") from None

    @functools.cached_property
    def shapes(self) -> dict[str, list[int]]:
        """What ONNX can infer, with 0 for a dim that is not fixed."""
        try:
            graphs = [self._onnx.shape_inference.infer_shapes(self.model, data_prop=True).graph]
        except (self._onnx.shape_inference.InferenceError, self._onnx.checker.ValidationError, ValueError):
            graphs = [self.model.graph]
        for graph in graphs:
            graphs += [subgraph for proto in graph.node for subgraph in _subgraphs(proto)]
        values = (value for graph in graphs for value in (*graph.input, *graph.value_info, *graph.output))
        return {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in values}


def _subgraphs(proto: Any) -> list[Any]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]
