"""Weights that are changed after freezing, passed over by quantization, or views with the negative bit."""

import copy
import warnings

import pytest
import torch
from helpers.pytorch.twins import assert_close, assert_same, call, check, random_states, results, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import rnnl
from rnnl.frontends.torch import GRU, convert, quantize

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


def step_on_one_element(module):
    """Neither a version nor a sample shows it."""
    weight = module.weight_hh_l0
    weight.grad = torch.zeros_like(weight)
    weight.grad[140, 5] = -50
    torch.optim.SGD([weight], 0.1, fused=True).step()


def resized(module, hidden):
    for name, parameter in nn.LSTM(5, hidden).named_parameters():
        setattr(module, name, parameter)
    module.hidden_size = hidden


def sliced(module):
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data[:32, :8] if name == "weight_hh_l0" else parameter.data[:32]
    module.hidden_size = 8


def as_an_attribute(module):
    del module.weight_ih_l0
    module.weight_ih_l0 = torch.randn(256, 5)


def load_through_a_tied_layer(module):
    linear = nn.Linear(5, 256)
    values = copy.deepcopy(linear.state_dict())
    linear.weight = module.weight_ih_l0
    linear.load_state_dict(values)


EDITS = {
    "optimizer": step,
    "fused optimizer": lambda module: step(module, fused=True),
    "tied": load_through_a_tied_layer,
    "one element": lambda module: module.weight_hh_l0.detach()[-1, -1].add_(1),
    "fused step on one element": step_on_one_element,
    "one bias through data": lambda module: module.bias_hh_l0.data[150].fill_(3),
    "a row through data": lambda module: module.weight_hh_l0.data[150].fill_(1),
    "a column through NumPy": lambda module: module.weight_hh_l0.detach().numpy()[:, 41].fill(1),
    "new data": lambda module: setattr(module.weight_hh_l0, "data", torch.randn(256, 64) / 8),
    "other strides": lambda module: setattr(module.weight_hh_l0, "data", module.weight_hh_l0.data.view(64, 256).t()),
    "new parameter": lambda module: setattr(module, "bias_ih_l0", nn.Parameter(torch.ones(256))),
    "pruning": lambda module: prune.l1_unstructured(module, "weight_hh_l0", 0.5),
    "attribute": as_an_attribute,
    "smaller": lambda module: resized(module, 8),
    "larger": lambda module: resized(module, 80),
    "sliced": sliced,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_frozen_module_follows_a_change(edit):
    oracle = nn.LSTM(5, 64)
    module = convert(copy.deepcopy(oracle), freeze=True)
    for each in (module, oracle):
        quietly(each)
        torch.manual_seed(1)
        EDITS[edit](each)
    for _ in range(2):
        assert_close(quietly(module), quietly(oracle))
    assert module.frozen


@pytest.mark.parametrize(("inputs", "hidden"), [(60, 40), (700, 4), (64, 16)])
@torch.no_grad()
def test_every_row_and_column_is_sampled(inputs, hidden):
    module = GRU(inputs, hidden).freeze()
    weight, watch = module.weight_ih_l0.data, module._packed.watch
    for line in (*weight, *weight.t()):
        line.neg_()
        assert not watch.is_unchanged(list(module.parameters()))
        line.neg_()
    assert watch.is_unchanged(list(module.parameters()))


class Scaled(nn.Module):
    gain = 1.0

    def forward(self, weight):
        return self.gain * weight


@pytest.mark.parametrize(
    ("derive", "edit"),
    [
        (nn.utils.weight_norm, lambda module: module.weight_hh_l0_v.data[9, 3].add_(1)),
        (parametrizations.spectral_norm, lambda module: module.parametrizations.weight_hh_l0.original.data.neg_()),
        (prune.identity, lambda module: module.weight_hh_l0_mask[9].zero_()),
        (
            lambda *where: parametrize.register_parametrization(*where, Scaled()),
            lambda module: setattr(module.parametrizations.weight_hh_l0[0], "gain", 2.0),
        ),
    ],
)
def test_a_frozen_module_follows_derived_weights(derive, edit):
    found = []
    for make in (lambda: GRU(5, 7).freeze(), lambda: nn.GRU(5, 7)):
        torch.manual_seed(0)
        module = derive(make(), "weight_hh_l0").eval()
        before = quietly(module)
        edit(module)
        found.append(before + quietly(module))
    assert_close(*found)


@torch.no_grad()
def test_a_frozen_module_under_functional_call():
    oracle = nn.LSTM(5, 64)
    module = convert(copy.deepcopy(oracle), freeze=True)
    others = nn.LSTM(5, 64)
    for weights in (dict(others.named_parameters()), others.state_dict(), {"bias_hh_l0": torch.ones(256)}, {}):
        torch.testing.assert_close(*(torch.func.functional_call(each, weights, X) for each in (module, oracle)))


def test_it_packs_only_after_a_change():
    module, other = GRU(5, 7).freeze(), GRU(5, 7)
    packed = module._packed
    module(X)[0].sum().backward()
    with torch.inference_mode():
        quietly(module)
    quietly(module)
    assert module._packed is packed
    quietly(module.share_memory())
    module.load_state_dict(other.state_dict())
    with torch.inference_mode():
        made_for_inference = copy.deepcopy(module).freeze()
    for each in (module, copy.deepcopy(module), made_for_inference):
        assert_close(quietly(each), quietly(other))
        packed = each._packed
        quietly(each)
        assert each._packed is packed


MAKERS = {
    "live": convert,
    "frozen": lambda module: convert(module, freeze=True),
    "int8": lambda module: quantize(module, [torch.randn(200, 3, 5)]),
}
FORMS = {"hidden_size": 8, "input_size": 4, "num_layers": 3, "bidirectional": True, "proj_size": 3, "mode": "GRU"}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("maker", MAKERS)
@torch.no_grad()
def test_a_form_that_its_weights_do_not_fit_is_refused(maker, name):
    module = MAKERS[maker](nn.LSTM(5, 64, 2))
    expected, before = quietly(module), getattr(module, name)
    setattr(module, name, FORMS[name])
    with pytest.raises(rnnl.InvalidArguments, match=r"(weight|parameters).*: expected"):
        module(X[..., : module.input_size])
    setattr(module, name, before)
    assert_same(quietly(module), expected)


@pytest.mark.parametrize("maker", MAKERS)
@torch.no_grad()
def test_weights_that_shrink_are_refused(maker):
    module = MAKERS[maker](nn.LSTM(5, 64))
    weight = next(iter(module.state_dict(keep_vars=True).values()))
    quietly(module), quietly(module)
    whole, weight.data = weight.data, weight.data[:, :2]
    with pytest.raises(rnnl.InvalidArguments, match="_l0: expected"):
        module(X)
    weight.data = whole
    quietly(module), quietly(module)
    weight.untyped_storage().resize_(8)
    with pytest.raises(rnnl.InvalidArguments, match="too small"):
        module(X)


INT8_EDITS = {
    "one element": lambda module: module.weights_iter_l0[0, 9, 2, 5].fill_(127),
    "a unit through data": lambda module: module.weights_iter_l0.data[:, :, 2, 5].fill_(127),
    "a row through data": lambda module: module.weights_iter_l0.data[:, 33].fill_(127),
    "a scale through data": lambda module: module.weights_layer_l0_scales.data[0, 2, 60].fill_(10),
    "a new bias": lambda module: setattr(module, "bias_l0", module.bias_l0 + 1),
    "no bias": lambda module: setattr(module, "bias", False),
    "fewer layers": lambda module: setattr(module, "num_layers", 1),
}


@pytest.mark.parametrize("edit", INT8_EDITS)
def test_an_int8_module_follows_a_change(edit):
    module = MAKERS["int8"](nn.LSTM(5, 64, 2))
    before = quietly(module)
    INT8_EDITS[edit](module)
    assert_same(after := quietly(module), quietly(copy.deepcopy(module)))
    assert not all(map(torch.equal, after, before))


def test_an_int8_cell_that_is_given_another_form():
    oracle = nn.RNNCell(5, 8, nonlinearity="relu")
    with pytest.warns(UserWarning, match="too short"):
        cell, other = (quantize(each, [X[0]]) for each in (nn.RNNCell(5, 64), oracle))
    cell(X[0])
    for name, buffer in other.named_buffers():
        setattr(cell, name, buffer)
    cell.hidden_size, cell.nonlinearity = 8, "relu"
    torch.testing.assert_close(cell(X[1]), oracle(X[1]), atol=0.03, rtol=0)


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
