"""The least time that this machine could take for a case, from its measured arithmetic peak and cache bandwidths.

The model counts the products alone. Each takes the longer of its arithmetic and of reading its weights; the input
weights are read once a call, the recurrent ones once a step, each byte from the nearest cache that could hold it.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from racing.contenders import GATES, Case
from rnnl import DataType
from rnnl.engines.cpu.abi.signatures import Address
from rnnl.engines.cpu.codegen import vector_tiles, x86
from rnnl.engines.cpu.codegen.emit import F32, I16, I32, Function, Variable, vector
from rnnl.engines.cpu.target import isa as instruction_sets
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.dots import Dot, dot_for
from rnnl.engines.memory import buffers
from rnnl.engines.system import machine

_PINS = hasattr(os, "sched_setaffinity")  # only Linux does

CHAINS = 12  # independent sums: more than the latency of an FMA times the units that run it
WEIGHT_TYPES = {"int8": "s8", "int8-quantizing": "s8", "dynamic": "s8", "bf16": "bf16"}
Probe = Callable[[int, int, int], None]


class LoopCall(NamedTuple):
    data: Address
    size: int
    turns: int


def _compile(name: str, f: Function, isa: instruction_sets.Isa) -> Probe:
    source = f.source()
    address = jit.load(f"{name} {source}", isa.features, lambda: source).address
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(address)


def _best_dot(mode: str) -> Dot:
    usable = [isa for isa in instruction_sets.allowed() if not isa.amx or instruction_sets.amx_is_granted()]
    return dot_for(usable[0], DataType(WEIGHT_TYPES.get(mode, "f32")))


def _arithmetic_probe(dot: Dot) -> tuple[Probe, int]:
    """A loop of the dot's instruction on registers, and the operations in each turn of it."""
    f, lanes = Function(LoopCall), dot.isa.lanes
    data, _, turns = f.arguments
    group = 1 if dot.operand == "f32" else dot.weave.group
    if dot.isa.amx:
        unit = x86.MatrixUnit(f)
        unit.configure([])
        with f.loop(0, turns, 8):
            for total in range(4):
                unit.multiply(dot.operand, total, 4 + total // 2, 6 + total % 2)
        unit.release()
        return _compile("arithmetic", f, dot.isa), 2 * 4 * 16**3 * group // 8
    kind, product = vector(I32 if dot.weave.stored == "s8" else F32, lanes), vector_tiles.instruction(dot)
    factor = data.load(vector(I16, 2 * lanes) if dot.operand == "s16" else kind)
    sums = [Variable((data + 64 * chain).load(kind)) for chain in range(CHAINS)]
    with f.loop(0, turns):
        for total in sums:
            total.value = product(total.value, total.value if dot.speed == 1 else factor, factor)
    for chain, total in enumerate(sums):
        (data + 64 * chain).store(total.value)
    return _compile("arithmetic", f, dot.isa), 2 * CHAINS * lanes * group


def _reading_probe(isa: instruction_sets.Isa) -> Probe:
    """Reads four streams side by side, which the hardware prefetches better than one."""
    f, kind = Function(LoopCall), vector(I32, isa.lanes)
    data, size, turns = f.arguments
    sums = [Variable(f.constant(kind, 0)) for _ in range(4)]
    with f.loop(0, turns):
        with f.loop(0, size / 4, 64) as offset:
            for stream, total in enumerate(sums):
                for part in range(0, 64, 4 * isa.lanes):
                    total.value |= (data + size / 4 * stream + offset + part).load(kind)
        data.store(sums[0].value | sums[1].value | sums[2].value | sums[3].value)
    return _compile("reading", f, isa)


def _seconds(probe: Probe, size: int, turns: int, cores: list[int]) -> float:
    """The best of several runs on all cores at once, as the mean of their times."""
    gate, times = threading.Barrier(len(cores)), [[0.0] * len(cores) for _ in range(3)]

    def run(position: int) -> None:
        if _PINS:
            os.sched_setaffinity(0, {cores[position]})
        data = buffers.allocate("probe", size)
        data[:] = 0  # untouched pages would all be one page of zeros
        for attempt in times:
            gate.wait()
            start = time.perf_counter()
            probe(buffers.address_of(data), size, turns)
            attempt[position] = time.perf_counter() - start

    threads = [threading.Thread(target=run, args=(position,)) for position in range(len(cores))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return min(map(sum, times)) / len(cores)


class Limits(NamedTuple):
    """Of all cores together."""

    flops: float
    levels: tuple[tuple[float, float], ...]  # the bytes that each of L2, L3 and memory holds, and its bytes a second

    @classmethod
    def measure(cls, mode: str) -> Limits:
        isa, caches = instruction_sets.allowed()[0], machine.caches()
        cores = sorted(os.sched_getaffinity(0) if _PINS else range(machine.usable_cores()))
        turns, (arithmetic, operations) = 4_000_000, _arithmetic_probe(_best_dot(mode))
        flops = len(cores) * turns * operations / _seconds(arithmetic, 4096, turns, cores)
        reading, levels = _reading_probe(isa), []
        for holds, size in (
            (caches.l2 * machine.usable_cores(), caches.l2 // 2),
            (caches.l3, min(4 * caches.l2, max(caches.l3 // len(cores) // 2, 2 * caches.l2))),
            (float("inf"), 4 * caches.l3 // len(cores) + 8 * caches.l2),
        ):
            size -= size % 4096
            turns = max(1, 10**9 // size)
            levels.append((holds, len(cores) * size * turns / _seconds(reading, size, turns, cores)))
        return cls(flops, tuple(levels))

    def best_with(self, other: Limits) -> Limits:
        """A neighbour on the host can only make a measurement too low."""
        return Limits(max(self.flops, other.flops), tuple(map(max, self.levels, other.levels)))

    def __str__(self) -> str:
        l2, l3, memory = (f"{rate / 1e9:.0f}" for _, rate in self.levels)
        return f"peak {self.flops / 1e9:.0f} GOP/s; L2 {l2}, L3 {l3}, memory {memory} GB/s"

    def seconds(self, case: Case, mode: str) -> float:
        stack, slots = case.layers * case.directions, int(case.lengths().sum())
        w, u = (depth * GATES[case.cell] * case.hidden for depth in (case.input, case.hidden))
        size = DataType(WEIGHT_TYPES.get(mode, "f32")).itemsize
        everything = size * stack * (w + u)
        inputs = max(2 * w * slots / self.flops, size * w * self._seconds_a_byte(everything))
        reading = size * u * (self._seconds_a_byte(everything) + (case.steps - 1) * self._seconds_a_byte(size * u))
        forward = inputs + max(2 * u * slots / self.flops, reading)
        if mode != "train":
            return stack * forward
        gradients = max(2 * (w + u) * slots / self.flops, size * (w + u) * self._seconds_a_byte(everything))
        return stack * (2 * forward + gradients)

    def _seconds_a_byte(self, working_set: int) -> float:
        total, left = 0.0, float(working_set)
        for holds, rate in self.levels:
            total, left = total + min(left, holds) / rate, max(0, left - holds)
        return total / working_set
