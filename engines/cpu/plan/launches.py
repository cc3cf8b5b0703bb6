"""The launches of one call, and the arenas that hand out its memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnl.engines.contract.formulas import Formula, Size, choose, divide_up, is_same, most
from rnnl.engines.contract.strips import View
from rnnl.engines.cpu.abi.call_records import SHARE_BYTES, Launch
from rnnl.engines.cpu.abi.fields import Blank, Record, Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import F32, Axis, Quantizer, Transfer
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.plan.partition import Spread, spread_transfer
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.memory.buffers import CACHE_LINE

PAGE = 4096
_BAND_BYTES = 256 << 10


class Copy(NamedTuple):
    """dst = the sum of ``copies`` tensors from ``src`` on, plus dst itself if ``adds``. The views have one shape."""

    dst: Relocation
    dst_view: View
    src: Relocation | Blank | bytes
    src_view: View
    move: Symbol
    adds: bool = False
    copies: Size = 1  # 0 leaves dst alone
    by_copy: Size = 0
    quantizer: Quantizer | None = None
    keeps_order: bool = False  # the last two axes are the kernel's rows and columns, whatever their strides
    keeps_denormals: bool = False
    scales: bytes | None = None  # an f32 for each column


class Arena:
    """Hands out the offsets of regions that never overlap. Each starts on a cache line."""

    def __init__(self) -> None:
        self.size: Size = 0

    def take(self, size: Size) -> Size:
        """The offset of a new region."""
        offset = self.size
        self.size += divide_up(size, CACHE_LINE) * CACHE_LINE
        return offset

    def take_pages(self, size: Size) -> Size:
        """The offset of a new region that starts a page, where no other thread's prefetcher takes its lines."""
        self.size = divide_up(self.size, PAGE) * PAGE
        return self.take(size)


def launch(task: Symbol, job: Record | int, spread: Spread, most_shares: int) -> Launch:
    """A launch of one phase. Its progress is not in the scratchpad, where a user's writes could derail the threads."""
    return new(Launch, task=task, job=job, phases=1, progress=Blank(most_shares * SHARE_BYTES), **spread.fields())


def transfer(kernels: KernelSet, copies: Sequence[Copy], threads: int) -> list[Launch]:
    """One launch for all of ``copies``, which must not overlap; or none, if they are known to be empty."""
    if not copies:
        return []
    task = kernels.loop("transfer")  # even if it is not needed, so that no other T or N has anything to compile
    sizes = [math.prod(copy.dst_view.shape) * F32 * copy.copies for copy in copies]
    spread = spread_transfer(sum(sizes), threads)
    first: Transfer | None = None
    for copy, size in zip(copies, sizes):
        if not is_same(size, 0):
            first = changed(_transfer(copy, size), following=first or 0, tasks=spread.shares * spread.parts)
    if not first:
        return []
    result = launch(task, first, spread, threads)
    result.phases = sum(sizes) > 0
    return [result]


def _transfer(copy: Copy, size: Size) -> Transfer:
    """The record of a copy of ``size`` bytes. With only two axes, it is cut into bands of rows for the tasks."""
    columns, rows, *outer = _loop_order(copy)
    return new(
        Transfer,
        move=copy.move,
        quantizer=copy.quantizer or new(Quantizer),
        dst=copy.dst.shifted(copy.dst_view.offset),
        src=copy.src.shifted(copy.src_view.offset) if isinstance(copy.src, Relocation) else copy.src,
        scales=copy.scales or 0,
        keeps_denormals=copy.keeps_denormals,
        adds=copy.adds,
        copies=choose(size, copy.copies, 0),
        by_copy=copy.by_copy,
        columns=columns,
        rows=rows,
        band=most(1, rows.count) if outer else most(1, _BAND_BYTES // most(1, columns.count * F32 * 8)) * 8,
        outer=outer,
    )


def _loop_order(copy: Copy) -> list[Axis]:
    """The axes, innermost first: the destination's densest, then the source's if that is another."""

    def distance(size: Size) -> float:
        """A number to sort by, which is large for a formula."""
        return math.inf if isinstance(size, Formula) else size

    axes = [
        new(Axis, count=count, by_dst=by_dst, by_src=by_src)
        for count, by_dst, by_src in zip(copy.dst_view.shape, copy.dst_view.strides, copy.src_view.strides)
    ]
    if copy.keeps_order:
        return axes[::-1]
    axes = sorted((axis for axis in axes if distance(axis.count) > 1), key=lambda axis: distance(axis.by_dst))
    if len(axes) > 2 and distance(axes[0].by_src) > F32:
        axes.insert(1, axes.pop(min(range(1, len(axes)), key=lambda position: distance(axes[position].by_src))))
    return axes + [new(Axis, count=1) for _ in range(2 - len(axes))]
