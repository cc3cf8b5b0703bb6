"""NumPy's element-wise functions on traced arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnnl.cells.tracing.algebra import elementwise, lifted, result_type
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.powers import raised
from rnnl.cells.tracing.tracer import Recording
from rnnl.cells.tracing.weights import Number

Function = Callable[..., Any]  # of the recording and the operands

_SAME = "subtract divide negative absolute sqrt exp expm1 log log1p tanh sin cos erf logaddexp trunc".split()  # noqa: SIM905


def _direct(op: str, swapped: bool = False, dtype: Any = None) -> Function:
    return lambda recording, *values: elementwise(recording, op, *values[:: -1 if swapped else 1], dtype=dtype)


def _or_logical(op: str, logical: str) -> Function:
    """NumPy's + and * of truth values are `or` and `and`."""

    def apply(recording: Recording, *values: Any) -> Traced:
        operands = [lifted(recording, value) for value in values]
        if all(operand.dtype == bool for operand in operands):
            return elementwise(recording, logical, *operands, dtype=bool)
        return elementwise(recording, op, *operands)

    return apply


def truth(recording: Recording, value: Any) -> Traced:
    array = lifted(recording, value)
    return array if array.dtype == bool else elementwise(recording, "not_equal", array, 0, dtype=bool)


def _logical(op: str, bitwise: bool = False) -> Function:
    def apply(recording: Recording, *values: Any) -> Traced:
        if bitwise and any(lifted(recording, value).dtype != bool for value in values):
            recording.refuse("a bitwise operation on numbers", "compare them first")
        operands = [truth(recording, value) for value in values]
        return elementwise(recording, op, *operands, *[0] * (2 - len(values)), dtype=bool)

    return apply


def _power(recording: Recording, base: Any, exponent: Any) -> Any:
    if isinstance(base, Number) or isinstance(exponent, Number):
        if result_type([lifted(recording, base), lifted(recording, exponent)]).kind in "iu":
            recording.refuse("a power of integers with a number that changes", "make one of them a float")
        return raised(base, exponent)
    if isinstance(base, int | float | np.number) and base > 0:
        return np.exp(exponent * math.log(base)) if base != 1 else np.ones_like(exponent * 1.0)
    if not isinstance(exponent, int | float | np.number) or not abs(float(exponent)) <= 2**20:
        recording.refuse("a power whose exponent is not a plain number", "write np.exp(exponent * np.log(base))")
    number = float(exponent)
    one = 1 if isinstance(exponent, int | np.integer) and number >= 0 else 1.0  # as only then integers stay integers
    base = base * one
    if number <= 0:
        return 1 / _power(recording, base, -number) if number else np.ones_like(base * one)
    if not number.is_integer():
        return np.sqrt(base) if number == 0.5 else elementwise(recording, "power", base, attr=number)
    if number == 1:
        return base
    half = _power(recording, base, int(number) // 2)
    return half * half * base if number % 2 else half * half


def _sign(recording: Recording, x: Any) -> Any:
    constant = elementwise(recording, "surrogate", x, 0)  # which is its own sign if it is 0 or NaN
    return np.where(x > 0, 1, np.where(x < 0, -1, constant))


def _floor(recording: Recording, x: Any) -> Any:
    return np.trunc(x) - (np.trunc(x) > x)


def _ceil(recording: Recording, x: Any) -> Any:
    return np.trunc(x) + (np.trunc(x) < x)


def _floor_divide(recording: Recording, a: Any, b: Any) -> Any:
    """The floor of the exact quotient: 1.0 // 0.1 is 9, though 1.0 / 0.1 rounds to 10."""
    operands = [lifted(recording, value) for value in (a, b)]
    dividend, divisor = (elementwise(recording, "surrogate", value, 0, dtype="f4") for value in operands)
    quotient = dividend / divisor
    whole = _floor(recording, quotient)
    rest: Any = dividend  # less whole * divisor. Each product is exact, and each difference too, as they nearly cancel.
    factors, others = _bytes_of(recording, whole), _bytes_of(recording, divisor)
    for first, second in sorted(itertools.product(range(3), repeat=2), key=sum):
        rest = rest - factors[first] * others[second]
    rest = np.where(whole == 0, dividend, rest)  # also for an infinite divisor
    floor = whole - ((quotient == whole) & (rest * _sign(recording, divisor) < 0))
    floor = np.where((abs(dividend) == math.inf) & (divisor != 0), math.nan, floor)
    dtype = result_type(operands)
    return floor.astype(dtype) if dtype.kind in "iu" else elementwise(recording, "multiply", floor, 1, dtype=dtype)


def _bytes_of(recording: Recording, x: Any) -> list[Any]:
    """Three numbers of eight significant bits, whose sum is x."""
    high = elementwise(recording, "round", x, attr="bf16")
    middle = elementwise(recording, "round", x - high, attr="bf16")
    return [high, middle, x - high - middle]


UFUNCS: dict[str, Function] = {
    **{name: _direct(name) for name in _SAME},
    **{name: _direct(name, dtype=bool) for name in ("less", "less_equal", "equal", "not_equal")},
    "greater": _direct("less", swapped=True, dtype=bool),
    "greater_equal": _direct("less_equal", swapped=True, dtype=bool),
    "add": _or_logical("add", "maximum"),
    "multiply": _or_logical("multiply", "minimum"),
    "maximum": _or_logical("maximum", "maximum"),
    "minimum": _or_logical("minimum", "minimum"),
    **{
        f"{family}_{name}": _logical(op, family == "bitwise")
        for family in ("logical", "bitwise")
        for name, op in (("and", "minimum"), ("or", "maximum"), ("xor", "not_equal"))
    },
    "logical_not": _logical("equal"),
    "invert": _logical("equal", bitwise=True),
    "fabs": _direct("absolute"),
    "expit": _direct("logistic"),
    "power": _power,
    "float_power": _power,
    "sign": _sign,
    "floor": _floor,
    "ceil": _ceil,
    "floor_divide": _floor_divide,
    "positive": lambda recording, x: x * 1,
    "square": lambda recording, x: x * x,
    "reciprocal": lambda recording, x: 1 / x,
    "isnan": lambda recording, x: x != x,
    "exp2": lambda recording, x: np.exp(x * math.log(2)),
    "log2": lambda recording, x: np.log(x) * (1 / math.log(2)),
    "log10": lambda recording, x: np.log(x) * (1 / math.log(10)),
}
