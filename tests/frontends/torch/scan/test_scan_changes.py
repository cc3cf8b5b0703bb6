"""Scan never runs a stale trace, and traces no more often than it must."""

import collections
import concurrent.futures
import copy
import io
import itertools
import os
import pickle
import sys
import threading
import tracemalloc
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers.pytorch.loops import H, Made, N, T, check, loop
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from rnnl.frontends.torch import Scan
from rnnl.frontends.torch.scan import traces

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


@pytest.fixture
def programs(monkeypatch):
    """The programs that are made during a test."""
    made, make = [], traces.Program
    monkeypatch.setattr(traces, "Program", lambda *args: made.append(make(*args)) or made[-1])
    return made


def test_one_program_serves_all_sizes_and_new_tensors(programs):
    calls = []
    scan = Scan(Made(lambda self, x, h: calls.append(0) or torch.tanh(self.lin(h) + x)))
    scan(torch.randn(1, 1, H), torch.randn(1, H))
    calls.clear()
    for steps, batch in ((T, N), (2, 40), (H, H)):
        scan.cell.lin = nn.Linear(H, H)
        scan.eval().train()(torch.randn(steps, batch, H), torch.randn(batch, H))
    assert len(calls) == 3 and len(programs) == 1 and "each step" in str(scan)
    check(scan)


def test_a_number_counts_by_any_route(monkeypatch):
    config, owner, queue = types.ModuleType("config"), nn.Module(), collections.deque([1.0])
    config.gain = owner.gain = 1.0
    monkeypatch.setenv("GAIN", "1")

    def step(self, x, h):
        gain = self.config.gain * self.owner().gain * queue[-1] * float(os.environ["GAIN"]) * self.scale.item()
        return torch.tanh(h * torch.tensor([self.scale] * H) + x * gain)

    scan = check(Made(step, config=config, owner=weakref.ref(owner), scale=torch.tensor(1.0)))
    for change in (
        lambda: setattr(config, "gain", 2.0),
        lambda: setattr(owner, "gain", 0.3),
        lambda: queue.append(-1.0),
        lambda: monkeypatch.setenv("GAIN", "3"),
        lambda: scan.cell.scale.fill_(0.5),
    ):
        change()
        check(scan)


def test_a_branch_on_a_weight_and_a_buffer_of_indices():
    def step(self, x, h):
        return (h + x if self.switch.sum() > 0 else h - x)[:, self.order]

    scan = check(Made(step, switch=torch.ones(2), order=torch.arange(H).roll(1)))
    scan.cell.switch.neg_()
    check(scan)
    scan.cell.order.copy_(torch.arange(H).roll(2))
    check(scan)


def annealed(self, x, h):
    z = F.leaky_relu(self.lin(h) + x / self.number, self.number) + self.lin.bias * self.number
    z = torch.add(z.clamp(-self.number, 1 + self.number), x, alpha=self.number) * self.count
    z = torch.where(z > self.number, z, self.number) + F.layer_norm(z, (H,), eps=self.number)
    z[z > 2] = self.number
    return torch.lerp(h, torch.tanh(z), 1 - self.number) * (x.abs() + 1) ** -self.number + self.number**x


def test_an_annealed_number_compiles_nothing_more(programs):
    scan = Scan(Made(annealed))
    for count in range(1, 7):
        scan.cell.number, scan.cell.count = 0.9**count, count
        check(scan)
        if count == 2:
            programs.clear()
    assert not programs


def test_a_number_that_decides_the_operations():
    scan = Scan(Made(lambda self, x, h: F.dropout(h + x, self.rate) / (h + x).norm(self.order, -1, True), rate=0.0))
    for scan.cell.order in (2.0, 1.0, 2.0):
        check(scan)
    scan.cell.rate = 0.5
    assert 0.2 < (scan(torch.ones(T, N, H), torch.ones(N, H))[0] == 0).float().mean() < 0.8


def test_a_slope_that_only_backward_reads():
    class Spike(torch.autograd.Function):
        slope = 1.0
        forward = staticmethod(lambda ctx, v: ctx.save_for_backward(v) or (v > 0).float())
        backward = staticmethod(lambda ctx, gradient: gradient / (Spike.slope * ctx.saved_tensors[0].abs() + 1))

    scan = Scan(Made(lambda self, x, h: 0.5 * h + Spike.apply(self.lin(h) + x)))
    for Spike.slope in (1.0, 5.0, 25.0):
        check(scan)


def test_a_step_may_count_its_calls():
    def step(self, x, h):
        self.calls += 1
        return h + x

    scan = Scan(Made(step, calls=0))
    for calls in (2, 3):
        assert scan(torch.ones(T, N, H), torch.zeros(N, H))[1].eq(T).all() and scan.cell.calls == calls


def test_nothing_of_the_cells_is_copied_or_undone():
    cell, stop, count = nn.GRUCell(H, H), threading.Event(), itertools.count()
    cell.history, cell.replay = [], np.zeros((8, 2**20), "f4")
    scan = check(nn.GRUCell(H, H))
    scan.cell = cell

    def append():
        while not stop.wait(0.0005):
            cell.history.append(next(count))

    writer = threading.Thread(target=append)
    writer.start()
    tracemalloc.start()
    try:
        for row in range(3):
            cell.replay[row] = 1
            check(scan)
        assert tracemalloc.get_traced_memory()[1] < cell.replay.nbytes / 2
    finally:
        tracemalloc.stop()
        stop.set()
        writer.join()
    assert len(cell.history) == next(count)


def test_caches_that_the_first_step_fills():
    def step(self, x, h):
        self.transposed = self.other.weight.T if self.transposed is None else self.transposed
        return torch.tanh(self.lin(h) + x @ self.transposed)

    cell = Made(step, other=nn.Linear(H, H), transposed=None)
    parametrizations.weight_norm(cell.lin)
    x, h = torch.randn(T, N, H), torch.randn(N, H)
    with parametrize.cached():
        ours, theirs = Scan(cell)(x, h)[0], loop(cell, x, h)[0]
    leaves = [cell.other.weight, *cell.lin.parameters()]
    gradients = [torch.autograd.grad(y.sum(), leaves, retain_graph=True) for y in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]))


def test_threads_share_a_scan():
    scan, xs, h = Scan(Cell()), torch.randn(8, T, N, H), torch.randn(N, H)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda x: scan(x, h), xs)), [loop(scan.cell, x, h) for x in xs])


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
