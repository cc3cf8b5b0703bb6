"""The activations and the clips of each cell, forward and backward."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import oracle
from helpers.harness import REFERENCE, check, describe
from helpers.problems import OPTIONS, make

import rnnl

CASES = [
    ("tanh", {"activation": "hard_sigmoid", "clip": 0.9}),
    ("lstm", {"gate_activation": "hard_sigmoid6", "activation": "relu", "alpha": 0.25}),
    ("peephole", {"gate_activation": "tanh", "activation": "logistic", "output_activation": "identity", "clip": 0.7}),
    ("peephole_projection", {"cell_clip": 0.4, "proj_clip": 0.15}),
    ("gru", {"gate_activation": "hard_sigmoid", "activation": "relu", "clip": 2.8}),
    ("lbr_augru", {"gate_activation": "relu", "activation": "hard_sigmoid6", "clip": 0.8}),
]
each_case = pytest.mark.parametrize(("variant", "options"), CASES, ids=[variant for variant, _ in CASES])


def case(variant, options):
    """With inputs large enough to reach every bend."""
    problem = make(variant, "bidirectional_concat", layers=2, validity="seq_lengths", batch=5, **options)
    data = problem.data()
    return problem, data | {"src_layer": 4 * data["src_layer"]}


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
