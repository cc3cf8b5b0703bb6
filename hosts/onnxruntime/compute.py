"""The functions that ONNX Runtime calls. Those that can fail give one of its statuses, or 0."""

import ctypes

from rnnl.engines.cpu.abi.call_records import Arguments, Launch
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call_c,
    read,
    read_length,
    record_at,
    two_words,
    write,
    write_byte,
)
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts import embedding
from rnnl.hosts.onnxruntime import records as ort
from rnnl.hosts.onnxruntime.records import BATCH, STEPS, CustomOp, Node, OrtWorkplace, Port, Shared
from rnnl.hosts.records import Buffer

_PORT_BYTES = ctypes.sizeof(Port)
_DIMS, _WORKPLACES = offset_of(OrtWorkplace.dims), offset_of(Shared.workplaces)
_arguments_at, _buffer_at = record_at(Arguments), record_at(Buffer)
_port_at, _shared_at, _workplace_at = record_at(Port), record_at(Shared), record_at(OrtWorkplace)


@native
def _function(api: int, number: int) -> int:
    return read(api + 8 * number)


@native
def _failure(shared: Shared, code: int, message: int) -> int:
    return call_c(_function(shared.api, ort.CREATE_STATUS), code, message)


@native
def _read_dims(shared: Shared, value: int, port: Port, dims: int) -> int:
    """Writes a tensor's dims at ``dims``. It fails unless the tensor has the port's rank."""
    api = shared.api
    result, kind = two_words(), two_words()
    status = 0
    write(result + 8, -1)
    if value and shared.borrows_dims:
        status = call_c(_function(api, ort.BORROW_DIMS), value, kind, result, result + 8)
        for axis in range(port.rank if read(result + 8) == port.rank else 0):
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
def _bind_inputs(node: Node, workplace: OrtWorkplace, image: int) -> int:
    shared = _shared_at(node.shared)
    given = _arguments_at(image + node.call.arguments)
    value = two_words()
    dims = address_of(workplace) + _DIMS
    for address in range(node.inputs.first, node.inputs.end, _PORT_BYTES):
        port = _port_at(address)
        status = call_c(_function(shared.api, ort.GET_INPUT), workplace.context, port.index, value)
        if not status:
            status = _read_dims(shared, read(value), port, dims)
        if status:
            return status
        if address == node.inputs.first:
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
def _bind_outputs(node: Node, workplace: OrtWorkplace, image: int) -> int:
    shared = _shared_at(node.shared)
    given = _arguments_at(image + node.call.arguments)
    value = two_words()
    dims = address_of(workplace) + _DIMS
    for address in range(node.outputs.first, node.outputs.end, _PORT_BYTES):
        port = _port_at(address)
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
def _enter(node: Node, workplace: OrtWorkplace, image: int) -> int:
    shared = _shared_at(node.shared)
    status = embedding.run_growing(node.call, workplace.common, image, shared.allocator)
    if status == embedding.NO_MEMORY:
        return _failure(shared, ort.FAIL, shared.no_memory)
    return _failure(shared, ort.INVALID_ARGUMENT, node.bad_length) if status else 0


@native
def _clear_empty_rows(node: Node, image: int) -> None:
    """Zeroes the final states of rows without steps, as ONNX Runtime does. The entry hands the initial ones on."""
    given = _arguments_at(image + node.call.arguments)
    for address in range(node.outputs.first, node.outputs.end, _PORT_BYTES):
        port = _port_at(address)
        inner, size = _dim(port, 1, given), _dim(port, 2, given) * F32
        for number in range(_dim(port, 0, given) * inner if port.index > 0 else 0):
            row = number // inner if read(port.dims) == BATCH else number % inner
            if not given.steps or not read_length(read(image + node.lengths) + 4 * row):
                for byte in range(number * size, (number + 1) * size):
                    write_byte(read(image + port.argument) + byte, 0)


@native
def _run(node: Node, workplace: OrtWorkplace) -> int:
    copy = _buffer_at(address_of(workplace) + node.copy)
    if not copy.size:
        shared = _shared_at(node.shared)
        if embedding.grow(shared.allocator, copy, node.call.image_bytes):
            return _failure(shared, ort.FAIL, shared.no_memory)
        embedding.copy_image(node.call, copy.address)
        node.has_run = 1
    status = _bind_inputs(node, workplace, copy.address)
    if not status:
        status = _bind_outputs(node, workplace, copy.address)
    if not status:
        status = _enter(node, workplace, copy.address)
    if not status and (node.lengths or not _arguments_at(copy.address + node.call.arguments).steps):
        _clear_empty_rows(node, copy.address)
    return status


@native
def compute(node: Node, context: int) -> int:
    shared = _shared_at(node.shared)
    head = address_of(shared) + _WORKPLACES
    address = embedding.take_workplace(head, shared.workplace_bytes, shared.allocator)
    if not address:
        return _failure(shared, ort.FAIL, shared.no_memory)
    workplace = _workplace_at(address)
    workplace.common.host.parallel = shared.host.parallel
    workplace.common.host.guest = shared.host.guest
    workplace.api = shared.api
    workplace.context = context
    status = _run(node, workplace)
    embedding.leave_workplace(address)
    return status


@native
def parallel(function: int, launch: Launch, threads: int, flags: int) -> int:
    """Runs a launch on the session's threads, like GOMP_parallel. Those that it lacks come later, and find no work."""
    workplace = _workplace_at(launch.host)
    status = call_c(_function(workplace.api, ort.PARALLEL_FOR), workplace.context, function, launch.threads, 0, launch)
    if status:
        call_c(_function(workplace.api, ort.RELEASE_STATUS), status)
        call_c(function, launch, 0)
    return 0


guest = embedding.guest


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
