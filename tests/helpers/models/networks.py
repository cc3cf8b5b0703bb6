"""A whole ONNX network of any size, for tests that have no PyTorch or that count memory."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def language_model(words, seed=0, width=64, hidden=40, layers=1):
    """A table, GRUs and a head. Its outputs are the scores ``y`` and the last layer's ``state``."""
    shapes, last = {"table": (words, width), "head": (hidden, words)}, "embedded"
    nodes = [helper.make_node("Gather", ["table", "x"], [last])]
    for layer in range(layers):
        name = "gru" + "_" * layer
        shapes |= {f"{name}w": (1, 3 * hidden, hidden if layer else width), f"{name}r": (1, 3 * hidden, hidden)}
        outputs = [f"{name}y", "state" * (layer == layers - 1)]
        nodes.append(helper.make_node("GRU", [last, f"{name}w", f"{name}r"], outputs, name, hidden_size=hidden))
        nodes.append(helper.make_node("Squeeze", [f"{name}y", "axes"], [last := f"{name}h"]))
    nodes.append(helper.make_node("MatMul", [last, "head"], ["y"]))
    random = np.random.default_rng(seed)
    arrays = {name: (random.random(shape, np.float32) - 0.5) / 4 for name, shape in shapes.items()}
    tensors = [numpy_helper.from_array(array, name) for name, array in (arrays | {"axes": np.int64([1])}).items()]
    inputs = [helper.make_tensor_value_info("x", TensorProto.INT64, ["T", "N"])]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("y", "state")]
    graph = helper.make_graph(nodes, "language", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def feed_of(steps=20, batch=2):
    return {"x": np.random.default_rng(steps).integers(0, 10, (steps, batch))}


def assert_same_outputs(got, wanted, feed=None):
    feed = feed or feed_of()
    for ours, theirs in zip(got.run(None, feed), wanted.run(None, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
