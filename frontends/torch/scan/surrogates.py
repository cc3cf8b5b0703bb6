"""The gradient of an ``autograd.Function``, such as a spiking neuron's, from its own backward.

A backward that multiplies each element of the gradient by some slope is run on ones, which gives the slopes. The
Function's result then has the gradient of ``slope * input``, summed over its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rnnl.frontends.torch.scan.aten import VIEWS
from rnnl.frontends.torch.scan.recorder import Recorder
from rnnl.frontends.torch.scan.steps import Call, Constant, Value

_ADVICE = "let backward return the gradient times an element-wise slope, or write y = soft + (hard - soft).detach()"


def give_gradient(recorder: Recorder, result: Tensor, prepare: Callable[[Sequence[Tensor]], None]) -> None:
    """``prepare`` does the same for those of its inputs that are results of Functions too."""
    node: Any = result.grad_fn
    code = getattr(node._forward_cls.backward, "__code__", None)
    name, place = node._forward_cls.__name__, f"{code.co_filename}:{code.co_firstlineno}" if code else ""

    def refuse(why: str) -> Any:
        recorder.refuse(f"the autograd.Function {name}, {why},", _ADVICE, place)

    if len(node._input_metadata) != 1:
        refuse("which has several results")
    start = len(recorder.step.calls)
    with torch.no_grad():
        ones = torch.ones_like(result)
        seed = recorder.argument(ones)
        slopes = node.apply(ones)
    slopes = slopes if isinstance(slopes, tuple) else (slopes,)
    scaled = _scaled_values(recorder.step.calls[start:], seed)
    edges = [edge for edge in node.next_functions if edge[0]]
    needed = [slope for slope, needs in zip(slopes, node.needs_input_grad) if needs]
    if len(edges) != len(needed):
        refuse("whose backward gives too few gradients")
    terms = []
    for (source, number), slope in zip(edges, needed):
        if slope is None:
            continue
        if recorder.argument(slope) not in scaled or str(slope.shape) != str(result.shape):
            refuse("whose backward is no element-wise product with the gradient")
        found = [source.variable] if type(source).__name__ == "AccumulateGrad" else []
        found += [it for it in recorder.known_tensors() if it.grad_fn is source and it.output_nr == number]
        if not found or str(torch.broadcast_shapes(found[0].shape, result.shape)) != str(result.shape):
            refuse("whose input is changed in place, or has another shape")
        prepare(found)
        factor = recorder.emit("stop_gradient", recorder.argument(slope))
        terms.append(recorder.emit("mul", factor, recorder.argument(found[0])))
    total = reduce(lambda a, b: recorder.emit("add", a, b), terms) if terms else 0
    recorder.rebind(result, recorder.emit("with_gradient_of", recorder.argument(result), total))


def _scaled_values(calls: Sequence[Call], seed: Value) -> set[Any]:
    """Those that are the seed, or zeros, times something that does not depend on it."""
    scaled, others = {seed}, set[Value]()  # the others depend on it in some other way
    aliases: dict[Value, set[Value]] = {}

    def is_free(it: Any) -> bool:
        return all(not isinstance(leaf, Value) or leaf not in scaled | others for leaf in tree_leaves(it))

    def is_scaled(it: Any) -> bool:
        return it in scaled or it in zeros or (not it.array().any() if isinstance(it, Constant) else it == 0)

    zeros: set[Value] = set()
    for name, args, keywords, results, _ in calls:
        if name == "assign":
            changed = aliases.get(args[0], {args[0]})
            zeros -= changed
            if not (is_free(args[1]) and is_free(list(changed))):
                scaled -= changed
                others |= changed
            if args[1] in scaled and len(changed) == 1:
                scaled, others = scaled | changed, others - changed
            continue
        if name in VIEWS and isinstance(args[0], Value):
            group = aliases.setdefault(args[0], {args[0]})
            group.update(results)
            aliases.update(dict.fromkeys(results, group))
        if name in ("zeros_like", "zero"):
            zeros.update(results)
        elif name not in ("ones_like", "full_like") and not is_free((args, keywords)):
            roles = _ROLES.get(name, ()) if not keywords.get("rounding_mode") and is_free(keywords) else ()
            tests = {"s": is_scaled, "f": is_free}
            fits = any(all(tests[role](it) for role, it in zip(each, args)) for each in roles)
            (scaled if fits else others).update(results)
    return scaled | zeros


# For each operator, the ways in which its arguments may be scaled (s) or free (f) for its result to be scaled.
_ROLES = {
    **dict.fromkeys(("clone", "alias", "detach", "stop_gradient", "neg", "_to_copy"), ("s",)),
    **dict.fromkeys(("add", "sub", "rsub"), ("ss",)),
    **dict.fromkeys(("masked_fill", "index_put"), ("sfs",)),
    "mul": ("sf", "fs"),
    "div": ("sf",),
    "where": ("fss",),
}
