"""Runs a function on a back end of Keras, in a process of its own, and compares results with and without rnnl."""

import collections
import contextlib

import numpy as np
from helpers import optional, processes

import rnnl

BACK_ENDS = ("tensorflow", "jax", "torch")
N, T, C, H = 4, 5, 3, 6
X = np.random.default_rng(1).standard_normal((N, T, C), np.float32)
MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
_QUICK_TO_COMPILE = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def environment(back_end, home):
    for package in ("keras", "tensorflow-cpu" if back_end == "tensorflow" else back_end):
        optional.package_file(package)
    # With fewer threads than this, JAX may deadlock.
    return {"KERAS_BACKEND": back_end, "KERAS_HOME": str(home), "PJRT_NPROC": "8", "TF_CPP_MIN_LOG_LEVEL": "2"}


def assert_passes_on(back_end, home, function, *args):
    processes.assert_passes_alone(function, *args, **environment(back_end, home), **_QUICK_TO_COMPILE)


@contextlib.contextmanager
def reasons():
    """A set that gets the reasons of the calls counted inside, with None for those that ran on rnnl."""

    def calls():
        return collections.Counter({(row.what, row.reason): row.calls for row in rnnl.usage() if row[0] == "keras"})

    before, found = calls(), set()
    yield found
    found.update(reason for _, reason in calls() - before)


def assert_agrees(run, *expected, label="", tolerance=2e-5):
    """``run`` gives the same nest of tensors either way. ``expected`` has a part of each reason, or None for rnnl."""
    import keras

    def arrays():
        keras.utils.set_random_seed(0)
        return [keras.ops.convert_to_numpy(keras.ops.cast(leaf, "float32")) for leaf in keras.tree.flatten(run())]

    theirs = arrays()
    with rnnl.enable("keras"), reasons() as found:
        ours = arrays()
    expected = expected or (None,)
    assert len(found) == len(expected), (label, found)
    for part in expected:
        assert None in found if part is None else any(part in reason for reason in found - {None}), (label, found)
    assert len(ours) == len(theirs) > 0
    for position, (got, want) in enumerate(zip(ours, theirs)):
        assert got.shape == want.shape, (label, position)
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=f"{label}, result {position}")


def seeded(layer, shape=X.shape):
    """The layer, built, with weights of which none is zero."""
    layer.build(shape)
    rng = np.random.default_rng(0)
    layer.set_weights([rng.normal(scale=0.5, size=array.shape) for array in layer.get_weights()])
    return layer


def with_gradients(layer, x, states=(), **options):
    """The layer's results, and the gradients of x, the states and the weights, by the back end's own means."""
    import keras

    ops, back_end = keras.ops, keras.backend.backend()
    given = [ops.convert_to_tensor(array) for array in (x, *states)]
    options = {name: ops.convert_to_tensor(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}

    def loss_of(results):
        rng = np.random.default_rng(2)
        factors = [rng.standard_normal(tuple(leaf.shape), np.float32) for leaf in keras.tree.flatten(results)]
        return sum(ops.sum(ops.multiply(leaf, factor)) for leaf, factor in zip(keras.tree.flatten(results), factors))

    if back_end == "jax":
        import jax

        def run(given, weights):
            others = [variable.value for variable in layer.non_trainable_variables]
            results, _ = layer.stateless_call(weights, others, given[0], initial_state=given[1:] or None, **options)
            return loss_of(results), results

        return jax.jit(jax.grad(run, (0, 1), has_aux=True))(given, [each.value for each in layer.trainable_variables])
    learned = [*given, *(variable.value for variable in layer.trainable_variables)]
    if back_end == "torch":
        import torch

        x, *states = (tensor.requires_grad_() for tensor in given)
        results = layer(x, initial_state=states or None, **options)
        return torch.autograd.grad(loss_of(results), learned), results
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(given)
        results = layer(given[0], initial_state=given[1:] or None, **options)
        loss = loss_of(results)
    return tape.gradient(loss, learned), results
