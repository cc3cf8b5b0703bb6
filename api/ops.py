"""Functions for the step of a ``Cell`` that NumPy lacks. They also run on plain arrays."""

from rnnl.cells.recording.ops import (
    categorical,
    gelu,
    layer_norm,
    log_sigmoid,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    softplus,
    stop_gradient,
)
from rnnl.frontends.migrations import names as _pickles

__all__ = [
    "categorical",
    "gelu",
    "layer_norm",
    "log_sigmoid",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "stop_gradient",
]

_pickles.publish(__name__)
