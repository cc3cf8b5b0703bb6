"""Takes every n-th unit of a product by taking every n-th column of its weights, as for interleaved gates."""

from __future__ import annotations

from rnnl.cells.graph import Term
from rnnl.cells.operations import TABLE


def strided(term: Term, units: range) -> Term | None:
    """Those units of the value, computed on their own. None if that reaches the units of an input or a state."""
    builder, count = term.builder, len(units)
    made: dict[tuple[Term, int], Term] = {}
    waiting = [(term, units.start)]
    while waiting:
        value, start = waiting[-1]
        op, _, _, attr = value.node
        if op in TABLE or op == "slice":
            parts = [(arg, start + (attr if op == "slice" else 0)) for arg in value.args]
            if missing := [part for part in parts if part not in made]:
                waiting += missing
                continue
            args = [made[part] for part in parts]
            result = args[0] if op == "slice" else builder.add(op, args, count, attr)
        elif op in ("vector", "product"):
            result = builder.add(op, value.args, count, attr.part(len(attr.shape) - 1, start, count, units.step))
        elif op in ("literal", "broadcast"):
            result = builder.add(op, value.args, count, attr)
        else:
            return None
        made[waiting.pop()] = result
    return made[term, units.start]
