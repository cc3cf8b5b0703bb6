"""Five recurrences with a matrix for each head: their steps, their chunked forms and their arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Step = Callable[[Any, Any, Any, Any], tuple[Any, tuple[Any, ...]]]  # (functions, inputs, states, weights)


# One step. `m` is NumPy, or the same few functions of PyTorch or JAX.


def outer(k: Any, v: Any) -> Any:
    return k[..., :, None] * v[..., None, :]


def mamba1(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, dt), (s,) = x, state  # every unit of the state has its own rate of decay
    s = m.exp(dt[..., None, :] * w["rate"]) * s + outer(k, dt * v)
    return m.read(q, s), (s,)


def mamba2(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, dt), (s,) = x, state  # all heads share one q and one k
    s = m.exp(dt * w["rate"])[..., None] * s + outer(k, dt * v)
    return m.read(q, s), (s,)


def gated_delta(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, log_decay, beta), (s,) = x, state
    s = m.exp(log_decay)[..., None] * s
    s = s + outer(k, beta * (v - m.read(k, s)))
    return m.read(q, s), (s,)


def mlstm(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, i, f), (s, n, peak) = x, state
    f = m.log_sigmoid(f) + peak
    peak = m.maximum(f, i)
    f, k = m.exp(f - peak), m.exp(i - peak) * k
    s, n = f[..., None] * s + outer(k, v), f * n + k
    return m.read(q, s) / m.maximum(abs((q * n).sum(-1)[..., None]), m.exp(-peak)), (s, n, peak)


def rwkv7(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, log_decay, a, b), (s,) = x, state
    s = m.exp(log_decay)[..., None] * s + outer(b, m.read(a, s)) + outer(k, v)
    return m.read(q, s), (s,)


# The same over a chunk of L steps, as matrix products. Inputs are (N, heads, L, width). Mamba-1 has no such form.


def causal_exp(m: Any, z: Any) -> Any:
    return m.tril(m.exp(m.tril(z)))


def mamba2_chunk(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, dt), (s,) = x, state
    g, v = (dt * w["rate"][:, None]).cumsum(-2), dt * v
    y = m.exp(g) * (q @ s) + (q @ k.mT * causal_exp(m, g - g.mT)) @ v
    return y, (m.exp(g[..., -1:, :]) * s + k.mT @ (m.exp(g[..., -1:, :] - g) * v),)


def gated_delta_chunk(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, log_decay, beta), (s,) = x, state
    g = log_decay.cumsum(-2)
    between, since = causal_exp(m, g - g.mT), m.exp(g)
    u = m.solve(k @ k.mT * (beta * between), beta * (v - since * (k @ s)))
    y = since * (q @ s) + (q @ k.mT * between) @ u
    return y, (since[..., -1:, :] * s + k.mT @ (between[..., -1:, :].mT * u),)


def mlstm_chunk(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, i, f), (s, n, first) = x, state
    g = m.log_sigmoid(f).cumsum(-2)
    level = m.maximum(first[..., None], m.cummax(i - g))
    between, since, peak = causal_exp(m, (i - g).mT - level), m.exp(first[..., None] - level), g + level
    scores = q @ k.mT * between
    total = since * (q @ n[..., None]) + scores.sum(-1)[..., None]
    y = (since * (q @ s) + scores @ v) / m.maximum(abs(total), m.exp(-peak))
    k, kept = between[..., -1:, :].mT * k, since[..., -1, :]
    return y, (kept[..., None] * s + k.mT @ v, kept * n + k.sum(-2), peak[..., -1, :])


def rwkv7_chunk(m: Any, x: Any, state: Any, w: Any) -> Any:
    (q, k, v, log_decay, a, b), (s,) = x, state
    g = log_decay.cumsum(-2)  # the model bounds a step's decay, so a chunk's can be divided out
    since = m.exp(g)
    q, a, k, b = q * since, a * m.exp(g - log_decay), k / since, b / since
    u = m.solve(-(a @ b.mT), a @ s + m.tril(a @ k.mT, -1) @ v)
    y = q @ s + m.tril(q @ b.mT) @ u + m.tril(q @ k.mT) @ v
    return y, (since[..., -1:, :].mT * (s + b.mT @ u + k.mT @ v),)


# Arguments, in the ranges that the models keep them in.


class Draw:
    def __init__(self, steps: int, rows: int, heads: int, keys: int, values: int) -> None:
        self.random, self.each = np.random.default_rng(0), (steps, rows, heads)
        self.rows, self.heads, self.keys, self.values = rows, heads, keys, values

    def normal(self, *shape: int) -> Any:
        return self.random.standard_normal(shape, np.float32)

    def within(self, low: float, high: float, *shape: int) -> Any:
        """Evenly in the logarithm."""
        return np.exp(self.random.uniform(np.log(low), np.log(high), shape)).astype(np.float32)

    def gate(self, low: float, high: float, width: int = 1) -> Any:
        return self.within(low, high, *self.each, width)

    def unit(self, heads: int) -> Any:
        z = self.normal(*self.each[:2], heads, self.keys)
        return z / np.linalg.norm(z, axis=-1, keepdims=True)

    def qkv(self, shared: bool = False) -> tuple[Any, ...]:
        return *(self.unit(1 if shared else self.heads) for _ in "qk"), self.normal(*self.each, self.values)

    def matrix(self) -> Any:
        return self.normal(self.rows, self.heads, self.keys, self.values) / 4


def mamba1_arguments(d: Draw) -> Any:
    rate = -d.within(1, 16, d.heads, d.keys, d.values)
    return (*d.qkv(), d.gate(1e-3, 0.3, d.values)), (d.matrix(),), {"rate": rate}


def mamba2_arguments(d: Draw) -> Any:
    return (*d.qkv(shared=True), d.gate(1e-3, 0.3)), (d.matrix(),), {"rate": -d.within(1, 16, d.heads, 1)}


def gated_delta_arguments(d: Draw) -> Any:
    return (*d.qkv(), -d.gate(1e-3, 1), d.gate(0.1, 1)), (d.matrix(),), {}


def mlstm_arguments(d: Draw) -> Any:
    state = d.matrix(), d.normal(d.rows, d.heads, d.keys) / 4, d.normal(d.rows, d.heads, 1)
    return (*d.qkv(), 2 * d.normal(*d.each, 1), 3 + d.normal(*d.each, 1)), state, {}


def rwkv7_arguments(d: Draw) -> Any:
    erased = d.unit(d.heads)
    return (*d.qkv(), -d.gate(1e-3, 0.6, d.keys), -erased, erased * d.gate(0.1, 1, d.keys)), (d.matrix(),), {}


class Recurrence(NamedTuple):
    step: Step
    chunk: Step | None
    arguments: Callable[[Draw], Any]  # the inputs, the states and the weights
    sizes: dict[str, tuple[int, int, int]]  # heads, K, V
    rule: str | None = None  # its name in ONNX Runtime's LinearAttention


SMALL = {"small": (4, 32, 32)}
RECURRENCES = {
    "mamba1": Recurrence(mamba1, None, mamba1_arguments, {"model": (1, 16, 1536), "small": (1, 16, 256)}),
    "mamba2": Recurrence(
        mamba2, mamba2_chunk, mamba2_arguments, {"model": (24, 128, 64), "small": (4, 32, 64)}, "gated"
    ),
    "gated_delta": Recurrence(
        gated_delta, gated_delta_chunk, gated_delta_arguments, {"model": (16, 128, 128)} | SMALL, "gated_delta"
    ),
    "mlstm": Recurrence(mlstm, mlstm_chunk, mlstm_arguments, {"model": (6, 64, 128)} | SMALL),
    "rwkv7": Recurrence(rwkv7, rwkv7_chunk, rwkv7_arguments, {"model": (12, 64, 64)} | SMALL),
}


class Problem:
    def __init__(self, recurrence: Recurrence, steps: int, rows: int, size: str) -> None:
        self.step, self.chunk, arguments, sizes, self.rule = recurrence
        self.name, draw = self.step.__name__, Draw(steps, rows, *sizes[size])
        self.x, self.state, self.weights = arguments(draw)
        self.dy = draw.normal(*draw.each, draw.values)
