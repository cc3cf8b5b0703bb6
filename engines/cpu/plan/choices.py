"""What a plan knows before T and N, and the size of its workspace."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.contents import STAMP_BYTES
from rnnl.engines.contract.formulas import divide_up, most
from rnnl.engines.contract.operation import Operation
from rnnl.engines.cpu.abi.records import F32
from rnnl.engines.cpu.plan.partition import Machine, Work
from rnnl.engines.cpu.target.dots import LIFTS, Dot
from rnnl.engines.cpu.target.isa import Isa

TAPE_FORMAT = "cpu"


class Choices(NamedTuple):
    """All that a layout depends on besides T and N."""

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
    def narrow_type(self) -> str:
        """The type of the narrow buffers: that of the tiles' operand if it loses nothing, and otherwise f32."""
        dot, data_type = self.dot, self.operation.data_type
        if dot.static:  # the instruction takes bytes of one signedness, whichever the data has
            return {("s8", "u8"): "s8+128", ("u8", "s8"): "u8-128"}.get((data_type, dot.operand), dot.operand)
        narrow = data_type == dot.operand == "bf16" and not self.operation.is_backward  # which transposes f32
        return "bf16" if narrow and not self.operation.graph.has_axes else "f32"  # as grids take only f32

    @property
    def narrow_size(self) -> int:
        """The bytes of an element of a narrow buffer."""
        return F32 if self.narrow_type == "f32" else self.dot.operand_size

    @property
    def lift(self) -> int:
        """What the narrow buffers add to their integers."""
        return LIFTS.get(self.narrow_type, 0)

    def workspace_size(self, extent: Extent) -> int:
        """The bytes of the stamp, and of the tape as (L, D, T, ·) or the checkpoints as (count, L, D, N, ·).

        A chain asks with formulas for T and N, so nothing here may branch on them.
        """
        steps, batch, layers, directions = extent
        if self.operation.interval:
            steps = most(0, divide_up(steps, self.operation.interval) - 1)
        return STAMP_BYTES + layers * directions * batch * steps * self.kept_floats * F32
