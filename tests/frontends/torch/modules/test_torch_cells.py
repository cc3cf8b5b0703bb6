"""RNNCell, LSTMCell and GRUCell give what torch.nn's give in float64."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers.pytorch.twins import assert_close, passes, wavy_loss
from torch import nn
from torch.nn.utils import parametrizations, prune

import rnnl
from rnnl.frontends import torch as ours

CELLS = {
    "tanh": lambda **more: nn.RNNCell(5, 7, **more),
    "relu": lambda **more: nn.RNNCell(5, 7, nonlinearity="relu", **more),
    "lstm": lambda **more: nn.LSTMCell(5, 7, **more),
    "gru": lambda **more: nn.GRUCell(5, 7, **more),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def twins(kind, **options):
    cell = CELLS[kind](**options)
    return ours.convert(copy.deepcopy(cell)), cell.double()


def loop(cell, xs):
    state, states = None, []
    for x in xs.to(next(cell.parameters()).dtype):
        state = cell(x, state)
        states += state if isinstance(cell, nn.LSTMCell) else [state]
    return states


def results(cell, xs, loss=wavy_loss):
    xs = xs.to(next(cell.parameters()).dtype).clone().requires_grad_()
    states = loop(cell, xs)
    return [*states, *torch.autograd.grad(loss(states), [xs, *cell.parameters()])]


@pytest.mark.parametrize(("batch", "bias"), [((), True), ((1,), False), ((17,), True)])
@pytest.mark.parametrize("kind", CELLS)
def test_a_loop(kind, batch, bias):
    (cell, oracle), xs = twins(kind, bias=bias), torch.randn(3, *batch, 5)
    assert type(cell) is getattr(ours, type(oracle).__name__)
    with passes() as seen:
        for loss in (wavy_loss, lambda states: states[-1].sum()):
            assert_close(results(cell, xs, loss), results(oracle, xs, loss))
        with torch.no_grad():
            for each in (cell, pickle.loads(pickle.dumps(cell.freeze())), cell):
                assert_close(loop(each, xs), loop(oracle, xs))
    assert [name for name, _ in seen] == (["train"] * 3 + ["backward"] * 3) * 2 + ["infer"] * 9


def test_strides_and_half_precision():
    (cell, oracle), xs = twins("lstm"), torch.randn(5, 4, 3).permute(2, 1, 0)
    assert_close(results(cell, xs), expected := results(oracle, xs))
    assert_close(results(cell.bfloat16(), xs), expected, torch.bfloat16)


EDITS = {
    "weight norm": lambda cell: parametrizations.weight_norm(cell, "weight_hh"),
    "pruning": lambda cell: prune.l1_unstructured(cell, "bias_ih", 0.5),
    "one bias": lambda cell: setattr(cell, "bias_hh", None),
    "no bias": lambda cell: [setattr(cell, name, None) for name in ("bias_ih", "bias_hh")],
    "transposed": lambda cell: setattr(cell.weight_hh, "data", cell.weight_hh.data.t()),
    "negated": lambda cell: setattr(cell.weight_hh, "data", cell.weight_hh.data._neg_view()),
    "shared": lambda cell: cell.weight_ih.share_memory_().data.add_(1),
    "nonlinearity": lambda cell: setattr(cell, "nonlinearity", "relu"),
}


@pytest.mark.parametrize("kind", [np.int64, np.uint8, torch.tensor])
def test_sizes_that_are_not_python_integers(kind):
    """They must not spoil an ordinary cell of the same sizes either."""
    x, units = torch.randn(2, 3), {np.int64: 11, np.uint8: 13, torch.tensor: 12}[kind]
    for size in (kind, int):
        plain = nn.GRUCell(size(3), size(units))
        for cell in (ours.convert(copy.deepcopy(plain)), ours.GRUCell(size(3), size(units)).freeze()):
            cell.load_state_dict(plain.state_dict())
            with torch.no_grad():
                torch.testing.assert_close(cell(x), plain(x))
    layers = nn.LSTM(3, units, kind(2), proj_size=np.int32(2))
    torch.testing.assert_close(ours.convert(copy.deepcopy(layers))(x), layers(x))
    cell.hidden_size = float(units)
    with pytest.raises(rnnl.InvalidArguments, match="hidden_size: expected an integer"):
        cell(x)


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_after_a_call_counts(edit):
    (cell, oracle), xs = twins("tanh"), torch.randn(3, 2, 5)
    loop(cell, xs), EDITS[edit](cell), EDITS[edit](oracle)
    assert_close(results(cell, xs), results(oracle, xs))


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_frozen_cell_follows_a_change(edit):
    (cell, oracle), xs = twins("tanh"), torch.randn(3, 2, 5)
    loop(cell.freeze(), xs), EDITS[edit](cell), EDITS[edit](oracle)
    assert_close(loop(cell, xs), loop(oracle, xs))


@pytest.mark.parametrize("kind", ["relu", "lstm"])
@torch.no_grad()
def test_from_torch_and_scan_take_a_converted_cell(kind):
    (cell, oracle), xs = twins(kind), torch.randn(3, 2, 5)
    expected = torch.stack(loop(oracle, xs)[:: 1 + (kind == "lstm")])
    loop(cell, xs)
    np.testing.assert_allclose(rnnl.from_torch(cell)(xs.numpy())[0], expected, atol=1e-5)
    zeros = torch.zeros(2, 7)
    assert_close(ours.Scan(cell)(xs, (zeros, zeros) if kind == "lstm" else zeros)[:1], [expected])


X, H = torch.zeros(3, 5), torch.zeros(3, 7)
BAD_CALLS = [
    ("input_size = 5", H, None),
    ("input: expected", X[None], None),
    ("input: expected", X[0, 0], None),
    ("input: expected a tensor", X.numpy(), None),
    ("pair", X, H),
    ("pair", X, ()),
    ("h_0: expected shape \\(3, 7\\)", X, (H[:1], H)),
    ("c_0: expected shape \\(7,\\)", X[0], (H[0], H[:1])),
    ("c_0: expected torch.float32", X, (H, H.double())),
    ("weight_ih: expected torch.float16", X.half(), None),
]


@pytest.mark.parametrize(("message", "input", "hx"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_calls(message, input, hx):
    for cell in (ours.LSTMCell(5, 7), ours.LSTMCell(5, 7).freeze()):
        with pytest.raises(rnnl.InvalidArguments, match=message), torch.no_grad():
            cell(input, hx)
