"""TraceCache: runs a user's step, unless it must do as before, and finds the trace of what it did this time."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import Unimplemented
from rnnl.cells.recording.draws import NO_EFFECTS, UNSTEADY, EffectGuard, Effects, recurring_effects
from rnnl.cells.recording.holders import Holdings
from rnnl.cells.recording.programs import Array, CachedTrace, Record, trace_of
from rnnl.cells.recording.purity import Proof, proof_of
from rnnl.cells.recording.recorder import Recorder, Root
from rnnl.cells.recording.stand_ins import StandIn
from rnnl.cells.tracing.trace import Example

_MAX_TRACES = 256  # a decoder has one for each length of its memory
_MAX_VARIANTS = 64  # traces for the same arguments
_MAX_NOTES = 100_000
_MAX_OWNERS = 256


class Unsteady(Unimplemented):
    """A step does not do the same at every call."""


class UserStep(NamedTuple):
    """A user's step, for one call."""

    owner: Any  # the user's function or cell
    run: Callable[..., Any]  # calls it, on the arguments of the example
    key: Hashable  # equal only for equal examples
    example: Callable[[], Example]
    weights: dict[str, Array]  # by their names in the example
    length: int  # the steps of the loop
    until: tuple[Any, ...] = ()  # the user's condition of a generation, if ``run`` calls that too


class Match(NamedTuple):
    """The trace that one call's record matches."""

    cached: CachedTrace
    record: Record
    captured: dict[str, Array]  # the values of the trace's captured tensors


class _Last(NamedTuple):
    """An owner's last call. One that does the same needs no second run."""

    owner: weakref.ref[Any]
    record: tuple[Hashable, object]  # its ending and its values
    cached: CachedTrace
    captured: dict[str, Array]


class _Known:
    """All that is known of earlier runs. It is dropped as a whole, as its endings hold the ids of its notes."""

    def __init__(self) -> None:
        self.roots: dict[Hashable, Root] = {}
        self.traces: dict[Hashable, CachedTrace] = {}  # by ending
        self.last: dict[Hashable, _Last] = {}
        self.proven: dict[Hashable, tuple[Proof, Match] | None] = {}  # None for a step that has no proof
        self.notes = 0
        self.most_variants = 0

    def is_full(self) -> bool:
        return len(self.traces) >= _MAX_TRACES or self.most_variants >= _MAX_VARIANTS or self.notes >= _MAX_NOTES


class TraceCache:
    """The traces of a user's step, by what the step did. Threads may share it."""

    def __init__(self) -> None:
        self._known = _Known()

    def traces(self) -> list[CachedTrace]:
        return list(self._known.traces.values())

    def proven(self, key: Hashable) -> Match | None:
        """What ``match_and_prove`` gave for this key, if the step cannot but do the same again."""
        found = self._known.proven.get(key)
        return found[1] if found and found[0].holds() else None

    def match_and_prove(self, step: UserStep, key: Hashable) -> Match:
        """As ``match``, for a step that is its own owner. ``key`` is equal only for equal examples."""
        proof = proof_of((step.owner, *step.until), step.example().forms) if self._known.proven.get(key, True) else None
        match = self.match(step)
        proven = self._known.proven
        if len(proven) >= _MAX_TRACES:
            proven.clear()
        if not proof:
            proven[key] = None
        elif proof.holds():  # or else another thread has changed what the step read
            proven[key] = proof, match
        return match

    def match(self, step: UserStep) -> Match:
        """The trace of what the step does now. The step runs at least once, and is traced if that is new."""
        known = self._known
        if known.is_full():
            known = self._known = _Known()
        root = known.roots.get(step.key) or _root(known, step.key, step.example)
        record, last = _steady_record(known, root, step)
        while root.has_narrow_states and (later := _widened(record)) != root.example:
            root = _root(known, (step.key, later), lambda: later)
            record, last = _steady_record(known, root, step)
        if last:
            return Match(last.cached, record, last.captured)
        cached = _cached_trace(known, record)
        captured = cached.captured(record.recorder.numbers, record.arrays())
        _remember(known, step, record, cached, captured)
        return Match(cached, record, captured)


def _root(known: _Known, key: Hashable, example: Callable[[], Example]) -> Root:
    root = known.roots.get(key)
    if root is None:
        root = known.roots.setdefault(key, Root(example()))
        known.notes += len(root.specs)
    return root


def _widened(record: Record) -> Example:
    """The example of the later steps: the record's own, but a state that the step made wider keeps that type."""
    example = record.recorder.root.example
    result = record.result
    if not isinstance(result, tuple | list) or len(result) != 2:
        return example  # and tracing says what is wrong
    states = nests.matched("the step's new state", example.forms[1], result[1])
    types = {name: state.dtype for name, state in states.items() if type(state) is StandIn}
    leaves = [leaf._replace(dtype=_wider(leaf.dtype, types.get(leaf.name, leaf.dtype))) for leaf in example.leaves]
    return example._replace(leaves=tuple(leaves))


def _wider(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any]:
    """A type that holds the values of both, as far as the kernels do."""
    if first == second or first.char in "fd":
        return first
    if first.kind in "biu":
        return np.result_type(first, second) if second.kind in "biu" else second
    return first if second.kind in "biu" else np.dtype("f4")


def _cached_trace(known: _Known, record: Record) -> CachedTrace:
    """The trace for a record. A number is compiled in until it has been seen to change."""
    cached = known.traces.get(record.ending)
    if cached is None:
        cached = known.traces.setdefault(record.ending, trace_of(record, set(range(len(record.recorder.numbers)))))
        record.recorder.root.variants += 1
        known.most_variants = max(known.most_variants, record.recorder.root.variants)
    if changed := cached.changed_literals(record):
        cached = known.traces[record.ending] = trace_of(record, cached.literals.keys() - changed)
    return cached


def _steady_record(known: _Known, root: Root, step: UserStep) -> tuple[Record, _Last | None]:
    """A record that stands for all the steps of a loop, and the owner's last call if that did the same."""
    owners = [step.owner, *step.until]
    first = EffectGuard(owners)
    record = _recorded(known, root, step)
    effects = first.effects()
    owner = _identity_of(step.owner)
    last = known.last.get((id(owner), id(root)))
    if last and effects is NO_EFFECTS and last.owner() is owner and last.record == (record.ending, record.values):
        return record, last

    held: list[Any] = []
    weights: list[Array] = []
    if record.ending not in known.traces:  # a new trace is worth a closer look
        held = [value for owner in owners for value in Holdings(owner).values]
        weights = list(step.weights.values())
    contents = [np.asarray(weight).tobytes() for weight in weights]

    def repeat() -> None:
        repeats = _recorded(known, root, step).repeats(record)
        if not repeats or contents != [np.asarray(weight).tobytes() for weight in weights]:
            raise Unsteady(_unsteady(step))

    effects = recurring_effects(repeat, lambda: EffectGuard(owners, held), effects, step.length)
    if Effects.DREW in effects:
        raise Unsteady(_unsteady(step))
    record.counts = Effects.COUNTED in effects
    return record, None


def _recorded(known: _Known, root: Root, step: UserStep) -> Record:
    recorder = Recorder(root, step.weights)
    try:
        record = Record(recorder, step.run(*recorder.arguments()))
    except Exception as error:
        if recorder.refusal in (None, error):
            raise
    finally:
        recorder.close()
        known.notes += recorder.new_notes
    if recorder.refusal:
        raise recorder.refusal from None
    return record


def _remember(known: _Known, step: UserStep, record: Record, cached: CachedTrace, captured: dict[str, Array]) -> None:
    owner = _identity_of(step.owner)
    if len(known.last) >= _MAX_OWNERS:
        known.last.clear()
    if type(owner).__weakrefoffset__ and not record.counts:  # any other runs again at each call
        last = _Last(weakref.ref(owner), (record.ending, record.values), cached, captured)
        known.last[id(owner), id(record.recorder.root)] = last


def _identity_of(owner: Any) -> Any:
    """The object that identifies a step's owner: a method's is its ``self``, as each mention makes a new method."""
    return getattr(owner, "__self__", owner)


def _unsteady(step: UserStep) -> str:
    return f"{place_of(step.owner)}: {' cannot be compiled; '.join(UNSTEADY)}"


def place_of(step: Any) -> str:
    """The file that defines a function or a cell."""
    for function in (getattr(step, "call", None), inspect.unwrap(step), getattr(step, "func", None), step.__call__):
        if code := getattr(function, "__code__", None):
            return str(code.co_filename)
    return repr(step)
