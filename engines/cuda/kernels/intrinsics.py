"""Every PTX instruction that the kernels name themselves, and the number formats and activations built on them."""

from collections.abc import Sequence

from rnnl.engines.codegen.elementary import LOG2_E, exp, polynomial
from rnnl.engines.codegen.values import F32, I8, I16, I32, Value
from rnnl.engines.contract.precision import RANGES
from rnnl.engines.cuda.kernels.trace import function_of

# By the type of the operand. The weights have the same one, or s8 beside integers.
MMA = {
    "tf32": "m16n8k8.row.col.f32.tf32.tf32.f32",
    "bf16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "u8": "m16n8k32.row.col.s32.s8.u8.s32",
    "s8": "m16n8k32.row.col.s32.s8.s8.s32",
}
_TANH_SERIES = (62 / 2835, -17 / 315, 2 / 15, -1 / 3)


def mma(kind: str, a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    text = f"mma.sync.aligned.{MMA[kind]} {{$0,$1,$2,$3}}, {{$4,$5,$6,$7}}, {{$8,$9}}, {{$10,$11,$12,$13}};"
    return function_of(a[0]).ptx(text, [sums[0].type] * 4, *a, *b, *sums, warp=True)


def exchange(value: Value, distance: int) -> Value:
    """The value of the lane whose number differs in the bits of ``distance``."""
    text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
    return function_of(value).ptx(text, [I32], value.cast("bitcast", I32), warp=True)[0].cast("bitcast", value.type)


def to_tf32(word: Value) -> Value:
    return _unary("cvt.rna.tf32.f32", I32, word.cast("bitcast", F32))


def to_bits(value: Value, data_type: str) -> Value:
    """An f32 as another type: rounded to even, and saturated with NaN as 0 if that is an integer."""
    if data_type in ("bf16", "f16"):
        return _unary(f"cvt.rn.{data_type}.f32", I16, value)
    if data_type == "f32":
        return value
    whole = _unary("cvt.rni.s32.f32", I32, value)
    if data_type == "s32":
        return whole
    return whole.clamp(*RANGES[data_type]).cast("trunc", I8)


def from_bits(bits: Value, data_type: str) -> Value:
    if data_type == "bf16":
        return (bits.cast("zext", I32) << 16).cast("bitcast", F32)
    if data_type == "f16":
        return _unary("cvt.f32.f16", F32, bits)
    return bits if data_type == "f32" else bits.cast("zext" if data_type == "u8" else "sext", I32).cast("sitofp", F32)


def load_number(address: Value, data_type: str, constant: bool = False) -> Value:
    kind = {"f32": F32, "s32": I32, "bf16": I16, "f16": I16}.get(data_type, I8)
    return from_bits(function_of(address).load(address, kind, constant), data_type)


def store_number(address: Value, data_type: str, value: Value) -> None:
    function_of(address).store(address, to_bits(value, data_type))


class ScalarMath:
    """Within a few units in the last place, in every data type: ``tanh.approx`` has only 11 bits."""

    exp = staticmethod(exp)

    def logistic(self, x: Value) -> Value:
        return _unary("rcp.approx.ftz.f32", F32, 1 + _unary("ex2.approx.ftz.f32", F32, x * -LOG2_E))

    def tanh(self, x: Value) -> Value:
        square = x * x
        series = polynomial(_TANH_SERIES, square)
        return (square < 0.09).select(x + x * (square * series), 1 - 2 * self.logistic(x * -2))

    def round_to(self, x: Value, data_type: str) -> Value:
        return from_bits(to_bits(x, data_type), data_type)


def _unary(instruction: str, result: object, x: Value) -> Value:
    return function_of(x).ptx(f"{instruction} $0, $1;", [result], x)[0]
