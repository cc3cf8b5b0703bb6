"""The division of a pass among threads, on machines larger than ours."""

import numpy as np
import pytest
from helpers.harness import assert_identical, check, check_int8, describe, host_isas, infer
from helpers.problems import make, random_problem

import rnnl
from rnnl.cells.compiler.passes import passes_of
from rnnl.descriptors.rnn_desc import graph_of
from rnnl.descriptors.tensors import Extent
from rnnl.engines.cpu.plan import frame
from rnnl.engines.cpu.plan import partition as model
from rnnl.engines.cpu.plan.partition import Machine, partition, work_of
from rnnl.engines.system.machine import Caches


def lstm(steps, batch, hidden, directions=1, backward=False):
    passes = passes_of(graph_of(describe(make("lstm", input=hidden, hidden=hidden))))
    return work_of(passes.backward if backward else passes.inference), Extent(steps, batch, 1, directions)


def machine(threads):
    return Machine(threads, 16, Caches(48 << 10, 1 << 20, 32 << 20))


@pytest.mark.parametrize("seed", range(60))
def test_every_row_has_a_place_and_no_thread_is_invented(seed):
    rng = np.random.default_rng(seed)
    steps, batch, hidden = (int(2 ** rng.uniform(0, 12)) - low for low in (1, 1, 0))
    threads = int(rng.integers(1, 129))
    result = partition(*lstm(steps, batch, hidden, 1 + seed % 2, seed % 3 == 0), machine(threads))
    assert result.teams_per_direction * result.rows * result.rounds >= batch
    assert 1 <= result.chunk <= max(steps, 1)
    assert result.spread.shares <= result.spread.threads <= threads
    assert result.spread.threads % result.spread.shares == 0


def test_a_tiny_problem_stays_on_one_thread():
    assert partition(*lstm(30, 1, 32), machine(64)).spread.threads == 1


def test_small_weights_are_divided_by_rows_and_large_ones_by_units():
    assert partition(*lstm(100, 256, 64), machine(8)).spread.shares == 1
    assert partition(*lstm(100, 1, 1024), machine(8)).spread.shares == 8


def test_a_small_backward_batch_is_divided_by_rows_as_its_shares_would_exchange_every_gate():
    assert partition(*lstm(28, 20, 96, backward=True), machine(2)).spread[:2] == (2, 1)


def test_a_stack_of_small_layers_on_one_sequence_is_a_wavefront():
    work, extent = lstm(300, 1, 96)
    assert partition(work._replace(may_wave=True), extent._replace(layers=4), machine(2)).spread.waves == 2
    assert partition(work._replace(may_wave=True), extent._replace(layers=4, steps=1), machine(2)).spread.waves == 1


@pytest.fixture
def uncached():
    capacity = rnnl.get_primitive_cache_capacity()
    rnnl.set_primitive_cache_capacity(0)
    yield
    rnnl.set_primitive_cache_capacity(capacity)


@pytest.mark.parametrize("hidden", [5, 23, 301])
@pytest.mark.parametrize(("shares", "parts"), [(1, 3), (2, 4), (3, 2), (5, 1)])
@pytest.mark.parametrize(("variant", "data_type"), [("projection", "f32"), ("gru", "f32"), ("lbr_gru", "bf16")])
def test_any_division_of_the_units_is_right(uncached, monkeypatch, variant, data_type, shares, parts, hidden):
    """Only long steps are cut into parts, so they are forced on short ones here."""

    def forced(work, extent, host):
        chosen = partition(work, extent, host._replace(threads=1))
        return chosen._replace(fused=0, spread=chosen.spread._replace(shares=shares, parts=parts, threads=shares))

    monkeypatch.setattr(frame, "partition", forced)
    problem = make(variant, steps=5, batch=9, input=(20, 70)[parts % 2], hidden=hidden, data_type=data_type)
    options = {"threads": shares, "layout": ("any", "plain")[shares % 2], "checkpoint": 2 * (shares == 3)}
    check(problem, host_isas(data_type)[0], **options)


@pytest.mark.parametrize("seed", range(24))
def test_any_wavefront_is_right(uncached, monkeypatch, seed):
    variant, data_type = [("lstm", "f32"), ("gru", "f32"), ("projection", "bf16"), ("lbr_gru", "u8")][seed % 4]
    layers, waves = [(2, 2), (3, 2), (4, 3)][seed % 3]
    steps, resets = (3, 29, 50)[seed // 8], seed % 5 < 2
    problem = random_problem(seed, variant, layers=layers, steps=steps, resets=resets, data_type=data_type)
    isa, options = host_isas(data_type)[0], {"layout": ("any", "plain")[seed % 5 == 0], "runtime_dims": seed % 7 < 2}
    alone, usual = infer(problem, isa, threads=1, **options), model._options

    def forced(work, extent, host):
        return [model._Option(1, 1, extent.directions, 0, waves)] if work.may_wave else usual(work, extent, host)

    monkeypatch.setattr(model, "_options", forced)
    results = (check_int8 if data_type == "u8" else check)(problem, isa, threads=2 * waves, **options)
    assert_identical(alone, results)
