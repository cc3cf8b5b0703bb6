"""NumPy's element-wise functions on traced arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnl.cells.operations import Op
from rnnl.cells.tracing.algebra import elementwise, lifted, refuse_inexact, result_type, retyped
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.powers import raised
from rnnl.cells.tracing.tracer import Tracer
from rnnl.cells.tracing.weights import Number

Function = Callable[..., Any]  # of the tracer and the operands

# NumPy's functions of these names are the operations of the same names.
_SAME = "subtract divide negative absolute sqrt exp expm1 log log1p tanh sin cos erf logaddexp trunc".split()  # noqa: SIM905


def _direct(op: Op, swapped: bool = False, dtype: Any = None) -> Function:
    return lambda tracer, *values: elementwise(tracer, op, *values[:: -1 if swapped else 1], dtype=dtype)


def _or_logical(op: Op, logical: Op) -> Function:
    """NumPy's + and * of truth values are `or` and `and`."""

    def apply(tracer: Tracer, *values: Any) -> Traced:
        operands = [lifted(tracer, value) for value in values]
        if all(operand.dtype == bool for operand in operands):
            return elementwise(tracer, logical, *operands, dtype=bool)
        return elementwise(tracer, op, *operands)

    return apply


def truth(tracer: Tracer, value: Any) -> Traced:
    array = lifted(tracer, value)
    return array if array.dtype == bool else elementwise(tracer, Op.not_equal, array, 0, dtype=bool)


def _logical(op: Op, bitwise: bool = False) -> Function:
    def apply(tracer: Tracer, *values: Any) -> Traced:
        if bitwise and any(lifted(tracer, value).dtype != bool for value in values):
            tracer.refuse("a bitwise operation on numbers", "compare them first")
        operands = [truth(tracer, value) for value in values]
        return elementwise(tracer, op, *operands, *[0] * (2 - len(values)), dtype=bool)

    return apply


def _power(tracer: Tracer, base: Any, exponent: Any) -> Any:
    if isinstance(base, Number) or isinstance(exponent, Number):
        if result_type([lifted(tracer, base), lifted(tracer, exponent)]).kind in "iu":
            tracer.refuse("a power of integers with a number that changes", "make one of them a float")
        return raised(base, exponent)
    if isinstance(base, int | float | np.number) and base > 0:
        return np.exp(exponent * math.log(base)) if base != 1 else np.ones_like(exponent * 1.0)
    if not isinstance(exponent, int | float | np.number) or not abs(float(exponent)) <= 2**20:
        tracer.refuse("a power whose exponent is not a plain number", "write np.exp(exponent * np.log(base))")
    number = float(exponent)
    one = 1 if isinstance(exponent, int | np.integer) and number >= 0 else 1.0  # as only then integers stay integers
    base = base * one
    if number <= 0:
        return 1 / _power(tracer, base, -number) if number else np.ones_like(base * one)
    if not number.is_integer():
        return np.sqrt(base) if number == 0.5 else elementwise(tracer, Op.power, base, attr=number)
    if number == 1:
        return base
    half = _power(tracer, base, int(number) // 2)
    return half * half * base if number % 2 else half * half


def _sign(tracer: Tracer, x: Any) -> Any:
    constant = elementwise(tracer, Op.surrogate, x, 0)  # which is its own sign if it is 0 or NaN
    return np.where(x > 0, 1, np.where(x < 0, -1, constant))


def _floor(tracer: Tracer, x: Any) -> Any:
    return np.trunc(x) - (np.trunc(x) > x)


def _ceil(tracer: Tracer, x: Any) -> Any:
    return np.trunc(x) + (np.trunc(x) < x)


def nearest_even(x: Any) -> Any:
    """The nearest integer. Halves go to the even neighbour."""
    low = np.floor(x)
    return low + np.where(x - low == 0.5, low - 2 * np.floor(low * 0.5), x - low > 0.5)


def with_gradient_of(value: Any, other: Any) -> Any:
    return elementwise(value.tracer, Op.surrogate, value, other)


def _truncated(tracer: Tracer, dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """The rounded quotient without its fraction, and exactly what that leaves of the dividend."""
    whole = np.trunc(dividend / divisor)
    rest = dividend  # less whole * divisor. Each product is exact, and each difference too, as they nearly cancel.
    factors, others = _bytes_of(tracer, whole), _bytes_of(tracer, divisor)
    for first, second in sorted(itertools.product(range(3), repeat=2), key=sum):
        rest = rest - factors[first] * others[second]
    return whole, np.where(whole == 0, dividend, rest)  # also for an infinite divisor


def _divmod(tracer: Tracer, a: Any, b: Any) -> tuple[Any, Any, np.dtype[Any]]:
    """The floor of the exact quotient and the remainder, as floats without a gradient, and the type that they have.

    So 1.0 // 0.1 is 9, though 1.0 / 0.1 rounds to 10.
    """
    operands = [lifted(tracer, value) for value in (a, b)]
    dtype = result_type(operands)
    dividend, divisor = (elementwise(tracer, Op.surrogate, value, 0, dtype="f4") for value in operands)
    sign = _sign(tracer, divisor)
    whole, rest = _truncated(tracer, dividend, divisor)
    floor = np.where((abs(dividend) == math.inf) & (divisor != 0), math.nan, whole - (rest * sign < 0))
    if dtype.kind in "iu":
        refuse_inexact(operands)
    else:  # A quotient past 2**24 is rounded, which leaves whole divisors in the rest. Twice serves up to 2**47.
        rest = np.where(abs(whole) < 2.0**47, _truncated(tracer, rest, divisor)[1], math.nan)
    return floor, np.where(rest * sign < 0, rest + divisor, rest), dtype


def _floor_divide(tracer: Tracer, a: Any, b: Any) -> Any:
    floor, _, dtype = _divmod(tracer, a, b)
    return floor.astype(dtype) if dtype.kind in "iu" else retyped(floor, dtype)


def _remainder(tracer: Tracer, a: Any, b: Any) -> Any:
    floor, rest, dtype = _divmod(tracer, a, b)
    if dtype.kind in "iu":
        return elementwise(tracer, Op.where, lifted(tracer, b) == 0, 0, rest, dtype=dtype)
    return elementwise(tracer, Op.surrogate, rest, lifted(tracer, a) - floor * b, dtype=dtype)


def _bytes_of(tracer: Tracer, x: Any) -> list[Any]:
    """Three numbers of eight significant bits, whose sum is x."""
    high = elementwise(tracer, Op.round, x, attr="bf16")
    middle = elementwise(tracer, Op.round, x - high, attr="bf16")
    return [high, middle, x - high - middle]


UFUNCS: dict[str, Function] = {
    **{name: _direct(Op[name]) for name in _SAME},
    **{name: _direct(Op[name], dtype=bool) for name in ("less", "less_equal", "equal", "not_equal")},
    "greater": _direct(Op.less, swapped=True, dtype=bool),
    "greater_equal": _direct(Op.less_equal, swapped=True, dtype=bool),
    "add": _or_logical(Op.add, Op.maximum),
    "multiply": _or_logical(Op.multiply, Op.minimum),
    "maximum": _or_logical(Op.maximum, Op.maximum),
    "minimum": _or_logical(Op.minimum, Op.minimum),
    **{
        f"{family}_{name}": _logical(op, family == "bitwise")
        for family in ("logical", "bitwise")
        for name, op in (("and", Op.minimum), ("or", Op.maximum), ("xor", Op.not_equal))
    },
    "logical_not": _logical(Op.equal),
    "invert": _logical(Op.equal, bitwise=True),
    "fabs": _direct(Op.absolute),
    "expit": _direct(Op.logistic),
    "power": _power,
    "float_power": _power,
    "sign": _sign,
    "floor": _floor,
    "ceil": _ceil,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "divmod": lambda tracer, a, b: (a // b, a % b),
    "positive": lambda tracer, x: x * 1,
    "square": lambda tracer, x: x * x,
    "reciprocal": lambda tracer, x: 1 / x,
    "isnan": lambda tracer, x: x != x,
    "exp2": lambda tracer, x: np.exp(x * math.log(2)),
    "log2": lambda tracer, x: np.log(x) * (1 / math.log(2)),
    "log10": lambda tracer, x: np.log(x) * (1 / math.log(10)),
}
