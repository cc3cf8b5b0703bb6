"""Tell speakers apart with resemblyzer's pretrained LSTM: imported from its checkpoint, then quantized to int8.

Give 16 kHz mono WAV files, in one folder for each speaker. With none, Debian's pocketsphinx-testdata is used.
It needs PyTorch, and `pip install --no-deps resemblyzer==0.1.4` for the checkpoint.
"""

import argparse
import itertools
import sys
import wave
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import rnnl

Array = NDArray[Any]

RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 40
PIECE = 160  # frames; the model was trained on pieces of 1.6 s


def read_wav(path: Path) -> Array:
    try:
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (RATE, 1, 2) and file.getnframes():
                return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    except (OSError, EOFError, ValueError, wave.Error) as error:
        sys.exit(f"cannot read {path}: {error}")
    sys.exit(f"{path} is empty, or is not 16-bit mono at 16 kHz")


def mel_filters() -> Array:
    """Slaney's triangles, of equal area, on a scale that is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triples = sliding_window_view(edges, 3)
    return np.stack([np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in triples], axis=1)


def pieces(sound: Array) -> Array:
    """The mel power (160, N, 40) of overlapping pieces, with a quiet recording raised to -30 dBFS."""
    sound = sound * max(1, 10 ** (-30 / 20) / max(np.sqrt(np.mean(sound**2)), 1e-6))
    sound = np.pad(sound, (WINDOW // 2, max(WINDOW // 2, PIECE * HOP + WINDOW - len(sound))))
    frames = sliding_window_view(sound, WINDOW)[::HOP] * np.hanning(WINDOW + 1)[:-1]
    mel = np.einsum("tf,fb->tb", np.abs(np.fft.rfft(frames)) ** 2, mel_filters())
    return sliding_window_view(mel, PIECE, axis=0)[:: PIECE // 2].transpose(2, 0, 1)


def voice(model: rnnl.Model, head: dict[str, Array], x: Array) -> Array:
    """A unit vector; the product of two is the likeness of their voices."""
    _, (h, _) = model(x)
    vectors = np.maximum(h[-1] @ head["weight"].T + head["bias"], 0)
    mean = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).mean(axis=0)
    return mean / np.linalg.norm(mean)


def default_files() -> list[Path]:
    for prefix in (sys.prefix, "/usr"):
        if files := sorted(Path(prefix, "share/pocketsphinx/test/data").glob("*/*.wav")):
            return files
    sys.exit("name some WAV files, or run: apt-get install pocketsphinx-testdata")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files = parser.parse_args().files or default_files()
    inputs = [pieces(read_wav(path)) for path in files]
    try:
        import torch

        path = str(metadata.distribution("resemblyzer").locate_file("resemblyzer/pretrained.pt"))
    except ImportError:
        sys.exit("run: pip install torch && pip install --no-deps resemblyzer==0.1.4")
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)["model_state"]
    head = {name: checkpoint[f"linear.{name}"].numpy() for name in ("weight", "bias")}

    model = rnnl.from_torch(path)
    small = rnnl.quantize(model, inputs[::3])
    print(model, small.report, sep="\n")

    for precision, each in (("f32", model), ("int8", small)):
        voices = {file: voice(each, head, x) for file, x in zip(files, inputs)}
        for label, same in (("same speaker", True), ("different speakers", False)):
            pairs = [(a, b) for a, b in itertools.combinations(voices, 2) if (a.parent == b.parent) == same]
            if likeness := [voices[a] @ voices[b] for a, b in pairs]:
                spread = f"from {min(likeness):.3f} to {max(likeness):.3f}"
                print(f"{precision} {label}: {np.mean(likeness):.3f} alike, {spread} over {len(pairs)} pairs")


if __name__ == "__main__":
    main()
