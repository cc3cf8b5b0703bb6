"""TraceCache cells and step functions at each call, with their arguments in the form that a ``Cell`` has them."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import Error, Unimplemented, mismatch
from rnnl.cells.recording.lost_gradients import unknown_gradients
from rnnl.cells.recording.records import Match, TraceCache, Unsteady, UserStep
from rnnl.cells.tracing.trace import Example, Leaf
from rnnl.cells.tracing.tracer import Oversized
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks
from rnnl.frontends.shared.array_scanner import Arguments
from rnnl.frontends.tf.cells.base import MultiRNNCell
from rnnl.frontends.tf.cells.wrappers import Draw, Wrapper, masks_from
from rnnl.frontends.tf.compiled.lending import Entry, lent
from rnnl.frontends.tf.stepping.loop import apply_step
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import DATA_TYPES, F32, DType, is_float
from rnnl.frontends.tf.support.nest import Nest

_MAX_READINGS = 16  # of which constants have rows
_KEPT_READINGS = 64


class Weights:
    """The float arrays in the ``weights`` of a cell or a function."""

    def __init__(self, owner: Any) -> None:
        self._nest = _weights_of(owner)
        self._form, self._leaves = nests.flattened("weights", self._nest)
        self._names = [name for name, it in self._leaves.items() if _is_array(it) and is_float(it.dtype) and it.size]
        self.arrays = [self._leaves[name] for name in self._names]

    def nested(self, gradients: list[Array | None]) -> Nest:
        return nests.rebuilt(self._form, dict.fromkeys(self._leaves) | dict(zip(self._names, gradients)))

    def is_same(self, other: Weights) -> bool:
        return len(self.arrays) == len(other.arrays) and all(map(operator.is_, self.arrays, other.arrays))

    def entries(self) -> dict[Entry, int]:
        """Where each array lies in the nest."""

        def visit(form: Any, container: Nest) -> Iterator[tuple[Entry, int]]:
            for key, part in zip(form.keys, form.parts) if isinstance(form, nests.Form) else ():
                yield from visit(part, container[key])
                if part in self._names:
                    yield (id(container), key), self._names.index(part)

        return dict(visit(self._form, self._nest))


def _weights_of(owner: Any) -> Nest:
    if isinstance(owner, MultiRNNCell | Wrapper) and not hasattr(owner, "weights"):
        return _weights_of(owner.cell) if isinstance(owner, Wrapper) else tuple(map(_weights_of, owner._cells))
    return getattr(owner, "weights", None)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


class Call:
    """A step and its arguments, all flat. ``constants`` is None for a cell, whose state may be any nest."""

    def __init__(self, owner: Any, x: Nest, state: Nest, constants: tuple[Nest, ...] | None) -> None:
        self.owner, self.name = owner, getattr(owner, "__name__", type(owner).__name__)
        self._likes, self._extras = (x, state, constants), nest.flatten(constants or ())
        self.x, self.states = nest.flatten(x), nest.flatten(state)
        self.steps, self.rows = self.x[0].shape[:2]
        self.constants = [np.asarray(leaf) for leaf in self._extras if hasattr(leaf, "__array__")]
        for leaf in self.states:
            if leaf.shape[:1] != (self.rows,):
                raise Unimplemented(
                    f"{self.name}: a state of shape {leaf.shape}, which all the rows share, cannot be compiled; give "
                    f"it a first axis of N = {self.rows}, or pass it in with the inputs"
                )
        self.weights = Weights(owner)

    def key(self, has_rows: tuple[bool, ...]) -> Hashable:
        """Equal keys give equal examples. ``has_rows`` says of each constant whether its first axis is N."""
        shapes = [leaf.shape[2:] for leaf in self.x] + [leaf.shape[1:] for leaf in self.states]
        shapes += [leaf.shape[1:] if own else leaf.shape for leaf, own in zip(self.constants, has_rows)]
        shapes += [leaf.shape for leaf in self.weights.arrays]
        types = [leaf.dtype for leaf in (*self.x, *self.states, *self.constants, *self.weights.arrays)]
        return len(self.x), len(self.states), has_rows, *shapes, *types

    def with_constants(self, arrays: list[Any], keeps_others: bool) -> Nest:
        given = iter(arrays)
        leaves = [next(given) if hasattr(it, "__array__") else it if keeps_others else None for it in self._extras]
        return nest.pack(self._likes[2] or (), leaves)

    def step(self, x: list[Any], states: list[Any], constants: list[Any]) -> tuple[Nest, list[Any]]:
        state = nest.pack(self._likes[1], states)
        state = state if self._likes[2] is None else state + self.with_constants(constants, True)
        output, new_state, _ = apply_step(self.owner, nest.pack(self._likes[0], x), state, False)
        return output, nest.flatten(new_state)

    def arguments(self, masks: list[Array], has_rows: tuple[bool, ...], widens: bool, **options: Any) -> Arguments:
        """Dropout's masks come with x, and the constants that the rows share with the weights."""
        x = [leaf.astype(F32, copy=False) if widens and leaf.dtype in DATA_TYPES else leaf for leaf in self.x]
        x += [mask.astype(x[0].dtype) for mask in masks]
        weights = self.weights.arrays + [leaf for leaf, own in zip(self.constants, has_rows) if not own]
        return Arguments(x, self.states, weights, list(itertools.compress(self.constants, has_rows)), **options)


class Rehearsal(NamedTuple):
    """What one step on plain arrays has shown."""

    outputs: list[DType]
    states: list[DType]

    @property
    def widens(self) -> bool:
        """Whether an output is more exact than a narrow input, whose type the primitive would give it."""
        return any(dtype.itemsize >= F32.itemsize for dtype in self.outputs)


class Reading:
    """The step of a call as a ``Cell`` would have it, if these constants have rows, and what its last run showed."""

    def __init__(self, call: Call, has_rows: tuple[bool, ...], training: bool) -> None:
        self.has_rows = has_rows
        self.draws: list[Draw] = []
        self.output: Nest = None  # its structure
        self._call = call
        self._lends = training and bool(call.weights.arrays)
        weights = {f"weights.{position}": array for position, array in enumerate(call.weights.arrays)}
        self.step = UserStep(call.owner, self._run, (training, call.key(has_rows)), self._example, weights, call.steps)

    def _example(self) -> Example:
        options = dict.fromkeys(("lengths", "mask", "resets", "reverse", "engine"))
        given = self._call.arguments([], self.has_rows, False, **options)
        example = given.signature.example
        # The step sees float64 as that, as it may build its weights in the type of its input.
        leaves = [leaf._replace(dtype=given.arrays[leaf.name].dtype) for leaf in example.leaves]
        return example._replace(leaves=tuple(leaves))

    def _run(self, x: list[Any], states: list[Any], weights: list[Any], constants: list[Any]) -> Any:
        call, draws = self._call, list[Draw]()
        sources = iter(weights[len(call.weights.arrays) :]), iter(constants)

        def mask(draw: Draw) -> Any:
            leaf = Leaf(f"src_layer.{len(x) + len(draws)}", draw.shape, np.dtype(bool))
            draws.append(draw)
            return x[0].recorder.new_input(leaf)

        lending: Any = contextlib.nullcontext()
        if self._lends:
            lending = lent(call.owner, call.weights.arrays, weights, call.weights.entries())
        with lending, masks_from(mask):
            output, new = call.step(x, states, [next(sources[own]) for own in self.has_rows])
        if len(new) != len(states):
            raise mismatch("the new state", f"{len(states)} arrays", len(new))
        self.draws = draws
        self.output = nest.pack(output, itertools.repeat(0))
        return nest.flatten(output), new


class Recorded(NamedTuple):
    call: Call
    reading: Reading
    record: Match
    rehearsal: Rehearsal
    unknown: set[str]  # the weights whose gradient is not known


_records = TraceCache()
_readings: dict[Hashable, tuple[bool, ...]] = {}  # the last that could be traced, by the key of the likeliest


def recorded(owner: Any, x: Nest, state: Nest, constants: tuple[Nest, ...] | None, training: bool) -> Recorded:
    with forks.lock:  # in training, the step holds stand-ins for its weights while it runs
        call = Call(owner, x, state, constants)
        try:
            found = _first_reading(call, training)
        except (Unsteady, Oversized):
            raise
        except Exception as error:
            _build_plainly(call, error)
            found = None
        if not found or not call.weights.is_same(Weights(owner)):  # the step has built its weights
            call.weights = Weights(owner)
            found = _first_reading(call, training)
            if training and not call.weights.is_same(Weights(owner)):
                raise Unimplemented(
                    f"{call.name}: the gradient of weights that are new arrays each time they are read cannot be "
                    "compiled; list the very arrays that the step reads in weights"
                )
        reading, record = found
        kept = record.cached.kept
        rehearsal = kept.get(Rehearsal) or kept.setdefault(Rehearsal, _rehearse(call))
    unknown = unknown_gradients(call.name, reading.step, record, is_lent=True) if training else set()
    return Recorded(call, reading, record, rehearsal, unknown)


def _build_plainly(call: Call, error: Exception) -> None:
    """Let a step that failed on stand-ins build its weights from real data. If it builds none, the failure stands."""
    before = Weights(call.owner)
    try:
        _rehearse(call)
    except Exception as own:
        # A refusal names the cause better, as of a branch on an array. Otherwise the plain step's own error does.
        raise (error if isinstance(error, Unimplemented) else own) from None
    if len(Weights(call.owner).arrays) <= len(before.arrays):
        raise error


def _rehearse(call: Call) -> Rehearsal:
    x = [leaf[0].copy() if call.steps else np.zeros(leaf.shape[1:], leaf.dtype) for leaf in call.x]
    with masks_from(lambda draw: np.ones(draw.shape, bool)), np.errstate(all="ignore"):
        output, new = call.step(x, *([leaf.copy() for leaf in part] for part in (call.states, call.constants)))
    outputs = [leaf.dtype for leaf in nest.flatten(nest.arrays("output", output))]
    return Rehearsal(outputs, [leaf.dtype for leaf in nest.shaped_like("the new state", call.states, new)])


def _first_reading(call: Call, training: bool) -> tuple[Reading, Match]:
    """A constant whose first axis is N long may have rows, or be so by chance. Any reading that traces is right."""
    choices = [
        (leaf.ndim > 1, leaf.ndim == 1) if leaf.shape[:1] == (call.rows,) else (False,) for leaf in call.constants
    ]
    readings = list(itertools.islice(itertools.product(*choices), _MAX_READINGS))
    key = call.key(readings[0]) if len(readings) > 1 else None
    errors = {}
    for has_rows in sorted(readings, key=lambda has_rows: has_rows != _readings.get(key)):
        reading = Reading(call, has_rows, training)
        try:
            record = _records.match(reading.step)
        except Unsteady:
            raise
        except Error as error:
            errors[has_rows] = error
            continue
        if errors:
            if len(_readings) >= _KEPT_READINGS:
                _readings.clear()
            _readings[key] = has_rows
        return reading, record
    raise errors[readings[0]]
