"""The table of operations in NumPy's spellings, on rows and on weights alone, against the step itself in float64."""

import copy

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, check_step, drawn

from rnnl import ops

pytestmark = pytest.mark.usefixtures("reference")

WEIGHTS = {"u": (12, 12), "v": (12,), "row": (1, 12), "one": (1,), "scalar": (), "heads": (3, 4, 5), "deep": (12, 2, 3)}
MASK = np.arange(144).reshape(12, 12) % 3 > 0
NAMES = {"np": np, "ops": ops, "copy": copy, "MASK": MASK, "GAINS": np.linspace(-1, 1, 12)}

# Of a and b, which are (rows, 12), and of the WEIGHTS.
EXPRESSIONS = """
a + b; 2 - a; -a * +b; a / (b + 2); 1 / (b + 2); np.float32(2) * a; np.float64(2) - a; a + True; sum([a, b])
np.add(a, b); np.subtract(1, a); np.add(a > 0, b > 0, dtype=float) * a; np.true_divide(a, 3); np.negative(a)
a ** 2; a ** 3; a ** 0; a ** 1; a ** np.int64(5); (a + 2) ** -2; (a + 2) ** 0.5; (a + 2) ** -0.5; (a + 2) ** 1.7
pow(a, 2.0); np.power(a, 4); 2 ** a; np.reciprocal(a + 2)
(a > b) * a; (a >= 0) * b; a * (0.1 < b); (a <= b) + b; (a == a) * b; (a != b) * b; ((a > 0) + (b > 0)) * a
((a > 0) & ~(b > 0) | (a < -0.5)) * a; np.greater(a, b).astype(a.dtype) * a; np.logical_and(a > 0, b) * a
(a > 0).astype("float32") - b; a.astype(np.float64); (a * 3).astype(np.int32) * b; a.astype(bool) * b
np.astype(a, float); (a > 0).sum(-1, keepdims=True) * b
np.exp(a); np.expm1(a); np.log(a + 2); np.log1p(a / 2); np.logaddexp(a, b); np.logaddexp(0, a); np.sqrt(a + 2)
np.square(a); abs(a); np.abs(a); np.fabs(a); np.sign(a) * b; np.tanh(a); np.sin(a); np.cos(a)
np.minimum(a, b); np.maximum(0, a); np.maximum(a, v); np.clip(a, -0.3, 0.2); a.clip(0); a.clip(max=0.1)
np.clip(a, None, b); np.clip(a, a_min=-abs(v), a_max=abs(b)); np.clip(0.1, a, 1); a.clip(np.float32(0), GAINS + 1)
np.where(a > 0, a, b); np.where(a > 0, 1, -1) * b; np.where(MASK[0], a, 0); np.where(v > 0, v, a)
np.zeros_like(a) + b; np.ones_like(a, dtype=np.float32) * b; np.full_like(a, 0.3) * b; np.zeros_like(v) + a
a * v; a * row; a * one; a * scalar; a * v[3]; a * v[None]; a * b[:, :1]; a[:, :1] * v; a[:, :1] * scalar; a * GAINS
GAINS - a; a * list(GAINS); a * np.array(0.5); a * np.tanh(v * scalar); np.broadcast_to(v, a.shape) * b
1 / (1 + np.exp(-a)); b / (np.exp(-a) + 1.0); np.exp(a) / (1 + np.exp(a)); b / (1 + np.exp(a[:, :1]))
np.log(1 + np.exp(a)); np.log1p(np.exp(a))
ops.sigmoid(a); ops.log_sigmoid(a); ops.softplus(a); ops.relu(a); ops.silu(a); ops.gelu(a); ops.softmax(a)
ops.layer_norm(a); ops.layer_norm(a, 0.1); ops.rms_norm(a, eps=0.1); ops.softmax(v) * a; ops.layer_norm(a[:, :1]) + b
a @ u; np.dot(a, u); a.dot(u); np.matmul(a, u); a @ u.T; (u @ a.T).T; a @ u @ u; a @ (u @ u); a @ v; a @ v[:, None]
a @ u[:, 3:7]; a[:, 2:5] @ u[4:7]; a @ (u - u.T); a @ (u * MASK); a @ MASK; a @ (u * v); a @ (u * v[:, None])
a * (v @ u); a @ (u * scalar)
a * (u @ v); a * (v @ v); a @ (v[:, None] @ row); np.dot(a, scalar); a @ (u + np.eye(12)); a @ (u / np.abs(u).max())
a @ deep.reshape(12, 6); a @ deep[:, 1]; a @ u.reshape(6, 24).T[:12]; a @ np.concatenate([u, u.T], 1)
a * u.ravel()[:12]; a * u.flatten()[12:24]
a @ u[::-1]; a @ u[:, ::-2]; a * v[::-1]; a @ u[:, [3, 0, 3]]; a @ u[:, ::5]; a @ np.split(u, 2, 1)[1]; a * u.sum(0)
np.concatenate([a, b], -1) @ np.concatenate([u, MASK]); a * np.concatenate([v[:6], v[:6]]); a @ np.stack([v, v], 1)
np.einsum("ni,io->no", a, u); np.einsum("ni,oi", a, u); np.einsum("...i,ij->...j", a, u); np.einsum("ni,ni->n", a, b)
np.einsum("nhi,hio->nho", a.reshape(-1, 3, 4), heads)
np.einsum("hio,bhi->bho", heads, a.reshape(-1, 3, 4), optimize=True)
np.einsum("nhi,hoi->nho", a.reshape(-1, 3, 4), np.tanh(heads).swapaxes(1, 2)); a.reshape(-1, 3, 4) @ u[:4]
(a.reshape(-1, 3, 4).transpose(1, 0, 2) @ heads).transpose((1, 0, 2)); np.einsum("ni,igo->ngo", a, deep)
a.sum(-1); a.sum(1, keepdims=True); np.sum(a, axis=-1)[:, None] * b; a.mean(-1, dtype=float); np.mean(a, (1,))
a.max(-1); np.max(a, axis=1, keepdims=True) * b; np.amax(a, -1); a.min(-1); np.add.reduce(a, -1); a.var(-1)
np.var(a, -1, ddof=1, keepdims=True); a.std(axis=-1); np.linalg.norm(a, axis=-1); np.expand_dims(a.sum(-1), -1) * b
np.split(a, 3, -1)[1]; np.split(a, [2, 7], axis=1)[1]; np.split(a, [5, 12], 1)[1]; np.array_split(a, 5, 1)[2]
np.hsplit(a, 2)[1]; a[:, 3]; a[..., -5:]; a[:, :-1] * b[:, 1:]; a[:, 4:99]; a[:, ::2] * b[:, 1::2]; a[:, ::-1] * b
a[:, [1, 1, 0]]; np.tanh(a @ u + v * b[:, :1])[:, 1::3]; (a @ u)[:, 2:][:, ::2]; (a @ u).reshape(-1, 4, 3)[..., 1]
np.concatenate((a, b, a), axis=1); np.hstack([a[:, :0], b]); np.concat([a[:, 1:], a[:, :1]], axis=-1) * b
np.stack([a, b], 1).mean(1); np.roll(a, 2, axis=-1); np.repeat(a[:, :3], 4, -1) * b; a.copy(); copy.deepcopy(a)
a.reshape(a.shape[0], 3, 4).sum(-1); a.reshape(*a.shape[:-1], -1, 4).max(-1); np.reshape(a, (-1, 3, 4)).sum(1)
ops.layer_norm(a.reshape((a.shape[0], 3, -1), order="C")).reshape(b.shape); a.reshape(-1, 3, 4) * v.reshape(3, 4)
ops.softmax(a.reshape(-1, 3, 4)) * v[:3, None]; a.reshape(-1, 3, 4).var((1, 2)); a[:, :3, None] * b[:, None, :4]
np.cumsum(a, -1); a.reshape(-1, 3, 4).cumsum(1); a.reshape(-1, 2, 3, 2).cumsum(axis=-2); a[:, :1].cumsum(1)
(a > 0).cumsum(1) * b; a * v.cumsum(); a % 0.3; np.remainder(a * 5, -b - 1.5); 2 % (a + 1.5); divmod(a, 0.3)[1]
(a > 0.9).any(-1, keepdims=True) * b; np.all(a.reshape(-1, 3, 4) > -0.5, 1) * b[:, :4]; np.count_nonzero(a > 0, 1) * 0.5
a.argmax(-1)[:, None] * b; np.argmin(a.reshape(-1, 3, 4), 1) * b[:, :4]; a * u.argmax(); a * np.argmin(u, axis=0)
np.take_along_axis(a, b.argmax(1, keepdims=True), 1); np.take_along_axis(a, (b * 11).astype(int)[:, :5], axis=-1)
np.take_along_axis(a.reshape(-1, 3, 4), b.reshape(-1, 3, 4).argmin(1, keepdims=True), 1); np.take(a, [2, 0], 1)
np.take_along_axis(a, np.array([[3, -1]]), 1); np.take_along_axis(row, a.argmax(1)[:, None], 1); a.take(3, axis=1)
np.moveaxis(a.reshape(-1, 2, 3, 2), 1, -1); np.tril(a.reshape(-1, 3, 4)); a @ np.triu(u, 1); a @ np.outer(v, GAINS)
"""
STATEMENTS = [
    "r = a * 1; r += b; r *= r; r /= 2; r -= v",
    "r = a * 1; s = r * 2; r += s; r = r * s",
    "r = a @ u; r @= u; np.tanh(r, out=r)",
    "m = u * MASK; n = m + 1; m *= 0.5; m /= 2 + abs(m).sum(0) + m.max(); r = a @ (m * n)",
    "r = a * 1; s = copy.copy(r); s += 1; r = r * s",
    "g = np.zeros(12); r = a + g; g[:5] = 2; r = r * g; g[:] = 7",
]
LOOKUPS = [
    "r = u[a.argmax(-1)] * np.take(u, b.argmin(-1) - 12, 0)",
    "r = np.take(deep, a.reshape(-1, 2, 6).argmax(-1), axis=0)",
    "r = u[:, a.argmax(-1)].T * u.take(b.argmax(-1), 1).T * u[..., a.argmin(1)].T",
    "r = np.take(v, a.argmax(-1, keepdims=True)) * b",
    "r = np.take_along_axis(MASK, a.argmax(-1, keepdims=True), 0) * b",
    "r = u[ops.categorical(a * 3, ops.sigmoid(b[:, 0]))]",
]
THROUGH_VIEWS = [
    "r = a * 1; r[:, :4] += b[:, 8:]; r[:, 5] = 0; r[:, 6:] = v[:6]",
    "r = a * 1; s, t = np.split(r, 2, -1); s *= t; t += s",
    "r = a * 1; s = r[:, 2:8]; r += b; r = s",
    "r = a * 1; r.reshape(-1, 3, 4)[:, 1] = b[:, :4]",
    "r = np.empty_like(a); r[:, ::2] = a[:, :6]; r[:, 1::2] = b[:, 6:]",
    "a += b; b *= 0.5; r = a",
]
EITHER = [f"r = {it.strip()}" for line in EXPRESSIONS.strip().splitlines() for it in line.split(";")] + STATEMENTS


def evaluated(source, a, b, weights):
    names = NAMES | weights | {"a": a, "b": b}
    exec(source, names)
    return names["r"]


@pytest.mark.parametrize("source", EITHER + LOOKUPS + THROUGH_VIEWS)
def test_on_rows(source):
    def step(x, h, w):
        return evaluated(source, x, h, w), np.tanh(x + h)

    check_step(step, *drawn((2, 3, 12), (3, 12), WEIGHTS))


@pytest.mark.parametrize("source", EITHER)
def test_on_weights_alone(source):
    def step(x, h, w):
        return x @ evaluated(source, w["a"], w["b"], w).reshape(5, -1), h

    check_step(step, *drawn((2, 3, 5), (3, 1), WEIGHTS | {"a": (5, 12), "b": (5, 12)}))


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name not in ("stop_gradient", "categorical")])
def test_ops_on_plain_arrays_equal_pytorchs_and_keep_the_type(name):
    from helpers.random_cells import TORCH, torch

    x = np.array([[-300, -2, 0, 0.5, 300], [1, 2, 3, 4, 5]])
    wanted = getattr(TORCH, name)(torch.from_numpy(x)).numpy()
    for dtype, tolerance in ((np.float64, 1e-9), (np.float32, 1e-7), (np.float16, 1e-3)):
        result = getattr(ops, name)(x.astype(dtype))
        assert result.dtype == dtype
        assert_near(result, wanted, tolerance)
    assert_near(getattr(ops, name)(x.tolist()), wanted)
