"""Conversions between vectors of f32 and the other types, in portable IR unless the target has an instruction."""

from rnnl.engines.contract.precision import RANGES
from rnnl.engines.cpu.codegen.emit import F16, F32, I8, I16, I32, Function, Value, emitter_of, vector
from rnnl.engines.cpu.target.dots import LIFTS

ELEMENTS = {"f32": F32, "bf16": I16, "f16": I16, "u8": I8, "s8": I8, "s16": I16, "s8+128": I8, "u8-128": I8}
_INTEGERS = ("u8", "s8", "s16", *LIFTS)
_WHOLE = 1.5 * 2**23  # adding this rounds to a whole number, and leaves that in the low bits
_HIGH_HALF = -0x10000


def rounded(x: Value, data_type: str) -> Value:
    """The nearest value of the type, ties to even, as f32. For an integer type ``x`` must be in range."""
    if data_type in RANGES:
        return (x.unfused() + _WHOLE) - _WHOLE
    if data_type == "bf16":
        return (_bf16_bits(x) & _HIGH_HALF).cast("bitcast", F32)
    return widened(narrowed(x, data_type), data_type)


def size(data_type: str) -> int:
    return 4 if data_type == "f32" else int(ELEMENTS[data_type].width) // 8


def low_bits(x: Value, plus: int = 0) -> Value:
    """The nearest whole numbers, plus an even one, correct in their low 16 bits."""
    return (x.unfused() + (_WHOLE + plus)).cast("bitcast", I32)


def narrowed(x: Value, data_type: str) -> Value:
    """The stored form. Integers saturate."""
    return fitted(x.clamp(*RANGES[data_type]) if data_type in RANGES else x, data_type)


def fitted(x: Value, data_type: str) -> Value:
    """The stored form of a value within the type's range."""
    if data_type in _INTEGERS:
        return low_bits(x, LIFTS.get(data_type, 0)).cast("trunc", ELEMENTS[data_type])
    if data_type == "bf16":
        if isinstance(x.function, Function) and x.function.isa.converts_bf16:  # whole blocks only
            halves: Value = emitter_of(x.function.isa).to_bf16(x)
            return halves.bits_as(vector(I16, x.type.count))
        return (_bf16_bits(x) >> 16).cast("trunc", I16)
    if data_type == "f16":
        return x.cast("fptrunc", F16).cast("bitcast", I16) if x.function.converts_f16 else _f16_bits(x)
    return x


def widened(stored: Value, data_type: str) -> Value:
    if lift := LIFTS.get(data_type):
        return widened(stored, "u8" if lift > 0 else "s8") - lift
    if data_type in _INTEGERS:
        return stored.cast("zext" if data_type == "u8" else "sext", I32).cast("sitofp", F32)
    if data_type == "bf16":
        return (stored.cast("zext", I32) << 16).cast("bitcast", F32)
    if data_type == "f16":
        return stored.cast("bitcast", F16).cast("fpext", F32) if stored.function.converts_f16 else _f16_value(stored)
    return stored


def _bf16_bits(x: Value) -> Value:
    """The nearest bf16, in the high half. NaN is set apart, as rounding could make it infinity or zero."""
    bits = x.cast("bitcast", I32)
    return x.equals(x).select(bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000)


def _f16_bits(x: Value) -> Value:
    bits = x.cast("bitcast", I32)
    size = bits & 0x7FFFFFFF
    normal = (size - ((127 - 15) << 23) + ((size >> 13) & 1) + 0xFFF) >> 13
    tiny = (size.cast("bitcast", F32) + 0.5).cast("bitcast", I32) - (126 << 23)  # 0.5's last place is f16's
    finite = (size < (127 - 14) << 23).select(tiny, normal)
    half = (size < (127 + 16) << 23).select(finite, (size > 0xFF << 23).select(size.like(0x7E00), 0x7C00))
    return (half | ((bits >> 16) & 0x8000)).cast("trunc", I16)


def _f16_value(stored: Value) -> Value:
    half = stored.cast("zext", I32)
    size = half & 0x7FFF
    normal = (size << 13) + (size > 0x7BFF).select(size.like((255 - 31) << 23), (127 - 15) << 23)
    tiny = (size.cast("sitofp", F32) * 2.0**-24).cast("bitcast", I32)
    return ((size < 0x400).select(tiny, normal) | ((half & 0x8000) << 16)).cast("bitcast", F32)
