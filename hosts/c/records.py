"""The records that an exported library reads, and its statuses."""

from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, record
from rnnl.hosts.objects.records import Variants
from rnnl.hosts.records import EmbeddedCall, Workplace

STATUSES = {  # by the ends of their names in the header, in the order of their numbers
    "OK": "success",
    "BAD_POINTER": "a pointer is null, or a tensor's is not aligned to 4 bytes",
    "BAD_SIZE": "steps or batch is negative, or is past what the context was made for",
    "SMALL_CONTEXT": "the context is smaller than context_size gives for these sizes",
    "NO_PROCESSOR": "this processor has none of the instruction sets that were exported",
    "NO_CONTEXT": "the context was not made by this model's init, or has moved since",
    "BAD_LENGTH": "a length is negative, or is more than steps",
    "OVERLAP": "a tensor that is written overlaps another, or a tensor overlaps the context",
    "NO_LENGTHS": "this model's source computes the lengths of its rows, so lengths may not be null",
    "BAD_INDEX": "an index or an integer in the step was out of range; the outputs and the state are not valid",
}
OK, BAD_POINTER, BAD_SIZE, SMALL_CONTEXT, NO_PROCESSOR, NO_CONTEXT, BAD_LENGTH, OVERLAP, NO_LENGTHS, BAD_INDEX = range(
    len(STATUSES)
)

MOST_SIZE, MOST_SLOTS = 2**31 - 1, 2**36  # of T or N, and of their product: no size in bytes then overflows
LEVELS = 10  # of a Region's peaks along each axis, for up to 1, 2, 4 and so on


@record
class Field(Record):
    """A pointer among the caller's tensors. The last is the lengths."""

    by_row: int  # bytes, as is the next
    by_slot: int
    is_written: int


@record
class Region(Record):
    """A part of a context. Its bytes for up to T and N are linear in T, N and their product, plus a peak."""

    by_step: int
    by_row: int
    by_slot: int
    peaks: AddressWord  # LEVELS by LEVELS words


@record
class Calls(Record):
    """A variant's payload. The addresses that either call takes are the fields, the spares, and then the weights."""

    whole: EmbeddedCall  # every row has all the steps
    ragged: EmbeddedCall


@record
class Library(Record):
    variants: Variants
    fields: Records
    regions: Records  # the scratchpad, the tables, and then each spare
    image_bytes: int  # the most that a working copy takes
    needs_lengths: int
    checks: int  # the position among the addresses of the output that reports bad integers, or 0
    messages: AddressWord  # one for each status and one for any other, each ended by a zero


@record
class Context(Record):
    """The start of the caller's memory. The working copies and the regions follow."""

    seal: int  # its address and the library's, mixed
    first: int  # the bytes that it takes
    end: int
    max_steps: int
    max_batch: int
    variant: int
    whole: int  # the working copies
    ragged: int
    workplace: Workplace
