"""The gradients of a program that its kernels cannot give: those that are batched, or are differentiated again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rnnl.frontends.torch.scan.plain.origin import Origin, refuse
from rnnl.frontends.torch.scan.plain.replay import replayed, with_gradient_of
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.support.internals import is_batchedtensor, is_legacy_batchedtensor


def need_the_loop(incoming: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return True
    given = [gradient for gradient in incoming if gradient is not None]
    return any(map(is_legacy_batchedtensor, given)) or any(map(is_batchedtensor, given))


def by_the_loop(
    program: Program,
    values: Sequence[Tensor],
    sources: Sequence[Tensor | None],
    validity: Mapping[str, Tensor],
    reverse: bool,
    origin: Origin | None,
    incoming: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """As ``Program.backward``. ``values`` are the arguments, and ``sources`` those that require a gradient, or None."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New tensors, as the arguments may be tied, or one may come of another.
        arguments = [with_gradient_of(value, source) for value, source in zip(values, sources)]
        if not (creates_graph and program.step.functions):
            results = replayed(program, arguments, validity, reverse)
        elif origin is None:
            refuse(program, "in a compiled or traced graph")
        else:
            results = origin.rerun(program, arguments, validity, reverse)
        pairs = [
            (result.reshape(seed.shape), seed)
            for result, seed in zip(results, incoming)
            if seed is not None and result.requires_grad
        ]
    learned = [*compress(arguments, wanted)]
    used, seeds = [result for result, _ in pairs], [seed for _, seed in pairs]
    found = torch.autograd.grad(used, learned, seeds, create_graph=creates_graph, allow_unused=True)
    return [torch.zeros_like(it) if gradient is None else gradient for it, gradient in zip(learned, found)]
