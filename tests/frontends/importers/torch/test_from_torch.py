"""from_torch, against torch.nn."""

import os
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers.models.stacks import assert_close, assert_same_bits, like, module, noise, tensors, torch_results
from torch.nn.utils import parametrizations, prune

import rnnl

X = noise(6, 3, 5)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("seed", range(24))
def test_random_modules_and_their_state_dicts(seed):
    rng = np.random.default_rng(seed)
    kind, named = (
        ["RNN", "GRU", "LSTM"][seed % 3],
        {0: {"nonlinearity": "relu"}, 3: {"nonlinearity": "tanh"}}.get(seed % 6, {}),
    )
    options = {"bias": bool(rng.integers(3)), "bidirectional": bool(rng.integers(2)), **named}
    options |= {"proj_size": 5} if seed % 6 == 5 else {}
    rnn = module(kind, 5, int(rng.integers(6, 40)), int(rng.integers(1, 4)), seed=seed, **options)
    for model in (rnnl.from_torch(rnn), rnnl.from_torch(rnn.state_dict(), **named)):
        state = like(model(X)[1])
        assert_close(model(X, state, lengths=[2, 6, 4]), torch_results(rnn, X, state, [2, 6, 4]))


def test_layers_past_the_tenth_keep_their_order():
    rnn = module("GRU", 5, 5, 12)
    assert_close(rnnl.from_torch(dict(sorted(rnn.state_dict().items())))(X), torch_results(rnn, X))


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTMCell", {}), ("GRUCell", {"bias": False}), ("RNNCell", {"nonlinearity": "relu"})]
)
def test_cells(kind, options):
    cell = module(kind, **options)
    state = None
    for step in tensors(X):
        state = cell(step, state)
    _, last = rnnl.from_torch(cell)(X)
    assert_close(np.array(last).reshape(-1, 3, 7), torch.stack(state) if kind == "LSTMCell" else state[None])


def test_the_model_has_weights_of_its_own():
    weights = {name: value.numpy() for name, value in module("RNN", 1, 1).state_dict().items()}
    model, twin = (rnnl.from_torch(weights, nonlinearity="tanh") for _ in range(2))
    want = twin(X[..., :1])
    for array in weights.values():
        array += 1
    assert_same_bits(model(X[..., :1]), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_files(tmp_path, dtype):
    rnn = module("GRU", 5, 7, 2).to(dtype)
    weights = torch.nn.ModuleDict({"net": rnn, "head": torch.nn.Linear(7, 2)}).state_dict()
    checkpoint = {"step": 3, "optimizer": {"state": {0: {"m": torch.ones(2)}}}, "models": [{"weights": weights}]}
    torch.save(checkpoint, tmp_path / "new")
    torch.save(checkpoint, tmp_path / "old", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(weights, tmp_path / "safe")
    for name in ("new", "old", "safe"):
        assert_close(rnnl.from_torch(tmp_path / name)(X), torch_results(rnn.float(), X))


def test_several_candidates_are_listed_until_one_is_named():
    net = torch.nn.ModuleDict({"encoder": module("GRU"), "decoder": module("LSTM")})
    for source in (net, net.state_dict(), {"model": net.state_dict()}):
        for prefix in (None, "coder"):
            with pytest.raises(rnnl.InvalidArguments, match=r"prefix: .*encoder', '.*decoder'"):
                rnnl.from_torch(source, prefix=prefix)
        for prefix in ("decoder", "decoder."):
            assert_close(rnnl.from_torch(source, prefix=prefix)(X), torch_results(net.decoder, X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda rnn: prune.l1_unstructured(rnn, "bias_hh_l1", 0.5),
        lambda rnn: torch.nn.utils.weight_norm(rnn, "weight_hh_l0"),
        lambda rnn: parametrizations.weight_norm(rnn, "weight_ih_l1"),
    ],
)
def test_derived_weights_come_from_the_module_and_never_from_a_state_dict(change):
    rnn = module("LSTM", 5, 7, 2)
    change(rnn)
    for parameter in rnn.parameters():
        parameter.data *= 1.5
    assert_close(rnnl.from_torch(rnn)(X), torch_results(rnn, X))
    with pytest.raises(rnnl.Unimplemented, match="pass the module"):
        rnnl.from_torch(rnn.state_dict())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"rnn.norm.weight": torch.ones(7)}, "rnn.norm.weight lies among the recurrent weights"),
        ({"rnn.gain": torch.tensor(2.0)}, "rnn.gain lies among"),
        ({"rnn.weight_hh_l0_scale": torch.tensor(2.0)}, "weight_hh_l0_scale is not a plain parameter"),
        ({"rnn.weight_hh_l0_raw": torch.ones(28, 7)}, "weight drop, rename it to weight_hh_l0"),
        ({"weight_hh_l0_raw": torch.ones(28, 7)}, "weight drop, rename it to weight_hh_l0"),  # in the wrapper
    ],
)
def test_a_state_dict_with_more_than_a_plain_module_has(tmp_path, extra, message):
    weights = {f"rnn.{name}": value for name, value in module().state_dict().items()}
    weights |= {"head.weight": torch.ones(2, 7), "rnn2.gain": torch.ones(1), "rnn.calls": torch.tensor(3)}
    safetensors.torch.save_file(weights | extra, tmp_path / "file")
    assert_close(rnnl.from_torch(weights)(X), torch_results(module(), X))
    for source in (weights | extra, tmp_path / "file"):
        with pytest.raises(rnnl.Unimplemented, match=message):
            rnnl.from_torch(source, prefix="rnn")


def test_integer_weights_in_a_file(tmp_path):
    weights = {name: (value * 256).to(torch.int8) for name, value in module().state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "file")
    with pytest.raises(rnnl.InvalidArguments, match="int8"):
        rnnl.from_torch(tmp_path / "file")


def test_float8_and_negative_views_are_read_by_their_values():
    rnn = module().to(torch.float8_e4m3fn)
    models = [rnnl.from_torch(rnn), rnnl.from_torch(rnn.state_dict())]
    views = {name: torch.complex(value, -value).conj().imag for name, value in rnn.float().state_dict().items()}
    other = module(seed=1)
    other.load_state_dict(views, assign=True)
    assert other.weight_hh_l0.is_neg()
    for model in (*models, rnnl.from_torch(views), rnnl.from_torch(other)):
        assert_close(model(X), torch_results(rnn, X))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_file_is_run(tmp_path):
    torch.save({"weights": module().state_dict(), "extra": Trap(tmp_path / "sprung")}, tmp_path / "trap")
    torch.save(module(), tmp_path / "whole")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module()), tmp_path / "script")
        assert_close(rnnl.from_torch(torch.jit.load(tmp_path / "script"))(X), torch_results(module(), X))
    assert_close(rnnl.from_torch(tmp_path / "trap")(X), torch_results(module(), X))
    for name, message in (("whole", "would run code; save module.state_dict"), ("script", "TorchScript")):
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.from_torch(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_truncated_file(tmp_path, save):
    save(module().state_dict(), tmp_path / "file")
    os.truncate(tmp_path / "file", 1000)
    with pytest.raises(rnnl.InvalidArguments, match="truncated"):
        rnnl.from_torch(tmp_path / "file")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh_l1": None}, "weight_hh_l1 is missing"),
        ({"bias_ih_l0": None, "bias_ih_l1": None}, "bias_ih_l0 is missing"),
        ({"weight_ih_l3": noise(28, 7)}, "weight_ih_l2 is missing"),
        ({"weight_ih_l1": noise(28, 6)}, "layer 1: expected 7 input channels, got 6"),
        ({"weight_hh_l0": noise(14, 7)}, "1, 3 or 4 gates"),
        ({"bias_hh_l0": noise(27)}, r"bias_hh_l0: expected shape \(28,\)"),
        ({"weight_ih_l0": noise(28)}, "expected a matrix"),
        ({"weight_ih_l0": "text"}, "real numbers"),
        ({"weight_ih_l0": np.ones((28, 5), np.int8)}, "weight_ih_l0: expected float values, got int8"),
        ({"bias_ih_l0": np.ones(28, bool)}, "float values, got bool"),
        ({"weight_ih_l0": np.ones((28, 5), np.complex64)}, "complex64"),
        ({"weight_ih_l0": torch.ones(28, 5, dtype=torch.uint8)}, "float values, got torch.uint8"),
        ({"weight_ih_l0": torch.ones(28, 5, dtype=torch.complex64).conj()}, "float values, got torch.complex64"),
        ({"_all_weight_values.0.param": "text"}, "packed weights"),
        ({"weight_ih_l0": torch.empty(28, 5, device="meta")}, "on meta"),
    ],
)
def test_a_broken_state_dict(changes, message):
    weights = dict(module("LSTM", 5, 7, 2).state_dict()) | changes
    with pytest.raises(rnnl.InvalidArguments, match=message):
        rnnl.from_torch({name: value for name, value in weights.items() if value is not None})


def test_wrong_arguments():
    endless = {}
    endless["self"] = endless
    for source, options, message in [
        (3, {}, "source: expected"),
        (endless, {}, "no RNN, LSTM or GRU"),
        (torch.nn.Linear(2, 2), {}, "no RNN, LSTM or GRU"),
        (module("RNN"), {"nonlinearity": "relu"}, "the module's own"),
        (module("RNN"), {"nonlinearity": "gelu"}, "'tanh' or 'relu'"),
        (module("RNN"), {"engine": 0}, "engine"),
    ]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.from_torch(source, **options)
