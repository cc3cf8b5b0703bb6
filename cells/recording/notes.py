"""Notes: the operations of a step, without the values of their operands, and how they are done again on traced arrays.

An operation's arguments are noted as codes, which can be hashed:

| code | stands for |
| --- | --- |
| an int | the stand-in in that slot |
| ``("number", index, type)`` | one of this run's numbers |
| ``("array", index, type, shape, dtype)`` | one of this run's arrays from outside |
| ``("fixed", type, value)`` | what is compiled in, such as an axis or a flag |
| ``("indices", bytes, shape, dtype)`` | an array that is compiled in, such as the places of a split |
| ``(tuple, *codes)``, and so for ``list`` and ``slice`` | those of its parts |
| ``("batch",)`` | ``shape[0]`` |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnl.cells.tracing import functions
from rnnl.cells.tracing.algebra import lifted
from rnnl.cells.tracing.arrays import Traced
from rnnl.cells.tracing.trace import Leaf, traced_arguments
from rnnl.cells.tracing.tracer import Tracer

Code = Any
ArraySpec = tuple[int, tuple[int, ...], int | None, np.dtype[Any]]  # a slot, its dims, its batch's axis and its type

# One of the functions below, what it is to do, the codes of the arguments, and the keywords' names and codes.
NotedCall = tuple[Callable[..., Any], Any, tuple[Code, ...], tuple[tuple[str, Code], ...]]


def do_ufunc(tracer: Tracer, what: tuple[np.ufunc, str], args: list[Any], keywords: dict[str, Any]) -> Any:
    return functions.call_ufunc(tracer, *what, args, keywords)


def do_function(tracer: Tracer, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    tracer.operation = name
    return functions.call(tracer, name, args, keywords)


def do_member(tracer: Tracer, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    tracer.operation = name if callable(getattr(np.ndarray, name)) else ""
    member = getattr(args[0], name)
    return member(*args[1:], **keywords) if callable(member) else member


def do_call(tracer: Tracer, what: tuple[str, Any], args: list[Any], keywords: dict[str, Any]) -> Any:
    """The result of a function that takes traced arrays. ``what`` has its name, for messages, and the function."""
    tracer.operation, function = what
    return function(*args, **keywords)


def do_input(tracer: Tracer, leaf: Leaf, args: object, keywords: object) -> Traced:
    return traced_arguments(tracer, [leaf])[leaf.name]


def do_lift(tracer: Tracer, what: None, args: list[Any], keywords: object) -> Traced:
    return lifted(tracer, args[0])


@dataclass(slots=True, eq=False)
class Note:
    """An operation, after all those before it. The notes of all the runs of a step form a tree."""

    call: NotedCall
    place: str
    results: tuple[ArraySpec, ...]
    container: Any  # None for a single result, or else the type that holds them
    following: dict[NotedCall, Note]


class Replay:
    """Does noted operations on traced arrays. ``numbers`` and ``arrays`` are the operands from outside."""

    def __init__(
        self, tracer: Tracer, arguments: Iterable[Traced], numbers: Sequence[Any], arrays: Sequence[Any]
    ) -> None:
        self.tracer = tracer
        self.slots = list(arguments)
        self._numbers = numbers
        self._arrays = arrays

    def first(self, call: NotedCall, place: str) -> Note:
        """The note for an operation whose results are not known yet, which it does."""
        start = len(self.slots)
        container = self._do(call, place)
        results = tuple(spec_of(slot, self.slots[slot]) for slot in range(start, len(self.slots)))
        return Note(call, place, results, container, {})

    def again(self, note: Note) -> None:
        self._do(note.call, note.place)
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
                return lifted(self.tracer, self._arrays[parts[0]])
            case "fixed":
                return parts[1]
            case "indices":
                return np.ndarray(parts[1], parts[2], parts[0])
            case "batch":
                return self.tracer.batch
        values = map(self.decoded, parts)
        return slice(*values) if kind is slice else kind(values)

    def _do(self, call: NotedCall, place: str) -> Any:
        do, what, args, keywords = call
        self.tracer.place = place
        try:
            result = do(self.tracer, what, [*map(self.decoded, args)], {k: self.decoded(v) for k, v in keywords})
        finally:
            self.tracer.operation = ""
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


def spec_of(slot: int, array: Traced) -> ArraySpec:
    return slot, array.dims, array.row_axis, array.dtype
