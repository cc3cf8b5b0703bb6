"""Gradients that nobody gives or needs cost nothing, and the others are torch.nn's."""

import copy
import itertools
import random

import pytest
import torch
from helpers.pytorch.twins import KINDS, assert_close, call, random_states, twins, wavy_loss
from torch import nn

import rnnl
from rnnl.frontends.shared.runner import Runner
from rnnl.frontends.shared.stacks import Gradients
from rnnl.frontends.torch import convert
from rnnl.frontends.torch.modules import eager

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

WAYS = ["requires_grad", "grad", "inputs"]  # to say which gradients are needed
X = torch.linspace(-1, 1, 60).view(4, 3, 5)


@pytest.fixture(autouse=True)
def seed_and_poison():
    """With deterministic algorithms torch.empty is full of NaN, so that reading what was never written shows."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.fixture
def asked(monkeypatch):
    """What the runners are asked for in each backward pass."""
    seen, backward = [], Runner.backward
    monkeypatch.setattr(Runner, "backward", lambda runner, which: seen.append(which) or backward(runner, which))
    return seen


@pytest.fixture
def as_if_large(monkeypatch):
    """Only a large call asks which gradients ``autograd.grad`` or ``backward(inputs=...)`` wants."""
    monkeypatch.setattr(eager, "_WORTH_ASKING", 0)


def subset(rng, count):
    """Truth values, of which at least one is true."""
    chosen, share = rng.randrange(count), rng.choice([0, 0.3, 0.8])
    return [position == chosen or rng.random() < share for position in range(count)]


def gradients(module, loss, given, wanted, way):
    """The gradients of the given tensors and the parameters, with None for those that get none."""
    given = [tensor.to(next(module.parameters()), copy=True) for tensor in given]
    leaves = [*given, *module.parameters()]
    for leaf, is_wanted in zip(leaves, wanted, strict=True):
        leaf.requires_grad_(is_wanted or way != "requires_grad")
    chosen = list(itertools.compress(leaves, wanted))
    total = loss(module, *given)
    if not total.requires_grad:
        return [None] * len(leaves)
    if way == "grad":
        return torch.autograd.grad(total, chosen, allow_unused=True)
    total.backward(inputs=chosen if way == "inputs" else None)
    return [leaf.grad for leaf in leaves]


def assert_same_gradients(found, expected):
    assert [it is None for it in found] == [it is None for it in expected]
    assert_close(*([it for it in each if it is not None] for each in (found, expected)))


def check_subsets(kind, seed, way, compiled=lambda function: function):
    rng = random.Random(f"{kind}{seed}{way}")
    options = {name: rng.random() < 0.5 for name in ("bidirectional", "batch_first", "bias")}
    module, oracle = twins(kind, rng.choice([3, 19]), 19, num_layers=rng.randint(1, 3), **options)
    steps, batch = rng.choice([1, 2, 5, 70]), rng.choice([1, 2, 7])
    x = torch.randn(*((batch, steps) if module.batch_first else (steps, batch)), module.input_size)
    given = [x, *(random_states(module, batch) if rng.random() < 0.6 else [])]
    lengths = [rng.randint(1, steps) for _ in range(batch)] if seed % 4 == 3 else None
    used = subset(rng, 2 + (module.mode == "LSTM"))
    wanted = subset(rng, len(given) + len(list(module.parameters())))

    def loss(each, x, *states):
        return wavy_loss(list(itertools.compress(call(each, x, states, lengths), used)))

    found = gradients(module, compiled(loss), given, wanted, way)
    assert_same_gradients(found, gradients(oracle, loss, given, wanted, way))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_subsets(kind, way, seed, as_if_large):
    check_subsets(kind, seed, way)


@pytest.fixture
def compiled():
    if torch.__version__ < "2.13":
        pytest.skip("the modules run between graphs")
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        yield lambda function: torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["projection", "gru"])
def test_random_subsets_in_a_compiled_graph(kind, seed, compiled):
    check_subsets(kind, seed, "requires_grad", compiled)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["RNNCell", "LSTMCell", "GRUCell"])
def test_random_subsets_in_a_step_loop(name, way, seed):
    rng = random.Random(f"{name}{seed}{way}")
    oracle = getattr(nn, name)(5, 7)
    cell = convert(copy.deepcopy(oracle))
    given = [X, *torch.randn(1 + (name == "LSTMCell"), 3, 7)]
    used, wanted = subset(rng, len(given) - 1), subset(rng, len(given) + 4)

    def loss(each, xs, *states):
        for x in xs:
            states = each(x, states) if name == "LSTMCell" else (each(x, *states),)
        return wavy_loss(itertools.compress(states, used))

    found = gradients(cell, loss, given, wanted, way)
    assert_same_gradients(found, gradients(oracle.double(), loss, given, wanted, way))


def last_h(module, x, *states):
    return call(module, x, states)[1].sum()


@pytest.mark.parametrize("way", [*WAYS, "compiled"])
def test_only_what_is_needed_is_asked_for(way, asked, request, as_if_large):
    module, _ = twins("projection")
    loss = request.getfixturevalue("compiled")(last_h) if way == "compiled" else last_h
    wanted = [False, False, True, False, True, True, True, False]  # c_0, weight_hh and the biases
    gradients(module, loss, [X, *random_states(module, 3)], wanted, "requires_grad" if way == "compiled" else way)
    assert asked == [Gradients(False, (True, False), False, (False, True), frozenset({0, 2}))]


def test_a_step_loop_sums_only_the_weights_that_learn(asked):
    cell, state = convert(nn.GRUCell(5, 7)), None
    cell.weight_ih.requires_grad_(False)
    for x in X:
        state = cell(x, state)
    state.square().sum().backward()
    assert [(it.x, it.frozen, it.adds) for it in asked] == [(False, {0}, adds) for adds in (False, True, True, False)]


def test_each_pass_over_a_step_loop_asks_for_its_own_weights(asked):
    cell = convert(nn.GRUCell(5, 7))
    state = torch.ones(3, 7, requires_grad=True).tanh()
    for x in X:
        state = cell(x, state)
    loss = state.square().sum()
    for parameter in (cell.weight_ih, cell.weight_hh):
        torch.autograd.grad(loss, parameter, retain_graph=True)
    assert [it.frozen for it in asked] == [{1, 2, 3}] * 4 + [{0, 2, 3}] * 4


def test_a_pass_that_needs_nothing_runs_nothing(asked, as_if_large):
    y, _ = convert(nn.GRU(5, 7))(X)
    y.sum().backward(inputs=[y])
    assert y.grad.eq(1).all() and not asked


@pytest.mark.parametrize("with_h", [False, True], ids=["plain", "after checks"])
def test_a_batch_first_gradient_is_read_where_it_lies(with_h, asked):
    module, oracle = twins("lstm", num_layers=2, bidirectional=True, batch_first=True)

    def loss(each, x):
        y, (h, _) = each(x)
        return y[:, -1].square().sum() + (h.sum() if with_h else 0)  # h's gradient is broadcast, and needs a copy

    found, expected = (gradients(each, loss, [X], [True] * 17, "grad") for each in (module, oracle))
    assert_same_gradients(found, expected)
    assert [it.y_tag for it in asked] == ["ntc"]


@pytest.mark.parametrize(
    ("seed", "wanted", "name"),
    [
        (None, [True] * 5, "incoming"),
        (torch.ones(1, 3, 7), [True], "wanted"),
        (torch.ones(1, 3, 7), [False] * 5, "wanted"),
    ],
)
def test_the_backward_operator_refuses_a_call_that_makes_no_sense(seed, wanted, name):
    module = convert(nn.GRU(5, 7))
    form = module._form()
    forward = X, [], list(module.parameters()), None, form.mode, list(form[1:])
    with torch.no_grad(), pytest.raises(rnnl.InvalidArguments, match=name):
        torch.ops.rnnl.recurrence_backward(*forward, torch.empty(0, dtype=torch.uint8), [None, seed], wanted)
