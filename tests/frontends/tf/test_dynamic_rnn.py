"""dynamic_rnn and bidirectional_dynamic_rnn, with built-in cells and with a user's."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from helpers.paths import ROOT
from helpers.tf.checks import (
    assert_as_recorded,
    assert_near,
    assert_slopes,
    each_recording,
    leaves,
    normal,
    random_like,
    read,
)

import rnnl
from rnnl.frontends import tf
from rnnl.frontends.tf.support.layer import ArrayLayer

LENGTHS = np.array([5, 0, 2, 1])
PADDING = np.arange(5) >= LENGTHS[:, None]
CONVERTED = [f"diff_weights_{name}" for name in ("layer", "iter", "peephole", "projection")] + ["diff_bias"]


class Wrapped:
    """Hides a cell, which must then run in the general loop. It is no RNNCell, but has the members of one."""

    def __init__(self, cell):
        self.state_size, self.output_size = cell.state_size, cell.output_size
        self.zero_state, self.vjp, self._cell = cell.zero_state, cell.vjp, cell

    def __call__(self, inputs, state):
        return self._cell(inputs, state)


class Leaky(tf.RNNCell):
    """Nested inputs, states and outputs of unlike shapes."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self.state_size, self.output_size = weights, {"h": 3, "sum": np.array([2, 2])}, (3, [4])

    def call(self, inputs, state):
        return self.vjp(inputs, state)[0]

    def vjp(self, inputs, state):
        (x, image), w = inputs, self.weights
        h, total = np.tanh(x @ w + state["h"]), state["sum"] / 2 + image

        def pullback(dy, ds):
            dz, d_total = (dy[0] + ds["h"]) * (1 - h * h), ds["sum"] + dy[1][0].reshape(-1, 2, 2)
            return (dz @ w.T, d_total), {"h": dz, "sum": d_total / 2}, x.T @ dz

        return ((h, [total.reshape(-1, 4)]), {"sum": total, "h": h}), pullback


def built(cell, channels, seed=0):
    """The cell with seeded weights, in the shapes that it chooses."""
    cell(np.zeros((1, channels), np.float32), cell.zero_state(1, np.float32))
    rng = np.random.default_rng(seed)
    cell.weights = {name: normal(rng, *value.shape, scale=0.4) for name, value in cell.weights.items()}
    return cell


def padded_input(channels=3):
    x = normal(np.random.default_rng(1), 4, 5, channels)
    x[PADDING] = np.nan
    return x


def with_gradients(loop, *arguments, **options):
    result, pullback = tf.vjp(loop, *arguments, **options)
    assert_near(loop(*arguments, **options), result)
    return result, pullback(random_like(np.random.default_rng(2), result))


@each_recording("bidir_*")
@pytest.mark.parametrize("route", ["together", "checkpoints", "apart", "loop"])
def test_recordings(path, route):
    meta, a = read(path)
    options, lstm = dict(meta["options"]), meta["cell"] == "lstm"
    kind, time_major = getattr(tf, options.pop("class")), options.pop("time_major")

    def variables(side):
        names = [name[3:] for name in meta["inputs"] if name.startswith(side)]
        return {name if name.endswith("diag") else name.replace("_", "/"): a[f"{side}_{name}"] for name in names}

    def states(name):
        return [tf.LSTMStateTuple(a[f"{name}_c"][0, d], a[name][0, d]) if lstm else a[name][0, d] for d in range(2)]

    def stacked(name, pair):
        parts = {name: [s.h for s in pair], f"{name}_c": [s.c for s in pair]} if lstm else {name: pair}
        return {key: np.array([part]) for key, part in parts.items()}

    cells = [kind(**options, weights=variables(side)) for side in ("fw", "bw")]
    cells = [Wrapped(cells[0]), Wrapped(cells[1])] if route == "loop" else cells
    cells = [Wrapped(cells[0]), cells[1]] if route == "apart" else cells
    arguments = (
        *cells,
        a["src_layer"],
        a.get("sequence_length"),
        *(states("src_iter") if "src_iter" in a else [None] * 2),
    )
    keywords = {"dtype": np.float32, "time_major": time_major, "swap_memory": route == "checkpoints"}
    result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *arguments, **keywords)
    assert_near(tf.bidirectional_dynamic_rnn(*arguments, **keywords), result)
    d = pullback((np.split(a["diff_dst_layer"], 2, axis=2), states("diff_dst_iter")))
    got = {"dst_layer": np.concatenate(result[0], axis=2), "diff_src_layer": d["inputs"]}
    got |= stacked("dst_iter", result[1]) | stacked("diff_src_iter", [d["initial_state_fw"], d["initial_state_bw"]])
    got |= {f"diff_{s}_{name.replace('/', '_')}": g for s in ("fw", "bw") for name, g in d[f"cell_{s}"].items()}
    assert_as_recorded(got, meta, a, CONVERTED)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("state_is_tuple", [True, False])
def test_stacks_of_unlike_cells_equal_their_steps(state_is_tuple, time_major):
    lstm = built(tf.LSTMCell(6, True, num_proj=4, forget_bias=0.3, state_is_tuple=state_is_tuple), 3)
    fw = tf.MultiRNNCell([lstm, Wrapped(built(tf.GRUCell(5), 4)), built(tf.BasicRNNCell(2), 5)], state_is_tuple)
    bw = tf.MultiRNNCell([built(tf.GRUCell(7), 3), tf.MultiRNNCell([built(tf.BasicLSTMCell(3), 7)])])
    x = padded_input().swapaxes(0, 1) if time_major else padded_input()
    states = [random_like(np.random.default_rng(3), cell.zero_state(4, np.float32)) for cell in (fw, bw)]
    fast, slow = (
        with_gradients(tf.bidirectional_dynamic_rnn, *cells, x, LENGTHS, *states, time_major=time_major)
        for cells in ((fw, bw), (Wrapped(fw), Wrapped(bw)))
    )
    assert_near(fast, slow)
    assert_near(tf.dynamic_rnn(fw, x, LENGTHS, states[0], time_major=time_major), (fast[0][0][0], fast[0][1][0]), 0)
    assert type(fast[0][1][1][1][0]) is tf.LSTMStateTuple


def test_a_stack_feeds_each_cell_with_the_one_below():
    first, second, x = built(tf.GRUCell(5), 3), built(tf.BasicLSTMCell(2), 5), padded_input()
    middle, low = tf.dynamic_rnn(first, x, LENGTHS, dtype="float32")
    y, high = tf.dynamic_rnn(second, middle, LENGTHS, dtype="float32")
    assert_near(tf.dynamic_rnn(tf.MultiRNNCell([first, second]), x, LENGTHS, dtype="float32"), (y, (low, high)), 0)


def test_a_state_in_one_array_is_c_then_h():
    pair = built(tf.LSTMCell(6, num_proj=2), 3)
    single, state = tf.LSTMCell(6, num_proj=2, state_is_tuple=False, weights=pair.weights), np.linspace(-1, 1, 32)
    state = state.astype(np.float32).reshape(4, 8)
    y, (c, h) = tf.dynamic_rnn(pair, padded_input(), LENGTHS, (state[:, :6], state[:, 6:]))
    assert_near(tf.dynamic_rnn(single, padded_input(), LENGTHS, state), (y, np.hstack([c, h])), 0)


def test_built_in_cells_run_as_tuned_primitives(monkeypatch, capfd):
    stack = tf.MultiRNNCell([built(tf.GRUCell(3), 3), built(tf.BasicLSTMCell(3), 3)])
    pair = [built(tf.BasicLSTMCell(3, forget_bias), 3) for forget_bias in (0, 2)]
    monkeypatch.setenv("RNNL_VERBOSE", "1")
    for cells, count in (((stack, stack), 4), (pair, 1)):
        result = tf.bidirectional_dynamic_rnn(*cells, padded_input(), LENGTHS, dtype=np.float32)
        runs = [line for line in capfd.readouterr().err.splitlines() if ",exec," in line]
        assert len(runs) == count
        assert not any(":ref" in line for line in runs)
    assert_near(tf.bidirectional_dynamic_rnn(*map(Wrapped, pair), padded_input(), LENGTHS, dtype=np.float32), result)


def test_swap_memory_keeps_less(monkeypatch):
    sizes, forward = [], ArrayLayer.forward
    monkeypatch.setattr(ArrayLayer, "forward", lambda *given: sizes.append(given[-1].size) or forward(*given))
    for swap in (False, True):
        tf.vjp(tf.dynamic_rnn, tf.BasicLSTMCell(16), np.ones((2, 400, 3), np.float32), dtype="f4", swap_memory=swap)
    assert sizes[1] < sizes[0] / 10


def test_a_users_cell_with_nested_everything():
    rng = np.random.default_rng(0)
    inputs = padded_input().astype(float), rng.normal(size=(4, 5, 2, 2))
    cells = [Leaky(rng.normal(size=(3, 3))) for _ in range(2)]
    states = [random_like(rng, cell.zero_state(4, float)) for cell in cells]
    arguments = *cells, inputs, LENGTHS, *states
    (outputs, finals), pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *arguments)
    for d, cell in enumerate(cells):
        assert not any(leaf[PADDING].any() for leaf in leaves(outputs[d]))
        for row, length in enumerate(LENGTHS):
            state = {name: value[[row]] for name, value in states[d].items()}
            for t in range(length)[:: 1 - 2 * d]:
                y, state = cell([x[[row], t] for x in inputs], state)
                assert_near([leaf[[row], t] for leaf in leaves(outputs[d])], y, 1e-12)
            assert_near([leaf[[row]] for leaf in leaves(finals[d])], state, 1e-12)
    d = pullback(seeds := random_like(rng, (outputs, finals)))
    gradients = [d[name] for name in ("cell_fw", "cell_bw", "inputs", "initial_state_fw", "initial_state_bw")]
    values = [cell.weights for cell in cells], inputs, states
    assert_slopes(lambda: tf.bidirectional_dynamic_rnn(*arguments), seeds, values, gradients, rng)


def test_a_subclass_with_its_own_call_is_not_bypassed():
    class Doubled(tf.GRUCell):
        def call(self, inputs, state):
            output, state = super().call(inputs, state)
            return 2 * output, state

    plain, x = built(tf.GRUCell(4), 3), padded_input()
    doubled = Doubled(4, weights=plain.weights)
    assert_near(
        tf.dynamic_rnn(doubled, x, LENGTHS, dtype="f4")[0], 2 * tf.dynamic_rnn(plain, x, LENGTHS, dtype="f4")[0]
    )
    with pytest.raises(TypeError, match="vjp of its own"):
        tf.vjp(tf.dynamic_rnn, doubled, x, dtype="f4")


@pytest.mark.parametrize("wrap", [lambda cell: cell, Wrapped], ids=["primitive", "loop"])
@pytest.mark.parametrize(("rows", "steps"), [(2, 0), (0, 3)])
def test_no_steps_or_no_rows(wrap, rows, steps):
    cell, rng = wrap(built(tf.GRUCell(4), 3)), np.random.default_rng(0)
    x, state = normal(rng, rows, steps, 3), normal(rng, rows, 4)
    result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, cell, cell, x, [0] * rows, state, state, swap_memory=True)
    assert_near(result, [np.zeros((rows, steps, 4))] * 2 + [state] * 2, 0)
    d = pullback((None, (None, state)))
    assert_near([d["inputs"], d["initial_state_fw"], d["initial_state_bw"]], [x, 0 * state, state], 0)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (np.tanh, np.tanh),
        ("relu", lambda z: np.maximum(z, 0)),
        ("sigmoid", lambda z: 1 / (1 + np.exp(-z))),
        (None, lambda z: 1 / (1 + np.exp(-z))),
        (None, lambda z: np.maximum(z, 0.2 * z)),
        (None, lambda z: np.clip(0.2 * z + 0.5, 0, 1)),
        (None, lambda z: z),
    ],
)
def test_activations_by_name_or_by_function(activation, function):
    cell, x = built(tf.BasicRNNCell(5, activation or function), 3), 4 * normal(np.random.default_rng(0), 6, 3)
    y, _ = cell(x, cell.zero_state(6, np.float32))
    assert_near(y, function(x @ cell.weights["kernel"][:3] + cell.weights["bias"]))


def test_an_activation_replaces_both_tanh_of_an_lstm():
    cell, x = built(tf.BasicLSTMCell(5, 0.0, activation=lambda z: np.maximum(z, 0)), 3), padded_input()[0]
    i, j, _, o = np.hsplit(x @ cell.weights["kernel"][:3] + cell.weights["bias"], 4)
    assert_near(cell(x, cell.zero_state(5, "f4"))[0], np.maximum(j, 0) / (1 + np.exp(-i)) / (1 + np.exp(-o)))


def test_other_activations_are_refused():
    with pytest.raises(rnnl.Unimplemented, match="RNNCell"):
        tf.GRUCell(3, lambda z: np.clip(z, 0, 6))
    with pytest.raises(ValueError, match="swish"):
        tf.GRUCell(3, "swish")


@pytest.mark.parametrize("kind", [tf.BasicRNNCell, tf.GRUCell, tf.LSTMCell])
def test_weights_are_read_afresh_in_any_layout(kind):
    cell, x = built(kind(4), 3), padded_input()
    before = tf.dynamic_rnn(cell, x, LENGTHS, dtype=np.float32)
    for value in cell.weights.values():
        value *= 0.5
    after = with_gradients(tf.dynamic_rnn, cell, x, LENGTHS, dtype=np.float32)
    assert not np.array_equal(before[0], after[0][0])
    for change in (np.asfortranarray, lambda value: value[::-1].copy()[::-1], lambda value: value.astype(float)):
        other = kind(4, weights={name: change(value) for name, value in cell.weights.items()})
        assert_near(with_gradients(tf.dynamic_rnn, other, x, LENGTHS, dtype=np.float32), after, 0)


def test_missing_weights_start_as_in_tensorflow():
    cells = tf.GRUCell(4), tf.LSTMCell(4, True, initializer=np.ones)
    tf.bidirectional_dynamic_rnn(*cells, padded_input(), LENGTHS, dtype=np.float32)
    gru, lstm = (cell.weights for cell in cells)
    assert (set(gru["gates/bias"]), set(gru["candidate/bias"]), set(lstm["bias"])) == ({1}, {0}, {0})
    assert 0 < np.abs(gru["gates/kernel"]).max() <= (6 / (7 + 8)) ** 0.5 + 1e-6
    assert_near([lstm["kernel"], lstm["w_o_diag"]], [np.ones((7, 16)), np.ones(4)], 0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 0.02), (ml_dtypes.bfloat16, 0.1), (np.float64, 1e-5)])
def test_other_types(dtype, tolerance):
    cells = built(tf.LSTMCell(6, True, num_proj=4), 3), built(tf.BasicRNNCell(4), 3)
    x = padded_input()
    want = with_gradients(tf.bidirectional_dynamic_rnn, *cells, x, LENGTHS, dtype=np.float32)
    for cell in cells:
        cell.weights = {name: value.astype(dtype) for name, value in cell.weights.items()}
    got = with_gradients(tf.bidirectional_dynamic_rnn, *cells, x.astype(dtype), LENGTHS, dtype=dtype)
    assert {leaf.dtype for leaf in leaves(got)} == {np.dtype(dtype)}
    assert_near(got, want, tolerance)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"cell_bw": object()}, TypeError, "cell_bw: .*state_size"),
        ({"sequence_length": LENGTHS / 1}, TypeError, "sequence_length"),
        ({"dtype": "text"}, TypeError, "dtype"),
        ({"dtype": None, "initial_state_fw": np.zeros((4, 2), "f4")}, ValueError, "dtype: .*initial_state_bw"),
        ({"dtype": np.float64}, ValueError, "state: .*float32"),
        ({"inputs": padded_input()[0]}, ValueError, "3 axes"),
        ({"inputs": (padded_input(), padded_input()[:, 1:])}, ValueError, "same T"),
        ({"inputs": (padded_input(), padded_input())}, ValueError, "one array"),
        ({"inputs": np.zeros((4, 5, 3), int)}, ValueError, "inputs: .*float32"),
        ({"sequence_length": LENGTHS[1:]}, ValueError, "sequence_length"),
        ({"sequence_length": [LENGTHS]}, ValueError, "sequence_length"),
        ({"sequence_length": LENGTHS + 1}, tf.InvalidArgumentError, "6 in row 0"),
        ({"sequence_length": LENGTHS - 1}, tf.InvalidArgumentError, "-1 in row 1"),
        ({"initial_state_bw": np.zeros((3, 2), "f4")}, ValueError, "initial_state_bw: .*4 rows"),
        ({"initial_state_bw": np.zeros((4, 3), "f4")}, ValueError, r"state: .*\(4, 2\)"),
        ({"initial_state_bw": [np.zeros((4, 2), "f4")] * 2}, ValueError, "state: .*1 arrays"),
        ({"cell_fw": tf.GRUCell(2, weights={"kernel": 0})}, ValueError, "weights: .*gates/kernel"),
        ({"cell_fw": tf.BasicRNNCell(2, weights={"kernel": np.ones((2, 5)), "bias": 0})}, ValueError, "kernel"),
    ],
)
def test_bad_arguments(changes, error, cause):
    good = {"cell_fw": tf.GRUCell(2), "cell_bw": tf.GRUCell(2), "inputs": padded_input(), "dtype": np.float32}
    with pytest.raises(error, match=cause):
        tf.bidirectional_dynamic_rnn(**good | changes)
    assert good["cell_fw"].weights is good["cell_bw"].weights is None


def test_bad_cells():
    for make, error in [
        (lambda: tf.GRUCell(0), ValueError),
        (lambda: tf.LSTMCell(2, cell_clip=-1), ValueError),
        (lambda: tf.GRUCell(2, weights=[]), TypeError),
        (lambda: tf.MultiRNNCell([]), ValueError),
        (lambda: tf.MultiRNNCell(tf.GRUCell(2)), TypeError),
        (lambda: tf.MultiRNNCell([tf.LSTMCell(2)], state_is_tuple=False), ValueError),
    ]:
        with pytest.raises(error):
            make()


def test_import_loads_no_framework():
    code = "import sys, rnnl.frontends.tf; sys.exit(bool({'tensorflow', 'keras', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_manuals_examples_run():
    text, names = (ROOT / "docs/tensorflow.md").read_text("utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    assert_near(names["d_rate"], np.full(3, 2 * (1 + 2 * 0.5 + 3 * 0.5**2)))
