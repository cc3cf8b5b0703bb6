"""int8 ONNX files, both ONNX Runtime's and rnnl's own, in sessions and as Models."""

import numpy as np
import onnx
import pytest
from helpers.models.graphs import graph, recurrent, runtime
from helpers.models.stacks import assert_close, distance, noise
from helpers.processes import needs_replaced_nodes
from onnxruntime.quantization import quantize_dynamic

import rnnl
from rnnl.frontends.onnx import Backend, InferenceSession

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]

T, N, C, H = 30, 4, 24, 40
X = noise(T, N, C)
# The type, the zero point, and the range of the integers. Without VNNI, ONNX Runtime saturates on full signed bytes.
BYTES = {
    "s8": (np.int8, 0, -64, 64),
    "u8": (np.uint8, 128, 0, 255),
    "u8 of 7 bits": (np.uint8, 30, 0, 127),
    "u8, a little beyond s8": (np.uint8, 120, 0, 255),
    "u8, far beyond s8": (np.uint8, 100, 0, 255),
    "u8, all negative": (np.uint8, 255, 0, 255),
}


def quantized_and_float(kind, per_channel=False, given=(), **attributes):
    """A DynamicQuantizeLSTM with peepholes, the LSTM of the weights that it stands for, and their feeds."""
    dtype, zero, low, high = BYTES[kind]
    random = np.random.default_rng(0)
    d = 1 + (attributes.get("direction") == "bidirectional")
    feeds = {"x": X, "lengths": np.int32([T, 0, 7, 19]), "h": noise(d, N, H) / 3, "c": noise(d, N, H, seed=1)}
    feeds = {name: feeds[name] for name in ("x", *given)}
    extra = [name * (name in given) for name in ("lengths", "h", "c")]
    node, weights = recurrent("LSTM", channels=C, hidden=H, extra=extra, **attributes)
    stored = dict(weights)
    for name, inputs in (("w", C), ("r", H)):
        shape = (d, 4 * H) if per_channel else (d,)
        scale = np.float32(random.uniform(0.1, 0.2, shape) / max(high - zero, zero - low))
        integers = random.integers(low, high + 1, (d, inputs, 4 * H))
        stored |= {name: integers.astype(dtype), f"{name}_scale": scale, f"{name}_zero": np.full(shape, zero, dtype)}
        weights[name] = np.float32((integers - zero) * scale.reshape(d, 1, -1)).swapaxes(1, 2)
    exact = graph([node], feeds, node.output, weights)
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    node.input.extend(["w_scale", "w_zero", "r_scale", "r_zero"])
    model = graph([node], feeds, node.output, stored)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, exact, feeds


def changed(model, name, change):
    (tensor,) = (it for it in model.graph.initializer if it.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    return model


def joined_distance(got, wanted):
    return distance(*(np.concatenate([array.ravel() for array in outputs]) for outputs in (got, wanted)))


def precisions(session):
    return [list(it.layer.precision.values()) for it in session._replacements]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", BYTES)
@pytest.mark.parametrize(
    "options",
    [{}, {"direction": "bidirectional", "given": ("lengths", "h", "c")}, {"direction": "reverse", "given": ("c",)}],
    ids=str,
)
def test_a_quantized_lstm_is_about_as_near_to_its_weights_as_in_onnx_runtime(kind, per_channel, options):
    model, exact, feeds = quantized_and_float(kind, per_channel, **options)
    session = InferenceSession(model)
    assert precisions(session) == [["int8", "int8"]]
    wanted = runtime(exact, feeds)
    ours, theirs = (joined_distance(outputs, wanted) for outputs in (session.run(None, feeds), runtime(model, feeds)))
    assert ours < 2 * theirs  # its 255 levels span an operand's range, which may be half of our symmetric one


@pytest.mark.parametrize(("name", "wanted"), [("w", ["f32", "int8"]), ("r", ["f32", "f32"])])
def test_a_matrix_that_would_lose_much_in_s8_is_dequantized(name, wanted):
    def with_outliers(integers):
        integers = integers // 16 + 22
        integers[:, 0] = 255
        return integers

    model = changed(quantized_and_float("u8 of 7 bits")[0], name, with_outliers)
    session = InferenceSession(model)
    assert precisions(session) == [wanted]
    assert list(rnnl.from_onnx(model).layers[0].precision.values()) == wanted
    assert distance(session.run(None, {"x": X}), runtime(model, {"x": X})) < 0.02


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("w", np.float32),
        ("r_zero", np.uint8),
        ("w_scale", np.float64),
        ("r_scale", lambda scale: scale.repeat(3)),
        ("w", lambda integers: integers.swapaxes(1, 2)),
    ],
)
def test_a_bad_quantized_node_is_onnx_runtimes_own_exception(name, change):
    model = changed(quantized_and_float("s8")[0], name, change)
    with pytest.raises(Exception) as wanted:
        runtime(model, {"x": X})
    with pytest.raises(wanted.type):
        InferenceSession(model).run(None, {"x": X})


@pytest.mark.parametrize(("op", "attributes"), [("LSTM", {}), ("GRU", {"direction": "bidirectional"}), ("RNN", {})])
def test_a_saved_session_is_int8_as_a_model_and_in_the_back_end(tmp_path, op, attributes):
    node, weights = recurrent(op, channels=C, hidden=H, **attributes)
    source = graph([node], {"x": X}, ["y"], {name: array / 3 for name, array in weights.items()})
    small = InferenceSession(source).quantize([{"x": X}])
    small.save(tmp_path / "small.onnx")
    (wanted,) = small.run(None, {"x": X})
    assert distance(runtime(source, {"x": X})[0], wanted) > 1e-3
    model = rnnl.from_onnx(tmp_path / "small.onnx")
    assert_close(model(X)[0], wanted.swapaxes(1, 2).reshape(T, N, -1))
    assert_close(Backend.prepare(onnx.load(tmp_path / "small.onnx")).run([X])[0], wanted)
    model.save(tmp_path / "small.safetensors")
    assert (tmp_path / "small.safetensors").stat().st_size < source.ByteSize() / 2


@pytest.mark.parametrize("order", ["theirs first", "theirs first, with the LSTM", "ours first"])
def test_onnx_runtimes_quantizer_takes_the_other_layers(tmp_path, order):
    (gru, weights), (lstm, more) = recurrent("GRU", "a", channels=C, hidden=H), recurrent("LSTM", "b", channels=C)
    weights = {name: array / 3 for name, array in (weights | more).items() if name != "ap"} | {"head": noise(H, 300)}
    source = graph([gru, lstm, onnx.helper.make_node("MatMul", ["ay", "head"], ["z"])], {"x": X}, ["z", "by"], weights)
    onnx.save(source, path := tmp_path / "model.onnx")
    kinds = ["MatMul", "LSTM"] if "LSTM" in order or order == "ours first" else ["MatMul"]
    steps = [
        lambda: quantize_dynamic(path, path, op_types_to_quantize=kinds, reduce_range=True),
        lambda: InferenceSession(path).quantize([{"x": X}]).save(path),
    ]
    for step in reversed(steps) if order == "ours first" else steps:
        step()
    session = InferenceSession(path)
    assert precisions(session) == [["int8", "int8"]] * 2
    assert len(session.report.layers) == (1 if "LSTM" in order else 2)
    assert "MatMulInteger" in [node.op_type for node in onnx.load(path).graph.node]
    assert path.stat().st_size < 0.4 * source.ByteSize()
    for outputs in (session.run(None, {"x": X}), runtime(onnx.load(path), {"x": X})):
        assert 1e-3 < joined_distance(outputs, runtime(source, {"x": X})) < 0.05
