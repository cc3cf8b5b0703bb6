"""Primitives that move elements, written in JAX with fewer: slices, joins, and comparisons with positions.

Each takes its equation's operands and parameters. An index that is known comes as a NumPy array.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

MOST_REPEATS = 32  # of the equations for one index, or for one step of an inner loop
Mode = lax.GatherScatterMode


class Unsupported(Exception):
    """Its argument says what."""


def _split(x: Any, *, sizes: Sequence[int], axis: int) -> list[Any]:
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, itertools.accumulate(sizes))]


def _unstack(x: Any, *, axis: int) -> list[Any]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: Any, *, reps: Sequence[int]) -> Any:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return x


def _with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _pad(x: Any, value: Any, *, padding_config: Sequence[tuple[int, int, int]]) -> Any:
    for axis, (before, after, between) in enumerate(padding_config):
        if between:
            length = x.shape[axis] * (between + 1)
            spaced = _padded_along(lax.expand_dims(x, [axis + 1]), value, axis + 1, 0, between)
            x, after = spaced.reshape(_with_length(x.shape, axis, length)), after - between
        x = _padded_along(x, value, axis, before, after)
    return x


def _padded_along(x: Any, value: Any, axis: int, before: int, after: int) -> Any:
    if before > 0 or after > 0:
        first, last = (lax.broadcast(value, _with_length(x.shape, axis, max(count, 0))) for count in (before, after))
        x = lax.concatenate([part for part in (first, x, last) if part.size], axis)
    return lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)


def _cumprod(x: Any, *, axis: int, reverse: bool) -> Any:
    """Each round doubles the number of factors. Nothing is divided, so a zero has its gradient too."""
    for power in range((x.shape[axis] - 1).bit_length()):
        shift = -(2**power) if reverse else 2**power
        x = x * _padded_along(x, np.ones((), x.dtype), axis, shift, -shift)
    return x


def _prod(x: Any, *, axes: Sequence[int], **_: Any) -> Any:
    for axis in sorted(axes, reverse=True):
        x = lax.index_in_dim(_cumprod(x, axis=axis, reverse=True), 0, axis, keepdims=False)
    return x


def _positions(count: int, axis: int, ndim: int) -> Any:
    return lax.broadcasted_iota("int32", _with_length((1,) * ndim, axis, count), axis)


def _clamped(index: Any, last: int) -> Any:
    library = np if isinstance(index, np.ndarray) else jnp
    return library.clip(index, 0, min(last, np.iinfo(index.dtype).max)).astype("int32")


def _picked(x: Any, places: Any, axis: int) -> Any:
    """``take_along_axis``, with zeros for places outside."""
    matches = lax.expand_dims(places, [axis + 1]) == _positions(x.shape[axis], axis + 1, x.ndim + 1)
    return jnp.where(matches, lax.expand_dims(x, [axis]), np.zeros((), x.dtype)).sum(axis + 1).astype(x.dtype)


def _window(x: Any, start: Any, size: int, axis: int) -> Any:
    """``size`` elements along an axis. ``start`` is a number, or an array that broadcasts along the other axes."""
    if size == x.shape[axis]:
        return x
    start = _clamped(start, x.shape[axis] - size)
    if isinstance(start, np.ndarray | np.generic) and start.size == 1:
        return lax.slice_in_dim(x, start.item(), start.item() + size, axis=axis)
    return _picked(x, start + _positions(size, axis, x.ndim), axis)


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Sequence[int]) -> Any:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes)):
        x = _window(x, start, size, axis)
    return x


def _updated(x: Any, update: Any, starts: dict[int, Any], combine: Callable[[Any, Any], Any], holds: Any = None) -> Any:
    """x, with a window combined with the update wherever ``holds``. The starts are by axis, as for ``_window``."""
    for axis, (length, size) in enumerate(zip(x.shape, update.shape)):
        if size == length:
            continue
        start = _clamped(starts.get(axis, np.zeros((), int)), length - size)
        places = _positions(length, axis, x.ndim) - start
        inside = (places >= 0) & (places < size)
        holds = inside if holds is None else holds & inside
        if size > 1 and isinstance(start, np.ndarray | np.generic) and start.size == 1:
            update = _padded_along(update, np.zeros((), x.dtype), axis, start.item(), length - size - start.item())
        elif size > 1:
            update = _picked(update, places, axis)
    return combine(x, update) if holds is None else jnp.where(holds, combine(x, update), x)


def _replaced(old: Any, new: Any) -> Any:
    return new


def _dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    return _updated(x, update, dict(enumerate(starts)), _replaced)


def _in_bounds(starts: dict[int, Any], shape: Sequence[int], sizes: Sequence[int]) -> Any:
    """Where all the windows lie inside the array. None if that is certain."""
    holds: Any = np.True_
    for axis, start in starts.items():
        holds = holds & (start == _clamped(start, shape[axis] - sizes[axis]))
    return None if isinstance(holds, np.ndarray | np.generic) and holds.all() else holds


def _paired(
    x: Any,
    indices: Any,
    paired: dict[int, int],
    indexed: Sequence[int],
    dropped: Sequence[int],
    counting: dict[int, int],
) -> tuple[dict[int, int], dict[int, int]]:
    """The axis of x that each axis of the indices runs along, if any; and the axis that each other column indexes.

    ``counting`` has the columns that only count along an axis, as the first of ``x[arange(N), i]`` does.
    """
    columns = {}
    for column, axis in enumerate(indexed):
        along = counting.get(column)
        if along is not None and along not in paired and indices.shape[along] == x.shape[axis] and axis in dropped:
            paired = paired | {along: axis}
        else:
            columns[column] = axis
    return paired, columns


def _scatter(
    combine: Any,
    x: Any,
    indices: Any,
    updates: Any,
    *,
    counting: dict[int, int],
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Any:
    numbers = dimension_numbers
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    indexed = numbers.scatter_dims_to_operand_dims
    paired, columns = _paired(x, indices, paired, indexed, numbers.inserted_window_dims, counting)
    windows = [axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *paired.values())]
    listed = [axis for axis in range(indices.ndim - 1) if axis not in paired]
    counts = [indices.shape[axis] for axis in listed]
    if np.prod(counts) > MOST_REPEATS:
        raise Unsupported(f"a scatter to more than {MOST_REPEATS} places")
    outer = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    updates = updates.transpose(*outer, *numbers.update_window_dims)

    def among_those_of_x(array: Any, axes: list[int]) -> Any:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        array = array.transpose(np.argsort(axes).tolist())
        return np.expand_dims(array, others) if isinstance(array, np.ndarray) else lax.expand_dims(array, others)

    rows = [paired[axis] for axis in sorted(paired)]
    for at in np.ndindex(*counts):
        key = tuple(dict(zip(listed, at)).get(axis, slice(None)) for axis in range(indices.ndim - 1))
        update = among_those_of_x(updates[key], rows + windows)
        starts = {axis: among_those_of_x(indices[(*key, column, ...)], rows) for column, axis in columns.items()}
        x = _updated(
            x, update, starts, combine, None if mode == Mode.CLIP else _in_bounds(starts, x.shape, update.shape)
        )
    return x


def gather(
    x: Any,
    indices: Any,
    *,
    is_table: bool,
    counting: dict[int, int],
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Any:
    """With ``is_table``, x is the same at every step, and the indices are not."""
    numbers, outer = dimension_numbers, indices.ndim - 1
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    paired, columns = _paired(x, indices, paired, numbers.start_index_map, numbers.collapsed_slice_dims, counting)
    starts = {axis: indices[..., at].reshape(indices.shape[:-1] + (1,) * x.ndim) for at, axis in columns.items()}
    holds = None if mode == Mode.CLIP else _in_bounds(starts, x.shape, slice_sizes)
    for axis, size in enumerate(slice_sizes):
        if axis not in (*starts, *paired.values()):
            x = lax.slice_in_dim(x, 0, size, axis=axis)

    # The result has the axes of the indices, and then those of x.
    moving = [axis for axis in starts if slice_sizes[axis] < x.shape[axis]]
    if is_table and not paired and len(moving) == 1 and slice_sizes[moving[0]] == 1:
        (axis,) = moving
        rows = _rows_at(jnp.moveaxis(x, axis, 0), starts[axis].reshape(indices.shape[:-1]))
        result = lax.expand_dims(rows, [outer + axis])
    else:
        order = list(range(outer + x.ndim))
        for along, axis in paired.items():
            order[along], order[outer + axis] = outer + axis, along
        result = lax.expand_dims(x, range(outer)).transpose(order)
        for axis in moving:
            result = _window(result, starts[axis], slice_sizes[axis], outer + axis)
        result = jnp.broadcast_to(result, (*indices.shape[:-1], *slice_sizes))
    if holds is not None:  # Without a fill, an index outside gives the nearest element, but passes it no gradient.
        outside = np.asarray(fill_value, x.dtype) if mode == Mode.FILL_OR_DROP else lax.stop_gradient(result)
        result = jnp.where(holds, result, outside)
    result = lax.squeeze(result, [outer + axis for axis in {*numbers.collapsed_slice_dims, *paired.values()}])
    return jnp.moveaxis(result, range(outer, result.ndim), numbers.offset_dims)


def _rows_at(table: Any, index: Any) -> Any:
    """The one gather that the kernels have. ``expansion`` calls it a lookup."""
    numbers = lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + table.ndim - 1)), (0,), (0,))
    return lax.gather(table, index[..., None], numbers, (1, *table.shape[1:]), mode=Mode.CLIP)


REWRITES: dict[str, Callable[..., Any]] = {
    "split": _split,
    "unstack": _unstack,
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis),
    "tile": _tile,
    "pad": _pad,
    "cumprod": _cumprod,
    "reduce_prod": _prod,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": partial(_scatter, _replaced),
    "scatter-add": partial(_scatter, jnp.add),
    "scatter-sub": partial(_scatter, jnp.subtract),
    "scatter-mul": partial(_scatter, jnp.multiply),
}
