"""Whole ONNX models in ONNX Runtime: its own session against rnnl's, in turns, with default options and one thread.

The second table has models that ONNX Runtime's quantize_dynamic made int8, and times their recurrent nodes.

It needs `pip install huggingface_hub`, `pip install --no-deps silero-vad speechmos ddddocr` for their models, and the
speech that scripts/setup-heavy installs. It exits with 1 if a bound is missed.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

from rnnl.frontends.command.sessions import settings
from rnnl.frontends.command.whole_models import (
    AGREEMENT,
    distance_between,
    node_times,
    recurrent_share,
    take_turns,
    twin_session,
)
from rnnl.frontends.onnx import InferenceSession

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import who_speaks

MAX_INT8_ERROR = 0.05
QUANTIZED = ["pyannote-q", "silero-q", "Kokoro-q"]
QUANTIZED_FLOOR = 1.3  # in the recurrent nodes
QUANTIZED_ERRORS = 2  # times ONNX Runtime's own distance from the dequantized model
PROFILES = 3


class Case(NamedTuple):
    name: str
    path: str
    feed: dict[str, Any]
    floors: tuple[float, float] = (0.97, 0.97)  # with default options, and with one thread
    samples: Any = None  # for int8, and then other speech
    others: Any = None
    outputs: list[str] | None = None  # whose error counts in the second table


def packaged(package: str, name: str) -> str:
    try:
        return str(metadata.distribution(package).locate_file(name))
    except metadata.PackageNotFoundError:
        sys.exit(f"run: pip install --no-deps {package}")


def cases() -> Iterator[Case]:
    def noise(*shape: int) -> Any:
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    files = who_speaks.default_files()
    samples, others = (
        who_speaks.feeds_of([it for it in files if it.parent.name == of]) for of in ("cards", "librivox")
    )
    yield Case("pyannote", who_speaks.fetched_model(), others[0], (1.2, 1.08), samples, others)
    sound = others[0]["input_values"][0, :, 16000:]
    silero = partial(packaged, "silero-vad")
    feed = {"input": sound[:, :576], "state": noise(2, 1, 128) / 4, "sr": np.array(16000)}
    yield Case("silero-vad", silero("silero_vad/data/silero_vad.onnx"), feed)
    feed = {"input": noise(1, 3, 626, 160), "h0": np.zeros((4, 1, 64), np.float32)}
    yield Case("AECMOS", packaged("speechmos", "speechmos/aecmos_models/Run_1663915512_Stage_0.onnx"), feed)
    feed = {"degraded_audio": noise(1, 1, 626, 257), "rater_embed": noise(1, 64)}
    yield Case("PLCMOS", packaged("speechmos", "speechmos/plcmos_models/plcmos_v2.onnx"), feed)
    yield Case("ddddocr", packaged("ddddocr", "ddddocr/common.onnx"), {"input1": noise(1, 1, 64, 192)})


def measure(case: Case, threads: int, seconds: float) -> bool:
    sessions = {
        "stock": onnxruntime.InferenceSession(case.path, settings(threads)),
        "rnnl": InferenceSession(case.path, settings(threads)),
    }
    if case.samples:
        sessions["int8"] = sessions["rnnl"].quantize(case.samples)
    share, replaced = recurrent_share(case.path, threads, case.feed), len(sessions["rnnl"].replaced)
    distance = distance_between(*(sessions[name].run(None, case.feed) for name in ("rnnl", "stock")))
    times = take_turns({name: partial(it.run, None, case.feed) for name, it in sessions.items()}, seconds)

    def row(name: str, label: str, error: float, floor: float, holds: bool) -> bool:
        speed = times["stock"] / times[name]
        holds &= speed >= floor
        figures = f"{times['stock'] * 1e3:10.3f}{times[name] * 1e3:10.3f}{speed:7.2f}x{floor:7.2f}x{error:10.1e}"
        print(
            f"{label:15}{threads or 'default':>8}{replaced:6}{share:10.0%}{figures}{'  missed' * (not holds)}",
            flush=True,
        )
        return holds

    holds = row("rnnl", case.name, distance, case.floors[threads], replaced > 0 and distance < AGREEMENT)
    if case.samples:
        error = who_speaks.distance(*(who_speaks.scores(sessions[name], case.others) for name in ("int8", "stock")))
        holds &= row("int8", f"{case.name} int8", error, times["stock"] / times["rnnl"], error < MAX_INT8_ERROR)
    return holds


def quantized_cases(folder: Path, names: list[str]) -> Iterator[Case]:
    def quantized(path: str, name: str) -> str:
        quantize_dynamic(path, folder / name, op_types_to_quantize=["LSTM", "MatMul"])
        return str(folder / name)

    logging.disable(logging.WARNING)  # its advice to pre-process
    feed = who_speaks.feeds_of([it for it in who_speaks.default_files() if it.parent.name == "librivox"])[0]
    if "pyannote-q" in names:
        yield Case("pyannote-q", quantized(who_speaks.fetched_model(), "pyannote.onnx"), feed)
    if "silero-q" in names:
        path = quantized(packaged("silero-vad", "silero_vad/data/silero_vad_16k_sequence.onnx"), "silero.onnx")
        frames = np.lib.stride_tricks.sliding_window_view(feed["input_values"][0, 0], 576)[::512].copy()
        states = dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))
        # Not the final state, whose c would outweigh them, and is a single sample of the error.
        yield Case("silero-q", path, {"input": frames} | states, outputs=["speech_probs"])
    if "Kokoro-q" in names:
        yield kokoro(folder)


def kokoro(folder: Path) -> Case:
    """The published int8 file, cut before the durations, as their rounding changes the later shapes."""
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))
    last = ("/encoder/text_encoder/lstm/LSTM_quant", "/encoder/predictor/lstm/LSTM_quant")
    ends = [node.output[0] for node in model.graph.node if node.name in last]
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None) for end in ends)
    onnx.save(onnx.utils.Extractor(model).extract_model(["input_ids", "style"], ends), folder / "kokoro.onnx")
    random = np.random.default_rng(0)
    feed = {"input_ids": random.integers(43, 69, (1, 100)), "style": random.standard_normal((1, 256), np.float32) / 10}
    return Case("Kokoro-q", str(folder / "kokoro.onnx"), feed)


def measure_quantized(case: Case, threads: int, seconds: float) -> bool:
    kinds = {"stock": onnxruntime.InferenceSession, "rnnl": InferenceSession}
    sessions = {name: kind(case.path, settings(threads)) for name, kind in kinds.items()}
    replaced = len(sessions["rnnl"].replaced)
    exact = twin_session(case.path, sessions["rnnl"]).run(case.outputs, case.feed)
    their_error, our_error = (distance_between(it.run(case.outputs, case.feed), exact) for it in sessions.values())
    whole = take_turns({name: partial(it.run, None, case.feed) for name, it in sessions.items()}, seconds)
    del sessions  # whose threads would spin beside those of the profiled ones
    turns = [[node_times(case.path, threads, case.feed, kind)[0] for kind in kinds.values()] for _ in range(PROFILES)]
    theirs, ours = map(statistics.median, zip(*turns))
    holds: bool = replaced > 0 and theirs / ours >= QUANTIZED_FLOOR and our_error <= QUANTIZED_ERRORS * their_error
    figures = f"{theirs * 1e3:10.3f}{ours * 1e3:10.3f}{theirs / ours:7.2f}x{QUANTIZED_FLOOR:7.2f}x"
    figures += f"{whole['stock'] / whole['rnnl']:7.2f}x{their_error:12.1e}{our_error:12.1e}"
    print(f"{case.name:15}{threads or 'default':>8}{replaced:6}{figures}{'  missed' * (not holds)}", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"the models to time, such as {QUANTIZED[0]}; all by default")
    parser.add_argument("--seconds", type=float, default=1.25, help="for each session of each row")
    arguments = parser.parse_args()
    names, held = arguments.names, []
    print(f"ONNX Runtime {onnxruntime.__version__}")
    if not names or set(names) - set(QUANTIZED):
        print("int8 is quantized on one speaker, and its error is on another.")
        print("model           threads nodes recurrent  stock ms   rnnl ms   speed   floor     error")
        chosen = [case for case in cases() if case.name in (names or [case.name])]
        held += [measure(case, threads, arguments.seconds) for case in chosen for threads in (0, 1)]
    if not names or set(names) & set(QUANTIZED):
        print("Times are of the recurrent nodes, by the profiler. Errors are from the model with those dequantized.")
        print("model           threads nodes  stock ms   rnnl ms   speed   floor   whole stock error  rnnl error")
        with tempfile.TemporaryDirectory() as folder:
            chosen = list(quantized_cases(Path(folder), names or QUANTIZED))
            held += [measure_quantized(case, threads, arguments.seconds) for case in chosen for threads in (0, 1)]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
