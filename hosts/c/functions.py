"""The functions that C calls. Each has the library before C's own arguments, and none allocates."""

import ctypes

from rnnl.engines.cpu.abi.call_records import LINE_PAIR, Arguments
from rnnl.engines.cpu.loops.intrinsics import address_of, read, read_byte, read_length, record_at, write
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts import embedding
from rnnl.hosts.c import records as c
from rnnl.hosts.c.records import LEVELS, MOST_SIZE, MOST_SLOTS, Calls, Context, Field, Library, Region
from rnnl.hosts.calls import ADDRESSES
from rnnl.hosts.objects import choosing
from rnnl.hosts.objects.records import Variant
from rnnl.hosts.records import EmbeddedCall

_FIELD_BYTES, _REGION_BYTES, _CONTEXT_BYTES = ctypes.sizeof(Field), ctypes.sizeof(Region), ctypes.sizeof(Context)
_STATUSES = len(c.STATUSES)
_SEAL = 0x726E6E6C_2D637478
_arguments_at, _calls_at, _context_at = record_at(Arguments), record_at(Calls), record_at(Context)
_field_at, _region_at, _variant_at = record_at(Field), record_at(Region), record_at(Variant)


@native
def _aligned(number: int) -> int:
    return (number + LINE_PAIR - 1) & -LINE_PAIR


@native
def _level(size: int) -> int:
    level = 0
    while level < LEVELS - 1 and 1 << level < size:
        level += 1
    return level


@native
def _bytes_of(region: Region, steps: int, batch: int) -> int:
    peak = read(region.peaks + 8 * (_level(steps) * LEVELS + _level(batch)))
    return _aligned(peak + region.by_step * steps + region.by_row * batch + region.by_slot * steps * batch)


@native
def context_size(library: Library, steps: int, batch: int) -> int:
    if not (0 <= steps <= MOST_SIZE and 0 <= batch <= MOST_SIZE and steps * batch <= MOST_SLOTS):
        return 0
    size = 8 + _CONTEXT_BYTES + LINE_PAIR + 2 * _aligned(library.image_bytes)  # with room to align each
    for address in range(library.regions.first, library.regions.end, _REGION_BYTES):
        size += _bytes_of(_region_at(address), steps, batch)
    return size


@native
def _sealed(library: Library, memory: int) -> int:
    """The address of the Context in the caller's memory, if ``init`` has made one there; else 0."""
    address = (memory + 7) & -8
    return address if memory and _context_at(address).seal == address ^ address_of(library) ^ _SEAL else 0


@native
def _field_count(library: Library) -> int:
    count: int = (library.fields.end - library.fields.first) // _FIELD_BYTES
    return count


@native
def init(library: Library, memory: int, size: int, steps: int, batch: int) -> int:
    needed = context_size(library, steps, batch)
    if not memory:
        return c.BAD_POINTER
    if not needed:
        return c.BAD_SIZE
    if 0 <= size < needed:  # a size_t that reads as negative is larger than any
        return c.SMALL_CONTEXT
    variant = choosing.chosen(library.variants)
    if not variant:
        return c.NO_PROCESSOR

    address = (memory + 7) & -8
    for word in range(address, address + _CONTEXT_BYTES, 8):
        write(word, 0)
    context, calls = _context_at(address), _calls_at(_variant_at(variant).payload)
    context.first, context.end = memory, memory + needed
    context.max_steps, context.max_batch, context.variant = steps, batch, variant
    context.whole = _aligned(address + _CONTEXT_BYTES)
    context.ragged = context.whole + _aligned(library.image_bytes)
    embedding.copy_image(calls.whole, context.whole)
    embedding.copy_image(calls.ragged, context.ragged)

    free = context.ragged + _aligned(library.image_bytes)
    for number in range((library.regions.end - library.regions.first) // _REGION_BYTES):
        room = _bytes_of(_region_at(library.regions.first + number * _REGION_BYTES), steps, batch)
        if number == 0:
            context.workplace.scratchpad.address, context.workplace.scratchpad.size = free, room
        elif number == 1:
            context.workplace.tables.address, context.workplace.tables.size = free, room
        else:
            offset = ADDRESSES + 8 * (_field_count(library) + number - 2)
            write(context.whole + calls.whole.arguments + offset, free)
            write(context.ragged + calls.ragged.arguments + offset, free)
        free += room
    context.seal = address ^ address_of(library) ^ _SEAL
    return c.OK


@native
def _end_of(library: Library, tensors: int, number: int, steps: int, batch: int) -> int:
    field = _field_at(library.fields.first + number * _FIELD_BYTES)
    end: int = read(tensors + 8 * number) + batch * (field.by_row + steps * field.by_slot)
    return end


@native
def _check_tensors(library: Library, context: Context, tensors: int, steps: int, batch: int) -> int:
    count = _field_count(library)
    for number in range(count):
        first, end = read(tensors + 8 * number), _end_of(library, tensors, number, steps, batch)
        if first == end or (number == count - 1 and not first):
            continue
        if not first or first % 4:
            return c.BAD_POINTER
        if first < context.end and context.first < end:
            return c.OVERLAP
        for other in range(count if _field_at(library.fields.first + number * _FIELD_BYTES).is_written else 0):
            start, stop = read(tensors + 8 * other), _end_of(library, tensors, other, steps, batch)
            if other != number and start and max(first, start) < min(end, stop):
                return c.OVERLAP
    lengths = read(tensors + 8 * (count - 1))
    for row in range(batch if lengths else 0):
        if not 0 <= read_length(lengths + 4 * row) <= steps:
            return c.BAD_LENGTH
    return c.NO_LENGTHS if library.needs_lengths and batch and not lengths else c.OK


@native
def _enter(library: Library, context: Context, call: EmbeddedCall, copy: int, tensors: int) -> int:
    addresses = copy + call.arguments + ADDRESSES
    for number in range(_field_count(library)):
        write(addresses + 8 * number, read(tensors + 8 * number))
    if embedding.run(call, context.workplace, copy):
        return c.SMALL_CONTEXT  # which the entry says before it writes, and only if a region's bound is wrong
    given = _arguments_at(copy + call.arguments)
    for slot in range(given.steps * given.batch if library.checks else 0):
        if read_length(read(addresses + 8 * library.checks) + 4 * slot) & 0x7FFFFFFF:
            return c.BAD_INDEX
    return c.OK


@native
def run(library: Library, memory: int, steps: int, batch: int, tensors: int) -> int:
    if not memory or not tensors:
        return c.BAD_POINTER
    if not _sealed(library, memory):
        return c.NO_CONTEXT
    context = _context_at(_sealed(library, memory))
    if not (0 <= steps <= context.max_steps and 0 <= batch <= context.max_batch):
        return c.BAD_SIZE
    status = _check_tensors(library, context, tensors, steps, batch)
    if status:
        return status
    calls = _calls_at(_variant_at(context.variant).payload)
    is_ragged = read(tensors + 8 * (_field_count(library) - 1)) != 0
    call, copy = (calls.ragged, context.ragged) if is_ragged else (calls.whole, context.whole)
    given = _arguments_at(copy + call.arguments)
    given.steps, given.batch = steps, batch
    return _enter(library, context, call, copy, tensors)


@native
def isa(library: Library, memory: int) -> int:
    address = _sealed(library, memory)
    name: int = _variant_at(_context_at(address).variant).name if address else 0
    return name


@native
def error(library: Library, status: int) -> int:
    address: int = library.messages
    for _ in range(status if 0 <= status < _STATUSES else _STATUSES):
        while read_byte(address):
            address += 1
        address += 1
    return address
