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
    def __init__(self, module: ir.Module, dot: Dot, rows: int, strips: int, lookahead: int) -> None:
        self.f = f = Function(TileCall, module, f"tile_{rows}x{strips}", dot.isa)
        given = f.given
        self.a_row, self.b_strip, self.c_row, self.c_strip = (
            given.a.stride,
            given.b.stride,
            given.c.stride,
            given.c_strip,
        )
        self.adds, self.ahead_step, self.real_rows, self.record = given.adds, given.ahead_step, given.rows, given.tiles
        depth = given.depth
        self.dot, self.rows, self.lanes, self.cursor = dot, rows, dot.isa.lanes, Variable(given.ahead)
        self.credit, self.lookahead = Variable(f.constant(I64, 0)), lookahead
        self.columns = [(strip, lane) for strip in range(strips) for lane in range(0, WIDTH, self.lanes)]
        self.by_k = WIDTH * dot.weave.stored.itemsize
        self.sum_type = vector(I32 if dot.weave.stored == "s8" else F32, self.lanes)
        self.padded_depth = (depth + (dot.weave.depth_multiple - 1)) & -dot.weave.depth_multiple
        self.emit(depth)
        f.finish()

    @contextmanager
    def repeats(self) -> Iterator[Value]:
        given = self.f.given
        panels, strips = (given.a, given.b, given.c), self.columns[-1][0] + 1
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
        """Asks for each line once: to repeat a request costs an Intel core as much as to make it."""
        size, price = read_bytes // 2, STRIDE_BYTES // 2  # at least two tiles share the work
        self.credit.value += self.ahead_step
        with self.f.when(self.credit.value > price - 1):
            place = self.cursor.value
            for _ in self.strips:
                for line in range(0, size, BLOCK):
                    (place + line).prefetch(2)
                place = (place + self.b_strip).pinned()
            self.cursor.value += size
            self.credit.value -= price

    def places(self, rows: Sequence[Row], columns: Sequence[Column]) -> Iterator[tuple[Row, Column, Value]]:
        """Walks down each column of C. Left to itself, LLVM works all the addresses out early and spills them."""
        for strip, lane in columns:
            place = self.c + self.c_strip * strip + self.c_row * rows[0] + lane * 4
            for row in rows:
                place = place.pinned(in_order=True)
                yield row, (strip, lane), place
                place += self.c_row

    def deliver(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], Footer]) -> None:
        if self.dot.weave.stored == "s8":  # never in slices, nor backward, so there is nothing to add to
            self._dequantize(rows, sums, footers)
            return
        with self.f.either(self.adds > 0) as branches:
            for adds, branch in zip((True, False), branches):
                with branch:
                    for row, column, target in self.places(rows, self.columns):
                        target.store(sums[row, column] + target.load(self.sum_type) if adds else sums[row, column])

    def _dequantize(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], Footer]) -> None:
        for row, column, target in self.places(rows, self.columns):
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
            return Footer(column_sums * (128 * (self.dot.operand == "u8")), scales, None)
        centre = (self.record + offset_of(Tiles.centre)).load(I64).cast("trunc", I32).splat(self.lanes)
        scale, offset = ((self.record + offset_of(f)).load(F32).splat(self.lanes) for f in (Tiles.scale, Tiles.offset))
        scales *= scale
        return Footer(column_sums * centre, scales, (column_sums.cast("sitofp", F32) * offset * scales).rounded())
