"""Runs a stack forward and backward, on tensors that have been checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.cells.errors import Unimplemented
from rnnl.engines.runtime.engine import Stream
from rnnl.frontends.torch import tensors, weights
from rnnl.frontends.torch.plans import Pass, Plan, Problem, backward_plan, forward_plan
from rnnl.frontends.torch.weights import Source, Weights

_INITIAL, _FINAL = ("src_iter", "src_iter_c"), ("dst_iter", "dst_iter_c")


def _execute(each: Pass, stream: Stream, given: Weights, source: Source) -> None:
    each.primitive.execute(stream, each.args(given, source.packed))


def forward(
    problem: Problem,
    plan: Plan,
    x: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor],
    sources: Sequence[Source],
    run: Callable[[Pass, Stream, Weights, Source], None] = _execute,
) -> tuple[Tensor, ...]:
    """The output and the final states. ``run`` is given each pass in turn, with its tensors."""
    stack, stream = problem.stack, tensors.stream_for(plan.engine)
    rows = stack.layers * stack.directions
    final = [x.new_empty((rows, problem.batch, stack.state))]
    if stack.mode == "LSTM":
        final.append(x.new_empty((rows, problem.batch, stack.hidden)))
    given = dict(zip(_INITIAL, initial), scratchpad=tensors.scratchpad(plan.scratchpad_size, x))
    given.update(zip(_FINAL, final))
    if lengths is not None:
        given["seq_lengths"] = lengths
    y = x
    for each, source in zip(plan.passes, sources):
        if not each.part.direction:
            given["src_layer"] = y
            given["dst_layer"] = y = x.new_empty((problem.steps, problem.batch, stack.directions * stack.state))
        given.update(source.plain)
        run(each, stream, given, source)
    return y, *final


class Recurrence(torch.autograd.Function):
    """``forward``, with gradients. The tensors after ``lengths`` are the initial states, if any, and the parameters."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, x: Tensor, lengths: Tensor | None, *rest: Tensor) -> tuple[Tensor, ...]:
        count = problem.has_state * (1 + (problem.stack.mode == "LSTM"))
        sources = weights.from_parameters(problem.stack, rest[count:])
        # No CPU kernel reads an output again, so the caller may free it or change it in place.
        unsaved = ("scratchpad", "dst_layer", *_FINAL) if tensors.on_host(x) else ("scratchpad",)
        tape: list[Weights] = []

        def record(each: Pass, stream: Stream, given: Weights, source: Source) -> None:
            given["workspace"] = tensors.workspace(each.workspace_size, x)
            _execute(each, stream, given, source)
            # Detached, so that assigning to a tensor's .data cannot change what backward finds there.
            tape.append({name: tensor.detach() for name, tensor in given.items() if name not in unsaved})

        plan = forward_plan(problem, "forward_training", False)
        outputs = forward(problem, plan, x, lengths, rest[:count], sources, record)
        ctx.problem, ctx.names, ctx.weight_names = problem, [list(kept) for kept in tape], list(sources[0].plain)
        ctx.save_for_backward(*[tensor for kept in tape for tensor in kept.values()])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor | None, *dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Unimplemented("second-order gradients (create_graph=True) need torch.nn's RNN, LSTM or GRU")
        saved = map(Tensor.resolve_neg, ctx.saved_tensors)
        tape = [dict(zip(names, saved)) for names in ctx.names]
        return None, *_backward(ctx.problem, tape, ctx.weight_names, dy, dfinal)


def _backward(
    problem: Problem, tape: list[Weights], weight_names: list[str], dy: Tensor | None, dfinal: Sequence[Tensor | None]
) -> list[Tensor | None]:
    stack, x = problem.stack, tape[0]["src_layer"]
    if x.stride() != problem.strides:  # a hook on saved tensors may hand any of them back in another layout
        problem = problem._replace(strides=x.stride())
    if dy is None:
        dy = x.new_zeros(()).expand(problem.steps, problem.batch, stack.directions * stack.state)
    dy = dy.resolve_neg()  # before its strides are read, as the copy may have others
    has_final = any(gradient is not None for gradient in dfinal)
    plan = backward_plan(problem, dy.stride(), has_final)
    stream = tensors.stream_for(plan.engine)

    dinitial = {f"diff_{name}": x.new_empty(tape[0][name].shape) for name in _INITIAL if name in tape[0]}
    given = dinitial | {"scratchpad": tensors.scratchpad(plan.scratchpad_size, x)}
    if has_final:
        for name, width, gradient in zip(_FINAL, (stack.state, stack.hidden), dfinal):
            shape = stack.layers * stack.directions, problem.batch, width
            gradient = x.new_zeros(shape) if gradient is None else tensors.dense(gradient)
            given[name] = given[f"diff_{name}"] = gradient  # any readable tensor stands in for an output not kept
    given["dst_layer"] = x.new_empty((problem.steps, problem.batch, stack.directions * stack.state))

    dx, dparameters = dy, list[Tensor]()
    for each, kept in zip(plan.passes, reversed(tape)):
        given["src_layer"] = kept["src_layer"].contiguous() if each.part.layer else x
        given.update({name: tensor.contiguous() for name, tensor in kept.items() if name != "src_layer"})
        gradients = {name: torch.empty_like(given[name]) for name in weight_names}
        given.update({f"diff_{name}": gradient for name, gradient in gradients.items()})
        given["diff_src_layer"] = part = x.new_empty(given["src_layer"].shape)
        starts_layer = each.part.direction == stack.directions - 1
        if starts_layer:
            given["diff_dst_layer"], dx = dx, part
        each.primitive.execute(stream, each.args(given, {}))
        if not starts_layer:
            tensors.add_to(dx, part)
        dparameters[:0] = weights.to_parameters(stack, gradients)
    return [dx, None, *dinitial.values(), *dparameters]
