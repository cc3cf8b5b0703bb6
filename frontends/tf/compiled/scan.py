"""``compile=True``: a cell or a step function over a whole sequence, as one primitive."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rnnl.base.nests import Nest
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.shared.array_scanner import Arguments, scanner_of
from rnnl.frontends.tf.cells.wrappers import masks_of_steps
from rnnl.frontends.tf.compiled.traces import recorded
from rnnl.frontends.tf.stepping.loop import StepResult, no_pullback
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import DType, is_absent
from rnnl.frontends.tf.support.layer import Batch


def compiled_scan(
    owner: Any,
    x: Nest,
    state: Nest,
    batch: Batch,
    training: bool,
    *,
    constants: tuple[Nest, ...] | None = None,
    backwards: bool = False,
    mask: Array | None = None,
    repeats: bool = False,
) -> StepResult:
    """All the steps' result. With ``constants``, the pullback ends in a pair: their gradient, and the weights'."""
    call, adapted, record, types, unknown = recorded(owner, x, state, constants, training)
    masks = masks_of_steps(adapted.draws, batch.steps, batch.rows) if adapted.draws else []
    if backwards:
        masks = [batch.mirrored(drawn) for drawn in masks]
    inputs, states, weights, by_row = call.for_scanner(masks, adapted.has_rows, types.widens)
    given = Arguments(
        inputs,
        states,
        weights,
        by_row,
        batch.lengths,
        mask,
        batch.resets,
        backwards,
        batch.engine,
        repeats=repeats,
        keeps_wide_states=True,
        checkpoint_interval=batch.checkpoint_interval,
    )
    scanner = scanner_of(call.name, record.cached, given)
    if training:
        (y, finals), back = scanner.vjp(given, record.captured, unknown)
    else:
        y, finals = scanner.scan(given, record.captured)
    y = _cast(y, types.outputs)
    finals = _cast(finals, types.states)

    def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        dx, d_initial, d_shared, d_rows = back(*_seeds(nest.flatten(dy), nest.flatten(d_state)))
        shared, by_row = iter(d_shared[len(call.weights.arrays) :]), iter(d_rows)
        d_arrays = [next(by_row if own else shared) for own in adapted.has_rows]
        d_constants = call.with_constants(_like(d_arrays, call.constants), keeps_others=False)
        d_weights = call.weights.nested(_like(d_shared, call.weights.arrays))
        d_others = d_weights if constants is None else (d_constants, d_weights)
        return nest.pack(x, _like(dx, call.x)), nest.pack(state, _like(d_initial, call.states)), d_others

    return StepResult(nest.pack(adapted.output, y), nest.pack(state, finals), pullback if training else no_pullback)


def _seeds(*gradients: list[Array]) -> list[list[Array | None]]:
    """The gradients, with None for those that are absent."""
    return [[None if is_absent(leaf) else leaf for leaf in leaves] for leaves in gradients]


def _cast(arrays: Iterable[Array], types: Iterable[DType]) -> list[Array]:
    return [array if array.dtype is dtype else array.astype(dtype, copy=False) for array, dtype in zip(arrays, types)]


def _like(gradients: Iterable[Array | None], arrays: Iterable[Array]) -> list[Any]:
    """The gradients in the types of their arrays."""
    pairs = zip(gradients, arrays)
    return [None if gradient is None else gradient.astype(array.dtype, copy=False) for gradient, array in pairs]
