"""from_torch runs a copy of a module: what computes something else is refused, and the module is left as it was."""

import copy
import functools
import random
import threading

import numpy as np
import pytest
import torch
from helpers.models.stacks import _one_thread, assert_close, assert_same_bits, module, noise, torch_results
from helpers.optional import needs_release
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence

import rnnl
from rnnl.frontends.torch import convert
from rnnl.primitives.chain import Chain

X = noise(6, 3, 5)
pytestmark = [
    pytest.mark.filterwarnings("ignore:.* deprecated", "ignore::torch.jit.TracerWarning"),
    pytest.mark.usefixtures("one_thread"),
]


@pytest.fixture
def one_thread():
    with _one_thread():
        yield


def subclass(forward, kind=nn.LSTM, *sizes, **options):
    """``forward`` gets the module, its stock forward, and the arguments."""

    class Custom(kind):
        def forward(self, x, state=None):
            return forward(self, super().forward, x, state)

    torch.manual_seed(0)
    return Custom(*(sizes or (5, 7)), **options)


def assert_imports(source, rnn, **options):
    assert_close(rnnl.from_torch(source, **options)(X), torch_results(rnn.eval(), X))


def carries_its_state(self, stock, x, state):
    y, self.kept = stock(x, state or getattr(self, "kept", None))
    return y, self.kept


def skips_padding(self, stock, x, state):
    y, state = stock(x, state)
    return y * x.any(2, keepdim=True), state


def doubles_packed(self, stock, x, state):
    return stock(x._replace(data=2 * x.data) if isinstance(x, PackedSequence) else x, state)


CHANGES = {
    "reversed": lambda self, stock, x, state: stock(x.flip(0), state),
    "slightly scaled": lambda self, stock, x, state: stock(x * 1.001, state),
    "clips x": lambda self, stock, x, state: stock(x.clamp(-1e4, 1e4), state),
    "clips c": lambda self, stock, x, state: stock(x, state and (state[0], state[1].clamp(-50, 50))),
    "ignores the state": lambda self, stock, x, state: stock(x),
    "starts from ones": lambda self, stock, x, state: stock(x, state or (torch.ones(1, x.shape[1], 7),) * 2),
    "cuts long sequences": lambda self, stock, x, state: stock(x[:1000], state),
    "final state only": lambda self, stock, x, state: (stock(x, state)[0], stock(x, state)[1][::-1]),
    "last step only": lambda self, stock, x, state: stock(x, state)[0][-1],
    "always drops": lambda self, stock, x, state: stock(nn.functional.dropout(x, 0.2), state),
    "cannot run": lambda self, stock, x, state: 1 / 0,
    "stateful": carries_its_state,
    "skips padding": skips_padding,
    "packed": doubles_packed,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_subclass_that_computes_something_else(change):
    with pytest.raises(rnnl.Unimplemented, match="Custom 'rnn', with its own forward"):
        rnnl.from_torch(nn.ModuleDict({"rnn": subclass(CHANGES[change])}))


HONEST = {
    "passes on": lambda self, stock, x, state: stock(x, state),
    "drops in training": lambda self, stock, x, state: stock(nn.functional.dropout(x, 0.5, self.training), state),
    "output only": lambda self, stock, x, state: stock(x, state)[0],
    "needs a state": lambda self, stock, x, state: stock(x, state.detach()),
}


@pytest.mark.parametrize("forward", HONEST)
def test_an_honest_subclass(forward):
    rnn = subclass(HONEST[forward], nn.GRU, 5, 7, 2, bidirectional=True, batch_first=True, dropout=0.5)
    model = rnnl.from_torch(rnn)
    assert_close(model(X, batch_first=True), nn.GRU.forward(rnn.eval(), torch.tensor(X)))


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {}), *((nn.RNN, {"nonlinearity": name}) for name in ("tanh", "relu"))]
)
def test_rounding_that_a_recurrence_amplifies_is_no_difference(kind, options):
    rnn = subclass(HONEST["passes on"], kind, 5, 32, **options)
    rnn.weight_hh_l0.data *= 20
    assert_same_bits(rnnl.from_torch(rnn)(X), rnnl.from_torch(rnn.state_dict(), **options)(X))


class HandWritten(nn.Module):
    """A GRU cell with PyTorch's names, and its reset gate before or after the product."""

    def __init__(self, resets_first):
        super().__init__()
        self.hidden_size, self.resets_first = 7, resets_first
        self._parameters.update(module("GRUCell", bias=False).named_parameters())

    def forward(self, x, h):
        (xr, xz, xn), (wr, wz, wn) = (x @ self.weight_ih.T).chunk(3, 1), self.weight_hh.T.chunk(3, 1)
        r, z = (xr + h @ wr).sigmoid(), (xz + h @ wz).sigmoid()
        return torch.lerp((xn + ((r * h) @ wn if self.resets_first else r * (h @ wn))).tanh(), h, z)


def test_cells_of_other_classes():
    normed = subclass(
        lambda self, stock, x, state: (nn.LayerNorm(7)(stock(x, state)[0]), stock(x, state)[1]), nn.LSTMCell
    )
    for cell, name in ((normed, "Custom"), (HandWritten(True), "HandWritten")):
        with pytest.raises(rnnl.Unimplemented, match=name):
            rnnl.from_torch(cell)
    assert_same_bits(rnnl.from_torch(HandWritten(False))(X), rnnl.from_torch(module("GRUCell", bias=False))(X))


def test_hooks_and_a_patched_forward():
    rnn = module("GRU")
    for register, hook, cause in [
        (rnn.register_forward_hook, lambda _, args, result: (result[0].relu(), result[1]), "forward hook"),
        (rnn.register_forward_pre_hook, lambda _, args: (-args[0], *args[1:]), "forward pre-hook"),
    ]:
        with register(hook), pytest.raises(rnnl.Unimplemented, match=cause):
            rnnl.from_torch(rnn)
    rnn.forward = lambda x, stock=rnn.forward: stock(x + 1)
    with pytest.raises(rnnl.Unimplemented, match="own forward"):
        rnnl.from_torch(rnn)


def test_the_module_and_the_generators_are_left_as_they_were():
    def forward(self, stock, x, state):
        self.calls += 1
        self.log.append((random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=self.generator)))
        return stock(x, state)

    def snapshot():
        generators = torch.get_rng_state(), rnn.generator.get_state(), np.random.get_state()[1:3], random.getstate()[1]
        return copy.deepcopy([*generators, *rnn.state_dict().values(), [each.training for each in rnn.modules()]])

    rnn, seen = nn.utils.spectral_norm(subclass(forward), "weight_ih_l0"), []
    parametrizations.spectral_norm(rnn, "weight_hh_l0")
    rnn.log, rnn.generator, rnn.lock, rnn.calls = [], torch.Generator(), threading.Lock(), nn.Buffer(torch.zeros(()))
    names = {rnn: "rnn"}
    rnn.register_forward_hook(lambda called, *_: seen.append(names[called]))
    before, attributes = snapshot(), dict(vars(rnn))
    model = rnnl.from_torch(rnn)
    assert_same_bits(snapshot(), before)
    assert not seen and not rnn.log and all(attributes[name] is value for name, value in vars(rnn).items())
    assert_close(model(X), torch_results(rnn.eval(), X))


@needs_release("torch", (2, 13))
def test_the_callers_settings_do_not_reach_the_proof(request):
    rnn = subclass(HONEST["passes on"], nn.GRU, 5, 128)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        model = rnnl.from_torch(rnn)
    assert torch.backends.mkldnn.enabled
    assert_same_bits(model(X), rnnl.from_torch(rnn.state_dict())(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_proof_compiles_nothing_even_for_our_own_modules(dtype, monkeypatch):
    rnn, used, create = convert(module().to(dtype)), [], Chain.__init__

    def recording(self, links, *args, **kwargs):
        used.extend(link.plan.name for link in links)
        create(self, links, *args, **kwargs)

    monkeypatch.setattr(Chain, "__init__", recording)
    model = rnnl.from_torch(rnn)
    assert set(used) == {"cpu:ref"} and "ref" not in model.impl_info[0]
    assert_close(model(X), torch_results(module().to(dtype).float(), X))


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_after_loading(normalize):
    trained, loaded = (normalize(module(seed=seed), "weight_hh_l0").train() for seed in range(2))
    trained(torch.tensor(X))
    loaded.load_state_dict(trained.state_dict())
    assert_imports(loaded, trained)


class WeightDrop(nn.Module):
    """The true weight is in the module, as in AWD-LSTM, or in the wrapper, as in fastai."""

    def __init__(self, in_wrapper, store=torch.clone):
        super().__init__()
        self.rnn, self.in_wrapper, self.store = module(), in_wrapper, store
        (self if in_wrapper else self.rnn).weight_hh_l0_raw = self.rnn._parameters.pop("weight_hh_l0")

    def forward(self, x, state=None):
        raw = (self if self.in_wrapper else self.rnn).weight_hh_l0_raw
        self.rnn.weight_hh_l0 = self.store(nn.functional.dropout(raw, 0.5, self.training))
        return self.rnn(x, state)


@pytest.mark.parametrize("options", [(False,), (True,), (True, lambda weight: nn.Parameter(weight.detach()))])
def test_weight_drop_before_and_after_training(options):
    wrapper = WeightDrop(*options)
    assert_imports(wrapper, module())
    wrapper(torch.tensor(X))
    assert_imports(wrapper, module())


def test_a_derived_weight_that_nothing_at_hand_would_set():
    for in_wrapper in (False, True):
        wrapper = WeightDrop(in_wrapper)
        wrapper(torch.tensor(X))
        with pytest.raises(rnnl.Unimplemented, match="weight_hh_l0 of LSTM is derived by other code"):
            rnnl.from_torch(wrapper.rnn)
    with pytest.raises(rnnl.Unimplemented, match="another weight_hh_l0"):
        rnnl.from_torch(WeightDrop(False, lambda weight: weight + torch.rand(1)))


def test_a_constant_weight_and_one_that_a_patched_forward_sets():
    rnn = module()
    rnn.weight_ih_l0 = rnn._parameters.pop("weight_ih_l0").detach()
    assert_imports(rnn, module())
    rnn.weight_hh_l0_raw, stock = rnn._parameters.pop("weight_hh_l0"), rnn.forward

    def forward(*args):
        rnn.weight_hh_l0 = nn.functional.dropout(rnn.weight_hh_l0_raw.clone(), 0.5, rnn.training)
        return stock(*args)

    rnn.forward = forward
    assert_imports(rnn.train(), module())
    assert not hasattr(rnn, "weight_hh_l0")


class Net(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


TRACED = {
    "training": lambda: module("LSTM", 5, 7, 2, dropout=0.5, bidirectional=True).train(),
    "relu": lambda: module("RNN", nonlinearity="relu"),
    "converted": lambda: convert(module("GRU")),
    "subclass": lambda: subclass(HONEST["passes on"]),
    "pruned": lambda: prune.l1_unstructured(module(), "weight_hh_l0", 0.5),
    "weight norm": lambda: nn.utils.weight_norm(module(), "weight_hh_l0", dim=1),
    "spectral norm": lambda: nn.utils.spectral_norm(module(), "weight_hh_l0"),
    "parametrized": lambda: parametrizations.weight_norm(module(), "weight_hh_l0"),
}


@pytest.mark.parametrize("kind", TRACED)
def test_traced_modules(kind):
    for wrap in (Net, nn.Sequential, lambda rnn: rnn):
        rnn = TRACED[kind]()
        assert_imports(torch.jit.trace(wrap(rnn), torch.tensor(X), check_trace=False), rnn)


def test_scripted_modules_and_traced_cells():
    rnn, x = module("RNN", nonlinearity="relu", batch_first=True), torch.tensor(X)
    assert_close(rnnl.from_torch(torch.jit.script(Net(rnn)))(X, batch_first=True), rnn(x))
    for cell in (module("LSTMCell"), module("RNNCell", nonlinearity="relu")):
        args = x[0], cell(x[0])
        for source in (torch.jit.script(cell), torch.jit.trace(cell, args), torch.jit.trace(Net(cell), x[0])):
            assert_same_bits(rnnl.from_torch(source)(X), rnnl.from_torch(cell)(X))


def test_torchscript_that_computes_something_else():
    hooked, x = module("GRU"), torch.tensor(X)
    hooked.register_forward_hook(lambda _, args, result: (2 * result[0], result[1]))
    for source, name in [
        (torch.jit.trace(Net(subclass(CHANGES["clips x"])), x), "Custom 'rnn'"),
        (torch.jit.trace(hooked, x), "GRU"),
        (torch.jit.script(HandWritten(True)), "HandWritten"),
    ]:
        with pytest.raises(rnnl.Unimplemented, match=f"{name}, with its forward in TorchScript, does not compute"):
            rnnl.from_torch(source)


def test_a_compiled_module_is_found_once():
    assert_imports(torch.compile(module(), backend="eager"), module())
