"""Keras on PyTorch: a Recurrence as an autograd function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.base.errors import Unimplemented
from rnnl.descriptors.tensors import gradient_name
from rnnl.frontends.keras.back_ends import Attempt
from rnnl.frontends.shared.recurrence import Recurrence
from rnnl.frontends.shared.scanner import Pass
from rnnl.frontends.shared.usage import count
from rnnl.frontends.torch.modules.stock import gradients_through
from rnnl.frontends.torch.scan.plain.gradients import need_the_loop
from rnnl.frontends.torch.support import tensors as support
from rnnl.frontends.torch.support import tools
from rnnl.frontends.torch.support.internals import _is_any_autocast_enabled
from rnnl.frontends.torch.support.versions import uncompiled

FLOAT = torch.float32
threads = torch.get_num_threads

_CPU = torch.device("cpu")
_stream_for = functools.lru_cache(maxsize=16)(support.stream_for)


def guarded(attempt: Attempt, described: Callable[[Any], str]) -> Attempt:
    @uncompiled
    def eagerly(*arguments: Any) -> Any:
        return attempt(*arguments)

    def unless_compiling(layer: Any, *arguments: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return eagerly(layer, *arguments)
        _count_compiled(described(layer))
        return None

    return unless_compiling


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count_compiled(what: str) -> bool:
    """Dynamo runs this as it meets it, and leaves nothing of it in the graph."""
    count("keras", what, "under torch.compile")
    return True


def checked(values: Sequence[Any]) -> list[Any]:
    if tool := tools.active_tool() or (_is_any_autocast_enabled() and "torch.autocast"):
        raise Unimplemented(f"under {tool}")
    for value in values:
        if type(value) not in (Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
            raise Unimplemented("an argument is no plain, dense tensor")
        if not value.is_cpu:
            raise Unimplemented(f"on {value.device.type}")
    return list(values)


def apply(
    recurrence: Recurrence,
    tensors: Sequence[Tensor],
    reference: Callable[..., Any],
    on_fallback: Callable[[str], None],
) -> Sequence[Tensor]:
    if support.needs_gradient(*tensors):
        return _Recurrent.apply(recurrence, reference, on_fallback, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return _run(recurrence, recurrence.inference(), dict(zip(recurrence.arguments, tensors)), None)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recurrence: Recurrence, reference: Any, on_fallback: Any, *tensors: Tensor) -> Any:
        training = recurrence.training()
        workspace = support.workspace(training.workspace_size(*recurrence.extent(tensors[0].shape)), tensors[0])
        ctx.recurrence, ctx.reference, ctx.on_fallback = recurrence, reference, on_fallback
        ctx.save_for_backward(workspace, *tensors)
        ctx.set_materialize_grads(False)
        return _run(recurrence, training, dict(zip(recurrence.arguments, tensors)), workspace)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        recurrence: Recurrence = ctx.recurrence
        workspace, *tensors = ctx.saved_tensors
        seeds = {name: seed for name, seed in zip(recurrence.results, incoming) if seed is not None}
        if not seeds:
            return (None,) * len(ctx.needs_input_grad)
        if need_the_loop(incoming) or tools.active_tool():
            ctx.on_fallback("a gradient that is batched, traced or differentiated again")
            return None, None, None, *gradients_through(ctx.reference, tensors, incoming)
        wanted = [name for name, is_wanted in zip(recurrence.arguments, ctx.needs_input_grad[3:]) if is_wanted]
        backward = recurrence.backward(list(seeds), wanted)
        given = dict(zip(recurrence.arguments, tensors))
        found = dict(zip(wanted, _run(recurrence, backward, given, workspace, seeds, wanted)))
        return None, None, None, *map(found.get, recurrence.arguments)


def _run(
    recurrence: Recurrence,
    one_pass: Pass,
    given: Mapping[str, Tensor],
    workspace: Tensor | None,
    seeds: Mapping[str, Tensor] | None = None,
    wanted: Sequence[str] = (),
) -> tuple[Tensor, ...]:
    """The results, or with ``seeds`` the wanted gradients. A hook may hand over any tensor, so each is checked."""
    x = next(iter(given.values()))
    extent = recurrence.extent(x.shape)

    def readable(name: str, tensor: Tensor) -> Tensor:
        dtype = torch.bool if name == "mask" else FLOAT
        return support.as_described(name, tensor, recurrence.shape(name, *extent), dtype, _CPU)

    tensors = {name: readable(name, tensor) for name, tensor in given.items()}
    tensors |= {gradient_name(name): readable(name, seed) for name, seed in (seeds or {}).items()}
    if workspace is not None:
        size = recurrence.training().workspace_size(*extent)
        tensors["workspace"] = support.as_described("workspace", workspace, (size,), torch.uint8, _CPU)
    written = {gradient_name(name): name for name in wanted} or {name: name for name in recurrence.results}
    new = {name: x.new_empty(recurrence.shape(like, *extent)) for name, like in written.items()}
    addresses = {name: tensor.data_ptr() for name, tensor in (tensors | new).items()}
    one_pass.run(_stream_for(recurrence.engine), *extent, addresses | recurrence.captured)
    return tuple(new.values())
