"""Formulas of T and N: symbolic sizes. A call is laid out once with these, and the native entry evaluates them.

Where T and N are known, the same planning code runs on plain numbers. A formula cannot decide a branch of Python, so
``bool`` and ``==`` refuse it. Write ``choose`` for ``if``, ``equal`` for ``==``, and ``&`` and ``|`` for ``and`` and
``or``. Registers are doubles, which hold any size exactly.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

ADD, SUBTRACT, MULTIPLY, DIVIDE, DIVIDE_DOWN, LEAST, MOST, LESS, CHOOSE = range(9)
_MEANINGS: dict[int, Callable[..., float]] = {
    ADD: operator.add,
    SUBTRACT: operator.sub,
    MULTIPLY: operator.mul,
    DIVIDE: operator.truediv,
    DIVIDE_DOWN: lambda a, b: int(a / b),  # of numbers that are not negative
    LEAST: min,
    MOST: max,
    LESS: operator.lt,
    CHOOSE: lambda condition, a, b: a if condition else b,
}
_ON_ARRAYS: dict[int, Callable[..., ArrayLike]] = {
    **_MEANINGS,
    DIVIDE_DOWN: lambda a, b: np.trunc(a / b),
    LEAST: np.minimum,
    MOST: np.maximum,
    LESS: lambda a, b: 1.0 * (a < b),
    CHOOSE: np.where,
}
_IN_PYTHON = {
    **{op: f"{{}} {sign} {{}}" for op, sign in zip((ADD, SUBTRACT, MULTIPLY, DIVIDE, LESS), "+-*/<")},
    DIVIDE_DOWN: "int({} / {})",
    LEAST: "{0} if {0} < {1} else {1}",
    MOST: "{1} if {0} < {1} else {0}",
    CHOOSE: "{1} if {0} else {2}",
}


def _operator(op: int, swapped: bool = False) -> Callable[[Formula, Real], Size]:
    return lambda self, other: cast("Size", _formula(op, other, self) if swapped else _formula(op, self, other))


class Formula:
    """T, N, or one operation on formulas and numbers. Its table makes each only once, so ``is`` compares them."""

    __slots__ = ("args", "op", "table")

    def __init__(self, table: FormulaTable, op: int | None = None, args: tuple[Real, ...] = ()) -> None:
        self.table = table
        self.op = op
        self.args = args

    __add__ = __radd__ = _operator(ADD)
    __mul__ = __rmul__ = __and__ = __rand__ = _operator(MULTIPLY)
    __or__ = __ror__ = _operator(MOST)
    __sub__, __rsub__ = _operator(SUBTRACT), _operator(SUBTRACT, swapped=True)
    __truediv__, __rtruediv__ = _operator(DIVIDE), _operator(DIVIDE, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(DIVIDE_DOWN), _operator(DIVIDE_DOWN, swapped=True)
    __lt__, __gt__ = _operator(LESS), _operator(LESS, swapped=True)
    __hash__ = object.__hash__

    def __le__(self, other: Real) -> Size:
        return 1 - (self > other)

    def __ge__(self, other: Real) -> Size:
        return 1 - (self < other)

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a size that is known only at run time cannot be compared by ==: use equal() or is_same()")

    def __bool__(self) -> NoReturn:
        raise TypeError("a size that is known only at run time cannot decide a branch: use choose()")


Size: TypeAlias = int | Formula  # a whole number; a truth value is 0 or 1
Real: TypeAlias = float | Formula  # a number that may have a fraction, such as an estimate of time
Whole = TypeVar("Whole", int, Size)  # for functions that return a number if they are given numbers
Number = TypeVar("Number", int, Size, Real)


def is_same(first: Real, second: Real) -> bool:
    """True if two sizes are known to be equal whatever T and N are. In doubt, False."""
    if type(first) is Formula or type(second) is Formula:
        return first is second
    return first == second


def _formula(op: int, *args: Real) -> Real:
    """The result of an operation: a number if it is known, and otherwise the table's one formula for it."""
    formulas = [arg for arg in args if type(arg) is Formula]
    if not formulas:
        return _MEANINGS[op](*args)
    first, second = args[:2]
    if op == MULTIPLY and is_same(second, 0):
        return 0
    if (op in (ADD, SUBTRACT) and is_same(second, 0)) or (op in (MULTIPLY, DIVIDE) and is_same(second, 1)):
        return first
    table = formulas[0].table
    if (op, args) not in table.known:
        table.known[op, args] = Formula(table, op, args)
    return table.known[op, args]


def _fold(op: int, sizes: Iterable[Number]) -> Number:
    return functools.reduce(cast("Callable[..., Number]", functools.partial(_formula, op)), sizes)


def least(*sizes: Number) -> Number:
    return _fold(LEAST, sizes)


def most(*sizes: Number) -> Number:
    return _fold(MOST, sizes)


_Chosen = TypeVar("_Chosen", Size, Real)


def choose(condition: Size, then: _Chosen, otherwise: _Chosen) -> _Chosen:
    """``then if condition else otherwise``. Both are evaluated, so neither may divide by 0."""
    if type(condition) is not Formula:
        return then if condition else otherwise
    if is_same(then, otherwise):
        return then
    return cast("_Chosen", _formula(CHOOSE, condition, then, otherwise))  # type: ignore[redundant-cast]


def equal(first: Size, second: Size) -> Size:
    """The truth value of ``first == second``, which may be a formula."""
    return True if is_same(first, second) else (first <= second) & (first >= second)


def whole(number: Real) -> Size:
    """The whole part of a number that is not negative."""
    return cast("Size", _formula(DIVIDE_DOWN, number, 1))


def divide_up(count: Whole, divisor: Whole) -> Whole:
    return count if is_same(divisor, 1) else (count + (divisor - 1)) // divisor


def product(sizes: Iterable[Whole]) -> Whole:
    result: Whole = 1
    for size in sizes:
        result = result * size
    return result


class FormulaTable:
    """The variables T and N of one call, and every formula that has been made of them."""

    def __init__(self) -> None:
        self.steps = Formula(self)
        self.batch = Formula(self)
        self.known: dict[tuple[int, tuple[Real, ...]], Formula] = {}  # each comes after its arguments


class Code:
    """The instructions that evaluate some sizes. The registers are T, N, the constants, and then the results."""

    def __init__(self, table: FormulaTable, wanted: Iterable[Size]) -> None:
        needed: set[Real] = set(wanted)
        for formula in reversed(table.known.values()):
            if formula in needed:
                needed.update(formula.args)
        self.constants = sorted(size for size in needed if not isinstance(size, Formula))
        formulas = [formula for formula in table.known.values() if formula in needed]
        contents: list[Real] = [table.steps, table.batch, *self.constants, *formulas]
        self.registers = {size: register for register, size in enumerate(contents)}
        self.instructions = [(formula.op or 0, *[self.registers[arg] for arg in formula.args]) for formula in formulas]

    def function(self, size: Size) -> Callable[[int, int], int]:
        """One of the wanted sizes as a function of Python's, which is quick for a single T and N."""
        lines = [f"r{register} = {value!r}" for register, value in enumerate(self.constants, 2)]
        for register, (op, *args) in enumerate(self.instructions, 2 + len(self.constants)):
            lines.append(f"r{register} = " + _IN_PYTHON[op].format(*[f"r{arg}" for arg in args]))
        scope: dict[str, Callable[[int, int], int]] = {}
        exec("\n    ".join(["def size(r0, r1):", *lines, f"return r{self.registers[size]}"]), scope)
        return scope["size"]

    def values(self, size: Size, steps: NDArray[np.float64], batch: NDArray[np.float64]) -> NDArray[np.float64]:
        """The values of one of the wanted sizes for arrays of T and N, exactly as the native entry evaluates them."""
        registers: dict[int, ArrayLike] = dict(enumerate((steps, batch, *map(float, self.constants))))
        last_reader = {arg: number for number, (_, *args) in enumerate(self.instructions) for arg in args}
        first_result = len(registers)
        for number, (op, *args) in enumerate(self.instructions):
            registers[first_result + number] = _ON_ARRAYS[op](*[registers[arg] for arg in args])
            for arg in set(args):
                if last_reader[arg] == number and arg != self.registers[size]:
                    del registers[arg]
        return np.broadcast_to(registers[self.registers[size]], np.broadcast_shapes(steps.shape, batch.shape))
