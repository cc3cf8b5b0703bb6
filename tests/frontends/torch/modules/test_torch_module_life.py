"""The modules as part of a PyTorch program: training tools, copies, freezing, transforms and bad input."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers.pytorch.twins import KINDS, assert_close, assert_same, call, check, passes, random_states, results, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

import rnnl
from rnnl.frontends.shared.stacks import Gradients
from rnnl.frontends.torch import GRU, LSTM, RNN, GRUCell, Scan, convert, quantize

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*is deprecated")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 3, 5)


@pytest.fixture
def executions():
    with passes() as seen:
        yield seen


@torch.no_grad()
def infer(module, x):
    return call(module, x.to(next(module.parameters()).dtype))


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_state_dict_of_torch(kind):
    name, options = KINDS[kind]
    modules = []
    for library in (nn, rnnl.frontends.torch):
        torch.manual_seed(3)
        modules.append(getattr(library, name)(5, 7, 2, bidirectional=True, **options))
    theirs, ours = modules[0], modules[1].freeze()
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.state_dict().values(), theirs.state_dict().values())


def test_it_runs_on_tuned_kernels_with_the_threads_of_torch(x, executions):
    module, before = LSTM(5, 7), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            executions.clear()
            results(module, x)
            assert [name for name, _ in executions] == ["train", "backward"]
            descs = [pd for _, runner in executions for pd in runner.backward_descs(Gradients()).values()]
            assert all(pd.engine.threads == threads and "ref" not in pd.impl_info for pd in descs)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_convert_keeps_parameters_and_hooks(x, executions):
    class Custom(nn.RNNBase):
        pass

    inner = nn.Sequential(nn.RNN(5, 7, nonlinearity="relu"), nn.GRU(5, 7))
    model = nn.ModuleList([nn.LSTM(5, 7), inner, Custom("GRU", 5, 7), nn.Linear(2, 2)])
    parameters, expected, hooked = list(model.parameters()), infer(copy.deepcopy(inner[0]).double(), x), []
    inner[0].register_forward_hook(lambda *_: hooked.append(True))
    with pytest.warns(UserWarning, match="leaves alone '2', as Custom is a subclass"):
        assert convert(convert(model)) is model
    assert [type(each) for each in (model[0], *inner, model[2])] == [LSTM, RNN, GRU, Custom]
    assert all(a is b for a, b in zip(model.parameters(), parameters))
    assert_close(infer(inner[0], x), expected)
    assert len(hooked) == len(executions) == 1
    with pytest.raises(rnnl.InvalidArguments, match="module"):
        convert(model.state_dict())


class Squash(nn.Module):
    def forward(self, weight):
        return weight.tanh().t().contiguous().t()


TOOLS = {
    "plain": lambda module: None,
    "weight_norm": lambda module: parametrizations.weight_norm(module, "weight_hh_l0"),
    "old weight_norm": lambda module: nn.utils.weight_norm(module, "weight_ih_l1"),
    "prune": lambda module: prune.l1_unstructured(module, "weight_hh_l1", 0.5),
    "parametrization": lambda module: parametrize.register_parametrization(module, "weight_ih_l0", Squash()),
    "tied": lambda module: setattr(module, "weight_hh_l1", module.weight_hh_l0),
    "one fixed": lambda module: module.weight_ih_l0.requires_grad_(False),
}


@pytest.mark.parametrize("converted", [False, True], ids=["made", "converted"])
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_training_follows_torch_step_for_step(kind, tool, converted, x, executions):
    module, oracle = twins(kind, num_layers=2)
    if converted:
        module = copy.deepcopy(oracle).float()
    histories = []
    for each, batch in ((module, x), (oracle, x.double())):
        TOOLS[tool](each)
        optimizer, history = torch.optim.SGD(each.parameters(), 0.1, 0.9, fused=True), []
        if each is module:
            convert(each)
        for _ in range(3):
            optimizer.zero_grad()
            history.append(each(batch)[0])
            history[-1].sin().mean().backward()
            optimizer.step()
            each.bias_hh_l0.data.add_(0.1)
            each.weight_hh_l0.data = each.weight_hh_l0.data * (1 if tool == "weight_norm" else 0.9)
        histories.append([*history, *each.parameters()])
    assert_close(*histories)
    assert len(executions) == 3 * 2


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_parameters_are_read_afresh(kind, x):
    module, oracle = twins(kind, num_layers=2)

    def edit():
        for parameter in (*module.parameters(), *oracle.parameters()):
            parameter.data.mul_(-1)

    infer(module, x), edit()
    assert_close(infer(module, x), before := infer(oracle, x))
    assert module.freeze() is module and module.frozen
    edit()
    assert_close(infer(module, x), after := infer(oracle, x))
    assert_close(infer(module, x[:2, :1])[:1], [after[0][:2, :1]])
    assert_close(results(module, x), results(oracle, x))
    assert_close(infer(module.freeze(), x), infer(oracle, x))
    edit()
    assert not module.unfreeze().frozen
    assert_close(infer(module, x), before)


def test_a_frozen_module_follows_loading_and_casting(x):
    module, (_, oracle) = LSTM(5, 7).freeze(), twins("lstm")
    nn.Sequential(module).load_state_dict(nn.Sequential(oracle).state_dict())
    assert_close(infer(module, x), infer(oracle, x))
    assert_close(infer(module.bfloat16(), x), infer(oracle, x), torch.bfloat16)
    assert module.frozen


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), saved_and_loaded])
def test_copies(clone, frozen, x):
    module = GRU(5, 7).freeze() if frozen else GRU(5, 7)
    expected, other = infer(module, x), clone(module)
    module.weight_hh_l0.data.zero_()
    assert (type(other), other.frozen) == (GRU, frozen)
    assert_same(infer(other, x), expected)


def test_inference_mode_and_functional_call(x):
    (module, _), (_, oracle) = twins("lstm"), twins("lstm")
    parameters = {name: value.float() for name, value in oracle.state_dict().items()}
    with torch.inference_mode():
        assert_close(torch.func.functional_call(module, parameters, (x,))[:1], infer(oracle, x)[:1])
    assert all(gradient.any() for gradient in results(module, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant, x):
    module, oracle = twins("lstm", num_layers=2)
    checkpoint(lambda x: module(x)[0], x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    expected = results(oracle, x, loss=lambda outputs: outputs[0].square().sum())
    assert_close([x.grad, *(p.grad for p in module.parameters())], expected[3:])


def test_saved_tensors_that_come_back_in_another_layout(x):
    def flipped(tensor):
        axes = list(range(tensor.dim()))[::-1]
        return tensor.permute(axes).contiguous().permute(axes)

    module, oracle = twins("projection", num_layers=2, bidirectional=True)
    with torch.autograd.graph.saved_tensors_hooks(flipped, lambda tensor: tensor):
        check(module, oracle, x, random_states(module, 3))


def test_what_a_hook_has_saved_outlasts_an_edit(x):
    module, oracle = twins("lstm")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        total = module(x.requires_grad_())[0].sum()
    module.weight_ih_l0.detach().zero_()
    assert_close(torch.autograd.grad(total, x), results(oracle, x, loss=lambda outputs: outputs[0].sum())[3:4])


def test_changes_between_forward_and_backward(x):
    module, oracle = twins("lstm")
    expected = results(oracle, x, loss=lambda outputs: outputs[0].sum())[3]
    total = module(x.requires_grad_())[0].sum()
    kept, module.weight_hh_l0.data = module.weight_hh_l0.data, torch.zeros(1)
    assert_close(torch.autograd.grad(total, x, retain_graph=True), [expected])
    module.weight_hh_l0.data = kept
    module.weight_ih_l0.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("frozen", [False, True])
def test_four_threads_share_a_module(frozen, x):
    module, inputs = LSTM(5, 7, 2), [x * scale for scale in range(100)]
    run = infer if frozen and module.freeze() else results
    expected = [run(module, each) for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        for found, want in zip(pool.map(lambda each: run(module, each), inputs), expected):
            assert_same(found, want)


def test_nothing_of_a_call_is_kept(x):
    module = GRU(5, 7)
    outputs = results(module, x) + infer(module.freeze(), x)
    x.resize_(100, 3, 5)  # which Tensor.numpy() would have forbidden
    alive = [weakref.ref(each.untyped_storage()) for each in (*outputs, *module.parameters())]
    del module, outputs
    gc.collect()
    assert not any(each() is not None for each in alive)


H, X = torch.zeros(1, 3, 7), torch.zeros(4, 3, 5)
BAD_CALLS = [
    ("input_size = 5", torch.zeros(4, 3, 6), None),
    ("input: expected", torch.zeros(5), None),
    ("input: expected", torch.zeros(1, 4, 3, 5), None),
    ("input: expected", X.numpy(), None),
    ("weight_ih_l0: expected torch.float16", X.half(), None),
    ("pair", X, H),
    ("hx\\[1\\]", X, (H, None)),
    ("h_0: expected shape \\(1, 3, 7\\)", X, (H[:, :2], H)),
    ("c_0: expected shape", X, (H, H[0])),
    ("h_0: expected shape \\(1, 7\\)", X[0], (H, H)),
    ("c_0: expected torch.float32", X, (H, H.double())),
    ("h_0: .* on meta", X, (H.to("meta"), H)),
    ("h_0: expected a dense tensor", X, (H.to_sparse(), H)),
    ("h_0: expected shape", PackedSequence(X[0], torch.tensor([2, 1])), (H, H)),
    ("batch_sizes", PackedSequence(X[0], torch.tensor([2, 2])), None),
    ("batch_sizes", PackedSequence(X[0], torch.tensor([1, 2])), None),
    ("sorted_indices", PackedSequence(X[0], torch.tensor([2, 1]), torch.tensor([0, 5]), torch.tensor([0, 1])), None),
]


@pytest.mark.parametrize(("message", "input", "hx"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_calls(message, input, hx):
    for module in (LSTM(5, 7), LSTM(5, 7).freeze()):
        with pytest.raises(rnnl.InvalidArguments, match=message), torch.no_grad():
            module(input, hx)


def test_bad_parameters():
    module = LSTM(5, 7)
    module.weight_hh_l0.data = torch.zeros(28, 6)
    with pytest.raises(RuntimeError, match=r"weight_hh_l0: expected shape \(28, 7\)"):
        module(X)
    with pytest.raises(rnnl.InvalidArguments, match="weight_hh_l0"):
        module.freeze()
    assert not module.frozen
    module = LSTM(5, 7)
    module.weight_ih_l0.untyped_storage().resize_(0)
    with pytest.raises(rnnl.InvalidArguments, match="freed"):
        module(X)


@pytest.mark.parametrize("size", [0, 40])
@pytest.mark.parametrize("which", ["input", "strided input", "state", "weight", "saved weight"])
def test_a_storage_that_is_too_small(which, size):
    module, x, h = GRU(5, 7), torch.zeros(4, 3, 10)[..., ::2] if "strided" in which else X.clone(), H.clone()
    total = module(x, h)[0].sum()
    (x if "input" in which else h if which == "state" else module.weight_hh_l0).untyped_storage().resize_(size)
    with pytest.raises(rnnl.InvalidArguments, match="too small"):
        total.backward() if "saved" in which else module(x, h)


def test_convert_freezes_and_names_what_it_leaves():
    model = convert(nn.ModuleList([nn.GRU(5, 7), nn.LSTMCell(5, 7), LSTM(5, 7)]), freeze=True)
    assert all(each.frozen for each in model)
    patched = nn.GRUCell(5, 7)
    patched.forward = patched.forward
    small = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(5, 7)))[0]
    traced = torch.jit.trace(nn.RNN(5, 7), X)
    for module, cause in [
        (torch.jit.script(nn.LSTM(5, 7)), "TorchScript"),
        (traced, "TorchScript"),
        (patched, "its own"),
        (small, "quantized"),
    ]:
        with pytest.warns(UserWarning, match=f"'0', as [^;]*{cause}[^;]*$"):
            convert(nn.Sequential(module))


def test_convert_warns_only_if_it_finds_nothing():
    with pytest.warns(UserWarning, match="convert found no RNN.* Sequential"):
        convert(nn.Sequential(nn.Linear(5, 7)))
    small = quantize(nn.GRU(5, 7), [torch.randn(200, 3, 5)])
    with warnings.catch_warnings(action="error"):
        for module in (GRU(5, 7), small, Scan(nn.Bilinear(5, 7, 7))):
            convert(nn.Sequential(module))


@pytest.mark.parametrize("freeze", [False, True])
def test_other_devices_take_the_path_of_pytorch(freeze, x, executions):
    plain = nn.ModuleList([nn.LSTM(5, 7), nn.GRUCell(5, 7)])
    model = convert(copy.deepcopy(plain), freeze=freeze, devices=[torch.device("cuda")])
    for each in (model, copy.deepcopy(model), saved_and_loaded(model)):
        assert_same(results(each[0], x) + infer(each[0], x), results(plain[0], x) + infer(plain[0], x))
        assert torch.equal(each[1](x[0]), plain[1](x[0]))
        torch.testing.assert_close(each[0](x, resets=torch.zeros(4, 3)), plain[0](x))
    assert not executions
    infer(convert(model)[0], x)
    assert len(executions) == 1
    assert model[1].kernel_devices == GRUCell(5, 7).kernel_devices == ("cpu",)
    infer(convert(model, devices=())[0], x)
    assert len(executions) == 1


def test_an_int8_module_is_refused_on_other_devices(x):
    small = quantize(nn.GRU(5, 7), [torch.randn(200, 3, 5)])
    expected = call(small, x)
    with pytest.raises(rnnl.Unimplemented, match=r"int8 module on cpu: .*devices=\('cuda', 'cpu'\)"):
        convert(small, devices=("cuda",))(x)
    assert_same(call(convert(small), x), expected)


@pytest.mark.parametrize("devices", ["cuda", None, 0, ["gpu"], ["cuda:0"], [torch.device("cuda", 1)], ["cpu", 0]])
def test_bad_devices_change_nothing(devices):
    with pytest.raises(rnnl.InvalidArguments, match="devices: expected"):
        convert(module := nn.GRU(5, 7), devices=devices)
    assert type(module) is nn.GRU


def test_a_missing_torch_is_named_with_its_install_command():
    code = "import sys; sys.modules['torch'] = None; import rnnl.frontends.torch"
    assert "pip install torch" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
