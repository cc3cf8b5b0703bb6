"""The kernels that copy a strided matrix, or add it to another, converting its type.

They gather inputs, scatter outputs, pack weights and transpose. Each side is a data type, a buffer's type, or one of

* ``real``: f32 values whose counterparts on the other side are the integers of the quantizer. Adding to such a
  destination takes it to hold integers until then.
* ``pairs``, a destination: two bf16 in a word, the second from half a row further on in the source.
"""

from __future__ import annotations

from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import BLOCK, Quantizer
from rnnl.engines.cpu.abi.signatures import MoveCall
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I32, Function, Value, vector
from rnnl.engines.cpu.target.isa import Isa


def emit(isa: Isa, dst: str = "f32", src: str = "f32") -> str:
    f = Function(MoveCall, isa=isa)
    with f.either(f.given.adds > 0) as (adding, copying):
        with adding:
            if dst != "pairs":
                Move(f, isa, dst, src, adds=True).emit()
        with copying:
            Move(f, isa, dst, src, adds=False).emit()
    return f.source()


class Move:
    """Emits one copy or one addition: row by row if both sides are dense, in squares if it transposes, or singly."""

    def __init__(self, f: Function, isa: Isa, dst: str, src: str, adds: bool) -> None:
        self._f = f
        self._adds = adds
        self._square = min(isa.lanes, 8)  # the side of what is transposed in registers
        self._dst, self._dst_row, self._dst_column = f.given.dst
        self._src, self._src_row, self._src_column = f.given.src
        self._rows, self._columns = f.given.rows, f.given.columns
        self._quantizer = f.given.quantizer
        self._dst_side, self._src_side = dst, src
        self._dst_type, self._src_type = ("f32" if side in ("real", "pairs") else side for side in (dst, src))
        self._converts = adds or dst != src

    def emit(self) -> None:
        f = self._f
        src_size = formats.size(self._src_type)
        dense = self._dst_column.equals(formats.size(self._dst_type))
        with f.either(dense & self._src_column.equals(src_size)) as (straight, other):
            with straight:
                self._straight()
            with other:
                whole, whole_columns = self._rows.like(0), self._columns & -self._square
                if self._dst_side != "pairs":
                    whole = (dense & self._src_row.equals(src_size)).select(self._rows & -self._square, 0)
                    with f.loop(0, whole, self._square) as row, f.loop(0, whole_columns, self._square) as column:
                        self._transpose(row, column)
                with (
                    f.loop(0, self._rows) as row,
                    f.loop((row < whole).select(whole_columns, 0), self._columns) as column,
                ):
                    self._put(row, column, self._get(row, column, 1))

    def _straight(self) -> None:
        f, columns = self._f, self._columns
        if self._adds:
            with f.loop(0, self._rows) as row:
                done: Value | int = 0
                for lanes in (16, 4, 1):
                    with f.loop(done, columns & -lanes, lanes) as column:
                        self._put(row, column, self._get(row, column, lanes))
                    done = columns & -lanes
            return
        rows = self._rows
        widest = 16 if self._converts else BLOCK // formats.size(self._dst_type)
        for lanes in dict.fromkeys((widest, 16, 4, 1)):  # the widest that fits; a row's last vector overlaps
            last = columns - lanes
            with f.loop(0, (last < 0).select(rows.like(0), rows)) as row:
                with f.loop(0, last, lanes) as column:
                    self._put(row, column, self._get(row, column, lanes))
                self._put(row, last, self._get(row, last, lanes))
            rows = (last < 0).select(rows, 0)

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
        source: Value = self._src + row * self._src_row + column * self._src_column
        if not self._converts:
            return source.load(vector(formats.ELEMENTS[self._src_type], lanes))
        value = _load(source, self._src_type, lanes)
        if self._src_side == "real":
            scale, shift, low, high = self._qparams(lanes)
            return formats.rounded(((value * scale).unfused() + shift).clamp(low, high), "u8")
        if self._dst_side == "pairs":
            halves = value, _load(source + (self._src_row >> 1), self._src_type, lanes)
            if self._src_type != "bf16":
                halves = formats.rounded(halves[0], "bf16"), formats.rounded(halves[1], "bf16")
            first, second = (half.cast("bitcast", I32) for half in halves)
            return (second | (first >> 16) & 0xFFFF).cast("bitcast", F32)
        return value

    def _put(self, row: Value, column: Value, value: Value) -> None:
        target = self._dst + row * self._dst_row + column * self._dst_column
        lanes = value.type.count
        if self._adds:
            value += _load(target, self._dst_type, lanes)
        if self._dst_side == "real":
            scale, shift, low, high = self._qparams(lanes)
            value = (value.clamp(low, high) - shift) / scale
        target.store(formats.narrowed(value, self._dst_type) if self._converts else value)

    def _qparams(self, lanes: int) -> list[Value]:
        fields = (Quantizer.scale, Quantizer.shift, Quantizer.low, Quantizer.high)
        return [(self._quantizer + offset_of(field)).load(F32).splat(lanes) for field in fields]


def _load(address: Value, data_type: str, lanes: int) -> Value:
    return formats.widened(address.load(vector(formats.ELEMENTS[data_type], lanes)), data_type)
