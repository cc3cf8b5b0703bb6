"""keras.backend.rnn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnl.cells.errors import mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.tf import _nest as nest
from rnnl.frontends.tf._arrays import checked_lengths, swap_unless, tensor
from rnnl.frontends.tf._loop import Applied, apply_step, in_order, one_run, scan, sequences
from rnnl.frontends.tf._nest import Nest

Result = tuple[Nest, Nest, tuple[Nest, ...]]


def rnn(
    step_function: Callable[[Any, tuple[Any, ...]], tuple[Any, Any]],
    inputs: Nest,
    initial_states: Sequence[Nest],
    go_backwards: bool = False,
    mask: Any = None,
    constants: Sequence[Nest] | None = None,
    unroll: bool = False,
    input_length: Any = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> Result:
    """Call ``step_function(x, states + constants)`` for each step; return ``(last_output, outputs, new_states)``.

    With ``go_backwards`` the outputs stay in processing order. ``unroll`` has no effect.
    """
    return run_rnn(False, **locals())[0]


def run_rnn(
    training: bool,
    step_function: Any,
    inputs: Nest,
    initial_states: Sequence[Nest],
    go_backwards: bool,
    mask: Any,
    constants: Sequence[Nest] | None,
    input_length: Any,
    time_major: bool,
    zero_output_for_mask: bool,
    return_all_outputs: bool,
    **without_effect: Any,
) -> tuple[Result, Callable[[Nest], dict[str, Nest]]]:
    if not callable(step_function):
        raise TypeError(f"step_function: expected a function, got {type(step_function).__name__}")
    states, extras = _listed("initial_states", initial_states), _listed("constants", constants)
    x, steps, rows = sequences(inputs, time_major)
    if not steps:
        raise mismatch("inputs", "at least one step", "T = 0")
    if mask is not None and not states:
        raise mismatch("initial_states", "at least one state, as there is a mask", "none")
    states, order = nest.arrays("initial_states", states), slice(None, None, -1 if go_backwards else 1)
    valid = _validity(mask, input_length, steps, rows, time_major)
    constant_arrays = nest.arrays("constants", extras) if training else ()

    def step(x: Nest, state: tuple[Nest, ...]) -> Applied:
        applied = apply_step(step_function, x, state + extras, training)
        back = applied.pullback

        def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            dx, d_both, d_weights = back(dy, d_state)
            d_both = nest.gradient_of("the gradient of a step's states and constants", states + constant_arrays, d_both)
            return dx, d_both[: len(states)], (d_both[len(states) :], d_weights)

        return applied._replace(pullback=pullback)

    x = nest.map_leaves(lambda leaf: leaf[order], x)
    with one_run():
        outputs, finals, back = scan(step, x, states, None if valid is None else valid[order], not zero_output_for_mask)
    kept = slice(0 if return_all_outputs else steps - 1, None)
    last = nest.map_leaves(lambda leaf: leaf[-1, ...].copy(), outputs)
    result = last, in_order(time_major, nest.map_leaves(lambda leaf: leaf[kept], outputs)), finals

    def whole(output: Array, d_last: Array, d_kept: Array) -> Array:
        total = np.zeros_like(output)
        total[kept] = swap_unless(time_major, d_kept)
        total[-1] += d_last
        return total

    def gradients(d_result: Nest) -> dict[str, Nest]:
        dx, d_states, (d_constants, d_weights) = back(nest.map_leaves(whole, outputs, *d_result[:2]), d_result[2])
        dx = in_order(time_major, nest.map_leaves(lambda leaf: leaf[order], dx))
        return {"step_function": d_weights, "inputs": dx, "initial_states": d_states, "constants": d_constants}

    return result, gradients


def _listed(name: str, values: Any) -> tuple[Nest, ...]:
    if values is not None and not isinstance(values, list | tuple):
        raise TypeError(f"{name}: expected a list or a tuple, got {type(values).__name__}")
    return tuple(values or ())


def _validity(mask: Any, input_length: Any, steps: int, rows: int, time_major: bool) -> Array | None:
    if mask is not None:
        flags, shape = tensor("mask", mask), (steps, rows) if time_major else (rows, steps)
        if flags.shape not in (shape, (*shape, 1)):
            raise mismatch("mask", f"shape {shape} or {(*shape, 1)}", flags.shape)
        return swap_unless(time_major, flags.reshape(shape) != 0)
    if input_length is None or not tensor("input_length", input_length).ndim:
        return None
    lengths = checked_lengths("input_length", input_length, steps, rows, TypeError)
    return None if lengths is None else np.arange(steps)[:, None] < lengths
