"""The activations on vectors, each with an absolute error under 2e-7.

They come from an exponential, so they saturate to exactly 0 and ±1, and let NaN through. Multiplications and clamps
compete for the same units, while AMD's cores have others for additions, so the formulas prefer those.
"""

from __future__ import annotations

from rnnl.engines.codegen import elementary
from rnnl.engines.codegen.elementary import LOG2_E, ROUNDER, polynomial
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I32, Value, emitter_of
from rnnl.engines.cpu.target.isa import Isa

_BIAS = 127  # of an exponent. It is odd, so as part of the rounder it would keep ties from going to even.
# Minimax fits on [-1/2, 1/2], highest power first. Of (2**f - 1) / f, with a relative error of 4e-7:
_SLOPE = (0.00133335388, 0.00966624544, 0.0555050021, 0.240223513, 0.693147144)
# and of _UNIT * 2**f, with one of 1e-7. _UNIT makes the first coefficient 1, which saves a multiplication.
_UNIT = 753.879028
_POWER = (1, 7.29115105, 41.8458176, 181.098648, 522.549011, _UNIT)


def _split(exponent: Value) -> tuple[Value, Value]:
    """2 to the nearest whole number, and what is left."""
    shifted = exponent + ROUNDER
    return ((shifted.cast("bitcast", I32) + _BIAS) << 23).cast("bitcast", F32), exponent - (shifted - ROUNDER)


class Quotient(Value):
    """Two of them can be multiplied with a single division."""

    def __init__(self, numerator: Value, denominator: Value) -> None:
        super().__init__(numerator.function, (numerator / denominator).raw)
        self._parts = numerator, denominator

    def unfused(self) -> Value:
        return self

    def times(self, other: Quotient) -> Value:
        return (self._parts[0] * other._parts[0]) / (self._parts[1] * other._parts[1])


class VectorMath:
    def __init__(self, isa: Isa, quantized: bool) -> None:
        """``quantized`` says that the results end as 8-bit integers."""
        self._scales, self._emitter, self._quantized = isa.scales_exponents, emitter_of(isa), quantized

    def _exponential(self, exponent: Value) -> Value:
        """_UNIT * 2**exponent. Both ways give the same bits."""
        if self._scales:
            fraction = self._emitter.fraction(exponent)
            power: Value = self._emitter.scale(polynomial(_POWER, fraction), exponent - fraction)
            return power
        scale, fraction = _split(exponent.clamp(-126, 127))
        return scale * polynomial(_POWER, fraction)

    def exp(self, x: Value) -> Value:
        return elementary.exp(x, self._emitter.scale if self._scales else None)

    def logistic(self, x: Value) -> Value:
        return Quotient(x.like(_UNIT), self._exponential((x * -LOG2_E).unfused()) + _UNIT)

    def tanh(self, x: Value) -> Value:
        exponent = (x.at_most(10.0) * (2 * LOG2_E)).unfused()
        if self._quantized:  # integers have no use for relative accuracy near 0
            power = self._exponential(exponent)
            return Quotient(power - _UNIT, power + _UNIT)
        if self._scales:
            fraction = self._emitter.fraction(exponent)
            scale = self._emitter.scale(x.like(1), exponent - fraction)
        else:
            scale, fraction = _split(exponent.at_least(-126))
        expm1 = (scale * fraction) * polynomial(_SLOPE, fraction) + (scale - 1)
        return Quotient(expm1, expm1 + 2)

    def round_to(self, x: Value, data_type: str) -> Value:
        return formats.rounded(x, data_type)
