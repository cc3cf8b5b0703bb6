"""Weights that are changed after freezing, passed over by quantization, or views with the negative bit."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from twins import assert_close, assert_same, call, check, random_states, results, twins

from rnnl.frontends.torch import GRU, LSTM, convert

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:.* deprecated")
X = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@torch.no_grad()
def quietly(module):
    with warnings.catch_warnings(action="error"):
        return call(module, X)


def step(module, **options):
    module(X)[0].sum().backward()
    torch.optim.SGD(module.parameters(), 0.1, **options).step()


def load_through_a_tied_layer(module):
    linear = nn.Linear(5, 28)
    values = copy.deepcopy(linear.state_dict())
    linear.weight = module.weight_ih_l0
    linear.load_state_dict(values)


EDITS = {
    "optimizer": step,
    "fused optimizer": lambda module: step(module, fused=True),
    "tied": load_through_a_tied_layer,
    "one element": lambda module: module.weight_hh_l0.detach()[-1, -1].add_(1),
    "through data": lambda module: module.bias_hh_l0.data.zero_(),
    "new data": lambda module: setattr(module.weight_hh_l0, "data", torch.ones(28, 7)),
    "new parameter": lambda module: setattr(module, "bias_ih_l0", nn.Parameter(torch.ones(28))),
    "pruning": lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_frozen_module_keeps_its_weights_and_warns_of_a_change(edit):
    module = LSTM(5, 7).freeze()
    before = quietly(module)
    EDITS[edit](module)
    with torch.no_grad(), pytest.warns(UserWarning, match="_l0 has changed, but this frozen LSTM"):
        assert_same(call(module, X), before)
    assert_close(quietly(module.freeze()), quietly(module.unfreeze()))


@pytest.mark.parametrize("derive", [nn.utils.weight_norm, parametrizations.spectral_norm])
def test_derived_weights_warn_only_when_their_parts_change(derive):
    module = derive(GRU(5, 7), "weight_hh_l0").eval().freeze()
    assert_same(quietly(module), quietly(module))
    list(module.parameters())[-1].detach().add_(1)
    with torch.no_grad(), pytest.warns(UserWarning, match="frozen GRU"):
        module(X)


def test_what_changes_no_weight_or_packs_again_does_not_warn():
    module, other = GRU(5, 7).freeze(), GRU(5, 7)
    module(X)[0].sum().backward()
    quietly(module.share_memory())
    module.load_state_dict(other.state_dict())
    with torch.inference_mode():
        made_for_inference = copy.deepcopy(module).freeze()
    for each in (module, copy.deepcopy(module), made_for_inference):
        assert_close(quietly(each), quietly(other))
    step(module)
    with torch.no_grad(), pytest.warns(UserWarning, match="frozen"):
        module(X)


@pytest.mark.parametrize("options", [{}, {"qconfig_spec": {nn.GRU}, "inplace": True}, {"qconfig_spec": {"0"}}])
def test_quantize_dynamic_warns_that_the_module_stays_in_float(options):
    model = convert(nn.Sequential(nn.GRU(5, 7)))
    with pytest.warns(UserWarning, match="quantization leaves rnnl's GRU in float"):
        small = torch.ao.quantization.quantize_dynamic(model, **options)
    assert_same(quietly(small[0]), quietly(model[0]))


def negative_view(tensor, dense=True):
    return (-tensor)._neg_view() if dense else torch.complex(tensor, -tensor).conj().imag


@pytest.mark.parametrize("kind", ["projection", "gru"])
def test_parameters_and_states_with_the_negative_bit(kind):
    module, oracle = twins(kind)
    module.load_state_dict({name: negative_view(it) for name, it in module.state_dict().items()}, assign=True)
    assert all(parameter.is_neg() for parameter in module.parameters())
    states = list(map(negative_view, random_states(module, 3)))
    check(module, oracle, negative_view(X), states, [4, 1, 2])
    expected = call(oracle, X.double())
    assert_close(quietly(module), expected)
    assert_close(quietly(module.freeze()), expected)


@pytest.mark.parametrize("dense", [True, False])
def test_gradients_and_saved_tensors_with_the_negative_bit(dense):
    def loss(outputs):
        for output in outputs:
            output.register_hook(lambda gradient: negative_view(gradient, dense))
        return sum(output.sin().sum() for output in outputs)

    module, oracle = twins("lstm")
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: it, lambda it: negative_view(it, dense) if it.is_floating_point() else it
    ):
        found = results(module, X, loss=loss)
    assert_close(found, results(oracle, X, loss=lambda outputs: sum(output.sin().sum() for output in outputs)))
