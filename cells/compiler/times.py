"""The times at which a step's kernels run, and the record of what happens to each value at which time."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from rnnl.cells.graph import Node, State
from rnnl.cells.operations import Op


class Section(IntEnum):
    before = 0  # the steps of a chunk
    step = 1
    after = 2


class Time(NamedTuple):
    """When a kernel runs. Times compare in the order in which they come.

    Each level of a section has two phases. In the first, threads divide the units, and stages may begin with products.
    In the second they divide the rows, so a stage can reduce a row's units, and a stage of the next depth can use the
    result without a meeting of threads. The first phase of level 0 is the section's start, at which nothing runs.
    """

    section: Section
    level: int = 0
    by_rows: bool = False
    depth: int = 0

    @property
    def is_start(self) -> bool:
        return self.level == 0 and not self.by_rows

    def running(self) -> Time:
        """This time, or the first phase by units if it is the section's start."""
        return self.next_by_units() if self.is_start else self

    def in_rows(self) -> Time:
        """The first time by rows that is not before this one."""
        return self._replace(by_rows=True)

    def next_by_rows(self) -> Time:
        """The first time by rows after this one."""
        return self._replace(depth=self.depth + 1) if self.by_rows else self.in_rows()

    def next_by_units(self) -> Time:
        """The first time by units after this one."""
        return Time(self.section, self.level + 1)


FIRST_IN_STEP = Time(Section.step).running()


class Spill(NamedTuple):
    stored: Time
    within_step: bool  # it is written and read in the same step, so one place for each row will do


class Times(NamedTuple):
    """When each value is computed, read and stored. Nothing is used before its ``home``."""

    nodes: Sequence[Node]
    invariant: set[int]  # made of constants and broadcasts alone, and computed anew wherever it is used
    stored_at: dict[int, Time]  # of roots, operands of products, and what crossings and sunk values read
    saved: set[int]  # stored by a step for the section after, or for its closing phase, even if it is cheap
    home: dict[int, Time]  # when it is first computed or read
    product_at: dict[int, Time]
    fused: set[int]  # the products whose results go straight into a kernel
    uses: dict[int, set[Time]]
    crossings: dict[int, set[Time]]  # when its units are read by other units
    copied: set[int]  # what crossings read from a spill, and not from where it lies anyway
    written_at: dict[int, Time]  # of each state that changes
    recomputed: set[int]  # spread, and cheaper to compute again than to spill
    closing: Time | None = None  # a phase after all the others of a step, which only writes states

    def is_reloaded(self, value: int, time: Time) -> bool:
        """Whether a kernel of that time reads the value from where an earlier kernel spilled it."""
        if value in self.saved and (time.section is Section.after or time == self.closing):
            return True
        op, args, _, _ = self.nodes[value]
        is_computed = (op.is_unitwise and value not in self.recomputed) or (op is Op.plane and args[0] in self.fused)
        return is_computed and value not in self.invariant and time > self.home.get(value, time)

    def is_read_after_write(self, state: State) -> bool:
        """Whether a step still reads a state's old value once it has written the new one, or while other units do."""
        written = self.written_at.get(state.value)
        if written is None:
            return False
        reads = [time for time in self.uses.get(state.value, ()) if time.section is Section.step]
        crossings = self.crossings.get(state.value, ())
        return any(time > written for time in reads) or any(time >= written for time in crossings)


def is_multiplied_in_place(node: Node, section: Section, is_backward: bool) -> bool:
    """Whether a product of that section reads its operand from the buffer in which that lies anyway."""
    return not is_backward and (node.op is Op.input or (node.op is Op.state and section is Section.step))


def is_crossed_in_place(node: Node, crossing: Op) -> bool:
    """Whether a crossing reads its argument from the buffer in which that lies anyway."""
    if node.op in (Op.vector, Op.taped):
        return node.width == 1 or crossing is Op.view
    return node.op.is_reduction or node.op in (Op.input, Op.state)


def is_fold(node: Node) -> bool:
    return node.op.has_pattern and node.op.is_reduction
