"""DataWatch: follows the data of one call through a user's own code, to find what no probe's values could vouch for.

There are two ways for such code to hide from a probe. It may apply an operation that acts only on some values, such as
``nan_to_num``; every tensor therefore carries a note of what was done to it. Or it may read a value or a size into
Python, where nothing can follow it; after such a read, no line of the user's may branch or skip a loop,
unless that cannot change a result.
"""

from __future__ import annotations

import contextlib
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from rnnl.frontends.importers.proof import harmless, operations, user_code
from rnnl.frontends.importers.proof.probe import Objection

_WIDE = ("float32", "float64")
_MAX_CHUNK = 2048  # a probe can afford to fill a split of this size


class Note(NamedTuple):
    """What the user's code has done to a tensor that depends on the call's data."""

    operation: str = ""  # with its place; empty if the tensor is as the caller or the framework made it
    is_provable: bool = True

    @staticmethod
    def worst(notes: Iterable[Note | None]) -> Note | None:
        """The note that casts the most doubt, and the earliest among equals; None if all are None."""
        return max(filter(None, notes), key=lambda note: (not note.is_provable, bool(note.operation)), default=None)


class DataWatch:
    """Tracks which tensors of one call depend on its data, and what the user's code does with them."""

    def __init__(self, is_tensor: Callable[[Any], bool], is_weight: Callable[[Any], bool]) -> None:
        self.is_tensor = is_tensor
        self.last_read: str | None = None
        self.has_exposed_sizes = False  # T or N, as numbers that report most uses, but not that of range
        self.call_sizes: set[int] = set()  # T, N and their product
        self.chunk = 0  # the largest size of a split that the input was too small to fill
        self._has_parts = False  # a tuple of tensors, whose length may tell T or N
        self._is_weight = is_weight
        self._notes: dict[int, tuple[Any, Note | None]] = {}  # with the tensor, which keeps its id taken
        self._branch: str | None = None
        self._loops: dict[tuple[CodeType, int], str | None] = {}  # with an objection, until the body has run
        self._generators = _generator_states()

    def tensors(self, nest: Any) -> list[Any]:
        return list(filter(self.is_tensor, leaves(nest)))

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._notes

    def mark(self, nest: Any, note: Note | None) -> None:
        """Give each tensor in ``nest`` this note. None is the note of a constant."""
        self._notes.update({id(tensor): (tensor, note) for tensor in self.tensors(nest)})

    def note_of(self, nest: Any) -> Note | None:
        return Note.worst(map(self._note, self.tensors(nest)))

    def _note(self, tensor: Any) -> Note | None:
        if self.knows(tensor):
            return self._notes[id(tensor)][1]
        if self._is_weight(tensor):
            return None
        return Note(self.last_read or "a tensor from code that cannot be watched", is_provable=False)

    def applied(self, name: str, arguments: Sequence[Any], result: Any, frame: FrameType) -> Note | None:
        """The note for the result of an operation that the line at ``frame`` has run."""
        may_know_sizes = self.has_exposed_sizes or self.last_read is not None
        if operations.FILLING.fullmatch(name):  # it may have an axis of T or N, so what is done to it counts
            return Note() if may_know_sizes or self.note_of(arguments) else None
        note = self.note_of(arguments[:1] if name in operations.LIKENING else arguments)
        if note and not note.is_provable:
            return note
        here = f"{name} at {user_code.place(frame)}"
        settings = [leaf for leaf in leaves(arguments) if not self.is_tensor(leaf)]
        if operations.DRAWING.search(name) or (may_know_sizes and name in operations.COUNTING):
            return Note(here, is_provable=False)
        if note is None:
            may_hold_the_read = any(isinstance(setting, float | np.ndarray | np.generic) for setting in settings)
            return Note(self.last_read, is_provable=False) if self.last_read and may_hold_the_read else None
        if name in operations.KEEPING and self._keeps_precision(arguments, result):
            return note
        if self.last_read and any(isinstance(setting, numbers.Number | slice) for setting in settings):
            return Note(f"{here}, after {self.last_read}", is_provable=False)
        self._has_parts |= name in ("unbind", "unstack", "split")
        if not operations.is_provable(name, settings) or self._cuts_out_of_reach(name, arguments):
            return Note(here, is_provable=False)
        return note if note.operation else Note(here)

    def _cuts_out_of_reach(self, name: str, arguments: Sequence[Any]) -> bool:
        """Whether a bound lies past the end of its axis, and no later probe will reach it either."""
        if name not in operations.CUTTING:
            return False
        tensor, *rest = arguments
        if name == "getitem":
            return operations.cuts_past_the_end(tensor.shape, rest[0])
        size, axis, *_ = *rest, 0  # of split
        size = int.__index__(size) if isinstance(size, int) else 0  # a plain number, whose use is no read
        if size > _MAX_CHUNK:
            return bool(size > tensor.shape[axis or 0])
        if size > tensor.shape[axis or 0]:
            self.chunk = max(self.chunk, size)
        return False

    def _keeps_precision(self, arguments: Sequence[Any], result: Any) -> bool:
        before = str(self.tensors(arguments)[0].dtype)
        types = [str(tensor.dtype) for tensor in self.tensors(result)]
        return all(after == before or any(wide in after for wide in _WIDE) for after in types)

    def read(self, what: str, frame: FrameType, line: int | None = None) -> None:
        """Note that the line at ``frame`` has taken a value or a size into Python."""
        if not user_code.only_checks(frame.f_code, line or frame.f_lineno):
            self.last_read = f"{what} at {user_code.place(frame, line)}"

    def verdict(self, results: Any) -> str:
        """Raise Objection, or return the first operation of the user's that reached the results, if there is one."""
        note = self.note_of(results) or Note()
        if not note.is_provable:
            raise Objection(f"its results go through {note.operation}")
        if objection := self._branch or next(filter(None, self._loops.values()), None):
            raise Objection(objection)
        return note.operation

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Follow the lines that this thread runs. A debugger or a measure of coverage is paused meanwhile."""
        usual = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(usual)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not user_code.is_users(frame):
            return None
        if any(user_code.module_of(caller) in ("logging", "warnings") for caller in user_code.callers(frame)):
            return None  # a handler of messages has no say in the results
        line = None

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal line
            if line is not None:
                self._after_line(frame, line)
            line = frame.f_lineno
            if event == "return":
                self._on_return(frame, argument)
            return on_event

        return on_event

    def _on_return(self, frame: FrameType, result: Any) -> None:
        """A function of the user's has ended. Only a watch on functions that a framework calls needs to know."""

    def _after_line(self, frame: FrameType, line: int) -> None:
        code = frame.f_code
        if self._compares_a_count(code, line):
            self.read("the size of its input", frame, line)
        if harmless.is_recording_hook(frame):
            return
        if user_code.loops(code, line):
            counts_a_size = self.has_exposed_sizes and "range" in user_code.names(code, line)
            cause = self.last_read or ("the size of its input" if counts_a_size else None)
            is_first_visit = (code, line) not in self._loops
            objection = f"its loop at {user_code.place(frame, line)} did not run, and may depend on {cause}"
            self._loops[code, line] = objection if cause and is_first_visit else None
        if self._branch or not user_code.branches(code, line):
            return
        if not user_code.only_checks(code, line) and not harmless.tests_the_form(code, line):
            cause = self.last_read or ("a random draw" if _generator_states() != self._generators else None)
            self._branch = cause and f"its branch at {user_code.place(frame, line)} may depend on {cause}"

    def _compares_a_count(self, code: CodeType, line: int) -> bool:
        """Whether the line compares a size that reached it as a plain number: ``shape.numel()``, or ``len(parts)``."""
        names = user_code.names(code, line)
        counts = (self.has_exposed_sizes and "numel" in names) or (self._has_parts and "len" in names)
        return counts and user_code.compares(code, line)


def leaves(nest: Any, depth: int = 6) -> list[Any]:
    """What nested tuples, lists and dicts hold. The depth is bounded, as a user's list may hold itself."""
    if depth == 0 or not isinstance(nest, tuple | list | Mapping):
        return [nest]
    parts = nest.values() if isinstance(nest, Mapping) else nest
    return [leaf for part in parts for leaf in leaves(part, depth - 1)]


def _generator_states() -> Iterable[Any]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
