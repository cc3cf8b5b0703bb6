"""Integers, lookups, sampling and ``generate``."""

import time

import pytest
import torch
from helpers.pytorch.loops import H, N, T, check_in_float64, loop
from torch import nn
from torch.nn import functional as F

import rnnl
from rnnl import ops
from rnnl.frontends.torch import Scan

WORDS = 9

STEPS = {
    "embedding": lambda w, token, h: F.embedding(token, w),
    "padding_idx": lambda w, token, h: F.embedding(torch.stack([token, token % 3], 1), w, padding_idx=2),
    "index": lambda w, token, h: (w[token - 4], w[:, token % H].T, (2 * w)[token.int(), 1:]),
    "index_select": lambda w, token, h: (w.index_select(0, token), h.index_select(1, torch.tensor([3, 0, 3]))),
    "one_hot": lambda w, token, h: F.one_hot(token, WORDS),
    "argmax": lambda w, token, h: (h.argmax(-1), h.view(-1, 2, 3).argmin(1, keepdim=True), (h > 0).byte().argmax(1)),
    "max": lambda w, token, h: (*h.max(1), *h.view(-1, 2, 3).min(1, keepdim=True), *h.round().long().max(-1)),
    "cumsum": lambda w, token, h: (h.cumsum(-1), h.view(-1, 3, 2).cumsum(1), (h > 0).cumsum(1)),
    "any and all": lambda w, token, h: ((h > 1).any(-1), (h > -1).all(1, keepdim=True), h.view(-1, 2, 3).relu().any(1)),
    "remainder": lambda w, token, h: (token % -4, (token - 5) % 3, h % 0.7, 7 % (token + 1)),
    "gather": lambda w, token, h: (
        h.gather(1, token[:, None] % H),
        h.view(-1, 2, 3).gather(2, (h[:, None] > 0).long()),
    ),
    "take_along_dim": lambda w, token, h: h.view(-1, 2, 3).take_along_dim(token.view(-1, 1, 1) % 2, 1),
    "scatter": lambda w, token, h: (
        h.scatter(1, token[:, None] % H, 2.0),
        h.scatter(-1, h.argmax(1, True), h[:, :1] ** 2),
    ),
    "categorical": lambda w, token, h: ops.categorical(h @ w.T, token / WORDS),
}


@pytest.mark.parametrize("name", STEPS)
def test_operations_on_integers(name):
    def step(w, token, h):
        return STEPS[name](w, token, h), torch.sin(h + w[token]) * 2

    check_in_float64(step, torch.randint(WORDS, (T, N)), torch.randn(N, H), torch.randn(WORDS, H))


@pytest.mark.parametrize("name", ["embedding", "index_select", "one_hot"])
@pytest.mark.parametrize("bad", [-1, WORDS, 2**40])
def test_a_bad_index_is_an_error_at_valid_steps_alone(name, bad):
    w, tokens, h = torch.randn(WORDS, H), torch.ones(T, N, dtype=torch.long), torch.zeros(N, H)
    scan = Scan(lambda token, h: (STEPS[name](w, token, h), h))
    tokens[0, 0] = bad
    with pytest.raises(rnnl.InvalidArguments, match=r"test_scan_feedback.py.*out of bounds"):
        scan(tokens, h)
    mask = tokens == 1
    torch.testing.assert_close(scan(tokens, h, mask=mask), loop(scan.cell, tokens * mask, h, mask=mask))


@pytest.mark.parametrize("options", [{"sparse": True}, {"scale_grad_by_freq": True}, {"max_norm": 1}])
def test_embeddings_that_are_refused(options):
    table = nn.Embedding(WORDS, H, **options)
    with pytest.raises(rnnl.Unimplemented, match="Embedding"):
        Scan(lambda token, h: h + table(token))(torch.ones(T, N, dtype=torch.long), torch.zeros(N, H))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gru, self.out = nn.Embedding(WORDS, H), nn.GRUCell(H, H), nn.Linear(H, WORDS)

    def forward(self, u, state, memory):
        token, h = state
        h = self.gru(self.table(token) + (memory * (memory @ h[..., None]).softmax(1)).sum(1), h)
        logits = self.out(h) * 3
        token = logits.argmax(-1) if u is None else ops.categorical(logits, u)
        return token, (token, h)


def generated_by_a_loop(cell, x, state, steps, memory, until):
    going, lengths, outputs = torch.ones(len(memory), dtype=torch.bool), 0, []
    for t in range(steps):
        token, new = cell(None if x is None else x[t], state, memory)
        state = torch.where(going, new[0], state[0]), torch.where(going[:, None], new[1], state[1])
        outputs.append(token * going)
        lengths = lengths + going
        going = going & ~until(token, new) if until else going
    return torch.stack(outputs), state, lengths


@pytest.mark.parametrize("samples", [False, True])
def test_generate(samples):
    scan, rows = Scan(Decoder()), 20
    state = torch.randint(WORDS, (rows,)), torch.randn(rows, H)
    for stop, length in ((None, 4), (1, 4), (1, 4), (1, 4), (5, 4), (7, 2)):
        x, memory = torch.rand(12, rows) if samples else None, torch.randn(rows, length, H)
        until = stop and (lambda token, state, stop=stop: (token == stop) | (state[1][:, 0] > 0.4))
        found = scan.generate(x, state, steps=12, constants=memory, until=until)
        torch.testing.assert_close(found, generated_by_a_loop(scan.cell, x, state, 12, memory, until))
        assert not found[1][1].requires_grad


def test_generation_ends_with_its_last_row():
    def count(_, n):
        return n + 1

    scan, start = Scan(count), torch.tensor([0, 3])
    for steps in (0, 10, 10**8):
        begun = time.process_time()
        y, n, lengths = scan.generate(None, start, steps=steps, until=lambda _, n: n == 5)
        assert y.shape == (steps, 2) and lengths.tolist() == ([5, 2] if steps else [0, 0])
    assert time.process_time() - begun < 0.5
    assert y[:6].T.tolist() == [[1, 2, 3, 4, 5, 0], [4, 5, 0, 0, 0, 0]] and n.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("steps", {"steps": None}),
        ("steps", {"steps": -1}),
        ("steps", {"x": torch.ones(2, N)}),
        ("state", {"state": None}),
        ("until", {"until": 3}),
        ("until", {"until": lambda y, h: True}),
        ("until", {"until": lambda y, h: y > 0}),
        ("until", {"until": lambda y, h: y[:, 0]}),
    ],
)
def test_bad_arguments_of_generate(words, arguments):
    with pytest.raises(rnnl.InvalidArguments, match=words):
        Scan(lambda x, h: h + 1).generate(**{"x": None, "state": torch.ones(N, H), "steps": 3} | arguments)


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_tokens_stay_exact_beside_narrow_floats(how):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    table, linear = nn.Embedding(1000, H, dtype=dtype), nn.Linear(H, H, dtype=dtype)

    def step(_, state):
        token, h = state
        return table(token), (token + 101, linear(table(token)).to(dtype) + h)

    start = torch.tensor([301, 7]), torch.zeros(2, H, dtype=dtype)
    with torch.autocast("cpu", enabled=how == "autocast"):
        y, (token, _), lengths = Scan(step).generate(None, start, steps=4, until=lambda _, state: state[0] == 503)
    assert token.tolist() == [503, 411] and lengths.tolist() == [2, 4]
    assert torch.equal(y[1], table.weight[[402, 108]]) and not y[2:, 0].any()
