"""Reference: the results of a Loop by Keras' own loop and cell, for the derivatives and exports that need them."""

from __future__ import annotations

import inspect
import itertools
import sys
from dataclasses import dataclass
from types import MethodType
from typing import Any

import keras

from rnnl.frontends.importers.keras import conventions
from rnnl.frontends.keras.loops import Loop


@dataclass(frozen=True)
class Reference:
    """A pure function of the loop's tensors."""

    loop: Loop

    def __call__(self, x: Any, *rest: Any) -> list[Any]:
        loop = self.loop
        tensors = iter(rest)
        counts = loop.states, 2 + loop.use_bias, loop.input_masks, loop.state_masks
        states, weights, input_masks, state_masks = (list(itertools.islice(tensors, count)) for count in counts)
        cell = _CellOn(loop, weights, input_masks, state_masks)

        # The output leads the states, as on JAX a masked step repeats the first of them.
        def step(inputs: Any, carried: Any) -> tuple[Any, list[Any]]:
            output, new = cell.call(inputs, list(carried[1:]), training=True)
            return output, [output, *new]

        _, outputs, (_, *states) = sys.modules[f"keras.src.backend.{keras.backend.backend()}.rnn"].rnn(
            step,
            x,
            [keras.ops.zeros_like(states[0]), *states],
            go_backwards=loop.go_backwards,
            mask=next(tensors, None),
            zero_output_for_mask=not loop.repeats,
            return_all_outputs=loop.has_outputs,
        )
        if not loop.has_outputs:
            return list(states)
        return [keras.ops.flip(outputs, 1) if loop.go_backwards else outputs, *states]


class _CellOn:
    """Has the methods of a cell's class, and the given tensors in place of its variables and its draws."""

    def __init__(self, loop: Loop, weights: list[Any], input_masks: list[Any], state_masks: list[Any]) -> None:
        self._class = loop.cell_class
        self._input_masks, self._state_masks = input_masks, state_masks
        self.units = loop.units
        self.use_bias = loop.use_bias
        self.reset_after = loop.kind == "lbr_gru"
        self.bias = None
        vars(self).update(zip(conventions.weight_names(loop.use_bias), weights))
        vars(self).update(zip(conventions.activation_arguments(loop.kind).values(), loop.activations))
        self.implementation = 1 if max(loop.input_masks, loop.state_masks) > 1 else 2
        self.dropout, self.recurrent_dropout = 0.5 * bool(input_masks), 0.5 * bool(state_masks)  # any rate will do

    def __getattr__(self, name: str) -> Any:
        return MethodType(inspect.getattr_static(self._class, name), self)

    def get_dropout_mask(self, _: Any) -> Any:
        return _as_drawn(self._input_masks)

    def get_recurrent_dropout_mask(self, _: Any) -> Any:
        return _as_drawn(self._state_masks)


def _as_drawn(masks: list[Any]) -> Any:
    return masks[0] if len(masks) == 1 else masks or None
