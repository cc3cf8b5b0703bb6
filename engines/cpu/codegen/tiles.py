"""The register tiles: C = A·B, or C += A·B, for a few rows of A and a few strips of B.

    tile(a, a_row, b, b_strip, depth, c, c_row, c_strip, adds, ahead, ahead_step)

A's rows are contiguous. Each element of C is summed in the order of k, so a result does not depend on the tile
that made it. While it works, a tile prefetches strips from ``ahead`` on, ``ahead_step`` bytes for each turn.
"""

from __future__ import annotations

from llvmlite import ir

from rnnl.engines.cpu.codegen.emit import F32, I64, Function, Value, Variable, vector
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS, Isa
from rnnl.engines.cpu.records import BLOCK, TURN
from rnnl.engines.strips import WIDTH


def emit(isa: Isa) -> str:
    """A function that fills the table of ``Tiles`` at its argument."""
    filler = Function("p")
    (table,) = filler.arguments
    for rows in range(1, isa.tile_rows + 1):
        line = table + rows * (MAX_TILE_STRIPS + 1) * 8
        line.store(filler.constant(I64, isa.tile_strips(rows)))
        for strips in range(1, isa.tile_strips(rows) + 1):
            (line + strips * 8).store(Value(filler, _tile(filler.module, isa, rows, strips).raw))
    return filler.source()


def _tile(module: ir.Module, isa: Isa, rows: int, strips: int) -> Function:
    f = Function("pipiipiiipi", module, f"tile_{rows}x{strips}")
    a, a_row, b, b_strip, depth, c, c_row, c_strip, adds, ahead, ahead_step = f.arguments
    kind = vector(F32, isa.lanes)
    columns = [(strip, lane * 4) for strip in range(strips) for lane in range(0, WIDTH, isa.lanes)]
    sums = {(row, column): Variable(f.constant(kind, 0)) for row in range(rows) for column in columns}
    a_rows = [(a + a_row * row).pinned() for row in range(rows)]
    b_strips = [(b + b_strip * strip).pinned() for strip in range(strips)]

    def multiply(k: Value, extra: int) -> None:
        # Whichever side is smaller waits in registers, and the other passes through one.
        left: dict[int, Value] = {}
        right: dict[tuple[int, int], Value] = {}
        for row, column in sums if rows > len(columns) else sorted(sums, key=lambda key: key[1]):
            if column not in right:
                right[column] = (b_strips[column[0]] + k * BLOCK + (extra * BLOCK + column[1])).load(kind)
            if row not in left:
                left[row] = (a_rows[row] + k * 4 + extra * 4).load(F32).splat(isa.lanes)
            sums[row, column].value += left[row] * right[column]

    whole, cursor = depth & -TURN, Variable(ahead)
    with f.loop(0, whole, TURN) as k:
        for extra in range(TURN):
            multiply(k, extra)
        for strip in range(strips if rows > 2 else 0):  # so few rows never share their strips with another tile
            (cursor.value + b_strip * strip).prefetch(2)
        cursor.value += ahead_step
    with f.loop(whole, depth) as k:
        multiply(k, 0)

    targets = {(row, column): c + c_row * row + c_strip * column[0] + column[1] for row, column in sums}
    with f.when(adds > 0):
        for key, target in targets.items():
            sums[key].value += target.load(kind)
    for key, target in targets.items():
        target.store(sums[key].value)
    f.finish()
    return f
