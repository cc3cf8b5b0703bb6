"""What a plan knows before T and N, and the size of its workspace."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.contents import STAMP_BYTES
from rnnl.engines.contract.formulas import most
from rnnl.engines.contract.operation import Operation
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.plan.partition import Machine, Work, divide_up
from rnnl.engines.cpu.target.dots import LIFTS, Dot
from rnnl.engines.cpu.target.isa import Isa

TAPE_FORMAT = "cpu"


class Choices(NamedTuple):
    operation: Operation
    layouts: dict[str, MemoryDesc]
    packed: dict[str, MemoryDesc]  # each matrix as the tiles read it, even if it comes plain
    dots: dict[str, Dot]
    dot: Dot  # the narrowest of them
    isa: Isa
    machine: Machine
    work: Work
    kept_floats: int  # in the workspace, for each step of each row or else for each checkpoint

    @property
    def held(self) -> str:
        """The type of the narrow buffers. The operand's saves converting them, and must lose nothing."""
        dot, data_type = self.dot, self.operation.data_type
        if dot.static:  # the instruction takes bytes of one signedness, whichever the data has
            return {("s8", "u8"): "s8+128", ("u8", "s8"): "u8-128"}.get((data_type, dot.operand), dot.operand)
        narrow = data_type == dot.operand == "bf16" and not self.operation.is_backward  # which transposes f32
        return "bf16" if narrow else "f32"

    @property
    def held_size(self) -> int:
        return F32 if self.held == "f32" else self.dot.operand_size

    @property
    def lift(self) -> int:
        """What the narrow buffers add to their integers."""
        return LIFTS.get(self.held, 0)

    def workspace_size(self, extent: Extent) -> int:
        """The stamp, then the tape as (L, D, T, ·), or the checkpoints' states as (checkpoints, L, D, N, ·)."""
        steps, batch, layers, directions = extent
        if interval := self.operation.interval:
            steps = most(0, divide_up(steps, interval) - 1)
        return STAMP_BYTES + layers * directions * batch * steps * self.kept_floats * F32
