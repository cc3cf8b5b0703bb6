"""Scan's outputs and gradients, against the cell in a Python loop."""

import numpy as np
import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import H, Made, N, Spike, T, check, loop
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from rnnl.frontends.torch import Scan


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pair():
    return torch.randn(N, H), torch.randn(N, H)


def side_by_side(*functions, **members):
    """One cell for many functions, as each cell takes a second to compile."""

    def step(self, x, h):
        z = self.lin(h) + x
        return [function(self, z) for function in functions], torch.tanh(z)

    return Made(step, **members)


def test_lstm_cell_with_every_kind_of_validity():
    scan, flags = Scan(nn.LSTMCell(H, H)), torch.rand(T, N) < 0.4
    check(scan, state=pair())
    check(scan, state=pair(), lengths=[5, 0, 3], resets=flags)
    check(scan, state=pair(), lengths=torch.tensor([2, 5, 3]), resets=flags, reverse=True)
    check(scan, state=pair(), mask=~flags, reverse=True)


def test_gru_cell_on_strided_tensors_and_without_gradients():
    scan, x = Scan(nn.GRUCell(4, H)), torch.randn(N, T, 8).transpose(0, 1)[..., ::2]
    check(scan, x, torch.randn(H).expand(N, H))
    with torch.inference_mode():
        check(Scan(scan.cell), x)
    y, h = scan(x[:0], state := torch.randn(N, H))
    assert y.shape == (0, N, H) and torch.equal(h, state)
    assert scan(x[:, :0], state[:0])[0].shape == (T, 0, H)


def test_activations_also_at_their_kinks():
    functions = [F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.hardtanh, F.hardsigmoid, F.hardswish, F.silu]
    functions += [F.gelu, nn.GELU("tanh"), F.mish, F.softsign, F.logsigmoid, nn.Softplus(2, 1), F.softplus, F.glu]
    functions += [torch.abs, torch.sign, torch.round, torch.floor, torch.erf, torch.sin, torch.expm1, torch.square]
    functions += [lambda z: z.clamp(-1, 3), lambda z: z.clamp(min=0), lambda z: torch.maximum(z, -z), nn.PReLU()]
    functions += [lambda z: z.max(-1).values, lambda z: z.amin(-1), lambda z: z.norm(dim=-1), F.normalize]
    cell = Made(lambda self, x, h: ([it(x) for it in functions], h + x), prelu=functions[-5])
    x = torch.randn(T, N, H) * 2
    x[0] = torch.tensor([[0, 0, 1, -1, 3, -3], [6, 6, 0.5, 1.5, -2.5, 50], [0] * 6])
    check(cell, x)


@needs_release("torch", (2, 13))
def test_norms_and_reductions():
    norms = {"ln": nn.LayerNorm(H), "rms": nn.RMSNorm(H), "gn": nn.GroupNorm(2, H), "bn": nn.BatchNorm1d(H).eval()}
    for norm in norms.values():
        nn.init.normal_(norm.weight)
    cell = side_by_side(
        lambda self, z: self.ln(z) + self.rms(z) + self.gn(z) + self.bn(z),
        lambda self, z: z.softmax(-1) + z.log_softmax(1) + z.logsumexp(-1, keepdim=True),
        lambda self, z: z.var(-1) + z.std(1, unbiased=False) + z.mean(-1) + z.sum(dim=[1]),
        lambda self, z: torch.lerp(z, z.exp(), 0.3) + torch.addcmul(z, z, z, value=2) + (z * z + 1).rsqrt() + 2**z,
        **norms,
    )
    check(cell)


def test_shapes_constants_and_changes_in_place():
    def in_place(self, z):
        made = z.new_zeros(z.shape[0], H + 2)
        made[:, 1:-1] = z
        part = made[:, :3]
        made *= 2
        part.add_(1)
        made[made > 1] = 0.5
        return made + self.lin.bias.clone().mul_(3).sum()

    cell = side_by_side(
        in_place,
        lambda self, z: z @ (self.lin.weight - self.lin.weight.T - 0.1 * torch.eye(H)) + torch.arange(H),
        lambda self, z: z @ (self.lin.weight * torch.ones(H, H).tril()) * torch.tensor(0.5),
        lambda self, z: torch.stack(z.chunk(2, 1), -1).flatten(1).roll(1, -1).flip(1)[:, [0, 2]],
        lambda self, z: torch.cat([F.pad(z, (1, -2)), self.lin.bias.expand(z.size(0), -1), z.repeat(1, 2)], 1),
        lambda self, z: torch.where(z > 0, z, 0.0) * (z < 1).float() + z.masked_fill(~(z > 0), 2) + torch.ones_like(z),
        lambda self, z: z.unsqueeze(0).squeeze(0).view(-1, 2, 3)[:, 1],
    )
    check(cell)


@needs_release("torch", (2, 13))
def test_heads_and_a_matrix_for_a_state():
    def step(self, x, memory):
        heads = torch.einsum("nhi,hio->nho", x.view(x.shape[0], 2, 3), self.heads)
        memory = 0.5 * memory + heads.unsqueeze(-1) * self.small(heads).unsqueeze(-2)
        return (memory @ heads[..., None]).squeeze(-1).tanh(), memory

    cell = Made(step, heads=nn.Parameter(torch.randn(2, 3, 3) / 2), small=nn.Linear(3, 3))
    check(cell, state=torch.randn(N, 2, 3, 3))


def test_nests_and_flags_in_x():
    def step(self, x, state):
        h = torch.where(x["keep"], self.lin(state["h"]).tanh(), x["data"])
        return {"h": h, "rest": [state["rest"][0] + h.sum(-1), state["rest"][1] + 1]}

    x = {"data": torch.randn(T, N, H), "keep": torch.rand(T, N, 1) < 0.5}
    check(Made(step), x, {"h": torch.randn(N, H), "rest": [torch.randn(N), torch.zeros(N, 1, dtype=torch.long)]})


def test_weights_by_every_route():
    outside, tied = torch.randn(H, requires_grad=True), nn.Linear(H, H)

    def step(self, x, h):
        z = self.table["w"](h) + self.tied(x) + self.normed(h) + self.old(x) + self.pruned(h) + self.frozen(h)
        return torch.tanh(z * self.gain + outside + self.plain + torch.from_numpy(self.array))

    with pytest.warns(FutureWarning):
        old = nn.utils.weight_norm(nn.Linear(H, H))
    cell = Made(
        step,
        tied=tied,
        normed=parametrizations.weight_norm(nn.Linear(H, H)),
        old=old,
        pruned=prune.random_unstructured(nn.Linear(H, H), "weight", 0.5),
        frozen=nn.Linear(H, H).requires_grad_(False),
        gain=nn.Parameter(torch.tensor(0.7)),
        plain=torch.randn(1, H),
        array=np.ones(H, "f4"),
        unused=nn.Parameter(torch.ones(2)),
    )
    cell.table, tied.weight = {"w": cell.lin}, cell.lin.weight
    scan = check(cell, others=[outside])
    scan(torch.randn(T, N, H), torch.randn(N, H))[0].sum().backward()
    assert cell.unused.grad is None


def test_no_grad_and_detach():
    def step(self, x, h):
        with torch.no_grad():
            gate, part = torch.sigmoid(self.lin(x)), h[:, :1]
        z = self.lin(h) + 1
        with torch.no_grad():
            z.clamp_(max=1)
        return torch.tanh(z * gate + h.detach() * x + part + x @ self.lin.weight.data)

    check(Made(step))


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return -gradient * b, torch.where(a > 0, gradient, torch.zeros_like(gradient))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -0.5 * gradient)


def test_functions_keep_their_own_backward():
    spike = Spike.apply

    def step(self, x, v):
        v = 0.9 * Reversal.apply(v) + self.lin(x)
        spikes = spike(v - 0.5, 2.0)
        return (spikes, Gate.apply(Reversal.apply(spikes), self.lin.bias)), v - spikes

    scan = check(Made(step))
    with torch.no_grad():
        check(scan)


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_functions_of_weights_and_of_inputs_that_then_change():
    def step(self, x, h):
        v = h @ Spike.apply(self.lin.weight, 2.0).T + x * Reversal.apply(self.lin.bias)
        sign = Sign.apply(v)
        v *= 0.25
        return sign, v.tanh()

    check(Made(step))


def test_any_operation_on_weights_alone():
    def step(self, x, h):
        weight = torch.linalg.matrix_exp(self.lin.weight - self.lin.weight.T).clone()
        weight.diagonal().mul_(0.5)
        return torch.tanh(h @ weight + x * self.gains.max() + self.lin.bias.cumsum(0).to(x) + x.new_ones(H))

    check(Made(step, gains=nn.Parameter(torch.tensor([[0.5, 0.5, 0.5], [0.5, 0.1, 0.2]]))))


def test_older_spellings_and_a_temporary_that_changes_after_its_use():
    def step(self, x, h):
        shift = self.lin.bias.clone()
        z = x.type(torch.FloatTensor) + shift + torch.zeros_like(h, requires_grad=True)
        shift *= 2
        return torch.tanh(z * torch.autograd.Variable(h) + shift + torch.autograd.Variable(torch.zeros(x.size(0), H)))

    check(check(Made(step)))


def test_a_detached_output_needs_no_gradient():
    y, h = Scan(Made(lambda self, x, h: (h.detach(), self.lin(h) + x)))(torch.randn(T, N, H), torch.randn(N, H))
    assert h.requires_grad and not y.requires_grad


@needs_release("torch", (2, 13))
def test_ties_over_several_axes_and_an_einsum_of_three():
    def step(self, x, h):
        peaks = x.view(-1, 2, 3, 1).expand(-1, 2, 3, 2).amax((1, 2)), x.view(-1, 3, 2).amin((2, 1))
        return (*peaks, torch.einsum("ni,ij,nj->n", x, self.lin.weight, h)), h

    check(Made(step), torch.randint(2, (T, N, H)).float())


def test_results_at_extreme_values():
    functions = [torch.sign, torch.sinc, lambda z: 1**z, lambda z: z // 3, lambda z: torch.xlogy(z * 0, z)]
    functions += [lambda z: torch.lerp(z.clamp(-1e12, 1e12), torch.ones(H), torch.ones(H)), lambda z: z.log_softmax(-1)]
    x = torch.tensor([[[torch.nan, torch.inf, 0, 1e10, -1, 2], [-1e9] * H]])
    cell = Made(lambda self, x, h: ([function(x) for function in functions], h))
    torch.testing.assert_close(Scan(cell)(x, x[0])[0], loop(cell, x, x[0])[0], equal_nan=True)


def test_floor_division():
    pairs = [(1, 0.1), (-1, 0.1), (1, -0.1), (6, 2), (0.3, 0.1), (-0.5, torch.inf), (7e6, 0.7), (0, -3), (1, 0)]
    drawn = torch.randint(-99, 99, (4000, 2)) / torch.tensor([10, 100])
    a, b = torch.cat([torch.tensor(pairs), drawn]).T[:, None, None]
    y, _ = Scan(Made(lambda self, x, h: ((x[0] // x[1], x[0] // 0.1), h)))((a, b), torch.zeros(1, 1))
    torch.testing.assert_close(y, (a // b, a // 0.1), rtol=0, atol=0, equal_nan=True)


def with_entropy(self, x, state):
    h, total = state
    scores = self.lin(x + h)
    entropy = -(scores.softmax(-1) * scores.softmax(-1).log()).sum(-1)
    return (scores, entropy, self.head(h)), (scores.tanh(), total + entropy * self.gain)


@pytest.mark.parametrize("steps", [1, T])
def test_what_the_loss_ignores_has_no_gradient(steps):
    scan = Scan(Made(with_entropy, head=nn.Linear(H, 1), gain=nn.Parameter(torch.ones(()))))
    x, state = torch.randn(steps, N, H) * 300, (torch.randn(N, H), torch.zeros(N))
    leaves = [tensor.requires_grad_() for tensor in (x, *state, *scan.parameters())]
    for loss in (lambda y, state: y[0], lambda y, state: y[2], lambda y, state: state[0]):
        results = scan(x, state), loop(scan.cell, x, state)
        ours, theirs = (torch.autograd.grad(loss(*it).sum(), leaves, allow_unused=True) for it in results)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


def test_an_infinite_slope_into_a_final_state_that_is_ignored():
    scan, x = Scan(Made(lambda self, x, h: (2 * h, (x * self.lin.bias.abs()).sqrt()))), torch.rand(T, N, H) + 1
    x[-1], h = 0, torch.ones(N, H)
    results = scan(x, h), loop(scan.cell, x, h)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), scan.cell.lin.bias) for y, _ in results])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_types(dtype):
    cell = nn.GRUCell(H, H).to(dtype)
    check(cell, torch.randn(T, N, H).to(dtype), torch.randn(N, H).to(dtype), tolerance=8 * torch.finfo(dtype).eps)


def test_autocast_gives_the_loops_types():
    scan = Scan(Made(lambda self, x, h: (y := self.lin(h + x).tanh(), 0.5 * h + y)))
    with torch.autocast("cpu", torch.bfloat16):
        check(scan, tolerance=0.04)
        y, h = scan(torch.randn(T, N, H), torch.randn(N, H))
    assert (y.dtype, h.dtype) == (torch.bfloat16, torch.float32)
    check(scan)


def test_outputs_may_be_changed_and_backward_repeated():
    scan, x, h = Scan(nn.GRUCell(H, H)), torch.randn(T, N, H, requires_grad=True), torch.randn(N, H)
    loss = scan(x, h)[0].relu_().sum()
    (wanted,) = torch.autograd.grad(loop(scan.cell, x, h)[0].relu().sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], wanted)
    with torch.no_grad():
        scan.cell.weight_hh += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and PyTorch with CUDA")
def test_on_cuda():
    state = tuple(it.cuda() for it in pair())
    check(nn.LSTMCell(H, H).cuda(), torch.randn(T, N, H).cuda(), state, lengths=[5, 0, 3], tolerance=1e-4)
