"""What a new graph calls around a primitive, to give its results the shapes and layouts that the old graph's had."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.frontends.torch.compiling.examples import hint_of, kind_of, order_of
from rnnl.frontends.torch.compiling.reading import Operation, Value
from rnnl.frontends.torch.compiling.slices import Timeline, shape_of

Results = tuple[Sequence[Tensor], Sequence[Tensor]]  # the outputs, and the final states
Order = Sequence[int] | None  # as order_of gives it

_JOINS = {torch.stack: True, torch.cat: False, torch.concat: False, torch.concatenate: False}  # whether each stacks


def join_of(operation: Operation) -> tuple[Sequence[Value], int, bool] | None:
    """The values, the axis, and whether they are stacked, if this joins tensors of one kind into a contiguous one."""
    if operation.node.target not in _JOINS:
        return None
    args, keywords = operation.arguments(operation.leaves)
    given = dict(zip(("tensors", "dim"), args)) | keywords
    values, dim = given.pop("tensors"), given.pop("dim", given.pop("axis", 0))
    result = Value(operation.node).example
    if given or type(dim) is not int or not isinstance(values, list | tuple) or order_of(result):
        return None
    is_alike = len({kind_of(value.example) for value in values}) == 1 and result.dtype == values[0].example.dtype
    return (values, dim % result.dim(), _JOINS[operation.node.target]) if is_alike else None


def fills(timeline: Timeline, value: Tensor) -> bool:
    """Whether a value has the shape of one step's slice, so that assigning it broadcasts nothing."""
    ours, theirs = shape_of(timeline), map(hint_of, value.shape)
    return [size for size in ours if size != 1] == [size for size in theirs if size != 1]


def output(results: Results, number: int) -> Tensor:
    return results[0][number]


def final_state(results: Results, number: int, order: Order) -> Tensor:
    state = results[1][number]
    return _copied(state, order) if order or state._is_view() else state


def write_back(state: Tensor, results: Results, number: int) -> None:
    state.copy_(results[1][number])


def last_step(steps: Tensor, order: Order) -> Tensor:
    return _copied(steps[-1], order)


def steps_apart(steps: Tensor, order: Order) -> list[Tensor]:
    return [_copied(step, order) for step in steps.unbind()]


def _copied(tensor: Tensor, order: Order) -> Tensor:
    """It is no view, as the program may change it in place, or call ``detach_``."""
    if order is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def giver_of(numbers: Sequence[float]) -> Callable[[], Tensor]:
    """A function for a graph to call, which gives a tensor that is made only once."""
    tensor = torch.tensor(numbers, dtype=torch.float32, device="cpu")

    def numbers_of_the_steps() -> Tensor:
        return tensor

    return numbers_of_the_steps


def joined(pieces: Sequence[tuple[Tensor, Any]], dim: int, stacks: bool, may_share: bool) -> Tensor:
    """A stack or a concatenation. Each piece is one value, or many with the steps first and a range of those."""
    if all(steps is None for _, steps in pieces):
        return (torch.stack if stacks else torch.cat)([tensor for tensor, _ in pieces], dim)
    parts = [(tensor[None] if steps is None else _some_steps(tensor, range(*steps))) for tensor, steps in pieces]
    parts = [part.movedim(0, dim) if dim else part for part in parts]
    whole = parts[0] if len(parts) == 1 and may_share else torch.cat(parts, dim)
    if whole.requires_grad and not torch.is_grad_enabled():
        whole = whole.detach()
    whole = whole.contiguous() if stacks else whole.contiguous().flatten(dim, dim + 1)
    return torch.ops.aten._unsafe_view(whole, whole.shape) if whole._is_view() else whole  # which counts as no view


def _some_steps(tensor: Tensor, steps: range) -> Tensor:
    if len(steps) < len(tensor):
        tensor = tensor.narrow(0, min(steps[0], steps[-1]), len(steps))
    return tensor if steps.step > 0 else tensor.flip(0)
