"""Tensors that are left out, and a scratchpad and a workspace that serve smaller sizes."""

import itertools
from dataclasses import dataclass, fields, replace

import numpy as np
import pytest
from helpers import harness, oracle
from helpers.problems import PARAMETERS, Problem, make, random_problem

import rnnl

WEIGHTS = tuple(f"diff_{name}" for name in PARAMETERS)
GROUPS = (("dst_layer",), ("diff_src_layer",), ("diff_dst_layer",), WEIGHTS)
GROUPS += tuple((name,) for name in ("src_iter", "src_iter_c", "dst_iter", "dst_iter_c"))


@dataclass(frozen=True, repr=False)
class Without(Problem):
    absent: tuple = ()

    def dims(self, backward=False):
        gone = {*self.absent, *(f"diff_{name}" for name in self.absent)}
        return {name: dims for name, dims in super().dims(backward).items() if name not in gone}

    def gradients(self):
        return [name for name in super().gradients() if name not in self.absent]


def without(problem, *absent):
    return Without(**{field.name: getattr(problem, field.name) for field in fields(problem)}, absent=absent)


def check(whole, absent, isa, **options):
    """What is left equals the oracle's results with zeros for the inputs that are left out."""
    data, problem = whole.data(), without(whole, *absent)
    for name in data.keys() & {*absent, *(f"diff_{name}" for name in absent)}:
        data[name][...] = 0
    expected = oracle.train(whole, data)
    results = harness.train(problem, isa, data, **options)
    assert results.keys() == {*problem.outputs(), *problem.gradients()}
    harness.assert_close(results, expected, f"{problem} {options}")
    harness.assert_close(harness.infer(problem, isa, data, **options), expected, f"inference of {problem}")


def random_case(seed):
    rng = np.random.default_rng(seed)
    whole = random_problem(seed, ("lstm", "lbr_gru", "projection", "gru", "augru")[seed % 5], resets=seed % 4 == 0)
    while True:
        absent = [name for group in GROUPS if rng.random() < 0.4 for name in group]
        if (problem := without(whole, *absent)).outputs() and problem.gradients():
            return whole, absent


@pytest.mark.parametrize("seed", range(60))
def test_the_rest_is_right_whatever_is_left_out(isa, seed):
    check(*random_case(seed), isa, **harness.random_options(seed))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("kernels", ["persistent", "steps"])
@pytest.mark.parametrize("absent", [("dst_layer", "diff_src_layer", "src_iter"), ("diff_dst_layer", *WEIGHTS)])
def test_on_a_gpu(gpu_engine, absent, kernels, layers):
    whole = make("lstm", "bidirectional_sum", steps=2, batch=2, hidden=5, layers=layers)
    check(whole, absent, kernels, engine="gpu")


@pytest.mark.parametrize("direction", ["left2right", "bidirectional_sum"])
def test_static_int8_without_an_output(direction):
    whole = make("lstm", direction, layers=2, data_type="u8")
    isa = harness.host_isas("u8")[0]
    harness.assert_identical(harness.infer(without(whole, "dst_layer"), isa, whole.data()), harness.infer(whole, isa))


def backward_program(problem):
    return harness.primitive_desc(problem, "backward", harness.Setup(harness.host_isas()[0]))._plan.choices.operation


def test_the_work_is_left_out_too():
    lone = backward_program(without(make("lstm"), "diff_src_layer", "diff_dst_layer", *WEIGHTS))
    assert not lone.multiplies_by("weights_layer")
    assert not (lone.backward.outers or lone.backward.totals or lone.backward.inputs or lone.backward.outputs)
    stack = backward_program(without(make("lstm", layers=2), "diff_src_layer"))
    assert sorted(map(stack.lowest_layer, stack.backward.products())) == [0, 1]


@pytest.mark.parametrize(
    ("prop", "absent", "message"),
    [
        ("forward_inference", ("dst_layer", "dst_iter", "dst_iter_c"), "dst_layer: .* no output"),
        ("backward", ("diff_src_layer", "src_iter", "src_iter_c", *WEIGHTS), "diff_src_layer: .* no output"),
        ("backward", ("diff_bias",), "diff_bias: .* the other weights' gradients"),
        ("backward", ("diff_src_iter",), "diff_src_iter: .* together with src_iter"),
    ],
)
def test_what_cannot_be_left_out(prop, absent, message):
    with pytest.raises(rnnl.InvalidArguments, match=message):
        harness.describe(without(make("lstm"), *absent), prop)


@pytest.mark.parametrize(("forward", "backward"), [(["dst_layer"], []), (["src_iter"], []), ([], ["src_iter_c"])])
def test_backward_leaves_out_what_its_hint_did(forward, backward):
    setup = harness.Setup(harness.REFERENCE)
    hint = harness.primitive_desc(without(make("lstm"), *forward), "forward_training", setup)
    with pytest.raises(rnnl.InvalidArguments, match=f"{(forward + backward)[0]}: .* the hint's forward pass"):
        harness.primitive_desc(without(make("lstm"), *backward), "backward", setup, hint)


def test_a_workspace_knows_whether_there_was_an_initial_state():
    whole, isa = make("lstm"), harness.host_isas()[0]
    forward, _ = harness.training_calls(whole, isa)
    backward = harness.Pass(without(whole, "src_iter"), "backward", harness.Setup(isa))
    call = backward.prepare(whole.data() | forward.results(), forward.buffers["workspace"])
    assert "initial states" in call.refusal()


SIZES = (0, 1, 2, 3, 7, 16, 31, 33, 64, 65, 100, 257, 700)


@pytest.mark.parametrize("prop", ["forward_inference", "forward_training", "backward"])
@pytest.mark.parametrize(("engine", "threads"), [("cpu", 1), ("cpu", 2), ("cpu", 16), ("gpu", 1)])
@pytest.mark.parametrize("checkpoint", [0, 5])
def test_the_sizes_never_fall(engine, threads, prop, checkpoint, request):
    if engine == "gpu":
        request.getfixturevalue("gpu_engine")
    isa = "steps" if engine == "gpu" else harness.host_isas()[0]
    setup = harness.Setup(isa, engine, threads, "plain", runtime_dims=True, checkpoint=checkpoint)
    pd = harness.primitive_desc(make("gru", "bidirectional_sum", layers=2, hidden=200), prop, setup)
    for name in {"scratchpad", "workspace"}.intersection(pd.args):
        sizes = np.array([[pd.arg_desc(name, steps=t, batch=n).size for n in SIZES] for t in SIZES])
        assert (np.diff(sizes, axis=0) >= 0).all() and (np.diff(sizes, axis=1) >= 0).all(), name


@pytest.mark.parametrize("threads", [1, 3])
def test_one_scratchpad_and_workspace_serve_all_smaller_calls(threads):
    largest = make("lstm", layers=2, hidden=48, steps=70, batch=40)
    setup = harness.Setup(harness.host_isas()[0], threads=threads, layout="plain", runtime_dims=True, overwrite=True)
    forward = harness.Pass(largest, "forward_training", setup)
    backward = harness.Pass(largest, "backward", setup, forward.pd)
    buffers = [
        each.prepare(largest.data() | oracle.forward(largest, largest.data())).buffers for each in (forward, backward)
    ]
    for steps, batch in itertools.product((1, 2, 37, 70), (1, 33, 40)):
        problem = replace(largest, steps=steps, batch=batch)
        data = problem.data()
        for each, own in zip((forward, backward), buffers):
            call = each.prepare(data, buffers[0]["workspace"])
            call.buffers["scratchpad"], call.args["scratchpad"] = own["scratchpad"], own["scratchpad"].memory
            data |= call.run()
        harness.assert_close(call.results(), oracle.train(problem, problem.data()))


def test_a_size_between_the_points_of_the_grid_is_safe(monkeypatch):
    monkeypatch.setattr("rnnl.engines.contract.peaks._MARGIN", 0.01)
    harness.check(make("gru", steps=67, hidden=21), harness.host_isas()[0], runtime_dims=True)
