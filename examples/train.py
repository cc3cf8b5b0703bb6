"""Train a bidirectional LSTM to tell a word's stress from its spelling, through the descriptor API.

The data is CMUdict, where "banana" has the pattern 010: three syllables, with the stress on the second.
rnnl runs the LSTM forward and backward. NumPy does the embedding, the head and Adam.
"""

import os

# After each small product, a threaded BLAS would spin on the cores that rnnl needs. It reads these when it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from pronounce import FIRST_LETTER, Array, load_dictionary, tokenize

import rnnl

try:
    from tqdm import trange
except ImportError:
    sys.exit('tqdm is not installed: run pip install ".[examples]" in rnnl\'s folder')

T, N, C, H = 16, 128, 32, 64  # steps, batch, embedding channels, hidden channels of each direction
TOKENS = FIRST_LETTER + 26
PATTERNS = 48  # the commonest ones; a held-out word with any other counts as a miss
HELD_OUT = 40 * N
LSTM_WEIGHTS = ("weights_layer", "weights_iter", "bias")


class Words(NamedTuple):
    tokens: Array  # (T, words)
    lengths: Array
    labels: Array  # the rank of each word's pattern, commonest first

    def take(self, indices: Array) -> "Words":
        return Words(self.tokens[:, indices], self.lengths[indices], self.labels[indices])


def load_words(rng: np.random.Generator) -> tuple[Words, Words]:
    """The training words and the held-out ones."""
    dictionary = {word: sounds for word, sounds in load_dictionary().items() if len(word) < T}
    patterns = ["".join(sound[-1] for sound in sounds if sound[-1].isdigit()) for sounds in dictionary.values()]
    ranks = {pattern: rank for rank, (pattern, _) in enumerate(Counter(patterns).most_common())}
    words = Words(*tokenize(list(dictionary)), np.array([ranks[pattern] for pattern in patterns]))
    held_out, rest = np.split(rng.permutation(len(patterns)), [HELD_OUT])
    return words.take(rest[words.labels[rest] < PATTERNS]), words.take(held_out)


class Network(Protocol):
    params: dict[str, Array]

    def logits(self, batch: Words) -> Array: ...
    def gradients(self, batch: Words) -> tuple[float, dict[str, Array]]: ...


Model = TypeVar("Model", bound=Network)


def cross_entropy(logits: Array, labels: Array) -> tuple[float, Array]:
    """Its mean over the batch, and the gradient of that."""
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    return float(-np.log(chances[range(N), labels]).mean()), (chances - np.eye(PATTERNS, dtype=np.float32)[labels]) / N


def embedding_gradient(tokens: Array, diff_inputs: Array) -> Array:
    one_hot = np.eye(TOKENS, dtype=np.float32)[tokens.ravel()]
    gradient: Array = one_hot.T @ diff_inputs.reshape(T * N, C)  # padding has no gradient
    return gradient


def describe_lstm(engine: rnnl.Engine) -> tuple[rnnl.PrimitiveDesc, rnnl.PrimitiveDesc]:
    """The forward pass and the backward one."""
    tensors = {
        "src_layer": rnnl.MemoryDesc((T, N, C), "f32", "tnc"),
        "weights_layer": rnnl.MemoryDesc((1, 2, C, 4, H), "f32", "any"),
        "weights_iter": rnnl.MemoryDesc((1, 2, H, 4, H), "f32", "any"),
        "bias": rnnl.MemoryDesc((1, 2, 4, H), "f32", "ldgo"),
        "dst_layer": rnnl.MemoryDesc((T, N, 2 * H), "f32", "tnc"),
        "dst_iter": rnnl.MemoryDesc((1, 2, N, H), "f32", "ldnc"),
        "dst_iter_c": rnnl.MemoryDesc((1, 2, N, H), "f32", "ldnc"),
    }
    diffs = {f"diff_{name}": desc for name, desc in tensors.items()}
    for name in ("diff_weights_layer", "diff_weights_iter"):  # plain, for NumPy to read
        diffs[name] = rnnl.MemoryDesc(diffs[name].dims, "f32", "ldigo")
    tensors["seq_lengths"] = rnnl.MemoryDesc((N,), "s32", "x")

    forward = rnnl.lstm_forward_desc("forward_training", "bidirectional_concat", flags=None, **tensors)
    # Without the flag, the weights' gradients would add up from batch to batch.
    backward = rnnl.lstm_backward_desc(
        "backward", "bidirectional_concat", flags="diff_weights_overwrite", **tensors, **diffs
    )
    hint = rnnl.PrimitiveDesc(forward, engine)
    return hint, rnnl.PrimitiveDesc(backward, engine, hint=hint)


class Classifier:
    """An embedding, the LSTM, and a linear head on the final states of its two directions."""

    def __init__(self, rng: np.random.Generator) -> None:
        engine = rnnl.Engine("cpu")
        self.stream = rnnl.Stream(engine)
        forward, backward = describe_lstm(engine)
        self.impl_info = f"{forward.impl_info} forward, {backward.impl_info} backward"

        # Backward reads forward's tensors and its workspace, but may want the weights packed in a way of its own.
        self.forward_args = {name: rnnl.Memory(forward.arg_desc(name), engine) for name in forward.args}
        self.backward_args = dict(self.forward_args)
        for name in backward.args:
            if backward.arg_desc(name) != forward.arg_desc(name):
                self.backward_args[name] = rnnl.Memory(backward.arg_desc(name), engine)
        self.run_forward = rnnl.Primitive(forward).bind(self.stream, self.forward_args)
        self.run_backward = rnnl.Primitive(backward).bind(self.stream, self.backward_args)

        shapes = {name: forward.arg_desc(name).dims for name in LSTM_WEIGHTS} | {"head": (2, H, PATTERNS)}
        self.params = {name: rng.standard_normal(shape, np.float32) * 0.1 for name, shape in shapes.items()}
        self.params["embedding"] = rng.standard_normal((TOKENS, C), np.float32)

    def pack(self) -> None:
        """Give the kernels the current weights."""
        for name in LSTM_WEIGHTS:
            for memory in {self.forward_args[name], self.backward_args[name]}:
                rnnl.reorder(self.params[name], memory)

    def tensor(self, name: str) -> Array:
        return self.backward_args[name].numpy()

    def logits(self, batch: Words) -> Array:
        self.pack()
        self.tensor("src_layer")[:] = self.params["embedding"][batch.tokens]
        self.tensor("seq_lengths")[:] = batch.lengths
        self.run_forward()
        self.stream.wait()
        logits: Array = (self.tensor("dst_iter")[0] @ self.params["head"]).sum(axis=0)  # over the directions
        return logits

    def gradients(self, batch: Words) -> tuple[float, dict[str, Array]]:
        """The mean cross-entropy, and its gradient for each parameter."""
        loss, diff_logits = cross_entropy(self.logits(batch), batch.labels)

        # The loss reads only dst_iter, so the other outputs' gradients stay zero, as they were allocated.
        self.tensor("diff_dst_iter")[0] = diff_logits @ self.params["head"].mT
        self.run_backward()
        self.stream.wait()

        grads = {name: self.tensor(f"diff_{name}") for name in LSTM_WEIGHTS}
        grads["head"] = self.tensor("dst_iter")[0].mT @ diff_logits
        grads["embedding"] = embedding_gradient(batch.tokens, self.tensor("diff_src_layer"))
        return loss, grads


class Adam:
    def __init__(self, params: dict[str, Array]) -> None:
        self.params, self.steps = params, 0
        self.moments = {name: np.zeros((2, *param.shape), np.float32) for name, param in params.items()}

    def step(self, grads: dict[str, Array], rate: float) -> None:
        self.steps += 1
        rate *= (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        for name, grad in grads.items():
            mean, square = self.moments[name]
            mean += 0.1 * (grad - mean)
            square += 0.01 * (grad * grad - square)
            self.params[name] -= rate * mean / (np.sqrt(square) + 1e-8)


def accuracy(model: Network, words: Words) -> float:
    batches = [words.take(indices) for indices in np.arange(len(words.labels)).reshape(-1, N)]
    return float(np.mean([model.logits(batch).argmax(axis=1) == batch.labels for batch in batches]))


def baseline(training: Words, held_out: Words) -> float:
    counts = np.zeros((T + 1, PATTERNS))
    np.add.at(counts, (training.lengths, training.labels), 1)
    return float(np.mean(counts.argmax(axis=1)[held_out.lengths] == held_out.labels))


def fit(make_model: Callable[[np.random.Generator], Model], description: str | None) -> Model:
    """Train a model as the command line says, and print how well it does."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1500, help=f"batches of {N} words (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the split, the weights and the batches")
    options = parser.parse_args()
    if options.steps < 1 or options.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")

    rng = np.random.default_rng(options.seed)
    training, held_out = load_words(rng)
    model = make_model(rng)
    adam = Adam(model.params)

    start = time.perf_counter()
    with trange(options.steps, desc="training", unit="batch") as progress:
        for step in progress:
            loss, grads = model.gradients(training.take(rng.integers(len(training.labels), size=N)))
            adam.step(grads, rate=0.02 * (1 - step / options.steps))
            progress.set_postfix(loss=f"{loss:.2f}", refresh=False)
    seconds = time.perf_counter() - start

    print(f"accuracy: {accuracy(model, held_out):.1%} of {HELD_OUT:,} held-out words get the right stress pattern")
    print(f"baseline: {baseline(training, held_out):.1%} with the commonest pattern for the word's length")
    print(f"time: {seconds:.1f} s for {options.steps:,} batches of {N} words")
    return model


if __name__ == "__main__":
    print(f"impl_info: {fit(Classifier, __doc__).impl_info}")
