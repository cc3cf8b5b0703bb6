"""The oracle for Scan: the cell itself, in a Python loop."""

from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

from rnnl.frontends.torch import Scan

T, N, H = 5, 3, 6


class Made(nn.Module):
    """A cell whose forward is ``step(self, x, state)``."""

    def __init__(self, step, **members):
        super().__init__()
        self.step, self.lin = step, nn.Linear(H, H)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, state):
        return self.step(self, x, state)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, slope):
        ctx.save_for_backward(v)
        ctx.slope, spikes = slope, torch.zeros_like(v)
        spikes[v > 0] = 1.0
        return spikes

    @staticmethod
    def backward(ctx, gradient):
        (v,) = ctx.saved_tensors
        gradient = gradient.clone()
        gradient[v.abs() > 1] = 0
        return gradient / (ctx.slope * v.abs() + 1) ** 2, None


def loop(cell, x, state, *, constants=None, lengths=None, mask=None, resets=None, reverse=False):
    steps, batch = tree_leaves(x)[0].shape[:2]
    if lengths is not None:
        mask = torch.arange(steps)[:, None] < torch.as_tensor(lengths)
        resets = None if resets is None else resets & mask

    def pick(flags, a, b):
        return torch.where(flags.reshape(batch, *[1] * (a.dim() - 1)).to(a.device), a, b)

    outputs = {}
    for t in range(steps)[:: -1 if reverse else 1]:
        if resets is not None and t + reverse < steps:
            state = tree_map(lambda it, t=t: pick(~resets[t + reverse], it, 0), state)
        result = cell(tree_map(lambda it, t=t: it[t], x), state, *([] if constants is None else [constants]))
        y, new = (tree_leaves(result)[0], result) if tree_structure(result) == tree_structure(state) else result
        if mask is not None:
            y = tree_map(lambda it, t=t: pick(mask[t], it, 0), y)
            new = tree_map(lambda a, b, t=t: pick(mask[t], a, b), new, state)
        outputs[t], state = y, new
    return tree_map(lambda *parts: torch.stack(parts), *[outputs[t] for t in range(steps)]), state


def check(scan, x=None, state=None, *, run=None, others=(), tolerance=2e-5, **options):
    """Outputs, and every gradient, against the loop's. ``scan`` may be a cell."""
    scan = scan if isinstance(scan, Scan) else Scan(scan)
    x, state = torch.randn(T, N, H) if x is None else x, torch.randn(N, H) if state is None else state
    x, state = tree_map(lambda it: it.detach().requires_grad_(it.is_floating_point()), (x, state))
    leaves = [it for it in (*tree_leaves((x, state)), *scan.parameters(), *others) if it.requires_grad]
    found = []
    for results in ((scan if run is None else run)(x, state, **options), loop(scan.cell, x, state, **options)):
        seeded, gradients = torch.Generator().manual_seed(1), []
        if torch.is_grad_enabled():
            loss = sum((it * torch.randn(it.shape, generator=seeded).to(it)).sum() for it in tree_leaves(results))
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        found.append((results, gradients))
    assert tree_structure(found[0]) == tree_structure(found[1])
    for ours, theirs in zip(*map(tree_leaves, found)):
        scale = max(1, theirs.abs().max().item())
        torch.testing.assert_close(ours, theirs, atol=tolerance * scale, rtol=0)
    return scan


def check_in_float64(step, x, state, weights, constants=None, *, run=Scan, tolerance=5e-5, **options):
    """Outputs, and every gradient, against a float64 loop. ``step`` takes the weights first."""
    found = []
    for dtype in (torch.float32, torch.float64):

        def fresh(it, dtype=dtype):
            return it.detach().to(dtype).requires_grad_() if it is not None and it.is_floating_point() else it

        given = own_x, own_state, own_weights, own_constants = tree_map(fresh, (x, state, weights, constants))
        cell = partial(step, own_weights)
        scan = run(cell) if dtype is torch.float32 else partial(loop, cell)
        results = scan(own_x, own_state, constants=own_constants, **options)
        seeded = torch.Generator().manual_seed(1)
        loss = sum((it * torch.randn(it.shape, generator=seeded)).sum() for it in tree_leaves(results))
        leaves = [it for it in tree_leaves(given) if it is not None and it.requires_grad]
        found.append((results, torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()))
    assert tree_structure(found[0]) == tree_structure(found[1])
    for ours, theirs in zip(*map(tree_leaves, found)):
        theirs = theirs.float() if theirs.is_floating_point() else theirs
        atol = tolerance * max(1, theirs.abs().max().item()) if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)
