"""Recorder: one run of a user's step on stand-ins.

It follows the notes of earlier runs, which give the shape and type of each result. Only an operation that is new there
is traced, so that what cannot be compiled is refused while the user's line is running.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from threading import get_ident
from typing import Any

import numpy as np

from rnnl.base import nests
from rnnl.base.errors import Error, TooLarge, Unimplemented
from rnnl.cells.recording.notes import ArraySpec, Code, Note, NotedCall, Replay, spec_of
from rnnl.cells.recording.stand_ins import NoteTaker, StandIn
from rnnl.cells.tracing import functions
from rnnl.cells.tracing.trace import Example, too_large, traced_arguments
from rnnl.cells.tracing.tracer import MAX_OPERATIONS, BatchSize, StepCall, Tracer, place_in_step

_REAL = float, np.floating
_WHOLE = int, np.integer
_EXACT = 2**53  # integers are, in the float64 in which numbers are compared
_MAX_INDICES = 2**20
_KEPT_BATCH = BatchSize(StepCall())
_PLAIN = (int, float, complex, str, bytes, range, type, np.dtype, np.generic, type(None), type(...))


class Root:
    """Where the notes of all the runs on one example begin."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.variants = 0  # the traces that have been made for it
        arguments = traced_arguments(Tracer(functions), example.leaves)
        self.specs = {name: spec_of(slot, array) for slot, (name, array) in enumerate(arguments.items())}
        self.builders = [nests.builder(form, list(self.specs)) for form in example.forms]
        self.following: dict[NotedCall, Note] = {}
        states = [leaf for leaf in example.leaves if leaf.name.startswith("src_iter")]
        self.has_narrow_states = any(leaf.dtype.char not in "fd" for leaf in states)


class Recorder(NoteTaker):
    _replay: Replay | None = None  # made at the first operation that is new
    _replayed = 0  # how many of the notes
    _weight_names: dict[int, str] | None = None  # by id; made on first use
    new_notes = 0

    def __init__(self, root: Root, weights: dict[str, Any]) -> None:
        """``weights`` has the arrays that some of the arguments stand for, as the step may hold those itself."""
        self.root = root
        self.notes: list[Note] = []
        self.numbers: list[Any] = []
        self.arrays: list[np.ndarray[Any, Any]] = []  # from outside
        self.contents: list[bytes] = []  # of those arrays, when the step used them
        self.plain_weights: set[str] = set()  # the weights that the step read by an outer name
        self._weights = weights
        self._indices: dict[int, int] = {}  # in ``arrays``, by id
        self._following = root.following
        self._thread: int | None = get_ident()  # None once the step has returned

    def arguments(self) -> list[Any]:
        """The arguments of the step: nests of new stand-ins."""
        leaves = self._stand_ins(self.root.specs.values())
        return [build(leaves) for build in self.root.builders]

    def noted(self, call: NotedCall) -> Any:
        if self._thread != get_ident():
            self._refuse_stranger()
        note = self._following.get(call) or self._new_note(call)
        self._following = note.following
        self.notes.append(note)
        if self.arrays:  # only now, as an array that is too large has been refused
            self.contents += [array.tobytes() for array in self.arrays[len(self.contents) :]]
        if note.container is not None:
            return note.container(self._stand_ins(note.results))
        result = StandIn()
        result.recorder = self
        result.slot, result.dims, result.row_axis, result.dtype = note.results[0]
        return result

    def close(self) -> None:
        """End the call. This lets go of all that would keep the recorder, and its copies of arrays, in a cycle."""
        self.is_open = False
        self._thread = None
        self._batch = _KEPT_BATCH
        self._replay = None
        self._weights = {}  # a record may be kept for long

    def operand(self, value: Any) -> Code:
        kind = type(value)
        if kind is StandIn and value.recorder is self:
            return value.slot
        if self._weight_names is None:  # the first name of each
            self._weight_names = {id(weight): name for name, weight in reversed(self._weights.items())}
        if name := self._weight_names.get(id(value)):
            self.plain_weights.add(name)
            return self.root.specs[name][0]
        if isinstance(value, _REAL) or (isinstance(value, _WHOLE) and kind is not bool and abs(int(value)) <= _EXACT):
            self.numbers.append(value)
            return "number", len(self.numbers) - 1, kind
        if kind is not np.ndarray and (kind is StandIn or isinstance(value, _PLAIN)):
            return self.fixed(value)
        return self._array(np.asanyarray(value))

    def fixed(self, value: Any) -> Code:
        kind = type(value)
        if kind is StandIn:
            return value.slot if value.recorder is self else self._refuse_stranger()
        if kind is int:
            return "fixed", int, value
        if value is None or value is ...:
            return "fixed", kind, value
        if kind is slice:
            return slice, self.fixed(value.start), self.fixed(value.stop), self.fixed(value.step)
        if kind is float and value != value:
            return "fixed", float, np.nan  # which equals itself only as the same object
        if kind is BatchSize:
            return ("batch",)
        if isinstance(value, _PLAIN):
            return "fixed", kind, value
        if isinstance(value, tuple | list):
            return tuple if isinstance(value, tuple) else list, *map(self.fixed, value)
        if kind is np.ndarray and value.size <= _MAX_INDICES and not value.dtype.hasobject:
            return "indices", value.tobytes(), value.shape, value.dtype
        if kind is not np.ndarray and hasattr(kind, "__index__"):
            return self.fixed(operator.index(value))
        self.refuse(f"this {kind.__name__} as a shape, an index or an option", "use plain numbers, slices and tuples")

    def _stand_ins(self, specs: Iterable[ArraySpec]) -> list[StandIn]:
        made = []
        for spec in specs:
            array = StandIn()
            array.recorder = self
            array.slot, array.dims, array.row_axis, array.dtype = spec
            made.append(array)
        return made

    def _array(self, array: np.ndarray[Any, Any]) -> Code:
        """The code of an array from outside. One that the step itself changes between two uses counts as two."""
        index = self._indices.get(id(array))
        if index is None or (index < len(self.contents) and self.contents[index] != array.tobytes()):
            index = self._indices[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return "array", index, type(array), array.shape, array.dtype

    def _new_note(self, call: NotedCall) -> Note:
        """The note for an operation that no earlier run did at this point. It is traced, after those before it."""
        replay = self._replay
        if replay is None:
            tracer = Tracer(functions)
            arguments = traced_arguments(tracer, self.root.example.leaves)
            replay = self._replay = Replay(tracer, arguments.values(), self.numbers, self.arrays)
        place = place_in_step()
        try:
            for earlier in self.notes[self._replayed :]:
                replay.again(earlier)
                self._replayed += 1
            note = replay.first(call, place)
            if len(self.notes) >= MAX_OPERATIONS:  # which trace nothing, such as casts to an array's own type
                replay.tracer.count(len(self.notes))
        except (TooLarge, RecursionError) as error:
            self.fail(too_large(place, error))
        except Error as error:
            self.fail(error)
        self._replayed += 1
        self.new_notes += 1
        return self._following.setdefault(call, note)

    def _refuse_stranger(self) -> Any:
        if self.is_open and self._thread != get_ident():
            raise Unimplemented(
                f"{place_in_step()}: an array of a step that another thread is recording cannot be used"
            )
        self.refuse_kept_value()
