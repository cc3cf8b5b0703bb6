"""Reads the int8 matrices that a session has saved. Each is ``Div(Cast(integers), scales)``, with a mark on the Div."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rnnl.base.errors import InvalidArguments
from rnnl.frontends.importers.onnx.graph import Node
from rnnl.frontends.importers.onnx.node import OPERATORS
from rnnl.frontends.importers.onnx.values import Values
from rnnl.frontends.model.layer import Layer, gates_of, owned

MARK = "rnnl int8, version 1"  # the Div's doc string
POSITIONS = {"weights_layer": 1, "weights_iter": 2}  # among a recurrent node's inputs


def is_marked(node: Node) -> bool:
    return node.op == "Div" and node.proto.doc_string == MARK and len(node.inputs) == 2


def restored(layer: Layer, node: Node, values: Values) -> Layer:
    """A node's layer, with those matrices in s8 that the file has so."""
    weights, scales = dict(layer.weights), dict(layer.scales)
    take = OPERATORS[node.op].take
    for name, position in POSITIONS.items():
        matrix = node.input(position)
        if not matrix.op or not is_marked(matrix.producer):
            continue
        integers, divisor = (values.of(operand, f"{matrix.name} of {node.name}") for operand in matrix.producer.inputs)
        fits = integers.ndim == 3 and divisor.shape == (*integers.shape[:2], 1)
        if not fits or not np.array_equal(integers, np.clip(np.rint(integers), -127, 127)) or not (divisor > 0).all():
            raise InvalidArguments(f"{matrix.name} is marked as int8, but is not")
        weights[name], scales[name] = gates_of(integers, take).astype(np.int8), gates_of(owned(divisor), take)[:, 0]
    return replace(layer, weights=weights, scales=scales)
