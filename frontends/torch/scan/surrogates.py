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
_SCALED, _FREE, _ZERO, _OTHER = "sfzo"
# For each operator, the ways in which its arguments may be scaled or free for its result to be scaled.
_ROLES = {
    **dict.fromkeys(("clone", "stop_gradient", "neg", "_to_copy"), ("s",)),
    **dict.fromkeys(("add", "sub", "rsub"), ("ss",)),
    **dict.fromkeys(("masked_fill", "index_put"), ("sfs",)),
    "mul": ("sf", "fs"),
    "div": ("sf",),
    "where": ("fss",),
}


def give_gradient(recorder: Recorder, result: Tensor, prepare: Callable[[Sequence[Tensor]], None]) -> None:
    """``prepare`` does the same for those of its inputs that are results of Functions too."""
    node: Any = result.grad_fn
    code = getattr(node._forward_cls.backward, "__code__", None)
    name, place = node._forward_cls.__name__, f"{code.co_filename}:{code.co_firstlineno}" if code else ""

    def refuse(why: str) -> Any:
        recorder.refuse(f"the autograd.Function {name}, {why},", _ADVICE, place)

    if len(node._input_metadata) != 1:
        refuse("which has several results")
    with torch.no_grad():
        ones = torch.ones_like(result).clone()
        seed, start = recorder.argument(ones), len(recorder.step.calls)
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
        if not found or not _broadcasts(found[0], result):
            refuse("whose input is changed in place, or has another shape")
        prepare(found)
        factor = recorder.emit("stop_gradient", recorder.argument(slope))
        terms.append(recorder.emit("mul", factor, recorder.argument(found[0])))
    total = reduce(lambda a, b: recorder.emit("add", a, b), terms) if terms else 0
    recorder.rebind(result, recorder.emit("with_gradient_of", recorder.argument(result), total))


def _broadcasts(tensor: Tensor, to: Tensor) -> bool:
    """Sizes are compared as text, since the batch size has no value."""
    pairs = zip(reversed(tensor.shape), reversed(to.shape))
    return tensor.dim() <= to.dim() and all(str(own) in ("1", str(other)) for own, other in pairs)


def _scaled_values(calls: Sequence[Call], seed: Value) -> set[Value]:
    """Those that are zeros, or the seed times something that does not depend on it."""
    kinds = {seed: _SCALED}  # any other is free of the seed
    bases: dict[Value, Value] = {}  # of those that are all of another
    viewed: set[Value] = set()

    def kind_of(it: Any) -> str:
        if isinstance(it, Value):
            return kinds.get(bases.get(it, it), _FREE)
        if isinstance(it, list | tuple | dict):
            return _FREE if all(kind_of(leaf) in (_FREE, _ZERO) for leaf in tree_leaves(it)) else _OTHER
        return _ZERO if (not it.array().any() if isinstance(it, Constant) else it == 0) else _FREE

    for name, args, keywords, results, _ in calls:
        if name in ("alias", "detach"):
            bases[results[0]] = bases.get(args[0], args[0])
        elif name == "assign":
            if (target := bases.get(args[0], args[0])) in viewed:  # other values change with it
                return set()
            kinds[target] = kind_of(args[1])
        elif name in ("zeros_like", "zero"):
            kinds[results[0]] = _ZERO
        elif name not in ("ones_like", "full_like") and kind_of((args, keywords)) != _FREE:
            roles = _ROLES.get(name, ()) if not keywords.get("rounding_mode") else ()
            fits = any(all(kind_of(it) in (role, _ZERO) for role, it in zip(each, args)) for each in roles)
            kinds.update(dict.fromkeys(results, _SCALED if fits else _OTHER))
        if name in VIEWS and name not in ("alias", "detach"):
            viewed.update((bases.get(args[0], args[0]), *results))
    return {it for it in (*kinds, *bases) if kind_of(it) in (_SCALED, _ZERO)}
