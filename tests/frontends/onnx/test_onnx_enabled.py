"""The sessions that other people's code makes under ``rnnl.enable("onnxruntime")``."""

import inspect
import pickle
import platform
import sys
import warnings
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime
import pytest
from helpers.models.networks import assert_same_outputs, feed_of, language_model
from helpers.processes import assert_passes_alone, needs_proc, needs_replaced_nodes
from onnx import helper
from onnxruntime import InferenceSession as ImportedEarlier

import rnnl
from rnnl.frontends.onnx import InferenceSession

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MODEL = language_model(50).SerializeToString()


class Picklable(onnxruntime.InferenceSession):
    """As libraries write one. It has names that rnnl's session has too."""

    def __init__(self, model):
        self.report = "mine"
        super().__init__(model, providers=["CPUExecutionProvider"])

    def __reduce__(self):
        return type(self), (self._model_bytes,)


def calls():
    return Counter({(row.what, row.reason): row.calls for row in rnnl.usage() if row.framework == "onnxruntime"})


@needs_replaced_nodes
def test_sessions_are_rnnls_meanwhile_and_the_class_is_as_it_was():
    before, described = ImportedEarlier(MODEL), (inspect.signature(ImportedEarlier), ImportedEarlier.__doc__)
    with rnnl.enable("onnxruntime"):
        sessions = [ImportedEarlier(MODEL), onnxruntime.InferenceSession(path_or_bytes=MODEL), InferenceSession(MODEL)]
        assert isinstance(before, onnxruntime.InferenceSession)
        assert (inspect.signature(ImportedEarlier), ImportedEarlier.__doc__) == described
        assert pickle.loads(pickle.dumps(onnxruntime.InferenceSession)) is ImportedEarlier
        assert sessions[0].quantize([feed_of()]).report.int8_share == 1
    for session in sessions:
        session.set_providers(["CPUExecutionProvider"])
        assert (type(session), session.replaced) == (InferenceSession, ["gru"])
        assert_same_outputs(session, before)
    assert type(ImportedEarlier(MODEL)) is ImportedEarlier


@needs_replaced_nodes
def test_a_subclass_keeps_its_class_and_its_names():
    stock = Picklable(MODEL)
    with rnnl.enable("onnxruntime"):
        session = Picklable(MODEL)
        session.set_providers(["CPUExecutionProvider"])
        data = pickle.dumps(session)
    assert (type(session), session.replaced, session.report) == (Picklable, ["gru"], "mine")
    assert data == pickle.dumps(stock)
    assert_same_outputs(session, stock)
    session.set_providers(["CPUExecutionProvider"])
    assert session.replaced == []
    assert_same_outputs(session, stock)


@needs_replaced_nodes
def test_usage_has_each_node_and_none_of_rnnls_own_sessions():
    model = language_model(50, layers=2)
    model.graph.node[3].attribute.append(helper.make_attribute("activations", ["Sigmoid", "Softsign"]))
    model.graph.initializer[2].name = "opposite"
    model.graph.node.insert(0, helper.make_node("Neg", ["opposite"], ["gruw"]))
    before = calls()
    with rnnl.enable("onnxruntime"):
        onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()
    (replaced, once), ((what, reason), again) = (calls() - before).items()
    assert (replaced, what, once, again) == (("GRU 64 -> 40", None), "node gru_", 1, 1)
    assert "Softsign" in reason


@pytest.mark.parametrize("external", [False, True])
@needs_replaced_nodes
def test_an_optimized_model_is_onnx_runtimes_own(tmp_path, external):
    onnx.save(language_model(50), tmp_path / "model.onnx", save_as_external_data=external)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    with rnnl.enable("onnxruntime"):
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert session.replaced == ["gru"]
    assert_same_outputs(session, onnxruntime.InferenceSession(tmp_path / "optimized.onnx"))


@needs_replaced_nodes
def test_set_providers_reads_the_file_again_as_it_did(tmp_path):
    onnx.save(language_model(2000), path := tmp_path / "model.onnx")
    with rnnl.enable("onnxruntime"):
        session = onnxruntime.InferenceSession(path)
    onnx.save(language_model(2000, 1), path)
    session.set_providers(["CPUExecutionProvider"])
    assert session.replaced == ["gru"]
    assert_same_outputs(session, ImportedEarlier(path))


@needs_proc
def test_a_session_with_no_node_on_rnnl_keeps_no_file_open(tmp_path):
    model = language_model(2000)
    model.graph.node[1].attribute.append(helper.make_attribute("activations", ["Sigmoid", "Softsign"]))
    onnx.save(model, path := tmp_path / "model.onnx")
    with rnnl.enable("onnxruntime"):
        session = onnxruntime.InferenceSession(path)
    assert path not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]
    session.save(tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == model


def test_on_macos_a_session_runs_stock_and_says_why():
    assert_passes_alone(open_on_macos)


def open_on_macos():
    platform.system = lambda: "Darwin"
    warnings.simplefilter("error", RuntimeWarning)
    with rnnl.enable("onnxruntime"):
        session = ImportedEarlier(MODEL)
    assert session.replaced == []
    assert_same_outputs(session, ImportedEarlier(MODEL))
    ((_, reason),) = calls()
    assert "this is Darwin" in reason
    with pytest.raises(rnnl.InvalidArguments, match="this is Darwin"):
        session.quantize([feed_of()])


def test_a_bad_model_is_onnx_runtimes_own_exception(tmp_path):
    for source in (b"\xff" * 20, tmp_path / "absent.onnx", language_model(10)):
        with pytest.raises(Exception) as wanted:
            ImportedEarlier(source)
        with rnnl.enable("onnxruntime"), pytest.raises(wanted.type):
            ImportedEarlier(source)


def enable_in_vain(lack):
    for name in [name for name in sys.modules if name.startswith("rnnl.frontends.onnx")]:
        del sys.modules[name]
    if lack == "onnx":
        sys.modules["onnx"] = None
    else:
        onnxruntime.__version__ = "1.16.3"
    with warnings.catch_warnings(record=True) as caught:
        rnnl.enable("onnxruntime")
        sessions = [ImportedEarlier(MODEL) for _ in range(2)]
    (warning,) = caught
    assert "rnnl leaves onnxruntime as it is" in str(warning.message) and lack in str(warning.message)
    assert {type(session) for session in sessions} == {ImportedEarlier}


@pytest.mark.parametrize("lack", ["onnx", "1.20"])
def test_without_what_it_needs_there_is_one_warning(lack):
    assert_passes_alone(enable_in_vain, lack)
