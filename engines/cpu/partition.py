"""How a pass is divided among threads: a pure function of the problem and the machine.

Directions and batch rows are independent, so *teams* take them and never wait for each other, but each team
reads all the weights. Within a team, *shares* divide the units: each reads only its own weights, but all wait
after every step. A model of both costs picks the mix.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cpu.records import F32
from rnnl.engines.runtime.machine import Caches
from rnnl.engines.runtime.strips import WIDTH, blocks

CHUNK_SLOTS = 256  # enough rows for a product to hide the reading of its weights

# Round figures for one core of a recent server, in nanoseconds. Only their ratios decide anything.
_VECTOR_FMAS = 5.5  # in a nanosecond
_CELL_FMAS = 25  # what the activation of a gate costs
_L2_BYTES, _L3_BYTES, _MEMORY_BYTES, _NEIGHBOUR_BYTES = 80, 40, 15, 10  # in a nanosecond
_PHASE, _BARRIER, _START = 40, 400, 1000
_TASK, _LONGEST_TASK = 40e3, 40e6
_WORTH_WAKING = 100e3


class Machine(NamedTuple):
    threads: int
    lanes: int  # of a vector
    caches: Caches


class Work(NamedTuple):
    sizes: Sizes
    stages: int
    backward: bool
    interval: int  # the steps between checkpoints, or 0
    weight_size: int = F32
    speed: int = 1  # of its products, against f32's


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
    lanes: int  # the teams of one direction
    rows: int  # that a team has at a time
    sweeps: int  # how often it takes new ones
    chunk: int  # steps
    spread: Spread


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


@functools.lru_cache(maxsize=4096)
def partition(work: Work, machine: Machine) -> Partition:
    sizes, options = work.sizes, []
    for shares in _counts(min(machine.threads, blocks(sizes.hidden))):
        for crews in _counts(min(machine.threads // shares, sizes.directions * max(sizes.batch, 1))):
            for lanes in {max(1, crews // sizes.directions), min(crews, max(sizes.batch, 1))}:
                options.append(_estimate(work, machine, lanes, shares, crews))
    return min(options, key=lambda option: option.spread.nanoseconds)


def spread_transfer(size: int, threads: int) -> Spread:
    nanoseconds = 2 * size / _MEMORY_BYTES
    shares = max(1, min(threads, int(nanoseconds / (4 * _START))))
    parts = math.ceil(nanoseconds / shares / (10 * _TASK)) or 1
    return Spread(1, shares, parts, shares, nanoseconds / shares, nanoseconds / shares / parts)


def _counts(most: int) -> list[int]:
    """The numbers of threads worth trying."""
    return sorted({max(1, most // divisor) for divisor in (1, 2, 3)} | {1 << bit for bit in range(most.bit_length())})


def _estimate(work: Work, machine: Machine, lanes: int, shares: int, crews: int) -> Partition:
    """``crews`` teams run at a time."""
    s, caches = work.sizes, machine.caches
    steps, lane_rows = max(s.steps, 1), divide_up(max(s.batch, 1), lanes)
    sweeps = divide_up(lane_rows, CHUNK_SLOTS)
    rows = divide_up(lane_rows, sweeps)
    chunk = min(work.interval, steps) or divide_up(steps, divide_up(steps, CHUNK_SLOTS // rows))

    own_blocks = divide_up(blocks(s.hidden), shares)
    columns = own_blocks * WIDTH * s.gates
    fmas = _VECTOR_FMAS * machine.lanes
    fewest_rows = 2 if work.speed == 1 and work.weight_size < F32 else 1  # a lone row waits for weights to be widened

    def product(rows: int, depth: int, working_set: int) -> float:
        size = columns * depth * work.weight_size
        near = min(1.0, 0.9 * caches.l2 / working_set)
        far = _L3_BYTES if working_set * shares <= caches.l3 else _MEMORY_BYTES
        computing = max(rows, fewest_rows) * columns * depth / fmas / work.speed
        reading = size * (near / _L2_BYTES + (1 - near) / far)
        return max(computing, reading) + 0.25 * min(computing, reading)  # they overlap, but never wholly

    def fetching(rows: int, width: int) -> float:
        """Every share reads the whole of an operand, most of which the others wrote."""
        return rows * width * work.weight_size * (1 - 1 / shares) / _NEIGHBOUR_BYTES

    all_weights = s.layers * columns * (s.input + s.initial) * work.weight_size
    waiting = _BARRIER * math.log2(shares) + fetching(rows, s.state * (s.gates if work.backward else 1))
    step = product(rows, s.initial, all_weights if chunk == 1 else columns * s.initial * work.weight_size)
    step += rows * columns * _CELL_FMAS / fmas + work.stages * (_PHASE + waiting)
    inputs = product(rows * chunk, s.input, all_weights) + fetching(rows * chunk, s.input)
    if work.backward:
        inputs += product(rows * chunk, s.input + s.initial, all_weights)
        inputs += fetching(rows * chunk, s.initial + s.gates * s.hidden)
    teams = s.directions * lanes
    total = divide_up(teams, crews) * sweeps * s.layers * steps * (step + inputs / chunk)
    total += _START * (shares * crews > 1)
    if work.backward:  # every further lane sums the weights' gradients into a copy of its own
        total += (lanes - 1) * s.directions * all_weights * 3 / crews / _MEMORY_BYTES

    parts = min(int(step / work.stages / _TASK), columns // (8 * WIDTH), 4) if shares * crews > 1 else 1
    parts = min(max(1, parts, math.ceil((step + inputs) / _LONGEST_TASK)), own_blocks)
    spread = Spread(teams, shares, parts, shares * crews, total, (step + inputs / chunk) / parts)
    return Partition(lanes, rows, sweeps, chunk, spread)
