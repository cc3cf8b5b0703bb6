"""The operator under JAX's transformations, against the same loop in lax.scan."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

os.environ.setdefault("PJRT_NPROC", "8")  # JAX 0.10 can deadlock on two cores
jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402

import rnnl  # noqa: E402
from rnnl.cells.tracing.trace import Example, Leaf  # noqa: E402
from rnnl.frontends.jax.operator import apply  # noqa: E402
from rnnl.frontends.shared.recurrence import Recurrence  # noqa: E402

SHAPES = {"src_layer": (3,), "src_iter": (4,), "weights.0": (3, 4), "weights.1": (4, 4)}
SCALE = np.linspace(0.5, 1, 4, dtype="f4")


def step(xp, x, h, w):
    h = xp.tanh(x @ w[0] + h @ (w[1] - w[1].T)) * SCALE  # with a prelude, and a captured array
    return h * h, h


def reference(x, h, *w):
    h, y = jax.lax.scan(lambda h, x: step(jnp, x, h, w)[::-1], h, x)
    return [y, h]


def recurrence():
    forms = "src_layer", "src_iter", rnnl.base.nests.flattened("weights", (0, 1))[0]
    example = Example(forms, tuple(Leaf(name, shape, np.dtype("f4")) for name, shape in SHAPES.items()))
    return Recurrence("skew", lambda *given: step(np, *given), example)


RECURRENCE = recurrence()


def ours(*tensors, **options):
    return apply(RECURRENCE, tensors, reference, **options)


def arguments(steps=5, batch=2, seed=0):
    random = np.random.default_rng(seed)
    return [jnp.asarray(random.normal(0, 0.25, RECURRENCE.shape(name, steps, batch)), "f4") for name in SHAPES]


def loss(f):
    return lambda *given: sum(jnp.sin(result).sum() for result in f(*given))


def gradient(f):
    return jax.grad(loss(f), (0, 1, 2, 3))


def mapped(f, *axes):
    def run(*given):
        many = [it if axis is None else jnp.stack([it, it * 0.5, -it], axis) for it, axis in zip(given, axes)]
        return jax.vmap(f, axes)(*many)

    return run


def in_a_loop(f):
    return lambda x, h, *w: jax.lax.scan(lambda h, x: f(x, h, *w)[::-1], h, jnp.stack([x, -x]))


def assert_same(got, wanted):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5)


ON_KERNELS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "grad": gradient,
    "grad of jit": lambda f: gradient(jax.jit(f)),
    "one gradient of the state": lambda f: jax.jit(jax.grad(lambda *a: f(*a)[1].sum(), 3)),
    "a gradient that is dropped": lambda f: jax.jit(lambda *a: gradient(f)(*a)[2]),
    "a result that is dropped": lambda f: jax.jit(lambda *a: f(*a)[1]),
    "a value without its gradient": lambda f: jax.jit(lambda *a: jax.value_and_grad(loss(f))(*a)[0]),
    "vmap": lambda f: mapped(f, 1, 0, None, None),
    "vmap of the state alone": lambda f: mapped(f, None, 2, None, None),
    "vmap of weights": lambda f: mapped(f, None, None, 0, 1),
    "vmap of vmap": lambda f: mapped(mapped(f, 0, None, None, None), None, 0, None, None),
    "grad of vmap": lambda f: gradient(mapped(f, 0, None, None, None)),
    "grad of vmap of weights": lambda f: gradient(mapped(f, 0, None, 0, None)),
    "vmap of grad": lambda f: mapped(gradient(f), 0, None, None, None),
    "jacrev": lambda f: jax.jacrev(lambda *a: f(*a)[1], 2),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "grad in a loop": lambda f: gradient(in_a_loop(f)),
    "grad in a branch": lambda f: gradient(lambda *a: jax.lax.cond(a[0].sum() < 99, f, f, *a)),
}
ON_REFERENCE = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "jacfwd": lambda f: jax.jacfwd(lambda *a: f(*a)[1], 2),
    "hessian": lambda f: jax.hessian(loss(f), 1),
    "grad of grad": lambda f: gradient(gradient(f)),
    "grad of jvp": lambda f: gradient(lambda *a: jax.jvp(f, a, a)[1]),
}


@pytest.mark.parametrize("name", ON_KERNELS)
def test_transformations_run_on_the_kernels(name):
    reasons, transform = [], ON_KERNELS[name]
    got = transform(lambda *a: ours(*a, strict=True, on_fallback=reasons.append))(*arguments())
    assert_same(got, transform(reference)(*arguments()))
    assert not reasons


@pytest.mark.parametrize("name", ON_REFERENCE)
def test_other_derivatives_are_the_references_or_are_refused(name):
    transform = ON_REFERENCE[name]
    assert_same(transform(ours)(*arguments()), transform(reference)(*arguments()))
    with pytest.raises(rnnl.Unimplemented, match="derivative of scan"):
        transform(lambda *a: ours(*a, strict=True))(*arguments())


@pytest.mark.parametrize("extent", [(0, 2), (3, 0), (1, 1), (300, 33)])
def test_any_extent(extent):
    given = arguments(*extent)
    assert_same([ours(*given), gradient(ours)(*given)[:2]], [reference(*given), gradient(reference)(*given)[:2]])


def test_the_weights_gradient_of_no_steps_is_zero():
    assert not any(it.any() for it in gradient(ours)(*arguments(0))[2:])


def test_a_wrong_shape_never_reaches_a_kernel():
    x, h, w, u = arguments()
    with pytest.raises(rnnl.InvalidArguments, match=r"src_iter.*\(2, 4\)"):
        ours(x, h[:1], w, u)


def test_threads_may_run_one_program_at_once():
    run, givens = jax.jit(gradient(ours)), [arguments(40, 8, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda given: jax.block_until_ready(run(*given)), givens * 10))
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result[3], run(*givens[number % 8])[3])


def test_a_fault_is_an_error_with_its_message():
    run = jax.jit(lambda bad, *a: ours(*a, faults=(bad, "too large")))
    assert_same(run(False, *arguments()), reference(*arguments()))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="rnnl: too large"):
        jax.block_until_ready(run(True, *arguments()))


def test_an_export_is_plain_jax_even_with_symbolic_sizes():
    steps, batch = jax.export.symbolic_shape("t, n")
    types = [jax.ShapeDtypeStruct(RECURRENCE.shape(name, steps, batch), "f4") for name in SHAPES]
    reasons = []
    exported = jax.export.export(jax.jit(lambda *a: ours(*a, on_fallback=reasons.append)))(*types)
    assert reasons == ["an export"] and "custom_call @rnnl" not in exported.mlir_module()
    assert_same(exported.call(*arguments()), reference(*arguments()))
    exported = jax.export.export(jax.jit(gradient(ours)))(*types)
    assert_same(exported.call(*arguments()), gradient(reference)(*arguments()))


def test_verbose_lines_come_from_a_compiled_program(monkeypatch, capfd):
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    run = jax.jit(gradient(ours))
    for _ in range(2):
        assert_same(run(*arguments(7, 3)), gradient(reference)(*arguments(7, 3)))
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("rnnl_verbose,exec")]
    assert len(lines) == 4 and all("t7mb3" in line for line in lines)


ON_A_MESH = """
from test_operator import *
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
specs, given = (P(None, "n"), P("n"), P(), P()), arguments(5, 4)
wanted = reference(*given), gradient(reference)(*given)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("n",), (kind,))
    placed = [jax.device_put(it, NamedSharding(mesh, spec)) for it, spec in zip(given, specs)]
    with jax.set_mesh(mesh):
        for f in (ours, jax.shard_map(ours, in_specs=specs, out_specs=list(specs[:2]))):
            assert_same((jax.jit(f)(*placed), jax.jit(gradient(f))(*placed)), wanted)
"""


def test_gradients_are_summed_over_a_mesh():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.path.dirname(__file__)}
    assert subprocess.run([sys.executable, "-c", ON_A_MESH], env=environment, timeout=120).returncode == 0
