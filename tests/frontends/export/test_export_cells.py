"""Cell.export, called as C calls it, against the cell's scan."""

import ml_dtypes
import numpy as np
import pytest
from helpers.exports import Exported, needs_a_linker
from helpers.models.stacks import noise

import rnnl
from rnnl import ops

pytestmark = needs_a_linker
T, N, C, H = 6, 3, 5, 20
DECAY = np.linspace(0.1, 0.9, H, dtype="f4")


def exported(cell, folder, best_isa, *arguments, **options):
    cell.export(folder / "own", *arguments, targets=[best_isa], **options)
    return Exported(folder / "own")


@rnnl.Cell
def skew(x, h, w):
    h = DECAY * h + 0.5 * np.tanh(x @ w["w"] + h @ (w["u"] - w["u"].T) + w["b"])
    return h, h


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_preludes_captured_arrays_and_types(dtype, tmp_path, best_isa):
    w = {"w": noise(H, C).astype(dtype).T, "u": (0.3 * noise(H, H)).astype(dtype), "b": noise(H).astype(dtype)}
    x, h = noise(T, N, C).astype(dtype), noise(N, H).astype(dtype)
    library = exported(skew, tmp_path, best_isa, x[:1, :1], h[:1], w, reverse=True)
    assert library.fields == ["x", "y", "state", "lengths"]
    for lengths in (None, [6, 0, 2]):
        y, final = skew.scan(x, h, w, lengths=lengths, reverse=True)
        got = library(T, N, x=x, y=np.ones(y.shape), state=h, lengths=lengths)
        np.testing.assert_allclose(got["y"], y.astype("f4"), atol=1e-6)
        np.testing.assert_allclose(got["state"].astype(final.dtype).astype("f4"), final.astype("f4"), atol=1e-6)


def test_nests_axes_and_constants(tmp_path, best_isa):
    @rnnl.Cell
    def step(x, state, w, memory):
        (key, value), matrix, count = x, state["matrix */ #error"], state["count"]
        matrix = 0.9 * matrix + key[:, :, None] * value[:, None, :]
        read = np.einsum("nk,nkv->nv", key, matrix) @ w
        attended = np.einsum("ns,nsh->nh", ops.softmax(np.einsum("nh,nsh->ns", read, memory)), memory)
        return [attended, read.sum(-1)], {"matrix */ #error": matrix, "count": count + 1}

    x, w, memory = (noise(T, N, 16), noise(T, N, 24)), 0.1 * noise(24, H), noise(N, 7, H)
    state = {"matrix */ #error": noise(N, 16, 24), "count": noise(N)}
    library = exported(step, tmp_path, best_isa, x, state, w, constants=memory)
    assert library.fields == ["x_0", "x_1", "y_0", "y_1", "state_0", "state_1", "constants", "lengths"]
    assert "#error" not in library.header
    y, final = step.scan(x, state, w, constants=memory)
    given = dict(zip(library.fields, [*x, *map(np.zeros_like, y), *state.values(), memory]))
    got = library(T, N, **given)
    for name, wanted in zip(library.fields[2:], [*y, *final.values()]):
        np.testing.assert_allclose(got[name], wanted, atol=1e-5)


def test_a_bad_index_is_a_status(tmp_path, best_isa):
    @rnnl.Cell
    def step(token, h, table):
        h = np.tanh(table[token] + h)
        return np.argmax(h @ table.T, -1), h

    tokens, h, table = np.arange(T * N).reshape(T, N) % 9, noise(N, H), noise(9, H)
    library = exported(step, tmp_path, best_isa, tokens, h, table)
    np.testing.assert_array_equal(library(T, N, x=tokens, y=tokens, state=h)["y"], step.scan(tokens, h, table)[0])
    x = np.where(np.arange(T)[:, None] == 4, 9, tokens).astype("f4")
    arrays = {"x": x, "y": x.copy(), "state": h}
    assert library.status(library.context(T, N), T, N, **arrays) == "BAD_INDEX"
    assert library.status(library.context(T, N), T, N, **arrays, lengths=np.full(N, 4, "i4")) == "OK"
