"""The tests' own account of each number format: what it rounds, and the types and scales that ask for it.

A problem's ``data_type`` is f32, bf16, f16, u8 or s8, or "rows" for dynamic int8, or "rows+f32" for that with a
float input product. Data is real-valued throughout; only the results of u8 and s8 tensors are integers.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import rnnl
from helpers.tape import value_of

HALF = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
STATIC = {"u8": (0, 255), "s8": (-128, 127)}
DYNAMIC = ("rows", "rows+f32")
MATRICES = ("weights_layer", "weights_iter", "weights_projection")
STATES = ("src_layer", "src_iter", "dst_layer", "dst_iter")


class Qparams(NamedTuple):
    scale: float
    shift: float
    weights: dict  # scales by matrix, shaped (), (G, H) or (DIC,), or for dynamic int8 with L and D in front


def is_int8(p):
    return p.data_type in STATIC or p.data_type in DYNAMIC


def type_of(p, name):
    if p.data_type in DYNAMIC:
        return "s8" if name in MATRICES and (name, p.data_type) != ("weights_layer", "rows+f32") else "f32"
    if p.data_type in STATIC:
        return "s8" if name in MATRICES else p.data_type if name in STATES and name not in p.other_type else "f32"
    narrow = name in MATRICES or name in STATES or name == "attention" or name in p.other_type
    return p.data_type if narrow else "f32"


def qparams(p):
    """Those of a recording, or seeded ones that use most of the range and differ from channel to channel."""
    if p.qparams:
        return p.qparams
    rng, dims, weights = np.random.default_rng([3, p.seed]), p.dims(), {}
    for name in MATRICES:
        if name in dims and type_of(p, name) == "s8":
            stack = dims[name][:2] if p.data_type in DYNAMIC else ()
            shape = stack + dims[name][3:] if stack or p.seed % 3 else ()
            weights[name] = np.float32(rng.uniform(40, 80, shape) * dims[name][2] ** 0.5)
    if p.data_type in STATIC:
        weights["weights_layer"] = weights["weights_iter"]
    shifts = (128.0, 64.0, 100.25) if p.data_type == "u8" else (0.0, -3.5, 7.0)
    return Qparams(float(rng.choice([63.5, 127.0])), float(rng.choice(shifts)), weights)


def attributes(p):
    attr = rnnl.PrimitiveAttr()
    if p.data_type in DYNAMIC:
        attr.set_rnn_dynamic_qparams(**qparams(p).weights)
    elif p.data_type in STATIC:
        scale, shift, weights = qparams(p)
        attr.set_rnn_data_qparams(scale, shift)
        attr.set_rnn_weights_qparams(24 if weights["weights_iter"].ndim else 0, weights["weights_iter"])
        if p.projection:
            scales = weights["weights_projection"]
            attr.set_rnn_weights_projection_qparams(8 if scales.ndim else 0, scales)
    return attr


class Format:
    def __init__(self, p):
        self._p, self._limits = p, STATIC.get(p.data_type)
        self._q = qparams(p) if is_int8(p) else None

    def stored(self, name, values):
        """The real values that a tensor holds once it has been reordered into its type, as float64."""
        data_type, values = type_of(self._p, name), np.asarray(values)
        if name in MATRICES and data_type == "s8":
            scales = self._q.weights[name]
            scales = scales[:, :, None] if self._p.data_type in DYNAMIC else scales
            return np.rint(values.astype(np.float32) * scales).clip(-128, 127) / scales.astype(np.float64)
        if self._limits and name in STATES:
            return self.kept(values.astype(np.float32))
        return (values.astype(HALF[data_type]) if data_type in HALF else values).astype(np.float64)

    def kept(self, h):
        """A stage's output as it recurs. Gradients pass through the rounding."""
        if self._limits:
            integers = np.rint(h * self._q.scale + self._q.shift).clip(*self._limits)
            return (np.float64(integers) - self._q.shift) / self._q.scale
        if self._p.data_type in HALF:
            value = value_of(h)
            return h + (np.asarray(value).astype(HALF[self._p.data_type]).astype(np.float64) - value)
        return h

    def operand(self, matrix, rows):
        if self._p.data_type not in DYNAMIC or matrix not in self._q.weights:
            return rows
        step = np.maximum(np.abs(rows).max(-1, keepdims=True), 1e-30) / 127
        return np.rint(rows / step) * step

    def result(self, name, values):
        """What an output tensor holds for these real values."""
        if not self._limits or name not in STATES:
            return values
        shift = self._q.shift * (2 if (name, self._p.direction) == ("dst_layer", "bidirectional_sum") else 1)
        integers = np.rint(values * self._q.scale + shift).clip(*self._limits)
        return (integers - shift) / self._q.scale if type_of(self._p, name) == "f32" else integers
