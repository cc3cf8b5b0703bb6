"""A change between two calls reaches a compiled step, and one after ``vjp`` does not reach its pullback."""

import copy
import weakref

import numpy as np
import pytest
from helpers.tf.checks import assert_near, leaves, normal

import rnnl
from rnnl import ops
from rnnl.frontends import tf

N, T, H = 3, 4, 5


def drawn(*shape, seed=0):
    return normal(np.random.default_rng([seed, *shape]), *shape, scale=0.5, dtype=np.float32)


X = drawn(N, T, H)


class Cell(tf.RNNCell):
    state_size = output_size = H


def run(cell, compiles):
    return tf.dynamic_rnn(cell, X, dtype=np.float32, compile=compiles)


def test_cells_that_differ_in_what_a_helpers_constructor_reads():
    class Gate:
        def __init__(self, cell, z):
            self.open = ops.sigmoid(z * cell().sharpness)

    class Gated(Cell):
        def call(self, x, h):
            return (h + Gate(weakref.ref(self), x).open * (x - h),) * 2

    for sharpness in (1.0, 9.0, 3.0):
        cell = Gated()
        cell.sharpness = sharpness
        assert_near(run(cell, True), run(cell, False))


def test_a_step_that_logs_into_the_list_that_it_reads():
    gains = [1.0]

    def step(x, states):
        gains.append(gains[-1])
        return x * gains[-1], states

    for gain in (1.0, 3.0):
        gains.append(gain)
        assert_near(tf.rnn(step, X, [], compile=True)[1], X * gain)


def test_a_flag_for_the_first_step_is_refused_whatever_ran_before():
    class Starting(Cell):
        is_first = True

        def call(self, x, h):
            h, self.is_first = x if self.is_first else np.tanh(h + x), False
            return h, h

    class Copying(Cell):
        def call(self, x, h):
            return x, x

    cell = Starting()
    for _ in range(2):
        run(Copying(), True)
        with pytest.raises(rnnl.Unimplemented, match="differs from call to call"):
            run(cell, True)
        assert_near(run(cell, True), run(cell, False))  # as the flag stays as the step left it
        cell.is_first = True


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("change", [lambda w: np.multiply(w, 0.5, out=w), lambda w: w * 0.5])
def test_a_step_that_changes_its_weights_is_refused(change, training):
    class Fading(Cell):
        def call(self, x, h):
            self.weights = change(self.weights)
            return x * self.weights, h

    cell = Fading()
    cell.weights = drawn(H)
    with pytest.raises(rnnl.Unimplemented, match=r"from call to call|weights"):
        tf.vjp(tf.dynamic_rnn, cell, X, dtype=np.float32, compile=True) if training else run(cell, True)
    assert type(cell.weights) is np.ndarray


def test_weights_may_be_built_from_a_generator_or_from_the_data():
    class Drawing(Cell):
        weights, rng = None, np.random.default_rng(0)

        def call(self, x, h):
            if self.weights is None:
                self.weights = self.build(x)
            return (np.tanh(x + h @ self.weights),) * 2

        def build(self, x):
            return self.rng.random((H, H), np.float32)

    class Fitting(Drawing):
        def build(self, x):
            return x.T @ x

    for cell in (Drawing(), Fitting()):
        result, pullback = tf.vjp(tf.dynamic_rnn, cell, X, dtype=np.float32, compile=True)
        assert_near(result, run(cell, False))
        assert pullback(result)["cell"].any()


def test_a_weight_that_is_read_through_an_earlier_result_gets_none():
    u = drawn(H, H)
    skew = u - u.T

    def step(x, states):
        return x @ skew, states

    step.weights = [u]
    result, pullback = tf.vjp(tf.rnn, step, X, [], compile=True)
    assert pullback(result)["step_function"] == [None]


def test_a_step_past_a_limit_is_not_run_on_plain_arrays():
    with pytest.raises(rnnl.Unimplemented, match=r"test_later_changes\.py:\d+: .*too large"):
        tf.rnn(lambda x, states: (np.repeat(x, 10**12, -1), states), X, [], compile=True)


class Decay(Cell):
    """Its pullback reads its arguments, its result and its attributes late."""

    def __init__(self):
        self.rate, self.gain = drawn(H), 0.5
        self.weights = [self.rate]

    def call(self, x, h):
        return (np.tanh(self.rate * h + self.gain * x),) * 2

    def vjp(self, x, h):
        new, _ = self.call(x, h)

        def pullback(d_output, d_state):
            d = (d_output + d_state) * (1 - new * new)
            return self.gain * d, self.rate * d, [(d * h).sum(0)]

        return (new, new), pullback


def assert_survives(result, pullback, changed, cells=()):
    seeds = copy.deepcopy(result)
    wanted = copy.deepcopy(pullback(seeds))
    for array in leaves([result, changed]):
        array[...] = 7
    for cell in cells:
        cell.gain = 2.0
    assert_near(pullback(seeds), wanted, 0)
    assert all((array == 7).all() for array in leaves(changed))
    assert all(cell.gain == 2 for cell in cells)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("kind", [tf.BasicRNNCell, tf.GRUCell, tf.LSTMCell, lambda units: Decay()])
def test_a_pullback_survives_the_reuse_of_arguments_weights_and_results(kind, time_major, compiles):
    first, second = kind(H), kind(H)
    x, lengths = drawn(T, T, H), np.array([4, 2, 3, 4])
    states = [copy.deepcopy(tf.dynamic_rnn(cell, x, dtype=np.float32)[1]) for cell in (first, second)]
    options = {"time_major": time_major, "compile": compiles}
    arguments = tf.ResidualWrapper(first), second, x, lengths, *states
    result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *arguments, **options)
    assert_survives(result, pullback, [x, lengths, states, first.weights, second.weights], [first, second])


@pytest.mark.parametrize("compiles", [False, True])
def test_so_does_that_of_a_step_function_with_constants(compiles):
    def step(x, states):
        h = x * states[1] + states[0] * step.weights
        return h, [h]

    def vjp(x, states):
        def pullback(dy, d_states):
            d = dy + d_states[0]
            return d * states[1], [d * step.weights, d * x], (d * states[0]).sum(0)

        return step(x, states), pullback

    step.weights, step.vjp = drawn(H), vjp
    x, h, constant = X.copy(), drawn(N, H), drawn(N, H, seed=1)
    result, pullback = tf.vjp(tf.rnn, step, x, [h], constants=[constant], compile=compiles)
    assert_survives(result, pullback, [x, h, constant, step.weights])
