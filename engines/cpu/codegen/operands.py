"""The kernel that turns rows of a buffer into the left operand of a dot.

    convert(dst, dst_row, src, src_row, rows, depth, job)

The integers of int8 are centred on 0 for s16, and on 128 for u8. Each such row follows a header, by which its real
values are (centred + offset) * scale.
"""

from __future__ import annotations

from collections.abc import Iterator

from rnnl.engines.cpu.codegen import formats, x86
from rnnl.engines.cpu.codegen.emit import F32, I8, I16, I32, Function, Value, Variable, vector
from rnnl.engines.cpu.dots import AMX_FEWEST_ROWS, ROW_HEADER, Dot
from rnnl.engines.cpu.records import Job, offset_of
from rnnl.engines.precision import SMALLEST_PEAK
from rnnl.engines.strips import WIDTH


def emit(dot: Dot, state_type: str) -> str:
    """``state_type`` says what the buffer holds: the integers of u8 or s8, or else real values."""
    f = Function("pipiiip")
    dst, dst_row, src, src_row, rows, depth, job = f.arguments
    if dot.isa.amx:
        with f.when(rows > AMX_FEWEST_ROWS - 1):
            x86.MatrixUnit(f).configure()
    with f.loop(0, rows) as index:
        row = _Row(dot, src + index * src_row, dst + index * dst_row, depth)
        if dot.operand == "bf16":
            row.round_to_bf16()
        elif state_type == "f32":
            peak = row.peak()
            row.quantize(127 / peak, 0, peak / 127, peak.like(0))
        else:
            scale, shift = ((job + offset_of(field)).load(F32) for field in (Job.inverse_scale, Job.shift))
            centre = 128 * (state_type == "u8")
            row.quantize(scale.like(1), centre, scale, centre - shift)
    return f.source()


def emit_release() -> str:
    """Gives the matrix unit back, which makes the thread cheaper to switch."""
    f = Function("")
    x86.MatrixUnit(f).release()
    return f.source()


class _Row:
    def __init__(self, dot: Dot, source: Value, target: Value, depth: Value) -> None:
        self._f, self._dot, self._source, self._target, self._depth = source.function, dot, source, target, depth

    def round_to_bf16(self) -> None:
        for k, block in self._blocks():
            (self._target + k * 2).store(x86.to_bf16(block))
        start, stop = ((self._depth + (size - 1)) & -size for size in (WIDTH, self._dot.weave.depth_multiple))
        with self._f.loop(start, stop, WIDTH) as k:
            (self._target + k * 2).store(self._f.constant(vector(I16, WIDTH), 0))

    def peak(self) -> Value:
        """The largest magnitude. Compared as integers, NaN is the largest of all, and so reaches the results."""
        peak = Variable(self._f.constant(vector(F32, WIDTH), SMALLEST_PEAK).cast("bitcast", I32))
        for _, block in self._blocks():
            peak.value = self._f.intrinsic("smax", peak.value, block.cast("bitcast", I32) & 0x7FFFFFFF)
        return self._f.call(f"llvm.vector.reduce.smax.v{WIDTH}i32", I32, peak.value).cast("bitcast", F32)

    def quantize(self, factor: Value, centre: int, scale: Value, offset: Value) -> None:
        (self._target + -ROW_HEADER).store(scale)
        (self._target + (4 - ROW_HEADER)).store(offset)
        element, lift = (I8, 128 - centre) if self._dot.operand == "u8" else (I16, -centre)
        for k, block in self._blocks():
            integers = formats.low_bits(block * factor.splat(WIDTH), lift)
            (self._target + k * self._dot.operand_size).store(integers.cast("trunc", element))

    def _blocks(self) -> Iterator[tuple[Value, Value]]:
        """Yields twice: within the loop over whole blocks, and for the last one, whose padding may hold anything."""
        f, whole = self._f, self._depth & -WIDTH
        with f.loop(0, whole, WIDTH) as k:
            yield k, (self._source + k * 4).load(vector(F32, WIDTH))
        with f.when(whole < self._depth):
            real = f.constant(vector(I32, WIDTH), range(WIDTH)) < (self._depth - whole).cast("trunc", I32).splat(WIDTH)
            yield whole, real.select((self._source + whole * 4).load(vector(F32, WIDTH)), 0)
