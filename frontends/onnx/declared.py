"""The shapes that a stock session declares for its outputs.

ONNX Runtime learns some sizes only as it folds constants, and carries none of those through rnnl's nodes.
So it is asked, on a model whose large tensors are inputs, which takes little memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper

from rnnl.frontends.importers.onnx.reading import graphs_of
from rnnl.frontends.onnx import options, wire
from rnnl.frontends.onnx.sources import StoredModel
from rnnl.frontends.onnx.supplied import awaiting

_LEVELS = onnxruntime.GraphOptimizationLevel


def stock_outputs(ours: Sequence[Any], stored: StoredModel, settings: Any) -> list[Any]:
    """The NodeArgs ``ours``, with others in place of those whose shapes a stock session would give differently."""
    try:
        model = stored.graph().model
        _feed_large_tensors(model, stored.supplied.awaited)
        source = wire.joined(stored.pieces(awaiting(model.SerializeToString(), stored.supplied.awaited)))
        folds = settings.graph_optimization_level != _LEVELS.ORT_DISABLE_ALL
        theirs = options.helper_session(source, stored.supplied.copy_of_options(), folds).get_outputs()
        different = [
            helper.make_tensor_value_info(own.name, value.type.tensor_type.elem_type, other.shape)
            for own, other, value in zip(ours, theirs, model.graph.output, strict=True)
            if own.shape != other.shape
        ]
        if not different:
            return list(ours)
        # Python cannot make a NodeArg, but the session of a model without nodes has them.
        passing = options.model_of(helper.make_graph([], "outputs", different, different))
        made = options.helper_session(passing, onnxruntime.SessionOptions()).get_outputs()
    except Exception:  # such as for an operator that only the session's own options have
        return list(ours)
    by_name = {output.name: output for output in made}
    return [by_name.get(output.name, output) for output in ours]


def _feed_large_tensors(model: onnx.ModelProto, awaited: Sequence[onnx.TensorProto]) -> None:
    def fed(tensor: onnx.TensorProto, name: str) -> onnx.NodeProto:
        source = f"rnnl/input/{len(model.graph.input)}"
        model.graph.input.append(helper.make_tensor_value_info(source, tensor.data_type, tensor.dims))
        return helper.make_node("Identity", [source], [name])

    for graph in list(graphs_of(model)):
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].t.data_location == onnx.TensorProto.EXTERNAL:
                node.CopyFrom(fed(node.attribute[0].t, node.output[0]))
        inputs = {value.name for value in graph.input}
        for position, tensor in reversed(list(enumerate(graph.initializer))):
            if tensor.data_location == tensor.EXTERNAL and tensor not in awaited:
                if tensor.name not in inputs:
                    graph.node.insert(0, fed(tensor, tensor.name))
                del graph.initializer[position]
