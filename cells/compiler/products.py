"""Fuses the products that share an operand, so that it is read once and their weights lie together."""

from __future__ import annotations

from collections import defaultdict
from itertools import pairwise

from rnnl.cells.graph import Builder, Graph, Node, Term
from rnnl.cells.operations import Op
from rnnl.cells.windows import Window, apart


def fused_products(graph: Graph) -> Graph:
    """The graph with every ``product`` as a ``plane`` of ``products``."""
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is Op.product:
            families[node.args, node.window.tensor, node.window.shape, node.window.steps].append(node)
    places: dict[Node, tuple[Window, int]] = {}
    for family in families.values():
        family.sort(key=lambda node: node.window)
        places.update(zip(family, _as_planes([node.window for node in family])))

    def rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
        if node.op is not Op.product:
            return None
        weights, plane = places[node]
        return builder.add(Op.plane, [builder.add(Op.products, args, node.width, weights)], node.width, plane)

    return graph.rewritten(rule)


def _as_planes(windows: list[Window]) -> list[tuple[Window, int]]:
    """For each matrix, a window of planes and its plane there. Evenly spaced ones share one, which may have gaps."""
    alone = [(window.with_axes([None, 0, None, 1]), 0) for window in windows]
    if len(windows) > 1:
        step = min(tuple(b - a for a, b in zip(one.origin, two.origin)) for one, two in pairwise(windows))
        lattice = alone[0][0].repeated(2, 2 * len(windows), step)
        planes = {lattice.part(2, plane, 1).origin: plane for plane in range(2 * len(windows))}
        if all(window.origin in planes for window in windows):
            shared = lattice.part(2, 0, planes[windows[-1].origin] + 1)
            if apart([shared]):
                return [(shared, planes[window.origin]) for window in windows]
    return alone
