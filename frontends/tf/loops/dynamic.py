"""dynamic_rnn and bidirectional_dynamic_rnn: built-in cells go to the primitives, and others too, if compiled."""

from __future__ import annotations

import operator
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
    OneLoop,
    StepResult,
    apply_step,
    in_order,
    scan,
    scan_for_training,
    select,
    sequences,
)
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import checked_flags, checked_lengths, present, tensor
from rnnl.frontends.tf.support.layer import Batch

Differentiable = tuple[tuple[Nest, Nest], Callable[[Nest], dict[str, Nest]]]  # a loop's result, and its pullback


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
    options = inputs, sequence_length, dtype, swap_memory, time_major, resets, compile, engine
    return _run_sides([("", cell, initial_state)], False, *options)[0]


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


def run_dynamic(suffixes: tuple[str, ...], training: bool, **arguments: Any) -> Differentiable:
    """The result and its pullback. ``suffixes`` end the names of the arguments that each direction has for itself."""
    sides = [(suffix, arguments[f"cell{suffix}"], arguments[f"initial_state{suffix}"]) for suffix in suffixes]
    names = "inputs", "sequence_length", "dtype", "swap_memory", "time_major", "resets", "compile", "engine"
    return _run_sides(sides, training, *[arguments[name] for name in names])


def _run_sides(
    sides: list[tuple[str, Any, Nest]],
    training: bool,
    inputs: Nest,
    sequence_length: Any,
    dtype: Any,
    swap_memory: bool,
    time_major: bool,
    resets: Any,
    compile: bool,
    engine: Engine | str | None,
) -> Differentiable:
    """``sides`` has each direction's suffix, cell and initial state."""
    cells = [checked_cell("cell" + suffix, cell) for suffix, cell, _ in sides]
    x, steps, rows = sequences(inputs, time_major)
    lengths = None
    if sequence_length is not None:
        lengths = checked_lengths("sequence_length", sequence_length, steps, rows, TypeError)
    states = [_initial_state("initial_state" + suffix, given, cell, rows, dtype) for suffix, cell, given in sides]
    # About the square root of T, and a power of two, so that few primitives serve every T.
    interval = 1 << steps.bit_length() // 2 if training and swap_memory else 0
    resets = checked_flags("resets", resets, steps, rows, time_major)
    batch = Batch(steps, rows, lengths, bool(time_major), checked_engine(engine), interval, resets)
    if _is_builtin(cells[0]) if len(cells) == 1 else _run_together(*cells):
        direction = "left2right" if len(cells) == 1 else "bidirectional_concat"
        outputs, finals, back = run_fused(cells, direction, x, states, batch, training)
    else:
        with OneLoop():
            outputs, finals, back = _apart(cells, x, states, partial(_run, batch, training, compile))
    outputs = in_order(time_major, outputs)

    def gradients(d_result: Nest) -> dict[str, Nest]:
        d_outputs, d_finals = d_result if len(cells) == 2 else ([part] for part in d_result)
        dx, d_states, d_weights = back(in_order(time_major, d_outputs), d_finals)
        by_cell = {f"cell{suffix}": gradient for (suffix, _, _), gradient in zip(sides, d_weights)}
        names = [f"initial_state{suffix}" for suffix, _, _ in sides]
        return by_cell | {"inputs": in_order(time_major, dx)} | dict(zip(names, d_states))

    return (tuple(outputs), tuple(finals)) if len(cells) == 2 else (outputs[0], finals[0]), gradients


def _initial_state(name: str, given: Nest, cell: Any, rows: int, dtype: Any) -> Nest:
    if given is None and dtype is None:
        raise mismatch("dtype", f"a data type, as there is no {name}", None)
    state = initial_state_of(cell, rows, dtype) if given is None else given
    leaves = []
    for leaf in nest.flatten(state):
        leaves.append(array := tensor(name, leaf))
        if array.ndim and len(array) != rows:
            raise mismatch(name, f"arrays of N = {rows} rows", f"shape {array.shape}")
    if isinstance(state, tuple) and len(state) == len(leaves) and all(map(operator.is_, state, leaves)):
        return state  # the usual one, which has nothing to convert and cannot change
    return nest.pack(state, leaves)


def _is_builtin(cell: Any) -> bool:
    return isinstance(cell, BuiltinCell) and is_unchanged(cell)


def _run_together(first: Any, second: Any) -> bool:
    """Whether two cells can be the directions of one primitive. That copies the weights, as reordering gates does."""
    if not (_is_builtin(first) and _is_builtin(second)):
        return False
    return bool(
        first._cell.kind != "vanilla_rnn" and (first._cell, first._shapes(0)) == (second._cell, second._shapes(0))
    )


def _apart(
    cells: list[Any], x: Nest, states: list[Nest], run: Callable[[bool, Any, Nest, Nest], StepResult]
) -> StepResult:
    sides, outputs, finals = [], [], []
    for d, cell in enumerate(cells):
        sides.append(side := run(d == 1, cell, x, states[d]))
        outputs.append(side.output)
        finals.append(side.state)

    def pullback(d_outputs: Nest, d_states: Nest) -> tuple[Nest, Nest, Nest]:
        dx, d_initial, d_weights = zip(*(side.pullback(dy, ds) for side, dy, ds in zip(sides, d_outputs, d_states)))
        return dx[0] if len(dx) == 1 else nest.map_leaves(np.add, *dx), d_initial, d_weights

    return StepResult(outputs, finals, pullback)


def _run(batch: Batch, training: bool, compiles: bool, backwards: bool, cell: Any, x: Nest, state: Nest) -> StepResult:
    """One cell over all the steps. A stack goes layer by layer, so that its built-in cells run as primitives."""
    inner = partial(_run, batch, training, compiles, backwards)
    if isinstance(cell, MultiRNNCell) and is_unchanged(cell):
        return cell._chain(inner, x, state)
    if isinstance(cell, Wrapper) and is_unchanged(cell) and cell._takes_sequences:
        return _without_padding(batch, cell._around(inner, x, state, 2, training))
    if not _is_builtin(cell):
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
        return StepResult(
            empty, nest.map_leaves(np.copy, state), lambda _, d_state: (dx, nest.map_leaves(present, d_state), None)
        )

    def turned(arrays: Nest) -> Nest:
        return nest.map_leaves(batch.mirrored, arrays) if backwards and arrays is not None else arrays

    step = partial(apply_step, cell, training=training)
    loop = partial(scan_for_training, cell) if training else scan
    y, final, back = loop(step, turned(x), state, batch.valid(), False, turned(batch.restarts(backwards)))

    def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        dx, d_initial, d_weights = back(turned(dy), d_state)
        return turned(dx), d_initial, d_weights

    return StepResult(turned(y), final, pullback)
