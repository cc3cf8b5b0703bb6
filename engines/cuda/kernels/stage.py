"""A stage of a Program on the device: what its code depends on, its job, and one thread's unit of it.

The regions of buffers are (D, T, N, planes, units), with the steps in each direction's own order. Steps that are not
valid leave the states alone, give no gradient, and may leave anything in other buffers. Padding is never written.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rnnl.cells.compiler.program import Instruction, Kernel
from rnnl.cells.operations import Op, unhandled
from rnnl.descriptors.enums import DataType
from rnnl.engines.codegen.arithmetic import apply
from rnnl.engines.codegen.elementary import maximum
from rnnl.engines.codegen.values import F32, I8, I32, Value
from rnnl.engines.cuda.kernels.intrinsics import ScalarMath, load_number, store_number
from rnnl.engines.cuda.kernels.product import Compensation
from rnnl.engines.cuda.kernels.records import Reader, size_of
from rnnl.engines.cuda.kernels.regions import Region
from rnnl.engines.cuda.kernels.schedule import VALID
from rnnl.engines.cuda.kernels.trace import GpuFunction

NO_KERNEL = Kernel(False, (), ())
REDUCTIONS: dict[Op, tuple[Callable[[Value, Value], Value], float]] = {
    Op.sum: (operator.add, 0),
    Op.max: (maximum, -math.inf),
}


class ProductForm(NamedTuple):
    kind: str  # of the operand: f32, tf32, bf16, f16, u8 or s8
    planes: int
    port: int | None  # that takes the result straight from registers; otherwise it is stored
    adds: bool
    late: bool
    first: int = 0  # the plane that is the port's own


class StageForm(NamedTuple):
    """All that is compiled into a stage's kernel. The width is not."""

    kernel: Kernel
    types: tuple[DataType, ...]  # of the ports
    products: tuple[ProductForm, ...] = ()

    def uses(self, op: Op) -> int:
        return sum(instruction.op == op for instruction in self.kernel.code)

    def written(self) -> set[int]:
        return {instruction.port for instruction in self.kernel.code if instruction.op.writes_buffer}

    def fields(self) -> list[list[type]]:
        """The kinds of the records of its job, in the order of StageJob's fields."""
        counts = (len(self.products), len(self.types), self.uses(Op.number), self.uses(Op.shift))
        return [[kind] * count for kind, count in zip((Multiplication, Region, float, Shift), counts)]

    def job_size(self) -> int:
        return size_of(int, *(kind for kinds in self.fields() for kind in kinds))


class Multiplication(NamedTuple):
    weights: Region  # (D, G and units, depth), in tiles
    operand: Region  # (D, T, N, depth)
    result: Region
    chunks: int
    padded_units: int
    how: Compensation


class Shift(NamedTuple):
    distance: int
    width: int  # of what is shifted


class StageJob(NamedTuple):
    """The run-time part of a stage. On the device, the items of these lists are values and addressings."""

    units: Any
    products: list[Any]
    ports: list[Any]
    numbers: list[Any]
    shifts: list[Any]

    def records(self) -> list[Any]:
        return [self.units, *self.products, *self.ports, *self.numbers, *self.shifts]

    @staticmethod
    def read(reader: Reader, form: StageForm) -> StageJob:
        return StageJob(reader.take(int), *([reader.take(kind) for kind in kinds] for kinds in form.fields()))


class Timeline(NamedTuple):
    """The first job of every kernel that runs stages."""

    levels: Region  # (D, T, N)
    live: Region  # (D, T): no row from this one on is valid
    directions: int
    steps: int
    batch: int


def live_rows(k: GpuFunction, timeline: Any, direction: Value, step: Value) -> Value:
    """How many rows may be valid at a step; none past the last step."""
    count = k.load(timeline.live[direction, step.at_most(timeline.steps - 1)], I32, constant=True)
    inside: Value = step < timeline.steps
    return inside.select(count, 0)


class Moment(NamedTuple):
    """One step of one row."""

    direction: Value
    step: Value
    row: Value

    def is_valid(self, k: GpuFunction, timeline: Any) -> Value:
        return k.load(timeline.levels[self], I8, constant=True).equals(VALID)


class Unit:
    """A thread's way to the buffers. Nothing writes to the ``steady`` ports while the kernel runs."""

    def __init__(
        self, k: GpuFunction, form: StageForm, job: StageJob, moment: Moment, unit: Value, steady: Collection[int] = ()
    ) -> None:
        self._k = k
        self._form = form
        self._job = job
        self._moment = moment
        self._unit = unit
        self._steady = steady

    def results(self, given: Callable[[Instruction], Value | None]) -> Iterator[tuple[Instruction, Value]]:
        """Each instruction that writes, with its value. What is not ``given`` is read from memory."""
        values: dict[int, Value] = {}
        for position, instruction in enumerate(self._form.kernel.code):
            op, args, attr = instruction
            if op.reads_buffer:
                values[position] = given(instruction) or self.read(instruction)
            elif op is Op.literal:
                values[position] = self._k.constant(F32, single(instruction.literal))
            elif op is Op.number:
                values[position] = self._job.numbers[instruction.position]
            elif op.is_elementwise:
                values[position] = apply(ScalarMath(), op, attr, *(values[arg] for arg in args))
            elif not op.writes_buffer:
                unhandled(op, "the GPU's stage")
            elif self._form.kernel.ports[instruction.port].kind != "kept":  # that is the output's own buffer here
                yield instruction, values[args[0]].unfused()

    def read(self, instruction: Instruction, fetch: Callable[[Value], Value] | None = None) -> Value:
        """``fetch`` gives the value of any unit, if that is not in the port's own buffer."""
        port, plane, *position = instruction.access
        fetch = fetch or (lambda unit: self._load(port, self._address(port, plane, unit)))
        if instruction.op is not Op.shift:
            return fetch(self._unit.like(0) if instruction.op is Op.broadcast else self._unit)
        distance, width = self._job.shifts[position[0]]
        wanted: Value = self._unit + distance
        inside = wanted.clamp(0, width - 1)
        return inside.equals(wanted).select(fetch(inside), 0)

    @contextmanager
    def when(self, valid: Value, ops: Collection[Op] = (Op.store,)) -> Iterator[None]:
        """A context for the work of a valid step. Any other only passes the states on, and zeroes the gradients."""
        with self._k.either(valid) as (advancing, staying):
            with advancing:
                yield
            with staying:
                for instruction in (instruction for instruction in self._form.kernel.code if instruction.op in ops):
                    port, plane = instruction.access
                    if self._form.kernel.ports[port].gradient:
                        self.store(instruction, self._k.constant(F32, 0))
                    elif self._form.kernel.ports[port].kind == "history":
                        before = self._address(port, plane, self._unit, self._moment.step - 1)
                        self.store(instruction, self._load(port, before))

    def write(self, instruction: Instruction, value: Value, way: Value | int = 0) -> None:
        """A total has a sum for each row and ``way``, where other buffers have a value for each row and step."""
        port, plane = instruction.access
        if self._form.kernel.ports[port].kind == "total":
            address = self._address(port, plane, self._unit, way)
            self._k.store(address, value + self._k.load(address, F32))
        else:
            self.store(instruction, value)

    def store(self, instruction: Instruction, value: Value) -> None:
        port, plane = instruction.access
        store_number(self._address(port, plane, self._unit), self._form.types[port], value)

    def _address(self, port: int, plane: int, unit: Value | int, step: Value | int | None = None) -> Value:
        direction, own_step, row = self._moment
        start = self._job.ports[port][direction, own_step if step is None else step, row, plane]
        address: Value = start + unit * self._form.types[port].itemsize
        return address

    def _load(self, port: int, address: Value) -> Value:
        constant = port in self._steady or self._form.kernel.ports[port].kind == "vector"
        return load_number(address, self._form.types[port], constant)


def single(number: float) -> float:
    """The nearest f32, which may be infinite."""
    with np.errstate(over="ignore"):
        return float(np.float32(number))
