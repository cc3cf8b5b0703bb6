"""``scan`` and ``vjp``: their nests, odd cells and sizes, types and extreme values."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers.numpy_loop import assert_near, check_step, drawn, loop, mapped

import rnnl
from rnnl import ops
from rnnl.engines.cpu.target import jit

Pair = collections.namedtuple("Pair", "h c")
SHAPES = (4, 3, 5), (3, 5), (5, 5)


@rnnl.Cell
def plain(x, h, w):
    h = np.tanh(x + h @ w)
    return h, h


def test_results_and_gradients_come_in_the_nests_of_the_arguments(reference):
    def step(x, state, w, constants):
        h = np.tanh(x["a"] @ w["u"][0] + state.h * x["b"][0] + constants[0])
        return {"h": h, "more": [h.sum(-1), (state.c,)]}, Pair(h, state.c * w["decay"])

    a, b, h, c, u, unused, constant = drawn((4, 3, 2), (4, 3, 1), (3, 5), (3, 2, 2), (2, 5), (7, 2), (3, 5))
    x, weights = {"a": a, "b": (b,)}, collections.OrderedDict(u=[u], decay=0.5, unused=unused, absent=None)
    (y, state), pullback = rnnl.Cell(step).vjp(x, Pair(h, c), weights, constants=[constant])
    dx, dstate, dw, dconstants = pullback({"h": y["h"], "more": None}, Pair(None, c))
    assert [type(it) for it in (y["more"], y["more"][1], dx["b"], dconstants)] == [list, tuple, tuple, list]
    assert type(state) is type(dstate) is Pair and type(dw) is collections.OrderedDict
    assert y["more"][0].shape == (4, 3) and dw["decay"].shape == () and dw["absent"] is None
    assert_near([dw["unused"], dstate.c], [np.zeros((7, 2)), c / 16])
    check_step(lambda x, state, *rest: step(x, Pair(*state), *rest), x, (h, c), weights, [constant])


ODD_CELLS = {
    "swapped states": (lambda x, s, w: (s[0], (s[1], np.tanh(s[0] + x))), [(3, 5), (3, 5)]),
    "unchanged and unused states": (lambda x, s, w: (x * s[0], (s[0], x, s[2])), [(3, 5), (3, 5), (3, 2)]),
    "one value for two states": (lambda x, s, w: (x, [s[0] @ w + s[1]] * 2), [(3, 5), (3, 5)]),
    "a state of width 1": (lambda x, s, w: (x * s, np.tanh(s + x[:, :1])), (3, 1)),
    "a rotated state": (lambda x, s, w: (s, np.concatenate([s[:, 2:], x[:, :2]], -1)), (3, 7)),
    "constant results": (lambda x, s, w: (np.ones_like(x), np.zeros_like(s)), (3, 2)),
    "no output": (lambda x, s, w: (None, s * x), (3, 5)),
    "no state": (lambda x, s, w: (x @ w, s), []),
}


@pytest.mark.parametrize("name", ODD_CELLS)
def test_odd_cells(name):
    step, state = ODD_CELLS[name]
    check_step(step, *drawn(SHAPES[0], state, SHAPES[2]))


def test_no_state_and_no_weights_may_be_none(reference):
    (x,) = drawn(SHAPES[0])
    (y, state), pullback = rnnl.Cell(lambda x, state, w: (x * x, None)).vjp(x, None, None)
    assert state is None and pullback(y)[1:] == (None, None)
    assert_near(pullback(y)[0], 2 * x**3)


def test_many_single_units_in_another_order():
    def step(x, h, w):
        return (x @ w[:, ::-1])[:, ::2], np.tanh(h[:, ::-1] @ w + x)

    check_step(step, *drawn((3, 2, 20), (2, 20), (20, 20)))


def test_hundreds_of_heads():
    def step(x, h, w):
        return h, (x[:, None] * w[0] + h.reshape(-1, 260, 5) * w[1]).reshape(h.shape)

    check_step(step, *drawn((2, 2, 5), (2, 1300), (2, 260, 5)))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
@pytest.mark.parametrize("keyword", [None, "resets"])
def test_no_steps_or_no_rows(steps, batch, keyword):
    x, h, w = (np.ones(shape) for shape in ((steps, batch, 5), (batch, 5), (5, 5)))
    keywords = {keyword: np.ones((steps, batch))} if keyword else {}
    (y, state), pullback = plain.vjp(x, h, w, **keywords)
    assert_near([y, state, *plain.scan(x, h, w, **keywords)], [x, h, x, h], 0)
    assert_near(pullback(y, h * 2), [x, h * 2, w * 0], 0)


def test_a_pullback_may_be_called_again_whatever_happens_in_between():
    x, h, w = drawn(*SHAPES)
    (y, state), pullback = plain.vjp(x, h, w)
    dy = y.copy()
    first = pullback(dy, None)
    for array in (x, h, w, y, state):
        array[...] = np.nan
    plain.vjp(x, h, w)[1](y, state)
    assert_near(pullback(dy, np.zeros_like(h)), first, 0)
    assert_near(pullback(None, None), mapped(np.zeros_like, first), 0)
    with pytest.raises(rnnl.InvalidArguments, match=r"shape \(4, 3, 5\)"):
        pullback(dy[1:], None)


def test_arguments_may_be_of_any_real_type_and_layout():
    x, h, w = drawn(*SHAPES, dtype=np.float64)
    wanted = plain.scan(*(it.astype(np.float32) for it in (x, h, w)))
    assert wanted[0].dtype == np.float32
    strided = np.repeat(x, 2, -1)[..., ::2]
    for arguments in (
        (x, h, w),
        (strided, h.T.copy().T, np.asfortranarray(w)),
        (x.astype(">f4"), h, w[::-1].copy()[::-1]),
    ):
        assert_near(plain.scan(*arguments), wanted, 0)


def test_integers_and_truth_values_keep_their_meaning(reference):
    def step(spikes, state, w):
        v, fired = state
        v = (v * ~fired + ~spikes * w).astype(v.dtype)  # v is an integer only before the first step
        return v, (v + w, v > 1)

    spikes, w = np.arange(30).reshape(5, 2, 3) % 4 == 0, np.float32(0.375)
    state, wanted = (np.zeros((2, 3)), np.zeros((2, 3), bool)), []
    y, _ = rnnl.Cell(step).scan(spikes, (state[0].astype(int), state[1]), w)
    for now in spikes:
        output, state = step(now, state, w)
        wanted.append(output)
    assert_near(y, np.stack(wanted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(3)}, r"x: expected shape \(T, N, width\)"),
        ({"x": ()}, "at least one array"),
        ({"state": {"h": np.ones((2, 5))}}, r"state.h: expected shape \(N, width\) with \(T, N\) = \(4, 3\)"),
        ({"weights": {"name": "gru"}}, "weights.name: expected an array of real numbers"),
        ({"constants": np.ones(5)}, "constants"),
        ({"lengths": [1, 2, 5]}, "lengths"),
        ({"lengths": [1, 2, 3], "mask": np.ones((4, 3))}, "at most one"),
        ({"resets": np.ones((3, 4))}, "resets"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(rnnl.InvalidArguments, match=message):
        plain.scan(**dict(zip(("x", "state", "weights"), drawn(*SHAPES))) | change)


def test_another_length_or_batch_runs_the_step_once_and_compiles_nothing():
    calls = []
    cell = rnnl.Cell(lambda *arguments: calls.append(1) or plain(*arguments))

    def run(steps, batch, dtype):
        arguments = drawn((steps, batch, 5), (batch, 5), (5, 5), dtype=dtype)
        cell.vjp(*arguments)[1](*cell.scan(*arguments))
        return len(calls), len(jit._addresses)

    _, kernels = run(2, 3, np.float32)
    for sizes in ((1, 1, np.float32), (300, 2, np.float64), (3, 70, np.float32)):
        calls.clear()
        assert run(*sizes) == (2, kernels)  # for the scan, and for the vjp


def test_edits_to_a_captured_array_count_but_do_not_reach_an_earlier_pullback():
    matrix, mask, gain, numbers = np.eye(5), np.ones((5, 5), bool), np.array(1), [1.0]

    def step(x, h, w):
        return plain(x @ matrix.T * gain * numbers[0], h, w * mask)

    cell, arguments = rnnl.Cell(step), drawn(*SHAPES)
    before, pullback = cell.vjp(*arguments)
    gradients = pullback(*before)
    matrix[0, 1], mask[2], gain[...] = 3, False, 2
    numbers[0] = 9.0
    assert_near(cell.scan(*arguments), loop(step, *arguments))
    assert_near(pullback(*before), gradients, 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(ml_dtypes.bfloat16, 3e-2), (np.float16, 4e-3)])
def test_narrow_types(dtype, tolerance):
    def step(x, state, w):
        h, c = state
        c = 0.5 * c + ops.rms_norm(x @ w[0] + h @ (w[1] - w[1].T), 0.1) * w[2]
        return np.tanh(c), [np.tanh(c), c]

    x, h, w = drawn((4, 3, 5), (3, 18), [(5, 18), (18, 18), (18,)], dtype=dtype)
    (y, state), (dx, dstate, dw) = check_step(step, x, [h, h.astype(np.float32)], w, tolerance=tolerance)
    assert {it.dtype for it in (y, state[0], dx, dstate[0], *dw)} == {np.dtype(dtype)}
    assert state[1].dtype == dstate[1].dtype == np.float32


def test_saturation_gives_no_nan_and_nan_stays_where_it_is():
    def step(x, h, w):
        gates = 1 / (1 + np.exp(-x)), np.exp(x) / (1 + np.exp(x)), ops.sigmoid(x), np.tanh(x)
        return (*gates, ops.relu(x), np.log(1 + np.exp(x)), -ops.log_sigmoid(-x), h / (1 + np.exp(w))), h

    x = np.array([[[-np.inf, -1e30, -200, 200, 1e30, np.inf, np.nan]]], np.float32)
    above, h = np.where(np.isnan(x), x, x > 0), np.ones((1, 7))
    (y, _), pullback = rnnl.Cell(step).vjp(x, h, np.full(7, 200))
    for result, wanted in zip(y, [above] * 3 + [2 * above - 1] + [np.maximum(x, 0)] * 3 + [h[None] * 0]):
        np.testing.assert_allclose(result, wanted, 1e-6, 1e-30)
    dx, _, dw = pullback(mapped(np.ones_like, y))
    assert_near([dx, dw], [3 * above, np.zeros(7)])


def test_numbers_past_the_range_of_f32_and_ties_of_a_maximum():
    x = np.array([[[-np.inf, 2, 2, 0]]], np.float32)
    cell = rnnl.Cell(lambda x, h, w: ((ops.softmax(np.where(x > 0, x, -1e300)), x.max(-1)), h))
    (y, _), pullback = cell.vjp(x, (), ())
    assert_near([*y, pullback((None, np.ones((1, 1))))[0]], [[[[0, 0.5, 0.5, 0]]], [[2]], [[[0, 0.5, 0.5, 0]]]])


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_crosses_neither_a_cut_nor_from_padding(reverse):
    x, h, w = drawn((6, 3, 5), *SHAPES[1:])
    keywords = {"resets": np.tile(np.arange(6)[:, None] == 3, 3), "lengths": [6, 5, 4], "reverse": reverse}
    wanted, pullback = plain.vjp(x, h, w, **keywords)
    dy, expected = x.copy(), pullback(x, h)
    x[5, 1:] = dy[5, 1:] = np.nan
    assert_near(plain.vjp(x, h, w, **keywords)[1](dy, h), expected, 0)
    for poisoned, clean in ((np.s_[:3], np.s_[3:]), (np.s_[3:], np.s_[:3])):
        bad_x, bad_dy = x.copy(), dy.copy()
        bad_x[poisoned] = bad_dy[poisoned] = np.nan
        (y, _), pullback = plain.vjp(bad_x, h, w, **keywords)
        assert_near([y[clean], pullback(bad_dy, h)[0][clean]], [wanted[0][clean], expected[0][clean]], 0)


def test_a_cell_is_its_step_can_be_pickled_and_says_what_was_made_of_it():
    x, h, w = drawn(*SHAPES)
    assert_near(plain(x[0], h, w)[0], np.tanh(x[0] + h @ w), 0)
    assert pickle.loads(pickle.dumps(plain)) is plain and plain.__name__ == "plain"
    plain.scan(x, h, w)
    assert "each step, phase 1: product with weights (5, 5)" in str(plain) and "tape: 10 floats" in str(plain)


def test_a_gradient_that_is_summed_both_within_the_steps_and_after_them():
    def step(x, h, w):
        h = h * (h * x).mean(-1, keepdims=True) + x[:, :1]
        return h, h

    check_step(step, *drawn((3, 2, 6), (2, 6), {}))
