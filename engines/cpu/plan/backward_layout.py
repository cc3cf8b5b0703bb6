"""Lays out a backward pass: what it reads back of the forward one, and where the weights' gradients are summed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from rnnl.cells.compiler.program import OuterProduct, Ref, Stack
from rnnl.cells.windows import Window
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import gradient_name
from rnnl.engines.contract.formulas import Size, choose, is_same, least, most
from rnnl.engines.contract.strips import WIDTH, View, blocks, dense_strides, round_up
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.fields import Record, Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    F32,
    BackwardJob,
    GradientTarget,
    Job,
    Matrix,
    OuterOperand,
    OuterRecord,
    Transposed,
)
from rnnl.engines.cpu.plan.areas import pitch
from rnnl.engines.cpu.plan.forward_layout import ForwardLayout
from rnnl.engines.cpu.plan.launches import Copy
from rnnl.engines.cpu.plan.routines import RoutineLayout
from rnnl.engines.cpu.target.dots import Dot, dot_for
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS

# With more slots, packing the operands of a matrix's gradient pays; sooner, if the tiles can write it directly.
_FEW_SLOTS, _FEWEST_SLOTS = 64, 3


def _by_gradient(outers: Sequence[OuterProduct]) -> dict[tuple[Ref, int], list[OuterProduct]]:
    """The outer products by the first plane and the number of planes of their gradient.

    They are cut so that two groups have no plane in common, and so each plane is packed once for all its operands.
    """
    edges: dict[int, set[int]] = defaultdict(set)
    for _, (buffer, plane, _), weights in outers:
        edges[buffer] |= {plane, plane + weights.shape[2]}
    groups: dict[tuple[Ref, int], list[OuterProduct]] = defaultdict(list)
    for operand, (buffer, plane, _), weights in outers:
        for start, stop in pairwise(sorted(edge for edge in edges[buffer] if 0 <= edge - plane <= weights.shape[2])):
            part = OuterProduct(operand, Ref(buffer, start), weights.part(2, start - plane, stop - start))
            groups[part.gradient, stop - start].append(part)
    return groups


class BackwardLayout(ForwardLayout):
    """The records of a backward pass. No two threads add to the same bytes, and partial sums are added in order."""

    def new_records(self) -> tuple[Record, Job]:
        self._back = new(BackwardJob)
        return self._back, self._back.forward

    def phases(self) -> tuple[Size, Size]:
        replay = super().phases()[0] if self.job.tape.local else 0
        waves = self.job.waves
        return choose(waves > 1, 2, replay + self.extent.layers * (self._back.routine.phases + 2)), 2 * (waves - 1)

    def fill(self) -> None:
        """Lays out the backward routine, and with checkpoints the forward one too."""
        back, program = self._back, self.program
        if self.job.tape.local:
            self.job.replays_by_head = self.partition.fused * bool(self.operation.backward_by_head)
            super().fill()
        routine = self._routine = RoutineLayout(self, program, back.routine, True, self.job.tape.rows)
        routine.lay_inputs()
        routine.lay_outputs()
        routine.lay_phases()
        back.late = routine.stages(self.operation.closing_stages(), self.job.rows)
        if program.stack:
            self._lay_stack(program.stack)
        self._survey_gradients()
        self._lay_totals()
        self._lay_outers()

    def _lay_stack(self, stack: Stack) -> None:
        """Lays out how a layer reads back the outputs on the tape: those below it, and its own of the step before."""
        back, program, forward = self._back, self.program, self.operation.forward
        kept = next(number for number in program.tape if program.buffers[number].kind == "kept")
        back.kept = self._routine.area(Ref(kept))
        if stack.input is not None:
            back.incoming = self._routine.area(Ref(stack.input))
        if stack.below is not None:
            back.below = self._routine.area(Ref(stack.below))
        if stack.previous:
            back.previous = self._routine.carried(stack.previous)
            position = [state.source for state in forward.states].index(stack.previous.source)
            floats_before = sum(forward.buffers[state.buffer].width for state in forward.states[:position])
            self.lay_checkpoints([back.previous], floats_before * F32)

    def _survey_gradients(self) -> None:
        """Notes which gradients of weights are added to, and clears those that need it."""
        gradients = self.operation.weight_gradients()
        self._adds = {name: gradient.adds for name, gradient in gradients.items()}
        # Of those whose windows overlap: how many copies go to each so far.
        self._rounds = {name: 0 for name, gradient in gradients.items() if gradient.overlaps}
        for name, gradient in gradients.items():
            if gradient.clears:
                view = self.view(name)
                densest = min(range(len(view.shape)), key=lambda axis: view.strides[axis] or math.inf)
                zeros = View(0, view.shape, tuple(F32 * (axis == densest) for axis in range(len(view.shape))))
                move = self.kernels.move(self.side(name))
                self.before.append(Copy(Relocation(name), view, self.zeros, zeros, move))

    def _sum_at_end(
        self, window: Window, partial: Relocation, strides: Sequence[int], adds: bool, copies: Size, by_copy: Size
    ) -> None:
        """Has some partial sums of a window's gradient added into the caller's tensor after the pass.

        Windows that overlap go to different launches, so that no two threads add to one element.
        """
        name = gradient_name(window.tensor)
        tensor_strides = self.strides(name)
        shape = (self.extent.layers, self.extent.directions, *window.shape)
        target = View(window.offset(tensor_strides), shape, (*tensor_strides[:2], *window.strides(tensor_strides)))
        launch = self._rounds.get(name, 0)
        if name in self._rounds:
            self._rounds[name] += 1
        if launch == len(self.after):
            self.after.append([])
        source, move = View(0, shape, tuple(strides)), self.kernels.move(self.side(name))
        self.after[launch].append(Copy(Relocation(name), target, partial, source, move, adds, copies, by_copy))

    def _lay_totals(self) -> None:
        """Lays out the gradients of vectors. Each team, or each task, sums into totals of its own."""
        totals, teams = self.program.totals, self.job.teams_per_direction
        self._back.totals = [self._routine.area(Ref(number)) for number in sorted({ref.buffer for _, ref in totals})]
        for window, ref in totals:
            if (name := gradient_name(window.tensor)) in self._adds:
                area = self._routine.area(ref)
                by_task = not is_same(area.by_owner, 0)
                copies, by_copy = (teams * self.tasks, area.by_owner) if by_task else (teams, area.by_team)
                strides = (area.by_layer, teams * area.by_team, *(area.by_plane, F32)[-len(window.shape) :])
                self._sum_at_end(window, cast(Relocation, area.offset), strides, self._adds[name], copies, by_copy)

    def _lay_outers(self) -> None:
        """Lays out the gradients of matrices. Each is an operand's transpose times some planes, over a chunk's slots.

        The operands are transposed in the team's memory, and the planes are packed as strips in the thread's own.
        """
        back, outers = self._back, self.program.outers
        # Where the hardware multiplies no faster in a narrow type, the gradients might as well keep their precision.
        dot = self.choices.dot if self.choices.dot.operand == "bf16" else dot_for(self.choices.isa, DataType.f32)
        in_place = self._sums_in_place(dot)
        back.transposed_pitch = pitch(self.slots)
        back.pack = self.kernels.move("pairs" if dot.operand == "bf16" else "f32")
        back.pack_multiple = dot.weave.depth_multiple
        cached_blocks = self.choices.machine.caches.l2 // 4 // BLOCK // self.slots
        back.pack_blocks = round_up(most(1, cached_blocks), MAX_TILE_STRIPS)
        by_block = WIDTH * back.transposed_pitch
        transposes: dict[int, Transposed] = {}
        for number in dict.fromkeys(outer.operand for outer in outers):
            source = self._routine.area(Ref(number))
            target = self.team.take(blocks(source.width) * by_block)
            transposes[number] = new(Transposed, source=source, target=target, needed=1 - in_place)
        back.transposes = list(transposes.values())
        widest = max((blocks(outer.weights.shape[2] * outer.weights.shape[3]) for outer in outers), default=0)
        packed = self.private.take(least(back.pack_blocks, widest) * by_block)
        strips = new(Matrix, address=packed, by_strip=by_block, depth=self.slots)
        records = []
        for (ref, planes), parts in _by_gradient(outers).items():
            record = new(OuterRecord, gradient=self._routine.area(ref), planes=planes, in_place=in_place)
            record.kernel = self.kernels.plain_product(dense_rows=True)
            # Threads that write whole rows of a gradient keep out of each other's prefetches, but each packs all the
            # planes. That pays if there is little to pack, or each has many rows to use it for.
            inputs = sum(part.weights.shape[1] for part in parts)
            record.divides_inputs = inputs // self.tasks >= least(2 * self.slots, 128 * dot.speed)
            record.operands = [
                self._outer_operand(part.weights[0], transposes[part.operand], strips, dot, in_place) for part in parts
            ]
            records.append(record)
        back.outers = records

    def _outer_operand(
        self, window: Window, transposed: Transposed, strips: Matrix, dot: Dot, in_place: Size
    ) -> OuterOperand:
        """The record of one operand of an outer product, whose result is the gradient of ``window``."""
        record = new(OuterOperand, operand=transposed.source, transposed=transposed.target, inputs=window.shape[0])
        record.matrix = changed(strips)
        self.add_tiles(record.matrix, dot, record.inputs)
        # Here the strips stay in the cache, and the result is written row by row, as prefetchers like.
        record.matrix.tiles.cached_bytes = 1
        self._lay_targets(record, window, in_place)
        return record

    def _sums_in_place(self, dot: Dot) -> Size:
        """Whether there are so few slots that the plain kernel sums every matrix's gradient in the caller's tensor."""
        windows = [outer.weights[0] for outer in self.program.outers]
        if dot.operand != "f32" or not all(map(self._plain_kernel_can_write, windows)):
            return False
        most_slots = _FEWEST_SLOTS if all(map(self._tiles_can_write, windows)) else _FEW_SLOTS
        return (self.extent.steps * self.extent.batch <= most_slots) & (self.job.teams_per_direction < 2)

    def _plain_kernel_can_write(self, window: Window) -> bool:
        """Whether the plain kernel can write the gradient of (inputs, planes, units) into the caller's tensor.

        The tensor must be f32 and dense along the inputs or the units, and none of its windows may overlap.
        """
        name = gradient_name(window.tensor)
        return self.side(name) == "f32" and name not in self._rounds and F32 in window.strides(self.strides(name))[::2]

    def _tiles_can_write(self, window: Window) -> bool:
        """Whether the tiles can write the gradient of (inputs, planes, units) into the caller's tensor.

        They take all the planes as one dense run of columns, at least one strip wide.
        """
        _, planes, units = window.shape
        _, by_plane, by_unit = window.strides(self.strides(gradient_name(window.tensor)))
        one_run = by_unit == F32 and (planes == 1 or by_plane == units * F32)
        return one_run and units >= WIDTH and self._plain_kernel_can_write(window)

    def _lay_targets(self, record: OuterOperand, window: Window, in_place: Size) -> None:
        """Says where each team of a direction sums the gradient of (inputs, planes, units).

        The first sums in the caller's tensor if its tiles can. Every other team has a dense copy in the scratchpad.
        """
        name, (inputs, planes, units) = gradient_name(window.tensor), window.shape
        strides = self.strides(name)
        by_input, record.by_plane, record.by_unit = window.strides(strides)
        address = Relocation(name, window.offset(strides))
        record.tensor = _target(address, (*strides[:2], by_input), self._adds[name])
        direct = self._tiles_can_write(window)
        shape = (1, self.extent.layers, self.extent.directions, inputs)
        by_team, *copy_strides = dense_strides(shape, pitch(planes * units + WIDTH))
        record.by_team = by_team
        teams = self.job.teams_per_direction
        count = choose(in_place, 0, teams - 1 if direct else teams)
        copies = Relocation(SCRATCHPAD, self.scratch.take(count * by_team))
        self._sum_at_end(window, copies, (*copy_strides, units * F32, F32), direct or self._adds[name], count, by_team)
        record.first = record.tensor if direct else _target(copies, copy_strides)
        record.others = _target(copies if direct else copies.shifted(by_team), copy_strides)


def _target(address: Relocation, strides: Sequence[int], adds: bool = False) -> GradientTarget:
    record = new(GradientTarget, address=address, adds=adds)
    record.by_layer, record.by_direction, record.by_input = strides
    return record
