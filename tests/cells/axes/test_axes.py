"""Values with axes: what must not leak, what is kept in memory, what is refused, and particular spellings."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
from cells_with_axes import NUMPY, check_step, descs_of, drawn
from helpers.processes import assert_passes_alone, needs_proc, resident_bytes
from helpers.random_cells import assert_agree, leaves

import rnnl
from rnnl import ops
from rnnl.descriptors.attr import Attributes
from rnnl.engines.cuda.implementations import plan_for

STEPS = ["gpu:steps"] * 2


def linear_attention(x, state, w):
    (q, k, v), (s,) = x, state
    s = 0.9 * s + k[..., None] * v[..., None, :]
    return np.einsum("nhk,nhkv->nhv", q, s), (s,)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("shape", [(11, 5), (19, 21)])
def test_a_value_that_is_not_finite_stays_in_its_line(isa, engine, shape, poison):
    def step(x, state, w):
        s = 0.5 * state[0] + x[0] * x[1][:, :, None] + x[2][:, None]
        return [s.sum(1), s.sum(2), s.max(1), s.min(2), np.roll(s, 1, 2)[:, ::-1]], (s,)

    x, state, w, _ = drawn([shape, shape[:1], shape[1:]], [shape], {}, steps=1, batch=3)
    clean = rnnl.Cell(step).vjp(x, state, w, engine=engine)
    seeds = [np.ones_like(y) for y in clean[0][0][:2]] + [None] * 3
    wanted = clean[1](seeds, None)
    x[0][0, 1, 4, 0] = x[0][0, 1, -1, -1] = poison
    (outputs, _), pullback = rnnl.Cell(step).vjp(x, state, w, engine=engine)
    for ours, theirs in zip(outputs, step([each[0] for each in x], state, w)[0]):
        np.testing.assert_allclose(ours[0], theirs, 1e-5, 1e-5)
    got = pullback(seeds, None)
    assert np.argwhere(~np.isfinite(got[0][1])).tolist() == [[0, 1, 4], [0, 1, shape[0] - 1]]
    for gradients in (got, wanted):
        gradients[0][1][0, 1, [4, -1]] = 0
    assert all(map(np.array_equal, leaves(got[:2]), leaves(wanted[:2])))


def test_padding_adds_nothing_even_where_it_would_be_infinite(isa, engine):
    def step(m, x, state, w, constants):
        s = 0.5 * state[0] + m.log(x[0][:, :, None] ** 2 * x[1][:, None] ** 2) / w["scale"]
        return [s.sum(1), (1 / x[1][:, None] * s).sum(2), m.along("max", -s * s - 1, (2,), False)], (s,)

    x, state, w, constants = drawn([(11,), (19,)], [(11, 19)], {"scale": (19,)})
    for array in (*x, w["scale"]):
        array += 2
    check_step(step, (x, state, w, constants), [engine])


def test_steps_that_are_not_valid_may_hold_anything(engine):
    x, state, w, _ = drawn([(2, 9), (2, 9), (2, 21)], [(2, 9, 21)], {}, steps=20, batch=3)
    mask, runs = np.random.default_rng(0).random((20, 3)) < 0.6, []
    for filling in (0, np.nan):
        for each in x:
            each[~mask] = filling
        results, pullback = rnnl.Cell(linear_attention).vjp(x, state, w, mask=mask, engine=engine)
        runs.append(leaves([results, pullback(x[2], state)[:2]]))
    assert all(map(np.array_equal, *runs))


def train_a_large_state():
    cell = rnnl.Cell(linear_attention)
    for steps in (2, 1024):  # the first only compiles
        x, state, w, _ = drawn([(16, 128)] * 3, [(16, 128, 128)], {}, steps, batch=1)
        before = resident_bytes()
        cell.vjp(x, state, w, engine=rnnl.Engine("cpu", threads=2))[1](x[0], state)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
    assert peak - before < 384 << 20, f"{peak - before >> 20} MiB"


@needs_proc
def test_training_does_not_keep_every_matrix():
    assert_passes_alone(train_a_large_state)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x: x[:, :, None, None] * x[:, None, :, None] * x[:, None, None],
        lambda x: np.einsum("ni,nj,nk,nl->nijkl", x, x, x, x),
        lambda x: np.broadcast_to(x[:, None], (x.shape[0], 10**9, 1000)),
        lambda x: (x[:, :, None] * x[:, None]) @ (x[:, :, None] + x[:, None]),
    ],
    ids=["outer", "einsum", "broadcast", "matmul"],
)
def test_an_oversized_step_is_refused_at_once(outputs):
    x, start = np.zeros((1, 1, 1000), "f4"), time.process_time()
    with pytest.raises(rnnl.Unimplemented, match="too large") as caught:
        rnnl.Cell(lambda x, h, w: (outputs(x), h)).scan(x, x[0], {})
    assert str(caught.value).startswith(__file__) and time.process_time() - start < 5


def test_the_gradient_of_a_matrix_whose_operand_no_state_needs(engines):
    """The backward pass computes it from a taped state, and there are too many slots to sum them in place."""

    def step(m, x, state, w, constants):
        s = 0.5 * state[0] + x[0][:, :, None] * x[1][:, None]
        return [(2 * state[0]).reshape(-1, 240) @ w["out"]], (s,)

    check_step(step, drawn([(12,), (20,)], [(12, 20)], {"out": (240, 18)}, steps=9, batch=20), engines[:2])


@pytest.mark.parametrize("make", [lambda a: a.copy(), lambda a: a.copy() * 2, lambda a: a[:, None].copy().sum(1)])
def test_a_reshape_of_a_new_array_is_a_view_whatever_order_it_was_computed_in(reference, make):
    def step(x, h, w):
        new = make(x.swapaxes(1, 2))
        new.reshape(-1, 120)[:, :7] = 0
        return new, h

    x = np.random.default_rng(0).random((1, 2, 10, 12), "f4")
    assert_agree(rnnl.Cell(step).scan(x, x[0], {})[0][0], step(x[0], None, None)[0].astype("f8"), 1e-6)


TURNED = {
    "a sum": lambda x: np.stack([x.swapaxes(1, 2)] * 2, 1).sum(1),
    "arithmetic": lambda x: np.tanh(2 * x.transpose(0, 2, 1)),
    "a list of indices": lambda x: x[:, :, list(range(12))] + 1,
    "einsum": lambda x: np.einsum("nij,nij->nji", x, x),
}


@pytest.mark.parametrize("writes_reshape", [False, True])
@pytest.mark.parametrize("make", TURNED.values(), ids=TURNED)
def test_a_change_in_place_that_depends_on_numpys_layout_is_refused(reference, make, writes_reshape):
    def step(x, h, reads_other):
        new = make(x)
        written, other = (new.reshape(-1, 120), new)[:: 1 if writes_reshape else -1]
        written[:, :7] = 0
        return (other if reads_other else written), h

    x = np.random.default_rng(0).random((1, 2, 10, 12), "f4")
    honest = rnnl.Cell(lambda x, h, w: step(x, h, False)).scan(x, x[0], {})[0][0]
    assert_agree(honest, step(x[0], None, False)[0].astype("f8"), 1e-6)
    with pytest.raises(rnnl.Unimplemented, match="a view or a copy"):
        rnnl.Cell(lambda x, h, w: step(x, h, True)).scan(x, x[0], {})


def test_the_layout_that_a_state_gets_from_the_step_before_counts(reference):
    def step(x, h, w):
        new = 2 * h
        new.reshape(-1, 144)[:, :7] = 0
        return new, new.swapaxes(1, 2)

    x = np.ones((2, 2, 12, 12), "f4")
    with pytest.raises(rnnl.Unimplemented, match="a view or a copy"):
        rnnl.Cell(step).scan(x, x[0], {})


def rotated_pairs(m, x, h, w):
    a, b, cos, sin = h[:, 0::2], h[:, 1::2], m.cos(w[0, 0::2]), m.sin(w[0, 0::2])
    return m.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(h.shape) + x


def in_heads(function, units):
    return lambda m, x, h, w: function(m, (h @ w + x).reshape(h.shape[0], -1, units)).reshape(h.shape)


def maxout(m, x, h, w):
    return m.along("max", m.concatenate([h @ w, x], -1).reshape(h.shape[0], -1, 2), (2,), False)


def shared_by_lines(m, x, h, w):
    return m.tanh(h.reshape(-1, h.shape[1] // 8, 8) @ w[:8, :8]).reshape(h.shape) + x


UNROLLED = {  # with a width for the interpreter, and the largest that must plan
    "a norm for each head": (in_heads(lambda m, z: m.layer_norm(z), 4), 36, 256),
    "a softmax for each head": (in_heads(lambda m, z: m.softmax(z), 4), 36, 128),
    "a reversal": (lambda m, x, h, w: m.tanh(m.flip(h, 1) @ w + x), 10, 500),
    "interleaved pairs": (rotated_pairs, 20, 256),
    "maxout": (maxout, 10, 200),
    "a matrix for many lines": (shared_by_lines, 16, 1600),
}


def flat_step(name):
    def step(m, x, state, w, constants=()):
        h = UNROLLED[name][0](m, x[0], state[0], w["u"] * 0.2)
        return [h], (h,)

    return step


@pytest.mark.parametrize("name", UNROLLED)
def test_the_gpu_runs_steps_of_few_lines_unrolled(engine, gpu_engine, name):
    width = UNROLLED[name][1]
    check_step(flat_step(name), drawn([(width,)], [(width,)], {"u": (width, width)}, 2, 2), [engine, gpu_engine])


def gpu_plans(step, arguments):
    return [plan_for(False, desc, Attributes(), 100) for desc in descs_of(step, arguments)]


@pytest.mark.parametrize("name", UNROLLED)
def test_the_gpu_plans_steps_of_hundreds_of_lines(name):
    width = UNROLLED[name][2]

    def step(x, state, w):
        h = UNROLLED[name][0](NUMPY, x[0], state[0], w["u"])
        return h, (h,)

    assert [plan.name for plan in gpu_plans(step, drawn([(width,)], [(width,)], {"u": (width, width)}))] == STEPS


def mamba1(x, state, w):
    (q, k, v, dt), (s,) = x, state
    s = np.exp(dt[:, None] * w["rate"]) * s + k[:, :, None] * (dt * v)[:, None]
    return (q[:, :, None] * s).sum(1), (s,)


def test_the_gpu_plans_mamba_with_a_line_for_each_key():
    arguments = drawn([(16,), (16,), (1536,), (1536,)], [(16, 1536)], {"rate": (16, 1536)})
    assert [plan.name for plan in gpu_plans(mamba1, arguments)] == STEPS


@pytest.mark.parametrize(("keys", "values"), [(128, 128), (38, 16)], ids=["too many nodes", "too much code"])
def test_the_gpu_declines_large_values_by_name(gpu_engine, keys, values):
    def step(x, state, w):
        y, (s,) = linear_attention(x, state, w)
        return (y, ops.softmax(s.swapaxes(2, 3))), (s,)

    x, state, w, _ = drawn([(2, keys), (2, keys), (2, values)], [(2, keys, values)], {})
    with pytest.raises(rnnl.Unimplemented, match="large values with several axes"):
        rnnl.Cell(step).scan(x, state, w, engine=gpu_engine)


def test_a_large_matrix_multiplies_many_lines(reference):
    """As a product with a value of the rows, it would have 2**25 units."""
    x, state, w, _ = drawn([(128, 512)], [(1,)], {"u": (512, 512)}, steps=1, batch=1)
    y, _ = rnnl.Cell(lambda x, state, w: (x[0] @ w["u"], state)).scan(x, state, w)
    assert_agree(y, x[0].astype("f8") @ w["u"], 1e-5)
