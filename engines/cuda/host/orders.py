"""Native code that fills a call's jobs in, and gives the driver its orders."""

import ctypes

from rnnl.engines.cpu.abi.call_records import Arguments
from rnnl.engines.cpu.loops.entry import evaluate_sizes, relocate
from rnnl.engines.cpu.loops.intrinsics import call_c, record_at, two_words, write
from rnnl.engines.cpu.loops.lowering import native
from rnnl.engines.cuda.host.records import GpuCall, Order, Round

_ORDER_BYTES, _ROUND_BYTES = ctypes.sizeof(Order), ctypes.sizeof(Round)
_RESULT = 0xFFFFFFFF  # the bits of the driver's answers
_order_at, _round_at = record_at(Order), record_at(Round)


@native
def fill(call: GpuCall, given: Arguments) -> int:
    """With a negative size of the scratchpad, it reads only T and N and evaluates the sizes."""
    if given.steps != call.call.steps or given.batch != call.call.batch:
        evaluate_sizes(call.call, given.steps, given.batch)
    if given.scratchpad_size >= 0:
        relocate(call.call, given)
    return 0


@native
def _give(call: GpuCall, order: Order, further: int, stream: int) -> int:
    if not order.threads:
        return call_c(call.replay, order.handle, stream) & _RESULT
    if not (order.x and order.y and order.z):
        return 0
    values, pointers = two_words(), two_words()
    write(values, order.job)
    write(values + 8, order.step + further)
    write(pointers, values)
    write(pointers + 8, values + 8)
    x, y, z = order.x, order.y, order.z
    return call_c(call.launch, order.handle, x, y, z, order.threads, 1, 1, 0, stream, pointers, 0) & _RESULT


@native
def _give_all(call: GpuCall, stream: int) -> int:
    for address in range(call.rounds.first, call.rounds.end, _ROUND_BYTES):
        own = _round_at(address)
        for turn in range(own.times):
            for place in range(own.orders.first, own.orders.end, _ORDER_BYTES):
                status = _give(call, _order_at(place), turn * own.stride, stream)
                if status:
                    return status
    return 0


@native
def give(call: GpuCall, stream: int) -> int:
    """Queues all the work. Returns the driver's first error, or 0."""
    status = call_c(call.push_context, call.context) & _RESULT
    if not status:
        status = _give_all(call, stream)
        call_c(call.pop_context, two_words())
    return status
