"""Frame: the memory of one call for one T and N, and how the caller's tensors and weights are reached from it."""

from __future__ import annotations

import math
import sys

from rnnl.descriptors.memory_desc import byte_strides
from rnnl.descriptors.rnn_desc import concrete, is_output
from rnnl.descriptors.tensors import Extent, is_sequence, role_of
from rnnl.engines.cpu import packing
from rnnl.engines.cpu.choices import Choices
from rnnl.engines.cpu.dots import ROW_HEADER, Dot
from rnnl.engines.cpu.isa import MAX_TILE_STRIPS
from rnnl.engines.cpu.kernels import Kernels
from rnnl.engines.cpu.launches import FILLER, SCRATCHPAD, ZEROS, Arena, Copy, Launches, Place
from rnnl.engines.cpu.partition import divide_up, partition
from rnnl.engines.cpu.records import BLOCK, F32, Exchange, Matrix, Plain, Quantizer, Tiles
from rnnl.engines.runtime import precision, strips
from rnnl.engines.runtime.strips import Section, View, dense_strides, round_up

_PLAIN_BYTES = 64 << 10  # of weights that are packed on the way: a small part of L2


def pitch(count: int, size: int = F32) -> int:
    """A row stride of an odd number of cache lines, so that consecutive rows fall into different sets."""
    return (divide_up(count * size, BLOCK) | 1) * BLOCK


class Frame:
    def __init__(self, choices: Choices, extent: Extent, kernels: Kernels) -> None:
        self.choices, self.extent, self.kernels, self.operation = choices, extent, kernels, choices.operation
        # Without steps, rows matter only if their states are to be handed on.
        states = self.operation.backward.states if self.operation.is_backward else self.operation.forward.states
        self.batch = extent.batch if extent.steps or any(it.target in choices.layouts for it in states) else 0
        self.partition = partition(choices.work, extent._replace(batch=self.batch), choices.machine)
        self.slots = self.partition.rows * self.partition.chunk
        self.tasks = self.partition.spread.shares * self.partition.spread.parts
        self.launches, self.team, self.private = Launches(), Arena(), Arena()
        limits = precision.RANGES.get(self.operation.data_type)
        self.quantizer = Quantizer(*precision.data_qparams(self.operation.attr), *limits) if limits else None
        self.plain_integers: dict[str, int] = {}  # s8 matrices that the caller is to pack, and where in the scratchpad
        self.before: list[Copy] = []
        self.after: list[list[Copy]] = [[]]  # in rounds, as those of one round must not overlap
        self._weights = {name: self._packed(name) for name in choices.packed if not self._is_read_once(name)}
        self._sections = {name: strips.strips_of(it).views(it.dims) for name, it in choices.packed.items()}

    def view(self, name: str) -> View:
        layout = concrete(name, self.choices.layouts[name], self.extent)
        return View(0, layout.dims, byte_strides(layout))

    def strides(self, name: str) -> tuple[int, ...]:
        """Of a state or a weight, from the layer and the direction on."""
        return self.operation.strides(concrete(name, self.choices.layouts[name], self.extent))

    def side(self, name: str, narrow: bool = False) -> str:
        """A tensor's type, as a move knows it. An absent one is zeros of f32."""
        data_type = self.choices.layouts[name].data_type if name in self.choices.layouts else "f32"
        return "real" if self.quantizer and narrow and data_type == "f32" else str(data_type)

    def exchange(self, record: Exchange, name: str, start: int, narrow: bool, writes: bool) -> None:
        """Of a sequence or a state, from channel ``start`` on."""
        choices, side = self.choices, self.side(name, narrow)
        held, record.held_size = (choices.held, choices.held_size) if narrow else ("f32", F32)
        record.move = self.kernels.move(side, held) if writes else self.kernels.move(held, side)
        record.quantizer, record.by_channel = self.quantizer or Quantizer(), F32
        self.launches.link(record, "blank", Place(FILLER if narrow else ZEROS))
        if name not in choices.layouts:
            if not writes:
                self.launches.link(record, "address", Place(ZEROS))
            return
        if is_sequence(name):
            _, dims, (record.by_outer, record.by_row, record.by_channel) = self.view(name)
            desc, of_output = self.operation.desc, role_of(name) == "dst_layer"
            record.repeats = of_output and "masked_output_repeat" in desc.flags
            if of_output and desc.direction == "bidirectional_concat":
                record.by_direction = dims[-1] // 2 * record.by_channel
        else:
            record.by_outer, record.by_direction, record.by_row, record.by_channel = self.strides(name)
        self.launches.link(record, "address", Place(name, start * record.by_channel))

    def summand(self, first: Exchange, second: Exchange, name: str, narrow: bool) -> None:
        """The second direction's part of an output goes to the scratchpad, and is added to the first's at the end."""
        assert is_output(self.operation.desc, name)
        view, side = self.view(name), self.side(name, narrow)
        strides = dense_strides(view.shape, F32)
        place = Place(SCRATCHPAD, self.launches.scratch.take(math.prod(view.shape) * F32))
        second.move, second.held_size = self.kernels.move(src=self.choices.held if narrow else "f32"), first.held_size
        second.buffer, second.layer, second.repeats = first.buffer, first.layer, first.repeats
        second.by_outer, second.by_row, second.by_channel = strides
        self.launches.link(second, "address", place)
        self.launches.link(second, "blank", Place(FILLER if narrow else ZEROS))
        if side == "real":  # the integers are summed, and their shifts with them
            first.move = second.move
            first.quantizer.shift *= 2
        parts, move = View(0, view.shape, strides), self.kernels.move(side)
        self.after[0].append(Copy(Place(name), view, place, parts, move, True, quantizer=first.quantizer))

    def group(self, matrix: Matrix, planes: int, most_bytes: int = sys.maxsize) -> int:
        """Few enough blocks that their results are still in L1 for the kernel, yet enough for the widest tile."""
        rows, caches = self.partition.rows, self.choices.machine.caches
        granule = MAX_TILE_STRIPS // math.gcd(MAX_TILE_STRIPS, matrix.planes)
        most_strips = min(most_bytes // matrix.by_strip, caches.l1 // 2 // (rows * BLOCK))
        if rows * matrix.depth * F32 > caches.l2 // 2:  # the operand comes in slices, each to be used many times
            most_strips = 8 * MAX_TILE_STRIPS
        return max(1, most_strips // (granule * planes)) * granule

    def matrix(self, record: Matrix, section: Section, rows: int) -> None:
        """``rows`` is the most that its left operand has."""
        name = section.weights.tensor
        offset, shape, strides = self._sections[name][section]
        record.by_layer, record.by_direction = strides[:2]
        if section.transposed:  # the planes lie one after another within a strip
            record.by_strip, record.planes, record.depth = strides[2], 1, shape[3] * shape[4] * shape[6]
        else:
            record.by_strip, record.planes, record.depth = strides[3], shape[3], section.weights.shape[1]
        if name in self._weights:
            self.launches.link(record, "address", self._weights[name].shifted(offset))
        else:
            self._read_plain(record, section)
        self.tiles(record, self.choices.dots[name], rows)

    def tiles(self, record: Matrix, dot: Dot, rows: int) -> None:
        # L2 holds the left operand in one half, and the current strips and the next in a quarter.
        l2, size = self.choices.machine.caches.l2, dot.weave.stored.itemsize
        max_depth = max(64, l2 // 8 // (dot.strips(dot.max_rows) * strips.WIDTH * size))
        if dot.weave.stored == "s8":  # in one slice, so that the sums stay exact
            max_depth = precision.MAX_INT8_DEPTH
        table = self.kernels.tile_table(dot)
        record.tiles = Tiles(
            table, dot.max_rows, dot.lone_rows, dot.row_multiple, max_depth, l2 // 2, dot.operand_size, size
        )
        if quantizer := self.quantizer:
            # The whole part of the shift comes off the exact sums, and only its fraction off the rounded ones.
            tiles, whole = record.tiles, round(min(max(quantizer.shift, quantizer.low), quantizer.high))
            tiles.centre, tiles.offset = whole + self.choices.lift, whole - quantizer.shift
            tiles.scale = 1 / precision.data_qparams(self.operation.attr).scale
        if dot.operand != "f32" and self.choices.held == "f32":
            record.convert = self.kernels.convert(dot)
            record.operand_pitch = dot.operand_pitch(record.depth)
            record.operand = self.private.take(round_up(rows, dot.row_multiple) * record.operand_pitch) + ROW_HEADER

    def _is_read_once(self, name: str) -> bool:
        """Then to pack the whole of a plain matrix first would only send it through memory twice more."""
        operation, split = self.operation, self.partition
        if not self.choices.layouts[name].strides or self.choices.dots[name].weave.stored != "f32":
            return False
        self.kernels.loop("transfer")  # so that no other T or N has anything to compile
        program = operation.backward if operation.is_backward else operation.forward
        recurs = any(product.weights.tensor == name for product in program.products(program.step))
        return self.extent.steps <= (1 if recurs else split.chunk) and split.splits * split.sweeps == 1

    def _read_plain(self, record: Matrix, section: Section) -> None:
        name, (_, rows, _, columns), planes = section.weights.tensor, section.weights.shape, section.planes
        record.by_layer, record.by_direction, *_ = strides = self.strides(name)
        group = self.group(record, record.planes, _PLAIN_BYTES)
        buffer = self.private.take(group * record.planes * record.by_strip)
        padded_rows = record.depth // planes if section.transposed else rows
        record.plain = Plain(group, buffer, planes, rows, padded_rows, columns, *section.through(strides))
        self.launches.link(record, "address", Place(name, section.weights.offset(strides)))

    def _packed(self, name: str) -> Place:
        layout, target = self.choices.layouts[name], self.choices.packed[name]
        if layout == target:
            return Place(name)
        place = Place(SCRATCHPAD, self.launches.scratch.take(target.size))
        if layout.data_type == "s8":
            self.plain_integers[name] = place.offset
        else:
            self.before += packing.copies(self.kernels, Place(name), self.strides(name), target, place)
        return place
