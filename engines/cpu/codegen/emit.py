"""A CPU kernel under construction, and the names that every one of them uses."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from rnnl.engines.codegen.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    PTR,
    VOID,
    Emitter,
    Type,
    Value,
    Variable,
    suffix,
    vector,
)  # fmt: skip
from rnnl.engines.cpu import jit

__all__ = [
    "F16", "F32", "I8", "I16", "I32", "I64", "PTR", "VOID", "Function", "Type", "Value", "Variable", "suffix", "vector",
]  # fmt: skip


class Function(Emitter):
    """``signature`` has a ``p`` for each pointer and an ``i`` for each integer."""

    def __init__(self, signature: str, module: Any = None, name: str = jit.ENTRY, converts_f16: bool = False) -> None:
        super().__init__(module or ir.Module(), name, [PTR if letter == "p" else I64 for letter in signature])
        self.converts_f16 = converts_f16
        self.raw.attributes.add("nounwind")

    def stack(self, size: int) -> Value:
        with self.builder.goto_entry_block():
            place = self.builder.alloca(ir.ArrayType(I8, size))
        place.align = 64
        place.type = PTR
        return Value(self, place)

    def forget_memory(self) -> None:
        self.builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def source(self) -> str:
        self.finish()
        return str(self.module)
