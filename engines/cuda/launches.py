"""The launches of one call, their jobs, and the places in those where the call's addresses go."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rnnl.cells.errors import Unimplemented
from rnnl.descriptors.enums import DataType
from rnnl.engines.cuda import compiler
from rnnl.engines.cuda.compiler import Recipe
from rnnl.engines.cuda.kernels import copy, product, records
from rnnl.engines.cuda.kernels.copy import AS_IS, CopyJob
from rnnl.engines.cuda.kernels.product import EXACT, Compensation
from rnnl.engines.cuda.kernels.records import RANK, SLOT, Wide
from rnnl.engines.cuda.kernels.trace import WARP
from rnnl.engines.cuda.regions import ABSENT, CHUNK, Region, Space, ceil_div
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.engines.runtime.driver import Device, Launch

CONSTANTS = "constants"
MAX_COUNT = 2**31 - 2**24  # kernels count in 32 bits, and may step past the end
MAX_GRID = (MAX_COUNT, 65535, 65535)

_BANDED_ELEMENTS = 1 << 18  # from here on a thread copies eight rows, which uses whole sectors in a transposition


class Command(NamedTuple):
    recipe: Recipe
    grid: tuple[int, int, int]
    job: int  # an offset among the records
    step: int = 0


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
    """``dst`` gets ``src``, cut or filled up along the last two axes. With ``summed``, the first of src is added up."""
    terms, by_term = (src.shape[0], src.strides[0]) if src and summed else (1, 0)
    source = src[0] if src and summed else src
    dst, source, levels = (tensor[(None,) * (RANK - len(tensor.shape))] for tensor in (dst, source or ABSENT, levels))
    first, second, third, rows, columns = dst.shape
    band = 8 if math.prod(dst.shape) >= _BANDED_ELEMENTS else 1
    bands = ceil_div(rows, band)
    tasks = first * second * third * bands * columns
    if max(tasks, rows) > MAX_COUNT:
        raise Unimplemented(f"a tensor of shape {dst.shape} is too large for the GPU kernels")
    src_rows, src_columns = map(min, zip(source.shape[-2:], (rows, columns))) if src else (0, 0)
    extents = (tasks, second, third, bands, band, rows, columns, src_rows, src_columns)
    kind, scale, shift = conversion
    return CopyJob(dst, source, Wide(by_term), levels, *extents, terms, least, adds, kind, fill, scale, shift)


class Launches:
    def __init__(self, processors: int) -> None:
        self.processors = processors
        self.commands: list[Command] = []
        self._space, self._constants = Space(CONSTANTS), bytearray()
        self._slots: list[int] = []
        self._links: list[tuple[int, str]] = []
        self._arrays: tuple[Array, Array, list[str], Array] | None = None

    def constant(self, values: ArrayLike, data_type: DataType = DataType.f32) -> Region:
        array = np.asarray(values).astype(dtype_of(data_type))
        tensor = self._space.take(data_type, *array.shape)
        self._constants += array.tobytes().ljust(self._space.size - tensor.offset, b"\0")
        return tensor

    def uniform(self, value: float, data_type: DataType, *shape: int) -> Region:
        """One value everywhere."""
        return Region(CONSTANTS, self.constant(value, data_type).offset, data_type, shape, (0,) * len(shape))

    def prepare(self, recipe: Recipe, grid: tuple[int, int, int], *jobs: object) -> Command:
        if any(count > most for count, most in zip(grid, MAX_GRID)):
            raise Unimplemented(f"the problem needs a grid of {grid} blocks, and a GPU takes at most {MAX_GRID}")
        command = Command(recipe, grid, len(self._slots) * SLOT)
        for job in jobs:
            records.write(job, type(job), self._slots, self._links)
        return command

    def launch(self, recipe: Recipe, grid: tuple[int, int, int], *jobs: object) -> None:
        self.repeat([self.prepare(recipe, grid, *jobs)], range(1))

    def repeat(self, commands: Sequence[Command], steps: range) -> None:
        self.commands += [Command(*it[:3], step) for step in steps for it in commands if all(it.grid)]

    def copy(self, *jobs: CopyJob) -> None:
        """All at once, so none may read or write what another writes."""
        jobs = tuple(job for job in jobs if job.tasks)
        for group in (jobs[first : first + WARP] for first in range(0, len(jobs), WARP)):
            *starts, blocks = accumulate([0, *(ceil_div(job.tasks, copy.THREADS) for job in group)])
            placed = [job._replace(first_block=start) for job, start in zip(group, starts)]
            self.commands.append(self.prepare(Recipe(copy.copy), (blocks, 1, 1), *placed)._replace(step=len(group)))

    def multiply(
        self, kind: str, out: Region, a: Region, b: Region, adds: bool = False, how: Compensation = EXACT
    ) -> None:
        """``out`` is (D, parts, rows of b, rows of a), and the last axis of ``b`` is the depth."""
        directions, parts, b_rows, a_rows = out.shape
        for side in reversed(product.SIDES):  # the largest that gives each processor a block
            grid = (ceil_div(b_rows, side), ceil_div(a_rows, side), directions * parts)
            if math.prod(grid) >= self.processors:
                break
        chunks = b.shape[-1] * b.type.itemsize // CHUNK
        job = product.ProductJob(out, a, b, a_rows, b_rows, chunks, parts, adds, how)
        self.launch(Recipe(product.product, (kind, side)), grid, job)

    @property
    def constants(self) -> Array:
        return np.frombuffer(self._constants, np.uint8)

    @property
    def record_bytes(self) -> int:
        return len(self._slots) * SLOT

    def records(self, addresses: Mapping[str, int]) -> Array:
        """The jobs, for buffers at these addresses."""
        if not self._arrays:
            links = [link for link in self._links if link[1]]
            names, which = np.unique([name for _, name in links], return_inverse=True)
            self._arrays = np.array(self._slots), np.array([slot for slot, _ in links]), names.tolist(), which
        slots, linked, buffers, which = self._arrays
        slots = slots.copy()
        slots[linked] += np.array([addresses[name] for name in buffers])[which]
        return slots

    def on_device(self, device: Device, address: int) -> Iterator[Launch]:
        """For records at ``address``. This compiles the kernels that the device does not have yet."""
        kernels: dict[int, tuple[Any, int]] = {}
        for recipe, grid, job, step in self.commands:
            function, threads = kernels[job] = kernels.get(job) or compiler.loaded(device, recipe)
            yield Launch(function, grid, threads, address + job, step)
