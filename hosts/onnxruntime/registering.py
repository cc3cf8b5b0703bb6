"""The native functions by which an exported library of custom operators joins a session."""

import ctypes

from rnnl.engines.cpu.loops.intrinsics import address_of, call_c, read, read_byte, record_at, two_words, write
from rnnl.engines.cpu.loops.lowering import native
from rnnl.hosts.objects import choosing
from rnnl.hosts.objects.records import Variant
from rnnl.hosts.onnxruntime import records as ort
from rnnl.hosts.onnxruntime.records import ExportedOperator, Node, Shared

_NODE_BYTES, _ZERO, _DOT = ctypes.sizeof(Node), ord("0"), ord(".")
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
