"""Keeps integers exact. The kernels compute in f32, which holds whole numbers up to 2**24 and never wraps around.

Each integer result that might leave its range gets a test in the graph. The tests share one more output of the step,
``CHECKS``, which is zero where all hold, and otherwise the number of one that failed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import Error, InvalidArguments, Unimplemented
from rnnl.cells.graph import Term
from rnnl.cells.operations import Op

CHECKS = "dst_layer.<range checks>"
LARGEST = 2**24
POSITIONS = "captured.<positions>"  # how the names of the tensors begin that hold 0, 1, 2 and so on

Interval = tuple[float, float]

_ANY: Interval = (-math.inf, math.inf)
_COMPARISONS = (Op.less, Op.less_equal, Op.equal, Op.not_equal)
_ARITHMETIC = (Op.add, Op.subtract, Op.multiply, Op.negative, Op.absolute, Op.trunc, Op.sum, Op.fold)
# Each unit of their results is a unit of an argument.
_CHOICES = (Op.maximum, Op.minimum, Op.clip, Op.concatenate, Op.slice, Op.broadcast, Op.max, Op.view, Op.fold_max)


class Failure(NamedTuple):
    """What to raise if a test fails."""

    error: type[Error]
    place: str
    cause: str


class RangeCheck(NamedTuple):
    failed: Term  # nonzero where a value is out of range
    failure: Failure


def range_check(value: Term, dtype: np.dtype[Any], may_round: bool, place: str) -> RangeCheck | None:
    """The test that ``value`` is what arithmetic in ``dtype`` gives. None if that is certain.

    ``may_round`` is for sums and products: once one of those has reached 2**24, it may have been rounded to that.
    """
    limits = np.iinfo(dtype)
    start, stop = limits.min, limits.max + 1  # f32 holds both, as they are powers of two
    if may_round:
        start, stop = max(start, 1 - LARGEST), min(stop, LARGEST)
    cause = (
        f"an integer of type {dtype} left the range from {start} to {stop - 1}, in which rnnl computes it "
        "exactly; use a wider type, keep it smaller, or make it a float"
    )
    return _check(value, start, stop, Failure(Unimplemented, place, cause))


def index_check(index: Term, start: int, stop: int, place: str) -> RangeCheck | None:
    """The test that an index is from ``start`` on and below ``stop``. None if that is certain."""
    cause = f"an index is out of bounds for an axis of length {stop}; it must be from {start} to {stop - 1}"
    return _check(index, start, stop, Failure(InvalidArguments, place, cause))


def _check(value: Term, start: int, stop: int, failure: Failure) -> RangeCheck | None:
    low, high = _interval(value, {})
    if start <= low and high < stop:
        return None
    return RangeCheck(1 - value.like(start).apply(Op.less_equal, value) * (value < stop), failure)


def failures(checks: Sequence[RangeCheck]) -> Term:
    """The value of ``CHECKS``. Of several tests that fail it names the first, as the others may only follow from it."""
    numbers = [check.failed.reduced(Op.max) * (len(checks) - position) for position, check in enumerate(checks)]
    return functools.reduce(lambda a, b: a.apply(Op.maximum, b), numbers).with_gradient_of(0)


def failure_of(possible: Sequence[Failure], largest: float) -> Error:
    """The error that the largest element of ``CHECKS`` stands for, which is not 0."""
    error, place, cause = possible[max(len(possible) - int(largest), 0)]
    return error(f"{place}: {cause}")


def check_given(name: str, dtype: object, smallest: int, largest: int) -> None:
    """Refuses an argument whose integers f32 would round."""
    if max(-smallest, largest) > LARGEST:
        worst = smallest if -smallest > largest else largest
        spoken = name.replace("src_layer", "x").replace("src_iter", "state")
        raise Unimplemented(
            f"{spoken}: the integer {worst} of type {dtype} is past ±2**24, up to which rnnl computes exactly; "
            "subtract an offset or renumber it first, or make it a float if it may be rounded"
        )


def _interval(term: Term, known: dict[int, Interval]) -> Interval:
    """Bounds of a value that hold for any input. A value that may be NaN is unbounded."""
    if term.number not in known:
        known[term.number] = _bounds(term, known)
    return known[term.number]


def _bounds(term: Term, known: dict[int, Interval]) -> Interval:
    op = term.node.op
    if op in (Op.literal, Op.number):
        number = term.node.real
        return _ANY if math.isnan(number) else (number, number)
    if op in _COMPARISONS:
        return 0, 1
    if op is Op.vector and term.node.window.tensor.startswith(POSITIONS):
        return 0, term.node.window.origin[0] + (term.width - 1) * term.node.window.steps[0][0]
    if op is Op.surrogate:
        return _interval(term.args[0], known)
    if op not in (*_CHOICES, *_ARITHMETIC, Op.where, Op.shift):
        return _ANY
    parts = [_interval(arg, known) for arg in (term.args[1:] if op is Op.where else term.args)]
    if not all(math.isfinite(bound) for part in parts for bound in part):
        return _ANY
    (low, high), (other_low, other_high) = parts[0], parts[-1]
    match op:
        case Op.add:
            corners = [low + other_low, high + other_high]
        case Op.subtract:
            corners = [low - other_high, high - other_low]
        case Op.multiply:
            corners = [a * b for a in (low, high) for b in (other_low, other_high)]
        case Op.negative:
            corners = [-low, -high]
        case Op.absolute:
            corners = [0, abs(low), abs(high)]
        case Op.trunc:
            corners = [math.trunc(low), math.trunc(high)]
        case Op.shift:
            corners = [0, low, high]
        case Op.sum:
            corners = [low * term.args[0].width, high * term.args[0].width]
        case Op.fold:  # a place may get no unit
            corners = [0, low * term.args[0].width, high * term.args[0].width]
        case _:
            corners = [bound for part in parts for bound in part]
    return min(corners), max(corners)
