"""What one call leaves for the next serves only calls that are like it, and None is as good as zeros."""

import itertools

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, drawn, loop, mapped

from rnnl.frontends import tf
from rnnl.frontends.shared.runner import Runner

X, H, C = drawn((3, 5, 4), (3, 4), (3, 4))


class Own(tf.RNNCell):
    state_size, output_size = (4, 4), 4

    def __init__(self):
        (self.weights,) = drawn((4, 4), seed=1)

    def call(self, x, state):
        h = np.tanh(x + state[0] @ self.weights + state[1])
        return h, (h, state[1] * h)


class Stepped(tf.RNNCell):
    """Its pullback writes into the gradient that it is given."""

    state_size, output_size = (4, 4), 4

    def vjp(self, x, state):
        def pullback(dy, ds):
            ds[1][...] *= 1
            return dy, (dy + ds[0], ds[1]), None

        return (x + state[0], state), pullback


CELLS = {
    "built in": lambda: tf.LSTMCell(4),
    "compiled": Own,
    "stepped": Stepped,
    "wrapped": lambda: tf.ResidualWrapper(tf.LSTMCell(4)),
}


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("sides", [1, 2])
def test_none_gives_what_zeros_do(kind, sides):
    function = tf.dynamic_rnn if sides == 1 else tf.bidirectional_dynamic_rnn
    cells, states = [CELLS[kind]() for _ in range(sides)], [(C, H)] * sides
    _, back = tf.vjp(function, *cells, X, [5, 2, 3], *states, compile=kind == "compiled")
    for given in itertools.product((True, False), repeat=3):
        results = []
        for absent in (lambda array: None, np.zeros_like):
            dy, *ds = (array if is_given else absent(array) for array, is_given in zip((X, H, C), given))
            results.append(back((dy, tuple(ds)) if sides == 1 else ((dy, dy), (tuple(ds), (ds[0], absent(C))))))
        assert_near(*results)


def test_the_primitive_is_told_of_none(monkeypatch):
    seen, backward = [], Runner.backward
    monkeypatch.setattr(Runner, "backward", lambda runner, which: seen.append(which[:2]) or backward(runner, which))
    _, back = tf.vjp(tf.dynamic_rnn, tf.LSTMCell(4), X, dtype="f4")
    back((None, (None, H)))
    back((X, None))
    assert seen == [(False, (True, False)), (True, (False, False))]


def test_weights_may_change_their_place_and_layout():
    kernel, bias = drawn((8, 4), (4,))
    cell = tf.BasicRNNCell(4)
    wide = np.repeat(kernel, 2, 1)
    for cell_kernel in (kernel, 2 * kernel, np.asfortranarray(kernel), wide[:, ::2], wide[:, 4:], kernel[::-1]):
        cell.weights = {"kernel": cell_kernel, "bias": bias}

        def step(x, h, w):
            return (np.tanh(np.concatenate([x, h], 1) @ w["kernel"] + w["bias"]),) * 2

        wanted = loop(step, X.swapaxes(0, 1), H, mapped(np.copy, cell.weights))
        assert_near(tf.dynamic_rnn(cell, X.swapaxes(0, 1), initial_state=H, time_major=True), wanted)


def test_equal_attributes_of_other_types_are_checked():
    (params,) = drawn((tf.cudnn_rnn_params_size(1, 4, 4),))
    given = X.swapaxes(0, 1), H[None], C[None], params, [5, 5, 5]
    tf.cudnn_rnn_v3(*given, seed=1)
    with pytest.raises((tf.InvalidArgumentError, TypeError), match="seed"):
        tf.cudnn_rnn_v3(*given, seed=1.0)
