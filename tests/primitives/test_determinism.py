"""What stays the same, bit for bit, across thread counts, runs and checkpoint intervals."""

import pytest
from helpers.harness import (
    THREADS,
    Pass,
    Setup,
    assert_close,
    assert_identical,
    check,
    infer,
    primitive_desc,
    train,
    without_weight_gradients,
)
from helpers.problems import KINDS, SMOOTH, make

# Threads may share out the channels, the rows or the directions, so each of these is plentiful once.
SHAPES = {
    "wide": {"steps": 4, "batch": 2, "input": 70, "hidden": 270},
    "tall": {"steps": 5, "batch": 67, "hidden": 70, "validity": "seq_lengths"},
    "deep": {"direction": "bidirectional_sum", "steps": 24, "batch": 13, "hidden": 50, "layers": 2, "validity": "mask"},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("variant", ["tanh", "lstm", "peephole_projection", "gru", "lbr_gru", "augru", "lbr_augru"])
def test_thread_count_changes_only_the_rounding_of_weight_gradients(isa, variant, shape):
    problem = make(variant, **SHAPES[shape])
    data = problem.data()
    outputs, alone = infer(problem, isa, data, threads=1), check(problem, isa, data, threads=1)
    for threads in THREADS[1:]:
        assert_identical(infer(problem, isa, data, threads=threads), outputs, f"{threads} threads")
        results = train(problem, isa, data, threads=threads)
        assert_identical(without_weight_gradients(results), alone, f"{threads} threads")
        assert_close(results, alone, f"{threads} threads")


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("variant", ["peephole_projection", "augru"])
def test_runs_are_identical(isa, variant, threads):
    problem = make(variant, "bidirectional_concat", steps=12, batch=37, input=40, hidden=100, validity="seq_lengths")
    first = train(problem, isa, threads=threads)
    for _ in range(3):
        assert_identical(train(problem, isa, threads=threads), first)


@pytest.mark.parametrize(("variant", "direction"), KINDS)
def test_checkpoints_change_only_the_rounding_of_weight_gradients(isa, variant, direction):
    seed = KINDS.index((variant, direction))
    validity = (None, "seq_lengths", "mask")[seed % 3]
    problem = make(variant, direction, steps=12, batch=5, layers=1 + seed // 3 % 3, validity=validity, repeat=seed > 20)
    whole = train(problem, isa)
    for interval in (1, 4, 5, 12, 100):
        results = train(problem, isa, checkpoint=interval)
        assert_identical(without_weight_gradients(results), whole, f"interval {interval}")
        assert_close(results, whole, f"interval {interval}")


@pytest.mark.parametrize("variant", SMOOTH[::2])
def test_checkpoints_across_chunks(isa, variant):
    problem = make(variant, "bidirectional_concat", steps=100, batch=9, validity="seq_lengths")
    whole = check(problem, isa)
    for interval in (7, 64):
        results = train(problem, isa, checkpoint=interval, threads=3, layout="plain")
        assert_identical(without_weight_gradients(results), whole, f"interval {interval}")
        assert_close(results, whole, f"interval {interval}")


def test_checkpoints_need_a_tenth_of_the_memory(isa):
    problem = make("lstm", steps=4000, batch=16, input=256, hidden=256)

    def memory(interval):
        setup = Setup(isa, checkpoint=interval)
        forward = primitive_desc(problem, "forward_training", setup)
        backward = primitive_desc(problem, "backward", setup, hint=forward)
        return forward.arg_desc("workspace").size + max(pd.arg_desc("scratchpad").size for pd in (forward, backward))

    assert memory(64) <= memory(0) / 10


def test_backward_may_use_other_threads_and_layouts_than_forward(isa):
    problem = make("lstm", "bidirectional_concat", steps=9, batch=33, hidden=70, layers=2, validity="seq_lengths")
    data = problem.data()
    forward = Pass(problem, "forward_training", Setup(isa, threads=3)).prepare(data)
    outputs = forward.run()
    backward = Pass(problem, "backward", Setup(isa, threads=1, layout="other", runtime_dims=True))
    gradients = backward.prepare(data | outputs, forward.buffers["workspace"]).run()
    assert_close(gradients, train(problem, isa, data))
