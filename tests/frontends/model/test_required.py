"""Where a default would be a guess at what the source did, the argument must be given, by every way in."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from helpers.models.graphs import exported, single
from helpers.models.stacks import assert_close, assert_same_bits, distance, like, module, noise, torch_results
from helpers.paths import DATA
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnl
from rnnl.frontends.command.parser import execute

KEPT = DATA / "models"
X = noise(6, 3, 5)
pytestmark = pytest.mark.filterwarnings("ignore:.* deprecated", "ignore::torch.jit.TracerWarning", "ignore:samples of")


@pytest.mark.parametrize("form", ["module", "scripted", "traced", "pickled", "ONNX"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_batch_first_source(form, batch_first):
    rnn = module("GRU", 5, 7, bidirectional=True, batch_first=batch_first)
    imports = {
        "module": lambda: rnnl.from_torch(rnn),
        "scripted": lambda: rnnl.from_torch(torch.jit.script(rnn)),
        "traced": lambda: rnnl.from_torch(torch.jit.trace(rnn, torch.tensor(X))),
        "pickled": lambda: rnnl.from_torch(pickle.loads(pickle.dumps(rnn))),
        "ONNX": lambda: rnnl.from_onnx(exported(rnn, X)),
    }
    model = imports[form]()
    y, state = torch_results(rnn, X)
    if batch_first:
        with pytest.raises(rnnl.InvalidArguments, match=r"batch_first=True.*batch_first=False"):
            model(X)
        assert_close(model(X, batch_first=True), (y, state))
        assert_close(model(X.swapaxes(0, 1), batch_first=False), (y.swapaxes(0, 1), state))
    else:
        assert_close(model(X), (y, state))


def imported_graph(run, *arguments):
    """The model from the export of ``run(gru, *arguments)``, and what that gives."""

    class Net(torch.nn.Module):
        def forward(self, *arguments):
            return run(self.gru, *arguments)

    net, file = Net(), io.BytesIO()
    net.gru = module("GRU", 5, 5)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, arguments, file, dynamo=False, opset_version=17)
    return rnnl.from_onnx(onnx.load_from_string(file.getvalue())), net(*arguments).detach().numpy()


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_graph_that_counts_a_mask(is_sorted):
    def run(gru, x, mask):
        return pad_packed_sequence(gru(pack_padded_sequence(x, mask.sum(0), enforce_sorted=is_sorted))[0])[0]

    lengths = [6, 3, 2]
    mask = torch.arange(6)[:, None] < torch.tensor(lengths)
    model, wanted = imported_graph(run, torch.tensor(X), mask.long())
    assert model.required == ("lengths",)
    assert_close(model(X, lengths=lengths)[0], wanted)


@pytest.mark.parametrize("factor", [0, 2])
def test_a_graph_whose_state_is_a_multiple_of_its_input(factor):
    model, wanted = imported_graph(lambda gru, x: gru(x, x[:1] * factor)[0], torch.tensor(X))
    assert model.required == (("state",) if factor else ())
    assert_close(model(X, X[:1] * factor if factor else None)[0], wanted)


def test_onnx_layout_1():
    assert rnnl.from_onnx(single(layout=1)).required == ("batch_first",)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_a_plain_rnn_in_a_state_dict(nonlinearity, tmp_path):
    rnn = module("RNN", nonlinearity=nonlinearity)
    safetensors.torch.save_file(rnn.state_dict(), tmp_path / "file")
    for source in (rnn.state_dict(), tmp_path / "file", module("RNNCell").state_dict()):
        with pytest.raises(rnnl.InvalidArguments, match=r"nonlinearity='tanh'.*'relu'"):
            rnnl.from_torch(source)
    assert_close(rnnl.from_torch(tmp_path / "file", nonlinearity=nonlinearity)(X), torch_results(rnn, X))


@pytest.mark.parametrize("name", ["batch_first", "state", "lengths"])
def test_every_copy_of_a_model_remembers(name, tmp_path):
    plain = rnnl.from_torch(module())
    model = rnnl.Model(plain.layers, required=[name])
    given = {name: {"batch_first": False, "state": like(plain(X)[1]), "lengths": [6, 2, 3]}[name]}
    with pytest.raises(rnnl.InvalidArguments, match=name):
        rnnl.quantize(model, [X])
    small = rnnl.quantize(model, [X], **given) if name == "batch_first" else rnnl.quantize(model, [{"x": X, **given}])
    small.save(tmp_path / "file")
    copies = copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in (*copies, model.astype("f16"), model.to("cpu"), small, rnnl.load(tmp_path / "file")):
        with pytest.raises(rnnl.InvalidArguments, match=f"{name}: this model came from"):
            each(X)
        assert distance(each(X, **given), plain(X, **given)) < 0.05


def test_a_kept_file_that_requires_arguments():
    model, plain = (rnnl.load(KEPT / f"{name}.safetensors") for name in ("v2_required", "v1_f32"))
    assert (model.required, plain.required) == (("batch_first", "state"), ())
    x = noise(4, 2, plain.input_size)
    state = like(plain(x)[1])
    assert_same_bits(model(x, state, batch_first=False), plain(x, state))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def fails_with(message, command):
        assert execute(command.split(), "") == 1
        assert message in capsys.readouterr().err and not Path("out").exists()

    monkeypatch.chdir(tmp_path)
    plain = rnnl.from_torch(module())
    rnnl.Model(plain.layers, required=["batch_first", "state"]).save("model")
    h, c = like(plain(X)[1])
    for name, array in {"x": X, "h": h, "c": c}.items():
        np.save(name, array)
    for command in ("run model x.npy out", "quantize model out --samples x.npy x.npy"):
        fails_with("--batch-first for (N, T, C), or --time-major", command)
        fails_with("pass --state", f"{command} --time-major")
        fails_with("as many files", f"{command} --time-major --state h.npy")
    safetensors.torch.save_file(module("RNN").state_dict(), "rnn")
    fails_with("--nonlinearity", "convert rnn out")

    for command in (
        "run model x.npy y.npy --time-major --state h.npy c.npy",
        "quantize model small --samples x.npy x.npy --time-major --state h.npy c.npy",
        "convert small copy",
        "bench copy --seconds 0",
        "inspect rnn",
    ):
        assert execute(command.split(), "") == 0
    assert "you must give: nonlinearity" in capsys.readouterr().out
    assert_same_bits(np.load("y.npy"), plain(X, (h, c))[0])
    assert rnnl.load("copy").required == ("batch_first", "state")
