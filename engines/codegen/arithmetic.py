"""The element-wise operations of a cell's graph, lowered once for both back ends. All values are f32."""

import operator
from collections.abc import Callable
from typing import Protocol

from rnnl.cells.operations import Op, unhandled
from rnnl.engines.codegen import elementary
from rnnl.engines.codegen.values import Value


class Math(Protocol):
    """What a back end does in its own way."""

    def exp(self, x: Value) -> Value: ...
    def logistic(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def round_to(self, x: Value, data_type: str) -> Value:
        """The nearest bf16 or f16 value, ties to even; for u8 or s8 the nearest whole number, given one in range."""


def _truth(relation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: relation(a, b).select(a.like(1), 0)


# Through these, a * b followed by + becomes one multiply-add. All others take ``unfused`` values.
_FUSING: dict[Op, Callable[..., Value]] = {
    Op.add: operator.add,
    Op.subtract: operator.sub,
    Op.multiply: operator.mul,
    Op.negative: operator.neg,
}
_FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.divide: operator.truediv,
    Op.absolute: elementary.absolute,
    Op.sqrt: lambda x: x.function.intrinsic("sqrt", x),
    Op.expm1: elementary.expm1,
    Op.log: elementary.log,
    Op.log1p: elementary.log1p,
    Op.sin: elementary.sin,
    Op.cos: elementary.cos,
    Op.erf: elementary.erf,
    Op.softplus: elementary.softplus,
    Op.logaddexp: elementary.logaddexp,
    Op.power: elementary.power,
    Op.trunc: elementary.trunc,
    Op.minimum: elementary.minimum,
    Op.maximum: elementary.maximum,
    Op.less: _truth(Value.__lt__),
    Op.less_equal: _truth(Value.__le__),
    Op.equal: _truth(Value.equals),
    Op.not_equal: _truth(Value.differs),
    Op.where: lambda condition, a, b: condition.differs(0).select(a, b),
    Op.clip: Value.clamp,
}
# Each back end has its own way to these.
_NATIVE: dict[Op, Callable[..., Value]] = {
    Op.exp: lambda math, x: math.exp(x),
    Op.logistic: lambda math, x: math.logistic(x),
    Op.tanh: lambda math, x: math.tanh(x),
    Op.round: lambda math, x, data_type: math.round_to(x, data_type),
}


def apply(math: Math, op: Op, attr: object, *values: Value) -> Value:
    """The result of an element-wise operation. ``attr`` is an exponent, the type to round to, or None."""
    if op in _FUSING:
        return _FUSING[op](*values)
    arguments: list[object] = [value.unfused() for value in values]
    if attr is not None:
        arguments.append(attr)
    if op in _NATIVE:
        return _NATIVE[op](math, *arguments).unfused()
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](*arguments).unfused()
    unhandled(op, "the code generator")
