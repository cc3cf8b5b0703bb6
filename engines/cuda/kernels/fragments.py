"""A warp's share of a product, for every data type: on tensor cores, or with FMAs for strict f32.

Both operands are rows of 64-byte chunks. Lane 4g + q takes quarter q of a chunk of row g in one load, which is two
fragments of ``mma``: the order of the terms of a sum is free, as long as both operands keep the same one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rnnl.engines.codegen.values import F32, I32, Value, Variable
from rnnl.engines.contract.precision import RANGES
from rnnl.engines.cuda.kernels.intrinsics import exchange, mma, to_tf32
from rnnl.engines.cuda.kernels.trace import GpuFunction

UNITS, COLUMNS = 16, 8  # of a tile of results
QUARTER = 16  # bytes

Words = Sequence[Value]


def zeros(k: GpuFunction, kind: str, count: int) -> list[Variable]:
    return [Variable(k.constant(I32 if kind in RANGES else F32, 0)) for _ in range(count)]


def prepared(kind: str, words: Words) -> Words:
    """Loaded words, as the product takes them."""
    if kind == "f32":
        return [word.cast("bitcast", F32) for word in words]
    return [to_tf32(word) for word in words] if kind == "tf32" else words


def add_dot(total: Variable, a: Words, b: Words) -> None:
    for left, right in zip(a, b):
        total.value += left * right


def add_tile(kind: str, totals: Sequence[Variable], low: Words, high: Words, b: Words) -> None:
    """``low`` and ``high`` are rows g and g + 8. The lane's totals are those rows at columns 2q and 2q + 1."""
    sums = [total.value for total in totals]
    for i in (0, 2):
        sums = mma(kind, (low[i], high[i], low[i + 1], high[i + 1]), b[i : i + 2], sums)
    for total, value in zip(totals, sums):
        total.value = value


class Position(NamedTuple):
    unit: Value
    column: Value


def positions(k: GpuFunction, columns: int = COLUMNS) -> list[Position]:
    """Where a lane's results lie in a tile. With one column, the odd lanes repeat the even ones."""
    g, q = k.lane >> 2, k.lane & 3
    if columns == 1:
        return [Position(g + (q >> 1) * 8, q.like(0))]
    return [Position(g + half, q * 2 + column) for half in (0, 8) for column in (0, 1)]


class PlaneSums:
    """One tile for each plane. In f32 a lane sums its quarters for all the columns, so that no weight is read twice."""

    def __init__(self, k: GpuFunction, kind: str, planes: int, columns: int = COLUMNS) -> None:
        self._k = k
        self._kind = kind
        self._columns = columns
        self._totals = [zeros(k, kind, 2 * columns if kind == "f32" else 4) for _ in range(planes)]

    def add(self, weights: Sequence[Sequence[Words]], operand: Callable[[Value], Words]) -> None:
        """One chunk: the low and the high row of each plane's weights, and a loader of the operand's columns."""
        if self._kind != "f32":
            b = prepared(self._kind, operand(self._k.lane >> 2))
            for totals, (low, high) in zip(self._totals, weights):
                add_tile(self._kind, totals, low, high, b)
            return
        for column in range(self._columns):
            b = prepared("f32", operand(self._k.constant(I32, column)))
            for totals, halves in zip(self._totals, weights):
                for half, a in enumerate(halves):
                    add_dot(totals[2 * column + half], a, b)

    def results(self) -> list[tuple[Value, ...]]:
        """The planes' sums at each of the lane's places."""
        planes = [[total.value for total in totals] for totals in self._totals]
        return list(zip(*(map(self._across_quarters, planes) if self._kind == "f32" else planes)))

    def _across_quarters(self, sums: list[Value]) -> list[Value]:
        for distance in (2, 1):  # each round, a lane hands over the half that it will not keep
            upper = (self._k.lane & distance) > 0
            half = len(sums) // 2
            pairs = zip(sums[:half], sums[half:]) if half else [(sums[0], sums[0])]
            sums = [upper.select(high, low) + exchange(upper.select(low, high), distance) for low, high in pairs]
        return sums[::2] + sums[1::2]
