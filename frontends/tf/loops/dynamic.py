"""dynamic_rnn and bidirectional_dynamic_rnn: built-in cells go to the primitives, and others too, if compiled."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.tf.cells.base import MultiRNNCell, checked_cell, initial_state_of, is_unchanged, zeros
from rnnl.frontends.tf.cells.builtin import BuiltinCell
from rnnl.frontends.tf.cells.fused import run_fused
from rnnl.frontends.tf.cells.wrappers import Wrapper
from rnnl.frontends.tf.compiled.scan import compiled_scan
from rnnl.frontends.tf.stepping.loop import (
    StepResult,
    apply_step,
    in_order,
    one_loop,
    scan,
    scan_for_training,
    select,
    sequences,
)
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import checked_flags, checked_lengths
from rnnl.frontends.tf.support.layer import Batch


def dynamic_rnn(
    cell: Any,
    inputs: Nest,
    sequence_length: Any = None,
    initial_state: Nest = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
    *,
    resets: Any = None,
    compile: bool = False,
    engine: Engine | str | None = None,
) -> tuple[Nest, Nest]:
    """``tf.compat.v1.nn.dynamic_rnn``: returns ``(outputs, state)``."""
    return run_dynamic(("",), False, **locals())[0]


def bidirectional_dynamic_rnn(
    cell_fw: Any,
    cell_bw: Any,
    inputs: Nest,
    sequence_length: Any = None,
    initial_state_fw: Nest = None,
    initial_state_bw: Nest = None,
    dtype: Any = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
    *,
    resets: Any = None,
    compile: bool = False,
    engine: Engine | str | None = None,
) -> tuple[tuple[Nest, Nest], tuple[Nest, Nest]]:
    """``tf.compat.v1.nn.bidirectional_dynamic_rnn``: returns ``((output_fw, output_bw), (state_fw, state_bw))``."""
    return run_dynamic(("_fw", "_bw"), False, **locals())[0]


def run_dynamic(
    sides: tuple[str, ...],
    training: bool,
    inputs: Nest,
    sequence_length: Any,
    dtype: Any,
    swap_memory: bool,
    time_major: bool,
    resets: Any,
    compile: bool,
    engine: Engine | str | None,
    **others: Any,
) -> tuple[tuple[Nest, Nest], Callable[[Nest], dict[str, Nest]]]:
    """The result and its pullback. ``sides`` are the suffixes of the arguments that each direction has for itself."""
    cells = [checked_cell(f"cell{side}", others[f"cell{side}"]) for side in sides]
    x, steps, rows = sequences(inputs, time_major)
    lengths = None
    if sequence_length is not None:
        lengths = checked_lengths("sequence_length", sequence_length, steps, rows, TypeError)
    names = [f"initial_state{side}" for side in sides]
    states = [_initial_state(name, others[name], cell, rows, dtype) for name, cell in zip(names, cells)]
    # About the square root of T, and a power of two, so that few primitives serve every T.
    interval = 1 << steps.bit_length() // 2 if training and swap_memory else 0
    resets = checked_flags("resets", resets, steps, rows, time_major)
    batch = Batch(steps, rows, lengths, bool(time_major), checked_engine(engine), interval, resets)
    if len(cells) == 2 and _run_together(*cells):
        outputs, finals, back = run_fused(cells, "bidirectional_concat", x, states, batch, training)
    else:
        with one_loop():
            outputs, finals, back = _apart(cells, x, states, partial(_run, batch, training, compile))
    outputs = in_order(time_major, outputs)

    def gradients(d_result: Nest) -> dict[str, Nest]:
        d_outputs, d_finals = d_result if len(cells) == 2 else ([part] for part in d_result)
        dx, d_states, d_weights = back(in_order(time_major, d_outputs), d_finals)
        by_cell = {f"cell{side}": gradient for side, gradient in zip(sides, d_weights)}
        return by_cell | {"inputs": in_order(time_major, dx)} | dict(zip(names, d_states))

    return (tuple(outputs), tuple(finals)) if len(cells) == 2 else (outputs[0], finals[0]), gradients


def _initial_state(name: str, given: Nest, cell: Any, rows: int, dtype: Any) -> Nest:
    if given is None and dtype is None:
        raise mismatch("dtype", f"a data type, as there is no {name}", None)
    state = nest.arrays(name, initial_state_of(cell, rows, dtype) if given is None else given)
    for leaf in nest.flatten(state):
        if leaf.ndim and len(leaf) != rows:
            raise mismatch(name, f"arrays of N = {rows} rows", f"shape {leaf.shape}")
    return state


def _run_together(first: Any, second: Any) -> bool:
    """Whether two cells can be the directions of one primitive. That copies the weights, as reordering gates does."""
    if not all(isinstance(cell, BuiltinCell) and is_unchanged(cell) for cell in (first, second)):
        return False
    return bool(
        first._cell.kind != "vanilla_rnn" and (first._cell, first._shapes(0)) == (second._cell, second._shapes(0))
    )


def _apart(
    cells: list[Any], x: Nest, states: list[Nest], run: Callable[[bool, Any, Nest, Nest], StepResult]
) -> StepResult:
    sides = [run(d == 1, cell, x, state) for d, (cell, state) in enumerate(zip(cells, states))]

    def pullback(d_outputs: Nest, d_states: Nest) -> tuple[Nest, Nest, Nest]:
        dx, d_initial, d_weights = zip(*(side.pullback(dy, ds) for side, dy, ds in zip(sides, d_outputs, d_states)))
        return dx[0] if len(dx) == 1 else nest.map_leaves(np.add, *dx), d_initial, d_weights

    return StepResult([side.output for side in sides], [side.state for side in sides], pullback)


def _run(batch: Batch, training: bool, compiles: bool, backwards: bool, cell: Any, x: Nest, state: Nest) -> StepResult:
    """One cell over all the steps. A stack goes layer by layer, so that its built-in cells run as primitives."""
    inner = partial(_run, batch, training, compiles, backwards)
    if isinstance(cell, MultiRNNCell) and is_unchanged(cell):
        return cell._chain(inner, x, state)
    if isinstance(cell, Wrapper) and is_unchanged(cell) and cell._takes_sequences:
        return _without_padding(batch, cell._around(inner, x, state, 2, training))
    if not (isinstance(cell, BuiltinCell) and is_unchanged(cell)):
        if compiles:
            return compiled_scan(cell, x, state, batch, training, backwards=backwards)
        return _in_the_loop(batch, training, backwards, cell, x, state)
    (y,), (final,), back = run_fused([cell], "right2left" if backwards else "left2right", x, [state], batch, training)

    def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        dx, (d_initial,), (d_weights,) = back([dy], [d_state])
        return dx, d_initial, d_weights

    return StepResult(y, final, pullback)


def _without_padding(batch: Batch, applied: StepResult) -> StepResult:
    valid = batch.valid()
    y, final, back = applied
    return StepResult(select(valid, y, None), final, lambda dy, d_state: back(select(valid, dy, None), d_state))


def _in_the_loop(batch: Batch, training: bool, backwards: bool, cell: Any, x: Nest, state: Nest) -> StepResult:
    if not batch.steps:
        dtype = nest.flatten((state, x))[0].dtype
        empty = zeros(cell.output_size, (0, batch.rows), dtype)
        dx = nest.map_leaves(np.zeros_like, x)
        return StepResult(empty, nest.map_leaves(np.copy, state), lambda _, d_state: (dx, d_state, None))

    def turned(arrays: Nest) -> Nest:
        return nest.map_leaves(batch.mirrored, arrays) if backwards and arrays is not None else arrays

    step = partial(apply_step, cell, training=training)
    loop = partial(scan_for_training, cell) if training else scan
    y, final, back = loop(step, turned(x), state, batch.valid(), False, turned(batch.restarts(backwards)))

    def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        dx, d_initial, d_weights = back(turned(dy), d_state)
        return turned(dx), d_initial, d_weights

    return StepResult(turned(y), final, pullback)
