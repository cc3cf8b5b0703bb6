"""Values with axes, in PyTorch's spellings, against float64 loops."""

import pytest
import torch
from helpers.optional import needs_release
from helpers.pytorch.loops import N, T, check_in_float64
from torch import nn
from torch.nn import functional as F

import rnnl
from rnnl.frontends.torch import Scan

HEADS, K, V, C = 3, 4, 5, 6


def randn(*shape):
    return 0.5 * torch.randn(shape)


def by_bmm(w, q, k, v, s):
    n = s.shape[0]
    s = torch.baddbmm(s.view(n * HEADS, K, V), k.reshape(-1, K, 1), v.reshape(n * HEADS, 1, V), beta=0.9)
    y = torch.bmm(q.reshape(n * HEADS, K).unsqueeze(1), s).squeeze(1)
    return y.view(n, -1), s.view(n, HEADS, K, V)


def folded_along_axes(w, q, k, v, s):
    z = s.flatten(0, 1).permute(0, 2, 1).softmax(1) * w[:V, :K] + q.flatten(0, 1)[:, None]
    z = torch.cat([z[:, 1:], F.layer_norm(z[:, :1], (K,))], 1).transpose(1, 2).roll(1, 2)
    y = F.linear(z.max(1).values, w[:, :V]) + torch.einsum("bkv,bk->bv", z, k.flatten(0, 1)).sum(1, keepdim=True)
    return y.unflatten(0, (-1, HEADS)), z.reshape(s.shape).tanh()


def folded_in_a_later_axis(w, q, k, v, s):
    z = s.flatten(0, 1).transpose(0, 1) + v.flatten(0, 1) * w[:K, None, :1]
    z = z + z.new_ones(z.shape) * k.flatten(0, 1).t()[..., None].expand(-1, -1, V)
    return q, z.transpose(0, 1).reshape(s.shape).sin()


def folded_in_place(w, q, k, v, s):
    s = s * 0.5
    s.view(-1, K, V)[:, 1].add_(v.flatten(0, 1))
    return (q[:, 0].repeat_interleave(HEADS, 0) * k.flatten(0, 1)).view(q.shape), s


def in_place(w, q, k, v, s):
    s = s.clone()
    s.mul_(k.sigmoid().unsqueeze(-1))
    s[:, :, 0] = v
    s[:, 1, :, 2:] += q[:, 1, :, None]
    return s.sum((1, 2)), s


SPELLINGS = {
    "bmm": by_bmm,
    "folded along axes": folded_along_axes,
    "folded in a later axis": folded_in_a_later_axis,
    "folded in place": folded_in_place,
    "in place": in_place,
    "matmul": lambda w, q, k, v, s: (q[:, :, None] @ s, 0.9 * s + k.unsqueeze(-1) @ v.unsqueeze(-2)),
    "einsum": lambda w, q, k, v, s: (torch.einsum("nhk,nhkv->nhv", q, s), s + torch.einsum("nhk,nhv->nhkv", k, v)),
    "softmax": lambda w, q, k, v, s: (
        s.softmax(1),
        (s + v[:, :, None]).log_softmax(2).masked_fill(k[..., None] > 0, 1),
    ),
    "roll": lambda w, q, k, v, s: (torch.stack([q, k], 2), torch.cat([s.roll(1, 2)[:, :, 1:], v[:, :, None]], 2)),
    "linear": lambda w, q, k, v, s: (F.linear(s, w[:, :V], w[0]), s * k[..., None].expand(-1, -1, -1, V)),
    "attention": lambda w, q, k, v, s: (F.scaled_dot_product_attention(v[:, :, None], s, s), s + k[..., None]),
}


@pytest.mark.parametrize("name", SPELLINGS)
@needs_release("torch", (2, 13))
def test_spellings_of_a_matrix_state(name):
    x = randn(T, N, HEADS, K), randn(T, N, HEADS, K), randn(T, N, HEADS, V)
    check_in_float64(lambda w, x, s: SPELLINGS[name](w, *x, s), x, randn(N, HEADS, K, V), randn(C, C))


@pytest.mark.parametrize(
    "mix",
    [
        lambda z, n: z.roll(1, 0),
        lambda z, n: z.softmax(0),
        lambda z, n: z - z.mean(),
        lambda z, n: z - z[:n].repeat(HEADS, 1),
        lambda z, n: z[:n].repeat_interleave(HEADS, 0),
        lambda z, n: z.view(HEADS, n, K).transpose(0, 1),
        lambda z, n: z @ z.T @ z,
        lambda z, n: z / (n * HEADS),
        lambda z, n: torch.cat(z.view(n, HEADS, K).unbind(1)),
    ],
)
@needs_release("torch", (2, 13))
def test_a_folded_batch_is_not_mixed(mix):
    with pytest.raises(rnnl.Unimplemented, match=r"rows|batch size"):
        Scan(lambda x, h: mix((x + h).flatten(0, 1), h.shape[0]).reshape(h.shape))(
            randn(T, N, HEADS, K), randn(N, HEADS, K)
        )


def test_einops():
    einops = pytest.importorskip("einops")

    def step(w, x, s):
        k = einops.rearrange(x, "n (h k) -> (n h) k", h=HEADS)
        s = s + einops.rearrange(einops.repeat(k, "b k -> b k v", v=V), "(n h) k v -> n h k v", h=HEADS)
        return einops.einsum(s, w, "n h k v, k v -> n h"), s.tanh()

    check_in_float64(step, randn(T, N, HEADS * K), randn(N, HEADS, K, V), randn(K, V))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((C, 1, 4), {"groups": C, "padding": 3}),
        ((C, 1, 2), {"groups": C, "padding": 3, "dilation": 2, "stride": 2}),
        ((C, 1, 3), {"groups": C, "padding": "same"}),
        ((4, C // 2, 2), {"groups": 2, "padding": 1, "stride": 2}),
    ],
)
def test_a_short_convolution(shape, options):
    def step(w, x, past):
        window = torch.cat([past, x.unsqueeze(2)], 2)
        return F.conv1d(window, *w, **options), window[:, :, 1:]

    check_in_float64(step, randn(T, N, C), randn(N, C, 3), (randn(*shape), randn(shape[0])))


def test_a_liquid_cell_with_a_weight_for_each_pair_of_units():
    def step(w, x, v):
        for _ in range(3):
            opened = F.softplus(w["w"]) * torch.sigmoid(w["sigma"] * (v.unsqueeze(-1) - w["mu"]))
            v = (v + x + opened.mul(w["rest"]).sum(dim=1)) / (1 + opened.sum(dim=1))
        return v

    weights = {name: randn(20, 20) for name in ("w", "sigma", "mu", "rest")}
    check_in_float64(step, randn(T, N, 20), randn(N, 20), weights, lengths=[5, 2, 0], reverse=True)


def attend(w, x, h, source):
    memory, is_padding = source
    scores = torch.tanh(F.linear(memory, w[0]) + h.unsqueeze(1)) @ w[1, 0]
    attention = scores.masked_fill(is_padding, -torch.inf).softmax(1)
    return attention, torch.tanh(x + h @ w[1] + torch.bmm(attention.unsqueeze(1), memory).squeeze(1))


def source_of(length):
    return randn(N, length, C), torch.arange(length) >= torch.tensor([length, 1, 2])[:, None]


@pytest.mark.parametrize("length", [1, C, 11])
def test_attention_over_constants(length):
    resets = torch.rand(T, N) < 0.3
    check_in_float64(attend, randn(T, N, C), randn(N, C), randn(2, C, C), source_of(length), resets=resets)


@needs_release("torch", (2, 13))
def test_multihead_attention_as_it_is():
    attention = nn.MultiheadAttention(C, 2, batch_first=True)
    names = [name for name, _ in attention.named_parameters()]

    def step(w, x, h, source):
        memory, is_padding = source
        arguments = (x + h).unsqueeze(1), memory, memory, is_padding
        return torch.func.functional_call(attention, dict(zip(names, w)), arguments)[0].squeeze(1)

    check_in_float64(step, randn(T, N, C), randn(N, C), list(attention.parameters()), source_of(7))
