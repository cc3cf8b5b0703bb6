"""Frame: the memory of a call, and how the caller's tensors and weights are reached from it.

The scratchpad is handed out by three arenas. Records hold offsets into the last two, as the loops find their starts:

    scratch: packed weights, totals, partial sums | team 0 | team 1 | ... | thread 0 | thread 1 | ...
                                                    team: a chunk's buffers  private: what a thread converts or packs
"""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from rnnl.descriptors.memory_desc import RUNTIME_DIM, byte_strides, strides_for, type_of
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.descriptors.tensors import Extent, Role
from rnnl.engines.contract import precision, strips
from rnnl.engines.contract.formulas import FormulaTable, Size, choose, equal, least, most
from rnnl.engines.contract.strips import Section, View, dense_strides
from rnnl.engines.cpu.abi.calls import SCRATCHPAD
from rnnl.engines.cpu.abi.fields import Blank, Relocation
from rnnl.engines.cpu.abi.images import changed, new
from rnnl.engines.cpu.abi.records import BLOCK, F32, Exchange, Matrix, Plain, Quantizer, Tiles
from rnnl.engines.cpu.plan import packing
from rnnl.engines.cpu.plan.areas import pitch
from rnnl.engines.cpu.plan.choices import Choices
from rnnl.engines.cpu.plan.kernel_set import KernelSet
from rnnl.engines.cpu.plan.launches import Arena, Copy
from rnnl.engines.cpu.plan.partition import SymbolicExtent, partition
from rnnl.engines.cpu.target.dots import ROW_HEADER, Dot
from rnnl.engines.cpu.target.isa import MAX_TILE_STRIPS

_PLAIN_BYTES = 64 << 10  # of weights that are packed on the way: a small part of L2
_FEW_ROWS = 32  # with more, packing plain weights pays even for one step


class Frame:
    """What the layouts of both passes start from: the partition, the arenas, and the weights as tiles read them."""

    def __init__(self, choices: Choices, kernels: KernelSet) -> None:
        self.choices = choices
        self.kernels = kernels
        self.operation = operation = choices.operation
        self.program = operation.backward if operation.is_backward else operation.forward
        self.formulas = FormulaTable()
        described = extent_of(operation.desc)
        steps: Size = self.formulas.steps if described.steps == RUNTIME_DIM else described.steps
        batch: Size = self.formulas.batch if described.batch == RUNTIME_DIM else described.batch
        self.extent = SymbolicExtent(steps, batch, described.layers, described.directions)
        # Without steps, rows matter only if there are final states to write.
        writes_states = any(state.target in choices.layouts for state in self.program.states)
        self.batch = batch if writes_states else batch * (steps > 0)
        self.partition = partition(choices.work, self.extent._replace(batch=self.batch), choices.machine)
        self.slots = self.partition.rows * self.partition.chunk  # the most in a chunk
        self.tasks = self.partition.spread.shares * self.partition.spread.parts  # of one phase of one team
        self.scratch, self.team, self.private = Arena(), Arena(), Arena()

        self.widest = max((buffer.width for buffer in (*self.program.buffers, *operation.forward.buffers)), default=1)
        weights = [tensor.layout for tensor in operation.tensors.values() if tensor.is_weight]
        longest = max([self.widest, *(dim for layout in weights for dim in layout.dims)])
        self.zeros: Blank = Blank(pitch(longest))
        self._narrow_zeros: Blank | bytes = self.zeros  # a row of what stands for 0 in a narrow buffer
        self.quantizer: Quantizer | None = None
        if operation.data_type in precision.RANGES:
            low, high = precision.RANGES[operation.data_type]
            scale, shift = (float(np.float32(number)) for number in precision.data_qparams(operation.attr))
            self.quantizer = new(Quantizer, scale=scale, shift=shift, low=low, high=high)
            zero = int(precision.zero_state(operation.desc, operation.attr)) + choices.lift
            self._narrow_zeros = np.array(zero).astype(f"i{choices.narrow_size}").tobytes() * pitch(self.widest)

        self.before: list[Copy] = []  # what is copied before the pass
        self.after: list[list[Copy]] = [[]]  # and after it: a launch for each list, whose copies must not overlap
        self._sections = {name: strips.strips_of(desc).views(desc.dims) for name, desc in choices.packed.items()}
        self._weights = {name: self._packed(name) for name in choices.packed if operation.multiplies_by(name)}

    def view(self, name: str) -> View:
        """The shape and the byte strides of a tensor. Those that depend on runtime dims are really formulas."""
        layout = self.choices.layouts[name]
        if RUNTIME_DIM not in layout.dims:
            return View(0, layout.dims, byte_strides(layout))
        dims = self.operation.tensors[name].dims_at(cast(Extent, self.extent))
        return View(0, dims, tuple([stride * type_of(layout).itemsize for stride in strides_for(layout, dims)]))

    def strides(self, name: str) -> tuple[int, ...]:
        """The byte strides of a state or a weight, beginning with a layer's and a direction's even if it has none."""
        return self.view(name).strides if self.operation.graph.stacks else (0, 0, *self.view(name).strides)

    def side(self, name: str, narrow: bool = False) -> str:
        """The type by which a move knows a tensor. It is "real" for f32 that the move quantizes or restores.

        An absent tensor is zeros of f32.
        """
        data_type = self.choices.layouts[name].data_type if name in self.choices.layouts else "f32"
        return "real" if self.quantizer and narrow and data_type == "f32" else str(data_type)

    def buffer_type(self, narrow: bool) -> str:
        """The type by which a move knows a buffer."""
        return self.choices.narrow_type if narrow else "f32"

    def exchange(self, name: str, start: int, narrow: bool, writes: bool) -> Exchange:
        """The exchange of a sequence or a state, from channel ``start`` on. The caller adds the buffer."""
        choices = self.choices
        tensor_type, buffer_type = self.side(name, narrow), self.buffer_type(narrow)
        dst, src = (tensor_type, buffer_type) if writes else (buffer_type, tensor_type)
        record = new(Exchange, move=self.kernels.move(dst, src), by_channel=F32)
        record.blank = self._narrow_zeros if narrow else self.zeros
        record.element_size = choices.narrow_size if narrow else F32
        if self.quantizer:
            record.quantizer = self.quantizer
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
        record.address = Relocation(name, start * record.by_channel)
        return record

    def summand(self, first: Exchange, name: str, narrow: bool) -> Exchange:
        """The second direction's exchange for an output that both sum into. It writes a copy, added in at the end."""
        view, tensor_type = self.view(name), self.side(name, narrow)
        copy = Relocation(SCRATCHPAD, self.scratch.take(math.prod(view.shape) * F32))
        copy_view = View(0, view.shape, dense_strides(view.shape, F32))
        to_f32 = self.kernels.move(src=self.buffer_type(narrow))
        second = changed(first, address=copy, move=to_f32)
        second.by_outer, second.by_row, second.by_channel = copy_view.strides
        if tensor_type == "real":  # the integers are summed, and their shifts with them
            first.move = to_f32
            first.quantizer = changed(first.quantizer, shift=2 * first.quantizer.shift)
        move = self.kernels.move(tensor_type)
        self.after[0].append(Copy(Relocation(name), view, copy, copy_view, move, adds=True, quantizer=first.quantizer))
        return second

    def group(self, matrix: Matrix, planes: int, most_bytes: int = 1 << 50) -> Size:
        """How many blocks to multiply at a time: enough for the widest tile, yet so few that the results stay in L1."""
        rows, caches = self.partition.rows, self.choices.machine.caches
        granule = MAX_TILE_STRIPS // math.gcd(MAX_TILE_STRIPS, matrix.planes)
        # AMX takes a quarter of a microsecond to start again after a kernel, so it goes on for longer.
        result_bytes = caches.l2 // 16 if self.choices.isa.amx else caches.l1 // 2
        most_strips = least(most_bytes // matrix.by_strip, result_bytes // BLOCK // rows)
        in_slices = rows * (matrix.depth * F32) > caches.l2 // 2  # of the operand, each to be used many times
        return most(1, choose(in_slices, 8 * MAX_TILE_STRIPS, most_strips) // (granule * planes)) * granule

    def matrix(self, section: Section, rows: Size) -> Matrix:
        """The record of one product's weights. ``rows`` is the most that its left operand has."""
        name = section.weights.tensor
        offset, shape, strides = self._sections[name][section]
        by_layer, by_direction, by_block, by_plane, *_ = strides
        _, _, _, planes, row_groups, _, group_rows = shape
        record = new(Matrix, address=self._weights[name].shifted(offset), by_layer=by_layer, by_direction=by_direction)
        if section.transposed:  # the planes lie one after another within a strip
            record = changed(record, by_strip=by_block, planes=1, depth=planes * row_groups * group_rows)
        else:
            record = changed(record, by_strip=by_plane, planes=planes, depth=section.weights.shape[1])
        if self._is_plain(name):
            record.plain = self._plain(record, section)
        self.add_tiles(record, self.choices.dots[name], rows)
        return record

    def add_tiles(self, matrix: Matrix, dot: Dot, rows: Size) -> None:
        """Gives a matrix a dot's tiles, and room to convert ``rows`` rows of its operand if they take another type."""
        matrix.tiles = self._tiles(dot)
        if dot.operand != "f32" and self.choices.narrow_type == "f32":
            matrix.convert = self.kernels.convert(dot)
            matrix.operand_pitch = pitch(dot.operand_bytes(matrix.depth), 1)
            matrix.operand = self.private.take(rows * matrix.operand_pitch) + ROW_HEADER

    def _tiles(self, dot: Dot) -> Tiles:
        """The tiles of a dot. L2 holds the left operand in one half, and this panel and the next in a quarter."""
        l2 = self.choices.machine.caches.l2
        weight_size = dot.weave.stored.itemsize
        tiles = new(
            Tiles,
            table=self.kernels.tile_table(dot),
            max_rows=dot.max_rows,
            lone_rows=dot.lone_rows,
            panel_bytes=l2 // 16 if dot.isa.amx else 0,
            max_depth=max(64, l2 // 8 // (dot.strips(dot.max_rows) * strips.WIDTH * weight_size)),
            cached_bytes=l2 // 2,
            operand_size=dot.operand_size,
            weight_size=weight_size,
        )
        if dot.weave.stored == "s8":  # in one slice, so that the sums stay exact
            tiles.max_depth = precision.MAX_INT8_DEPTH
        if self.quantizer:
            # The whole part of the shift comes off the exact sums, and only its fraction off the rounded ones.
            whole = round(min(max(self.quantizer.shift, self.quantizer.low), self.quantizer.high))
            tiles.centre = whole + self.choices.lift
            tiles.offset = whole - self.quantizer.shift
            tiles.scale = 1 / precision.data_qparams(self.operation.attr).scale
        return tiles

    def _is_plain(self, name: str) -> bool:
        """Whether a matrix comes unpacked and is multiplied in f32, so that a call need not always pack it whole."""
        return bool(self.choices.layouts[name].strides) and self.choices.dots[name].weave.stored == "f32"

    def _is_read_in_place(self, name: str) -> Size:
        """Whether a plain matrix is never packed. That changes the order of sums, so the threads must not decide it."""
        dense = all(F32 in section.through(self.strides(name))[1:] for section in self._sections[name])
        return dense & equal(self.extent.steps, 1) & (self.extent.batch <= _FEW_ROWS)

    def _is_read_once(self, name: str) -> Size:
        """Whether a call reads a plain matrix once. To pack it first would only send it through memory twice more."""
        program, division = self.program, self.partition
        recurs = any(product.weights.tensor == name for product in program.products(program.step))
        one_product = self.extent.steps <= (1 if recurs else division.chunk)
        one_reader = division.teams_per_direction * division.rounds < 2
        return (one_product & one_reader) | self._is_read_in_place(name)

    def _plain(self, matrix: Matrix, section: Section) -> Plain:
        """The record of plain weights. At most one of ``in_place`` and ``blocks`` is set, and neither if packed."""
        name = section.weights.tensor
        _, rows, _, columns = section.weights.shape
        strides = self.strides(name)
        record = new(Plain, planes=section.planes, rows=rows, columns=columns)
        record.address = Relocation(name, section.weights.offset(strides))
        record.by_layer, record.by_direction = strides[:2]
        record.by_plane, record.by_row, record.by_column = section.through(strides)
        record.padded_rows = matrix.depth // section.planes if section.transposed else rows
        record.in_place = self._is_read_in_place(name)
        record.kernel = self.kernels.plain_product(dense_rows=record.by_column == F32)
        packs_by_groups = self._is_read_once(name) & (1 - record.in_place)
        record.blocks = choose(packs_by_groups, self.group(matrix, matrix.planes, _PLAIN_BYTES), 0)
        record.buffer = self.private.take(record.blocks * (matrix.planes * matrix.by_strip))
        return record

    def _packed(self, name: str) -> Relocation:
        """Where a matrix lies packed: in the caller's tensor, or in the scratchpad once ``before`` has run."""
        packed = self.choices.packed[name]
        if self.choices.layouts[name] == packed:
            return Relocation(name)
        needed = 1 - self._is_read_once(name) if self._is_plain(name) else 1
        target = Relocation(SCRATCHPAD, self.scratch.take(needed * packed.size))
        copies = packing.copies(self.kernels, Relocation(name), self.strides(name), packed, target, self.zeros)
        self.before += [copy._replace(copies=needed) for copy in copies]
        return target
