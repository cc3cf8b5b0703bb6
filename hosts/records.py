"""The records that ``embedding`` reads. They serve any host."""

from rnnl.engines.cpu.abi.call_records import HostTeam
from rnnl.engines.cpu.abi.fields import AddressWord, Record, SymbolWord, record


@record
class Allocator(Record):
    """C functions. A host that must not allocate gives its workplace all the memory that it needs beforehand."""

    allocate: int  # like malloc
    free: int
    advise: int  # madvise, or 0


@record
class Buffer(Record):
    """Memory that only ever grows."""

    address: int
    size: int
    owned: int  # what the allocator gave, or 0


@record
class Workplace(Record):
    """What one call at a time works with. A host's own record begins with one, and adds what it needs."""

    host: HostTeam  # first, so that a launch's host leads here
    busy: int
    following: int  # the next in a list that only grows
    scratchpad: Buffer  # all the host's nodes use it, so it stays in the cache from layer to layer
    tables: Buffer


@record
class EmbeddedCall(Record):
    """The image of a call with the entry's Arguments in it, and all that it takes to copy and to run it."""

    entry: SymbolWord
    image: AddressWord
    image_bytes: int
    pointers: AddressWord  # the numbers of the image's words that lead into it
    pointer_count: int
    arguments: int  # their offset in the image
