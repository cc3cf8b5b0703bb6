"""Takes a factor out of a fold if it is the same in all the terms of each sum: k·(a S) becomes a (k·S).

That saves a multiplication for each unit of the matrix, and changes only the rounding.
"""

from __future__ import annotations

import math

import numpy as np

from rnnl.cells.graph import Builder, Graph, Node, Term
from rnnl.cells.operations import Op
from rnnl.cells.patterns import Pattern


def with_factors_outside(graph: Graph) -> Graph:
    return graph.rewritten(_rule) if graph.has_axes else graph


def _rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
    if node.op is not Op.fold or args[0].node.op is not Op.multiply or node.width >= args[0].width:
        return None
    if (
        math.prod(length for length, stride, _ in node.pattern.axes if stride) < node.width
    ):  # an infinite factor would make NaN of an empty sum
        return None
    for scaled, other in (args[0].args, args[0].args[::-1]):
        if scaled.node.op is Op.multiply:
            for factor, rest in (scaled.args, scaled.args[::-1]):
                if outside := _for_each_sum(factor, node):
                    return (rest * other).folded(Op.sum, node.pattern, node.width) * outside
    return None


def _for_each_sum(factor: Term, fold: Node) -> Term | None:
    """The factor's value in each unit of the fold's result, if it has only one."""
    if factor.node.op in (Op.literal, Op.number, Op.broadcast):
        return factor.builder.add(factor.node.op, factor.args, fold.width, factor.node.attr)
    if factor.node.op is not Op.view:
        return None
    sums, places = fold.pattern.places(), factor.node.pattern.places()
    of_sums = np.zeros(fold.width, np.intp)
    of_sums[sums] = places
    pattern = Pattern.matching(of_sums) if np.array_equal(of_sums[sums], places) else None
    return factor.args[0].viewed(pattern) if pattern else None
