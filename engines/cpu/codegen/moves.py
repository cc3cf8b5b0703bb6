"""The kernel that copies a strided matrix, or adds it to another.

    move(dst, dst_row, dst_column, src, src_row, src_column, rows, columns, adds)

It gathers inputs, scatters outputs, packs weights and transposes.
"""

from __future__ import annotations

from rnnl.engines.cpu.codegen.emit import F32, Function, Value, vector
from rnnl.engines.cpu.isa import Isa


def emit(isa: Isa) -> str:
    f = Function("piipiiiii")
    with f.either(f.arguments[-1] > 0) as (adding, copying):
        with adding:
            _Move(f, isa, adds=True).emit()
        with copying:
            _Move(f, isa, adds=False).emit()
    return f.source()


class _Move:
    def __init__(self, f: Function, isa: Isa, adds: bool) -> None:
        self._f, self._adds, self._square = f, adds, min(isa.lanes, 8)
        self._dst, self._dst_row, self._dst_column, self._src, self._src_row, self._src_column = f.arguments[:6]
        self._rows, self._columns = f.arguments[6:8]

    def emit(self) -> None:
        f, dense = self._f, self._dst_column.equals(4)
        with f.either(dense & self._src_column.equals(4)) as (straight, other):
            with straight:
                self._straight()
            with other:
                whole = (dense & self._src_row.equals(4)).select(self._rows & -self._square, 0)
                whole_columns = self._columns & -self._square
                with f.loop(0, whole, self._square) as row, f.loop(0, whole_columns, self._square) as column:
                    self._transpose(row, column)
                with (
                    f.loop(0, self._rows) as row,
                    f.loop((row < whole).select(whole_columns, 0), self._columns) as column,
                ):
                    self._put(row, column, self._get(row, column, 1))

    def _straight(self) -> None:
        with self._f.loop(0, self._rows) as row:
            done: Value | int = 0
            for lanes in (16, 4, 1):
                stop = self._columns & -lanes
                with self._f.loop(done, stop, lanes) as column:
                    self._put(row, column, self._get(row, column, lanes))
                done = stop

    def _transpose(self, row: Value, column: Value) -> None:
        size = self._square
        lines = [self._get(row, column + offset, size) for offset in range(size)]
        distance = size // 2
        while distance:  # exchange the off-diagonal blocks of each size in turn
            low = [lane + size - distance if lane & distance else lane for lane in range(size)]
            high = [lane + distance for lane in low]
            for first in (line for line in range(size) if not line & distance):
                one, other = lines[first], lines[first + distance]
                lines[first], lines[first + distance] = one.shuffle(low, other), one.shuffle(high, other)
            distance //= 2
        for offset, line in enumerate(lines):
            self._put(row + offset, column, line)

    def _get(self, row: Value, column: Value, lanes: int) -> Value:
        return (self._src + row * self._src_row + column * self._src_column).load(vector(F32, lanes))

    def _put(self, row: Value, column: Value, value: Value) -> None:
        target = self._dst + row * self._dst_row + column * self._dst_column
        target.store(value + target.load(value.type) if self._adds else value)
