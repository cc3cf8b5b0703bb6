"""Grid: the loops of a stage whose values have axes. The plan chooses them, and the kernel reads their sizes.

The last axis is the *lanes* of the vectors, and the one before it the *lines*. A loop over heads is outermost.
``StageRecord.shifts`` points at these words, of which the strides count bytes:

    the length of each axis; the first line of the band that is taken first, and the move to the next
    the lines and the lanes that each head adds to those, where a head has too little for a loop of its own
    for the stage's own units, and then for each access: its offset, and its strides by head and along each axis
    for each fold: the bytes of its result, of a period of that, and of a head's part of a period
    the tables of the indexed accesses

An *access* is an instruction that reads or writes a buffer.
"""

from __future__ import annotations

from enum import StrEnum, auto
from typing import NamedTuple

from rnnl.cells.compiler.program import Kernel
from rnnl.engines.contract.strips import WIDTH


class Mode(StrEnum):
    """How the places of an access move along the lanes and the lines."""

    flat = auto()  # as the stage's own units do. The offset of a shift is its distance
    dense = auto()  # by one along the lanes
    column = auto()  # likewise, and not at all along the lines
    blocked = auto()  # by one within a block; other planes of a product lie between the blocks
    by_line = auto()  # not along the lanes, and by one along the lines
    splat = auto()  # not along the lanes
    fixed = auto()  # along neither
    strided = auto()  # evenly along the lanes, which are moved one at a time
    indexed = auto()  # in any way: the strides lead into a table of offsets

    __repr__ = str.__repr__


def band_height(grid: Grid) -> int:
    """The lines that a kernel takes at a time: a vector of them if it sums along each, and otherwise more."""
    accesses = [op for op, _, _ in grid.kernel.code if op.reads_buffer or op.writes_buffer]
    sums_lines = any(op.is_reduction and mode in (Mode.by_line, Mode.splat) for op, mode in zip(accesses, grid.modes))
    return WIDTH if sums_lines else 2 * WIDTH


class Grid(NamedTuple):
    """All that the compiled code depends on. It has no length, so a longer memory to attend to compiles nothing."""

    kernel: Kernel
    axes: int  # at least two
    modes: tuple[Mode, ...]  # of each access
    outside: tuple[int, ...]  # the ports that may lie in the caller's tensors
