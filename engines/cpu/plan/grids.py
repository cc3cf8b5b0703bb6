"""Chooses the loops of a stage whose values have axes, and how each access moves in them. See ``abi/grids.py``."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rnnl.cells.compiler.heads import pattern_of
from rnnl.cells.compiler.program import Program, Stage
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern, Units, unchanged
from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.grids import Grid, Mode, band_height
from rnnl.engines.cpu.abi.records import F32

_WORD = 8


class _Loop(NamedTuple):
    length: int
    inner: int  # the units from one index to the next


class _Access(NamedTuple):
    mode: Mode
    words: list[int]  # its offset, and its stride along each loop
    table: Units | None = None


def is_grid(stage: Stage) -> bool:
    return bool(stage.patterns or stage.period)


def grid_of(stage: Stage, program: Program, outside: Collection[int] = ()) -> tuple[Grid, bytes]:
    """The grid of a stage, and the words that its kernel reads. ``outside`` has the buffers that may lie there.

    Passes over a matrix take its lines forwards and backwards in turn, and so begin with those still in L1.
    """
    passes = [other for other in program.stages(program.step) if other.units == stage.units and is_grid(other)]
    goes_back = any(other is stage for other in passes[1::2])
    buffers = [program.buffers[ref.buffer] for ref in stage.refs]
    interleaved = [
        buffer.planes if buffer.kind in ("rows", "slots") and not buffer.gradient else 1 for buffer in buffers
    ]
    widths = tuple(buffer.width for buffer in buffers)
    grid, words = _grid_of(stage, program.heads if stage.period else 1, tuple(interleaved), widths, goes_back)
    return grid._replace(outside=tuple(port for port, ref in enumerate(stage.refs) if ref.buffer in outside)), words


@functools.lru_cache(maxsize=256)
def _grid_of(
    stage: Stage, heads: int, interleaved: tuple[int, ...], widths: tuple[int, ...], goes_back: bool
) -> tuple[Grid, bytes]:
    """For each port, ``interleaved`` has the number of planes whose blocks take turns, and ``widths`` its units."""
    assert stage.kernel
    loops, borders = _loops(stage, heads)
    joined = _joined_with_heads(stage, loops, interleaved)
    if joined:
        loops[joined] = _Loop(heads * loops[joined].length, loops[0].inner // loops[joined].length)
    own = _access(unchanged(stage.units), 1, loops, borders)
    accesses, folds = [own], []
    for instruction in stage.kernel.code:
        if instruction.op is Op.shift:
            accesses.append(own._replace(words=[stage.shifts[instruction.position], *own.words[1:]]))
        elif instruction.op.reads_buffer or instruction.op.writes_buffer:
            pattern = pattern_of(stage, instruction)
            assert pattern
            accesses.append(_access(pattern, interleaved[instruction.port], loops, borders, instruction.op))
            if instruction.op.is_reduction:
                width = widths[instruction.port]
                part = pattern.stride_at(loops[0].inner) if heads > 1 else width
                folds += [width * F32, heads * part * F32, part * F32]

    grid = Grid(stage.kernel, len(loops) - 1, tuple(access.mode for access in accesses[1:]), ())
    height = band_height(grid)
    words = [loop.length * (position != joined) for position, loop in enumerate(loops) if position]
    words += [(words[-2] - 1) & -height, -height] if goes_back and not joined else [0, height]
    words += [loops[position].length // heads * (position == joined) for position in (len(loops) - 2, len(loops) - 1)]
    tables: list[Units] = []
    end = len(words) + len(accesses) * len(own.words) + len(folds)
    for access in accesses:
        if access.table is None:
            words += access.words
        else:
            words += [(end + sum(map(len, tables))) * _WORD, *access.words[1:]]
            tables.append(access.table)
    return grid, np.concatenate([words + folds, *tables]).astype(np.int64).tobytes()


def _loops(stage: Stage, heads: int) -> tuple[list[_Loop], set[int]]:
    """The loop over the heads and then the others, which divide the axes of as many patterns as agree.

    With them come their borders: the periods of all the loops, and 1.
    """
    period = stage.period or stage.units
    borders = {1, period // heads, period, stage.units}
    for pattern in stage.patterns:
        wider = borders | _borders(pattern)
        if all(high % low == 0 for low, high in pairwise(sorted(wider))):
            borders = wider
    of_heads = _Loop(heads, period // heads)
    loops = [_Loop(high // low, low) for high, low in pairwise(sorted(borders, reverse=True))]
    loops = [loop for loop in loops if loop != of_heads]
    if not loops or loops[-1].inner > 1:  # each head has a single lane
        loops.append(_Loop(1, 1))
    return [of_heads, *[_Loop(1, 1)] * (2 - len(loops)), *loops], borders


def _joined_with_heads(stage: Stage, loops: Sequence[_Loop], interleaved: Sequence[int]) -> int:
    """The loop that also runs over the heads, if each has a single line: 2 for the lanes, 1 for the lines, else 0."""
    heads, *_, lanes = loops
    if heads.length == 1 or heads.length * lanes.length < stage.units:
        return 0
    strides = [(it.stride_at(heads.inner), it.stride_at(1)) for it in stage.patterns]
    run_on = lanes.length == 1 or all(by_head == lanes.length * by_lane for by_head, by_lane in strides)
    return 2 if run_on and max(interleaved) == 1 else 1


def _borders(pattern: Pattern) -> set[int]:
    return {axis.period for axis in pattern.axes}


def _access(pattern: Pattern, planes: int, loops: Sequence[_Loop], borders: set[int], op: Op = Op.load) -> _Access:
    """How the places of a pattern move in the loops, in a buffer where so many planes take turns."""
    strides = [pattern.stride_at(loop.inner) if loop.length > 1 else 0 for loop in loops]
    is_by_blocks = all(stride % WIDTH == 0 for stride in strides[:-1])
    if not _borders(pattern) <= borders or (planes > 1 and not is_by_blocks):
        blocks, lanes = np.divmod(pattern.places(), WIDTH)
        table = (blocks * planes * WIDTH + lanes) * F32
        return _Access(Mode.indexed, [0, *(loop.inner * _WORD for loop in loops)], table)
    words = [number * planes * F32 for number in (pattern.offset, *strides)]
    *_, by_line, by_lane = strides
    if planes > 1:
        mode = Mode.blocked
    elif op in (Op.load, Op.store):
        mode = Mode.flat
    elif by_lane == 1:
        mode = Mode.dense if by_line else Mode.column
    elif by_lane == 0:
        mode = {0: Mode.fixed, 1: Mode.by_line}.get(by_line, Mode.splat)
    else:
        mode = Mode.strided
    return _Access(mode, words)
