"""Turns what users write for the logistic function and softplus into those, as exp alone overflows at 89 in f32."""

from __future__ import annotations

from rnnl.cells.graph import Builder, Graph, Node, Term


def without_overflows(graph: Graph) -> Graph:
    """For a graph in pieces, where no slice hides an idiom any more."""
    return graph.rewritten(_rule) if any(node.op == "exp" for node in graph.nodes) else graph


def _rule(node: Node, args: list[Term], builder: Builder) -> Term | None:
    if node.op == "divide" and (power := _exp_beside_one(args[1])):
        (x,) = power.args
        if _unspread(args[0]) is power:
            return x.apply("logistic").widened(node.width)
        return args[0] * (-x).apply("logistic")
    if node.op == "log" and (power := _exp_beside_one(args[0])):
        return power.args[0].apply("softplus").widened(node.width)
    if node.op == "log1p" and args[0].node.op == "exp":
        return args[0].args[0].apply("softplus")
    return None


def _exp_beside_one(term: Term) -> Term | None:
    """The exp(x) of 1 + exp(x)."""
    if (term := _unspread(term)).node.op == "add":
        for one, power in (term.args, term.args[::-1]):
            if one.is_literal(1) and _unspread(power).node.op == "exp":
                return _unspread(power)
    return None


def _unspread(term: Term) -> Term:
    return term.args[0] if term.node.op == "broadcast" else term
