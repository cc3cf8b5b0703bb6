"""``rnnl bench`` on a whole ONNX model: ONNX Runtime alone, and with rnnl."""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rnnl.base.errors import Error, InvalidArguments
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.command.feeds import feeds_for
from rnnl.frontends.command.sessions import opened, settings
from rnnl.frontends.command.timing import times_of
from rnnl.frontends.command.twins import twin_of
from rnnl.frontends.onnx.options import StockSession
from rnnl.frontends.onnx.quantizing import floats_in
from rnnl.frontends.onnx.session import InferenceSession
from rnnl.frontends.quantize.search import outputs_distance

AGREEMENT = 1e-3  # the relative L2 distance that rounding in f32 stays well under
_ROUNDINGS = 3  # ONNX Runtime's own, and up to twice as much of rnnl's
_ROUNDS = 5
_PROFILED_RUNS = 5
_NAP = 0.02  # seconds
_MOST_NAPS = 50
_RECURRENT = ("RNN", "LSTM", "GRU", "DynamicQuantizeLSTM", "Recurrent")  # the last is rnnl's
_CONTROL = ("If", "Loop", "Scan")


def bench(options: Namespace) -> None:
    path = options.subject
    threads = options.threads or 0
    stock = opened(path, threads, StockSession)
    feeds = feeds_for(stock, dict(options.input), dict(options.dim))
    inputs = ", ".join(f"{name} {array.shape if array.ndim else array}" for name, array in feeds.items())
    try:
        wanted = stock.run(None, feeds)
    except Exception as error:
        advice = "give or describe them with --input or --dim, or time the recurrent layers alone with --steps"
        raise InvalidArguments(f"the model does not run on the inputs {inputs}: {advice}. {error}") from None
    ours = opened(path, threads)
    print(f"inputs: {inputs}\non rnnl: {', '.join(ours.replaced) or 'no node'}")
    for name, reason in ours._left:
        print(f"not on rnnl: {name}: {reason}")
    print(f"recurrent share: {recurrent_share(path, threads, feeds):.0%} of the time in ONNX Runtime's nodes")
    if not ours.replaced:  # the two sessions are the same, so any ratio would be noise
        seconds = take_turns({"": partial(stock.run, None, feeds)}, options.seconds)[""]
        print(f"onnxruntime: {seconds * 1e3:.4f} ms")
        return
    distance = distance_between(ours.run(None, feeds), wanted)
    # A model that draws random numbers differs from itself, and one in int8 from its weights in float.
    bound = AGREEMENT + 2 * distance_between(stock.run(None, feeds), wanted)
    if ours.report:
        bound += 2 * ours.report.max_error
    rounding = _distance_of_twin(path, ours, feeds, wanted) if distance > bound else 0
    bound += _ROUNDINGS * rounding
    verdict = "agree" if distance <= bound else "differ"
    if _ROUNDINGS * rounding >= 1:  # as far as unrelated outputs, which may then differ in shape too
        verdict = "cannot be compared"
    print(f"outputs: {verdict}, with a relative L2 distance of {distance:.2g}")
    if rounding:
        print(f"rounding: ONNX Runtime's own outputs move by {rounding:.2g} if the recurrent nodes round otherwise")
    runs = {"onnxruntime": partial(stock.run, None, feeds), "with rnnl": partial(ours.run, None, feeds)}
    times = take_turns(runs, options.seconds)
    print(*(f"{name}: {seconds * 1e3:.4f} ms" for name, seconds in times.items()), sep="\n")
    print(f"speed: {times['onnxruntime'] / times['with rnnl']:.2f}x")
    if verdict == "differ":
        raise Error(f"the outputs differ by {distance:.2g}, which is more than {bound:.2g}")


def _distance_of_twin(path: str, ours: InferenceSession, feeds: Mapping[str, Array], wanted: list[Any]) -> float:
    """How far rounding in the replaced nodes moves the outputs in ONNX Runtime alone; 0 if that cannot be found."""
    try:
        return distance_between(twin_session(path, ours).run(None, feeds), wanted)
    except Exception:  # ONNX Runtime's errors have no base of their own
        return 0


def twin_session(path: str, ours: InferenceSession) -> Any:
    options = settings(1)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(Path(path).parent))
    twin = twin_of(path, {node.name: node.layer for node in ours._replacements})
    return StockSession(twin, options, enable_fallback=0)


def distance_between(got: list[Any], wanted: list[Any]) -> float:
    """The relative L2 distance over the outputs that are numbers, integers too. A NaN must be in both."""

    def numbers(outputs: list[Any]) -> list[Array]:
        real = [
            output.astype(float) if isinstance(output, np.ndarray) and output.dtype.kind in "iub" else output
            for output in outputs
        ]
        return [np.where(np.isnan(array), np.inf, array) for array in floats_in(real)]

    return outputs_distance(numbers(got), numbers(wanted))


def recurrent_share(path: str, threads: int, feeds: Mapping[str, Array]) -> float:
    """The recurrent nodes' share of the time in ONNX Runtime's own session."""
    recurrent, total = node_times(path, threads, feeds)
    return recurrent / max(total, 1e-9)


def node_times(path: str, threads: int, feeds: Mapping[str, Array], kind: Any = StockSession) -> tuple[float, float]:
    """The seconds of a run in the recurrent nodes and in all the nodes, by ONNX Runtime's profiler.

    Each node counts with its median, as one interruption outlasts a small model.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = settings(threads)
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = kind(path, options)
        for _ in range(_PROFILED_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    durations: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in events:
        # The time of a node with bodies holds theirs.
        if event["name"].endswith("_kernel_time") and (op := event["args"]["op_name"]) not in _CONTROL:
            durations[op, event["name"]].append(event["dur"])
    times = {node: statistics.median(each) * len(each) / _PROFILED_RUNS / 1e6 for node, each in durations.items()}
    return sum(each for (op, _), each in times.items() if op in _RECURRENT), sum(times.values())


def take_turns(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Seconds a call for each: the median over the rounds of the median within its turn. Each has ``seconds``."""
    turns: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(_ROUNDS if seconds else 1):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            _wait_for_quiet()
            runs[name]()  # which wakes its threads, and fills the caches
            turns[name].append(statistics.median(times_of(runs[name], seconds / _ROUNDS)))
    return {name: statistics.median(times) for name, times in turns.items()}


def _wait_for_quiet() -> None:
    """Wait until ONNX Runtime's threads have stopped spinning, as they would take cores from the next contender."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - used < _NAP / 10:
            return
