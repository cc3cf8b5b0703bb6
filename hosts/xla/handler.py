"""The function that XLA calls. It gives one of XLA's errors, or 0."""

import ctypes

from rnnl.engines.cpu.abi.call_records import Arguments
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.loops.intrinsics import address_of, call_c, four_words, read, read_length, record_at, write
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts import embedding
from rnnl.hosts.records import Workplace
from rnnl.hosts.xla import records as xla
from rnnl.hosts.xla.records import CallFrame, NewError, Port, Shared, Target

_PORT_BYTES, _WORKPLACE_BYTES, _ERROR_BYTES = ctypes.sizeof(Port), ctypes.sizeof(Workplace), ctypes.sizeof(NewError)
_WORKPLACES, _COPIES = offset_of(Shared.workplaces), offset_of(Target.copies)
_arguments_at, _error_at, _port_at = record_at(Arguments), record_at(NewError), record_at(Port)
_shared_at, _workplace_at = record_at(Shared), record_at(Workplace)


@native
def _failure(frame: CallFrame, code: int, message: int) -> int:
    error = _error_at(four_words())
    error.struct_size, error.extension, error.message, error.code = _ERROR_BYTES, 0, message, code
    return call_c(read(frame.api + xla.API_CREATE_ERROR), error)


@native
def address_of_buffer(frame: CallFrame, number: int) -> int:
    """That of the data of an operand, or, past those, of a result."""
    if number < frame.operands.count:
        return read(read(frame.operands.buffers + 8 * number) + xla.BUFFER_DATA)
    return read(read(frame.results.buffers + 8 * (number - frame.operands.count)) + xla.BUFFER_DATA)


@native
def _run(frame: CallFrame, target: Target, holder: Workplace, extent: int) -> int:
    """Runs the working copy that ``holder`` has, or is given now. Returns the entry's status, or NO_MEMORY."""
    shared = _shared_at(target.shared)
    if not holder.scratchpad.size:
        if embedding.grow(shared.allocator, holder.scratchpad, target.call.image_bytes):
            return embedding.NO_MEMORY
        embedding.copy_image(target.call, holder.scratchpad.address)
    copy = holder.scratchpad.address
    given = _arguments_at(copy + target.call.arguments)
    given.steps, given.batch = read(extent), read(extent + 8)
    for address in range(target.ports.first, target.ports.end, _PORT_BYTES):
        port = _port_at(address)
        write(copy + port.argument, address_of_buffer(frame, port.buffer))
    workplace = embedding.take_workplace(target.shared + _WORKPLACES, _WORKPLACE_BYTES, shared.allocator)
    if not workplace:
        return embedding.NO_MEMORY
    status = embedding.run_growing(target.call, _workplace_at(workplace), copy, shared.allocator)
    embedding.leave_workplace(workplace)
    return status


@native
def handle(frame: CallFrame, target: Target) -> int:
    if frame.extension and read_length(frame.extension + xla.EXTENSION_TYPE) == xla.METADATA:
        write(read(frame.extension + xla.EXTENSION_METADATA) + xla.METADATA_VERSION, xla.VERSION)
        return 0
    extent = read(read(frame.attributes) + xla.ARRAY_DATA)
    if target.python:
        message = call_c(target.python, frame, read(extent), read(extent + 8))
        return _failure(frame, xla.INVALID_ARGUMENT, message) if message else 0
    if not target.call.entry:
        return _failure(frame, xla.INVALID_ARGUMENT, target.complaint)

    shared = _shared_at(target.shared)
    holder = embedding.take_workplace(address_of(target) + _COPIES, _WORKPLACE_BYTES, shared.allocator)
    status = embedding.NO_MEMORY
    if holder:
        status = _run(frame, target, _workplace_at(holder), extent)
        embedding.leave_workplace(holder)
    if status == embedding.NO_MEMORY:
        return _failure(frame, xla.RESOURCE_EXHAUSTED, shared.no_memory)
    return _failure(frame, xla.INVALID_ARGUMENT, target.complaint) if status else 0
