"""keras.backend.rnn and its gradients."""

import numpy as np
import pytest
from helpers.tf.checks import assert_as_recorded, assert_near, assert_slopes, each_recording, random_like, read

from rnnl.frontends import tf

X, MASK = np.array([1.0, 2, 3, 4]).reshape(1, 4, 1), np.array([[0, 1, 0, 1]])


class Step:
    """The step of the recordings."""

    def __init__(self, kernel, recurrent_kernel):
        self.weights = {"kernel": kernel, "recurrent_kernel": recurrent_kernel}

    def __call__(self, inputs, states):
        return self.vjp(inputs, states)[0]

    def vjp(self, inputs, states):
        (x, *terms), (before, c, *constants) = inputs if isinstance(inputs, tuple) else [inputs], states
        w, u = self.weights.values()
        h = np.tanh(sum(terms + constants, x @ w + before @ u))
        c = 0.5 * c + h

        def pullback(dy, d_states):
            dc = d_states[1] + dy
            dz = (d_states[0] + dy + dc) * (1 - h * h)
            d_weights = {"kernel": x.T @ dz, "recurrent_kernel": before.T @ dz}
            return (dz @ w.T, dz) if terms else dz @ w.T, [dz @ u.T, 0.5 * dc, *[dz] * len(constants)], d_weights

        return (h + c + 1, [h, c]), pullback


def running_sum(x, states):
    return 10 * (states[0] + x), [states[0] + x]


@each_recording("backend_*")
def test_recordings(path):
    meta, a = read(path)
    inputs = (a["src_layer"], a["src_layer_2"]) if "src_layer_2" in a else a["src_layer"]
    arguments = Step(a["kernel"], a["recurrent_kernel"]), inputs, [a["src_iter"], a["src_iter_c"]]
    options = meta["options"] | {"mask": a.get("mask"), "constants": [a["constant"]] if "constant" in a else None}
    result, pullback = tf.vjp(tf.rnn, *arguments, **options)
    assert_near(tf.rnn(*arguments, **options), result, 0)
    assert type(result[2]) is tuple
    for _ in range(2):  # each differentiation has accumulators of its own
        d = pullback((a["diff_last_output"], a["diff_dst_layer"], (a["diff_dst_iter"], a["diff_dst_iter_c"])))
        got = dict(zip(("last_output", "dst_layer", "dst_iter", "dst_iter_c"), (*result[:2], *result[2])))
        got |= zip(("diff_src_iter", "diff_src_iter_c", "diff_constant"), d["initial_states"] + d["constants"])
        got |= zip(("diff_src_layer", "diff_src_layer_2"), d["inputs"] if "src_layer_2" in a else [d["inputs"]])
        assert_as_recorded(got | {f"diff_{name}": value for name, value in d["step_function"].items()}, meta, a)


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize(
    ("backwards", "zeros", "want"),
    [
        (False, False, [0, 1020, 1020, 1060]),
        (False, True, [0, 1020, 0, 1060]),
        (True, False, [1040, 1040, 1060, 1060]),
        (True, True, [1040, 0, 1060, 0]),
    ],
)
def test_masked_outputs(backwards, zeros, want, unroll):
    options = {"go_backwards": backwards, "mask": MASK, "unroll": unroll, "zero_output_for_mask": zeros}
    last, outputs, (state,) = tf.rnn(running_sum, X, [np.array([[100.0]])], **options)
    assert (outputs.ravel().tolist(), last.item(), state.item()) == (want, want[-1], 106)


def test_input_length_and_the_last_output_alone():
    state = [np.zeros((1, 1))]
    assert tf.rnn(running_sum, X, state, input_length=2)[1].ravel().tolist() == [10, 30, 60, 100]
    assert tf.rnn(running_sum, X, state, input_length=np.array([2]))[1].ravel().tolist() == [10, 30, 30, 30]
    assert tf.rnn(running_sum, X, state, return_all_outputs=False)[1].tolist() == [[[100]]]


def test_nested_structures_of_any_rank_and_type():
    def step(x, states):
        ((count, total),), scale = states[:1], states[1]
        return {"sum": total + x["image"], "id": x["id"][:, 0]}, [(count + 1, total + scale * x["image"])]

    inputs = {"image": np.ones((2, 3, 4, 5)), "id": np.arange(6).reshape(2, 3, 1)}
    states = [(np.zeros(2, np.int32), np.zeros((2, 4, 5)))]
    last, outputs, ((count, total),) = tf.rnn(step, inputs, states, mask=[[1, 0, 2], [0, 0, 0]], constants=[3])
    assert outputs["id"].tolist() == [[0, 0, 2], [0, 0, 0]]
    assert (count.tolist(), count.dtype) == ([2, 0], np.int32)
    assert_near([last["sum"], total], [np.multiply.outer(v, np.ones((4, 5))) for v in ([4, 0], [6, 0])], 0)


def test_no_states():
    assert_near(tf.rnn(lambda x, states: (2 * x, states), X, []), (2 * X[:, -1], 2 * X, ()), 0)


@pytest.mark.parametrize("everything", [True, False])
def test_gradients_ignore_nan_at_masked_steps(everything):
    rng = np.random.default_rng(0)
    x, w, u, h, c = (rng.normal(size=shape) / 2 for shape in [(3, 5, 2), (2, 4), (4, 4), (3, 4), (3, 4)])
    mask = np.array([[0, 1, 0, 0, 1], [0] * 5, [1, 1, 1, 0, 0]])
    x[mask == 0] = np.nan
    arguments, options = (Step(w, u), x, (h, c), True, mask), {"return_all_outputs": everything}
    result, pullback = tf.vjp(tf.rnn, *arguments, **options)
    d = pullback(seeds := random_like(rng, result))
    assert not d["inputs"][mask == 0].any()
    gradients = d["inputs"], d["step_function"], d["initial_states"]
    assert_slopes(lambda: tf.rnn(*arguments, **options), seeds, (x, w, u, h, c), gradients, rng)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"inputs": X[0]}, ValueError, "3 axes"),
        ({"inputs": (X, X[:, 1:])}, ValueError, "same T"),
        ({"inputs": X[:, :0]}, ValueError, "T = 0"),
        ({"mask": MASK, "initial_states": []}, ValueError, "initial_states"),
        ({"mask": MASK.T}, ValueError, "mask"),
        ({"input_length": [5]}, ValueError, "input_length"),
        ({"initial_states": X[:, 0]}, TypeError, "initial_states"),
        ({"step_function": None}, TypeError, "step_function"),
        ({"step_function": lambda x, s: x}, TypeError, "tuple of 2"),
        ({"step_function": lambda x, s: (x, [x, x])}, ValueError, "new state of step 0"),
        ({"step_function": lambda x, s: (x, [x[0]])}, ValueError, "new state of step 0"),
        ({"step_function": lambda x, s: (np.ones(int(x[0, 0])), s)}, ValueError, "output of step 1"),
    ],
)
def test_bad_arguments(changes, error, cause):
    with pytest.raises(error, match=cause):
        tf.rnn(**{"step_function": running_sum, "inputs": X, "initial_states": [X[:, 0]]} | changes)


def test_bad_requests_for_gradients():
    with pytest.raises(TypeError, match="no derivative"):
        tf.vjp(tf.rnn, running_sum, X, [X[:, 0]])
    with pytest.raises(TypeError, match="loop"):
        tf.vjp(running_sum, X)
    _, pullback = tf.vjp(tf.rnn, Step(X[:, 0], X[:, 0]), X, [X[:, 0], X[:, 0]])
    assert not pullback(None)["inputs"].any()
    for seeds in (X, (None, X), (None, X[:, 1:], None)):
        with pytest.raises(ValueError, match="gradient of the result"):
            pullback(seeds)
