"""A server's loop for streams that come and go: silero-vad detects speech in all of them with one call a turn.

Give 16 kHz mono WAV files, one for each stream. With none, Debian's pocketsphinx-testdata is used.
It needs `pip install 'rnnl[onnxruntime]'`, and `pip install --no-deps silero-vad==6.2.3` for the model.
"""

import argparse
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from speakers import Array, default_files, read_wav

import rnnl

HOP, CONTEXT = 512, 64  # samples: a frame has so many new ones, after so many old ones
HIDDEN = 128
CAPACITY, LONGEST_CHUNK = 4, 8  # streams, and frames


class Server:
    """Holds a row of the state for each stream. The model holds none, so any streams can share a call."""

    def __init__(self, model: rnnl.Model, capacity: int) -> None:
        self._model = model
        self._h, self._c = np.zeros((2, 1, capacity, HIDDEN), np.float32)
        self._free = list(range(capacity))
        self._rows: dict[Hashable, int] = {}

    def has_room(self) -> bool:
        return bool(self._free)

    def join(self, stream: Hashable) -> None:
        row = self._rows[stream] = self._free.pop()
        self._h[:, row] = self._c[:, row] = 0  # or it would start from the state of the row's last stream

    def leave(self, stream: Hashable) -> None:
        self._free.append(self._rows.pop(stream))

    def advance(self, chunks: Mapping[Hashable, Array]) -> dict[Hashable, Array]:
        """The outputs for the next chunk, (steps, channels), of each stream that has one. The others stand still."""
        rows = [self._rows[stream] for stream in chunks]
        lengths = [len(chunk) for chunk in chunks.values()]
        x = np.zeros((len(rows), max(lengths), self._model.input_size), np.float32)
        for padded, chunk in zip(x, chunks.values()):
            padded[: len(chunk)] = chunk
        state = self._h[:, rows], self._c[:, rows]
        y, (self._h[:, rows], self._c[:, rows]) = self._model(x, state, lengths=lengths, batch_first=True)
        return {stream: outputs[:length] for stream, outputs, length in zip(chunks, y, lengths)}


def model_path() -> str:
    try:
        return str(metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx"))
    except metadata.PackageNotFoundError:
        sys.exit("run: pip install --no-deps silero-vad==6.2.3")


def around_lstm(path: str) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """The parts of the model that have no state, in ONNX Runtime: from frames to x, and from y to probabilities."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    before, after = (
        onnxruntime.InferenceSession(onnx.utils.Extractor(model).extract_model([start], [end]).SerializeToString())
        for start, end in (("input", lstm.input[0]), (lstm.output[0], "speech_probs"))
    )
    return (
        lambda frames: before.run(None, {"input": frames})[0][:, 0],
        lambda y: after.run(None, {lstm.output[0]: y[:, None, None]})[0],
    )


def frames_of(path: Path) -> Array:
    sound = read_wav(path).astype(np.float32)
    return sliding_window_view(np.pad(sound, (CONTEXT, -len(sound) % HOP)), CONTEXT + HOP)[::HOP].copy()


def serve(path: str, streams: list[Array]) -> list[Array]:
    """The probability of speech in each frame of each stream. Chance stands in for the network."""
    server, (encode, decide) = Server(rnnl.from_onnx(path), CAPACITY), around_lstm(path)
    random = np.random.default_rng(0)
    waiting = deque(enumerate(streams))
    unsent: dict[Hashable, Array] = {}
    answers: dict[Hashable, list[Array]] = {number: [] for number, _ in waiting}
    batches = []
    while waiting or unsent:
        if waiting and server.has_room() and random.random() < 0.3:
            number, unsent[number] = waiting.popleft()
            server.join(number)
        chunks = {}
        for stream, frames in unsent.items():
            if count := random.integers(LONGEST_CHUNK + 1):  # a stream may have nothing new
                chunks[stream], unsent[stream] = encode(frames[:count]), frames[count:]
        if not chunks:
            continue
        batches.append(len(chunks))
        for stream, y in server.advance(chunks).items():
            answers[stream].append(decide(y))
            if not len(unsent[stream]):
                del unsent[stream]
                server.leave(stream)
    print(f"streams: {len(streams)} in {len(batches)} calls, of {min(batches)} to {max(batches)} at a time")
    return [np.concatenate(parts) for parts in answers.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    files, path = parser.parse_args().files or default_files(), model_path()
    streams = [frames_of(file) for file in files]
    served = serve(path, streams)
    for file, chances in zip(files, served):
        print(f"{np.mean(chances > 0.5):5.0%} speech in {file.name}")

    stock, zeros = onnxruntime.InferenceSession(path), np.zeros((1, 1, HIDDEN), np.float32)
    alone = [stock.run(["speech_probs"], {"input": frames, "h": zeros, "c": zeros})[0] for frames in streams]
    difference = np.abs(np.concatenate(served) - np.concatenate(alone)).max()
    print(f"difference: {difference:.1e} from each stream alone and whole, in ONNX Runtime")


if __name__ == "__main__":
    main()
