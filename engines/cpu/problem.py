"""What a plan knows before T and N, and the size of its workspace."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cells import Stage
from rnnl.engines.cpu.dots import Dot
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.partition import Machine, divide_up
from rnnl.engines.cpu.records import F32
from rnnl.engines.runtime.contents import STAMP_BYTES


class Problem(NamedTuple):
    desc: RnnDesc
    attr: Attributes
    layouts: dict[str, MemoryDesc]
    packed: dict[str, MemoryDesc]  # each matrix as the tiles read it, even if it comes plain
    dots: dict[str, Dot]
    stages: tuple[Stage, ...]
    isa: Isa
    machine: Machine

    @property
    def interval(self) -> int:
        return 0 if self.desc.prop_kind == "forward_inference" else self.attr.checkpoint_interval

    @property
    def held(self) -> str:
        """The type of the buffers of states. The operand's saves converting them, and must lose nothing."""
        dot, state = self.dots["weights_iter"], self.stages[0].state_type
        if dot.static:
            return "s8+128" if (state, dot.operand) == ("s8", "u8") else dot.operand
        # Backward transposes its buffers as f32, and AMX would multiply the padding of a row, which may be NaN.
        return (
            "bf16"
            if state == dot.operand == "bf16" and self.desc.prop_kind != "backward" and not dot.isa.amx
            else "f32"
        )

    @property
    def held_size(self) -> int:
        return F32 if self.held == "f32" else self.dots["weights_iter"].operand_size

    @property
    def lift(self) -> int:
        """What the buffers add to the integers of the states."""
        return 128 * (self.held == "s8+128")

    def tape_floats(self, sizes: Sizes) -> int:
        return sizes.state + sum(stage.taped_planes * stage.units(sizes) for stage in self.stages)

    def checkpoint_floats(self, sizes: Sizes) -> int:
        return sizes.state + sizes.hidden * (self.desc.cell_kind == "lstm")

    def workspace_size(self, sizes: Sizes) -> int:
        """The stamp, then the tape as (L, D, T, ·), or the checkpoints' states as (checkpoints, L, D, N, ·)."""
        if self.interval:
            floats = max(0, divide_up(sizes.steps, self.interval) - 1) * self.checkpoint_floats(sizes)
        else:
            floats = sizes.steps * self.tape_floats(sizes)
        return STAMP_BYTES + sizes.layers * sizes.directions * sizes.batch * floats * F32
