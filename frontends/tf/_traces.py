"""The traces of cells and step functions, each kept for as long as what its step reads stays the same."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells import nests
from rnnl.cells.errors import Error, Unimplemented
from rnnl.cells.tracing.trace import Trace, traced
from rnnl.engines.runtime import forks
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.own_cells.scans import Arguments, Scanner
from rnnl.frontends.tf import _nest as nest
from rnnl.frontends.tf._arrays import DATA_TYPES, F32, DType, is_float
from rnnl.frontends.tf._cells import MultiRNNCell
from rnnl.frontends.tf._loop import apply_step
from rnnl.frontends.tf._nest import Nest
from rnnl.frontends.tf._reach import Reach, Slot
from rnnl.frontends.tf._wrappers import Draw, Wrapper, masks_from

_KEPT_TRACES, _KEPT_SCANNERS = 32, 16
_MAX_READINGS = 16  # of which constants have rows


class Weights:
    """The float arrays in the ``weights`` of a cell or a function."""

    def __init__(self, owner: Any) -> None:
        self._nest = _weights_of(owner)
        self._form, self._leaves = nests.flattened("weights", self._nest)
        self._names = [name for name, it in self._leaves.items() if _is_array(it) and is_float(it.dtype) and it.size]
        self.arrays = [self._leaves[name] for name in self._names]
        self.key = self._form, *self._names

    def nested(self, gradients: list[Array]) -> Nest:
        return nests.rebuilt(self._form, dict.fromkeys(self._leaves) | dict(zip(self._names, gradients)))

    def slots(self) -> dict[Slot, int]:
        """Where each array lies in the nest."""

        def visit(form: Any, container: Nest) -> Iterator[tuple[Slot, int]]:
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
        self.look()

    def look(self) -> None:
        self.weights = Weights(self.owner)
        plain = [leaf for leaf in self._extras if not hasattr(leaf, "__array__")]
        self.reach = Reach((self.owner, plain), self.weights.arrays)

    def key(self, has_rows: tuple[bool, ...]) -> object:
        """Equal keys and facts give equal traces. ``has_rows`` says of each constant whether its first axis is N."""
        shapes = [leaf.shape[2:] for leaf in self.x] + [leaf.shape[1:] for leaf in self.states]
        for leaf, own in zip(self.constants, has_rows):
            shapes.append(("N", *leaf.shape[1:]) if own and leaf.shape[:1] == (self.rows,) else leaf.shape)
        types = [leaf.dtype for leaf in (*self.x, *self.states, *self.constants)]
        kinds = [hasattr(leaf, "__array__") for leaf in self._extras]
        return nests.flattened("arguments", self._likes)[0], shapes, types, kinds, self.weights.key

    def with_constants(self, arrays: list[Any], keeps_others: bool) -> Nest:
        given = iter(arrays)
        leaves = [next(given) if hasattr(it, "__array__") else it if keeps_others else None for it in self._extras]
        return nest.pack(self._likes[2] or (), leaves)

    def step(self, owner: Any, x: list[Any], states: list[Any], constants: list[Any]) -> tuple[Nest, list[Any]]:
        state = nest.pack(self._likes[1], states)
        state = state if self._likes[2] is None else state + self.with_constants(constants, True)
        output, new_state, _ = apply_step(owner, nest.pack(self._likes[0], x), state, False)
        return output, nest.flatten(new_state)

    def arguments(self, masks: list[Array], has_rows: tuple[bool, ...], widens: bool, **options: Any) -> Arguments:
        """Dropout's masks come with x, and the constants that the rows share with the weights."""
        x = [leaf.astype(F32, copy=False) if widens and leaf.dtype in DATA_TYPES else leaf for leaf in self.x]
        x += [mask.astype(x[0].dtype) for mask in masks]
        weights = self.weights.arrays + [leaf for leaf, own in zip(self.constants, has_rows) if not own]
        return Arguments(x, self.states, weights, list(itertools.compress(self.constants, has_rows)), **options)


class Rehearsal(NamedTuple):
    """What one step on plain arrays has shown."""

    output: Nest  # of types
    states: list[DType]
    draws: list[Draw]

    @property
    def widens(self) -> bool:
        """Whether an output is more exact than a narrow input, whose type the primitive would give it."""
        return any(dtype.itemsize >= F32.itemsize for dtype in nest.flatten(self.output))


class _Step:
    """The step of a call, as a ``Cell`` would have it."""

    def __init__(self, call: Call, has_rows: tuple[bool, ...]) -> None:
        self._call, self._has_rows = call, has_rows
        functions = getattr(call.owner, "call", None), getattr(call.owner, "func", call.owner), call.owner.__call__
        self.func = next((it for it in functions if hasattr(it, "__code__")), None)  # refusals name its file

    def __call__(self, x: list[Any], states: list[Any], weights: list[Any], constants: list[Any]) -> Any:
        call, masks = self._call, iter(x[len(self._call.x) :])
        sources = iter(weights[len(call.weights.arrays) :]), iter(constants)

        def mask(draw: Draw) -> Any:
            if (given := next(masks, None)) is None:
                raise Unimplemented(f"{call.name}: a step whose dropout differs from call to call cannot be compiled")
            return given

        with call.reach.with_weights(weights, call.weights.slots()) as (owner, _), masks_from(mask):
            output, new = call.step(owner, x[: len(call.x)], states, [next(sources[own]) for own in self._has_rows])
        return nest.flatten(output), new


class StepTrace:
    """A trace, and the calls that it serves."""

    def __init__(self, call: Call, rehearsal: Rehearsal, has_rows: tuple[bool, ...]) -> None:
        self.rehearsal, self.has_rows, before = rehearsal, has_rows, call.reach
        masks = [np.empty((call.steps, call.rows, *draw.shape), bool) for draw in rehearsal.draws]
        options = dict.fromkeys(("lengths", "mask", "resets", "reverse", "engine"))
        trace = traced(_Step(call, has_rows), call.arguments(masks, has_rows, rehearsal.widens, **options).example())
        self._trace, self._scanners = _with_copies(trace, before.arrays), dict[object, Scanner]()
        weights = call.weights.arrays
        call.look()
        self._weights_last = all(map(operator.is_, weights, call.weights.arrays))
        # What the step itself changes, such as a count of its calls, does not outdate the trace. Another object should
        # still get those side effects once.
        self._ignored = before.changed_in(call.reach)
        self._owner = call.owner if self._ignored else None
        self._key, self._facts, self._opaque = call.key(has_rows), call.reach.without(self._ignored), call.reach.opaque

    def serves(self, call: Call) -> bool:
        if self._ignored and _identity(self._owner) != _identity(call.owner):
            return False
        return self._key == call.key(self.has_rows) and self._facts == call.reach.without(self._ignored)

    def scanner(self, name: str, given: Arguments) -> Scanner:
        if not (scanner := self._scanners.get(given.key)):
            if len(self._scanners) >= _KEPT_SCANNERS:
                self._scanners.clear()
            scanner = self._scanners[given.key] = Scanner(name, self._trace, given)
        return scanner

    def check_gradients(self, call: Call) -> None:
        if not self._weights_last:
            raise Unimplemented(
                f"{call.name}: the gradient of weights that are new arrays each time they are read cannot be compiled; "
                "list the very arrays that the step reads in weights"
            )
        others = [*call.reach.arrays, *self._trace.captured.values()]
        for other, weight in itertools.product(others, call.weights.arrays):
            if np.shares_memory(other, weight):
                raise Unimplemented(
                    f"{call.name}: the gradient through a stored view of a weight, of shape {other.shape}, cannot be "
                    "compiled; list the very arrays that the step reads in weights, and take views inside the step"
                )


_traces: deque[StepTrace] = deque(maxlen=_KEPT_TRACES)  # the last used first


def trace_for(owner: Any, x: Nest, state: Nest, constants: tuple[Nest, ...] | None) -> tuple[Call, StepTrace]:
    with forks.lock:  # while a step is traced, its weights are not its own
        call = Call(owner, x, state, constants)
        if found := next((known for known in _traces if known.serves(call)), None):
            _traces.remove(found)
        _traces.appendleft(found := found or _new_trace(call))
    return call, found


def _new_trace(call: Call) -> StepTrace:
    draws: list[Draw] = []
    try:
        rehearsal = _rehearse(call, draws)
    except Exception:
        call.look()
        try:
            _first_reading(call, Rehearsal((), [], draws))
        except Unimplemented as refusal:  # which names the cause better, as of a branch on an array
            raise refusal from None
        except Exception:  # the plain step's own error says it best
            pass
        raise
    call.look()
    return _first_reading(call, rehearsal)


def _rehearse(call: Call, draws: list[Draw]) -> Rehearsal:
    """It also lets the step build its weights."""

    def mask(draw: Draw) -> Array:
        draws.append(draw)
        return np.ones(draw.shape, bool)

    x = [leaf[0].copy() if call.steps else np.zeros(leaf.shape[1:], leaf.dtype) for leaf in call.x]
    with masks_from(mask), np.errstate(all="ignore"):
        output, new = call.step(call.owner, x, *([it.copy() for it in part] for part in (call.states, call.constants)))
    types = nest.map_leaves(lambda leaf: leaf.dtype, nest.arrays("output", output))
    return Rehearsal(types, [leaf.dtype for leaf in nest.shaped_like("the new state", call.states, new)], draws)


def _first_reading(call: Call, rehearsal: Rehearsal) -> StepTrace:
    """A constant whose first axis is N long may have rows, or be so by chance. Any reading that traces is right."""
    choices = [
        (leaf.ndim > 1, leaf.ndim == 1) if leaf.shape[:1] == (call.rows,) else (False,) for leaf in call.constants
    ]
    errors = []
    for has_rows in itertools.islice(itertools.product(*choices), _MAX_READINGS):
        try:
            return StepTrace(call, rehearsal, has_rows)
        except Error as error:
            errors.append(error)
    raise errors[0]


def _with_copies(trace: Trace, known: list[Array]) -> Trace:
    """The facts have these arrays by value, so the trace may come to serve a step that has others like them."""
    captured = trace.captured
    copies = {name: it.copy() for name, it in captured.items() if any(np.may_share_memory(it, own) for own in known)}
    return replace(trace, captured={**captured, **copies})


def _identity(owner: Any) -> tuple[int, int]:
    """A method is a new object each time that it is named."""
    return id(getattr(owner, "__self__", None)), id(getattr(owner, "__func__", owner))
