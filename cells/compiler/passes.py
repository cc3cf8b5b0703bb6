"""The whole way from a cell's graph to what the engines run, remembered for each graph."""

from __future__ import annotations

import functools

from rnnl.base.lazy import lazy
from rnnl.cells.compiler.derivative import derivative, derivative_without
from rnnl.cells.compiler.factors import with_factors_outside
from rnnl.cells.compiler.heads import follows_by_head
from rnnl.cells.compiler.idioms import without_overflows
from rnnl.cells.compiler.lowering import backward_program, forward_program
from rnnl.cells.compiler.pieces import in_pieces
from rnnl.cells.compiler.products import fused_products
from rnnl.cells.compiler.program import Program
from rnnl.cells.compiler.storage import Taped
from rnnl.cells.compiler.variants import in_type, with_resets
from rnnl.cells.graph import Graph


class Passes:
    """A graph in pieces and in its data type, with its derivative and its programs, each made on first use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def without_gradients(self, absent: tuple[str, ...]) -> Passes:
        """The passes for when the gradients of these tensors are not given, or not wanted. The tape is the same."""
        return _partial(self, absent) if absent else self

    @lazy
    def differentiated(self) -> tuple[Graph, Graph]:
        """The graph with what training keeps, and its derivative."""
        return derivative(self.graph)

    @lazy
    def inference(self) -> Program:
        return forward_program(self.graph, training=False)[0]

    @property
    def training(self) -> Program:
        """The forward program that writes the tape."""
        return self._training[0]

    @lazy
    def backward(self) -> Program:
        return backward_program(self.differentiated[1], *self._training)

    @lazy
    def backward_by_head(self) -> Program | None:
        """A backward program whose heads can each follow their own replay, while its tape is in the cache; if any."""
        if self.training.heads == 1:
            return None
        program = backward_program(self.differentiated[1], *self._training, tape_is_late=True)
        return program if follows_by_head(self.training, program) else None

    @lazy
    def _training(self) -> tuple[Program, Taped]:
        return forward_program(self.differentiated[0], training=True)


class _Partial(Passes):
    def __init__(self, whole: Passes, absent: tuple[str, ...]) -> None:
        super().__init__(whole.graph)
        forward = whole.differentiated[0]
        vars(self).update(differentiated=(forward, derivative_without(forward, absent)), _training=whole._training)


_partial = functools.lru_cache(maxsize=512)(_Partial)


def passes_of(graph: Graph, resets: bool = False, data_type: str = "f32", scale: float = 1, shift: float = 0) -> Passes:
    return _remembered(graph, resets, data_type, scale, shift)  # under one key, whichever arguments were given


@functools.lru_cache(maxsize=512)
def _remembered(graph: Graph, resets: bool, data_type: str, scale: float, shift: float) -> Passes:
    pieces = with_factors_outside(without_overflows(in_pieces(with_resets(graph) if resets else graph)))
    return Passes(in_type(fused_products(pieces), data_type, scale, shift))
