"""A CPU kernel under construction, and the names that every one of them uses."""

from __future__ import annotations

import importlib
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
from rnnl.engines.cpu.abi.signatures import fields_of, is_nested
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.isa import GENERIC, Isa

__all__ = [
    "BF16", "F16", "F32", "I8", "I16", "I32", "I64", "PTR", "VOID",
    "Function", "Type", "Value", "Variable", "emitter_of", "suffix", "vector",
]  # fmt: skip


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


BF16 = _BFloat()


def emitter_of(isa: Isa) -> Any:
    """The module with the set's own instructions."""
    return importlib.import_module(f"{__package__}.{isa.emitter}")


class Function(Emitter):
    """A kernel being emitted. ``given`` has its arguments, in the form of ``signature`` from ``abi/signatures.py``."""

    def __init__(self, signature: type, module: Any = None, name: str = jit.ENTRY, isa: Isa = GENERIC) -> None:
        super().__init__(module or ir.Module(), name, list(_types(signature)))
        self.given = _nested(signature, iter(self.arguments))
        self.isa, self.converts_f16 = isa, isa.converts_f16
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
