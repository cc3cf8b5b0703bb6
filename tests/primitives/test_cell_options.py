"""The activations and the clips of each cell, forward and backward."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import oracle
from helpers.cell_options import case, each_case
from helpers.harness import REFERENCE, check, describe
from helpers.problems import OPTIONS, make

import rnnl


@each_case
def test_options_match_the_oracle(isa, variant, options):
    problem, data = case(variant, options)
    check(problem, isa, data)


@each_case
def test_options_on_the_reference_and_with_checkpoints(best_isa, variant, options):
    problem, data = case(variant, options)
    check(problem, REFERENCE, data)
    check(problem, best_isa, data, checkpoint=2)


@each_case
def test_every_option_matters_and_the_oracle_has_its_slope(variant, options):
    problem, data = case(variant, options)
    results = oracle.train(problem, data)
    for name in options:
        without = oracle.forward(replace(problem, **{name: 0.0}), data)
        assert np.abs(without["dst_layer"] - results["dst_layer"]).max() > 1e-3, name
    direction = np.random.default_rng(0).normal(size=data["weights_iter"].shape)
    slope = oracle.slope(problem, data, "weights_iter", direction, 1e-8)
    assert np.sum(results["diff_weights_iter"] * direction) == pytest.approx(slope, rel=1e-4)


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [("lstm", name, "swish") for name in OPTIONS]
    + [("lstm", "clip", 0), ("lstm", "proj_clip", 1), ("gru", "cell_clip", 1), ("tanh", "gate_activation", "relu")],
)
def test_bad_options_are_named(variant, name, value):
    with pytest.raises(rnnl.InvalidArguments, match=f"^{name}: "):
        describe(make(variant), **{name: value})
