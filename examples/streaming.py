"""Streaming: an LSTM takes a signal a chunk at a time, and carries its state in place from call to call."""

from collections.abc import Callable

import numpy as np

import rnnl

T, CHUNK, C, H = 200, 4, 40, 128

rng = np.random.default_rng(0)
signal = rng.standard_normal((T, 1, C), np.float32)

engine = rnnl.Engine("cpu")
stream = rnnl.Stream(engine)

state = rnnl.MemoryDesc((1, 1, 1, H), "f32", "ldnc")
desc = rnnl.lstm_forward_desc(
    "forward_inference",
    "left2right",
    src_layer=rnnl.MemoryDesc((rnnl.RUNTIME_DIM, 1, C), "f32", "tnc"),  # one primitive for chunks of any length
    src_iter=state,
    src_iter_c=state,
    weights_layer=rnnl.MemoryDesc((1, 1, C, 4, H), "f32", "any"),
    weights_iter=rnnl.MemoryDesc((1, 1, H, 4, H), "f32", "any"),
    dst_layer=rnnl.MemoryDesc((rnnl.RUNTIME_DIM, 1, H), "f32", "tnc"),
    dst_iter=state,
    dst_iter_c=state,
)
pd = rnnl.PrimitiveDesc(desc, engine)
lstm = rnnl.Primitive(pd)

weights = {name: rnnl.Memory(pd.arg_desc(name), engine) for name in ("weights_layer", "weights_iter")}
for memory in weights.values():
    rnnl.reorder(rng.normal(scale=0.1, size=memory.desc.dims), memory)


def listener(steps: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function from each next chunk of one signal to its outputs. Listeners share the weights, not the state."""
    x, y = np.empty((steps, 1, C), np.float32), np.empty((steps, 1, H), np.float32)
    h, c = rnnl.Memory(state, engine), rnnl.Memory(state, engine)
    # bind() checks the arguments once, which matters when a call is this short.
    run = lstm.bind(stream, dict(weights, src_layer=x, dst_layer=y, src_iter=h, dst_iter=h, src_iter_c=c, dst_iter_c=c))

    def listen(chunk: np.ndarray) -> np.ndarray:
        x[:] = chunk
        run()
        stream.wait()
        return y.copy()

    return listen


listen = listener(CHUNK)
streamed = np.concatenate([listen(chunk) for chunk in np.split(signal, T // CHUNK)])
whole = listener(T)(signal)

print(f"chunks: {T // CHUNK} of {CHUNK} steps")
print(f"difference: {np.abs(streamed - whole).max():.1e} from one call on the whole signal")
print(f"impl_info: {pd.impl_info}")
