"""The modules' outputs and gradients are torch.nn's."""

import copy

import pytest
import torch
from helpers.pytorch.twins import (
    KINDS,
    assert_close,
    assert_same,
    call,
    check,
    check_random,
    passes,
    random_states,
    results,
    twins,
)

from rnnl.frontends.torch import convert

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def seed_and_poison():
    """With deterministic algorithms torch.empty is full of NaN, so that reading what was never written shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine the oracle's OpenMP threads wait for each other at every small operation."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", KINDS)
def test_random_configurations(kind, seed):
    check_random(kind, seed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["tanh", "lstm", "projection", "gru"])
def test_half_precision(kind, dtype):
    for seed in range(5):
        check_random(kind, seed, dtype)


@pytest.mark.parametrize("lengths", [None, [40, *range(10, 41)]], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_large_tensors(kind, lengths):
    torch.set_num_threads(2)
    module, oracle = twins(kind, 40, 176 if lengths else 20, bidirectional=True)
    check(module, oracle, torch.randn(40, 32, 40), random_states(module, 32), lengths)


LOSSES = {
    "broadcast": lambda outputs: sum(y.sum() for y in outputs),
    "transposed": lambda outputs: sum((y.permute(2, 1, 0).contiguous().flatten().cumsum(0) / 9).sum() for y in outputs),
    "last step": lambda outputs: outputs[0][-1].square().sum(),
    "h alone": lambda outputs: outputs[1].square().sum(),
    "last state alone": lambda outputs: outputs[-1][0].sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", ["projection", "gru"])
def test_strided_broadcast_and_absent_gradients(kind, loss):
    module, oracle = twins(kind, num_layers=2, bidirectional=True)
    check(module, oracle, torch.randn(4, 3, 5), random_states(module, 3), loss=LOSSES[loss])


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_strided_inputs_states_and_parameters(kind):
    module, oracle = twins(kind, bidirectional=True)
    module.weight_hh_l0.data = module.weight_hh_l0.data.t().contiguous().t()
    module.bias_ih_l0.data = module.bias_ih_l0.data.repeat_interleave(2)[::2]
    states = [state.expand(-1, 3, -1) for state in random_states(module, 1)]
    negated = torch.randn(4, 3, 5, dtype=torch.complex64).conj().imag
    for x in (torch.randn(11, 3, 9).permute(2, 1, 0)[1::2, :, 1::2], torch.randn(5).expand(4, 3, 5), negated):
        check(module, oracle, x, states)


@pytest.mark.parametrize("batch_first", [False, True])
def test_outputs_have_the_strides_of_torch(batch_first):
    module, oracle = twins("gru", batch_first=batch_first, bidirectional=True)
    x = torch.randn(4, 3, 5)
    assert [y.stride() for y in call(module, x)] == [y.stride() for y in call(oracle, x.double())]


def test_backward_in_eval_mode():
    module, oracle = twins("lstm", num_layers=2, dropout=0.5)
    check(module.eval(), oracle.eval(), torch.randn(4, 3, 5))


@pytest.mark.parametrize("lengths", [None, [2, 4, 3]], ids=["padded", "packed"])
@pytest.mark.parametrize("kind", ["tanh", "lstm", "gru"])
def test_dropout_repeats_and_draws_the_masks_of_torch(kind, lengths):
    module, oracle = twins(kind, num_layers=3, dropout=0.4, bidirectional=True, batch_first=True)
    x, states = torch.randn(3, 4, 5), random_states(module, 3)

    def seeded(each, seed):
        torch.manual_seed(seed)
        return results(each, x, states, lengths)

    assert_same(seeded(module, 1), seeded(module, 1))
    assert not torch.equal(seeded(module, 1)[0], seeded(module, 2)[0])
    assert_close(seeded(module, 1), seeded(oracle, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_float64_keeps_its_precision(kind):
    _, oracle = twins(kind)
    module, x = convert(copy.deepcopy(oracle)).freeze(), torch.randn(4, 3, 5)
    assert_same(results(module, x), results(oracle, x))


def test_an_empty_batch():
    module, oracle = twins("gru")
    assert_close(call(module, torch.randn(4, 0, 5)), call(oracle, torch.randn(4, 0, 5).double()))


def test_a_carried_state_and_two_calls_in_one_graph():
    module, oracle = twins("lstm", num_layers=2)
    x = torch.randn(6, 2, 5)

    def stepwise(each, x):
        state, total = None, 0
        for step in x.split(1):
            y, state = each(step, state)
            total = total + y.square().sum()
        first = torch.autograd.grad(total, list(each.parameters()), retain_graph=True)
        return [*first, *torch.autograd.grad(total, list(each.parameters()))]

    assert_close(stepwise(module, x), stepwise(oracle, x.double()))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}, {"bias": False}], ids=str)
@pytest.mark.parametrize("kind", ["relu", "projection", "gru"])
def test_a_stream_of_small_calls(kind, options, frozen):
    module, oracle = twins(kind, num_layers=2, **options)
    states, found, expected = random_states(module, 2), [], []
    for step in range(8):
        if step % 3 == 0:
            for each in (module, oracle):
                each.weight_hh_l1.data = each.weight_hh_l1.data.flip(0)
            if frozen:
                module.freeze()
        for parameter in () if frozen else (*module.parameters(), *oracle.parameters()):
            parameter.data.neg_()
        x = torch.randn(2, 2, 5)
        with torch.inference_mode() if step < 4 else torch.no_grad():
            expected += call(oracle, x.double(), [state.double() for state in states])
            y, *states = call(module, x, states)
        found += [y, *states]
    assert_close(found, expected)


def test_an_output_changed_in_place():
    module, oracle = twins("gru")
    y, _ = module(x := torch.randn(4, 3, 5))
    y.mul_(2).sum().backward()
    (2 * oracle(x.double())[0]).sum().backward()
    assert_close([p.grad for p in module.parameters()], [p.grad for p in oracle.parameters()])


@pytest.mark.parametrize("kind", ["projection", "gru"])
def test_a_skewed_packed_sequence_runs_in_groups(kind):
    module, oracle = twins(kind, num_layers=2, bidirectional=True)
    lengths = [2, 1, 90, 30, *[3] * 40, 29]
    check(module, oracle, torch.randn(90, 45, 5), random_states(module, 45), lengths)
    with torch.no_grad(), passes() as seen:
        call(module, torch.randn(90, 45, 5), [], lengths)
    assert len(seen) == 2


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_pack_of_one_length_is_read_where_it_lies(batch_first):
    theirs = torch.nn.LSTM(3, 5, 2, bidirectional=True, batch_first=batch_first)
    x = torch.randn(4, 4, 3, requires_grad=True)

    def results(module):
        y, (h, c) = module(torch.nn.utils.rnn.pack_padded_sequence(x, [4] * 4, batch_first))
        return y.data, h, c, torch.autograd.grad(y.data.square().sum() + c.sum(), [x, *module.parameters()])

    torch.testing.assert_close(results(convert(copy.deepcopy(theirs))), results(theirs))
