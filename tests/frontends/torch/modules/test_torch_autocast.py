"""Under autocast the results have torch.nn's types, and a state that it keeps in float32 stays so."""

import copy
import itertools

import pytest
import torch
from helpers.pytorch.twins import passes
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from rnnl.frontends.torch import convert, quantize

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.*too short")
T, N, C, H = 4, 3, 5, 7
MODULES = {
    "rnn": lambda: nn.RNN(C, H),
    "gru": lambda: nn.GRU(C, H, 2, bidirectional=True),
    "lstm": lambda: nn.LSTM(C, H, 2),
    "projection": lambda: nn.LSTM(C, H, proj_size=3),
    "rnn cell": lambda: nn.RNNCell(C, H),
    "gru cell": lambda: nn.GRUCell(C, H),
    "lstm cell": lambda: nn.LSTMCell(C, H),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def floats(results):
    return [leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def calls(module, narrow):
    """Inputs and states in every mix of types."""
    is_cell = isinstance(module, nn.RNNCellBase)
    x = torch.randn(N, C) if is_cell else torch.randn(T, N, C)
    with torch.no_grad():
        states = floats(module(x))[not is_cell :]
    for dtype in (torch.float32, narrow):
        packs = [] if is_cell else [pack_padded_sequence(x.to(dtype), [T, T, last]) for last in (1, T)]
        for given in (x.to(dtype), *packs):
            yield given, None
            for types in itertools.product((torch.float32, narrow), repeat=len(states)):
                cast = tuple(map(torch.Tensor.to, states, types))
                yield given, cast if len(cast) == 2 else cast[0]


def with_gradients(module, arguments):
    results = floats(module(*arguments))
    return results, torch.autograd.grad(sum(it.float().sin().mean() for it in results), list(module.parameters()))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", MODULES)
def test_types_values_and_gradients_are_those_of_torch_nn(kind, narrow):
    oracle, compared = MODULES[kind](), 0
    module = convert(copy.deepcopy(oracle), freeze=True)
    for arguments in list(calls(oracle, narrow)):
        with torch.autocast("cpu", narrow):
            try:
                expected = with_gradients(oracle, arguments)
                with torch.no_grad():
                    inferred = floats(oracle(*arguments))
            except RuntimeError:  # oneDNN lacks this type on this processor
                continue
            with passes() as seen:
                torch.testing.assert_close(with_gradients(module, arguments), expected, atol=0.03, rtol=0.03)
                with torch.no_grad():
                    torch.testing.assert_close(floats(module(*arguments)), inferred, atol=0.03, rtol=0)
        assert [name for name, _ in seen] == ["train", "backward", "infer"]
        compared += 1
    assert compared
    with torch.no_grad():  # the packed copy for autocast must not serve float32
        x, _ = next(calls(oracle, narrow))
        torch.testing.assert_close(module(x), oracle(x))


def slow(kind):
    """A step changes its state by less than bfloat16 resolves."""
    module = MODULES[kind]().requires_grad_(False)
    for name, bias in module.named_parameters():
        if name.startswith("bias_ih"):
            gates = bias.view(-1, H)
            gates[0], gates[1], gates[2] = -7, 7, -2
    return module


def final_state(module, x, state):
    if "Cell" not in type(module).__name__:
        return floats(module(x, state))[-1]
    for step in x:
        state = module(step, state)
    return floats(state)[-1]


@pytest.mark.parametrize("maker", ["live", "frozen", "int8"])
@pytest.mark.parametrize("kind", ["gru", "projection", "gru cell", "lstm cell"])
def test_a_slow_state_goes_on_moving(kind, maker):
    oracle, x = slow(kind), torch.randn(300, N, C) * 0.1
    sample = x[0] if "cell" in kind else x
    ones = [torch.ones_like(it) for it in floats(oracle(sample))["cell" not in kind :]]
    state = tuple(ones) if len(ones) == 2 else ones[0]
    if maker == "int8":
        module = quantize(oracle, [(sample, state)])
    else:
        module = convert(copy.deepcopy(oracle), freeze=maker == "frozen")
    expected = final_state(oracle, x, state)
    assert expected.mean() < 0.8
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(final_state(module, x, state), expected, atol=0.01, rtol=0)


def test_the_products_of_a_float32_state_are_bfloat16():
    with passes() as seen, torch.autocast("cpu", torch.bfloat16):
        convert(nn.GRU(C, H))(torch.randn(T, N, C))
    assert [pd.attr.get_fpmath_mode() for pd in seen[0][1].descs()] == ["bf16"]


def test_an_lstm_without_onednn_keeps_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    oracle, x = MODULES["lstm"](), torch.randn(T, N, C)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(convert(copy.deepcopy(oracle))(x), oracle(x), atol=0.02, rtol=0)
