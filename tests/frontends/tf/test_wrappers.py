"""DropoutWrapper, ResidualWrapper and DeviceWrapper."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from helpers.tf.checks import assert_near, assert_slopes, normal, random_like

from rnnl.frontends import tf
from rnnl.frontends.tf.loops import dynamic

LENGTHS = np.array([5, 0, 2, 1])
PADDING = np.arange(5) >= LENGTHS[:, None]
ONES = np.ones((200, 5, 8), np.float32)


class Sum(tf.RNNCell):
    state_size = output_size = 8

    def call(self, x, state):
        return state + x, state + x


class Plain(tf.RNNCell):
    """In float64, for finite differences. Its state is like an LSTM's."""

    state_size, output_size = tf.LSTMStateTuple(3, 3), 3

    def __init__(self, weights):
        self.weights = weights

    def call(self, x, state):
        return self.vjp(x, state)[0]

    def vjp(self, x, state):
        c = state[0] / 2 + state[1] + x @ self.weights
        h = np.tanh(c)

        def pullback(dy, ds):
            dc = ds[0] + (dy + ds[1]) * (1 - h * h)
            return dc @ self.weights.T, (dc / 2, dc), x.T @ dc

        return (h, tf.LSTMStateTuple(c, h)), pullback


def gated(x, y):
    return x * y + y


gated.vjp = lambda x, y: (gated(x, y), lambda d: (d * y, d * x + d))

VARIATIONAL = {"variational_recurrent": True, "input_size": 3, "dtype": np.float32}
WRAPPERS = {
    "device": lambda cell: tf.DeviceWrapper(cell, "/gpu:3", name="far"),
    "residual": tf.ResidualWrapper,
    "dropout": lambda cell: tf.DropoutWrapper(cell, 0.7, 0.6, seed=1),
    "variational": lambda cell: tf.DropoutWrapper(cell, 0.7, 0.6, seed=2, **VARIATIONAL),
    "nested": lambda cell: tf.ResidualWrapper(tf.DropoutWrapper(cell, output_keep_prob=0.5, seed=-3)),
    "residual_fn": lambda cell: tf.ResidualWrapper(cell, gated),
    "state": lambda cell: tf.DropoutWrapper(cell, 0.8, 0.8, 0.6, seed=4),
    "variational state": lambda cell: tf.DropoutWrapper(cell, 1, 1, 0.5, seed=5, **VARIATIONAL),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_gradients_are_the_slopes(kind):
    rng = np.random.default_rng(0)
    x, w, c, h = (normal(rng, *shape, dtype=float) for shape in ((4, 5, 3), (3, 3), (4, 3), (4, 3)))
    x[PADDING] = np.nan

    def arguments():
        state = tf.LSTMStateTuple(c, h)
        return WRAPPERS[kind](Plain(w)), tf.MultiRNNCell([WRAPPERS[kind](Plain(w))]), x, LENGTHS, state, (state,)

    result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *arguments())
    assert_near(result, tf.bidirectional_dynamic_rnn(*arguments()), 0)
    seeds = random_like(rng, result)
    d = pullback(seeds)
    assert not np.any([*(y[PADDING] for y in result[0]), d["inputs"][PADDING]])
    d_state = np.add(d["initial_state_fw"], d["initial_state_bw"][0])
    gradients = [d["inputs"], d["cell_fw"] + d["cell_bw"][0], *d_state]
    assert_slopes(lambda: tf.bidirectional_dynamic_rnn(*arguments()), seeds, [x, w, c, h], gradients, rng)


@pytest.mark.parametrize("kind", list(WRAPPERS)[:5])
def test_a_wrapped_built_in_cell_stays_one_primitive_with_the_results_of_its_steps(kind, monkeypatch):
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 4, 5, 3), {"kernel": normal(rng, 6, 12), "bias": normal(rng, 12)}
    x[PADDING] = np.nan

    def run(by_steps):
        cell = WRAPPERS[kind](tf.LSTMCell(3, weights=weights))
        cell._takes_sequences &= not by_steps
        result, pullback = tf.vjp(tf.dynamic_rnn, cell, x, LENGTHS, dtype=np.float32)
        return result, pullback(random_like(np.random.default_rng(1), result))

    wanted = run(by_steps=True)
    monkeypatch.delattr(dynamic, "_in_the_loop")
    assert_near(run(by_steps=False), wanted, 1e-4)
    assert tf.dynamic_rnn(WRAPPERS[kind](tf.GRUCell(3)), x[:, :0], dtype=np.float32)[0].shape == (4, 0, 3)


def test_a_residual_goes_to_the_output_alone_and_a_device_changes_nothing():
    x = normal(np.random.default_rng(0), 2, 5, 8)
    for cell, y in [
        (tf.DeviceWrapper(Sum(), "/cpu:0"), x.cumsum(1)),
        (tf.ResidualWrapper(Sum()), x.cumsum(1) + x),
        (tf.ResidualWrapper(Sum(), residual_fn=gated), gated(x, x.cumsum(1))),
        (tf.DropoutWrapper(Sum()), x.cumsum(1)),
    ]:
        assert_near(tf.dynamic_rnn(cell, x, dtype=np.float32), (y, x.sum(1)))
        assert_near(cell(x[:, 0], cell.zero_state(2, np.float32)), (y[:, 0], x[:, 0]))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_part_drops_its_own_share(dtype):
    def run(**chances):
        y, state = tf.dynamic_rnn(tf.DropoutWrapper(Sum(), seed=1, **chances), ONES.astype(dtype), dtype=dtype)
        assert y.dtype == state.dtype == dtype
        return y.astype(float), state.astype(float)

    y, state = run(output_keep_prob=0.25)
    assert_near((y, state), ((y != 0) * ONES.cumsum(1) * 4, ONES.sum(1)), 0)
    assert (y != 0).mean() == pytest.approx(0.25, abs=0.02)
    steps = np.diff(run(input_keep_prob=np.float32(0.25))[0], axis=1, prepend=0)
    assert (set(steps.flat), (steps != 0).mean()) == ({0, 4}, pytest.approx(0.25, abs=0.02))
    y, _ = run(state_keep_prob=0.5)
    assert (set(y[:, 0].flat), set(y[:, 1].flat)) == ({1}, {1, 3})
    assert not run(output_keep_prob=0)[0].any()


@pytest.mark.parametrize("variational", [False, True])
def test_each_call_has_new_masks_and_a_seed_repeats_them(variational):
    def masks(seed, copied=lambda cell: cell):
        inner = tf.DropoutWrapper(Sum(), 1, 0.5, 1, variational, None, np.float32, seed)
        cell = copied(tf.ResidualWrapper(inner, residual_fn=np.multiply))  # step by step
        return np.stack([tf.dynamic_rnn(cell, ONES, dtype=np.float32)[0] != 0 for _ in range(6)])

    first = masks(7)
    assert (first == masks(7, lambda cell: pickle.loads(pickle.dumps(cell)))).all()
    assert all((one != other).any() for one, other in ((first[0], first[1]), (first, masks(8)), (first, masks(None))))
    assert (first == first[:, :1, :1]).all() == variational


def test_which_states_drop_out():
    def dropped(**options):
        cells = tf.MultiRNNCell([tf.LSTMCell(8), tf.GRUCell(8)])
        cell = tf.DropoutWrapper(cells, state_keep_prob=0.5, seed=0, **options)
        assert cell.wrapped_cell is cell.cell is cells
        (c, h), other = tf.dynamic_rnn(cell, ONES, dtype=np.float32)[1]
        return [bool((part == 0).mean() > 0.4) for part in (c, h, other)]

    assert dropped() == [False, True, True]
    assert dropped(dropout_state_filter_visitor=lambda _: True) == [True, True, True]
    first_of_each = {"dropout_state_filter_visitor": lambda part: (True, False) if isinstance(part, tuple) else True}
    assert dropped(**first_of_each) == [True, False, False]
    for verdict in (1, (True,), (True, True)):
        with pytest.raises(TypeError, match="must return a bool"):
            dropped(dropout_state_filter_visitor=lambda _, verdict=verdict: verdict)


def test_bad_arguments():
    def run(cell, x=ONES):
        tf.vjp(tf.dynamic_rnn, cell, x, dtype=np.float32)

    for action, kind, cause in [
        (lambda: tf.DeviceWrapper(None, "/cpu:0"), TypeError, "an RNNCell"),
        (lambda: tf.DropoutWrapper(Sum(), keep_prob=0.5), TypeError, "keep_prob"),
        (lambda: tf.DropoutWrapper(Sum(), 1.5), ValueError, "input_keep_prob"),
        (lambda: tf.DropoutWrapper(Sum(), state_keep_prob=np.nan), ValueError, "state_keep_prob"),
        (lambda: tf.DropoutWrapper(Sum(), 1, None), ValueError, "output_keep_prob"),
        (lambda: tf.DropoutWrapper(Sum(), variational_recurrent=True), ValueError, "dtype"),
        (lambda: tf.DropoutWrapper(Sum(), 0.5, 1, 1, True, None, np.float32), ValueError, "input_size"),
        (lambda: run(tf.DropoutWrapper(Sum(), 0.5), ONES.astype(int)), ValueError, "float type"),
        (lambda: tf.ResidualWrapper(Sum(), 3), TypeError, "residual_fn"),
        (lambda: run(tf.ResidualWrapper(tf.GRUCell(1))), ValueError, "the inputs' shape"),
        (lambda: run(tf.ResidualWrapper(tf.GRUCell(8), np.add)), TypeError, "residual_fn has no derivative"),
    ]:
        with pytest.raises(kind, match=cause):
            action()
