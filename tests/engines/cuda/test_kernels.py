"""What NVVM and ptxas make of each family of kernels, and whether the interpreter would notice a broken one."""

import inspect
import re
import subprocess
from functools import partial

import pytest
from cuda import pathfinder
from helpers import formats, gpu, harness
from helpers.problems import make
from helpers.ptx import Fault

from rnnl.descriptors.attr import frozen
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.engines.cuda import dropout
from rnnl.engines.cuda.implementations import plan_for
from rnnl.engines.cuda.kernels import copy, product, records, schedule, stage, trace
from rnnl.engines.cuda.plan.compiler import Recipe, compiled

# The machine instruction that each type of operand is meant to become.
MULTIPLY = {
    "f32": "FFMA",
    "tf32": "HMMA.1688.F32.TF32",
    "bf16": "HMMA.16816.F32.BF16",
    "f16": "HMMA.16816.F32 ",
    "u8": "IMMA.16832.S8.U8",
    "s8": "IMMA.16832.S8.S8",
}


def planned(family, variant, kind, prop="forward_inference", **options):
    """The recipes of one family that a problem launches."""
    problem = make(variant, data_type=kind.replace("tf32", "f32"), **options)
    desc, attr = harness.describe(problem, prop), formats.attributes(problem)
    attr.set_fpmath_mode("tf32" if kind == "tf32" else "strict")
    commands = plan_for(family == "persistent", desc, frozen(attr), 132).laid_out(extent_of(desc)).build().commands
    recipes = list(dict.fromkeys(it.recipe for it in commands if it.recipe.trace.__name__ == family))
    assert recipes
    return recipes


def families():
    """By name: what gives the recipes, and the type of their products' operands."""

    def case(*arguments, **options):
        kind = {"rows": "s8"}.get(arguments[2], arguments[2]) if arguments[0] in ("step", "persistent") else None
        return "-".join([*arguments, *map(str, options.values())]), partial(planned, *arguments, **options), kind

    small = [Recipe(trace) for trace in (copy.copy, records.seek, schedule.schedule, product.quantize_rows)]
    yield "small", lambda: [*small, Recipe(dropout.dropout, ("bf16",))], None
    for kind, side in [*zip(MULTIPLY, (128, 128, 128, 64, 128, 64)), ("f32", 64)]:
        yield f"product-{side}-{kind}", partial(list, [Recipe(product.product, (kind, side))]), kind
    for variant, kind in zip(("peephole", "tanh", "lbr_augru", "lstm", "lstm", "relu", "lstm"), (*MULTIPLY, "rows")):
        yield case("step", variant, kind, "forward_inference" if kind in ("u8", "s8", "rows") else "forward_training")
    yield from (case("step", variant, kind, "backward") for variant, kind in (("peephole", "f32"), ("lstm", "bf16")))
    for kind, prop in (("f32", "forward_training"), ("tf32", "forward_training"), ("bf16", "backward")):
        yield case("step", "lbr_gru" if kind == "bf16" else "lstm", kind, prop, batch=64)
    for variant, kind in zip(("peephole_projection", "lstm", "peephole_projection", "augru"), MULTIPLY):
        yield case("persistent", variant, kind, hidden=128, projection=128)
    yield case("persistent", "lstm", "f32", hidden=128)
    for variant, kind in (("lstm", "f32"), ("lstm", "tf32"), ("lbr_gru", "bf16")):
        yield from (case("persistent", variant, kind, prop, hidden=128) for prop in ("forward_training", "backward"))
    yield case("by_rows", "augru", "f32", "backward")
    yield case("repeat", "gru", "bf16", validity="mask", repeat=True)


def tool(name, *arguments):
    path = pathfinder.find_nvidia_binary_utility(name)
    assert path, f"{name} is missing: install the test extra"
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("recipes", "kind", "sm"),
    [pytest.param(*rest, (80, 90)[number % 2], id=name) for number, (name, *rest) in enumerate(families())],
)
def test_machine_code(recipes, kind, sm, tmp_path):
    for recipe in recipes():
        check_machine_code(recipe, kind, sm, tmp_path)


def check_machine_code(recipe, kind, sm, tmp_path):
    ptx, threads = compiled(recipe, sm)
    assert f".target sm_{sm}" in ptx
    assert not re.findall(r"\.f64|\.local|(?:div|rem)\.[su]64|\bcall\b|\batom\.|\bred\.|tanh\.approx", ptx)
    (tmp_path / "kernel.ptx").write_text(ptx)
    report = tool("ptxas", "-v", f"-arch=sm_{sm}", tmp_path / "kernel.ptx", "-o", tmp_path / "kernel.cubin")
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report, report
    assert threads % 32 == 0 and threads * int(re.search(r"Used (\d+) registers", report)[1]) <= 65536
    assert sum(map(int, re.findall(r"(\d+) bytes smem", report))) <= 48 << 10
    if kind:
        code = tool("nvdisasm", "-c", tmp_path / "kernel.cubin")
        assert MULTIPLY[kind] in code and "LDG.E.128" in code
        assert kind != "f32" or "MMA." not in code.replace("HFMA2.MMA", "")


@pytest.mark.parametrize(("sm", "lowest", "below"), [(80, "7.0", "6.5"), (90, "7.8", "7.7")])
def test_the_ptx_states_the_lowest_version_that_it_can(sm, lowest, below, tmp_path):
    """``test_machine_code`` has ptxas hold every family to the version that it states."""
    ptx = compiled(Recipe(product.product, ("bf16", 64)), sm).ptx
    assert f".version {lowest}\n" in ptx
    (tmp_path / "kernel.ptx").write_text(ptx.replace(f".version {lowest}", f".version {below}"))
    with pytest.raises(AssertionError, match="does not support"):
        tool("ptxas", f"-arch=sm_{sm}", tmp_path / "kernel.ptx", "-o", tmp_path / "kernel.cubin")


def test_the_code_of_a_step_does_not_repeat_for_each_gate():
    one, four = (compiled(*planned("step", variant, "f32", batch=64), 80).ptx for variant in ("tanh", "lstm"))
    assert len(four) < 1.5 * len(one)


def run_afresh(monkeypatch, path):
    """On a new device, which traces its kernels again."""
    gpu.install(monkeypatch, gpu.InterpretedDevice())
    harness.infer(make("lstm", hidden=32, batch=8, validity="mask"), path, engine="gpu", user_scratchpad=False)


@pytest.mark.parametrize(("path", "victim"), [("steps", "product"), ("steps", "_add_up"), ("persistent", "persistent")])
def test_a_missing_barrier_is_caught(monkeypatch, path, victim):
    barrier = trace.GpuFunction.barrier
    monkeypatch.setattr(
        trace.GpuFunction, "barrier", lambda k: inspect.currentframe().f_back.f_code.co_name == victim or barrier(k)
    )
    with pytest.raises(Fault, match=r"race|unwritten"):
        run_afresh(monkeypatch, path)


def test_an_index_out_of_bounds_is_caught(monkeypatch):
    is_valid = stage.Moment.is_valid
    monkeypatch.setattr(stage.Moment, "is_valid", lambda it, *rest: is_valid(it._replace(row=it.row + 10**7), *rest))
    with pytest.raises(Fault, match="out-of-bounds"):
        run_afresh(monkeypatch, "steps")
