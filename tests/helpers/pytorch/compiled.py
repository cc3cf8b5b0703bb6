"""Compares a function under ``torch.compile(backend="rnnl")`` with the same function in eager PyTorch."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import rnnl

T, N, H = 12, 3, 8


class Net(nn.Module):
    """Has some layers for a function to use, which is then its ``forward``."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w, self.u, self.v = (nn.Linear(H, H) for _ in range(3))
        self.cell, self.lstm, self.gru = nn.GRUCell(H, H), nn.LSTM(H, H, 2), nn.GRU(H, H, batch_first=True)
        self.table, self.norm = nn.Embedding(H, H), nn.BatchNorm1d(H)
        self.gain = nn.Parameter(torch.rand(H))
        self.many = nn.Parameter(torch.randn(T, H, H) / 3)

    def step(self, x, h):
        return torch.tanh(self.w(x) + self.u(h))

    def forward(self, *arguments):
        return self.function(self, *arguments)


def met_by(run):
    """What a call gives, and the rows that it adds to ``usage()``: what was met, and why it was left."""
    before = {(row.what, row.reason): row.calls for row in rnnl.usage()}
    result = run()
    return result, [(row.what, row.reason) for row in rnnl.usage() if row.calls != before.get((row.what, row.reason))]


def observed(model, call, arguments, trains):
    """All that a program could see: results, their layouts, gradients, and what has become of its tensors."""
    arguments = [each.clone().requires_grad_(trains and each.is_floating_point()) for each in arguments]
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains):
        given = [each.clone() for each in arguments]
        results = tree_leaves(call(*given))
    seen = {"results": results, "arguments": given, "buffers": list(model.buffers()), "next draw": torch.rand(1)}
    seen["layouts"] = [[step for step, size in zip(each.stride(), each.shape) if size > 1] for each in results]
    seen["learn"] = [each.requires_grad for each in results]
    learning = [each for each in results if each.requires_grad]
    if learning:
        sources = [each for each in (*arguments, *model.parameters()) if each.requires_grad]
        seeds = [torch.randn(each.shape, dtype=each.dtype) for each in learning]
        seen["gradients"] = torch.autograd.grad(learning, sources, seeds, allow_unused=True)
    return seen


def compared(function, *arguments, trains=True, **options):
    """Asserts that nothing differs, twice, and returns the loops' rows of ``usage()``."""
    torch.compiler.reset()
    torch.manual_seed(0)
    arguments = arguments or (torch.randn(T, N, H), torch.randn(N, H))
    theirs = Net(function)
    ours = copy.deepcopy(theirs)
    call = torch.compile(ours, backend="rnnl", **options)
    rows = []
    for _ in range(2):
        got, met = met_by(lambda: observed(ours, call, arguments, trains))
        torch.testing.assert_close(got, observed(theirs, theirs, arguments, trains), rtol=1e-4, atol=2e-5)
        rows += met
    assert "graph" not in dict(rows), rows
    return [row for row in dict.fromkeys(rows) if row[0].startswith("loop")]
