"""Streaming: one small call again and again, where checking the arguments costs more than copying them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from rnnl.engines.runtime.engine import Stream
from rnnl.engines.runtime.plan import Run
from rnnl.frontends.torch import passes, tensors
from rnnl.frontends.torch.plans import Pass, Plan, Problem, forward_plan
from rnnl.frontends.torch.weights import Source, Weights

REPEATS = 16  # in a row before a call is bound, which costs about as much as so many calls save


class _Bound:
    """The passes of one problem, bound to inputs, states and biases of their own. Matrices are read where they lie."""

    def __init__(self, problem: Problem, x: Tensor, initial: Sequence[Tensor], sources: Sequence[Source]) -> None:
        self._inputs = [tensor.new_empty(tensor.shape) for tensor in _copied(x, initial, sources)]
        x, *rest = self._inputs
        initial, biases = rest[: len(initial)], rest[len(initial) :]
        if biases:
            sources = [Source(source.plain | {"bias": bias}, {}) for source, bias in zip(sources, biases)]
        problem = problem._replace(strides=x.stride())
        plan = forward_plan(problem, "forward_inference", bool(sources[0].packed))
        self._runs: list[Run] = []
        self._alive: list[object] = [[source for source in sources if source.packed]]
        scratchpad = x.new_empty(plan.scratchpad_size, dtype=torch.uint8)

        def bind(each: Pass, stream: Stream, given: Weights, source: Source) -> None:
            given["scratchpad"] = scratchpad
            self._alive += [scratchpad, given["dst_layer"]]
            self._runs.append(each.primitive.bind(stream, each.args(given, source.packed)))

        self._outputs = passes.forward(problem, plan, x, None, initial, sources, bind)

    def __call__(self, x: Tensor, initial: Sequence[Tensor], sources: Sequence[Source]) -> list[Tensor]:
        for ours, theirs in zip(self._inputs, _copied(x, initial, sources)):
            ours.copy_(theirs)
        for run in self._runs:
            run()
        return [output.clone() for output in self._outputs]


def _copied(x: Tensor, initial: Sequence[Tensor], sources: Sequence[Source]) -> list[Tensor]:
    """Live biases are summed anew for each call."""
    return [x, *initial, *[plain["bias"] for plain, packed in sources if not packed and "bias" in plain]]


class Replay:
    """Runs a module's inference, and keeps the latest call that has repeated bound."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, _Bound] = {}  # taken out while it runs, so that no two threads share it
        self._latest: Hashable = None
        self._count = 0

    def infer(
        self,
        problem: Problem,
        plan: Plan,
        x: Tensor,
        lengths: Tensor | None,
        initial: Sequence[Tensor],
        sources: Sequence[Source],
    ) -> Sequence[Tensor]:
        if plan.largest_tensor <= tensors.SERIAL_ELEMENTS and lengths is None and tensors.on_host(x):
            key = plan, torch.is_inference_mode_enabled(), _identity(sources)
            bound = self._idle.pop(key, None)
            self._latest, self._count = key, self._count + 1 if not bound and key == self._latest else 0
            if self._count == REPEATS:
                bound = _Bound(problem, x, initial, sources)
            if bound:
                outputs = bound(x, initial, sources)
                self._idle = {key: bound}
                return outputs
        return passes.forward(problem, plan, x, lengths, initial, sources)


def _identity(sources: Sequence[Source]) -> Hashable:
    """A bound call keeps packed weights alive, so no others get their id."""
    if sources[0].packed:
        return id(sources[0])
    return tuple([tensor.data_ptr() for plain, _ in sources for name, tensor in plain.items() if name != "bias"])
