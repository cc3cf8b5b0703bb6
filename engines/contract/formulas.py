"""Formulas of T and N. A call is laid out once, with these for its sizes, and the entry works them out natively.

Where T and N are known, the same code runs on plain numbers. Registers are doubles, which hold any size exactly.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

Size = Any  # an int, a float or a Formula; a truth value is 0 or 1

ADD, SUBTRACT, MULTIPLY, DIVIDE, DIVIDE_DOWN, LEAST, MOST, LESS, CHOOSE = range(9)
_MEANINGS: tuple[Callable[..., Any], ...] = (
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    lambda a, b: int(a / b),  # of numbers that are not negative
    *(min, max, operator.lt),
    lambda condition, a, b: a if condition else b,
)


def _operator(op: int, swapped: bool = False) -> Callable[[Formula, Size], Size]:
    return lambda self, other: _formula(op, other, self) if swapped else _formula(op, self, other)


class Formula:
    __slots__ = ("args", "op", "sheet")

    def __init__(self, sheet: Sheet, op: int | None = None, args: tuple[Size, ...] = ()) -> None:
        self.sheet, self.op, self.args = sheet, op, args

    __add__ = __radd__ = _operator(ADD)
    __mul__ = __rmul__ = __and__ = __rand__ = _operator(MULTIPLY)
    __or__ = __ror__ = _operator(MOST)
    __sub__, __rsub__ = _operator(SUBTRACT), _operator(SUBTRACT, swapped=True)
    __truediv__, __rtruediv__ = _operator(DIVIDE), _operator(DIVIDE, swapped=True)
    __floordiv__, __rfloordiv__ = _operator(DIVIDE_DOWN), _operator(DIVIDE_DOWN, swapped=True)
    __lt__, __gt__ = _operator(LESS), _operator(LESS, swapped=True)

    def __le__(self, other: Size) -> Size:
        return 1 - (self > other)

    def __ge__(self, other: Size) -> Size:
        return 1 - (self < other)

    def __bool__(self) -> bool:
        raise TypeError("a size that is known only at run time cannot decide a branch: use choose()")


def _formula(op: int, *args: Size) -> Size:
    formulas = [arg for arg in args if type(arg) is Formula]
    if not formulas:
        return _MEANINGS[op](*args)
    first, second = args[:2]
    if op == MULTIPLY and second == 0:
        return 0
    if (op in (ADD, SUBTRACT) and second == 0) or (op in (MULTIPLY, DIVIDE) and second == 1):
        return first
    known = formulas[0].sheet.known
    return (
        known[op, args] if (op, args) in known else known.setdefault((op, args), Formula(formulas[0].sheet, op, args))
    )


def least(*sizes: Size) -> Size:
    return functools.reduce(functools.partial(_formula, LEAST), sizes)


def most(*sizes: Size) -> Size:
    return functools.reduce(functools.partial(_formula, MOST), sizes)


def choose(condition: Size, then: Size, otherwise: Size) -> Size:
    """Both are worked out, so neither may divide by 0."""
    if type(condition) is not Formula:
        return then if condition else otherwise
    return then if then == otherwise else _formula(CHOOSE, condition, then, otherwise)


def equal(first: Size, second: Size) -> Size:
    return True if first == second else (first <= second) & (first >= second)


def whole(size: Size) -> Size:
    return _formula(DIVIDE_DOWN, size, 1)


def is_never(size: Size) -> bool:
    """Whether it is known to be 0."""
    return type(size) is not Formula and not size


class Sheet:
    def __init__(self) -> None:
        self.steps, self.batch = Formula(self), Formula(self)
        self.known: dict[tuple[int, tuple[Size, ...]], Formula] = {}  # in the order of their making


class Code:
    """What it takes to work some sizes out. The registers are T, N, the constants, and the instructions' results."""

    def __init__(self, sheet: Sheet, wanted: Iterable[Size]) -> None:
        needed = set(wanted)
        for formula in reversed(sheet.known.values()):
            needed.update(formula.args if formula in needed else ())
        self.constants = sorted(size for size in needed if type(size) is not Formula)
        formulas = [formula for formula in sheet.known.values() if formula in needed]
        self.registers = {size: n for n, size in enumerate([sheet.steps, sheet.batch, *self.constants, *formulas])}
        self.instructions = [(formula.op or 0, *[self.registers[arg] for arg in formula.args]) for formula in formulas]

    def value(self, size: Size, steps: int, batch: int) -> int:
        """As the entry would work it out."""
        registers: list[float] = [float(number) for number in (steps, batch, *self.constants)]
        for op, *args in self.instructions:
            registers.append(float(_MEANINGS[op](*[registers[arg] for arg in args])))
        return int(registers[self.registers[size]])
