"""RNNCell, the base of all cells, and MultiRNNCell."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from rnnl.base.errors import integer, mismatch
from rnnl.base.nests import Nest, is_nested
from rnnl.frontends.tf.stepping.loop import Pullback, StepResult, apply_step
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import as_dtype, tensor
from rnnl.frontends.tf.support.stored import Field, StoredByName

# Those of a Keras layer, which TensorFlow's cells take too.
_LAYER_KEYWORDS = {
    *("trainable", "name", "dtype", "dynamic", "autocast", "activity_regularizer", "implementation"),
    *("input_dim", "input_shape", "batch_input_shape", "batch_size", "_scope", "_reuse"),
}


class RNNCell:
    """The base of all cells. A subclass has ``state_size``, ``output_size`` and ``call`` (or ``__call__``).

    For gradients without ``compile=True`` it also has ``vjp(inputs, state)``, which returns ``((output, new_state),
    pullback)``, where ``pullback(d_output, d_new_state)`` returns ``(d_inputs, d_state, d_weights)``.
    """

    state_size: Nest
    output_size: Nest

    def __init__(self, trainable: bool = True, name: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        """The arguments are TensorFlow's, and have no effect."""

    def __call__(self, inputs: Nest, state: Nest, scope: Any = None) -> tuple[Nest, Nest]:
        return self.call(inputs, state)

    def call(self, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs, state) -> (output, new_state)")

    def zero_state(self, batch_size: int, dtype: Any) -> Nest:
        return zeros(self.state_size, (integer("batch_size", batch_size),), dtype)

    def get_initial_state(self, inputs: Any = None, batch_size: int | None = None, dtype: Any = None) -> Nest:
        if inputs is not None:
            first = tensor("inputs", nest.flatten(inputs)[0])
            batch_size, dtype = len(first), first.dtype
        if batch_size is None or dtype is None:
            raise mismatch("batch_size and dtype", "both, or inputs", f"{batch_size} and {dtype}")
        return self.zero_state(batch_size, dtype)


class SteppedCell(RNNCell, StoredByName):
    """One of our own cells, whose ``_step`` gives both the call and its derivative."""

    def call(self, inputs: Nest, state: Nest) -> tuple[Nest, Nest]:
        return self._step(inputs, state, False)[:2]

    def vjp(self, inputs: Nest, state: Nest) -> tuple[tuple[Nest, Nest], Pullback]:
        """One step, and its pullback."""
        if type(self).vjp is SteppedCell.vjp and not is_unchanged(self):
            raise TypeError(f"{type(self).__name__} has a call of its own, so it needs a vjp of its own")
        output, new_state, back = self._step(inputs, state, True)
        return (output, new_state), lambda *given: back(*nest.gradient_of("gradient", (output, new_state), given))

    def _step(self, inputs: Nest, state: Nest, training: bool) -> StepResult:
        raise NotImplementedError


def is_unchanged(cell: SteppedCell) -> bool:
    """Whether no subclass has put another step in the place of ours."""
    return type(cell).__call__ is RNNCell.__call__ and getattr(cell.call, "__func__", None) is SteppedCell.call


class MultiRNNCell(SteppedCell):
    """Cells on top of each other. The gradient of its weights is a tuple with that of each cell."""

    _stored: ClassVar = {"_cells": Field("cells"), "_state_is_tuple": Field("state_is_tuple")}

    def __init__(self, cells: Sequence[Any], state_is_tuple: bool = True) -> None:
        if not isinstance(cells, list | tuple):
            raise TypeError(f"cells: expected a list or a tuple, got {type(cells).__name__}")
        if not cells:
            raise mismatch("cells", "at least one", "none")
        self._cells = tuple(checked_cell(f"cells[{number}]", cell) for number, cell in enumerate(cells))
        self._state_is_tuple = bool(state_is_tuple)
        sizes = tuple(cell.state_size for cell in cells)
        if not state_is_tuple and any(map(is_nested, sizes)):
            raise mismatch("state_is_tuple", f"True, as the states have the sizes {sizes}", False)
        self.state_size = sizes if state_is_tuple else sum(sizes)
        self.output_size = cells[-1].output_size

    def zero_state(self, batch_size: int, dtype: Any) -> Nest:
        return self._joined([initial_state_of(cell, batch_size, dtype) for cell in self._cells])

    def _step(self, inputs: Nest, state: Nest, training: bool) -> StepResult:
        return self._chain(partial(apply_step, training=training), inputs, state)

    def _chain(self, apply: Callable[[Any, Nest, Nest], StepResult], inputs: Nest, state: Nest) -> StepResult:
        """The result of the cells in turn. ``apply`` runs a cell for one step, or for all the steps."""
        layers = []
        for cell, own in zip(self._cells, self._parts(state)):
            layers.append(apply(cell, inputs, own))
            inputs = layers[-1].output
        pullbacks = [layer.pullback for layer in layers]

        def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            d_states = self._parts(d_state)
            d_weights = [None] * len(pullbacks)
            for number in reversed(range(len(pullbacks))):
                dy, d_states[number], d_weights[number] = pullbacks[number](dy, d_states[number])
            return dy, self._joined(d_states), tuple(d_weights)

        return StepResult(inputs, self._joined([layer.state for layer in layers]), pullback)

    def _parts(self, state: Nest) -> list[Nest]:
        if not self._state_is_tuple:
            return split_state(state, [cell.state_size for cell in self._cells])
        if not isinstance(state, list | tuple) or len(state) != len(self._cells):
            raise mismatch("state", f"a tuple of {len(self._cells)} states", nest.map_leaves(np.shape, state))
        return list(state)

    def _joined(self, states: list[Nest]) -> Nest:
        return tuple(states) if self._state_is_tuple else np.concatenate(states, axis=1)


def split_state(state: Nest, widths: Sequence[int]) -> list[Nest]:
    """The parts of a state that is one array."""
    array = tensor("state", state)
    if array.shape[1:] != (sum(widths),):
        raise mismatch("state", f"shape (N, {sum(widths)})", array.shape)
    return list(np.split(array, np.cumsum(widths[:-1], dtype=int), axis=1))


def check_layer_keywords(cell: RNNCell, keywords: Mapping[str, Any]) -> None:
    """Refuse keywords that a Keras layer would not take. Those that it would take have no effect."""
    if unknown := keywords.keys() - _LAYER_KEYWORDS:
        raise TypeError(f"{type(cell).__name__} got an unexpected keyword argument {min(unknown)!r}")


def checked_cell(name: str, cell: Any) -> Any:
    if isinstance(cell, RNNCell) and hasattr(cell, "state_size") and hasattr(cell, "output_size"):
        return cell
    missing = [member for member in ("state_size", "output_size") if not hasattr(cell, member)]
    if not hasattr(cell, "zero_state") and not hasattr(cell, "get_initial_state"):
        missing.append("zero_state")
    if not callable(cell):
        missing.append("__call__")
    if missing:
        raise TypeError(f"{name}: expected an RNNCell, got a {type(cell).__name__} without {', '.join(missing)}")
    return cell


def initial_state_of(cell: Any, rows: int, dtype: Any) -> Nest:
    if hasattr(cell, "get_initial_state"):
        return cell.get_initial_state(inputs=None, batch_size=rows, dtype=dtype)
    return cell.zero_state(rows, dtype)


def zeros(sizes: Nest, leading: tuple[int, ...], dtype: Any) -> Nest:
    """A nest of zeros. A size is an integer, an array or a ``tf.TensorShape``; a tuple is part of the nest."""
    kind = as_dtype("dtype", dtype)

    def one(size: Any) -> Any:
        dims = size if isinstance(size, Iterable) else [size]
        return np.zeros((*leading, *(integer("a cell's size", dim) for dim in dims)), kind)

    return nest.map_leaves(one, sizes)
