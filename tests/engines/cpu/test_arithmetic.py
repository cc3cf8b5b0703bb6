"""The element-wise operations of both code generators, against NumPy in float64."""

import ctypes
import math

import numpy as np
import pytest
from helpers import gpu
from llvmlite import binding

from rnnl.cells.operations import Op
from rnnl.engines.codegen.arithmetic import apply
from rnnl.engines.codegen.values import F32, I64, vector
from rnnl.engines.cpu.abi.signatures import FillCall
from rnnl.engines.cpu.codegen.activations import VectorMath
from rnnl.engines.cpu.codegen.emit import Function
from rnnl.engines.cpu.target import isa as sets
from rnnl.engines.cpu.target import jit
from rnnl.engines.cuda.kernels.intrinsics import ScalarMath
from rnnl.engines.cuda.kernels.trace import ENTRY
from rnnl.engines.cuda.plan.compiler import Recipe, compiled

COUNT, THREADS, TINY = 1 << 14, 128, 2.0**-125
# By operation and attribute: the oracle, its number of arguments, and the units in the last place allowed.
CASES = {
    **{(op, None): (getattr(np, op), 1, 0) for op in ("negative", "absolute", "trunc")},
    **{(op, None): (getattr(np, op), 1, 3) for op in ("exp", "expm1", "log", "log1p", "sin", "cos")},
    **{(op, None): (getattr(np, op), 2, 0.5) for op in ("add", "subtract", "multiply", "divide")},
    **{
        (op, None): (getattr(np, op), 2, 0) for op in ("minimum", "maximum", "less", "less_equal", "equal", "not_equal")
    },
    **{("power", c): (lambda x, c=c: np.power(x, c), 1, 4) for c in (0.3, -1.5, 2.7)},
    ("sqrt", None): (np.sqrt, 1, 0.5),
    ("erf", None): (np.vectorize(math.erf), 1, 3),
    ("softplus", None): (lambda x: np.logaddexp(x, 0), 1, 3),
    ("logaddexp", None): (np.logaddexp, 2, 3),
    ("tanh", None): (np.tanh, 1, 10),
    ("logistic", None): (lambda x: 1 / (1 + np.exp(-x)), 1, 3),
    ("where", None): (lambda c, a, b: np.where(c != 0, a, b), 3, 0),
    ("clip", None): (lambda x, low, high: np.where(x > high, high, np.where(x < low, low, x)), 3, 0),
    ("round", "f16"): (lambda x: x.astype(np.float16), 1, 0),
}
# Their errors are absolute: the logistic function is meant so, and the terms of the other may cancel.
UNIT_AT_LEAST = {"logistic": 0.5, "logaddexp": 0.5}


def arguments():
    rng = np.random.default_rng(0)
    edges = [0, 1, 0.5, 2, 4, 1e-30, 1.2e-38, 3.4e38, 87.3, 88.7, 88.73, 104, 2**23, np.pi, 1e5, np.inf, np.nan]
    edges = np.float32([*edges, *np.negative(edges), -1 + 2**-24])
    everywhere = rng.choice([-1, 1], (3, 4096)) * 2 ** rng.uniform(-125, 127.99, (3, 4096))
    near_roots = np.pi / 2 * rng.integers(0, 70000, (3, 1024))
    pairs = np.stack([*np.meshgrid(edges, edges), rng.choice(edges, (len(edges),) * 2)]).reshape(3, -1)
    usual = rng.normal(size=(3, COUNT)) * rng.choice([0.1, 1, 3, 40], COUNT)
    return np.concatenate([pairs, everywhere, near_roots, usual], 1)[:, :COUNT].astype(np.float32, order="C")


def test_every_operation_has_a_case():
    """A surrogate is gone before any kernel is written."""
    assert {op for op, _ in CASES} == {op for op in Op if op.is_elementwise} - {Op.surrogate}


def results_of(backend, x):
    low, high = apply(backend, "minimum", None, *x[1:]), apply(backend, "maximum", None, *x[1:])
    for (op, attr), (_, count, _) in CASES.items():
        yield apply(backend, op, attr, *((x[0], low, high) if op == "clip" else x[:count]))


def cpu_source(record):
    f = Function(FillCall, isa=record)
    with f.loop(0, f.constant(I64, COUNT * 4), 64) as offset:
        rows = [f.arguments[0] + offset + row * COUNT * 4 for row in range(3 + len(CASES))]
        x = [row.load(vector(F32, 16)) for row in rows[:3]]
        for row, value in zip(rows[3:], results_of(VectorMath(record, False), x)):
            row.store(value)
    return f.source()


def gpu_kernel(k):
    rows = [k.job + (k.block()[0] * THREADS + k.thread + row * COUNT) * 4 for row in range(3 + len(CASES))]
    for row, value in zip(rows[3:], results_of(ScalarMath(), [k.load(row, F32) for row in rows[:3]])):
        k.store(row, value)
    return THREADS


def table():
    return np.concatenate([arguments(), np.zeros((len(CASES), COUNT), np.float32)])


@np.errstate(all="ignore")
def check(rows):
    x = rows[:3].astype(np.float64)
    for ((op, attr), (oracle, count, ulps)), got in zip(CASES.items(), rows[3:]):
        want = np.float64(oracle(*((x[0], x[1:].min(0), x[1:].max(0)) if op == "clip" else x[:count])))
        nearest = want.astype(np.float32)
        unit = np.spacing(np.maximum(np.abs(nearest), np.float32(UNIT_AT_LEAST.get(op, 0))))
        good = (got == nearest) | np.isnan(got) & np.isnan(want) | (np.abs(got - want) <= ulps * unit + TINY)
        assert good.all(), (op, attr, x[:count, ~good][:, :4], got[~good][:4], want[~good][:4])
        assert op not in ("sin", "cos", "erf", "tanh") or np.nanmax(np.abs(got)) == 1


@pytest.mark.parametrize("record", dict.fromkeys(record.vectors for record in sets.on_host()), ids=lambda r: r.name)
def test_on_the_cpu(record):
    rows, source = table(), cpu_source(record)
    kernel = jit.load(source, record.features, lambda: source)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)(rows.ctypes.data)
    check(rows)


def test_on_the_gpu():
    rows, machine = table(), gpu.InterpretedDevice().machine
    ptx, _ = compiled(Recipe(gpu_kernel), 80)
    assert ".f64" not in ptx and "call" not in ptx
    address = machine.allocate(rows.nbytes)
    machine.write(address, rows.tobytes())
    machine.launch(machine.load(ptx, ENTRY), (COUNT // THREADS, 1, 1), (THREADS, 1, 1), 0, [address, 0])
    check(machine.read(address, rows.nbytes).view(np.float32).reshape(rows.shape))


@pytest.mark.parametrize(
    ("record", "triple", "call"),
    [(sets.GENERIC, "x86_64", "\tcall"), (sets.AVX512, "x86_64", "\tcall"), (sets.NEON, "aarch64", "\tbl\t")],
    ids=["generic", "avx512", "arm"],
)
def test_no_set_needs_a_library(record, triple, call):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    text = jit.assembly(cpu_source(record), record.features, f"{triple}-unknown-linux-gnu")
    assert "sqrt" in text and call not in text
