"""The products of the generic set, in IR that any target can compile."""

from rnnl.engines.cpu.codegen.emit import I32, Value


def fma(total: Value, left: Value, right: Value) -> Value:
    return total + left * right


def dot_s16(total: Value, left: Value, right: Value) -> Value:
    products = left.bits_as(right.type).cast("sext", I32) * right.cast("sext", I32)
    even, odd = (products.shuffle(range(first, products.type.count, 2)) for first in (0, 1))
    return total + (even + odd)
