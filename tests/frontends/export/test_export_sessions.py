"""An exported session, in a stock ONNX Runtime whose process cannot import rnnl."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers.exports import linked, needs_a_linker
from helpers.models import graphs
from helpers.models.stacks import noise

import rnnl
from rnnl.frontends.onnx import InferenceSession

pytestmark = needs_a_linker

STOCK = """
import sys
sys.modules["rnnl"] = None
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
for library in sys.argv[2:]:
    options.register_custom_ops_library(library)
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds = dict(np.load("feeds.npz"))
with ThreadPoolExecutor(3) as threads:
    results = list(threads.map(lambda _: session.run(None, feeds)[0], range(12)))
assert all(np.array_equal(result, results[0]) for result in results)
np.save("y.npy", results[0])
"""


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = torch.nn.LSTM(6, 40, 2, bidirectional=True), torch.nn.GRU(80, 24)

    def forward(self, x):
        return self.gru(self.lstm(x)[0].relu())[0]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.onnx.export(
        Net(), torch.zeros(4, 2, 6), "source.onnx", input_names=["x"], dynamic_axes={"x": [0, 1]}, dynamo=False
    )
    np.savez("feeds.npz", x=noise(70, 9, 6))
    return "source.onnx"


def stock(model, *stems):
    libraries = [f"./{linked(stem)}" for stem in stems]
    return subprocess.run([sys.executable, "-c", STOCK, model, *libraries], capture_output=True, text=True, timeout=100)


@pytest.mark.filterwarnings("ignore")
def test_a_stock_runtime_runs_an_export_and_no_other_library_will_do(source, best_isa):
    feeds, session = dict(np.load("feeds.npz")), InferenceSession(source)
    small = session.quantize([feeds])
    assert small.report.int8_share > 0.5
    small.export("my-int8", targets=[best_isa], threads=3)
    command = ["export", source, "whole", "--whole", "--target", best_isa, "--target", "generic"]
    subprocess.run([sys.executable, "-m", "rnnl", *command], check=True)

    for stem, wanted in (("whole", onnxruntime.InferenceSession(source)), ("my-int8", small)):
        done = stock(f"{stem}.onnx", "whole", "my-int8")
        assert done.returncode == 0, done.stderr
        np.testing.assert_allclose(np.load("y.npy"), wanted.run(None, feeds)[0], atol=1e-5)
    assert sum(len(tensor.raw_data) for tensor in onnx.load("whole.onnx").graph.initializer) < 1000
    assert "not a registered function/op" in stock("whole.onnx", "my-int8").stderr


@pytest.mark.filterwarnings("ignore")
def test_an_export_never_replaces_its_source(source):
    with pytest.raises(rnnl.InvalidArguments, match="would replace"):
        InferenceSession(source).export("source")
    done = subprocess.run([sys.executable, "-m", "rnnl", "export", source, "source", "--whole"], capture_output=True)
    assert done.returncode == 1 and b"would replace" in done.stderr
    assert InferenceSession(source).replaced


def test_a_session_without_nodes_says_why(tmp_path):
    session = InferenceSession(graphs.single("GRU", activations=["Sigmoid", "Softsign"]))
    with pytest.raises(rnnl.InvalidArguments, match="Softsign"):
        session.export(tmp_path / "none")
