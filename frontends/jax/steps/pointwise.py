"""Element-wise primitives on traced arrays, with JAX's gradients at kinks. Integers and truths are floats here."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from rnnl.cells.operations import Op
from rnnl.cells.recording import ops
from rnnl.cells.tracing.algebra import elementwise, is_literal
from rnnl.cells.tracing.powers import power_of
from rnnl.cells.tracing.ufuncs import nearest_even, with_gradient_of

Function = Callable[..., Any]


def _erf(x: Any) -> Any:
    return elementwise(x.tracer, Op.erf, x)


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Those of a polynomial in t = 2 / (2 + x) that is near log(erfc(x) / t) + x², up to where f32 underflows."""

    def exact(ts: Any) -> Any:
        return [math.log(math.erfc(2 / t - 2) / t) + (2 / t - 2) ** 2 for t in ts]

    fit = np.polynomial.Chebyshev.interpolate(exact, 9, (0.16, 1))
    return [float(number) for number in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


def _erfc(x: Any) -> Any:
    """1 - erf(x) would lose all its digits in the tail."""
    t = 2 / (2 + abs(x))
    tail = t * np.exp(functools.reduce(lambda total, next_one: total * t + next_one, _erfc_coefficients()) - x * x)
    return with_gradient_of(np.where(x < 0, 2 - tail, tail), -_erf(x))


def _pow(base: Any, exponent: Any) -> Any:
    if is_literal(exponent) and abs(exponent.attr) <= 2**20:
        return base**exponent.attr
    x, y = ops.stop_gradient(base), ops.stop_gradient(exponent)
    value = power_of(x, y)
    return with_gradient_of(
        value, base * (y * power_of(x, y - 1)) + exponent * (value * np.log(np.where(x == 0, 1, x)))
    )


def _clamp(low: Any, x: Any, high: Any) -> Any:
    """At a bound, nothing has a gradient."""
    raised = np.where((low > x) & (low < high), low, 0.0) + np.where(high < x, high, 0.0)
    return with_gradient_of(np.minimum(np.maximum(x, low), high), np.where((x > low) & (x < high), x, raised))


def _round(x: Any, rounding_method: Any) -> Any:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest_even(x)
    return np.trunc(x) + np.where(abs(x - np.trunc(x)) >= 0.5, np.sign(x), 0.0)


def _select(which: Any, first: Any, *others: Any) -> Any:
    for number, other in enumerate(others, 1):
        first = np.where(which if which.dtype == bool else which >= number, other, first)
    return first


def _rem(a: Any, b: Any) -> Any:
    """It has the sign of the dividend."""
    rest = np.where(a < 0, -a, a) % abs(b)
    return np.where(a < 0, -rest, rest)


_UNARY = "ceil cos exp exp2 expm1 floor log log1p sign sin sqrt square tanh"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# They take the operands alone.
POINTWISE: dict[str, Function] = {
    **{name: getattr(np, name) for name in _UNARY.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *_COMPARISONS)},
    **dict.fromkeys(("copy", "name", "convert_element_type", "sharding_constraint", "pvary"), lambda x: x),
    "add_any": operator.add,
    "div": operator.truediv,
    "rem": _rem,
    "pow": _pow,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": _clamp,
    "select_n": _select,
    "abs": lambda x: with_gradient_of(abs(x), np.where(x >= 0, x, -x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": ops.sigmoid,
    "softplus": ops.softplus,
    "erf": _erf,
    "erfc": _erfc,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) * 0.5,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) * 0.5,
    "atanh": lambda x: (np.log1p(x) - np.log1p(-x)) * 0.5,
    "is_finite": lambda x: abs(x) < math.inf,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "stop_gradient": ops.stop_gradient,
    "surrogate": with_gradient_of,
}

# They take one parameter too.
WITH_PARAMETER: dict[str, tuple[Function, str]] = {
    "round": (_round, "rounding_method"),
    "integer_pow": (operator.pow, "y"),
}

# In place of the above, for integers. A quotient is truncated, and a divisor of zero gives what XLA's does.
OF_INTEGERS: dict[str, Function] = {
    "div": lambda a, b: np.where(b == 0, -1.0, np.sign(a) * np.sign(b) * (abs(a) // abs(b))),
    "rem": lambda a, b: np.where(b == 0, a, _rem(a, b)),
}
