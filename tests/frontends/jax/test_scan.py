"""``scan`` as a function: its arguments, JAX's transformations of it, Flax's cells, and what it refuses."""

import inspect
import os

import numpy as np
import pytest
from helpers.paths import ROOT

os.environ.setdefault("PJRT_NPROC", "8")  # JAX 0.10 can deadlock on two cores
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

import rnnl  # noqa: E402
from rnnl.frontends.jax import scan  # noqa: E402
from rnnl.frontends.jax.scanning import scan_layer  # noqa: E402

RANDOM = np.random.default_rng(0)
H0, XS, W = (jnp.asarray(RANDOM.standard_normal(shape, "f4")) for shape in ((12, 4), (3, 12, 4), (4, 4)))


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted)):
        assert jax.typeof(a) == jax.typeof(b)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)


def step_of(w):
    return lambda h, x: (jnp.tanh(h @ w + x), h)


def with_clock(scanner, h, xs, w):
    def step(carry, x):
        h, clock = carry
        return (jax.nn.softplus(h @ w + x) * clock, jnp.sin(clock)), h

    return scanner(step, (h, h[0, 0]), xs)


CALLS = {
    "no steps": lambda scan: scan(step_of(W), H0, XS[:0]),
    "no rows": lambda scan: scan(step_of(W), H0[:0], XS[:, :0]),
    "no xs or ys": lambda scan: scan(lambda h, _: (jnp.tanh(h @ W), None), H0, length=3),
    "no carry": lambda scan: scan(lambda _, x: (None, x @ W), None, XS),
    "no channels": lambda scan: scan(lambda h, x: (jnp.concatenate([h, x], 1) @ W, x), H0, XS[..., :0]),
    "no batch": lambda scan: scan(step_of(W), H0[0], XS[:, 0], reverse=True, unroll=2),
    "promoted carry": lambda scan: scan(lambda total, x: (total + x, total), 0, XS[:, 0, 0]),
    "weak carry": lambda scan: scan(lambda power, _: (power * 2, power), 1.0, length=3),
    "nests": lambda scan: scan(
        lambda c, x: ({"a": c["b"], "b": c["a"] + x[0], "w": c["w"], "z": H0}, [c, x, c["a"] @ c["w"], W, None]),
        {"a": H0, "b": -H0, "w": W, "z": -H0},
        (np.asarray(XS), XS),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_eager_calls(name):
    assert_same(CALLS[name](scan), CALLS[name](lax.scan))


@pytest.mark.parametrize(
    "arguments",
    [
        (None, H0, XS),
        (step_of(W), H0),
        (step_of(W), H0, XS, 5),
        (step_of(W), H0, 1.0),
        (lambda h, x: h, H0, XS),
        (lambda h, x: (h[0], None), H0, XS),
        (lambda h, x: ([h], None), H0, XS),
    ],
)
def test_bad_arguments_raise_what_jax_does(arguments):
    with pytest.raises((TypeError, ValueError, IndexError)) as stock:
        lax.scan(*arguments)
    with pytest.raises(stock.type):
        scan(*arguments)


@pytest.mark.parametrize("axes", [(0, 0, None), (None, None, 0)])
def test_vmap_of_gradients(axes):
    def gradients(scanner):
        function = jax.grad(lambda *arguments: with_clock(scanner, *arguments)[1].sum(), (0, 1, 2))
        return jax.jit(jax.vmap(function, axes))

    arguments = [it if axis is None else jnp.stack([it, it / 2]) for it, axis in zip((H0, XS, W / 2), axes)]
    with jax.checking_leaks():
        assert_same(gradients(scan)(*arguments), gradients(lax.scan)(*arguments))


def test_second_derivatives_are_refused_but_for_a_layer():
    def curvature(scanner):
        def loss(w):
            mapped = jax.vmap(lambda h, xs: scanner(step_of(w), h, xs)[1])
            return mapped(jnp.stack([H0, H0 / 2]), jnp.stack([XS, -XS])).mean()

        return jax.jit(jax.grad(lambda w: (jax.grad(loss)(w) ** 2).sum()))(W / 2)

    assert_same(curvature(scan_layer), curvature(lax.scan))
    with pytest.raises(rnnl.Unimplemented):
        curvature(scan)


def test_an_export_needs_no_rnnl():
    def mapped(scanner):
        return jax.jit(jax.vmap(lambda h: with_clock(scanner, h, XS, W)))

    hs = jnp.stack([H0, H0 / 2])
    exported = jax.export.export(mapped(scan))(hs)
    assert "custom_call" not in exported.mlir_module()
    assert_same(exported.call(hs), mapped(lax.scan)(hs))


def test_an_equal_step_is_traced_once_and_another_number_anew():
    def loop_of(factor):
        jaxpr = jax.make_jaxpr(lambda w: scan(lambda h, x: (jax.nn.relu(h @ w) * factor, h), H0, XS))(W)
        return next(equation.params["loop"] for equation in jaxpr.eqns if "loop" in equation.params)

    assert loop_of(2.0) == loop_of(2.0) != loop_of(3.0)


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "MGUCell", "SimpleCell"])
def test_flax_linen(name):
    cell = getattr(pytest.importorskip("flax.linen"), name)(5)
    carry = cell.initialize_carry(jax.random.key(0), XS[0].shape)
    weights = cell.init(jax.random.key(1), carry, XS[0])

    def gradients(scanner):
        return jax.jit(jax.value_and_grad(lambda w: scanner(lambda *it: cell.apply(w, *it), carry, XS)[1].sum()))

    assert_same(gradients(scan)(weights), gradients(lax.scan)(weights))


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"])
def test_flax_nnx(name):
    nnx = pytest.importorskip("flax.nnx")
    cell = getattr(nnx, name)(4, 5, rngs=nnx.Rngs(0))
    carry = cell.initialize_carry(XS[0].shape, nnx.Rngs(1))

    def gradients(scanner):
        return jax.tree.leaves(nnx.jit(nnx.value_and_grad(lambda cell: scanner(cell, carry, XS)[1].sum()))(cell))

    assert_same(gradients(scan), gradients(lax.scan))


REFUSED = {
    "sort": lambda h: jnp.sort(h),
    "side effect": lambda h: (jax.debug.print("{}", h), h)[1],
    "while": lambda h: lax.while_loop(lambda h: h.sum() > 1, lambda h: h / 2, h),
    "complex64": lambda h: (h * 1j).imag,
    "reduce_sum, which mixes": lambda h: h - h.mean(0),
    "bitwise": lambda h: h * (h.astype(int) & 3),
}


@pytest.mark.parametrize("what", REFUSED)
def test_refusals_name_the_operation_and_the_line(what):
    line = inspect.getsourcelines(REFUSED[what])[1]
    with pytest.raises(rnnl.Unimplemented, match=f"test_scan.py:{line}: .*{what}"):
        scan(lambda h, x: (REFUSED[what](h @ W), None), H0, XS)


@pytest.mark.parametrize("rule", [lambda d: jnp.clip(d, -1, 1), lambda d: d + 1, lambda d: jnp.ones_like(d)])
@pytest.mark.parametrize("on_weights", [False, True])
def test_a_backward_rule_that_is_not_linear_refuses_only_the_gradient(rule, on_weights):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, d: (rule(d),))

    def program(scanner, w):
        return scanner(lambda h, x: (h @ same(w) if on_weights else same(h @ w), None), H0, XS)[0].sum()

    assert_same(program(scan, W), program(lax.scan, W))
    with pytest.raises(rnnl.Unimplemented, match="the derivative of custom_vjp"):
        jax.grad(program, 1)(scan, W)
    with pytest.raises(rnnl.Unimplemented, match="the derivative of custom_vjp"):
        program(scan_layer, W)


@pytest.mark.parametrize("first", [2**24 - 1, 2**24 + 1])
def test_integers_past_f32_raise(first):
    def step(carry, x):
        h, count = carry
        return (h + x, count + (h > -100)), None

    with pytest.raises(Exception, match="exactly"):
        jax.block_until_ready(scan(step, (H0, jnp.full(H0.shape, first)), XS))
    with pytest.raises(rnnl.Unimplemented, match="integers"):
        scan_layer(step, (H0, jnp.full(H0.shape, first)), XS)


def test_a_layer_needs_a_batch():
    assert_same(scan_layer(step_of(W), H0[:1], XS[:, :1]), lax.scan(step_of(W), H0[:1], XS[:, :1]))
    assert_same(scan_layer(lambda h, x: (h * x, h), H0, XS), lax.scan(lambda h, x: (h * x, h), H0, XS))
    with pytest.raises(rnnl.Unimplemented, match="mixes rows"):
        scan_layer(lambda h, x: (h - h.mean(0), h), H0, XS)


def test_with_64_bits():
    with jax.enable_x64():
        assert_same(with_clock(scan, H0, XS, W), with_clock(lax.scan, H0, XS, W))
        with pytest.raises(rnnl.Unimplemented, match="float64"):
            scan(step_of(W), H0.astype("float64"), XS)


def test_the_example_of_the_manual():
    names = {}
    exec((ROOT / "docs" / "jax.md").read_text("utf-8").split("```python\n")[1].split("```")[0], names)
    assert names["gradients"]["u"].any()


@pytest.mark.parametrize(
    "around",
    [lambda f, w: lax.cond(w[0] > 9, jnp.sin, f, w), lambda f, w: lax.fori_loop(0, 2, lambda _, w: jax.jit(f)(w), w)],
    ids=["branch", "loop"],
)
def test_a_clipped_gradient_of_weights_is_refused_at_any_depth(around):
    @jax.custom_vjp
    def clipping(w):
        return w

    clipping.defvjp(lambda w: (w, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))

    def loss(w):
        return scan(lambda h, _: (h + around(clipping, w), None), jnp.zeros(2), length=3)[0].sum()

    assert loss(jnp.ones(2)) == 6
    with pytest.raises(rnnl.Unimplemented, match="not linear"):
        jax.grad(loss)(jnp.ones(2))
