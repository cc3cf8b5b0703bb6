"""The table of a dot's tiles, one for each number of rows and strips."""

from __future__ import annotations

import functools

from rnnl.engines.cpu.abi.records import TABLE_LINE
from rnnl.engines.cpu.abi.signatures import FillCall
from rnnl.engines.cpu.codegen.amx_tile import AmxTile
from rnnl.engines.cpu.codegen.emit import I64, Function, Value
from rnnl.engines.cpu.codegen.tile import Tile
from rnnl.engines.cpu.codegen.vector_tiles import LaneTile, PairTile, VectorTile
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.dots import AMX_ROWS, Dot

_VECTOR_TILES = {"broadcast": VectorTile, "amx": VectorTile, "lanes": LaneTile, "pairs": PairTile}


def emit(dot: Dot, lookahead: int = 0) -> str:
    """A function that fills the table of ``Tiles`` at its argument."""
    filler = Function(FillCall)
    table, vectors = filler.given.table, _VECTOR_TILES[dot.instruction.tile]

    @functools.cache
    def tile(rows: int, strips: int, kind: type[Tile]) -> Value:
        return Value(filler, kind(filler.module, dot, rows, strips, lookahead).f.raw)

    for rows in range(1, dot.lone_rows + 1):
        matrix_unit = dot.isa.amx and rows >= dot.fewest_amx_rows
        (table + rows * TABLE_LINE).store(filler.constant(I64, dot.strips(rows)))
        for strips in range(1, dot.strips(rows) + 1):
            kernel = tile(rows + -rows % AMX_ROWS, strips, AmxTile) if matrix_unit else tile(rows, strips, vectors)
            (table + rows * TABLE_LINE + strips * 8).store(kernel)
    return jit.AS_WRITTEN + filler.source()
