"""from_keras, against real layers. Each Keras runs in a process of its own, as it changes the one that loads it."""

import functools
import importlib
import itertools
import logging
import pickle
import random
import warnings

import numpy as np
import pytest
from helpers import optional, processes

import rnnl
from rnnl.frontends.importers.proof import probe

N, T, C, H = 4, 5, 3, 6
X = np.random.default_rng(1).standard_normal((N, T, C), np.float32)
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]], bool)


class Keras:
    """Either version, with any back end."""

    def __init__(self, package):
        self.package, self.is_3 = importlib.import_module(package), package == "keras"
        assert self.package.__version__[0] == "23"[self.is_3]
        self.layers, self.ops = self.package.layers, self.package.ops if self.is_3 else self.package.backend
        self.tensor = (self.ops if self.is_3 else importlib.import_module("tensorflow")).convert_to_tensor
        self.array = self.ops.convert_to_numpy if self.is_3 else np.asarray

    def results(self, layer, x=X, mask=None):
        return list(map(self.array, flat(layer(self.tensor(x), **{} if mask is None else {"mask": self.tensor(mask)}))))

    def seeded(self, layer):
        self.results(layer)
        rng = np.random.default_rng(0)
        layer.set_weights([rng.normal(scale=0.5, size=array.shape) for array in layer.get_weights()])
        return layer

    def assert_imports(self, layer, like=None, tolerance=1e-5):
        model = rnnl.from_keras(layer)
        with pytest.raises(rnnl.InvalidArguments, match="batch_first=True"):
            model(X)
        for mask in (None, MASK):
            y, state = model(X, mask=mask, batch_first=True)
            for ours, theirs in zip(
                [y, *rows(state, model.layers[0].directions)], self.results(like or layer, X, mask)
            ):
                assert ours.shape == theirs.shape
                np.testing.assert_allclose(ours, theirs.astype(np.float32), tolerance, tolerance, err_msg=repr(model))


def flat(nest):
    return [leaf for part in nest for leaf in flat(part)] if isinstance(nest, tuple | list) else [nest]


def rows(state, directions):
    """Our state in Keras' order: direction by direction or layer by layer, h before c."""
    if isinstance(state, list):
        return [array for entry in state for array in rows(entry, directions)]
    return [part[d] for d in range(directions) for part in (state if isinstance(state, tuple) else [state])]


def supported(keras):
    layers = keras.layers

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
    yield make("RNN", [layers.GRUCell(H), layers.LSTMCell(4)], zero_output_for_mask=True)
    yield layers.Bidirectional(make("GRU"), backward_layer=make("GRU", go_backwards=True, activation="relu"))

    class Adapted(layers.SimpleRNNCell):
        """An honest call of its own, and a kernel that derives from two weights, as with LoRA."""

        def build(self, shape):
            super().build(shape)
            self.update = self.add_weight(name="update", shape=(C, H))

        kernel = property(
            lambda self: self.base + getattr(self, "update", 0), lambda self, it: setattr(self, "base", it)
        )

        def call(self, inputs, states, training=False):
            return super().call(inputs, states, training=training)

    yield make("RNN", Adapted(H))

    ops = keras.ops

    class Logging(layers.GRU):
        def call(self, sequences, initial_state=None, mask=None, training=False):
            assert sequences.shape[-1] == C
            sequences = ops.cast(sequences, "float32")
            results = super().call(sequences, initial_state=initial_state, mask=mask, training=training)
            logging.getLogger("layer").debug("peak %s", ops.max(ops.abs(results[0])))
            return results

    class WrittenOut(layers.SimpleRNNCell):
        def call(self, inputs, states, training=False):
            h = self.activation(inputs @ self.kernel + ops.dot(states[0], self.recurrent_kernel) + self.bias)
            return h, [h]

    yield Logging(H, return_sequences=True, return_state=True)
    yield make("RNN", WrittenOut(H))


def check_bidirectional(keras):
    """Whatever its return_sequences, y is what it gives with it."""
    layers = keras.layers
    kinds, zeroes = itertools.cycle([layers.LSTM, layers.GRU, layers.SimpleRNN]), [False, True, None, False]
    for mode, zero, own_backward in zip(["concat", "sum", "mul", "ave"], zeroes, [True, False, False, True]):

        def make(sequences, kind=next(kinds), mode=mode, zero=zero, own_backward=own_backward):  # noqa: B008
            options = {"return_sequences": sequences, "return_state": True, "zero_output_for_mask": zero}
            backward = kind(H, "relu", go_backwards=True, **options) if own_backward else None
            return keras.seeded(layers.Bidirectional(kind(H, **options), mode, backward_layer=backward))

        every = make(True)
        keras.assert_imports(every)
        keras.assert_imports(make(False), like=every)
    unrolled = layers.Bidirectional(layers.LSTM(H, unroll=True, return_sequences=True))
    with pytest.warns(UserWarning, match="unroll=True"):
        rnnl.from_keras(keras.seeded(unrolled))
    every.backward_layer.zero_output_for_mask = False
    keras.assert_imports(every)


def refused(keras):
    layers, ops = keras.layers, keras.ops

    class Doubling(layers.GRUCell):
        def call(self, inputs, states, training=False):
            return super().call(2 * inputs, states)

    class Clipping(layers.SimpleRNN):
        def call(self, sequences, initial_state=None, **options):
            return super().call(ops.clip(sequences, -1e9, 1e9), initial_state=initial_state, **options)

    class Unmasked(layers.GRU):
        def call(self, sequences, mask=None, initial_state=None):
            return super().call(sequences, initial_state=initial_state)

    class Forgetful(layers.LSTM):
        def call(self, sequences, mask=None, initial_state=None):
            return super().call(sequences, mask=mask)

    class Primed(layers.GRUCell):
        def get_initial_state(self, *arguments, **options):
            return [part + 1 for part in flat(super().get_initial_state(*arguments, **options))]

    class Halving(layers.Bidirectional):
        def call(self, sequences, initial_state=None):
            return super().call(sequences) / 2

    def layer_that(change):
        class Changing(layers.GRU):
            def call(self, sequences, initial_state=None, **options):
                return super().call(change(sequences), initial_state=initial_state, **options)

        return Changing(H)

    def cut_if_long(x):
        if x.shape[1] > 5000:
            return x[:, :5000]
        return x

    def scaled_if_loud(x):
        if float(keras.array(ops.max(x))) > 1e9:
            return x / 1e9
        return x

    def zeroed_if_missing(x):
        if np.isnan(x).any():
            return 0 * x
        return x

    class Bounded(layers.LSTMCell):
        def call(self, inputs, states, training=False):
            y, (h, c) = super().call(inputs, states, training=training)
            return y, [h, ops.minimum(c, 1e9)]

    def tanh(x):
        return x

    patched, capped = layers.SimpleRNN(H), layers.SimpleRNN(H)
    patched.cell.call = lambda x, h, training=False, call=patched.cell.call: call(-x, h)
    capped.cell.activation = functools.wraps(keras.package.activations.relu)(lambda x: ops.clip(x, 0, 1e12))
    relu = keras.package.activations.relu
    partly = layers.SimpleRNN(H)
    partly.cell.activation = functools.update_wrapper(functools.partial(relu, max_value=1e12), relu)

    yield layers.LSTM(H, stateful=True), "stateful=True.*pass each call the state"
    yield layers.Bidirectional(layers.GRU(H), merge_mode=None), "merge_mode=None.*'concat'"
    yield layers.Bidirectional(layers.GRU(H, go_backwards=True), backward_layer=layers.GRU(H)), "go_backwards"
    yield layers.Bidirectional(layers.GRU(H), backward_layer=layers.GRU(4, go_backwards=True)), "unlike"
    yield layers.LSTM(H, activation="softsign"), "activation=softsign"
    yield layers.LSTM(H, recurrent_activation=tanh), "recurrent_activation=tanh"
    yield layers.RNN(Doubling(H)), "Doubling has a call method of its own"
    yield Clipping(H), r"Clipping.*clip at .*test_from_keras.py:\d+"
    yield Unmasked(H), "Unmasked.*under a mask"
    yield Forgetful(H), "Forgetful.*from a given state"
    yield layers.RNN(Primed(H)), "Primed is a subclass"
    yield Halving(layers.GRU(H)), "Halving.*div at"
    yield patched, "SimpleRNNCell has a call method of its own"
    yield capped, "activation is not Keras' own relu.*clip at"
    yield partly, "max_value.*default options"
    yield layers.RNN(Bounded(H)), "Bounded.*minimum at"
    yield layer_that(lambda x: x * ops.cast(ops.equal(x, x), "float32")), "equal at"
    yield layer_that(lambda x: x[:, :5000]), "getitem at"
    yield layer_that(zeroed_if_missing), "branch at .*isnan"
    yield layer_that(cut_if_long), "branch at .*5000"
    yield layer_that(scaled_if_loud), "branch at .*1e9"
    yield layers.Dense(H), "got Dense"
    if keras.package.backend.backend() == "tensorflow":
        traced = layers.SimpleRNN(H)
        stock = traced.cell.call
        compiled = importlib.import_module("tensorflow").function(lambda x: ops.minimum(x, 1e9))
        traced.cell.call = lambda x, h, training=False: stock(compiled(x), h)
        yield traced, "go through"


def check_nothing_changes(keras):
    class Noisy(keras.layers.GRU):
        def call(self, sequences, initial_state=None, **options):
            self.calls = getattr(self, "calls", 0) + 1
            self.cell.bias.assign(self.cell.bias + random.random() + np.random.rand())
            noise = keras.package.random.normal(()) if keras.is_3 else 0
            return super().call(sequences + noise, **options)

    def snapshot(layer):
        parts = list(layer._flatten_layers())
        states = flat([getattr(part, "states", None) for part in parts])
        values = [keras.array(it).tolist() for it in (*layer.variables, *states) if it is not None]
        attributes = [{name: id(value) for name, value in vars(part).items()} for part in parts]
        seeds = keras.is_3 and keras.array(keras.package.src.random.seed_generator.global_seed_generator().state)
        return values, attributes, random.getstate(), pickle.dumps((np.random.get_state(), seeds))

    inner = keras.layers.LSTM(H, dropout=0.5, recurrent_dropout=0.5, stateful=True)
    both, noisy = keras.seeded(keras.layers.Bidirectional(inner)), keras.seeded(Noisy(H))
    both.stateful = False
    for side in () if keras.is_3 else (both.forward_layer, both.backward_layer):  # as the error advises
        side.stateful = False
    before = snapshot(both), snapshot(noisy)
    rnnl.from_keras(both)
    with pytest.raises(rnnl.Unimplemented, match="Noisy"):
        rnnl.from_keras(noisy)
    assert (snapshot(both), snapshot(noisy)) == before
    assert keras.results(both)[0].shape == (N, 2 * H)


def compare(package):
    keras = Keras(package)
    layers, proven, prove = keras.layers, [], probe.prove
    probe.prove = lambda *arguments, **options: proven.append(prove(*arguments, **options))
    for count, layer in enumerate(supported(keras), start=1):
        keras.assert_imports(keras.seeded(layer))
        assert len(proven) == count, f"{layer} was not run"
    check_bidirectional(keras)
    check_nothing_changes(keras)

    for layer, message in refused(keras):
        with pytest.raises(rnnl.Error, match=message):
            rnnl.from_keras(keras.seeded(layer))
    with pytest.raises(rnnl.InvalidArguments, match="no weights yet"):
        rnnl.from_keras(layers.GRU(H))

    for policy in ("mixed_float16", "mixed_bfloat16"):  # Keras' results differ by its rounding alone
        keras.assert_imports(keras.seeded(layers.LSTM(H, return_sequences=True, dtype=policy)), tolerance=0.03)

    layer = layers.LSTM(H, stateful=True, return_sequences=True)
    want, state = [keras.results(layer)[0] for _ in range(2)], None
    layer.stateful = False  # as the error advises
    for theirs in want:
        with warnings.catch_warnings(record=True, action="always") as caught:
            y, state = rnnl.from_keras(layer)(X, state, batch_first=True)
        np.testing.assert_allclose(y, theirs, 1e-5, 1e-5)
        assert not caught, caught[0]
    assert len(proven) == count + 15

    if keras.is_3:
        layer = layers.GRU(H, use_cudnn=True)  # which may not run here
        layer.build(X.shape)
    else:
        layer = keras.seeded(layers.GRU(H, time_major=True, return_sequences=True))
        np.testing.assert_allclose(rnnl.from_keras(layer)(X)[0], keras.results(layer)[0], 1e-5, 1e-5)
        with importlib.import_module("tensorflow").Graph().as_default():
            layer = layers.GRU(H)
            layer.build(X.shape)
            assert rnnl.from_keras(layer).output_size == H
        return
    assert rnnl.from_keras(layer).output_size == H


@pytest.mark.parametrize(("package", "backend"), [("keras", "tensorflow"), ("keras", "torch"), ("tf_keras", None)])
def test_real_layers(package, backend, tmp_path):
    for needed in ("tensorflow-cpu", package):
        optional.package_file(needed)
    processes.assert_passes_alone(compare, package, KERAS_BACKEND=backend, KERAS_HOME=tmp_path, PYTHONWARNINGS="ignore")


def test_a_path_gets_advice(tmp_path):
    (tmp_path / "model.H5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    for path, message in [(tmp_path / "model.H5", "HDF5.*load_model"), ("absent.keras", "absent.keras.*load_model")]:
        with pytest.raises(rnnl.InvalidArguments, match=message):
            rnnl.from_keras(path)
