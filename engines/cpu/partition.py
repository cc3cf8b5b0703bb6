"""How a pass is divided among threads: a pure function of the problem and the machine.

Directions and batch rows are independent, so *teams* take them and never wait for each other, but each team
reads all the weights. Within a team, *shares* divide the units: each reads only its own weights, but all wait
after every step. A model of both costs picks the mix.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rnnl.cells.operations import TABLE
from rnnl.cells.program import Kernel, OuterProduct, Product, Program
from rnnl.descriptors.tensors import Extent
from rnnl.engines.cpu.records import F32
from rnnl.engines.runtime.machine import Caches
from rnnl.engines.runtime.strips import WIDTH, blocks

CHUNK_SLOTS = 256  # enough rows for a product to hide the reading of its weights

# Round figures for one core of a recent server, in nanoseconds. Only their ratios decide anything.
_VECTOR_FMAS = 5.5  # in a nanosecond
_L2_BYTES, _L3_BYTES, _MEMORY_BYTES, _NEIGHBOUR_BYTES = 80, 40, 15, 10  # in a nanosecond
_PHASE, _BARRIER, _START = 40, 400, 1000
_TASK, _LONGEST_TASK = 40e3, 40e6
_WORTH_WAKING = 100e3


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


def work_of(program: Program) -> Work:
    def factors(products: Sequence[Product | OuterProduct]) -> tuple[Factor, ...]:
        return tuple([Factor(runs * depth, *rest) for runs, depth, *rest in (it.weights.shape for it in products)])

    def cost(kernel: Kernel) -> int:
        return sum(TABLE[op].cost if op in TABLE else 1 for op, _, _ in kernel.code)

    kernels = [(stage.units, stage.kernel) for stage in program.stages() if stage.kernel]
    crosses = any(
        op in ("broadcast", "shift") and stage.kernel.ports[attr[0]].kind in ("rows", "history")
        for stage in program.stages(program.step)
        if stage.kernel
        for op, _, attr in stage.kernel.code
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

    teams: int
    shares: int
    parts: int  # the tasks in a share: more of them let an idle thread take some over
    threads: int
    nanoseconds: float
    task_nanoseconds: float

    @property
    def worth_waking(self) -> bool:
        return self.nanoseconds > _WORTH_WAKING


class Partition(NamedTuple):
    splits: int  # the teams of one direction
    rows: int  # that a team has at a time
    sweeps: int  # how often it takes new ones
    chunk: int  # steps
    fused: bool  # one phase runs all the steps of a chunk
    spread: Spread


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


@functools.lru_cache(maxsize=4096)
def partition(work: Work, extent: Extent, machine: Machine) -> Partition:
    options, batch = [], max(extent.batch, 1)
    for shares in _counts(min(machine.threads, _most_blocks(work))):
        for crews in _counts(min(machine.threads // shares, extent.directions * batch)):
            for splits in {max(1, crews // extent.directions), min(crews, batch)}:
                options.append(_estimate(work, extent, machine, splits, shares, crews))
    return min(options, key=lambda option: option.spread.nanoseconds)


def _most_blocks(work: Work) -> int:
    units = [factor.units for factor in work.recurrent or work.hoisted] + [units for units, _ in work.by_unit]
    return blocks(max(units, default=1))


def spread_transfer(size: int, threads: int) -> Spread:
    nanoseconds = 2 * size / _MEMORY_BYTES
    shares = max(1, min(threads, int(nanoseconds / (4 * _START))))
    parts = math.ceil(nanoseconds / shares / (10 * _TASK)) or 1
    return Spread(1, shares, parts, shares, nanoseconds / shares, nanoseconds / shares / parts)


def _counts(most: int) -> list[int]:
    """The numbers of threads worth trying."""
    return sorted({max(1, most // divisor) for divisor in (1, 2, 3)} | {1 << bit for bit in range(most.bit_length())})


def _estimate(work: Work, extent: Extent, machine: Machine, splits: int, shares: int, crews: int) -> Partition:
    """``crews`` teams run at a time."""
    caches, steps, own_rows = machine.caches, max(extent.steps, 1), divide_up(max(extent.batch, 1), splits)
    sweeps = divide_up(own_rows, CHUNK_SLOTS)
    rows = divide_up(own_rows, sweeps)
    chunk = min(work.interval, steps) or divide_up(steps, divide_up(steps, CHUNK_SLOTS // rows))
    fmas = _VECTOR_FMAS * machine.lanes
    fewest_rows = 2 if work.speed == 1 and work.weight_size < F32 else 1  # a lone row waits for weights to be widened

    def own(units: int) -> int:
        return divide_up(blocks(units), shares) * WIDTH

    def product(rows: int, weights: int, working_set: int) -> float:
        near = min(1.0, 0.9 * caches.l2 / (working_set * work.weight_size or 1))
        far = _L3_BYTES if working_set * work.weight_size * shares <= caches.l3 else _MEMORY_BYTES
        computing = max(rows, fewest_rows) * weights / fmas / work.speed
        reading = weights * work.weight_size * (near / _L2_BYTES + (1 - near) / far)
        return max(computing, reading) + 0.25 * min(computing, reading)  # they overlap, but never wholly

    def fetching(rows: int, factors: tuple[Factor, ...]) -> float:
        """Every share reads the whole of an operand, most of which the others wrote."""
        return rows * sum([it.depth for it in factors]) * work.weight_size * (1 - 1 / shares) / _NEIGHBOUR_BYTES

    recurrent, hoisted, outers = (sum([own(it.units) * it.planes * it.depth for it in of]) for of in work[:3])
    all_weights = extent.layers * (recurrent + hoisted)
    step = product(rows, recurrent, all_weights if chunk == 1 else recurrent) + fetching(rows, work.recurrent)
    step += (
        rows * sum([own(units) * cost for units, cost in work.by_unit]) + divide_up(rows, shares) * work.by_row
    ) / fmas
    step += work.phases * (_PHASE + _BARRIER * math.log2(shares) * work.meets)
    if work.by_row:  # the rows' owners fetch the products' results, and hand their own back
        step += (
            rows
            * sum([it.planes * it.units for it in work.recurrent])
            * F32
            * (shares - 1)
            / shares**2
            / _NEIGHBOUR_BYTES
        )
    rest = sum(product(rows * chunk, weights, all_weights) for weights in (hoisted, outers))
    rest += fetching(rows * chunk, work.hoisted + work.outers)
    teams = extent.directions * splits
    total = divide_up(teams, crews) * sweeps * extent.layers * steps * (step + rest / chunk)
    total += _START * (shares * crews > 1)
    # Every further split sums the weights' gradients into a copy of its own.
    total += (splits - 1) * extent.directions * extent.layers * outers * work.weight_size * 3 / crews / _MEMORY_BYTES

    own_blocks, planes = divide_up(_most_blocks(work), shares), sum([it.planes for it in work.recurrent])
    planes = max(planes, *[it.planes for it in work.outers], 1)
    parts = min(int(step / max(work.phases, 1) / _TASK), own_blocks * planes // 8, 4) if shares * crews > 1 else 1
    parts = min(max(1, parts, math.ceil((step + rest) / _LONGEST_TASK)), own_blocks)
    fused = work.phases > 0 and (shares * parts == 1 or not work.meets) and chunk * step + rest < _LONGEST_TASK
    task = (step + rest / chunk) * (chunk if fused else 1) / parts
    return Partition(splits, rows, sweeps, chunk, fused, Spread(teams, shares, parts, shares * crews, total, task))
