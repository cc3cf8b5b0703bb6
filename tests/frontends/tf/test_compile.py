"""compile=True: against the Python loop, and its slopes in float64."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.tf.checks import assert_near, leaves, normal, random_like

import rnnl
from rnnl import ops
from rnnl.frontends import tf

N, T, C, H = 4, 6, 3, 5
LENGTHS = np.array([6, 0, 3, 1])
MASK = np.array([[0, 1, 0, 0, 1, 0], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 1]])
RESETS = np.array([[0, 0, 0, 1, 0, 1], [1, 0, 1, 0, 0, 0], [0, 1, 0, 1, 0, 0], [0, 1, 0, 0, 0, 0]])
SCALE = 1.0


def drawn(*shape, seed=0, dtype=np.float64):
    return normal(np.random.default_rng([seed, *shape]), *shape, scale=0.5, dtype=dtype)


class Gated(tf.RNNCell):
    """It builds its weights at the first call, and reads them by other names than ``weights``."""

    state_size = output_size = H

    def __init__(self, seed=0):
        self.seed, self.kernel, self.leak, self.calls = seed, None, 0.5, 0

    @property
    def weights(self):
        return [self.kernel, self.skew]

    def call(self, x, h):
        self.calls += 1
        if self.kernel is None:
            self.kernel, self.skew = (drawn(rows, H, seed=self.seed, dtype=x.dtype) for rows in (x.shape[1], H))
        h = h + self.leak * ops.sigmoid(h) * np.tanh(x @ self.kernel + h @ (self.skew - self.skew.T))
        return h, h


def assert_compiles(loop, arguments, weights, **options):
    """``weights`` gives the arrays that each entry of the gradients is for."""
    rng = np.random.default_rng(1)

    def run():
        return loop(**arguments, **options)

    result, pullback = tf.vjp(loop, **arguments, **options, compile=True)
    assert_near(result, run())
    assert [leaf.dtype for leaf in leaves(result)] == [leaf.dtype for leaf in leaves(run())]
    assert_near(loop(**arguments, **options, compile=True), result)
    seeds = random_like(rng, result)
    gradients = pullback(seeds)
    for name, values in (arguments | weights()).items():
        for value, gradient in zip(leaves(values), leaves(gradients[name]), strict=True):
            start, direction, losses = value.copy(), rng.standard_normal(value.shape), []
            for distance in (1e-6, -1e-6):
                value[...] = start + distance * direction
                losses.append(sum(np.sum(y * dy) for y, dy in zip(leaves(run()), leaves(seeds))))
            value[...] = start
            assert (gradient.shape, gradient.dtype) == (value.shape, value.dtype)
            assert np.sum(gradient * direction) == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-3, 1e-4), name
    return gradients


@pytest.mark.parametrize("options", [{}, {"sequence_length": LENGTHS, "resets": RESETS, "swap_memory": True}])
def test_both_directions_of_a_cell_that_builds_its_weights(options):
    forward, backward = Gated(), tf.MultiRNNCell([Gated(1), tf.ResidualWrapper(Gated(2))])
    arguments = {"cell_fw": forward, "cell_bw": backward, "inputs": drawn(N, T, C), "initial_state_fw": drawn(N, H)}
    arguments["initial_state_bw"] = drawn(N, H, seed=1), drawn(N, H, seed=2)

    def weights():
        return {"cell_fw": forward.weights, "cell_bw": (backward._cells[0].weights, backward._cells[1].cell.weights)}

    assert_compiles(tf.bidirectional_dynamic_rnn, arguments, weights, **options)


def nested_step():
    w = {"u": drawn(H, H), "more": (drawn(C, H), drawn(H)), "unused": drawn(2)}

    def step(x, states):
        h, total, context, matrix, shift = states
        h = np.tanh(x["a"] @ w["more"][0] + h @ w["u"] + context @ matrix + w["more"][1])
        total = {"sum": total["sum"] / 2 + x["image"] * shift[:2]}
        return (h, [total["sum"].sum(-1)]), [h, total]

    step.weights = w
    return step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": MASK},
        {"mask": MASK, "go_backwards": True, "resets": RESETS},
        {"mask": MASK[..., None], "resets": RESETS, "return_all_outputs": False},
        {"mask": MASK, "zero_output_for_mask": True, "go_backwards": True},
        {"input_length": LENGTHS, "go_backwards": True, "resets": RESETS},
    ],
    ids=" ".join,
)
def test_a_step_function_with_nests_and_constants(options):
    """Two of the constants are shared by the rows, though their first axis is N long."""
    step = nested_step()
    arguments = {
        "step_function": step,
        "inputs": {"image": drawn(N, T, 2, 2), "a": drawn(N, T, C)},
        "initial_states": [drawn(N, H), {"sum": drawn(N, 2, 2)}],
        "constants": [drawn(N, N), drawn(N, H, seed=1), drawn(N)],
    }
    gradients = assert_compiles(tf.rnn, arguments, lambda: {"step_function": step.weights}, **options)
    assert list(gradients["step_function"]) == ["u", "more", "unused"]


def test_no_states_other_types_and_no_weights():
    def count(x, states):
        steps = states[0] + states[1]
        return (x > 0, x * steps[:, None].astype(x.dtype)), [steps]

    x = drawn(T, N, C, dtype=np.float16)
    for step, states, constants in [(count, [np.zeros(N, np.int32)], [2]), (lambda x, _: (x * x, []), [], None)]:
        run = functools.partial(tf.rnn, step, x, states, constants=constants, time_major=True)
        assert_near(run(compile=True), run(), 1e-3)
        assert [leaf.dtype for leaf in leaves(run(compile=True))] == [leaf.dtype for leaf in leaves(run())]
    _, pullback = tf.vjp(tf.rnn, step, x, [], time_major=True, compile=True)
    gradients = pullback((None, np.ones_like(x), None))
    assert gradients["step_function"] is None
    assert_near(gradients["inputs"], 2 * x)
    with pytest.raises(rnnl.Unimplemented, match=r"test_compile.py:\d+: an integer of type int64 left the range"):
        tf.rnn(count, x, [np.full(N, 2**24 - 3)], constants=[1], time_major=True, compile=True)


@pytest.mark.parametrize("shape", [(N, 0, C), (0, T, C)])
def test_nothing_to_run(shape):
    cell = Gated()
    (y, h), pullback = tf.vjp(tf.dynamic_rnn, cell, np.zeros(shape), initial_state=drawn(shape[0], H), compile=True)
    assert y.shape == (*shape[:2], H)
    assert_near(h, drawn(shape[0], H))
    assert_near(pullback((None, h))["cell"], [0 * weight for weight in cell.weights])


def seeded(kind, *args, **options):
    cell = kind(*args, **options)
    cell(np.zeros((1, H), np.float32), cell.zero_state(1, np.float32))
    cell.weights = {name: drawn(*it.shape, seed=len(name), dtype=np.float32) for name, it in cell.weights.items()}
    return cell


def halved_sum(x, y):
    return (x + y) / 2


halved_sum.vjp = lambda x, y: (halved_sum(x, y), lambda gradient: (gradient / 2, gradient / 2))


@pytest.mark.parametrize("variational", [False, True])
def test_built_in_cells_in_wrappers_that_take_single_steps(variational):
    def stack():
        lstm = seeded(tf.LSTMCell, 7, use_peepholes=True, num_proj=H, cell_clip=0.8, proj_clip=0.6)
        rest = tf.ResidualWrapper(seeded(tf.GRUCell, H), halved_sum), seeded(tf.BasicRNNCell, H, "relu")
        return tf.DropoutWrapper(tf.MultiRNNCell([lstm, *rest]), 0.9, 0.8, 0.7, variational, H, np.float32, seed=3)

    x, found = drawn(N, T, H, dtype=np.float32), []
    for compiles in (False, True):
        cells, options = (seeded(tf.GRUCell, H), stack()), {"dtype": np.float32, "compile": compiles}
        for _ in range(2):  # each call has new masks
            result, pullback = tf.vjp(tf.bidirectional_dynamic_rnn, *cells, x, LENGTHS, **options)
            found.append((result, pullback(random_like(np.random.default_rng(0), result))))
    assert_near(found[2:], found[:2], 1e-4)
    assert not np.allclose(found[2][0][0][1], found[3][0][0][1])


def test_a_built_in_cell_inside_a_users_step_and_a_changed_call():
    class Doubled(tf.BasicLSTMCell):
        def call(self, x, state):
            return super().call(2 * x, state)

    x, plain, cell = drawn(N, T, H, dtype=np.float32), seeded(tf.BasicLSTMCell, H), seeded(Doubled, H)
    want, wanted = tf.vjp(tf.dynamic_rnn, plain, 2 * x, dtype=np.float32)
    got, pullback = tf.vjp(tf.dynamic_rnn, cell, x, dtype=np.float32, compile=True)
    assert isinstance(got[1], tf.LSTMStateTuple)
    assert_near((got, pullback(want)["cell"]), (want, wanted(want)["cell"]), 1e-4)
    for step in (plain, lambda x, states: plain(x, states)):
        assert_near(tf.rnn(step, 2 * x, plain.zero_state(N, np.float32), compile=True)[1:], want)


def test_it_is_traced_once_whatever_the_weights_and_the_batch(monkeypatch):
    cell = Gated()
    tf.vjp(tf.dynamic_rnn, cell, drawn(N, T, C), dtype=float, compile=True)
    assert 0 < cell.calls <= 6
    monkeypatch.setattr("rnnl.cells.recording.programs.traced", None)
    for rows, steps in ((1, 9), (7, 2)):
        cell.skew *= 2
        cell.kernel, cell.calls, x = cell.kernel + 0.1, 0, drawn(rows, steps, C)
        got, _ = tf.vjp(tf.dynamic_rnn, cell, x, dtype=float, compile=True)
        assert cell.calls == 1
        assert_near(got, tf.dynamic_rnn(cell, x, dtype=float))


def test_a_step_that_is_defined_anew_for_each_call_keeps_its_trace(monkeypatch):
    def run(mask, compiles):
        def step(x, states):
            return x * mask, states

        return tf.rnn(step, drawn(N, T, C), [], compile=compiles)

    first, second = drawn(C), drawn(C)
    run(first, True)
    first += 1
    monkeypatch.setattr("rnnl.cells.recording.programs.traced", None)
    assert_near(run(second, True), run(second, False))


def test_no_change_leaves_the_trace_stale(monkeypatch):
    class Settings:
        __slots__ = ("gain",)

    class Cell(tf.RNNCell):
        state_size = output_size = C
        power = 1

        def call(self, x, h):
            h = self.activation(x * self.settings.gain + h * np.exp(self.decay) + shared.offsets[0]) * SCALE
            return (h**self.power if self.training else -h) + getattr(self, f"extra_{C}", 0), h

    cell, shared, x = Cell(), types.SimpleNamespace(offsets=[0.5]), drawn(N, T, C)
    cell.activation, cell.settings, cell.decay, cell.training = np.tanh, Settings(), drawn(C), True
    cell.settings.gain, results = 1.0, []
    for change in [
        lambda: None,
        lambda: setattr(cell.settings, "gain", 2.0),
        lambda: cell.decay.fill(-1),
        lambda: shared.offsets.insert(0, 0.25),
        lambda: setattr(cell, "activation", np.sin),
        lambda: setattr(Cell, "power", 2),
        lambda: setattr(cell, "training", False),
        lambda: setattr(cell, f"extra_{C}", 1),
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.5),
    ]:
        change()
        results.append(tf.dynamic_rnn(cell, x, dtype=float, compile=True))
        assert_near(results[-1], tf.dynamic_rnn(cell, x, dtype=float))
    assert len({y.tobytes() for y, _ in results}) == len(results)


def test_weights_are_found_wherever_the_step_holds_them(monkeypatch):
    a, b, c, same = (drawn(C, seed=seed) for seed in range(4))
    monkeypatch.setitem(globals(), "SCALE", c)

    def function(first, x, states, second=(b,)):
        h = np.exp(first) * x + np.tanh(second[0]) * states[0] + SCALE**2
        return h + step.weights["one"] + 2 * step.weights["other"], [h]

    step = functools.partial(function, a)
    step.weights = {"a": a, "b": b, "c": c}
    arguments = {"step_function": step, "inputs": drawn(N, T, C), "initial_states": [drawn(N, C)]}
    step.weights |= {"one": same.copy(), "other": same}
    assert_compiles(tf.rnn, arguments, lambda: {"step_function": step.weights})
    step.weights |= {"one": same, "name": "no array"}
    gradients = tf.vjp(tf.rnn, **arguments, compile=True)[1]((np.ones((N, C)), None, None))["step_function"]
    assert_near([gradients["one"], gradients["other"]], [np.full(C, N), np.full(C, 2 * N)])
    assert gradients["name"] is None
    assert SCALE is c is step.weights["c"]


def test_a_stored_view_of_a_weight_runs_but_has_no_gradient():
    whole = drawn(2, C)
    half, x = whole[0], drawn(N, T, C)

    def step(x, states):
        return x * np.exp(half), states

    step.weights = whole
    for _ in range(2):
        assert_near(tf.rnn(step, x, [], compile=True), tf.rnn(step, x, []))
        whole += 1
    with pytest.raises(rnnl.Unimplemented, match="step: the gradient through a stored view of a weight"):
        tf.vjp(tf.rnn, step, x, [], compile=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, h: x if h > 0 else h, r"py:\d+: branching on a value"),
        (lambda x, h: x - h.mean(0), r"py:\d+: a mean over the batch's axis"),
        (lambda x, h: np.sort(x), r"py:\d+: np.sort"),
        (lambda x, h: x + np.random.default_rng().random(C), "py: a step that differs from call to call"),
    ],
)
def test_what_cannot_be_compiled_is_refused(body, message):
    class Cell(tf.RNNCell):
        state_size = output_size = C
        weights = (weight := drawn(C),)

        def call(self, x, h):
            return (body(x * self.weight, h),) * 2

    with pytest.raises(rnnl.Unimplemented, match=f"test_compile.{message}"):
        tf.dynamic_rnn(Cell(), drawn(N, T, C), dtype=float, compile=True)
    assert type(Cell.weight) is type(Cell.weights[0]) is np.ndarray


def test_weights_that_are_copies_get_no_zeros_for_gradients():
    class Copying(Gated):
        weights = property(lambda self: None if self.kernel is None else self.kernel.copy())

    with pytest.raises(rnnl.Unimplemented, match=r"Copying: .* new arrays each time"):
        tf.vjp(tf.dynamic_rnn, Copying(), drawn(N, T, C), dtype=float, compile=True)


def test_threads_share_a_cell_while_it_is_traced():
    cell = Gated()

    def run(dtype):
        return tf.dynamic_rnn(cell, drawn(N, T, C).astype(dtype), dtype=dtype, compile=True)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [np.float32, np.float64] * 4))
    assert_near(results, [tf.dynamic_rnn(cell, drawn(N, T, C), dtype=float)] * 8)


def test_bad_steps_and_states():
    x = drawn(N, T, C)
    with pytest.raises(rnnl.Unimplemented, match=r"a state of shape \(\), which all the rows share"):
        tf.rnn(lambda x, states: (x, states), x, [0.0], compile=True)
    with pytest.raises(rnnl.InvalidArguments, match="the new state: expected 1 arrays, got 2"):
        tf.rnn(lambda x, states: (x, [x, x]), x, [x[:, 0]], compile=True)
    with pytest.raises(ZeroDivisionError):
        tf.rnn(lambda x, states: 1 / 0, x, [], compile=True)


def test_on_the_gpu_engine(gpu_engine):
    cell, x, found = Gated(), drawn(N, T, C, dtype=np.float32), []
    for engine in (None, gpu_engine):
        stack, options = tf.MultiRNNCell([cell, seeded(tf.BasicRNNCell, H)]), {"compile": True, "engine": engine}
        result, pullback = tf.vjp(tf.dynamic_rnn, stack, x, LENGTHS, dtype=np.float32, resets=RESETS, **options)
        found.append((result, pullback(result)))
    assert_near(*found, 1e-4)
