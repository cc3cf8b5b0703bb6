"""Finds the batch: an axis that runs through a step's values, and along which no equation mixes or picks elements."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from rnnl.frontends.jax.steps.equations import Equation, Value
from rnnl.frontends.jax.steps.table import product_labels

Axis = tuple[Value, int]
Labels = Sequence[object]  # one for each axis of a value

_MOST_HEADS = 16  # each with a matrix of its own. More are taken for rows, each with its own memory


class Axes:
    """The axes longer than 1, in classes of those that equations make the same."""

    def __init__(self, equations: Sequence[Equation], pairs: Iterable[tuple[Value, Value]]) -> None:
        """``pairs`` has each carry with its next value."""
        self._parents: dict[Axis, Axis] = {}
        self._mixed: list[tuple[Axis, Equation]] = []
        self._rows: list[Axis] = []  # of products with weights
        self._columns: list[Axis] = []  # of the weights in those
        self._heads: list[Axis] = []  # which the weights share with the other factor
        for equation in equations:
            self._follow(equation)
        for carry, following in pairs:
            self._join([carry, following], [range(len(carry.shape))] * 2)

    def batch(self, carries: Sequence[Value], fixed: Collection[Value]) -> dict[Value, int]:
        """The batch's axis in each value that has it. It is empty if the step is one row."""
        classes: dict[Axis, list[Axis]] = {}
        for axis in self._parents:
            classes.setdefault(self._root(axis), []).append(axis)
        barred = {self._root(axis) for axis in (*(axis for axis, _ in self._mixed), *self._columns)}
        rows, heads = ({self._root(axis) for axis in axes} for axes in (self._rows, self._heads))
        candidates = []
        for root, axes in classes.items():
            found = dict(axes)
            if root in barred or len(found) < len(axes) or found.keys().isdisjoint(carries):
                continue
            are_units = all(math.prod(value.shape[axis + 1 :]) == 1 for value, axis in axes)
            size = root[0].shape[root[1]]
            if root in rows or not (are_units or (root in heads and size <= _MOST_HEADS)):
                rank = root not in rows, sum(value in found for value in fixed), min(found.values()), -size
                candidates.append((rank, size, found))
        candidates.sort(key=lambda candidate: candidate[0])
        batch: dict[Value, int] = {}
        for _, size, found in candidates:  # Parts of a step that never meet have a class each.
            if size == candidates[0][1] and batch.keys().isdisjoint(found):
                batch |= found
        return batch

    def mixed_rows(self) -> Iterator[tuple[int, Equation]]:
        """The rows of products that are no batch: their number, and an equation that mixes them."""
        rows = {self._root(axis) for axis in self._rows}
        return ((axis[0].shape[axis[1]], equation) for axis, equation in self._mixed if self._root(axis) in rows)

    def pin(self, value: Value) -> None:
        """Bar the axes of a value that cannot be divided into rows."""
        self._columns += self._long(value)

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = self._parents[parent]  # which halves the way
            axis = parent
        return axis

    def _long(self, value: Value) -> list[Axis]:
        return [(value, axis) for axis, size in enumerate(value.shape) if size > 1]

    def _join(self, values: Sequence[Value], labels: Sequence[Labels]) -> None:
        firsts: dict[object, Axis] = {}
        for value, own in zip(values, labels):
            for axis in self._long(value):
                root = self._root(axis)
                if own[axis[1]] is not None:
                    self._parents[root] = self._root(firsts.setdefault(own[axis[1]], axis))

    def _follow(self, equation: Equation) -> None:
        values, labels = [*equation.inputs, *equation.outputs], _labels(equation)
        self._join(values, labels)
        for value, own in zip(values, labels):
            self._mixed += [
                (axis, equation) for axis in self._long(value) if own[axis[1]] not in {*labels[-1]} - {None}
            ]
        if equation.name == "lookup":
            self.pin(values[0])
        if equation.name == "dot_general" and values[0].varies != values[1].varies:
            moving, fixed = (0, 1) if values[0].varies else (1, 0)
            self._rows += [axis for axis in self._long(values[moving]) if labels[moving][axis[1]] not in labels[fixed]]
            for axis in self._long(values[fixed]):
                (self._heads if labels[fixed][axis[1]] in labels[moving] else self._columns).append(axis)


def _labels(equation: Equation) -> Sequence[Labels]:
    """An einsum's labels for the inputs and the output. An axis is mixed if it has None, or the output lacks it."""
    name, params, inputs = equation.name, equation.params, equation.inputs
    shape = equation.outputs[0].shape
    own = range(len(shape))
    if name == "dot_general":
        return product_labels(equation)
    if name == "broadcast_in_dim":
        return [params["broadcast_dimensions"], own]
    if name == "transpose":
        return [own, params["permutation"]]
    if name == "lookup":
        outer = len(inputs[1].shape) - 1
        return [[None, *own[outer:]], own[:outer], own]
    if name in ("reshape", "squeeze"):  # An axis stays if it has its size, and as many elements before it.
        order = (params["dimensions"] if name == "reshape" else None) or range(len(inputs[0].shape))
        old, new = _places([inputs[0].shape[axis] for axis in order]), _places(shape)
        return [[old[order.index(axis)] for axis in sorted(order)], [place if place in old else None for place in new]]
    if "axes" in params and name != "pvary":
        axes = range(len(inputs[0].shape))
        return [axes, [axis for axis in axes if axis not in params["axes"]]]
    mixed: list[int | None]
    if name == "slice":
        mixed = [axis for axis in own if shape[axis] != inputs[0].shape[axis]]
    else:  # rev, concatenate, iota and cumsum name theirs
        mixed = [*params.get("dimensions", ()), params.get("dimension"), params.get("axis")]
    return [[None if axis in mixed else axis for axis in own]] * (len(inputs) + 1)


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]
