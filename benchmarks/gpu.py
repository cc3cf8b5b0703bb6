"""Checks the GPU engine on a real device, and times it beside cuDNN.

intrinsics  each instruction that the kernels name, on the device and on the tests' PTX interpreter
paths       each path and data type, on the GPU engine and on the CPU engine
race        the shapes of race.py, against cuDNN through PyTorch, which must be a build with CUDA: the primitives in
            bf16, f32 and training, and then the PyTorch modules in training
scan        rnnl's Scan against a PyTorch loop, for a cell with layer norms

A time is the median of whole calls, each waited for. f32 is strict on both sides, but for the modules: those
have TF32 on both, as PyTorch has by default.

--count needs no device. It runs race.py's shapes in bf16 on the interpreter, and prints what one call asks of a GPU,
beside the least possible. Those are counts, and say nothing of speed.

--host needs none either. It times the host's share of a module's call, with a driver that takes no time.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from race import TOLERANCE, median_call, read_cases
from racing import contenders

import rnnl
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I32, Value
from rnnl.engines.cuda.kernels import intrinsics, records
from rnnl.engines.cuda.kernels.fragments import prepared, zeros
from rnnl.engines.cuda.kernels.regions import Region
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction
from rnnl.engines.cuda.plan.compiler import Recipe
from rnnl.engines.cuda.plan.launches import Launches
from rnnl.engines.memory import driver
from rnnl.engines.memory.buffers import dtype_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from helpers import formats, harness
from helpers.gpu import InterpretedDevice, install
from helpers.problems import make

SHAPES = Path(__file__).with_name("shapes.csv")
ROWS = 8 * WARP
SMALL_GOAL, GOAL = 1.5, 0.7  # times cuDNN's speed: up to 16 rows and 128 units, and elsewhere
SCAN_GOAL = 10
TF32_TOLERANCE = 5e-3
MMA_TERMS = 16 * 8 * 16  # the multiply-adds of one instruction in bf16


class ProbeJob(NamedTuple):
    words: Region  # (ROWS, 8), of which each thread replaces the first four


def probe(k: GpuFunction, name: str) -> int:
    address = records.read(k, ProbeJob).words[k.block()[0] * WARP + k.thread,]
    a, b = k.load_words(address), k.load_words(address + 16)
    if name.startswith("mma"):
        kind = name.removeprefix("mma ")
        sums = [total.value for total in zeros(k, kind, 4)]
        results = intrinsics.mma(kind, prepared(kind, a), prepared(kind, b[:2]), sums)
        results = [value if value.type == F32 else value.cast("sitofp", F32) for value in results]
    else:
        results = [SCALARS[name](word.cast("bitcast", F32)) for word in a]
    k.store_words(address, [value.cast("bitcast", I32) for value in results])
    return WARP


MATH = intrinsics.ScalarMath()
SCALARS: dict[str, Callable[[Value], Value]] = {
    "logistic": MATH.logistic,
    "tanh": MATH.tanh,
    "exchange": lambda x: intrinsics.exchange(x, 2) - intrinsics.exchange(x, 16),
    "product": lambda x: (x * x).unfused() - 1,
    "fma": lambda x: x * x + x,
    "round to tf32": lambda x: intrinsics.to_tf32(x.cast("bitcast", I32)) & ~0x1FFF,
    **{f"round to {to}": lambda x, to=to: MATH.round_to(x * 32, to) for to in ("bf16", "f16", "s32", "s8", "u8")},
}


def run_probe(device: Any, name: str, words: Any) -> Any:
    launches, stream = Launches(device.processors), driver.LEGACY_STREAM
    job = ProbeJob(Region.dense("words", 0, DataType.s32, (ROWS, 8)))
    launches.launch(Recipe(probe, (name,)), (ROWS // WARP, 1, 1), job)
    data, jobs = device.allocate(words.nbytes), device.allocate(launches.record_bytes)
    device.upload(data, words, stream)
    device.upload(jobs, launches.records({"words": data}), stream)
    for launch in launches.on_device(device, jobs):
        device.launch(launch, stream)
    return device.download(data, words.nbytes, stream).view(np.float32).reshape(ROWS, 8)[:, :4]


def check_intrinsics(_: argparse.Namespace) -> bool:
    device, rng, passed = driver.device(0), np.random.default_rng(0), True
    emulation = InterpretedDevice(device.capability)
    for name in [*(f"mma {kind}" for kind in intrinsics.MMA), *SCALARS]:
        kind = name.removeprefix("mma ")
        if kind in formats.STATIC:
            words = rng.integers(0, 256, ROWS * 32, np.uint8)
        else:
            dtype = dtype_of(DataType(kind if kind in formats.HALF else "f32"))
            words = rng.normal(0, 4, ROWS * 32 // dtype.itemsize).astype(dtype)
        real, emulated = (run_probe(each, name, words) for each in (device, emulation))
        error = np.abs(real - emulated).max() / np.abs(emulated).max()
        inexact = name in ("logistic", "tanh", "mma tf32", "mma bf16", "mma f16")
        passed &= report(name, error, 1e-6 * inexact)
    return passed


def check_paths(options: argparse.Namespace) -> bool:
    passed = True
    variants = ("lstm",) if options.interpreter else ("tanh", "lstm", "peephole_projection", "augru", "lbr_gru")
    types = ("tf32", "u8") if options.interpreter else ("f32", "tf32", "bf16", "f16", "u8", "s8", "rows", "rows+f32")
    for variant in variants:
        for data_type in types:
            stored = data_type.replace("tf32", "f32")
            sizes = {"steps": 2, "batch": 3} if options.interpreter else {"steps": 12, "batch": 43, "hidden": 128}
            small = make(variant, "bidirectional_sum", layers=2, projection=sizes.get("hidden", 19), **sizes)
            small = replace(small, validity="mask", resets=True, data_type=stored)
            large = small if options.interpreter else replace(small, layers=1, steps=6, batch=150, hidden=530)
            runs = [("steps", harness.infer, large, 0)]
            if not formats.is_int8(small):
                runs += [("persistent", harness.infer, small, 0), ("steps", harness.train, large, 0)]
                runs += [(path, harness.train, small, 5) for path in ("steps", "persistent")]
            for path, run, problem, checkpoint in runs:
                expected = run(problem, harness.host_isas("u8" if formats.is_int8(small) else stored)[0])
                fpmath = "tf32" if data_type == "tf32" else "strict"
                results = run(problem, path, engine="gpu", checkpoint=checkpoint, fpmath=fpmath, user_scratchpad=False)
                error = max(distance(value, expected[name]) for name, value in results.items())
                title = f"{variant} {data_type} {run.__name__} {path}{' checkpoints' * bool(checkpoint)}"
                passed &= report(title, error, {"f32": 1e-4, "tf32": TF32_TOLERANCE, "f16": 5e-3}.get(data_type, 3e-2))
    return passed


def race(options: argparse.Namespace) -> bool:
    import torch

    cases, passed = read_cases(SHAPES, options.shapes), True
    if options.interpreter:
        cases = [replace(case, steps=8, batch=2, input=8, hidden=8) for case in cases[::8]]
    for mode in ("bf16", "f32", "train", "modules"):
        torch.backends.cudnn.allow_tf32, speedups = mode == "modules", []
        rival = rival_in(torch.bfloat16 if mode == "bf16" else torch.float32, torch_device(options))
        for case in cases:
            try:
                ours, theirs = contestants(case, mode, torch_device(options))
                results = ours.results()
                error = max(distance(results[name], want) for name, want in theirs.results().items())
                passed &= report(f"{case.name} {mode}", error, TOLERANCE.get(mode, TF32_TOLERANCE))
                if not options.interpreter:
                    goal = SMALL_GOAL if case.batch <= 16 and case.hidden <= 128 else GOAL
                    speedups.append(compare(ours.run, theirs.run, rival, goal))
            except contenders.Unsupported as reason:
                print(f"{case.name} {mode}: skipped: {reason}")
            except Exception:  # a device is seldom at hand, so the other shapes still run
                print(f"{case.name} {mode}: FAILED\n{traceback.format_exc()}")
                passed = False
        if speedups:
            print(f"{mode}: mean {statistics.geometric_mean(speedups):.2f}x of {len(speedups)}")
    return passed


def contestants(case: contenders.Case, mode: str, device: str) -> tuple[contenders.Prepared, contenders.Prepared]:
    """Ours, which has run once, and PyTorch's."""
    theirs = contenders.torch(case, mode.replace("modules", "train"), 1, device=device)
    if mode == "modules":
        from rnnl.frontends.torch import convert

        ours = contenders.torch(case, "train", 1, functools.partial(convert, devices=("cpu", "cuda")), device)
    else:
        ours = contenders.rnnl(case, mode, 1, "gpu")
    ours.run()
    return ours, theirs


def rival_in(dtype: Any, device: str) -> str:
    """Not every release of PyTorch gives every type to cuDNN."""
    import torch

    with torch.enable_grad():
        y = torch.nn.GRU(8, 8).to(device, dtype)(torch.zeros(2, 2, 8, device=device, dtype=dtype))[0]
    return "cuDNN" if "Cudnn" in y.grad_fn.name() else "PyTorch without cuDNN"


def scan(options: argparse.Namespace) -> bool:
    import torch

    from rnnl.frontends.torch import Scan

    class NormedGru(torch.nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.gates, self.candidate = torch.nn.Linear(2 * width, 2 * width), torch.nn.Linear(2 * width, width)
            self.norm = torch.nn.LayerNorm(width)

        def forward(self, x: Any, h: Any) -> Any:
            reset, keep = self.gates(torch.cat([x, h], -1)).sigmoid().chunk(2, -1)
            return keep * h + (1 - keep) * self.norm(self.candidate(torch.cat([x, reset * h], -1))).tanh()

    def loop(cell: Any, x: Any, h: Any) -> Any:
        return torch.stack([h := cell(step, h) for step in x]), h

    def call(run: Any, x: Any, h: Any) -> Any:
        y = run(x, h)[0]
        return torch.autograd.grad(y.square().sum(), x)[0] if x.requires_grad else y

    passed, device = True, torch_device(options)
    torch.manual_seed(0)
    for steps, batch, width in [(4, 2, 8)] if options.interpreter else [(200, 8, 64), (200, 32, 128), (100, 64, 512)]:
        cell, h = NormedGru(width).to(device), torch.zeros(batch, width, device=device)
        for trains in (False, True):
            x = torch.randn(steps, batch, width, device=device, requires_grad=trains)
            ours, theirs = (partial(call, run, x, h) for run in (Scan(cell), partial(loop, cell)))
            with torch.set_grad_enabled(trains):
                title = f"T={steps} N={batch} H={width} {'training' if trains else 'inference'} on {device}"
                passed &= report(title, distance(ours().cpu().numpy(), theirs().cpu().numpy()), 5e-3)
                if not options.interpreter:
                    compare(ours, theirs, "the loop", SCAN_GOAL)
    return passed


def count(options: argparse.Namespace) -> None:
    device = driver.device(0)
    device.processors = 132
    print(f"At most {options.steps} steps, on {device.processors} multiprocessors. Bytes count before any cache.")
    print("The least is 1 launch, no wait, each element moved once, and no instruction that multiplies padding.")
    print(f"{'':<20} {'launches':>8} {'waits':>5} {'global MB':>10} {'least':>8} {'mma':>9} {'least':>9}")
    for case in read_cases(SHAPES, options.shapes):
        case = replace(case, steps=min(case.steps, options.steps))
        ours = contenders.rnnl(case, "bf16", 1, "gpu")
        with device.counting() as found:
            ours.run()
        tensors, valid = case.tensors(), int(case.lengths().sum())
        weights = tensors["weights_layer"].size + tensors["weights_iter"].size
        least = 2 * (weights + valid * case.input + math.prod(case.output_shape()))  # each element once
        moved = f"{(found['loaded'] + found['stored']) / 1e6:>10.2f} {least / 1e6:>8.2f}"
        multiplied = f"{found['mma']:>9} {math.ceil(weights * valid / MMA_TERMS):>9}"
        print(f"{case.name:<20} {found['kernels']:>8} {found['device waits']:>5} {moved} {multiplied}", flush=True)


def torch_device(options: argparse.Namespace) -> str:
    import torch

    if not options.interpreter and not torch.cuda.is_available():
        sys.exit("this part needs a build of PyTorch with CUDA")
    return "cpu" if options.interpreter else "cuda"


def compare(ours: Callable[[], object], theirs: Callable[[], object], rival: str, goal: float) -> float:
    """Time both, and return the speed-up."""
    import torch

    runs = [lambda run=run: (run(), torch.cuda.synchronize()) for run in (ours, theirs)]
    own, other = np.min([[median_call(run) * 1e6 for run in runs] for _ in range(5)], 0)
    verdict = f"{other / own:.2f}x; the goal of {goal}x is {'met' if other / own >= goal else 'missed'}"
    print(f"    rnnl {own:.1f} us, {rival} {other:.1f} us: {verdict}", flush=True)
    return float(other / own)


def distance(value: Any, expected: Any) -> float:
    value, expected = np.float64(value), np.float64(expected)
    return float(np.nan_to_num(np.linalg.norm(value - expected) / np.linalg.norm(expected), nan=np.inf))


def report(title: str, error: float, limit: float) -> bool:
    print(f"{title:<56} error {error:<9.2g} {'ok' if error <= limit else 'WRONG'}", flush=True)
    return bool(error <= limit)


def main() -> None:
    parts = {"intrinsics": check_intrinsics, "paths": check_paths, "race": race, "scan": scan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--interpreter", action="store_true", help="rehearse without a GPU, on tiny shapes")
    parser.add_argument("--shapes", nargs="+", default=[], help="names or groups of shapes.csv; by default all")
    parser.add_argument("--count", action="store_true", help="count on the interpreter, instead of all the parts")
    parser.add_argument("--steps", type=int, default=8, help="the most that --count runs of each shape")
    parser.add_argument("--host", action="store_true", help="time the host's share, instead of all the parts")
    options = parser.parse_args()
    if options.host:
        from racing import idle_gpu

        sys.exit(not idle_gpu.report())
    if options.count:
        install(pytest.MonkeyPatch(), InterpretedDevice((9, 0)))
        count(options)
        return
    if options.interpreter:
        install(pytest.MonkeyPatch(), InterpretedDevice())
        print("On the interpreter, beside PyTorch on the CPU: nothing is timed.")
    try:
        device = driver.device(rnnl.Engine("gpu").index)
    except rnnl.Unimplemented as error:
        sys.exit(str(error))
    print(f"compute capability {device.capability}, {device.processors} multiprocessors")
    sys.exit(not all([parts[name](options) for name in options.only]))


if __name__ == "__main__":
    main()
