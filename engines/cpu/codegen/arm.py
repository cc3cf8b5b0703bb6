"""Every Arm64 instruction that a kernel names. The tests replace them on other hosts.

A product's weights come before its operand, as only an instruction's last register can be taken by lane. Products
stay in the order in which they are emitted: a tile has no register to spare for a load that LLVM moves up.
"""

from rnnl.engines.cpu.codegen.emit import BF16, I8, I16, Value, vector

_BYTES = vector(I8, 16)


def in_order(register: Value) -> Value:
    return register.in_order("w")


def fmla(total: Value, left: Value, right: Value) -> Value:
    return in_order(total + right * left)


def smull_sadalp(total: Value, left: Value, right: Value) -> Value:
    """The sums plus the products of the first eight bytes, two for each. A product fits 16 bits; a pair is widened."""
    f = total.function
    sides = [side.bits_as(vector(I8, side.type.count * side.type.element.width // 8)) for side in (right, left)]
    products = f.call("llvm.aarch64.neon.smull.v8i16", vector(I16, 8), *(side.shuffle(range(8)) for side in sides))
    return in_order(total + f.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.type, products))


def sdot(total: Value, left: Value, right: Value) -> Value:
    return _product("sdot.v4i32.v16i8", total, right.bits_as(_BYTES), left.bits_as(_BYTES))


def smmla(total: Value, left: Value, right: Value) -> Value:
    """Two rows by two columns. The first row's sums come first."""
    return _product("smmla.v4i32.v16i8", total, left.bits_as(_BYTES), right.bits_as(_BYTES))


def bfdot(total: Value, left: Value, right: Value) -> Value:
    return _product("bfdot.v4f32.v8bf16", total, *(side.bits_as(vector(BF16, 8)) for side in (right, left)))


def to_bf16(values: Value) -> Value:
    """By bfcvtn, which rounds to nearest even. Denormals become zeros, as they would in the product."""
    return values.cast("fptrunc", BF16)


def _product(name: str, total: Value, *sides: Value) -> Value:
    return in_order(total.function.call(f"llvm.aarch64.neon.{name}", total.type, total, *sides))
