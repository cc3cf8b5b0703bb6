"""A power whose exponent is known only when the kernels run."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rnnl.cells.tracing.algebra import elementwise


def raised(base: Any, exponent: Any) -> Any:
    """``base ** exponent``, with NumPy's values and slopes for zero and negative bases too."""
    recording = exponent.recording
    slope = np.where(exponent == 0, 0.0, exponent * _value(base, exponent - 1))
    tangent = base * elementwise(recording, "surrogate", slope, 0)
    return elementwise(recording, "surrogate", _value(base, exponent), tangent)


def _value(base: Any, exponent: Any) -> Any:
    magnitude = np.where(exponent == 0, 1.0, np.exp(exponent * np.log(abs(base))))
    remainder = abs(exponent - 2 * np.trunc(exponent / 2))
    sign_if_negative = np.where(remainder == 0, 1.0, np.where(remainder == 1, -1.0, math.nan))
    return np.where(base < 0, sign_if_negative * magnitude, magnitude)
