"""The element-wise operations: what each computes, and the rule for its derivative."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.graph import Term

# From the gradient d of the result y, and the arguments, to their gradients. None is zero.
Rule = Callable[..., Sequence[Term | None]]


class Operation(NamedTuple):
    compute: Callable[..., Any]  # on NumPy arrays; an attr comes last
    rule: Rule | None
    cost: int = 1  # in multiply-adds


_DEAR = 15


def _logistic(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _rounded(x: Any, data_type: str) -> Any:
    if data_type in ("u8", "s8"):
        return np.rint(x)
    import ml_dtypes

    return x.astype(np.float16 if data_type == "f16" else ml_dtypes.bfloat16).astype(x.dtype)


def _larger(d: Term, a: Term, b: Term) -> tuple[Term, Term]:
    """A tie divides the gradient."""
    shared = a.apply("equal", b).where(d * 0.5, d)
    return (a < b).where(0, shared), (a > b).where(0, shared)


def _clip(d: Term, y: Term, x: Term, low: Term, high: Term) -> tuple[Term, Term, Term]:
    raised = (x < low).where(low, x)
    inside = (raised > high).where(0, d)
    return (x < low).where(0, inside), (x < low).where(inside, 0), (raised > high).where(d, 0)


def _logaddexp(d: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    return d * (a - b).apply("logistic"), d * (b - a).apply("logistic")


# Where they can, the rules use the result: y * (1 - y) is exactly 0 once a gate saturates.
TABLE: dict[str, Operation] = {
    "add": Operation(np.add, lambda d, y, a, b: (d, d)),
    "subtract": Operation(np.subtract, lambda d, y, a, b: (d, -d)),
    "multiply": Operation(np.multiply, lambda d, y, a, b: (d * b, d * a)),
    "divide": Operation(np.divide, lambda d, y, a, b: (d / b, -(d / b) * y), 5),
    "negative": Operation(np.negative, lambda d, y, x: (-d,)),
    "absolute": Operation(np.abs, lambda d, y, x: (d * ((x > 0) - (x < 0)),)),
    "sqrt": Operation(np.sqrt, lambda d, y, x: (d * 0.5 / y,), 5),
    "exp": Operation(np.exp, lambda d, y, x: (d * y,), _DEAR),
    "expm1": Operation(np.expm1, lambda d, y, x: (d * x.apply("exp"),), _DEAR),
    "log": Operation(np.log, lambda d, y, x: (d / x,), _DEAR),
    "log1p": Operation(np.log1p, lambda d, y, x: (d / (x + 1),), _DEAR),
    "tanh": Operation(np.tanh, lambda d, y, x: (d * (1 - y * y),), _DEAR),
    "logistic": Operation(_logistic, lambda d, y, x: (d * y * (1 - y),), _DEAR),
    "sin": Operation(np.sin, lambda d, y, x: (d * x.apply("cos"),), 2 * _DEAR),
    "cos": Operation(np.cos, lambda d, y, x: (-d * x.apply("sin"),), 2 * _DEAR),
    "erf": Operation(
        np.vectorize(math.erf, "d"), lambda d, y, x: (d * (2 / math.sqrt(math.pi)) * (-x * x).apply("exp"),), 2 * _DEAR
    ),
    "softplus": Operation(lambda x: np.logaddexp(0, x), lambda d, y, x: (d * x.apply("logistic"),), 2 * _DEAR),
    "logaddexp": Operation(np.logaddexp, _logaddexp, 2 * _DEAR),
    "power": Operation(
        np.power, lambda d, y, x: (d * y.node.attr * x.apply("power", attr=y.node.attr - 1),), 2 * _DEAR
    ),
    "trunc": Operation(np.trunc, None),
    "minimum": Operation(np.minimum, lambda d, y, a, b: _larger(d, b, a), 2),
    "maximum": Operation(np.maximum, lambda d, y, a, b: _larger(d, a, b), 2),
    "less": Operation(lambda a, b: 1.0 * (a < b), None),
    "less_equal": Operation(lambda a, b: 1.0 * (a <= b), None),
    "equal": Operation(lambda a, b: 1.0 * (a == b), None),
    "not_equal": Operation(lambda a, b: 1.0 * (a != b), None),
    "where": Operation(np.where, lambda d, y, c, a, b: (None, c.where(d, 0), c.where(0, d))),
    "clip": Operation(np.clip, _clip, 2),
    "round": Operation(_rounded, lambda d, y, x: (d,), 3),  # to the data type that its attr names
    "surrogate": Operation(lambda value, _: value, lambda d, y, value, other: (None, d), 0),
}
