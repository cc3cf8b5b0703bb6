"""Second-order and batched gradients, against the cell in a Python loop."""

import gc
import weakref
from functools import partial

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, Made, N, Spike, T, loop
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import rnnl
from rnnl.frontends.torch import Scan


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def two_orders(results, leaves):
    loss = sum(it.float().sin().sum() for it in tree_leaves(results))
    first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    return first, torch.autograd.grad(sum(it.sin().sum() for it in first), leaves, materialize_grads=True)


def check_twice(scan, run=None, batch=N, tolerance=1e-4, **options):
    """The state comes of a parameter, whose gradient must not count twice."""
    x = torch.randn(T, batch, H, requires_grad=True)
    found = [
        two_orders(it(x, x[0] * scan.cell.lin.bias, **options), [x, *scan.parameters()])
        for it in (scan if run is None else run, partial(loop, scan.cell))
    ]
    for ours, theirs in zip(*map(tree_leaves, found)):
        assert_close(ours, theirs, atol=tolerance * max(1, theirs.abs().max().item()), rtol=0)


def simple():
    return Made(lambda self, x, h: torch.tanh(self.lin(h) + x))


def in_place(self, z):
    made = z.new_zeros(z.shape[0], H + 2)
    made[:, 1:-1] = z
    part = made[:, :4].unflatten(1, (2, 2)).transpose(1, 2)
    made *= 2
    part[:, 0].add_(z[:, :2].sin())
    made[made > 1] = 0.5
    return part.flatten(1).tanh() + made[:, 2:6]


def without_gradients(self, z):
    with torch.no_grad():
        gate = z.sigmoid()
    z = z + 1
    with torch.no_grad():
        z.clamp_(max=1)
    return z.square() * gate + z.detach() * z


FUNCTIONS = [
    in_place,
    without_gradients,
    lambda self, z: self.norm(z) + F.group_norm(z, 2) + z.log_softmax(1) + F.logsigmoid(z) + z.var(1, keepdim=True),
    lambda self, z: z.clamp(max=self.gain) + z.masked_fill(z > 0, self.gain) + z.lerp(z.cos(), self.gain),
    lambda self, z: z.index_select(1, torch.tensor([3, 0])) * z[:, [1, 2]] + z.max(1, keepdim=True).values,
    lambda self, z: F.embedding(z.argmax(1), self.lin.weight, padding_idx=2) * F.one_hot(z.argmin(1), H) * z,
    lambda self, z: torch.bmm(z.view(-1, 3, 1), z.view(z.shape[0] * 2, 1, 3)).view(z.shape[0], -1),
    lambda self, z: torch.einsum("ni,ij->nj", z, self.lin.weight.exp()) * torch.where(z > 0, z, 0.0) * torch.arange(H),
    lambda self, z: z.view(-1, 2, 3).transpose(1, 2).reshape(z.shape).unsqueeze(1).squeeze(1),
]


@needs_release("torch", (2, 13))
def test_many_operators_with_every_kind_of_validity():
    def step(self, x, h):
        z = self.lin(h) + x
        return [function(self, z) for function in FUNCTIONS], z.tanh()

    scan = Scan(Made(step, norm=nn.LayerNorm(H), gain=nn.Parameter(torch.tensor(0.7))))
    check_twice(scan, batch=1)
    check_twice(scan, lengths=[5, 0, 3], resets=torch.rand(T, N) < 0.3, reverse=True)
    check_twice(scan, mask=torch.rand(T, N) < 0.6, resets=torch.rand(T, N) < 0.3)


def test_bad_padding_reaches_no_gradient():
    scan, lengths = Scan(Made(lambda self, x, h: torch.tanh(self.lin(h + x.log())))), torch.tensor([2, 0, 4])
    x, h = torch.rand(T, N, H) + 0.5, torch.randn(N, H)
    bad = x.where((torch.arange(T)[:, None] < lengths)[..., None], torch.nan)
    results = scan(bad, h, lengths=lengths), loop(scan.cell, x, h, lengths=lengths)
    assert_close(*[two_orders(it, [*scan.parameters()]) for it in results], atol=1e-3, rtol=1e-3)


def test_numbers_that_are_read_at_run_time_count_as_they_were():
    scan = Scan(Made(lambda self, x, h: torch.where(x > 0, x.add(self.lin(h), alpha=self.rate).tanh(), self.rate)))
    x, h, leaves = torch.randn(T, N, H), torch.randn(N, H), [*scan.parameters()]
    for scan.cell.rate in (0.5, 0.25, 0.75):
        results = scan(x, h), loop(scan.cell, x, h)
    scan.cell.rate = 2.0
    assert_close(*[two_orders(it, leaves) for it in results], atol=1e-4, rtol=1e-4)


def test_draws_are_those_of_the_forward_pass():
    scan = Scan(Made(lambda self, x, h: (kept := F.dropout(torch.ones_like(x)), torch.tanh(self.lin(h) * kept + x))))
    x, h = torch.randn(T, N, H), torch.randn(N, H)
    kept, ours = scan(x, h)
    _, theirs = loop(lambda x, h: torch.tanh(scan.cell.lin(h) * x[1] + x[0]), (x, kept), h)
    assert_close(*[two_orders(it, [*scan.parameters()]) for it in (ours, theirs)], atol=1e-4, rtol=1e-4)


def test_maml_with_derived_weights():
    scan, x, h = Scan(simple()), torch.randn(T, N, H), torch.randn(N, H)
    parametrizations.weight_norm(scan.cell.lin)

    def adapted(run):
        weights = dict(scan.named_parameters())
        for _ in range(2):
            gradients = torch.autograd.grad(run(weights)[0].square().mean(), [*weights.values()], create_graph=True)
            weights = {name: weight - gradient for (name, weight), gradient in zip(weights.items(), gradients)}
        return torch.autograd.grad(run(weights)[1].sum(), [*scan.parameters()])

    def theirs(weights):
        own = {name.removeprefix("cell."): weight for name, weight in weights.items()}
        return loop(lambda *args: func.functional_call(scan.cell, own, args), x, h)

    assert_close(adapted(lambda weights: func.functional_call(scan, weights, (x, h))), adapted(theirs))


def test_checkpoints_graphs_and_autocast():
    scan = Scan(simple())
    check_twice(scan, partial(checkpoint, scan, use_reentrant=False))
    check_twice(scan, make_fx(lambda x, h: scan(x, h))(torch.randn(T, N, H), torch.randn(N, H)))
    with torch.autocast("cpu"):
        check_twice(scan, tolerance=0.15)


@pytest.mark.parametrize("creates_graph", [False, True])
def test_assigning_to_data_changes_no_gradient(creates_graph):
    scan, x, h = Scan(simple()), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    leaves = x, scan.cell.lin.weight
    loss, wanted = scan(x, h)[0].sum(), torch.autograd.grad(loop(scan.cell, x, h)[0].sum(), leaves)
    for leaf in leaves:
        leaf.data = torch.zeros_like(leaf)
    assert_close(torch.autograd.grad(loss, leaves, create_graph=creates_graph), wanted)


def spiking(more=lambda self, v: v):
    def step(self, x, v):
        v = more(self, self.gain * v + self.lin(x))
        return (spikes := Spike.apply(v, 2.0)), v - spikes

    return Scan(Made(step, gain=nn.Parameter(torch.tensor(0.9))))


def test_batched_gradients_also_through_a_function():
    scan, x, h = spiking(), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    seeds, leaves = torch.randn(4, T, N, H), [x, *scan.parameters()]
    y, theirs = scan(x, h, lengths=[5, 0, 2])[0], loop(scan.cell, x, h, lengths=[5, 0, 2])[0]
    each = [torch.autograd.grad(theirs, leaves, seed, retain_graph=True) for seed in seeds]
    wanted = tuple(map(torch.stack, zip(*each)))
    assert_close(torch.autograd.grad(y, leaves, seeds, is_grads_batched=True, retain_graph=True), wanted)
    assert_close(torch.vmap(lambda seed: torch.autograd.grad(y, leaves, seed, retain_graph=True))(seeds), wanted)
    with forward_ad.dual_level():
        (found,) = torch.autograd.grad(y, x, forward_ad.make_dual(seeds[0], seeds[1]))
        assert_close(forward_ad.unpack_dual(found).tangent, wanted[0][1])


def test_a_vectorized_hessian():
    cell, x, h = simple(), torch.randn(T, N, H), torch.randn(N, H)
    hessian = partial(torch.autograd.functional.hessian, inputs=h, vectorize=True)
    assert_close(hessian(lambda h: Scan(cell)(x, h)[0].sum()), hessian(lambda h: loop(cell, x, h)[0].sum()))


def test_the_second_derivative_of_a_function():
    scan = spiking()
    check_twice(scan, lengths=[5, 0, 3], reverse=True)
    check_twice(scan, partial(checkpoint, scan, use_reentrant=False))


@pytest.mark.parametrize(
    ("why", "more", "change"),
    [
        ("draws", lambda self, v: F.dropout(v), None),
        ("parameters alone", lambda self, v: v * self.gain.exp(), None),
        ("a parameter itself", lambda self, v: v + Spike.apply(self.lin.bias, 1.0), None),
        ("changed", lambda self, v: v * (1 + self.training), nn.Module.eval),
        ("changed", lambda self, v: v, lambda cell: setattr(cell, "gain", nn.Parameter(cell.gain.detach().clone()))),
        ("changed", lambda self, v: v, lambda cell: setattr(cell.lin.bias, "data", torch.ones(H))),
    ],
)
def test_a_function_whose_cell_cannot_be_run_again_is_refused(why, more, change):
    scan, x = spiking(more), torch.randn(T, N, H, requires_grad=True)
    y, _ = scan(x, torch.randn(N, H))
    if change:
        change(scan.cell)
    with pytest.raises(rnnl.Unimplemented, match=f"second-order.*Spike.*{why}"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_result_does_not_keep_its_cell_alive():
    scan = spiking()
    y, _ = scan(torch.randn(T, N, H), torch.randn(N, H))
    cell = weakref.ref(scan.cell)
    del scan
    gc.collect()
    assert cell() is None and y.requires_grad
