"""``resets`` gives what torch.nn gives on each sequence by itself."""

import copy
import itertools

import pytest
import torch
from helpers.pytorch.twins import assert_close, call, random_states, twins, wavy_loss
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnl

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def piece_by_piece(oracle, x, states, resets, lengths):
    """Left to right, the first piece starts from the state unless it is reset; right to left, the last one does."""
    outputs, finals = [], []
    backwards = (torch.arange(len(states[0])) % 2 == 1).view(-1, 1, 1) & oracle.bidirectional
    for row, length in enumerate(lengths or [len(x)] * x.shape[1]):
        cuts, pieces = sorted({0, length, *resets[:length, row].nonzero().flatten().tolist()}), []
        for first, last in itertools.pairwise(cuts):
            kept = torch.where(backwards, last == length, first == 0 and not resets[0, row])
            pieces.append(call(oracle, x[first:last, row, None], [state[:, row, None] * kept for state in states]))
        outputs.append(
            torch.cat([*(piece[0] for piece in pieces), x.new_zeros(len(x) - length, *pieces[0][0].shape[1:])])
        )
        finals.append([torch.where(backwards, start, end) for start, end in zip(pieces[0][1:], pieces[-1][1:])])
    return [torch.cat(parts, 1) for parts in (outputs, *zip(*finals))]


def in_one_call(module, x, states, resets, lengths):
    hx = tuple(states) if module.mode == "LSTM" else states[0]
    if lengths:
        y, final = module(pack_padded_sequence(x, lengths, enforce_sorted=False), hx, resets=resets)
        y = pad_packed_sequence(y)[0]
    elif module.batch_first:
        y, final = module(x.transpose(0, 1), hx, resets=resets.T)
        y = y.transpose(0, 1)
    else:
        y, final = module(x, hx, resets=resets)
    return [y, *(final if module.mode == "LSTM" else [final])]


def with_gradients(run, module, x, states, *rest):
    x, *states = leaves = [it.to(module.weight_ih_l0.dtype).clone().requires_grad_() for it in (x, *states)]
    outputs = run(module, x, states, *rest)
    return [*outputs, *torch.autograd.grad(wavy_loss(outputs), [*leaves, *module.parameters()])]


@pytest.mark.parametrize("lengths", [None, [3, 6, 1], [2, 70, *[1] * 8]], ids=["padded", "packed", "skewed"])
@pytest.mark.parametrize(("kind", "options"), [("projection", {"bidirectional": True}), ("gru", {"batch_first": True})])
def test_outputs_and_gradients(kind, options, lengths):
    module, oracle = twins(kind, num_layers=2, **options)
    steps, batch, oracle.batch_first = max(lengths or [6]), len(lengths or "abc"), False
    x, states, resets = torch.randn(steps, batch, 5), random_states(module, batch), torch.rand(steps, batch) < 0.3
    resets[0, :2] = torch.tensor([True, False])
    expected = with_gradients(piece_by_piece, oracle, x, states, resets, lengths)
    assert_close(with_gradients(in_one_call, module, x, states, resets, lengths), expected)
    wide = with_gradients(in_one_call, copy.deepcopy(module).double(), x, states, resets * 0.5, lengths)
    torch.testing.assert_close(wide, expected, atol=1e-11, rtol=0)
    with torch.no_grad():
        for each in (module, copy.deepcopy(module).freeze()):
            assert_close(in_one_call(each, x, states, resets.numpy(), lengths), expected[: 1 + len(states)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_unbatched_with_dropout_and_no_nan_across_a_cut(dtype):
    module, _ = twins("lstm", dtype=dtype, num_layers=2, dropout=0.5)
    x = torch.randn(5, 5, dtype=dtype)

    def seeded(x, **keywords):
        torch.manual_seed(1)
        return module(x, **keywords)[0]

    torch.testing.assert_close(seeded(x, resets=[0] * 5), seeded(x))
    spoiled = seeded(x.index_fill(0, torch.tensor(1), torch.nan), resets=[0, 0, 0, 7, 0])
    assert spoiled[2].isnan().all() and torch.equal(spoiled[3:], seeded(x, resets=[0, 0, 0, 7, 0])[3:])


def test_resets_may_change_before_the_backward_pass():
    (module, _), x, resets = twins("gru"), torch.randn(4, 3, 5, requires_grad=True), torch.eye(4, 3).bool()
    totals = [module(x, resets=each)[0].sum() for each in (resets, resets.clone())]
    resets.zero_()
    assert torch.equal(*[torch.autograd.grad(total, x)[0] for total in totals])


@pytest.mark.parametrize("resets", [torch.zeros(3, 4), torch.zeros(4), torch.zeros(4, 3).to_sparse(), "no"])
def test_bad_resets(resets):
    with pytest.raises(rnnl.InvalidArguments, match="resets: expected"):
        twins("gru")[0](torch.zeros(4, 3, 5), resets=resets)
