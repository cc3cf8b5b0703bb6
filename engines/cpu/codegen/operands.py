"""The kernel that turns rows of f32 into the left operand of a dot.

The integers of dynamic int8 are centred on 0 for s8 and s16, and on 128 for u8. Each such row follows its scale.
"""

from __future__ import annotations

from collections.abc import Iterator

from rnnl.engines.contract.precision import SMALLEST_PEAK
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.signatures import ConvertCall
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I16, I32, Function, Value, Variable, emitter_of, vector
from rnnl.engines.cpu.target.dots import ROW_HEADER, Dot


def emit(dot: Dot) -> str:
    f = Function(ConvertCall)
    given = f.given
    with f.loop(0, given.rows) as index:
        row = _Row(dot, given.src + index * given.src_row, given.dst + index * given.dst_row, given.depth)
        if dot.operand == "bf16":
            row.round_to_bf16()
        else:
            row.quantize()
    return f.source()


class _Row:
    def __init__(self, dot: Dot, source: Value, target: Value, depth: Value) -> None:
        self._f = source.function
        self._dot = dot
        self._source = source
        self._target = target
        self._depth = depth

    def round_to_bf16(self) -> None:
        for k, block in self._blocks():
            (self._target + k * 2).store(emitter_of(self._dot.isa).to_bf16(block))
        start, stop = ((self._depth + (size - 1)) & -size for size in (WIDTH, self._dot.weave.depth_multiple))
        with self._f.loop(start, stop, WIDTH) as k:
            (self._target + k * 2).store(self._f.constant(vector(I16, WIDTH), 0))

    def _peak(self) -> Value:
        """The largest magnitude. Compared as integers, NaN is the largest of all, and so reaches the results."""
        peak = Variable(self._f.constant(vector(F32, WIDTH), SMALLEST_PEAK).cast("bitcast", I32))
        for _, block in self._blocks():
            peak.value = self._f.intrinsic("smax", peak.value, block.cast("bitcast", I32) & 0x7FFFFFFF)
        return self._f.call(f"llvm.vector.reduce.smax.v{WIDTH}i32", I32, peak.value).cast("bitcast", F32)

    def quantize(self) -> None:
        peak = self._peak()
        # An infinite scale becomes NaN, or the gates would saturate and hide it.
        (self._target + -ROW_HEADER).store(peak / 127 + (peak - peak))
        factor = 127 / peak
        element = formats.ELEMENTS[self._dot.operand]
        lift = 128 if self._dot.operand == "u8" else 0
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
