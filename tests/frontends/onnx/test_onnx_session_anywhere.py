"""The session on each system that has one. It imports no PyTorch, so it runs under Wine too."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers.models.networks import assert_same_outputs, feed_of, language_model
from helpers.processes import assert_passes_alone, assert_succeeds, needs_proc, needs_replaced_nodes, started

from rnnl.frontends.onnx import InferenceSession

pytestmark = [needs_replaced_nodes, pytest.mark.filterwarnings("error:the whole model stays")]


@pytest.mark.parametrize("external", [False, True])
def test_a_session_runs_on_threads_and_in_int8(tmp_path, external):
    onnx.save(language_model(2000), path := str(tmp_path / "model.onnx"), save_as_external_data=external)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session, stock = InferenceSession(path, options), onnxruntime.InferenceSession(path)
    assert session.replaced == ["gru"]
    feeds = [feed_of(1, 1), feed_of(60, 16)] * 2
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda feed: assert_same_outputs(session, stock, feed), feeds))
    small = session.quantize(feeds[:2])
    assert small.report.int8_share == 1
    small.save(tmp_path / "int8.onnx")
    assert_same_outputs(InferenceSession(tmp_path / "int8.onnx"), small, feeds[1])


def test_a_bad_input_is_an_exception():
    model = language_model(10)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # under Wine, ONNX Runtime crashes as it logs any node's error
    with pytest.raises(Exception, match="X of gru: expected shape"):
        InferenceSession(model, options).run(None, {"x": np.zeros(3, np.int64)})


def open_a_session(folder):
    tempfile.tempdir = folder
    assert InferenceSession(language_model(10)).replaced == ["gru"]


def test_processes_leave_no_temporary_files(tmp_path):
    with started(open_a_session, str(tmp_path)) as first, started(open_a_session, str(tmp_path)) as second:
        assert_succeeds(first)
        assert_succeeds(second)
    assert not list(tmp_path.iterdir())


def run_without_a_folder(folder):
    tempfile.tempdir = str(Path(folder, "absent"))
    for name in ("int8.onnx", "external.onnx"):
        session = InferenceSession(Path(folder, name), onnxruntime.SessionOptions())
        assert (session.replaced, session.report.int8_share) == (["gru"], 1)


@needs_proc
def test_a_session_needs_no_writable_folder(tmp_path):
    InferenceSession(language_model(2000)).quantize([feed_of()]).save(tmp_path / "int8.onnx")
    onnx.save(onnx.load(tmp_path / "int8.onnx"), tmp_path / "external.onnx", save_as_external_data=True)
    assert_passes_alone(run_without_a_folder, str(tmp_path))
