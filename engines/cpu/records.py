"""The records that Python fills and compiled code reads. Addresses and strides count bytes.

A *slot* is one valid step of one row. A *buffer* is an offset into a team's part of the scratchpad; it holds rows
padded to whole blocks of 16. Those of states (x, y, h and middle) may have a narrow type, and all others f32.
"""

import ctypes
from typing import Any, TypeVar

from rnnl.engines.runtime.strips import WIDTH

F32 = 4
BLOCK = WIDTH * F32  # the bytes of a block of units
STRIDE_BYTES = 512  # a tile is told how far to prefetch for each so many bytes that it reads of a strip
TABLE_LINE = 40  # of a table of tiles: the most strips, then the kernels for one to four

Record = ctypes.Structure
R = TypeVar("R", bound=type[Record])


def record(cls: R) -> R:
    types: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
    cls._fields_ = [(name, types.get(kind) or kind) for name, kind in cls.__annotations__.items()]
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
class Tensor(Record):
    """A caller's tensor. ``outer`` is the time or the layer, and ``row`` the batch row or the gate."""

    quantizer: Quantizer  # first, so that the tensor can stand for it
    address: int  # 0 for an absent output; an absent input points at zeros
    by_outer: int
    by_direction: int
    by_row: int
    by_channel: int
    move: int  # the kernel that copies between it and a buffer
    held_size: int  # of an element in that buffer


@record
class Tiles(Record):
    """The tiles of one dot, and how a product is cut up for them."""

    table: int  # a line for each number of rows
    max_rows: int  # of each, where the rows take several
    lone_rows: int  # of one that takes them all
    row_multiple: int
    max_depth: int
    cached_bytes: int  # how much of the left operand stays in the cache
    operand_size: int
    weight_size: int
    centre: int  # in static int8, an operand's real value is (integer - centre + offset) * scale
    offset: float
    scale: float


@record
class Plain(Record):
    """Plain f32 weights that a call reads only once. A thread packs a few blocks at a time, into its own cache."""

    blocks: int  # at a time; 0 if the weights are packed already
    buffer: int  # in the thread's own memory
    gates: int
    rows: int  # of each gate
    padded_rows: int
    columns: int
    by_gate: int
    by_row: int
    by_column: int


@record
class Matrix(Record):
    """One section of packed weights. If they are ``plain``, the first three fields are those of the plain tensor."""

    address: int
    by_layer: int
    by_direction: int
    by_strip: int
    gates: int
    depth: int
    plain: Plain
    tiles: Tiles
    convert: int  # the kernel that prepares its left operand, or 0
    operand: int  # where, in a thread's own memory
    operand_pitch: int


@record
class Stage(Record):
    cell: int
    units: int
    group: int  # how many blocks of units go through the product before the cell takes them
    input: Matrix
    recurrent: Matrix
    zx: int  # buffer: the input products of a chunk
    zx_row: int  # room for one share's blocks
    zx_by_share: int  # each has rows of its own, though it counts blocks from the first of all
    zh: int  # [strips][rows][16], in a thread's own memory: a group's recurrent products on their way to the cell
    tape: int  # where this stage's part of a step's tape begins
    tape_by_block: int


@record
class Tape(Record):
    """What training keeps of each step: every stage's arguments as [blocks][rows][planes][16], then h as [rows][units].

    That is the order in which cells take them, so that they stream from memory. A last block has no padding.
    """

    address: int
    local: int  # if set, ``address`` is a buffer that holds one chunk of one team
    by_layer: int
    by_direction: int
    by_step: int
    rows: int
    h: int


@record
class Schedule(Record):
    """The valid steps of each row. Rows are *ranked* longest first, so those still running are always a prefix."""

    rows: int  # table by rank; 0 if every step is valid
    lengths: int  # table by rank
    starts: int  # table by rank, into ``times``
    times: int  # the valid times of each row, in order; 0 without a mask
    chunks: int


@record
class Job(Record):
    """A forward pass."""

    steps: int
    batch: int
    layers: int
    input: int
    initial: int
    hidden: int
    state: int
    reversed: int  # the first direction runs right to left
    repeats: int  # an invalid step repeats the last output
    alpha: float  # this and the next six are the cells' Constants
    clip: float
    cell_clip: float
    proj_clip: float
    scale: float
    inverse_scale: float
    shift: float
    schedule: Schedule

    lanes: int
    rows: int
    chunk: int
    parts: int
    tasks: int  # of each phase
    stages: int
    first_stage: Stage
    second_stage: Stage

    src_layer: Tensor
    src_iter: Tensor
    src_iter_c: Tensor
    attention: Tensor
    bias: Tensor
    peephole: Tensor
    dst_layer: Tensor
    dst_layer_reverse: Tensor  # of the second direction
    dst_iter: Tensor
    dst_iter_c: Tensor
    tape: Tape
    saved_h: Tensor  # checkpoints: the states before each chunk
    saved_c: Tensor
    by_checkpoint: int
    has_c: int
    bias_rows: int
    peephole_rows: int
    zeros: int
    filler: int  # a row of what stands for 0 among the states
    copy: int  # the kernel that copies between buffers of f32
    copy_states: int

    scratch: int
    by_team: int
    private: int  # each thread's own part of the scratchpad, for converted operands
    by_thread: int
    pitch: int  # the row stride of the buffers of f32 with an element for each unit
    state_pitch: int
    state_size: int
    x_pitch: int
    x_in_place: int  # the tiles read src_layer itself
    x: int  # [slots]
    y: int  # [layers][slots]
    h: int  # [layers][rows]: the state before the chunk
    c: int  # [layers][rows]
    middle: int  # [rows]: what the first of two stages makes
    parameters: int  # [bias rows, then peephole rows]
    attention_column: int  # [slots][1]


@record
class Gradient(Record):
    """Where the gradient of one matrix, as (L, D, I, G, O), is summed. G and O are dense, with room for a strip."""

    address: int
    by_layer: int
    by_direction: int
    by_input: int
    adds: int  # what it holds at the start counts


@record
class Gradients(Record):
    """The first lane may sum straight into the caller's tensor; each other one has a copy, added in at the end."""

    first: Gradient
    others: Gradient
    by_lane: int
    dz: Matrix  # some strips of it at a time, packed at ``address`` in the thread's own memory


@record
class BackwardStage(Record):
    cell: int
    group: int
    gates: int
    units: int
    input: Matrix  # transposed, as is the next
    recurrent: Matrix
    diff_input: Gradients
    diff_recurrent: Gradients
    dz: int  # [slots][gates][units]: the gradients of the input products
    dz_recurrent: int  # those of the recurrent products: the same buffer, unless the cell tells the two apart
    dz_row: int
    dz_gate: int


@record
class BackwardJob(Record):
    forward: Job
    first_stage: BackwardStage
    second_stage: BackwardStage
    pack_dz: int  # the kernel for that
    dz_multiple: int  # the depth that it is padded to; above 1, it is in pairs
    dz_blocks: int  # how many are packed at a time
    splits_inputs: int  # tasks divide the gradient of a matrix by its rows, not by its units
    mixes_h: int  # the cell hands gradient to the previous h directly, besides through the product

    diff_src_layer: Tensor
    diff_src_layer_reverse: Tensor
    diff_src_iter: Tensor
    diff_src_iter_c: Tensor
    diff_attention: Tensor
    diff_dst_layer: Tensor
    diff_dst_iter: Tensor
    diff_dst_iter_c: Tensor

    dx: int  # [slots]
    dy: int  # [slots]: of the current layer's output, then of that of the layer below
    dh: int  # [layers][rows]
    dc: int  # [layers][rows]
    dmiddle: int  # [rows]
    dparameters: int  # [layers][bias rows, then peephole rows]
    dattention: int  # [slots][blocks]
    h_before: int  # [slots]
    middle: int  # [slots]
    transposed_pitch: int
    x_transposed: int  # [channels][slots], as are the next two
    h_transposed: int
    middle_transposed: int


@record
class Axis(Record):
    count: int
    by_dst: int
    by_src: int


@record
class Transfer(Record):
    """dst = the sum of some copies of src, for strided tensors of up to eight axes."""

    quantizer: Quantizer
    following: int  # the next transfer of the launch, or 0
    tasks: int
    move: int
    dst: int
    src: int
    adds: int
    copies: int
    by_copy: int
    columns: Axis
    rows: Axis
    band: int  # rows that are moved at a time
    outer: int  # an array of Axis, innermost first
    outer_count: int


@record
class Launch(Record):
    """Work for the pool: independent teams, each of which runs phases in order.

    A phase has ``shares * parts`` independent tasks. A share belongs to one thread, unless that one falls behind.
    """

    task: int  # task(job, team, phase, share * parts + part, thread, whether its last task was of this phase)
    job: int
    teams: int
    phases: int
    shares: int
    parts: int
    threads: int
    long: int  # it is worth waking threads for
    tasks_between_clocks: int
    start: int  # what each thread calls as it comes, or 0
    finish: int  # and as it leaves
    board: int  # a Share for each share of each team
    deadline: int
    pool: int


@record
class Pool(Record):
    mailboxes: int
    workers: int
    last_call: int
    clock: int  # the C functions clock_gettime, sched_yield, PyThread_acquire_lock and PyThread_release_lock
    clock_id: int
    give_way: int
    acquire: int
    release: int


LINE_PAIR = 128  # cores fetch cache lines in pairs, so words that different threads write lie this far apart
SHARE_BYTES = 2 * LINE_PAIR
MAILBOX_BYTES = LINE_PAIR
