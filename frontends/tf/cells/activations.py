"""Which of the primitives' activations a cell's ``activation`` argument is."""

from typing import Any

import numpy as np

from rnnl.base.errors import Unimplemented
from rnnl.cells.kinds import Activation

_ALIASES = {"sigmoid": "logistic", "linear": "identity"}


def activation_options(activation: Any) -> tuple[tuple[str, Any], ...]:
    """The descriptor's keywords for a name or a function. A function is recognised by its values, not its name."""
    if activation is None or isinstance(activation, str):
        return (("activation", Activation("tanh" if activation is None else _ALIASES.get(activation, activation))),)
    if not callable(activation):
        raise TypeError(f"activation: expected a name or a function, got {type(activation).__name__}")
    right = np.concatenate([np.linspace(1 / 16, 8, 128), np.geomspace(1e-4, 1e6, 64)])
    x = np.concatenate([[-1, 0], right, -right]).astype(np.float32)[None]
    with np.errstate(all="ignore"):
        y = np.asarray(activation(x.copy()), np.float64)
    slope = -float(y[0, 0]) if y.shape == x.shape else 0.0
    known = {
        "tanh": np.tanh(x),
        "logistic": 0.5 + 0.5 * np.tanh(x / 2),
        "hard_sigmoid": np.clip(x / 5 + 0.5, 0, 1),
        "hard_sigmoid6": np.clip(x / 6 + 0.5, 0, 1),
        "identity": x,
        "relu": np.where(x > 0, x, slope * x),
    }
    for name, values in known.items():
        if y.shape == x.shape and np.allclose(y, values, 1e-6, 1e-6):
            return ("activation", Activation(name)), ("alpha", slope if name == "relu" else 0.0)
    raise Unimplemented(f"activation: {activation!r} is none of {', '.join(known)}; write an RNNCell for it")
