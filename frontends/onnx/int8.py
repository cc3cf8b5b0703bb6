"""int8 weights in a file. They are standard ONNX, so any runtime opens it, and computes in float with those weights.

A matrix is ``Div(Cast(integers), scales)``, and the Div's doc string marks it. Nodes with equal matrices share one.
The model's metadata has the report.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import Graph, Node
from rnnl.frontends.importers.onnx.int8 import MARK, POSITIONS
from rnnl.frontends.importers.onnx.node import OPERATORS
from rnnl.frontends.model import storage
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.report import Report
from rnnl.frontends.onnx.editing import Editor

REPORT = "rnnl.report"


def written(source: bytes, layers: Mapping[int, Layer], report: Report | None) -> bytes:
    """The model with these layers, which go by their nodes' numbers in its Graph."""
    graph = Graph(onnx.ModelProto.FromString(source))
    editor = Editor(graph)
    matrices: dict[Hashable, str] = {}
    for number, layer in layers.items():
        node = graph.nodes[number]
        for name in layer.scales:
            old = node.input(POSITIONS[name])
            key = node.op, fingerprint(layer, name)
            if key not in matrices:
                matrices[key] = _write_matrix(editor, node, old.name, layer.weights[name], layer.scales[name])
            editor.release(old, node)
            node.proto.input[POSITIONS[name]] = matrices[key]
    if report:
        entries = {entry.key: entry.value for entry in graph.model.metadata_props}
        helper.set_model_props(graph.model, entries | {REPORT: json.dumps(storage.report_entry(report))})
    return editor.finish()


def fingerprint(layer: Layer, name: str) -> Hashable:
    """A key that is equal for weights of equal shapes, values and scales."""
    weights = layer.weights[name]
    digest = hashlib.sha256(weights.tobytes())
    if name in layer.scales:
        digest.update(layer.scales[name].tobytes())
    return weights.shape, weights.dtype, digest.digest()


def _write_matrix(editor: Editor, node: Node, hint: str, integers: Array, scales: Array) -> str:
    """Add the nodes that dequantize a matrix, and return the name of their result."""

    def constant(name: str, array: Array) -> onnx.NodeProto:
        theirs = array.transpose(0, 2, 3, 1)[:, np.argsort(OPERATORS[node.op].take)]
        value = numpy_helper.from_array(theirs.reshape(len(array), -1, array.shape[1]))
        return helper.make_node("Constant", [], [name], value=value)

    narrow, wide, divisor, real = (editor.new_name(f"{hint}/{part}") for part in ("int8", "cast", "scales", "real"))
    protos = [
        constant(narrow, integers),
        constant(divisor, scales[:, None].astype(np.float32)),
        helper.make_node("Cast", [narrow], [wide], to=onnx.TensorProto.FLOAT),
        helper.make_node("Div", [wide, divisor], [real], doc_string=MARK),
    ]
    editor.add_to_main_graph(protos)
    return real


def report_in(metadata: Mapping[str, str]) -> Report | None:
    try:
        return storage.report_of(json.loads(metadata[REPORT])) if REPORT in metadata else None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise storage.damaged(f"the model's {REPORT}", error) from None
