"""A model's twin, whose recurrent nodes round otherwise. It shows how far rounding alone can move the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rnnl.frontends.importers.onnx.graph import Graph, Node
from rnnl.frontends.importers.onnx.int8 import POSITIONS
from rnnl.frontends.importers.onnx.node import INPUTS, OPERATORS, QUANTIZED
from rnnl.frontends.importers.onnx.reading import graphs_of
from rnnl.frontends.model.layer import Layer

_NUDGES = {"f32": 2.0**-17, "int8": 2.0**-6}  # a few times the relative error of a product in each precision


def twin_of(path: str, layers: Mapping[str, Layer]) -> bytes:
    """The model, without its external data, in which each node of these names is dequantized or has nudged matrices."""
    model = Graph(path).model
    numbers = itertools.count()
    for graph in reversed(list(graphs_of(model))):
        for position, proto in reversed(list(enumerate(graph.node))):
            node = Node(proto, {}, {})
            if node.op in OPERATORS and node.name in layers:
                chain = _Chain(f"rnnl.twin{next(numbers)}")
                if node.op == QUANTIZED:
                    _dequantize(proto, chain)
                else:
                    _nudge(proto, chain, layers[node.name])
                for new in reversed(chain.protos):
                    graph.node.insert(position, new)
    return bytes(model.SerializeToString())


class _Chain:
    """The new nodes that come before a recurrent one."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.protos: list[onnx.NodeProto] = []

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}/{len(self.protos)}"
        self.protos.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))


def _nudge(proto: onnx.NodeProto, chain: _Chain, layer: Layer) -> None:
    for name, position in POSITIONS.items():
        factor = chain.constant(np.float32(1 + _NUDGES[layer.precision[name]]))
        proto.input[position] = chain.add("Mul", proto.input[position], factor)


def _dequantize(proto: onnx.NodeProto, chain: _Chain) -> None:
    given = dict(zip(INPUTS, proto.input))
    row = chain.constant(np.array([0, 1, -1], np.int64))
    for role in "WR":
        integers = chain.add("Cast", given[role], to=onnx.TensorProto.FLOAT)
        zero = chain.add("Cast", given[f"{role}_zero_point"], to=onnx.TensorProto.FLOAT)
        steps = chain.add("Sub", integers, chain.add("Reshape", zero, row))
        real = chain.add("Mul", steps, chain.add("Reshape", given[f"{role}_scale"], row))
        proto.input[INPUTS.index(role)] = chain.add("Transpose", real, perm=[0, 2, 1])
    del proto.input[INPUTS.index("W_scale") :]
    proto.op_type, proto.domain = "LSTM", ""
