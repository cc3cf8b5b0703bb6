"""from_onnx and the back end, against ONNX Runtime and ONNX's own tests."""

import unittest
import warnings

import numpy as np
import onnx
import pytest
import torch
from helpers.models.graphs import C, H, N, X, concatenated, exported, graph, recurrent, runtime, single
from helpers.models.stacks import assert_close, assert_same_bits, distance, like, module, noise, torch_results
from onnx import TensorProto, helper, numpy_helper

import rnnl
from rnnl.frontends.onnx import Backend
from rnnl.frontends.shared.packages import release_of


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "clip": 0.8}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.4, "activations": ["HardSigmoid", "Relu"]}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.4, "input_forget": 1}),
        ("LSTM", {"activations": ["Tanh", "Tanh", "Tanh"], "input_forget": 1}),
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Tanh"], "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "Affine"],
                "activation_alpha": [1 / 6, 1.0],
                "activation_beta": [0.5, 0.0],
            },
        ),
    ],
    ids=str,
)
def test_attributes_in_both_layouts(op, attributes, direction):
    d = 1 + (direction == "bidirectional")
    attributes = {key: value * d if isinstance(value, list) else value for key, value in attributes.items()}
    states = {name: noise(d, N, H, seed=seed) for seed, name in enumerate("hc"[: 1 + (op == "LSTM")])}
    feeds = {"x": X, "lengths": np.array([2, 5, 3], np.int32), **states}

    def model(layout):
        node, weights = recurrent(op, extra=list(feeds)[1:], direction=direction, layout=layout, **attributes)
        return graph([node], feeds, node.output, weights)

    y, *last = want = runtime(model(0), feeds)
    state = tuple(states.values()) if op == "LSTM" else states["h"]
    for layout in (0, 1):
        imported = rnnl.from_onnx(model(layout))
        assert_close(imported(X, state, lengths=feeds["lengths"], batch_first=False), concatenated(*want))
    assert_close(Backend.run_model(model(0), feeds), want)
    turned = [array.swapaxes(0, 1) if array.ndim == 3 else array for array in feeds.values()]
    assert_close(Backend.run_model(model(1), turned), [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in last)])


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_chain_of_unlike_nodes_with_unlike_directions(on_gpu, request, tmp_path):
    engine = request.getfixturevalue("gpu_engine" if on_gpu else "engine")
    functions = ["Sigmoid", "Tanh", "Tanh", "Sigmoid", "Relu", "Sigmoid"]
    first, a = recurrent("LSTM", "a", direction="bidirectional", activations=functions)
    second, b = recurrent("RNN", "b", "joined", 2 * H, 5, direction="bidirectional", activations=["Tanh", "Relu"])
    turn = helper.make_node("Transpose", ["ay"], ["turned"], perm=[0, 2, 1, 3])
    nodes = [first, turn, helper.make_node("Reshape", ["turned", "shape"], ["joined"]), second]
    source = graph(nodes, {"x": X}, ["by", "ay_h", "ay_c", "by_h"], a | b | {"shape": [0, 0, -1]})
    model = rnnl.from_onnx(source, engine=engine)
    for x in (X, -X, 2 * X):
        y, ((h, c), last) = model(x)
        assert_close((y, h, c, last), concatenated(*runtime(source, {"x": x})))
    y, state = model(X.swapaxes(0, 1), like(model(X)[1]), batch_first=True)
    model.save(tmp_path / "model")
    assert_close((y.swapaxes(0, 1), state), rnnl.load(tmp_path / "model")(X, like(state)), 1e-6)
    assert_close(Backend.run_model(source, [X]), runtime(source, {"x": X}))


@pytest.mark.parametrize("between", ["Relu", "Transpose"])
def test_nodes_with_anything_else_between_are_two_candidates(between):
    (first, a), (second, b) = recurrent("GRU", "a"), recurrent("GRU", "b", "changed", H)
    change = helper.make_node(between, ["squeezed"], ["changed"], **{"perm": [1, 0, 2]} if between != "Relu" else {})
    nodes = [first, helper.make_node("Squeeze", ["ay", "axis"], ["squeezed"]), change, second]
    source = graph(nodes, {"x": X}, ["ay", "ay_h"], a | b | {"axis": [1]})
    for node in (None, "c"):
        with pytest.raises(rnnl.InvalidArguments, match=r"node: .* candidates 'a', 'b'"):
            rnnl.from_onnx(source, node=node)
    assert_close(rnnl.from_onnx(source, node="a")(X), concatenated(*runtime(source, {"x": X})))


@pytest.mark.parametrize("options", [{}, {"dynamic_axes": {"x": [0, 1]}, "do_constant_folding": False}], ids=str)
@pytest.mark.parametrize(("kind", "bidirectional"), [("LSTM", True), ("GRU", False), ("RNN", True)])
def test_a_stack_that_pytorch_exported_takes_any_size(kind, bidirectional, options):
    rnn, x = module(kind, C, H, 3, bidirectional=bidirectional), noise(7, 2, C)
    assert_close(rnnl.from_onnx(exported(rnn, X, **options))(x), torch_results(rnn, x))


class LearnedStart(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.start = module("GRU", C, H, 2), torch.nn.Parameter(torch.tensor(noise(2, 1, H)))

    def forward(self, x):
        return self.rnn(x, self.start.repeat(1, x.shape[1], 1))


def test_a_learned_initial_state_is_the_default(tmp_path):
    net, x = LearnedStart(), noise(7, 2, C)
    rnnl.from_onnx(exported(net, X, dynamic_axes={"x": [0, 1]})).save(tmp_path / "model")
    model = rnnl.load(tmp_path / "model")
    assert_close(model(x), net(torch.tensor(x)))
    assert_close(model(x, np.zeros((2, 2, H))), torch_results(net.rnn, x))


def test_a_stored_state_for_each_row_fixes_the_batch():
    node, weights = recurrent("GRU", extra=["", "h"])
    source = graph([node], {"x": X}, node.output, weights | {"h": noise(1, N, H)})
    assert_close(rnnl.from_onnx(source)(X), concatenated(*runtime(source, {"x": X})))
    with pytest.raises(rnnl.InvalidArguments, match="N = 3, as in the stored initial state"):
        rnnl.from_onnx(source)(X[:, :2])


def test_external_data_and_no_hidden_size(tmp_path):
    source = single()
    want = concatenated(*runtime(source, {"x": X}))
    del source.graph.node[0].attribute[:]
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert_close(rnnl.from_onnx(tmp_path / "m.onnx")(X), want)
    with pytest.raises(rnnl.InvalidArguments, match="pass the model's path"):
        rnnl.from_onnx(onnx.load(tmp_path / "m.onnx", load_external_data=False))
    (tmp_path / "data").unlink()
    with pytest.raises(rnnl.InvalidArguments, match="cannot read the tensor w"):
        rnnl.from_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize(("per_channel", "zero"), [(False, 0), (True, 0), (True, 90)])
def test_what_onnx_runtime_has_quantized(tmp_path, per_channel, zero):
    from onnxruntime.quantization import quantize_dynamic

    rnn = module("LSTM", C, 16, 2, bidirectional=True)
    # Without VNNI, ONNX Runtime's sums saturate on weights of the full range.
    quantize_dynamic(exported(rnn, X), tmp_path / "m.onnx", per_channel=per_channel, reduce_range=True)
    source = onnx.load(tmp_path / "m.onnx")
    assert sum(node.op_type == "DynamicQuantizeLSTM" for node in source.graph.node) == 2
    for tensor in source.graph.initializer:
        if zero and tensor.data_type == TensorProto.INT8:  # u8, with weights beyond the reach of s8
            values = numpy_helper.to_array(tensor).astype(int) + zero
            values = np.where(values > zero + 60, 255, values)
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.uint8), tensor.name))
    model = rnnl.from_onnx(source)
    assert ("int8" in repr(model)) == (not zero)
    assert distance(model(X), runtime(source, {"x": X})) < 0.01


def test_what_cannot_run_exactly_is_refused_by_name():
    node, weights = recurrent("GRU", extra=["lengths"])
    body = graph([], {}, [], {}).graph
    for source, kind, message in [
        (single("RNN", activations=["Softsign"]), rnnl.Unimplemented, "activation Softsign"),
        (single("RNN", activations=["HardSigmoid"], activation_alpha=[0.3]), rnnl.Unimplemented, "alpha 0.3"),
        (single("GRU", activations=["LeakyRelu", "Relu"]), rnnl.Unimplemented, "one slope"),
        (single(novelty=1), rnnl.Unimplemented, "attribute novelty"),
        (single(activations=["Tanh"]), rnnl.InvalidArguments, "3 names"),
        (single(clip="wide"), rnnl.InvalidArguments, "clip of y: expected a value of type FLOAT, got STRING"),
        (graph([node], {"x": X}, [], weights | {"w": np.int8(weights["w"])}), rnnl.Error, "W of y: expected float"),
        (single(direction="sideways"), rnnl.InvalidArguments, "direction"),
        (graph([node], {"x": X}, [], weights | {"lengths": [1, 2, 3]}), rnnl.Unimplemented, "sequence_lens"),
        (graph([node], {"x": X}, [], weights | {"b": noise(1, 5)}), rnnl.InvalidArguments, r"B of y: .*\(1, 36\)"),
        (graph([node], {"x": X} | weights, [], {}), rnnl.Unimplemented, "W of y is known only at run time"),
        (graph([helper.make_node("Loop", [], [], body=body)], {}, [], {}), rnnl.Error, "into a Loop, import the"),
        (__file__, rnnl.InvalidArguments, "not an ONNX model"),
        (b"bytes", rnnl.InvalidArguments, "ModelProto or a path"),
    ]:
        with pytest.raises(kind, match=message):
            rnnl.from_onnx(source)


@pytest.mark.parametrize("size", [H + 1, H // 2, -H])
def test_a_hidden_size_that_contradicts_the_weights(size):
    source = single()
    source.graph.node[0].attribute[0].i = size
    for use in (rnnl.from_onnx, lambda it: Backend.run_model(it, [X])):
        with pytest.raises(rnnl.InvalidArguments, match=f"hidden_size of y: expected {H}, .* got {size}"):
            use(source)


def test_onnx_backend_tests():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test import BackendTest

        suite = BackendTest(Backend, __name__).include(r"^test_(simple_rnn|rnn|lstm|gru)_.*_cpu$").test_suite
    tests, result = list(suite), unittest.TestResult()
    suite.run(result)
    assert not result.errors + result.failures
    assert len(tests) - len(result.skipped) >= (18 if release_of(onnx) >= (1, 24) else 12)


def test_the_back_end_reads_its_weights_at_each_run():
    node, weights = recurrent("LSTM")
    source = graph([node], {"x": X} | weights, node.output, {})
    prepared = Backend.prepare(source)
    for sign in (1, -1):
        feeds = {"x": X} | {name: sign * array for name, array in weights.items()}
        assert_close(prepared.run(feeds), runtime(source, feeds))
    assert_same_bits(Backend.run_node(node, list(feeds.values())), prepared.run(feeds))
    assert_same_bits(prepared.run(feeds)["y_h"], prepared.run(feeds)[1])
    with pytest.raises(rnnl.InvalidArguments, match="inputs: expected one for each"):
        prepared.run([X])
    with pytest.raises(rnnl.Unimplemented, match="double"):
        prepared.run(feeds | {"x": np.float64(X)})


def test_a_feed_takes_the_place_of_an_initializer_for_one_run():
    node, weights = recurrent("GRU", extra=["", "h"])
    defaults = {"h": noise(1, N, H), "raw": weights.pop("w"), "r": weights["r"]}
    nodes = [helper.make_node("Identity", ["raw"], ["w"]), node]
    source = graph(nodes, {"x": X} | defaults, node.output, weights | defaults)
    prepared = Backend.prepare(source)
    for names in (["raw"], [], ["r"], ["h"], ["raw"], []):
        feeds = {"x": X} | {name: -defaults[name] for name in names}
        assert_close(prepared.run(feeds), runtime(source, feeds))
    for count in (1, 2, 4):
        feeds = dict(list(({"x": X} | {name: -it for name, it in defaults.items()}).items())[:count])
        assert_close(prepared.run(list(feeds.values())), runtime(source, feeds))
    for feeds in ({"x": X, "b": weights["b"]}, defaults, [X] * 5):  # b is no input, so it is a constant
        with pytest.raises(rnnl.InvalidArguments, match=r"one for each of \['x'\], and perhaps for \['h', 'raw', 'r'"):
            prepared.run(feeds)


def test_the_back_end_refuses_other_operators_and_devices():
    source = graph([helper.make_node("Relu", ["x"], ["y"])], {"x": X}, ["y"], {})
    assert Backend.is_compatible(single())
    assert not Backend.is_compatible(source)
    assert not Backend.supports_device("TPU")
    with pytest.raises(rnnl.Unimplemented, match="no Relu"):
        Backend.prepare(source)


def test_bf16_weights_need_a_later_onnx(monkeypatch):
    node, weights = recurrent("GRU")
    source = graph([node], {"x": X}, node.output, weights)
    for tensor in source.graph.initializer:
        halves = numpy_helper.to_array(tensor).view(np.uint16)[..., 1::2].tobytes()
        tensor.data_type, tensor.raw_data = TensorProto.BFLOAT16, halves
    monkeypatch.setattr(onnx, "__version__", "1.18.0")
    with pytest.raises(rnnl.Error, match=r"bf16.* needs onnx 1\.19 or later, and this is 1\.18"):
        rnnl.from_onnx(source)
