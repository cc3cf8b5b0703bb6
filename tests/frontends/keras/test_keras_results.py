"""Outputs, states, gradients and trained weights under enable("keras"), against stock Keras on the same back end."""

import itertools

import numpy as np
import pytest
from keras_runs import BACK_ENDS, MASK, C, H, N, T, X, assert_agrees, assert_passes_on, seeded, with_gradients

STATES = np.random.default_rng(3).standard_normal((4, N, H), np.float32)
BOTH = {"return_sequences": True, "return_state": True}
DROPOUTS = {"dropout": 0.3, "recurrent_dropout": 0.4}

CELLS = [  # the layer, its options, whether it is masked, and the number of initial states
    ("SimpleRNN", BOTH, False, 1),
    ("SimpleRNN", {"activation": "relu", "use_bias": False, "go_backwards": True, **BOTH}, True, 1),
    ("SimpleRNN", {"activation": None, **DROPOUTS}, False, 0),
    ("LSTM", BOTH, False, 2),
    ("LSTM", {"unroll": True, "use_cudnn": False, "go_backwards": True}, False, 0),
    ("LSTM", {"activation": "relu", "recurrent_activation": "hard_sigmoid", "use_bias": False}, False, 2),
    ("LSTM", {"dropout": 0.3, "return_sequences": True}, False, 0),
    ("LSTM", DROPOUTS | BOTH, True, 2),
    ("GRU", {"go_backwards": True, **BOTH}, False, 1),
    ("GRU", {"use_bias": False, "dropout": 0.3, "activation": "sigmoid"}, True, 0),
    ("GRU", {"reset_after": False, **BOTH}, True, 1),
    ("GRU", DROPOUTS | BOTH, False, 1),
    ("GRU", {"reset_after": False, "use_bias": False, "recurrent_dropout": 0.4}, False, 1),
]


def compare(make, masked, states, label, training=True):
    options = {"training": training} | ({"mask": MASK} if masked else {})
    assert_agrees(lambda: with_gradients(seeded(make()), X, STATES[:states], **options), label=label)


def compare_layers():
    from keras import layers, ops

    for name, options, masked, states in CELLS:
        compare(lambda: getattr(layers, name)(H, **options), masked, states, (name, options))  # noqa: B023
    compare(lambda: layers.LSTM(H, **DROPOUTS, **BOTH), False, 2, "dropout in inference", training=False)
    compare(lambda: layers.RNN(layers.LSTMCell(H), **BOTH), False, 2, "RNN of a cell")
    compare(lambda: layers.Bidirectional(layers.LSTM(H, **BOTH)), False, 4, "two ways")
    compare(lambda: layers.Bidirectional(layers.GRU(H, return_sequences=True), "sum"), True, 0, "two ways, masked")
    compare(lambda: layers.Bidirectional(layers.SimpleRNN(H), None), True, 2, "two ways, the last outputs")

    assert_agrees(lambda: with_gradients(seeded(layers.GRU(1, **DROPOUTS), (1, 1, 1)), X[:1, :1, :1], training=True))

    class Averaging(layers.GRU):
        def inner_loop(self, sequences, initial_state, mask, training=False):
            last, outputs, states = super().inner_loop(sequences, initial_state, mask, training)
            return last + ops.mean(outputs, 1), outputs, states

    compare(lambda: Averaging(H, go_backwards=True), True, 1, "a subclass that reads the outputs")

    for flags in itertools.product((False, True), repeat=3):
        options = dict(zip(("return_sequences", "go_backwards", "zero_output_for_mask"), flags))
        compare(lambda: layers.RNN(layers.SimpleRNNCell(H), return_state=True, **options), True, 1, options)  # noqa: B023


def compare_fits():
    import keras
    from keras import layers

    rng = np.random.default_rng(4)

    def fit(stack, x, y):
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        history = model.fit(x, y, batch_size=N, epochs=2, shuffle=False, verbose=0)
        return model.get_weights(), np.array(history.history["loss"]), model.predict(x, N, verbose=0)

    def tagger():
        yield keras.Input((None,), dtype="int32")
        yield layers.Embedding(9, C, mask_zero=True)
        yield layers.Bidirectional(layers.GRU(H, return_sequences=True, dropout=0.2))
        yield layers.LSTM(H, **DROPOUTS)

    words = rng.integers(1, 9, (2 * N + 1, T)) * (np.arange(T) < rng.integers(1, T + 1, (2 * N + 1, 1)))
    targets = rng.standard_normal((2 * N + 1, H), np.float32)
    assert_agrees(lambda: fit(list(tagger()), words, targets), label="tagger")

    def stream():
        yield keras.Input(batch_shape=X.shape)
        yield layers.SimpleRNN(H, return_sequences=True, stateful=True, trainable=False)
        yield layers.LSTM(H, stateful=True)

    assert_agrees(lambda: fit(list(stream()), np.concatenate([X, -X]), targets[:-1]), label="stateful")


def compare_all():
    compare_layers()
    compare_fits()


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_keras_own_results(back_end, tmp_path):
    assert_passes_on(back_end, tmp_path, compare_all)
