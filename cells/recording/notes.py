"""Notes: the operations of a step, without the values of their operands, and how they are done again on traced arrays.

An operation's arguments are noted as codes, which can be hashed:

| code | stands for |
| --- | --- |
| an int | the stand-in in that slot |
| ``("number", index, type)`` | one of this run's numbers |
| ``("array", index, type, shape, dtype)`` | one of this run's arrays from outside |
| ``("fixed", type, value)`` | what is part of the program, such as an axis or a flag |
| ``("indices", bytes, shape, dtype)`` | an array that is, such as the places of a split |
| ``(tuple, *codes)``, and so for ``list`` and ``slice`` | those of its parts |
| ``("batch",)`` | ``shape[0]`` |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.tracing import functions
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.tracer import Recording

Code = Any
Layout = tuple[int, tuple[int, ...], int | None, np.dtype[Any]]  # a slot, its dims, its batch's axis and its type

# One of the functions below, what it is to do, the codes of the arguments, and the keywords' names and codes.
Operation = tuple[Callable[..., Any], Any, tuple[Code, ...], tuple[tuple[str, Code], ...]]


def do_ufunc(recording: Recording, what: tuple[np.ufunc, str], args: list[Any], keywords: dict[str, Any]) -> Any:
    return functions.call_ufunc(recording, *what, args, keywords)


def do_function(recording: Recording, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    recording.operation = name
    return functions.call(recording, name, args, keywords)


def do_member(recording: Recording, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    recording.operation = name if callable(getattr(np.ndarray, name)) else ""
    member = getattr(args[0], name)
    return member(*args[1:], **keywords) if callable(member) else member


def do_call(recording: Recording, what: tuple[str, Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    """For a function that takes traced arrays, which comes with its name for messages."""
    recording.operation, function = what
    return function(*args, **keywords)


class Note(NamedTuple):
    """An operation, after all those before it. The notes of all the runs of a step form a tree."""

    operation: Operation
    place: str
    results: tuple[Layout, ...]
    container: Any  # None for a single result, or else the type that holds them
    following: dict[Operation, Note]


class Replay:
    """Does noted operations on traced arrays. ``numbers`` and ``arrays`` are the operands from outside."""

    def __init__(
        self, recording: Recording, arguments: Iterable[Traced], numbers: Sequence[Any], arrays: Sequence[Any]
    ) -> None:
        self.recording = recording
        self.slots = list(arguments)
        self._numbers = numbers
        self._arrays = arrays

    def first(self, operation: Operation, place: str) -> Note:
        """Do an operation whose results are not known yet."""
        start = len(self.slots)
        container = self._do(operation, place)
        results = tuple(layout_of(slot, self.slots[slot]) for slot in range(start, len(self.slots)))
        return Note(operation, place, results, container, {})

    def again(self, note: Note) -> None:
        self._do(note.operation, note.place)
        for slot, _, _, dtype in note.results:  # a number that is read at run time must widen no type
            self.slots[slot].dtype = dtype

    def decoded(self, code: Code) -> Any:
        if isinstance(code, int):
            return self.slots[code]
        kind, *parts = code
        match kind:
            case "number":
                return self._numbers[parts[0]]
            case "array":  # traced at once, as what the tracer computed from a plain one would be compiled in
                return lifted(self.recording, self._arrays[parts[0]])
            case "fixed":
                return parts[1]
            case "indices":
                return np.ndarray(parts[1], parts[2], parts[0])
            case "batch":
                return self.recording.batch
        values = map(self.decoded, parts)
        return slice(*values) if kind is slice else kind(values)

    def _do(self, operation: Operation, place: str) -> Any:
        do, what, args, keywords = operation
        self.recording.place = place
        try:
            result = do(self.recording, what, [*map(self.decoded, args)], {k: self.decoded(v) for k, v in keywords})
        finally:
            self.recording.operation = ""
        if isinstance(result, Traced):
            self.slots.append(result)
            return None
        self.slots += result or ()
        return type(result or ())


def slots_in(codes: Iterable[Code]) -> Iterator[int]:
    for code in codes:
        if isinstance(code, int):
            yield code
        elif code[0] in (tuple, list):
            yield from slots_in(code[1:])


def layout_of(slot: int, array: Traced) -> Layout:
    return slot, array.dims, array.row_axis, array.dtype
