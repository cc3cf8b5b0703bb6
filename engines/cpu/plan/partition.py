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
from rnnl.engines.contract.formulas import Real, Size, choose, divide_up, is_same, least, most, whole
from rnnl.engines.contract.strips import WIDTH, blocks
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.system.machine import Caches

CHUNK_SLOTS = 256  # enough rows for a product to hide the reading of its weights

# Round figures for one core of a recent server, in nanoseconds. Only their ratios decide anything.
_VECTOR_FMAS = 5.5  # in a nanosecond
_L2_BYTES, _L3_BYTES, _MEMORY_BYTES, _NEIGHBOUR_BYTES = 80, 40, 15, 10  # read from each in a nanosecond
_PHASE = 40  # to begin one
_BARRIER = 400  # for two threads to meet
_START = 1000  # to start a launch on several threads
_TASK = 40e3  # a task that is worth taking over from another thread
_LONGEST_TASK = 40e6  # so that Python soon sees a signal
_WORTH_WAKING = 100e3  # a launch that sleeping threads are woken for
_BETWEEN_CLOCKS = 20e3  # from one look at the deadline to the next

_LARGE_CHUNK = 32 << 20  # bytes: the most for the buffers of a team whose products want many rows
_STEPS_BETWEEN_STOPS = 2  # not 1, as odd steps find the last weights still in the cache

_MOST_WAVE_SLOTS = 24  # in a chunk
_FEWEST_WAVE_CHUNKS = 4  # for each wave


class SymbolicExtent(NamedTuple):
    """An Extent whose T and N may be formulas."""

    steps: Size
    batch: Size
    layers: int
    directions: int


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
    may_wave: bool = False  # the layers may be divided among threads
    stops: bool = False  # a team ends once all its rows have
    heads: int = 1
    # The bytes of the buffers for each row and for each slot. 0 where products cost more than those: without axes.
    row_bytes: int = 0
    slot_bytes: int = 0


def work_of(program: Program) -> Work:
    """The costs of a program in f32, without checkpoints."""

    def factors(products: Sequence[Product | OuterProduct]) -> tuple[Factor, ...]:
        shapes = [product.weights.shape for product in products]
        return tuple([Factor(runs * depth, planes, units) for runs, depth, planes, units in shapes])

    def cost(kernel: Kernel) -> int:
        return sum(op.traits.cost for op, _, _ in kernel.code)

    kernels = [(stage.units, stage.kernel) for stage in program.stages() if stage.kernel]
    reads_other_units = any(
        instruction.op.is_crossing and stage.kernel.ports[instruction.port].kind in ("rows", "history")
        for stage in program.stages(program.step)
        if stage.kernel
        for instruction in stage.kernel.code
    )
    recurrent = program.products(program.step)
    meets = bool(recurrent or reads_other_units or len(program.step) > 1 or any(p.by_rows for p in program.step))
    by_bytes = any(stage.patterns for stage in program.stages()) or not (program.products() or program.outers)
    return Work(
        recurrent=factors(recurrent),
        hoisted=factors(program.products(program.before, program.after)),
        outers=factors(program.outers),
        by_unit=tuple((units, cost(kernel)) for units, kernel in kernels if not kernel.by_rows),
        by_row=sum(blocks(units) * WIDTH * cost(kernel) for units, kernel in kernels if kernel.by_rows),
        phases=len(program.step),
        meets=meets and program.heads == 1,
        heads=program.heads,
        row_bytes=_bytes_of(program, "rows", "history") * by_bytes,
        slot_bytes=_bytes_of(program, "slots", "history") * by_bytes,
    )


def with_replay(work: Work, forward: Program) -> Work:
    """The costs of a backward pass that runs each chunk forward again, onto a tape of its own."""
    replay = work_of(forward)
    slot_bytes = work.slot_bytes + replay.slot_bytes + _bytes_of(forward, "kept") * bool(replay.slot_bytes)
    return work._replace(meets=work.meets or replay.meets, slot_bytes=slot_bytes)


def heads_at_once(program: Program, rows: Size, machine: Machine) -> Size:
    """How many heads to take through a chunk's steps together: as many as stay in L1."""
    by_head = rows * _bytes_of(program, "rows", "history") + _bytes_of(program, "vector", "total")
    return most(1, _room_in_l1(machine) * program.heads // most(by_head, 1))


def _room_in_l1(machine: Machine) -> int:
    """The bytes that stay in L1, beside the inputs that stream through it."""
    return machine.caches.l1 * 3 // 4


def _bytes_of(program: Program, *kinds: str) -> int:
    return sum(buffer.planes * buffer.width * F32 for buffer in program.buffers if buffer.kind in kinds)


class Spread(NamedTuple):
    """How the tasks of a launch are spread over threads, and how long they are expected to take."""

    teams: Size
    shares: Size
    parts: Size  # the tasks in a share: more of them let an idle thread take some over
    threads: Size
    nanoseconds: Real
    task_nanoseconds: Real
    waves: Size = 1  # they take the place of shares

    def fields(self) -> dict[str, Size]:
        """The fields of a Launch that say this."""
        return {
            "teams": self.teams,
            "shares": self.shares * self.waves,
            "parts": self.parts,
            "threads": self.threads,
            "long": self.nanoseconds > _WORTH_WAKING,
            "tasks_between_clocks": whole(_BETWEEN_CLOCKS / most(self.task_nanoseconds, 100)) + 1,
        }


class Partition(NamedTuple):
    """The division of a pass. ``teams_per_direction * rows * rounds`` is at least N."""

    teams_per_direction: Size
    rows: Size  # that a team has at a time
    rounds: Size  # how often a team takes new rows, and runs all their steps
    chunk: Size  # steps
    fused: Size  # one phase runs all the steps of a chunk
    spread: Spread


class _Option(NamedTuple):
    """One way to divide a pass, from which the rest of a Partition follows."""

    teams_per_direction: Size
    shares: Size
    running_teams: Size  # at a time
    barrier: Real  # the nanoseconds that a team's threads take to meet
    waves: Size = 1


def partition(work: Work, extent: Extent | SymbolicExtent, machine: Machine) -> Partition:
    """The division with the least estimated time; of equals, the first. Where T and N are formulas, so is it."""
    extent = SymbolicExtent(*extent)
    best, *others = _options(work, extent, machine)
    best_time = _estimate(work, extent, machine, best).spread.nanoseconds
    for option in others:
        time = _estimate(work, extent, machine, option).spread.nanoseconds
        wins = time < best_time
        best = _Option._make([choose(wins, new, old) for new, old in zip(option, best)])
        best_time = choose(wins, time, best_time)
    return _estimate(work, extent, machine, best)


def spread_transfer(size: Size, threads: int) -> Spread:
    """The spread of a launch that only moves ``size`` bytes. A thread joins only if it has several starts' work."""
    nanoseconds = size * (2 / _MEMORY_BYTES)
    shares = most(1, least(threads, whole(nanoseconds / (4 * _START))))
    parts = whole(nanoseconds / shares / (10 * _TASK)) + 1
    return Spread(1, shares, parts, shares, nanoseconds / shares, nanoseconds / shares / parts)


def _options(work: Work, extent: SymbolicExtent, machine: Machine) -> Iterator[_Option]:
    """The divisions worth estimating. None has more threads than the machine, or more teams than there are rows."""
    batch = most(extent.batch, 1)
    for shares in _thread_counts(min(machine.threads, max(_most_blocks(work), work.heads))):
        barrier = _BARRIER * math.log2(shares)
        counts = _thread_counts(machine.threads // shares)
        for teams in dict.fromkeys(least(count, extent.directions * batch) if count > 1 else 1 for count in counts):
            if is_same(teams, 1) or extent.directions == 1:
                yield _Option(teams, shares, teams, barrier)
            else:  # the directions run side by side, or one after the other
                yield _Option(most(1, teams // extent.directions), shares, teams, barrier)
                yield _Option(least(teams, batch), shares, teams, barrier)
    waves = min(machine.threads // extent.directions, extent.layers)
    if work.may_wave and waves > 1:
        yield _Option(1, 1, extent.directions, 0, waves)


def _thread_counts(limit: int) -> list[int]:
    """The numbers of threads worth trying, in rising order."""
    return sorted({max(1, limit // divisor) for divisor in (1, 2, 3)} | {1 << bit for bit in range(limit.bit_length())})


def _most_blocks(work: Work) -> int:
    """The blocks of the widest value that threads divide by units. More shares than these would be idle."""
    units = [factor.units for factor in work.recurrent or work.hoisted] + [units for units, _ in work.by_unit]
    return blocks(max(units, default=1))


class _ShareCosts:
    """The nanoseconds that one share of a team takes, for ``rows`` rows of one of its ``layers`` layers."""

    def __init__(self, work: Work, machine: Machine, option: _Option, layers: Size, rows: Size, chunk: Size) -> None:
        self._work = work
        self._caches = machine.caches
        self._option = option
        self._rows = rows
        self._chunk = chunk
        self._fmas = _VECTOR_FMAS * machine.lanes  # in a nanosecond
        self._foreign = 1 - 1 / option.shares  # the fraction of a value that other shares write
        self._recurrent = self._own_weights(work.recurrent)
        self._hoisted = self._own_weights(work.hoisted)
        self.outer_weights = self._own_weights(work.outers)
        self._warm_byte = self._by_byte(self._recurrent)  # of weights that the step before has read
        self._cold_byte = self._by_byte(layers * (self._recurrent + self._hoisted))

    def step(self) -> Real:
        """The time of one step."""
        work, shares = self._work, self._option.shares
        kernels: list[Real] = [self._own_units(units) * (cost / self._fmas) for units, cost in work.by_unit]
        by_row = self._fetching(work.recurrent) + sum(kernels)
        if work.by_row:  # the rows' owners fetch the products' results, and hand their own back
            results = sum([factor.planes * factor.units for factor in work.recurrent])
            by_row += self._foreign / shares * (results * F32 / _NEIGHBOUR_BYTES)
        by_byte = choose(self._chunk > 1, self._warm_byte, self._cold_byte)
        by_units = self._product(self._rows, self._recurrent, by_byte) + self._rows * by_row
        own_rows: Real = divide_up(self._rows, shares)
        if work.heads > 1:
            own_rows = self._rows * divide_up(work.heads, shares) / work.heads
        by_rows = own_rows * (work.by_row / self._fmas)
        return by_units + (by_rows + work.phases * (_PHASE + self._option.barrier * work.meets))

    def outside_steps(self) -> Real:
        """The time of all that a chunk does before its steps and after them."""
        work, slots = self._work, self._rows * self._chunk
        time: Real = 0
        for weights in (self._hoisted, self.outer_weights):
            if not is_same(weights, 0):
                time += self._product(slots, weights, self._cold_byte)
        time += slots * self._fetching(work.hoisted + work.outers)
        time += (work.heads > 1) * 3 * self._option.barrier  # they meet only around the steps
        reloading = self._recurrent * work.weight_size * (self._cold_byte - self._warm_byte)
        return time + (self._option.waves > 1) * (2 * _BARRIER + reloading)

    def _own_units(self, units: int) -> Size:
        return divide_up(blocks(units), self._option.shares) * WIDTH

    def _own_weights(self, factors: Sequence[Factor]) -> Size:
        return sum([self._own_units(factor.units) * (factor.planes * factor.depth) for factor in factors])

    def _by_byte(self, weights: Size) -> Real:
        """The time to read one byte of so many weights, which are read again and again."""
        size = weights * self._work.weight_size
        in_l2 = least(1.0, 0.9 * self._caches.l2 / most(size, 1))
        far_bytes = choose(size * self._option.shares <= self._caches.l3, _L3_BYTES, _MEMORY_BYTES)
        return in_l2 / _L2_BYTES + (1 - in_l2) / far_bytes

    def _product(self, rows: Size, weights: Size, by_byte: Real) -> Real:
        work = self._work
        fewest_rows = 2 if work.speed == 1 and work.weight_size < F32 else 1  # a lone row waits for widened weights
        computing = most(rows, fewest_rows) * (weights / self._fmas / work.speed)
        reading = weights * work.weight_size * by_byte
        return most(computing, reading) + 0.25 * least(computing, reading)  # they overlap, but never wholly

    def _fetching(self, factors: Sequence[Factor]) -> Real:
        """The time to fetch one row of some operands. Every share reads all of it, and the others wrote most."""
        return self._foreign * (sum([factor.depth for factor in factors]) * self._work.weight_size / _NEIGHBOUR_BYTES)


def _most_rows(work: Work, machine: Machine) -> int:
    """The rows that a team takes at a time. Without a product in the step, only so many as stay in the cache."""
    if not work.row_bytes:
        return CHUNK_SLOTS
    held = work.row_bytes + max(1, work.interval) * work.slot_bytes
    cached = min(
        machine.caches.l2 // 2 // held, _room_in_l1(machine) * (work.heads if work.hoisted else 1) // work.row_bytes
    )
    return max(1, min(CHUNK_SLOTS, _LARGE_CHUNK // held if work.recurrent else cached))


def _chunk_steps(work: Work, machine: Machine, steps: Size, rows: Size, option: _Option) -> Size:
    """The steps of a chunk: from checkpoint to checkpoint, or else an even part of T with up to CHUNK_SLOTS slots."""
    if work.interval or work.stops:
        return least(work.interval or _STEPS_BETWEEN_STOPS, steps)
    room = _LARGE_CHUNK if work.recurrent or work.hoisted else machine.caches.l2 // 2
    slots: Size = min(CHUNK_SLOTS, room // max(work.slot_bytes, 1))
    if work.heads > 1 and not work.hoisted:  # a share has only its own heads, mostly in the caller's tensors
        slots = least(CHUNK_SLOTS, slots * 2 * option.shares)
    waves = option.waves
    usual = divide_up(steps, divide_up(steps, most(1, slots // rows)))
    return choose(waves > 1, most(1, least(steps // (_FEWEST_WAVE_CHUNKS * waves), _MOST_WAVE_SLOTS // rows)), usual)


def _parts(work: Work, shares: Size, threads: Size, step: Real, outside: Real) -> Size:
    """The tasks of a share: up to four if threads can take them over, and more if one would be too long."""
    own_blocks = divide_up(_most_blocks(work), shares)
    planes = max(1, sum([factor.planes for factor in work.recurrent]), *[factor.planes for factor in work.outers])
    worth_stealing = least(whole(step / (max(work.phases, 1) * _TASK)), own_blocks * planes // 8, 4) * (threads > 1)
    return least(most(worth_stealing, whole((step + outside) / _LONGEST_TASK) + 1), own_blocks)


def _estimate(work: Work, extent: SymbolicExtent, machine: Machine, option: _Option) -> Partition:
    """The partition that an option leads to, with its time."""
    teams_per_direction, shares, running_teams, _, waves = option
    steps = most(extent.steps, 1)
    own_rows = divide_up(most(extent.batch, 1), teams_per_direction)
    rounds = 1 if work.stops else divide_up(own_rows, _most_rows(work, machine))
    rows = divide_up(own_rows, rounds)
    chunk = _chunk_steps(work, machine, steps, rows, option)
    layers = divide_up(extent.layers, waves)
    teams = extent.directions * teams_per_direction
    threads = shares * running_teams * waves

    costs = _ShareCosts(work, machine, option, layers, rows, chunk)
    step, outside = costs.step(), costs.outside_steps()
    whole_step = step + outside / chunk
    whole_chunk = chunk * step + outside
    turns = steps + (waves - 1) * chunk  # the last wave starts late
    total = divide_up(teams, running_teams) * rounds * layers * turns * whole_step + _START * (threads > 1)
    # Every further team of a direction sums the weights' gradients into a copy of its own.
    by_weight = extent.directions * extent.layers * work.weight_size * 3 / _MEMORY_BYTES
    total += (teams_per_direction - 1) / running_teams * costs.outer_weights * by_weight

    parts = _parts(work, shares, threads, step, outside)
    fused = (work.phases > 0) & ((shares * parts < 2) | (not work.meets)) & (whole_chunk < _LONGEST_TASK)
    wave = layers * whole_chunk
    task = choose(waves > 1, wave, whole_step * choose(fused, chunk, 1) / parts)
    total *= 1 + (waves > 1) * (wave > _LONGEST_TASK) * waves  # which rules out a wave that is too long for a task
    spread = Spread(teams, shares, choose(waves > 1, 1, parts), threads, total, task, waves)
    return Partition(teams_per_direction, rows, rounds, chunk, fused, spread)
