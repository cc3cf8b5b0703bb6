"""The activations on vectors, each within a few units in the last place.

Both come from one exponential, so they keep their relative accuracy near 0, saturate to exactly 0 and ±1, and
let NaN through.
"""

import math

from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I32, Value

# Adding this leaves a rounded exponent, with its bias, in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# (2**f - 1) / f on [-1/2, 1/2], highest power first: a minimax fit with a relative error of 4e-7.
_COEFFICIENTS = (0.00133335388, 0.00966624544, 0.0555050021, 0.240223513, 0.693147144)


def _exponential(x: Value, rate: float) -> tuple[Value, Value, Value]:
    """(s, f, p) such that exp(rate * x) = s * (1 + f * p), where s is a power of two, 0 or infinity."""
    rate *= math.log2(math.e)
    shifted = x * rate + _ROUNDER
    fraction = x * rate - (shifted - _ROUNDER)
    polynomial = x.like(_COEFFICIENTS[0])
    for coefficient in _COEFFICIENTS[1:]:
        polynomial = polynomial * fraction + coefficient
    return (shifted.cast("bitcast", I32) << 23).cast("bitcast", F32), fraction, polynomial


class VectorMath:
    def __init__(self, rounds: bool = True) -> None:
        """Without ``rounds``, the store that follows does it."""
        self._rounds = rounds

    def logistic(self, x: Value) -> Value:
        scale, fraction, polynomial = _exponential(x.clamp(-88.8, 87.0), -1)
        return 1 / (scale * (fraction * polynomial + 1) + 1)

    def tanh(self, x: Value) -> Value:
        scale, fraction, polynomial = _exponential(x.clamp(-10.0, 10.0), 2)
        expm1 = (scale * fraction) * polynomial + (scale - 1)
        return expm1 / (expm1 + 2)

    def round_to(self, x: Value, data_type: str) -> Value:
        return formats.rounded(x, data_type) if self._rounds else x

    def clamp(self, x: Value, low: Value | float, high: Value | float) -> Value:
        return x.clamp(low, high)

    def where_positive(self, x: Value, then: Value | float, otherwise: Value | float) -> Value:
        return (x > 0).select(x.like(then), otherwise)
