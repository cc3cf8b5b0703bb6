"""An exported session, in a stock ONNX Runtime whose process cannot import rnnl."""

import ctypes
import subprocess
import sys
from pathlib import Path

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


RELOADING = """
import ctypes, threading, numpy as np, onnxruntime
def opened():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library("./whole.so")
    return onnxruntime.InferenceSession("whole.onnx", options)
class Heap(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]
heap = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))
feeds, used = dict(np.load("feeds.npz")), []
for _ in range(12):
    wanted = opened().run(None, feeds)[0]
    used.append(heap().words[4] + heap().words[7])  # the bytes in use, mapped and not
print((used[-1] - used[1]) // 10)

lasting, closing = opened(), threading.Thread(target=lambda: [opened() and None for _ in range(20)])
closing.start()
while closing.is_alive():
    assert np.array_equal(lasting.run(None, feeds)[0], wanted)
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_a_closed_session_gives_its_memory_back_and_others_run_on(source, best_isa):
    InferenceSession(source).export("whole", targets=[best_isa], threads=1)
    linked("whole")
    assert int(subprocess.check_output([sys.executable, "-c", RELOADING], timeout=100)) < 20_000


@pytest.mark.filterwarnings("ignore")
def test_an_export_never_replaces_its_source(source):
    with pytest.raises(rnnl.InvalidArguments, match="would replace"):
        InferenceSession(source).export("source")
    done = subprocess.run([sys.executable, "-m", "rnnl", "export", source, "source", "--whole"], capture_output=True)
    assert done.returncode == 1 and b"would replace" in done.stderr
    assert InferenceSession(source).replaced


@pytest.mark.filterwarnings("ignore")
def test_an_export_replaces_no_model_but_an_earlier_export(source, best_isa):
    original = Path(source).read_bytes()
    for session in (InferenceSession(original), InferenceSession(source).quantize([dict(np.load("feeds.npz"))])):
        with pytest.raises(rnnl.InvalidArguments, match="would replace"):
            session.export("source")
        session.export("again", targets=[best_isa])
    assert Path(source).read_bytes() == original


def test_a_session_without_nodes_says_why(tmp_path):
    session = InferenceSession(graphs.single("GRU", activations=["Sigmoid", "Softsign"]))
    with pytest.raises(rnnl.InvalidArguments, match="Softsign"):
        session.export(tmp_path / "none")
