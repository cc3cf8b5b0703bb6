"""Finds the batch in a body: nothing in a graph marks its axis, and its size is a number like any other.

The step runs on fake tensors with a batch of another size, and each choice that does not fit is taken back. A wrong
guess can do no harm. At the real size the step is the graph's own again, and a Scan refuses it if it mixes rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnl.base.errors import Unimplemented
from rnnl.frontends.torch.compiling.bodies import ARITHMETIC, Body, Call, Ref, Role
from rnnl.frontends.torch.compiling.effects import on_fake_tensors
from rnnl.frontends.torch.compiling.examples import tensors_in
from rnnl.frontends.torch.compiling.stepping import Values, result_of, stepped, value_of
from rnnl.frontends.torch.scan.symbols import Batch

PROBE = 10_007  # rows. It is a prime, so few other sizes can be taken for it
_TRIES_PER_CALL = 12

_MAKERS = ("zeros", "ones", "full", "empty", "rand", "randn", "randint")
_TAKE_SHAPES = {"view", "reshape", "expand", "repeat", "tile", "broadcast_to", "unflatten", *_MAKERS}
_TAKE_SHAPES |= {f"new_{name}" for name in _MAKERS}


class Axis(NamedTuple):
    """Where a tensor has the batch. One that is only broadcast along it first gets ``rank`` axes."""

    position: int
    rank: int | None = None
    is_new: bool = False  # the tensor has no such axis, and is one row

    def shape_for(self, shape: Sequence[int], batch: int) -> list[int]:
        padded = [*[1] * ((self.rank or len(shape)) - len(shape)), *shape]
        padded[self.position] = batch
        return padded

    def to(self, tensor: Tensor, place: int) -> Tensor:
        """A tensor with ``place`` axes before its own, with the batch just after those."""
        if self.is_new:
            return tensor.unsqueeze(place)
        return tensor.movedim(place + self.position, place) if self.position else tensor

    def back(self, tensor: Tensor, place: int) -> Tensor:
        if self.is_new:
            return tensor.squeeze(place)
        return tensor.movedim(place, place + self.position) if self.position else tensor


class Placement(NamedTuple):
    body: Body  # with a Batch in place of each size that follows the batch's
    batch: int
    axes: dict[Ref, Axis | None]  # of what the step is given and uses. None is a weight, or no tensor
    output_axes: list[Axis]


class Misfit(Unimplemented):
    def __init__(self, place: int | None, reason: str) -> None:
        super().__init__(reason)
        self.place = place  # that is to blame, if one is


def placement_of(body: Body, given: Values) -> Placement:
    """``given`` has one step's tensors and numbers. Only the tensors' shapes and types are read."""
    with on_fake_tensors(body.calls[0].operation.modes.autocasts):
        real = {ref: fake(value) for ref, value in given.items()}
        stepped(body, real, result_of)
        shapes = [given[Ref(Role.STATE, number)].shape for number in range(len(body.states))]
        if any(0 in shape for shape in shapes):
            raise Misfit(None, f"{body.calls[0].operation.place}: a state is empty")
        likely = [size for shape in shapes for size in _likely_batches(shape)]
        searches = {batch: _Search(body, given, real, batch) for batch in (*likely, *itertools.chain(*shapes))}
        for search in searches.values():
            if placement := search.run():
                return placement
    stuck = [searches[batch].stuck for batch in likely or searches]
    call = max(stuck, key=lambda call: call.place, default=body.calls[-1])
    raise Misfit(call.place, f"{call.operation.place}: {call.operation.name} mixes rows, or has no axis for a batch")


def _likely_batches(shape: Sequence[int]) -> Sequence[int]:
    """The last axis of a state mostly has units. One of three axes that begins with 1 is mostly (layers, N, H)."""
    return shape[1::-1] if len(shape) == 3 and shape[0] == 1 else shape[:-1]


def fake(value: Any, shape: Sequence[int] | None = None) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape if shape is None else shape, dtype=value.dtype, device=value.device)
    return [*map(fake, value)] if isinstance(value, tuple | list) else value


class _Search:
    def __init__(self, body: Body, given: Values, real: Values, batch: int) -> None:
        self.stuck = body.calls[0]  # the latest call at which no choice fitted
        self._body = body
        self._given = given
        self._real = real
        self._batch = batch
        self._tries = _TRIES_PER_CALL * (len(body.calls) + 10)
        self._axes: dict[Ref, Axis | None] = {}
        self._values: Values = {}
        self._calls: dict[int, Call] = {}

    def run(self) -> Placement | None:
        calls = self._body.calls
        pending = [self._fits(calls[0])]
        while pending and self._tries > 0:
            if not next(pending[-1], False):
                self._blame(calls[len(pending) - 1].place)
                pending.pop()
            elif len(pending) < len(calls):
                pending.append(self._fits(calls[len(pending)]))
            elif placement := self._completed():
                return placement
        return None

    def _blame(self, place: int) -> None:
        if place > self.stuck.place:
            self.stuck = next(call for call in self._body.calls if call.place == place)

    def _fits(self, call: Call) -> Iterator[bool]:
        """Makes, one after the other, each choice with which this call fits."""
        refs = dict.fromkeys(leaf for leaf in call.leaves if isinstance(leaf, Ref))
        new = [ref for ref in refs if ref.role is not Role.RESULT and ref not in self._axes]
        for axes in itertools.product(*(self._choices(ref, call) for ref in new)):
            for ref, axis in zip(new, axes):
                value = self._given[ref]
                self._axes[ref] = axis
                self._values[ref] = fake(value, axis and axis.shape_for(value.shape, PROBE))
            for variant in self._variants(call):
                self._tries -= 1
                if self._tries > 0 and self._gives_rows(variant):
                    self._calls[call.place] = variant
                    yield True
            if self._tries <= 0:
                break
        for ref in new:
            self._axes.pop(ref, None)

    def _choices(self, ref: Ref, call: Call) -> list[Axis | None]:
        value = self._given[ref]
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return [None] if ref.role is Role.FIXED or not isinstance(value, Tensor) else self._own_axes(value)
        axes = self._own_axes(value)
        if ref.role is Role.FIXED:
            return [*axes, None] if value.dim() > 1 or not value.is_floating_point() else [None, *axes]
        readers = [each for each in self._body.calls if ref in each.leaves]
        if ref.role is Role.INPUT and all(each.operation.name in ARITHMETIC for each in readers):
            shape = self._real[Ref(Role.RESULT, call.place)].shape
            own = [*[1] * (len(shape) - value.dim()), *value.shape]
            axes += [Axis(at, len(shape)) for at, size in enumerate(shape) if size == self._batch and own[at] == 1]
        return axes

    def _own_axes(self, tensor: Tensor) -> list[Axis | None]:
        return [Axis(position) for position, size in enumerate(tensor.shape) if size == self._batch]

    def _variants(self, call: Call) -> Iterator[Call]:
        """The call, with the batch in each of its sizes that could be a multiple of it, and then in none."""
        if call.operation.name in _TAKE_SHAPES:
            sizes = [self._given.get(leaf) if isinstance(leaf, Ref) else leaf for leaf in call.leaves]
            multiples = [
                at for at, size in enumerate(sizes) if type(size) is int and size > 0 and not size % self._batch
            ]
            for at in sorted(multiples, key=lambda at: sizes[at] != self._batch):
                batch = Batch(sizes[at] // self._batch)  # type: ignore[operator]
                yield call._replace(leaves=[*call.leaves[:at], batch, *call.leaves[at + 1 :]])
        yield call

    def _gives_rows(self, call: Call) -> bool:
        """Whether the results are the real ones but for their rows, and have rows if any operand does."""
        ref = Ref(Role.RESULT, call.place)
        try:
            self._values[ref] = result_of(call, self._values, PROBE)
        except Exception:  # of any kind, as with any shapes that do not fit
            return False
        pairs = list(zip(tensors_in(self._values[ref]), tensors_in(self._real[ref])))
        if len(pairs) != len(tensors_in(self._real[ref])) or len(pairs) != len(tensors_in(self._values[ref])):
            return False
        has_rows = any(self._has_rows(leaf) for leaf in call.leaves if isinstance(leaf, Ref))
        counts = (1,) if has_rows and not call.operation.name.startswith("new_") else (0, 1)
        return all(
            (ours.dim(), ours.dtype) == (real.dim(), real.dtype)
            and len(changed := [pair for pair in zip(ours.shape, real.shape) if pair[0] != pair[1]]) in counts
            and all(size * self._batch == real_size * PROBE and not size % PROBE for size, real_size in changed)
            for ours, real in pairs
        )

    def _has_rows(self, ref: Ref) -> bool:
        ours, real = tensors_in(value_of(self._values, ref)), tensors_in(value_of(self._real, ref))
        return any(first.shape != second.shape for first, second in zip(ours, real))

    def _axis_of(self, ref: Ref) -> int | None:
        shape = value_of(self._values, ref).shape
        return next((at for at, size in enumerate(shape) if size == PROBE), None) if self._has_rows(ref) else None

    def _completed(self) -> Placement | None:
        """The placement, if every output has the batch, and every state keeps it where it was."""
        body, axes = self._body, dict(self._axes)
        for number, state in enumerate(body.states):
            ref = Ref(Role.STATE, number)
            new = state.new or ref
            given = axes.get(new)
            position = self._axis_of(new) if new.role is Role.RESULT else given.position if given else None
            if position is None or axes.setdefault(ref, Axis(position)) != Axis(position):
                self._blame(new.number if new.role is Role.RESULT else 0)
                return None
        output_axes = []
        for ref in body.outputs:
            if (position := self._axis_of(ref)) is None:
                self.stuck = self._calls[ref.number]
                self._tries = 0  # the rest fits, so it is this output that must go
                return None
            output_axes.append(Axis(position))
        calls = [self._calls[call.place] for call in body.calls]
        return Placement(replace(body, calls=calls), self._batch, axes, output_axes)
