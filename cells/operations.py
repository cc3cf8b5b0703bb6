"""Op: every kind of node of a graph, and of instruction of a kernel, in one table with its traits.

docs/contributing.md has the steps to add one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple, NoReturn, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Expression(Protocol):
    """A value in a rule: a ``graph.Term``, with ``+ - * / < >``, ``apply`` and ``where``. Named rules need these."""

    def apply(self, op: Op, *others: Self | float) -> Self: ...
    def where(self, then: Self | float, otherwise: Self | float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __lt__(self, other: Self | float) -> Self: ...
    def __gt__(self, other: Self | float) -> Self: ...


# The values of a result, from those of the arguments. An attr comes last.
Meaning = Callable[..., ArrayLike]
# The gradients of the arguments, from the gradient d of the result y, y, the arguments and any attr. None is zero.
Rule = Callable[..., Sequence[Expression | None]]


class Family(Enum):
    """What a pass must know of a node to place it."""

    leaf = auto()  # given anew for each row and step
    constant = auto()  # the same in every row and step
    elementwise = auto()  # unit i of the result needs only unit i of the arguments
    crossing = auto()  # a unit reads another unit of the argument
    reduction = auto()  # many units of the argument make one
    lookup = auto()  # like elementwise, but an argument is a broadcast index into a table of weights
    product = auto()  # with a matrix of weights
    layout = auto()  # only regroups units, and is gone once a graph is in pieces
    load = auto()
    store = auto()


class Integers(Enum):
    """What an operation makes of integers, which the kernels hold in f32."""

    floats = auto()
    exact = auto()  # integers that are in range if the arguments are
    may_wrap = auto()  # integers that may leave the range of their type
    may_round = auto()  # integers that may do so, and may also pass 2**24, where f32 rounds them


class Traits(NamedTuple):
    family: Family
    arity: int = 0  # this, ``meaning`` and ``rule`` are those of an element-wise operation
    meaning: Meaning | None = None
    rule: Rule | None = None  # None: no gradient passes
    cost: int = 1  # its time in multiply-adds. It guides the division among threads, and where a long kernel is cut
    size: int | None = None  # the instructions that it compiles to, if those are not its cost
    taped: bool = False  # training keeps its value, and does not compute it again
    routes: bool = False  # its rule only passes a gradient on, so a zero stays zero whatever the values are
    integers: Integers = Integers.floats


_DEAR = 15  # the cost of an exponential


def _row(
    arity: int,
    meaning: Meaning,
    rule: Rule | None,
    cost: int = 1,
    *,
    size: int | None = None,
    taped: bool = False,
    routes: bool = False,
    integers: Integers = Integers.floats,
) -> Traits:
    """The traits of an element-wise operation. A row must give its rule, even if that is None."""
    return Traits(Family.elementwise, arity, meaning, rule, cost, size, taped, routes, integers)


def _rounded(x: NDArray[np.floating], data_type: str) -> ArrayLike:
    if data_type in ("u8", "s8"):
        return x.round()
    import ml_dtypes

    return x.astype(np.float16 if data_type == "f16" else ml_dtypes.bfloat16).astype(x.dtype)


def _maximum_rule(d: Expression, y: Expression, a: Expression, b: Expression) -> Sequence[Expression]:
    """A tie divides the gradient."""
    shared = a.apply(Op.equal, b).where(d * 0.5, d)
    return (a < b).where(0, shared), (a > b).where(0, shared)


def _clip_rule(d: Expression, y: Expression, x: Expression, low: Expression, high: Expression) -> Sequence[Expression]:
    raised = (x < low).where(low, x)
    inside = (raised > high).where(0, d)
    return (x < low).where(0, inside), (x < low).where(inside, 0), (raised > high).where(d, 0)


_EXACT, _MAY_WRAP, _MAY_ROUND = Integers.exact, Integers.may_wrap, Integers.may_round


class Op(StrEnum):
    """Each member equals its name, and prints as that string does. The comments say what a node's ``attr`` is."""

    # fmt: off
    input = "input", Traits(Family.leaf)  # the tensor, and the first of its channels
    state = "state", Traits(Family.leaf, taped=True)  # its position in Graph.states. The value is that before the step
    taped = "taped", Traits(Family.leaf)  # in a derivative, a forward value: its position in Graph.taped
    previous = "previous", Traits(Family.leaf)  # in a derivative, a state that was the last step's output: its tensor

    literal = "literal", Traits(Family.constant)  # float.hex of the number
    number = "number", Traits(Family.constant)  # a name and a value, which kernels read at run time
    vector = "vector", Traits(Family.constant)  # a Window of one axis

    broadcast = "broadcast", Traits(Family.crossing)  # of an argument of width 1
    shift = "shift", Traits(Family.crossing, size=5, taped=True)  # d: unit i is the argument's unit i + d, or else 0
    sum = "sum", Traits(Family.reduction, taped=True)
    max = "max", Traits(Family.reduction, taped=True)

    # These give values axes. Each has a Pattern, with a place for each unit of the view, or of what is folded.
    view = "view", Traits(Family.crossing)  # each unit is the argument's unit at its place
    fold = "fold", Traits(Family.reduction, taped=True)  # each unit is the sum of those that have their place there
    fold_max = "fold_max", Traits(Family.reduction, taped=True)

    take = "take", Traits(Family.lookup, size=20)  # a Window (rows, units), of which the argument picks a row
    put = "put", Traits(Family.lookup)  # its first argument, which a Total adds to the row that the second picks

    # A graph is built with these three. The passes ``pieces`` and ``products`` replace them by shifts and the next two.
    slice = "slice", Traits(Family.layout)  # the first unit
    concatenate = "concatenate", Traits(Family.layout)
    product = "product", Traits(Family.product)  # a Window (inputs, units)

    products = "products", Traits(Family.product)  # a Window (R, inputs, G, units), for R arguments and G results
    plane = "plane", Traits(Family.product, taped=True)  # which of the G results of its argument

    # Only kernels have these. See ``program.Instruction``.
    load = "load", Traits(Family.load)
    store = "store", Traits(Family.store)

    # The element-wise operations: the number of arguments, the meaning in NumPy, the rule, and the cost.
    # Where they can, the rules use the result: y * (1 - y) is exactly 0 once a gate saturates.
    add = "add", _row(2, np.add, lambda d, y, a, b: (d, d), routes=True, integers=_MAY_ROUND)
    subtract = "subtract", _row(2, np.subtract, lambda d, y, a, b: (d, -d), routes=True, integers=_MAY_ROUND)
    multiply = "multiply", _row(2, np.multiply, lambda d, y, a, b: (d * b, d * a), integers=_MAY_ROUND)
    divide = "divide", _row(2, np.divide, lambda d, y, a, b: (d / b, -(d / b) * y), 5)
    negative = "negative", _row(1, np.negative, lambda d, y, x: (-d,), routes=True, integers=_MAY_WRAP)
    absolute = "absolute", _row(1, np.abs, lambda d, y, x: (d * ((x > 0) - (x < 0)),), integers=_MAY_WRAP)
    sqrt = "sqrt", _row(1, np.sqrt, lambda d, y, x: (d * 0.5 / y,), 5)
    exp = "exp", _row(1, np.exp, lambda d, y, x: (d * y,), _DEAR)
    expm1 = "expm1", _row(1, np.expm1, lambda d, y, x: (d * x.apply(Op.exp),), _DEAR)
    log = "log", _row(1, np.log, lambda d, y, x: (d / x,), _DEAR)
    log1p = "log1p", _row(1, np.log1p, lambda d, y, x: (d / (x + 1),), _DEAR)
    tanh = "tanh", _row(1, np.tanh, lambda d, y, x: (d * (1 - y * y),), _DEAR)
    sin = "sin", _row(1, np.sin, lambda d, y, x: (d * x.apply(Op.cos),), 2 * _DEAR, size=60)
    cos = "cos", _row(1, np.cos, lambda d, y, x: (-d * x.apply(Op.sin),), 2 * _DEAR, size=60)
    logistic = "logistic", _row(
        1, lambda x: np.exp(-np.logaddexp(0, -x)), lambda d, y, x: (d * y * (1 - y),), _DEAR)
    softplus = "softplus", _row(
        1, lambda x: np.logaddexp(0, x), lambda d, y, x: (d * x.apply(Op.logistic),), 2 * _DEAR)
    erf = "erf", _row(
        1, np.vectorize(math.erf, "d"),
        lambda d, y, x: (d * (2 / math.sqrt(math.pi)) * (-x * x).apply(Op.exp),), 2 * _DEAR)
    logaddexp = "logaddexp", _row(
        2, np.logaddexp,
        lambda d, y, a, b: (d * (a - b).apply(Op.logistic), d * (b - a).apply(Op.logistic)), 2 * _DEAR)
    power = "power", _row(  # the exponent, which is not whole
        1, np.power, lambda d, y, x, exponent: (d * exponent * x.apply(Op.power, attr=exponent - 1),), 2 * _DEAR)
    trunc = "trunc", _row(1, np.trunc, None, integers=_EXACT)
    maximum = "maximum", _row(2, np.maximum, _maximum_rule, 2, routes=True, integers=_EXACT)
    minimum = "minimum", _row(
        2, np.minimum, lambda d, y, a, b: _maximum_rule(d, y, b, a), 2, routes=True, integers=_EXACT)
    clip = "clip", _row(3, np.clip, _clip_rule, 2, routes=True, integers=_EXACT)
    where = "where", _row(
        3, np.where, lambda d, y, c, a, b: (None, c.where(d, 0), c.where(0, d)), routes=True, integers=_EXACT)
    less = "less", _row(2, lambda a, b: 1.0 * (a < b), None)
    less_equal = "less_equal", _row(2, lambda a, b: 1.0 * (a <= b), None)
    not_equal = "not_equal", _row(2, lambda a, b: 1.0 * (a != b), None)
    equal = "equal", _row(  # taped, as it would not survive a difference in the last bit
        2, lambda a, b: 1.0 * (a == b), None, taped=True)
    round = "round", _row(  # the data type to round to
        1, _rounded, lambda d, y, x, data_type: (d,), 3, routes=True)
    surrogate = "surrogate", _row(  # the value of its first argument, with the gradient of its second
        2, lambda value, _: value, lambda d, y, value, other: (None, d), 0, routes=True, integers=_EXACT)
    # fmt: on

    def __new__(cls, name: str, traits: Traits) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(self, name: str, traits: Traits) -> None:
        self.traits = traits
        self.is_leaf = traits.family is Family.leaf
        self.is_constant = traits.family is Family.constant
        self.is_elementwise = traits.family is Family.elementwise
        self.is_crossing = traits.family is Family.crossing
        self.is_reduction = traits.family is Family.reduction
        self.is_unitwise = traits.family in (Family.elementwise, Family.lookup)  # a kernel computes it on the way
        self.has_pattern = name in ("view", "fold", "fold_max")
        self.reads_buffer = traits.family in (Family.load, Family.crossing)  # as an instruction
        self.writes_buffer = traits.family in (Family.store, Family.reduction)

    def compute(self, *arguments: ArrayLike | None) -> ArrayLike:
        """The result of an element-wise operation in NumPy. Any attr comes after the arguments."""
        if self.traits.meaning is None:
            unhandled(self, "NumPy")
        return self.traits.meaning(*arguments)

    __repr__ = str.__repr__


PLAIN_READERS = (Op.vector, Op.take)  # they read weights as they lie, where products may have them packed


def unhandled(op: Op, where: str) -> NoReturn:
    """Ends the cases of a pass or an engine, so that a new kind of node is never taken for another."""
    raise NotImplementedError(f"{where} has no case for the operation {op}")
