"""How a pass is divided among threads: a pure function of the problem and the machine.

Directions and batch rows are independent, so *teams* take them and never wait for each other, but each team
reads all the weights. Within a team, *shares* divide the units: each reads only its own weights, but all wait
after every step. Or *waves* divide the layers, and wait only after a short chunk. A model of the costs picks the mix.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rnnl.cells.compiler.program import Kernel, OuterProduct, Product, Program
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.formulas import Size, choose, is_never, least, most, whole
from rnnl.engines.contract.strips import WIDTH, blocks
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.system.machine import Caches

CHUNK_SLOTS = 256  # enough rows for a product to hide the reading of its weights

# Round figures for one core of a recent server, in nanoseconds. Only their ratios decide anything.
_VECTOR_FMAS = 5.5  # in a nanosecond
_L2_BYTES, _L3_BYTES, _MEMORY_BYTES, _NEIGHBOUR_BYTES = 80, 40, 15, 10  # in a nanosecond
_PHASE, _BARRIER, _START = 40, 400, 1000
_TASK, _LONGEST_TASK = 40e3, 40e6
_WAVE_SLOTS, _WAVE_CHUNKS = 24, 4  # the most in a chunk, and the fewest chunks for each wave
_WORTH_WAKING, _CLOCK = 100e3, 20e3


class Machine(NamedTuple):
    threads: int
    lanes: int  # of a vector
    caches: Caches


class Factor(NamedTuple):
    """The weights of a product."""

    depth: int
    planes: int
    units: int


class Work(NamedTuple):
    """What a program costs for each step of each row."""

    recurrent: tuple[Factor, ...]
    hoisted: tuple[Factor, ...]  # before or after the steps
    outers: tuple[Factor, ...]
    by_unit: tuple[tuple[int, int], ...]  # the kernels that threads divide by units: how many, and the FMAs of each
    by_row: int  # the FMAs of the others
    phases: int  # of a step
    meets: bool  # a step needs the whole of the one before
    interval: int = 0  # the steps between checkpoints, or 0
    weight_size: int = F32
    speed: int = 1  # of its products, against f32's
    may_wave: bool = False


def work_of(program: Program) -> Work:
    def factors(products: Sequence[Product | OuterProduct]) -> tuple[Factor, ...]:
        return tuple([Factor(runs * depth, *rest) for runs, depth, *rest in (it.weights.shape for it in products)])

    def cost(kernel: Kernel) -> int:
        return sum(op.traits.cost for op, _, _ in kernel.code)

    kernels = [(stage.units, stage.kernel) for stage in program.stages() if stage.kernel]
    crosses = any(
        instruction.op.is_crossing and stage.kernel.ports[instruction.port].kind in ("rows", "history")
        for stage in program.stages(program.step)
        if stage.kernel
        for instruction in stage.kernel.code
    )
    recurrent = program.products(program.step)
    return Work(
        factors(recurrent),
        factors(program.products(program.before, program.after)),
        factors(program.outers),
        tuple((units, cost(kernel)) for units, kernel in kernels if not kernel.by_rows),
        sum(blocks(units) * WIDTH * cost(kernel) for units, kernel in kernels if kernel.by_rows),
        len(program.step),
        bool(recurrent) or crosses or len(program.step) > 1 or any(phase.by_rows for phase in program.step),
    )


class Spread(NamedTuple):
    """The shape of a launch."""

    teams: Size
    shares: Size
    parts: Size  # the tasks in a share: more of them let an idle thread take some over
    threads: Size
    nanoseconds: Size
    task_nanoseconds: Size
    waves: Size = 1  # they take the place of shares

    def fields(self) -> dict[str, Size]:
        """Those of a Launch."""
        between = whole(_CLOCK / most(self.task_nanoseconds, 100)) + 1
        counts = {"teams": self.teams, "shares": self.shares * self.waves, "parts": self.parts, "threads": self.threads}
        return counts | {"long": self.nanoseconds > _WORTH_WAKING, "tasks_between_clocks": between}


class Partition(NamedTuple):
    splits: Size  # the teams of one direction
    rows: Size  # that a team has at a time
    sweeps: Size  # how often it takes new ones
    chunk: Size  # steps
    fused: Size  # one phase runs all the steps of a chunk
    spread: Spread


def divide_up(count: Size, divisor: Size) -> Size:
    return count if divisor == 1 else (count + (divisor - 1)) // divisor


def partition(work: Work, extent: Extent, machine: Machine) -> Partition:
    """T and N may be formulas, and then so is the result."""
    best: list[Size] = []
    for option in _options(work, extent, machine):
        option.append(_estimate(work, extent, machine, *option).spread.nanoseconds)
        best = [choose(option[-1] < best[-1], new, old) for new, old in zip(option, best)] or option
    return _estimate(work, extent, machine, *best[:-1])


def _options(work: Work, extent: Extent, machine: Machine) -> Iterator[list[Size]]:
    """The last arguments of ``_estimate``."""
    batch = most(extent.batch, 1)
    for shares in _counts(min(machine.threads, _most_blocks(work))):
        for crews in dict.fromkeys(
            least(n, extent.directions * batch) if n > 1 else 1 for n in _counts(machine.threads // shares)
        ):
            alike = crews == 1 or extent.directions == 1
            for splits in [crews] if alike else [most(1, crews // extent.directions), least(crews, batch)]:
                yield [splits, shares, crews, _BARRIER * math.log2(shares), 1]
    if work.may_wave and (waves := min(machine.threads // extent.directions, extent.layers)) > 1:
        yield [1, 1, extent.directions, 0, waves]


def _most_blocks(work: Work) -> int:
    units = [factor.units for factor in work.recurrent or work.hoisted] + [units for units, _ in work.by_unit]
    return blocks(max(units, default=1))


def spread_transfer(size: Size, threads: int) -> Spread:
    nanoseconds = size * (2 / _MEMORY_BYTES)
    shares = most(1, least(threads, whole(nanoseconds / (4 * _START))))
    parts = whole(nanoseconds / shares / (10 * _TASK)) + 1
    return Spread(1, shares, parts, shares, nanoseconds / shares, nanoseconds / shares / parts)


def _counts(limit: int) -> list[int]:
    """The numbers of threads worth trying."""
    return sorted({max(1, limit // divisor) for divisor in (1, 2, 3)} | {1 << bit for bit in range(limit.bit_length())})


def _estimate(
    work: Work, extent: Extent, machine: Machine, splits: Size, shares: Size, crews: Size, barrier: Size, waves: Size
) -> Partition:
    """``crews`` teams run at a time."""
    caches, steps, own_rows = machine.caches, most(extent.steps, 1), divide_up(most(extent.batch, 1), splits)
    sweeps = divide_up(own_rows, CHUNK_SLOTS)
    rows = divide_up(own_rows, sweeps)
    chunk = least(work.interval, steps) if work.interval else divide_up(steps, divide_up(steps, CHUNK_SLOTS // rows))
    layers, waving = divide_up(extent.layers, waves), waves > 1
    chunk = choose(waving, most(1, least(steps // (_WAVE_CHUNKS * waves), _WAVE_SLOTS // rows)), chunk)
    fmas, others = _VECTOR_FMAS * machine.lanes, 1 - 1 / shares
    fewest_rows = 2 if work.speed == 1 and work.weight_size < F32 else 1  # a lone row waits for weights to be widened

    def own(units: int) -> Size:
        return divide_up(blocks(units), shares) * WIDTH

    def by_byte(working_set: Size) -> Size:
        near = least(1.0, 0.9 * caches.l2 / most(working_set * work.weight_size, 1))
        far = choose(working_set * work.weight_size * shares <= caches.l3, _L3_BYTES, _MEMORY_BYTES)
        return near / _L2_BYTES + (1 - near) / far

    def product(rows: Size, weights: Size, by_byte: Size) -> Size:
        computing = most(rows, fewest_rows) * (weights / fmas / work.speed)
        reading = weights * work.weight_size * by_byte
        return most(computing, reading) + 0.25 * least(computing, reading)  # they overlap, but never wholly

    def fetching(factors: tuple[Factor, ...]) -> Size:
        """For each row. Every share reads the whole of an operand, most of which the others wrote."""
        return others * (sum([it.depth for it in factors]) * work.weight_size / _NEIGHBOUR_BYTES)

    recurrent, hoisted, outers = (sum([own(it.units) * (it.planes * it.depth) for it in of]) for of in work[:3])
    by_any_byte = by_byte(layers * (recurrent + hoisted))
    by_row = fetching(work.recurrent) + sum([own(units) * (cost / fmas) for units, cost in work.by_unit])
    if work.by_row:  # the rows' owners fetch the products' results, and hand their own back
        by_row += others / shares * (sum([it.planes * it.units for it in work.recurrent]) * F32 / _NEIGHBOUR_BYTES)
    step = product(rows, recurrent, choose(chunk > 1, by_byte(recurrent), by_any_byte)) + rows * by_row
    step += divide_up(rows, shares) * (work.by_row / fmas) + work.phases * (_PHASE + barrier * work.meets)
    rest = sum(product(rows * chunk, weights, by_any_byte) for weights in (hoisted, outers) if not is_never(weights))
    rest += rows * chunk * fetching(work.hoisted + work.outers)
    rest += waving * (2 * _BARRIER + recurrent * work.weight_size * (by_any_byte - by_byte(recurrent)))
    teams, threads, turns = extent.directions * splits, shares * crews * waves, steps + (waves - 1) * chunk
    total = divide_up(teams, crews) * sweeps * layers * turns * (step + rest / chunk) + _START * (threads > 1)
    # Every further split sums the weights' gradients into a copy of its own.
    total += (splits - 1) / crews * outers * (extent.directions * extent.layers * work.weight_size * 3 / _MEMORY_BYTES)

    own_blocks = divide_up(_most_blocks(work), shares)
    planes = max(1, sum([it.planes for it in work.recurrent]), *[it.planes for it in work.outers])
    parts = least(whole(step / (max(work.phases, 1) * _TASK)), own_blocks * planes // 8, 4) * (threads > 1)
    parts = least(most(parts, whole((step + rest) / _LONGEST_TASK) + 1), own_blocks)
    fused = (work.phases > 0) & ((shares * parts < 2) | (not work.meets)) & (chunk * step + rest < _LONGEST_TASK)
    task = (step + rest / chunk) * choose(fused, chunk, 1) / parts
    wave = layers * (chunk * step + rest)
    parts, task = choose(waving, 1, parts), choose(waving, wave, task)
    total *= 1 + waving * (wave > _LONGEST_TASK) * waves  # which rules it out
    return Partition(splits, rows, sweeps, chunk, fused, Spread(teams, shares, parts, threads, total, task, waves))
