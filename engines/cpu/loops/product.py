"""A matrix product, cut into tiles."""

from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.loops.native import call, native, prefetch, prefetch_to_write, read
from rnnl.engines.cpu.records import BLOCK, F32, TURN, Tiles

_HANDOVER_BYTES = 8192


@native
def hand_over(rows: int, operand: int, operand_row: int, result: int, result_row: int, result_bytes: int) -> None:
    """Ask at once for the lines that other threads last touched; in a small step, each would stall it in turn."""
    if rows * operand_row <= _HANDOVER_BYTES:
        for line in range(operand, operand + rows * operand_row - BLOCK, BLOCK):
            prefetch(line)
        for row in range(result, result + rows * result_row, result_row):
            for line in range(row, row + result_bytes, BLOCK):
                prefetch_to_write(line)


@native
def multiply(
    tiles: Tiles,
    rows: int,
    strips: int,
    depth: int,
    a: int,
    a_row: int,
    b: int,
    b_strip: int,
    c: int,
    c_row: int,
    c_strip: int,
    adds: bool,
    next_b: int,
) -> None:
    """C = A·B, or C += A·B. The strips at ``next_b``, which the caller wants next, are prefetched at the end."""
    if rows == 0 or strips == 0:
        return
    slices = (depth - 1) // tiles.max_depth + 1 if depth > tiles.max_depth else 1
    slice_depth = ((depth + slices - 1) // slices + 15) & -16
    # Rows are dealt evenly over the tiles, as a last tile of one or two rows would be slow.
    row_tiles = (rows + tiles.max_rows - 1) // tiles.max_rows
    height, taller = divmod(rows, row_tiles)
    line = (MAX_TILE_STRIPS + 1) * 8
    kernels = tiles.table + height * line
    widest = read(kernels + line if taller else kernels)
    bands = 1 + rows * slice_depth * F32 // tiles.operand_bytes if row_tiles > 1 else 1
    band_tiles = (row_tiles + bands - 1) // bands
    for piece in range(slices):
        k = piece * slice_depth
        count = min(slice_depth, depth - k)
        for first_tile in range(0, row_tiles, band_tiles):
            last_tile = min(first_tile + band_tiles, row_tiles)
            # The tiles that share some strips each prefetch a part of the next ones.
            ahead_step = min(BLOCK, TURN * BLOCK // (last_tile - first_tile))
            for strip in range(0, strips, widest):
                width = min(widest, strips - strip)
                here = b + strip * b_strip + k * BLOCK
                if strip + widest < strips:
                    ahead = here + widest * b_strip
                elif last_tile < row_tiles:
                    ahead = b + k * BLOCK
                else:
                    ahead = b + (k + slice_depth) * BLOCK if piece + 1 < slices else next_b
                for tile in range(first_tile, last_tile):
                    row = tile * height + min(tile, taller)
                    call(
                        read(kernels + (line if tile < taller else 0) + width * 8),
                        a + row * a_row + k * F32,
                        a_row,
                        here,
                        b_strip,
                        count,
                        c + row * c_row + strip * c_strip,
                        c_row,
                        c_strip,
                        adds or piece > 0,
                        ahead if row_tiles > 1 else here,
                        ahead_step if row_tiles > 1 else 0,
                    )
                    ahead += count // TURN * ahead_step
