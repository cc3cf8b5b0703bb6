"""Where a step's result would depend on how NumPy lays its arrays out.

A reshape that merges axes gives a view if they lie in order, and otherwise a copy. After a transposition, that order is
NumPy's own choice for each new array. It only matters to a step that changes one side of such a reshape in place, and
then reads the other. That step is refused.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rnnl.cells.tracing.arrays import Traced

T = TypeVar("T")

DOUBT = (
    "using an array after a change in place through a reshape of it, where NumPy may have made a view or a copy,",
    "reshape a .copy(), or make a new array",
)


@dataclass(eq=False)
class Merge:
    """A reshape that merged axes."""

    of_turned: bool
    written: set[bool] = field(default_factory=set)  # which sides were changed in place: True for its result


def merges_axes(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a reshape between these dims drops a border between two axes."""
    return not {1, *itertools.accumulate(new, operator.mul)}.issuperset(itertools.accumulate(old, operator.mul))


def following(result: T, operands: Iterable[Any], turns: bool = False) -> T:
    """The result of a function that the step called, marked as turned if it ``turns``, or if an operand is."""
    operands = [each for it in operands for each in (it if isinstance(it, list | tuple) else [it])]
    if turns or any(isinstance(operand, Traced) and operand.is_turned for operand in operands):
        for array in result if isinstance(result, list | tuple) else [result]:
            if isinstance(array, Traced):
                array.is_turned = True
    return result
