"""Python arithmetic on a thread's scalars, recorded as the IR that numba.cuda hands to NVVM.

Nothing is promoted behind one's back: floats are f32, counts are 32 bits wide, and addresses and strides 64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, VOID = ir.FloatType(), ir.VoidType()
ENTRY = "rnnl"
WARP = 32

_GLOBAL, _SHARED = 1, 3  # address spaces
_CONSTRAINTS = {F32: "f", I32: "r", I16: "h"}

Type = Any


def _operator(integer: str, real: str = "", swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        operands = self._operands(other)[:: -1 if swapped else 1]
        return self.kernel.emit(real if self.type == F32 else integer, *operands)

    return apply


def _relation(symbol: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        return self.kernel.emit("fcmp_ordered" if self.type == F32 else "icmp_signed", symbol, *self._operands(other))

    return apply


class Value:
    """A number or a truth value. Python numbers mix in as constants of its type."""

    def __init__(self, kernel: Kernel, raw: Any) -> None:
        self.kernel, self.raw, self.type = kernel, raw, raw.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __gt__, __ge__ = _relation("<"), _relation(">"), _relation(">=")
    equals, differs = _relation("=="), _relation("!=")

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.kernel.constant(self.type, other)

    def select(self, then: Value, otherwise: Value | float) -> Value:
        return self.kernel.emit("select", self, then, then.like(otherwise))

    def at_most(self, limit: Value | float) -> Value:
        """NaN passes through, here and in ``at_least``."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Value | float) -> Value:
        return (self < limit).select(self.like(limit), self)

    def cast(self, operation: str, kind: Type) -> Value:
        return self.kernel.emit(operation, self, kind)

    def _operands(self, other: Value | float) -> list[Value]:
        pair = [self, self.like(other)]
        return pair if pair[1].type == self.type else [value.cast("sext", I64) for value in pair]


class Variable:
    """A value that changes in a loop or a branch. The compiler keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._kernel = initial.kernel
        with self._kernel.builder.goto_entry_block():
            self._slot = self._kernel.builder.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._kernel.emit("load", self._slot)

    @value.setter
    def value(self, value: Value) -> None:
        self._kernel.builder.store(value.raw, self._slot)


class Kernel:
    """A kernel under construction. Its parameters are the address of its job, and the number of a time step."""

    def __init__(self) -> None:
        self.module = ir.Module()
        self.function = ir.Function(self.module, ir.FunctionType(VOID, [I64, I32]), ENTRY)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._continue_at(self.function.append_basic_block())
        self.job, self.step = (Value(self, argument) for argument in self.function.args)
        self.thread = self.special("tid.x")
        self.warp, self.lane = self.thread >> 5, self.thread & 31

    def emit(self, instruction: str, *operands: Any) -> Value:
        raws = [operand.raw if isinstance(operand, Value) else operand for operand in operands]
        return Value(self, getattr(self.builder, instruction)(*raws))

    def constant(self, kind: Type, number: float) -> Value:
        return Value(self, kind(float(number) if kind == F32 else number))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self.emit("call", callee, [argument.raw for argument in arguments])

    def special(self, register: str) -> Value:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32)

    def block(self) -> list[Value]:
        return [self.special(f"ctaid.{axis}") for axis in "xyz"]

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", VOID)

    def ptx(self, text: str, results: Sequence[Type], *arguments: Value, warp: bool = False) -> list[Value]:
        """One instruction. With ``warp``, all the lanes must reach it together."""
        kinds = [argument.type for argument in arguments]
        constraints = ",".join([f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[kind] for kind in kinds])
        signature = ir.FunctionType(ir.LiteralStructType(results) if results[1:] else results[0], kinds)
        code = ir.InlineAsm(signature, text, constraints, side_effect=warp)
        attributes = ["convergent" if warp else "readnone", "nounwind"]
        raw = self.builder.call(code, [argument.raw for argument in arguments], attrs=attributes)
        return [self.emit("extract_value", raw, i) for i in range(len(results))] if results[1:] else [Value(self, raw)]

    def shared(self, size: int) -> Callable[[Value], Value]:
        """Bytes of shared memory, as a function from an offset to something to load from or store to."""
        kind = ir.ArrayType(I8, size)
        array = ir.GlobalVariable(self.module, kind, self.module.get_unique_name("shared"), _SHARED)
        array.linkage, array.align, array.initializer = "internal", 16, ir.Constant(kind, ir.Undefined)
        return lambda offset: self.emit("gep", array, [I32(0), offset.raw])

    def load(self, address: Value, kind: Type, constant: bool = False) -> Value:
        """``constant`` promises that nothing writes there while the kernel runs."""
        value = self.emit("load", self._pointer(address, kind), "", _size(kind))
        if constant:
            value.raw.set_metadata("invariant.load", self.module.add_metadata([]))
        return value

    def store(self, address: Value, value: Value) -> None:
        self.emit("store", value, self._pointer(address, value.type), _size(value.type))

    def load_words(self, address: Value, constant: bool = False) -> list[Value]:
        """Sixteen aligned bytes, in one instruction."""
        words = self.load(address, ir.VectorType(I32, 4), constant)
        return [self.emit("extract_element", words, I32(i)) for i in range(4)]

    def store_words(self, address: Value, words: Sequence[Value]) -> None:
        vector = Value(self, ir.Constant(ir.VectorType(I32, 4), ir.Undefined))
        for i, word in enumerate(words):
            vector = self.emit("insert_element", vector, word, I32(i))
        self.store(address, vector)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    @contextmanager
    def loop(self, start: Value | int, stop: Value, stride: Value | int = 1) -> Iterator[Value]:
        """A loop that stays one: unrolled by the compiler, it would cost registers and time to compile."""
        counter = Variable(stop.like(start))
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self._continue_at(test)
        index = counter.value
        self.emit("cbranch", index < stop, body, end)
        self.builder.position_at_end(body)
        yield index
        counter.value = index + stride
        hints = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
        hints.operands = (hints, self.module.add_metadata(["llvm.loop.unroll.disable"]))
        self.builder.branch(test).set_metadata("llvm.loop", hints)
        self.builder.position_at_end(end)

    def _continue_at(self, block: Any) -> None:
        self.builder.branch(block)
        self.builder.position_at_end(block)

    def _pointer(self, address: Value, kind: Type) -> Value:
        if address.type == I64:
            return address.cast("inttoptr", kind.as_pointer(_GLOBAL))
        return address.cast("bitcast", kind.as_pointer(_SHARED))


def _size(kind: Type) -> int:
    return 16 if isinstance(kind, ir.VectorType) else 4 if kind == F32 else int(kind.width) // 8
