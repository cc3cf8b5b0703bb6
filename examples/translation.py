"""A translator in the manner of GNMT, on seeded random weights, in f32 and in static int8.

The encoder is a bidirectional LSTM under a stack. The decoder takes one step a call, and attends to the encoder's
output between calls. Each of its layers starts a step from its own h and the attention's context, side by side in one
wide ``src_iter``, and writes its new h back into the first half.
"""

from collections.abc import Callable, Mapping

import numpy as np

import rnnl
from rnnl import Memory, MemoryDesc

S, T, N = 12, 10, 8  # words of a source sentence, words of a translation, and sentences
H, LAYERS, WORDS = 64, 2, 100
START = 0  # the word that the decoder reads first
PER_CHANNEL = (1 << 3) | (1 << 4)  # the gate and unit axes of ldigo

Arrays = Mapping[str, np.ndarray]

rng = np.random.default_rng(0)
engine = rnnl.Engine("cpu")
stream = rnnl.Stream(engine)


def random_lstm(layers: int, directions: int, inputs: int, state: int, units: int) -> Arrays:
    """Weights in the logical order of their dims. ``state`` is the width of ``src_iter``."""
    return {
        "weights_layer": rng.normal(0, 3 / inputs**0.5, (layers, directions, inputs, 4, units)),
        "weights_iter": rng.normal(0, 1 / state**0.5, (layers, directions, state, 4, units)),
        "bias": rng.normal(0, 0.1, (layers, directions, 4, units)),
    }


BOTH_WAYS = random_lstm(1, 2, H, H // 2, H // 2)
STACK = random_lstm(LAYERS, 1, H, H, H)
DECODER = random_lstm(LAYERS, 1, H, 2 * H, H)
SOURCE_EMBEDDING, TARGET_EMBEDDING = rng.uniform(-1, 1, (2, WORDS, H)).astype(np.float32)
QUERY = rng.normal(0, 1 / H**0.5, (H, H)).astype(np.float32)
READOUT = rng.normal(0, 1, (H, WORDS)).astype(np.float32)
SENTENCES = rng.integers(WORDS, size=(S, N))


def attributes(weights: Arrays, data_type: str) -> rnnl.PrimitiveAttr:
    """The scales of static int8, if the data is u8."""
    attr = rnnl.PrimitiveAttr()
    if data_type == "u8":
        attr.set_rnn_data_qparams(127, 128)  # the embeddings, h and the context all lie in [-1, 1]
        peaks = [np.abs(weights[name]).max(axis=(0, 1, 2)) for name in ("weights_layer", "weights_iter")]
        attr.set_rnn_weights_qparams(PER_CHANNEL, 127 / np.maximum(*peaks))
    return attr


def bound_lstm(direction: str, weights: Arrays, **data: Memory) -> Callable[[], object]:
    """An LSTM on these tensors, in the precision of its ``src_layer``. Tensors that are not named are left out."""
    data_type = data["src_layer"].desc.data_type
    tensors = {name: memory.desc for name, memory in data.items()}
    tensors["bias"] = MemoryDesc(weights["bias"].shape, "f32", "ldgo")
    for name in ("weights_layer", "weights_iter"):
        tensors[name] = MemoryDesc(weights[name].shape, "s8" if data_type == "u8" else "f32", "any")
    desc = rnnl.lstm_forward_desc("forward_inference", direction, **tensors)
    pd = rnnl.PrimitiveDesc(desc, engine, attributes(weights, data_type))
    packed = {name: rnnl.reorder(array, Memory(pd.arg_desc(name), engine)) for name, array in weights.items()}
    return rnnl.Primitive(pd).bind(stream, data | packed)


def bound_reorder(src: Memory, dst: Memory, weights: Arrays) -> Callable[[], object]:
    """Makes the input of the LSTM that has these weights. It quantizes if ``dst`` is u8."""
    attr = attributes(weights, dst.desc.data_type)
    return rnnl.Reorder(src.desc, dst.desc, engine, attr, arg="src_layer").bind(stream, {"src": src, "dst": dst})


def sequence(steps: int, data_type: str) -> Memory:
    return Memory(MemoryDesc((steps, N, H), data_type, "tnc"), engine)


def attend(h: np.ndarray, encoded: np.ndarray) -> np.ndarray:
    """The context: for each sentence, a mean of the encoder's outputs, weighted by how well they match h."""
    scores = np.einsum("nh,snh->sn", h @ QUERY, encoded)
    shares = np.exp(scores - scores.max(axis=0))
    return np.asarray(np.einsum("sn,snh->nh", shares / shares.sum(axis=0), encoded))


class Translator:
    """All memory is allocated, and every call is checked and bound, once."""

    def __init__(self, data_type: str) -> None:
        """``data_type`` is that of the LSTMs' inputs: f32, or u8. What the attention reads and writes is f32."""
        self.source, self.word = sequence(S, "f32"), sequence(1, "f32")
        self.encoded = sequence(S, "f32")
        self.state = Memory(MemoryDesc((LAYERS, 1, N, 2 * H), "f32", "ldnc"), engine)  # h, then the context
        h = Memory(self.state.desc.submemory_desc((LAYERS, 1, N, H), (0, 0, 0, 0)), engine, self.state)
        c = Memory(MemoryDesc((LAYERS, 1, N, H), "f32", "ldnc"), engine)
        x, between, y = sequence(S, data_type), sequence(S, data_type), sequence(1, data_type)

        # The encoder has no initial states, and its final ones land where the decoder begins.
        self.encode = [
            bound_reorder(self.source, x, BOTH_WAYS),
            bound_lstm("bidirectional_concat", BOTH_WAYS, src_layer=x, dst_layer=between),
            bound_lstm("left2right", STACK, src_layer=between, dst_layer=self.encoded, dst_iter=h, dst_iter_c=c),
        ]
        # The decoder has no dst_layer: the output of its one step is the top layer's h.
        self.step = [
            bound_reorder(self.word, y, DECODER),
            bound_lstm("left2right", DECODER, src_layer=y, src_iter=self.state, src_iter_c=c, dst_iter=h, dst_iter_c=c),
        ]

    def __call__(self, sentences: np.ndarray) -> np.ndarray:
        """The scores of every word at each step, (T, N, WORDS). Each step reads the best word of the one before."""
        self.source.set_data_handle(SOURCE_EMBEDDING[sentences])  # the bound reorder follows
        for run in self.encode:
            run()
        stream.wait()

        state, encoded = self.state.numpy(), self.encoded.numpy()
        top = state[-1, 0]
        state[..., H:] = attend(top[:, :H], encoded)
        words, scores = np.full((1, N), START), []
        for _ in range(T):
            self.word.set_data_handle(TARGET_EMBEDDING[words])
            for run in self.step:
                run()
            stream.wait()
            state[..., H:] = attend(top[:, :H], encoded)
            scores.append(top[:, :H] @ READOUT)
            words[0] = scores[-1].argmax(axis=-1)
        return np.stack(scores)


def main() -> None:
    exact, narrow = (Translator(data_type)(SENTENCES) for data_type in ("f32", "u8"))
    print("source:", *SENTENCES[:, 0])
    print("f32:", *exact[:, 0].argmax(axis=-1))
    print("int8:", *narrow[:, 0].argmax(axis=-1))
    # After one word that differs, the two read different inputs. So only the first step's scores are compared.
    print(f"int8 error: {np.linalg.norm(narrow[0] - exact[0]) / np.linalg.norm(exact[0]):.1%}")


if __name__ == "__main__":
    main()
