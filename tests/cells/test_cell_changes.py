"""The step is recorded at every call: what has changed counts, and a step that is not steady is refused."""

import collections
import contextlib
import itertools
import random
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from helpers.numpy_loop import assert_near, check_step, drawn, loop

import rnnl
from rnnl import ops
from rnnl.engines.cpu.target import jit

X, H, W = drawn((4, 3, 6), (3, 6), (6, 6))
GENERATOR = np.random.default_rng(0)


class Settings:
    pass


def test_a_change_counts_by_any_route(reference):
    options, module, owner = {"temperature": 1.0}, types.ModuleType("config"), Settings()
    reservoir, held = W.copy(), weakref.ref(owner)
    module.gain, owner.is_on, owner.cut, owner.function, owner.mask = 1.0, True, 2, np.tanh, np.ones(6)

    def step(x, h, w):
        h = held().function(h @ (0.9 * reservoir) + x / options["temperature"]) * module.gain
        h = h * owner.mask * np.array([module.gain] * 6) if owner.is_on else -h
        return h[:, : owner.cut], h

    cell, results = rnnl.Cell(step), set()
    for change in [
        lambda: None,
        lambda: options.update(temperature=0.1),
        lambda: reservoir.fill(0.1),
        lambda: setattr(module, "gain", 0.5),
        lambda: setattr(owner, "mask", np.arange(6) > 0),
        lambda: setattr(owner, "cut", 3),
        lambda: setattr(owner, "function", np.sin),
        lambda: setattr(owner, "is_on", False),
        lambda: options.update(temperature=np.float32(2)),
        lambda: options.update(temperature=3),
    ]:
        change()
        y, state = cell.scan(X, H, None)
        assert_near((y, state), loop(step, X, H, None))
        results.add(y.tobytes())
    assert len(results) == 10


@pytest.mark.parametrize(
    "function",
    [
        lambda x, values: x @ ([values.tolist()] * 6),
        lambda x, values: x * [np.array(value) for value in values],
        lambda x, values: np.square(values, out=x * 1),
        lambda x, values: np.clip(x, np.where(values > 1, np.nan, -values), None),
        lambda x, values: x @ np.stack([values, 2 * values], -1),
    ],
)
def test_values_from_outside_count_in_any_form(reference, function):
    cell = rnnl.Cell(lambda x, h, w: (function(x, values), h))
    for values in (np.linspace(0, 1, 6), np.linspace(2, 0, 6)):
        assert_near(cell.scan(X, H, None)[0], function(X, values))


def filled(x, number):
    x = x * 1
    x[:, 2] = number
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: x / number + np.maximum(x, 1 / number),
        lambda x, number: (x + 2) ** number + number**x,
        lambda x, number: x ** round(3 * number - 5),
        lambda x, number: np.clip(x, -number / 4, a_max=number / 4) + x.clip(max=number / 3),
        lambda x, number: ops.layer_norm(x, number) + ops.rms_norm(x, eps=number),
        lambda x, number: np.where(x > number / 4, number, x) * np.full_like(x, number),
        lambda x, number: x @ (np.eye(6) * number) * [number, 1, 2, 3, 4, 5],
        filled,
    ],
)
def test_an_annealed_number_compiles_nothing_after_its_second_value(function):
    def step(x, h, w):
        return function(x, number), np.tanh(h @ (w * number) + x)

    cell, kernels = rnnl.Cell(step), []
    for number in (1.0, 1.3, 1.7, 2.0, 2.3, 2.7):  # noqa: B007
        results, pullback = cell.vjp(X, H, W)
        gradients = pullback(*results)
        assert_near(results, loop(step, X, H, W))
        kernels.append(len(jit._addresses))
    assert len(set(kernels[1:])) == 1
    assert_near(gradients, rnnl.Cell(step).vjp(X, H, W)[1](*results))


def test_a_changing_exponent_of_zero_and_of_negative_numbers(reference):
    x = np.array([[[0, -2, 2, -0.5]]], np.float32)
    cell = rnnl.Cell(lambda x, h, w: (x**exponent, h))
    for exponent in (5.0, 3.0, 2.0, 1.0, 0.0, 1.5, -1.0):
        (y, _), pullback = cell.vjp(x, (), ())
        with np.errstate(all="ignore"):
            slope = exponent * x ** (exponent - 1) if exponent else np.zeros_like(x)
            assert_near([y, pullback(np.ones_like(y))[0]], [x**exponent, slope])


def test_a_changing_number_widens_no_type(reference):
    x, h = X.astype(ml_dtypes.bfloat16), H.astype(ml_dtypes.bfloat16)
    cell = rnnl.Cell(lambda x, h, w: (x * gain, h))
    for gain in (0.5, 2.0, float("nan")):
        y, _ = cell.scan(x, h, None)
        assert y.dtype == x.dtype
        assert_near(y, X * gain, 1e-2)


def test_what_is_kept_of_earlier_calls_is_bounded(reference):
    (x,) = drawn((1, 1, 200))
    cell = rnnl.Cell(lambda x, h, w: (x[:, :width], h))
    for width in range(1, 150):
        assert_near(cell.scan(x, (), ())[0], x[..., :width])
    assert str(cell).count("  for ") <= 64


def test_a_descriptor_keeps_the_numbers_with_which_it_was_made():
    mask = np.ones(6, np.float32)
    cell = rnnl.Cell(lambda x, h, w: (x * gain * mask, h))
    x, h = (rnnl.MemoryDesc(array.shape, "f32") for array in (X, H))
    descs = []
    for gain in (2.0, 3.0, 2.0):  # noqa: B007
        descs.append(cell.forward_desc("forward_inference", "left2right", src_layer=x, src_iter=h, weights=None))
    assert descs[0] == descs[2] != descs[1]
    engine, y = rnnl.Engine("cpu"), np.empty_like(X)
    primitive = rnnl.Primitive(rnnl.PrimitiveDesc(descs[1], engine))
    mask[0] = 0
    primitive.execute(rnnl.Stream(engine), {"src_layer": X, "src_iter": H, "dst_layer": y, "dst_iter": H.copy()})
    assert_near(y, X * 3 * mask)


def test_threads_share_a_cell_while_their_numbers_differ():
    local = threading.local()
    cell = rnnl.Cell(lambda x, h, w: (np.tanh(x @ w * local.gain), h))

    def run(gain):
        local.gain = gain
        assert_near(cell.scan(X, H, W)[0], np.tanh(X @ W * gain))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, np.linspace(0, 1, 200).tolist()))


def drawing_steps():
    own, python, legacy = np.random.default_rng(1), random.Random(1), np.random.RandomState(1)
    deep = types.SimpleNamespace(inner=types.SimpleNamespace(rng=np.random.default_rng(1)))
    return [
        lambda x, h, w: (x if own.random() < 1e-9 else -x, h),
        lambda x, h, w: (x if python.random() < 1e-9 else -x, h),
        lambda x, h, w: (x if legacy.randn() > 9 else -x, h),
        lambda x, h, w: (x if GENERATOR.random() < 1e-9 else -x, h),
        lambda x, h, w: (x if deep.inner.rng.random() < 1e-9 else -x, h),
        lambda x, h, w: (x if random.random() < 1e-9 else -x, h),
        lambda x, h, w: (x if random.gauss() > 9 else -x, h),
        lambda x, h, w: (x if np.random.randn() > 9 else -x, h),
    ]


@pytest.mark.parametrize("step", drawing_steps())
def test_a_rare_random_branch_is_refused(step):
    with pytest.raises(rnnl.Unimplemented, match=r"test_cell_changes\.py: a step that differs .* random draw"):
        rnnl.Cell(step).scan(X, H, None)


def test_a_counter_that_first_acts_at_a_later_step_is_refused():
    time = 0

    def step(x, h, w):
        nonlocal time
        time += 1
        return (x if time % 20 else -x), h

    with pytest.raises(rnnl.Unimplemented, match="a counter"):
        rnnl.Cell(step).scan(np.ones((30, 1, 2), "f4"), np.ones((1, 2), "f4"), None)


def test_a_step_that_begins_to_draw_or_to_count_is_refused(reference):
    rng, count, mode = np.random.default_rng(1), itertools.count(1), ["plain"]

    def step(x, h, w):
        is_skipped = mode == ["draws"] and rng.random() < 1e-9
        return x if is_skipped else x * (next(count) if mode == ["counts"] else 0), h

    cell = rnnl.Cell(step)
    assert_near(cell.scan(X, H, None)[0], 0 * X)
    for mode[0] in ("draws", "counts"):
        with pytest.raises(rnnl.Unimplemented, match="from call to call"):
            cell.scan(X, H, None)


def test_another_thread_may_draw_from_the_global_generator(reference):
    cell, stop = rnnl.Cell(lambda x, h, w: (x + h, h)), threading.Event()

    def draw():
        while not stop.is_set():
            random.random()

    drawer = threading.Thread(target=draw)
    drawer.start()
    try:
        for _ in range(10):
            assert_near(cell.scan(X, H, None)[0], X + H)
    finally:
        stop.set()
        drawer.join()


def test_weights_that_are_read_by_their_outer_name_get_their_gradient(reference):
    weights = {"u": W}
    _, wanted = check_step(lambda x, h, w: (np.tanh(h @ w["u"] + x @ w["u"]),) * 2, X, H, weights)
    results, pullback = rnnl.Cell(lambda x, h, w: (np.tanh(h @ weights["u"] + x @ w["u"]),) * 2).vjp(X, H, weights)
    rng = np.random.default_rng(1)  # as check_step draws them
    assert_near(pullback(*[rng.uniform(-1, 1, result.shape) for result in results]), wanted)


@pytest.mark.parametrize("outer", [lambda: W.T, lambda: 0.9 * W, lambda: W - W.T, lambda: np.eye(6) * W[0, 0]])
def test_what_is_computed_from_weights_by_their_outer_name_runs_but_has_no_gradient(reference, outer):
    def step(x, h, w):
        return x @ w, h @ outer()

    assert_near(rnnl.Cell(step).scan(X, H, W), loop(step, X, H, W))
    with pytest.raises(rnnl.Unimplemented, match=r"the gradient (of weights|through a stored view)"):
        rnnl.Cell(step).vjp(X, H, W)


def test_a_weight_that_may_be_read_through_a_constant_gets_none(reference):
    skew, weights = W - W.T, {"u": W, "gain": 0.3}
    results, pullback = rnnl.Cell(lambda x, h, w: (x, h @ skew)).vjp(X, H, weights)
    assert pullback(*results)[2]["u"] is None
    results, pullback = rnnl.Cell(lambda x, h, w: (x * weights["gain"], h)).vjp(X, H, weights)
    assert pullback(*results)[2]["gain"] is None
    results, pullback = rnnl.Cell(lambda x, h, w: (x * float(W.sum()), h)).vjp(X, H, weights)
    assert pullback(*results)[2]["u"] is None


@pytest.mark.parametrize("holder", [collections.UserDict, types.MappingProxyType, collections.ChainMap])
def test_an_outer_name_is_found_in_any_mapping(reference, holder):
    weights = holder({"u": W})
    with pytest.raises(rnnl.Unimplemented, match=r"the gradient of weights\.u"):
        rnnl.Cell(lambda x, h, w: (x @ w["u"], h @ (2 * weights["u"]))).vjp(X, H, weights)


def endless(x, w):
    while True:
        x = x.astype(x.dtype, copy=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ np.broadcast_to(w[:, :1], (6, 2**26)),
        lambda x, w: x @ np.broadcast_to(W[:, :1], (6, 2**26)),
        lambda x, w: x * np.broadcast_to(w[0, 0], (2**14, 2**14, 1, 1)),
        lambda x, w: np.broadcast_to(x[:, :1], (x.shape[0], 10**19)),
        lambda x, w: np.broadcast_to(w[0, 0], (x.shape[0], 2**23, 4)),
        lambda x, w: np.repeat(x, 10**7, -1),
        lambda x, w: np.repeat(w, 10**7, -1),
        lambda x, w: np.broadcast_to(x[:, :1, None], (x.shape[0], 2**13, 1)) * np.ones(2**13),
        lambda x, w: np.concatenate([np.broadcast_to(x[:, :1], (x.shape[0], 2**23))] * 9, -1),
        lambda x, w: np.broadcast_to(x[:, :1, None], (x.shape[0], 1, 2**23))[:, [0] * 9],
        lambda x, w: np.broadcast_to(w[0, 0], (2**20, 1)) @ np.broadcast_to(w[0, 0], (1, 2**20)),
        lambda x, w: np.broadcast_to(w[0, 0], (2**12, 2**12, 2, 2)).sum(-1),
        lambda x, w: np.array_split(x, 10**8, -1),
    ],
)
def test_a_huge_value_is_refused_in_little_memory_at_its_line(function):
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        with pytest.raises(rnnl.Unimplemented, match="too large") as caught:
            rnnl.Cell(lambda x, h, w: (function(x, w), h)).scan(X, H, W)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


def test_limits_that_are_found_late_name_the_busiest_line():
    def step(x, h, w):
        for _ in range(300):
            h = np.sin(h)
        return x + h, h

    with pytest.raises(rnnl.Unimplemented, match=f"py:{step.__code__.co_firstlineno + 2}: the step is too large"):
        rnnl.Cell(step).scan(X, H, W)
    with pytest.raises(rnnl.Unimplemented, match=f"py:{endless.__code__.co_firstlineno + 2}: .*too large"):
        rnnl.Cell(lambda x, h, w: endless(x, w)).scan(X, H, W)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: x.mean(0), "mean"),
        (lambda x: np.std(x), "std"),
        (lambda x: x.min(0), "min"),
        (lambda x: np.linalg.norm(x, axis=0), "norm"),
        (lambda x: ops.layer_norm(x.T), "ops.layer_norm"),
        (lambda x: ops.softmax(x.T), "ops.softmax"),
        (lambda x: np.stack([x, x.T]), "stack"),
        (lambda x: np.flip(x, 0), "flip"),
    ],
)
def test_a_refusal_names_what_the_user_wrote(function, name):
    with pytest.raises(rnnl.Unimplemented, match=rf"py:\d+: (a )?{name}\b") as caught:
        rnnl.Cell(lambda x, h, w: (function(x), h)).scan(X, H, W)
    assert " sum" not in str(caught.value) and " max" not in str(caught.value)
