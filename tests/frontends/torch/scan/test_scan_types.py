"""Scan's types are those of the loop: only operands of products are rounded, and integers are exact or refused."""

import pytest
import torch
from helpers.pytorch.loops import H, Made, N, T, check, loop

import rnnl
from rnnl.frontends.torch import Scan


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_exact(step, x, state):
    cell = Made(step)
    torch.testing.assert_close(Scan(cell)(x, state), loop(cell, x, state), rtol=0, atol=0)


def test_a_state_that_the_first_step_makes_wider():
    cell = Made(lambda self, x, h: self.decay * h + self.lin(x).sigmoid(), decay=torch.full((H,), 0.999))
    x = torch.randn(1000, N, H).bfloat16()
    with torch.autocast("cpu"), torch.no_grad():
        check(cell, x, x.new_zeros(N, H), tolerance=2e-3)
    check(Made(lambda self, x, h: 0.5 * h + x), state=torch.zeros(N, H, dtype=torch.long))


def test_autocast_rounds_nothing_that_only_other_operations_read():
    def step(self, x, h):
        return (x * 1000 + self.lin.weight[0] if self.reads_weight else x * 1000, self.lin(x)), h

    x, h = torch.randn(T, N, H), torch.zeros(N, H)
    for reads_weight in (False, True):
        cell = Made(step, reads_weight=reads_weight)
        with torch.autocast("cpu"):
            (ours, _), (theirs, _) = Scan(cell)(x, h), loop(cell, x, h)
        torch.testing.assert_close(ours[0], theirs[0])
        torch.testing.assert_close(ours[1], theirs[1], rtol=0, atol=0.03)


def test_token_numbers_beside_bfloat16():
    cell = Made(lambda self, x, h: torch.where(x[0] == 1001, h, h + self.lin(x[1]))).bfloat16()
    tokens = torch.tensor([1000, 1001, 1002, 1001, 999])[:, None, None].expand(T, N, 1)
    check(cell, (tokens, torch.randn(T, N, H).bfloat16()), torch.randn(N, H).bfloat16(), tolerance=0.03)


def test_integers_within_their_range_are_exact():
    def step(self, x, count):
        written = torch.zeros_like(x)
        written[:, :3] = x[:, :3] / 3
        results = x // 7, (x - count).float(), (x > 0).sum(-1), x.masked_fill(x < 0, 5), x.amin(-1), written
        return results, count + x * 2

    assert_exact(step, torch.randint(-(10**5), 10**5, (T, N, H)), torch.zeros(N, H, dtype=torch.long))
    assert_exact(lambda self, x, last: ((x == last).float(), x), torch.full((T, N, 1), 2**24), torch.ones(N, 1).int())
    pixels = torch.randint(40, (T, N, H), dtype=torch.uint8)
    assert_exact(lambda self, x, total: (x.amin(-1), total + x), pixels, pixels[0])
    assert_exact(lambda self, x, seen: ((x + seen).float(), x + seen), torch.rand(T, N, H) < 0.2, pixels[0] > 30)


@pytest.mark.parametrize(
    ("words", "step", "dtype", "value"),
    [
        (r"x: the integer 1700000000 of type torch.int64", lambda self, x, h: x - h, torch.int64, 1_700_000_000),
        (r"x: the integer -40000000 of type torch.int32", lambda self, x, h: x, torch.int32, -40_000_000),
        (r"types.py:\d+: add: an integer of type uint8", lambda self, x, h: h + x, torch.uint8, 100),
        (r"sub: an integer of type uint8", lambda self, x, h: h - x, torch.uint8, 1),
        (r"mul: an integer of type int64", lambda self, x, h: x * x, torch.int64, 4097),
        (r"add: an integer of type int64", lambda self, x, h: h + x, torch.int64, 2**22 + 1),
        (r"pow: an integer of type int64", lambda self, x, h: x**3, torch.int64, 257),
        (r"sum: an integer", lambda self, x, h: h + (x.sum(-1, keepdim=True) > 0), torch.int64, 2**22 + 1),
        (r"to: an integer of type int8", lambda self, x, h: x.to(torch.int8).float(), torch.float32, 200),
        (r"the integer 16777217", lambda self, x, h: x + (2**24 + 1), torch.int64, -(2**24)),
    ],
)
def test_integers_that_would_be_rounded_or_wrap_around_are_refused(words, step, dtype, value):
    x = torch.full((T, N, H), value, dtype=dtype)
    with pytest.raises(rnnl.Unimplemented, match=words):
        Scan(Made(step))(x, torch.zeros_like(x[0]))


def test_integers_at_steps_that_are_not_valid_do_not_count():
    x = torch.full((T, N, H), 100, dtype=torch.uint8)
    _, total = Scan(Made(lambda self, x, h: h + x))(x, torch.zeros_like(x[0]), lengths=[2, 0, 1])
    assert total[:, 0].tolist() == [200, 0, 100]
