"""The entry inside another runtime, without Python: native code that serves any host.

For each call a host takes a workplace, copies the image into it the first time, writes T, N and the tensors' addresses
into the copy's arguments, and runs it. Nothing here allocates: the host does, with its own allocator.
"""

import ctypes

from rnnl.engines.cpu.abi.call_records import UNFINISHED, Arguments, CallRecord, Launch, Pool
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
from rnnl.hosts.records import EmbeddedCall, Workplace

_ARGUMENT_BYTES, _BUSY = ctypes.sizeof(Arguments), offset_of(Workplace.busy)
_arguments_at, _call_at = record_at(Arguments), record_at(CallRecord)
_pool_at, _workplace_at = record_at(Pool), record_at(Workplace)


@native
def take_workplace(head: int) -> int:
    """An idle workplace of the list at ``head``, now busy; or 0. Nobody waits, so a fork strands nobody."""
    address = observe(head)
    while address and not compare_and_swap(address + _BUSY, 0, 1):
        address = _workplace_at(address).following
    return address


@native
def add_workplace(head: int, address: int, size: int) -> None:
    """Makes new memory a busy workplace, and puts it at the head of a list."""
    for word in range(address, address + size, 8):
        write(word, 0)
    workplace = _workplace_at(address)
    workplace.busy = 1
    workplace.following = observe(head)
    while not compare_and_swap(head, workplace.following, address):
        workplace.following = observe(head)


@native
def leave_workplace(address: int) -> None:
    publish(address + _BUSY, 0)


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

    After NEEDS_SCRATCHPAD or NEEDS_TABLES, the host grows that buffer and runs it again. It never asks for threads.
    """
    record, given = _call_at(copy), _arguments_at(copy + call.arguments)
    given.host = address_of(workplace)
    given.scratchpad_size = workplace.scratchpad.size
    write(address_of(given) + _ARGUMENT_BYTES, workplace.scratchpad.address)
    record.tables, record.tables_size = workplace.tables.address, workplace.tables.size
    status = call_c(call.entry, record, given)
    while status == UNFINISHED:
        status = call_c(call.entry, record, 0)
    return status


@native
def guest(launch: Launch, thread: int) -> int:
    """What each of the host's threads calls, with its number."""
    return call_c(_pool_at(launch.pool).run, launch, -1 - thread)
