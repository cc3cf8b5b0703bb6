"""What stays Keras' own under enable("keras"): other layers, errors, higher derivatives, compilers and exports."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from keras_runs import BACK_ENDS, MASK, C, H, N, T, X, assert_agrees, assert_passes_on, reasons, seeded

import rnnl


def declined_layers(keras):
    layers, tensor = keras.layers, keras.ops.convert_to_tensor
    x, mask = tensor(X), tensor(MASK)

    def apart():
        return layers.GRUCell(H, dropout=0.3, implementation=1)

    def replaced():
        layer = layers.GRU(H, use_cudnn=False)
        layer.cell.call = lambda inputs, states, training=False: (states[0] + inputs[:, :1], [states[0]])
        return layer

    def with_other_gates():
        layer = layers.RNN(layers.LSTMCell(H), unroll=True)
        layer.cell._compute_carry_and_output_fused = lambda gates, c: (gates[0], gates[1])
        return layer

    def without_its_bias():
        layer = seeded(layers.LSTM(H))
        layer.cell.use_bias = False
        return layer

    assert_agrees(lambda: seeded(layers.LSTM(H, activation="gelu"))(x), "activation=gelu")
    assert_agrees(lambda: seeded(with_other_gates())(x), "")  # for any reason
    assert_agrees(lambda: without_its_bias()(x), "weights")
    assert_agrees(lambda: seeded(layers.GRU(H, dtype="mixed_float16"))(x), "float16")
    assert_agrees(lambda: seeded(layers.GRU(H, unroll=True))(x, mask=mask), "unroll")
    assert_agrees(lambda: seeded(layers.RNN(apart()))(x, training=True), "implementation=1")
    assert_agrees(lambda: seeded(replaced())(x), "replaced")
    assert_agrees(lambda: layers.ConvLSTM1D(2, 3, padding="same")(x[..., None]), "ConvLSTMCell")

    for wrong in (
        lambda: seeded(layers.LSTM(H))(x[..., 1:]),
        lambda: seeded(layers.LSTM(H))(x, initial_state=[x[:, 0], x[:, 0]]),
        lambda: seeded(layers.GRU(H))(x, mask=mask[1:]),
        lambda: seeded(layers.LSTM(H, use_cudnn=True))(x, mask=mask),
    ):
        with pytest.raises(Exception) as theirs:
            wrong()
        with rnnl.enable("keras"), reasons() as found, pytest.raises(theirs.type):
            wrong()
        assert None not in found

    with rnnl.enable("keras"), reasons() as found:
        keras.Sequential([keras.Input((T, C)), layers.LSTM(H)]).compute_output_spec(keras.KerasTensor(X.shape))
    assert not found

    stock = keras.layers.LSTM.inner_loop, keras.Model.export
    with rnnl.enable():  # with PyTorch's own layers too, if it is loaded
        assert_agrees(lambda: seeded(layers.LSTM(H))(x))
    assert (keras.layers.LSTM.inner_loop, keras.Model.export) == stock


def masked_layers(keras):
    """Between them, they take each branch of the reference."""
    options = {"return_sequences": True, "go_backwards": True, "dropout": 0.3, "recurrent_dropout": 0.3}
    return [lambda: seeded(keras.layers.LSTM(H, **options)), lambda: seeded(keras.layers.GRU(H, use_bias=False))]


def on_jax(keras, folder):
    import jax

    for make in masked_layers(keras):

        def second_order(make=make):
            layer = make()
            given = [
                [each.value for each in part] for part in (layer.trainable_variables, layer.non_trainable_variables)
            ]

            def loss(x):
                return (layer.stateless_call(*given, x, mask=jax.numpy.asarray(MASK), training=True)[0] ** 2).sum()

            return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))(X)

        assert_agrees(second_order, None, "forward-mode", "second", tolerance=1e-4)

    layer = seeded(keras.layers.LSTM(H))
    with rnnl.enable("keras"):
        exported = jax.export.export(jax.jit(layer))(X)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(X), layer(X), 1e-5, 1e-5)


def on_torch(keras, folder):
    import torch

    import rnnl.frontends.torch

    for make in masked_layers(keras):

        def second_order(make=make):
            x, layer = torch.tensor(X, requires_grad=True), make()
            y = layer(x, mask=torch.tensor(MASK), training=True)
            (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), [x, *layer.parameters()][:3])

        assert_agrees(second_order, None, "differentiated again", tolerance=1e-4)

    x, layer = torch.tensor(X), seeded(keras.layers.LSTM(H))
    assert_agrees(lambda: layer(x.transpose(0, 1)))
    assert_agrees(lambda: layer(x, initial_state=[torch.ones(1, H)] * 2), "shapes")  # which Keras broadcasts
    assert_agrees(lambda: torch.func.jvp(layer, (x,), (x,)), "torch.func")
    assert_agrees(lambda: torch.jit.trace(layer, x, check_trace=False)(-x), "torch.jit.trace")
    assert_agrees(lambda: torch.compiler.reset() or torch.compile(layer, backend="eager")(x), "torch.compile")
    hooked = seeded(keras.layers.SimpleRNN(H))
    hooked.cell.register_forward_hook(lambda cell, given, results: (2 * results[0], results[1]))
    assert_agrees(lambda: hooked(x), "hook")
    with pytest.raises(rnnl.InvalidArguments, match=r'enable\("keras"\)'):
        rnnl.frontends.torch.convert(layer)


def on_tensorflow(keras, folder):
    import tensorflow as tf

    x, mask = tf.constant(X), tf.constant(MASK)
    for make in masked_layers(keras):

        def second_order(make=make):
            layer = make()
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(x)
                    loss = tf.reduce_sum(layer(x, mask=mask, training=True) ** 2)
                penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
            return outer.gradient(penalty, layer.trainable_variables)

        assert_agrees(second_order, None, "differentiated again", tolerance=1e-4)

    layer = seeded(keras.layers.GRU(H, return_sequences=True))
    any_size = [tf.TensorSpec((None, None, C)), tf.TensorSpec((None, H))]

    def function(**options):
        return tf.function(lambda x, h: layer(x, initial_state=h), any_size, **options)

    def from_outside(x, h):
        with tf.GradientTape() as tape:
            tape.watch([x, h])
            y = function()(x, h)
        return y, tape.gradient(y, [x, h, *layer.trainable_variables])

    def forward_mode(call=layer):
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            return accumulator.jvp(call(x))

    def forward_over_backward():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        with tf.autodiff.ForwardAccumulator(seed := tf.ones_like(y), y) as accumulator:
            return accumulator.jvp(tape.gradient(y, x, seed))

    def jacobian():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)[0, -1]
        return tape.jacobian(y, x)

    def through_a_loop():
        with tf.GradientTape() as tape:
            _, y = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, layer(x, initial_state=h)[:, -1]), (0, h))
        return y, tape.gradient(y, layer.trainable_variables)

    h = tf.ones((N, H))
    assert_agrees(lambda: tf.function(through_a_loop, autograph=False)())
    assert_agrees(lambda: from_outside(x, h))
    assert_agrees(lambda: from_outside(x[:0], h[:0]))
    assert_agrees(lambda: function()(x, h[:1]))  # which Keras broadcasts
    assert_agrees(jacobian)
    assert_agrees(forward_over_backward, None, "differentiated again")
    assert_agrees(forward_mode, "ForwardAccumulator")
    assert_agrees(lambda: forward_mode(tf.function(lambda x: layer(x))), None, "differentiated again")
    assert_agrees(lambda: function(jit_compile=True)(x, h), "jit_compile")
    with rnnl.enable("keras"), pytest.raises(tf.errors.InvalidArgumentError, match="expected shape"):
        tf.function(lambda x, mask: layer(x, mask=mask), [any_size[0], tf.TensorSpec((N, None), tf.bool)])(
            x, mask[:, 1:]
        )

    with rnnl.enable("keras"):
        model = keras.Sequential([keras.Input((T, C)), layer])
        np.savez(folder / "data.npz", x=X, y=model.predict(X, verbose=0))
        model.save(folder / "model.keras")
        model.export(folder / "exported", verbose=False)
        module = tf.Module()
        module.serve = tf.function(model, [tf.TensorSpec(X.shape)])
        module.weights = [variable.value for variable in model.variables]
        module.serve(x)
        tf.saved_model.save(module, str(folder / "saved"))
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint("serve", module.serve)
        archive.write_out(str(folder / "archive"), verbose=False)
        with pytest.raises(ValueError, match="traced with a recurrent layer on rnnl"):
            tf.saved_model.save(module, str(folder / "refused"), module.serve.get_concrete_function())
    subprocess.run([sys.executable, "-c", OPENS_WITHOUT_RNNL], cwd=folder, check=True)


OPENS_WITHOUT_RNNL = """
import sys
sys.modules["rnnl"] = None
import keras, numpy as np, tensorflow as tf
data = np.load("data.npz")
loaded = [tf.saved_model.load(name) for name in ("exported", "saved", "archive")]
for function in (keras.models.load_model("model.keras"), *(each.serve for each in loaded)):
    np.testing.assert_allclose(function(data["x"]), data["y"], 1e-5, 1e-5)
"""


def fall_back(folder):
    import keras

    warnings.simplefilter("ignore")
    declined_layers(keras)
    globals()[f"on_{keras.backend.backend()}"](keras, Path(folder))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_what_rnnl_cannot_take_runs_as_it_did(back_end, tmp_path):
    assert_passes_on(back_end, tmp_path, fall_back, str(tmp_path))


def enable_first(package):
    rnnl.enable()
    assert not {"keras", "jax", "tensorflow", "torch"} & set(sys.modules)
    with warnings.catch_warnings(record=True) as caught:
        __import__(package)
        import keras
    assert not [warning for warning in caught if "rnnl" in str(warning.message)]
    keras.layers.LSTM(H)(X)
    assert rnnl.usage() == [("keras", f"LSTM {C} -> {H}", 1, None)]


@pytest.mark.parametrize("back_end", ["tensorflow", "torch"])
def test_enable_takes_effect_when_keras_is_imported(back_end, tmp_path):
    assert_passes_on(
        back_end, tmp_path, enable_first, back_end
    )  # TensorFlow imports Keras before it is itself complete


def other_insides():
    import keras

    stock = keras.layers.GRU.inner_loop
    keras.layers.GRU.inner_loop = lambda self, sequences, initial_state, mask, training, more=0: stock(
        self, sequences, initial_state, mask, training
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            with rnnl.enable("keras"):
                assert keras.layers.GRU(H)(X).shape == (N, H)
    assert len([warning for warning in caught if "rnnl leaves keras as it is" in str(warning.message)]) == 1
    assert not rnnl.usage()


def test_a_keras_with_other_insides_runs_as_it_did_with_one_warning(tmp_path):
    assert_passes_on("torch", tmp_path, other_insides)
