"""Sequence lengths, masks, and problems with nothing in them."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import (
    WEIGHT_GRADIENTS,
    assert_close,
    assert_identical,
    check,
    infer,
    inference_call,
    train,
    training_calls,
)
from helpers.problems import KINDS, VARIANTS, make

MASK = np.array([[1, 1, 1, 1, 1], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1]]).T

each_kind = pytest.mark.parametrize(("variant", "direction"), KINDS)


def one_row(tensors, row, length):
    def cut(name, value):
        if name.removeprefix("diff_") in ("src_layer", "dst_layer", "attention"):
            return value[:length, row : row + 1]
        return value[:, :, row : row + 1] if "src_iter" in name or "dst_iter" in name else value

    return {name: cut(name, value) for name, value in tensors.items()}


def assert_states_pass_through(problem, data, results):
    for state in ("iter", "iter_c") if problem.cell == "lstm" else ("iter",):
        np.testing.assert_array_equal(results[f"dst_{state}"], data[f"src_{state}"])
        np.testing.assert_array_equal(results[f"diff_src_{state}"], data[f"diff_dst_{state}"])
    for name in results.keys() & {"dst_layer", "diff_src_layer", "diff_attention", *WEIGHT_GRADIENTS}:
        assert not results[name].any(), name


@each_kind
def test_unsorted_lengths_equal_each_row_alone(isa, variant, direction):
    problem, lengths = make(variant, direction, layers=2, validity="seq_lengths"), [2, 5, 3]
    data = problem.data(seq_lengths=lengths)
    together = infer(problem, isa, data)
    for row, length in enumerate(lengths):
        alone = infer(replace(problem, steps=length, batch=1, validity=None), isa, one_row(data, row, length))
        assert_close(alone, one_row(together, row, length))


@pytest.mark.parametrize("lengths", [[3, 1, 4], [0, 3, 2]], ids=["all_short", "one_empty"])
@each_kind
def test_nan_in_the_padding_reaches_nothing(isa, variant, direction, lengths):
    problem = make(variant, direction, steps=6, validity="seq_lengths")
    data = problem.data(seq_lengths=lengths)
    padding = ~problem.valid(data)
    assert np.isnan(data["src_layer"][padding]).all()
    results = check(problem, isa, data)
    for name in results.keys() & {"dst_layer", "diff_src_layer", "diff_attention"}:
        assert not results[name][padding].any(), name


@pytest.mark.parametrize("validity", ["seq_lengths", "mask"])
@each_kind
def test_no_valid_step_passes_the_states_through(isa, variant, direction, validity):
    problem = make(variant, direction, layers=2, validity=validity)
    data = problem.data(seq_lengths=[0, 0, 0], mask=np.zeros((5, 3)))
    assert_states_pass_through(problem, data, check(problem, isa, data, overwrite=True))


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0), (0, 0)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_empty_problems_pass_the_states_through(isa, variant, steps, batch):
    for validity, options in [
        (None, {"overwrite": True}),
        ("seq_lengths", {"runtime_dims": True}),
        ("mask", {"checkpoint": 2, "layout": "padded"}),
    ]:
        problem = make(variant, "bidirectional_concat", steps=steps, batch=batch, layers=2, validity=validity)
        assert_states_pass_through(problem, problem.data(), check(problem, isa, **options))


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_steps_from_no_state_end_in_zeros(isa, variant):
    assert not check(make(variant, steps=0, src_iter=False), isa)["dst_iter"].any()


@pytest.mark.parametrize("repeat", [False, True], ids=["zeros", "repeat"])
@each_kind
def test_masks_change_from_call_to_call(isa, variant, direction, repeat):
    problem = make(variant, direction, batch=4, validity="mask", repeat=repeat)
    inference = inference_call(problem, isa)
    forward, backward = training_calls(problem, isa, overwrite=True)
    bound = {call: call.bind() for call in (inference, forward, backward)}
    for mask in (MASK, np.roll(MASK, 1, axis=1), 1 - MASK):
        data = problem.data(mask=mask)
        expected = oracle.train(problem, data)
        for call, function in bound.items():
            call.write(data | forward.results())
            assert_close(call.run(function), expected, call.owner.prop)


@pytest.mark.parametrize("repeat", [False, True], ids=["zeros", "repeat"])
@pytest.mark.parametrize("direction", ["left2right", "right2left", "bidirectional_sum"])
def test_lengths_are_a_mask_of_right_padding(isa, direction, repeat):
    problem = make("lstm", direction, batch=9, layers=2, validity="seq_lengths", repeat=repeat)
    data = problem.data()
    masked = train(replace(problem, validity="mask"), isa, data | {"mask": problem.valid(data)})
    assert_close(masked, check(problem, isa, data))


@pytest.mark.parametrize("direction", ["left2right", "right2left"])
def test_repeated_outputs_start_as_zeros_and_are_exact_copies(isa, direction):
    problem = make("gru", direction, batch=1, validity="mask", repeat=True)
    order = slice(None, None, -1 if direction == "right2left" else 1)
    y = infer(problem, isa, problem.data(mask=[0, 1, 0, 0, 1][order]))["dst_layer"][order]
    assert not y[0].any()
    assert y[1].all()
    assert_identical({"dst_layer": y[2:4]}, {"dst_layer": y[[1, 1]]})


def test_a_long_gap_in_every_row(isa):
    problem = make("lstm", "bidirectional_concat", steps=160, batch=4, validity="mask", repeat=True)
    mask = np.ones((160, 4))
    mask[:3] = mask[10:150] = mask[-2:] = 0
    check(problem, isa, problem.data(mask=mask))
    check(problem, isa, problem.data(mask=mask), checkpoint=16)
