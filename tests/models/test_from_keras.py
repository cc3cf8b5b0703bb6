"""from_keras, against real layers. TensorFlow runs in a process of its own, as it changes the one that loads it."""

import importlib

import numpy as np
import pytest
from helpers import optional, processes

import rnnl

N, T, C, H = 4, 5, 3, 6
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]], bool)


def supported(layers):
    def make(kind, *args, **options):
        return getattr(layers, kind)(*(args or (H,)), return_sequences=True, return_state=True, **options)

    for kind in ("SimpleRNN", "LSTM", "GRU"):
        yield make(kind)
        yield make(kind, go_backwards=True, use_bias=False)
        yield make(kind, zero_output_for_mask=True, activation="relu", dropout=0.5)
    yield make("SimpleRNN", activation=None)
    yield make("LSTM", recurrent_activation="hard_sigmoid")
    yield make("GRU", reset_after=False, recurrent_activation="hard_sigmoid")
    yield make("RNN", layers.GRUCell(H))
    yield make("RNN", [layers.GRUCell(H), layers.LSTMCell(4)])
    for kind, mode in (("LSTM", "concat"), ("GRU", "sum"), ("SimpleRNN", "mul"), ("LSTM", "ave")):
        yield layers.Bidirectional(make(kind), merge_mode=mode)
    yield layers.Bidirectional(make("GRU"), backward_layer=make("GRU", go_backwards=True, activation="relu"))


def refused(layers):
    class Doubling(layers.GRUCell):
        def call(self, inputs, states, training=False):
            return super().call(2 * inputs, states)

    def tanh(x):
        return x

    yield layers.LSTM(H, stateful=True), "stateful=True.*pass each call the state"
    yield layers.Bidirectional(layers.GRU(H), merge_mode=None), "merge_mode=None.*'concat'"
    yield layers.Bidirectional(layers.GRU(H, go_backwards=True), backward_layer=layers.GRU(H)), "go_backwards"
    yield layers.Bidirectional(layers.GRU(H), backward_layer=layers.GRU(4, go_backwards=True)), "unlike"
    yield layers.LSTM(H, activation="softsign"), "activation=softsign"
    yield layers.LSTM(H, recurrent_activation=tanh), "recurrent_activation=tanh"
    yield layers.RNN(Doubling(H)), "Doubling has a call method of its own"
    yield layers.Dense(H), "got Dense"


def rows(state, directions):
    """Our state in Keras' order: direction by direction or layer by layer, h before c."""
    if isinstance(state, list):
        return [array for entry in state for array in rows(entry, directions)]
    return [part[d] for d in range(directions) for part in (state if isinstance(state, tuple) else [state])]


def compare(package):
    import tensorflow as tf

    keras, rng = importlib.import_module(package), np.random.default_rng(0)
    assert keras.__version__[0] == {"keras": "3", "tf_keras": "2"}[package]
    x = rng.standard_normal((N, T, C), np.float32)
    for layer in supported(keras.layers):
        layer(tf.constant(x))
        layer.set_weights([rng.normal(scale=0.5, size=array.shape) for array in layer.get_weights()])
        model = rnnl.from_keras(layer)
        for mask in (None, MASK):
            y, state = model(x, mask=mask, batch_first=True)
            want = tf.nest.flatten(layer(tf.constant(x), mask=None if mask is None else tf.constant(mask)))
            for ours, theirs in zip([y, *rows(state, model.layers[0].directions)], want, strict=True):
                np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, err_msg=repr(model), strict=True)

    for layer, message in refused(keras.layers):
        layer(tf.constant(x))
        with pytest.raises(rnnl.Error, match=message):
            rnnl.from_keras(layer)
    with pytest.raises(rnnl.InvalidArguments, match="no weights yet"):
        rnnl.from_keras(keras.layers.GRU(H))

    layer = keras.layers.LSTM(H, stateful=True, return_sequences=True)
    want, state = [layer(tf.constant(x)) for _ in range(2)], None
    layer.stateful = False  # as the error advises
    for theirs in want:
        y, state = rnnl.from_keras(layer)(x, state, batch_first=True)
        np.testing.assert_allclose(y, theirs, 1e-5, 1e-5)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_real_layers(package, tmp_path):
    for needed in ("tensorflow-cpu", package):
        optional.package_file(needed)
    processes.assert_passes_alone(
        compare, package, KERAS_BACKEND="tensorflow", KERAS_HOME=tmp_path, PYTHONWARNINGS="ignore"
    )
