"""Loop: the part of a step that the kernels run, as a Recurrence and as its reference in JAX."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rnnl.base import nests
from rnnl.base.errors import Unimplemented
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.integers import CHECKS
from rnnl.cells.tracing.trace import Example, Leaf, target_of
from rnnl.frontends.jax.steps import internals
from rnnl.frontends.jax.steps.batch_axis import Axes
from rnnl.frontends.jax.steps.division import Division
from rnnl.frontends.jax.steps.equations import Value, evaluated, structure
from rnnl.frontends.jax.steps.expansion import Expansion, is_held
from rnnl.frontends.jax.steps.table import as_rows, literal, traced_result
from rnnl.frontends.shared.recurrence import Recurrence

_MOST_MIXED_ROWS = 8  # each has products of its own
_KINDS = ("src_layer", "src_iter", "weights", "constants")
_NO_INPUT = "src_layer.none"  # which gives T and N to a step without xs


class MixedRows(Exception):
    """Its arguments are the number of rows, and the refusal."""


class Loop:
    """It holds no array of the caller's, so it may be kept, and serve any step with the same ``key``."""

    recurrence: Recurrence  # once it is traced

    def __init__(self, division: Division, reverse: bool) -> None:
        program, self.reverse = division.program, reverse
        self.states, self.outputs = division.states, division.outputs
        self._results = [*self.outputs, *(division.following[state] for state in self.states)]
        self._equations, starts = program.needed(self._results, division.given)
        self.arguments = list(dict.fromkeys([*self.states, *starts]))
        expansion = Expansion(program)
        self._ends = expansion.expanded(self._results, set(self.arguments))
        self.missing_gradient = expansion.missing_gradient
        for value in self.arguments:
            if not is_held(value):
                raise Unimplemented(f"a loop over values of type {value.dtype} cannot be compiled; use float32")
        self._expanded, starts = program.needed(self._ends, set(self.arguments))
        self._captured = {it: np.asarray(program.arrays[it], np.float32) for it in starts if it not in self.arguments}
        self.key: Hashable = (
            structure(self._expanded, [*self.arguments, *self._captured], self._ends),
            tuple(value.varies for value in self.arguments),
            tuple(array.tobytes() for array in self._captured.values()),
            (len(self.states), reverse, self.missing_gradient),
        )

    def trace(self) -> None:
        """Find the batch, and make the recurrence."""
        axes = Axes(self._expanded, zip(self.states, self._ends[len(self.outputs) :]))
        for value in self._captured:
            axes.pin(value)
        self._axes = axes.batch(self.states, [value for value in self.arguments if not value.varies])
        self._axes |= {old: self._axes[new] for old, new in zip(self._results, self._ends) if new in self._axes}
        self.batch = next((value.shape[axis] for value, axis in self._axes.items()), 1)
        for rows, equation in () if self._axes else axes.mixed_rows():
            if rows > _MOST_MIXED_ROWS:
                what = f"{equation.name}, which mixes or picks rows of the batch,"
                raise MixedRows(rows, equation.refusal(what, "use jax.lax.scan"))

        self._names = {value: f"{self._kind(value)}.{number}" for number, value in enumerate(self.arguments)}
        leaves = [Leaf(name, self._row_shape(value), np.dtype("f4")) for value, name in self._names.items()]
        if not any(leaf.name.startswith("src_layer") for leaf in leaves):
            leaves.append(Leaf(_NO_INPUT, (), np.dtype("f4")))
        groups = [[leaf for leaf in leaves if leaf.name.startswith(kind)] for kind in _KINDS]
        forms = [
            nests.flattened(kind, {leaf.name.partition(".")[2]: 0 for leaf in group})[0]
            for kind, group in zip(_KINDS, groups)
        ]
        example = Example(tuple(forms), tuple(leaf for group in groups for leaf in group))
        self.recurrence = Recurrence("scan", self._step, example, reverse=self.reverse)

    def has_leading_batch(self) -> bool:
        """Whether the first axis of every state is the batch."""
        return all(self._axes.get(it) == 0 if self._axes else it.shape[:1] == (1,) for it in self.states)

    def _kind(self, value: Value) -> str:
        if value.varies:
            return "src_iter" if value in self.states else "src_layer"
        return "constants" if value in self._axes else "weights"

    def _row_shape(self, value: Value) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(value.shape) if axis != self._axes.get(value))

    def _dims(self, value: Value) -> tuple[int, ...]:
        return (1, *(1 if axis == self._axes.get(value) else size for axis, size in enumerate(value.shape)))

    def _step(self, *groups: Mapping[str, Traced]) -> tuple[list[Any], dict[str, Any]]:
        given = {f"{kind}.{key}": array for kind, group in zip(_KINDS, groups) for key, array in group.items()}
        tracer = given[self._names[self.states[0]]].tracer
        arrays: dict[Value, Any] = {value: given[name] for value, name in self._names.items()}
        arrays |= {value: lifted(tracer, array) for value, array in self._captured.items()}
        for value, array in arrays.items():
            arrays[value] = array if 0 in value.shape else array.reshaped(self._dims(value), array.row_axis)
            if value.dtype == bool:
                arrays[value] = arrays[value] != 0

        def read(value: Value) -> Any:
            return arrays[value] if value.number is None else literal(tracer, value)

        for equation in self._expanded:
            tracer.place, tracer.operation = internals.place_of(equation.origin), equation.name
            (output,) = equation.outputs
            arrays[output] = traced_result(tracer, equation, self._dims(output), [read(it) for it in equation.inputs])
        likes = [*self.outputs, *self.states]
        ends = [as_rows(read(end)).reshaped((1, *self._row_shape(like)), 0) for end, like in zip(self._ends, likes)]
        return ends[: len(self.outputs)], dict(zip(groups[1], ends[len(self.outputs) :]))

    def tensors(self, arrays: Sequence[Any], length: int) -> list[Any]:
        """The recurrence's arguments, from arrays for ``arguments``."""
        tensors: dict[str, Any] = {_NO_INPUT: np.zeros((length, self.batch), np.float32)}
        for (value, name), array in zip(self._names.items(), arrays):
            array = jnp.asarray(array).astype("float32")
            tensors[name] = array if name.startswith("weights") else self._by_rows(array, value)
        return [tensors[name] for name in self.recurrence.arguments]

    def arrays(self, results: Sequence[Any]) -> list[Any]:
        """The outputs and then the last states, from the recurrence's results."""
        tensors = dict(zip(self.recurrence.results, results))
        return [self._as_given(tensors[name], value) for name, value in self._result_values().items()]

    def _result_values(self) -> dict[str, Value]:
        outputs = {f"dst_layer.{number}": value for number, value in enumerate(self.outputs)}
        return outputs | {target_of(self._names[state]): state for state in self.states}

    def _by_rows(self, array: Any, value: Value) -> Any:
        """A value, or a sequence of them, with the batch first. Each row gets a copy of one that has no batch."""
        lead = array.ndim - len(value.shape)
        if value in self._axes:
            return jnp.moveaxis(array, lead + self._axes[value], lead)
        shape = (*array.shape[:lead], self.batch, *value.shape)
        return jnp.broadcast_to(jnp.expand_dims(array, lead), shape)

    def _as_given(self, tensor: Any, value: Value) -> Any:
        """The inverse of ``_by_rows``, in the value's own type."""
        lead = tensor.ndim - len(self._row_shape(value)) - 1
        if value in self._axes:
            return jnp.moveaxis(tensor, lead, lead + self._axes[value]).astype(value.dtype)
        return lax.index_in_dim(tensor, 0, lead, keepdims=False).astype(value.dtype)

    def reference(self, *tensors: Any) -> list[Any]:
        """The recurrence by ``lax.scan``, of the step as the user wrote it. ``vmap`` may have made the batch larger."""
        length, batch = tensors[0].shape[:2]
        if batch == self.batch:
            return self._scanned(*tensors)
        has_copies = any(value.varies and value not in self._axes for value in self.arguments)
        rows = 1 if has_copies or batch % self.batch else self.batch  # that may go through the step together
        in_axes, out_axes = (
            [_batch_axis(name) for name in names] for names in (self.recurrence.arguments, self.recurrence.results)
        )

        def grouped(tensor: Any, axis: int) -> Any:
            groups = tensor.reshape(*tensor.shape[:axis], batch // rows, rows, *tensor.shape[axis + 1 :])
            return jnp.repeat(groups, self.batch // rows, axis + 1)

        groups = [tensor if axis is None else grouped(tensor, axis) for tensor, axis in zip(tensors, in_axes)]
        results = jax.vmap(self._scanned, in_axes, out_axes)(*groups)
        return [
            lax.slice_in_dim(result, 0, rows, axis=axis + 1).reshape(self.recurrence.shape(name, length, batch))
            for name, result, axis in zip(self.recurrence.results, results, out_axes)
            if axis is not None
        ]

    def _scanned(self, *tensors: Any) -> list[Any]:
        length, given = tensors[0].shape[0], dict(zip(self.recurrence.arguments, tensors))
        arrays = {
            value: given[name].astype(value.dtype) if name.startswith("weights") else self._as_given(given[name], value)
            for value, name in self._names.items()
        }
        xs = [value for value in self.arguments if self._kind(value) == "src_layer"]

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = evaluated(self._equations, arrays | dict(zip((*self.states, *xs), (*carry, *x))), self._results)
            return results[len(self.outputs) :], results[: len(self.outputs)]

        last, ys = lax.scan(step, [arrays[it] for it in self.states], [arrays[it] for it in xs], length, self.reverse)
        results = {CHECKS: jnp.zeros(self.recurrence.shape(CHECKS, length, self.batch), "float32")}
        for (name, value), array in zip(self._result_values().items(), (*ys, *last)):
            results[name] = self._by_rows(array.astype("float32"), value)
        return [results[name] for name in self.recurrence.results]


def _batch_axis(name: str) -> int | None:
    return None if name.startswith("weights") else int("_layer" in name)
