"""The element-wise operations of a cell's graph, lowered once for both back ends. All values are f32."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

from rnnl.engines.codegen import elementary
from rnnl.engines.codegen.values import Value


class Math(Protocol):
    """What a back end does in its own way."""

    def logistic(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def round_to(self, x: Value, data_type: str) -> Value:
        """The nearest bf16 or f16 value, ties to even; for u8 or s8 the nearest whole number, given one in range."""


def _truth(relation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: relation(a, b).select(a.like(1), 0)


# A product stays open through these, so that the sum which takes it becomes a multiply-add.
_FUSING: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "divide": operator.truediv,
    "absolute": elementary.absolute,
    "sqrt": lambda x: x.function.intrinsic("sqrt", x),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "erf": elementary.erf,
    "softplus": elementary.softplus,
    "logaddexp": elementary.logaddexp,
    "power": elementary.power,
    "trunc": elementary.trunc,
    "minimum": elementary.minimum,
    "maximum": elementary.maximum,
    "less": _truth(Value.__lt__),
    "less_equal": _truth(Value.__le__),
    "equal": _truth(Value.equals),
    "not_equal": _truth(Value.differs),
    "where": lambda condition, a, b: condition.differs(0).select(a, b),
    "clip": Value.clamp,
}
_NATIVE = {"logistic": "logistic", "tanh": "tanh", "round": "round_to"}


def apply(math: Math, op: str, attr: Any, *values: Value) -> Value:
    """``attr`` is the exponent of ``power``, the type of ``round``, and otherwise None."""
    if op in _FUSING:
        return _FUSING[op](*values)
    function = getattr(math, _NATIVE[op]) if op in _NATIVE else _FUNCTIONS[op]
    result: Value = function(*(value.rounded() for value in values), *([] if attr is None else [attr]))
    return result.rounded()
