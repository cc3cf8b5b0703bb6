"""The records that Python fills and compiled code reads. Addresses and strides count bytes.

A *slot* is one valid step of one row. A buffer's rows are padded to whole blocks of 16. It holds f32, unless it is
narrow and the tiles read a narrower type.
"""

import ctypes
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from rnnl.engines.contract.strips import WIDTH

F32 = 4
BLOCK = WIDTH * F32  # the bytes of a block of units
STRIDE_BYTES = 512  # a tile is told how far to prefetch for each so many bytes that it reads of a strip
TABLE_LINE = 40  # of a table of tiles: the most strips, then the kernels for one to four


class Record(ctypes.Structure):
    types: ClassVar[dict[str, Any]]  # of the fields


R = TypeVar("R", bound=type[Record])
Word = Any  # 64 bits, which a draft gives as a size, a place, or something to point at


def record(cls: R) -> R:
    types: dict[Any, Any] = {int: ctypes.c_int64, Word: ctypes.c_int64, float: ctypes.c_float}
    cls.types = {name: types.get(kind) or kind for name, kind in cls.__annotations__.items()}
    cls._fields_ = list(cls.types.items())
    return cls


def offset_of(*path: Any) -> int:
    """Of a field, or of a field of a field."""
    return sum(int(field.offset) for field in path)


@record
class Quantizer(Record):
    scale: float
    shift: float
    low: float
    high: float


@record
class Span(Record):
    """An array of records."""

    first: int
    end: int


if TYPE_CHECKING:
    Records = Any  # a Span to the loops, and a list to a draft
else:
    Records = Span

BY_ROW, BY_SLOT, BY_PREVIOUS_SLOT = range(3)


@record
class Area(Record):
    """Some plane of a buffer. It is an offset into a team's part of the scratchpad, except that a fresh one is in the
    thread's own part, one on the tape is within a step's tape, and totals have an address."""

    offset: Word
    index: int  # which of BY_ROW, BY_SLOT and BY_PREVIOUS_SLOT counts its rows
    by_team: int  # of totals
    by_layer: int
    by_owner: int
    by_row: int
    by_block: int
    by_plane: int
    width: int
    plane: int  # on the tape, whose last block has no padding, these two stand for the strides
    planes: int


@record
class Exchange(Record):
    """A caller's tensor, and the buffer that has some channels of it. ``outer`` is the time or the layer."""

    quantizer: Quantizer  # first, so that the exchange can stand for it
    address: Word  # 0 for an absent output; an absent input points at zeros
    by_outer: int
    by_direction: int
    by_row: int
    by_channel: int
    move: int  # the kernel that copies between the two
    buffer: Area
    held_size: int  # of an element in the buffer
    layer: int  # that a sequence is an input or an output of; -1 if it is read in place
    repeats: int  # it is an output, or the gradient of one, and an invalid step repeats the last
    blank: Word  # a row of what stands for 0 in the buffer


@record
class Carried(Record):
    """A state. Its buffer has what is carried from chunk to chunk, and after that, if it is a history, the slots."""

    source: Exchange
    target: Exchange
    saved: Exchange  # the checkpoints
    copy: int  # the kernel that copies within its buffer
    history: int
    restarts: int  # a reset before the first step zeroes it


@record
class Tiles(Record):
    """The tiles of one dot, and how a product is cut up for them."""

    table: int  # a line for each number of rows
    max_rows: int  # of each, where the rows take several
    lone_rows: int  # of one that takes them all
    panel_bytes: int  # of the strips that a tile runs along before the next rows have their turn; 0 if it runs down
    max_depth: int
    cached_bytes: int  # how much of the left operand stays in the cache
    operand_size: int
    weight_size: int
    centre: int  # in static int8, an operand's real value is (integer - centre + offset) * scale
    offset: float
    scale: float


@record
class Plain(Record):
    """Plain f32 weights that a call reads only once: where they lie, or packed a few blocks at a time, in the cache."""

    blocks: int  # that it packs at a time; 0 if the weights are packed already, or if there is a kernel
    buffer: int  # in the thread's own memory
    kernel: int  # that multiplies a few rows by the weights where they lie, or 0
    address: Word
    by_layer: int
    by_direction: int
    planes: int
    rows: int  # of each plane
    padded_rows: int
    columns: int
    by_plane: int
    by_row: int
    by_column: int


@record
class Matrix(Record):
    """One section of packed weights, unless they are read ``plain``."""

    address: Word
    by_layer: int
    by_direction: int
    by_strip: int
    planes: int  # of the result
    depth: int
    plain: Plain
    tiles: Tiles
    convert: int  # the kernel that prepares its left operand, or 0
    operand: int  # where, in a thread's own memory
    operand_pitch: int


@record
class ProductRecord(Record):
    matrix: Matrix
    operand: Area
    result: Area
    source: Word  # the Exchange of an input that the lowest layer may read in place, or 0
    fresh: int  # the result is [strips][rows][16] for one group of blocks
    adds: int
    late: int


@record
class StageRecord(Record):
    products: Records
    kernel: int
    ports: Word  # an array of Area
    numbers: Word  # of f32
    shifts: Word
    units: int
    group: int  # how many blocks of units go through the products before the kernel takes them
    awaited: Area  # what it writes that other threads will multiply by, if that has a width


@record
class PhaseRecord(Record):
    stages: Records
    by_rows: int


@record
class Routine(Record):
    """A Program, laid out."""

    inputs: Records  # of Exchange, as are the next three
    outputs: Records
    reverse_outputs: Records  # of the second direction
    vectors: Records
    states: Records  # of Carried
    cuts: Area  # where the resets go, if it has a width
    before: Records  # of PhaseRecord, as are the next two
    step: Records
    after: Records
    opening: Records  # of stages, whose products the first phase of the first step begins with
    backward: int
    before_phases: int
    step_phases: int  # of all a chunk's steps
    phases: int  # in all, for one layer
    by_step: int  # the phases of one step; 0 if one phase runs all the steps


@record
class Tape(Record):
    """What training keeps of each step: each stage's values as [blocks][rows][planes][16], and a stack's outputs as
    [rows][units]. That is the order in which kernels take them, so that they stream from memory."""

    address: Word
    local: int  # if set, ``address`` is a buffer that holds one chunk of one team
    by_layer: int
    by_direction: int
    by_step: int
    rows: int


@record
class Ranking(Record):
    """The valid steps of each row. Rows are ranked longest first, so those still running are always a prefix."""

    rows: int  # table by rank; 0 if every step is valid
    lengths: int  # table by rank
    starts: int  # table by rank, into ``times``
    times: int  # the valid times of each row, in order; 0 without a mask
    resets: int  # (T, N) bytes, or 0
    chunks: int


@record
class Job(Record):
    """A forward pass, and what a backward one shares with it."""

    steps: int
    batch: int
    layers: int
    reversed: int  # the first direction runs right to left
    ranking: Ranking

    splits: int
    rows: int
    chunk: int
    parts: int
    tasks: int  # of each phase
    waves: int  # above 1, each task has some layers to itself, and runs them a chunk behind the task before
    stack: Area  # the layers' inputs

    routine: Routine
    tape: Tape
    by_checkpoint: int
    zeros: Word
    copy: int  # the kernel that copies between buffers of f32

    scratch: Word
    by_team: int
    by_wave: int
    private: Word  # each thread's own part of the scratchpad
    by_thread: int


@record
class GradientPlace(Record):
    """Where the gradient of a matrix, as (L, D, inputs, planes, units), is summed. The last two axes are dense."""

    address: Word
    by_layer: int
    by_direction: int
    by_input: int
    adds: int  # what it holds at the start counts


@record
class Side(Record):
    """One operand of an OuterRecord. The first split may sum straight into the caller's tensor; each other one has
    a copy, added in at the end."""

    operand: Area
    transposed: int  # buffer: [inputs][slots]
    inputs: int
    first: GradientPlace
    others: GradientPlace
    theirs: GradientPlace  # the caller's tensor, whatever its strides
    by_plane: int
    by_unit: int
    by_split: int
    matrix: Matrix  # some strips of the gradient at a time, packed at ``address`` in the thread's own memory


@record
class OuterRecord(Record):
    """Some planes of gradients, and the operands whose transposes multiply them."""

    gradient: Area
    planes: int
    sides: Records
    in_place: int  # the kernel for a few slots, which needs nothing transposed or packed; or 0
    splits_inputs: int  # tasks divide the result by its rows, not by its units


@record
class Transposed(Record):
    source: Area
    target: int
    needed: int


@record
class BackwardJob(Record):
    forward: Job
    routine: Routine
    kept: Area  # a stack's outputs on the tape
    below: Area  # where those of the layer below go, if it has a width
    previous: Carried  # and those of the step before
    totals: Records  # of Area
    late: Records  # of stages with the late products alone
    transposes: Records
    transposed_pitch: int
    outers: Records
    pack: int  # the kernel that packs gradients as strips
    pack_multiple: int  # the depth that it pads them to; above 1, they are in pairs
    pack_blocks: int  # how many are packed at a time


@record
class Axis(Record):
    count: int
    by_dst: int
    by_src: int


@record
class Transfer(Record):
    """dst = the sum of some copies of src, for strided tensors of up to eight axes."""

    quantizer: Quantizer
    following: Word  # the next transfer of the launch, or 0
    tasks: int
    move: int
    dst: Word
    src: Word
    adds: int
    copies: int
    by_copy: int
    columns: Axis
    rows: Axis
    band: int  # rows that are moved at a time
    outer: Records  # of Axis, innermost first


@record
class Launch(Record):
    """Work for the pool: independent teams, each of which runs phases in order.

    A phase has ``shares * parts`` independent tasks. A share belongs to one thread, unless that one falls behind.
    """

    task: int  # the kernel, which takes a TaskCall
    job: Word
    teams: int
    phases: int
    shares: int
    parts: int
    threads: int
    long: int  # it is worth waking threads for
    tasks_between_clocks: int
    finish: int  # what each thread calls as it leaves, or 0
    board: Word  # a Share for each share of each team
    deadline: int
    pool: Word
    host: int  # the HostTeam that runs it instead of the pool, or 0


@record
class Pool(Record):
    mailboxes: int
    workers: int
    hired: int  # as many threads as have been asked for, the caller included
    forked: int
    run: int  # the loop of the threads
    last_call: int
    clock: int  # these three are the system's Clock
    clock_id: int
    ticks_per_second: int
    give_way: int  # the system's C functions, as are the next two
    acquire: int
    release: int


@record
class HostTeam(Record):
    """Another library's OpenMP threads."""

    parallel: int  # GOMP_parallel
    thread_number: int
    guest: int  # what they call


@record
class Flags(Record):
    """The lengths, the mask or the resets."""

    address: Word
    by_step: int
    by_row: int  # -1 if there are none


@record
class Arguments(Record):
    """Those of the entry. The address of the scratchpad follows, and then that of each tensor."""

    steps: int
    batch: int
    host: int
    scratchpad_size: int


DONE, UNFINISHED, NEEDS_SCRATCHPAD, NEEDS_TABLES, NEEDS_THREADS, BAD_LENGTH, STALE_WORKSPACE = range(7)
WRITES_STAMP, COMPARES_STAMP = 1, 2


@record
class ArgumentWord(Record):
    """A word of the Arguments of a link, or one of the addresses that follow them."""

    value: Word


@record
class LinkRecord(Record):
    """One call of a chain."""

    entry: int  # the function
    call: Word  # its CallRecord
    arguments: Word


@record
class CallRecord(Record):
    """The head of an image. Its tables have offsets from its own address, and offsets among the registers.

    That of a chain has ``links`` in place of launches, and needs the most that any of those does.
    """

    steps: int  # that the sizes were last worked out for, as is the next
    batch: int
    code: Records  # of (op, three registers)
    sizes: Records  # of (word, register)
    places: Records  # of (word, argument, the register of the offset)
    registers: int
    results: int  # the register of the first instruction
    scratchpad_needed: int
    tables_needed: int
    tables_size: int
    tables: int
    threads: int
    pool: int

    job: Word
    validity: Flags
    masked: int
    ranked: int  # rows
    resets: Flags
    workspace: Word
    stamping: int
    stamp: Word  # its four words, before T, N and the digest are added
    digest: int
    detail: int  # of a failure, as is the next
    row: int

    links: Records
    launches: Records
    next: int  # the launch or the link to go on with
    main: Word
    phases_by_chunk: int
    other_phases: int


LINE_PAIR = 128  # cores fetch cache lines in pairs, so words that different threads write lie this far apart
SHARE_BYTES = 2 * LINE_PAIR
MAILBOX_BYTES = LINE_PAIR
