"""Chooses the loops of a graph that will run as primitives, and tells ``usage`` why the others will not."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnl.base.errors import Unimplemented
from rnnl.frontends.shared import usage
from rnnl.frontends.torch.compiling.batch_axes import Misfit
from rnnl.frontends.torch.compiling.bodies import Body, Role, body_of
from rnnl.frontends.torch.compiling.effects import Effects, autocasting, like
from rnnl.frontends.torch.compiling.fusing import fused
from rnnl.frontends.torch.compiling.gains import check_gain, work_of
from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.compiling.reading import Reading, Value
from rnnl.frontends.torch.compiling.repeats import Steps, Stretch, alike_parts, stretches_of, ways_to_cut
from rnnl.frontends.torch.compiling.rolled import Rolled, title_of
from rnnl.frontends.torch.compiling.sinking import sunk
from rnnl.frontends.torch.compiling.slices import Timeline, shape_of

_TRIMS = (0, 0), (1, 0), (0, 1), (2, 0)  # steps at the two ends, which may be wired differently from the rest
_MOST_MISFITS = 24


class Choice(NamedTuple):
    loop: Loop
    rolled: Rolled


class _NoRecurrence(Exception):
    """The steps do not depend on each other."""


def chosen(reading: Reading) -> list[Choice]:
    chooser = _Chooser(reading)
    choices: list[Choice] = []
    declined: dict[Stretch, str] = {}
    taken: list[Stretch] = []
    for stretch in stretches_of(reading):
        if any(map(stretch.overlaps, taken)):
            continue
        found, reason = chooser.among(stretch)
        choices += found
        taken += [Stretch(loop.steps[0][0].number, loop.steps[-1][-1].number + 1, 1) for loop, _ in found]
        if reason and not any(map(stretch.overlaps, declined)):
            declined[stretch] = reason
    for stretch, reason in declined.items():
        if not any(map(stretch.overlaps, taken)):
            usage.count("torch", title_of(stretch.steps), reason)
    return choices


class _Chooser:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._effects: dict[Hashable, Effects | None] = {}

    def among(self, stretch: Stretch) -> tuple[list[Choice], str | None]:
        """The loops in a stretch. If it has none but is a recurrence, then the reason."""
        reasons = []
        for steps in ways_to_cut(self._reading, stretch):
            if len(steps) < 2 or not Loop(self._reading, steps, self._effects).may_carry_a_state():
                continue
            choices = []
            parts = alike_parts(self._reading, steps)
            for part in parts:
                try:
                    choices.append(self._rolled(*self._best(part)))
                except Unimplemented as error:
                    reasons.append(str(error))
                except _NoRecurrence:
                    pass
            if choices:
                return choices, None
            if not parts:
                reasons.append(f"{steps[0][0].place}: its steps differ from each other")
        return [], next(iter(reasons), None)

    def _best(self, steps: Steps) -> tuple[Loop, Body]:
        """All the steps, or all but some at the ends: whichever gives the primitive the most work."""
        tried, errors = [], []
        for trimmed in _trimmed(steps):
            loop = Loop(self._reading, trimmed, self._effects)
            try:
                loop.examine()
            except Unimplemented as error:
                errors.append(error)
                continue
            tried.append((loop, body_of(loop)))
            if not loop.reason:
                break
        if not tried:
            raise errors[0]
        return max(tried, key=lambda pair: bool(pair[1].states) * work_of(pair[1]) * len(pair[0].steps))

    def _rolled(self, loop: Loop, body: Body) -> Choice:
        """Leaves to PyTorch, one by one, the places that a Scan refuses, for as long as a recurrence remains."""
        for _ in range(_MOST_MISFITS):
            if not _is_recurrent(loop, body):
                break
            try:
                return Choice(loop, self._tried_out(loop, body))
            except Misfit as misfit:
                if misfit.place is None or misfit.place in loop.left:
                    raise
                loop.leave(misfit.place, str(misfit))
                body = body_of(loop)
        if loop.reason and loop.has_a_cycle():
            raise Unimplemented(loop.reason)
        raise _NoRecurrence

    def _tried_out(self, loop: Loop, body: Body) -> Rolled:
        """The body as a primitive, with as much of the work around the loop as gains by it."""
        if (larger := sunk(loop, fused(loop, body))) is not body:
            with contextlib.suppress(Unimplemented):
                return self._as_it_is(loop, larger)
        return self._as_it_is(loop, body)

    def _as_it_is(self, loop: Loop, body: Body) -> Rolled:
        inputs = [self._step_like(steps) for steps in body.inputs]
        states = [self._like(state.initial) for state in body.states]
        fixed = [self._like(value) for value in body.fixed]
        check_gain(loop, body, inputs, states)
        rolled = Rolled(body, len(loop.steps))
        with torch.enable_grad(), autocasting(body.calls[0].operation.modes.autocasts):
            inputs = [step[None] for step in inputs]
            with torch.set_grad_enabled(body.follows_gradients):
                rolled.try_out(inputs, states, fixed)
        return rolled

    def _step_like(self, steps: Timeline | Sequence[Any]) -> Any:
        if not isinstance(steps, Timeline):
            return self._like(steps[-1])
        source = steps.whole.source.example
        return torch.zeros(
            shape_of(steps), dtype=source.dtype, device=source.device, requires_grad=source.requires_grad
        )

    def _like(self, leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return torch.tensor(leaf, dtype=torch.float32, device="cpu")
        value = like(self._reading, leaf)
        if isinstance(leaf.example, nn.Parameter):
            return nn.Parameter(value, leaf.example.requires_grad)
        return value.requires_grad_(leaf.example.requires_grad) if isinstance(value, Tensor) else value


def _trimmed(steps: Steps) -> Iterator[Steps]:
    return (steps[first : len(steps) - last] for first, last in _TRIMS if len(steps) - first - last >= 2)


def _is_recurrent(loop: Loop, body: Body) -> bool:
    return any(
        not state.new or (state.new.role is Role.RESULT and state.new.number not in loop.free) for state in body.states
    )
