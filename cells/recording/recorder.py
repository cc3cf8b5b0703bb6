"""Recorder: one run of a user's step on stand-ins.

It follows the notes of earlier runs, which give the shape and type of each result. Only an operation that is new there
is traced, so that what cannot be compiled is refused while the user's line is running.
"""

from __future__ import annotations

import operator
import threading
from typing import Any

import numpy as np

from rnnl.base.errors import Error, TooLarge, Unimplemented
from rnnl.cells.recording.notes import Code, Note, Operation, Replay, layout_of
from rnnl.cells.recording.stand_ins import StandIn
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.trace import Example, Leaf, too_large, traced_arguments
from rnnl.cells.tracing.tracer import MAX_OPERATIONS, BatchSize, Recording, Refusing, place_in_step

_REAL = float, np.floating
_WHOLE = int, np.integer
_EXACT = 2**53  # integers are, in the float64 in which numbers are compared
_MAX_INDICES = 2**20
_KEPT_BATCH = BatchSize(Refusing())
_PLAIN = (int, float, complex, str, bytes, range, type, np.dtype, np.generic, type(None), type(...))


class Root:
    """Where the notes of all the runs on one example begin."""

    def __init__(self, example: Example) -> None:
        self.example = example
        arguments = traced_arguments(Recording(), example.leaves)
        self.layouts = {name: layout_of(slot, array) for slot, (name, array) in enumerate(arguments.items())}
        self.following: dict[Operation, Note] = {}
        states = [leaf for leaf in example.leaves if leaf.name.startswith("src_iter")]
        self.has_narrow_states = any(leaf.dtype.char not in "fd" for leaf in states)


def do_input(recording: Recording, leaf: Leaf, args: object, keywords: object) -> Traced:
    return traced_arguments(recording, [leaf])[leaf.name]


def do_lift(recording: Recording, what: None, args: list[Any], keywords: object) -> Traced:
    return lifted(recording, args[0])


class Recorder(Refusing):
    def __init__(self, root: Root, weights: dict[str, Any]) -> None:
        """``weights`` has the arrays that some of the arguments stand for, as the step may hold those itself."""
        super().__init__()
        self.root = root
        self.arguments = {name: StandIn(self, layout) for name, layout in root.layouts.items()}
        self.notes: list[Note] = []
        self.new_notes = 0
        self.numbers: list[Any] = []
        self.arrays: list[np.ndarray[Any, Any]] = []  # from outside
        self.contents: list[bytes] = []  # of those, when the step used them
        self.plain_weights: set[str] = set()  # those that the step read by an outer name
        self._weights = dict(zip(map(id, reversed(weights.values())), reversed(weights)))  # the first name of each
        self._indices: dict[int, int] = {}  # in ``arrays``, by id
        self._following = root.following
        self._thread = threading.get_ident()
        self._replay: Replay | None = None
        self._replayed = 0  # how many of the notes

    def noted(self, operation: Operation) -> Any:
        """The stand-ins for the results of an operation."""
        if not self.is_open or self._thread != threading.get_ident():
            self._refuse_stranger()
        note = self._following.get(operation) or self._new_note(operation)
        _, _, results, container, self._following = note
        self.notes.append(note)
        if self.arrays:  # only now, as an array that is too large has been refused
            self.contents += [array.tobytes() for array in self.arrays[len(self.contents) :]]
        if container is None:
            return StandIn(self, results[0])
        return container([StandIn(self, layout) for layout in results])

    def new_input(self, leaf: Leaf) -> Any:
        """One more array of x, for which the step itself asks."""
        return self.noted((do_input, leaf, (), ()))

    def lifted(self, array: Any) -> Any:
        """A stand-in for an array from outside, so that what is done with it is noted too."""
        return self.noted((do_lift, None, (self.operand(array),), ()))

    def close(self) -> None:
        """It lets go of all that would keep it alive in a cycle, and with it the copies of the step's arrays."""
        self.is_open = False
        self.arguments = {}
        self.batch = _KEPT_BATCH
        self._replay = None

    def operand(self, value: Any) -> Code:
        """The code of an argument whose value the kernels may read at run time."""
        kind = type(value)
        if kind is StandIn and value.recording is self:
            return value.slot
        if name := self._weights.get(id(value)):
            self.plain_weights.add(name)
            return self.root.layouts[name][0]
        if isinstance(value, _REAL) or (isinstance(value, _WHOLE) and kind is not bool and abs(int(value)) <= _EXACT):
            self.numbers.append(value)
            return "number", len(self.numbers) - 1, kind
        if kind is not np.ndarray and (kind is StandIn or isinstance(value, _PLAIN)):
            return self.fixed(value)
        return self._array(np.asanyarray(value))

    def operands(self, values: Any) -> Code:
        """The code of a sequence of operands, such as the arrays to be joined."""
        return (tuple, *map(self.operand, values)) if isinstance(values, (list, tuple)) else self.operand(values)

    def fixed(self, value: Any) -> Code:
        """The code of an argument that is part of the program."""
        kind = type(value)
        if kind is StandIn:
            return value.slot if value.recording is self else self._refuse_stranger()
        if kind is int:
            return "fixed", int, value
        if kind is float and value != value:
            return "fixed", float, np.nan  # which equals itself only as the same object
        if kind is BatchSize:
            return ("batch",)
        if isinstance(value, _PLAIN):
            return "fixed", kind, value
        if kind is slice:
            return slice, self.fixed(value.start), self.fixed(value.stop), self.fixed(value.step)
        if isinstance(value, tuple | list):
            return tuple if isinstance(value, tuple) else list, *map(self.fixed, value)
        if kind is np.ndarray and value.size <= _MAX_INDICES and not value.dtype.hasobject:
            return "indices", value.tobytes(), value.shape, value.dtype
        if kind is not np.ndarray and hasattr(kind, "__index__"):
            return self.fixed(operator.index(value))
        self.refuse(f"this {kind.__name__} as a shape, an index or an option", "use plain numbers, slices and tuples")

    def _array(self, array: np.ndarray[Any, Any]) -> Code:
        """An array that the step itself changes between two uses counts as two."""
        index = self._indices.get(id(array))
        if index is None or (index < len(self.contents) and self.contents[index] != array.tobytes()):
            index = self._indices[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return "array", index, type(array), array.shape, array.dtype

    def _new_note(self, operation: Operation) -> Note:
        if not (replay := self._replay):
            recording = Recording()
            arguments = traced_arguments(recording, self.root.example.leaves)
            replay = self._replay = Replay(recording, arguments.values(), self.numbers, self.arrays)
        place = place_in_step()
        try:
            for earlier in self.notes[self._replayed :]:
                replay.again(earlier)
                self._replayed += 1
            note = replay.first(operation, place)
            if len(self.notes) >= MAX_OPERATIONS:  # which trace nothing, such as casts to an array's own type
                replay.recording.count(len(self.notes))
        except (TooLarge, RecursionError) as error:
            self.fail(too_large(place, error))
        except Error as error:
            self.fail(error)
        self._replayed += 1
        self.new_notes += 1
        return self._following.setdefault(operation, note)

    def _refuse_stranger(self) -> Any:
        if self.is_open and self._thread != threading.get_ident():
            raise Unimplemented(
                f"{place_in_step()}: an array of a step that another thread is recording cannot be used"
            )
        self.refuse_kept_value()
