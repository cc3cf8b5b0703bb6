"""The dropout kernel, a task for the pool.

It walks the logical indices a run at a time: first the run's random words, then the rows that cross it.
"""

from __future__ import annotations

import ctypes

from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.dropout import WORDS, philox
from rnnl.engines.cpu.abi.dropout import RUN, DropoutJob
from rnnl.engines.cpu.abi.records import Axis
from rnnl.engines.cpu.abi.signatures import TaskCall
from rnnl.engines.cpu.codegen.emit import F32, I32, I64, PTR, Function, Value, Variable, vector
from rnnl.engines.cpu.codegen.formats import ELEMENTS, narrowed, widened
from rnnl.engines.cpu.target.isa import Isa

_WORD_BYTES = 4


def emit(isa: Isa, data_type: DataType) -> str:
    f = Function(TaskCall, isa=isa)
    _Dropout(f, isa.lanes, data_type).emit()
    return f.source()


class _Dropout:
    def __init__(self, f: Function, lanes: int, data_type: DataType) -> None:
        self._f, self._lanes, self._type = f, lanes, data_type
        job, self._task = f.given.job, f.given.task
        self._job = {name: (job + getattr(DropoutJob, name).offset).load(I64) for name, *_ in DropoutJob._fields_}
        self._axes = job + DropoutJob.axes.offset
        with f.builder.goto_entry_block():
            self._keeps = Value(f, f.builder.alloca(I32, RUN))
        self._keeps = self._keeps.cast("ptrtoint", I64).cast("inttoptr", PTR)  # llvmlite would hold it to its type

    def emit(self) -> None:
        f, job = self._f, self._job
        first = self._task * job["by_task"]
        last = f.intrinsic("smin", first + job["by_task"], job["elements"])
        columns, by_dst, by_src = self._axis(0)
        dense = by_dst.equals(self._type.itemsize) & by_src.equals(self._type.itemsize)
        with f.loop(first, last, RUN) as start:
            stop = f.intrinsic("smin", start + RUN, last)
            self._draw(start, stop - start)
            with f.loop(start / columns, (stop - 1) / columns + 1) as row:
                dst, src = self._row_addresses(row)
                base = row * columns
                low, high = f.intrinsic("smax", start, base) - base, f.intrinsic("smin", stop - base, columns)
                middle = dense.select(low + ((high - low) & -self._lanes), low)
                for begin, end, lanes in ((low, middle, self._lanes), (middle, high, 1)):
                    with f.loop(begin, end, lanes) as column:
                        self._apply(dst + column * by_dst, src + column * by_src, base + column - start, lanes)

    def _axis(self, index: Value | int) -> list[Value]:
        axis = self._axes + index * ctypes.sizeof(Axis)
        return [(axis + getattr(Axis, name).offset).load(I64) for name in ("count", "by_dst", "by_src")]

    def _row_addresses(self, row: Value) -> list[Value]:
        rest, dst, src = Variable(row), Variable(self._job["dst"]), Variable(self._job["src"])
        with self._f.loop(1, self._job["rank"]) as number:
            count, by_dst, by_src = self._axis(number)
            index = rest.value - rest.value / count * count
            rest.value, dst.value, src.value = (
                rest.value / count,
                dst.value + index * by_dst,
                src.value + index * by_src,
            )
        return [address.value.cast("inttoptr", PTR) for address in (dst, src)]

    def _draw(self, start: Value, count: Value) -> None:
        """Leave all ones for each element that is kept, and 0 for the others."""
        f, lanes = self._f, self._lanes
        seed, offset, threshold = (self._job[name].splat(lanes) for name in ("seed", "offset", "threshold"))
        with f.loop(0, count, WORDS * lanes) as position:
            blocks = ((start + position) / WORDS).splat(lanes) + f.constant(vector(I64, lanes), range(lanes))
            words = philox(blocks, seed, offset)
            a, b, c, d = ((word > threshold - 1).cast("sext", I32) for word in words)
            both = range(2 * lanes)
            order = [word * lanes + block for block in range(lanes) for word in range(WORDS)]
            (self._keeps + position * _WORD_BYTES).store(a.shuffle(both, b).shuffle(order, c.shuffle(both, d)))

    def _apply(self, dst: Value, src: Value, position: Value, lanes: int) -> None:
        scale = self._job["scale_bits"].cast("trunc", I32).bits_as(F32).splat(lanes)
        keeps = (self._keeps + position * _WORD_BYTES).load(vector(I32, lanes))
        values = widened(src.load(vector(ELEMENTS[self._type], lanes)), self._type)
        dst.store(narrowed((keeps < 0).select(values * scale, 0), self._type))
