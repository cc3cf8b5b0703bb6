"""Origin: the cell that a call came from, for the second derivative of an ``autograd.Function``.

A Step has only the value of a Function's slope, and not how that depends on anything. So the cell itself runs again,
where it can be shown to do just what it did.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.tensors import is_sequence
from rnnl.frontends.torch.scan.plain.cells import looped
from rnnl.frontends.torch.scan.plain.replay import with_gradient_of
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.traces import Traces
from rnnl.frontends.torch.support.internals import tree_map_only


def refuse(program: Program, why: str) -> NoReturn:
    raise Unimplemented(
        f"Scan has no second-order gradients (create_graph=True) through the autograd.Function "
        f"{program.step.functions[0]} {why}; use torch.func.grad, or call the cell in a Python loop"
    )


class Origin:
    def __init__(
        self, traces: Traces, cell: Callable[..., Any], setting: StepSetting, weights: Sequence[Tensor]
    ) -> None:
        self._traces = traces
        self._setting = setting
        self._weights = [weakref.ref(weight) if weight.requires_grad else None for weight in weights]
        # Weakly, as a model that keeps a result would be in a cycle through autograd, which is never collected.
        self._cell = weakref.ref(cell) if type(cell).__weakrefoffset__ else lambda: None

    def rerun(
        self, program: Program, arguments: Sequence[Tensor], validity: Mapping[str, Tensor], reverse: bool
    ) -> list[Tensor]:
        """What ``replayed`` gives, by the cell. All gradients go to ``arguments``, which stand in for its weights."""
        setting, cell = self._setting, self._cell()
        if cell is None:
            refuse(program, "in a cell that no longer exists")
        if program.draws:
            refuse(program, "in a cell that draws random numbers")
        given = [
            tensor.reshape((*tensor.shape[: 2 if is_sequence(name) else 1], *shape)).to(dtype)
            for (name, shape, dtype), tensor in zip(setting.given, arguments)
        ]
        saved = arguments[len(given) :]
        with torch.autocast(setting.device.type, setting.autocast, setting.autocast is not None, False):
            present, weights = self._traces.find(cell, setting, given)
            if present.key != program.key or not all(map(_is_unchanged, weights, self._weights, saved)):
                refuse(program, "in a cell that computes with its parameters alone, or that has changed since the call")
            stand_ins = {
                id(weight): with_gradient_of(weight, argument.reshape(weight.shape))
                for weight, argument in zip(weights, saved)
                if argument.requires_grad
            }
            with _Substitution(stand_ins):
                _, _, results = looped(cell, setting, given, validity, reverse)
        if _has_other_sources(results, arguments):
            refuse(program, "in a cell that gives a parameter itself to a Function")
        return results


def _is_unchanged(weight: Tensor, earlier: weakref.ref[Tensor] | None, saved: Tensor) -> bool:
    """Whether a weight has the values that it had. One with a gradient must also be the very same tensor."""
    if weight.requires_grad and (earlier is None or earlier() is not weight):
        return False
    return torch.equal(weight.detach().to(saved).reshape(saved.shape), saved)


def _has_other_sources(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> bool:
    """Whether a gradient could reach a leaf by any way but through these arguments."""
    seen = {None, *(argument.grad_fn for argument in arguments)}
    nodes: list[Any] = [*({result.grad_fn for result in results} - seen)]
    for node in nodes:
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        nodes += sources
    return any(hasattr(node, "variable") for node in nodes)


class _Substitution(TorchFunctionMode):
    """Gives PyTorch's functions other tensors, by the ids of those that they are called on."""

    def __init__(self, stand_ins: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, keywords = tree_map_only(Tensor, lambda it: self._stand_ins.get(id(it), it), (args, kwargs or {}))
        return func(*args, **keywords)
