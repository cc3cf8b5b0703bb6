"""The records by which an object picks an instruction set where it runs."""

from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, SymbolWord, record


@record
class Question(Record):
    """Something that a processor, or its system, may have: all the bits of ``mask`` in the answer of ``ask``."""

    ask: SymbolWord  # it takes the next two
    first: int
    second: int
    mask: int


@record
class Fill(Record):
    """A table of tiles, with the functions that fill it."""

    table: SymbolWord
    looking_ahead: SymbolWord
    plain: SymbolWord  # for a processor that foresees what a tile reads


@record
class Variant(Record):
    """What an object has for one instruction set."""

    name: AddressWord
    needs: Records  # of Question, which must be asked in this order
    fills: Records
    payload: AddressWord  # the host's own records


@record
class Variants(Record):
    all: Records  # of Variant, best first
    foresight: Records  # of Question
