"""Lays out a backward pass: what it recalls of the forward one, and where the gradients of the weights are summed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from rnnl.cells.program import OuterProduct, Ref
from rnnl.cells.windows import Window, apart, cover_once
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import is_weight
from rnnl.engines.cpu.dots import dot_for
from rnnl.engines.cpu.forward_layout import ForwardLayout
from rnnl.engines.cpu.frame import pitch
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.launches import SCRATCHPAD, ZEROS, Copy, Place
from rnnl.engines.cpu.records import BLOCK, F32, Area, BackwardJob, Job, Matrix, OuterRecord, Record, Side, Transposed
from rnnl.engines.cpu.routines import RoutineLayout
from rnnl.engines.runtime.strips import WIDTH, View, blocks, dense_strides, round_up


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
        self._back = BackwardJob()
        return self._back, self._back.forward

    def phases(self, chunks: int) -> int:
        layers, replay = self.extent.layers, 1 + self.extent.layers * self.job.routine.phases
        return chunks * (self.job.tape.local * replay + layers * (self._back.routine.phases + 2))

    def fill(self) -> None:
        back, program = self._back, self.operation.backward
        if self.job.tape.local:
            super().fill()
        routine = self._routine = RoutineLayout(self, program, back.routine, True, self.job.tape.rows)
        routine.lay_sequences()
        routine.lay_phases()
        late = [
            stage._replace(products=tuple(p for p in stage.products if p.late), kernel=None)
            for stage in program.stages()
        ]
        routine.stages(back.late, [stage for stage in late if stage.products], self.job.rows)
        if stack := program.stack:
            assert stack.below is not None
            back.kept = routine.area(Ref(next(n for n in program.tape if program.buffers[n].kind == "kept")))
            back.below = routine.area(Ref(stack.below))
            if stack.previous:
                routine.carry(back.previous, stack.previous)
                earlier = self.operation.forward.states
                position = [state.source for state in earlier].index(stack.previous.source)
                floats = sum(self.operation.forward.buffers[state.buffer].width for state in earlier[:position])
                self.lay_checkpoints([back.previous], floats * F32)
        self._survey_gradients()
        self._lay_totals()
        self._lay_outers()

    def _survey_gradients(self) -> None:
        """A gradient that its windows cover once is written by them. Any other is cleared first, and added to."""
        program, accumulates = self.operation.backward, "diff_weights_overwrite" not in self.operation.desc.flags
        self._adds: dict[str, bool] = {}
        self._rounds: dict[str, int] = {}  # of those whose windows overlap: how many copies go to each so far
        for name, layout in self.choices.layouts.items():
            if name.startswith("diff_") and is_weight(name):
                windows = [
                    it.weights for it in (*program.totals, *program.outers) if f"diff_{it.weights.tensor}" == name
                ]
                self._adds[name] = accumulates or not cover_once(windows, layout.dims)
                self._rounds |= {} if apart(windows) else {name: 0}
                if self._adds[name] and not accumulates:
                    view = self.view(name)
                    densest = min(range(len(view.shape)), key=lambda axis: view.strides[axis] or math.inf)
                    zeros = View(0, view.shape, tuple(F32 * (axis == densest) for axis in range(len(view.shape))))
                    move = self.kernels.move(self.side(name))
                    self.before.append(Copy(Place(name), view, Place(ZEROS), zeros, move))

    def _collect(
        self, window: Window, place: Place, strides: Sequence[int], adds: bool, copies: int, by_copy: int
    ) -> None:
        """At the end, sum some copies of a window's gradient into the caller's tensor."""
        name = f"diff_{window.tensor}"
        theirs, shape = self.strides(name), (*self.extent[2:], *window.shape)
        target = View(window.offset(theirs), shape, (*theirs[:2], *window.strides(theirs)))
        move, turn = self.kernels.move(self.side(name)), self._rounds.get(name, 0)
        self._rounds |= {name: turn + 1} if name in self._rounds else {}
        self.after += [[] for _ in range(turn + 1 - len(self.after))]
        self.after[turn].append(
            Copy(Place(name), target, place, View(0, shape, tuple(strides)), move, adds, copies, by_copy)
        )

    def _lay_totals(self) -> None:
        program, splits = self.operation.backward, self.job.splits
        buffers = sorted({ref.buffer for _, ref in program.totals})
        for record, number in zip(self.launches.array(self._back.totals, Area, len(buffers)), buffers):
            self._routine.place(record, Ref(number))
        for window, ref in program.totals:
            if f"diff_{window.tensor}" in self._adds:
                area, adds = self._routine.area(ref), self._adds[f"diff_{window.tensor}"]
                by_copy, strides = area.by_owner or area.by_team, (area.by_layer, splits * area.by_team, F32)
                self._collect(window, Place(SCRATCHPAD, area.offset), strides, adds, strides[1] // by_copy, by_copy)

    def _lay_outers(self) -> None:
        back, slots, outers = self._back, self.slots, self.operation.backward.outers
        back.transposed_pitch = pitch(slots)
        by_block, transposed = WIDTH * back.transposed_pitch, dict.fromkeys([outer.operand for outer in outers], 0)
        for record, number in zip(self.launches.array(back.transposes, Transposed, len(transposed)), transposed):
            record.source = self._routine.area(Ref(number))
            record.target = transposed[number] = self.team.take(blocks(record.source.width) * by_block)

        # Where the hardware multiplies no faster in a narrow type, the gradients might as well keep their precision.
        dot = self.choices.dot if self.choices.dot.operand == "bf16" else dot_for(self.choices.isa, DataType.f32)
        back.pack = self.kernels.move("pairs" if dot.operand == "bf16" else "f32")
        back.pack_blocks = round_up(self.choices.machine.caches.l2 // 4 // (slots * BLOCK) or 1, MAX_TILE_STRIPS)
        back.pack_multiple, groups = dot.weave.depth_multiple, _by_gradient(outers)
        most = max((blocks(outer.weights.shape[2] * outer.weights.shape[3]) for outer in outers), default=0)
        packed = self.private.take(min(back.pack_blocks, most) * by_block)
        for outer, (ref, planes) in zip(self.launches.array(back.outers, OuterRecord, len(groups)), groups):
            outer.gradient, outer.planes, parts = self._routine.area(ref), planes, groups[ref, planes]
            # Threads that write whole rows of a gradient keep out of each other's prefetches, but each packs all the
            # planes. That pays if there is little to pack, or each has many rows to use it for.
            inputs = sum(part.weights.shape[1] for part in parts)
            outer.splits_inputs = inputs // self.tasks >= min(2 * slots, 128 * dot.speed)
            for side, part in zip(self.launches.array(outer.sides, Side, len(parts)), parts):
                side.transposed, side.inputs = transposed[part.operand], part.weights.shape[1]
                side.matrix = Matrix(packed, by_strip=by_block, depth=slots)
                self.tiles(side.matrix, dot, side.inputs)
                # Here the strips stay in the cache, and the result is written row by row, as prefetchers like.
                side.matrix.tiles.cached_bytes = 1
                self._lay_places(side, part.weights[0])

    def _lay_places(self, side: Side, window: Window) -> None:
        """Where the first split and the others sum the gradient of (inputs, planes, units)."""
        name, (inputs, planes, units) = f"diff_{window.tensor}", window.shape
        theirs = self.strides(name)
        by_input, by_plane, by_unit = window.strides(theirs)
        dense = by_unit == F32 and (planes == 1 or by_plane == units * F32)
        direct = self.side(name) == "f32" and dense and units >= WIDTH and name not in self._rounds
        side.by_split, *ours = dense_strides((1, *self.extent[2:], inputs), pitch(planes * units + WIDTH))
        copies = self.job.splits - direct
        place = Place(SCRATCHPAD, self.launches.scratch.take(copies * side.by_split))
        self._collect(window, place, (*ours, units * F32, F32), direct or self._adds[name], copies, side.by_split)
        first = (Place(name, window.offset(theirs)), (*theirs[:2], by_input), self._adds[name])
        targets = (
            [first, (place, ours, False)]
            if direct
            else [(place, ours, False), (place.shifted(side.by_split), ours, False)]
        )
        for record, (target, strides, adds) in zip((side.first, side.others), targets):
            (record.by_layer, record.by_direction, record.by_input), record.adds = strides, adds
            self.launches.link(record, "address", target)
