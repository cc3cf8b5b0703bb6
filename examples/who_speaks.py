"""Find who speaks when with pyannote's segmentation model: the whole ONNX file, with its four LSTMs on rnnl.

Give 16 kHz mono WAV files, which are joined. With none, Debian's pocketsphinx-testdata is used.
It needs `pip install 'rnnl[onnxruntime]'`, and huggingface_hub to fetch the model (6 MB) unless --model names it.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from speakers import RATE, Array, default_files, read_wav

from rnnl.frontends.onnx import InferenceSession

WINDOW, HOP = 10 * RATE, 270  # samples: what the model was trained on, and those of one of its frames
CLASSES = ["nobody", "A", "B", "C", "A and B", "A and C", "B and C"]


def fetched_model() -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit("name the model with --model, or run: pip install huggingface_hub")
    return str(hf_hub_download("onnx-community/pyannote-segmentation-3.0", "onnx/model.onnx"))


def feeds_of(files: list[Path]) -> list[dict[str, Array]]:
    """One for every ten seconds. The last is padded with silence."""
    sound = np.concatenate([read_wav(path) for path in files]).astype(np.float32)
    windows = np.pad(sound, (0, -len(sound) % WINDOW)).reshape(-1, 1, 1, WINDOW)
    return [{"input_values": window} for window in windows]


def scores(session: onnxruntime.InferenceSession, feeds: list[dict[str, Array]]) -> Array:
    """Logarithms of probabilities, as (windows, frames, classes)."""
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def distance(got: Array, wanted: Array) -> float:
    return float(np.sqrt(np.square(got - wanted).sum() / np.square(wanted).sum()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", help="model.onnx of onnx-community/pyannote-segmentation-3.0")
    arguments = parser.parse_args()
    feeds, path = feeds_of(arguments.files or default_files()), arguments.model or fetched_model()
    if len(feeds) < 2:
        sys.exit("give more than ten seconds, so that int8 can be tried on other speech than its samples")
    samples, others = feeds[: len(feeds) // 2], feeds[len(feeds) // 2 :]

    session = InferenceSession(path)  # in place of onnxruntime.InferenceSession(path)
    print("on rnnl:", ", ".join(session.replaced))
    for number, window in enumerate(scores(session, feeds).argmax(axis=2)):
        print(f"window {number}, whose letters are its own")
        start = number * WINDOW / RATE
        for label, frames in itertools.groupby(window):
            end = start + len(list(frames)) * HOP / RATE
            if label and end - start > 0.2:
                print(f"  {start:5.1f} to {end:5.1f} s  {CLASSES[label]}")
            start = end

    with tempfile.TemporaryDirectory() as folder:
        session.quantize(samples).save(Path(folder, "int8.onnx"))
        small = InferenceSession(Path(folder, "int8.onnx"))
    print(small.report)

    wanted = scores(onnxruntime.InferenceSession(path), others)
    for precision, each in (("f32", session), ("int8", small)):
        got = scores(each, others)
        same = np.mean(got.argmax(axis=2) == wanted.argmax(axis=2))
        print(
            f"{precision} error: {distance(got, wanted):.4%} on other speech; {same:.1%} of frames as in ONNX Runtime"
        )


if __name__ == "__main__":
    main()
