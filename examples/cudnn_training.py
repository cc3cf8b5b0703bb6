"""Train a two-layer bidirectional GRU with dropout through TensorFlow's cuDNN operations, without TensorFlow or a GPU.

The task is the adding problem: a sequence of numbers has two of them marked, and the answer is their sum.
"""

import numpy as np
from numpy.typing import NDArray

from rnnl.frontends import tf

T, N, C, H, LAYERS = 20, 32, 2, 24, 2
STEPS = 400
NETWORK = {"rnn_mode": "gru", "direction": "bidirectional", "dropout": 0.1, "seed": 1}

Array = NDArray[np.float32]
rng = np.random.default_rng(0)


def batch(rows: int) -> tuple[dict[str, object], Array]:
    """The operations' inputs for sequences of unequal lengths, and the answers."""
    lengths = rng.integers(T // 2, T + 1, rows, np.int32)
    x = np.zeros((T, rows, C), np.float32)
    x[..., 0] = rng.random((T, rows))
    for marked in (rng.integers(0, lengths // 2), rng.integers(lengths // 2, lengths)):
        x[marked, np.arange(rows), 1] = 1
    h = np.zeros((2 * LAYERS, rows, H), np.float32)
    return {"input": x, "input_h": h, "input_c": 0, "sequence_lengths": lengths}, (x[..., 0] * x[..., 1]).sum(0)


def predict(output_h: Array, head: Array) -> Array:
    """From the final states of the top layer's two directions."""
    return np.einsum("dnh,dh->n", output_h[-2:], head) + 1


def main() -> None:
    size = tf.cudnn_rnn_params_size(LAYERS, H, C, **NETWORK)
    weights = rng.uniform(-1, 1, size + 2 * H).astype(np.float32) / H**0.5
    params, head = weights[:size], weights[size:].reshape(2, H)
    mean, square = np.zeros_like(weights), np.zeros_like(weights)

    for step in range(1, STEPS + 1):
        inputs, answers = batch(N)
        forward = tf.cudnn_rnn_v3(**inputs, params=params, **NETWORK)
        d_prediction = 2 * (predict(forward.output_h, head) - answers) / N
        d_h = np.zeros_like(forward.output_h)
        d_h[-2:] = d_prediction[:, None] * head[:, None]
        backward = tf.cudnn_rnn_backprop_v3(
            **inputs,
            params=params,
            **forward._asdict(),
            output_backprop=np.zeros_like(forward.output),
            output_h_backprop=d_h,
            output_c_backprop=0,
            **NETWORK,
        )
        gradient = np.append(backward.params_backprop, np.einsum("dnh,n->dh", forward.output_h[-2:], d_prediction))

        # Adam, in place: the next call reads the new weights.
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient**2 - square)
        weights -= 0.01 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)

    inputs, answers = batch(1000)
    forward = tf.cudnn_rnn_v3(**inputs, params=params, is_training=False, **NETWORK)
    print(f"baseline: {answers.var():.4f} mean squared error, of always answering the mean")
    print(f"error: {np.mean((predict(forward.output_h, head) - answers) ** 2):.4f} after {STEPS} steps")


if __name__ == "__main__":
    main()
