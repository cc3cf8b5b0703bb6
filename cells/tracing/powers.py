"""A power whose exponent or base is a number that is known only when the kernels run."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rnnl.cells.operations import Op
from rnnl.cells.tracing.algebra import elementwise
from rnnl.cells.tracing.weights import Number


def raised(base: Any, exponent: Any) -> Any:
    """``base ** exponent``, with NumPy's values and slopes for zero and negative bases too."""
    tracer = exponent.tracer
    value = power_of(base, exponent)
    if isinstance(base, Number):
        variable, slope = exponent, np.where((base == 0) & (exponent >= 0), 0.0, value * np.log(base))
    else:
        variable, slope = base, np.where(exponent == 0, 0.0, exponent * power_of(base, exponent - 1))
    return elementwise(tracer, Op.surrogate, value, variable * elementwise(tracer, Op.surrogate, slope, 0))


def power_of(base: Any, exponent: Any) -> Any:
    """The value alone, whose gradient is not to be used."""
    magnitude = np.where((exponent == 0) | (abs(base) == 1), 1.0, np.exp(exponent * np.log(abs(base))))
    remainder = abs(exponent - 2 * np.trunc(exponent / 2))
    sign_if_negative = np.where(remainder == 0, 1.0, np.where(remainder == 1, -1.0, math.nan))
    return np.where(base < 0, sign_if_negative * magnitude, magnitude)
