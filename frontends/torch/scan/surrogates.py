"""The gradient of an ``autograd.Function``, such as a spiking neuron's, from its own backward.

A backward that multiplies each element of the gradient by some slope is run on ones, which gives the slopes. The
Function's result then has the gradient of ``slope * input``, summed over its inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnl.frontends.torch.scan.aten.shapes import VIEWS
from rnnl.frontends.torch.scan.dispatch import Recorder
from rnnl.frontends.torch.scan.records import Surrogate
from rnnl.frontends.torch.scan.steps import Constant, OperatorCall, ValueRef
from rnnl.frontends.torch.support.internals import tree_leaves

Refuse = Callable[[str, str, str], NoReturn]  # of what, what to write instead, and the place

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


def described(result: Tensor) -> Surrogate:
    """The Function that made a tensor."""
    node: Any = result.grad_fn
    code = getattr(node._forward_cls.backward, "__code__", None)
    return Surrogate(node._forward_cls.__name__, f"{code.co_filename}:{code.co_firstlineno}" if code else "")


def _refuse(refuse: Refuse, function: Surrogate, why: str) -> NoReturn:
    refuse(f"the autograd.Function {function.name}, {why},", _ADVICE, function.place)


def inputs_of(result: Tensor, seen: Sequence[Tensor], refuse: Refuse) -> list[Tensor]:
    """The inputs that need a gradient, of the Function that made ``result``. Each is a leaf, or is in ``seen``."""
    node: Any = result.grad_fn
    if len(node._input_metadata) != 1:
        _refuse(refuse, described(result), "which has several results")
    inputs = []
    for source, number in node.next_functions:
        if source is not None:
            found = [source.variable] if hasattr(source, "variable") else []
            found += [tensor for tensor in seen if tensor.grad_fn is source and tensor.output_nr == number]
            if not found:
                _refuse(refuse, described(result), "whose input is changed in place, or never read")
            inputs.append(found[0])
    return inputs


def slopes_of(node: Any, function: Surrogate, ones: Tensor, refuse: Refuse) -> list[Tensor | None]:
    """What a Function's backward makes of ones, for each input that needs a gradient."""
    slopes = node.apply(ones)
    slopes = slopes if isinstance(slopes, tuple) else (slopes,)
    if len(slopes) < len(node.needs_input_grad):
        _refuse(refuse, function, "whose backward gives too few gradients")
    return [slope for slope, is_needed in zip(slopes, node.needs_input_grad) if is_needed]


def with_gradient(recorder: Recorder, function: Surrogate, result: Tensor, ones: Tensor, *others: Tensor) -> Tensor:
    """The fake result of a Function, with its gradient. ``others`` are the inputs, and then their slopes."""
    inputs, slopes = others[: len(others) // 2], others[len(others) // 2 :]
    seed = recorder.argument(ones)
    calls = recorder.step.calls
    start = next(position for position, call in enumerate(calls) if seed in call.results)
    scaled = _scaled_values(calls[start + 1 :], seed, {torch.float32, *(tensor.dtype for tensor in (result, *inputs))})
    recorder.step.functions.append(function.name)
    linked = result.detach()
    terms = []
    for tensor, slope in zip(inputs, slopes):
        if recorder.argument(slope) not in scaled or str(slope.shape) != str(result.shape):
            _refuse(recorder.refuse, function, "whose backward is no element-wise product with the gradient")
        if not _broadcasts(tensor, result):
            _refuse(recorder.refuse, function, "whose input has another shape")
        factor = recorder.emit("stop_gradient", recorder.argument(slope))
        terms.append(recorder.emit("mul", factor, recorder.argument(tensor)))
        linked = linked + tensor.to(result.dtype)  # only so that autograd knows where the gradient goes
    total = reduce(lambda a, b: recorder.emit("add", a, b), terms) if terms else 0
    recorder.adopt(linked, recorder.emit("with_gradient_of", recorder.argument(result), total), result)
    return linked


def _broadcasts(tensor: Tensor, to: Tensor) -> bool:
    """Whether one shape broadcasts to the other. Sizes are compared as text, as the batch's has no value."""
    pairs = zip(reversed(tensor.shape), reversed(to.shape))
    return tensor.dim() <= to.dim() and all(str(own) in ("1", str(other)) for own, other in pairs)


def _scaled_values(calls: Sequence[OperatorCall], seed: ValueRef, own_types: set[torch.dtype]) -> set[ValueRef]:
    """The values that are zeros, or the seed times something that does not depend on it.

    A cast to any but the Function's own types rounds the gradient on purpose, which no slope does.
    """
    kinds = {seed: _SCALED}  # any other is free of the seed
    bases: dict[ValueRef, ValueRef] = {}  # of those that are all of another
    viewed: set[ValueRef] = set()

    def kind_of(value: Any) -> str:
        if isinstance(value, ValueRef):
            return kinds.get(bases.get(value, value), _FREE)
        if isinstance(value, list | tuple | dict):
            return _FREE if all(kind_of(leaf) in (_FREE, _ZERO) for leaf in tree_leaves(value)) else _OTHER
        return _ZERO if (not value.array().any() if isinstance(value, Constant) else value == 0) else _FREE

    for name, args, keywords, results, types, _ in calls:
        if name in ("alias", "detach"):
            bases[results[0]] = bases.get(args[0], args[0])
        elif name == "assign":
            target = bases.get(args[0], args[0])
            if target in viewed:  # other values change with it
                return set()
            kinds[target] = kind_of(args[1])
        elif name in ("zeros_like", "zero"):
            kinds[results[0]] = _ZERO
        elif name not in ("ones_like", "full_like") and kind_of((args, keywords)) != _FREE:
            rounds = keywords.get("rounding_mode") or not own_types.issuperset(filter(None, types))
            roles = () if rounds else _ROLES.get(name, ())
            fits = any(all(kind_of(value) in (role, _ZERO) for role, value in zip(each, args)) for each in roles)
            kinds.update(dict.fromkeys(results, _SCALED if fits else _OTHER))
        if name in VIEWS and name not in ("alias", "detach"):
            viewed.update((bases.get(args[0], args[0]), *results))
    return {value for value in (*kinds, *bases) if kind_of(value) in (_SCALED, _ZERO)}
