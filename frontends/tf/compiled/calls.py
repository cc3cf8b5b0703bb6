"""A cell or a step function with its arguments, in the flat form in which a ``Cell`` has them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import Unimplemented, mismatch
from rnnl.base.nests import Nest
from rnnl.cells.recording.records import UserStep
from rnnl.cells.tracing.trace import Example, Leaf
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.shared.signatures import signature_of
from rnnl.frontends.tf.cells.base import MultiRNNCell
from rnnl.frontends.tf.cells.wrappers import MaskRequest, MasksFrom, Wrapper
from rnnl.frontends.tf.compiled.substitution import ItemKey, substituted
from rnnl.frontends.tf.stepping.loop import checked_items
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import DATA_TYPES, F32, DType, is_float

_HOLDERS = MultiRNNCell, Wrapper  # of other cells
_ARRAYS = np.ndarray, np.generic


class StepWeights:
    """The float arrays in the ``weights`` of a cell or a function."""

    def __init__(self, owner: Any, is_named: bool = False) -> None:
        self._nest = _weights_of(owner)
        leaves: list[Any] = []
        nests.outline(self._nest, leaves)
        self.arrays = [leaf for leaf in leaves if _is_float_array(leaf)]
        # Only gradients need the names, and the nest may have changed by the time of the pullback.
        self._form, self._leaves = nests.flattened("weights", self._nest) if is_named else (None, {})
        self._names = [name for name, leaf in self._leaves.items() if _is_float_array(leaf)] if is_named else []

    def nested(self, gradients: list[Array | None]) -> Nest:
        return nests.rebuilt(self._form, dict.fromkeys(self._leaves) | dict(zip(self._names, gradients)))

    def is_same(self, other: StepWeights) -> bool:
        return len(self.arrays) == len(other.arrays) and all(map(operator.is_, self.arrays, other.arrays))

    def entries(self) -> dict[ItemKey, int]:
        """The position of each array in ``arrays``, by its place in the nest."""

        def visit(form: Any, container: Nest) -> Iterator[tuple[ItemKey, int]]:
            for key, part in zip(form.keys, form.parts) if isinstance(form, nests.Form) else ():
                yield from visit(part, container[key])
                if part in self._names:
                    yield (id(container), key), self._names.index(part)

        return dict(visit(self._form, self._nest))


def _weights_of(owner: Any) -> Nest:
    if isinstance(owner, _HOLDERS) and not hasattr(owner, "weights"):
        return _weights_of(owner.cell) if isinstance(owner, Wrapper) else tuple(map(_weights_of, owner._cells))
    return getattr(owner, "weights", None)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, _ARRAYS) and (value.dtype is F32 or is_float(value.dtype)) and value.size > 0


@functools.lru_cache(maxsize=64)
def _weight_names(count: int) -> list[str]:
    return [f"weights.{position}" for position in range(count)]


class StepCall:
    """A step and its arguments, all flat. ``constants`` is None for a cell, whose state may be any nest."""

    def __init__(self, owner: Any, x: Nest, state: Nest, constants: tuple[Nest, ...] | None, training: bool) -> None:
        self.owner = owner
        self.name = getattr(owner, "__name__", None) or type(owner).__name__
        self._x_nest = x
        self._state_nest = state
        self._constants_nest = constants
        self._extras = nest.flatten(constants) if constants else []  # the constants, arrays or not
        self.x = nest.flatten(x)
        self.states = nest.flatten(state)
        self.steps, self.rows = self.x[0].shape[:2]
        self.constants = [np.asarray(leaf) for leaf in self._extras if hasattr(leaf, "__array__")] if constants else []
        for leaf in self.states:
            if leaf.shape[:1] != (self.rows,):
                raise Unimplemented(
                    f"{self.name}: a state of shape {leaf.shape}, which all the rows share, cannot be compiled; give "
                    f"it a first axis of N = {self.rows}, or pass it in with the inputs"
                )
        self.weights = StepWeights(owner, training)

    def key(self, has_rows: tuple[bool, ...]) -> Hashable:
        """A key that is equal for calls with equal examples. ``has_rows`` tells which constants have an axis N."""
        facts: list[Hashable] = [len(self.x), len(self.states), has_rows]
        for skipped, leaves in ((2, self.x), (1, self.states), (0, self.weights.arrays)):
            for leaf in leaves:
                facts += leaf.shape[skipped:], leaf.dtype
        for leaf, own in zip(self.constants, has_rows):
            facts += leaf.shape[own:], leaf.dtype
        return tuple(facts)

    def with_constants(self, arrays: list[Any], keeps_others: bool) -> Nest:
        """The nest of constants with ``arrays`` for its arrays. Its other leaves stay, or become None."""
        given = iter(arrays)
        others = self._extras if keeps_others else [None] * len(self._extras)
        leaves = [next(given) if hasattr(leaf, "__array__") else other for leaf, other in zip(self._extras, others)]
        return nest.pack(self._constants_nest or (), leaves)

    def step(self, x: list[Any], states: list[Any], constants: list[Any]) -> tuple[Nest, list[Any]]:
        state = nest.pack(self._state_nest, states)
        if self._constants_nest is not None:
            state = state + self.with_constants(constants, keeps_others=True)
        output, new_state = checked_items("a step", self.owner(nest.pack(self._x_nest, x), state), 2)
        return output, nest.flatten(new_state)

    def for_scanner(self, masks: list[Array], has_rows: tuple[bool, ...], widens: bool) -> tuple[list[Array], ...]:
        """The scanner's four nests. Dropout's masks join x, and the constants that have no rows join the weights."""
        x = self.x
        if widens:
            x = [leaf.astype(F32, copy=False) if leaf.dtype in DATA_TYPES else leaf for leaf in x]
        if masks:
            x = x + [mask.astype(x[0].dtype) for mask in masks]
        weights = self.weights.arrays.copy()
        by_row: list[Array] = []
        for leaf, own in zip(self.constants, has_rows):
            (by_row if own else weights).append(leaf)
        return x, self.states, weights, by_row


class ResultTypes(NamedTuple):
    """The types of a step's results on plain arrays."""

    outputs: list[DType]
    states: list[DType]
    widens: bool  # an output is more exact than a narrow input, whose type the primitive would give it


class AdaptedStep:
    """A call's step with the signature of a ``Cell``'s, if these constants have rows, and what its last run showed."""

    def __init__(self, call: StepCall, has_rows: tuple[bool, ...], training: bool) -> None:
        self.has_rows = has_rows
        self.draws: list[MaskRequest] = []  # the masks that the step asked for
        self.output: Nest = None  # the structure of the step's output
        self._call = call
        self._training = training
        self._substitutes = training and bool(call.weights.arrays)

    @property
    def step(self) -> UserStep:
        """It is not kept, as that would make a cycle, which holds the call's arrays until Python collects it."""
        call = self._call
        weights = dict(zip(_weight_names(len(call.weights.arrays)), call.weights.arrays))
        key = self._training, call.key(self.has_rows)
        return UserStep(call.owner, self._run, key, self._example, weights, call.steps)

    def _example(self) -> Example:
        signature, _, arrays = signature_of(*self._call.for_scanner([], self.has_rows, False))
        example = signature.example
        # The step sees float64 as that, as it may build its weights in the type of its input.
        leaves = [leaf._replace(dtype=array.dtype) for leaf, array in zip(example.leaves, arrays)]
        return example._replace(leaves=tuple(leaves))

    def _run(self, x: list[Any], states: list[Any], weights: list[Any], constants: list[Any]) -> Any:
        call = self._call
        draws: list[MaskRequest] = []

        def mask(draw: MaskRequest) -> Any:
            leaf = Leaf(f"src_layer.{len(x) + len(draws)}", draw.shape, np.dtype(bool))
            draws.append(draw)
            return x[0].recorder.new_input(leaf)

        if self.has_rows:
            shared, by_row = iter(weights[len(call.weights.arrays) :]), iter(constants)
            constants = [next(by_row if own else shared) for own in self.has_rows]
        with MasksFrom(mask):
            if self._substitutes:
                with substituted(call.owner, call.weights.arrays, weights, call.weights.entries()):
                    output, new = call.step(x, states, constants)
            else:
                output, new = call.step(x, states, constants)
        if len(new) != len(states):
            raise mismatch("the new state", f"{len(states)} arrays", len(new))
        self.draws = draws
        self.output = nest.pack(output, itertools.repeat(0))
        return nest.flatten(output), new
