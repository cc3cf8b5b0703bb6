"""Steps of many kinds, against ``lax.scan`` for values and gradients."""

import os

import numpy as np
import pytest

os.environ.setdefault("PJRT_NPROC", "8")  # JAX 0.10 can deadlock on two cores
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

from rnnl.frontends.jax import scan  # noqa: E402

T, N, H = 3, 4, 4  # N = H, so that no axis can be told by its size
RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.standard_normal(shape).astype("f4")


def check(program, *arguments, tolerance=2e-5, runs_kernels=True):
    """``program`` takes a scan, and then the arguments."""

    def with_gradients(scanner):
        def loss(*arguments):
            results = program(scanner, *arguments)
            floats = [it for it in jax.tree.leaves(results) if jnp.issubdtype(it.dtype, jnp.floating)]
            return sum((it * np.cos(np.arange(it.size)).reshape(it.shape)).sum() for it in floats), results

        return jax.jit(jax.grad(loss, range(len(arguments)), has_aux=True))

    ours = with_gradients(scan).trace(*arguments)
    assert ("rnnl_backward" in str(ours.jaxpr)) == runs_kernels
    got, wanted = ours.lower().compile()(*arguments), with_gradients(lax.scan)(*arguments)
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted)):
        assert jax.typeof(a) == jax.typeof(b)
        np.testing.assert_allclose(np.asarray(a, "f8"), np.asarray(b, "f8"), rtol=10 * tolerance, atol=tolerance)


@jax.custom_jvp
def relu(x):
    """A spike, under a name that must not mislead."""
    return (x > 0).astype(x.dtype)


relu.defjvp(lambda x, dx: (relu(*x), dx[0] / (1 + abs(x[0])) ** 2))


@jax.custom_vjp
def spike(x, width):
    return (x > 0).astype(x.dtype)


spike.defvjp(
    lambda x, width: (spike(x, width), (x, width)), lambda kept, d: (d * jnp.exp(-((kept[0] * kept[1]) ** 2)), None)
)


def token(h, low=0, high=H):
    return jnp.clip((h[:, 0] * 4).astype(int), low, high - 1)


# Each gives a list of values, from a state and weights.
OPERATIONS = {
    "activations": lambda h, w: [
        getattr(jax.nn, name)(h) for name in ("relu", "relu6", "softplus", "elu", "gelu", "hard_sigmoid", "mish")
    ],
    "tails": lambda h, w: [jax.nn.gelu(h, False), jnp.log(lax.erfc(4 * h)), jnp.logaddexp(h, w[0]), lax.erf(h)],
    "maths": lambda h, w: [f(h * 0.3) for f in (jnp.tan, jnp.sinh, jnp.cosh, jnp.arctanh, jnp.exp2, jnp.expm1)],
    "powers": lambda h, w: [h**3, (h + 3) ** -2, (h + 3) ** 1.5, (h + 3) ** w[0], 2.0**h, lax.rsqrt(h + 2), h % 0.3],
    "norms": lambda h, w: [jax.nn.softmax(h), jax.nn.log_softmax(h), jax.nn.standardize(h), jax.nn.logsumexp(h, 1)],
    "reductions": lambda h, w: [h.min(1), h.argmin(1), (h > 0).any(1), (h > 0).sum(1), lax.cumsum(h, 1, reverse=True)],
    "products along an axis": lambda h, w: [
        jax.nn.relu(h[:, :3]).prod(1),
        jnp.cumprod(h, 1),
        lax.cumprod(h[:, :3], 1, reverse=True),
    ],
    "own rules": lambda h, w: [
        h @ spike(w, 1.0),
        relu(h),
        spike(h, w[0, 0]),
        jax.checkpoint(jnp.sin)(h),
        lax.stop_gradient(h) * h,
    ],
    "shapes": lambda h, w: [jnp.stack([h, 2 * h], 1), jnp.tile(h, (1, 2)), h[:, ::-2], h.T, jnp.roll(h, 1, 1)],
    "pads": lambda h, w: [jnp.pad(h, ((0, 0), (1, 2))), lax.pad(h, w[0, 0], [(0, 0, 0), (-1, 2, 1)]), h[:, :0]],
    "updates": lambda h, w: [
        h.at[:, 1].set(h[:, 0]),
        h.at[:, 1:3].add(w[0, :2]),
        h.at[:, jnp.array([3, 0, 9])].set(h[:, :3]),
        lax.dynamic_update_slice(h, h[:, :2], (0, 3)),
    ],
    "lookups": lambda h, w: [
        w[h.argmax(1)],
        w[:, token(h, -6, 7)].T,
        jnp.take(w, token(h, -6, 7), 0, fill_value=2),
        h[:, jnp.array([2, 0])],
    ],
    "picks": lambda h, w: [
        jnp.take_along_axis(h, token(h)[:, None], 1),
        h[jnp.arange(N), token(h, -6, 7)],
        h.at[jnp.arange(N), token(h, -6, 7)].set(h[:, 0] * 2),
        jax.nn.one_hot(token(h), H),
    ],
    "windows by row": lambda h, w: [
        jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (2,)))(h, token(h)),
        jax.vmap(lambda row, at: row.at[at].add(row[0]))(h, token(h, -6, 7)),
        jax.vmap(lambda row, at: lax.dynamic_update_slice(row, row[:2], (at,)))(h, token(h)),
    ],
    "integers": lambda h, w: [f((h * 9).astype(int), token(h, -2)[:, None]) for f in (jnp.floor_divide, jnp.remainder)],
    "truncation": lambda h, w: [
        f((h * 9).astype(int), jnp.broadcast_to(token(h, -2)[:, None], h.shape)) for f in (lax.div, lax.rem)
    ],
    "products": lambda h, w: [w @ h.T, h @ w[0], h[:, :, None] * h[:, None], h[:, :2] @ w[1:3], h @ (w @ w.T)],
    "inner loop": lambda h, w: [lax.fori_loop(0, 3, lambda i, h: jnp.tanh(h @ w + i), h)],
    "branches": lambda h, w: [lax.cond(w[0, 0] > 100, lambda: jnp.log(h - 5) @ w, lambda: h * w[0])],
    "mixed rows": lambda h, w: [h - h.mean(0), h @ h.T, h[::-1], h.reshape(-1), h + h.T],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    def program(scan, h, xs, w):
        def step(h, x):
            h = jnp.tanh(h @ w + x)
            return h, OPERATIONS[name](h, w)

        return scan(step, h, xs)

    check(program, draw(N, H), draw(T, N, H), draw(H, H), tolerance=1e-4)


def test_gradients_at_kinks():
    def step(h, _):
        kinks = [
            abs(h),
            jnp.maximum(h, 0),
            jnp.clip(h, -1, 1),
            lax.clamp(-1.0, h, 1.0),
            jax.nn.relu(h),
            h.max(1),
            h**2.0,
        ]
        return h * 1, [*kinks, jax.nn.leaky_relu(h), jnp.round(h), lax.round(h), jnp.sign(h), jax.nn.softplus(h)]

    check(lambda scan, h: scan(step, h, length=2), np.array([[0, 1, -1, 1], [0.5, -1.5, 2.5, 2.5]], "f4"))


def test_keys_counters_and_tokens():
    def program(scan, h, table, w):
        def step(carry, x):
            h, key, time = carry
            key, own = jax.random.split(key)
            kept = jax.random.bernoulli(own, 0.7, h.shape)
            h = jnp.tanh(jnp.where(kept, h, 0) @ w + table[x["token"]] + jax.random.normal(x["key"], (H,)))
            h = jnp.where((time - 2**30 < jnp.arange(N))[:, None], h, carry[0])
            return (h, key, time + 1), (h, time, x["token"], 1.5)

        xs = {"token": jnp.arange(T * N).reshape(T, N) % 5, "key": jax.random.split(jax.random.key(1, impl="rbg"), T)}
        (h, key, time), ys = scan(step, (h, jax.random.key(0), 2**30), xs, reverse=True)
        return h, jax.random.key_data(key), time, ys

    check(program, draw(N, H), draw(5, H), draw(H, H))


def test_tokens_that_feed_back():
    def program(scan, h, table, w):
        def step(carry, _):
            h, token, ended = carry
            h = jnp.tanh(h @ w + table[token])
            return (h, h.argmax(1), ended | (token == 2)), token

        return scan(step, (h, jnp.arange(N), jnp.zeros(N, bool)), length=4)

    check(program, draw(N, H), draw(H, H), draw(H, H))


def test_attention_over_a_memory_and_a_clock():
    def program(scan, h, memory, w, gaps):
        def step(carry, gap):
            h, clock = carry
            scores = jax.nn.softmax(jnp.einsum("nh,snh->ns", h @ w, memory))
            return (jnp.einsum("ns,snh->nh", scores, memory) * jnp.cos(clock), clock + gap), clock

        return scan(step, (h, 0.0), gaps)

    check(program, draw(N, H), draw(5, N, H), draw(H, H), draw(T))


def test_a_branch_that_skips_missing_data():
    def program(scan, h, w):
        def step(h, x):
            return lax.cond(jnp.isnan(x[0, 0]), lambda: h, lambda: jnp.tanh(h @ w) * x), h

        return scan(step, h, jnp.ones((T, N, H)).at[1].set(jnp.nan))

    check(program, draw(N, H), draw(H, H))


@pytest.mark.parametrize("rows, units, reverse", [(12, H, False), (9, 9, True)])
def test_a_loss_over_the_batch(rows, units, reverse):
    def program(scan, h, xs, w):
        def step(carry, x):
            old, total, time = carry
            h = jnp.tanh(old @ w + x)
            loss = ((h @ w - x) ** 2).sum(1).mean() / (time + 1)
            return (h, 0.9 * total + loss, time + 1), (h, loss, total, old.max(0), h[0], (h > 0).sum(), time, w)

        return scan(step, (h, 0.0, 0), xs, reverse=reverse)

    check(program, draw(rows, units), draw(T, rows, units), draw(units, units) / 3, tolerance=1e-4)


def test_a_scan_over_layers():
    def program(scan, h, xs, ws):
        @jax.checkpoint
        def layer(xs, w):
            return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)[::-1]

        return scan(layer, xs, ws)

    check(program, draw(N, H), draw(T, N, H), draw(2, H, H))


def test_bfloat16():
    def program(scan, h, xs, w):
        h, xs, w = (array.astype("bfloat16") for array in (h, xs, w))
        return scan(lambda h, x: (jnp.tanh(h @ w + x), h), h, xs)

    check(program, draw(N, H), draw(T, N, H), draw(H, H) / 3, tolerance=3e-2)


def test_a_step_without_a_float_carry():
    check(lambda scan, xs: scan(lambda n, x: (n + 1, x * n), 0, xs), draw(T, N), runs_kernels=False)


def random_program(seed):
    """A chain of operations on a state of any rank, along any axes, with operands that broadcast in any way."""
    random = np.random.default_rng(seed)
    shape = tuple(random.choice([1, 2, 3, 3], random.integers(0, 4)).tolist())

    def operand(*lead):
        return random.standard_normal((*lead, *(size if random.random() < 0.6 else 1 for size in shape)), "f4")

    def link():
        a, b = random.integers(0, max(len(shape), 1), 2).tolist()
        kind = random.integers(10 if shape else 3)
        weights = random.standard_normal((shape[a],) * 2, "f4") if kind in (3, 4) else operand()
        return weights, [
            lambda h, x, c, w: h * w + x,
            lambda h, x, c, w: jnp.where(x > w, h, c),
            lambda h, x, c, w: jax.nn.softplus(h) - c * x,
            lambda h, x, c, w: jnp.moveaxis(jnp.tensordot(h, w, (a, 0)), -1, a),
            lambda h, x, c, w: jnp.moveaxis(jnp.tensordot(w.T, h, (1, a)), 0, a) + x,
            lambda h, x, c, w: h - h.max(a, keepdims=True) * w,
            lambda h, x, c, w: jnp.roll(h, 1, a) + jnp.cumsum(h, a),
            lambda h, x, c, w: jnp.swapaxes(h, a, b).reshape(shape),
            lambda h, x, c, w: jnp.stack([h, jnp.broadcast_to(w, shape)], a).sum(a) * jnp.flip(c, b),
            lambda h, x, c, w: (
                h + lax.broadcasted_iota("float32", shape, a) * h.mean((a, b)[: 1 + (a != b)], keepdims=True)
            ),
        ][kind]

    weights, links = zip(*[link() for _ in range(random.integers(1, 5))])
    reverse = bool(random.integers(2))

    def program(scan, h, c, xs, weights):
        def step(carry, x):
            h, c = carry
            for link, w in zip(links, weights):
                h = jnp.sin(link(h, x, c, w))
            return (h, 0.5 * c + weights[0].sum()), (h, c)

        return scan(step, (h, c), xs, reverse=reverse)

    return program, random.standard_normal(shape, "f4"), operand(), operand(T), weights


@pytest.mark.parametrize("seed", range(8))
def test_random_steps(seed):
    check(*random_program(seed), tolerance=1e-4)
