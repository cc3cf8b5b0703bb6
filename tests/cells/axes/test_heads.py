"""Heads are found in the recurrences of today's models, and only where they never read each other."""

import pytest
from cells_with_axes import NUMPY, check_step, drawn, programs_of

HEADS, KEYS, VALUES = 3, 12, 20


class Order:
    """The spelling of a step, for a state whose last axis is the values or else the keys."""

    def __init__(self, values_last):
        self.values_last = values_last

    def shape(self, keys, values):
        return (keys, values) if self.values_last else (values, keys)

    def keys(self, k):
        return k[..., None] if self.values_last else k[..., None, :]

    def values(self, v):
        return v[..., None, :] if self.values_last else v[..., None]

    def outer(self, k, v):
        return self.keys(k) * self.values(v)

    def read(self, k, s):
        return (self.keys(k) * s).sum(-2 if self.values_last else -1)


def mamba1(m, o, x, state, w):
    (q, k, v, dt), (s,) = x, state
    s = m.exp(-o.values(dt * dt) * m.exp(w["rate"])) * s + o.outer(k, dt * v)
    return [o.read(q, s)], (s,)


def mamba2(m, o, x, state, w):
    (q, k, v, dt), (s,) = x, state
    s = m.exp(-dt * dt * m.exp(w["rate"]))[..., None] * s + o.outer(k, dt * v)
    return [o.read(q, s)], (s,)


def gated_delta(m, o, x, state, w):
    (q, k, v, decay, beta), (s,) = x, state
    s = m.sigmoid(decay)[..., None] * s
    s = s + o.outer(k, 0.1 * beta * (v - o.read(k, s)))
    return [o.read(q, s)], (s,)


def mlstm(m, o, x, state, w):
    (q, k, v, i, f), (s, n, peak) = x, state
    f = m.log_sigmoid(f) + peak
    peak = m.maximum(f, i)
    f, k = m.exp(f - peak), m.exp(i - peak) * k
    s, n = f[..., None] * s + o.outer(k, v), f * n + k
    return [o.read(q, s) / m.maximum(abs((q * n).sum(-1)[..., None]), m.exp(-peak))], (s, n, peak)


def rwkv7(m, o, x, state, w):
    (q, k, v, decay, a, b), (s,) = x, state
    s = o.keys(m.sigmoid(decay)) * s + o.outer(0.1 * b, o.read(a, s)) + o.outer(k, v)
    return [o.read(q, s)], (s,)


def shapes_of(recurrence, order):
    """The shapes of a recurrence's inputs, states and weights."""
    key, value, gate, matrix = (HEADS, KEYS), (HEADS, VALUES), (HEADS, 1), (HEADS, *order.shape(KEYS, VALUES))
    channels = order.shape(16, 192)
    return {
        mamba1: ([(16,), (16,), (192,), (192,)], [channels], {"rate": channels}),
        mamba2: ([(1, KEYS), (1, KEYS), value, gate], [matrix], {"rate": gate}),
        gated_delta: ([key, key, value, gate, gate], [matrix], {}),
        mlstm: ([key, key, value, gate, gate], [matrix, key, gate], {}),
        rwkv7: ([key, key, value, key, key, key], [matrix], {}),
    }[recurrence]


@pytest.mark.parametrize("values_last", [True, False])
@pytest.mark.parametrize("recurrence", [mamba1, mamba2, gated_delta, mlstm, rwkv7])
def test_a_recurrence_has_heads_in_every_pass_and_threads_divide_them(engines, recurrence, values_last):
    order = Order(values_last)
    arguments = drawn(*shapes_of(recurrence, order), steps=35, batch=1)

    def step(m, x, state, w, constants=()):
        return recurrence(m, order, x, state, w)

    for program in programs_of(lambda *given: step(NUMPY, *given), arguments):
        assert program.heads > 1
    check_step(step, arguments, engines[:2])


MEETINGS = {
    "a sum over all": lambda m, s: s - s.sum((1, 2, 3))[:, None, None, None] / 720,
    "a transposition of each axis": lambda m, s: m.transpose(s, (0, 2, 3, 1)).reshape(s.shape),
    "a reversal": lambda m, s: m.flip(m.flip(m.flip(s, 1), 2), 3),
    "a roll": lambda m, s: m.roll(s.reshape(-1, 720), 1, 1).reshape(s.shape),
    "a softmax over heads and lines": lambda m, s: m.softmax(s.reshape(-1, 720)).reshape(s.shape),
}


@pytest.mark.parametrize("meeting", MEETINGS)
def test_there_are_none_where_all_parts_meet(engines, meeting):
    def step(m, x, state, w, constants=()):
        s = 0.9 * MEETINGS[meeting](m, state[0]) + x[0][..., None] * x[1][..., None, :]
        return [s.sum(-2)], (s,)

    arguments = drawn([(HEADS, KEYS), (HEADS, VALUES)], [(HEADS, KEYS, VALUES)], {}, steps=5, batch=1)
    assert [program.heads for program in programs_of(lambda *given: step(NUMPY, *given), arguments)] == [1, 1, 1]
    check_step(step, arguments, engines[2:3])
