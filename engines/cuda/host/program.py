"""Program: the launches of a whole chain as one image, whose sizes may be formulas of T and N.

On the device it has one buffer of jobs, in which each link has its constants and then its records.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from rnnl.engines.contract.formulas import FormulaTable, Size, most
from rnnl.engines.contract.strips import round_up
from rnnl.engines.cpu.abi import kernels
from rnnl.engines.cpu.abi.call_records import CallRecord
from rnnl.engines.cpu.abi.calls import Template
from rnnl.engines.cpu.abi.fields import Relocation, Words
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.target import jit
from rnnl.engines.cpu.target.jit import Symbol
from rnnl.engines.cuda.host.records import GpuCall, Order, Round
from rnnl.engines.cuda.kernels.records import SLOT
from rnnl.engines.cuda.kernels.regions import REGION_ALIGNMENT
from rnnl.engines.cuda.plan import compiler
from rnnl.engines.cuda.plan.forward_pass import SCRATCHPAD, STATUS
from rnnl.engines.cuda.plan.launches import CONSTANTS, JOBS, REPLAY_STEPS, Command, Launches, Loop, Repeat, Replay
from rnnl.engines.memory.driver import Device

_WHOLE = "the whole graph"


class Part(NamedTuple):
    """A link, laid out."""

    launches: Launches
    scratch_bytes: Size  # 0 if its scratchpad is among its arguments
    arguments: Mapping[str, Relocation]  # whose names are the numbers of the chain's slots


class Program:
    """Its template takes the chain's addresses, the status, the jobs, each loop's jobs and graphs, and one graph."""

    def __init__(self, device: Device, parts: Sequence[Part], formulas: FormulaTable, slots: int) -> None:
        self._device = device
        self.is_empty = not any(part.launches.commands for part in parts)
        self.loops: list[Loop] = list(dict.fromkeys(loop for part in parts for loop in part.launches.loops))
        self.whole: list[Command] = []  # if T and N are fixed, all the commands, which are then one graph
        self._words: list[Size | Relocation] = []
        rounds = []
        for part in parts:
            start = self._add_jobs(part)
            if any(each.launches.varies for each in parts):
                rounds += [self._round(item, start) for item in part.launches.commands]
            else:
                self.whole += [command._replace(job=start + command.job) for command in part.launches.singles()]
        if self.whole:
            rounds = [new(Round, orders=[new(Order, handle=Relocation(_WHOLE))], times=1)]
        self.job_bytes = SLOT * len(self._words)

        root = new(GpuCall, jobs=Words(self._words), rounds=rounds, **device.launcher._asdict())
        root.too_large = most(0, *[part.launches.too_large for part in parts])
        root.call.steps, root.call.scratchpad_needed = -1, most(0, *[part.scratch_bytes for part in parts])
        of_loops = [self._name(loop, steps) for loop in self.loops for steps in (0, *REPLAY_STEPS)]
        names = [*map(str, range(slots)), STATUS, JOBS, *of_loops, *[_WHOLE] * bool(self.whole)]
        self.template = Template(cast(CallRecord, root), formulas, names, _native("fill"))  # which root begins with
        self.give: Callable[[object, int], int] = _GIVE(_native("give").address)

    def _add_jobs(self, part: Part) -> int:
        """Appends a link's constants and records, and returns the offset of the latter."""
        launches, words = part.launches, self._words
        words += [0] * (round_up(len(words), REGION_ALIGNMENT // SLOT) - len(words))
        constants = SLOT * len(words)
        words += launches.constants.view(np.int64).tolist()
        first = len(words)
        words += launches.slots
        buffers = {CONSTANTS: Relocation(JOBS, constants), JOBS: Relocation(JOBS, SLOT * first)}
        buffers |= {loop.buffer: Relocation(self._name(loop, 0)) for loop in launches.loops}
        buffers |= {name: Relocation(name) for name in (SCRATCHPAD, STATUS)} | dict(part.arguments)
        for slot, name in launches.relocations:
            if name:
                words[first + slot] = buffers[name].shifted(launches.slots[slot])
        return SLOT * first

    def _round(self, item: Command | Repeat, start: int) -> Round:
        commands, times, stride = item if isinstance(item, Repeat) else ((item,), 1, 0)
        return new(Round, orders=[self._order(command, start) for command in commands], times=times, stride=stride)

    def _order(self, command: Command | Replay, start: int) -> Order:
        if isinstance(command, Replay):
            return new(Order, handle=Relocation(self._name(*command)))
        handle, threads = compiler.loaded(self._device, command.recipe)
        x, y, z = command.grid
        job = Relocation(JOBS, start + command.job)
        return new(Order, handle=handle, x=x, y=y, z=z, threads=threads, job=job, step=command.step)

    def _name(self, loop: Loop, steps: int) -> str:
        """That of a loop's graph of so many steps or, for 0, of its jobs."""
        return f"loop {self.loops.index(loop)}: {steps}"


_GIVE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


@functools.cache
def _native(name: str) -> Symbol:
    key = f"gpu {name} {jit.digest_of(Path(__file__).parent)}"
    return jit.load(key, (), lambda: kernels.lowered(f"{__package__}.orders", name))
