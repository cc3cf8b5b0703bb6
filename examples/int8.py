"""Calibrate and quantize g2p-en's two GRUs, and compare both int8 schemes with f32 on 1,000 words of CMUdict."""

import argparse
from collections.abc import Mapping, Sequence

import pronounce  # before NumPy, whose thread count it sets

# isort: split
import numpy as np
from pronounce import F32, MAX_PHONEMES, START, STOP, Array, Gru, Precision, Pronouncer

import rnnl

PER_CHANNEL = (1 << 3) | (1 << 4)  # the gate and unit axes of ldigo


class Stepwise(Pronouncer):
    """A Cell has no int8, so this one decodes with a built-in GRU, a phoneme a call."""

    def __init__(self, checkpoint: Mapping[str, Array], encoder: Precision = F32, decoder: Precision = F32) -> None:
        super().__init__(checkpoint, encoder)
        weights = pronounce.gru_weights(checkpoint, "dec")
        self.decoder = Gru(self.stream.engine, checkpoint["dec_emb"], weights, 1, decoder)

    @property
    def impl_info(self) -> str:
        return " and ".join(dict.fromkeys([self.encoder.pd.impl_info, self.decoder.pd.impl_info]))

    def decode(self, state: Array) -> list[list[str]]:
        batch = state.shape[2]
        inputs = self.decoder.zeros("src_layer", 1, batch)
        lengths = np.ones(batch, np.int32)  # a finished word gets length 0, and the kernel skips it
        step = self.decoder.primitive.bind(self.stream, self.decoder.args(inputs, lengths, state))

        tokens = np.full((MAX_PHONEMES, batch), STOP)
        inputs[0] = self.decoder.table[START]
        for latest in tokens:
            step()
            self.stream.wait()
            live = np.flatnonzero(lengths)
            latest[live] = (state[0, 0, live] @ self.weights["head"] + self.weights["head_bias"]).argmax(axis=1)
            lengths[:] = latest != STOP
            if not lengths.any():
                break
            inputs[0] = self.decoder.table[latest]
        return [pronounce.spelled(word) for word in tokens.T.tolist()]


def peaks(matrix: Array) -> Array:
    """The largest magnitude in each output channel, as (L, D, G, H)."""
    return np.asarray(np.abs(matrix).max(axis=2))


def dynamic(weights: Mapping[str, Array]) -> Precision:
    """f32 in and out. The kernel scales each row of x and h by itself, so there is nothing to calibrate."""
    attr = rnnl.PrimitiveAttr()
    attr.set_rnn_dynamic_qparams(
        weights_layer=127 / peaks(weights["weights_layer"]), weights_iter=127 / peaks(weights["weights_iter"])
    )
    return Precision(weights="s8", attr=attr)


def static(weights: Mapping[str, Array], low: float, high: float) -> Precision:
    """oneDNN's scheme: one range for x and h, and one set of scales for both matrices."""
    attr = rnnl.PrimitiveAttr()
    scale = 255 / (high - low)
    attr.set_rnn_data_qparams(scale, round(-low * scale))  # a whole shift keeps 0 exact
    shared = np.maximum(peaks(weights["weights_layer"]), peaks(weights["weights_iter"]))
    attr.set_rnn_weights_qparams(PER_CHANNEL, 127 / shared)
    return Precision(inputs="u8", weights="s8", attr=attr)


def calibrate(model: Stepwise, words: Sequence[str]) -> list[tuple[float, float]]:
    """The range of the inputs and states that the encoder and the decoder see on ``words``."""
    state = model.encode(words)
    encoded = [model.encoder.table[pronounce.tokenize(words)[0]], state.copy()]
    spoken = {pronounce.PHONEMES.index(sound) for sounds in model.decode(state) for sound in sounds}
    decoded = [model.decoder.table[[START, *spoken]], state]
    return [(min(float(a.min()) for a in seen), max(float(a.max()) for a in seen)) for seen in (encoded, decoded)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    checkpoint, dictionary = pronounce.load_checkpoint(), pronounce.load_dictionary()
    words = pronounce.sample_words(dictionary)
    others = sorted(set(pronounce.sample_words(dictionary, 200, seed=1)) - set(words))
    grus = [pronounce.gru_weights(checkpoint, prefix) for prefix in ("enc", "dec")]

    exact_model = Stepwise(checkpoint)
    ranges = calibrate(exact_model, others)
    models = {
        "f32": exact_model,
        "dynamic int8": Stepwise(checkpoint, *map(dynamic, grus)),
        "static int8": Stepwise(checkpoint, *(static(gru, *limits) for gru, limits in zip(grus, ranges))),
    }
    baseline = exact_model(words)
    print(f"{'':13} {'exact':>6} {'as f32':>7} {'weights':>9} {'words/s':>8}  impl_info")
    for name, model in models.items():
        sounds, speed = pronounce.timed(model, words)
        exact = np.mean([phonemes == dictionary[word] for word, phonemes in zip(words, sounds)])
        same = np.mean([ours == theirs for ours, theirs in zip(sounds, baseline)])
        size = sum(memory.desc.size for gru in (model.encoder, model.decoder) for memory in gru.weights.values())
        print(f"{name:13} {exact:6.1%} {same:7.1%} {size / 1e6:6.2f} MB {speed:8,.0f}  {model.impl_info}")


if __name__ == "__main__":
    main()
