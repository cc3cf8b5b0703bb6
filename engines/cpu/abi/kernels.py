"""The addresses of the compiled parts. Each is compiled apart, on first use, and records join them."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

from rnnl.cells.compiler.program import Kernel
from rnnl.engines.contract.strips import Weave
from rnnl.engines.cpu.abi.records import TABLE_LINE
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.dots import Dot
from rnnl.engines.cpu.target.isa import Isa, lookahead

_tables: dict[int, ctypes.Array[ctypes.c_char]] = {}


def _module(name: str) -> Any:
    return importlib.import_module(f"rnnl.engines.cpu.{name}")


@functools.cache
def loop(name: str) -> int:
    """The function ``enter`` of a module in ``loops``."""
    return jit.load(f"loop {name}", (), lambda: _module("loops.lowering").export(_module(f"loops.{name}").enter))


@functools.cache
def emitted(isa: Isa, emitter: str, *arguments: object) -> int:
    """The kernel that a function in ``codegen``, such as ``moves.emit``, emits for these arguments."""
    module, function = emitter.split(".")
    return jit.load(
        f"{emitter}{arguments}", isa.features, lambda: getattr(_module(f"codegen.{module}"), function)(*arguments)
    )


class Kernels:
    """Those of one instruction set. With ``loads`` off every address is 0, for a job that is only measured."""

    def __init__(self, isa: Isa, loads: bool) -> None:
        self._isa, self._whole_isa, self._loads = isa.vectors, isa, loads

    def loop(self, name: str) -> int:
        return loop(name) if self._loads else 0

    def move(self, dst: str = "f32", src: str = "f32") -> int:
        return self._emitted(self._isa, "moves.emit", self._isa, str(dst), str(src))

    def integer_strip(self, weave: Weave) -> int:
        return self._emitted(self._isa, "integer_strips.emit", weave)

    def stage(self, kernel: Kernel, held: str) -> int:
        isa = self._whole_isa if self._whole_isa.converts_bf16 and held == "bf16" else self._isa
        return self._emitted(isa, "stages.emit", isa, kernel, held)

    def plain_product(self, form: str) -> int:
        return self._emitted(self._isa, f"plain_products.emit_{form}", self._isa)

    def convert(self, dot: Dot) -> int:
        return self._emitted(dot.isa, "operands.emit", dot)

    def release(self, isa: Isa) -> int:
        return self._emitted(isa, "amx_tile.emit_release")

    def tile_table(self, dot: Dot) -> int:
        fill = self._emitted(dot.isa, "tiles.emit", dot, lookahead())
        if fill and fill not in _tables:
            table = ctypes.create_string_buffer((dot.lone_rows + 1) * TABLE_LINE)
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(fill)(table)
            _tables.setdefault(fill, table)
        return ctypes.addressof(_tables[fill]) if fill else 0

    def _emitted(self, isa: Isa, emitter: str, *arguments: object) -> int:
        return emitted(isa, emitter, *arguments) if self._loads else 0
