"""InferenceSession's results and errors, against ONNX Runtime's own session and ONNX's own tests."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import optional
from helpers.models.graphs import C, H, N, T, X, graph, recurrent, runtime, single
from helpers.models.stacks import assert_close, noise
from helpers.processes import needs_replaced_nodes
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from rnnl.frontends.onnx import InferenceSession

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]

# Earlier ones abort on some bad inputs, and their RNN gives arbitrary final states for a row of length 0.
IS_RECENT = int(onnxruntime.__version__.split(".")[1]) >= 32


def check(model, *feeds, replaced=("y",)):
    session = InferenceSession(model.SerializeToString())
    assert session.replaced == list(replaced)
    for each in feeds or [{"x": X}]:
        assert_close(session.run(None, each), runtime(model, each))
    return session


def full_feeds(op, directions, steps=T, batch=N):
    states = {name: noise(directions, batch, H, seed=seed) for seed, name in enumerate("hc"[: 1 + (op == "LSTM")])}
    lengths = np.random.default_rng(steps).integers(0, steps + 1, batch, np.int32)
    lengths[1::3] = 0
    return {"x": noise(steps, batch, C), "lengths": lengths, **states}


def full_model(op, feeds, **attributes):
    node, weights = recurrent(op, extra=list(feeds)[1:], **attributes)
    return graph([node], feeds, node.output, weights)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"clip": 0.4, "input_forget": 1}),
    ],
    ids=str,
)
def test_lengths_states_and_any_size_in_both_layouts(op, attributes, direction):
    sizes = [(T, N), (1, 1), (300, 2), (2, 300), (7, 4)]
    feeds = [full_feeds(op, 1 + (direction == "bidirectional"), *size) for size in sizes]
    feeds.append(feeds[0] | {"lengths": np.zeros(N, np.int32)})
    if op == "RNN" and not IS_RECENT:
        feeds = [it | {"lengths": it["lengths"].clip(1)} for it in feeds]
    session = check(full_model(op, feeds[0], direction=direction, **attributes), *feeds)
    y, *last = session.run(None, feeds[4])
    turned = InferenceSession(full_model(op, feeds[0], direction=direction, layout=1, **attributes))
    got = turned.run(None, {name: it.swapaxes(0, 1) if it.ndim == 3 else it for name, it in feeds[4].items()})
    assert_close(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)])


@pytest.mark.parametrize(
    ("given", "wanted"), [("", "y"), ("h", "y_c"), ("c", "y y_h"), ("lengths", "y_h y_c"), ("h c", "y y_c")]
)
def test_absent_inputs_and_outputs(given, wanted):
    feeds = [full_feeds("LSTM", 2, *size) for size in ((T, N), (40, 1), (3, 20))]
    feeds = [{name: it[name] for name in ["x", *given.split()]} for it in feeds]
    extra = [name * (name in feeds[0]) for name in ("lengths", "h", "c")]
    node, weights = recurrent("LSTM", extra=extra, direction="bidirectional")
    check(graph([node], feeds[0], wanted.split(), weights), *feeds)


def test_no_steps_and_no_rows():
    """ONNX Runtime's own GRU aborts on some of these."""
    for op in ("LSTM", "GRU"):
        feeds = full_feeds(op, 2)
        node, weights = recurrent(op, extra=["", "h"], direction="bidirectional")
        session = InferenceSession(graph([node], {"x": X, "h": feeds["h"]}, node.output, weights))
        for steps, batch in ((0, 2), (4, 0), (0, 0)):
            y, *last = session.run(None, {"x": noise(steps, batch, C), "h": noise(2, batch, H)})
            assert y.shape == (steps, 2, batch, H)
            assert_close(last, [np.zeros((2, batch, H))] * len(last))


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [2, 0, 1, 3], [1, 2, 0, 3], [3, 2, 1, 0]], ids=str)
@pytest.mark.parametrize("outputs", [["turned"], ["turned", "y"]], ids=str)
def test_a_transpose_after_the_node(order, outputs):
    node, weights = recurrent("GRU", direction="bidirectional")
    model = graph([node, helper.make_node("Transpose", ["y"], ["turned"], perm=order)], {"x": X}, outputs, weights)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", N, C]))
    ours, stock = check(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert [it.shape for it in ours.get_outputs()] == [it.shape for it in stock.get_outputs()]


def test_a_node_in_a_loop_with_weights_computed_from_the_outer_graph():
    node, weights = recurrent("GRU", extra=["", "h"])
    weights["halves"], weights["count"] = weights.pop("w") / 2, np.array(3)
    scalars = [("turn", TensorProto.INT64), ("more", TensorProto.BOOL), ("still", TensorProto.BOOL)]
    turn, more, still = (helper.make_tensor_value_info(name, kind, []) for name, kind in scalars)
    h, y_h = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("h", "y_h"))
    inner = [helper.make_node("Identity", ["more"], ["still"]), helper.make_node("Identity", ["sum"], ["w"]), node]
    loop = helper.make_node(
        "Loop", ["count", "", "first"], ["last"], body=helper.make_graph(inner, "body", [turn, more, h], [still, y_h])
    )
    feeds = {"x": X, "first": noise(1, N, H)}
    nodes = [helper.make_node("Add", ["halves", "halves"], ["sum"]), loop]
    for outputs in (["last"], ["last", "sum", "r"]):  # what others use must stay
        check(graph(nodes, feeds, outputs, weights), feeds)


def test_a_node_in_a_function():
    node, weights = recurrent("GRU", "inner", x="x")
    model = graph([helper.make_node("Block", ["x", *weights], ["y"], domain="own")], {"x": X}, ["y"], weights)
    model.functions.append(
        helper.make_function("own", "Block", ["x", *weights], ["innery"], [node], model.opset_import)
    )
    model.opset_import.add(domain="own", version=1)
    session = InferenceSession(model)
    assert [name[:5] for name in session.replaced] == ["inner"]
    assert_close(session.run(None, {"x": X}), runtime(model, {"x": X}))


def test_initializers_that_are_inputs_are_constants_only_in_old_files():
    node, weights = recurrent("GRU")
    del weights["p"]
    model = graph([node], {"x": X} | weights, node.output, weights, opset=8)
    check(model, {"x": X}, {"x": X, "r": -weights["r"]}, replaced=[])
    model.ir_version = 3
    for value in model.graph.input[1:]:
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, weights[value.name].shape))
    assert [it.name for it in check(model).get_inputs()] == ["x"]


def test_verbose_lines_say_why_nodes_stay(monkeypatch, capsys):
    made = [
        recurrent("RNN", "a", activations=["Relu"]),
        recurrent("RNN", "b", activations=["Softsign"]),
        recurrent("RNN", "c", activations=["Tanh", "Relu"], direction="bidirectional"),
        recurrent("RNN", "d"),
        recurrent("GRU", "e", "half"),
    ]
    weights = {name: array for _, each in made for name, array in each.items()}
    weights |= {name: array.astype(np.float16) for name, array in made[4][1].items()}
    feeds = {"x": X, "dw": weights.pop("dw"), "half": X.astype(np.float16)}
    model = graph([node for node, _ in made], feeds, [f"{name}y" for name in "abcde"], weights)
    model.graph.output[4].type.tensor_type.elem_type = TensorProto.FLOAT16
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    check(model, feeds, replaced=["a"])
    lines = [line.split(",", 4)[1:] for line in capsys.readouterr().err.splitlines() if ",onnx:" in line]
    assert [(event, name) for event, _, name, _ in lines] == [
        ("onnx:replaced", "a"),
        *(("onnx:left", it) for it in "bcde"),
    ]
    for (*_, reason), word in zip(lines[1:], ("Softsign", "directions", "run time", "float16")):
        assert word in reason


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("x", noise(T, N, C + 1), InvalidArgument),
        ("x", noise(T, C), InvalidArgument),
        ("x", noise(1, 1, T, N, C), InvalidArgument),
        ("h", noise(1, N + 1, H), Fail),
        ("c", noise(N, H), Fail),
        ("lengths", np.int32([1, 2]), InvalidArgument),
        ("lengths", np.int32([1, T + 1, 2]), InvalidArgument),
        ("lengths", np.int32([1, -1, 2]), InvalidArgument),
    ],
)
def test_a_bad_input_is_onnx_runtimes_own_exception(name, value, kind):
    feeds = full_feeds("LSTM", 1)
    model = full_model("LSTM", feeds)
    session = InferenceSession(model)
    if IS_RECENT:
        with pytest.raises(kind):
            runtime(model, feeds | {name: value})
    with pytest.raises(kind, match="of y: expected"):
        session.run(None, feeds | {name: value})
    assert_close(session.run(None, feeds), runtime(model, feeds))


def test_a_bad_model_is_onnx_runtimes_own_exception(tmp_path):
    broken = single()
    broken.graph.node.append(helper.make_node("Nonsense", ["y"], ["z"]))
    for source in (broken.SerializeToString(), b"\xff" * 20, tmp_path / "absent.onnx", 5):
        with pytest.raises(Exception) as wanted:
            onnxruntime.InferenceSession(source)
        with pytest.raises(wanted.type):
            InferenceSession(source)


def test_onnx_own_tests_as_they_are_and_with_constant_weights():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.loader import load_model_tests

        cases = [
            it for it in load_model_tests(kind="node") if it.name.split("_")[1] in ("rnn", "simple", "lstm", "gru")
        ]
    refused = 0
    for case in cases:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        ((inputs, wanted),) = case.data_sets
        feeds = {value.name: array for value, array in zip(model.graph.input, inputs)}
        try:
            runtime(model, feeds)
        except Exception:
            refused += 1
        else:
            assert_close(InferenceSession(model).run(None, feeds), wanted, 1e-4)
        for value in [it for it in model.graph.input if it.name in ("W", "R", "B", "P")]:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
            model.graph.input.remove(value)
        session = InferenceSession(model)
        assert len(session.replaced) == 1, case.name
        assert_close(session.run(None, feeds), wanted, 1e-4)
    print(f"{len(cases)} cases, of which ONNX Runtime refuses {refused}")
    assert len(cases) >= 18 > 2 * refused


def test_silero_vad_whose_nodes_are_inside_if():
    path = optional.package_file("silero-vad", "silero_vad/data/silero_vad.onnx")
    ours, stock = InferenceSession(path), onnxruntime.InferenceSession(path)
    assert len(ours.replaced) == 4
    sound = np.fromfile(optional.speech_folder() / "goforward.raw", "<i2").astype(np.float32) / 32768
    for rate, size, batch in ((16000, 576, 1), (8000, 288, 3)):
        states, chances = [np.zeros((2, batch, 128), np.float32)] * 2, []
        for frames in sound[: 40 * batch * size].reshape(batch, 40, size).swapaxes(0, 1):
            got, want = (
                it.run(None, {"input": frames, "state": state, "sr": np.array(rate)})
                for it, state in zip((ours, stock), states)
            )
            assert_close(got, want, 1e-3)
            states, chances = [got[1], want[1]], [*chances, got[0].max()]
        assert max(chances) > 0.9
