"""Lays out a backward pass: what it recalls of the forward one, and where the gradients of the weights are summed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from rnnl.cells.compiler.program import OuterProduct, Ref
from rnnl.cells.windows import Window
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import gradient_name
from rnnl.engines.contract.formulas import Size, least, most
from rnnl.engines.contract.strips import WIDTH, View, blocks, dense_strides, round_up
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.images import Place, draft
from rnnl.engines.cpu.abi.records import (
    BLOCK,
    F32,
    BackwardJob,
    GradientPlace,
    Job,
    Matrix,
    OuterRecord,
    Record,
    Side,
    Transposed,
)
from rnnl.engines.cpu.plan.forward_layout import ForwardLayout
from rnnl.engines.cpu.plan.frame import pitch
from rnnl.engines.cpu.plan.launches import Copy
from rnnl.engines.cpu.plan.routines import RoutineLayout
from rnnl.engines.cpu.target.dots import dot_for
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS

# With more slots, packing the operands of a matrix's gradient pays; sooner, if the tiles can write it directly.
_FEW_SLOTS, _FEWEST_SLOTS = 64, 3


def _by_gradient(outers: Sequence[OuterProduct]) -> dict[tuple[Ref, int], list[OuterProduct]]:
    """Cut so that any two have the same planes or none in common, and those are packed once for all their operands."""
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
    def new_records(self) -> tuple[Record, Job]:
        self._back = draft(BackwardJob)
        return self._back, self._back.forward

    def phases(self) -> tuple[Size, Size]:
        layers, replay = self.extent.layers, super().phases()[0]
        return self.job.tape.local * replay + layers * (self._back.routine.phases + 2), 0

    def fill(self) -> None:
        back, program = self._back, self.program
        if self.job.tape.local:
            super().fill()
        routine = self._routine = RoutineLayout(self, program, back.routine, True, self.job.tape.rows)
        routine.lay_sequences()
        routine.lay_phases()
        back.late = routine.stages(self.operation.closing_stages(), self.job.rows)
        if stack := program.stack:
            assert stack.below is not None
            back.kept = routine.area(Ref(next(n for n in program.tape if program.buffers[n].kind == "kept")))
            back.below = routine.area(Ref(stack.below))
            if stack.previous:
                back.previous = routine.carried(stack.previous)
                earlier = self.operation.forward.states
                position = [state.source for state in earlier].index(stack.previous.source)
                floats = sum(self.operation.forward.buffers[state.buffer].width for state in earlier[:position])
                self.lay_checkpoints([back.previous], floats * F32)
        self._survey_gradients()
        self._lay_totals()
        self._lay_outers()

    def _survey_gradients(self) -> None:
        """Note which gradients of weights are added to, and clear those that need it."""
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
                self.before.append(Copy(Place(name), view, self.zeros, zeros, move))

    def _collect(
        self, window: Window, place: Place, strides: Sequence[Size], adds: bool, copies: Size, by_copy: Size
    ) -> None:
        """At the end, sum some copies of a window's gradient into the caller's tensor."""
        name = gradient_name(window.tensor)
        theirs, shape = self.strides(name), (*self.extent[2:], *window.shape)
        target = View(window.offset(theirs), shape, (*theirs[:2], *window.strides(theirs)))
        move, turn = self.kernels.move(self.side(name)), self._rounds.get(name, 0)
        self._rounds |= {name: turn + 1} if name in self._rounds else {}
        self.after += [[] for _ in range(turn + 1 - len(self.after))]
        self.after[turn].append(
            Copy(Place(name), target, place, View(0, shape, tuple(strides)), move, adds, copies, by_copy)
        )

    def _lay_totals(self) -> None:
        totals, splits = self.program.totals, self.job.splits
        self._back.totals = [self._routine.area(Ref(number)) for number in sorted({ref.buffer for _, ref in totals})]
        for window, ref in totals:
            if (name := gradient_name(window.tensor)) in self._adds:
                area = self._routine.area(ref)
                copies, by_copy = (splits * self.tasks, area.by_owner) if area.by_owner else (splits, area.by_team)
                strides = (area.by_layer, splits * area.by_team, F32)
                self._collect(window, area.offset, strides, self._adds[name], copies, by_copy)

    def _lay_outers(self) -> None:
        back, slots, outers = self._back, self.slots, self.program.outers
        # Where the hardware multiplies no faster in a narrow type, the gradients might as well keep their precision.
        dot = self.choices.dot if self.choices.dot.operand == "bf16" else dot_for(self.choices.isa, DataType.f32)
        direct = all(self._is_direct(outer.weights[0]) for outer in outers)
        few = (self.extent.steps * self.extent.batch <= (_FEWEST_SLOTS if direct else _FEW_SLOTS)) & (
            self.job.splits < 2
        )
        in_place = few * (dot.operand == "f32" and all(self._is_dense(outer.weights[0]) for outer in outers))
        back.transposed_pitch, back.pack_multiple = pitch(slots), dot.weave.depth_multiple
        back.pack = self.kernels.move("pairs" if dot.operand == "bf16" else "f32")
        back.pack_blocks = round_up(most(1, self.choices.machine.caches.l2 // 4 // BLOCK // slots), MAX_TILE_STRIPS)
        by_block, transposes = WIDTH * back.transposed_pitch, dict[int, Transposed]()
        for number in dict.fromkeys(outer.operand for outer in outers):
            source = self._routine.area(Ref(number))
            target = self.team.take(blocks(source.width) * by_block)
            transposes[number] = draft(Transposed, source=source, target=target, needed=1 - in_place)
        widest = max((blocks(outer.weights.shape[2] * outer.weights.shape[3]) for outer in outers), default=0)
        packed = self.private.take(least(back.pack_blocks, widest) * by_block)
        back.transposes, back.outers = list(transposes.values()), []
        for (ref, planes), parts in _by_gradient(outers).items():
            outer = draft(OuterRecord, gradient=self._routine.area(ref), planes=planes, sides=[])
            outer.in_place = in_place * self.kernels.plain_product("strided")
            # Threads that write whole rows of a gradient keep out of each other's prefetches, but each packs all the
            # planes. That pays if there is little to pack, or each has many rows to use it for.
            inputs = sum(part.weights.shape[1] for part in parts)
            outer.splits_inputs = inputs // self.tasks >= least(2 * slots, 128 * dot.speed)
            for operand, _, weights in parts:
                side = draft(Side, operand=transposes[operand].source, transposed=transposes[operand].target)
                side.inputs, side.matrix = (
                    weights.shape[1],
                    draft(Matrix, address=packed, by_strip=by_block, depth=slots),
                )
                self.tiles(side.matrix, dot, side.inputs)
                # Here the strips stay in the cache, and the result is written row by row, as prefetchers like.
                side.matrix.tiles.cached_bytes = 1
                self._lay_places(side, weights[0], in_place)
                outer.sides.append(side)
            back.outers.append(outer)

    def _is_dense(self, window: Window) -> bool:
        """Whether a kernel may write a matrix's gradient straight into the caller's tensor, along one of its axes."""
        name = gradient_name(window.tensor)
        return self.side(name) == "f32" and name not in self._rounds and F32 in window.strides(self.strides(name))[::2]

    def _is_direct(self, window: Window) -> bool:
        """Whether the tiles may, which take all the planes as one run of columns."""
        _, planes, units = window.shape
        _, by_plane, by_unit = window.strides(self.strides(gradient_name(window.tensor)))
        return self._is_dense(window) and by_unit == F32 and (planes == 1 or by_plane == units * F32) and units >= WIDTH

    def _lay_places(self, side: Side, window: Window, in_place: Size) -> None:
        """Where the first split and the others sum the gradient of (inputs, planes, units)."""

        def place_of(address: Place, strides: Sequence[Size], adds: bool = False) -> GradientPlace:
            record = draft(GradientPlace, address=address, adds=adds)
            record.by_layer, record.by_direction, record.by_input = strides
            return record

        name, (inputs, planes, units) = gradient_name(window.tensor), window.shape
        theirs = self.strides(name)
        by_input, side.by_plane, side.by_unit = window.strides(theirs)
        side.theirs = place_of(Place(name, window.offset(theirs)), (*theirs[:2], by_input), self._adds[name])
        direct = self._is_direct(window)
        side.by_split, *ours = dense_strides((1, *self.extent[2:], inputs), pitch(planes * units + WIDTH))
        copies = (self.job.splits - direct) * (1 - in_place)
        place = Place(SCRATCHPAD, self.scratch.take(copies * side.by_split))
        self._collect(window, place, (*ours, units * F32, F32), direct or self._adds[name], copies, side.by_split)
        side.first = side.theirs if direct else place_of(place, ours)
        side.others = place_of(place.shifted(side.by_split * (not direct)), ours)
