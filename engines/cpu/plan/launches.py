"""The launches of one call, as drafts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnl.engines.contract.formulas import Formula, Size, choose, is_never, most
from rnnl.engines.contract.strips import View
from rnnl.engines.cpu.abi.images import Blank, Place, draft
from rnnl.engines.cpu.abi.kernels import Kernels
from rnnl.engines.cpu.abi.records import F32, SHARE_BYTES, Axis, Launch, Quantizer, Record, Transfer
from rnnl.engines.cpu.plan.partition import Spread, divide_up, spread_transfer
from rnnl.engines.memory.buffers import CACHE_LINE

PAGE = 4096
_BAND_BYTES = 256 << 10


class Copy(NamedTuple):
    """dst = the sum of ``copies`` tensors from ``src`` on, plus dst itself if ``adds``. The views have one shape."""

    dst: Place
    dst_view: View
    src: Place | Blank | bytes
    src_view: View
    move: int
    adds: bool = False
    copies: Size = 1  # 0 leaves dst alone
    by_copy: Size = 0
    quantizer: Quantizer | None = None
    keeps_order: bool = False  # the last two axes are the kernel's rows and columns, whatever their strides


class Arena:
    """Hands out offsets."""

    def __init__(self) -> None:
        self.size: Size = 0

    def take(self, size: Size) -> Size:
        offset, self.size = self.size, self.size + divide_up(size, CACHE_LINE) * CACHE_LINE
        return offset

    def take_pages(self, size: Size) -> Size:
        """Pages of its own, as a prefetcher that ran into another thread's would take its lines away."""
        self.size = divide_up(self.size, PAGE) * PAGE
        return self.take(size)


def launch(task: int, job: Record | int, spread: Spread, most_shares: int) -> Launch:
    """Its board is not in the scratchpad, so that nothing a user writes there can derail the threads."""
    return draft(Launch, task=task, job=job, phases=1, board=Blank(most_shares * SHARE_BYTES), **spread.fields())


def transfer(kernels: Kernels, copies: Sequence[Copy], threads: int) -> list[Launch]:
    """One launch for all of ``copies``, which must not overlap; or none, if they are known to be empty."""
    if not copies:
        return []
    task = kernels.loop("transfer")  # even if it is not needed, so that no other T or N has anything to compile
    sizes = [math.prod(copy.dst_view.shape) * F32 * copy.copies for copy in copies]
    spread, record = spread_transfer(sum(sizes), threads), None
    for copy, size in zip(copies, sizes):
        if is_never(size):
            continue
        columns, rows, *outer = _loop_order(copy)
        record = draft(
            Transfer,
            following=record or 0,
            tasks=spread.shares * spread.parts,
            move=copy.move,
            quantizer=copy.quantizer or draft(Quantizer),
            dst=copy.dst.shifted(copy.dst_view.offset),
            src=copy.src.shifted(copy.src_view.offset) if isinstance(copy.src, Place) else copy.src,
            adds=copy.adds,
            copies=choose(size, copy.copies, 0),
            by_copy=copy.by_copy,
            columns=columns,
            rows=rows,
            band=most(1, rows.count) if outer else most(1, _BAND_BYTES // most(1, columns.count * F32 * 8)) * 8,
            outer=outer,
        )
    if not record:
        return []
    result = launch(task, record, spread, threads)
    result.phases = sum(sizes) > 0
    return [result]


def _loop_order(copy: Copy) -> list[Axis]:
    """The axes, innermost first: the destination's densest, then the source's if that is another."""

    def distance(stride: Size) -> float:
        return math.inf if type(stride) is Formula else stride

    axes = [
        draft(Axis, count=count, by_dst=to, by_src=of)
        for count, to, of in zip(*copy.dst_view[1:], copy.src_view.strides)
    ]
    if copy.keeps_order:
        return axes[::-1]
    axes = sorted((axis for axis in axes if distance(axis.count) > 1), key=lambda axis: distance(axis.by_dst))
    if len(axes) > 2 and distance(axes[0].by_src) > F32:
        axes.insert(1, axes.pop(min(range(1, len(axes)), key=lambda position: distance(axes[position].by_src))))
    return axes + [draft(Axis, count=1) for _ in range(2 - len(axes))]
