"""FunctionFinder: records the backward of each ``autograd.Function`` that a step applies.

No mode sees ``Function.apply``. So a Function is found afterwards, by the node of autograd that its result has.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from rnnl.frontends.torch.scan import surrogates
from rnnl.frontends.torch.scan.observing.builder import RecordBuilder
from rnnl.frontends.torch.scan.observing.weights import WeightWork

Observing = Callable[[], contextlib.AbstractContextManager[None]]  # a context in which calls count as the step's


class FunctionFinder:
    def __init__(self, builder: RecordBuilder, weights: WeightWork) -> None:
        self._builder = builder
        self._weights = weights
        self.nodes: set[object] = set()  # of the Functions that have been recorded

    def record_ended(self, operands: Sequence[Tensor], observing: Observing) -> None:
        """Records each Function that has ended, before a call on these operands can change its inputs."""
        builder = self._builder
        recent = builder.without_gradient
        builder.without_gradient = []
        for tensor in (*recent, *operands):
            node = tensor.grad_fn
            if node is None or not isinstance(node, BackwardCFunction) or node in self.nodes:
                continue
            if id(tensor) in builder.rows or id(tensor) in self._weights.computed:
                self.nodes.add(node)
                self._record(tensor, observing)

    def _record(self, result: Tensor, observing: Observing) -> None:
        builder, weights = self._builder, self._weights
        seen = [*builder.stand_ins, *weights.computed.values(), *weights.outside.values()]
        inputs = surrogates.inputs_of(result, seen, builder.refuse)
        self.record_ended(inputs, observing)
        node = result.grad_fn
        function = surrogates.described(result)
        with torch.no_grad():
            if id(result) not in builder.rows:  # of weights alone, but a loop would run its backward at every step
                with weights.tracer or contextlib.nullcontext():
                    value = result.detach()
                builder.define_as(result, Tensor.clone, value)
            builder.in_backward_of = function
            with observing():
                ones = torch.ones_like(result)
                slopes = surrogates.slopes_of(node, function, ones, builder.refuse)
            builder.in_backward_of = None
        pairs = [(tensor, slope) for tensor, slope in zip(inputs, slopes) if slope is not None]
        operands = [result, ones, *(tensor for tensor, _ in pairs), *(slope for _, slope in pairs)]
        numbers = tuple(builder.operand(tensor)[0] for tensor in operands)
        builder.record.entries.append((function, numbers))
        builder.without_gradient.clear()
