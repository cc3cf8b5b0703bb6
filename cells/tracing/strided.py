"""Takes every n-th unit of a product by taking every n-th column of its weights, as for interleaved gates."""

from __future__ import annotations

from rnnl.cells.graph import Term
from rnnl.cells.operations import Op


def strided(term: Term, units: range) -> Term | None:
    """Some evenly spaced units of a value, computed on their own. None if they are an input's or a state's."""
    builder, count = term.builder, len(units)
    made: dict[tuple[Term, int], Term] = {}
    waiting = [(term, units.start)]
    while waiting:
        value, start = waiting[-1]
        op, _, _, attr = node = value.node
        if op.is_elementwise or op is Op.slice:
            parts = [(arg, start + (node.integer if op is Op.slice else 0)) for arg in value.args]
            if missing := [part for part in parts if part not in made]:
                waiting += missing
                continue
            args = [made[part] for part in parts]
            result = args[0] if op is Op.slice else builder.add(op, args, count, attr)
        elif op in (Op.vector, Op.product):
            columns = node.window.part(len(node.window.shape) - 1, start, count, units.step)
            result = builder.add(op, value.args, count, columns)
        elif op in (Op.literal, Op.broadcast):
            result = builder.add(op, value.args, count, attr)
        else:
            return None
        made[waiting.pop()] = result
    return made[term, units.start]
