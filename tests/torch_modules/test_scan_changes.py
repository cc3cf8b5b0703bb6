"""Scan never runs a stale trace, and traces no more often than it must."""

import copy
import io
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from loops import H, Made, N, T, check
from torch import nn

from rnnl.frontends.torch import Scan

SCALE = 1.0


@dataclass(slots=True)
class Options:
    shift: float = 0.0


class Cell(nn.Module):
    leak = 0.0

    def __init__(self):
        super().__init__()
        self.lin, self.act, self.options = nn.Linear(H, H), nn.Tanh(), {"nested": [Options()]}
        self.register_buffer("gain", torch.ones(H))
        self.array = np.zeros(H, "f4")

    def forward(self, x, h):
        z = self.lin(h) * self.gain + x * SCALE + self.options["nested"][0].shift + torch.tensor(self.array)
        return self.act(z + self.leak) if self.training else -self.act(z)


CHANGES = {
    "data": lambda cell, _: cell.lin.weight.data.mul_(2),
    "other data": lambda cell, _: setattr(cell.lin.weight, "data", torch.randn(H, H).T),
    "parameter": lambda cell, _: setattr(cell.lin, "weight", nn.Parameter(torch.randn(H, H))),
    "no bias": lambda cell, _: setattr(cell.lin, "bias", None),
    "frozen": lambda cell, _: cell.lin.bias.requires_grad_(False),
    "buffer": lambda cell, _: setattr(cell, "gain", torch.randn(H)),
    "mode": lambda cell, _: cell.eval(),
    "submodule": lambda cell, _: setattr(cell, "act", nn.Sigmoid()),
    "deep attribute": lambda cell, _: setattr(cell.options["nested"][0], "shift", 0.5),
    "array": lambda cell, _: cell.array.fill(0.5),
    "class": lambda cell, patch: patch.setattr(Cell, "leak", 0.5),
    "global": lambda cell, patch: patch.setattr(sys.modules[__name__], "SCALE", 2.0),
    "hook": lambda cell, _: cell.act.register_forward_hook(lambda module, args, result: -result),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts_at_the_next_call(name, monkeypatch):
    torch.manual_seed(0)
    scan = check(Cell())
    CHANGES[name](scan.cell, monkeypatch)
    check(scan)


def test_one_trace_serves_all_sizes_and_new_tensors():
    calls = []
    scan = Scan(Made(lambda self, x, h: calls.append(0) or torch.tanh(self.lin(h) + x)))
    scan(torch.randn(1, 1, H), torch.randn(1, H))
    traced = len(calls)
    for steps, batch in ((T, N), (2, 40), (H, H)):
        scan.cell.lin = nn.Linear(H, H)
        scan.eval().train()(torch.randn(steps, batch, H), torch.randn(batch, H))
    assert len(calls) == traced and "each step" in str(scan)
    check(scan)


def test_functional_call_gets_its_gradients():
    scan, other = check(nn.GRUCell(H, H)), Scan(nn.GRUCell(H, H))
    check(other, run=lambda *args: torch.func.functional_call(scan, dict(other.named_parameters()), args))
    check(scan)


def test_copies_and_pickles_have_their_own_parameters():
    scan = check(Cell())
    torch.save(scan, file := io.BytesIO())
    assert list(scan.state_dict()) == ["cell.gain", "cell.lin.weight", "cell.lin.bias"]
    assert b"rnnl.frontends.torch.scan" not in pickle.dumps(scan)
    for twin in (copy.deepcopy(scan), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        nn.init.normal_(twin.cell.lin.weight)
        check(twin)
    check(scan)
