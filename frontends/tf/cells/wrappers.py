"""DropoutWrapper, ResidualWrapper and DeviceWrapper. The gradient of a wrapper's weights is that of its cell's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rnnl.base.errors import integer, mismatch
from rnnl.base.nests import Nest, is_nested
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.tf.cells.base import SteppedCell, check_layer_keywords, checked_cell, initial_state_of
from rnnl.frontends.tf.cells.builtin import LSTMStateTuple
from rnnl.frontends.tf.stepping.loop import LOOP_MASKS, StepResult, apply_step
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import is_float, tensor
from rnnl.frontends.tf.support.stored import Field

Apply = Callable[[Any, Nest, Nest], StepResult]  # runs a cell for one step, or for all of them


class Wrapper(SteppedCell):
    _takes_sequences = True  # whether ``_around`` may get all the steps at once, which keeps its cell on a primitive

    def __init__(self, cell: Any, **kwargs: Any) -> None:
        check_layer_keywords(self, kwargs)
        self.cell = checked_cell("cell", cell)

    @property
    def state_size(self) -> Nest:
        return self.cell.state_size

    @property
    def output_size(self) -> Nest:
        return self.cell.output_size

    def zero_state(self, batch_size: int, dtype: Any) -> Nest:
        if hasattr(self.cell, "zero_state"):
            return self.cell.zero_state(batch_size, dtype)
        return initial_state_of(self.cell, batch_size, dtype)

    def _step(self, inputs: Nest, state: Nest, training: bool) -> StepResult:
        return self._around(partial(apply_step, training=training), inputs, state, 1, training)

    def _around(self, apply: Apply, inputs: Nest, state: Nest, leading: int, training: bool) -> StepResult:
        """The wrapped cell's result. Inputs and outputs have ``leading`` axes before its sizes: N, or T and N."""
        return apply(self.cell, inputs, state)


class DeviceWrapper(Wrapper):
    """``device`` has no effect: the loop's ``engine`` says where cells run."""

    def __init__(self, cell: Any, device: Any, **kwargs: Any) -> None:
        super().__init__(cell, **kwargs)


class ResidualWrapper(Wrapper):
    """The output is the cell's plus the input, or ``residual_fn(inputs, outputs)``.

    For gradients that function has an attribute ``vjp(inputs, outputs)``, which returns ``(result, pullback)``, where
    ``pullback(d_result)`` returns ``(d_inputs, d_outputs)``.
    """

    _stored: ClassVar = {"_function": Field("residual_fn"), "_takes_sequences": Field("takes_sequences")}

    def __init__(self, cell: Any, residual_fn: Callable[[Any, Any], Any] | None = None, **kwargs: Any) -> None:
        super().__init__(cell, **kwargs)
        self._function = _optional_function("residual_fn", residual_fn)
        self._takes_sequences = residual_fn is None

    def _around(self, apply: Apply, inputs: Nest, state: Nest, leading: int, training: bool) -> StepResult:
        x = nest.arrays("inputs", inputs)
        y, new_state, back = apply(self.cell, x, state)
        y = nest.arrays("output", y)
        result, split = self._merged(x, y, training)

        def pullback(d_result: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            skipped, dy = nest.gradient_of("the gradient of residual_fn's arguments", (x, y), split(d_result))
            dx, d_initial, d_weights = back(dy, d_state)
            dx = nest.gradient_of("the gradient of a step's input", x, dx)
            return nest.map_leaves(np.add, dx, skipped), d_initial, d_weights

        return StepResult(result, new_state, pullback)

    def _merged(self, x: Nest, y: Nest, training: bool) -> Any:
        """The wrapper's output from the cell's input and output, and its pullback."""
        if self._function is None:
            shapes = [nest.map_leaves(np.shape, side) for side in (x, y)]
            if shapes[0] != shapes[1]:
                raise mismatch("ResidualWrapper", f"outputs of the inputs' shape, {shapes[0]}", shapes[1])
            return nest.map_leaves(np.add, x, y), lambda gradient: (gradient, gradient)
        if not training:
            return self._function(x, y), None
        if not callable(getattr(self._function, "vjp", None)):
            raise TypeError("residual_fn has no derivative: give it a vjp(inputs, outputs) -> (result, pullback)")
        return self._function.vjp(x, y)


class DropoutWrapper(Wrapper):
    """Dropout on a cell's inputs, outputs and new state, in every call. By default an LSTM's c is spared.

    With ``variational_recurrent`` all the steps and rows of one call of a loop share their masks.
    """

    _stored: ClassVar = {
        "_visitor": Field("dropout_state_filter_visitor"),
        "_takes_sequences": Field("takes_sequences"),
        **{
            f"_{part}": Field(part, lambda dropout: dropout.arguments(), lambda arguments: _Dropout(*arguments))
            for part in ("inputs", "outputs", "states")
        },
    }

    def __init__(
        self,
        cell: Any,
        input_keep_prob: float = 1.0,
        output_keep_prob: float = 1.0,
        state_keep_prob: float = 1.0,
        variational_recurrent: bool = False,
        input_size: Nest = None,
        dtype: Any = None,
        seed: int | None = None,
        dropout_state_filter_visitor: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(cell, **kwargs)
        self._visitor = _optional_function("dropout_state_filter_visitor", dropout_state_filter_visitor)
        entropy = np.random.SeedSequence(None if seed is None else integer("seed", seed, -(2**63)) % 2**64)
        chances = {"input": input_keep_prob, "output": output_keep_prob, "state": state_keep_prob}
        self._inputs, self._outputs, self._states = (
            _Dropout(f"{part}_keep_prob", chance, bool(variational_recurrent), np.random.default_rng(own))
            for (part, chance), own in zip(chances.items(), entropy.spawn(len(chances)))
        )
        self._takes_sequences = self._states.keep == 1
        if variational_recurrent and dtype is None:
            raise mismatch("dtype", "a data type, as variational_recurrent is set", None)
        if variational_recurrent and self._inputs.keep < 1 and input_size is None:
            raise mismatch("input_size", "the inputs' sizes, as variational_recurrent is set and they drop out", None)

    @property
    def wrapped_cell(self) -> Any:
        return self.cell

    def _around(self, apply: Apply, inputs: Nest, state: Nest, leading: int, training: bool) -> StepResult:
        x = nest.arrays("inputs", inputs)
        drop_x = self._inputs.drawn(x, leading)
        y, new_state, back = apply(self.cell, drop_x(x), state)
        drop_y = self._outputs.drawn(y, leading)
        drop_state = self._states.drawn(new_state, 1, self._visitor or _all_but_c)

        def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            dx, d_initial, d_weights = back(drop_y(dy), drop_state(d_state))
            return drop_x(nest.gradient_of("the gradient of a step's input", x, dx)), d_initial, d_weights

        return StepResult(drop_y(y), drop_state(new_state), pullback)


class _Dropout:
    """The dropout of one part of a cell: its inputs, its outputs or its state."""

    def __init__(
        self, name: str, keep: Any, variational: bool, generator: np.random.Generator, masks: Any = ()
    ) -> None:
        self.keep = float(tensor(name, keep, None if hasattr(keep, "dtype") else np.dtype(float), ()))
        if not 0 <= self.keep <= 1:
            raise mismatch(name, "a probability from 0 to 1", keep)
        self._name = name
        self._variational = variational
        self._generator = generator
        self._outside_loops: dict[Any, Array] = {(self, *place): mask for place, mask in masks}

    def arguments(self) -> tuple[Any, ...]:
        """The constructor's arguments for a copy that goes on with the same masks."""
        masks = [(key[1:], mask) for key, mask in self._outside_loops.items()]
        return self._name, self.keep, self._variational, self._generator, masks

    def drawn(self, like: Nest, leading: int, visitor: Any = None) -> Callable[[Nest], Nest]:
        """A function that applies newly drawn masks. It is its own pullback."""
        if self.keep == 1:
            return lambda values: values
        leaves = nest.flatten(nest.arrays(self._name, like))
        chosen = [True] * len(leaves) if visitor is None else _visited(visitor, like)
        masks = [self._mask(i, leaf, leading) if chosen[i] else None for i, leaf in enumerate(leaves)]
        return lambda values: nest.pack(values, map(self._dropped, nest.flatten(values), masks))

    def _mask(self, position: int, like: Array, leading: int) -> Array:
        if not is_float(like.dtype):
            raise mismatch(self._name, "arrays of a float type to drop out", like.dtype)
        if source := _MASK_SOURCE.get(None):
            return source(MaskRequest(self, position, like.shape[leading:]))
        if not self._variational:
            return self._generator.random(like.shape) < self.keep
        return self._shared_mask(position, like.shape[leading:])

    def _shared_mask(self, position: int, shape: tuple[int, ...]) -> Array:
        masks = LOOP_MASKS.get(self._outside_loops)
        if (self, position, shape) not in masks:
            masks[self, position, shape] = self._generator.random(shape) < self.keep
        return masks[self, position, shape]

    def _dropped(self, values: Any, mask: Array | None) -> Any:
        if mask is None:
            return values
        array = tensor(self._name, values)
        return np.where(mask, array / (self.keep or 1), 0).astype(array.dtype, copy=False)


class MaskRequest(NamedTuple):
    """A mask that a step asks for."""

    dropout: _Dropout
    position: int
    shape: tuple[int, ...]  # of one row


_MASK_SOURCE: ContextVar[Callable[[MaskRequest], Array]] = ContextVar("rnnl.frontends.tf.masks")


class MasksFrom:
    """Takes every mask from ``source`` meanwhile. A compiled step draws nothing: its masks are among its inputs."""

    def __init__(self, source: Callable[[MaskRequest], Array]) -> None:
        self._source = source

    def __enter__(self) -> None:
        self._token = _MASK_SOURCE.set(self._source)

    def __exit__(self, *_: object) -> None:
        _MASK_SOURCE.reset(self._token)


def masks_of_steps(draws: Sequence[MaskRequest], steps: int, rows: int) -> list[Array]:
    """For each of a step's draws, the (T, N, ...) masks that a loop would get from the same generators."""
    masks: dict[int, Array] = {}
    for dropout in dict.fromkeys(draw.dropout for draw in draws):
        own = {number: draw for number, draw in enumerate(draws) if draw.dropout is dropout}
        if dropout._variational:
            masks |= {number: dropout._shared_mask(*draw[1:]) for number, draw in own.items()}
            continue
        ends = np.cumsum([rows * math.prod(draw.shape) for draw in own.values()])
        parts = np.split(dropout._generator.random((steps, ends[-1])) < dropout.keep, ends[:-1], axis=1)
        masks |= {number: part.reshape(steps, rows, *draw.shape) for (number, draw), part in zip(own.items(), parts)}
    return [np.broadcast_to(masks[number], (steps, rows, *draw.shape)) for number, draw in enumerate(draws)]


def _all_but_c(state: Nest) -> Nest:
    return LSTMStateTuple(c=False, h=True) if isinstance(state, LSTMStateTuple) else True


def _visited(visitor: Callable[[Any], Any], state: Nest) -> list[bool]:
    """Which leaves drop out. The visitor says whether to enter a part, with one bool, or one for each of its items."""
    verdict = visitor(state)
    parts = nest.children(state) if is_nested(state) else []
    flags = nest.children(verdict) if is_nested(verdict) and is_nested(state) else [verdict]
    if not all(isinstance(flag, bool) for flag in flags) or (is_nested(verdict) and len(flags) != len(parts)):
        raise TypeError(f"dropout_state_filter_visitor must return a bool, or one for each item, not {verdict!r}")
    if not is_nested(state):
        return flags
    if not is_nested(verdict):
        flags = [verdict] * len(parts)
    chosen = []
    for enters, part in zip(flags, parts):
        chosen += _visited(visitor, part) if enters else [False] * len(nest.flatten(part))
    return chosen


def _optional_function(name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"{name}: expected a function or None, got {type(function).__name__}")
    return function
