"""How rnnl behaves in a real process: each scenario is one figure, mostly a ratio within this run, with its bound."""

from __future__ import annotations

import argparse
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from race import read_cases
from racing import contenders

import rnnl

Run = Callable[[], object]
SHAPES = ((200, 1, 128), (100, 16, 256), (50, 64, 512))  # T, N and H


class Figure(NamedTuple):
    what: str
    value: float
    most: float


class Lstm:
    """A bound LSTM with as many inputs as units: inference, or with ``train`` forward and backward."""

    def __init__(
        self,
        steps: int,
        batch: int,
        hidden: int,
        *,
        train: bool = False,
        lengths: Any = None,
        resets: Any = None,
        interval: int = 0,
        threads: int | None = None,
        fill: dict[str, Any] | None = None,
    ) -> None:
        engine, attr, rng = rnnl.Engine("cpu", threads=threads), rnnl.PrimitiveAttr(), np.random.default_rng(0)
        attr.set_checkpoint_interval(interval)
        data, weights = (
            rnnl.MemoryDesc((steps, batch, hidden), "f32"),
            rnnl.MemoryDesc((1, 1, hidden, 4, hidden), "f32"),
        )
        tensors = {"src_layer": data, "weights_layer": weights, "weights_iter": weights, "dst_layer": data}
        diffs = {f"diff_{name}": desc for name, desc in tensors.items()}
        values = {name: rng.uniform(-1, 1, desc.dims).astype(np.float32) for name, desc in tensors.items()}
        values |= {name: values[name] / hidden**0.5 for name in ("weights_layer", "weights_iter")}
        values |= {"diff_dst_layer": values["dst_layer"], "seq_lengths": lengths, "resets": resets} | (fill or {})
        if lengths is not None:
            tensors["seq_lengths"] = rnnl.MemoryDesc((batch,), "s32")
        if resets is not None:
            tensors["resets"] = rnnl.MemoryDesc((steps, batch), "u8")
        prop = "forward_training" if train else "forward_inference"
        pds = [rnnl.PrimitiveDesc(rnnl.lstm_forward_desc(prop, "left2right", **tensors), engine, attr)]
        if train:
            desc = rnnl.lstm_backward_desc("backward", "left2right", **tensors, **diffs, flags="diff_weights_overwrite")
            pds.append(rnnl.PrimitiveDesc(desc, engine, hint=pds[0]))
        self._bind(pds, engine, values)

    def _bind(self, pds: list[rnnl.PrimitiveDesc], engine: rnnl.Engine, values: dict[str, Any]) -> None:
        self.args: dict[str, rnnl.Memory] = {}
        self.passes = []
        for pd in pds:
            for name in pd.args:
                if name not in self.args or self.args[name].desc != pd.arg_desc(name):
                    self.args[name] = memory = rnnl.Memory(pd.arg_desc(name), engine)
                    if name in values:
                        rnnl.reorder(np.broadcast_to(values[name], memory.desc.dims), memory)
            self.passes.append(
                rnnl.Primitive(pd).bind(rnnl.Stream(engine), {name: self.args[name] for name in pd.args})
            )
        self.working_bytes = pds[0].query("workspace_md").size + sum(pd.query("memory_consumption") for pd in pds)

    def __call__(self) -> None:
        for run in self.passes:
            run()


@rnnl.Cell
def own_lstm(x: Any, state: Any, w: Any) -> Any:
    i, f, g, o = np.split(x @ w["w"] + state[0] @ w["u"], 4, -1)
    c = rnnl.ops.sigmoid(f) * state[1] + rnnl.ops.sigmoid(i) * np.tanh(g)
    h = rnnl.ops.sigmoid(o) * np.tanh(c)
    return h, (h, c)


class OwnLstm(Lstm):
    """The same problem, with the cell as a user writes it."""

    def __init__(self, steps: int, batch: int, hidden: int, *, train: bool = False) -> None:
        engine, rng = rnnl.Engine("cpu"), np.random.default_rng(0)
        state, matrix = rnnl.MemoryDesc((batch, hidden), "f32", "nc"), rnnl.MemoryDesc((hidden, 4 * hidden), "f32")
        tensors: dict[str, Any] = {"src_iter": (state, state), "weights": {"w": matrix, "u": matrix}}
        tensors["src_layer"] = rnnl.MemoryDesc((steps, batch, hidden), "f32")
        prop = "forward_training" if train else "forward_inference"
        pds = [rnnl.PrimitiveDesc(own_lstm.forward_desc(prop, "left2right", **tensors), engine)]
        if train:
            desc = own_lstm.backward_desc("backward", "left2right", **tensors, flags="diff_weights_overwrite")
            pds.append(rnnl.PrimitiveDesc(desc, engine, hint=pds[0]))
        values = {name: rng.uniform(-1, 1, (steps, batch, hidden)) for name in ("src_layer", "diff_dst_layer")}
        values |= {f"weights.{name}": rng.uniform(-1, 1, matrix.dims) / hidden**0.5 for name in "wu"}
        self._bind(pds, engine, values)


def mean_seconds(run: Run, duration: float) -> float:
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < duration:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def ratio(subject: Run, baseline: Run, duration: float = 0.05, rounds: int = 5) -> float:
    """They take turns, and each is given its best."""
    turns = [(mean_seconds(subject, duration), mean_seconds(baseline, duration)) for _ in range(rounds)]
    return min(first for first, _ in turns) / min(second for _, second in turns)


def ragged() -> Iterator[Figure]:
    lengths = np.random.default_rng(0).integers(1, 1001, 32)
    short, full = Lstm(1000, 32, 128, train=True, lengths=lengths), Lstm(1000, 32, 128, train=True)
    for index, name in enumerate(("forward", "backward")):
        yield Figure(f"lengths in 1..T over the full batch, {name}", ratio(short.passes[index], full.passes[index]), 1)


def resets() -> Iterator[Figure]:
    for train in (False, True):
        starts = [np.random.default_rng(0).random(shape[:2]) < 0.05 for shape in SHAPES]
        pairs = [(Lstm(*s, train=train, resets=r), Lstm(*s, train=train)) for s, r in zip(SHAPES, starts)]
        worst = max(ratio(*pair, rounds=15) for pair in pairs)
        yield Figure(f"with resets over without, {'training' if train else 'inference'}, highest", worst, 1.05)


def own_cells() -> Iterator[Figure]:
    for train in (False, True):
        worst = max(ratio(OwnLstm(*s, train=train), Lstm(*s, train=train), rounds=15) for s in SHAPES)
        yield Figure(f"a user's LSTM over the built-in, {'training' if train else 'inference'}, highest", worst, 1.1)

    @rnnl.Cell
    def unseen(x: Any, h: Any, w: Any) -> Any:
        reset, new, update = np.split(rnnl.ops.layer_norm(np.concatenate([x, h], -1) @ w) * number, 3, -1)
        h = h + rnnl.ops.sigmoid(update - number) * (np.tanh(rnnl.ops.sigmoid(reset) * new) - h)
        return h, h

    number, x = time.time() % 1, np.ones((5, 3, 64), np.float32)  # the number keeps it out of the disk cache
    first_use = mean_seconds(lambda: unseen.vjp(x, x[0], np.ones((128, 192), np.float32))[1](x, None), 0)
    yield Figure("seconds to trace and compile a new cell, both passes", first_use, 3)


def varying_shapes() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    model, x = lstm_model(128), rng.standard_normal(100 * 16 * 128, np.float32)
    inputs = [x[: t * n * 128].reshape(t, n, 128) for t, n in zip(*rng.integers(1, (101, 17), (1000, 2)).T)]
    model(x.reshape(100, 16, 128))
    new = repeated = 0.0
    for index, each in enumerate(inputs):
        new += mean_seconds(lambda each=each: model(each), 0)
        repeated += statistics.median(mean_seconds(lambda each=each: model(each), 0) for _ in range(3))
        if index == len(inputs) // 2:
            halfway = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield Figure("Model on 1,000 random shapes: first calls over repeated ones", new / repeated, 1.1)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - halfway
    yield Figure("MiB by which the last 500 of them raise the peak memory", growth / 1024, 1)
    step, (case,) = x[:128].reshape(1, 1, 128), read_cases(Path(__file__).with_name("shapes.csv"), ["vad-step"])
    state, bound = model(step)[1], contenders.rnnl(case, "f32", rnnl.Engine("cpu").threads).run
    yield Figure("Model on vad-step over the bound primitive", ratio(lambda: model(step, state), bound, rounds=15), 2)


def lstm_model(hidden: int) -> rnnl.Model:
    import torch

    return rnnl.from_torch(torch.nn.LSTM(hidden, hidden))


def checkpointing() -> Iterator[Figure]:
    lean, full = Lstm(4000, 16, 256, train=True, interval=32), Lstm(4000, 16, 256, train=True)
    sizes = f"{lean.working_bytes / 1e6:.0f} of {full.working_bytes / 1e6:.0f} MB"
    yield Figure(f"checkpoints every 32 steps, memory ({sizes})", lean.working_bytes / full.working_bytes, 0.1)
    yield Figure("checkpoints every 32 steps, time", ratio(lean, full, rounds=3), 1.5)


def growth() -> Iterator[Figure]:
    base = Lstm(100, 16, 256)
    for axis, larger in (("T", Lstm(1000, 16, 256)), ("N", Lstm(100, 160, 256))):
        yield Figure(f"time for 10 times the {axis}", ratio(larger, base), 11)
        yield Figure(f"scratchpad for 10 times the {axis}", larger.working_bytes / base.working_bytes, 10)


def threads() -> Iterator[Figure]:
    yield Figure("N 1, H 32, T 30: default threads over one", ratio(Lstm(30, 1, 32), Lstm(30, 1, 32, threads=1)), 1.05)
    step, in_calls, start = Lstm(1, 1, 512), 0.0, time.process_time()
    for _ in range(40):
        in_calls += mean_seconds(step, 0)
        time.sleep(0.05)
    yield Figure("20 steps a second: CPU time over time in calls", (time.process_time() - start) / in_calls, 3)


def denormals() -> Iterator[Figure]:
    def saturated(x: float) -> Lstm:
        return Lstm(50, 4, 1024, fill={"weights_layer": -0.1, "weights_iter": -0.1, "src_layer": x})

    shut = ratio(saturated(0.1), saturated(-0.1))
    yield Figure("gates shut and wide open, slower over faster", max(shut, 1 / shut), 1.5)
    last_only = np.zeros((2000, 1, 1))
    last_only[-1] = 1
    fading, steady = Lstm(2000, 4, 128, train=True, fill={"diff_dst_layer": last_only}), Lstm(2000, 4, 128, train=True)
    yield Figure("vanishing gradients over steady ones", ratio(fading, steady), 1.5)


def int8() -> Iterator[Figure]:
    cases = read_cases(Path(__file__).with_name("shapes.csv"), [])
    cores = rnnl.Engine("cpu").threads
    for mode, title, most in (("int8", "static", 1.0), ("dynamic", "dynamic", 0.8)):
        ratios = [ratio(*(contenders.rnnl(case, each, cores).run for each in (mode, "f32")), 0.02) for case in cases]
        yield Figure(f"{title} int8 over f32 on the race's shapes, mean", statistics.geometric_mean(ratios), most)
        yield Figure(f"{title} int8 over f32, highest ({cases[np.argmax(ratios)].name})", max(ratios), most)


def contention() -> Iterator[Figure]:
    cores = os.sched_getaffinity(0)
    shapes = ((1, 1, 256), (200, 1, 256), (50, 32, 256))
    pairs = {shape: (Lstm(*shape, threads=max(2, len(cores))), Lstm(*shape, threads=1)) for shape in shapes}

    def compare(condition: str) -> Iterator[Figure]:
        for shape, pair in pairs.items():
            yield Figure(f"{condition}, (T, N, H) = {shape}: all threads over one", ratio(*pair, 0.4, 3), 2)

    def confine(allowed: set[int]) -> None:
        for thread in threading.enumerate():
            os.sched_setaffinity(thread.native_id or 0, allowed)

    for each_core in (1, 3):
        hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(each_core * len(cores))]
        try:
            yield from compare(f"{each_core} busy process(es) a core")
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()
    confine({min(cores)})
    yield from compare("confined to one core")
    confine(cores)


def interrupt() -> Iterator[Figure]:
    long_call = Lstm(20_000, 1, 4096)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.perf_counter()
    try:
        long_call()
    except KeyboardInterrupt:
        yield Figure("seconds from Ctrl-C to KeyboardInterrupt", time.perf_counter() - start - 0.5, 1)


def startup() -> Iterator[Figure]:
    example = str(Path(__file__).parents[1] / "examples" / "first_lstm.py")
    with tempfile.TemporaryDirectory() as cache:

        def process(*arguments: str) -> Run:
            environment = os.environ | {"RNNL_CACHE_DIR": cache}
            return lambda: subprocess.run(
                [sys.executable, *arguments], env=environment, check=True, capture_output=True
            )

        for what, run, tries, most in (
            ("import rnnl", process("-c", "import rnnl"), 3, 0.6),
            ("a first LSTM, empty cache", process(example), 1, 10),
            ("a first LSTM, warm cache", process(example), 3, 1.5),
        ):
            yield Figure(f"seconds for a whole process: {what}", min(mean_seconds(run, 0) for _ in range(tries)), most)


_OF_CALLS = (varying_shapes, ragged, resets, own_cells, checkpointing, growth, denormals, int8)
SCENARIOS = {f.__name__: f for f in (*_OF_CALLS, threads, contention, interrupt, startup)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; all by default")
    chosen, missed = parser.parse_args().only or SCENARIOS, False
    if unknown := set(chosen) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    for name in chosen:
        for what, value, most in SCENARIOS[name]():
            missed |= value > most
            print(f"{what:<76} {value:6.2f}  at most {most:<4} {'MISSED' * (value > most)}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
