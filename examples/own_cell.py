"""Train a cell of your own, a GRU with layer norm, to tell a word's stress from its spelling.

The step is plain NumPy. rnnl compiles it, and derives its gradients. The data and the training loop are train.py's.
"""

# First, as it keeps NumPy's BLAS to one thread.
from train import PATTERNS, TOKENS, C, H, N, Words, cross_entropy, embedding_gradient, fit  # isort: skip

import numpy as np
from pronounce import Array

import rnnl
from rnnl import ops


@rnnl.Cell
def ln_gru(x: Array, h: Array, w: dict[str, Array]) -> tuple[tuple[()], Array]:
    z = ops.layer_norm(np.concatenate([x, h], -1) @ w["kernel"]) * w["gain"] + w["bias"]
    reset, candidate, update = np.split(z, 3, -1)
    h = h + ops.sigmoid(update - 1) * (np.tanh(ops.sigmoid(reset) * candidate) - h)
    return (), h  # no output at each step, as only the final state is read


class Classifier:
    """An embedding, the cell, and a linear head on its final state."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.weights = {
            "kernel": rng.standard_normal((C + H, 3 * H), np.float32) * 0.3,
            "gain": np.ones(3 * H, np.float32),
            "bias": np.zeros(3 * H, np.float32),
        }
        self.embedding = rng.standard_normal((TOKENS, C), np.float32)
        self.head = rng.standard_normal((H, PATTERNS), np.float32) * 0.1
        self.params = self.weights | {"embedding": self.embedding, "head": self.head}  # Adam changes them in place
        self.initial = np.zeros((N, H), np.float32)

    def logits(self, batch: Words) -> Array:
        x = self.embedding[batch.tokens]
        _, h = ln_gru.scan(x, self.initial, self.weights, lengths=batch.lengths)
        logits: Array = h @ self.head
        return logits

    def gradients(self, batch: Words) -> tuple[float, dict[str, Array]]:
        x = self.embedding[batch.tokens]
        (_, h), pullback = ln_gru.vjp(x, self.initial, self.weights, lengths=batch.lengths)
        loss, diff_logits = cross_entropy(h @ self.head, batch.labels)
        dx, _, grads = pullback(None, diff_logits @ self.head.T)
        return loss, grads | {"head": h.T @ diff_logits, "embedding": embedding_gradient(batch.tokens, dx)}


if __name__ == "__main__":
    fit(Classifier, __doc__)
    print(ln_gru)
