"""InferenceSession and from_onnx on stale shapes, old opsets, and weights that are shared or come from the options."""

import gc
import os
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers.models.graphs import C, H, N, T, X, concatenated, graph, recurrent, runtime, single
from helpers.models.stacks import assert_close, assert_same_bits, distance, noise
from helpers.processes import needs_proc, needs_replaced_nodes
from onnx import TensorProto, helper, numpy_helper

import rnnl
from rnnl.frontends.importers.onnx import versions as onnx_versions
from rnnl.frontends.onnx import InferenceSession

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]
FEED = {"x": X}
FOLDER = "session.model_external_initializers_file_folder_path"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def declared(name, dims, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, dims)


def agreeing(source, options=None, replaced=("y",), feed=FEED):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    stock, ours = onnxruntime.InferenceSession(source, options), InferenceSession(source, options)
    assert ours.replaced == list(replaced)
    assert_close(ours.run(None, feed), stock.run(None, feed))
    return ours, stock


def measuring(source, outputs):
    """A GRU between two other nodes, and the shape of one of their results."""
    node, weights = recurrent("GRU", x="before")
    nodes = [
        helper.make_node("Relu", ["x"], ["before"]),
        node,
        helper.make_node("Neg", ["y"], ["after"]),
        helper.make_node("Shape", [source], ["shape"]),
        helper.make_node("Cast", ["shape"], ["sizes"], to=TensorProto.FLOAT),
    ]
    model = graph(nodes, FEED, ["sizes", *outputs], weights)
    model.graph.input[0].CopyFrom(declared("x", X.shape))
    return model


@pytest.mark.parametrize("dims", [(T * N, 1, 1, H), (T, 1, N, H + 1), (T, N, H)], ids=str)
@pytest.mark.parametrize("name", ["y", "after"])
@pytest.mark.parametrize("as_output", [False, True])
def test_declared_shapes_that_are_out_of_date(name, dims, as_output):
    model = measuring(name, ["after", "y"] if as_output else ["y_h"])
    entry = model.graph.output[1 + (name == "y")] if as_output else model.graph.value_info.add()
    entry.CopyFrom(declared(name, dims))
    ours, _ = agreeing(model)
    assert list(ours.run(["sizes"], FEED)[0]) == [T, 1, N, H]


def test_a_stale_shape_of_the_nodes_input():
    model = measuring("y", [])
    model.graph.value_info.append(declared("before", (T * N, 1, C)))
    agreeing(model)


@pytest.mark.parametrize("dims", [(T, 1, N, H), ("time", 1, "rows", H), (9, 1, N, H)], ids=str)
def test_the_shapes_of_outputs_are_onnx_runtimes(dims):
    model = measuring("before", ["y_h", "after"])
    model.graph.output[2].CopyFrom(declared("after", dims))
    ours, stock = agreeing(model)
    assert [output.shape for output in ours.get_outputs()] == [output.shape for output in stock.get_outputs()]


def test_a_scan_keeps_the_shapes_that_it_needs():
    node, weights = recurrent("GRU", x="piece")
    inner = [node, helper.make_node("Tanh", ["y_h"], ["state"]), helper.make_node("Neg", ["state"], ["opposite"])]
    outputs = [declared(name, (1, N, H)) for name in ("state", "opposite")]
    body = helper.make_graph(inner, "body", [declared("piece", X.shape)], outputs)
    scan = helper.make_node("Scan", ["x"], ["states", "opposites"], body=body, num_scan_inputs=1)
    feed = {"x": noise(2, T, N, C)}
    agreeing(graph([scan], feed, scan.output, weights), feed=feed)


def test_from_onnx_does_not_take_a_stale_size_for_the_only_one():
    """With one row, a Reshape between two layers would pass for the Transpose that is missing."""
    first, below = recurrent("GRU", "a", direction="bidirectional")
    second, above = recurrent("GRU", "b", "joined", 2 * H)
    nodes = [first, helper.make_node("Reshape", ["ay", "shape"], ["joined"]), second]
    model = graph(nodes, FEED, ["by"], below | above | {"shape": [0, -1, 2 * H]})
    model.graph.input[0].CopyFrom(declared("x", ("time", "rows", C)))
    model.graph.value_info.append(declared("ay", (T, 2, 1, H)))
    with pytest.raises(rnnl.InvalidArguments, match="candidates 'a', 'b'"):
        rnnl.from_onnx(model)


def test_from_onnx_joins_layers_of_a_fixed_size_behind_an_operator_that_onnx_does_not_know():
    first, below = recurrent("GRU", "a", "before")
    second, above = recurrent("GRU", "b", "joined", H)
    nodes = [helper.make_node("Gelu", ["x"], ["before"], domain="com.microsoft"), first]
    nodes += [helper.make_node("Reshape", ["ay", "shape"], ["joined"]), second]
    model = graph(nodes, FEED, ["by", "before"], below | above | {"shape": [T, N, H]})
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.value_info.append(declared("ay", (T, 1, N, H)))
    wanted, before = runtime(model, FEED)
    assert_close(rnnl.from_onnx(model)(before)[0], wanted[:, 0])


def computing(op, opset, **attributes):
    node, weights = recurrent("GRU", direction="bidirectional")
    weights["v"] = weights.pop("w")
    return graph([helper.make_node(op, ["v"], ["w"], **attributes), node], FEED, node.output, weights, opset)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "attributes"), [(7, {}), (11, {"axis": 0}), (12, {"axis": -2}), (13, {})], ids=str)
def test_weights_from_operators_whose_meaning_has_changed(op, opset, attributes):
    model = computing(op, opset, **attributes)
    agreeing(model)
    try:
        imported = rnnl.from_onnx(model)
    except rnnl.Unimplemented as error:
        if op == "Hardmax" and tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
            pytest.skip(str(error))
        raise
    assert_close(imported(X), concatenated(*runtime(model, FEED)))


def test_an_old_operator_that_onnxs_converter_overlooks_is_refused(monkeypatch):
    monkeypatch.setattr(onnx_versions, "_converted", lambda model, opset: onnx.ModelProto.FromString(model))
    with pytest.raises(rnnl.Unimplemented, match="misreads the Hardmax of opset 11"):
        rnnl.from_onnx(computing("Hardmax", 11))
    model = computing("Hardmax", 11, axis=-1)
    assert_close(rnnl.from_onnx(model)(X), concatenated(*runtime(model, FEED)))


@pytest.mark.parametrize("opset", [11, 17])
def test_weights_that_pass_through_a_sequence(opset):
    model = computing("SplitToSequence", opset, axis=1)
    model.graph.node[0].output[0] = "parts"
    model.graph.node.insert(1, helper.make_node("ConcatFromSequence", ["parts"], ["w"], axis=1))
    agreeing(model)
    assert_close(rnnl.from_onnx(model)(X), concatenated(*runtime(model, FEED)))


def with_head():
    node, weights = recurrent("GRU")
    del weights["p"]
    nodes = [node, helper.make_node("MatMul", ["y", "head"], ["scores"])]
    return graph(nodes, FEED, ["scores"], weights | {"head": noise(H, 2)})


def saved(model, folder):
    os.mkdir(folder)
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, size_threshold=0, location="data")
    return f"{folder}/model.onnx"


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.parametrize("way", ["files in memory", "external initializers", "initializers", "folder"])
def test_weights_that_the_options_supply(way, as_bytes):
    if int(onnxruntime.__version__.split(".")[1]) < 24:
        pytest.skip("older releases of ONNX Runtime lack some of these ways")
    path, options = saved(with_head(), "original"), onnxruntime.SessionOptions()
    others = {tensor.name: -numpy_helper.to_array(tensor) for tensor in with_head().graph.initializer}
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(others[name]) for name in ("r", "head")]
    data = -np.fromfile("original/data", np.float32)
    if way == "files in memory":
        if not hasattr(options, "add_external_initializers_from_files_in_memory"):
            pytest.skip("this ONNX Runtime takes no files in memory")
        options.add_external_initializers_from_files_in_memory(["./data"], [data.view(np.uint8)], [data.nbytes])
    elif way == "folder":
        os.mkdir("other")
        data.tofile("other/data")
        options.add_session_config_entry(FOLDER, "other")
    else:
        options.add_session_config_entry(FOLDER, "original")
        if way == "initializers":
            for name, value in zip(("r", "head"), values):
                options.add_initializer(name, value)
        else:
            options.add_external_initializers(["r", "head"], values)
    with open(path, "rb") as file:
        ours, stock = agreeing(file.read() if as_bytes else path, options)
    wanted = stock.run(None, FEED)
    ours.save("whole.onnx")
    assert_close(onnxruntime.InferenceSession("whole.onnx").run(None, FEED), wanted)
    small = ours.quantize([FEED])
    small.save("int8.onnx")
    assert small.report.int8_share == 1
    assert distance(small.run(None, FEED), wanted) < 0.05
    assert_close(InferenceSession("int8.onnx").run(None, FEED), small.run(None, FEED))


def test_an_external_initializer_from_the_options_needs_no_file():
    path, options = saved(with_head(), "original"), onnxruntime.SessionOptions()
    tensors = with_head().graph.initializer
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(numpy_helper.to_array(tensor) / 2) for tensor in tensors]
    options.add_external_initializers([tensor.name for tensor in tensors], values)
    os.remove("original/data")
    agreeing(path, options)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize(("factor", "replaced"), [(1, ["y"]), (2, [])])
def test_weights_computed_from_an_initializer_of_the_options(level, factor, replaced):
    model, options = computing("Neg", 17), onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(factor * numpy_helper.to_array(model.graph.initializer[-1]))
    options.add_initializer("v", value)
    agreeing(model, options, replaced)


def test_asking_the_options_leaves_no_profile():
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    profile = InferenceSession(saved(with_head(), "original"), options).end_profiling()
    assert options.enable_profiling
    assert set(os.listdir()) == {"original", profile}


def towers(branches=False):
    """One LSTM on three inputs. The last takes its W through an Identity, as PyTorch writes equal tensors."""
    weights = {"w": noise(1, 256, 48) / 8, "r": noise(1, 256, 64) / 8}
    feed = {name: noise(T, N, 48, seed=seed) for seed, name in enumerate("abc")}
    nodes = [
        helper.make_node("LSTM", [name, matrix, "r"], ["", f"{name}_h"], hidden_size=64)
        for name, matrix in zip(feed, ("w", "w", "same"))
    ]
    outputs = [f"{name}_h" for name in feed]
    if branches:
        for position in range(2):
            then = helper.make_graph([nodes[position]], "then", [], [declared(outputs[position], None)])
            other = helper.make_graph([helper.make_node("Neg", ["a"], ["no"])], "else", [], [declared("no", None)])
            outputs[position] += "_chosen"
            nodes[position] = helper.make_node(
                "If", ["is_on"], [outputs[position]], then_branch=then, else_branch=other
            )
        feed["is_on"] = np.array([True])
    return graph([helper.make_node("Identity", ["w"], ["same"]), *nodes], feed, outputs, weights), feed


@pytest.mark.parametrize("branches", [False, True])
def test_shared_weights_stay_shared(branches):
    model, feed = towers(branches)
    small = InferenceSession(model).quantize([feed])
    small.save("int8.onnx")
    assert os.path.getsize("int8.onnx") < 0.3 * model.ByteSize()
    again = InferenceSession("int8.onnx")
    assert_same_bits(again.run(None, feed), small.run(None, feed))
    assert distance(onnxruntime.InferenceSession("int8.onnx").run(None, feed), runtime(model, feed)) < 0.05
    for session in (again, InferenceSession(model)):
        assert len(session.replaced) == 3
        assert len({replacement.problem.weights["weights_iter"] for replacement in session._replacements}) == 1


def test_nodes_that_share_weights_get_one_precision():
    model, feed = towers()
    session = InferenceSession(model)
    small = session.quantize([feed], max_error=0.9 * session.quantize([feed]).report.error)
    assert [row.precision for row in small.report.layers] == [{"weights_layer": "f32", "weights_iter": "int8"}] * 3
    assert len(small._model_bytes) < 0.7 * model.ByteSize()


def test_the_attributes_that_libraries_read(tmp_path):
    onnx.save(single(), "model.onnx")
    for source in ("model.onnx", tmp_path / "model.onnx", single().SerializeToString()):
        for options in (None, onnxruntime.SessionOptions()):
            sessions = agreeing(source, options)
            for _ in range(2):
                for name in ("_model_path", "_model_bytes", "_sess_options_initial", "_providers"):
                    assert getattr(sessions[0], name) == getattr(sessions[1], name)
                for session in sessions:
                    session.set_providers(["CPUExecutionProvider"])
    small = sessions[0].quantize([FEED])
    assert distance(onnxruntime.InferenceSession(small._model_bytes).run(None, FEED), small.run(None, FEED)) < 0.05


@needs_proc
def test_asking_the_options_leaves_no_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    InferenceSession(single(), options)
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    session = InferenceSession(single(), options)
    assert session.replaced
    assert len(set(os.listdir("/proc/self/task")) - before) == 3


def test_quantize_sees_drift_along_a_stream():
    """The state turns slowly and is never forgotten, so the errors of single steps add up."""
    node, weights = recurrent("RNN", extra=["", "h"])
    turn = np.linalg.qr(noise(H, H))[0].astype(np.float32)
    weights |= {"w": weights["w"] / 1000, "r": turn[None], "b": weights["b"] * 0}
    feeds = [{"x": noise(1, N, C), "h": noise(1, N, H) / 100}]
    session = InferenceSession(graph([node], feeds[0], ["y_h"], weights))
    for seed in range(300):
        feeds.append({"x": noise(1, N, C, seed=seed), "h": session.run(None, feeds[-1])[0]})
    with pytest.warns(UserWarning, match="drifts"):
        session.quantize(feeds, max_error=0.02)
    with warnings.catch_warnings(action="error"):
        session.quantize(feeds[::2], max_error=0.02)
