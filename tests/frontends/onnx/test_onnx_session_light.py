"""A session holds no copy of its model: its memory, files that change under it, and the trials of ``quantize``."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import platform
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import optional
from helpers.models.networks import assert_same_outputs, feed_of, language_model
from helpers.processes import assert_passes_alone, needs_posix, needs_proc, needs_replaced_nodes
from onnx import TensorProto, helper, numpy_helper

import rnnl
from rnnl.frontends.onnx import InferenceSession, opening
from rnnl.hosts.onnxruntime import operator

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]
CPU = ["CPUExecutionProvider"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def measure_memory(module, as_bytes):
    def megabytes(field):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    for path in map(Path, ("small.onnx", "large.onnx")):  # the first loads what any session needs
        start = megabytes("VmRSS:")
        session = importlib.import_module(module).InferenceSession(path.read_bytes() if as_bytes else path)
        session.run(None, feed_of(2, 1))
    assert getattr(session, "replaced", True)
    Path(module).write_text(json.dumps([megabytes("VmRSS:") - start, megabytes("VmHWM:") - start]))


@needs_proc
@pytest.mark.parametrize("kind", ["path", "bytes", "external", "constants", "recurrent"])
def test_a_session_takes_about_the_memory_of_the_stock_one(kind):
    if kind == "external" and onnxruntime.__version__.startswith("1.20."):
        pytest.skip("this ONNX Runtime cannot be told where external data lies")
    model = language_model(10, hidden=600, layers=6) if kind == "recurrent" else language_model(100_000)
    while kind == "constants" and model.graph.initializer:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
    onnx.save(model, "large.onnx", save_as_external_data=kind == "external")
    onnx.save(language_model(10), "small.onnx")
    for path in ("small.onnx", "large.onnx"):
        InferenceSession(path)  # which compiles, and that takes memory of its own
    results = []
    for module in ("onnxruntime", "rnnl.frontends.onnx"):
        assert_passes_alone(measure_memory, module, kind == "bytes")
        results.append(json.loads(Path(module).read_text()))
    (stock_held, stock_peak), (held, peak) = results
    assert held <= 1.25 * stock_held
    assert peak <= 2 * stock_peak


def measure_small_sessions():
    def kilobytes():
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/smaps_rollup").read_text().split("Rss:")[1].split()[0])

    model, sessions = language_model(10, hidden=128), []
    np.ones(30 << 20, np.uint8)  # once it is freed, glibc takes smaller blocks from the heap, as in any real program
    for _ in range(2):  # the first loads what any session needs
        start = kilobytes()
        sessions.append(InferenceSession(model))
        sessions[-1].run(None, feed_of(200, 1))
    assert kilobytes() - start < 2048
    assert_same_outputs(sessions[-1], stock(model), feed_of(900, 1))  # for which the scratchpad grows


@needs_proc
def test_small_weights_and_a_small_scratchpad_hold_no_whole_huge_page():
    assert_passes_alone(measure_small_sessions)


def saved(seed, external, words=2000):
    """Writes the files in place, and returns the one with the large tensors."""
    os.mkdir("draft")
    with contextlib.chdir("draft"):
        onnx.save(language_model(words, seed), "model.onnx", save_as_external_data=external, location="data")
    for name in os.listdir("draft"):
        shutil.copyfile(f"draft/{name}", name)
    shutil.rmtree("draft")
    return "data" if external else "model.onnx"


@needs_posix
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["deleted", "moved", "replaced", "small and overwritten", "another folder"])
def test_a_session_keeps_its_model_when_the_file_is(change, external):
    words = 10 if change.startswith("small") else 2000
    saved(0, external, words)
    session, wanted = InferenceSession("model.onnx"), stock(language_model(words))
    for name in os.listdir():
        if change in ("deleted", "replaced"):
            os.remove(name)
        elif change == "moved":
            os.rename(name, f"old {name}")
    if change == "another folder":
        os.mkdir("other")
        os.chdir("other")
    if change not in ("deleted", "moved"):
        saved(1, external, words)
    session.set_providers(CPU)
    assert session.replaced == ["gru"]
    assert_same_outputs(session, wanted)
    session.save("whole.onnx")
    assert_same_outputs(onnxruntime.InferenceSession("whole.onnx"), wanted)
    got = session.quantize([feed_of()]).run(["y"], feed_of())[0]
    np.testing.assert_allclose(got, wanted.run(["y"], feed_of())[0], atol=0.01)


# Windows lets nobody overwrite a file that ONNX Runtime has mapped.
@pytest.mark.parametrize("external", [False, pytest.param(True, marks=needs_posix)])
@pytest.mark.parametrize("keeps_time", [False, pytest.param(True, marks=needs_posix)])
def test_a_large_file_that_is_overwritten_is_refused_by_name(external, keeps_time):
    name = saved(0, external)
    session, before = InferenceSession("model.onnx"), os.stat(name)
    small = session.quantize([feed_of()])
    saved(1, external)
    if keeps_time:
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    for call in (
        lambda: session.save("whole.onnx"),
        lambda: small.save("whole.onnx"),
        lambda: session.quantize([feed_of()]),
        lambda: session.set_providers(CPU),
        lambda: session._exported("own"),
    ):
        with pytest.raises(rnnl.Error, match=f"{name} has changed since the session was made"):
            call()
    assert not os.path.exists("whole.onnx")
    assert session.run(None, feed_of())


@needs_posix
def test_another_provider_gets_the_same_model_and_claims_no_int8(monkeypatch):
    saved(0, False)
    session = InferenceSession("model.onnx")
    small = session.quantize([feed_of()])
    small.save("model.onnx")
    monkeypatch.setattr(operator, "_operators", [])
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    for each in (session, small):
        each.set_providers(CPU)
    assert_same_outputs(session, stock(language_model(2000)))
    assert_same_outputs(small, onnxruntime.InferenceSession("model.onnx"))
    for each in (session, small, InferenceSession("model.onnx")):
        assert (each.replaced, each.report) == ([], None)


def test_save_gives_the_model_as_it_was_in_any_form_of_tensor():
    model = language_model(2000)
    head = numpy_helper.to_array(model.graph.initializer[1])
    model.graph.initializer[1].CopyFrom(helper.make_tensor("head", TensorProto.FLOAT, head.shape, head.ravel()))
    model.graph.initializer[1].doc_string = "as a list of floats"
    session = InferenceSession(model)
    assert_same_outputs(session, stock(model))
    session.save("whole.onnx")
    assert onnx.load("whole.onnx") == model


def test_a_model_that_is_cut_short_is_onnx_runtimes_own_exception():
    data = language_model(100).SerializeToString()
    for size in (1, 300, len(data) // 2, len(data) - 1):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            InferenceSession(data[:size])


def test_the_options_of_a_model_with_external_data_serve_another():
    for seed in range(2):
        os.mkdir(str(seed))
        onnx.save(language_model(2000, seed), f"{seed}/model.onnx", save_as_external_data=True, location="data")
    given = onnxruntime.SessionOptions()
    for options in (given, InferenceSession("0/model.onnx", given).get_session_options()):
        for kind in (InferenceSession, onnxruntime.InferenceSession):
            assert_same_outputs(kind("1/model.onnx", options), stock(language_model(2000, 1)))


def test_quantize_opens_the_model_twice_however_many_trials_it_makes(monkeypatch):
    session, opened, original = InferenceSession(language_model(50, layers=3)), [], opening.Opening.open
    bound = 0.7 * session.quantize([feed_of()]).report.error
    monkeypatch.setattr(opening.Opening, "open", lambda *arguments: opened.append(original(*arguments)))
    assert 0 < session.quantize([feed_of()], max_error=bound).report.int8_share < 1
    assert len(opened) == 2


def test_the_bound_holds_for_the_outputs_that_it_names():
    model = language_model(50)
    model.graph.node.append(helper.make_node("ArgMax", ["y"], ["best"]))
    model.graph.output.append(helper.make_tensor_value_info("best", TensorProto.INT64, None))
    session, feed = InferenceSession(model), feed_of()
    errors = []
    for name in ("y", "state"):
        small = session.quantize([feed], outputs=[name])
        got, wanted = (each.run([name], feed)[0] for each in (small, stock(model)))
        assert small.report.error == pytest.approx(np.linalg.norm(got - wanted) / np.linalg.norm(wanted), rel=0.005)
        errors.append(small.report.error)
    assert errors[0] != pytest.approx(errors[1], rel=0.01)
    for outputs in ([], "y", ["z"], ["best"], [0], 3):
        with pytest.raises(rnnl.InvalidArguments, match=r"outputs: .*\['y', 'state'\]"):
            session.quantize([feed], outputs=outputs)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_outputs_have_the_sizes_that_onnx_runtime_learns_by_folding_constants(level):
    path = optional.package_file("silero-vad", "silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    ours, theirs = InferenceSession(path, options), onnxruntime.InferenceSession(path, options)
    assert ours.replaced
    assert list(map(str, ours.get_outputs())) == list(map(str, theirs.get_outputs()))


@pytest.mark.parametrize("quantized", [False, True])
def test_a_session_that_is_pointed_at_another_model_runs_that(quantized):
    session = InferenceSession(language_model(50))
    session = session.quantize([feed_of()]) if quantized else session
    session.set_providers(CPU)
    session.__init__(language_model(50, 1))
    assert_same_outputs(session, stock(language_model(50, 1)))
    session._model_bytes = language_model(50, 2).SerializeToString()
    session.set_providers(CPU)
    assert_same_outputs(session, stock(language_model(50, 2)))


def test_a_model_may_be_optimized_in_place():
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = saved(0, False)
    for kind in (InferenceSession, onnxruntime.InferenceSession):
        assert_same_outputs(kind("model.onnx", options), stock(language_model(2000)))
