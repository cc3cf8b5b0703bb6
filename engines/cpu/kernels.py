"""The addresses of the compiled parts. Each is compiled apart, on first use, and records join them."""

import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

from rnnl.engines.cells import Stage
from rnnl.engines.cpu import jit
from rnnl.engines.cpu.isa import MAX_TILE_ROWS, MAX_TILE_STRIPS, Isa

_tables: dict[int, ctypes.Array[ctypes.c_int64]] = {}


def _module(name: str) -> Any:
    return importlib.import_module(f"rnnl.engines.cpu.{name}")


def loop(name: str) -> int:
    """The function ``enter`` of a module in ``loops``."""
    return jit.load(f"loop {name}", (), lambda: _module("loops.native").export(_module(f"loops.{name}").enter))


def tile_table(isa: Isa) -> int:
    fill = jit.load(f"tiles {isa}", isa.features, lambda: _module("codegen.tiles").emit(isa))
    if fill not in _tables:
        table = (ctypes.c_int64 * ((MAX_TILE_ROWS + 1) * (MAX_TILE_STRIPS + 1)))()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(fill)(table)
        _tables.setdefault(fill, table)
    return ctypes.addressof(_tables[fill])


def move(isa: Isa) -> int:
    return jit.load(f"move {isa}", isa.features, lambda: _module("codegen.moves").emit(isa))


def forward_cell(isa: Isa, stages: Sequence[Stage], index: int, taped: bool) -> int:
    name = f"forward cell {stages} {index} {taped}"
    return jit.load(name, isa.features, lambda: _module("codegen.pointwise").emit_forward(stages, index, taped))


def backward_cell(isa: Isa, stages: Sequence[Stage], index: int) -> int:
    name = f"backward cell {stages} {index}"
    return jit.load(name, isa.features, lambda: _module("codegen.pointwise").emit_backward(stages, index))
