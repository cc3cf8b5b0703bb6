"""The operators that stand for the modules in a graph of ``torch.compile``. Eager calls do without the dispatcher.

``mode`` and ``sizes`` are the fields of a Form.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.frontends.torch.modules import stock
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.network import network_of, setting_of
from rnnl.frontends.torch.modules.packed import owner_of
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.versions import custom_op

NO_INT8_GRADIENT = "an int8 module has no gradient: train the float model, and quantize it afterwards"


@custom_op("rnnl::recurrence")
def recurrence(
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    resets: Tensor | None,
    mode: str,
    sizes: list[int],
    trains: bool,
) -> list[Tensor]:
    """The results, then what the backward pass needs of them, which is nothing unless it ``trains``."""
    form = Form(mode, *sizes)
    x, initial, parameters, resets = _checked(form, x, initial, parameters, resets)
    reserve = x.new_zeros(_reserve_size(form, x, initial, resets) * trains, dtype=torch.uint8)
    located = network_of(form).locate(parameters, x)
    assert located is not None
    results = network_of(form).run(x, initial, located, (), None, resets, reserve if trains else None)
    assert results is not None
    return [*results, reserve]


@custom_op("rnnl::recurrence_backward")
def recurrence_backward(
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    resets: Tensor | None,
    mode: str,
    sizes: list[int],
    reserve: Tensor,
    incoming: list[Tensor],
) -> list[Tensor]:
    form = Form(mode, *sizes)
    x, initial, parameters, resets = _checked(form, x, initial, parameters, resets)
    if not reserve.numel():
        reserve = recurrence(x, initial, parameters, resets, mode, sizes, True)[-1]
    tensors.check("reserve", reserve, (_reserve_size(form, x, initial, resets),), x.new_empty(0, dtype=torch.uint8))
    if len(incoming) != (count := len(form.result_shapes(x.shape))):
        raise mismatch("incoming", f"{count} gradients", len(incoming))
    network, given = network_of(form), [x, *initial, *parameters]
    ready = network.ready(setting_of(form, x, len(initial), False, resets is not None))
    call = network, ready, [it.shape for it in (x, *initial)], None, resets
    gradients = network.careful_backward(call, given, reserve, incoming)
    return [it.view(-1).view(it.shape) for it in gradients]  # with the fake kernel's strides on an axis of one, too


@custom_op("rnnl::packed_recurrence")
def packed_recurrence(
    x: Tensor,
    initial: list[Tensor],
    weights: list[Tensor],
    token: Tensor,
    resets: Tensor | None,
    mode: str,
    sizes: list[int],
    casts: bool,
) -> list[Tensor]:
    """On the packed copy of ``weights`` that the frozen or int8 module keeps, for which ``token`` stands."""
    form = Form(mode, *sizes)
    x, initial, _, resets = _checked(form, x, initial, None, resets)
    return list(owner_of(token)._run_packed(form, casts, weights, x, initial, None, resets))


@custom_op("rnnl::no_gradient")
def _no_gradient(like: Tensor, incoming: list[Tensor]) -> Tensor:
    """The backward graph is traced even if it never runs, so the refusal must wait until it does."""
    raise Unimplemented(NO_INT8_GRADIENT)


def _checked(
    form: Form, x: Tensor, initial: Sequence[Tensor], parameters: Sequence[Tensor] | None, resets: Tensor | None
) -> tuple[Tensor, list[Tensor], list[Tensor], Tensor | None]:
    if x.dim() not in ((1, 2) if form.is_cell else (3,)) or not tensors.has_kernels(x):
        raise mismatch("x", f"an input of {form} that rnnl has kernels for", f"{x.dtype} of {x.shape} on {x.device}")
    states = form.result_shapes(x.shape)[not form.is_cell :] if initial else []
    shapes = [(*x.shape[:-1], form.input), *states, *([] if parameters is None else form.parameter_shapes())]
    given = [x, *initial, *(parameters or ())]
    if len(given) != len(shapes):
        raise mismatch("tensors", f"the {len(shapes)} of {form}", len(given))
    for position, (tensor, shape) in enumerate(zip(given, shapes)):
        tensors.check(f"tensor {position}", tensor, shape, x)
        given[position] = tensors.readable(f"tensor {position}", tensor)
    if resets is not None:
        tensors.check("resets", resets, x.shape[:-1], x.new_empty(0, dtype=torch.bool))
        resets = tensors.readable("resets", resets)
    return given[0], given[1 : 1 + len(states)], given[1 + len(states) :], resets


def _reserve_size(form: Form, x: Tensor, initial: Sequence[Tensor], resets: Tensor | None) -> int:
    """A bound that symbolic sizes can pass through: no step of a row needs more than one alone."""
    runner = network_of(form).ready(setting_of(form, x, len(initial), False, resets is not None)).runner
    return x.numel() // form.input * runner.reserve_size(1, 1)


def _empty_results(form: Form, x: Tensor) -> list[Tensor]:
    return [x.new_empty(shape) for shape in form.result_shapes(x.shape)]


@recurrence.register_fake
def _(x: Tensor, initial: Any, parameters: Any, resets: Any, mode: str, sizes: Any, trains: bool) -> list[Tensor]:
    form = Form(mode, *map(int, sizes))
    size = _reserve_size(form, x, initial, resets) if trains else 0
    return [*_empty_results(form, x), x.new_empty(size, dtype=torch.uint8)]


@recurrence_backward.register_fake
def _(x: Tensor, initial: list[Tensor], parameters: list[Tensor], *rest: Any) -> list[Tensor]:
    return [it.new_empty(it.shape) for it in (x, *initial, *parameters)]


@packed_recurrence.register_fake
def _(x: Tensor, initial: Any, weights: Any, token: Any, resets: Any, mode: str, sizes: Any, casts: bool) -> Any:
    return _empty_results(Form(mode, *map(int, sizes)), x)


@_no_gradient.register_fake
def _(like: Tensor, incoming: list[Tensor]) -> Tensor:
    return like.new_empty(like.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, initial, parameters, resets, ctx.mode, ctx.sizes, _ = inputs
    ctx.state_count = len(initial)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(resets, output[-1], x, *initial, *parameters)


def _pull_back(ctx: Any, incoming: list[Tensor | None]) -> Any:
    (resets, reserve, *given), split = ctx.saved_tensors, 1 + ctx.state_count
    form, x, incoming = Form(ctx.mode, *ctx.sizes), given[0], incoming[:-1]
    if torch.is_grad_enabled() or stock.leaves_a_part_out(form, x.shape, incoming):
        found = stock.gradients(form, given, ctx.state_count, None, resets, incoming)
    else:
        shapes = form.result_shapes(x.shape)
        filled = [x.new_zeros(shape) if gradient is None else gradient for gradient, shape in zip(incoming, shapes)]
        found = recurrence_backward(x, given[1:split], given[split:], resets, ctx.mode, ctx.sizes, reserve, filled)
    return found[0], found[1:split], found[split:], None, None, None, None


def _save_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.weight_count = len(inputs[2])
    ctx.save_for_backward(inputs[0], *inputs[1])


def _refuse(ctx: Any, incoming: list[Tensor]) -> Any:
    dx, *rest = [_no_gradient(like, incoming) for like in ctx.saved_tensors]
    return dx, rest, [None] * ctx.weight_count, None, None, None, None, None


recurrence.register_autograd(_pull_back, setup_context=_save)
packed_recurrence.register_autograd(_refuse, setup_context=_save_inputs)
