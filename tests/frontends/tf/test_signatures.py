"""The front end's signatures, against TensorFlow's source, which is parsed and not imported."""

import ast
import functools
import inspect

import numpy as np
import pytest
from helpers import optional
from helpers.tf.checks import assert_near, normal

from rnnl.frontends import tf

OPS, CELLS = "tensorflow/python/ops/{}.py", "tf_keras/src/layers/rnn/{}.py"
SOURCES = {
    OPS.format("rnn"): ["dynamic_rnn", "bidirectional_dynamic_rnn"],
    OPS.format("tensor_array_ops"): ["TensorArray"],
    OPS.format("gen_data_flow_ops"): ["tensor_array_grad"],
    OPS.format("gen_cudnn_rnn_ops"): [name for name in tf.__all__ if name.startswith("cudnn")],
    CELLS.format("legacy_cells"): [name for name in tf.__all__ if name.endswith("Cell")],
    CELLS.format("legacy_cell_wrappers"): [name for name in tf.__all__ if name.endswith("Wrapper")],
    "tf_keras/src/backend.py": ["rnn"],
}
THEIR_NAMES = {
    "tensor_array_grad": "tensor_array_grad_v3",
    "cudnn_rnn_v3": "cudnn_rnnv3",
    "cudnn_rnn_params_to_canonical": "cudnn_rnn_params_to_canonical_v2",
    "cudnn_rnn_canonical_to_params": "cudnn_rnn_canonical_to_params_v2",
}
OUR_DEFAULTS = {"size": 0, "dynamic_size": False, "clear_after_read": True, "infer_shape": False}  # of TensorArray
OF_KERAS = {"build", "get_config", "from_config", "trainable_weights", "non_trainable_weights"}


def assert_same_signature(ours, theirs):
    parameters = inspect.signature(ours).parameters.values()
    positional = {it.name: it.default for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD}
    names = [argument.arg for argument in theirs.args.args]
    assert list(positional) == names, ours
    assert any(it.kind is it.VAR_KEYWORD for it in parameters) == bool(theirs.args.kwarg), ours
    for name, default in zip(names[::-1], theirs.args.defaults[::-1]):
        assert positional[name] == OUR_DEFAULTS.get(name, ast.literal_eval(default)), (ours, name)


@pytest.mark.parametrize("file", SOURCES)
def test_names_order_and_defaults(file):
    source = optional.package_file("tf_keras" if file.startswith("tf_keras") else "tensorflow-cpu", file)
    definitions = {getattr(node, "name", None): node for node in ast.parse(source.read_bytes()).body}
    for name in SOURCES[file]:
        ours, theirs = getattr(tf, name), definitions[THEIR_NAMES.get(name, name)]
        if isinstance(theirs, ast.FunctionDef):
            assert_same_signature(ours, theirs)
            continue
        for method in (node for node in theirs.body if isinstance(node, ast.FunctionDef)):
            if method.name in OF_KERAS or (method.name.startswith("_") and method.name not in ("__init__", "__call__")):
                continue
            if "property" not in map(ast.unparse, method.decorator_list):
                assert_same_signature(getattr(ours, method.name), method)
            elif not method.name.endswith("_size"):  # a cell's sizes are attributes of the instance
                assert hasattr(ours, method.name)


def test_an_attribute_of_none_has_its_default():
    nones = dict.fromkeys(["rnn_mode", "input_mode", "direction", "dropout", "seed", "seed2", "num_proj"])
    size, random = tf.cudnn_rnn_params_size(1, 4, 3, **nones), functools.partial(normal, np.random.default_rng(0))
    tensors = random(5, 2, 3), random(1, 2, 4), random(1, 2, 4), random(size), [5, 3]
    wanted, got = tf.cudnn_rnn_v3(*tensors), tf.cudnn_rnn_v3(*tensors, *[None] * 10)
    assert_near(got[:3], wanted[:3], 0)
    results = (*got[:3], *got[:3], got.reserve_space, None)
    gradients = tf.cudnn_rnn_backprop_v3(*tensors, *results, time_major=None, **nones)
    assert_near(gradients, tf.cudnn_rnn_backprop_v3(*tensors, *results), 0)
    canonical = tf.cudnn_rnn_params_to_canonical(1, 4, 3, tensors[3], **nones)
    assert_near(tf.cudnn_rnn_canonical_to_params(1, 4, 3, *canonical, **nones), tensors[3], 0)


@pytest.mark.parametrize("kind", [tf.BasicRNNCell, tf.BasicLSTMCell, tf.LSTMCell, tf.GRUCell])
def test_cells_take_a_layers_keywords_but_no_others(kind):
    assert kind(3, trainable=False, autocast=False).output_size == 3
    with pytest.raises(TypeError, match=f"{kind.__name__} got an unexpected keyword argument 'weight'"):
        kind(3, weight={})
