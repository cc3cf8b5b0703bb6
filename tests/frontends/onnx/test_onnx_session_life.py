"""InferenceSession with ONNX Runtime's options and ways to run, in int8, in files, and on the command line."""

import gc
import os
import platform
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import optional
from helpers.models.graphs import C, H, N, X, graph, recurrent, runtime, single
from helpers.models.stacks import assert_close, assert_same_bits, distance, noise
from helpers.paths import DATA
from helpers.processes import needs_posix, needs_replaced_nodes
from onnx import TensorProto, helper, numpy_helper

import rnnl
from rnnl.__main__ import main
from rnnl.frontends.onnx import InferenceSession
from rnnl.hosts.onnxruntime import operator

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]
FEED = {"x": X}


def options(**settings):
    result = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(result, name, value)
    return result


def network(hidden=48):
    """Two layers as PyTorch exports them, and a head."""
    first, a = recurrent("LSTM", "a", hidden=hidden, direction="bidirectional")
    second, b = recurrent("GRU", "b", "joined", 2 * hidden, hidden, linear_before_reset=1)
    nodes = [
        first,
        helper.make_node("Transpose", ["ay"], ["turned"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", ["turned", "shape"], ["joined"]),
        second,
        helper.make_node("MatMul", ["by", "head"], ["scores"]),
    ]
    weights = {name: array / 4 for name, array in (a | b).items() if name != "bp"}
    model = graph(nodes, FEED, ["scores", "by_h"], weights | {"shape": [0, 0, -1], "head": noise(hidden, 3)})
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["time", "batch", C]))
    return model


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_concurrent_runs_of_any_sizes(threads):
    model = network()
    session = InferenceSession(model, options(intra_op_num_threads=threads))
    feeds = [{"x": noise(*size, C, seed=seed)} for seed, size in enumerate([(90, 1), (1, 2), (20, 40), (3, 600)])]
    alone = [session.run(None, feed) for feed in feeds]
    assert_close(alone, [runtime(model, feed) for feed in feeds], 1e-4)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda feed: session.run(None, feed), feeds * 10)), alone * 10, 1e-6)


def test_it_runs_without_python_on_onnx_runtimes_threads_and_after_a_fork(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    script = """
import os, sys, threading, numpy as np, onnxruntime
from rnnl.frontends.onnx import InferenceSession
feed, calls = {"x": np.ones((200, 8, 4), "f")}, []
def called(session):
    session.run(None, feed)
    calls.clear()
    sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code)))
    session.run(None, feed)
    sys.setprofile(None)
    return list(calls)
session = InferenceSession("model.onnx")
assert session.replaced and called(session) == called(onnxruntime.InferenceSession("model.onnx"))
want = session.run(None, feed)[0]
if hasattr(os, "fork") and not os.fork():
    same = all(np.array_equal(it.run(None, feed)[0], want) for it in (session, InferenceSession("model.onnx")))
    os._exit(not same or threading.active_count() > 1)
assert not hasattr(os, "fork") or os.wait()[1] == 0
assert threading.active_count() == 1
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def test_options_bind_rnnl_and_serve_other_sessions():
    shared, data = options(intra_op_num_threads=1), single().SerializeToString()
    shared.add_session_config_entry("session.intra_op.allow_spinning", "0")
    first = InferenceSession(data, shared)
    assert first._replacements[0].problem.plan.choices.machine.threads == 1
    others = [kind(data, shared) for kind in (InferenceSession, onnxruntime.InferenceSession)]
    others.append(InferenceSession(path_or_bytes=data, sess_options=first.get_session_options()))
    assert others[0].replaced == others[2].replaced == ["y"]
    del first, shared
    gc.collect()
    for session in others:
        assert_close(session.run(None, FEED), runtime(single(), FEED))


def test_an_initializer_from_the_options_counts():
    model, shared = single(), options()
    other = -numpy_helper.to_array(model.graph.initializer[1])
    value = onnxruntime.OrtValue.ortvalue_from_numpy(other)
    shared.add_initializer("r", value)
    session = InferenceSession(model, shared)
    assert session.replaced == ["y"]
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(other, "r"))
    assert_close(session.run(None, FEED), runtime(model, FEED))


def test_an_optimized_file_opens_anywhere(tmp_path):
    path = str(tmp_path / "optimized.onnx")
    assert InferenceSession(network(), options(optimized_model_filepath=path)).replaced == ["a", "b"]
    assert_close(onnxruntime.InferenceSession(path).run(None, FEED), runtime(network(), FEED))


def test_a_binding_whose_state_is_updated_in_place_and_a_run_in_the_background():
    node, weights = recurrent("GRU", extra=["", "h"])
    feeds = {"x": X, "h": noise(1, N, H)}
    model = graph([node], feeds, ["y_h"], weights)
    session, done, results = InferenceSession(model, options(intra_op_num_threads=2)), threading.Event(), []
    binding, state = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(feeds["h"].copy())
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_input("h", state)
    binding.bind_ortvalue_output("y_h", state)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_close(state.numpy(), runtime(model, feeds | {"x": np.concatenate([X, X])})[0])
    session.run_async(None, feeds, lambda outputs, *_: (results.extend(it.copy() for it in outputs), done.set()), None)
    assert done.wait(60)
    assert_close(results, runtime(model, feeds))


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_providers(monkeypatch):
    cpu, cuda = "CPUExecutionProvider", "CUDAExecutionProvider"
    session = InferenceSession(
        single(), providers=[it for it in onnxruntime.get_available_providers() if "CUDA" not in it]
    )
    assert session.replaced == ["y"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, cpu])
    for providers, replaced in (([(cuda, {}), cpu], []), ([cpu], ["y"])):
        session.set_providers(providers)
        assert session.replaced == replaced
        assert_close(session.run(None, FEED), runtime(single(), FEED))


@needs_posix
def test_external_data_behind_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(network(), blobs / "model", save_as_external_data=True, location="data", size_threshold=100)
    (tmp_path / "view").mkdir()
    for name in ("model", "data"):
        (tmp_path / "view" / name).symlink_to(blobs / name)
    for folder in ("blobs", "view"):
        session = InferenceSession(tmp_path / folder / "model")
        assert session.replaced == ["a", "b"]
        assert_close(session.run(None, FEED), runtime(network(), FEED))
    session.save(tmp_path / "whole.onnx")
    os.truncate(blobs / "data", 100)
    assert_same_bits(InferenceSession(tmp_path / "whole.onnx").run(None, FEED), session.run(None, FEED))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        InferenceSession(blobs / "model")


def test_another_system_gets_the_stock_session_and_an_old_runtime_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(operator, "_operators", [])
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    session = InferenceSession(single())
    assert session.replaced == []
    assert "this is Darwin" in capsys.readouterr().err
    assert_close(session.run(None, FEED), runtime(single(), FEED))
    monkeypatch.setattr(onnxruntime, "__version__", "1.16.3")
    with pytest.raises(rnnl.Unimplemented, match=r"1\.20 or a later 1\.x, not 1\.16\.3"):
        InferenceSession(single())


def test_a_closed_session_leaves_no_node():
    gc.collect()
    before = set(operator.nodes)
    session = InferenceSession(network())
    session.run(None, {"x": noise(2, 900, C)})
    assert len(set(operator.nodes) - before) == 2
    del session
    gc.collect()
    assert set(operator.nodes) <= before


def test_quantize_save_and_open_again(tmp_path):
    model, feeds = network(), [{"x": noise(30, 2, C, seed=seed)} for seed in range(2)]
    session, wanted = InferenceSession(model), [runtime(model, feed) for feed in feeds]
    small = session.quantize(feeds)
    assert (session.report, small.replaced, small.report.int8_share) == (None, ["a", "b"], 1)
    tighter = session.quantize(iter(feeds), max_error=0.8 * small.report.error)
    assert 0 < tighter.report.int8_share < 1
    for each in (tighter, small):
        got = [each.run(None, feed) for feed in feeds]
        assert distance(got, wanted) == pytest.approx(each.report.error, rel=0.01)
        assert 1e-4 < each.report.error <= each.report.max_error
        each.save(tmp_path / "int8.onnx")
        again = InferenceSession(tmp_path / "int8.onnx")
        assert again.report == each.report
        assert [it.layer.precision for it in again._replacements] == [it.precision for it in each.report.layers]
        assert_same_bits(again.run(None, feeds[0]), got[0])
    assert (tmp_path / "int8.onnx").stat().st_size < 0.4 * model.ByteSize()
    assert 1e-4 < distance(onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, feeds[0]), wanted[0]) < 0.05
    with pytest.warns(UserWarning, match="no product can be int8"):
        assert session.quantize(feeds, max_error=0).report.int8_share == 0
    for subject, given, message in (
        (small, feeds, "int8 already"),
        (session, [], "at least one"),
        (session, feeds[0], "a single one goes in a list"),
        (session, [X], r"feeds\[0\]"),
        (session, [{"x": X * np.nan}], "NaN"),
        (InferenceSession(single("RNN", activations=["Softsign"])), feeds, "Softsign"),
    ):
        with pytest.raises(rnnl.InvalidArguments, match=message):
            subject.quantize(given)


def test_a_stored_int8_file_of_version_1():
    session = InferenceSession(str(DATA / "models/v1_int8.onnx"))
    assert [set(it.layer.precision.values()) for it in session._replacements] == [{"int8"}] * 2
    assert distance(session.run(None, FEED), runtime(network(8), FEED)) == pytest.approx(session.report.error, rel=0.2)


def test_a_branch_that_no_feed_takes_stays_in_float():
    session = InferenceSession(optional.package_file("silero-vad", "silero_vad/data/silero_vad.onnx"))
    wide = {"input": noise(2, 576) / 9, "state": noise(2, 2, 128) / 4, "sr": np.array(16000)}
    narrow = wide | {"input": wide["input"][:, :288], "sr": np.array(8000)}
    small = session.quantize([wide])
    assert (len(small.report.layers), small.replaced) == (1, session.replaced)
    assert 1e-4 < distance(small.run(None, wide), session.run(None, wide)) < 0.05
    assert_same_bits(small.run(None, narrow), session.run(None, narrow))


def test_bench(tmp_path, monkeypatch, capsys):
    def bench(line):
        monkeypatch.setattr(sys, "argv", ["rnnl", "bench", "model.onnx", "--seconds", "0", *line.split()])
        return main(), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    np.save("x.npy", X)
    lines = {
        "": (100, 1, C),
        "--input x=x.npy": X.shape,
        "--input x=9x2x4 --threads 1": (9, 2, C),
        "--dim batch=7": (100, 7, C),
    }
    for line, shape in lines.items():
        status, text = bench(line)
        assert status == 0
        assert f"inputs: x {shape}\non rnnl: a, b\n" in text
        assert re.search(r"share: [1-9]\d*%.*\noutputs: agree.*\nonnxruntime: .*\nwith rnnl: .*\nspeed: ", text)
    assert "input: (3, 1, 4)" in bench("--steps 3")[1]
    for line, message in {
        "--input z=1": "a name among ['x']",
        "--dim time=many": "whole numbers",
        "--input x=9x2x5": "does not run on the inputs x (9, 2, 5)",
        "--input x=absent.npy": "No such file",
        "--input x=x.npy --steps 3": "for a whole ONNX model",
    }.items():
        status, text = bench(line)
        assert (status, message in text, len(text.splitlines())) == (1, True, 1)
