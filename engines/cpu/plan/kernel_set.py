"""The kernels that a layout asks for, as symbols."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import ParamSpec

from rnnl.cells.compiler.program import Kernel
from rnnl.engines.contract.strips import Weave
from rnnl.engines.cpu.abi import kernels, pool
from rnnl.engines.cpu.abi.fields import Target
from rnnl.engines.cpu.abi.grids import Grid
from rnnl.engines.cpu.abi.records import TABLE_LINE
from rnnl.engines.cpu.plan import emitters
from rnnl.engines.cpu.target.dots import Dot
from rnnl.engines.cpu.target.isa import Isa, lookahead
from rnnl.engines.cpu.target.jit import Symbol

P = ParamSpec("P")

_NOT_LOADED = Symbol("", 0)
_tile_tables: dict[Symbol, ctypes.Array[ctypes.c_char]] = {}  # by the function that fills each


class KernelSet:
    """The kernels of one instruction set. With ``loads`` off nothing is compiled, for a call that is only measured."""

    def __init__(self, isa: Isa, loads: bool) -> None:
        self._isa = isa
        self._vectors = isa.vectors
        self._loads = loads

    def loop(self, name: kernels.Loop) -> Symbol:
        return kernels.loop(name) if self._loads else _NOT_LOADED

    def pool(self) -> Target:
        """The record of the threads that run the kernels."""
        return pool.workers().symbol

    def move(self, dst: str = "f32", src: str = "f32") -> Symbol:
        """The kernel that copies strided rows from one type to another."""
        return self._emitted(self._vectors, emitters.moves, self._vectors, str(dst), str(src))

    def integer_strip(self, weave: Weave) -> Symbol:
        """The kernel that packs a strip of s8, and sums its columns."""
        return self._emitted(self._vectors, emitters.integer_strips, weave)

    def stage(self, kernel: Kernel, narrow_type: str, table_types: tuple[str, ...] = ()) -> Symbol:
        isa = self._isa if self._isa.converts_bf16 and narrow_type == "bf16" else self._vectors
        return self._emitted(isa, emitters.stages, isa, kernel, narrow_type, table_types)

    def grid(self, grid: Grid, table_types: tuple[str, ...]) -> Symbol:
        return self._emitted(self._vectors, emitters.grids, self._vectors, grid, table_types)

    def plain_product(self, dense_rows: bool) -> Symbol:
        """The kernel that multiplies by a matrix that is not packed, whose rows or else whose columns are dense."""
        return self._emitted(self._vectors, emitters.plain_products, self._vectors, dense_rows)

    def convert(self, dot: Dot) -> Symbol:
        """The kernel that converts rows of f32 to the left operand of a dot's tiles."""
        return self._emitted(dot.isa, emitters.operands, dot)

    def amx_release(self) -> Symbol:
        return self._emitted(self._isa, emitters.amx_release)

    def tile_table(self, dot: Dot) -> Symbol:
        """The table of a dot's tiles, which lasts as long as the process."""
        if not self._loads:
            return _NOT_LOADED
        fill = self._emitted(dot.isa, emitters.tiles, dot, lookahead())
        if fill not in _tile_tables:
            table = ctypes.create_string_buffer((dot.lone_rows + 1) * TABLE_LINE)
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(fill.address)(table)
            _tile_tables.setdefault(fill, table)
        return Symbol(f"table of {fill.name}", ctypes.addressof(_tile_tables[fill]))

    def _emitted(self, isa: Isa, emitter: Callable[P, str], *arguments: P.args, **_: P.kwargs) -> Symbol:
        return kernels.emitted(isa, emitter, *arguments) if self._loads else _NOT_LOADED


class ReorderKernels(KernelSet):
    """The kernels of a reorder, whose moves must give NumPy's bits."""

    def move(self, dst: str = "f32", src: str = "f32", by_column: bool = False) -> Symbol:
        """The kernel that copies and converts strided rows. With ``by_column``, each column has a scale of its own."""
        if dst == src:
            return super().move(dst, src)
        return self._emitted(self._vectors, emitters.conversions, self._vectors, str(dst), str(src), by_column)
