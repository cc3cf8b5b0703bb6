"""Checks the GPU engine on a real device, and times it beside cuDNN.

intrinsics  each instruction that the kernels name, on the device and on the tests' PTX interpreter
paths       each path and data type, on the GPU engine and on the CPU engine
race        the shapes of race.py, against cuDNN through PyTorch, which must be a build with CUDA

A time is the median of whole calls, each waited for. f32 is strict on both sides.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import numpy as np
import pytest
from race import TOLERANCE, median_call, read_cases

import rnnl
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.values import F32, I32, Value
from rnnl.engines.cuda.compiler import Recipe
from rnnl.engines.cuda.kernels import intrinsics, records
from rnnl.engines.cuda.kernels.fragments import prepared, zeros
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction
from rnnl.engines.cuda.launches import Launches
from rnnl.engines.cuda.regions import Region
from rnnl.engines.runtime import driver
from rnnl.engines.runtime.buffers import dtype_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from helpers import formats, harness
from helpers.gpu import InterpretedDevice, install
from helpers.problems import make

ROWS = 8 * WARP
SMALL_GOAL, GOAL = 1.5, 0.5  # times cuDNN's speed: up to 16 rows and 128 units, and elsewhere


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
    "product": lambda x: (x * x).rounded() - 1,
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
                runs += [("steps", harness.train, small, 5)]
            for path, run, problem, checkpoint in runs:
                expected = run(problem, harness.host_isas("u8" if formats.is_int8(small) else stored)[0])
                fpmath = "tf32" if data_type == "tf32" else "strict"
                results = run(problem, path, engine="gpu", checkpoint=checkpoint, fpmath=fpmath, user_scratchpad=False)
                error = max(distance(value, expected[name]) for name, value in results.items())
                title = f"{variant} {data_type} {run.__name__} {path}{' checkpoints' * bool(checkpoint)}"
                passed &= report(title, error, {"f32": 1e-4, "tf32": 5e-3, "f16": 5e-3}.get(data_type, 3e-2))
    return passed


def race(options: argparse.Namespace) -> bool:
    import torch

    if not options.interpreter and not torch.cuda.is_available():
        sys.exit("the race needs a build of PyTorch with CUDA")
    torch.backends.cudnn.allow_tf32 = False
    cases = read_cases(Path(__file__).with_name("shapes.csv"), [])
    if options.interpreter:
        cases = [replace(case, steps=8, batch=2, input=8, hidden=8) for case in cases[::4]]
    passed, device, wait = (True, "cpu", list) if options.interpreter else (True, "cuda", torch.cuda.synchronize)
    for mode in ("f32", "bf16", "train"):
        print(f"\n{mode + ', microseconds':<22} {'rnnl':>10} {'cuDNN':>10} speed-up  goal")
        speedups = []
        for case in cases:
            ours = contenders.rnnl(case, mode, 1, "gpu")
            ours.run()
            try:
                theirs = contenders.torch(case, mode, 1, device=device)
            except contenders.Unsupported:
                print(f"{case.name:<22} {median_call(ours.run) * 1e6:>10.1f} {'-':>10}")
                continue
            results = ours.results()
            error = max(distance(results[name], want) for name, want in theirs.results().items())
            if not error < TOLERANCE[mode]:
                passed = report(f"{case.name} {mode}", error, TOLERANCE[mode])
            runs = (ours.run, lambda theirs=theirs: (theirs.run(), wait()))
            times = np.min([[median_call(run) for run in runs] for _ in range(1 if options.interpreter else 5)], 0)
            speedups.append(times[1] / times[0])
            goal = SMALL_GOAL if case.batch <= 16 and case.hidden <= 128 else GOAL
            verdict = f"{speedups[-1]:>7.2f}x {goal:>4}x {'met' if speedups[-1] >= goal else 'missed'}"
            print(f"{case.name:<22} {times[0] * 1e6:>10.1f} {times[1] * 1e6:>10.1f} {verdict}", flush=True)
        print(f"{mode}: mean {statistics.geometric_mean(speedups):.2f}x of {len(speedups)}")
    return passed


def distance(value: Any, expected: Any) -> float:
    value, expected = np.float64(value), np.float64(expected)
    return float(np.nan_to_num(np.linalg.norm(value - expected) / np.linalg.norm(expected), nan=np.inf))


def report(title: str, error: float, limit: float) -> bool:
    print(f"{title:<56} error {error:<9.2g} {'ok' if error <= limit else 'WRONG'}", flush=True)
    return bool(error <= limit)


def main() -> None:
    parts = {"intrinsics": check_intrinsics, "paths": check_paths, "race": race}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--interpreter", action="store_true", help="rehearse without a GPU, on tiny shapes")
    options = parser.parse_args()
    if options.interpreter:
        install(pytest.MonkeyPatch(), InterpretedDevice())
        print("On the interpreter, beside PyTorch on the CPU: the times mean nothing.")
    try:
        device = driver.device(rnnl.Engine("gpu").index)
    except rnnl.Unimplemented as error:
        sys.exit(str(error))
    print(f"compute capability {device.capability}, {device.processors} multiprocessors")
    sys.exit(not all([parts[name](options) for name in options.only]))


if __name__ == "__main__":
    main()
