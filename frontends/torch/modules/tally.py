"""Tally: where the calls of a step loop sum their parameters' gradients.

Autograd would take new gradients from every step and add them up, which costs a small step more than its own work.
So each such call also depends on one shared node, which therefore runs after them all, and gives autograd their sum.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnl.frontends.torch.support.internals import _current_graph_task_id, _will_engine_execute_node
from rnnl.frontends.torch.support.versions import uncompiled

_AT_ONCE = 2**63 - 1  # as a node's sequence number: of those that are ready, autograd runs the highest first
_learns = operator.attrgetter("requires_grad")


class Sums(NamedTuple):
    """The parameters' gradients in one backward pass."""

    gradients: list[Tensor | None]
    addresses: Sequence[int]  # in the runner's order
    wanted: tuple[bool, ...]  # which parameters have one


class Tally:
    """Takes new calls until autograd has collected a sum, and lives as long as the graph of any of those calls."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._learning = [*map(_learns, parameters)]
        self.sums: dict[int, Sums] = {}  # by backward pass, as several may run at once
        self._asked: tuple[int | None, tuple[bool, ...]] = None, ()  # the latest pass, and what it wants
        self._is_open = [True]  # the node empties it, and must not hold the tally, which holds the node
        self.link: Tensor = _Collect.apply(self.sums, self._is_open, *parameters)  # type: ignore[no-untyped-call]
        if node := self.link.grad_fn:
            # By its age, the node could wait for those of earlier calls, such as the one at which FSDP collects.
            node._set_sequence_nr(_AT_ONCE)

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        return (
            bool(self._is_open)
            and all(map(operator.is_, parameters, self._parameters))
            and [*map(_learns, parameters)] == self._learning
        )

    def is_awaited(self) -> bool:
        """Whether the backward pass that is running will come to the shared node."""
        node = self.link.grad_fn
        return node is not None and _current_graph_task_id() >= 0 and _will_engine_execute_node(node)

    def wanted(self) -> tuple[bool, ...]:
        """Whether the running pass has a use for each parameter's gradient. It is asked once for the whole loop."""
        asked, node = self._asked, self.link.grad_fn
        if asked[0] != _current_graph_task_id():
            wanted = awaited(node.next_functions) if node else (False,) * len(self._parameters)
            asked = self._asked = _current_graph_task_id(), wanted
        return asked[1]


def awaited(edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
    """Whether the running backward pass has a use for the gradient on each of a node's ``next_functions``."""
    found = []
    for node, _ in edges:
        try:
            found.append(node is not None and _will_engine_execute_node(node))
        except RuntimeError:  # it refuses, in about 10 µs, for a leaf whose gradient ``autograd.grad`` returns
            found.append(True)
    return tuple(found)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: dict[int, Sums], is_open: list[bool], *parameters: Tensor) -> Tensor:
        ctx.sums = sums
        ctx.is_open = is_open
        ctx.count = len(parameters)
        ctx.set_materialize_grads(False)
        return parameters[0].new_empty(0)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, _: Tensor | None) -> Any:
        ctx.is_open.clear()
        found = ctx.sums.pop(_current_graph_task_id(), None) if ctx.sums else None
        return None, None, *(found.gradients if found else [None] * ctx.count)
