"""Cells with activations and clips other than the usual ones."""

import pytest

from helpers.problems import make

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
