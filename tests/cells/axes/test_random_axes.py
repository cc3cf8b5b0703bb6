"""Seeded random cells with axes against float64 autograd, on every engine."""

import ml_dtypes
import numpy as np
import pytest
from cells_with_axes import check_cell
from helpers.harness import host_isas
from helpers.random_cells import leaves


@pytest.mark.parametrize("sizes", ["tiny", "odd", "wide"])
def test_many_on_the_reference(reference, sizes):
    for seed in range(25):
        check_cell(seed, sizes, operations=10, steps=3)


def test_on_every_instruction_set(isa, engine):
    for seed, sizes in enumerate(["odd", "wide"], 2 * host_isas().index(isa)):
        check_cell(seed, sizes, [engine], steps=19, batch=3)


@pytest.mark.parametrize(
    ("seed", "sizes", "steps", "batch"),
    [(4, "wide", 35, 1), (7, "wide", 19, 2), (12, "wide", 18, 5), (8, "odd", 4, 300), (5, "tiny", 40, 23)],
)
def test_threads_change_only_the_last_bits_of_the_weights_gradients(engines, seed, sizes, steps, batch):
    runs = check_cell(seed, sizes, engines, steps=steps, batch=batch)
    first, *others = [leaves([results, dx, dstate, dconstants]) for results, dx, dstate, _, dconstants in runs]
    for other in others:
        assert all(map(np.array_equal, first, other))


@pytest.mark.parametrize(("seed", "sizes"), [(513, "odd"), (514, "wide")])
def test_in_bf16(engine, seed, sizes):
    check_cell(seed, sizes, [engine], steps=3, dtype=ml_dtypes.bfloat16)


@pytest.mark.parametrize("seed", [5, 10, 20])
def test_small_ones_on_the_gpu(gpu_engine, seed):
    check_cell(seed, "tiny", [gpu_engine], steps=2, batch=2, lookups=False)
