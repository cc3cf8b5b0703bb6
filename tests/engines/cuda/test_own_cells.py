"""Users' own cells on the GPU engine: programs of shapes that no built-in cell has."""

import ml_dtypes
import numpy as np
import pytest
from helpers.random_cells import assert_agree, check_cell, leaves

import rnnl
from rnnl import ops

STEPS, BATCH, HEADS, EACH = 4, 9, 3, 5
WIDTH = HEADS * EACH


def headed(x, state, w):
    """Heads, more planes than a block sums at once, a norm, a shift, and a weight that is read twice."""
    h, c = state
    mixed = np.einsum("nhi,hio->nho", h.reshape(-1, HEADS, EACH), w["heads"]).reshape(-1, WIDTH)
    parts = np.split(np.tanh(mixed) @ w["wide"] + x @ w["wide"], 6, -1)
    c = ops.sigmoid(sum(parts[1:])) * np.concatenate([c[:, 1:], c[:, :1]], -1) + parts[0] * w["gain"]
    h = ops.layer_norm(c, eps=0.1)
    return h * w["gain"], (h, c)


def without_a_recurrent_product(x, state, w):
    keep, new = np.split(x @ w["wide"][:, : 2 * WIDTH], 2, -1)
    h = state[0] + ops.sigmoid(keep) * (new - state[0])
    return h, (h, state[1] * w["gain"])


def arguments(dtype=np.float32, steps=STEPS):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.uniform(-0.5, 0.5, shape).astype(dtype)

    weights = {"heads": draw(HEADS, EACH, EACH), "wide": draw(WIDTH, 6 * WIDTH), "gain": draw(WIDTH)}
    return draw(steps, BATCH, WIDTH), (draw(BATCH, WIDTH), draw(BATCH, WIDTH)), weights


def trained(cell, engine, dtype):
    x, state, weights = arguments(dtype)
    mask, resets = np.random.default_rng(1).random((2, STEPS, BATCH)) < [[[0.8]], [[0.2]]]
    results, pullback = cell.vjp(x, state, weights, mask=mask, resets=resets, engine=engine)
    return [array.astype(np.float64) for array in leaves([results, pullback(x, state)])]


@pytest.mark.parametrize("seed", [1, 6, 13, 21, 147])
def test_random_cells(gpu_engine, seed):
    check_cell(seed, gpu_engine, batch=11)


@pytest.mark.parametrize(
    ("step", "dtype", "tolerance"),
    [(headed, np.float32, 5e-5), (headed, ml_dtypes.bfloat16, 3e-2), (without_a_recurrent_product, np.float16, 4e-3)],
)
def test_each_type_agrees_with_the_cpu(gpu_engine, step, dtype, tolerance):
    cell = rnnl.Cell(step)
    assert_agree(trained(cell, gpu_engine, dtype), trained(cell, "cpu", dtype), tolerance)


def trained_by_primitives(cell, engine, interval):
    """The name of the backward implementation, and all that both passes write."""
    x, state, weights = arguments(steps=7)
    data = {"src_layer": x, "src_iter.0": state[0], "src_iter.1": state[1], "seq_lengths": np.arange(BATCH) % 8}
    data |= {f"weights.{name}": it for name, it in weights.items()} | {"diff_dst_layer": x}
    attr, rows = rnnl.PrimitiveAttr(), rnnl.MemoryDesc((BATCH, WIDTH), "f32", "nc")
    attr.set_checkpoint_interval(interval)
    tensors = {
        "src_layer": rnnl.MemoryDesc(x.shape, "f32", "tnc"),
        "src_iter": (rows, rows),
        "weights": {
            n: rnnl.MemoryDesc(it.shape, "f32", strides=np.array(it.strides) // 4) for n, it in weights.items()
        },
        "seq_lengths": rnnl.MemoryDesc((BATCH,), "s32", "x"),
    }
    memories = {}
    for desc in (
        cell.forward_desc("forward_training", "right2left", **tensors),
        cell.backward_desc("backward", "right2left", **tensors),
    ):
        pd = rnnl.PrimitiveDesc(desc, engine, attr)
        for name in set(pd.args) - memories.keys():
            memories[name] = rnnl.Memory(pd.arg_desc(name), engine)
            if name in data:
                rnnl.reorder(data[name], memories[name])
        rnnl.Primitive(pd).execute(rnnl.Stream(engine), {name: memories[name] for name in pd.args})
    return pd.impl_info, [np.float64(memories[name].numpy()) for name in sorted(memories.keys() - {"workspace"})]


def normed(x, state, w):
    h, c = state
    c = 0.5 * np.concatenate([c[:, 1:], c[:, :1]], -1) + (x + h) @ w["wide"][:, :WIDTH]
    return np.tanh(c), (ops.layer_norm(c, eps=0.1) * w["gain"], c)


@pytest.mark.parametrize(("step", "path"), [(normed, "gpu:persistent"), (headed, "gpu:steps")])
def test_checkpoints(gpu_engine, step, path):
    found, results = trained_by_primitives(cell := rnnl.Cell(step), gpu_engine, 3)
    assert found == path
    assert_agree(results, trained_by_primitives(cell, rnnl.Engine("cpu"), 0)[1], 5e-5)


def test_without_a_recurrent_product_all_steps_are_one_launch(interpreter):
    cell, launches = rnnl.Cell(without_a_recurrent_product), []
    for steps in (2, 9):
        with interpreter.counting() as found:
            cell.vjp(*arguments(steps=steps), engine="gpu")[1]()
        launches.append(found["kernels"])
    assert launches[0] == launches[1] > 0
