"""Turns what users write for the logistic function and softplus into those, as exp alone overflows at 89 in f32."""

from __future__ import annotations

from rnnl.cells.graph import Builder, Graph, Node, Term
from rnnl.cells.operations import Op


def without_overflows(graph: Graph) -> Graph:
    """The graph with those idioms replaced. It must be in pieces, so that no slice hides one."""
    return graph.rewritten(_rule) if any(node.op is Op.exp for node in graph.nodes) else graph


def _rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
    if node.op is Op.divide and (power := _exp_beside_one(args[1])):
        (x,) = power.args
        if _before_broadcast(args[0]) is power:
            return x.apply(Op.logistic).widened(node.width)
        return args[0] * (-x).apply(Op.logistic)
    if node.op is Op.log and (power := _exp_beside_one(args[0])):
        return power.args[0].apply(Op.softplus).widened(node.width)
    if node.op is Op.log1p and args[0].node.op is Op.exp:
        return args[0].args[0].apply(Op.softplus)
    return None


def _exp_beside_one(term: Term) -> Term | None:
    """The exp(x), if the term is 1 + exp(x)."""
    term = _before_broadcast(term)
    if term.node.op is Op.add:
        for one, power in (term.args, term.args[::-1]):
            if one.is_literal(1) and _before_broadcast(power).node.op is Op.exp:
                return _before_broadcast(power)
    return None


def _before_broadcast(term: Term) -> Term:
    return term.args[0] if term.node.op is Op.broadcast else term
