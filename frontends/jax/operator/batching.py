"""The rules of ``vmap``. The mapped axis joins the batch where it can, and is otherwise a loop over the primitive."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from rnnl.descriptors.tensors import is_weight
from rnnl.frontends.jax.operator.primitives import (
    FORWARD_MODE,
    MEANINGS,
    Loop,
    Names,
    backward_p,
    forward_p,
    guard_p,
    tangent_p,
)

Axes = Sequence[int | None]


def _forward(arguments: Sequence[Any], axes: Axes, *, loop: Loop, results: Names, trains: bool) -> tuple[Any, Axes]:
    recurrence = loop.recurrence
    named = list(zip(recurrence.arguments, arguments, axes))
    # Training is mapped from outside its gradient only where each example is to have the weights' gradient apart.
    if trains or any(axis is not None and is_weight(name) for name, _, axis in named):
        return _one_by_one(forward_p, arguments, axes, loop=loop, results=results, trains=trains)
    count = _count(arguments, axes)

    def joined(name: str, tensor: Any, axis: int | None) -> Any:
        rows = recurrence.batch_axis(name)
        tensor = jnp.moveaxis(batching.bdim_at_front(tensor, axis, count), 0, rows)
        return jax.lax.collapse(tensor, rows, rows + 2)

    tensors = [tensor if is_weight(name) else joined(name, tensor, axis) for name, tensor, axis in named]
    made = forward_p.bind(*tensors, loop=loop, results=results, trains=False)
    batch = recurrence.extent(batching.bdim_at_front(arguments[0], axes[0], count).shape[1:])[1]
    places = [recurrence.batch_axis(name) for name in results]
    return [it.reshape(*it.shape[:at], count, batch, *it.shape[at + 1 :]) for it, at in zip(made, places)], places


def _tangent(operands: Sequence[Any], axes: Axes, *, loop: Loop, wanted: Names, results: Names) -> tuple[Any, Axes]:
    if loop.strict:  # it is refused only if it is never transposed
        return _one_by_one(tangent_p, operands, axes, loop=loop, wanted=wanted, results=results)
    loop.lacks(FORWARD_MODE)
    meaning = functools.partial(MEANINGS[tangent_p], loop=loop, wanted=wanted, results=results)
    return jax.vmap(meaning, tuple(axes))(*operands), [0] * len(results)


def _one_by_one(primitive: Primitive, operands: Sequence[Any], axes: Axes, **params: Any) -> tuple[Any, Axes]:
    def one(mapped: dict[int, Any]) -> Any:
        return primitive.bind(*[mapped.get(position, operand) for position, operand in enumerate(operands)], **params)

    mapped = {at: jnp.moveaxis(operands[at], axis, 0) for at, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def _count(operands: Sequence[Any], axes: Axes) -> Any:
    return next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)


batching.primitive_batchers[forward_p] = _forward
batching.primitive_batchers[tangent_p] = _tangent
batching.primitive_batchers[backward_p] = functools.partial(_one_by_one, backward_p)
batching.primitive_batchers[guard_p] = lambda operands, axes, message: (guard_p.bind(*operands, message=message), None)
