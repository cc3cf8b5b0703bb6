"""The loop, on flat lists of tensors. It branches on no value, so tracers and ``vmap`` can follow it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    """The tensors of a whole scan, or of one step, whose x then has no axis for T."""

    x: list[Tensor]
    state: list[Tensor]
    constants: list[Tensor]


PlainStep = Callable[[Operands], tuple[list[Tensor], list[Tensor]]]  # which gives the outputs and the new state


def run(
    step: PlainStep, given: Operands, validity: Mapping[str, Tensor], reverse: bool, stops: bool = False
) -> list[Tensor]:
    """The outputs, and then the final state.

    With ``stops``, the step's last output says which rows end with it, and the last result is the rows' lengths.
    """
    frames = list(zip(*[tensor.unbind() for tensor in given.x]))
    if not frames:
        return _without_steps(step, given, stops)
    first = given.x[0]
    valid, restarts = _flags(validity, len(frames), reverse)
    if stops:
        valid = first.new_ones(first.shape[:2], dtype=torch.bool)
    spare = None if valid is None else _first_valid(given, valid, restarts, reverse)
    state = new = given.state
    going = None
    rows = []
    for time in range(len(frames))[:: -1 if reverse else 1]:
        if restarts is not None:
            state = [_zeros_unless(~restarts[time], tensor) for tensor in state]
        operands = Operands(list(frames[time]), state, given.constants)
        if valid is None or spare is None:
            outputs, new = step(operands)
            state = new
        else:
            counts = valid[time] if going is None else going
            outputs, new = step(Operands(*[_chosen(counts, own, other) for own, other in zip(operands, spare)]))
            state = _chosen(counts, new, state)
            if stops:
                going = counts & ~outputs[-1]
                outputs = [*outputs[:-1], counts]
            outputs = [_zeros_unless(counts, tensor) for tensor in outputs]
        rows.append(outputs)
    stacked = [torch.stack(column) for column in zip(*(rows[::-1] if reverse else rows))]
    return _results(stacked, state, new, stops)


def _results(outputs: list[Tensor], state: list[Tensor], new: list[Tensor], stops: bool) -> list[Tensor]:
    """The state gets the types of a step's ``new`` one, also in the rows that have taken no step."""
    final = [tensor.to(like.dtype) for tensor, like in zip(state, new)]
    return [*outputs[:-1], *final, outputs[-1].sum(0)] if stops else [*outputs, *final]


def _without_steps(step: PlainStep, given: Operands, stops: bool) -> list[Tensor]:
    """The results for T = 0. Only a step can tell their shapes and types."""
    frame = [_made_up(tensor, tensor.shape[1:]) for tensor in given.x]
    state, constants = [[_made_up(tensor, tensor.shape) for tensor in part] for part in given[1:]]
    outputs, new = step(Operands(frame, state, constants))
    return _results([tensor.detach()[None][:0] for tensor in outputs], given.state, new, stops)


def _flags(validity: Mapping[str, Tensor], steps: int, reverse: bool) -> tuple[Tensor | None, Tensor | None]:
    """Two of shape (T, N), or None: whether a step is valid, and whether the state is cleared just before it runs."""
    valid = validity["mask"] != 0 if "mask" in validity else None
    restarts = validity["resets"] != 0 if "resets" in validity else None
    if "seq_lengths" in validity:
        lengths = validity["seq_lengths"].long()
        times = torch.arange(steps + 1, device=lengths.device)
        valid = times[:-1, None] < times.gather(0, lengths)  # which raises for a length that is not from 0 to T
        restarts = None if restarts is None else restarts & valid
    if restarts is not None and reverse:
        restarts = torch.cat([restarts[1:], torch.zeros_like(restarts[:1])])
    return valid, restarts


def _first_valid(given: Operands, valid: Tensor, restarts: Tensor | None, reverse: bool) -> Operands:
    """The operands of one row's first valid step, which run in the place of every step that is not valid.

    Padding may hold NaN or a bad index. Zeros would be no safer: the cell may divide by them, and a weight's gradient
    is then 0 * NaN.
    """
    in_order = valid.flip(0) if reverse else valid
    times = in_order.int().argmax(0)
    times = valid.shape[0] - 1 - times if reverse else times
    rows = torch.arange(valid.shape[1], device=valid.device)
    state = given.state
    if restarts is not None:
        cleared = restarts.flip(0).cumsum(0).flip(0) if reverse else restarts.cumsum(0)
        state = [_zeros_unless(cleared[times, rows] == 0, tensor) for tensor in state]
    row = torch.cat([valid.any(0), valid.new_ones(1)]).int().argmax(0, keepdim=True)  # a made-up one, if none is valid

    def picked(tensor: Tensor) -> Tensor:
        return torch.cat([tensor.detach(), _made_up(tensor, (1, *tensor.shape[1:]))]).index_select(0, row)

    frame = [tensor[times, rows] for tensor in given.x]
    return Operands(*[[picked(tensor) for tensor in part] for part in (frame, state, given.constants)])


def _made_up(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The values that the fewest steps fail on: 1 for a number, and 0 for an index."""
    return like.new_ones(shape) if like.is_floating_point() else like.new_zeros(shape)


def _chosen(flags: Tensor, ours: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [torch.where(flags[(..., *[None] * (own.dim() - 1))], own, other) for own, other in zip(ours, others)]


def _zeros_unless(flags: Tensor, tensor: Tensor) -> Tensor:
    return _chosen(flags, [tensor], [tensor.new_zeros(())])[0]
