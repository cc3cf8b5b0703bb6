"""Weights: a traced array that is the same for every row and step.

It is a window on a tensor, or element-wise arithmetic on windows, which the kernels that meet it with rows do on the
way. Anything else, and a matrix that a product reads, is computed once a call by a prelude, into a derived tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnl.cells.compiler.unrolling import concatenated
from rnnl.cells.graph import Builder, Channels, Graph, Term
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern, Units, dense_strides
from rnnl.cells.tracing.arrays import Key, Traced
from rnnl.cells.tracing.rows import gathered
from rnnl.cells.tracing.tracer import MAX_WIDTH, Prelude, Tracer
from rnnl.cells.windows import Window, apart

_MAX_ELEMENTS = 2**28  # of a value, unless the step was given as many


class Weights(Traced):
    row_axis = None

    def __init__(
        self,
        tracer: Tracer,
        window: Window,
        dtype: Any,
        op: Op | None = None,
        parts: Sequence[Weights] = (),
        attr: Any = None,
    ) -> None:
        """Without ``op`` it is the window. With one, the window only gives the shape, which the parts have too."""
        tracer.count()
        _check_size(tracer, window.shape)
        self.tracer = tracer
        self.window = window
        self.dims = window.shape
        self.dtype = np.dtype(dtype)
        self.op, self.parts, self.attr = op, parts, attr
        self.is_temporary = False  # the step made it, and it has no view, so a change in place reaches nothing else

    @classmethod
    def computed(cls, tracer: Tracer, dims: Sequence[int], dtype: Any, op: Op, *rest: Any) -> Weights:
        return cls(tracer, Window.whole("", dims), dtype, op, *rest)

    def as_it_is(self) -> Weights:
        """A copy for an expression to hold, which no later change in place reaches."""
        return Weights(self.tracer, self.window, self.dtype, self.op, self.parts, self.attr)

    def overwrite(self, values: Weights) -> None:
        self.window, self.op, self.parts, self.attr = values.window, values.op, values.parts, values.attr

    def picked(self, key: Key) -> Weights:
        for position, entry in enumerate(key):
            if isinstance(entry, list) or (isinstance(entry, slice) and (entry.step or 1) < 0):
                axis = sum(earlier is not None for earlier in key[:position])
                reordered = self._gathered(axis, np.arange(self.dims[axis])[entry])
                return reordered.picked((*key[:position], slice(None), *key[position + 1 :]))

        def pick(window: Window) -> Window:
            axes: list[int | None] = []
            for axis, entry in enumerate(entry for entry in key if entry is not None):
                chosen = range(window.shape[axis])[entry]
                window = window.part(
                    axis, *((chosen, 1) if isinstance(chosen, int) else (chosen.start, len(chosen), chosen.step))
                )
            counter = iter(range(len(window.shape)))
            for entry in key:
                own = None if entry is None else next(counter)
                if not isinstance(entry, int):
                    axes.append(own)
            return window.with_axes(axes)

        return self._viewed(pick)

    def permuted(self, axes: Sequence[int]) -> Weights:
        return self._viewed(lambda window: window.with_axes(axes))

    def expanded(self, dims: tuple[int, ...]) -> Weights:
        def expand(window: Window) -> Window:
            window = window.with_axes([*[None] * (len(dims) - self.ndim), *range(self.ndim)])
            for axis, dim in enumerate(dims):
                window = window if window.shape[axis] == dim else window.repeated(axis, dim, (0,) * len(window.origin))
            return window

        return self if dims == self.dims else self._viewed(expand)

    def reshaped(self, dims: tuple[int, ...], row_axis: int | None = None) -> Weights:
        if row_axis is not None:
            self.tracer.refuse("the batch size in the shape of weights", "let them broadcast")
        if _refined(self.window, dims):
            return self._viewed(lambda window: _refined(window, dims) or window)
        self.is_temporary = False
        result = self.tracer.derive(dims)
        flat = _end_to_end(result)
        self.written_to(_refined(flat, self.dims) or flat)
        return Weights(self.tracer, result, self.dtype)

    def flat(self) -> Term:
        """All the elements in order, as a value of the step."""
        self.tracer.check_width(math.prod(self.dims))
        *outer, _ = dims = tuple(dim for dim in self.dims if dim > 1) or (1,)
        squeezed = self.reshaped(dims)
        scope = Scope(self.tracer.builder)
        if outer and not self.tracer.unrolls:
            self.tracer.most_runs = max(self.tracer.most_runs, math.prod(outer))
            return squeezed._spread(scope)
        return concatenated([scope.term(squeezed.picked((*at, slice(None)))) for at in self.tracer.indices(outer)])

    def as_matrix(self) -> Window:
        """A window with its values, and no element twice."""
        if not self.op and apart([self.window]):
            return self.window
        scope = Scope(Builder())
        key = scope.term(self).number, tuple(scope.builder.nodes), tuple(scope.inputs), self.dims
        if key not in self.tracer.copies:
            self.tracer.copies[key] = self.written_to(self.tracer.derive(self.dims))
        return self.tracer.copies[key]

    def written_to(self, target: Window, change: Callable[[Term], Term] = lambda term: term) -> Window:
        """Add the preludes that give each row of ``target`` the changed values of that row."""
        # The longest of the other axes gives the rows, so that the fewest preludes are needed.
        axes = [*sorted(range(self.ndim - 1), key=self.dims.__getitem__), *range(self.ndim)[-1:]]
        order = [*[None] * (2 - self.ndim), *axes]
        values = self._viewed(lambda window: window.with_axes(order))
        rows = target.with_axes(order)
        for at in self.tracer.indices(values.dims[:-2]):
            scope = Scope(Builder())
            scope.finish(self.tracer, change(scope.term(values.picked((*at, slice(None), slice(None))))), rows[at])
        return target

    def _spread(self, scope: Scope) -> Term:
        """All the elements, as a view of the distinct ones. If those have several axes, a prelude makes them dense."""
        varying = self._varying_axes({})
        dims = [dim if axis in varying else 1 for axis, dim in enumerate(self.dims)]
        distinct = self.picked(tuple(slice(None) if axis in varying else 0 for axis in range(self.ndim)))
        if distinct.ndim > 1:
            dense = distinct.written_to(self.tracer.derive(distinct.dims))
            distinct = Weights(self.tracer, _end_to_end(dense), self.dtype)
        strides = [stride * (axis in varying) for axis, stride in enumerate(dense_strides(dims))]
        return scope.term(distinct if varying else distinct.picked((None,))).viewed(Pattern.of(self.dims, strides))

    def _varying_axes(self, known: dict[int, set[int]]) -> set[int]:
        """The axes along which it is not just broadcast."""
        if id(self) not in known:
            own = set() if self.op else {axis for axis, step in enumerate(self.window.steps) if any(step)}
            known[id(self)] = own.union(*[part._varying_axes(known) for part in self.parts])
        return known[id(self)]

    def _gathered(self, axis: int, units: Units) -> Weights:
        """These indices of an axis, copied by a prelude: a window's steps can only go forward, and evenly."""
        self.is_temporary = False
        last = [*(other for other in range(self.ndim) if other != axis), axis]
        target = self.tracer.derive((*self.dims[:axis], len(units), *self.dims[axis + 1 :]))
        if len(units):
            self.permuted(last).written_to(target.with_axes(last), lambda term: gathered(self.tracer, term, units))
        return Weights(self.tracer, target, self.dtype)

    def _viewed(self, change: Callable[[Window], Window]) -> Weights:
        self.is_temporary = False
        known: dict[int, Weights] = {}

        def view(weights: Weights) -> Weights:
            if id(weights) not in known:
                parts = [view(part) for part in weights.parts]
                known[id(weights)] = Weights(
                    self.tracer, change(weights.window), weights.dtype, weights.op, parts, weights.attr
                )
            return known[id(weights)]

        return view(self)


class Number(Weights):
    """A Python or NumPy number whose value is read at each call."""

    def as_it_is(self) -> Weights:
        return self


def _check_size(tracer: Tracer, dims: tuple[int, ...]) -> None:
    """Refuse a huge array: broadcasts and outer products of small weights can ask for any amount of memory."""
    given = tracer.given_elements
    if max(dims, default=1) > max(MAX_WIDTH, given) or math.prod(dims) > max(_MAX_ELEMENTS, 4 * given):
        tracer.refuse_size(f"an array of shape {dims}", "divide it")


def _end_to_end(derived: Window) -> Window:
    """All of a derived tensor on one axis. It is dense, so its last axis reaches every element."""
    return Window(derived.tensor, derived.origin, (math.prod(derived.shape),), ((*derived.origin[1:], 1),))


def _refined(window: Window, dims: Sequence[int]) -> Window | None:
    """The same elements in the same order, if ``dims`` only divide its axes."""
    steps = []
    waiting = [pair for pair in zip(window.shape, window.steps) if pair[0] > 1]
    for dim in reversed(dims):
        count, step = waiting.pop() if dim > 1 else (1, (0,) * len(window.origin))
        if count % dim:
            return None
        steps.append(step)
        if count > dim:
            waiting.append((count // dim, tuple(dim * move for move in step)))
    return Window(window.tensor, window.origin, tuple(dims), tuple(steps[::-1]))


class Scope:
    """A graph that takes weights in: one of their axes as its units, and another, in a prelude, as its rows."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.inputs: dict[Window, Term] = {}
        self._known: dict[int, tuple[Weights, Term]] = {}

    def term(self, weights: Weights) -> Term:
        if id(weights) not in self._known:
            self._known[id(weights)] = weights, self._made(weights).widened(weights.dims[-1])
        return self._known[id(weights)][1]

    def finish(self, tracer: Tracer, result: Term, target: Window) -> None:
        tracer.count(len(self.builder.nodes) + 50)  # for the launch that it costs
        inputs = tuple(Channels(term.node.tensor, 0, term.number) for term in self.inputs.values())
        graph = Graph(tuple(self.builder.nodes), inputs, (), (Channels("dst_layer", 0, result.number),))
        tracer.preludes.append(Prelude(graph, tuple(self.inputs), target))

    def _made(self, weights: Weights) -> Term:
        window, width = weights.window, weights.dims[-1]
        if weights.op is Op.literal:
            return self.builder.literal(weights.attr, width)
        if weights.op:
            return self.builder.add(weights.op, [self.term(part) for part in weights.parts], width, weights.attr)
        if not any(window.steps[-1]):
            window = window.part(len(window.shape) - 1, 0, 1)
        if len(window.shape) == 2 and window.shape[0] > 1 and any(window.steps[0]):
            leaf = (Op.input, (), window.shape[1], (f"src_layer.{len(self.inputs)}", 0))
            return self.inputs.get(window) or self.inputs.setdefault(window, self.builder.add(*leaf))
        return self.builder.add(Op.vector, (), window.shape[-1], window[0] if len(window.shape) == 2 else window)
