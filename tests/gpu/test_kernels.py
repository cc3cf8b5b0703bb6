"""What NVVM and ptxas make of each family of kernels, and whether the interpreter would notice a broken one."""

import inspect
import re
import subprocess

import pytest
from cuda import pathfinder
from helpers import gpu, harness
from helpers.problems import make
from helpers.ptx import Fault

from rnnl.engines.cells import stages_of
from rnnl.engines.cuda import dropout
from rnnl.engines.cuda.compiler import Recipe, compiled
from rnnl.engines.cuda.kernels import backward, copy, forward, product, schedule, trace

# The machine instruction that each type of operand is meant to become.
MULTIPLY = {
    "f32": "FFMA",
    "tf32": "HMMA.1688.F32.TF32",
    "bf16": "HMMA.16816.F32.BF16",
    "f16": "HMMA.16816.F32 ",
    "u8": "IMMA.16832.S8.U8",
    "s8": "IMMA.16832.S8.S8",
}
FLOATS = ("f32", "tf32", "bf16", "f16")


def families():
    """By name: a recipe, and the type of its product's operands."""
    yield from (
        (trace.__name__, Recipe(trace), None) for trace in (copy.copy, schedule.schedule, product.quantize_rows)
    )
    yield "dropout", Recipe(dropout.dropout, ("bf16",)), None
    for kind in MULTIPLY:
        yield from ((f"product-{side}-{kind}", Recipe(product.product, (kind, side)), kind) for side in product.SIDES)
        variants = ("peephole_projection", "augru", "lbr_augru", "tanh") if kind in ("f32", "bf16") else ("lstm",)
        for variant in variants:
            stages = stages_of(harness.describe(make(variant, data_type=kind.replace("tf32", "f32"))))
            for index, stage in enumerate(stages):
                last, name = index == len(stages) - 1, f"{variant}{index}-{kind}"
                options = (stage, last, forward.Products(kind, kind), kind in FLOATS)
                yield f"step-{name}", Recipe(forward.forward_step, options), kind
                if kind in FLOATS[:3]:
                    yield f"backward-{name}", Recipe(backward.backward_step, (stage, last, kind)), kind
            for width in (64, 128) if kind in FLOATS else ():
                yield f"persistent-{variant}-{width}-{kind}", Recipe(forward.persistent, (stages, kind, width)), kind
    stages = stages_of(harness.describe(make("lstm")))
    yield "step-dynamic", Recipe(forward.forward_step, (stages[0], True, forward.Products("f32", "s8"), False)), "s8"


def tool(name, *arguments):
    path = pathfinder.find_nvidia_binary_utility(name)
    assert path, f"{name} is missing: install the test extra"
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize(("recipe", "kind"), [pytest.param(*rest, id=name) for name, *rest in families()])
def test_machine_code(recipe, kind, sm, tmp_path):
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


def run_afresh(monkeypatch, path):
    """On a new device, which traces its kernels again."""
    gpu.install(monkeypatch, gpu.InterpretedDevice())
    harness.infer(make("lstm", hidden=32, batch=8), path, engine="gpu", user_scratchpad=False)


@pytest.mark.parametrize(
    ("path", "victim"), [("steps", "product"), ("steps", "block_product"), ("persistent", "persistent")]
)
def test_a_missing_barrier_is_caught(monkeypatch, path, victim):
    barrier = trace.Kernel.barrier
    monkeypatch.setattr(
        trace.Kernel, "barrier", lambda k: inspect.currentframe().f_back.f_code.co_name == victim or barrier(k)
    )
    with pytest.raises(Fault, match=r"race|unwritten"):
        run_afresh(monkeypatch, path)


def test_an_index_out_of_bounds_is_caught(monkeypatch):
    step_place = forward.step_place

    def astray(k, job):
        (direction, step, row, unit), exists = step_place(k, job)
        return (direction + 9, step, row, unit), exists

    monkeypatch.setattr(forward, "step_place", astray)
    with pytest.raises(Fault, match="out-of-bounds"):
        run_afresh(monkeypatch, "steps")
