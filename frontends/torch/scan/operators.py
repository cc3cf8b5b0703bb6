"""A program as a node of autograd, and as the operator ``rnnl::scan`` that PyTorch's graphs can hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rnnl.base.errors import InvalidArguments
from rnnl.descriptors.tensors import VALIDITY
from rnnl.frontends.torch.scan.plain.gradients import by_the_loop, need_the_loop
from rnnl.frontends.torch.scan.plain.origin import Origin
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.support.internals import any_requires_grad
from rnnl.frontends.torch.support.tensors import needs_gradient
from rnnl.frontends.torch.support.versions import custom_op

_PROGRAMS: dict[str, Program] = {}  # those that a graph may name. They hold none of a cell's tensors.


def run(
    program: Program,
    arguments: Sequence[Tensor],
    validity: Mapping[str, Tensor],
    reverse: bool,
    origin: Origin | None = None,
) -> list[Tensor]:
    """The program's results, computed without the operator, whose dispatch takes longer than a short scan."""
    if torch.is_grad_enabled() and any_requires_grad(*arguments):
        return [*_ScanFunction.apply((program, validity, reverse, origin), *arguments)]  # type: ignore[no-untyped-call]
    return program.forward(arguments, validity, reverse, 0)[0]


def run_in_graph(
    program: Program, arguments: list[Tensor], validity: Mapping[str, Tensor], reverse: bool
) -> list[Tensor]:
    _PROGRAMS.setdefault(program.key, program)
    steps, batch, _ = arguments[0].shape
    fixed, each = program.workspace_bound(tuple(validity)) if needs_gradient(*arguments) else (0, 0)
    flags = [validity.get(name) for name in VALIDITY]
    return list(scan(program.key, arguments, flags, reverse, fixed + each * steps * batch)[:-1])


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Mapping[str, Tensor], bool, Origin | None], *arguments: Tensor) -> Any:
        program, validity, reverse, _ = ctx.call = call
        results, workspace = program.forward(arguments, validity, reverse, None)
        ctx.set_materialize_grads(False)
        # Detached, so that assigning to a tensor's .data cannot change what backward finds there. The tensors
        # themselves only say where a second derivative goes.
        sources = compress(arguments, ctx.needs_input_grad[1:])
        ctx.save_for_backward(workspace, *map(Tensor.detach, arguments), *sources)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        program, validity, reverse, origin = ctx.call
        required = ctx.needs_input_grad[1:]
        workspace, *saved = ctx.saved_tensors
        arguments = saved[: len(required)]
        wanted = program.wanted(required, incoming, arguments[0].shape[0])
        if need_the_loop(incoming):
            remaining = iter(saved[len(required) :])
            sources = [next(remaining) if is_required else None for is_required in required]
            pull = partial(by_the_loop, program, arguments, sources, validity, reverse, origin, incoming)
        else:
            pull = partial(program.backward, arguments, validity, reverse, workspace, incoming)
        return None, *_gradients(pull, wanted)


def _gradients(pull: Callable[[list[bool]], list[Tensor]], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradient of each argument, or None. ``pull`` computes those that are wanted."""
    found = iter(pull(list(wanted)) if any(wanted) else ())
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _program(key: str) -> Program:
    if key not in _PROGRAMS:
        raise InvalidArguments("rnnl::scan: this graph was made in another process; trace the Scan again in this one")
    return _PROGRAMS[key]


def _named(validity: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(VALIDITY, validity) if tensor is not None}


def _fake_scan(key: str, arguments: list[Tensor], *rest: Any) -> list[Tensor]:
    return [*_program(key).empty_results(arguments[0]), arguments[0].new_empty(rest[-1], dtype=torch.uint8)]


def _fake_gradients(key: str, arguments: list[Tensor], *rest: Any) -> list[Tensor]:
    return _program(key).empty_gradients(arguments[0], rest[-1])


@custom_op("rnnl::scan", _fake_scan)
def scan(key: str, arguments: list[Tensor], validity: list[Tensor | None], reverse: bool, room: int) -> list[Tensor]:
    """The results, and a workspace of ``room`` bytes. ``validity`` has the lengths, the mask and the resets."""
    results, workspace = _program(key).forward(arguments, _named(validity), reverse, room)
    return [*results, arguments[0].new_empty(0, dtype=torch.uint8) if workspace is None else workspace]


@custom_op("rnnl::scan_backward", _fake_gradients)
def _scan_backward(
    key: str,
    arguments: list[Tensor],
    validity: list[Tensor | None],
    reverse: bool,
    workspace: Tensor,
    dy: list[Tensor | None],
    wanted: list[bool],
) -> list[Tensor]:
    if not workspace.numel():  # the graph was made without gradients
        workspace = _program(key).forward(arguments, _named(validity), reverse, None)[1]  # type: ignore[assignment]
    return _program(key).backward(arguments, _named(validity), reverse, workspace, dy, wanted)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.key, arguments, validity, ctx.reverse, _ = inputs
    ctx.required = [argument.requires_grad for argument in arguments]
    ctx.save_for_backward(*validity, output[-1], *arguments)


def _pull_back(ctx: Any, incoming: list[Tensor | None]) -> Any:
    lengths, mask, resets, workspace, *arguments = ctx.saved_tensors
    program, validity, seeds = _program(ctx.key), [lengths, mask, resets], incoming[:-1]
    wanted = program.wanted(ctx.required, seeds, arguments[0].shape[0])
    if need_the_loop(seeds):
        pull = partial(by_the_loop, program, arguments, arguments, _named(validity), ctx.reverse, None, seeds)
    else:
        pull = partial(_scan_backward, ctx.key, arguments, validity, ctx.reverse, workspace, seeds)
    return None, _gradients(pull, wanted), None, None, None


scan.register_autograd(_pull_back, setup_context=_save)
