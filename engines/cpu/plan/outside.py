"""Finds the buffers that grids read and write in the caller's own tensors, so that nothing is copied for them.

A sequence then streams from memory while the steps compute. The state of a single step passes through the cache once.
With more steps a state is better off in a buffer, whose vectors do not straddle cache lines.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from rnnl.cells.compiler.program import Program
from rnnl.cells.operations import Op
from rnnl.descriptors.tensors import VALIDITY
from rnnl.engines.contract.formulas import Size, equal, is_same, most
from rnnl.engines.cpu.abi.fields import Relocation
from rnnl.engines.cpu.abi.images import new
from rnnl.engines.cpu.abi.records import F32, Outside
from rnnl.engines.cpu.plan.frame import Frame
from rnnl.engines.cpu.plan.grids import is_grid


class Placement(NamedTuple):
    """The fields of an Area that say where it lies outside."""

    is_outside: Size
    source: Outside
    target: Outside


def placements(frame: Frame, program: Program, backward: bool) -> dict[int, Placement]:
    """The placements by buffer. Lengths, masks and resets need the exchanges, so with those there are none."""
    operation, layouts = frame.operation, frame.choices.layouts
    if not operation.graph.has_axes or not layouts.keys().isdisjoint(VALIDITY):
        return {}
    is_replay = operation.is_backward and not backward
    links = [*program.inputs, *(() if is_replay else program.outputs)]
    tensors = Counter([link.buffer for link in links] + [state.buffer for state in program.states])
    free = {buffer for buffer in _of_grids_alone(program) if tensors[buffer] == 1}

    def is_dense(name: str) -> bool:
        return name in layouts and frame.side(name) == "f32" and is_same(frame.view(name).strides[-1], F32)

    found = {}
    for name, start, buffer in links:
        if buffer in free and is_dense(name):
            sequence = _sequence(frame, name, start, backward)
            found[buffer] = Placement(True, sequence, sequence)
    written = {stage.refs[it.port].buffer for stage in program.stages() for it in stage.code if it.op is Op.store}
    for source, target, start, buffer in () if operation.is_backward else program.states:
        if buffer in free and is_dense(source) and (is_dense(target) if buffer in written else not target):
            ends = [_state(frame, name, start) for name in (source, target or source)]
            found[buffer] = Placement(equal(frame.extent.steps, 1), *ends)
    return found


def _of_grids_alone(program: Program) -> set[int]:
    """The buffers that only grids touch. Other kernels take whole blocks, and so need padding."""
    others = {product.operand.buffer for product in program.products()}
    others |= {product.result for product in program.products()} | {outer.operand for outer in program.outers}
    for stage in program.stages():
        others |= {stage.refs[it.port].buffer for it in stage.code if it.op is Op.shift}
        others |= set() if is_grid(stage) else {ref.buffer for ref in stage.refs}
    return {number for number, it in enumerate(program.buffers) if it.kind in ("rows", "slots")} - others


def _sequence(frame: Frame, name: str, start: int, backward: bool) -> Outside:
    by_time, by_row, _ = frame.view(name).strides
    first: Size = start * F32
    by_step = by_time
    if frame.operation.desc.direction == "right2left":
        first, by_step = first + most(0, frame.extent.steps - 1) * by_time, 0 - by_time
    ahead = 0 - by_step if backward else by_step
    return new(Outside, address=Relocation(name, first), by_step=by_step, by_row=by_row, ahead=ahead)


def _state(frame: Frame, name: str, start: int) -> Outside:
    return new(Outside, address=Relocation(name, start * F32), by_row=frame.view(name).strides[0])
