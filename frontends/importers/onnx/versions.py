"""Old versions of ONNX's operators, written in the newest ones.

ONNX's reference evaluator gives most operators their newest meaning, whatever the opset of the model.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.frontends.shared.packages import require


def anonymous(proto: Any) -> Any:
    """A copy of a node whose inputs and outputs are named by their positions, so that like nodes are equal."""
    copy = type(proto)(op_type=proto.op_type, attribute=proto.attribute)
    copy.domain = "" if proto.domain == "ai.onnx" else proto.domain
    copy.input.extend(name and f"input{position}" for position, name in enumerate(proto.input))
    copy.output.extend(f"output{position}" for position in range(len(proto.output)))
    return copy


def opsets_of(model: Any) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def lone_node(proto: Any, feeds: Mapping[str, Any], opsets: Mapping[str, int]) -> Any:
    """A model of one node, whose inputs have the types and the ranks of the feeds."""
    helper = require("onnx", "ONNX").helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        if isinstance(value, np.ndarray)
        else helper.make_empty_tensor_value_info(name)
        for name, value in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output]
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    graph = helper.make_graph([proto], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=helper.find_min_ir_version_for(imports, True))


def upgraded(model: Any) -> Any:
    """A model that does what this one of a lone node does, and whose operators are of their newest versions."""
    onnx = require("onnx", "ONNX")
    (proto,) = model.graph.node
    if proto.domain or not onnx.defs.has(proto.op_type):
        return model
    opset = opsets_of(model).get("", 0)
    newest = onnx.defs.get_schema(proto.op_type).since_version
    if opset >= newest:
        return model
    try:
        converted = _converted(model.SerializeToString(), newest)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Unimplemented(f"ONNX cannot evaluate the {proto.op_type} of opset {opset}: {error}") from None
    if _is_overlooked(proto, opset, converted):
        raise Unimplemented(f"this release of onnx misreads the {proto.op_type} of opset {opset}: pip install -U onnx")
    return converted


def _is_overlooked(proto: Any, opset: int, converted: Any) -> bool:
    """Whether the converter left the node alone, though one of its attributes has a new default and so a new use.

    A node that spells the new default out is right in both versions.
    """
    onnx = require("onnx", "ONNX")
    given = {attribute.name: attribute for attribute in proto.attribute}
    first, *others = converted.graph.node
    if others or given != {attribute.name: attribute for attribute in first.attribute}:
        return False
    old, new = onnx.defs.get_schema(proto.op_type, opset).attributes, onnx.defs.get_schema(proto.op_type).attributes
    for name in old.keys() & new.keys():
        before, after = old[name].default_value, new[name].default_value
        if before.type and after not in (before, given.get(name)):
            return True
    return False


@functools.lru_cache(256)  # a conversion takes milliseconds, and a graph repeats a few kinds of node
def _converted(model: bytes, opset: int) -> Any:
    onnx = require("onnx", "ONNX")
    return onnx.version_converter.convert_version(onnx.ModelProto.FromString(model), opset)
