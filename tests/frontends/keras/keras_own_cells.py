"""Users' cells under enable, against stock Keras. test_keras_own_cells.py runs it, as a process has one back end."""

from functools import partial

import keras
import numpy as np
from keras import layers, ops
from keras_runs import MASK, C, H, N, T, X, assert_agrees


class Gate(keras.Layer):
    state_size, rate = H, 1.0

    def build(self, shape):
        self.gate, self.bias = self.add_weight((shape[-1] + H, H)), self.add_weight((H,), "ones")
        self.dense, self.norm = layers.Dense(H), layers.LayerNormalization()
        self.dense.build((None, shape[-1] + H)), self.norm.build((None, H))

    def call(self, x, states):
        (h,) = states
        forget = ops.sigmoid(ops.concatenate([x, h], -1) @ self.gate + self.bias)
        h = h + self.rate * forget * (ops.tanh(self.norm(self.dense(ops.concatenate([x, forget * h], -1)))) - h)
        return 2 * h, [h]


class Peephole(layers.LSTMCell):
    def call(self, x, states, training=False):
        return super().call(x, [states[0] + 0.5 * states[1], states[1]], training)


class Centred(Gate):
    def call(self, x, states):
        return super().call(x - ops.mean(x * states[0][:, :1], 0), states)


class Penalized(Gate):
    def call(self, x, states):
        self.add_loss(ops.sum(states[0] ** 2))
        return super().call(x, states)


class Noisy(Gate):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, states):
        return super().call(x + keras.random.normal((C,), seed=self.seeds), states)


CELLS = {
    "gate": Gate,
    "subclass with dropout": lambda: Peephole(H, dropout=0.3, recurrent_dropout=0.3, seed=1),
    "stack": lambda: [layers.GRUCell(7, dropout=0.2, seed=2), layers.LSTMCell(H)],
    "another activation": lambda: layers.SimpleRNNCell(H, "softsign"),
}


def trained(cell, options=(), mask=False):
    """The outputs, and the weights after some steps of training."""
    x, valid = keras.Input(batch_shape=(N, T, C)), keras.Input(batch_shape=(N, T), dtype="bool")
    results = keras.tree.flatten(layers.RNN(cell(), **dict(options))(x, mask=valid if mask else None))
    model = keras.Model([x, valid], [layers.Lambda(lambda it: it)(result) for result in results])
    model.compile(keras.optimizers.SGD(0.1), ["mse"] * len(results))
    outputs = keras.tree.flatten(model.predict_on_batch([X, MASK]))
    for _ in range(3):
        model.train_on_batch([X, MASK], [np.ones_like(output) for output in outputs])
    return outputs, model.get_weights()


def compare_results():
    for name, options, mask in [
        ("gate", {}, False),
        ("gate", {"return_sequences": True, "return_state": True, "go_backwards": True}, True),
        ("gate", {"return_sequences": True, "zero_output_for_mask": True}, True),
        ("gate", {"stateful": True}, True),
        ("subclass with dropout", {"return_sequences": True, "return_state": True}, True),
        ("stack", {"go_backwards": True}, False),
        ("stack", {"return_sequences": True}, True),
        ("another activation", {"return_state": True}, False),
    ]:
        assert_agrees(partial(trained, CELLS[name], options, mask), label=(name, options))

    def with_changing_rate():
        layer = layers.RNN(Gate())
        return [layer(X) for layer.cell.rate in (1.0, 0.5, 0.25)]

    assert_agrees(with_changing_rate, label="an attribute that changes")


def compare_fallbacks():
    assert_agrees(partial(trained, Centred), "mixes")
    assert_agrees(lambda: layers.RNN(Gate(), unroll=True)(X), "unroll")
    if keras.backend.backend() == "torch":  # on JAX, stock Keras does not repeat these at each step either
        assert_agrees(partial(trained, Penalized), "adds a loss")
        assert_agrees(partial(trained, Noisy), "random")
