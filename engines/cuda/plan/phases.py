"""The launches that run a Program's phases, for one layer and one segment of the steps."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.cells.compiler.program import Instruction, Phase, Product, Ref, Stage
from rnnl.cells.operations import Op
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract import precision
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.strips import Section, seen_through
from rnnl.engines.cuda.kernels import persistent, product, rows, step
from rnnl.engines.cuda.kernels.fragments import COLUMNS, UNITS
from rnnl.engines.cuda.kernels.persistent import HeldProduct, HeldStage, HeldState, HeldStep, StateJob
from rnnl.engines.cuda.kernels.product import EXACT, Compensation
from rnnl.engines.cuda.kernels.regions import CHUNK, Region, Space, ceil_div
from rnnl.engines.cuda.kernels.stage import (
    NO_KERNEL,
    Multiplication,
    ProductForm,
    Shift,
    StageForm,
    StageJob,
    single,
)
from rnnl.engines.cuda.plan.compiler import Recipe
from rnnl.engines.cuda.plan.frame import WAYS, Frame
from rnnl.engines.cuda.plan.launches import Command, Launches
from rnnl.engines.cuda.plan.packing import Packed
from rnnl.engines.cuda.plan.residence import Residence, residence_of
from rnnl.engines.cuda.plan.validity import Validity


def _fused(phase: Phase) -> list[Stage]:
    """A phase's only stage with products takes in the others of its width, which saves a launch at every step."""
    multiplying = [stage for stage in phase.stages if stage.products]
    if len(multiplying) != 1:
        return list(phase.stages)
    alike = [stage for stage in phase.stages if stage.units == multiplying[0].units]
    return [functools.reduce(_joined, alike), *(stage for stage in phase.stages if stage not in alike)]


def _joined(first: Stage, second: Stage) -> Stage:
    one, other = first.kernel or NO_KERNEL, second.kernel or NO_KERNEL
    code = list(one.code)
    for instruction in other.code:
        op, args, attr = instruction
        if op.reads_buffer or op.writes_buffer:
            port, plane, *shifts = instruction.access
            attr = (port + len(one.ports), plane, *(position + len(first.shifts) for position in shifts))
        elif op is Op.number:
            attr = instruction.position + len(first.numbers)
        code.append(Instruction(op, tuple(arg + len(one.code) for arg in args), attr))
    kernel = one._replace(ports=one.ports + other.ports, code=tuple(code))
    lists = (first.refs + second.refs, first.numbers + second.numbers, first.shifts + second.shifts)
    return Stage(first.units, first.products + second.products, kernel, *lists)


def operand_kind(operation: Operation, weights: DataType, backward: bool) -> str:
    """How a product with weights of this type multiplies."""
    data_type = operation.data_type
    if operation.scheme == "dynamic":
        return weights.value
    # tf32 is as exact as f16 and has the range of bf16, so every mode but the strict one allows it.
    loose = operation.attr.fpmath_mode != "strict" if data_type == "f32" else data_type == "f16" and backward
    return "tf32" if loose else data_type.value


def residence(operation: Operation, backward: bool) -> Residence | str:
    kind = operand_kind(operation, operation.data_type, backward)
    return residence_of(operation.backward if backward else operation.forward, kind)


class Phases:
    """Runs the Program of a frame."""

    def __init__(
        self,
        operation: Operation,
        frame: Frame,
        weights: Mapping[Section, Packed],
        tables: Validity,
        launches: Launches,
        scratch: Space,
        backward: bool,
    ) -> None:
        self._operation, self._frame, self._tables, self._launches = operation, frame, tables, launches
        self._program, self._backward = frame.program, backward
        self._weights = {it: weights[Section(it.weights, backward)] for it in frame.program.products()}
        self._layer, self._steps = 0, range(0)
        steps, batch, _, directions = frame.segment
        stepped, self._quantized = frame.program.products(frame.program.step), {}
        for it, packed in self._weights.items():
            if operation.scheme == "dynamic" and packed.tiles.type == "s8":
                shape = (directions, batch * (1 if it in stepped else steps))
                integers = scratch.take(DataType.s8, *shape, packed.tiles.shape[-1])
                self._quantized[it] = integers, scratch.take(DataType.f32, *shape)

    def run(self, layer: int, steps: range, persists: bool = False) -> None:
        if steps and self._frame.segment.batch:
            self._layer, self._steps = layer, steps
            self._hoisted(self._program.before)
            if persists:
                self._persistent()
            else:
                self._stepped()
            self._hoisted(self._program.after)

    def _hoisted(self, phases: Sequence[Phase]) -> None:
        count, waiting = len(self._steps), list[Stage]()

        def flush() -> None:
            adds_up = any(port.kind == "total" for stage in waiting if stage.kernel for port in stage.kernel.ports)
            self._launches.repeat(self._by_rows(waiting, count, min(count, WAYS) if adds_up else count), range(1))
            waiting.clear()

        for phase in phases:
            for it in (it for stage in phase.stages for it in stage.products):
                flush()
                early: list[Command] = []
                whole = self._frame.operand(it, self._layer)[:, :count].merged(1)[:, None]
                operand, how = self._as_multiplied(it, whole, early)
                self._launches.repeat(early, range(1))
                result = self._frame.view(Ref(it.result), self._layer)[:, :count].merged(3).merged(1)[:, None]
                live = self._tables.selection(self._steps)
                self._launches.multiply(self._kind(it), result, self._tiles(it), operand[:, 0], it.adds, how, live)
            waiting += [stage for stage in phase.stages if stage.kernel]
        flush()

    def _stepped(self) -> None:
        """Stages without a product wait for the next that has one, and share a launch."""
        order = range(len(self._steps))[:: -1 if self._backward else 1]
        commands, waiting = list[Command](), list[Stage]()
        for phase in self._program.step:
            stages = _fused(phase)
            if multiplying := [stage for stage in stages if stage.products]:
                commands += [*self._by_rows(waiting, looped=True), *self._with_products(multiplying)]
                waiting = []
            waiting += [stage for stage in stages if not stage.products]
        if not commands:
            self._launches.repeat(self._by_rows(waiting, len(order), stride=order.step), order[:1])
            return
        self._launches.loop([*commands, *self._by_rows(waiting, looped=True)], order)
        late = [Stage(it.units, tuple(p for p in it.products if p.late), None) for it in self._program.stages()]
        self._launches.repeat(self._with_products([stage for stage in late if stage.products]), range(-1, 0))

    def _by_rows(
        self, stages: Sequence[Stage], count: int = 1, ways: int = 1, stride: int = 1, looped: bool = False
    ) -> list[Command]:
        forms: dict[StageForm, int] = {}
        records: list[Any] = [self._tables.timeline(self._steps), rows.RowsJob(count, stride, ways, len(stages))]
        for stage in stages:
            form, job = self._stage(stage._replace(products=()), [])
            records += [forms.setdefault(form, len(forms)), *job.records()]
        _, batch, _, directions = self._frame.segment
        grid = (self._launches.blocks(batch, directions) if looped else ways * batch, directions, 1)
        return [self._launches.prepare(Recipe(rows.by_rows, (tuple(forms),)), grid, *records)] if stages else []

    def _with_products(self, stages: Sequence[Stage]) -> list[Command]:
        commands, (_, batch, _, directions) = list[Command](), self._frame.segment
        alike: dict[tuple[StageForm, int], list[StageJob]] = defaultdict(list)
        for stage in stages:
            form, job = self._stage(stage, commands)
            alike[form, ceil_div(stage.units, UNITS)].append(job)
        for (form, blocks), jobs in alike.items():
            tiles = 1 if batch <= COLUMNS and not self._launches.varies else step.TILES
            planes = directions * len(jobs)
            grid = (self._launches.blocks(ceil_div(batch, tiles * COLUMNS), blocks * planes), blocks, planes)
            records = [self._tables.timeline(self._steps), *(record for job in jobs for record in job.records())]
            commands.append(self._launches.prepare(Recipe(step.step, (form, tiles)), grid, *records))
        return commands

    def _persistent(self) -> None:
        program, frame, records = self._program, self._frame, list[Any]()
        stages, fit = program.stages(program.step), residence(self._operation, self._backward)
        assert isinstance(fit, Residence)
        used = {ref.buffer for stage in stages for ref in (*stage.refs, *(it.operand for it in stage.products))}
        used |= {it.result for it in program.products(program.step)}
        states = []
        for buffer in (it.buffer for it in program.states if it.buffer in used):
            start = Ref(buffer, previous=program.buffers[buffer].kind == "history")
            records.append(StateJob(frame.view(start, self._layer), program.buffers[buffer].width))
            states.append(HeldState(start, records[-1].values.type))

        def held(stage: Stage) -> HeldStage:
            form, job = self._stage(stage, [])
            records.extend(job.records())
            products = []
            for it, own in zip(stage.products, job.products):
                stored = program.buffers[it.result].kind not in ("fresh", "rows")
                products.append(HeldProduct(it.operand, it.weights.shape[0], own.chunks, it.result, stored))
            return HeldStage(form, stage.refs, tuple(products))

        phases: list[tuple[HeldStage, ...]] = []
        for phase in program.step:  # by rows, each stage may read any unit of the one before
            phases += [(held(it),) for it in phase.stages] if phase.by_rows else [tuple(map(held, phase.stages))]
        kind = operand_kind(self._operation, self._operation.data_type, self._backward)
        form = HeldStep(tuple(phases), tuple(states), fit.shared, kind, fit.width, self._backward)
        grid = (ceil_div(frame.segment.batch, persistent.rows_a_block(kind)), 1, frame.segment.directions)
        self._launches.launch(
            Recipe(persistent.persistent, (form,)), grid, self._tables.timeline(self._steps), *records
        )

    def _stage(self, stage: Stage, early: list[Command]) -> tuple[StageForm, StageJob]:
        """Launches that its products need first are added to ``early``."""
        frame, buffers, kernel = self._frame, self._program.buffers, stage.kernel or NO_KERNEL
        ports = [frame.view(ref, self._layer, self._steps.start) for ref in stage.refs]
        fresh = {ref.buffer: port for port, ref in enumerate(stage.refs) if buffers[ref.buffer].kind == "fresh"}
        forms, products = [], []
        for it in stage.products:
            planes, tiles, port = it.weights.shape[2], self._tiles(it), fresh.get(it.result)
            operand, how = self._as_multiplied(it, frame.operand(it, self._layer), early)
            chunks, result = tiles.shape[-1] * tiles.type.itemsize // CHUNK, frame.view(Ref(it.result), self._layer)
            first = 0 if port is None else stage.refs[port].plane
            forms.append(ProductForm(self._kind(it), planes, port, it.adds, it.late, first))
            products.append(Multiplication(tiles, operand, result, chunks, tiles.shape[1] // planes, how))
        shifted = sorted((it.position, stage.refs[it.port].buffer) for it in kernel.code if it.op is Op.shift)
        shifts = [Shift(stage.shifts[position], buffers[buffer].width) for position, buffer in shifted]
        form = StageForm(kernel, tuple(port.type for port in ports), tuple(forms))
        return form, StageJob(stage.units, products, ports, [single(number) for number in stage.numbers], shifts)

    def _tiles(self, it: Product) -> Region:
        return self._weights[it].tiles[self._layer]

    def _kind(self, it: Product) -> str:
        return operand_kind(self._operation, self._weights[it].tiles.type, self._backward)

    def _as_multiplied(self, it: Product, operand: Region, early: list[Command]) -> tuple[Region, Compensation]:
        """(D, T, rows, depth) as the product takes it."""
        attr, name, launches, packed = self._operation.attr, it.weights.tensor, self._launches, self._weights[it]
        if packed.tiles.type != "s8":
            return operand, EXACT
        dims, totals = self._operation.desc.tensors[name].dims, packed.totals[self._layer]
        units = np.broadcast_to(1 / precision.matrix_scales(attr, name, dims).array, dims)
        own = seen_through(units, it.weights[0, 0])[self._layer]
        weight_units = launches.constant(np.pad(own, [(0, 0), (0, 0), (0, totals.shape[-1] - own.shape[-1])]))
        (scale, shift), (directions, _, count, _) = precision.data_qparams(attr), operand.shape
        if it in self._quantized:
            integers, row_units = self._quantized[it]
            job = product.QuantizeJob(integers, row_units, operand, count, it.weights.shape[1])
            grid = (launches.blocks(ceil_div(count, product.ROWS_A_BLOCK), directions), directions, 1)
            early.append(launches.prepare(Recipe(product.quantize_rows), grid, job))
            operand = integers[:, None, :count]
        else:
            row_units = launches.uniform(1 / scale, DataType.f32, directions, count)
        return operand, Compensation(weight_units.merged(1), totals.merged(1), row_units, float(shift))
