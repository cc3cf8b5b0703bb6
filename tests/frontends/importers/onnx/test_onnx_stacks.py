"""What from_onnx makes of the operators around its nodes: between layers, and in states, lengths and weights."""

import numpy as np
import onnx
import pytest
import torch
from helpers.models import exports
from helpers.models.graphs import C, H, N, T, X, concatenated, exported, graph, recurrent, runtime
from helpers.models.stacks import assert_close, module, noise
from helpers.optional import needs_release
from onnx import TensorProto, helper, numpy_helper

import rnnl
from rnnl.frontends.onnx import Backend

START = noise(1, 1, H, seed=7)
LENGTHS = np.int32([5, 2, 3])
CONSTANTS = {"0": [0], "1": [1], "2": [2], "H": [H], "start": START}
# From x, its T and N, and the shape of a state.
SIZES = "Shape x > shape; Gather shape 0 > t; Gather shape 1 > n; Concat 1 n H > dims axis=0"


def nodes_of(text):
    """Nodes written as "Op inputs > outputs integer=attributes", with semicolons between."""
    for line in filter(str.strip, text.split(";")):
        (op, *inputs), rest = (part.split() for part in line.split(">"))
        attributes = {name: int(value) for name, value in (it.split("=") for it in rest if "=" in it)}
        yield helper.make_node(op, inputs, [it for it in rest if "=" not in it], **attributes)


def one(before, extra, inputs=None, constants=None, opset=17):
    """A GRU whose lengths and state are named in ``extra``."""
    node, weights = recurrent("GRU", extra=extra)
    nodes = [*nodes_of(before), node]
    return graph(nodes, {"x": X} | (inputs or {}), node.output, weights | CONSTANTS | (constants or {}), opset)


def two(between="Squeeze ay 1 > z", before="", extras=((), ()), inputs=None, constants=None):
    (first, a), (second, b) = recurrent("GRU", "a", extra=extras[0]), recurrent("GRU", "b", "z", H, extra=extras[1])
    nodes = [*nodes_of(before), first, *nodes_of(between), second]
    return graph(nodes, {"x": X} | (inputs or {}), ["by"], a | b | CONSTANTS | (constants or {}))


def assert_same_y(source, x=X, tolerance=1e-5, lengths=None, **feeds):
    want = concatenated(runtime(source, {"x": x} | feeds)[0])[0]
    assert_close(rnnl.from_onnx(source)(x, lengths=lengths)[0], want, tolerance)


def assert_apart(source):
    with pytest.raises(rnnl.InvalidArguments, match="candidates 'a', 'b'"):
        rnnl.from_onnx(source)


@pytest.mark.parametrize(
    ("dynamo", "seeds"),
    [(False, range(30)), pytest.param(True, [3, 4, 24], marks=needs_release("torch", (2, 13)))],
    ids=["TorchScript exporter", "dynamo exporter"],
)
def test_random_exports_of_pytorch_are_right(dynamo, seeds):
    for case in (exports.case_of(seed, dynamo) for seed in seeds):
        assert exports.check(case) is None, case


def test_a_scripted_module_with_a_learned_state():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.start = module("GRU", C, H, 2), torch.nn.Parameter(torch.tensor(START))

        def forward(self, x):
            return self.rnn(x, self.start.repeat(2, x.size(1), 1))

    net, x = Net().eval(), noise(7, 2, C)
    source = exported(torch.jit.script(net), X, dynamic_axes={"x": [0, 1]})
    assert_close(rnnl.from_onnx(source)(x), net(torch.tensor(x)))


@pytest.mark.parametrize(
    "making",
    [
        "Expand start dims > h",
        "Concat 1 n 1 > counts axis=0; Tile start counts > wide; Sigmoid wide > h",
        "ConstantOfShape dims > zeros; Sub zeros start > h",
        "Concat 2 n H > both axis=0; Expand start both > wide; Split wide > other h",
        "Relu x > f; Shape f > m start=1 end=2; Concat 1 m H > its axis=0; Expand start its > e; CastLike e x > h",
    ],
)
def test_a_state_that_the_graph_spreads_over_the_batch(making):
    source = one(f"{SIZES}; {making}", ["", "h"])
    assert_same_y(source, noise(4, 7, C))
    assert "stored initial state" in repr(rnnl.from_onnx(source))


def test_a_state_from_a_branch_a_given_batch_size_or_a_sparse_tensor():
    source = one(f"{SIZES}; Greater n 0 > some", ["", "h"])
    branches = (graph(list(nodes_of(f"Expand {it} dims > out")), {}, ["out"], {}).graph for it in ("start", "other"))
    source.graph.initializer.append(numpy_helper.from_array(-START, "other"))
    choice = helper.make_node("If", ["some"], ["h"], **dict(zip(("then_branch", "else_branch"), branches)))
    source.graph.node.insert(len(source.graph.node) - 1, choice)
    assert_same_y(source)

    source = one("Concat 1 n H > dims axis=0; Expand start dims > h", ["", "h"])
    source.graph.input.append(helper.make_tensor_value_info("n", TensorProto.INT64, [1]))
    assert_same_y(source, n=np.int64([N]))

    source = one("", ["", "h"])
    parts = numpy_helper.from_array(np.float32([1, -1]), "h"), numpy_helper.from_array(np.int64([2, 9]))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1, N, H]))
    assert_same_y(source)


def test_a_state_that_follows_an_input_is_the_callers():
    source = one("Gather table ids > h axis=1", ["", "h"], {"ids": np.int64(LENGTHS)}, {"table": noise(1, 9, H)})
    assert "stored" not in repr(rnnl.from_onnx(source))
    order = np.int64([2, 0, 1])  # but equal rows are the same in any order
    making = f"{SIZES}; Expand start dims > wide; Gather wide order > h axis=1"
    assert_same_y(one(making, ["", "h"], {"order": order}), order=order)


@pytest.mark.parametrize(
    "making",
    [
        "ReduceMax x > peak; MatMul peak p > h",
        "Slice x 0 1 0 > first; Concat first first > both axis=2; Slice both 0 H 2 > h",
        "Tanh given > h",
        "Gather table ids > h axis=1",
        "Slice given 0 1 2 > part; Expand start dims > wide; Slice wide 1 H 2 > rest; Concat part rest > h axis=2",
        "Expand start dims > like; RandomNormalLike like > h",
    ],
)
def test_a_state_that_the_graph_computes_or_draws_must_be_passed(making):
    feeds = {"given": noise(1, N, H), "ids": np.int64(LENGTHS)}
    constants = {"p": noise(C, H), "table": noise(1, 9, H)}
    source = one(f"{SIZES}; {making}", ["", "h"], feeds, constants)
    for node in source.graph.node:
        if node.op_type == "ReduceMax":
            node.attribute.append(helper.make_attribute("axes", [0]))
    model = rnnl.from_onnx(source)
    with pytest.raises(rnnl.InvalidArguments, match=r"state: .*computes or draws.*Pass state="):
        model(X)
    source.graph.output.append(helper.make_empty_tensor_value_info("h"))
    *want, start = runtime(source, {"x": X} | feeds)
    assert_close(model(X, start), concatenated(*want))


@pytest.mark.parametrize("making", ["Identity given > h", "Split pair > other half; Cast half > h to=1"])
def test_a_state_that_is_only_an_input_of_the_graph_defaults_to_zeros(making):
    feeds = {"given": np.zeros((1, N, H), np.float32), "pair": np.zeros((2, N, H), np.float32)}
    assert_same_y(one(making, ["", "h"], feeds), **feeds)


def test_lengths_that_the_graph_counts_must_be_passed():
    counting = "Abs x > size; ReduceSum size 2 > sum keepdims=0; Sign sum > used; ReduceSum used 0 > n keepdims=0"
    source = one(f"{counting}; Cast n > q to=6", ["q"])
    x = X * (np.arange(T)[:, None] < LENGTHS)[..., None]
    with pytest.raises(rnnl.InvalidArguments, match="Pass lengths= or mask="):
        rnnl.from_onnx(source)(x)
    assert_same_y(source, x, lengths=LENGTHS)


@pytest.mark.parametrize(
    ("making", "message"),
    [
        ("Slice table 0 n 1 > h", "changes with the size"),
        ("Cast t > scale to=1; Expand start dims > wide; Div wide scale > h", "changes with the size"),
        ("Novelty start dims > h", "cannot compute"),
        ("RNN start square square > steps h", "cannot compute .* the RNN node"),
    ],
)
def test_a_state_that_no_model_can_store_is_refused(making, message):
    source = one(f"{SIZES}; {making}", ["", "h"], constants={"table": noise(1, 9, H), "square": noise(1, H, H)})
    with pytest.raises(rnnl.Unimplemented, match=f"(?=.*initial_h of y).*{message}"):
        rnnl.from_onnx(source, node="y")


@pytest.mark.parametrize("value", [0.0, 0.5])
@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (["dims"], {"input_as_shape": 1}),
        (["rows"], {"input_as_shape": 1, "extra_shape": [H]}),
        ([], {"shape": [1, N, H]}),
    ],
)
def test_constant_fill_of_old_exporters(inputs, attributes, value):
    source = one(f"{SIZES}; Concat 1 n > rows axis=0", ["", "h"], opset=7)
    fill = helper.make_node("ConstantFill", inputs, ["h"], value=value, **attributes)
    source.graph.node.insert(len(source.graph.node) - 1, fill)
    want = runtime(one("", ["", "h"], constants={"h": np.full((1, N, H), value, np.float32)}), {"x": X})
    assert_close(rnnl.from_onnx(source)(X), concatenated(*want))
    assert_close(Backend.run_model(source, [X]), want)


@pytest.mark.parametrize(
    ("opset", "making", "scale", "zero"),
    [
        (10, "DequantizeLinear q s z > w", 0.01, np.uint8(100)),
        (13, "DequantizeLinear q s z > w axis=1", np.linspace(0.01, 0.02, 3 * H), np.arange(3 * H, dtype=np.int8)),
        (13, "DequantizeLinear q s > w", [0.01], np.int32(0)),
        (17, "QuantizeLinear real s z > rounded; DequantizeLinear rounded s z > w", 0.05, np.int8(3)),
        (21, "DequantizeLinear q s z > w", 0.01, np.int8(-9)),
    ],
)
def test_weights_behind_dequantize_linear_are_f32(opset, making, scale, zero):
    node, weights = recurrent("GRU")
    real = weights.pop("w")
    constants = {"real": real, "q": (real * 50 + zero.flat[0]).astype(zero.dtype), "s": np.float32(scale), "z": zero}
    source = graph([*nodes_of(making), node], {"x": X}, node.output, weights | constants, opset)
    assert_same_y(source)
    assert "int8" not in repr(rnnl.from_onnx(source))
    assert_close(Backend.run_model(source, [X]), runtime(source, {"x": X}))


def test_weights_that_are_cut_by_the_size_of_an_input():
    node, weights = recurrent("GRU", extra=["", "h"])
    weights |= CONSTANTS | {"wide": np.tile(weights.pop("r"), 2)}
    nodes = [*nodes_of("Shape h > shape; Gather shape 2 > size; Slice wide 0 size 2 > r"), node]
    source = graph(nodes, {"x": X}, node.output, weights)
    source.graph.input.append(helper.make_tensor_value_info("h", TensorProto.FLOAT, [1, "N", H]))
    assert_same_y(source, h=np.zeros((1, N, H), np.float32))
    source.graph.input[1].type.tensor_type.shape.dim[2].dim_param = "any"
    with pytest.raises(rnnl.Unimplemented, match="R of y is known only at run time"):
        rnnl.from_onnx(source)


BF16 = pytest.param("BFLOAT16", marks=needs_release("onnx", (1, 19)))


@pytest.mark.parametrize("to", ["FLOAT", "DOUBLE", "FLOAT16", BF16, "INT32", "BOOL", "FLOAT8E4M3FN"])
def test_only_casts_to_wide_floats_leave_a_stack_whole(to):
    source = two(f"Cast ay > c to={getattr(TensorProto, to)}; Squeeze c 1 > s; CastLike s x > z")
    if to in ("INT32", "BOOL", "FLOAT8E4M3FN"):
        assert_apart(source)
    else:
        assert_close(rnnl.from_onnx(source)(X)[0], concatenated(*runtime(two(), {"x": X}))[0])


def test_what_only_looks_like_a_reshape_between_layers():
    assert_apart(two("Reshape ay fixed > z", constants={"fixed": [-1, 3, H]}))  # it mixes the rows unless N is 3
    constants = {"ratio": np.float32(0.01), "training": np.array(True)}
    assert_apart(two("Squeeze ay 1 > s; Dropout s ratio training > z", constants=constants))
    assert_same_y(two("Concat t n H > wide axis=0; Reshape ay wide > z", SIZES), noise(4, 7, C))


@pytest.mark.parametrize(
    ("making", "joined"),
    [
        ("Cast long > p to=6; Cast long > q to=6", True),
        ("Min long 2 > m; Cast m > p to=6; Min long two > k; Identity k > j; Cast j > q to=6", True),
        ("Cast long > p to=6; Cast other > q to=6", False),
        ("Cast long > p to=6; Min long many > k; Cast k > q to=6", False),
        ("Min long 2 > m; Cast m > p to=6; Min long 1 > k; Cast k > q to=6", False),
        ("Split pair > m k; Cast m > p to=6; Cast k > q to=6", False),
    ],
)
def test_a_stack_has_one_tensor_of_lengths(making, joined):
    feeds = {"long": np.int64(LENGTHS), "other": np.int64(LENGTHS), "pair": np.int64([*LENGTHS, *LENGTHS])}
    source = two(before=making, extras=(["p"], ["q"]), inputs=feeds, constants={"two": [2], "many": [1000]})
    if joined:
        assert_same_y(source, lengths=np.minimum(LENGTHS, 2 if "Min" in making else T), **feeds)
    else:
        assert_apart(source)


def test_lengths_that_follow_from_the_shape():
    full = f"{SIZES}; Expand t n > all; Cast all > p to=6"
    assert_same_y(two(before=full, extras=(["p"], [])), noise(4, 7, C))
    assert_apart(two(extras=([], ["q"]), inputs={"q": LENGTHS}))
    with pytest.raises(rnnl.Unimplemented, match="sequence_lens of y is fixed by the graph"):
        rnnl.from_onnx(one(f"{SIZES}; Sub t 1 > fewer; Expand fewer n > all; Cast all > p to=6", ["p"]))


def test_a_node_that_starts_from_the_end_of_any_below_is_another_candidate():
    source = two()
    third, weights = recurrent("GRU", "c", "v", H, extra=["", "ay_h"])
    source.graph.node.extend([*nodes_of("Squeeze by 1 > v"), third])
    source.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    with pytest.raises(rnnl.InvalidArguments, match="candidates 'a' -> 'b', 'c'"):
        rnnl.from_onnx(source)


def test_importing_leaves_the_model_alone_and_runs_no_recurrent_node(monkeypatch):
    from onnx.reference.ops import op_gru

    source = two(before=f"{SIZES}; Expand start dims > h", extras=(["", "h"], ["", "h"]))
    before = onnx.ModelProto.FromString(source.SerializeToString())
    monkeypatch.setattr(op_gru.CommonGRU, "_run", lambda *_, **__: pytest.fail("it ignores lengths and clip"))
    assert_same_y(source)
    assert source == before
