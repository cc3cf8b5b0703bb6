"""keras.backend.rnn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.tf.compiled.scan import compiled_scan
from rnnl.frontends.tf.stepping.loop import (
    OneLoop,
    StepResult,
    apply_step,
    in_order,
    scan,
    scan_for_training,
    sequences,
)
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import absent_like, checked_flags, checked_lengths, is_absent, swap_unless, tensor
from rnnl.frontends.tf.support.layer import Batch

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
    *,
    resets: Any = None,
    compile: bool = False,
    engine: Engine | str | None = None,
) -> Result:
    """Call ``step_function(x, states + constants)`` for each step; return ``(last_output, outputs, new_states)``.

    With ``go_backwards`` the outputs stay in processing order. ``unroll`` has no effect, nor has ``engine`` without
    ``compile``.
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
    resets: Any,
    compile: bool,
    engine: Engine | str | None,
    **without_effect: Any,
) -> tuple[Result, Callable[[Nest], dict[str, Nest]]]:
    if not callable(step_function):
        raise TypeError(f"step_function: expected a function, got {type(step_function).__name__}")
    states = _listed("initial_states", initial_states)
    extras = _listed("constants", constants)
    x, steps, rows = sequences(inputs, time_major)
    if not steps:
        raise mismatch("inputs", "at least one step", "T = 0")
    if mask is not None and not states:
        raise mismatch("initial_states", "at least one state, as there is a mask", "none")
    states = nest.arrays("initial_states", states)
    order = slice(None, None, -1 if go_backwards else 1)
    lengths = None
    if mask is None and input_length is not None and tensor("input_length", input_length).ndim:
        lengths = checked_lengths("input_length", input_length, steps, rows, TypeError)
    resets = checked_flags("resets", resets, steps, rows, time_major)
    batch = Batch(steps, rows, lengths, bool(time_major), checked_engine(engine), resets=resets)
    flags = batch.valid() if mask is None else checked_flags("mask", mask, steps, rows, time_major)

    # From here on all is in the order of processing.
    valid, restarts = (None if array is None else array[order] for array in (flags, batch.restarts(go_backwards)))
    x = nest.map_leaves(lambda leaf: leaf[order], x)
    repeats = valid is not None and not zero_output_for_mask
    with OneLoop():
        if compile:
            batch = batch._replace(lengths=None, resets=restarts)
            outputs, finals, back = compiled_scan(
                step_function, x, states, batch, training, constants=extras, mask=valid, repeats=repeats
            )
        else:
            loop = partial(scan_for_training, step_function) if training else scan
            outputs, finals, back = loop(
                _step(step_function, states, extras, training), x, states, valid, repeats, restarts
            )
    kept = slice(0 if return_all_outputs else steps - 1, None)
    last = nest.map_leaves(lambda leaf: leaf[-1, ...].copy(), outputs)
    result = last, in_order(time_major, nest.map_leaves(lambda leaf: leaf[kept], outputs)), finals

    def whole(output: Array, d_last: Array, d_kept: Array) -> Array:
        if is_absent(d_last) and is_absent(d_kept):
            return absent_like(output)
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


def _step(function: Any, states: Nest, extras: Nest, training: bool) -> Callable[[Nest, Nest], StepResult]:
    """The step for the general loop. Its pullback gives the constants' gradient together with the weights'."""
    if training:  # the steps' pullbacks may read them again
        extras = nest.map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, extras)
    constant_arrays = nest.arrays("constants", extras) if training else ()

    def step(x: Nest, state: tuple[Nest, ...]) -> StepResult:
        applied = apply_step(function, x, state + extras, training)
        back = applied.pullback

        def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            dx, d_both, d_weights = back(dy, d_state)
            d_both = nest.gradient_of("the gradient of a step's states and constants", states + constant_arrays, d_both)
            return dx, d_both[: len(states)], (d_both[len(states) :], d_weights)

        return applied._replace(pullback=pullback)

    return step
