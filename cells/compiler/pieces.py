"""Takes slices and concatenations out of a graph, by cutting every value into the pieces that are used apart.

So the quarters of a product become four products, which ``products`` joins again, and a product of a concatenation
becomes a sum of two. Where cuts would breed, as when a state is rotated by one unit, a shift moves the units instead.
So it does where a cut would reach a view or a fold, whose pieces would have no pattern.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

from rnnl.cells.graph import Builder, Channels, Graph, Node, State, Term, total
from rnnl.cells.operations import Family, Op, unhandled
from rnnl.cells.patterns import Pattern

_MAX_PIECES = 512
_MAX_SINGLE_UNITS = 16


def _needs_no_cuts(node: Node) -> bool:
    """Whether any part of a value is as cheap to make as the whole."""
    return node.op.is_constant or node.op is Op.broadcast


class _Cuts:
    """Values that are linked, unit for unit at some distance, are cut in the same places."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._links: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._cuts: dict[int, set[int]] = defaultdict(set)
        self._whole = {number for number, node in enumerate(graph.nodes) if node.op.has_pattern}
        self._whole |= {node.args[0] for node in graph.nodes if node.op.has_pattern and node.op.is_reduction}
        for state in graph.states:
            self._link(state.value, state.next, 0)
        for number, node in enumerate(graph.nodes):
            if node.op.is_elementwise:
                for arg in node.args:
                    self._link(arg, number, 0)
        too_fine = _fine_concatenations(graph.nodes)
        for number, node in enumerate(graph.nodes):
            if node.op.traits.family is Family.layout and number not in too_fine:
                self._try_to_see_through(number, node)

    def spans(self, number: int) -> list[tuple[int, int]]:
        """The start and the width of each piece."""
        edges = [0, *sorted(self._cuts[number]), self._nodes[number].width]
        return [(start, stop - start) for start, stop in pairwise(edges)]

    def _link(self, first: int, second: int, distance: int) -> None:
        if not _needs_no_cuts(self._nodes[first]) and not _needs_no_cuts(self._nodes[second]):
            self._links[first].append((second, distance))
            self._links[second].append((first, -distance))

    def _try_to_see_through(self, number: int, node: Node) -> None:
        """Link a slice or a concatenation to its arguments and spread the cuts, or undo that if they would breed."""
        starts = _starts(self._nodes, node)
        seeds = {(number, cut) for cut in (*starts, *self._cuts[number])}
        for arg, start in zip(node.args, starts):
            seeds |= {(number, start + cut) for cut in self._cuts[arg]} | {(arg, -start), (arg, node.width - start)}
            seeds |= {(arg, cut - start) for cut in self._cuts[number]}
        before = {end: len(self._links[end]) for end in (number, *node.args)}
        for arg, start in zip(node.args, starts):
            self._link(arg, number, start)
        added: list[tuple[int, int]] = []
        waiting = list(seeds)
        while waiting:
            value, cut = waiting.pop()
            is_new = 0 < cut < self._nodes[value].width and cut not in self._cuts[value]
            if not is_new or _needs_no_cuts(self._nodes[value]):
                continue
            breeds = (value == number and (value, cut) not in seeds) or len(self._cuts[value]) == _MAX_PIECES
            if breeds or value in self._whole:
                for value, cut in added:
                    self._cuts[value].remove(cut)
                for end, count in before.items():
                    del self._links[end][count:]
                return
            self._cuts[value].add(cut)
            added.append((value, cut))
            waiting += [(other, cut + distance) for other, distance in self._links[value]]


def _fine_concatenations(nodes: tuple[Node, ...]) -> set[int]:
    """The concatenations of very many single units, as in ``h[:, ::-1]``, and their parts. To cut there would break
    each product that they meet into as many as it has elements."""
    found: set[int] = set()
    for number, (op, args, width, _) in enumerate(nodes):
        if op is Op.concatenate and len(set(args)) > max(_MAX_SINGLE_UNITS, width // 4):
            found.update((number, *args))
    return found


def _starts(nodes: tuple[Node, ...], node: Node) -> list[int]:
    """Where the first unit of each argument would be in the result."""
    return [-node.integer] if node.op is Op.slice else [0, *accumulate(nodes[arg].width for arg in node.args[:-1])]


class _Pieces:
    """The pieces of every value, in a new graph."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        self.builder = Builder()
        cuts = _Cuts(graph)
        self.made: dict[int, list[tuple[int, Term]]] = {}
        spans = [(state.value, start) for state in graph.states for start, _ in cuts.spans(state.value)]
        self._states = {span: position for position, span in enumerate(spans)}
        for number, node in enumerate(graph.nodes):
            if not _needs_no_cuts(node):
                self.made[number] = [(start, self._make(number, start, width)) for start, width in cuts.spans(number)]

    def of(self, number: int) -> list[tuple[int, Term]]:
        """The pieces of a value, each with its first unit."""
        return self.made.get(number) or [(0, self.part(number, 0, self._nodes[number].width))]

    def part(self, number: int, start: int, width: int) -> Term:
        """Some consecutive units of a value."""
        op, args, _, attr = node = self._nodes[number]
        if op is Op.broadcast:
            return self.part(args[0], 0, 1).widened(width)
        if op.is_constant:
            return self.builder.add(op, (), width, node.window.part(0, start, width) if op is Op.vector else attr)
        return self._assembled(self.made[number], start, width)

    def _assembled(self, pieces: list[tuple[int, Term]], start: int, width: int) -> Term:
        terms = [
            piece
            if (first, piece.width) == (start, width)
            else self.builder.add(Op.shift, [piece], width, start - first)
            for first, piece in pieces
            if first < start + width and start < first + piece.width
        ]
        return total(terms or [self.builder.literal(0, width)])

    def _view(self, number: int, pattern: Pattern) -> Term:
        """A view of the piece that has all its places, or else of their span."""
        span = pattern.span
        for first, piece in self.of(number):
            if first <= span.start and span.stop <= first + piece.width:
                return piece.viewed(pattern.moved(-first))
        return self.part(number, span.start, len(span)).viewed(pattern.moved(-span.start))

    def _make(self, number: int, start: int, width: int) -> Term:
        """One piece of a value, from the pieces of its arguments."""
        op, args, _, attr = node = self._nodes[number]
        add = self.builder.add
        if op is Op.input:
            return add(op, (), width, (node.tensor, node.channel + start))
        if op is Op.state:
            return add(op, (), width, self._states[number, start])
        if op is Op.product:
            columns = node.window.part(1, start, width)
            return total([piece @ columns.part(0, first, piece.width) for first, piece in self.of(args[0])])
        if op is Op.take:
            return add(op, [self.part(args[0], 0, width)], width, node.window.part(1, start, width))
        if op is Op.shift:
            return self._assembled(self.of(args[0]), start + node.integer, width)
        if op is Op.view:
            return self._view(args[0], node.pattern)
        if op.has_pattern:
            return add(op, [self.part(args[0], 0, node.pattern.size)], width, attr)
        if op.is_reduction:
            return _reduced(op, [piece for _, piece in self.of(args[0])])
        if op.is_elementwise:
            return add(op, [self.part(arg, start, width) for arg in args], width, attr)
        if op.traits.family is not Family.layout:
            unhandled(op, "the cut into pieces")
        parts = []
        for arg, first in zip(args, _starts(self._nodes, node)):
            low, high = max(start, first), min(start + width, first + self._nodes[arg].width)
            if low < high:
                parts.append((low, self.part(arg, low - first, high - low)))
        return self._assembled(parts, start, width)


def _reduced(op: Op, pieces: list[Term]) -> Term:
    """The sum or the maximum of all the pieces' units. Pieces of one width meet unit by unit first."""
    combine = {Op.sum: Op.add, Op.max: Op.maximum}[op]
    by_width: dict[int, Term] = {}
    for piece in pieces:
        by_width[piece.width] = by_width[piece.width].apply(combine, piece) if piece.width in by_width else piece
    result, *others = (piece.reduced(op) for piece in by_width.values())
    for other in others:
        result = result.apply(combine, other)
    return result


def in_pieces(graph: Graph) -> Graph:
    """The graph without slices and concatenations. Its inputs, states and outputs are in pieces too."""
    graph = graph.rewritten()
    pieces = _Pieces(graph)

    def channels(whole: tuple[Channels, ...]) -> tuple[Channels, ...]:
        return tuple(
            Channels(tensor, start, piece.number) for tensor, _, value in whole for start, piece in pieces.of(value)
        )

    inputs, outputs = channels(graph.inputs), channels(graph.outputs)
    states = tuple(
        State(state.source, state.target, start, piece.number, pieces.part(state.next, start, piece.width).number)
        for state in graph.states
        for start, piece in pieces.of(state.value)
    )
    return replace(graph, nodes=tuple(pieces.builder.nodes), inputs=inputs, states=states, outputs=outputs).rewritten()
