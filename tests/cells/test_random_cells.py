"""Seeded random cells against float64 autograd, with lengths, masks, resets and odd widths."""

import numpy as np
import pytest
from helpers.harness import host_isas
from helpers.random_cells import check_cell, leaves

import rnnl
from rnnl.engines.cpu.plan import frame
from rnnl.engines.cpu.plan.partition import partition


def test_on_every_instruction_set(isa, engine):
    for seed in range(3):
        check_cell(seed + 3 * host_isas().index(isa), engine, operations=6)


@pytest.mark.parametrize("seed", range(100, 160))
def test_larger_ones_on_the_reference(reference, seed):
    check_cell(seed, operations=14)


def test_threads_change_only_the_last_bits_of_the_weights_gradients():
    """Over several chunks. Each run is compared with the oracle too."""
    runs = [check_cell(1, rnnl.Engine("cpu", threads=count), 6, steps=9, batch=70) for count in (1, 2, 3, 7)]
    first, *others = [leaves([results, dx, dstate, dconstants]) for results, (dx, dstate, _, dconstants) in runs]
    for other in others:
        assert all(map(np.array_equal, first, other))


@pytest.mark.parametrize(("seed", "shares", "parts"), [(0, 2, 3), (1, 3, 1), (2, 5, 2)])
def test_any_division_of_the_units_is_right(monkeypatch, seed, shares, parts):
    def forced(work, extent, host):
        chosen = partition(work, extent, host._replace(threads=1))
        return chosen._replace(fused=False, spread=chosen.spread._replace(shares=shares, parts=parts, threads=shares))

    monkeypatch.setattr(frame, "partition", forced)
    check_cell(seed, rnnl.Engine("cpu", threads=shares), operations=6, steps=4, batch=9)
