"""Takes into a body the work that blows small tensors up for all the steps beforehand, as Mamba's ``exp(delta * A)``.

Done step by step, it stays in the cache, and the large tensors are never made.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rnnl.frontends.torch.compiling.bodies import Body, Call, Ref, Role
from rnnl.frontends.torch.compiling.effects import Effects, effects_of
from rnnl.frontends.torch.compiling.examples import size_of
from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.compiling.reading import Operation, Value, storages_of
from rnnl.frontends.torch.compiling.slices import Slice, Timeline, Times, is_whole

_SHRINKS_BY = 4  # at least, or the inputs are left as they are
_DEEPEST = 6  # operations in a row

_Axes = list[int | None]  # for each leaf of an operation, its axis of time, if it has one


def fused(loop: Loop, body: Body) -> Body:
    fuser = _Fuser(loop, body)
    refs = {Ref(Role.INPUT, number): fuser.input(steps) for number, steps in enumerate(body.inputs)}
    calls = [
        call._replace(leaves=[refs.get(leaf, leaf) if isinstance(leaf, Ref) else leaf for leaf in call.leaves])
        for call in body.calls
    ]
    return replace(fuser.body, calls=fuser.body.calls + calls) if fuser.body.calls else body


class _Fuser:
    def __init__(self, loop: Loop, body: Body) -> None:
        self.body = replace(body, calls=[], inputs=[], fixed=list(body.fixed))  # its calls are only the new ones
        self._loop = loop
        self._reading = loop.reading
        self._modes = body.calls[0].operation.modes
        self._places = itertools.count(-len(body.inputs) * 2 ** (_DEEPEST + 2))  # before the loop's own
        self._refs: dict[Hashable, Ref] = {}

    def input(self, steps: Any) -> Ref:
        if isinstance(steps, Timeline) and is_whole(steps.whole) and steps.times.width is None:
            source, times = steps.whole.source, steps.times
            is_only_sliced = len(self._reading.readers[source]) in (1, times.steps)
            is_in_one_mode = steps.follows_gradients == self._modes.follows_gradients
            if (
                is_only_sliced
                and is_in_one_mode
                and self._size(source, times.axis, 0) * _SHRINKS_BY <= size_of(source.example)
            ):
                return self._ref(source, times, 0)
        self.body.inputs.append(steps)
        return Ref(Role.INPUT, len(self.body.inputs) - 1)

    def _size(self, value: Value, axis: int, depth: int) -> int:
        """The fewest elements that the steps must read to have a value."""
        axes = self._axes(value, axis) if depth < _DEEPEST else None
        if axes is None:
            return size_of(value.example)
        leaves = self._reading.operation_of[value.node].leaves
        parts = [self._size(leaf, own, depth + 1) for leaf, own in zip(leaves, axes) if own is not None]
        return min(sum(parts), size_of(value.example))

    def _ref(self, value: Value, times: Times, depth: int) -> Ref:
        if (value, times) in self._refs:
            return self._refs[value, times]
        if self._size(value, times.axis, depth) < size_of(value.example):
            ref = self._computed(self._reading.operation_of[value.node], times, depth)
        else:
            self.body.inputs.append(Timeline(Slice(value, ()), times, self._modes.follows_gradients))
            ref = Ref(Role.INPUT, len(self.body.inputs) - 1)
        return self._refs.setdefault((value, times), ref)

    def _computed(self, operation: Operation, times: Times, depth: int) -> Ref:
        value, leaves = Value(operation.node), []
        for leaf, axis in zip(operation.leaves, self._axes(value, times.axis) or ()):
            if axis is not None:
                leaf = self._ref(leaf, times._replace(axis=axis), depth + 1)
            elif isinstance(leaf, Value):
                self.body.fixed.append(leaf)
                leaf = Ref(Role.FIXED, len(self.body.fixed) - 1)
            elif operation.node.target is torch.einsum:
                inputs, output = _labels_of(operation)
                leaf = f"{','.join(inputs)}->{output}".replace(output[times.axis], "")
            leaves.append(leaf)
        self.body.calls.append(Call(next(self._places), operation, leaves, False, False))
        return Ref(Role.RESULT, self.body.calls[-1].place)

    def _axes(self, value: Value, axis: int) -> _Axes | None:
        """None unless each step of a value can be made from that step of its operands, at the loop's time."""
        reading = self._reading
        operation = reading.operation_of.get(value.node)
        if operation is None or value.path or operation.modes != self._modes:
            return None
        if reading.position[value.node] >= self._loop.span.start:
            return None
        if any(storages_of(each) & reading.written for each in (value, *operation.values)):
            return None
        if not all(isinstance(each.example, Tensor) for each in (value, *operation.values)):
            return None
        effects = effects_of(reading, operation)
        if effects == Effects(is_pointwise=True):
            return _broadcast_axes(operation, axis - value.example.dim(), str(value.example.shape[axis]))
        return _einsum_axes(operation, axis) if operation.node.target is torch.einsum and effects else None


def _broadcast_axes(operation: Operation, from_the_end: int, length: str) -> _Axes | None:
    axes: _Axes = []
    for leaf in operation.leaves:
        rank = leaf.example.dim() if isinstance(leaf, Value) else 0
        # A tensor without axes has less say in the result's type than it had with one.
        if rank + from_the_end >= 0 and (str(leaf.example.shape[from_the_end]) != length or rank == 1):
            return None
        axes.append(rank + from_the_end if rank + from_the_end >= 0 else None)
    return axes


def _labels_of(operation: Operation) -> tuple[list[str], str]:
    inputs, _, output = str(operation.leaves[0]).replace(" ", "").partition("->")
    return inputs.split(","), output


def _einsum_axes(operation: Operation, axis: int) -> _Axes | None:
    """Only an outer product is taken: one that sums is faster for all the steps at once."""
    inputs, output = _labels_of(operation)
    if not output.isalpha() or set("".join(inputs)) != set(output) or any(len(set(own)) < len(own) for own in inputs):
        return None
    axes = [own.index(output[axis]) if output[axis] in own else None for own in inputs]
    lengths = {str(value.example.shape[at]) for value, at in zip(operation.values, axes) if at is not None}
    return [None, *axes] if len(lengths) == 1 and len(inputs) == len(operation.leaves) - 1 else None
