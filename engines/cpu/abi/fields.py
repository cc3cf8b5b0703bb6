"""How a record is declared, and what its fields can be given.

Every field but a float is one word of 64 bits. Compiled code reads each word as an integer. The planner may give it
something whose value is not known yet, and the field's annotation says what:

| annotation | the planner gives | the word is filled in |
| --- | --- | --- |
| ``int`` | a number | at once |
| ``SizeWord`` | a number, or a formula of T and N | by the entry, when T or N changes |
| ``AddressWord`` | a ``Relocation``, or something to point at | by the entry at each call, or as the image is copied |
| ``SymbolWord`` | the ``Symbol`` of a kernel | at once, and the image lists it |
| ``Records`` | a list of records | as the image is copied; compiled code reads a ``Span`` |
"""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from rnnl.engines.contract.formulas import Size
from rnnl.engines.cpu.target.jit import Symbol


class Record(ctypes.Structure):
    types: ClassVar[dict[str, type]]  # of the fields, as ctypes knows them


_RecordType = TypeVar("_RecordType", bound=type[Record])


def record(cls: _RecordType) -> _RecordType:
    """The class, with a field of ctypes for each of its annotations."""
    scalars: dict[type, type] = {int: ctypes.c_int64, float: ctypes.c_float}
    cls.types = {name: scalars.get(kind) or kind for name, kind in cls.__annotations__.items()}
    cls._fields_ = list(cls.types.items())
    return cls


def offset_of(field: object) -> int:
    """The offset in bytes of a field, such as ``Area.width``, within its record."""
    return int(field.offset)  # type: ignore[attr-defined]


@record
class Span(Record):
    """An array of records."""

    first: int
    end: int


class Relocation(NamedTuple):
    """The address so many bytes into one of a call's arguments, which is known only when the call is made."""

    name: str
    offset: Size = 0

    def shifted(self, distance: Size) -> "Relocation":
        return Relocation(self.name, self.offset + distance)


class Blank(NamedTuple):
    """Zeroed bytes on cache lines of their own."""

    size: int


class Words(NamedTuple):
    """An array of words."""

    values: Sequence[Size | Relocation | Symbol]


Target: TypeAlias = Size | Relocation | Symbol | Blank | Words | bytes | Record | Sequence[Record]

if TYPE_CHECKING:
    _Read = TypeVar("_Read")
    _Given = TypeVar("_Given")

    class _Field(Generic[_Read, _Given]):
        def __get__(self, instance: object, owner: type) -> _Read: ...
        def __set__(self, instance: object, value: _Given) -> None: ...

    SizeWord: TypeAlias = _Field[int, Size]
    AddressWord: TypeAlias = _Field[int, Target]
    SymbolWord: TypeAlias = _Field[int, Symbol]
    Records: TypeAlias = _Field[Span, Sequence[Record]]
else:
    SizeWord = AddressWord = SymbolWord = int
    Records = Span
