"""Every x86 instruction that a kernel names. The tests replace the newer ones on hosts that lack them."""

from collections.abc import Sequence

from rnnl.engines.cpu.abi.records import BLOCK
from rnnl.engines.cpu.codegen import portable
from rnnl.engines.cpu.codegen.emit import BF16, I8, I16, I32, I64, VOID, Function, Value, vector
from rnnl.engines.cpu.target.dots import AMX_ROWS

MATRIX_REGISTERS = 8
_TO_NEAREST, _CURRENT_ROUNDING = 8, 4  # as the instructions encode them


fma = portable.fma


def dot_s16(total: Value, left: Value, right: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if total.type.count == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return (total + total.function.call(name, total.type, left.bits_as(right.type), right)).in_order("v")


def dot_u8_s8(total: Value, left: Value, right: Value) -> Value:
    lanes = total.type.count
    operands = (side.bits_as(vector(I8, 4 * lanes)) for side in (left, right))
    return total.function.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, *operands)


def dot_bf16(total: Value, left: Value, right: Value) -> Value:
    operands = (side.bits_as(vector(BF16, 32)) for side in (left, right))
    return total.function.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *operands)


def to_bf16(values: Value) -> Value:
    """Rounds to nearest even. Denormals become zeros, as they would in the product."""
    return values.function.call("llvm.x86.avx512bf16.cvtneps2bf16.512", vector(BF16, 16), values)


def fraction(x: Value) -> Value:
    """What is left after the nearest whole number, ties to even; 0 for infinity."""
    return _on_all_lanes("reduce", x, x.function.constant(I32, _TO_NEAREST))


def scale(x: Value, exponent: Value) -> Value:
    """x * 2**exponent, for any whole exponent."""
    return _on_all_lanes("scalef", x, exponent)


def _on_all_lanes(name: str, x: Value, second: Value) -> Value:
    f = x.function
    everywhere, rounding = f.constant(I16, -1), f.constant(I32, _CURRENT_ROUNDING)
    return f.call(f"llvm.x86.avx512.mask.{name}.ps.512", x.type, x, second, x, everywhere, rounding)


class MatrixUnit:
    """AMX. Each of its registers is up to 16 rows of 64 bytes."""

    def __init__(self, f: Function) -> None:
        self._f = f

    def configure(self, rows: Sequence[Value]) -> None:
        """Give the first registers so many rows, unless they have them: to look costs a tenth as much."""
        f, unused = self._f, [0] * (16 - MATRIX_REGISTERS)
        shapes = [1] + [0] * 15 + [BLOCK, 0] * MATRIX_REGISTERS + unused * 2 + [AMX_ROWS] * MATRIX_REGISTERS + unused
        wanted, place = f.constant(vector(I8, len(shapes)), shapes), f.stack(len(shapes))
        for register, count in enumerate(rows):
            wanted = f.emit("insert_element", wanted, count.cast("trunc", I8), I32(48 + register))
        self._run("sttilecfg", place)
        with f.when(place.load(wanted.type).differs(wanted).bits_as(I64).differs(0)):
            place.store(wanted)
            self._run("ldtilecfg", place)

    def release(self) -> None:
        """Makes the thread cheaper to switch."""
        self._run("tilerelease")

    def zero(self, register: int) -> None:
        self._run("tilezero", register)

    def load(self, register: int, address: Value, stride: Value, once: bool = False) -> None:
        """What is read ``once`` pushes little else out of L1."""
        self._run("tileloaddt164" if once else "tileloadd64", register, address, stride)

    def store(self, register: int, address: Value, stride: Value) -> None:
        self._run("tilestored64", register, address, stride)

    def multiply(self, operand: str, total: int, left: int, right: int) -> None:
        self._run("tdpbusd" if operand == "u8" else "tdpbf16ps", total, left, right)

    def _run(self, name: str, *arguments: Value | int) -> None:
        values = (item if isinstance(item, Value) else self._f.constant(I8, item) for item in arguments)
        self._f.call(f"llvm.x86.{name}", VOID, *values)
