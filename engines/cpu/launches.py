"""The launches of one call for one T and N, with the places where the call's addresses go."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rnnl.engines.cpu import pool
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.partition import Spread, spread_transfer
from rnnl.engines.cpu.records import F32, SHARE_BYTES, Axis, Launch, Quantizer, Record, Span, Transfer
from rnnl.engines.runtime import buffers
from rnnl.engines.runtime.strips import View

SCRATCHPAD = "scratchpad"
# Two more names beside the arguments': a row of zeros, which absent inputs point at, and one of the states' zero.
ZEROS, FILLER = "zeros", "filler"

R = TypeVar("R", bound=Record)

PAGE = 4096
_BAND_BYTES = 256 << 10
_CLOCK_NANOSECONDS = 20e3


class Place(NamedTuple):
    """An offset into an argument."""

    name: str
    offset: int = 0

    def shifted(self, distance: int) -> Place:
        return Place(self.name, self.offset + distance)


class Copy(NamedTuple):
    """dst = the sum of ``copies`` tensors from ``src`` on, plus dst itself if ``adds``. The views have one shape."""

    dst: Place
    dst_view: View
    src: Place
    src_view: View
    move: int
    adds: bool = False
    copies: int = 1
    by_copy: int = 0
    quantizer: Quantizer | None = None
    keeps_order: bool = False  # the last two axes are the kernel's rows and columns, whatever their strides


class Arena:
    """Hands out offsets."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // buffers.CACHE_LINE) * buffers.CACHE_LINE
        return offset

    def take_pages(self, size: int) -> int:
        """Pages of its own, as a prefetcher that ran into another thread's would take its lines away."""
        self.size += -self.size % PAGE
        return self.take(size)


class Launches:
    def __init__(self) -> None:
        self.scratch = Arena()
        self._links: dict[str, list[tuple[Record, str, int]]] = defaultdict(list)
        self._addresses: dict[str, int] = {}
        self._arrays: list[object] = []
        self._launches: list[tuple[Launch, object]] = []

    def link(self, record: Record, field: str, place: Place) -> None:
        self._links[place.name].append((record, field, place.offset))

    def point_at(self, addresses: Mapping[str, int]) -> None:
        for name, links in self._links.items():
            if (address := addresses[name]) != self._addresses.get(name):
                self._addresses.pop(name, None)  # so that an interrupt leaves none half changed
                for record, field, offset in links:
                    setattr(record, field, address + offset)
                self._addresses[name] = address

    def array(self, span: Span, kind: type[R], count: int) -> Sequence[R]:
        """New records, which ``span`` now stands for."""
        records = (kind * count)()
        span.first = ctypes.addressof(records)
        span.end = span.first + ctypes.sizeof(records)
        self._arrays.append(records)
        return list(records)

    def table(self, kind: Any, values: Sequence[Any]) -> int:
        """The address of a copy of some numbers."""
        self._arrays.append(table := (kind * len(values))(*values))
        return ctypes.addressof(table)

    def launch(self, task: int, job: Record, spread: Spread, *referents: object) -> Launch:
        """``referents`` are kept alive with the job."""
        launch = Launch(task, ctypes.addressof(job), spread.teams, 1, spread.shares, spread.parts, spread.threads)
        launch.long = spread.worth_waking
        launch.tasks_between_clocks = math.ceil(_CLOCK_NANOSECONDS / max(spread.task_nanoseconds, 100))
        self._launches.append((launch, (job, referents)))
        return launch

    def transfer(self, kernels: Kernels, copies: Sequence[Copy], threads: int) -> None:
        """One launch for all of ``copies``, which must not overlap."""
        copies = [copy for copy in copies if all(copy.dst_view.shape) and copy.copies]
        if not copies:
            return
        spread = spread_transfer(sum(math.prod(copy.dst_view.shape) * F32 * copy.copies for copy in copies), threads)
        records: list[Transfer] = []
        referents = []
        for copy in copies:
            columns, rows, *outer = _loop_order(copy)
            axes = (Axis * len(outer))(*outer)
            record = Transfer(
                following=ctypes.addressof(records[-1]) if records else 0,
                tasks=spread.shares * spread.parts,
                move=copy.move,
                quantizer=copy.quantizer or Quantizer(),
                adds=copy.adds,
                copies=copy.copies,
                by_copy=copy.by_copy,
                columns=columns,
                rows=rows,
                band=max(1, _BAND_BYTES // (columns.count * F32 * 8)) * 8 if not outer else rows.count,
                outer=ctypes.addressof(axes),
                outer_count=len(outer),
            )
            self.link(record, "dst", copy.dst.shifted(copy.dst_view.offset))
            self.link(record, "src", copy.src.shifted(copy.src_view.offset))
            records.append(record)
            referents.append(axes)
        self.launch(kernels.loop("transfer"), records[-1], spread, records, referents)

    def runner(self) -> Callable[..., None]:
        """The boards are ours, not in the scratchpad, so that nothing a user writes there can derail the threads."""
        launches = [launch for launch, _ in self._launches]
        sizes = [launch.teams * launch.shares * SHARE_BYTES for launch in launches]
        boards = buffers.allocate("the threads' counters", sum(sizes))
        address = buffers.address_of(boards)
        for launch, size in zip(launches, sizes):
            launch.board, address = address, address + size
        return pool.runner(launches, self, boards)


def _loop_order(copy: Copy) -> list[Axis]:
    """The axes, innermost first: the destination's densest, then the source's if that is another."""
    triples = zip(copy.dst_view.shape, copy.dst_view.strides, copy.src_view.strides)
    if copy.keeps_order:
        return [Axis(*triple) for triple in triples][::-1]
    axes = sorted((Axis(*triple) for triple in triples if triple[0] > 1), key=lambda axis: axis.by_dst)
    if len(axes) > 2 and axes[0].by_src > F32:
        axes.insert(1, axes.pop(min(range(1, len(axes)), key=lambda position: axes[position].by_src)))
    return axes + [Axis(1, 0, 0)] * (2 - len(axes))
