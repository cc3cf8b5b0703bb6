"""A cell's integers are exact or refused, its states are as wide as the loop's, and ignored results have no part."""

import ml_dtypes
import numpy as np
import pytest
from helpers.numpy_loop import assert_near, loop

import rnnl
from rnnl import ops

T, N, H = 5, 3, 4


def test_integers_within_their_range_are_exact():
    def step(x, count, w):
        return (x // 7, (x > 0).sum(-1), x.min(-1), x @ w, np.clip(x, 0, 9) ** 2), count + 2 * x

    rng = np.random.default_rng(0)
    arguments = rng.integers(-(10**5), 10**5, (T, N, H)), np.zeros((N, H), int), rng.integers(-9, 9, (H, H))
    assert_near(rnnl.Cell(step).scan(*arguments), loop(step, *arguments), 0)


@pytest.mark.parametrize(
    ("words", "step", "dtype", "value"),
    [
        ("x: the integer 1700000000", lambda x, h, w: (x - h, x), "i8", 1_700_000_000),
        ("an integer of type uint8", lambda x, h, w: (h, h + x), "u1", 100),
        ("an integer of type uint8", lambda x, h, w: (-x * 0.5, h), "u1", 1),
        ("an integer of type int16", lambda x, h, w: (x * x * 0.5, h), "i2", 200),
        ("an integer of type int64", lambda x, h, w: (x**3 > 0, h), "i8", 257),
        ("an integer of type int64", lambda x, h, w: (x.sum(-1), h), "i4", 2**22 + 1),
        ("an integer of type int64", lambda x, h, w: (x @ np.ones((H, H), int), h), "i8", 2**22 + 1),
        ("an integer of type int8", lambda x, h, w: (x.astype(np.int8), h), "f4", 200),
    ],
)
def test_integers_that_would_be_rounded_or_wrap_around_are_refused(words, step, dtype, value):
    x = np.full((T, N, H), value, dtype)
    with pytest.raises(rnnl.Unimplemented, match=words):
        rnnl.Cell(step).scan(x, np.zeros_like(x[0]), None)


def test_a_descriptor_takes_only_integers_that_stay_in_range():
    tensors = {"src_layer": rnnl.MemoryDesc((T, N, H), "f32"), "src_iter": rnnl.MemoryDesc((N, H), "f32")}
    counting = rnnl.Cell(lambda x, h, w: ((x > 0).sum(-1, keepdims=True) * 2 + h, h))
    assert "dst_layer" in counting.forward_desc("forward_inference", "left2right", **tensors, weights=None).tensors
    unbounded = rnnl.Cell(lambda x, h, w: (x.astype(int) * 3, h))
    with pytest.raises(rnnl.Unimplemented, match=r"types.py:\d+: arithmetic on integers"):
        unbounded.forward_desc("forward_inference", "left2right", **tensors, weights=None)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8"])
def test_integers_and_truths_keep_their_types_and_have_no_gradient(dtype):
    def step(x, state, w, kept):
        count, seen, h = state
        h = np.where(kept, h * w["gain"] + x[:, None], w["floor"])
        return (x, x > 3, h), (count + x, seen | (x == 2), h)

    x, w = np.arange(T * N, dtype=dtype).reshape(T, N), {"gain": np.full(H, 0.5, "f4"), "floor": np.arange(H)}
    state, kept = (np.ones(N, dtype), np.zeros(N, bool), np.ones((N, H), "f4")), np.arange(N * H).reshape(N, H) > 2
    (y, final), pullback = rnnl.Cell(step).vjp(x, state, w, constants=kept)
    wanted = x, x > 3, (1 + x.sum(0)).astype(dtype), (x == 2).any(0)
    for got, right in zip((*y[:2], *final[:2]), wanted):
        np.testing.assert_array_equal(got, right, strict=True)
    for seed in (None, x):
        dx, (d_count, d_seen, dh), dw, d_kept = pullback((seed, None, None), (None, None, np.ones((N, H))))
        assert dx is d_count is d_seen is dw["floor"] is d_kept is None
        assert_near(dh, kept * 0.5**T)
    assert rnnl.Cell(lambda x, h, w: (x * 0.5, h)).vjp(x, state[0], None)[1](x) == (None, None, None)


def test_a_state_takes_the_type_that_the_step_widens_it_to():
    state = np.zeros(N, "i1"), np.zeros(N, int)
    _, final = rnnl.Cell(lambda x, s, w: (None, (x.argmax(-1), s[1] + 0.5))).scan(np.eye(200)[None, -N:], state, None)
    np.testing.assert_array_equal(final[0], np.arange(200 - N, 200), strict=True)
    np.testing.assert_array_equal(final[1], np.full(N, 0.5, "f4"), strict=True)


def test_extremes_go_to_the_first_tie_and_to_nan():
    x = np.random.default_rng(0).choice([0, 1, 2, np.inf, -np.inf, np.nan], (9, 20, 3, 5)).astype("f4")

    def step(x, h, w):
        return (x.argmax(-1), x.argmin(1, keepdims=True), (x > 1).argmax(1), x.all(1), (x > 1).any((1, 2))), h

    for got, wanted in zip(rnnl.Cell(step).scan(x, (), None)[0], zip(*[step(frame, (), None)[0] for frame in x])):
        np.testing.assert_array_equal(got, np.stack(wanted), strict=True)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_the_remainder_is_numpys(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-1, 1, (2, 1, 5000)) * 2 ** rng.uniform(0, 24, (2, 1, 5000))).astype(dtype)
    if dtype == "f4":
        b /= 1000
        a[0, :5], b[0, :5] = [-1, 1, np.inf, 3, 1], [np.inf, np.inf, 2, 0, 0.1]
    y, _ = rnnl.Cell(lambda x, h, w: (x[0] % x[1], h)).scan((a, b), (), None)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, a % b, strict=True)


def test_floor_division_is_numpys():
    a, b = (np.random.default_rng(0).integers(1, 99, (2, 1, 4000, 1)) / [[[[-10]]], [[[100]]]]).astype("f4")
    y, _ = rnnl.Cell(lambda x, h, w: ((x[0] // x[1], -x[0] // x[1]), h)).scan((a, b), (), None)
    assert_near(y, (a // b, -a // b), 0)


def test_a_narrow_state_that_the_step_makes_wider_goes_on_moving():
    decay, x = np.full(H, 0.999, "f4"), np.full((1000, N, H), 0.5, ml_dtypes.bfloat16)
    _, h = rnnl.Cell(lambda x, h, w: (None, w * h + x)).scan(x, np.zeros_like(x[0]), decay)
    np.testing.assert_allclose(h.astype("f4"), 0.5 * (1 - 0.999**1000) / 0.001, rtol=2**-8)


def test_ties_over_several_axes_of_a_weight_share_the_gradient():
    w = np.array([[0.5, 0.5, 0.5], [0.5, 0.1, 0.2]], "f4")
    (y, _), pullback = rnnl.Cell(lambda x, h, w: (x * w.max(), h)).vjp(np.ones((1, 1, 1), "f4"), (), w)
    assert_near(pullback(np.ones_like(y))[2], (w == 0.5) / 4)


@pytest.mark.parametrize("engine", ["cpu", "gpu_engine"])
def test_results_without_a_gradient_contribute_nothing(engine, request):
    def step(x, state, w, keeps_entropy=True):
        scores = (x + state[0]) @ w
        entropy = -(ops.softmax(scores) * np.log(ops.softmax(scores))).sum(-1, keepdims=True)
        entropy = entropy if keeps_entropy else np.zeros_like(entropy)
        return (scores, entropy), (np.tanh(scores), state[1] + entropy)

    rng = np.random.default_rng(0)
    x, h, w = (rng.standard_normal(shape, "f4") for shape in ((T, N, H), (N, H), (H, H)))
    arguments = x * 300, (h, h[:, :1].copy()), w
    engine = request.getfixturevalue(engine) if engine != "cpu" else None
    _, pullback = rnnl.Cell(step).vjp(*arguments, engine=engine)
    _, wanted = rnnl.Cell(lambda *args: step(*args, False)).vjp(*arguments)
    assert_near(pullback((x, None)), wanted((x, np.zeros((T, N, 1), "f4"))), 1e-3)
