"""The tiled product, for the inputs of all steps at once and for the gradients of the inputs and the weights."""

from __future__ import annotations

from typing import Any, NamedTuple

from rnnl.engines.codegen.elementary import absolute
from rnnl.engines.codegen.values import F32, I32, Value, Variable
from rnnl.engines.contract.precision import SMALLEST_PEAK
from rnnl.engines.cuda.kernels import records
from rnnl.engines.cuda.kernels.fragments import COLUMNS, QUARTER, UNITS, add_dot, add_tile, positions, prepared, zeros
from rnnl.engines.cuda.kernels.intrinsics import exchange, load_number, store_number
from rnnl.engines.cuda.kernels.regions import ABSENT, CHUNK, Region
from rnnl.engines.cuda.kernels.schedule import Selected, Selection
from rnnl.engines.cuda.kernels.trace import WARP, GpuFunction

SIDES = (64, 128)  # of a block's square of results
ROWS_A_BLOCK = 4  # of the kernel that quantizes

_WARP_COLUMNS = 32


class Compensation(NamedTuple):
    """What turns the s32 sums of a product into real numbers."""

    weight_units: Region  # (D, columns): the real value of a weight's integer 1
    totals: Region  # likewise: the sums of the weights, for an operand with a shift
    row_units: Region  # (D, rows): the real value of the operand's integer 1
    shift: float


EXACT = Compensation(ABSENT, ABSENT, ABSENT, 0.0)  # for a product of floats


def real_sum(k: GpuFunction, raw: Value, how: Any, direction: Value, row: Value, column: Value) -> Value:
    if raw.type == F32:
        return raw
    scale, total = (k.load(each[direction, column], F32, constant=True) for each in (how.weight_units, how.totals))
    centred: Value = raw.cast("sitofp", F32) - how.shift * total
    return (centred * scale * k.load(how.row_units[direction, row], F32, constant=True)).unfused()


class ProductJob(NamedTuple):
    """out[d, part, j, i] = a[d, i] · b[d, j] over that part's chunks. Parts are added up later, in a fixed order."""

    out: Region
    a: Region
    b: Region
    a_rows: int
    b_rows: int
    chunks: int
    parts: int
    adds: int
    how: Compensation
    rows: Selection  # of b and out
    depth: Selection  # what both operands hold, followed by zeros


def product(k: GpuFunction, kind: str, side: int) -> int:
    job = records.read(k, ProductJob)
    threads = 2 * side
    b_block, a_block, plane = k.block()
    direction, part = plane // job.parts, plane % job.parts
    per_chunk = job.chunks.like(1) << job.b.chunk_bits
    chunks = (Selected(k, job.depth, direction, job.chunks * per_chunk).count + per_chunk - 1) // per_chunk
    b_rows = Selected(k, job.rows, direction, job.b_rows)
    share = (chunks + job.parts - 1) // job.parts
    first = part * share
    stop = (b_block * side < b_rows.count).select((part * share + share).at_most(chunks), 0)

    # FMAs read one quarter of eight rows at a time, which the padding spreads over the banks.
    pitch = CHUNK + QUARTER if kind == "f32" else CHUNK
    buffer_bytes = 2 * side * pitch
    shared = k.shared(2 * buffer_bytes)
    quarter = (k.thread & 3) * QUARTER
    routes = []  # of each row that this thread stages: source, stride of a chunk, place in shared memory, registers
    for operand, view in enumerate([job.a, job.b]):
        for row in (k.thread >> 2, (k.thread >> 2) + side // 2):
            if operand:
                own = b_rows[(b_block * side + row).at_most(b_rows.count - 1).at_least(0)]
            else:
                own = (a_block * side + row).at_most(job.a_rows - 1)
            source = view.row(direction, own) + quarter
            routes.append((source, view.by_chunk, (row + operand * side) * pitch + quarter, zeros(k, "s8", 4)))

    def fetch(chunk: Variable) -> None:
        with k.when(chunk.value < stop):
            for source, by_chunk, _, registers in routes:
                for variable, word in zip(registers, k.load_words(source + chunk.value * by_chunk, constant=True)):
                    variable.value = word

    a_first, b_first = (k.warp & 1) * (side // 2), (k.warp >> 1) * _WARP_COLUMNS
    a_tiles, b_tiles = range(0, side // 2, UNITS), range(0, _WARP_COLUMNS, COLUMNS)
    totals = {(i, j): zeros(k, kind, 4) for i in a_tiles for j in b_tiles}
    g, q = k.lane >> 2, k.lane & 3

    coming = Variable(first)
    fetch(coming)
    with k.loop(first, stop) as chunk:
        buffer = (chunk & 1) * buffer_bytes  # two take turns, so one barrier a chunk is enough
        for _, _, target, registers in routes:
            k.store_words(shared(buffer + target), [variable.value for variable in registers])
        k.barrier()
        coming.value = chunk + 1
        fetch(coming)  # in flight during the arithmetic
        a_start, b_start = buffer + (a_first + g) * pitch, buffer + (side + b_first) * pitch
        if kind == "f32":
            with k.loop(0, k.constant(I32, CHUNK), QUARTER) as offset:
                b_at = b_start + q * (2 * pitch) + offset
                b = {
                    j + c: prepared(kind, k.load_words(shared(b_at + (j + c) * pitch))) for j in b_tiles for c in (0, 1)
                }
                for i in range(0, side // 2, 8):
                    a = prepared(kind, k.load_words(shared(a_start + offset + i * pitch)))
                    for j, words in b.items():
                        add_dot(totals[i - i % UNITS, j - j % 2][i % UNITS // 4 + j % 2], a, words)
        else:
            b_at = b_start + g * pitch + q * QUARTER
            b = {j: prepared(kind, k.load_words(shared(b_at + j * pitch))) for j in b_tiles}
            for i in a_tiles:
                low, high = (k.load_words(shared(a_start + q * QUARTER + row * pitch)) for row in (i, i + 8))
                low_a, high_a = prepared(kind, low), prepared(kind, high)
                for j, words in b.items():
                    add_tile(kind, totals[i, j], low_a, high_a, words)

    a_first, b_first = a_first + a_block * side, b_first + b_block * side
    for j in b_tiles:
        for column in (0, 1):
            position = b_first + j + positions(k)[column].column
            with k.when(position < b_rows.count):
                row = b_rows[position]
                start = job.out[direction, part, row] + (a_first + g) * 4
                for i in a_tiles:
                    with k.when(a_first + i < job.a_rows):  # which is a multiple of 16
                        for half, total in enumerate(totals[i, j][column::2]):
                            address = start + (i + 8 * half) * 4
                            if total.value.type == F32:
                                with k.when(job.adds > 0):
                                    total.value += k.load(address, F32)
                            k.store(
                                address, real_sum(k, total.value, job.how, direction, row, a_first + g + i + 8 * half)
                            )
    return threads


class QuantizeJob(NamedTuple):
    """Each row of src[d, step], as s8 on a scale of its own."""

    dst: Region
    row_units: Region  # (D, rows): the real value of the integer 1
    src: Region
    rows: int
    columns: int


def quantize_rows(k: GpuFunction) -> int:
    job = records.read(k, QuantizeJob)
    block, direction, _ = k.block()
    with k.loop(block * ROWS_A_BLOCK + k.warp, job.rows, k.special("nctaid.x") * ROWS_A_BLOCK) as row:
        largest = Variable(k.constant(I32, 0))  # as bits, which order magnitudes and put NaN above them all
        with k.loop(k.lane, job.columns, WARP) as column:
            number = absolute(load_number(job.src[direction, k.step, row, column], "f32"))
            largest.value = largest.value.at_least(number.cast("bitcast", I32))
        for distance in (16, 8, 4, 2, 1):
            largest.value = largest.value.at_least(exchange(largest.value, distance))
        limit = largest.value.cast("bitcast", F32).at_least(SMALLEST_PEAK)
        with k.when(k.lane.equals(0)):
            k.store(job.row_units[direction, row], limit / 127)
        scale = 127 / limit
        with k.loop(k.lane, job.columns, WARP) as column:
            number = load_number(job.src[direction, k.step, row, column], "f32")
            store_number(job.dst[direction, row, column], "s8", number * scale)
    return ROWS_A_BLOCK * WARP
