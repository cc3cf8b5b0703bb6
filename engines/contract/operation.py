"""Operation: a problem and its attributes as the engines see them, with the policies that all engines share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from rnnl.cells.compiler.passes import passes_of
from rnnl.cells.compiler.program import Carry, Product, Program, Stage
from rnnl.cells.compiler.unrolling import unrolled
from rnnl.cells.compiler.variants import CUTS
from rnnl.cells.graph import Graph, State
from rnnl.cells.operations import PLAIN_READERS, Op
from rnnl.cells.windows import Window, apart, cover_once
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, Packing, packed, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc, problem_of
from rnnl.descriptors.tensors import VALIDITY, Role, gradient_name
from rnnl.engines.contract import precision
from rnnl.engines.contract.plan import repack_advice

_MATRIX_INTERVAL = 16  # steps
_CACHED_TAPE = 2**17  # floats
_SMALLEST_MATRIX = 1024  # units


def _usual_interval(graph: Graph) -> int:
    """The steps between checkpoints if nobody asks for any: 0, unless the states dwarf the sequences."""
    states = sum(graph.nodes[state.value].width for state in graph.states if state.target)
    sequences = sum(graph.nodes[channels.value].width for channels in (*graph.inputs, *graph.outputs))
    return _MATRIX_INTERVAL if graph.has_axes and states >= max(_SMALLEST_MATRIX, 2 * sequences) else 0


class WeightGradient(NamedTuple):
    """How a backward pass writes the gradient of one weight, a window at a time."""

    clears: bool  # the tensor is zeroed first
    adds: bool  # each window is added to the tensor, and not stored
    overlaps: bool  # some windows share elements, so they must be written one after another


class Operation:
    """The programs that run a problem. Its types must be ones that ``precision.objection`` lets through."""

    def __init__(self, desc: RnnDesc, attr: Attributes, unrolls: bool = False) -> None:
        """``unrolls`` is for an engine that has no views or folds. It raises TooLarge if that takes too many nodes."""
        self.desc = desc
        self.attr = attr
        self.problem = problem = problem_of(desc)
        self.tensors = problem.tensors
        self.data_type = problem.data_type
        self.scheme = precision.scheme_of(desc, attr)
        self.is_backward = desc.prop_kind == "backward"
        self.accumulates = "diff_weights_overwrite" not in desc.flags  # into the gradients of the weights
        graph = unrolled(problem.graph) if unrolls else problem.graph
        self.passes = passes_of(graph, CUTS in self.tensors, str(self.data_type), *precision.data_qparams(attr))
        self.graph = self.passes.graph
        is_inference = desc.prop_kind == "forward_inference"
        self.interval = 0 if is_inference else attr.checkpoint_interval or _usual_interval(self.graph)
        self.stops = is_inference and bool(graph.stop) and self.tensors.keys().isdisjoint(VALIDITY)
        self.matrices = self.graph.windows(Op.products)  # as a forward pass reads them
        if self.is_backward:
            self.passes = self.passes.without_gradients(self._without_gradients())

    @property
    def tapes(self) -> bool:
        """Whether running forward writes the tape. With checkpoints only backward does, a stretch at a time."""
        return self.is_backward or (self.desc.prop_kind == "forward_training" and not self.interval)

    @property
    def forward(self) -> Program:
        return self.passes.training if self.tapes else self.passes.inference

    @property
    def backward(self) -> Program:
        return self.backward_by_head or self.passes.backward

    @property
    def backward_by_head(self) -> Program | None:
        """The backward program, if a chunk's tape overflows the cache and each head can follow its own replay."""
        is_large = self.is_backward and self.interval and self.interval * self.forward.tape_floats() > _CACHED_TAPE
        return self.passes.backward_by_head if is_large else None

    def sections(self, matrix: str) -> list[tuple[Window, bool]]:
        """The parts of a matrix that this pass multiplies by, each with whether it is read transposed."""
        sections = []
        if self.is_backward:
            sections += [(window.with_axes([2, 3, 0, 1]), True) for window in self.matrices[matrix]]
        if not self.is_backward or self.interval:  # with checkpoints, backward runs forward again
            sections += [(window, False) for window in self.matrices[matrix]]
        return sections

    def layouts(self, packings: Mapping[str, Packing | None]) -> dict[str, MemoryDesc] | str:
        """The layout of every tensor, or the reason for declining. ``packings`` say how the engine reads each matrix.

        Format ``any`` becomes that packing where it loses nothing. A tensor that comes packed must have that very one.
        """
        layouts = {}
        for name, tensor in self.tensors.items():
            packing = packings[name] if self._can_be_packed(name) else None
            if packing_of(tensor.layout) not in (None, packing):
                return repack_advice(name)
            if packing and not tensor.layout.strides:
                layouts[name] = packed(tensor.layout, packing)
            else:
                layouts[name] = tensor.plain_layout()
        return layouts

    def weight_gradients(self) -> dict[str, WeightGradient]:
        """How each gradient of a weight is written, by the gradient's name.

        One that is to be overwritten, and that its windows cover once, is stored by them. Any other is added to.
        """
        written = [total.weights for total in self.backward.totals] + [outer.weights for outer in self.backward.outers]
        gradients = {}
        for name, tensor in self.tensors.items():
            if tensor.is_gradient and tensor.is_weight:
                windows = [window for window in written if gradient_name(window.tensor) == name]
                clears = not self.accumulates and not cover_once(windows, tensor.layout.dims)
                gradients[name] = WeightGradient(clears, adds=clears or self.accumulates, overlaps=not apart(windows))
        return gradients

    def closing_stages(self) -> list[Stage]:
        """The stages that run once more after a backward pass's last step, to complete the states' gradients."""
        stages = []
        for stage in self.backward.stages():
            if products := tuple(product for product in stage.products if product.late):
                stages.append(Stage(stage.units, products, None))
        return stages

    def multiplies_by(self, matrix: str) -> bool:
        """Whether the pass reads a matrix. A backward one need not, if it leaves the input's gradient out."""
        programs = [self.backward, *[self.forward] * bool(self.interval)] if self.is_backward else [self.forward]
        return any(product.weights.tensor == matrix for program in programs for product in program.products())

    def lowest_layer(self, product: Product) -> int:
        """The first layer that runs a product: 1 if layer 0 would make only an input's gradient that is left out."""
        stack = self.backward.stack if self.is_backward and "diff_src_layer" not in self.tensors else None
        return int(bool(stack and product.result == stack.output and product in self.backward.products()))

    def restarts(self, state: Carry | State) -> bool:
        """Whether a reset before the first valid step zeroes this state's initial value, or backward its gradient."""
        ends = [self.tensors[name] for name in (state.source, state.target) if name in self.tensors]
        return all(tensor.role is not Role.constants for tensor in ends)

    def _without_gradients(self) -> tuple[str, ...]:
        """The tensors whose gradients the backward program leaves out. Those between layers stay in."""
        graph = self.graph
        names = {*graph.windows(*PLAIN_READERS, Op.products)}
        names |= {name for state in graph.states for name in (state.source, state.target)}
        names |= {channels.tensor for channels in (*graph.inputs, *graph.outputs)}
        if self.problem.extent.layers > 1:
            names -= {graph.inputs[0].tensor, graph.outputs[0].tensor}
        return tuple(sorted(name for name in names - {"", CUTS} if gradient_name(name) not in self.tensors))

    def _can_be_packed(self, name: str) -> bool:
        """Whether products alone read a tensor, and read all of it, so that a packed layout loses nothing."""
        covered = cover_once(self.matrices.get(name, ()), self.tensors[name].layout.dims)
        return covered and name not in self.graph.windows(*PLAIN_READERS)
