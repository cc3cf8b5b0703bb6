"""The records that tell compiled code what to compute. ``fields`` explains their annotations.

A launch (``call_records``) points at one of these:

    Job -> Routine -> PhaseRecord -> StageRecord -> ProductRecord -> Matrix -> Tiles
              '-> Exchange, Carried      '-> Area
    Transfer

Addresses and strides count bytes, and a field ``by_x`` is the stride from one x to the next. A *slot* is one valid
step of one row. A buffer's rows are padded to whole blocks of 16. It holds f32, unless it is narrow and the tiles read
a narrower type.
"""

from rnnl.engines.contract.strips import WIDTH
from rnnl.engines.cpu.abi.fields import AddressWord, Record, Records, SizeWord, SymbolWord, record

F32 = 4
BLOCK = WIDTH * F32  # the bytes of a block of units
STRIDE_BYTES = 512  # a tile is told how far to prefetch for each so many bytes that it reads of a strip
TABLE_LINE = 40  # of a table of tiles: the most strips, then the kernels for one to four


@record
class Quantizer(Record):
    """In static int8, integer = real * scale + shift, rounded and kept from low to high."""

    scale: float
    shift: float
    low: float
    high: float


BY_ROW, BY_SLOT, BY_PREVIOUS_SLOT = range(3)


@record
class Outside(Record):
    """Where a grid finds the values of a buffer in the caller's own tensor."""

    address: AddressWord  # of the step that comes first
    by_step: SizeWord
    by_row: SizeWord
    ahead: SizeWord  # the bytes to the step that runs next


@record
class Area(Record):
    """Where a buffer lies, from one of its planes on. ``plan/areas.py`` has a picture of each layout.

    ``offset`` counts from the team's part of the scratchpad. For a product's result that only its stage reads, it
    counts from the thread's own part, and for a buffer on the tape from the step's tape. For totals it is an address.
    So it is for a table, whose planes are its rows, and whose ``by_row`` is the stride of its units.
    """

    offset: AddressWord
    index: int  # which of BY_ROW, BY_SLOT and BY_PREVIOUS_SLOT counts its rows
    by_team: SizeWord  # of totals
    by_layer: SizeWord
    by_owner: SizeWord  # from one share's part to the next; of totals, from one task's
    by_task: SizeWord  # each task has a copy for its heads, as their parts of a row would share cache lines
    heads: int  # of such a buffer
    by_row: SizeWord
    by_block: SizeWord
    by_plane: SizeWord
    width: int
    plane: int  # on the tape, strides are computed from this and the next, as the last block has no padding
    planes: int
    is_passing: int  # on the tape: the heads that a task takes in turn all use the place of its first
    is_outside: SizeWord  # then nothing is exchanged, and the next two say where its values are read and written
    source: Outside
    target: Outside


@record
class Exchange(Record):
    """A caller's tensor, and the buffer that has some channels of it. ``outer`` is the time or the layer."""

    quantizer: Quantizer  # first, so that the exchange can stand for it
    address: AddressWord  # 0 for an absent output; an absent input points at zeros
    by_outer: SizeWord
    by_direction: SizeWord
    by_row: SizeWord
    by_channel: SizeWord
    move: SymbolWord  # the kernel that copies between the two
    buffer: Area
    element_size: int  # of an element in the buffer
    layer: SizeWord  # that a sequence is an input or an output of; -1 if it is read in place
    repeats: int  # it is an output, or the gradient of one, and an invalid step repeats the last
    blank: AddressWord  # a row of what stands for 0 in the buffer


@record
class Carried(Record):
    """A state. Its buffer has what is carried from chunk to chunk, and after that, if it is a history, the slots."""

    source: Exchange
    target: Exchange
    saved: Exchange  # the checkpoints
    copy: SymbolWord  # the kernel that copies within its buffer
    history: int
    restarts: int  # a reset before the first step zeroes it


@record
class Tiles(Record):
    """The tiles of one dot, and how a product is cut up for them."""

    table: SymbolWord  # a line for each number of rows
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

    blocks: SizeWord  # that it packs at a time; 0 if the weights are packed already, or are read in place
    buffer: SizeWord  # in the thread's own memory
    in_place: SizeWord  # the kernel multiplies a few rows by the weights where they lie
    kernel: SymbolWord
    address: AddressWord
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

    address: AddressWord
    by_layer: int
    by_direction: int
    by_strip: SizeWord
    planes: int  # of the result
    depth: SizeWord
    plain: Plain
    tiles: Tiles
    convert: SymbolWord  # the kernel that prepares its left operand, or 0
    operand: SizeWord  # where, in a thread's own memory
    operand_pitch: SizeWord


@record
class ProductRecord(Record):
    """result = operand times matrix, or result += that."""

    matrix: Matrix
    operand: Area
    result: Area
    source: AddressWord  # the Exchange of an input that the lowest layer may read in place, or 0
    fresh: int  # the result is [strips][rows][16] for one group of blocks
    adds: int
    late: int  # its operand is that of the step that ran before
    lowest_layer: int  # that runs it, if it is outside the steps


@record
class StageRecord(Record):
    """Some products, and then one fused kernel. Either may be missing."""

    products: Records
    kernel: SymbolWord
    ports: AddressWord  # an array of Area
    numbers: AddressWord  # of f32
    shifts: AddressWord  # or the sizes of a grid
    units: int
    group: SizeWord  # how many blocks of units go through the products before the kernel takes them
    awaited: Area  # what it writes that other threads will multiply by, if that has a width


@record
class PhaseRecord(Record):
    """The stages between two meetings of a team's threads."""

    stages: Records
    by_rows: int
    heads: int  # above 1, tasks divide these, and not the rows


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
    heads: int  # above 1, tasks divide these in the steps, and not the rows
    heads_at_once: SizeWord  # that go through a chunk's steps together
    before_phases: int
    step_phases: SizeWord  # of all a chunk's steps
    phases: SizeWord  # in all, for one layer
    by_step: SizeWord  # the phases of one step; 0 if one phase runs all the steps


@record
class Tape(Record):
    """What training keeps of each step: each stage's values as [blocks][rows][planes][16], and a stack's outputs as
    [rows][units]. That is the order in which kernels take them, so that they stream from memory."""

    address: AddressWord
    local: int  # if set, ``address`` is a buffer that holds one chunk of one team
    by_layer: SizeWord
    by_direction: SizeWord
    by_step: SizeWord
    rows: SizeWord


@record
class Ranking(Record):
    """The valid steps of each row. Rows are ranked longest first, so those still running are always a prefix."""

    rows: int  # table by rank; 0 if every step is valid
    lengths: int  # table by rank
    starts: int  # table by rank, into ``times``
    times: int  # the valid times of each row, in order; 0 without a mask
    resets: int  # (T, N) bytes, or 0
    chunks: SizeWord


@record
class Job(Record):
    """A forward pass, and what a backward one shares with it."""

    steps: SizeWord
    batch: SizeWord
    layers: int
    reversed: int  # the first direction runs right to left
    ranking: Ranking

    teams_per_direction: SizeWord
    rows: SizeWord
    rounds: SizeWord
    chunk: SizeWord
    parts: SizeWord
    tasks: SizeWord  # of each phase
    waves: SizeWord  # above 1, each task has some layers to itself, and runs them a chunk behind the task before
    stack: Area  # the layers' inputs
    divides_columns: int  # of what is exchanged, so that a task moves what its own heads use
    stop: AddressWord  # the Carried of ``Graph.stop``, or 0
    stopped: SizeWord  # where a word in the team's memory says that all its rows have ended

    routine: Routine
    tape: Tape
    by_checkpoint: SizeWord
    replays_by_head: SizeWord  # a backward pass runs the forward steps of each head just before its own
    zeros: AddressWord
    copy: SymbolWord  # the kernel that copies between buffers of f32

    scratch: AddressWord
    by_team: SizeWord
    by_wave: SizeWord
    private: AddressWord  # each thread's own part of the scratchpad
    by_thread: SizeWord


@record
class GradientTarget(Record):
    """Where the gradient of a matrix, as (L, D, inputs, planes, units), is summed. The last two axes are dense."""

    address: AddressWord
    by_layer: SizeWord
    by_direction: SizeWord
    by_input: SizeWord
    adds: int  # what it holds at the start counts


@record
class OuterOperand(Record):
    """One operand of an OuterRecord. A direction's first team may sum straight into the caller's tensor.

    Each other team has a copy, which is added in at the end.
    """

    operand: Area
    transposed: SizeWord  # buffer: [inputs][slots]
    inputs: int
    first: GradientTarget
    others: GradientTarget
    tensor: GradientTarget  # the caller's tensor, whatever its strides
    by_plane: int
    by_unit: int
    by_team: SizeWord
    matrix: Matrix  # some strips of the gradient at a time, packed at ``address`` in the thread's own memory


@record
class OuterRecord(Record):
    """Some planes of gradients, and the operands whose transposes multiply them."""

    gradient: Area
    planes: int
    operands: Records  # of OuterOperand
    in_place: SizeWord  # there are so few slots that the kernel takes them, with nothing transposed or packed
    kernel: SymbolWord
    divides_inputs: SizeWord  # tasks divide the result by its rows, not by its units


@record
class Transposed(Record):
    """A buffer that is copied to [units][slots], as the left operand of a matrix's gradient."""

    source: Area
    target: SizeWord
    needed: SizeWord


@record
class BackwardJob(Record):
    """A backward pass. With checkpoints, it runs the routine of ``forward`` again for each chunk."""

    forward: Job
    routine: Routine
    incoming: Area  # the gradients of the layers' outputs
    kept: Area  # a stack's outputs on the tape
    below: Area  # where those of the layer below go, if it has a width
    previous: Carried  # and those of the step before
    totals: Records  # of Area
    late: Records  # of stages with the late products alone
    transposes: Records
    transposed_pitch: SizeWord
    outers: Records
    pack: SymbolWord  # the kernel that packs gradients as strips
    pack_multiple: int  # the depth that it pads them to; above 1, they are in pairs
    pack_blocks: SizeWord  # how many are packed at a time


@record
class Axis(Record):
    count: SizeWord
    by_dst: SizeWord
    by_src: SizeWord


@record
class Transfer(Record):
    """dst = the sum of some copies of src, for strided tensors of up to eight axes."""

    quantizer: Quantizer
    following: AddressWord  # the next transfer of the launch, or 0
    tasks: SizeWord
    move: SymbolWord
    dst: AddressWord
    src: AddressWord
    adds: int
    copies: SizeWord
    by_copy: SizeWord
    columns: Axis
    rows: Axis
    band: SizeWord  # rows that are moved at a time
    outer: Records  # of Axis, innermost first
    scales: AddressWord  # of the columns, for a move that takes those in place of the quantizer's
    keeps_denormals: int  # which a launch otherwise flushes
