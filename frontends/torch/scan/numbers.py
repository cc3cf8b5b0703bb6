"""Makes run-time values of a step's Python numbers, so that one that keeps changing compiles nothing more.

PyTorch hands a number on to its operators in many ways. So the record is traced twice, with two sets of marks in place
of the numbers. Where one trace has a number's first mark and the other its second, the operator takes that number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rnnl.frontends.torch.scan.steps import Constant, Step, TensorSpec, ValueRef
from rnnl.frontends.torch.support.internals import tree_flatten, tree_unflatten


def with_variables(
    trace: Callable[[Sequence[Any]], Step], numbers: Sequence[Any], varying: Sequence[int]
) -> Step | None:
    """The step with the numbers at the positions ``varying`` as its last weights.

    None if the operators depend on those in any other way.
    """
    first_numbers, second_numbers = list(numbers), list(numbers)
    for count, position in enumerate(varying):
        # They rise, as bounds must, and bf16 holds them.
        is_whole = isinstance(numbers[position], int)
        first_numbers[position] = 3 + count if is_whole else (64 + count) / 256
        second_numbers[position] = 40 + count if is_whole else (65 + count) / 512
    first, second = trace(first_numbers), trace(second_numbers)
    if len(first.calls) != len(second.calls) or first.results != second.results or first.draws != second.draws:
        return None

    weights = list(first.weights)
    variables = {}
    for position in varying:
        dtype = torch.int64 if isinstance(numbers[position], int) else torch.float32
        weights.append(TensorSpec(f"weights.{len(weights)}", (), dtype))
        variables[first_numbers[position], second_numbers[position]] = ValueRef(weights[-1].name)
    calls = []
    for call, other in zip(first.calls, second.calls):
        ours, form = tree_flatten((call.args, call.keywords))
        theirs, other_form = tree_flatten((other.args, other.keywords))
        if (call.name, form) != (other.name, other_form):
            return None
        for index, (leaf, other_leaf) in enumerate(zip(ours, theirs)):
            if repr(leaf) != repr(other_leaf):  # as text, in which NaN equals itself
                variable = variables.get((_number(leaf), _number(other_leaf)))
                if variable is None:
                    return None
                ours[index] = replace(variable, is_number=not isinstance(leaf, Constant))
        args, keywords = tree_unflatten(ours, form)
        calls.append(call._replace(args=args, keywords=keywords))
    return replace(
        first, calls=calls, weights=weights, numbers=tuple(str(variable.key) for variable in variables.values())
    )


def _number(leaf: Any) -> Any:
    return leaf.array().item() if isinstance(leaf, Constant) and not leaf.shape else leaf
