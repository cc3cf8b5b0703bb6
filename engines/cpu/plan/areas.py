"""The layouts of a buffer in the scratchpad. In the pictures, a0 is block 0 of plane a, and a dot is padding."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.cells.compiler.program import Buffer
from rnnl.engines.contract.formulas import Size, Whole, choose, divide_up
from rnnl.engines.contract.strips import WIDTH, blocks
from rnnl.engines.cpu.abi.records import BLOCK, F32
from rnnl.engines.cpu.plan.launches import PAGE

_TALL_ROWS = 24  # from here on, a product's results lie strip by strip


class BufferLayout(NamedTuple):
    """The bytes of one layer's buffer, and the strides of its Area."""

    size: Size
    by_row: Size
    by_block: Size
    by_plane: Size
    by_owner: Size = 0


def pitch(count: Whole, size: int = F32) -> Whole:
    """A row stride of an odd number of cache lines, so that consecutive rows fall into different sets."""
    return (divide_up(count * size, BLOCK) // 2 * 2 + 1) * BLOCK


def by_rows(buffer: Buffer, rows: Size, element_size: int) -> BufferLayout:
    """The usual layout. The planes of a block lie together, as a kernel takes them together.

    row 0   a0 b0 a1 b1 a2 b2 .
    row 1   a0 b0 a1 b1 a2 b2 .
    """
    by_row = pitch(blocks(buffer.width) * WIDTH * buffer.planes, element_size)
    return BufferLayout(rows * by_row, by_row, buffer.planes * WIDTH * element_size, BLOCK)


def by_planes(buffer: Buffer, rows: Size, element_size: int) -> BufferLayout:
    """The layout of gradients. Each plane is whole, so a product takes several planes as one long operand.

    row 0   a0 a1 a2 b0 b1 b2 .
    row 1   a0 a1 a2 b0 b1 b2 .
    """
    return by_rows(buffer, rows, element_size)._replace(by_block=BLOCK, by_plane=blocks(buffer.width) * BLOCK)


def by_shares(buffer: Buffer, rows: Size, element_size: int, shares: Size) -> BufferLayout:
    """The layout of a product's results for a few rows. Each share has its blocks on pages of its own.

    Were shares side by side in a row, each core's prefetcher would keep taking the next one's lines.

        share 0   row 0   a0 b0 a1 b1 .
                  row 1   a0 b0 a1 b1 .   and a page of padding
        share 1   row 0   a2 b2 a3 b3 .
                  row 1   a2 b2 a3 b3 .   and a page of padding
    """
    by_row = pitch(divide_up(blocks(buffer.width), shares) * (WIDTH * buffer.planes), element_size)
    by_owner = rows * by_row + PAGE
    size = shares * (by_owner + by_row)  # a share counts blocks from the first of all, so each starts up to a row on
    return BufferLayout(size, by_row, buffer.planes * BLOCK, BLOCK, by_owner)


def by_strips(buffer: Buffer, slots: Size, shares: Size) -> BufferLayout:
    """The layout of a product's results for many rows. A block's rows lie together, so a step reads long runs.

    share 0   a0   row 0, row 1, row 2 .
              b0   row 0, row 1, row 2 .   and a page of padding
    share 1   a1   row 0, row 1, row 2 .
              b1   row 0, row 1, row 2 .   and a page of padding
    """
    by_plane = pitch(slots * WIDTH)
    by_block = buffer.planes * by_plane
    return BufferLayout(blocks(buffer.width) * by_block + shares * PAGE, BLOCK, by_block, by_plane, PAGE)


def for_results(few: BufferLayout, many: BufferLayout, team_rows: Size) -> BufferLayout:
    """One of two layouts of a product's results, chosen by the rows that a team has."""
    return BufferLayout._make([choose(team_rows >= _TALL_ROWS, tall, low) for tall, low in zip(many, few)])


def without_rows(buffer: Buffer) -> BufferLayout:
    """The layout of a vector of weights, or of totals, which all rows share.

    a0 a1 a2 .
    b0 b1 b2 .
    """
    by_plane = pitch(buffer.width)
    return BufferLayout(buffer.planes * by_plane, 0, BLOCK, by_plane)
