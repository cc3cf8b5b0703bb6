"""The functions that ONNX Runtime calls. Those that can fail give one of its statuses, or 0."""

import ctypes

from rnnl.engines.cpu.abi.records import (
    F32,
    NEEDS_SCRATCHPAD,
    NEEDS_TABLES,
    UNFINISHED,
    Arguments,
    CallRecord,
    Launch,
    Pool,
    offset_of,
)
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call_c,
    compare_and_swap,
    observe,
    publish,
    read,
    read_length,
    record_at,
    two_words,
    write,
    write_byte,
)
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cpu.plan.launches import PAGE
from rnnl.hosts.onnxruntime import records as ort
from rnnl.hosts.onnxruntime.records import BATCH, STEPS, Buffer, CustomOp, Node, Port, Shared, Workplace

_PORT_BYTES, _ARGUMENT_BYTES = ctypes.sizeof(Port), ctypes.sizeof(Arguments)
_BUSY, _DIMS, _WORKPLACES = offset_of(Workplace.busy), offset_of(Workplace.dims), offset_of(Shared.workplaces)
_arguments_at, _buffer_at, _call_at = record_at(Arguments), record_at(Buffer), record_at(CallRecord)
_pool_at, _port_at = record_at(Pool), record_at(Port)
_shared_at, _workplace_at = record_at(Shared), record_at(Workplace)


@native
def _function(api: int, number: int) -> int:
    return read(api + 8 * number)


@native
def _failure(shared: Shared, code: int, message: int) -> int:
    return call_c(_function(shared.api, ort.CREATE_STATUS), code, message)


@native
def _allocate(shared: Shared, size: int) -> int:
    """0 if there is no memory."""
    result = two_words()
    status = call_c(_function(shared.api, ort.ALLOCATE), shared.allocator, size, result)
    if status:
        call_c(_function(shared.api, ort.RELEASE_STATUS), status)
        return 0
    return read(result)


@native
def _grow(shared: Shared, buffer: Buffer, needed: int) -> int:
    size = max(needed, buffer.size * 5 // 4)
    if buffer.owned:
        call_c(_function(shared.api, ort.FREE), shared.allocator, buffer.owned)
    buffer.owned = _allocate(shared, size + PAGE)
    buffer.address, buffer.size = (buffer.owned + PAGE - 1) & -PAGE, size * (buffer.owned != 0)
    return 0 if buffer.owned else _failure(shared, ort.FAIL, shared.no_memory)


@native
def _take_workplace(shared: Shared) -> int:
    """An idle one, or a new one. Nobody waits, so a fork strands nobody."""
    head = address_of(shared) + _WORKPLACES
    place = observe(head)
    while place:
        if compare_and_swap(place + _BUSY, 0, 1):
            return place
        place = _workplace_at(place).following
    place = _allocate(shared, shared.workplace_bytes)
    if place:
        for word in range(place, place + shared.workplace_bytes, 8):
            write(word, 0)
        new = _workplace_at(place)
        new.busy, new.following = 1, observe(head)
        while not compare_and_swap(head, new.following, place):
            new.following = observe(head)
    return place


@native
def _copy_image(node: Node, to: int) -> None:
    for offset in range(0, node.image_bytes, 8):
        write(to + offset, read(node.image + offset))
    for number in range(node.pointer_count):
        word = to + 8 * read(node.pointers + 8 * number)
        write(word, read(word) + to - node.image)
    node.has_run = 1


@native
def _read_dims(shared: Shared, value: int, port: Port, dims: int) -> int:
    """Of a tensor that must have the port's rank."""
    api, result, kind, status = shared.api, two_words(), two_words(), 0
    write(result + 8, -1)
    if value and shared.borrows_dims:
        status = call_c(_function(api, ort.BORROW_DIMS), value, kind, result, result + 8)
        for axis in range(port.rank * (read(result + 8) == port.rank)):
            write(dims + 8 * axis, read(read(result) + 8 * axis))
    elif value:
        status = call_c(_function(api, ort.GET_SHAPE), value, result)
        if not status:
            call_c(_function(api, ort.GET_RANK), read(result), result + 8)
            call_c(_function(api, ort.GET_DIMS), read(result), dims, port.rank)
            call_c(_function(api, ort.RELEASE_SHAPE), read(result))
    if status or read(result + 8) == port.rank:
        return status
    return _failure(shared, port.code, port.complaint)


@native
def _dim(port: Port, axis: int, given: Arguments) -> int:
    dim = read(port.dims + 8 * axis)
    return given.steps if dim == STEPS else given.batch if dim == BATCH else dim


@native
def _bind_inputs(node: Node, workplace: Workplace, image: int) -> int:
    shared, given, value = _shared_at(node.shared), _arguments_at(image + node.arguments), two_words()
    dims = address_of(workplace) + _DIMS
    for place in range(node.inputs.first, node.inputs.end, _PORT_BYTES):
        port = _port_at(place)
        status = call_c(_function(shared.api, ort.GET_INPUT), workplace.context, port.index, value)
        if not status:
            status = _read_dims(shared, read(value), port, dims)
        if status:
            return status
        if place == node.inputs.first:
            time_axis = read(port.dims) != STEPS
            given.steps, given.batch = read(dims + 8 * time_axis), read(dims + 8 - 8 * time_axis)
        for axis in range(port.rank):
            if read(dims + 8 * axis) != _dim(port, axis, given):
                return _failure(shared, port.code, port.complaint)
        status = call_c(_function(shared.api, ort.GET_DATA), read(value), image + port.argument)
        if status:
            return status
    return 0


@native
def _bind_outputs(node: Node, workplace: Workplace, image: int) -> int:
    shared, given, value = _shared_at(node.shared), _arguments_at(image + node.arguments), two_words()
    dims = address_of(workplace) + _DIMS
    for place in range(node.outputs.first, node.outputs.end, _PORT_BYTES):
        port = _port_at(place)
        for axis in range(port.rank):
            write(dims + 8 * axis, _dim(port, axis, given))
        status = call_c(_function(shared.api, ort.GET_OUTPUT), workplace.context, port.index, dims, port.rank, value)
        if status:
            return status
        if not read(value):
            return _failure(shared, ort.FAIL, shared.no_memory)
        status = call_c(_function(shared.api, ort.GET_DATA), read(value), image + port.argument)
        if status:
            return status
    return 0


@native
def _enter(node: Node, workplace: Workplace, image: int) -> int:
    """Provides what the entry asks for, until it is done. It has a host, so it never asks for threads."""
    shared, call, given = _shared_at(node.shared), _call_at(image), _arguments_at(image + node.arguments)
    given.host, status = address_of(workplace), 0
    while not status:
        given.scratchpad_size = workplace.scratchpad.size
        write(address_of(given) + _ARGUMENT_BYTES, workplace.scratchpad.address)
        call.tables, call.tables_size = workplace.tables.address, workplace.tables.size
        outcome = call_c(node.entry, call, given)
        while outcome == UNFINISHED:
            outcome = call_c(node.entry, call, 0)
        if outcome == NEEDS_SCRATCHPAD:
            status = _grow(shared, workplace.scratchpad, call.scratchpad_needed)
        elif outcome == NEEDS_TABLES:
            status = _grow(shared, workplace.tables, call.tables_needed)
        else:
            return _failure(shared, ort.INVALID_ARGUMENT, node.bad_length) if outcome else 0
    return status


@native
def _clear_empty_rows(node: Node, image: int) -> None:
    """The final states of a row without steps are zeros in ONNX Runtime, where the entry hands the initial ones on."""
    given = _arguments_at(image + node.arguments)
    for place in range(node.outputs.first, node.outputs.end, _PORT_BYTES):
        port = _port_at(place)
        inner, size = _dim(port, 1, given), _dim(port, 2, given) * F32
        for number in range(_dim(port, 0, given) * inner * (port.index > 0)):
            row = number // inner if read(port.dims) == BATCH else number % inner
            if not given.steps or not read_length(read(image + node.lengths) + 4 * row):
                for byte in range(number * size, (number + 1) * size):
                    write_byte(read(image + port.argument) + byte, 0)


@native
def _run(node: Node, workplace: Workplace) -> int:
    copy = _buffer_at(address_of(workplace) + node.copy)
    if not copy.size:
        status = _grow(_shared_at(node.shared), copy, node.image_bytes)
        if status:
            return status
        _copy_image(node, copy.address)
    status = _bind_inputs(node, workplace, copy.address)
    if not status:
        status = _bind_outputs(node, workplace, copy.address)
    if not status:
        status = _enter(node, workplace, copy.address)
    if not status and (node.lengths or not _arguments_at(copy.address + node.arguments).steps):
        _clear_empty_rows(node, copy.address)
    return status


@native
def compute(node: Node, context: int) -> int:
    shared = _shared_at(node.shared)
    place = _take_workplace(shared)
    if not place:
        return _failure(shared, ort.FAIL, shared.no_memory)
    workplace = _workplace_at(place)
    workplace.host.parallel, workplace.host.guest = shared.host.parallel, shared.host.guest
    workplace.api, workplace.context = shared.api, context
    status = _run(node, workplace)
    publish(place + _BUSY, 0)
    return status


@native
def parallel(guest: int, launch: Launch, threads: int, flags: int) -> int:
    """In the form of GOMP_parallel. Threads that ONNX Runtime lacks come one after another, and find nothing left."""
    workplace = _workplace_at(launch.host)
    status = call_c(_function(workplace.api, ort.PARALLEL_FOR), workplace.context, guest, launch.threads, 0, launch)
    if status:
        call_c(_function(workplace.api, ort.RELEASE_STATUS), status)
        call_c(guest, launch, 0)
    return 0


@native
def guest(launch: Launch, thread: int) -> int:
    return call_c(_pool_at(launch.pool).run, launch, -1 - thread)


# What the operator says of itself. Any session with the same options asks, and in Python a signal could spoil it.


@native
def name(operator: CustomOp) -> int:
    address: int = operator.name
    return address


@native
def input_type(operator: CustomOp, index: int) -> int:
    return ort.INT32 if index == ort.LENGTHS else ort.FLOAT


@native
def input_is_optional(operator: CustomOp, index: int) -> int:
    return min(index, 1)


@native
def input_count(operator: CustomOp) -> int:
    return ort.INPUTS


@native
def output_count(operator: CustomOp) -> int:
    return ort.OUTPUTS


@native
def zero(operator: CustomOp) -> int:
    return 0


@native
def one(operator: CustomOp) -> int:
    return 1
