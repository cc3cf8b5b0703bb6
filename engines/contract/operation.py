"""Operation: a descriptor and its attributes as the back ends see them, which is as programs and tensors' names."""

from __future__ import annotations

from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.program import Carry, Program
from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.graph import State
from rnnl.cells.operations import Op
from rnnl.cells.windows import Window, cover_once
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, byte_strides
from rnnl.descriptors.rnn_desc import RnnDesc, data_type_of, graph_of
from rnnl.descriptors.tensors import role_of
from rnnl.engines.contract import precision


class Operation:
    """Its types must be ones that ``precision.objection`` lets through."""

    def __init__(self, desc: RnnDesc, attr: Attributes) -> None:
        self.desc, self.attr = desc, attr
        self.data_type, self.scheme = data_type_of(desc), precision.scheme_of(desc, attr)
        self.is_backward = desc.prop_kind == "backward"
        self.interval = 0 if desc.prop_kind == "forward_inference" else attr.checkpoint_interval
        self.passes = passes_of(
            graph_of(desc), CUTS in desc.tensors, str(self.data_type), *precision.data_qparams(attr)
        )
        self.graph = self.passes.graph
        if self.is_backward and not self.graph.stacks:
            results = [output.tensor for output in self.graph.outputs] + [state.target for state in self.graph.states]
            ignored = {name for name in results if name and f"diff_{name}" not in desc.tensors}
            self.passes = self.passes.ignoring(tuple(sorted(ignored)))
        self.matrices = self.graph.windows(Op.products)  # as a forward pass reads them

    @property
    def tapes(self) -> bool:
        """Whether running forward writes the tape. With checkpoints only backward does, a stretch at a time."""
        return self.is_backward or (self.desc.prop_kind == "forward_training" and not self.interval)

    @property
    def forward(self) -> Program:
        return self.passes.training if self.tapes else self.passes.inference

    @property
    def backward(self) -> Program:
        return self.passes.backward

    def sections(self, matrix: str) -> list[tuple[Window, bool]]:
        """The parts of a matrix that this pass multiplies by, each with whether it is read transposed."""
        forms = [False] if not self.is_backward else [True, False] if self.interval else [True]
        windows = self.matrices[matrix]
        return [(it.with_axes([2, 3, 0, 1]) if back else it, back) for back in forms for it in windows]

    def can_be_packed(self, name: str) -> bool:
        """Whether products alone read a tensor, and read all of it, so that a packed layout loses nothing."""
        covered = cover_once(self.matrices.get(name, ()), self.desc.tensors[name].dims)
        return covered and name not in self.graph.windows(Op.vector)

    def strides(self, layout: MemoryDesc) -> tuple[int, ...]:
        """Of a state or a weight in bytes, with those of the layer and the direction first even if it has neither."""
        return byte_strides(layout) if self.graph.stacks else (0, 0, *byte_strides(layout))

    def restarts(self, state: Carry | State) -> bool:
        """Whether a reset before the first valid step zeroes this state's initial value, or backward its gradient."""
        return "constants" not in (role_of(state.source), role_of(state.target))
