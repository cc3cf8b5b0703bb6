"""CachedTrace: the trace of a record, and which of a call's numbers and arrays it reads."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rnnl.base import nests
from rnnl.base.lazy import lazy
from rnnl.base.nests import Form
from rnnl.cells.recording.notes import Replay, do_input
from rnnl.cells.recording.recorder import Recorder
from rnnl.cells.recording.stand_ins import StandIn
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.stopping import stopping
from rnnl.cells.tracing.trace import Example, Trace, traced
from rnnl.cells.tracing.tracer import Tracer
from rnnl.cells.tracing.weights import Number

Array = np.ndarray[Any, Any]


class Record:
    """What one run of a step did and gave. Two records with the same ``ending`` differ at most in their ``values``."""

    def __init__(self, recorder: Recorder, result: Any) -> None:
        self.recorder = recorder
        self.result = result
        self.counts = False  # the step keeps a counter, so that no later call may trust a single run
        leaves: list[Any] = []
        ending = [id(recorder.notes[-1] if recorder.notes else recorder.root), nests.outline(result, leaves)]
        for leaf in leaves:
            if type(leaf) is not StandIn:
                ending.append(None)
            else:  # ``fixed`` refuses one of another call
                ending.append(leaf.slot if leaf.recorder is recorder else recorder.fixed(leaf))
        self.ending = tuple(ending)
        numbers = recorder.numbers
        self.values = struct.pack(f"{len(numbers)}d", *numbers) if numbers else b"", recorder.contents

    @property
    def has_outside_values(self) -> bool:
        """Whether any operand was a number or an array, and not a stand-in."""
        return bool(self.recorder.numbers or self.recorder.arrays)

    @property
    def has_outside_arrays(self) -> bool:
        return bool(self.recorder.arrays)

    def arrays(self) -> list[Array]:
        """The arrays from outside, as they were when the step used them."""
        pairs = zip(self.recorder.arrays, self.recorder.contents)
        return [np.ndarray(array.shape, array.dtype, contents) for array, contents in pairs]

    def repeats(self, other: Record) -> bool:
        return self.ending == other.ending and self.values == other.values


@dataclass(frozen=True, eq=False)
class CachedTrace:
    """The trace for all the records that have one ending, and agree in its ``literals``."""

    example: Example
    trace: Trace
    literals: dict[int, bytes]  # the numbers that are compiled in, by index
    numbers: dict[str, int]  # the index of each captured tensor that is a number
    arrays: dict[str, int]  # and of each that is an array from outside
    kept: dict[object, Any] = field(default_factory=dict)  # for front ends: what they have made of it

    @lazy
    def stopping(self) -> CachedTrace:
        """The same with rows that end, for a step that was recorded ``with_until``."""
        return replace(self, trace=stopping(self.trace), kept={})

    def changed_literals(self, record: Record) -> set[int]:
        return {index for index, bits in self.literals.items() if _bits(record.recorder.numbers[index]) != bits}

    def captured(self, numbers: Sequence[Any], arrays: Sequence[Array]) -> dict[str, Array]:
        """The captured tensors of the trace, from the operands of a record."""
        tensors = self.trace.captured | {name: arrays[index] for name, index in self.arrays.items()}
        return tensors | {name: np.array(numbers[index]) for name, index in self.numbers.items()}

    def fixed_trace(self, record: Record) -> Trace:
        """A trace with the record's own arrays, so that later edits count, unless the step changed them after use."""
        originals = zip(record.recorder.arrays, record.arrays())
        arrays = [array if array.tobytes() == used.tobytes() else used for array, used in originals]
        return replace(self.trace, captured=self.captured(record.recorder.numbers, arrays))


def trace_of(record: Record, literals: set[int]) -> CachedTrace:
    """The trace of a record. Only the numbers whose indices are in ``literals`` are compiled in."""
    recorder = record.recorder
    arrays = record.arrays()
    example = recorder.root.example
    varying = {index: np.array(number) for index, number in enumerate(recorder.numbers) if index not in literals}
    leaves = (*example.leaves, *(note.call[1] for note in recorder.notes if note.call[0] is do_input))
    form, given = nests.flattened("the step's result", record.result)

    def replayed(arguments: Mapping[str, Traced], _state: object) -> Any:
        tracer = next(iter(arguments.values())).tracer
        operands = list(recorder.numbers)
        for index, array in varying.items():
            operands[index] = _at_run_time(tracer, operands[index], array)
        replay = Replay(tracer, [arguments[leaf.name] for leaf in example.leaves], operands, arrays)
        for note in recorder.notes:
            if note.call[0] is do_input:
                replay.slots.append(arguments[note.call[1].name])
            else:
                replay.again(note)
        results = {name: replay.slots[leaf.slot] for name, leaf in given.items() if type(leaf) is StandIn}
        return nests.rebuilt(form, given | results)

    names = tuple(leaf.name for leaf in leaves)
    trace = traced(replayed, Example((Form(dict, names, names), example.forms[1]), leaves))
    numbers, outside = _indices(trace, varying), _indices(trace, dict(enumerate(arrays)))
    # Each call brings its own values, and a cached trace keeps none alive.
    first = {name: trace.captured[name] for name in outside}
    blanks = {name: np.broadcast_to(np.zeros((), array.dtype), array.shape) for name, array in first.items()}
    bits = {index: _bits(recorder.numbers[index]) for index in literals}
    return CachedTrace(example, replace(trace, captured=trace.captured | blanks), bits, numbers, outside)


def _at_run_time(tracer: Tracer, number: Any, array: Array) -> Number:
    return Number(tracer, tracer.capture(array), lifted(tracer, number).dtype)


def _indices(trace: Trace, arrays: Mapping[int, Array]) -> dict[str, int]:
    """The index of each of these arrays that the trace has captured, by its name there."""
    by_id = {id(array): index for index, array in arrays.items()}
    return {name: by_id[id(array)] for name, array in trace.captured.items() if id(array) in by_id}


def _bits(number: Any) -> bytes:
    """A number's bytes, which tell -0.0 from 0.0, and are equal for NaN."""
    return struct.pack("d", number)
