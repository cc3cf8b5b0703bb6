"""The entry inside another runtime, without Python: native code that serves any host.

For each call a host takes a workplace, copies the image into it the first time, writes T, N and the tensors' addresses
into the copy's arguments, and runs it.
"""

import ctypes

from rnnl.engines.cpu.abi.call_records import (
    NEEDS_SCRATCHPAD,
    NEEDS_TABLES,
    UNFINISHED,
    Arguments,
    CallRecord,
    Launch,
    Pool,
)
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call_c,
    compare_and_swap,
    observe,
    publish,
    read,
    record_at,
    write,
)
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.plan.launches import PAGE
from rnnl.engines.memory.buffers import HUGE_PAGE
from rnnl.hosts.records import Allocator, Buffer, EmbeddedCall, Workplace

NO_MEMORY = -1  # a status, beside the entry's own
_UNNEEDED, _WANTS_HUGE_PAGES, _WANTS_SMALL_PAGES = 4, 14, 15  # MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE

_ARGUMENT_BYTES, _BUSY = ctypes.sizeof(Arguments), offset_of(Workplace.busy)
_arguments_at, _call_at = record_at(Arguments), record_at(CallRecord)
_pool_at, _workplace_at = record_at(Pool), record_at(Workplace)


@native
def take_workplace(head: int, size: int, allocator: Allocator) -> int:
    """An idle workplace of the list at ``head``, now busy; or a new one, zeroed; or 0 if there is no memory.

    Nobody waits, so a fork strands nobody.
    """
    address = observe(head)
    while address and not compare_and_swap(address + _BUSY, 0, 1):
        address = _workplace_at(address).following
    if address:
        return address
    address = call_c(allocator.allocate, size)
    if not address:
        return 0
    for word in range(address, address + size, 8):
        write(word, 0)
    workplace = _workplace_at(address)
    workplace.busy = 1
    workplace.following = observe(head)
    while not compare_and_swap(head, workplace.following, address):
        workplace.following = observe(head)
    return address


@native
def leave_workplace(address: int) -> None:
    publish(address + _BUSY, 0)


@native
def _give_back(advise: int, start: int, end: int) -> None:
    start, end = (start + PAGE - 1) & -PAGE, end & -PAGE
    if start < end:
        call_c(advise, start, end - start, _WANTS_SMALL_PAGES)  # or Linux would fill it up again
        call_c(advise, start, end - start, _UNNEEDED)


@native
def trim(advise: int, address: int, used: int, start: int, end: int) -> int:
    """Gives back what is unused of the allocation from ``start`` to ``end``. Returns the size left at ``address``.

    The slack that aligns it is resident if it came from the heap. The rest of its last huge page goes if it is much
    beside what is used. What stays is still contiguous in physical memory, and so spreads evenly over a core's L2.
    """
    used = (used + PAGE - 1) & -PAGE
    size = (used + HUGE_PAGE - 1) & -HUGE_PAGE
    if size - used >= used // 4:
        size = used
    _give_back(advise, start, address)
    _give_back(advise, address + size, end)
    return size


@native
def grow(allocator: Allocator, buffer: Buffer, needed: int) -> int:
    """Makes a buffer at least so large, and loses what it held. Returns 0, or NO_MEMORY."""
    used = max(needed, buffer.size * 5 // 4)
    page = HUGE_PAGE if allocator.advise and used >= HUGE_PAGE // 8 else PAGE  # as in ``buffers.allocate``
    size = (used + page - 1) & -page
    call_c(allocator.free, buffer.owned)
    buffer.owned = call_c(allocator.allocate, size + page)
    if not buffer.owned:
        buffer.size = 0
        return NO_MEMORY
    buffer.address, buffer.size = (buffer.owned + page - 1) & -page, size
    if page == HUGE_PAGE:
        call_c(allocator.advise, buffer.address, size, _WANTS_HUGE_PAGES)
        write(buffer.address + size - HUGE_PAGE, 0)  # which brings the whole of the last one
        buffer.size = trim(allocator.advise, buffer.address, used, buffer.owned, buffer.owned + size + page)
    return 0


@native
def copy_image(call: EmbeddedCall, copy: int) -> None:
    """Makes a working copy of a call's image, whose pointers lead into the copy."""
    for offset in range(0, call.image_bytes, 8):
        write(copy + offset, read(call.image + offset))
    for number in range(call.pointer_count):
        word = copy + 8 * read(call.pointers + 8 * number)
        write(word, read(word) + copy - call.image)


@native
def run(call: EmbeddedCall, workplace: Workplace, copy: int) -> int:
    """Runs a working copy with a workplace's memory and threads, and returns the entry's last status.

    It never asks for threads: they are the host's, or were hired when the call was laid out.
    """
    record, given = _call_at(copy), _arguments_at(copy + call.arguments)
    given.host = address_of(workplace) if workplace.host.parallel else 0
    given.scratchpad_size = workplace.scratchpad.size
    write(address_of(given) + _ARGUMENT_BYTES, workplace.scratchpad.address)
    record.tables, record.tables_size = workplace.tables.address, workplace.tables.size
    status = call_c(call.entry, record, given)
    while status == UNFINISHED:
        status = call_c(call.entry, record, 0)
    return status


@native
def run_growing(call: EmbeddedCall, workplace: Workplace, copy: int, allocator: Allocator) -> int:
    """As ``run``, but it grows the buffers that the entry asks for. Its status may also be NO_MEMORY."""
    record = _call_at(copy)
    while True:
        status = run(call, workplace, copy)
        if status == NEEDS_SCRATCHPAD:
            status = grow(allocator, workplace.scratchpad, record.scratchpad_needed)
        elif status == NEEDS_TABLES:
            status = grow(allocator, workplace.tables, record.tables_needed)
        else:
            return status
        if status:
            return status


@native
def guest(launch: Launch, thread: int) -> int:
    """What each of the host's threads calls, with its number."""
    return call_c(_pool_at(launch.pool).run, launch, -1 - thread)
