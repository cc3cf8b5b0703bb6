"""Program: a graph as the engines run it, in buffers and stages. Forward and backward passes have the same form.

For each layer, over a chunk of steps (a backward program takes the layers and the steps in reverse):

1. The ``inputs`` are in their buffers, and the ``states`` hold what the chunk before left there.
2. The phases ``before`` run, each over all the steps.
3. For each step in turn, the phases of ``step`` run.
4. The phases ``after`` run, each over all the steps. Then come the ``outers``, and the ``outputs`` are complete.

Whatever a phase reads from other units or rows was written by an earlier phase, with one exception: the stages of a
phase *by rows* run in order, and may read any unit of the same row from each other.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from rnnl.cells.graph import Option
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern
from rnnl.cells.windows import Window

Kind = Literal[
    "fresh",  # what a stage's product hands to that stage's kernel; nothing else reads it
    "rows",  # one for each row of the batch: a value within a step, or a state that is updated in place
    "slots",  # one for each step of each row
    "history",  # like slots, for a state, which the next step reads; never in a backward program
    "vector",  # weights: the same for every row
    "total",  # sums over all steps and rows
    "tape",  # like slots, but written by forward training and read by backward
    "kept",  # like tape, but each row is dense: the output of a layer that stacks, or any value of a graph with axes
    "table",  # weights that are looked up where they lie
]


class Buffer(NamedTuple):
    """Room for values between stages. Each engine lays it out in its own way."""

    kind: Kind
    width: int
    planes: int = 1  # values of that width
    narrow: bool = False  # all its values are of the data's type, in which it may hold them
    gradient: bool = False  # only products read it, several planes at once, so any padding must be zeros
    local: bool = False  # a product writes it, and each unit is read only by the same unit of a stage
    by_heads: bool = False  # the program's heads lie end to end in it, and each touches only its own part


class Ref(NamedTuple):
    """The place of one value: a plane of a buffer."""

    buffer: int
    plane: int = 0
    previous: bool = False  # of a history: the state before the step


class Product(NamedTuple):
    """Each of G planes of ``result`` is the sum over R planes, from ``operand`` on, of that plane times its weights.

    R is 1 in a forward program, and G in a backward one.
    """

    operand: Ref
    weights: Window  # (R, inputs, G, units)
    result: int
    adds: bool = False  # to what ``result`` holds
    # A late product completes a state's gradient, in place. Its operand is that of the step that ran before, and it
    # touches only the rows that ran then. So it is left out at a chunk's first step, and runs once more after the last.
    late: bool = False


class Port(NamedTuple):
    """What a kernel knows of a buffer."""

    kind: Kind
    narrow: bool
    gradient: bool
    previous: bool
    local: bool = False


class Instruction(NamedTuple):
    """An element-wise operation on earlier instructions, or one of these. ``plane`` counts from the port's own.

    | op | attr | gives, or does with its argument |
    | --- | --- | --- |
    | literal | ``float.hex`` | that number |
    | number | a position | that of ``Stage.numbers`` |
    | load | port, plane | the same unit |
    | broadcast | port, plane | unit 0 |
    | shift | port, plane, a position | for unit i, unit i + ``Stage.shifts[position]``, or 0 if the buffer has none |
    | store | port, plane | stores it; to a total, adds it |
    | sum, max | port, plane | stores that over all the row's units, as a value of width 1; NaN is the largest |
    | view | port, plane, a position | for each unit, the one at its place in ``Stage.patterns[position]`` |
    | fold, fold_max | port, plane, a position | stores at each place of that pattern the sum or the largest |
    | take | port, plane | the same unit of the table's row that its argument names, or of the nearest row |
    | put | | its first argument, which a store adds to the plane that the second names |
    """

    op: Op
    args: tuple[int, ...]
    attr: Option | int | tuple[int, ...] = None

    @property
    def access(self) -> tuple[int, ...]:
        """The attr of an instruction that reads or writes a buffer."""
        assert isinstance(self.attr, tuple)
        return self.attr

    @property
    def port(self) -> int:
        return self.access[0]

    @property
    def plane(self) -> int:
        return self.access[1]

    @property
    def position(self) -> int:
        """The position of a number, a shift or a pattern among those of the stage."""
        return self.attr if isinstance(self.attr, int) else self.access[2]

    @property
    def literal(self) -> float:
        assert isinstance(self.attr, str)
        return float.fromhex(self.attr)


class Kernel(NamedTuple):
    """What is computed for each unit of each row. It names no width, so all widths share its compiled code.

    Every load comes before the first store.
    """

    by_rows: bool
    ports: tuple[Port, ...]
    code: tuple[Instruction, ...]


class Stage(NamedTuple):
    """Products with ``units`` columns in each plane, in order, then a kernel. Either may be missing."""

    units: int
    products: tuple[Product, ...]
    kernel: Kernel | None
    refs: tuple[Ref, ...] = ()  # one for each port
    numbers: tuple[float, ...] = ()
    shifts: tuple[int, ...] = ()
    patterns: tuple[Pattern, ...] = ()  # with any, the stage is by rows
    period: int = 0  # in a program with heads: each run of so many units has an equal part for each head

    @property
    def code(self) -> tuple[Instruction, ...]:
        return self.kernel.code if self.kernel else ()


class Phase(NamedTuple):
    """What runs between two meetings of threads, which divide the units or else the rows."""

    by_rows: bool  # then it has no product; otherwise it has no sum or max
    stages: tuple[Stage, ...]


class Link(NamedTuple):
    """A buffer that is some channels of a (T, N, C) tensor."""

    tensor: str
    start: int
    buffer: int


class Carry(NamedTuple):
    """A buffer that is some channels of a state. Either tensor may be absent from a descriptor."""

    source: str
    target: str
    start: int
    buffer: int


class Vector(NamedTuple):
    """Where weights, or their gradient, are. Windows may overlap, and then their totals add up."""

    weights: Window
    ref: Ref


class OuterProduct(NamedTuple):
    """The gradient of ``weights``, (1, inputs, G, units): the operand's transpose times G planes, over all slots."""

    operand: int
    gradient: Ref
    weights: Window


class Stack(NamedTuple):
    """How layers follow each other: ``output`` is ``input`` for the layer that runs next.

    Backward, the engine fills two more buffers from what was kept. ``below`` is the forward input, which for the
    lowest layer is among the inputs. ``previous`` is the output of the step before, or else the initial state.
    A backward program lacks those that it does not need, and that of a lone layer may lack ``input`` or ``output``.
    """

    input: int | None
    output: int | None
    below: int | None = None
    previous: Carry | None = None


class Program(NamedTuple):
    """One pass of one cell. It names no T, no N and no engine."""

    buffers: tuple[Buffer, ...]
    inputs: tuple[Link, ...]
    states: tuple[Carry, ...]
    outputs: tuple[Link, ...]
    vectors: tuple[Vector, ...]
    before: tuple[Phase, ...]
    step: tuple[Phase, ...]
    after: tuple[Phase, ...]
    tape: tuple[int, ...]  # the buffers of kind tape or kept, in the same order in both passes
    totals: tuple[Vector, ...]
    outers: tuple[OuterProduct, ...]
    stack: Stack | None
    tables: tuple[Vector, ...] = ()
    stop: int | None = None  # the buffer of ``Graph.stop``
    heads: int = 1  # so many parts of each row go through all the steps without reading each other

    def stages(self, *sections: tuple[Phase, ...]) -> list[Stage]:
        """The stages of these sections, or of all three."""
        phases = [phase for section in sections or (self.before, self.step, self.after) for phase in section]
        return [stage for phase in phases for stage in phase.stages]

    def products(self, *sections: tuple[Phase, ...]) -> list[Product]:
        return [product for stage in self.stages(*sections) for product in stage.products]

    def tape_floats(self) -> int:
        """The floats that the tape keeps for each step of each row."""
        return sum(self.buffers[number].planes * self.buffers[number].width for number in self.tape)

    def state_floats(self) -> int:
        return sum(self.buffers[state.buffer].width for state in self.states)
