"""Takes units apart and puts them together by slices and concatenations, where there is to be no view or fold."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from rnnl.base.errors import TooLarge
from rnnl.cells.compiler.limits import MAX_RUNS
from rnnl.cells.graph import Builder, Graph, Node, Term
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Units


@functools.lru_cache(maxsize=64)
def unrolled(graph: Graph) -> Graph:
    """The graph without views and folds, for an engine that lacks them. It may be TooLarge."""

    def rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
        if not node.op.has_pattern:
            return None
        if node.pattern.runs > MAX_RUNS:
            raise TooLarge(f"a value has more than {MAX_RUNS} lines")
        if node.op is Op.view:
            return assembled(_single_units(args[0]) or args, node.pattern.places())
        return _folded(node, args[0])

    return graph.rewritten(rule) if graph.has_axes else graph


def _single_units(term: Term, depth: int = 4) -> list[Term] | None:
    """Each unit on its own, of a little arithmetic on the sums of lines. Slices of that would cut all that it meets."""
    op, _, width, attr = term.node
    if op is Op.concatenate and len(term.args) == width:
        return term.args
    if op in (Op.literal, Op.number):
        return [term.builder.add(op, (), 1, attr)] * width
    if not op.is_elementwise or not depth:
        return None
    parts = [units for arg in term.args if (units := _single_units(arg, depth - 1))]
    return [term.builder.add(op, args, 1, attr) for args in zip(*parts)] if len(parts) == len(term.args) else None


def _folded(node: Node, term: Term) -> Term:
    """A fold whose places all get equally many units, or none, as the tracer's do."""
    reduction, combine, neutral = (Op.sum, Op.add, 0.0) if node.op is Op.fold else (Op.max, Op.maximum, -np.inf)
    places = node.pattern.places()
    reached = np.unique(places)
    lines = np.argsort(places, kind="stable").reshape(len(reached), -1)  # the units of each place
    if node.pattern.strides[-1] == 0:
        dense = concatenated([assembled([term], units).reduced(reduction) for units in lines])
    else:
        dense = functools.reduce(lambda a, b: a.apply(combine, b), [assembled([term], units) for units in lines.T])
    sources = np.full(node.width, dense.width)
    sources[reached] = np.arange(dense.width)
    return assembled([dense, term.builder.literal(neutral, 1)], sources)


def assembled(terms: Sequence[Term], units: Units) -> Term:
    """Units of the terms, counted as if those lay end to end, by runs that go up by one or stay."""
    builder = terms[0].builder
    ends = np.cumsum([term.width for term in terms])
    parts: list[Term] = []
    owners = np.searchsorted(ends, units, "right")
    moves = np.append(np.where(np.diff(owners) == 0, np.diff(units), -1), -1)
    # The first of several equal units begins a run, and does not end one.
    moves[:-1][(moves[:-1] == 1) & (moves[1:] == 0)] = -1
    changes = np.flatnonzero(np.diff(moves)) + 1
    start = 0
    while start < len(units):
        if len(parts) == MAX_RUNS:
            raise TooLarge(f"a value is put together from more than {MAX_RUNS} parts")
        move, term = moves[start], terms[owners[start]]
        stop = changes[np.searchsorted(changes, start, "right")] + 1 if move in (0, 1) else start + 1
        first = int(units[start] - ends[owners[start]] + term.width)
        width = int(stop - start) if move else 1
        part = term if width == term.width else builder.add(Op.slice, [term], width, first)
        parts.append(part.widened(int(stop - start)))
        start = stop
    return concatenated(parts)


def concatenated(parts: Sequence[Term]) -> Term:
    if len(parts) == 1:
        return parts[0]
    return parts[0].builder.add(Op.concatenate, parts, sum(part.width for part in parts))
