"""Elementary functions of f32 scalars or vectors, in plain arithmetic: a kernel has no library to call.

Each is within a few units in the last place, with or without a fused multiply-add, and gives what NumPy does at 0,
at ±inf and for NaN. A denormal argument counts as 0 in a logarithm or a power.
"""

import math
from collections.abc import Callable, Sequence

from rnnl.engines.codegen.values import F32, I32, I64, Value

ROUNDER = 1.5 * 2**23  # adding this rounds to a whole number, and leaves that in the low bits
LOG2_E = math.log2(math.e)

_LN_2 = math.log(2)
_LN_2_HEAD = 0.693359375  # short enough that its product with an exponent is exact
_ROOT_HALF = 0x3F3504F3  # as bits
_SMALLEST = 2.0**-126  # normal number
_SIGN, _WORD = -(1 << 31), (1 << 32) - 1
_TURNS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EA  # 2**224 / 2π

# Minimax fits, highest power first. Of (exp(r) - 1 - r) / r², for |r| up to ln(2) / 2:
_EXP = (0.0013870526, 0.008366447, 0.04166744, 0.16666545, 0.49999997)
# of (log(1 + f) - f) / f², for 1 + f within √2 of 1:
_LOG = (-0.0762317, 0.12914729, -0.132475, 0.14180596, -0.1660843, 0.20002013, -0.2500161, 0.33333325, -0.49999988)
# of (sin(r) - r) / r³ and (cos(r) - 1) / r², in r², for |r| up to π/4:
_SIN = (-0.00019518616, 0.008332191, -0.16666655)
_COS = (2.4432558e-05, -0.0013887311, 0.041666646, -0.5)
# of erf(x) / x - 1, in x², up to 1; and of log(1 - erf(x)), in x - 1, from there to 4:
_ERF = (7.806903e-05, -0.0007997853, 0.005187162, -0.026853347, 0.11283579, -0.37612626, 0.12837917)
_LOG_ERFC = (8.992557e-05, -0.0014806809, 0.009452441, -0.041262165, -0.8431724, -2.6389627, -1.8496056)


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    first, second, *others = coefficients
    total = (x if first == 1 else x * first) + second
    for coefficient in others:
        total = total * x + coefficient
    return total


def absolute(x: Value) -> Value:
    return _real(_bits(x) & ~_SIGN)


def trunc(x: Value) -> Value:
    size = absolute(x)
    return (size < 2**23).select(_signed_as(x, size.cast("fptosi", I32).cast("sitofp", F32)), x)


def minimum(a: Value, b: Value) -> Value:
    return b.differs(b).select(b, a.at_most(b))


def maximum(a: Value, b: Value) -> Value:
    return b.differs(b).select(b, a.at_least(b))


def exp(x: Value, scale: Callable[[Value, Value], Value] | None = None) -> Value:
    """``scale`` multiplies by 2 to a whole f32, where one instruction does that."""
    x = x.clamp(-104, 89)
    whole, excess = _exponential(x)
    return scale(excess + 1, _nearest(x * LOG2_E)[0]) if scale else _scaled(excess + 1, whole)


def expm1(x: Value) -> Value:
    whole, excess = _exponential(x.clamp(-20, 89))
    half = _power_of_two(whole - 1)  # as 2**128 is no f32
    return (absolute(x) < 2**-25).select(x, (half * excess + (half - 0.5)) * 2)


def log(x: Value) -> Value:
    whole, fraction = _logarithm(x)
    regular = (x < math.inf).select(whole * _LN_2 + fraction, x)
    return (x < _SMALLEST).select((x < 0).select(x.like(math.nan), -math.inf), regular)


def log1p(x: Value) -> Value:
    regular = ((x < math.inf) & (absolute(x) > 2**-25)).select(_finite_log1p(x), x)
    return (x <= -1).select((x < -1).select(x.like(math.nan), -math.inf), regular)


def softplus(x: Value) -> Value:
    return x.at_least(0) + _log1p_of_decay(absolute(x))


def logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + _log1p_of_decay(a.equals(b).select(a.like(0), absolute(a - b)))  # inf - inf would be NaN


def power(x: Value, exponent: float) -> Value:
    """x to an exponent that is not whole. The error grows with that, as the effect of x's own rounding does."""
    whole, fraction = _logarithm(x)
    mantissa, scale = math.frexp(exponent)
    head = math.ldexp(round(mantissa * 2**12), scale - 12)  # its product with ``whole`` is exact
    large, small = (whole * head).unfused(), whole * (exponent - head) + fraction * (exponent * LOG2_E)
    nearest, bits = _nearest((large + small).clamp(-152, 130))
    regular = _scaled(_expm1_near_zero((((large - nearest) + small).clamp(-1, 1) * _LN_2).unfused()) + 1, bits)
    at_zero, at_infinity = (0, math.inf) if exponent > 0 else (math.inf, 0)
    finite = (x >= _SMALLEST).select(regular, (x >= 0).select(x.like(at_zero), math.nan))
    return absolute(x).equals(math.inf).select(x.like(at_infinity), finite)


def sin(x: Value) -> Value:
    return _signed_as(x, _sine(absolute(x), 0))


def cos(x: Value) -> Value:
    return _sine(absolute(x), 1)


def erf(x: Value) -> Value:
    size = absolute(x)
    near = size * polynomial(_ERF, (x * x).unfused()) + size
    whole, excess = _exponential(polynomial(_LOG_ERFC, size.at_most(4) - 1))
    return _signed_as(x, (size >= 1).select(1 - (excess + 1) * _power_of_two(whole), near))


def _bits(x: Value) -> Value:
    return x.cast("bitcast", I32)


def _real(bits: Value) -> Value:
    return bits.cast("bitcast", F32)


def _signed_as(x: Value, y: Value) -> Value:
    """y, negated where x has a minus."""
    return _real(_bits(y) ^ _bits(x) & _SIGN)


def _nearest(x: Value) -> tuple[Value, Value]:
    """The nearest whole number, as a float and in the low bits of an integer."""
    shifted = x + ROUNDER
    return shifted - ROUNDER, _bits(shifted)


def _power_of_two(whole: Value) -> Value:
    return _real((whole + 127) << 23)


def _scaled(x: Value, whole: Value) -> Value:
    """x * 2**whole, in two steps, so that it can overflow and underflow."""
    half = whole >> 1
    return (x * _power_of_two(half)).unfused() * _power_of_two(whole - half)


def _expm1_near_zero(r: Value) -> Value:
    return (r * r).unfused() * polynomial(_EXP, r) + r


def _exponential(x: Value) -> tuple[Value, Value]:
    """exp(x) is 2**whole * (1 + excess). Only the low bits of ``whole`` count."""
    nearest, whole = _nearest(x * LOG2_E)
    return whole, _expm1_near_zero(x - nearest * _LN_2_HEAD - nearest * (_LN_2 - _LN_2_HEAD))


def _log1p_near_zero(f: Value) -> Value:
    return (f * f).unfused() * polynomial(_LOG, f) + f


def _nearest_exponent(x: Value) -> Value:
    return (_bits(x) - _ROOT_HALF) >> 23


def _logarithm(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, normal x is whole * ln(2) + fraction."""
    whole = _nearest_exponent(x)
    return whole.cast("sitofp", F32), _log1p_near_zero(_real(_bits(x) - (whole << 23)) - 1)


def _finite_log1p(x: Value) -> Value:
    """log(1 + x). It scales x and 1 apart, as their sum would lose the low bits of x."""
    whole = _nearest_exponent(x + 1)
    scale = _power_of_two(2 - whole)  # four times too large, or the largest x would need a denormal
    return whole.cast("sitofp", F32) * _LN_2 + _log1p_near_zero((x * scale).unfused() * 0.25 + (scale * 0.25 - 1))


def _log1p_of_decay(distance: Value) -> Value:
    """log(1 + exp(-distance)). NaN gives any number."""
    whole, excess = _exponential(-distance.at_most(88))  # at 88 the power of two is 0
    decay = ((excess + 1) * _power_of_two(whole)).unfused()
    low = decay < math.sqrt(2) - 1
    return _log1p_near_zero(low.select(decay, decay * 0.5 - 0.5)) + low.select(decay.like(0), _LN_2)


def _sine(size: Value, quarters: int) -> Value:
    """sin(size + quarters * π/2), of a size that has no minus."""
    turn = _fraction_of_a_turn(size)
    small = size < math.pi / 4
    quadrant = ((turn + (1 << 61)) >> 62).cast("trunc", I32)
    quadrant = small.select(quadrant.like(0), quadrant) + quarters
    r = small.select(size, (turn << 2).cast("sitofp", F32) * (math.pi / 2**65))
    square = (r * r).unfused()
    sine, cosine = (r * square).unfused() * polynomial(_SIN, square) + r, square * polynomial(_COS, square) + 1
    value = _signed_as(_real(quadrant << 30), (quadrant & 1).equals(0).select(sine, cosine))
    return (size < math.inf).select(value, math.nan)


def _fraction_of_a_turn(size: Value) -> Value:
    """The 64 bits after the point of size / 2π, for any size from 1/2 on.

    The mantissa is a whole number, so the bits of 1/2π that the exponent moves before the point give whole turns.
    """
    bits = _bits(size).cast("zext", I64)
    mantissa, start = bits & 0x7FFFFF | 0x800000, (bits >> 23) - 118  # within _TURNS, after a word of zeros
    pairs = [(_TURNS >> 32 * (6 - word)) % 2**64 for word in range(7)]
    products = []
    for word in range(3):
        pair = start.like(pairs[word])
        for skipped in range(1, 5):
            pair = (start >= 32 * skipped).select(start.like(pairs[word + skipped]), pair)
        products.append(mantissa * ((pair << (start & 31)) >> 32 & _WORD))
    return (products[0] << 32) + products[1] + (products[2] >> 32)
