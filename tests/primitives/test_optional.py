"""Absent tensors behave as explicit zeros."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from helpers import harness
from helpers.harness import assert_close, check, infer, train
from helpers.problems import DIRECTIONS, VARIANTS, make

ABSENT = {"bias": ["bias"], "src_iter": ["src_iter"], "dst_iter": ["dst_iter"], "all": ["bias", "src_iter", "dst_iter"]}


@pytest.mark.parametrize("absent", ABSENT)
@pytest.mark.parametrize("variant", VARIANTS)
def test_absent_tensors_are_zeros(isa, variant, absent):
    first = 1 + list(VARIANTS).index(variant) % 6
    for batch in range(first, first + 4):  # each direction; the variants share the batches from 1 to 9
        full = make(variant, DIRECTIONS[batch % 4], steps=3, batch=batch, layers=1 + batch % 2, seed=batch)
        bare = replace(full, **dict.fromkeys(ABSENT[absent], False))
        zeroed = {name: np.zeros_like(value) for name, value in full.data().items()} | bare.data()
        explicit = train(full, isa, zeroed)
        assert_close(infer(bare, isa), explicit, bare)
        assert_close(train(bare, isa), explicit, bare)


@pytest.mark.parametrize("validity", ["seq_lengths", "mask"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_optional_but_the_padding(isa, variant, validity):
    bare = dict.fromkeys(ABSENT["all"], False)
    check(make(variant, "bidirectional_concat", batch=6, layers=2, validity=validity, **bare), isa)


@pytest.mark.parametrize("cell", ["gru", "lbr_gru", "lbr_augru"])
def test_reset_gate_first_is_the_same_cell_with_two_gates_swapped(cell, best_isa, monkeypatch):
    problem = make(cell, validity="mask")
    data, expected = problem.data(), harness.train(problem, best_isa)

    def swapped(tensors):
        names = tensors.keys() & {f"{p}{n}" for p in ("", "diff_") for n in ("weights_layer", "weights_iter", "bias")}
        return tensors | {name: tensors[name][..., [1, 0, *range(2, tensors[name].shape[-2])], :] for name in names}

    monkeypatch.setattr(harness, "describe", functools.partial(harness.describe, reset_gate_first=True))
    for isa in (best_isa, harness.REFERENCE):
        harness.assert_close(swapped(harness.train(problem, isa, swapped(data))), expected)


@pytest.mark.parametrize("gate_activation", ["logistic", "tanh"])
def test_input_forget_couples_the_two_gates(gate_activation, isa):
    results = harness.check(make("peephole", input_forget=True, gate_activation=gate_activation), isa)
    assert not results["diff_weights_layer"][:, :, :, 1].any()
