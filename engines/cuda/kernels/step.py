"""The kernel for a stage of one step that has products: 16 units of 8 rows, with the depth split over four warps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnl.engines.codegen.values import F32, Value
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, PlaneSums, Words, positions, prepared
from rnnl.engines.cuda.kernels.product import real_sum
from rnnl.engines.cuda.kernels.records import Reader
from rnnl.engines.cuda.kernels.stage import Moment, ProductForm, StageForm, StageJob, Timeline, Unit
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction
from rnnl.engines.cuda.regions import CHUNK, TILE

THREADS = UNITS * COLUMNS
_WARPS = THREADS // WARP
_PLANES = 4  # at a time, which bounds the registers and the shared memory
_EARLY_LOADS = 16
_PITCH = UNITS + 4  # which keeps the columns of a warp's stores in different banks
_PLANE_BYTES = COLUMNS * _PITCH * 4


def step(k: GpuFunction, form: StageForm) -> int:
    """Stages of one form share a launch, along the grid's last axis."""
    reader = Reader(k, k.job)
    timeline, (rows, units, plane) = reader.take(Timeline), k.block()
    job = StageJob.read(Reader(k, reader.address + plane // timeline.directions * form.job_size()), form)
    row, unit = rows * COLUMNS + k.thread // UNITS, units * UNITS + k.thread % UNITS
    exists = (row < timeline.batch) & (unit < job.units)  # the last row and the last unit stand in for the rest
    moment = Moment(plane % timeline.directions, k.step, row.at_most(timeline.batch - 1))
    unit = unit.at_most(job.units - 1)

    ports = form.kernel.ports
    steady = {port for port, traits in enumerate(ports) if traits.kind not in ("fresh", "rows")} - form.written()
    own = Unit(k, form, job, moment, unit, steady)
    early = [it for it in form.kernel.code if it.op == "load" and it.attr[0] in steady][:_EARLY_LOADS]
    known = {it.attr: own.read(it) for it in early}  # in flight during the products

    sums = _BlockSums(k, timeline, moment, unrolls=sum(it.planes for it in form.products) <= 2 * _PLANES)
    for product, given in zip(form.products, job.products):
        for number, raw in sums.of(product, given, _planes_used(form, product)).items():
            value = real_sum(k, raw, given.how, moment.direction, moment.row, given.padded_units * number + unit)
            if product.port is not None:
                known[product.port, number - product.first] = value
                continue
            ran = moment._replace(step=(k.step + 1).at_most(timeline.steps - 1))
            with k.when(exists & (k.step < ran.step) & ran.is_valid(k, timeline) if product.late else exists):
                address = given.result[(*moment, number)] + unit * 4
                k.store(address, value + k.load(address, F32) if product.adds else value)
    if form.kernel.code:
        with k.when(exists):
            valid = moment.is_valid(k, timeline)
            for instruction, value in own.results(lambda it: known.get(it.attr) if it.op == "load" else None):
                own.write(instruction, value, valid)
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
    return sorted(
        {product.first + it.attr[1] for it in form.kernel.code if it.op == "load" and it.attr[0] == product.port}
    )


class _BlockSums:
    def __init__(self, k: GpuFunction, timeline: Any, moment: Moment, unrolls: bool) -> None:
        self._k, self._timeline, self._moment, self._unrolls = k, timeline, moment, unrolls
        self._shared: Callable[[Value], Value] | None = None

    def of(self, product: ProductForm, given: Any, planes: Sequence[int]) -> dict[int, Value]:
        """Each plane's sum at the thread's row and unit."""
        groups = [planes[first : first + _PLANES] for first in range(0, len(planes), _PLANES)]
        return dict(zip(planes, [it for group in groups for it in self._added(self._partial(product, given, group))]))

    def _partial(self, product: ProductForm, given: Any, planes: Sequence[int]) -> PlaneSums:
        """A warp's share of the depth."""
        k, kind, direction = self._k, product.kind, self._moment.direction
        first_row, units, _ = k.block()
        rows = [given.weights.row(direction, given.padded_units * plane + units * UNITS) for plane in planes]
        chunks = (k.step + 1 < self._timeline.steps).select(given.chunks, 0) if product.late else given.chunks
        operand = given.operand[direction, k.step + int(product.late)] + (k.lane & 3) * QUARTER
        sums = PlaneSums(k, kind, len(planes))

        def add(chunk: Value) -> None:
            def column(number: Value) -> Words:
                row = (first_row * COLUMNS + number).at_most(self._timeline.batch - 1)
                return k.load_words(operand + row * given.operand.strides[2] + chunk * CHUNK, constant=True)

            sums.add([weight_words(k, kind, given.weights, row, chunk, True) for row in rows], column)

        # Several chunks at a time, as far as the registers allow, so that their loads overlap.
        together = (2 if kind == "f32" else 8 if len(planes) > 1 else 4) // len(planes) * self._unrolls
        whole: Value | int = 0
        if together > 1:
            whole = chunks - chunks % (_WARPS * together)
            with k.loop(k.warp, chunks.like(whole), _WARPS * together) as chunk:
                for turn in range(together):
                    add(chunk + _WARPS * turn)
        with k.loop(k.warp + whole, chunks, _WARPS) as chunk:
            add(chunk)
        return sums

    def _added(self, sums: PlaneSums) -> list[Value]:
        k, results = self._k, sums.results()
        if self._shared:
            k.barrier()  # the sums before these have been read
        shared = self._shared = self._shared or k.shared(_WARPS * _PLANES * _PLANE_BYTES)
        for (unit, column), values in zip(positions(k), results):
            for plane, value in enumerate(values):
                k.store(shared((k.warp * _PLANES + plane) * _PLANE_BYTES + (column * _PITCH + unit) * 4), value)
        k.barrier()
        own, totals = (k.thread // UNITS * _PITCH + k.thread % UNITS) * 4, []
        for plane, value in enumerate(results[0]):
            parts = [
                k.load(shared(own + (warp * _PLANES + plane) * _PLANE_BYTES), value.type) for warp in range(_WARPS)
            ]
            totals.append(sum(parts[1:], parts[0]))
        return totals
