"""Frame: the memory of a call, and how the caller's tensors and weights are reached from it."""

from __future__ import annotations

import math

import numpy as np

from rnnl.descriptors.memory_desc import RUNTIME_DIM, byte_strides, strides_for, type_of
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.descriptors.tensors import Role
from rnnl.engines.contract import precision, strips
from rnnl.engines.contract.formulas import Sheet, Size, choose, equal, least, most
from rnnl.engines.contract.strips import Section, View, dense_strides
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.images import Blank, Place, changed, draft
from rnnl.engines.cpu.abi.kernels import Kernels
from rnnl.engines.cpu.abi.records import BLOCK, F32, Exchange, Matrix, Plain, Quantizer, Tiles
from rnnl.engines.cpu.plan import packing
from rnnl.engines.cpu.plan.choices import Choices
from rnnl.engines.cpu.plan.launches import Arena, Copy
from rnnl.engines.cpu.plan.partition import divide_up, partition
from rnnl.engines.cpu.target.dots import ROW_HEADER, Dot
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS

_PLAIN_BYTES = 64 << 10  # of weights that are packed on the way: a small part of L2
_FEW_ROWS = 32  # with more, packing plain weights pays even for one step


def pitch(count: Size, size: int = F32) -> Size:
    """A row stride of an odd number of cache lines, so that consecutive rows fall into different sets."""
    return (divide_up(count * size, BLOCK) // 2 * 2 + 1) * BLOCK


class Frame:
    def __init__(self, choices: Choices, kernels: Kernels) -> None:
        self.choices, self.kernels, self.operation, self.sheet = choices, kernels, choices.operation, Sheet()
        operation, described = self.operation, extent_of(self.operation.desc)
        steps: Size = self.sheet.steps if described.steps == RUNTIME_DIM else described.steps
        batch: Size = self.sheet.batch if described.batch == RUNTIME_DIM else described.batch
        self.extent = described._replace(steps=steps, batch=batch)
        # Without steps, rows matter only if their states are to be handed on.
        self.program = operation.backward if operation.is_backward else operation.forward
        self.batch = (
            batch if any(state.target in choices.layouts for state in self.program.states) else batch * (steps > 0)
        )
        self.partition = partition(choices.work, self.extent._replace(batch=self.batch), choices.machine)
        self.slots = self.partition.rows * self.partition.chunk
        self.tasks = self.partition.spread.shares * self.partition.spread.parts
        self.scratch, self.team, self.private = Arena(), Arena(), Arena()

        self.widest = max(node.width for node in operation.graph.nodes)
        weights = [tensor.layout for tensor in operation.tensors.values() if tensor.is_weight]
        longest = max([self.widest, *(dim for layout in weights for dim in layout.dims)])
        self.zeros: Blank = Blank(pitch(longest))
        self._filler: Blank | bytes = self.zeros  # a row of what stands for 0 in a narrow buffer
        self.quantizer: Quantizer | None = None
        if limits := precision.RANGES.get(operation.data_type):
            scale, shift = map(float, np.float32(precision.data_qparams(operation.attr)))  # type: ignore[arg-type, call-overload]
            self.quantizer = draft(Quantizer, scale=scale, shift=shift, low=limits[0], high=limits[1])
            zero = int(precision.zero_state(operation.desc, operation.attr)) + choices.lift
            self._filler = np.array(zero).astype(f"i{choices.held_size}").tobytes() * pitch(self.widest)

        self.before: list[Copy] = []
        self.after: list[list[Copy]] = [[]]  # in rounds, as those of one round must not overlap
        self._sections = {name: strips.strips_of(it).views(it.dims) for name, it in choices.packed.items()}
        self._weights = {name: self._packed(name) for name in choices.packed}

    def view(self, name: str) -> View:
        layout = self.choices.layouts[name]
        if RUNTIME_DIM not in layout.dims:
            return View(0, layout.dims, byte_strides(layout))
        dims = self.operation.tensors[name].dims_at(self.extent)
        return View(0, dims, tuple([stride * type_of(layout).itemsize for stride in strides_for(layout, dims)]))

    def strides(self, name: str) -> tuple[Size, ...]:
        """Of a state or a weight, from the layer and the direction on."""
        return self.view(name).strides if self.operation.graph.stacks else (0, 0, *self.view(name).strides)

    def side(self, name: str, narrow: bool = False) -> str:
        """A tensor's type, as a move knows it. An absent one is zeros of f32."""
        data_type = self.choices.layouts[name].data_type if name in self.choices.layouts else "f32"
        return "real" if self.quantizer and narrow and data_type == "f32" else str(data_type)

    def exchange(self, name: str, start: int, narrow: bool, writes: bool) -> Exchange:
        """Of a sequence or a state, from channel ``start`` on. The caller adds the buffer."""
        choices, side = self.choices, self.side(name, narrow)
        record = draft(Exchange, by_channel=F32, blank=self._filler if narrow else self.zeros)
        held, record.held_size = (choices.held, choices.held_size) if narrow else ("f32", F32)
        record.move = self.kernels.move(side, held) if writes else self.kernels.move(held, side)
        record.quantizer = self.quantizer or record.quantizer
        if name not in choices.layouts:
            record.address = 0 if writes else self.zeros
            return record
        if self.operation.tensors[name].is_sequence:
            _, dims, (record.by_outer, record.by_row, record.by_channel) = self.view(name)
            desc, of_output = self.operation.desc, self.operation.tensors[name].role is Role.dst_layer
            record.repeats = of_output and "masked_output_repeat" in desc.flags
            if of_output and desc.direction == "bidirectional_concat":
                record.by_direction = dims[-1] // 2 * record.by_channel
        else:
            record.by_outer, record.by_direction, record.by_row, record.by_channel = self.strides(name)
        record.address = Place(name, start * record.by_channel)
        return record

    def summand(self, first: Exchange, name: str, narrow: bool) -> Exchange:
        """The second direction's part of an output goes to the scratchpad, and is added to the first's at the end."""
        view, side = self.view(name), self.side(name, narrow)
        place = Place(SCRATCHPAD, self.scratch.take(math.prod(view.shape) * F32))
        second = changed(first, address=place, move=self.kernels.move(src=self.choices.held if narrow else "f32"))
        second.by_outer, second.by_row, second.by_channel = strides = dense_strides(view.shape, F32)
        if side == "real":  # the integers are summed, and their shifts with them
            first.move, first.quantizer = second.move, changed(first.quantizer, shift=2 * first.quantizer.shift)
        parts, move = View(0, view.shape, strides), self.kernels.move(side)
        self.after[0].append(Copy(Place(name), view, place, parts, move, True, quantizer=first.quantizer))
        return second

    def group(self, matrix: Matrix, planes: int, most_bytes: int = 1 << 50) -> Size:
        """Few enough blocks that their results are still in L1 for the kernel, yet enough for the widest tile."""
        rows, caches = self.partition.rows, self.choices.machine.caches
        granule = MAX_TILE_STRIPS // math.gcd(MAX_TILE_STRIPS, matrix.planes)
        # AMX takes a quarter of a microsecond to start again after a kernel, so it goes on for longer.
        results = caches.l2 // 16 if self.choices.isa.amx else caches.l1 // 2
        most_strips = least(most_bytes // matrix.by_strip, results // BLOCK // rows)
        in_slices = rows * (matrix.depth * F32) > caches.l2 // 2  # of the operand, each to be used many times
        return most(1, choose(in_slices, 8 * MAX_TILE_STRIPS, most_strips) // (granule * planes)) * granule

    def matrix(self, section: Section, rows: Size) -> Matrix:
        """``rows`` is the most that its left operand has."""
        name = section.weights.tensor
        offset, shape, strides = self._sections[name][section]
        record = draft(
            Matrix, address=self._weights[name].shifted(offset), by_layer=strides[0], by_direction=strides[1]
        )
        if section.transposed:  # the planes lie one after another within a strip
            record.by_strip, record.planes, record.depth = strides[2], 1, shape[3] * shape[4] * shape[6]
        else:
            record.by_strip, record.planes, record.depth = strides[3], shape[3], section.weights.shape[1]
        if self._is_plain(name):
            record.plain = self._plain(record, section)
        self.tiles(record, self.choices.dots[name], rows)
        return record

    def tiles(self, record: Matrix, dot: Dot, rows: Size) -> None:
        # L2 holds the left operand in one half, and the current strips and the next in a quarter.
        l2, size, tiles = self.choices.machine.caches.l2, dot.weave.stored.itemsize, draft(Tiles)
        tiles.max_depth = max(64, l2 // 8 // (dot.strips(dot.max_rows) * strips.WIDTH * size))
        if dot.weave.stored == "s8":  # in one slice, so that the sums stay exact
            tiles.max_depth = precision.MAX_INT8_DEPTH
        tiles.table, tiles.cached_bytes = self.kernels.tile_table(dot), l2 // 2
        tiles.max_rows, tiles.lone_rows, tiles.panel_bytes = dot.max_rows, dot.lone_rows, l2 // 16 * dot.isa.amx
        tiles.operand_size, tiles.weight_size, record.tiles = dot.operand_size, size, tiles
        if quantizer := self.quantizer:
            # The whole part of the shift comes off the exact sums, and only its fraction off the rounded ones.
            whole = round(min(max(quantizer.shift, quantizer.low), quantizer.high))
            tiles.centre, tiles.offset = whole + self.choices.lift, whole - quantizer.shift
            tiles.scale = 1 / precision.data_qparams(self.operation.attr).scale
        if dot.operand != "f32" and self.choices.held == "f32":
            record.convert, record.operand_pitch = self.kernels.convert(dot), pitch(dot.operand_bytes(record.depth), 1)
            record.operand = self.private.take(rows * record.operand_pitch) + ROW_HEADER

    def _is_plain(self, name: str) -> bool:
        return bool(self.choices.layouts[name].strides) and self.choices.dots[name].weave.stored == "f32"

    def _is_read_in_place(self, name: str) -> Size:
        """It does not depend on the threads, as the order of the sums does on it."""
        dense = all(F32 in section.through(self.strides(name))[1:] for section in self._sections[name])
        return dense & equal(self.extent.steps, 1) & (self.extent.batch <= _FEW_ROWS)

    def _is_read_once(self, name: str) -> Size:
        """Then to pack the whole of a plain matrix first would only send it through memory twice more."""
        program, split = self.program, self.partition
        recurs = any(product.weights.tensor == name for product in program.products(program.step))
        once = (self.extent.steps <= (1 if recurs else split.chunk)) & (split.splits * split.sweeps < 2)
        return once | self._is_read_in_place(name)

    def _plain(self, matrix: Matrix, section: Section) -> Plain:
        name, (_, rows, _, columns), planes = section.weights.tensor, section.weights.shape, section.planes
        record = draft(Plain, planes=planes, rows=rows, columns=columns)
        record.by_layer, record.by_direction, *_ = strides = self.strides(name)
        record.by_plane, record.by_row, record.by_column = section.through(strides)
        record.address = Place(name, section.weights.offset(strides))
        record.padded_rows = matrix.depth // planes if section.transposed else rows
        in_place = self._is_read_in_place(name)
        record.kernel = in_place * self.kernels.plain_product("strided" if record.by_column == F32 else "dotted")
        record.blocks = self._is_read_once(name) * (1 - in_place) * self.group(matrix, matrix.planes, _PLAIN_BYTES)
        record.buffer = self.private.take(record.blocks * (matrix.planes * matrix.by_strip))
        return record

    def _packed(self, name: str) -> Place:
        target = self.choices.packed[name]
        if self.choices.layouts[name] == target:
            return Place(name)
        needed = 1 - self._is_read_once(name) if self._is_plain(name) else 1
        place = Place(SCRATCHPAD, self.scratch.take(needed * target.size))
        copies = packing.copies(self.kernels, Place(name), self.strides(name), target, place, self.zeros)
        self.before += [copy._replace(copies=needed) for copy in copies]
        return place
