"""Times exports: the models of models.py from C against Python, on one thread; and pyannote in a stock ONNX Runtime.

It needs cc, and what onnx_sessions.py needs. It exits with 1 if a bound is missed.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1] / "examples")]
import models  # noqa: E402
import who_speaks  # noqa: E402
from turns import take_turns  # noqa: E402

import rnnl  # noqa: E402
from rnnl.frontends.onnx import InferenceSession  # noqa: E402

MOST_TIME, LEAST_GAIN, ROUNDS = 1.1, 1.8, 5

STOCK = """
import json, sys
sys.modules["rnnl"] = None
import numpy as np, onnxruntime
from turns import take_turns
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./pyannote.so")
sessions = onnxruntime.InferenceSession(sys.argv[1]), onnxruntime.InferenceSession("pyannote.onnx", options)
feed = dict(np.load("feed.npz"))
wanted, got = (session.run(None, feed)[0] for session in sessions)
runs = {name: lambda it=session: it.run(None, feed) for name, session in zip(("original", "exported"), sessions)}
print(json.dumps(take_turns(runs, 15) | {"error": float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))}))
"""


def from_c(model: rnnl.Model, x: np.ndarray, folder: Path) -> tuple[float, float]:
    """The seconds of a call in Python and in C."""
    y, state = model(x)
    has_c = isinstance(state, tuple)
    model.export(folder / "model")
    sources = [HERE / "timer.c", folder / "model.o"]
    subprocess.run(["cc", "-O1", *["-DHAS_C"] * has_c, "-I", folder, *sources, "-o", folder / "timer"], check=True)
    command = [folder / "timer", *map(str, (*x.shape[:2], x.size, y.size, np.size(state) // (1 + has_c)))]
    python, c = [], []
    for _ in range(ROUNDS):
        python.append(take_turns({"": lambda: model(x, state)}, 1)[""])
        done = subprocess.run(command, input=x.tobytes(), env={}, capture_output=True, check=True)
        if done.stdout != y.tobytes():
            sys.exit("C's result differs from Python's")
        c.append(float(done.stderr))
    return statistics.median(python), statistics.median(c)


def models_hold(folder: Path) -> bool:
    ratios = []
    for case in models.CASES:
        model = rnnl.from_torch(models.state_dict(case), engine=rnnl.Engine("cpu", threads=1))
        x = 1 + models.inputs(case)[0]
        for precision, each in (("f32", model), ("int8", rnnl.quantize(model, [x]))):
            python, c = from_c(each, x, folder)
            ratios.append(c / python)
            print(f"{case.name:18}{precision:5}  Python{python * 1e6:9.1f} us   C{c * 1e6:9.1f} us  {ratios[-1]:.2f}")
    print(f"C's time over Python's: mean {statistics.geometric_mean(ratios):.2f}, highest {max(ratios):.2f}")
    return max(ratios) <= MOST_TIME


def session_holds(folder: Path) -> bool:
    files, original = who_speaks.default_files(), who_speaks.fetched_model()
    samples, others = (
        who_speaks.feeds_of([it for it in files if it.parent.name == of]) for of in ("cards", "librivox")
    )
    InferenceSession(original).quantize(samples).export(folder / "pyannote")
    np.savez(folder / "feed.npz", **others[0])
    subprocess.run(["cc", "-shared", "pyannote.o", "-o", "pyannote.so"], cwd=folder, check=True)
    command = [sys.executable, "-c", STOCK, original]
    times = json.loads(subprocess.check_output(command, cwd=folder, env={"PYTHONPATH": str(HERE.parent.resolve())}))
    gain = times["original"] / times["exported"]
    print(f"pyannote in int8, in a stock ONNX Runtime: {gain:.2f}x, {times['error']:.1%} off on another speaker")
    return bool(gain >= LEAST_GAIN)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not all([models_hold(Path(name)), session_holds(Path(name))]))
