"""The tiles on vector registers: C = A·B for a few rows of A and a few strips of B.

All of C stays in registers while k runs down the depth. The three kinds differ only in how A reaches the
instruction. Each element of C is summed in the order of k, so a result does not depend on the size of the tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.records import BLOCK
from rnnl.engines.cpu.codegen import formats
from rnnl.engines.cpu.codegen.emit import F32, I8, I16, I64, Value, Variable, emitter_of, vector
from rnnl.engines.cpu.codegen.tile import Column, Sums, Tile
from rnnl.engines.cpu.target.dots import Dot


def instruction(dot: Dot) -> Callable[[Value, Value, Value], Value]:
    """The emitter of the instruction that adds the product of two registers to a third."""
    return getattr(emitter_of(dot.isa), dot.instruction.name)  # type: ignore[no-any-return]


class _Addresses:
    """Evenly spaced addresses that move on together. ``sharing`` of them are reached from one register.

    Given an index to follow, LLVM keeps a register for each address, and spills them.
    """

    def __init__(self, first: Value, spacing: Value, count: int, sharing: int) -> None:
        self._bases = [Variable(first + spacing * index) for index in range(0, count, sharing)]
        self._spacing = spacing
        self._count = count
        self._sharing = sharing

    @property
    def first(self) -> Value:
        return self._bases[0].value

    @contextmanager
    def step(self, size: int) -> Iterator[list[Value]]:
        """Gives the addresses, and afterwards moves them on."""
        bases = [base.value for base in self._bases]
        yield [base + self._spacing * index for base in bases for index in range(self._sharing)][: self._count]
        for variable, base in zip(self._bases, bases):
            variable.value = (base + size).pinned(in_order=True)


class VectorTile(Tile):
    """A tile that copies each word of A into all the lanes of a register."""

    sharing = 3  # rows of A that are reached from one address

    def emit(self, depth: Value) -> None:
        with self.repeats():
            self._emit_once(depth)

    def _emit_once(self, depth: Value) -> None:
        """Emits one tile: a loop of long turns, one of single groups of k, an odd last k, and the stores."""
        f = self.f
        stored, group, _ = self.dot.weave
        self.sums = {key: Variable(f.constant(self.sum_type, 0)) for key in self._keys()}
        if self.rows > 2 and stored != "s8":
            with f.when(self.adds > 0):  # to a gradient, which is far away; its rows may start in the middle of a line
                for _, _, address in self.addresses(range(self.rows), self.columns[:: WIDTH // self.lanes]):
                    (address + (BLOCK - 1)).prefetch(3)
        # What follows a row may be NaN. An f32 operand is taken one k at a time for that, even against pairs.
        self.step = 1 if self.dot.operand == "f32" else group
        self.left = _Addresses(self.a, self.a_row, self.rows, self.sharing)
        self.right = _Addresses(self.strips[0], self.b_strip, len(self.strips), sharing=1)
        stop = self.padded_depth if stored == "s8" else depth
        turn = self._turn_bytes() // self.by_k
        with self._until(stop & -turn):
            # Its branch comes first: LLVM would move the products past it, and spill their operands.
            if 2 < self.rows <= self.dot.max_rows:  # others never share their strips with another tile
                self.prefetch(self._turn_bytes())
            self._advance(turn, self.lookahead if self.rows > 2 and stored == "f32" else 0)
        with self._until(stop & -group):
            self._advance(group)
        if stored == "bf16":
            with f.when((stop & 1) > 0):
                self._advance(1)
        self.deliver(range(self.rows), self._totals(), self.footer)

    def _keys(self) -> list[tuple[int, Column]]:
        """The row and the column of each register of sums."""
        return [(row, column) for row in range(self.rows) for column in self.columns]

    def _totals(self) -> Sums:
        return {key: total.value for key, total in self.sums.items()}

    def _turn_bytes(self) -> int:
        """The bytes of each strip that one turn of the main loop reads.

        A core shared with another thread is short of instructions, so the loop's own must be few. But longer turns
        take longer to compile, which the tiles for a product's last few strips would not repay.
        """
        if self.rows <= 2 or len(self.strips) < self.dot.strips(self.rows) or not self.dot.isa.features:
            return 2 * BLOCK
        return 8 * BLOCK if self.lanes == 8 and self.dot.weave.stored == "f32" else 4 * self.step * self.by_k

    def _until(self, k: Value) -> AbstractContextManager[None]:
        end = self.a + k * self.dot.operand_size
        return self.f.repeat(lambda: self.left.first < end)

    def _advance(self, count: int, lookahead: int = 0) -> None:
        """Emits the products of the next ``count`` values of k."""
        with self.left.step(count * self.dot.operand_size) as rows, self.right.step(count * self.by_k) as strips:
            self._products(rows, strips, count, lookahead)

    def _products(self, rows: list[Value], strips: list[Value], count: int, lookahead: int) -> None:
        for k in range(0, count, self.step):
            self._multiply(rows, strips, k, alone=count < self.step)
            if lookahead:
                for strip in strips:
                    (strip + (k * self.by_k + lookahead)).prefetch(3)

    def _multiply(self, rows: list[Value], strips: list[Value], k: int, alone: bool) -> None:
        """Emits the products of one step of k. ``alone`` marks the last k of an odd depth, which has no partner."""
        size = self.dot.operand_size
        word_type = F32 if self.dot.operand == "f32" else ir.IntType(8 * self.step * size)
        product = instruction(self.dot)
        left: dict[int, Value] = {}
        right: dict[Column, Value] = {}
        # Whichever side is smaller waits in registers, and the other passes through one.
        for row, column in self.sums if self.rows > len(self.columns) else sorted(self.sums, key=lambda key: key[1]):
            if column not in right:
                right[column] = self._weights(strips[column[0]], k, column[1])
            if row not in left:
                word = (rows[row] + k * size).load(word_type)
                left[row] = (word & 0xFFFF if alone else word).splat(self.lanes)
            self.sums[row, column].value = product(self.sums[row, column].value, left[row], right[column])

    def _weights(self, strip: Value, k: int, lane: int) -> Value:
        """One register of B, from a lane of a strip on, as the instruction takes it."""
        stored, group, _ = self.dot.weave
        address = strip + (k // group * group * self.by_k + lane * group * stored.itemsize)
        if self.dot.operand == "s16":
            return address.load(vector(I8, 2 * self.lanes)).cast("sext", I16)
        if group == 1:
            return formats.widened(address.load(vector(formats.ELEMENTS[stored], self.lanes)), stored)
        if self.dot.operand == "f32" and k % 2:
            self.f.forget_memory()  # to load the pair again is cheaper than to keep it in a register
        words = address.load(vector(ir.IntType(8 * group * stored.itemsize), self.lanes))
        if self.dot.operand == "f32":  # a bf16 is the high half of an f32
            return (words & -0x10000 if k % 2 else words << 16).cast("bitcast", F32)
        return words


class LaneTile(VectorTile):
    """A tile for instructions that multiply by one lane of a register. A turn loads a register from each row of A.

    At the full height, 24 of Arm's registers have the sums, six have A, and B passes through the other two.
    """

    sharing = 1

    def _turn_bytes(self) -> int:
        return self.lanes * 4 // self.dot.operand_size * self.by_k

    def _products(self, rows: list[Value], strips: list[Value], count: int, lookahead: int) -> None:
        if count < self.lanes * self.step:  # the end of a row, after which there may be no memory
            super()._products(rows, strips, count, 0)
            return
        registers = [row.load(self.sum_type) for row in rows]  # a lane of A is as wide as a sum
        for lane in range(self.lanes):
            self._accumulate([words.shuffle([lane] * self.lanes) for words in registers], strips, lane * self.step)

    def _accumulate(self, lefts: list[Value], strips: list[Value], k: int) -> None:
        product = instruction(self.dot)
        columns = list(dict.fromkeys(column for _, column in self.sums))
        together = 1 if self.step < self.dot.weave.group else 2  # to take a pair of bf16 apart needs a register
        for first in range(0, len(columns), together):
            right = {(n, lane): self._weights(strips[n], k, lane) for n, lane in columns[first : first + together]}
            for column, weights in right.items():
                for row, left in enumerate(lefts):
                    self.sums[row, column].value = product(self.sums[row, column].value, left, weights)


class PairTile(LaneTile):
    """A tile for an instruction that multiplies two rows by two columns, 8 bytes deep. An odd row pairs with itself."""

    def _keys(self) -> list[tuple[int, Column]]:
        columns = [(strip, lane + half) for strip, lane in self.columns for half in (0, 2)]
        return [(pair, column) for pair in range((self.rows + 1) // 2) for column in columns]

    def _totals(self) -> Sums:
        totals: Sums = {}
        for row in range(self.rows):
            for strip, lane in self.columns:
                first, second = (self.sums[row // 2, (strip, lane + half)].value for half in (0, 2))
                totals[row, (strip, lane)] = first.shuffle([row % 2 * 2 + n for n in (0, 1, 4, 5)], second)
        return totals

    def _products(self, rows: list[Value], strips: list[Value], count: int, lookahead: int) -> None:
        steps = count // self.step
        in_order = emitter_of(self.dot.isa).in_order
        pairs = []
        for first in range(0, self.rows, 2):
            both = [row.load(vector(I64, steps)) for row in rows[first : first + 2]]
            pairs.append([in_order(both[0].shuffle([step, steps + step], both[-1])) for step in range(steps)])
        for step, lefts in enumerate(zip(*pairs)):
            self._accumulate(list(lefts), strips, step * self.step)

    def _weights(self, strip: Value, k: int, lane: int) -> Value:
        return (strip + (k * self.by_k + lane * self.step)).load(vector(I64, 2))
