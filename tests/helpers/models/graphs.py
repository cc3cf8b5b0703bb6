"""Small ONNX graphs, and ONNX Runtime's results for them."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from helpers.models.stacks import noise

T, N, C, H = 5, 3, 4, 6
X = noise(T, N, C)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def graph(nodes, inputs, outputs, constants, opset=17):
    ins = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in inputs.items()]
    outs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(helper.make_graph(nodes, "test", ins, outs, tensors), opset_imports=opsets, ir_version=8)


def recurrent(op, name="", x="x", channels=C, hidden=H, extra=(), **attributes):
    """A node, and its weights."""
    d, rows = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * hidden
    shapes = {"w": (d, rows, channels), "r": (d, rows, hidden), "b": (d, 2 * rows), "p": (d, 3 * hidden)}
    weights = {name + key: noise(*shape, seed=seed) / 3 for seed, (key, shape) in enumerate(shapes.items())}
    inputs = [x, *list(weights)[:3], *[*extra, "", "", ""][: 3 if op == "LSTM" else 2], *[name + "p"] * (op == "LSTM")]
    outputs = [name + key for key in ("y", "y_h", "y_c")[: 2 + (op == "LSTM")]]
    return helper.make_node(op, inputs, outputs, name or None, hidden_size=hidden, **attributes), weights


def single(op="LSTM", **attributes):
    node, weights = recurrent(op, **attributes)
    return graph([node], {"x": X}, node.output, weights)


def runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def concatenated(y, *states):
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1), *states


def exported(net, x, **options):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.tensor(x),), file, dynamo=False, input_names=["x"], **options)
    return onnx.load_from_string(file.getvalue())
