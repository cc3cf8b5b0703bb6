"""A GPU kernel under construction, in the IR that numba.cuda hands to NVVM.

A value is one thread's scalar. Counts are 32 bits wide, and addresses and strides 64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from rnnl.engines.codegen.values import F32, I8, I16, I32, I64, VOID, Emitter, Type, Value

ENTRY = "rnnl"
WARP = 32

_GLOBAL, _SHARED = 1, 3  # address spaces
_CONSTRAINTS = {F32: "f", I32: "r", I16: "h"}


class GpuFunction(Emitter):
    """A kernel's parameters are the address of its jobs, and the number of a time step.

    The eight bytes before the jobs add to that number, so that one graph can run any stretch of the steps.
    """

    multiply_add = "fma"

    def __init__(self) -> None:
        super().__init__(ir.Module(), ENTRY, [I64, I32])
        self.job, step = self.arguments
        self.step = step + self.load(self.job - 8, I32, constant=True)
        self.thread = self.special("tid.x")
        self.warp = self.thread >> 5
        self.lane = self.thread & 31

    def negated(self, x: Value) -> Value:
        """NVVM's IR is older than ``fneg``."""
        return self.emit("fsub", x.like(-0.0), x)

    def special(self, register: str) -> Value:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32)

    def block(self) -> list[Value]:
        return [self.special(f"ctaid.{axis}") for axis in "xyz"]

    def blocks(self, count: Value) -> AbstractContextManager[Value]:
        """A loop over this block's share of ``count``, for a grid whose first axis may have any length."""
        return self.loop(self.block()[0], count, self.special("nctaid.x"))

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
        array.linkage = "internal"
        array.align = 16
        array.initializer = ir.Constant(kind, ir.Undefined)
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

    def _close_loop(self, branch: Any) -> None:
        """A loop stays one: unrolled by the compiler, it would cost registers and time to compile."""
        hints = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
        hints.operands = (hints, self.module.add_metadata(["llvm.loop.unroll.disable"]))
        branch.set_metadata("llvm.loop", hints)

    def _pointer(self, address: Value, kind: Type) -> Value:
        if address.type == I64:
            return address.cast("inttoptr", kind.as_pointer(_GLOBAL))
        return address.cast("bitcast", kind.as_pointer(_SHARED))


def function_of(value: Value) -> GpuFunction:
    assert isinstance(value.function, GpuFunction)
    return value.function


def _size(kind: Type) -> int:
    return 16 if isinstance(kind, ir.VectorType) else 4 if kind == F32 else int(kind.width) // 8
