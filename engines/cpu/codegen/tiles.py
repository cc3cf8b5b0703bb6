"""The register tiles: C = A·B, or C += A·B, for a few rows of A and a few strips of B.

A's rows are contiguous. Each element of C is summed in the order of k, so a result does not depend on the vector
tile that made it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from llvmlite import ir

from rnnl.engines.cpu import jit
from rnnl.engines.cpu.codegen import formats, x86
from rnnl.engines.cpu.codegen.emit import F32, I8, I16, I32, I64, Function, Value, Variable, suffix, vector
from rnnl.engines.cpu.dots import AMX_ROWS, ROW_HEADER, Dot
from rnnl.engines.cpu.records import BLOCK, STRIDE_BYTES, TABLE_LINE, Tiles, offset_of
from rnnl.engines.cpu.signatures import EmptyCall, FillCall, TileCall
from rnnl.engines.runtime.strips import WIDTH

Row = Value | int
Column = tuple[int, int]  # a strip, and a register's first lane within it
Sums = dict[tuple[Row, Column], Value]


class _Footer(NamedTuple):
    """What makes real values of a column's integer sums."""

    excess: Value  # that the operand's centre has added
    scales: Value
    remainder: Value | None  # in static int8, for the part of the shift that is not in the centre


def emit(dot: Dot, lookahead: int = 0) -> str:
    """A function that fills the table of ``Tiles`` at its argument."""
    filler = Function(FillCall)
    table = filler.given.table

    @functools.cache
    def tile(rows: int, strips: int, kind: type[_Tile]) -> Value:
        return Value(filler, kind(filler.module, dot, rows, strips, lookahead).f.raw)

    for rows in range(1, dot.lone_rows + 1):
        matrix_unit = dot.isa.amx and rows >= dot.fewest_amx_rows
        (table + rows * TABLE_LINE).store(filler.constant(I64, dot.strips(rows)))
        for strips in range(1, dot.strips(rows) + 1):
            kernel = tile(rows + -rows % AMX_ROWS, strips, _AmxTile) if matrix_unit else tile(rows, strips, _VectorTile)
            (table + rows * TABLE_LINE + strips * 8).store(kernel)
    return jit.AS_WRITTEN + filler.source()


def emit_release() -> str:
    """What a thread calls after its AMX tiles."""
    f = Function(EmptyCall)
    x86.MatrixUnit(f).release()
    return f.source()


class _Tile:
    def __init__(self, module: ir.Module, dot: Dot, rows: int, strips: int, lookahead: int) -> None:
        self.f = f = Function(TileCall, module, f"tile_{rows}x{strips}", "f16c" in dot.isa.features)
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

    def deliver(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], _Footer]) -> None:
        if self.dot.weave.stored == "s8":  # never in slices, nor backward, so there is nothing to add to
            self._dequantize(rows, sums, footers)
            return
        with self.f.either(self.adds > 0) as branches:
            for adds, branch in zip((True, False), branches):
                with branch:
                    for row, column, target in self.places(rows, self.columns):
                        target.store(sums[row, column] + target.load(self.sum_type) if adds else sums[row, column])

    def _dequantize(self, rows: Sequence[Row], sums: Sums, footers: Callable[[Column], _Footer]) -> None:
        for row, column, target in self.places(rows, self.columns):
            if row is rows[0]:
                excess, scales, remainder = footers(column)
            total = (sums[row, column] - excess).cast("sitofp", F32)
            if remainder:
                target.store(total * scales + remainder)
            else:
                target.store(total * (scales * (self.a + self.a_row * row + -ROW_HEADER).load(F32).splat(self.lanes)))

    def footer(self, column: Column) -> _Footer:
        strip, lane = column
        footer = self.strips[strip] + self.padded_depth * self.by_k + lane * 4
        column_sums, scales = footer.load(self.sum_type), (footer + BLOCK).load(vector(F32, self.lanes))
        if not self.dot.static:
            return _Footer(column_sums * (128 * (self.dot.operand == "u8")), scales, None)
        centre = (self.record + offset_of(Tiles.centre)).load(I64).cast("trunc", I32).splat(self.lanes)
        scale, offset = ((self.record + offset_of(f)).load(F32).splat(self.lanes) for f in (Tiles.scale, Tiles.offset))
        scales *= scale
        return _Footer(column_sums * centre, scales, (column_sums.cast("sitofp", F32) * offset * scales).rounded())


class _Walk:
    """Evenly spaced addresses that move on together. ``sharing`` of them are reached from one register.

    Given an index to follow, LLVM keeps a register for each address, and spills them.
    """

    def __init__(self, first: Value, spacing: Value, count: int, sharing: int) -> None:
        self._bases = [Variable(first + spacing * index) for index in range(0, count, sharing)]
        self._spacing, self._count, self._sharing = spacing, count, sharing

    @property
    def first(self) -> Value:
        return self._bases[0].value

    @contextmanager
    def step(self, size: int) -> Iterator[list[Value]]:
        """Gives the addresses, and afterwards moves them on."""
        bases = [base.value for base in self._bases]
        yield [base + self._spacing * index for base in bases for index in range(self._sharing)][: self._count]
        for variable, base in zip(self._bases, bases):
            variable.value = (base + size).pinned(in_order=True)


class _VectorTile(_Tile):
    def emit(self, depth: Value) -> None:
        with self.repeats():
            self._emit_once(depth)

    def _emit_once(self, depth: Value) -> None:
        f, (stored, group, _) = self.f, self.dot.weave
        self.sums = {(r, c): Variable(f.constant(self.sum_type, 0)) for r in range(self.rows) for c in self.columns}
        if self.rows > 2 and stored != "s8":
            with f.when(self.adds > 0):  # to a gradient, which is far away; its rows may start in the middle of a line
                for _, _, place in self.places(range(self.rows), self.columns[:: WIDTH // self.lanes]):
                    (place + (BLOCK - 1)).prefetch(3)
        # What follows a row may be NaN. An f32 operand is taken one k at a time for that, even against pairs.
        self.step = 1 if self.dot.operand == "f32" else group
        self.left = _Walk(self.a, self.a_row, self.rows, sharing=3)
        self.right = _Walk(self.strips[0], self.b_strip, len(self.strips), sharing=1)
        stop, turn = self.padded_depth if stored == "s8" else depth, self._turn_bytes() // self.by_k
        with self._until(stop & -turn):
            # Its branch comes first: LLVM would move the products past it, and spill their operands.
            if 2 < self.rows <= self.dot.max_rows:  # others never share their strips with another tile
                self.prefetch(self._turn_bytes())
            self._advance(turn, self.lookahead * (self.rows > 2 and stored == "f32"))
        with self._until(stop & -group):
            self._advance(group)
        if stored == "bf16":
            with f.when((stop & 1) > 0):
                self._advance(1)
        self.deliver(range(self.rows), {key: total.value for key, total in self.sums.items()}, self.footer)

    def _turn_bytes(self) -> int:
        """Of each strip. A core shared with another thread is short of instructions, so the loop's own must be few.

        Longer turns take longer to compile, which the tiles for a product's last few strips would not repay.
        """
        if self.rows <= 2 or len(self.strips) < self.dot.strips(self.rows) or not self.dot.isa.features:
            return 2 * BLOCK
        return 8 * BLOCK if self.lanes == 8 and self.dot.weave.stored == "f32" else 4 * self.step * self.by_k

    def _until(self, k: Value) -> AbstractContextManager[None]:
        end = self.a + k * self.dot.operand_size
        return self.f.repeat(lambda: self.left.first < end)

    def _advance(self, count: int, lookahead: int = 0) -> None:
        """The products of the next ``count`` values of k."""
        with self.left.step(count * self.dot.operand_size) as rows, self.right.step(count * self.by_k) as strips:
            for k in range(0, count, self.step):
                self._multiply(rows, strips, k, alone=count < self.step)
                for strip in strips if lookahead else ():
                    (strip + (k * self.by_k + lookahead)).prefetch(3)

    def _multiply(self, rows: list[Value], strips: list[Value], k: int, alone: bool) -> None:
        """``alone`` is for the last k of an odd depth, which has no partner."""
        size, product = self.dot.operand_size, instruction(self.dot)
        left: dict[int, Value] = {}
        right: dict[Column, Value] = {}
        # Whichever side is smaller waits in registers, and the other passes through one.
        for row, column in self.sums if self.rows > len(self.columns) else sorted(self.sums, key=lambda key: key[1]):
            if column not in right:
                right[column] = self._weights(strips[column[0]], k, column[1])
            if row not in left:
                word = (rows[row] + k * size).load(F32 if self.dot.operand == "f32" else I32)
                left[row] = (word & 0xFFFF if alone else word).splat(self.lanes)
            self.sums[row, column].value = product(self.sums[row, column].value, left[row], right[column])

    def _weights(self, strip: Value, k: int, lane: int) -> Value:
        stored, group, _ = self.dot.weave
        place = strip + (k // group * group * self.by_k + lane * group * stored.itemsize)
        if self.dot.operand == "s16":
            return place.load(vector(I8, 2 * self.lanes)).cast("sext", I16)
        if group == 1:
            return formats.widened(place.load(vector(formats.ELEMENTS[stored], self.lanes)), stored)
        if self.dot.operand == "f32" and k % 2:
            self.f.forget_memory()  # to load the pair again is cheaper than to keep it in a register
        words = place.load(vector(I32, self.lanes))
        if self.dot.operand == "f32":  # a bf16 is the high half of an f32
            return (words & -0x10000 if k % 2 else words << 16).cast("bitcast", F32)
        return words


def instruction(dot: Dot) -> Callable[[Value, Value, Value], Value]:
    """What adds the product of two registers to a third."""
    if dot.operand == "f32":
        return lambda total, left, right: total + left * right
    if dot.operand == "s16":
        return x86.dot_s16 if dot.isa.features else _portable_dot_s16
    return x86.dot_bf16 if dot.operand == "bf16" else x86.dot_u8_s8


def _portable_dot_s16(total: Value, left: Value, right: Value) -> Value:
    products = left.bits_as(right.type).cast("sext", I32) * right.cast("sext", I32)
    even, odd = (products.shuffle(range(first, products.type.count, 2)) for first in (0, 1))
    return total + (even + odd)


class _AmxTile(_Tile):
    """Two matrix registers high and two wide, or one by four. It runs along the strips, so that A stays in L1.

    Registers 0 to 3 have the sums, 4 and 5 have A, and 6 and 7 have B.
    """

    def emit(self, depth: Value) -> None:
        f, given, self.unit = self.f, self.f.given, x86.MatrixUnit(self.f)
        tall, self.width, integers = self.rows > AMX_ROWS, len(self.columns), self.dot.weave.stored == "s8"
        upper = (self.real_rows + 1) >> 1 if tall else self.real_rows
        lower = self.real_rows - upper if tall else upper
        self.unit.configure([upper, upper, lower, lower, upper, lower])
        self.tops = [upper.like(0), upper] if tall else [upper.like(0)]
        self.registers = {(high, strip): 2 * high + strip for high in range(1 + tall) for strip in range(self.width)}
        self.whole = self.padded_depth if integers else depth & -self.dot.weave.depth_multiple
        self.spill = f.stack(self.width * self.rows * BLOCK)
        if not integers:
            self._copy_tails(depth)
        with self.repeats() as repeat:
            self.cursor.value = given.ahead + repeat * given.b.by_repeat
            for register in self.registers.values():
                self.unit.zero(register)
            if integers:
                self._run_along()
                with f.when(repeat > 0):  # while the matrix unit is busy
                    self._scale(repeat - 1)
                for (high, strip), register in self.registers.items():
                    place = self.spill + (self.tops[high] + strip * self.rows) * BLOCK
                    self.unit.store(register, place, depth.like(BLOCK))
            else:
                with f.when(self.adds > 0):
                    self._move_sums(self.unit.load)
                self._run_along()
                with f.when(self.whole < depth):
                    self._multiply(self.spill, depth.like(BLOCK), self.whole)
                self._move_sums(self.unit.store)
        if integers:
            self._scale(given.repeats - 1)

    def _copy_tails(self, depth: Value) -> None:
        """What follows a row of A may be NaN, or no memory at all."""
        f, kind = self.f, vector(I16, BLOCK // 2)
        with f.when(self.whole < depth), f.loop(0, self.real_rows) as row:
            real = f.constant(kind, range(kind.count)) < (depth - self.whole).cast("trunc", I16).splat(kind.count)
            tail = f.given.a.address + self.a_row * row + self.whole * 2
            options = f.constant(I32, 1), real, f.constant(kind, 0)
            (self.spill + row * BLOCK).store(f.call(f"llvm.masked.load.{suffix(kind)}.p0", kind, tail, *options))

    def _move_sums(self, move: Callable[[int, Value, Value], None]) -> None:
        for (high, strip), register in self.registers.items():
            move(register, self.c + self.c_row * self.tops[high] + self.c_strip * strip, self.c_row)

    def _run_along(self) -> None:
        with self.f.loop(0, self.whole, self.dot.weave.depth_multiple) as k:
            self._multiply(self.a + k * self.dot.operand_size, self.a_row, k)
            if self.rows > AMX_ROWS:
                self.prefetch(AMX_ROWS * BLOCK)

    def _multiply(self, rows: Value, pitch: Value, k: Value) -> None:
        for strip, address in enumerate(self.strips):
            self.unit.load(6 + strip % 2, address + k * self.by_k, k.like(BLOCK), once=True)
            for high, top in enumerate(self.tops):
                if strip == 0:
                    self.unit.load(4 + high, rows + pitch * top, pitch)
                self.unit.multiply(self.dot.operand, self.registers[high, strip], 4 + high, 6 + strip % 2)

    def _scale(self, repeat: Value) -> None:
        """Deliver the integer sums that a repeat has left in ``spill``."""
        given = self.f.given
        self.a, self.c = given.a.address, given.c.address + repeat * given.c.by_repeat
        self.strips = [given.b.address + repeat * given.b.by_repeat + self.b_strip * n for n in range(self.width)]
        footers = {column: self.footer(column) for column in self.columns}
        with self.f.loop(0, self.real_rows) as row:
            places = {column: self.spill + (row + column[0] * self.rows) * BLOCK for column in self.columns}
            totals: Sums = {(row, column): place.load(self.sum_type) for column, place in places.items()}
            self.deliver([row], totals, footers.__getitem__)
