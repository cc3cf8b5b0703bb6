"""What a plan knows before T and N, and the size of its workspace."""

from __future__ import annotations

from typing import NamedTuple

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import Sizes
from rnnl.engines.cells import Stage
from rnnl.engines.contents import STAMP_BYTES
from rnnl.engines.cpu.dots import Dot
from rnnl.engines.cpu.isa import Isa
from rnnl.engines.cpu.partition import Machine, divide_up
from rnnl.engines.cpu.records import F32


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
