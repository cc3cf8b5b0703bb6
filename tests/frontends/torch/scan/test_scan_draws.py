"""Random draws in a step are new at every step, come from PyTorch's generator, and serve both passes."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, N, T, loop
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rnnl.frontends.torch import Scan

DRAWS = {
    "dropout": lambda h: F.dropout(h + 1, 0.25),
    "dropout in place": lambda h: F.dropout(h + 1, 0.25, inplace=True),
    "dropout of channels": lambda h: F.dropout1d(h[:, :, None] + 1, 0.25).squeeze(2),
    "alpha dropout": lambda h: F.alpha_dropout(h + 1, 0.25, True),
    "folded": lambda h: F.dropout(h.reshape(-1, 4).T + 1, 0.25).T.reshape(h.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randn": lambda h: torch.randn(h.shape),
    "two": lambda h: torch.rand(h.shape[0], 8) - torch.rand_like(h),
    "randint": lambda h: torch.randint(2, 7, h.shape),
    "uniform_": lambda h: h.new_empty(h.shape).uniform_(-2, 1),
    "bernoulli": lambda h: torch.bernoulli(torch.full_like(h, 0.2)),
    "gumbel": lambda h: F.gumbel_softmax(h + torch.arange(8) / 4),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_the_loops_distribution(name):
    def cell(x, h):
        return DRAWS[name](h), h

    arguments, scan = (torch.zeros(60, 50, 1), torch.zeros(50, 8)), Scan(cell)
    runs = []
    for seed in (0, 0, 0, 1):
        torch.manual_seed(seed)
        runs.append(scan(*arguments)[0])
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2]) and not torch.equal(runs[0], runs[3])
    ours, theirs = runs[0], loop(cell, *arguments)[0]
    assert ours.dtype == theirs.dtype
    spread = theirs.float().std().item()
    for statistic in (torch.mean, *(lambda y, axis=axis: y.std(axis).mean() for axis in range(3))):
        assert statistic(ours.float()).item() == pytest.approx(statistic(theirs.float()).item(), abs=0.05 * spread)


@pytest.mark.parametrize(
    "how", ["plain", "checkpoint", pytest.param("compiled", marks=needs_release("torch", (2, 13)))]
)
def test_backward_has_the_forward_passs_draws(how):
    linear, drop = nn.Linear(H, H), nn.Dropout(0.4)
    scan = Scan(lambda x, h: x + drop(linear(h).sigmoid()))
    run = {
        "plain": scan,
        "checkpoint": lambda *given: checkpoint(scan, *given, use_reentrant=False),
        "compiled": torch.compile(scan, backend="aot_eager", fullgraph=True),
    }[how]
    x, h = torch.randn(T, N, H), torch.randn(N, H, requires_grad=True)
    y, _ = run(x, h)
    kept = y != x
    assert 0.3 < kept.float().mean() < 0.9
    wanted, _ = loop(lambda x, h: x[0] + x[1] * linear(h).sigmoid() / 0.6, (x, kept), h)
    found = [(it, torch.autograd.grad(it.square().sum(), [h, *linear.parameters()])) for it in (y, wanted)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_dropout_follows_its_mode_and_its_rate():
    drop = nn.Dropout(0.5)
    scan, x, h = Scan(lambda x, h: drop(x)), torch.ones(T, N, H), torch.zeros(N, H)
    for drop.p in (0.5, 0.75, 0.875):
        assert scan(x, h)[0].unique().tolist() == [0, 1 / (1 - drop.p)]
    drop.eval()
    assert torch.equal(scan(x, h)[0], x)
