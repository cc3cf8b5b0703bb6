"""The moves of a reorder, which give the same bits as ``contract/convert.py``, even for NaN.

Between floats and u8 or s8 they apply the quantizer of their transfer, or with ``by_column`` its table of scales.
"""

from __future__ import annotations

from rnnl.engines.contract.precision import RANGES
from rnnl.engines.cpu.abi.fields import offset_of
from rnnl.engines.cpu.abi.records import Quantizer, Transfer
from rnnl.engines.cpu.abi.signatures import MoveCall
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I16, I32, PTR, Function, Value, vector
from rnnl.engines.cpu.codegen.moves import Move
from rnnl.engines.cpu.target.isa import Isa

_SIGN = -(1 << 31)


def emit(isa: Isa, dst: str, src: str, by_column: bool) -> str:
    f = Function(MoveCall, isa=isa)
    _Conversion(f, isa, dst, src, by_column).emit()
    return f.source()


class _Conversion(Move):
    """Scales are applied as values are put, since only there do a vector's lanes always run along the columns."""

    def __init__(self, f: Function, isa: Isa, dst: str, src: str, by_column: bool) -> None:
        super().__init__(f, isa, dst, src, adds=False)
        transfer = self._quantizer  # a transfer begins with its quantizer
        self._scale = (transfer + offset_of(Quantizer.scale)).load(F32)
        self._shift = (transfer + offset_of(Quantizer.shift)).load(F32)
        self._scales = (transfer + offset_of(Transfer.scales)).load(PTR) if by_column else None

    def _get(self, row: Value, column: Value, lanes: int) -> Value:
        source = self._src + row * self._src_row + column * self._src_column
        value = self._widened(source, lanes)
        if self._dst_side != "pairs":
            return value
        second = self._widened(source + (self._src_row >> 1), lanes)
        return (self._bf16_bits(second) | (self._bf16_bits(value) >> 16) & 0xFFFF).cast("bitcast", F32)

    def _put(self, row: Value, column: Value, value: Value) -> None:
        lanes = value.type.count
        scale = (self._scales + column * 4).load(value.type) if self._scales else self._scale.splat(lanes)
        if self._dst_type in RANGES:
            value = (value * scale).unfused() + self._shift.splat(lanes)
        elif self._src_type in RANGES:
            value = (value - self._shift.splat(lanes)) / scale
        target = self._dst + row * self._dst_row + column * self._dst_column
        target.store(self._narrowed(value))

    def _widened(self, address: Value, lanes: int) -> Value:
        stored = address.load(vector(formats.ELEMENTS[self._src_type], lanes))
        value = formats.widened(stored, self._src_type)
        if (self._dst_side, self._src_type) != ("f32", "f16"):
            return value
        nan = (stored.cast("sext", I32) << 13) | 0x7F800000  # the instruction would change a signalling one
        return value.equals(value).select(value, nan.cast("bitcast", F32))

    def _narrowed(self, value: Value) -> Value:
        is_number = value.equals(value)
        if self._dst_type in RANGES:
            return formats.narrowed(is_number.select(value, 0), self._dst_type)
        if self._dst_type == "bf16":
            return (self._bf16_bits(value) >> 16).cast("trunc", I16)
        if self._dst_type == "f16":
            bits = value.cast("bitcast", I32)
            payload = ((bits >> 13) & 0x3FF).at_least(1) if self._src_type == "f32" else 0x200
            nan = (bits >> 16) & 0x8000 | 0x7C00 | payload
            return is_number.select(formats.narrowed(value, "f16"), nan.cast("trunc", I16))
        return value

    def _bf16_bits(self, value: Value) -> Value:
        """The nearest bf16 in the high half, above zeros. A NaN keeps its sign; one of bf16 keeps all its bits."""
        bits = value.cast("bitcast", I32)
        if self._src_type == "bf16":
            return bits
        return formats.rounded(value, "bf16").cast("bitcast", I32) | bits & _SIGN
