"""The tile on AMX's matrix registers."""

from __future__ import annotations

from collections.abc import Callable

from rnnl.engines.cpu.abi.records import BLOCK
from rnnl.engines.cpu.abi.signatures import EmptyCall
from rnnl.engines.cpu.codegen import x86
from rnnl.engines.cpu.codegen.emit import I16, I32, Function, Value, suffix, vector
from rnnl.engines.cpu.codegen.tile import Sums, Tile
from rnnl.engines.cpu.target.dots import AMX_ROWS


def emit_release() -> str:
    """The IR of what a thread calls after its AMX tiles."""
    f = Function(EmptyCall)
    x86.MatrixUnit(f).release()
    return f.source()


class AmxTile(Tile):
    """A tile two matrix registers high and two wide, or one by four. It runs along the strips, so A stays in L1.

    Registers 0 to 3 have the sums, 4 and 5 have A, and 6 and 7 have B.
    """

    def emit(self, depth: Value) -> None:
        f, given = self.f, self.f.given
        self.unit = x86.MatrixUnit(f)
        self.width = len(self.columns)
        tall = self.rows > AMX_ROWS
        integers = self.dot.weave.stored == "s8"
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
                    address = self.spill + (self.tops[high] + strip * self.rows) * BLOCK
                    self.unit.store(register, address, depth.like(BLOCK))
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
        """Copies the end of each row of A to the stack, as what follows it may be NaN, or no memory at all."""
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
            addresses = {column: self.spill + (row + column[0] * self.rows) * BLOCK for column in self.columns}
            totals: Sums = {(row, column): address.load(self.sum_type) for column, address in addresses.items()}
            self.deliver([row], totals, footers.__getitem__)
