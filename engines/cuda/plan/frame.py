"""GpuFrame: where the buffers of a Program lie.

Each is (copies, D, T, N, planes, units), with one segment's steps in each direction's own order. There is a copy for
each layer if the buffer outlasts its layer's turn. What a product reads or writes is padded.
"""

from __future__ import annotations

from collections.abc import Mapping

from rnnl.cells.compiler.program import Carry, Product, Program, Ref
from rnnl.cells.compiler.variants import CUTS
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.formulas import least, most
from rnnl.engines.cuda.kernels.copy import CopyJob
from rnnl.engines.cuda.kernels.regions import ABSENT, Region, Space, padded
from rnnl.engines.cuda.plan.launches import move
from rnnl.engines.cuda.plan.packing import gradient_type

WAYS = 8  # in which the steps of a row are dealt out, where a hoisted stage adds them to a total


def tape_of(program: Program, segment: Extent, data_type: DataType, space: Space) -> dict[int, Region]:
    """What a forward program leaves for backward. Its ``kept`` buffer is the output's own."""
    regions = {}
    for number in program.tape:
        kept = program.buffers[number].kind == "kept"
        if kept:
            number = program.outputs[0].buffer
        kind, width, planes, *_ = program.buffers[number]
        shape = (segment.layers, segment.directions, segment.steps + (kind == "history"), segment.batch, planes)
        regions[number] = (
            space.take(data_type, *shape, padded(width, data_type)) if kept else space.take(DataType.f32, *shape, width)
        )
    return regions


class GpuFrame:
    """The regions of a program's buffers. ``placed`` has those that lie somewhere already, and ``cuts`` the resets."""

    def __init__(
        self,
        program: Program,
        segment: Extent,
        data_type: DataType,
        space: Space,
        placed: Mapping[int, Region],
        cuts: Region,
        is_backward: bool,
    ) -> None:
        self.program = program
        self.segment = segment
        self._data_type = data_type
        self._cuts = cuts
        self.is_backward = is_backward
        self._operands = {product.operand.buffer for product in program.products()}
        self._operands |= {outer.gradient.buffer for outer in program.outers}
        if program.stack and not self.is_backward:
            self._operands.add(program.outputs[0].buffer)
        self._results = {product.result for product in program.products()}
        self._hoisted = {ref.buffer for stage in program.stages(program.before, program.after) for ref in stage.refs}
        self._per_layer = {carry.buffer for carry in program.states}
        self._per_layer |= {ref.buffer for _, ref in (*program.vectors, *program.totals)}
        self._cut_buffers = {link.buffer for link in program.inputs if link.tensor == CUTS}
        self.aliases: dict[tuple[int, int], Region] = {}  # by buffer and layer
        self.regions = [placed.get(number) or self._take(number, space) for number in range(len(program.buffers))]
        if stack := program.stack:
            for lower in range(segment.layers - 1):
                assert stack.input is not None and stack.output is not None
                source, layer = (lower + 1, lower) if self.is_backward else (lower, lower + 1)
                self.aliases[stack.input, layer] = self.view(Ref(stack.output), source)

    def view(self, ref: Ref, layer: int, first_step: int = 0) -> Region:
        """A buffer as (D, T, N, planes, units), with the padding."""
        if ref.buffer in self._cut_buffers:
            return self._cuts[:, first_step:, :, None, None]
        region = self.regions[ref.buffer]
        kind = self.program.buffers[ref.buffer].kind
        if kind in ("fresh", "kept"):
            return ABSENT
        region = self.aliases.get((ref.buffer, layer)) or region[layer % region.shape[0]]
        if kind == "history" and not ref.previous:
            region = region[:, 1:]
        elif kind in ("rows", "vector"):
            region = region.repeated(1, self.segment.steps)
        return (region.repeated(2, self.segment.batch) if kind == "vector" else region)[:, :, :, ref.plane :]

    def sequence(self, buffer: int, layer: int, steps: int) -> Region:
        """A buffer's first plane as (D, T, N, units), without padding."""
        return self.view(Ref(buffer), layer)[:, :steps, :, 0, : self.program.buffers[buffer].width]

    def operand(self, product: Product, layer: int) -> Region:
        """A product's operand as (D, T, N, depth)."""
        return self.view(product.operand, layer)[:, :, :, : product.weights.shape[0]].merged(3)

    def state(self, carry: Carry, after: int = 0) -> Region:
        """A state as (L, D, N, units), after so many steps of the segment."""
        kind, width, *_ = self.program.buffers[carry.buffer]
        return self.regions[carry.buffer][:, :, after if kind == "history" else 0, :, 0, :width]

    def plane(self, ref: Ref) -> Region:
        """A plane of a vector or a total, as (L, D, rows, units)."""
        return self.regions[ref.buffer].merged(2)[:, :, :, ref.plane]

    def cleared(self) -> list[CopyJob]:
        """The copies that zero the operands' padding, and the totals."""
        buffers = self.program.buffers
        starts = {number: buffers[number].width for number in self._operands}
        starts |= {total.ref.buffer: 0 for total in self.program.totals}
        return [move(self.regions[number].merged(0)[:, :, :, :, start:]) for number, start in sorted(starts.items())]

    def _take(self, number: int, space: Space) -> Region:
        steps, batch, layers, directions = self.segment
        stack = self.program.stack
        kind, width, planes, narrow, gradient, *_ = self.program.buffers[number]
        recalled = stack and stack.previous and number == stack.previous.buffer
        if kind in ("fresh", "kept") or number in self._cut_buffers or recalled:
            return ABSENT
        data_type = self._data_type if narrow or (stack and number == stack.below) else DataType.f32
        data_type = gradient_type(self._data_type) if gradient else data_type
        copies = layers if number in self._per_layer else min(layers, 2) if stack and number == stack.output else 1
        ways = most(1, least(steps, WAYS)) if number in self._hoisted else 1
        count = {"rows": 1, "vector": 1, "history": steps + 1, "total": ways}.get(kind, steps)
        rows = {"vector": 1, "total": most(batch, 1)}.get(kind, batch)
        pitch = padded(width, data_type) if number in self._operands | self._results else width
        return space.take(data_type, copies, directions, count, rows, planes, pitch)
