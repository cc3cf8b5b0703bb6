"""A memory whose length varies from call to call."""

import numpy as np
import pytest
from helpers.numpy_loop import assert_near, check_step, drawn, loop

import rnnl
from rnnl import ops
from rnnl.cells.recording import records
from rnnl.engines.cpu.target import jit

T, N, H = 3, 2, 24


def attention(x, state, w, source):
    h, coverage = state
    scores = np.einsum("nsc,nc->ns", source["memory"], h) - coverage
    weights = ops.softmax(np.where(source["mask"] > -0.5, scores, -1e9))
    h = np.tanh(x + np.einsum("ns,nsc->nc", weights, source["memory"]) @ w)
    return (h, weights), (h, coverage + weights)


def monotonic(x, state, w, source):
    h, place = state
    moved = np.concatenate([np.zeros_like(place[:, :1]), place[:, :-1]], 1)
    place = ops.softmax(moved + (source["memory"] @ h[:, :, None])[..., 0]).cumsum(-1)
    h = np.tanh(x + (place[..., None] * source["memory"]).mean(1) @ w)
    return np.take_along_axis(source["memory"], place.argmin(-1)[:, None, None], 1), (h, place)


def arguments(length):
    return drawn((T, N, H), [(N, H), (N, length)], (H, H), {"memory": (N, length, H), "mask": (N, length)})


@pytest.mark.parametrize("step", [attention, monotonic])
def test_a_third_length_compiles_nothing(step, monkeypatch):
    kernels, load = set(), jit.load
    monkeypatch.setattr(jit, "load", lambda name, *rest: kernels.add(name) or load(name, *rest))
    for length in (11, 7):
        check_step(step, *arguments(length))
    known, new = set(kernels), {}
    assert known
    for length in (3, 5, 16, 17, H, 40, 64, 100):
        check_step(step, *arguments(length))
        new[length], known = len(kernels - known), set(kernels)
    assert not any(new.values()), new


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("step", [attention, monotonic])
def test_the_shortest_memories(step, length):
    check_step(step, *arguments(length))


@pytest.mark.usefixtures("reference")
def test_many_lengths_in_turn_are_traced_once(monkeypatch):
    cell = rnnl.Cell(lambda x, h, w, memory: (x + memory.mean(1) * memory.shape[1], h))
    for is_known in (False, True):
        if is_known:
            monkeypatch.delattr(records, "trace_of")
        for length in range(1, 130):
            x, h, memory = drawn((1, N, 2), (N, 2), (N, length, 2))
            assert_near(cell.scan(x, h, None, constants=memory), loop(cell, x, h, None, memory))
