"""Sampling, lookups and ``generate``, against the step itself in a loop."""

import time

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, drawn

import rnnl
from rnnl import ops
from rnnl.cells.recording import records

WORDS, H, STOP = 21, 40, 3
(W,) = drawn({"embedding": (WORDS, H), "u": (H, H), "out": (H, WORDS)})


def sampler(u, state, w):
    token, h = state
    h = np.tanh(w["embedding"][token] + h @ w["u"])
    token = ops.categorical(h @ w["out"] / 0.8, u)
    return (token, h), (token, h)


def counter(_, state, w):
    left, h = state
    return (left % 5, left > 2), (left - 1, np.tanh(h @ w + 0.1))


def looped(step, x, state, w, until, steps):
    """Each row on its own, until it ends."""
    rows = []
    for row in range(len(state[0])):
        own, outputs = tuple(part[row : row + 1] for part in state), []
        for t in range(steps):
            output, own = step(None if x is None else x[t, row : row + 1], own, w)
            outputs.append(output)
            if until(output, own)[0]:
                break
        padded = [np.pad(np.stack(y), [(0, steps - len(y))] + [(0, 0)] * y[0].ndim) for y in zip(*outputs)]
        rows.append((padded, own, len(outputs)))
    y, states, lengths = zip(*rows)
    return [np.concatenate(it, 1) for it in zip(*y)], [np.concatenate(it) for it in zip(*states)], np.array(lengths)


def assert_same(got, wanted):
    assert_near(got, wanted)
    assert [it.dtype for it in (*got[0], *got[1], got[2])] == [it.dtype for it in (*wanted[0], *wanted[1], wanted[2])]


def test_a_sampler_is_its_loop():
    u = np.random.default_rng(0).random((40, 7), "f4")
    state = np.arange(7) - 2, *drawn((7, H))
    got = rnnl.Cell(sampler).generate(u, state, W, until=lambda y, _: y[0] == STOP)
    assert_same(got, looped(sampler, u, state, W, lambda y, _: y[0] == STOP, 40))
    assert 1 <= got[2].min() < got[2].max()


def test_without_until_every_row_takes_every_step():
    state = np.array([4, 9], "i4"), *drawn((2, H))
    got = rnnl.Cell(counter).generate(None, state, W["u"], steps=6)
    assert_same(got, looped(counter, None, state, W["u"], lambda *_: [False], 6))


def test_narrow_weights_do_not_make_the_states_narrow():
    state, w = (np.array([4, 9]), *drawn((2, H))), W["u"].astype("f2")
    assert_near(
        rnnl.Cell(lambda _, h, w: (None, np.tanh(h @ w))).generate(None, state[1], w, steps=1)[1], np.tanh(state[1] @ w)
    )


def test_the_gpu_engine_generates_and_declines_lookups(gpu_engine):
    state, options = (np.array([2, 9]), *drawn((2, H))), {"steps": 4, "until": lambda _, state: state[0] == 0}
    got = rnnl.Cell(counter).generate(None, state, W["u"], engine=gpu_engine, **options)
    assert_same(got, looped(counter, None, state, W["u"], **options))
    with pytest.raises(rnnl.Unimplemented, match=r"look"):
        rnnl.Cell(sampler).generate(np.zeros((4, 2)), state, W, engine=gpu_engine)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("steps", "rows", "units"), [(1, 3, 8), (30, 1000, 8), (700, 2, 300), (90, 33, 130)])
def test_rows_end_on_any_threads(threads, steps, rows, units):
    left = np.random.default_rng(0).integers(1, 2 + steps // 2, rows)
    left[0] = steps + 5 if rows == 33 else left[0]
    h, w = drawn((rows, units), (units, units))
    wanted = looped(counter, None, (left, h), w / 4, lambda _, state: state[0] == 0, steps)
    cell, engine = rnnl.Cell(counter), rnnl.Engine("cpu", threads=threads)
    for _ in range(20):
        got = cell.generate(None, (left, h), w / 4, steps=steps, until=lambda _, state: state[0] == 0, engine=engine)
        assert_same(got, wanted)


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0), (0, 0)])
def test_nothing_to_generate(steps, rows):
    state = np.full(rows, 7), np.ones((rows, H), "f4")
    y, final, lengths = rnnl.Cell(counter).generate(None, state, W["u"], steps=steps, until=lambda y, _: y[1])
    assert [it.shape for it in y] == [(steps, rows)] * 2
    assert lengths.tolist() == [0] * rows
    assert_near(final, state, 0)


@pytest.mark.parametrize("threads", [1, 3])
def test_no_time_is_spent_once_every_row_has_ended(threads):
    cell, state = rnnl.Cell(counter), (np.array([3, 9]), np.ones((2, 300), "f4"))
    options = {"until": lambda _, state: state[0] == 0, "engine": rnnl.Engine("cpu", threads=threads)}
    cell.generate(None, state, np.eye(300, dtype="f4"), steps=9, **options)
    start = time.perf_counter()
    y, _, lengths = cell.generate(None, state, np.eye(300, dtype="f4"), steps=30_000_000, **options)
    assert time.perf_counter() - start < 5  # all the steps would take minutes
    assert lengths.tolist() == [3, 9]
    assert y[0][:11, 1].tolist() == [4, 3, 2, 1, 0, 4, 3, 2, 1, 0, 0]


@pytest.mark.usefixtures("reference")
def test_a_new_lambda_is_not_recorded_again_unless_it_holds_something_else(monkeypatch):
    runs, record = [], records._recorded
    monkeypatch.setattr(records, "_recorded", lambda *args: runs.append(1) or record(*args))
    cell, state = rnnl.Cell(counter), (np.array([9]), np.ones((1, H), "f4"))

    def length(last):
        return cell.generate(None, state, W["u"], steps=20, until=lambda _, state: state[0] == last)[2][0]

    assert [length(last) for last in (4, 2, 4, 7)] == [5, 7, 5, 2]
    runs.clear()
    assert [length(last) for last in (2, 7, 7)] == [7, 2, 2]
    assert not runs
    limits = [4]
    for limits[0] in (4, 6):
        assert cell.generate(None, state, W["u"], steps=20, until=lambda _, s: s[0] < limits[0])[2] == 10 - limits[0]


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"steps": None}, "steps="),
        ({"steps": -1}, "steps: expected an integer"),
        ({"steps": 2.0}, "steps: expected an integer"),
        ({"x": np.zeros((4, 2))}, "steps: expected None, or 4"),
        ({"state": ()}, "which gives N"),
        ({"state": (np.ones(2, int), np.ones((3, H)))}, "state.1: .* with N = 2"),
        ({"until": 3}, "until: expected a function"),
        ({"until": lambda y, _: False}, "result of until.* False"),
        ({"until": lambda y, _: y[0]}, "result of until.* int64"),
        ({"until": lambda _, state: state[1] > 0}, rf"result of until.*\(N, {H}\)"),
    ],
)
def test_bad_arguments(keywords, words):
    given = {"x": None, "state": (np.ones(2, int), np.ones((2, H))), "weights": W["u"], "steps": 3}
    with pytest.raises(rnnl.InvalidArguments, match=words):
        rnnl.Cell(counter).generate(**given | keywords)


@pytest.mark.parametrize("bad", [WORDS, -WORDS - 1, 2**40])
def test_an_index_is_checked_only_where_it_counts(bad):
    cell = rnnl.Cell(lambda x, h, w: (w[x], h))
    x, mask = np.array([[1, -WORDS], [2, bad]]), np.array([[1, 1], [1, 0]])
    with pytest.raises(rnnl.InvalidArguments, match=r"generation.py:\d+: an index is out of bounds"):
        cell.scan(x, (), W["embedding"])
    wanted = W["embedding"][x * mask] * mask[..., None]
    assert_near(cell.scan(x, (), W["embedding"], lengths=[2, 1])[0], wanted, 0)
    assert_near(cell.scan(x, (), W["embedding"], mask=mask)[0], wanted, 0)
    first = W["embedding"][0, 0]
    assert_near(cell.generate(x, (), W["embedding"], until=lambda y, _: y[:, 0] == first)[0], wanted, 0)
    with pytest.raises(rnnl.InvalidArguments, match="out of bounds"):
        rnnl.Cell(lambda x, h, w: (np.take_along_axis(h, x[:, None], 1), h)).scan(x, np.ones((2, WORDS)), None)


@pytest.mark.parametrize("classes", [1, 2, 5, 70, 300])
def test_categorical_inverts_the_running_sum_and_skips_impossible_classes(classes):
    rng = np.random.default_rng(0)
    logits, u = rng.standard_normal((50, 8, classes), "f4"), rng.random((50, 8), "f4")
    logits[rng.random(logits.shape) < 0.5] = -np.inf
    logits[..., classes // 2] = 0
    u[0], u[1] = 0, 1
    powers = np.exp(logits.astype("f8"))
    first = (powers.cumsum(-1) <= (u * powers.sum(-1))[..., None]).sum(-1)
    first[1] = classes - 1 - (powers[1, :, ::-1] > 0).argmax(-1)
    y, _ = rnnl.Cell(lambda x, h, w: (ops.categorical(*x), h)).scan((logits, u), (), None)
    np.testing.assert_array_equal(y, first, strict=True)
    np.testing.assert_array_equal(ops.categorical(logits, u), first, strict=True)
    torch = pytest.importorskip("torch")
    np.testing.assert_array_equal(ops.categorical(torch.tensor(logits), torch.tensor(u)), first, strict=True)
    with pytest.raises(rnnl.InvalidArguments, match=r"u of shape \(N,\)"):
        ops.categorical(logits[0], u[0, :, None])
