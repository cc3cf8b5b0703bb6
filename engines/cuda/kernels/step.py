"""The kernel for a stage of one step with products: 16 units of up to 32 rows, the depth split over four warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from rnnl.cells.compiler.program import Instruction
from rnnl.cells.operations import Op
from rnnl.engines.codegen.values import F32, I32, Value, Variable
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, PlaneSums, Words, positions, prepared, zeros
from rnnl.engines.cuda.kernels.product import real_sum
from rnnl.engines.cuda.kernels.records import Reader
from rnnl.engines.cuda.kernels.regions import CHUNK, TILE
from rnnl.engines.cuda.kernels.stage import Moment, ProductForm, StageForm, StageJob, Timeline, Unit, live_rows
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction

THREADS = UNITS * COLUMNS
TILES = 4  # of eight rows, which share each load of weights
_WARPS = THREADS // WARP
_PLANES = 4  # at a time, which bounds the registers and the shared memory
_EARLY_LOADS = 16
_PITCH = UNITS + 4  # which keeps the columns of a warp's stores in different banks
_PLANE_BYTES = COLUMNS * _PITCH * 4


def step(k: GpuFunction, form: StageForm, tiles: int) -> int:
    """The kernel. Stages of one form share a launch, along the grid's last axis."""
    reader = Reader(k, k.job)
    timeline = reader.take(Timeline)
    _, units, plane = k.block()
    job = StageJob.read(Reader(k, reader.address + plane // timeline.directions * form.job_size()), form)
    direction, wanted_unit = plane % timeline.directions, units * UNITS + k.thread % UNITS
    unit = wanted_unit.at_most(job.units - 1)  # the last unit and the last row stand in for the rest
    ports = form.kernel.ports
    shared = k.shared(_WARPS * _PLANES * _PLANE_BYTES)
    steady = {port for port, traits in enumerate(ports) if traits.kind not in ("fresh", "rows")} - form.written()
    unrolls = sum(product.planes for product in form.products) <= 2 * _PLANES

    with k.blocks((timeline.batch - 1) // (tiles * COLUMNS) + 1) as block:
        first_row = block * (tiles * COLUMNS)
        known = {}
        if tiles == 1:  # these loads are in flight during the products
            moment = Moment(direction, k.step, (first_row + k.thread // UNITS).at_most(timeline.batch - 1))
            early = [load for load in _loads(form) if load.port in steady][:_EARLY_LOADS]
            known = {load.attr: Unit(k, form, job, moment, unit, steady).read(load) for load in early}
        sums = [
            _BlockSums(k, timeline, product, given, Moment(direction, k.step + int(product.late), first_row), tiles).of(
                _planes_used(form, product), shared, unrolls
            )
            for product, given in zip(form.products, job.products)
        ]
        rows = (timeline.batch - first_row).at_most(tiles * COLUMNS)
        with k.loop(k.thread // UNITS, (wanted_unit < job.units).select(rows, 0), COLUMNS) as row:
            moment = Moment(direction, k.step, first_row + row)
            for product, given, planes in zip(form.products, job.products, sums):
                for number, by_tile in planes.items():
                    raw = _picked(row // COLUMNS, by_tile)
                    value = real_sum(k, raw, given.how, direction, moment.row, given.padded_units * number + unit)
                    if product.port is not None:
                        known[product.port, number - product.first] = value
                        continue
                    ran = moment._replace(step=(k.step + int(product.late)).at_most(timeline.steps - 1))
                    with k.when((k.step + int(product.late)).equals(ran.step) & ran.is_valid(k, timeline)):
                        address = given.result[(*moment, number)] + unit * 4
                        k.store(address, value + k.load(address, F32) if product.adds else value)
            if form.kernel.code:
                own = Unit(k, form, job, moment, unit, steady)
                with own.when(moment.is_valid(k, timeline)):
                    for instruction, value in own.results(
                        lambda instruction: known.get(instruction.attr) if instruction.op is Op.load else None
                    ):
                        own.write(instruction, value)
    return THREADS


def weight_words(
    k: GpuFunction, kind: str, weights: Any, row: Value, chunk: Value | int, constant: bool
) -> list[Words]:
    """A lane's part of a chunk of the 16 rows from the address ``row`` on."""
    start = row + k.lane * QUARTER + chunk * TILE
    return [prepared(kind, k.load_words(address, constant)) for address in (start, start + weights.by_tile)]


def _planes_used(form: StageForm, product: ProductForm) -> Sequence[int]:
    if product.port is None:
        return range(product.planes)
    return sorted({product.first + load.plane for load in _loads(form) if load.port == product.port})


def _loads(form: StageForm) -> list[Instruction]:
    return [instruction for instruction in form.kernel.code if instruction.op is Op.load]


def _cut(planes: Sequence[int], size: int) -> list[Sequence[int]]:
    return [planes[first : first + size] for first in range(0, len(planes), size)]


def _picked(index: Value, values: Sequence[Value]) -> Value:
    """``values[index]``, by selects, as registers cannot be indexed."""
    picked = values[0]
    for position, value in enumerate(values[1:], 1):
        picked = index.equals(position).select(value, picked)
    return picked


class _BlockSums:
    """One product, for the rows from ``start`` on. Tiles without a valid row are left out."""

    def __init__(
        self, k: GpuFunction, timeline: Any, product: ProductForm, given: Any, start: Moment, tiles: int
    ) -> None:
        self._k = k
        self._kind = product.kind
        self._given = given
        self._start = start
        self._tiles = tiles
        self._rows = live_rows(k, timeline, start.direction, start.step) - start.row

    def of(self, planes: Sequence[int], shared: Callable[[Value], Value], unrolls: bool) -> dict[int, list[Value]]:
        """Each plane's sum at the thread's unit, and its row in each tile."""
        k = self._k
        most = 1 if self._kind == "f32" and self._tiles > 1 else _PLANES
        totals = {plane: zeros(k, self._kind, self._tiles) for plane in planes}
        whole = len(planes) - len(planes) % most
        # Groups of one size take turns in a loop. Written out, many planes would take a minute to compile.
        for groups in filter(None, (_cut(planes[:whole], most), _cut(planes[whole:], most))):
            with k.loop(0, k.constant(I32, len(groups))) if groups[1:] else nullcontext(k.constant(I32, 0)) as turn:
                chosen = [_picked(turn, [turn.like(plane) for plane in alike]) for alike in zip(*groups)]
                for tile, sums in enumerate(self._partial(chosen, unrolls)):
                    added = zeros(k, self._kind, len(chosen))
                    with k.when(self._rows > tile * COLUMNS):
                        self._add_up(sums, shared, added)
                    for number, group in enumerate(groups):
                        for plane, total in zip(group, added):
                            kept = totals[plane][tile]
                            kept.value = turn.equals(number).select(total.value, kept.value)
        return {plane: [total.value for total in by_tile] for plane, by_tile in totals.items()}

    def _partial(self, planes: Sequence[Value], unrolls: bool) -> list[PlaneSums]:
        """A warp's share of the depth."""
        k = self._k
        kind = self._kind
        given = self._given
        direction, step, first_row = self._start
        rows = [given.weights.row(direction, given.padded_units * plane + k.block()[1] * UNITS) for plane in planes]
        chunks = (self._rows > 0).select(given.chunks, 0)
        operand = given.operand[direction, step, first_row] + (k.lane & 3) * QUARTER
        row_chunks = (given.operand.strides[2] // CHUNK).cast("trunc", I32)  # narrow, as 32 addresses would spill
        tiles = [PlaneSums(k, kind, len(planes)) for _ in range(self._tiles)]

        def add(chunks: Sequence[Value]) -> None:
            def column(tile: int, chunk: Value, number: Value) -> Words:
                row = (number + tile * COLUMNS).at_most(self._rows - 1)
                return k.load_words(operand + (row * row_chunks + chunk) * CHUNK, constant=True)

            weights = [[weight_words(k, kind, given.weights, row, chunk, True) for row in rows] for chunk in chunks]
            for tile, sums in enumerate(tiles):
                with k.when(self._rows > tile * COLUMNS) if tile else nullcontext():
                    for chunk, words in zip(chunks, weights):
                        sums.add(words, partial(column, tile, chunk))

        # Several chunks at a time, as far as the registers allow, so that their loads overlap.
        together = (2 // self._tiles if kind == "f32" else 8 if len(planes) > 1 else 4) // len(planes) * unrolls
        whole: Value | int = 0
        if together > 1:
            whole = chunks - chunks % (_WARPS * together)
            with k.loop(k.warp, chunks.like(whole), _WARPS * together) as chunk:
                add([chunk + _WARPS * turn for turn in range(together)])
        with k.loop(k.warp + whole, chunks, _WARPS) as chunk:
            add([chunk])
        return tiles

    def _add_up(self, sums: PlaneSums, shared: Callable[[Value], Value], totals: Sequence[Variable]) -> None:
        k = self._k
        for (unit, column), values in zip(positions(k), sums.results()):
            for plane, value in enumerate(values):
                k.store(shared((k.warp * _PLANES + plane) * _PLANE_BYTES + (column * _PITCH + unit) * 4), value)
        k.barrier()
        own = (k.thread // UNITS * _PITCH + k.thread % UNITS) * 4
        for plane, total in enumerate(totals):
            places = [own + (warp * _PLANES + plane) * _PLANE_BYTES for warp in range(_WARPS)]
            first, *others = (k.load(shared(place), total.value.type) for place in places)
            total.value = sum(others, first)
        k.barrier()  # before the next sums take their place
