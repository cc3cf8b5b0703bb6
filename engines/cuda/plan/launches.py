"""The launches of one call, their jobs, and the places in those where the call's addresses go."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract import formulas
from rnnl.engines.contract.formulas import Size, choose, is_same, most
from rnnl.engines.cuda.kernels import copy, product, records
from rnnl.engines.cuda.kernels.copy import AS_IS, CopyJob
from rnnl.engines.cuda.kernels.product import EXACT, Compensation
from rnnl.engines.cuda.kernels.records import RANK, SLOT, Wide
from rnnl.engines.cuda.kernels.regions import ABSENT, CHUNK, Region, Space, ceil_div
from rnnl.engines.cuda.kernels.schedule import ALL, Selection
from rnnl.engines.cuda.kernels.trace import WARP
from rnnl.engines.cuda.plan import compiler
from rnnl.engines.cuda.plan.compiler import Recipe
from rnnl.engines.memory.buffers import Array, dtype_of
from rnnl.engines.memory.driver import Device, KernelLaunch

CONSTANTS, JOBS = "constants", "jobs"
REPLAY_STEPS = (32, 16, 8, 4)  # the steps in each graph of a loop
MAX_COUNT = 2**31 - 2**24  # kernels count in 32 bits, and may step past the end
MAX_GRID = (MAX_COUNT, 65535, 65535)

_BANDED_ELEMENTS = 1 << 18  # from here on a thread copies eight rows, which uses whole sectors in a transposition


class Command(NamedTuple):
    """One launch, before its kernel is loaded and its records have an address."""

    recipe: Recipe
    grid: tuple[int, int, int]
    job: int  # an offset among the records
    size: int  # of its jobs
    step: int = 0


class Loop(NamedTuple):
    """The launches of one step, with their jobs in a buffer of their own. It depends on neither T nor N."""

    buffer: str
    commands: tuple[Command, ...]
    stride: int

    def unrolled(self, steps: int) -> list[Command]:
        return [command._replace(step=turn * self.stride) for turn in range(steps) for command in self.commands]


class Replay(NamedTuple):
    """One replay of the graph that runs so many steps of a loop."""

    loop: Loop
    steps: int


class Repeat(NamedTuple):
    """Commands that are given so many times over, each time with steps that are ``stride`` further."""

    commands: tuple[Command | Replay, ...]
    times: int
    stride: int


class Steps(NamedTuple):
    """Consecutive steps."""

    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


def move(
    dst: Region,
    src: Region | None = None,
    *,
    summed: bool = False,
    levels: Region = ABSENT,
    least: int = 0,
    adds: bool = False,
    fill: float = 0.0,
    conversion: tuple[int, float, float] = (AS_IS, 1.0, 0.0),
) -> CopyJob:
    """The copy of ``src`` to ``dst``, cut or filled up along the last two axes. ``summed`` adds up src's first axis."""
    terms, by_term = (src.shape[0], src.strides[0]) if src and summed else (1, 0)
    source = src[0] if src and summed else src
    dst, source, levels = (tensor[(None,) * (RANK - len(tensor.shape))] for tensor in (dst, source or ABSENT, levels))
    first, second, third, rows, columns = dst.shape
    band = cast(int, choose(math.prod(dst.shape) >= _BANDED_ELEMENTS, 8, 1))
    bands = ceil_div(rows, band)
    tasks = first * second * third * bands * columns
    src_rows, src_columns = map(formulas.least, source.shape[-2:], (rows, columns)) if src else (0, 0)
    extents = (tasks, second, third, bands, band, rows, columns, src_rows, src_columns)
    kind, scale, shift = conversion
    return CopyJob(dst, source, Wide(by_term), levels, *extents, terms, least, adds, kind, fill, scale, shift)


class Launches:
    """The launches of one call. With ``varies``, other calls have another T or N, so steps are replays of loops."""

    def __init__(self, processors: int, varies: bool = False) -> None:
        self.processors = processors
        self.varies = varies
        self.commands: list[Command | Repeat] = []
        self.loops: list[Loop] = []
        self._space = Space(CONSTANTS)
        self._constants = bytearray()
        self.slots: list[int] = []
        self.relocations: list[tuple[int, str]] = []  # the slots to which a buffer's address is added, with its name
        self.too_large: Size = 0  # a truth value, where T and N are formulas

    def limit(self, count: int, largest: int, complaint: str) -> None:
        """Refuses a count past the largest: now, or if it is a formula, once T and N are known."""
        if not isinstance(count, int):
            self.too_large = most(self.too_large, count > largest)
        elif count > largest:
            raise Unimplemented(complaint)

    def constant(self, values: ArrayLike, data_type: DataType = DataType.f32) -> Region:
        array = np.asarray(values).astype(dtype_of(data_type))
        tensor = self._space.take(data_type, *array.shape)
        self._constants += array.tobytes().ljust(self._space.size - tensor.offset, b"\0")
        return tensor

    def uniform(self, value: float, data_type: DataType, *shape: int) -> Region:
        """A region that has one value everywhere."""
        return Region(CONSTANTS, self.constant(value, data_type).offset, data_type, shape, (0,) * len(shape))

    def uniform_count(self, count: int, *shape: int) -> Region:
        """The same in s32, for a value that may be a formula."""
        self.slots.append(count)
        return Region(JOBS, self.record_bytes - SLOT, DataType.s32, shape, (0,) * len(shape))

    def prepare(self, recipe: Recipe, grid: tuple[int, int, int], *jobs: object) -> Command:
        """A command with these jobs, whose records are written now. It is not yet among the launches."""
        for count, largest in zip(grid, MAX_GRID):
            self.limit(count, largest, f"the problem needs a grid of {grid} blocks, and a GPU takes at most {MAX_GRID}")
        self.slots.append(0)  # what adds to the step
        start = len(self.slots) * SLOT
        for job in jobs:
            records.write(job, type(job), self.slots, self.relocations)
        return Command(recipe, grid, start, len(self.slots) * SLOT - start)

    def blocks(self, needed: int, others: int) -> int:
        """The first axis of a step's grid, for a kernel that takes any length there, with ``others`` along the rest."""
        return ceil_div(2 * self.processors, others) if self.varies else needed

    def launch(self, recipe: Recipe, grid: tuple[int, int, int], *jobs: object) -> None:
        self.add([self.prepare(recipe, grid, *jobs)])

    def add(self, commands: Sequence[Command], step: int = 0) -> None:
        """List the commands for one step. Where T or N varies, an empty grid stays, so that its kernel is loaded."""
        self.commands += [command._replace(step=step) for command in commands if self.varies or all(command.grid)]

    def loop(self, commands: Sequence[Command], count: int, stride: int) -> None:
        """List the commands for ``count`` steps, forward or backward. Their grids must come from ``blocks``."""
        first = 0 if stride > 0 else count - 1
        if not self.varies:
            for turn in range(count):
                self.add(commands, first + turn * stride)
            return
        ends = accumulate(command.size + SLOT for command in commands)
        moved = tuple(command._replace(job=end - command.size) for command, end in zip(commands, ends))
        loop = next((known for known in self.loops if (known.commands, known.stride) == (moved, stride)), None)
        if loop is None:
            loop = Loop(f"loop {len(self.loops)}", moved, stride)
            self.loops.append(loop)
        jobs = [
            records.SeekJob(_bytes(loop.buffer, to.job), _bytes(JOBS, command.job), command.size // SLOT)
            for to, command in zip(moved, commands)
        ]
        seek = self.prepare(Recipe(records.seek), (len(jobs), 1, 1), *jobs)
        for steps in REPLAY_STEPS:
            times = count // steps
            self.commands.append(Repeat((seek._replace(step=first), Replay(loop, steps)), times, steps * stride))
            first, count = first + times * (steps * stride), count - times * steps
        self.commands.append(Repeat(tuple(command._replace(step=first) for command in commands), count, stride))

    def copy(self, *jobs: CopyJob) -> None:
        """List copies that run all at once, so none may read or write what another writes."""
        jobs = tuple(job for job in jobs if not is_same(job.tasks, 0))
        for job in jobs:
            complaint = f"a tensor of shape {job.dst.shape} is too large for the GPU kernels"
            self.limit(most(job.tasks, job.rows), MAX_COUNT, complaint)
        for group in (jobs[first : first + WARP] for first in range(0, len(jobs), WARP)):
            *starts, blocks = accumulate([0, *(ceil_div(job.tasks, copy.THREADS) for job in group)])
            placed = [job._replace(first_block=start) for job, start in zip(group, starts)]
            self.commands.append(self.prepare(Recipe(copy.copy), (blocks, 1, 1), *placed)._replace(step=len(group)))

    def multiply(
        self,
        kind: str,
        out: Region,
        a: Region,
        b: Region,
        adds: bool,
        how: Compensation = EXACT,
        rows: Selection = ALL,
        depth: Selection = ALL,
    ) -> None:
        """List a product. ``out`` is (D, parts, rows of b, rows of a), and the last axis of ``b`` is the depth."""
        directions, parts, b_rows, a_rows = out.shape
        chunks = b.shape[-1] * b.type.itemsize // CHUNK
        job = product.ProductJob(out, a, b, a_rows, b_rows, chunks, parts, adds, how, rows, depth)
        small, large = [(ceil_div(b_rows, side), ceil_div(a_rows, side), directions * parts) for side in product.SIDES]
        is_large = math.prod(large) >= self.processors  # each processor still gets a block
        for side, (x, y, z), is_chosen in zip(product.SIDES, (small, large), (1 - is_large, is_large)):
            if self.varies or is_chosen:
                self.launch(Recipe(product.product, (kind, side)), (x * is_chosen, y * is_chosen, z), job)

    def singles(self) -> list[Command]:
        """Each command once, without the replays."""
        repeated = [item.commands if isinstance(item, Repeat) else [item] for item in self.commands]
        return [command for commands in repeated for command in commands if isinstance(command, Command)]

    @property
    def constants(self) -> Array:
        return np.frombuffer(self._constants, np.uint8)

    @property
    def record_bytes(self) -> int:
        return len(self.slots) * SLOT

    def records(self, addresses: Mapping[str, int]) -> Array:
        """The jobs, for buffers at these addresses."""
        slots = np.array(self.slots)
        for slot, name in self.relocations:
            slots[slot] += addresses[name] if name else 0
        return slots

    def on_device(self, device: Device, address: int) -> Iterator[KernelLaunch]:
        """The launches for a fixed T and N, and records at ``address``."""
        return on_device(self.singles(), device, address)


def on_device(commands: Iterable[Command], device: Device, address: int) -> Iterator[KernelLaunch]:
    """The commands' launches, for records at ``address``. Kernels that the device lacks are compiled now."""
    kernels: dict[int, tuple[int, int]] = {}
    for recipe, grid, job, _, step in commands:
        function, threads = kernels[job] = kernels.get(job) or compiler.loaded(device, recipe)
        yield KernelLaunch(function, grid, threads, address + job, step)


def _bytes(buffer: str, offset: int) -> Region:
    return Region(buffer, offset, DataType.u8, (), ())
