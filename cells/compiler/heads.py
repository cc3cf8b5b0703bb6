"""Finds the heads of a program: equal parts of each row that go through all the steps without reading each other.

Threads can then divide a single sequence and never meet, and a head's state stays in the cache from step to step.
A head may be what a model calls so, or a panel of a matrix. Every stage of the step and every buffer that it writes
gets a *period*: each run of so many units has an equal part for each head. With three heads and two runs:

    0 0 1 1 2 2 0 0 1 1 2 2

What all heads add to, such as the gradient of a key that they share, is summed for each, and then after the steps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnl.cells.compiler.program import Buffer, Instruction, Kernel, Phase, Port, Program, Ref, Stage
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern, single, unchanged

_MOST_HEADS = 32  # any more are taken several at a time
_VECTOR = 16
_PANEL = 64  # the fewest units of a head on the last axis: a kernel needs several vectors side by side
_SHARED = 0  # in place of a period: all heads have the same places


class _Access(NamedTuple):
    buffer: int
    pattern: Pattern | None  # None for a shift, which crosses any border
    is_fold: bool


class _Division(NamedTuple):
    heads: int  # this, or any divisor of it
    stages: dict[int, int]  # periods, by position
    buffers: dict[int, int]


def in_heads(program: Program) -> Program:
    """The program with the heads that need the fewest sums apart. Without any, the program itself."""
    if len(program.step) != 1 or not program.step[0].by_rows:
        return program
    stages = program.step[0].stages
    search = _Search(program, stages)
    divisions = [division for division in search.divisions() if division.heads > 1]
    if not divisions:
        return program
    best = min(divisions, key=lambda it: sum(program.buffers[n].width * it.heads for n in _shared(it)))
    return _with_own_buffers(_also_around_steps(_divided(program, best)))


def follows_by_head(forward: Program, backward: Program) -> bool:
    """Whether each head can go through a chunk's steps forward and then backward, before the next head begins."""
    if forward.heads == 1 or backward.heads != forward.heads or _on_tape(forward, forward.after):
        return False
    written = _on_tape(forward, forward.step)
    read = _on_tape(backward, backward.step)
    agree = all(len(written[place] | read.get(place, set())) == 1 for place in written)
    return agree and written.keys().isdisjoint(_on_tape(backward, backward.before))


def passing_tape(forward: Program, backward: Program) -> set[int]:
    """The positions on the tape that only the steps write and read. There, one head can use the place of another."""
    return _on_tape(forward, forward.step).keys() - _on_tape(backward, backward.after).keys()


def _on_tape(program: Program, phases: tuple[Phase, ...]) -> dict[int, set[int | None]]:
    """The positions on the tape that some phases touch, each with the periods by which they do."""
    found: dict[int, set[int | None]] = {}
    for stage in program.stages(phases) if phases else ():
        for instruction in _instructions(stage):
            buffer, pattern = stage.refs[instruction.port].buffer, pattern_of(stage, instruction)
            if buffer in program.tape:
                period = _period_of_places(pattern, stage.period) if pattern and stage.period else None
                found.setdefault(program.tape.index(buffer), set()).add(period)
    return found


def pattern_of(stage: Stage, instruction: Instruction) -> Pattern | None:
    """The places in its buffer that an instruction reads or writes. A shift's are no pattern."""
    if instruction.op.has_pattern:
        return stage.patterns[instruction.position]
    if instruction.op is Op.shift:
        return None
    return unchanged(stage.units) if instruction.op in (Op.load, Op.store, Op.take) else single(stage.units)


def _shared(division: _Division) -> list[int]:
    return [buffer for buffer, period in division.buffers.items() if period == _SHARED]


def _instructions(stage: Stage) -> list[Instruction]:
    """Those that read or write a buffer."""
    return [it for it in stage.code if it.op.reads_buffer or it.op.writes_buffer]


class _Search:
    """Gives the widest stage each of its periods in turn, and follows the buffers from there."""

    def __init__(self, program: Program, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self._buffers = program.buffers
        pairs = [(stage.refs[it.port].buffer, it.op) for stage in stages for it in _instructions(stage)]
        self._read = {buffer for buffer, op in pairs if op.reads_buffer}
        written = {buffer for buffer, op in pairs if op.writes_buffer and program.buffers[buffer].kind != "total"}
        self._accesses = [
            [
                _Access(stage.refs[it.port].buffer, pattern_of(stage, it), it.op is Op.fold)
                for it in _instructions(stage)
                if stage.refs[it.port].buffer in written
            ]
            for stage in stages
        ]

    def divisions(self) -> Iterator[_Division]:
        widest = max(range(len(self._stages)), key=lambda position: self._stages[position].units)
        periods = self._periods(widest, {})
        for period in periods:
            heads = period
            if period == periods[-1]:
                widths = range(_PANEL, period, _VECTOR)
                heads = next((period // width for width in widths if period % width == 0), 1)
            division = self._with(_Division(heads, {}, {}), widest, period)
            while division and len(division.stages) < len(self._stages):
                division = self._extended(division)
            if division:
                heads = max(count for count in range(1, _MOST_HEADS + 1) if division.heads % count == 0)
                yield division._replace(heads=heads)

    def _extended(self, division: _Division) -> _Division | None:
        """The division with one more stage, by preference one that shares a buffer with those before."""
        waiting = [position for position in range(len(self._stages)) if position not in division.stages]
        position = max(waiting, key=lambda n: any(it.buffer in division.buffers for it in self._accesses[n]))
        tried = [self._with(division, position, period) for period in self._periods(position, division.buffers)]
        return max(filter(None, tried), key=lambda it: it.heads, default=None)

    def _periods(self, position: int, known: dict[int, int]) -> list[int]:
        """The periods worth trying for a stage, longest first: its axes', and those that the known buffers ask for."""
        stage = self._stages[position]
        found = {stage.units, *(axis.period for pattern in stage.patterns for axis in pattern.axes)}
        for buffer, pattern, _ in self._accesses[position]:
            if pattern and known.get(buffer):
                found |= {axis.inner * known[buffer] // axis.stride for axis in pattern.axes if axis.stride > 0}
        return sorted((period for period in found if period and stage.units % period == 0), reverse=True)

    def _with(self, division: _Division, position: int, period: int) -> _Division | None:
        """The division with this period for one more stage, unless its heads would then meet."""
        patterns = self._stages[position].patterns
        heads = math.gcd(division.heads, period, *(_count_within(pattern, period) for pattern in patterns))
        buffers = dict(division.buffers)
        for buffer, pattern, is_fold in self._accesses[position]:
            own = _period_of_places(pattern, period) if pattern and heads > 1 else None
            may_be_shared = is_fold and buffer not in self._read
            if own is None or buffers.setdefault(buffer, own) != own:
                return None
            if not (may_be_shared if own == _SHARED else self._buffers[buffer].width % own == 0):
                return None
        return _Division(heads, division.stages | {position: period}, buffers) if heads > 1 else None


def _count_within(pattern: Pattern, period: int) -> int:
    """How many indices of its outermost axis a period has. It is 1 if the period does not divide that axis evenly."""
    for axis in pattern.axes:
        if axis.inner < period <= axis.period and period % axis.inner == axis.period % period == 0:
            return period // axis.inner
    return 1


def _period_of_places(pattern: Pattern, period: int) -> int | None:
    """The period of a buffer, given that of a stage which reaches it by the pattern. None if heads would overlap."""
    (divided,) = [axis for axis in pattern.axes if axis.inner < period <= axis.period]
    own = period // divided.inner * divided.stride
    if own <= 0:
        return None if own else _SHARED
    others = [axis for axis in pattern.axes if axis != divided and axis.stride % own]
    reach = pattern.offset % own + sum((axis.length - 1) * axis.stride for axis in others)
    return own if reach < divided.stride and all(axis.stride > 0 for axis in others) else None


def _divided(program: Program, division: _Division) -> Program:
    """The program with its periods. Each shared buffer gets a part for each head, and a stage that sums them."""
    buffers, heads = list(program.buffers), division.heads
    stages, sums = [], []
    for position, stage in enumerate(program.step[0].stages):
        period = division.stages[position]
        refs, patterns = list(stage.refs), list(stage.patterns)
        for instruction in _instructions(stage):
            ref = stage.refs[instruction.port]
            if division.buffers.get(ref.buffer) == _SHARED:
                width = buffers[ref.buffer].width
                buffers.append(Buffer("slots", heads * width))
                refs[instruction.port] = Ref(len(buffers) - 1)
                patterns[instruction.position] = _for_each_head(patterns[instruction.position], period, heads, width)
                sums.append(_sum_of_heads(refs[instruction.port], ref, heads, width))
        stages.append(stage._replace(refs=tuple(refs), patterns=tuple(patterns), period=period))
    after = (Phase(True, tuple(sums)), *program.after) if sums else program.after
    return program._replace(buffers=tuple(buffers), step=(Phase(True, tuple(stages)),), after=after, heads=heads)


def _is_by_heads(program: Program, stage: Stage, instruction: Instruction) -> bool:
    """Whether each head of a stage touches just its own part of a buffer, in which the heads lie end to end."""
    pattern, buffer = pattern_of(stage, instruction), program.buffers[stage.refs[instruction.port].buffer]
    return bool(pattern and stage.period and _period_of_places(pattern, stage.period) == buffer.width)


def _also_around_steps(program: Program) -> Program:
    """The program with heads in the phases before and after the steps that allow it, so that data stays on its core."""

    def divided(phase: Phase) -> Phase:
        stages = []
        written = {stage.refs[it.port].buffer for stage in phase.stages for it in stage.code if it.op.writes_buffer}
        for stage in phase.stages:
            counts = [stage.units, *(_count_within(pattern, stage.units) for pattern in stage.patterns)]
            if stage.products or not stage.kernel or any(count % program.heads for count in counts):
                return phase
            own = stage._replace(period=stage.units, kernel=stage.kernel._replace(by_rows=True))
            shared = [it for it in _instructions(own) if not _is_by_heads(program, own, it)]
            if any(port.local for port in stage.kernel.ports) or any(
                own.refs[it.port].buffer in written for it in shared
            ):
                return phase
            stages.append(own)
        return Phase(True, tuple(stages))

    return program._replace(before=tuple(map(divided, program.before)), after=tuple(map(divided, program.after)))


def _with_own_buffers(program: Program) -> Program:
    """The program in which the buffers that only heads touch, each its own part, are marked so."""
    shared = {product.operand.buffer for product in program.products()} | {it.result for it in program.products()}
    shared |= {outer.operand for outer in program.outers}
    touched = set()
    for stage in program.stages():
        touched |= {ref.buffer for ref in stage.refs}
        shared |= {stage.refs[it.port].buffer for it in _instructions(stage) if not _is_by_heads(program, stage, it)}
    buffers = [
        buffer._replace(
            by_heads=number in touched - shared and buffer.kind in ("rows", "slots") and not buffer.gradient
        )
        for number, buffer in enumerate(program.buffers)
    ]
    return program._replace(buffers=tuple(buffers))


def _for_each_head(pattern: Pattern, period: int, heads: int, width: int) -> Pattern:
    """The pattern of a fold that heads shared, with the places of each ``width`` further on than those before."""
    axes: list[tuple[int, int]] = []
    for axis in pattern.axes:
        if axis.inner < period <= axis.period:
            axes += [(axis.period // period, 0), (heads, width), (period // axis.inner // heads, 0)]
        else:
            axes.append((axis.length, axis.stride))
    return Pattern.of([length for length, _ in axes], [stride for _, stride in axes], pattern.offset)


def _sum_of_heads(parts: Ref, total: Ref, heads: int, width: int) -> Stage:
    port = Port("slots", narrow=False, gradient=False, previous=False)
    kernel = Kernel(True, (port, port), (Instruction(Op.load, (), (0, 0)), Instruction(Op.fold, (0,), (1, 0, 0))))
    return Stage(heads * width, (), kernel, (parts, total), patterns=(Pattern.of((heads, width), (0, 1)),))
