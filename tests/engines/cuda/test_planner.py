"""The planner, as a function of the problem and the device's size. Nothing here compiles or runs a kernel."""

import csv
import math

import pytest
from helpers import gpu, harness
from helpers.paths import ROOT
from helpers.problems import Problem, make

import rnnl
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.engines.cuda.implementations import plan_for
from rnnl.engines.cuda.kernels.trace import GpuFunction
from rnnl.engines.memory import driver

with open(ROOT / "benchmarks/shapes.csv") as file:
    SHAPES = list(csv.DictReader(file))


def laid_out(problem, prop, processors=132, persistent=False, **attributes):
    desc = harness.describe(problem, prop)
    plan = plan_for(persistent, desc, Attributes(**attributes), processors)
    return plan if isinstance(plan, str) else plan.laid_out(extent_of(desc))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["name"])
def test_launches_fit_a_gpu(shape):
    numbers = {name: int(shape[name]) for name in ("layers", "steps", "batch", "input", "hidden")}
    problem = Problem(
        shape["cell"], shape["direction"], activation="tanh" if "rnn" in shape["cell"] else None, **numbers
    )
    stages = 2 if problem.cell == "gru" else 1
    for prop, processors in (("forward_inference", 132), ("backward", 20)):
        calls = laid_out(problem, prop, processors).build().commands
        assert len(calls) <= problem.layers * (stages * problem.steps + 7) + 5
        assert all(0 < count <= most for call in calls for count, most in zip(call.grid, (2**31 - 1, 65535, 65535)))
        assert all(math.prod(call.grid) >= processors for call in calls if call.recipe.options[1:] == (128,))
    persistent = laid_out(problem, "forward_inference", persistent=True)
    assert isinstance(persistent, str) == (problem.hidden > 128)
    if problem.hidden <= 128:
        calls = persistent.build().commands
        assert len(calls) == 2 * problem.layers + 2
        assert calls[2].recipe.trace(GpuFunction(), *calls[2].recipe.options) == 2 * problem.hidden


@pytest.mark.usefixtures("interpreter")
def test_the_order_of_the_paths():
    def paths(problem, prop="forward_inference"):
        first = rnnl.PrimitiveDesc(harness.describe(problem, prop), rnnl.Engine("gpu"))
        return [pd.impl_info for pd in harness.candidates(first)]

    assert (
        paths(make("lstm", hidden=128))
        == paths(make("lstm", hidden=128), "backward")
        == ["gpu:persistent", "gpu:steps"]
    )
    assert paths(make("lstm", hidden=129)) == paths(make("lstm", hidden=129), "forward_training") == ["gpu:steps"]
    assert paths(make("projection", projection=3)) == ["gpu:persistent", "gpu:steps"]
    assert paths(make("lstm", data_type="u8")) == paths(make("projection", projection=129)) == ["gpu:steps"]
    with pytest.raises(rnnl.Unimplemented, match="gpu:steps: int8 is for inference only"):
        paths(make("lstm", data_type="u8"), "forward_training")


@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
def test_with_runtime_dims_one_step_names_the_kernels_of_every_t_and_n(prop):
    desc = harness.describe(make("gru", hidden=200), prop, harness.Setup("steps", runtime_dims=True))
    plan = plan_for(False, desc, Attributes(), 132)
    first, large = (plan.laid_out(extent_of(desc)._replace(steps=n, batch=n)).build() for n in (1, 300))
    assert {it.recipe for it in large.singles()} <= {it.recipe for it in first.singles()}


def test_checkpoints_save_memory():
    def needed(interval):
        problem = make("lstm", steps=1000, batch=32, hidden=256, layers=2)
        passes = [laid_out(problem, prop, checkpoint_interval=interval) for prop in ("forward_training", "backward")]
        assert passes[0].workspace.size == passes[1].workspace.size
        return passes[0].workspace.size + max(each.scratch.size for each in passes)

    assert needed(32) < needed(0) / 10


def test_a_problem_too_large_to_count_is_declined():
    with pytest.raises(rnnl.Unimplemented, match="at most"):
        laid_out(make("lstm", steps=2**20, batch=2**12), "forward_inference").build()


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(driver, "census", driver.census.__wrapped__)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert rnnl.Engine.count("gpu") == 0
    with pytest.raises(rnnl.Unimplemented, match=r"numba-cuda is missing: pip install .*cuda13"):
        rnnl.Engine("gpu")
    with pytest.raises(rnnl.Unimplemented, match=r"capability \(7, 5\)"):
        gpu.install(monkeypatch, gpu.InterpretedDevice((7, 5)))
