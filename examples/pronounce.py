"""Pronounce English words with the two pretrained GRUs of g2p-en.

A ragged encoder reads a batch of words, through the descriptor API. Its final state starts the decoder, a Cell whose
whole loop is one call. With no words, 1,000 of CMUdict are pronounced, scored and timed.
"""

import os

# After each small product, a threaded BLAS would spin on the cores that rnnl needs. It reads these when it loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import argparse
import random
import re
import sys
import time
import unicodedata
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rnnl

Array = NDArray[Any]

END_OF_WORD, FIRST_LETTER = 2, 3  # the encoder's tokens
START, STOP = 2, 3  # the decoder's
MAX_PHONEMES = 20
BATCH = 128

VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
# The model's tokens: four that are no sound, then ARPAbet in alphabetical order, with one stray unstressed UW.
PHONEMES = ["?"] * 4 + sorted([*STRESSED, *CONSONANTS.split(), "UW"])


def package_file(package: str, name: str) -> Path:
    """A file of an installed package, which is not imported: g2p-en would download data."""
    try:
        return Path(str(metadata.distribution(package).locate_file(name)))
    except metadata.PackageNotFoundError:
        sys.exit(f'{package} is not installed: run pip install ".[examples]" in rnnl\'s folder')


def load_checkpoint() -> dict[str, Array]:
    with np.load(package_file("g2p-en", "g2p_en/checkpoint20.npz")) as arrays:
        return dict(arrays)


def load_dictionary() -> dict[str, list[str]]:
    """The words of CMUdict that are plain letters, each with its first pronunciation."""
    text = package_file("cmudict", "cmudict/data/cmudict.dict").read_text(encoding="utf-8")
    return {word: sounds.split() for word, sounds in re.findall(r"^([a-z]+) ([^#\n]+)", text, re.MULTILINE)}


def sample_words(dictionary: Mapping[str, object], count: int = 1000, seed: int = 0) -> list[str]:
    return random.Random(seed).sample(sorted(dictionary), count)


def plain_letters(word: str) -> str:
    """``word`` without case, accents or punctuation, as the model knows only a to z."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word.casefold())))
    if not re.fullmatch("[a-z]+", letters):
        raise ValueError(f"cannot pronounce {word!r}: spell it in the letters a to z")
    return letters


def tokenize(words: Sequence[str]) -> tuple[Array, Array]:
    """The padded tokens (T, N) and the lengths (N,) of words in plain letters."""
    lengths = np.array([len(word) + 1 for word in words], np.int32)
    tokens = np.full((lengths.max(), len(words)), END_OF_WORD)
    for column, word in enumerate(words):
        tokens[: len(word), column] = [FIRST_LETTER + letter - ord("a") for letter in word.encode()]
    return tokens, lengths


def gru_weights(checkpoint: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """PyTorch's parameters in rnnl's logical order: (in, gate, out), with the gates u, r, n."""
    w, u, bw, bu = (
        np.stack(np.split(checkpoint[f"{prefix}_{name}"], 3))[[1, 0, 2]] for name in ("w_ih", "w_hh", "b_ih", "b_hh")
    )
    tensors = {
        "weights_layer": w.transpose(2, 0, 1),
        "weights_iter": u.transpose(2, 0, 1),
        "bias": np.vstack([bw[:2] + bu[:2], bw[2], bu[2]]),  # the reset gate scales the last row, so it stays apart
    }
    return {name: tensor[None, None] for name, tensor in tensors.items()}  # one layer, one direction


class Precision(NamedTuple):
    """The data types of one GRU, and the scales that integer ones need."""

    inputs: str = "f32"
    weights: str = "f32"
    states: str = "f32"
    attr: rnnl.PrimitiveAttr | None = None


F32 = Precision()


class Gru:
    """An embedding table, and a GRU whose one primitive and one packed copy of the weights serve any batch."""

    def __init__(
        self, engine: rnnl.Engine, table: Array, weights: Mapping[str, Array], steps: int, precision: Precision
    ) -> None:
        batch, channels, hidden = rnnl.RUNTIME_DIM, table.shape[1], weights["bias"].shape[-1]
        state = rnnl.MemoryDesc((1, 1, batch, hidden), precision.states, "ldnc")
        desc = rnnl.lbr_gru_forward_desc(
            "forward_inference",
            "left2right",
            src_layer=rnnl.MemoryDesc((steps, batch, channels), precision.inputs, "tnc"),
            seq_lengths=rnnl.MemoryDesc((batch,), "s32", "x"),
            src_iter=state,
            weights_layer=rnnl.MemoryDesc(weights["weights_layer"].shape, precision.weights, "any"),
            weights_iter=rnnl.MemoryDesc(weights["weights_iter"].shape, precision.weights, "any"),
            bias=rnnl.MemoryDesc(weights["bias"].shape, "f32", "ldgo"),
            dst_layer=rnnl.MemoryDesc((steps, batch, hidden), precision.states, "tnc"),
            dst_iter=state,
        )
        self.pd = rnnl.PrimitiveDesc(desc, engine, precision.attr)
        self.primitive = rnnl.Primitive(self.pd)

        def convert(name: str, values: Array, wanted: rnnl.MemoryDesc) -> rnnl.Memory:
            return rnnl.reorder(values, rnnl.Memory(wanted, engine), attr=precision.attr, arg=name)

        self.weights = {name: convert(name, values, self.pd.arg_desc(name)) for name, values in weights.items()}
        rows = rnnl.MemoryDesc((1, *table.shape), precision.inputs, "tnc")
        self.table = convert("src_layer", table[None], rows).numpy()[0]

    def zeros(self, name: str, steps: int, batch: int) -> Array:
        return rnnl.Memory(self.pd.arg_desc(name, steps=steps, batch=batch), self.pd.engine).numpy()

    def args(self, inputs: Array, lengths: Array, state: Array) -> dict[str, object]:
        """The arguments of a run that updates ``state`` in place."""
        outputs = self.zeros("dst_layer", *inputs.shape[:2])
        return dict(
            self.weights, src_layer=inputs, seq_lengths=lengths, src_iter=state, dst_iter=state, dst_layer=outputs
        )


@rnnl.Cell
def decoder(_: None, state: tuple[Array, Array], w: Mapping[str, Array]) -> tuple[Array, tuple[Array, Array]]:
    """One step of PyTorch's GRU on the last phoneme, and the likeliest next one."""
    token, h = state
    reset, update, new = np.split(w["inputs"][token], 3, -1)
    h_reset, h_update, h_new = np.split(h @ w["recurrent"] + w["bias"], 3, -1)
    new = np.tanh(new + rnnl.ops.sigmoid(reset + h_reset) * h_new)
    h = new + rnnl.ops.sigmoid(update + h_update) * (h - new)
    token = np.argmax(h @ w["head"] + w["head_bias"], -1)
    return token, (token, h)


def decoder_weights(checkpoint: Mapping[str, Array]) -> dict[str, Array]:
    return {
        "inputs": checkpoint["dec_emb"] @ checkpoint["dec_w_ih"].T + checkpoint["dec_b_ih"],  # x @ W, for each token
        "recurrent": checkpoint["dec_w_hh"].T.copy(),
        "bias": checkpoint["dec_b_hh"],
        "head": checkpoint["fc_w"].T.copy(),
        "head_bias": checkpoint["fc_b"],
    }


class Pronouncer:
    def __init__(self, checkpoint: Mapping[str, Array], encoder: Precision = F32) -> None:
        engine = rnnl.Engine("cpu")
        self.stream = rnnl.Stream(engine)
        self.encoder = Gru(engine, checkpoint["enc_emb"], gru_weights(checkpoint, "enc"), rnnl.RUNTIME_DIM, encoder)
        self.weights = decoder_weights(checkpoint)

    @property
    def impl_info(self) -> str:
        return self.encoder.pd.impl_info

    def __call__(self, words: Sequence[str]) -> list[list[str]]:
        """The phonemes of each word, which is in plain letters."""
        queue = sorted(dict.fromkeys(words), key=len)  # words of like length finish together
        sounds: dict[str, list[str]] = {}
        for first in range(0, len(queue), BATCH):
            batch = queue[first : first + BATCH]
            sounds.update(zip(batch, self.decode(self.encode(batch))))
        return [sounds[word] for word in words]

    def encode(self, words: Sequence[str]) -> Array:
        """The state (1, 1, N, H) after the last letter of each word."""
        tokens, lengths = tokenize(words)
        state = self.encoder.zeros("src_iter", *tokens.shape)
        self.encoder.primitive.execute(self.stream, self.encoder.args(self.encoder.table[tokens], lengths, state))
        self.stream.wait()
        return state

    def decode(self, state: Array) -> list[list[str]]:
        first = np.full(state.shape[2], START), state[0, 0]
        tokens, _, lengths = decoder.generate(
            None, first, self.weights, steps=MAX_PHONEMES, until=lambda token, _: token == STOP
        )
        return [spelled(word[:length]) for word, length in zip(tokens.T.tolist(), lengths)]


def spelled(tokens: Sequence[int]) -> list[str]:
    return [PHONEMES[token] for token in tokens if token != STOP]


def timed(model: Pronouncer, words: Sequence[str]) -> tuple[list[list[str]], float]:
    """The pronunciations, and words a second once everything is compiled and the threads are up."""
    model(words[:BATCH])
    start = time.perf_counter()
    sounds = model(words)
    return sounds, len(words) / (time.perf_counter() - start)


def show(words: Sequence[str], sounds: Sequence[list[str]]) -> None:
    width = max(map(len, words))
    for word, phonemes in zip(words, sounds):
        print(f"{word:{width}} ", *phonemes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="case, accents and punctuation are ignored; spell numbers out")
    parser.add_argument("--list", action="store_true", help="with no words: print the 1,000 pronunciations too")
    options = parser.parse_args()

    if options.words:
        words = [word for text in options.words for word in text.split() or [text]]
        try:
            letters = [plain_letters(word) for word in words]
        except ValueError as error:
            sys.exit(str(error))
        show(words, Pronouncer(load_checkpoint())(letters))
        return

    dictionary = load_dictionary()
    words = sample_words(dictionary)
    model = Pronouncer(load_checkpoint())
    sounds, speed = timed(model, words)
    if options.list:
        show(words, sounds)
    exact = sum(phonemes == dictionary[word] for word, phonemes in zip(words, sounds))
    print(f"exact: {exact / len(words):.1%} of {len(words):,} words of CMUdict, stress included")
    print(f"speed: {speed:,.0f} words a second")
    print(f"impl_info: {model.impl_info}")


if __name__ == "__main__":
    main()
