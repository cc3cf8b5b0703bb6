"""What cannot be compiled is refused at once, with the operation, the user's file and line, and advice."""

import contextlib
import itertools
import math
import statistics

import numpy as np
import pytest
from helpers.numpy_loop import check_step, drawn

import rnnl
from rnnl import ops

pytestmark = pytest.mark.usefixtures("reference")

X, H, W = drawn((2, 4, 4), (4, 4), (4, 4))  # N equals the width, so that NumPy itself would mix the rows
OUTSIDE = np.zeros((4, 4))
REFUSED = [
    (lambda x, w: x if x.sum(-1) > 0 else -x, "branching on a value"),
    (lambda x, w: max(x, 0), "branching on a value"),
    (lambda x, w: x if w[0, 0] else -x, "branching on a value"),
    (lambda x, w: x * math.exp(w[0, 0]), "turning a value into a number"),
    (lambda x, w: np.asarray(x), "plain array"),
    (lambda x, w: x * statistics.fmean(w[0]), "turning a value into a number"),
    (lambda x, w: x.tolist(), "ndarray.tolist"),
    (lambda x, w: np.cumprod(x, -1), "np.cumprod"),
    (lambda x, w: np.arctan(x), "np.arctan"),
    (lambda x, w: OUTSIDE[x.argmax(-1)], "take the table from the step's weights"),
    (lambda x, w: np.take(OUTSIDE, x.argmax(-1), 0), "take the table from the step's weights"),
    (lambda x, w: np.take(w, x.argmax(-1), 0, mode="clip"), "np.take with these arguments"),
    (lambda x, w: x[:, x.argmax(-1)], "take_along_axis"),
    (lambda x, w: w[x.argmax(-1), [0, 1, 2, 3]], "advanced indexing"),
    (lambda x, w: x.argmax(), "mixes rows"),
    (lambda x, w: x.cumsum(0), "mixes rows"),
    (lambda x, w: (x > 0).any(), "mixes rows"),
    (lambda x, w: np.take_along_axis(x, x.argmax(-1, keepdims=True), 0), "rows of the batch"),
    (lambda x, w: np.tril(x), "a triangle"),
    (lambda x, w: x @ np.linalg.inv(w), "np.inv"),
    (lambda x, w: np.exp(x, where=x > 0), "np.exp with where"),
    (lambda x, w: x.max(-1, initial=0), "np.max with these arguments"),
    (lambda x, w: x.reshape(-1, 2, 2, order="F"), "np.reshape with these arguments"),
    (lambda x, w: x**x, "exponent"),
    (lambda x, w: x * 1j, "complex"),
    (lambda x, w: x * np.ma.ones(4), "MaskedArray"),
    (lambda x, w: np.repeat(x, 10**12, -1), "too large"),
    (lambda x, w: x[x > 0], "indexing by an array"),
    (lambda x, w: x[:, :0] + 1, "without elements"),
    (lambda x, w: x - x.mean(0), "mixes rows"),
    (lambda x, w: x / x.max(), "mixes rows"),
    (lambda x, w: x - x.sum(-1), "mixes rows"),
    (lambda x, w: x + x.T, "mixes rows"),
    (lambda x, w: x + w, "mixes rows"),
    (lambda x, w: x + OUTSIDE, "mixes rows"),
    (lambda x, w: np.split(x, 2), "mixes rows"),
    (lambda x, w: x @ x.T, "mixes rows"),
    (lambda x, w: x @ x, "rows of the batch"),
    (lambda x, w: w @ x, "rows of the batch"),
    (lambda x, w: x[0] + x, "rows of the batch"),
    (lambda x, w: x[::-1], "rows of the batch"),
    (lambda x, w: np.roll(x, 1, 0), "rows of the batch"),
    (lambda x, w: np.concatenate([x, x]), "rows of the batch"),
    (lambda x, w: x.reshape(-1, 2), "rows of the batch"),
    (lambda x, w: x.reshape(4, 2, 2), "rows of the batch"),
    (lambda x, w: x.flatten(), "rows of the batch"),
    (lambda x, w: x / x.shape[0], "batch size"),
    (lambda x, w: x / np.sqrt(x.shape[0]), "batch size"),
    (lambda x, w: x / len(x), "batch size"),
    (lambda x, w: x / x.size, "batch size"),
    (lambda x, w: x + np.ones(x.shape), "batch size"),
    (lambda x, w: x if x.shape[0] == 1 else -x, "batch size"),
    (lambda x, w: x * {4: 2}.get(x.shape[0], 1), "batch size"),
    (lambda x, w: x * (x.shape[0] & 1), "batch size"),
    (lambda x, w: x @ np.negative(w, out=w), "changing weights"),
    (lambda x, w: np.add(x, 1, out=OUTSIDE), "an array from outside"),
]


@pytest.mark.parametrize(("function", "operation"), REFUSED)
def test_a_refusal_names_the_operation_the_line_and_a_way_out(function, operation):
    with pytest.raises(rnnl.Unimplemented, match=r"cannot be compiled; \w+") as caught:
        rnnl.Cell(lambda x, h, w: (function(x, w), h)).scan(X, H, W)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert operation in str(caught.value)


def test_a_refusal_that_the_step_swallows_is_raised_all_the_same():
    def step(x, h, w):
        with contextlib.suppress(Exception):
            x = np.sort(x)
        return x, h

    with pytest.raises(rnnl.Unimplemented, match=r"np\.sort"):
        rnnl.Cell(step).scan(X, H, W)


def test_steps_that_differ_from_call_to_call_are_refused_with_their_file():
    rng, numbers, buffer, count, kept = np.random.default_rng(0), itertools.count(), np.zeros(4), np.zeros(1), []
    functions = [
        lambda x: x * rng.random(4),
        lambda x: x * rng.random(),
        lambda x: x + next(numbers),
        lambda x: x * rng.random(out=buffer),
        lambda x: x + np.add(count, 1, out=count),
        lambda x: kept.append(x) or x + kept[0],
    ]
    for function in functions:
        with pytest.raises(rnnl.Unimplemented, match=r"from call to call|from an earlier call") as caught:
            rnnl.Cell(lambda x, h, w, function=function: (function(x), h)).scan(X, H, W)
        assert str(caught.value).startswith(__file__)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, h, w: h, "a pair"),
        (lambda x, h, w: (h, (h, h)), "new state"),
        (lambda x, h, w: (h, None), "new src_iter"),
        (lambda x, h, w: (h, h[:, :2]), "the old one's shape"),
        (lambda x, h, w: (w, h), "first axis is the batch"),
        (lambda x, h, w: (x @ w[:3], h), "lengths differ"),
        (lambda x, h, w: (x + w[0, :3], h), "do not broadcast"),
    ],
)
def test_a_step_that_contradicts_itself_is_invalid(step, message):
    with pytest.raises(rnnl.InvalidArguments, match=message):
        rnnl.Cell(step).scan(X, H, W)


def repeated(count, function):
    def step(x, h, w):
        for number in range(count):
            h, w = function(number, x, h, w)
        return h, h @ w

    return step


@pytest.mark.parametrize(
    "step",
    [
        repeated(10**9, lambda n, x, h, w: (h + x, w)),
        repeated(300, lambda n, x, h, w: (np.sin(h), w)),
        repeated(150, lambda n, x, h, w: (np.tanh(h @ w + n), w)),
        repeated(10**9, lambda n, x, h, w: (h, w @ w)),
        repeated(2000, lambda n, x, h, w: (h, np.tanh(w))),
    ],
    ids=["endless", "one large kernel", "many kernels", "many preludes", "deep weights"],
)
def test_a_step_that_is_too_large_is_refused(step):
    with pytest.raises(rnnl.Unimplemented, match="too large") as caught:
        rnnl.Cell(step).scan(X, H, W)
    assert str(caught.value).startswith(__file__)


def test_a_highway_cell_of_depth_30_is_within_the_limits():
    def step(x, h, layers):
        for u, b in layers:
            new, transform, carry = np.split(ops.layer_norm(np.concatenate([x, h], -1) @ u) + b, 3, -1)
            h = np.tanh(new) * ops.sigmoid(transform) + h * ops.sigmoid(carry)
        return h, h

    check_step(step, *drawn((1, 2, 4), (2, 4), [[(8, 12), (12,)]] * 30))
