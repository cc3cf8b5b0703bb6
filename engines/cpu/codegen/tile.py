"""What all tiles share: C = A·B, or C += A·B, for a few rows of A, which are contiguous, and a few strips of B."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import BLOCK, STRIDE_BYTES, Tiles
from rnnl.engines.cpu.abi.signatures import TileCall
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, Function, Value, Variable, vector
from rnnl.engines.cpu.target.dots import ROW_HEADER, Dot

Row = Value | int
Column = tuple[int, int]  # a strip, and a register's first lane within it
Sums = dict[tuple[Row, Column], Value]


class Footer(NamedTuple):
    """What makes real values of a column's integer sums."""

    excess: Value  # that the operand's centre has added
    scales: Value
    remainder: Value | None  # in static int8, for the part of the shift that is not in the centre


class Tile:
    """The kernel for so many rows and strips. Making one emits it into ``module``; a subclass has the arithmetic."""

    def __init__(self, module: ir.Module, dot: Dot, rows: int, strips: int, lookahead: int) -> None:
        self.f = f = Function(TileCall, module, f"tile_{rows}x{strips}", dot.isa)
        given = f.given
        self.dot = dot
        self.rows = rows
        self.lanes = dot.isa.lanes
        self.lookahead = lookahead
        self.a_row = given.a.stride
        self.b_strip = given.b.stride
        self.c_row = given.c.stride
        self.c_strip = given.c_strip
        self.adds = given.adds
        self.real_rows = given.rows  # an AMX tile may have fewer than ``rows``
        self.record = given.tiles
        self.ahead_step = given.ahead_step
        self.cursor = Variable(given.ahead)  # what is prefetched next
        self.credit = Variable(f.constant(I64, 0))  # the prefetching that this tile owes
        depth = given.depth
        self.columns = [(strip, lane) for strip in range(strips) for lane in range(0, WIDTH, self.lanes)]
        self.by_k = WIDTH * dot.weave.stored.itemsize
        self.sum_type = vector(I32 if dot.weave.stored == "s8" else F32, self.lanes)
        self.padded_depth = (depth + (dot.weave.depth_multiple - 1)) & -dot.weave.depth_multiple
        self.emit(depth)
        f.finish()

    @contextmanager
    def repeats(self) -> Iterator[Value]:
        """Emits the loop that repeats the tile. Within it, ``a``, ``strips`` and ``c`` are the current addresses."""
        given = self.f.given
        panels = (given.a, given.b, given.c)
        strips = self.columns[-1][0] + 1
        corner = [Variable(panel.address) for panel in panels]
        with self.f.loop(0, given.repeats) as repeat:
            self.a, b, self.c = (address.value for address in corner)
            self.strips = [b + self.b_strip * strip for strip in range(strips)]
            yield repeat
            for address, panel in zip(corner, panels):
                address.value += panel.by_repeat

    def emit(self, depth: Value) -> None:
        raise NotImplementedError

    def prefetch(self, read_bytes: int) -> None:
        """Prefetches the next strips, each line once: to repeat a request costs an Intel core as much as to make it."""
        size = read_bytes // 2  # at least two tiles share the work
        price = STRIDE_BYTES // 2
        self.credit.value += self.ahead_step
        with self.f.when(self.credit.value > price - 1):
            address = self.cursor.value
            for _ in self.strips:
                for line in range(0, size, BLOCK):
                    (address + line).prefetch(2)
                address = (address + self.b_strip).pinned()
            self.cursor.value += size
            self.credit.value -= price

    def addresses(self, rows: Sequence[Row], columns: Sequence[Column]) -> Iterator[tuple[Row, Column, Value]]:
        """Walks down each column of C. Left to itself, LLVM works all the addresses out early and spills them."""
        for strip, lane in columns:
            address = self.c + self.c_strip * strip + self.c_row * rows[0] + lane * 4
            for row in rows:
                address = address.pinned(in_order=True)
                yield row, (strip, lane), address
                address += self.c_row

    def deliver(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], Footer]) -> None:
        """Stores the sums of some rows to C, or adds them to it."""
        if self.dot.weave.stored == "s8":  # never in slices, nor backward, so there is nothing to add to
            self._dequantize(rows, sums, footers)
            return
        with self.f.either(self.adds > 0) as branches:
            for adds, branch in zip((True, False), branches):
                with branch:
                    for row, column, target in self.addresses(rows, self.columns):
                        target.store(sums[row, column] + target.load(self.sum_type) if adds else sums[row, column])

    def _dequantize(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], Footer]) -> None:
        for row, column, target in self.addresses(rows, self.columns):
            if row is rows[0]:
                excess, scales, remainder = footers(column)
            total = (sums[row, column] - excess).cast("sitofp", F32)
            if remainder:
                target.store(total * scales + remainder)
            else:
                target.store(total * (scales * (self.a + self.a_row * row + -ROW_HEADER).load(F32).splat(self.lanes)))

    def footer(self, column: Column) -> Footer:
        strip, lane = column
        footer = self.strips[strip] + self.padded_depth * self.by_k + lane * 4
        column_sums, scales = footer.load(self.sum_type), (footer + BLOCK).load(vector(F32, self.lanes))
        if not self.dot.static:
            return Footer(column_sums * (128 if self.dot.operand == "u8" else 0), scales, None)
        centre = (self.record + offset_of(Tiles.centre)).load(I64).cast("trunc", I32).splat(self.lanes)
        scale, offset = ((self.record + offset_of(f)).load(F32).splat(self.lanes) for f in (Tiles.scale, Tiles.offset))
        scales *= scale
        return Footer(column_sums * centre, scales, (column_sums.cast("sitofp", F32) * offset * scales).unfused())
