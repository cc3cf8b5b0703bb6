"""A matrix product C = A·B, cut into tiles. B is weights, which lie in strips of 16 columns.

From the outside in: *slices* of the depth, so that some strips fit in the cache; *bands* of rows, so that their part of
A stays there too; a few strips; and the tiles of the band, which all multiply by those strips.
"""

from typing import NamedTuple

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK, F32, STRIDE_BYTES, TABLE_LINE, Job, Matrix, Tiles
from rnnl.engines.cpu.abi.signatures import ConvertCall, Panel, ProductCall, Strided, TileCall
from rnnl.engines.cpu.loops.chunks import Chunk, clear, copy
from rnnl.engines.cpu.loops.intrinsics import call, prefetch, prefetch_to_write, read
from rnnl.engines.cpu.loops.lowering import native

_MOST_PREFETCHED_BYTES = 8192


class Operand(NamedTuple):
    """A, the left operand."""

    address: int
    pitch: int
    rows: int
    depth: int


class Result(NamedTuple):
    """C, where a product goes."""

    address: int
    pitch: int
    by_strip: int
    adds: int


class Blocks(NamedTuple):
    """A range of blocks of units."""

    first: int
    last: int  # the one after
    backwards: int  # the last strip is taken first
    onward: int  # from ``first`` to the first of those that come next, or 0 if none do


@native
def group_of(first: int, last: int, size: int, step: int, turn: int) -> Blocks:
    """The blocks whose turn it is. Odd steps walk the weights backwards, to begin with what is still in the cache."""
    turns = (last - first + size - 1) // size
    backwards = step & 1
    block = first + (turns - 1 - turn if backwards else turn) * size
    return Blocks(block, min(block + size, last), backwards, 0 if turn == turns - 1 else -size if backwards else size)


@native
def prefetch_shared(a: Operand, result: int, result_row: int, result_bytes: int) -> None:
    """Ask at once for the lines that other threads last touched; in a small step, each would stall it in turn."""
    if a.rows * a.pitch <= _MOST_PREFETCHED_BYTES:
        for line in range(a.address, a.address + a.rows * a.pitch, BLOCK):
            prefetch(line)
        for row in range(result, result + a.rows * result_row, result_row):
            for line in range(row, row + result_bytes, BLOCK):
                prefetch_to_write(line)


@native
def prepared(job: Job, matrix: Matrix, thread: int, again: int, rows: Operand) -> Operand:
    """Rows of a buffer as the matrix's tiles take them. ``again`` says that this thread has just converted them."""
    if not matrix.convert:
        return rows
    address = job.private + thread * job.by_thread + matrix.operand
    if not again:
        call(
            matrix.convert, ConvertCall(address, matrix.operand_pitch, rows.address, rows.pitch, rows.rows, rows.depth)
        )
    return Operand(address, matrix.operand_pitch, rows.rows, rows.depth)


@native
def multiply(tiles: Tiles, a: Operand, strips: int, b: int, b_strip: int, next_b: int, c: Result) -> None:
    """C = A·B, or C += A·B. The strips at ``next_b``, which the caller wants next, are prefetched at the end."""
    rows, depth = a.rows, a.depth
    if rows == 0 or strips == 0:
        return
    by_k = WIDTH * tiles.weight_size  # within a strip
    slices = 1
    slice_depth = depth
    if depth > tiles.max_depth:
        slices = (depth - 1) // tiles.max_depth + 1
        slice_depth = ((depth + slices - 1) // slices + 31) & -32
        slices = (depth - 1) // slice_depth + 1
    row_tiles = band_tiles = 1
    height = rows
    taller = 0  # the first so many tiles have one row more
    ahead_step = 0
    if rows > tiles.lone_rows:  # dealt evenly over the tiles, as a last tile of one or two rows would be slow
        row_tiles = (rows - 1) // tiles.max_rows + 1
        height, taller = divmod(rows, row_tiles)
        bands = 1 + rows * slice_depth * tiles.operand_size // tiles.cached_bytes
        band_tiles = (row_tiles - 1) // bands + 1
        if band_tiles > 1:  # the tiles that share strips each prefetch a part of the next
            ahead_step = STRIDE_BYTES // band_tiles
    widest = read(tiles.table + (height + (taller > 0)) * TABLE_LINE)
    across = band_tiles == 1 or tiles.panel_bytes > 0  # one call runs a tile along the strips; or else down the band
    reach = strips if band_tiles == 1 else tiles.panel_bytes // max(1, slice_depth * by_k)
    for piece in range(slices):
        k = piece * slice_depth
        count = min(slice_depth, depth - k)
        for first_tile in range(0, row_tiles, band_tiles):
            last_tile = min(first_tile + band_tiles, row_tiles)
            strip = 0
            while strip < strips:
                width = min(widest, strips - strip)
                along = min(reach, strips - strip) // width if reach > width else 1
                here = b + strip * b_strip + k * by_k
                if strip + along * width < strips:
                    ahead = here + along * width * b_strip
                elif last_tile < row_tiles:
                    ahead = b + k * by_k
                else:
                    ahead = b + (k + slice_depth) * by_k if piece + 1 < slices else next_b
                tile = first_tile
                while tile < last_tile:
                    row = tile * height + min(tile, taller)
                    tile_rows = height + (tile < taller)
                    down = 1 if across else min(last_tile, taller if tile < taller else last_tile) - tile
                    left = a.address + row * a.pitch + k * tiles.operand_size
                    result = c.address + row * c.pitch
                    call(
                        read(tiles.table + tile_rows * TABLE_LINE + width * 8),
                        TileCall(
                            a=Panel(left, a.pitch, 0 if across else tile_rows * a.pitch),
                            b=Panel(here, b_strip, width * b_strip if across else 0),
                            c=Panel(
                                result + strip * c.by_strip,
                                c.pitch,
                                width * c.by_strip if across else tile_rows * c.pitch,
                            ),
                            c_strip=c.by_strip,
                            rows=tile_rows,
                            depth=count,
                            adds=c.adds != 0 or piece > 0,
                            repeats=along * down,
                            ahead=ahead,
                            ahead_step=ahead_step,
                            tiles=tiles,
                        ),
                    )
                    ahead += down * (count * by_k * ahead_step // STRIDE_BYTES)
                    tile += down
                strip += along * width


@native
def multiply_blocks(job: Job, chunk: Chunk, w: Matrix, layer: int, a: Operand, blocks: Blocks, c: Result) -> None:
    """Multiplies by some blocks of a layer's weights, whether they are packed, read in place or packed on the way."""
    first, last, backwards, onward = blocks
    plain = w.plain
    if not plain.blocks and not plain.in_place:
        b = w.address + layer * w.by_layer + chunk.direction * w.by_direction
        count = (last - first) * w.planes
        sign = 1 - 2 * backwards
        first_taken = backwards * (count - 1)
        start = b + first * (w.planes * w.by_strip) + first_taken * w.by_strip
        by_strip = sign * w.by_strip
        c = Result(c.address + first_taken * c.by_strip, c.pitch, sign * c.by_strip, c.adds)
        multiply(w.tiles, a, count, start, by_strip, start + count * by_strip if onward else start, c)
        return
    b = plain.address + layer * plain.by_layer + chunk.direction * plain.by_direction
    if plain.in_place:
        columns = min(last * WIDTH, plain.columns) - first * WIDTH
        summed = w.planes < plain.planes  # the planes are those of A, and add up; otherwise they are those of C
        for plane in range(plain.planes if columns > 0 else 0):
            left = Strided(a.address + (plane * plain.padded_rows * F32 if summed else 0), a.pitch, F32)
            right = Strided(b + plane * plain.by_plane + first * WIDTH * plain.by_column, plain.by_row, plain.by_column)
            result = Strided(c.address + (0 if summed else plane * c.by_strip), c.pitch, w.planes * c.by_strip)
            adds = c.adds + (plane if summed else 0)
            call(plain.kernel, ProductCall(left, right, result, a.rows, columns, plain.rows, adds))
        return
    strips = job.private + chunk.thread * job.by_thread + plain.buffer
    for start in range(first, last if a.rows else first, plain.blocks):
        count = min(plain.blocks, last - start)
        to = strips
        for column in range(start * WIDTH, (start + count) * WIDTH, WIDTH):
            for plane in range(plain.planes):
                source = Strided(b + plane * plain.by_plane + column * plain.by_column, plain.by_row, plain.by_column)
                copy(job.copy, Strided(to, BLOCK, F32), source, plain.rows, min(WIDTH, plain.columns - column))
                clear(job, to + plain.rows * BLOCK, BLOCK, plain.padded_rows - plain.rows, WIDTH)
                to += plain.padded_rows * BLOCK
        part = Result(c.address + (start - first) * w.planes * c.by_strip, c.pitch, c.by_strip, c.adds)
        multiply(w.tiles, a, count * w.planes, strips, w.by_strip, strips, part)
