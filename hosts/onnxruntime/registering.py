"""The native functions by which an exported library of custom operators joins a session, and leaves it."""

import ctypes

from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.loops.intrinsics import (
    address_of,
    call_c,
    compare_and_swap,
    observe,
    read,
    read_byte,
    record_at,
    two_words,
    write,
)
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts import embedding
from rnnl.hosts.objects import choosing
from rnnl.hosts.objects.records import Variant
from rnnl.hosts.onnxruntime import records as ort
from rnnl.hosts.onnxruntime.records import ExportedOperator, Node, OrtWorkplace, Shared
from rnnl.hosts.records import Allocator, Buffer, Workplace

_NODE_BYTES, _ZERO, _DOT = ctypes.sizeof(Node), ord("0"), ord(".")
_BUFFER_BYTES, _WORKPLACE_BYTES = ctypes.sizeof(Buffer), ctypes.sizeof(OrtWorkplace)
_BUSY, _WORKPLACES = offset_of(Workplace.busy), offset_of(Shared.workplaces)
_buffer_at, _workplace_at = record_at(Buffer), record_at(Workplace)
_shared_at, _variant_at = record_at(Shared), record_at(Variant)


@native
def _minor_version(text: int) -> int:
    """The second number of a version such as 1.20.1."""
    while read_byte(text) and read_byte(text) != _DOT:
        text += 1
    minor = 0
    while read_byte(text) and 0 <= read_byte(text + 1) - _ZERO <= 9:
        text += 1
        minor = 10 * minor + read_byte(text) - _ZERO
    return minor


@native
def _failure(api: int, message: int) -> int:
    return call_c(read(api + 8 * ort.CREATE_STATUS), ort.FAIL, message)


@native
def register(operator: ExportedOperator, options: int, base: int) -> int:
    """Sessions may register at once, or while others run: each only writes what the others do."""
    minor = _minor_version(call_c(read(base + 8)))
    if minor < ort.API_VERSION:
        return _failure(call_c(read(base), 1), operator.too_old)
    api = call_c(read(base), ort.API_VERSION)
    variant = choosing.chosen(operator.variants)
    if not variant:
        return _failure(api, operator.no_processor)
    operator.nodes = _variant_at(variant).payload
    shared = _shared_at(operator.shared)
    shared.api, shared.borrows_dims = api, minor >= ort.BORROWING_VERSION

    domain = two_words()  # which is never freed, as it must outlive every session of these options
    status = call_c(read(api + 8 * ort.CREATE_DOMAIN), operator.domain, domain)
    if not status:
        status = call_c(read(api + 8 * ort.ADD_TO_DOMAIN), read(domain), address_of(operator))
    return status or call_c(read(api + 8 * ort.ADD_DOMAIN), options, read(domain))


@native
def create_kernel(operator: ExportedOperator, api: int, info: int, result: int) -> int:
    key = two_words()
    status = call_c(read(api + 8 * ort.GET_ATTRIBUTE), info, operator.key, key)
    if status:
        return status
    if not 0 <= read(key) < operator.node_count:
        return _failure(api, operator.unknown_node)
    write(result, operator.nodes + read(key) * _NODE_BYTES)
    return 0


@native
def _empty(allocator: Allocator, buffer: Buffer) -> None:
    call_c(allocator.free, buffer.owned)
    buffer.owned, buffer.address, buffer.size = 0, 0, 0


@native
def destroy_kernel(node: Node) -> int:
    """Frees the buffers of the idle workplaces, as the library may be unloaded next. Other sessions make them anew."""
    shared = _shared_at(node.shared)
    address = observe(address_of(shared) + _WORKPLACES)
    while address:
        workplace = _workplace_at(address)
        if compare_and_swap(address + _BUSY, 0, 1):
            _empty(shared.allocator, workplace.scratchpad)
            _empty(shared.allocator, workplace.tables)
            for copy in range(address + _WORKPLACE_BYTES, address + shared.workplace_bytes, _BUFFER_BYTES):
                _empty(shared.allocator, _buffer_at(copy))
            embedding.leave_workplace(address)
        address = workplace.following
    return 0
