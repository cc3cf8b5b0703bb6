"""The launches that run a Program's phases, for one layer and one segment of the steps."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from rnnl.cells.compiler.program import Instruction, Phase, Product, Ref, Stage
from rnnl.cells.operations import Op
from rnnl.descriptors.enums import DataType
from rnnl.engines.contract import precision
from rnnl.engines.contract.formulas import is_same, least
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.strips import Section, seen_through
from rnnl.engines.cuda.kernels import persistent, rows, step
from rnnl.engines.cuda.kernels.fragments import COLUMNS, UNITS
from rnnl.engines.cuda.kernels.persistent import ResidentProduct, ResidentStage, ResidentState, ResidentStep, StateJob
from rnnl.engines.cuda.kernels.product import EXACT, ROWS_A_BLOCK, Compensation, QuantizeJob, quantize_rows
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
from rnnl.engines.cuda.plan.frame import WAYS, GpuFrame
from rnnl.engines.cuda.plan.launches import Command, Launches, Steps
from rnnl.engines.cuda.plan.packing import Packed
from rnnl.engines.cuda.plan.residence import Residence, residence_of
from rnnl.engines.cuda.plan.validity import ValidityTables


def _fused(phase: Phase) -> list[Stage]:
    """A phase's stages. If only one has products, those of its width are fused with it, to save a launch a step."""
    multiplying = [stage for stage in phase.stages if stage.products]
    if len(multiplying) != 1:
        return list(phase.stages)
    alike = [stage for stage in phase.stages if stage.units == multiplying[0].units]
    return [functools.reduce(_fusion_of, alike), *(stage for stage in phase.stages if stage not in alike)]


def _fusion_of(first: Stage, second: Stage) -> Stage:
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
    """The type, or tf32, in which a product with weights of this type multiplies."""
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
    """Lists the launches that run the Program of a frame."""

    def __init__(
        self,
        operation: Operation,
        frame: GpuFrame,
        weights: Mapping[Section, Packed],
        tables: ValidityTables,
        launches: Launches,
        scratch: Space,
        backward: bool,
    ) -> None:
        self._operation = operation
        self._frame = frame
        self._tables = tables
        self._launches = launches
        self._program = frame.program
        self._backward = backward
        self._weights = {product: weights[Section(product.weights, backward)] for product in frame.program.products()}
        self._layer = 0
        self._steps = Steps(0, 0)
        steps, batch, _, directions = frame.segment
        stepped = frame.program.products(frame.program.step)
        self._quantized = {}
        for product, packed in self._weights.items():
            if operation.scheme == "dynamic" and packed.tiles.type == "s8":
                shape = (directions, batch * (1 if product in stepped else steps))
                integers = scratch.take(DataType.s8, *shape, packed.tiles.shape[-1])
                self._quantized[product] = integers, scratch.take(DataType.f32, *shape)

    def run(self, layer: int, steps: Steps, persists: bool = False) -> None:
        if not is_same(steps.length * self._frame.segment.batch, 0):
            self._layer = layer
            self._steps = steps
            self._hoisted(self._program.before)
            if persists:
                self._persistent()
            else:
                self._stepped()
            self._hoisted(self._program.after)

    def _hoisted(self, phases: Sequence[Phase]) -> None:
        """List the launches of phases that take all the steps at once."""
        count = self._steps.length
        waiting = list[Stage]()

        def flush() -> None:
            adds_up = any(port.kind == "total" for stage in waiting if stage.kernel for port in stage.kernel.ports)
            self._launches.add(self._by_rows(waiting, count, least(count, WAYS) if adds_up else count))
            waiting.clear()

        for phase in phases:
            for product in self._program.products((phase,)):
                if self._layer < self._operation.lowest_layer(product):
                    continue
                flush()
                early: list[Command] = []
                whole = self._frame.operand(product, self._layer)[:, :count].merged(1)[:, None]
                operand, how = self._as_multiplied(product, whole, early)
                self._launches.add(early)
                result = self._frame.view(Ref(product.result), self._layer)[:, :count].merged(3).merged(1)[:, None]
                live = self._tables.selection(self._steps)
                kind, tiles = self._kind(product), self._tiles(product)
                self._launches.multiply(kind, result, tiles, operand[:, 0], product.adds, how, live)
            waiting += [stage for stage in phase.stages if stage.kernel]
        flush()

    def _stepped(self) -> None:
        """List the steps' launches. Stages without a product wait for the next that has one, and share a launch."""
        count, stride = self._steps.length, -1 if self._backward else 1
        commands = list[Command]()
        waiting = list[Stage]()
        for phase in self._program.step:
            stages = _fused(phase)
            if multiplying := [stage for stage in stages if stage.products]:
                commands += [*self._by_rows(waiting, looped=True), *self._with_products(multiplying)]
                waiting = []
            waiting += [stage for stage in stages if not stage.products]
        if not commands:
            self._launches.add(self._by_rows(waiting, count, stride=stride), count - 1 if self._backward else 0)
            return
        self._launches.loop([*commands, *self._by_rows(waiting, looped=True)], count, stride)
        if self._backward:
            self._launches.add(self._with_products(self._operation.closing_stages()), -1)

    def _by_rows(
        self, stages: Sequence[Stage], count: int = 1, ways: int = 1, stride: int = 1, looped: bool = False
    ) -> list[Command]:
        """The command, if any, that takes each row through these stages' kernels for ``count`` steps."""
        forms: dict[StageForm, int] = {}
        records: list[object] = [self._tables.timeline(self._steps), rows.RowsJob(count, stride, ways, len(stages))]
        for stage in stages:
            form, job = self._stage(stage._replace(products=()), [])
            records += [forms.setdefault(form, len(forms)), *job.records()]
        _, batch, _, directions = self._frame.segment
        grid = (self._launches.blocks(batch, directions) if looped else ways * batch, directions, 1)
        return [self._launches.prepare(Recipe(rows.by_rows, (tuple(forms),)), grid, *records)] if stages else []

    def _with_products(self, stages: Sequence[Stage]) -> list[Command]:
        """The commands for one step of stages that have products. Stages of one form share a command."""
        commands = list[Command]()
        _, batch, _, directions = self._frame.segment
        alike: dict[tuple[StageForm, int], list[StageJob]] = defaultdict(list)
        for stage in stages:
            form, job = self._stage(stage, commands)
            alike[form, ceil_div(stage.units, UNITS)].append(job)
        for (form, blocks), jobs in alike.items():
            tiles = 1 if not self._launches.varies and batch <= COLUMNS else step.TILES
            planes = directions * len(jobs)
            grid = (self._launches.blocks(ceil_div(batch, tiles * COLUMNS), blocks * planes), blocks, planes)
            records = [self._tables.timeline(self._steps), *(record for job in jobs for record in job.records())]
            commands.append(self._launches.prepare(Recipe(step.step, (form, tiles)), grid, *records))
        return commands

    def _persistent(self) -> None:
        """List the one launch that runs all the steps."""
        program = self._program
        frame = self._frame
        records = list[object]()
        stages = program.stages(program.step)
        fit = residence(self._operation, self._backward)
        assert isinstance(fit, Residence)
        used = {ref.buffer for stage in stages for ref in stage.refs}
        for product in program.products(program.step):
            used |= {product.operand.buffer, product.result}
        states = []
        for buffer in (carry.buffer for carry in program.states if carry.buffer in used):
            start = Ref(buffer, previous=program.buffers[buffer].kind == "history")
            values = frame.view(start, self._layer)
            records.append(StateJob(values, program.buffers[buffer].width))
            states.append(ResidentState(start, values.type))

        def resident(stage: Stage) -> ResidentStage:
            form, job = self._stage(stage, [])
            records.extend(job.records())
            products = []
            for product, own in zip(stage.products, job.products):
                stored = program.buffers[product.result].kind not in ("fresh", "rows")
                runs = product.weights.shape[0]
                products.append(ResidentProduct(product.operand, runs, own.chunks, product.result, stored))
            return ResidentStage(form, stage.refs, tuple(products))

        phases: list[tuple[ResidentStage, ...]] = []
        for phase in program.step:
            if phase.by_rows:  # each stage may read any unit of the one before, so each needs its barrier
                phases += [(resident(stage),) for stage in phase.stages]
            else:
                phases.append(tuple(map(resident, phase.stages)))
        kind = operand_kind(self._operation, self._operation.data_type, self._backward)
        form = ResidentStep(tuple(phases), tuple(states), fit.shared, kind, fit.width, self._backward)
        grid = (ceil_div(frame.segment.batch, persistent.rows_a_block(kind)), 1, frame.segment.directions)
        self._launches.launch(
            Recipe(persistent.persistent, (form,)), grid, self._tables.timeline(self._steps), *records
        )

    def _stage(self, stage: Stage, early: list[Command]) -> tuple[StageForm, StageJob]:
        """What is compiled in of a stage, and its job. Launches that its products need first go to ``early``."""
        frame = self._frame
        buffers = self._program.buffers
        kernel = stage.kernel or NO_KERNEL
        ports = [frame.view(ref, self._layer, self._steps.start) for ref in stage.refs]
        fresh = {ref.buffer: port for port, ref in enumerate(stage.refs) if buffers[ref.buffer].kind == "fresh"}
        forms = []
        products = []
        for product in stage.products:
            planes = product.weights.shape[2]
            tiles = self._tiles(product)
            port = fresh.get(product.result)
            operand, how = self._as_multiplied(product, frame.operand(product, self._layer), early)
            chunks = tiles.shape[-1] * tiles.type.itemsize // CHUNK
            result = frame.view(Ref(product.result), self._layer)
            first = 0 if port is None else stage.refs[port].plane
            forms.append(ProductForm(self._kind(product), planes, port, product.adds, product.late, first))
            products.append(Multiplication(tiles, operand, result, chunks, tiles.shape[1] // planes, how))
        shifted = sorted(
            (instruction.position, stage.refs[instruction.port].buffer)
            for instruction in kernel.code
            if instruction.op is Op.shift
        )
        shifts = [Shift(stage.shifts[position], buffers[buffer].width) for position, buffer in shifted]
        form = StageForm(kernel, tuple(port.type for port in ports), tuple(forms))
        return form, StageJob(stage.units, products, ports, [single(number) for number in stage.numbers], shifts)

    def _tiles(self, product: Product) -> Region:
        return self._weights[product].tiles[self._layer]

    def _kind(self, product: Product) -> str:
        return operand_kind(self._operation, self._weights[product].tiles.type, self._backward)

    def _as_multiplied(self, product: Product, operand: Region, early: list[Command]) -> tuple[Region, Compensation]:
        """The (D, T, rows, depth) operand as a product takes it, and how its integer sums become real numbers."""
        attr = self._operation.attr
        name = product.weights.tensor
        launches = self._launches
        packed = self._weights[product]
        if packed.tiles.type != "s8":
            return operand, EXACT
        dims = self._operation.desc.tensors[name].dims
        totals = packed.totals[self._layer]
        units = np.broadcast_to(1 / precision.matrix_scales(attr, name, dims).array, dims)
        own = seen_through(units, product.weights[0, 0])[self._layer]
        weight_units = launches.constant(np.pad(own, [(0, 0), (0, 0), (0, totals.shape[-1] - own.shape[-1])]))
        scale, shift = precision.data_qparams(attr)
        directions, _, count, _ = operand.shape
        if product in self._quantized:
            integers, row_units = self._quantized[product]
            job = QuantizeJob(integers, row_units, operand, count, product.weights.shape[1])
            grid = (launches.blocks(ceil_div(count, ROWS_A_BLOCK), directions), directions, 1)
            early.append(launches.prepare(Recipe(quantize_rows), grid, job))
            operand = integers[:, None, :count]
        else:
            row_units = launches.uniform(1 / scale, DataType.f32, directions, count)
        return operand, Compensation(weight_units.merged(1), totals.merged(1), row_units, float(shift))
