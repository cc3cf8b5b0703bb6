"""Products of a few rows with f32 weights as the caller has them, where packing would cost more than it saves.

Both kernels compute C = A·B or C += A·B. A strided B has contiguous columns, and takes any A. A dotted B has a
contiguous depth, and so has A; its C must have room for whole blocks. Neither's sums depend on the size of a tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.signatures import ProductCall
from rnnl.engines.cpu.codegen import tails
from rnnl.engines.cpu.codegen.emit import F32, I32, Function, Value, Variable, vector
from rnnl.engines.cpu.target.isa import Isa

_DEPTH_SLICE = 16  # rows of a strided B that are read side by side, which the prefetchers can follow
_UNSLICED = 64  # so that a gradient of a few slots is written once
_DOTTED_COLUMNS = 8


class _Product:
    def __init__(self, isa: Isa) -> None:
        self.f = Function(ProductCall, isa=isa)
        self.given = self.f.given
        self.lanes = isa.lanes
        self.type = vector(F32, isa.lanes)
        self.accumulators = 16 if isa.accumulators >= 16 else 8

    def row_tiles(self) -> Iterator[tuple[int, Value]]:
        """Yields within one loop for each height."""
        done: Value | int = 0
        for height in (4, 2, 1):
            with self.f.loop(done, self.given.rows & -height, height) as row:
                yield height, row
            done = self.given.rows & -height

    def result(self, row: Value, column: Value) -> Value:
        c = self.given.c
        return c.address + row * c.by_row + (column >> 4) * c.by_column + (column & WIDTH - 1) * 4  # type: ignore[no-any-return]

    def tail(self, count: Value) -> tails.Tail:
        numbers, count = self.f.constant(vector(I32, self.lanes), range(self.lanes)), count.at_most(self.lanes)
        real = numbers < count.cast("trunc", I32).splat(self.lanes)
        return tails.Masked(real) if self.f.isa.masks else tails.Unmasked(count, real)

    def load(self, address: Value) -> Value:
        return address.load(self.type)


def emit_strided(isa: Isa) -> str:
    p = _Product(isa)
    f = p.f
    a, b, _, _, columns, depth, adds = p.given
    size = (depth > _UNSLICED).select(depth.like(_DEPTH_SLICE), _UNSLICED)
    with f.loop(0, depth.at_least(1), size) as first:
        last = (first + size).at_most(depth)
        continues = (first + adds) > 0
        for height, row in p.row_tiles():
            widest = min(4, p.accumulators // height)
            whole = columns & -(widest * p.lanes)
            vectors = whole if isa.masks else columns & -p.lanes  # without masks, a tail is dear
            single_vectors = [] if isa.masks else [(whole, vectors, 1)]
            spans = [(0, whole, widest), *single_vectors, (vectors, columns, 1)]
            for start, stop, count in spans:
                with f.loop(start, stop, count * p.lanes) as column:
                    tail = p.tail(columns - column) if stop is columns else None
                    load, store = (tail.load, tail.store) if tail else (p.load, Value.store)
                    targets = {
                        (r, v): p.result(row + r, column + v * p.lanes) for r in range(height) for v in range(count)
                    }
                    sums = {key: Variable(f.constant(p.type, 0)) for key in targets}
                    with f.when(continues):
                        for key, target in targets.items():
                            sums[key].value = load(target)
                    with f.loop(first, last) as k:
                        right = [load(b.address + k * b.by_row + (column + v * p.lanes) * 4) for v in range(count)]
                        for r in range(height):
                            left = (a.address + (row + r) * a.by_row + k * a.by_column).load(F32).splat(p.lanes)
                            for v in range(count):
                                sums[r, v].value += left * right[v]
                    for key, target in targets.items():
                        store(target, sums[key].value)
    return f.source()


def emit_dotted(isa: Isa) -> str:
    p = _Product(isa)
    f = p.f
    a, b, _, _, columns, depth, adds = p.given
    whole = depth & -p.lanes
    with f.loop(0, columns, _DOTTED_COLUMNS) as group:
        for height, row in p.row_tiles():
            count = min(_DOTTED_COLUMNS, p.accumulators // height, p.lanes)
            with f.loop(group, group + _DOTTED_COLUMNS, count) as column:
                lefts = [a.address + (row + r) * a.by_row for r in range(height)]
                rights = [b.address + (column + c).at_most(columns - 1) * b.by_column for c in range(count)]
                sums = [[Variable(f.constant(p.type, 0)) for _ in rights] for _ in lefts]
                with f.loop(0, whole, p.lanes) as k:
                    _add_products(sums, lefts, rights, k, p.load)
                with f.when(whole < depth):
                    _add_products(sums, lefts, rights, whole, p.tail(depth - whole).load)
                for r, totals in enumerate(sums):
                    target = p.result(row + r, column)
                    values = _across_lanes([total.value for total in totals])
                    target.store((adds > 0).select(values + target.load(values.type), values))
    return f.source()


def _add_products(
    sums: list[list[Variable]],
    lefts: Sequence[Value],
    rights: Sequence[Value],
    k: Value,
    load: Callable[[Value], Value],
) -> None:
    rows = [load(left + k * 4) for left in lefts]
    for position, right in enumerate(rights):
        column = load(right + k * 4)
        for totals, values in zip(sums, rows):
            totals[position].value += values * column


def _across_lanes(vectors: list[Value]) -> Value:
    """The sums of some vectors' lanes, side by side. Each time, the lanes that are still to be added are halved."""
    count, each = len(vectors), vectors[0].type.count
    while each > 1:
        pairs = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], vectors[0])]
        lanes = min(len(vectors), 2) * vectors[0].type.count
        low = [lane for lane in range(lanes) if lane % each < each // 2]
        high = [lane + each // 2 for lane in low]
        vectors = [one.shuffle(low, other) + one.shuffle(high, other) for one, other in pairs]
        each //= 2
    assert vectors[0].type.count == count
    return vectors[0]
