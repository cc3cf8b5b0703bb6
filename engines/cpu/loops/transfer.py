"""Strided copies and sums of whole tensors: packing weights before a pass, and merging results after it."""

import ctypes

from rnnl.engines.cpu.abi.records import Axis, Transfer
from rnnl.engines.cpu.abi.signatures import MoveCall, Strided
from rnnl.engines.cpu.loops.intrinsics import address_of, call, float_mode, record_at, set_float_mode
from rnnl.engines.cpu.loops.lowering import native

_AXIS_BYTES = ctypes.sizeof(Axis)
_axis_at = record_at(Axis)
_transfer_at = record_at(Transfer)


@native
def enter(address: int, team: int, phase: int, task: int, thread: int, again: int) -> int:
    """Each task takes its fraction of every transfer in the list."""
    while address:
        transfer = _transfer_at(address)
        address, rows, columns = transfer.following, transfer.rows, transfer.columns
        bands = (rows.count + transfer.band - 1) // transfer.band
        items = bands * (transfer.copies > 0)
        for axis_address in range(transfer.outer.first, transfer.outer.end, _AXIS_BYTES):
            items *= _axis_at(axis_address).count
        mode = set_float_mode(float_mode(False)) if transfer.keeps_denormals else 0
        for item in range(items * task // transfer.tasks, items * (task + 1) // transfer.tasks):
            rest, band = divmod(item, bands)
            row = band * transfer.band
            dst, src = transfer.dst + row * rows.by_dst, transfer.src + row * rows.by_src
            for axis_address in range(transfer.outer.first, transfer.outer.end, _AXIS_BYTES):
                axis = _axis_at(axis_address)
                rest, index = divmod(rest, axis.count)
                dst += index * axis.by_dst
                src += index * axis.by_src
            for copy in range(transfer.copies):
                to = Strided(dst, rows.by_dst, columns.by_dst)
                of = Strided(src + copy * transfer.by_copy, rows.by_src, columns.by_src)
                count = min(transfer.band, rows.count - row)
                call(transfer.move, MoveCall(to, of, count, columns.count, transfer.adds or copy, address_of(transfer)))
        if transfer.keeps_denormals:
            set_float_mode(mode)
    return 0
