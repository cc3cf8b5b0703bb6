"""What a call asks of the driver and of the device, counted on the interpreter. None of this measures speed."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.problems import make

import rnnl
from rnnl.engines.memory.memory import address_of


def prepared(problem, path, prop="forward_inference", **options):
    return harness.Pass(problem, prop, harness.Setup(path, "gpu", user_scratchpad=False, **options))


@pytest.mark.parametrize("path", ["steps", "persistent"])
@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
def test_after_one_call_no_t_or_n_builds_a_graph_or_waits(interpreter, path, prop):
    base = make("lstm", validity="seq_lengths")
    forward = prepared(base, path, prop.replace("backward", "forward_training"), runtime_dims=True)
    backward = prepared(base, path, prop, runtime_dims=True) if prop == "backward" else None
    for number, (steps, batch) in enumerate([(1, 1), (7, 3), (3, 41), (45, 2), (2, 9), (7, 3), (29, 1)]):
        problem = replace(base, steps=steps, batch=batch)
        data = problem.data()
        args = forward.memories(data)
        calls = [(forward, args)]
        calls += [(backward, backward.memories(data) | {"workspace": args["workspace"]})] if backward else []
        with interpreter.counting() as found:
            for run, given in calls:
                run.primitive.execute(forward.stream, given)
        if number:
            assert found["new_graph"] == found["device waits"] == found["stream waits"] == 0
            assert found["launch"] + found["replay"] <= 15 * len(calls)
        results = {name: given[name].numpy() for name in ("diff_src_layer" if backward else "dst_layer",)}
        harness.assert_close(results, oracle.train(problem, data))


@pytest.mark.parametrize("data_type", ["f32", "bf16"])
@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
def test_a_step_of_64_rows_reads_the_weights_twice(interpreter, data_type, prop):
    problem = make("lstm", steps=2, batch=64, hidden=32, data_type=data_type)
    if prop == "backward":
        call = harness.training_calls(problem, "steps", engine="gpu")[1]
    else:
        call = harness.inference_call(problem, "steps", engine="gpu")
    weights = call.args["weights_iter"]
    before = interpreter.machine.loaded_from(address_of(weights))
    call.run()
    loaded = interpreter.machine.loaded_from(address_of(weights)) - before
    assert loaded == 2 * problem.steps * weights.desc.size


@pytest.mark.parametrize("path", ["steps", "persistent"])
@pytest.mark.parametrize("validity", ["seq_lengths", "mask"])
def test_work_follows_the_valid_steps(interpreter, path, validity):
    problem = make(
        "lstm", "bidirectional_sum", steps=8, batch=32, input=32, hidden=32, data_type="bf16", validity=validity
    )

    def counts(lengths):
        data = problem.data(**{validity: np.arange(8)[:, None] < lengths if validity == "mask" else lengths})
        with interpreter.counting() as found:
            results = harness.train(problem, path, data, engine="gpu")
        harness.assert_close(results, oracle.train(problem, data), data_type="bf16")
        return found

    half, full = map(counts, [np.random.default_rng(0).permutation(np.repeat([1, 2, 5, 8], 8)), np.full(32, 8)])
    assert half["mma"] <= 0.5 * full["mma"]
    assert all(half[name] <= 0.85 * full[name] for name in ("loaded", "stored"))  # copies still cover the padding


def normed(x, h, w):
    h = rnnl.ops.layer_norm(np.tanh(x @ w["in"] + h @ w["back"]), eps=0.1) + np.concatenate([h[:, 1:], h[:, :1]], -1)
    return h, h


def test_a_users_small_cell_trains_in_launches_that_do_not_grow_with_t(interpreter):
    rng, cell, launches = np.random.default_rng(0), rnnl.Cell(normed), []
    weights = {name: rng.normal(size=(20, 20)).astype(np.float32) for name in ("in", "back")}
    for steps in (2, 9):
        x = rng.normal(size=(steps, 3, 20)).astype(np.float32)
        with interpreter.counting() as found:
            cell.vjp(x, x[0], weights, engine="gpu")[1](x)
        launches.append(found["kernels"])
    assert launches[0] == launches[1] > 0
