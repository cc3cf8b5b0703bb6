"""Resets on the built-in cells: against the oracle, and against each episode run alone."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from helpers import harness
from helpers.harness import REFERENCE, assert_close, assert_identical, check, check_int8, train, training_calls
from helpers.problems import DIRECTIONS, PARAMETERS, VARIANTS, make, random_problem

import rnnl

VALIDITIES = [{}, {"validity": "seq_lengths"}, {"validity": "mask"}, {"validity": "mask", "repeat": True}]


@pytest.mark.parametrize(("seed", "variant"), list(enumerate(VARIANTS)))
def test_every_cell_with_any_options(best_isa, seed, variant):
    problem = random_problem(seed, variant, direction=DIRECTIONS[seed % 4], steps=9, resets=True)
    for isa in (best_isa, REFERENCE):
        check(problem, isa, **harness.random_options(seed))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("validity", VALIDITIES, ids=str)
def test_every_direction_with_lengths_and_masks(best_isa, direction, validity):
    problem = make("lstm", direction, steps=8, batch=9, layers=2, resets=True, **validity)
    for isa in (best_isa, REFERENCE):
        check(problem, isa)


@pytest.mark.parametrize("checkpoint", [0, 7])
def test_over_several_chunks_on_every_instruction_set(isa, checkpoint):
    problem = make("lstm", "bidirectional_sum", steps=40, batch=17, resets=True, validity="mask", repeat=True)
    check(problem, isa, checkpoint=checkpoint)


@pytest.mark.parametrize("data_type", ["bf16", "f16", "u8", "s8", "rows"])
def test_every_type(data_type):
    problem = make("lstm", "bidirectional_concat", layers=2, resets=True, data_type=data_type, **VALIDITIES[-1])
    for isa in (harness.host_isas(data_type.replace("rows", "u8"))[0], REFERENCE):
        (check if data_type.endswith("16") else check_int8)(problem, isa)


@pytest.mark.parametrize(
    ("variant", "direction"), [("lstm", "left2right"), ("lstm", "right2left"), ("gru", "right2left")]
)
def test_outputs_and_gradients_are_those_of_each_episode_run_alone(best_isa, variant, direction):
    problem = make(variant, direction, steps=9, batch=1, layers=2, resets=True)
    data = problem.data(resets=np.isin(np.arange(9), [3, 4]))
    results, episodes = train(problem, best_isa, data), list(pairwise([0, 3, 4, 9]))
    first, last = [episodes[0], episodes[-1]][:: -1 if direction == "right2left" else 1]
    totals = {f"diff_{name}": 0 for name in PARAMETERS if name in data}
    for episode in episodes:
        times, alone = slice(*episode), replace(problem, steps=episode[1] - episode[0], resets=False)
        own = {name: data[name][times] for name in ("src_layer", "diff_dst_layer")}
        own |= {name: data[name] * (episode == first) for name in data if name.startswith("src_iter")}
        own |= {name: data[name] * (episode == last) for name in data if name.startswith("diff_dst_iter")}
        got = train(alone, best_isa, alone.data(**data | own))
        assert_close({name: results[name][times] for name in ("dst_layer", "diff_src_layer")}, got)
        for end, prefix in ((first, "diff_src_iter"), (last, "dst_iter")):
            if episode == end:
                assert_close({name: results[name] for name in got if name.startswith(prefix)}, got)
        totals = {name: total + got[name] for name, total in totals.items()}
    assert_close(totals, results)


@pytest.mark.parametrize("direction", ["left2right", "right2left"])
def test_a_reset_at_the_first_step_cuts_only_left_to_right(best_isa, direction):
    problem = make("lstm", direction, resets=True)
    data = problem.data(resets=np.tile(np.arange(5)[:, None] == 0, 3))
    start = {name: data[name] * (direction == "right2left") for name in ("src_iter", "src_iter_c")}
    results = harness.infer(problem, best_isa, data)
    assert_close(results, harness.infer(replace(problem, resets=False), best_isa, data | start))


@pytest.mark.parametrize("variant", ["lstm", "gru"])
@pytest.mark.parametrize(("poisoned", "clean"), [(np.s_[:3], np.s_[3:]), (np.s_[3:], np.s_[:3])])
def test_not_even_nan_crosses_a_cut(best_isa, variant, poisoned, clean):
    problem = make(variant, "bidirectional_concat", steps=6, layers=2, resets=True)
    data = problem.data(resets=np.tile(np.arange(6)[:, None] == 3, 3))
    wanted = train(problem, best_isa, data)
    data["src_layer"][poisoned] = data["diff_dst_layer"][poisoned] = np.nan
    results, names = train(problem, best_isa, data), ("dst_layer", "diff_src_layer")
    assert_identical(*({name: it[name][clean] for name in names} for it in (results, wanted)))


def test_the_stamp_covers_the_resets(best_isa):
    problem = make("lstm", resets=True)
    data = problem.data()
    for isa in (best_isa, REFERENCE):
        _, backward = training_calls(problem, isa, data)
        backward.write({"resets": np.roll(data["resets"], 1)})
        assert "other resets" in backward.refusal()


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_model_runs_each_episode_as_pytorch_does(batch_first):
    import torch

    torch.manual_seed(0)
    module, x = torch.nn.GRU(4, 6, 2), torch.randn(7, 2, 4)
    resets, model = np.zeros((7, 2), bool), rnnl.from_torch(module)
    resets[3, 0] = True
    with torch.no_grad():
        wanted = module(x)[0]
        wanted[3:, 0] = module(x[3:, 0])[0]
    swap = (0, int(batch_first))
    y, _ = model(x.numpy().swapaxes(*swap), resets=resets.swapaxes(*swap), batch_first=batch_first)
    np.testing.assert_allclose(y.swapaxes(*swap), wanted.numpy(), atol=1e-5)


@pytest.mark.parametrize("desc", [rnnl.MemoryDesc((5, 3), "s32", "tn"), rnnl.MemoryDesc((3, 5), "u8", "tn")])
def test_resets_of_another_type_or_shape_are_refused(desc):
    with pytest.raises(rnnl.InvalidArguments, match="resets"):
        harness.describe(make("lstm"), resets=desc)
