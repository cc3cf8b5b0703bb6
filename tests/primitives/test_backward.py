"""Accumulation of gradients, and the workspace with its stamp."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.harness import (
    REFERENCE,
    WEIGHT_GRADIENTS,
    Pass,
    Setup,
    assert_close,
    assert_identical,
    check,
    primitive_desc,
    training_calls,
    without_weight_gradients,
)
from helpers.problems import VARIANTS, make

import rnnl


@pytest.mark.parametrize("checkpoint", [0, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_twice_gives_twice_the_weight_gradients(isa, variant, checkpoint):
    problem = make(variant, "bidirectional_concat", layers=2, validity="seq_lengths")
    _, backward = training_calls(problem, isa, checkpoint=checkpoint)
    once, twice = backward.run(), backward.run()
    assert_identical(without_weight_gradients(twice), once)
    expected = oracle.train(problem, problem.data())
    assert_close(twice, {name: value * (1 + (name in WEIGHT_GRADIENTS)) for name, value in expected.items()})


@pytest.mark.parametrize("checkpoint", [0, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_overwrite_gives_the_gradient_once_even_over_nan(isa, variant, checkpoint):
    problem = make(variant, "bidirectional_concat", layers=2, validity="seq_lengths")
    _, backward = training_calls(problem, isa, checkpoint=checkpoint, overwrite=True)
    assert np.isnan(backward.args["diff_weights_iter"].numpy()).all()
    once = backward.run()
    assert_close(once, oracle.train(problem, problem.data()))
    assert_identical(backward.run(), once)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0)])
def test_an_empty_problem_adds_nothing(isa, steps, batch):
    _, backward = training_calls(make("peephole_projection", steps=steps, batch=batch), isa)
    for name in WEIGHT_GRADIENTS:
        backward.args[name].numpy()[...] = 3
    results = backward.run()
    assert all((results[name] == 3).all() for name in WEIGHT_GRADIENTS)


@pytest.mark.parametrize("layers", [3, 4])
@pytest.mark.parametrize("direction", ["bidirectional_concat", "bidirectional_sum"])
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if "augru" not in variant])
def test_deep_bidirectional_stacks(isa, variant, direction, layers):
    check(make(variant, direction, layers=layers), isa)


def test_many_forward_passes_may_be_outstanding(isa):
    problem, setup = make("lstm", layers=2, validity="mask"), Setup(isa, user_scratchpad=False)
    forward = Pass(problem, "forward_training", setup)
    backward = Pass(problem, "backward", setup, hint=forward.pd)
    batches = [replace(problem, seed=seed).data() for seed in range(3)]
    calls = [forward.prepare(data) for data in batches]
    outputs = [call.run() for call in calls]
    for i in (1, 0, 2):
        gradients = backward.prepare(batches[i] | outputs[i], calls[i].buffers["workspace"]).run()
        assert_close(gradients, oracle.train(problem, batches[i]))


def test_a_workspace_can_be_moved(isa):
    problem = make("gru")
    forward, backward = training_calls(problem, isa)
    tape = forward.buffers["workspace"].bytes
    moved = np.zeros(tape.size + 100, np.uint8)[3:]
    moved[: tape.size] = tape
    tape[:] = 0
    backward.owner.primitive.execute(backward.owner.stream, backward.args | {"workspace": moved})
    assert_close(backward.results(), oracle.train(problem, problem.data()))


@pytest.mark.parametrize("fill", [0, 0xFF])
def test_a_workspace_that_was_never_filled_is_refused(isa, fill):
    _, backward = training_calls(make("lstm"), isa)
    assert "workspace" in backward.refusal(workspace=np.full(backward.args["workspace"].desc.size, fill, np.uint8))


def test_a_short_or_missing_workspace_is_refused(isa):
    for call in training_calls(make("lstm"), isa):
        assert "workspace" in call.refusal(workspace=call.buffers["workspace"].bytes[:-1])
        assert "workspace" in call.refusal(without=["workspace"])


@pytest.mark.parametrize(
    ("change", "options"),
    [
        ({"cell": "lbr_gru"}, {}),
        ({"direction": "right2left"}, {}),
        ({"steps": 6}, {}),
        ({"steps": 3, "batch": 5}, {}),
        ({"hidden": 20}, {}),
        ({"input": 8}, {}),
        ({"repeat": True}, {}),
        ({"seed": 1}, {}),  # another mask
        ({}, {"checkpoint": 2}),
    ],
    ids=str,
)
def test_the_workspace_of_another_problem_is_refused(best_isa, change, options):
    problem = make("gru", validity="mask")
    _, backward = training_calls(problem, best_isa)
    other, _ = training_calls(replace(problem, **change), best_isa, **options)
    roomy = np.concatenate([other.buffers["workspace"].bytes, np.zeros(backward.args["workspace"].desc.size, np.uint8)])
    assert "workspace" in backward.refusal(workspace=roomy)


def test_the_workspace_of_the_reference_is_refused_by_a_tuned_kernel(isa):
    _, backward = training_calls(make("gru"), isa)
    reference, _ = training_calls(make("gru"), REFERENCE)
    roomy = np.concatenate([reference.buffers["workspace"].bytes, backward.buffers["workspace"].bytes])
    assert "workspace" in backward.refusal(workspace=roomy)


def test_a_bound_backward_checks_the_stamp_on_every_run(best_isa):
    forward, backward = training_calls(make("lstm"), best_isa, overwrite=True)
    bound = backward.bind()
    first = backward.run(bound)
    forward.buffers["workspace"].bytes[:] = 0
    assert "workspace" in backward.refusal(bound)
    forward.run()
    assert_identical(backward.run(bound), first)


@pytest.mark.parametrize(("steps", "batch", "hidden"), [(50, 32, 256), (100, 1, 64), (25, 7, 100), (4000, 16, 256)])
def test_an_lstm_workspace_is_at_most_half_of_onednns(isa, steps, batch, hidden):
    problem = make("lstm", steps=steps, batch=batch, input=hidden, hidden=hidden)
    workspace = primitive_desc(problem, "forward_training", Setup(isa)).arg_desc("workspace")
    assert workspace.size <= 7.5 * steps * batch * hidden * 4


@pytest.mark.parametrize("checkpoint", [0, 3])
def test_both_passes_describe_the_same_workspace(isa, checkpoint):
    problem, setup = make("projection", "bidirectional_sum", layers=2), Setup(isa, checkpoint=checkpoint)
    forward = primitive_desc(problem, "forward_training", setup)
    backward = primitive_desc(problem, "backward", setup, hint=forward)
    workspace = forward.query("workspace_md")
    assert workspace == backward.query("workspace_md") == rnnl.MemoryDesc((workspace.size,), "u8", "x")
    assert backward.attr.get_checkpoint_interval() == checkpoint


@pytest.mark.parametrize(
    ("change", "prop"),
    [({}, "forward_inference"), ({"cell": "lbr_gru"}, "forward_training"), ({"batch": 4}, "forward_training")],
    ids=str,
)
def test_a_hint_for_another_problem_is_refused(best_isa, change, prop):
    hint = primitive_desc(replace(make("gru"), **change), prop, Setup(best_isa))
    with pytest.raises(rnnl.InvalidArguments, match="hint"):
        primitive_desc(make("gru"), "backward", Setup(best_isa), hint=hint)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("hidden", [15, 17, 47, 100])
@pytest.mark.parametrize(("steps", "channels"), [(1, 90), (60, 5)])
def test_plain_gradients_of_any_width_however_threads_divide_them(steps, channels, hidden, overwrite, isa):
    problem = make("lbr_gru", steps=steps, batch=5, input=channels, hidden=hidden)
    harness.check(problem, isa, layout="plain", threads=3, overwrite=overwrite)
