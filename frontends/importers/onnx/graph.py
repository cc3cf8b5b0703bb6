"""The structure of an ONNX graph: what makes a value, what it depends on, and what its shape is."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.base.lazy import lazy
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.reading import graphs_of, read, subgraphs
from rnnl.frontends.model import files
from rnnl.frontends.shared.packages import require, require_release

RESHAPING = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose", "Dropout")
CASTS = ("Cast", "CastLike")
FILLS = ("ConstantOfShape", "ConstantFill")
MEASURES = ("Shape", "Size")


class Value(NamedTuple):
    """A name in a graph, with the scope that gives it its meaning."""

    name: str  # empty for an input that is absent
    scope: Mapping[str, Any]  # from each visible name to its Node or its tensor; None for an input of the graph

    @property
    def producer(self) -> Any:
        return self.scope.get(self.name)

    @property
    def op(self) -> str:
        """The operator of the node that produces the value; empty for an initializer or an input."""
        return self.producer.op if isinstance(self.producer, Node) else ""

    @property
    def key(self) -> tuple[int, str]:
        """What identifies the value. Its name does not, as sibling subgraphs may use the same names."""
        return id(self.producer), self.name


class Node(NamedTuple):
    """A NodeProto, with the names that it can see."""

    proto: Any
    scope: Mapping[str, Any]
    bodies: dict[str, list[Value]]  # the outputs of each subgraph

    @property
    def name(self) -> str:
        return str(self.proto.name or next(filter(None, self.proto.output), self.proto.op_type))

    @property
    def op(self) -> str:
        domain = self.proto.domain
        return str(self.proto.op_type if domain in ("", "ai.onnx") else f"{domain}.{self.proto.op_type}")

    @property
    def inputs(self) -> list[Value]:
        return [Value(name, self.scope) for name in self.proto.input]

    @property
    def is_random(self) -> bool:
        return self.op.startswith(("Random", "Multinomial", "Bernoulli"))

    def input(self, position: int) -> Value:
        return Value(self.proto.input[position] if position < len(self.proto.input) else "", self.scope)

    def output(self, position: int) -> Value:
        return Value(self.proto.output[position] if position < len(self.proto.output) else "", self.scope)

    def attributes(self) -> dict[str, Any]:
        helper = require("onnx", "ONNX").helper
        return {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}


class Declared(NamedTuple):
    """What a file says of an input, or ONNX infers from the inputs. Other shapes in a file may be out of date."""

    element: int = 0  # ONNX's number of the type; 0 if it is not known
    dims: list[int | str] | None = None  # a dim that is not fixed has a name, which may be empty


def check_element(element: int) -> None:
    """Refuse bf16 and narrower types if this release of ONNX holds them as integers, which would pass for values."""
    onnx = require("onnx", "ONNX")
    if element >= onnx.TensorProto.BFLOAT16:
        require_release(onnx, (1, 19), "a tensor of bf16, float8 or 4 bits")


class Graph:
    """A model from a ModelProto or a path. ``nodes`` has the nodes of its main graph and of all subgraphs."""

    def __init__(self, source: Any) -> None:
        self._folder: str | None = None
        if isinstance(source, str | os.PathLike):
            path = files.regular_file("source", source)
            self._folder = str(path.parent)
            source = read(path)
        self._onnx = onnx = require("onnx", "reading an ONNX model")
        if not isinstance(source, onnx.ModelProto):
            raise mismatch("source", "an onnx.ModelProto or a path", type(source).__name__)
        if source.functions:
            with contextlib.suppress(RuntimeError, onnx.checker.ValidationError):
                source = require("onnx.inliner", "ONNX").inline_local_functions(source)
        self.model = source
        self.nodes: list[Node] = []
        self._add(source.graph, ChainMap(), None)

    def _add(self, graph: Any, outer: ChainMap[str, Any], owner: Node | None) -> list[Value]:
        """Add the nodes of a graph, and return its outputs. The inputs of a loop's body count as made by the loop."""
        scope = outer.new_child({value.name: owner for value in graph.input})
        scope.update(initializers(graph))
        for proto in graph.node:
            node = Node(proto, scope, {})
            scope.update({name: node for name in proto.output if name})
            self.nodes.append(node)
            node.bodies.update({name: self._add(body, scope, node) for name, body in subgraphs(proto)})
        return [Value(value.name, scope) for value in graph.output]

    def array(self, tensor: Any) -> Array:
        if isinstance(tensor, self._onnx.SparseTensorProto):
            return self._dense(tensor)
        check_element(tensor.data_type)
        if self._onnx.external_data_helper.uses_external_data(tensor) and self._folder is None:
            raise InvalidArguments(f"{tensor.name} is external data that was not loaded: pass the model's path")
        try:
            return np.asarray(self._onnx.numpy_helper.to_array(tensor, self._folder or ""))
        except (ValueError, TypeError, KeyError, OSError, self._onnx.checker.ValidationError) as error:
            raise InvalidArguments(f"cannot read the tensor {tensor.name}: {error}") from None

    def _dense(self, sparse: Any) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidArguments(f"cannot read the tensor {sparse.values.name}: {error}") from None
        return dense

    def declared(self, value: Value) -> Declared:
        tensor = self._types.get(value.name)
        if tensor is None:
            return Declared()
        dims = [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in tensor.shape.dim]
        return Declared(tensor.elem_type, dims if tensor.HasField("shape") else None)

    def stated_sizes(self, value: Value) -> list[int]:
        """The sizes in a value's ``value_info``, with 0 for one that is not fixed. They may be out of date."""
        entries = (entry for graph in graphs_of(self.model) for entry in graph.value_info if entry.name == value.name)
        return [dim.dim_value for entry in entries for dim in entry.type.tensor_type.shape.dim]

    @lazy
    def _types(self) -> dict[str, Any]:
        model = copy.deepcopy(self.model)
        main, *inner = graphs_of(model)
        for graph in (main, *inner):
            forget_shapes([*graph.value_info, *graph.output, *(() if graph is main else graph.input)])
        with contextlib.suppress(
            self._onnx.shape_inference.InferenceError, self._onnx.checker.ValidationError, ValueError
        ):
            model = self._onnx.shape_inference.infer_shapes(model, data_prop=True)
        graphs = graphs_of(model)
        values = (value for graph in graphs for value in (*graph.output, *graph.value_info, *graph.input))
        return {value.name: value.type.tensor_type for value in values}


def forget_shapes(declarations: Iterable[Any]) -> None:
    for declaration in declarations:
        kind = declaration.type
        while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, field).elem_type
        if field == "tensor_type":
            kind.tensor_type.ClearField("shape")


def initializers(graph: Any) -> dict[str, Any]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {sparse.values.name: sparse for sparse in graph.sparse_initializer}


def operands(node: Node) -> list[Value]:
    """All that a node's outputs depend on, but for a tensor that only lends its type."""
    inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
    return [*inputs, *(output for body in node.bodies.values() for output in body)]


def contents(node: Node) -> list[Value]:
    """The operands whose elements go into a node's outputs, and not those that only give or have a shape."""
    if node.op in (*MEASURES, *FILLS):
        return []
    return node.inputs[:1] if node.op in ("Expand", "Tile", "Reshape") else operands(node)


def ancestors(value: Value, follow: Callable[[Node], list[Value]] = operands) -> Iterator[Any]:
    """The nodes and tensors that a value is computed from, and None for the inputs of the graph."""
    pending = [value]
    seen = set()
    for current in pending:
        if current.name and id(current.producer) not in seen:
            seen.add(id(current.producer))
            yield current.producer
            pending += follow(current.producer) if current.op else []


def is_constant(value: Value, follow: Callable[[Node], list[Value]] = operands) -> bool:
    return not any(
        source is None or (isinstance(source, Node) and source.is_random) for source in ancestors(value, follow)
    )


def origin(value: Value, passes: Callable[[Node], bool]) -> Value:
    """The value before those nodes that pass their first input on."""
    seen = set()  # a malformed graph may have a cycle
    while value.op and value.key not in seen and value.name == value.producer.output(0).name and passes(value.producer):
        seen.add(value.key)
        value = value.producer.input(0)
    return value
