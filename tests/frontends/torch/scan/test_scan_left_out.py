"""Scan neither computes nor allocates a gradient that nothing requires."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, N, T, loop
from torch import nn

from rnnl.frontends.torch import Scan
from rnnl.frontends.torch.scan.launches import Launch


@pytest.mark.parametrize("required", ["x", "h", "c", "weight_hh", "bias_ih", "x weight_ih", "c weight_ih bias_hh"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_release("torch", (2, 13)))])
def test_only_required_gradients_are_made(required, compiled, monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    scan = Scan(nn.LSTMCell(H, H))
    x, h, c = torch.randn(T, N, H), torch.randn(N, H), torch.randn(N, H)
    named = {"x": x, "h": h, "c": c, **dict(scan.cell.named_parameters())}
    for name, tensor in named.items():
        tensor.requires_grad_(name in required.split())
    leaves = [named[name] for name in required.split()]
    y, _ = (torch.compile(scan, fullgraph=True, backend="aot_eager") if compiled else scan)(x, (h, c))

    runs, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self, *args: runs.append((self, run(self, *args))) or runs[-1][1])
    ours = torch.autograd.grad(y.square().sum(), leaves)
    torch.testing.assert_close(ours, torch.autograd.grad(loop(scan.cell, x, (h, c))[0].square().sum(), leaves))
    ((launch, made),) = runs
    written = [name for name in launch.one_pass.args if name.startswith(("diff_src", "diff_weights"))]
    assert len(made) == len(written) == len(leaves)
