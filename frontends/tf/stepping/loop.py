"""The general loop over time, for any step, and its gradient. Sequences here are time-major."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.tf.stepping.snapshot import Snapshot
from rnnl.frontends.tf.stepping.tensor_array import TensorArray, tensor_array_grad
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import is_float, present, swap_unless, tensor

# From the gradients of the output and the new state to those of the input, the state and the weights.
Pullback = Callable[[Nest, Nest], tuple[Nest, Nest, Nest]]

# Variational dropout's masks for this call of a loop, however deep in other cells their wrappers lie.
LOOP_MASKS: ContextVar[dict[object, Array]] = ContextVar("rnnl.frontends.tf.loop_masks")


class OneLoop:
    """The scope of one call of a loop, in which variational dropout keeps its masks."""

    def __enter__(self) -> None:
        self._token = LOOP_MASKS.set({})

    def __exit__(self, *_: object) -> None:
        LOOP_MASKS.reset(self._token)


class StepResult(NamedTuple):
    """What a step gives, or a whole sequence of them. Only in training may the pullback be called."""

    output: Nest
    state: Nest
    pullback: Pullback


def sequences(inputs: Nest, time_major: bool) -> tuple[Nest, int, int]:
    """The inputs as time-major arrays, with T and N."""
    if type(inputs) is np.ndarray and inputs.ndim >= 3:  # the usual call, by a shorter way
        x = swap_unless(time_major, tensor("inputs", inputs))
        return x, len(x), x.shape[1]
    leaves = [tensor("inputs", leaf) for leaf in nest.flatten(inputs)]
    shapes = [leaf.shape for leaf in leaves]
    if not leaves or min(map(len, shapes)) < 3:
        raise mismatch("inputs", "arrays of at least 3 axes", f"shapes {shapes}")
    if len({shape[:2] for shape in shapes}) > 1:
        raise mismatch("inputs", "the same T and N in every array", f"shapes {shapes}")
    leaves = [swap_unless(time_major, leaf) for leaf in leaves]
    return nest.pack(inputs, leaves), leaves[0].shape[0], leaves[0].shape[1]


def in_order(time_major: bool, arrays: Nest) -> Nest:
    """The arrays with T and N swapped, unless ``time_major``."""
    return arrays if time_major else nest.map_leaves(lambda leaf: leaf.swapaxes(0, 1), arrays)


def no_pullback(output: Nest, state: Nest) -> tuple[Nest, Nest, Nest]:
    raise AssertionError("only a training pass has gradients")


def apply_step(step: Any, inputs: Nest, state: Nest, training: bool) -> StepResult:
    """One call of a cell or a step function, by way of its ``vjp`` in training."""
    if training and not callable(getattr(step, "vjp", None)):
        raise TypeError(f"{step!r} has no derivative: give it a vjp(inputs, state) -> ((output, new_state), pullback)")
    result, pullback = (
        checked_items("vjp", step.vjp(inputs, state), 2) if training else (step(inputs, state), no_pullback)
    )
    output, new_state = checked_items("a step", result, 2)
    return StepResult(output, new_state, lambda dy, ds: checked_items("a step's pullback", pullback(dy, ds), 3))


def checked_items(name: str, result: Any, count: int) -> Any:
    """What a user's function has returned, which must be so many things."""
    if not isinstance(result, (tuple, list)) or len(result) != count:
        raise TypeError(f"{name} must return a tuple of {count}, not this {type(result).__name__}")
    return result


def scan(
    step: Callable[[Nest, Nest], StepResult],
    inputs: Nest,
    state: Nest,
    valid: Array | None,
    repeats: bool,
    restarts: Array | None,
) -> StepResult:
    """The result of T > 0 steps.

    Where ``valid`` (T, N) is false the state stays, and the output is zero or ``repeats`` the last one.
    Before the steps in ``restarts`` (T, N), the state and the output to repeat become zeros.
    """
    sources = [_unstacked(_without_nan(leaf, valid)) for leaf in nest.flatten(inputs)]
    count = sources[0].size()
    tape: list[tuple[Pullback, Nest]] = []  # with zeros in the step's own structure of the state
    results: list[TensorArray] = []
    output: Nest = None
    for t in range(count):
        rows = None if valid is None else valid[t]
        if restarts is not None:
            state = select(~restarts[t], state, None)
            output = select(~restarts[t], output, None) if t else None
        applied = step(nest.pack(inputs, [source.read(t) for source in sources]), state)
        if not t:
            output = nest.map_leaves(np.zeros_like, nest.arrays("output", applied.output))
            results = [TensorArray(leaf.dtype, count) for leaf in nest.flatten(output)]
        new_output = nest.shaped_like(f"the output of step {t}", output, applied.output)
        output = select(rows, new_output, output if repeats else None)
        state = select(rows, nest.shaped_like(f"the new state of step {t}", state, applied.state), state)
        for result, leaf in zip(results, nest.flatten(output)):
            result.write(t, leaf)
        tape.append((applied.pullback, nest.pack(applied.state, itertools.repeat(0))))
    differentiations = itertools.count()

    def pullback(d_outputs: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        d_state = nest.map_leaves(present, d_state)
        name = f"gradients_{next(differentiations)}"
        d_sources = _accumulators(sources, name)
        d_results = _accumulators(results, name)
        for accumulator, leaf in zip(d_results, nest.flatten(d_outputs)):
            accumulator.unstack(leaf)
        x = nest.map_leaves(lambda leaf: leaf[0], inputs)
        d_weights = _Sums(name)
        for t in reversed(range(count)):
            rows = None if valid is None else valid[t]
            back, layout = tape[t]
            dy = nest.pack(output, [accumulator.read(t) for accumulator in d_results])
            continuing = None if restarts is None else ~restarts[t]
            if repeats and rows is not None and t:
                _add(d_results, t - 1, select(continuing, select(~rows, dy, None), None))
            dx, ds, dw = back(select(rows, dy, None), nest.pack(layout, nest.flatten(select(rows, d_state, None))))
            _add(d_sources, t, select(rows, nest.gradient_of("the gradient of a step's input", x, dx), None))
            d_state = select(rows, nest.gradient_of("the gradient of a step's state", state, ds), d_state)
            d_state = select(continuing, d_state, None)
            d_weights.add(dw)
        return nest.pack(inputs, [accumulator.stack() for accumulator in d_sources]), d_state, d_weights.total()

    return StepResult(nest.pack(output, [result.stack() for result in results]), state, pullback)


def scan_for_training(
    owner: Any, step: Callable[[Nest, Nest], StepResult], inputs: Nest, state: Nest, *rest: Any
) -> StepResult:
    """``scan``, with a pullback that no later change reaches, of the arguments, the results or ``owner``'s arrays."""
    output, final, back = scan(step, inputs, nest.map_leaves(np.copy, state), *rest)
    snapshot = Snapshot(owner)

    def pullback(d_outputs: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
        with snapshot.restored():
            return back(d_outputs, d_state)

    return StepResult(output, nest.map_leaves(np.copy, final), pullback)


class _Sums:
    """The gradients of what every step reads, such as weights."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._first: Nest = None
        self._sums: list[TensorArray] = []

    def add(self, gradients: Nest) -> None:
        leaves = [tensor("the gradient of a weight", leaf) for leaf in nest.flatten(gradients) if leaf is not None]
        if self._first is None:
            self._first = gradients
            self._sums = _accumulators([TensorArray(leaf.dtype, 1) for leaf in leaves], self._source)
        if len(leaves) != len(self._sums):
            raise mismatch("the gradients of the weights", f"{len(self._sums)} arrays from every step", len(leaves))
        _add(self._sums, 0, leaves)

    def total(self) -> Nest:
        sums = (accumulator.read(0) for accumulator in self._sums)
        return nest.map_leaves(lambda leaf: None if leaf is None else next(sums), self._first)


def _unstacked(sequence: Array) -> TensorArray:
    return TensorArray(sequence.dtype, len(sequence)).unstack(sequence)


def _accumulators(arrays: Sequence[TensorArray], source: str) -> list[TensorArray]:
    return [tensor_array_grad(array, array.flow, source)[0] for array in arrays]


def _add(accumulators: Sequence[TensorArray], index: int, gradients: Nest) -> None:
    for accumulator, leaf in zip(accumulators, nest.flatten(gradients)):
        accumulator.write(index, leaf)


def _spread(flags: Array, over: Array) -> Array:
    if over.shape[: flags.ndim] != flags.shape:
        raise mismatch("the outputs and states of a masked step", f"N = {flags.shape[-1]} rows", f"shape {over.shape}")
    return flags.reshape(flags.shape + (1,) * (over.ndim - flags.ndim))


def _without_nan(sequence: Array, valid: Array | None) -> Array:
    """The sequence with zeros for its masked NaNs and infinities, which would spoil the weights' gradients."""
    if valid is None or not is_float(sequence.dtype):
        return sequence
    return np.where(_spread(valid, sequence) | np.isfinite(sequence), sequence, sequence.dtype.type(0))


def select(rows: Array | None, then: Nest, otherwise: Nest) -> Nest:
    """``then`` in the rows that are true, and ``otherwise`` in the rest. None stands for all rows, and for zeros."""
    if rows is None:
        return then
    if otherwise is None:
        return nest.map_leaves(lambda leaf: np.where(_spread(rows, leaf), leaf, leaf.dtype.type(0)), then)
    return nest.map_leaves(lambda leaf, other: np.where(_spread(rows, leaf), leaf, other), then, otherwise)
