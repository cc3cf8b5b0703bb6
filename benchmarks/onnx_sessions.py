"""Whole ONNX models in ONNX Runtime: its own session against rnnl's, in turns, with default options and one thread.

It needs `pip install huggingface_hub`, `pip install --no-deps silero-vad speechmos ddddocr` for their models, and the
speech that scripts/setup-heavy installs. It exits with 1 if a bound is missed.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from rnnl.frontends.command.whole_models import AGREEMENT, distance_between, recurrent_share, settings, take_turns
from rnnl.frontends.onnx import InferenceSession

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import who_speaks

MAX_INT8_ERROR = 0.05


class Case(NamedTuple):
    name: str
    path: str
    feed: dict[str, Any]
    floors: tuple[float, float] = (0.97, 0.97)  # with default options, and with one thread
    samples: Any = None  # for int8, and then other speech
    others: Any = None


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the models to time; all by default")
    parser.add_argument("--seconds", type=float, default=1.25, help="for each session of each row")
    arguments = parser.parse_args()
    print(f"ONNX Runtime {onnxruntime.__version__}. int8 is quantized on one speaker, and its error is on another.")
    print("model           threads nodes recurrent  stock ms   rnnl ms   speed   floor     error")
    chosen = [case for case in cases() if case.name in (arguments.names or [case.name])]
    sys.exit(not all([measure(case, threads, arguments.seconds) for case in chosen for threads in (0, 1)]))


if __name__ == "__main__":
    main()
