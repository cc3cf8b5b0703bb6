"""Reorders on the pool's threads: calls whose only launches are transfers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides, dense, type_of
from rnnl.engines.contract.formulas import FormulaTable
from rnnl.engines.contract.plan import Entry
from rnnl.engines.contract.precision import RANGES, Qparams
from rnnl.engines.contract.strips import WIDTH, View
from rnnl.engines.cpu.abi import pool
from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.calls import SCRATCHPAD, CpuEntry, Template
from rnnl.engines.cpu.abi.fields import Blank, Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import F32, Quantizer
from rnnl.engines.cpu.plan import packing
from rnnl.engines.cpu.plan.kernel_set import ReorderKernels
from rnnl.engines.cpu.plan.launches import Copy, transfer
from rnnl.engines.cpu.target import isa as instruction_sets

_SRC, _DST = Relocation("src"), Relocation("dst")
_ROW = 2048  # elements: a dense tensor is cut into such rows, which tasks can divide
_UNSCALED = Qparams(np.ones((), np.float32))


def entry(src: MemoryDesc, dst: MemoryDesc, qparams: Qparams | None, threads: int) -> Entry | None:
    """An entry that takes the addresses of ``src`` and ``dst``, which must not overlap; or None if there is no kernel.

    ``qparams`` are those of the side that is u8 or s8. The entry takes no account of T and N.
    """
    types = {src.data_type, dst.data_type}
    if not src.strides or not src.size or (DataType.s32 in types and len(types) > 1):
        return None
    kernels = ReorderKernels(instruction_sets.allowed()[0], loads=True)
    call = new(CallRecord, steps=-1, stamp=bytes(32), pool=pool.workers().symbol)
    call.validity.by_row = call.resets.by_row = -1
    steps: list[list[Copy]] = []  # a launch for each
    if dst.strides:
        steps.append(list(_plain_copies(kernels, _DST, dst, src, qparams or _UNSCALED)))
    else:
        source = _SRC
        if len(types) > 1 and types & RANGES.keys():  # packing applies no scales, so a plain copy does that first
            source, scaled = Relocation(SCRATCHPAD), dense(dst.dims, type_of(dst))
            steps.append(list(_plain_copies(kernels, source, scaled, src, qparams or _UNSCALED)))
            call.scratchpad_needed, src = scaled.size, scaled
        zeros = Blank(WIDTH * F32)
        steps.append(list(packing.copies(kernels, source, byte_strides(src), dst, _DST, zeros, type_of(src))))
    steps = [[copy._replace(keeps_denormals=True) for copy in copies] for copies in steps]
    launches = [changed(launch, pool=call.pool) for copies in steps for launch in transfer(kernels, copies, threads)]
    call.launches, call.threads = launches, max(launch.threads for launch in launches)
    return CpuEntry(Template(call, FormulaTable(), (_SRC.name, _DST.name)), shares_scratchpads=True)


def _plain_copies(
    kernels: ReorderKernels, target: Relocation, dst: MemoryDesc, src: MemoryDesc, qparams: Qparams
) -> Iterator[Copy]:
    """The copies between two plain tensors."""
    by_column = qparams.scale.size > 1
    types = ("f32", "f32") if dst.data_type == "s32" else (type_of(dst), type_of(src))  # a copy only moves the bits
    move = kernels.move(*types, by_column)
    with np.errstate(over="ignore"):
        quantizer = new(Quantizer, scale=float(qparams.scale.flat[0]), shift=float(np.float32(qparams.shift)))
    views = View(0, dst.dims, byte_strides(dst)), View(0, src.dims, byte_strides(src))
    if not by_column:
        for dst_view, src_view in _in_long_rows(*views):
            yield Copy(target, dst_view, _SRC, src_view, move, quantizer=quantizer)
        return
    # Weights, whose inputs are axis 2. Each gate of each layer and direction is a matrix with a scale for each column.
    scales = np.broadcast_to(qparams.scale, (*dst.dims[:2], 1, *dst.dims[3:]))
    for index in np.ndindex(scales.shape[:-1]):
        dst_view, src_view = (_matrix(view, index) for view in views)
        yield Copy(target, dst_view, _SRC, src_view, move, keeps_order=True, scales=scales[index].tobytes())


def _matrix(weights: View, index: tuple[int, ...]) -> View:
    """The inputs by the units, from the row at ``index`` on."""
    _, shape, strides = weights
    offset = sum(position * stride for position, stride in zip(index, strides))
    return View(offset, (shape[2], shape[-1]), (strides[2], strides[-1]))


def _in_long_rows(dst: View, src: View) -> list[tuple[View, View]]:
    """The same elements, with the axes joined that follow each other on both sides."""
    axes: list[tuple[int, int, int]] = []  # the strides and the count, innermost first
    for by_dst, by_src, count in sorted(zip(dst.strides, src.strides, dst.shape)):
        if axes and (by_dst, by_src) == (axes[-1][0] * axes[-1][2], axes[-1][1] * axes[-1][2]):
            axes[-1] = (*axes[-1][:2], axes[-1][2] * count)
        elif count > 1:
            axes.append((by_dst, by_src, count))
    if len(axes) != 1:
        dst_strides, src_strides, shape = zip(*axes or [(0, 0, 1)])
        return [(View(0, shape, dst_strides), View(0, shape, src_strides))]
    ((by_dst, by_src, count),) = axes
    rows, rest = divmod(count, _ROW)
    whole = View(0, (rows, _ROW), (_ROW * by_dst, by_dst)), View(0, (rows, _ROW), (_ROW * by_src, by_src))
    last = View(rows * _ROW * by_dst, (rest,), (by_dst,)), View(rows * _ROW * by_src, (rest,), (by_src,))
    return [whole, last]
