"""A CPU kernel under construction, and the names that every one of them uses."""

from __future__ import annotations

from collections.abc import Iterator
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
from rnnl.engines.cpu.signatures import fields_of, is_nested

__all__ = [
    "F16", "F32", "I8", "I16", "I32", "I64", "PTR", "VOID", "Function", "Type", "Value", "Variable", "suffix", "vector",
]  # fmt: skip


class Function(Emitter):
    """``given`` has its arguments, in the form of ``signature``, which is one of those in ``signatures``."""

    converts_bf16 = False  # whole blocks, by an instruction

    def __init__(self, signature: type, module: Any = None, name: str = jit.ENTRY, converts_f16: bool = False) -> None:
        super().__init__(module or ir.Module(), name, list(_types(signature)))
        self.given = _nested(signature, iter(self.arguments))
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


def _types(signature: type) -> Iterator[Type]:
    for field in fields_of(signature):
        yield from _types(field) if is_nested(field) else [I64 if field is int else PTR]


def _nested(signature: type, values: Iterator[Value]) -> Any:
    return signature(*[_nested(field, values) if is_nested(field) else next(values) for field in fields_of(signature)])
