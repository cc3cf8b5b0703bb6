"""The operators that stand for the modules in a graph of ``torch.compile``. Eager calls do without the dispatcher.

``mode`` and ``sizes`` are the fields of a Form.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.frontends.torch.modules import eager, stock
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.launcher import ForwardCall, Launcher, live_launcher, setting_of
from rnnl.frontends.torch.modules.weights import owner_of
from rnnl.frontends.torch.support import tensors
from rnnl.frontends.torch.support.versions import custom_op

NO_INT8_GRADIENT = "an int8 module has no gradient: train the float model, and quantize it afterwards"


def _fake_recurrence(x: Tensor, initial: Any, _: Any, resets: Any, mode: str, sizes: Any, trains: bool) -> list[Tensor]:
    form = Form(mode, *map(int, sizes))
    reserve = x.new_empty(_reserve_size(form, x, initial, resets) if trains else 0, dtype=torch.uint8)
    return [*map(x.new_empty, form.result_shapes(x.shape)), reserve]


def _fake_gradients(
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    resets: Any,
    mode: str,
    sizes: Any,
    reserve: Tensor,
    incoming: Any,
    wanted: list[bool] | None = None,
) -> list[Tensor]:
    given = [x, *initial, *parameters]
    return [tensor.new_empty(tensor.shape) for tensor in (given if wanted is None else compress(given, wanted))]


def _fake_packed_recurrence(x: Tensor, *others: Any) -> list[Tensor]:
    *_, mode, sizes, _ = others
    return [*map(x.new_empty, Form(mode, *map(int, sizes)).result_shapes(x.shape))]


@custom_op("rnnl::recurrence", _fake_recurrence)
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
    reserve = x.new_zeros(_reserve_size(form, x, initial, resets) if trains else 0, dtype=torch.uint8)
    with torch.no_grad():
        results = eager.run(form, x, initial, None, parameters, None, resets, reserve if trains else None)
    return [*results, reserve]


@custom_op("rnnl::recurrence_backward", _fake_gradients)
def recurrence_backward(
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    resets: Tensor | None,
    mode: str,
    sizes: list[int],
    reserve: Tensor,
    incoming: list[Tensor | None],
    wanted: list[bool] | None = None,
) -> list[Tensor]:
    """Those gradients of x, the initial states and the parameters that are ``wanted``.

    By default that is all, as in the graphs of earlier releases that PyTorch has cached.
    """
    form = Form(mode, *sizes)
    x, initial, parameters, resets = _checked(form, x, initial, parameters, resets)
    if not reserve.numel():
        reserve = recurrence(x, initial, parameters, resets, mode, sizes, True)[-1]
    tensors.check("reserve", reserve, (_reserve_size(form, x, initial, resets),), x.new_empty(0, dtype=torch.uint8))
    count = len(form.result_shapes(x.shape))
    if len(incoming) != count or all(seed is None for seed in incoming):
        raise mismatch("incoming", f"{count} gradients, not all None", [type(seed).__name__ for seed in incoming])
    given = [x, *initial, *parameters]
    wanted = [True] * len(given) if wanted is None else wanted
    if len(wanted) != len(given) or not any(wanted):
        raise mismatch("wanted", f"{len(given)} truth values, not all false", wanted)
    launcher = _launcher(form, x, initial, resets)
    call_sizes = launcher.sizes(x.shape)
    assert call_sizes is not None
    call = ForwardCall(launcher, call_sizes, (), None, resets)
    gradients = compress(launcher.checked_backward(call, given, reserve, incoming, tuple(wanted)), wanted)
    return [gradient.view(-1).view(gradient.shape) for gradient in gradients]  # the fake's strides on axes of one, too


@custom_op("rnnl::packed_recurrence", _fake_packed_recurrence)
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
    """The results on the packed copy of ``weights``. ``token`` stands for the frozen or int8 module that has it."""
    form = Form(mode, *sizes)
    x, initial, _, resets = _checked(form, x, initial, None, resets)
    return list(owner_of(token)._run_packed(form, casts, weights, x, initial, None, resets))


@custom_op("rnnl::no_gradient", lambda like, incoming: like.new_empty(like.shape))
def _no_gradient(like: Tensor, incoming: list[Tensor]) -> Tensor:
    """Raises when the backward graph runs, and no sooner: that graph is traced even if it never does."""
    raise Unimplemented(NO_INT8_GRADIENT)


def _checked(
    form: Form, x: Tensor, initial: Sequence[Tensor], parameters: Sequence[Tensor] | None, resets: Tensor | None
) -> tuple[Tensor, list[Tensor], list[Tensor], Tensor | None]:
    if x.dim() not in ((1, 2) if form.is_cell else (3,)) or not tensors.has_kernels(x):
        raise mismatch("x", f"an input of {form} that rnnl has kernels for", f"{x.dtype} of {x.shape} on {x.device}")
    states = form.state_shapes_for(x.shape) if initial else []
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
    """A bound on the reserve that symbolic sizes can pass through: no step of a row needs more than one alone."""
    return x.numel() // form.input * _launcher(form, x, initial, resets).reserve_size(1, 1)


def _launcher(form: Form, x: Tensor, initial: Sequence[Tensor], resets: Tensor | None) -> Launcher:
    return live_launcher(setting_of(form, x, len(initial), False, resets is not None))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, initial, parameters, resets, ctx.mode, ctx.sizes, _ = inputs
    ctx.state_count = len(initial)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(resets, output[-1], x, *initial, *parameters)


def _pull_back(ctx: Any, incoming: list[Tensor | None]) -> Any:
    resets, reserve, *given = ctx.saved_tensors
    form = Form(ctx.mode, *ctx.sizes)
    x = given[0]
    states, parameters = slice(1, 1 + ctx.state_count), slice(1 + ctx.state_count, None)
    incoming = incoming[:-1]  # without that of the reserve
    if torch.is_grad_enabled() or stock.leaves_a_part_out(form, x.shape, incoming):
        found = stock.gradients(form, given, ctx.state_count, None, resets, incoming)
    else:
        needs_x, needs_initial, needs_parameters, *_ = ctx.needs_input_grad
        wanted = [needs_x, *(needs_initial or ()), *needs_parameters]
        forward = x, given[states], given[parameters], resets, ctx.mode, ctx.sizes
        gradients = iter(recurrence_backward(*forward, reserve, incoming, wanted))
        found = [next(gradients) if is_wanted else None for is_wanted in wanted]
    return found[0], found[states], found[parameters], None, None, None, None


def _save_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.weight_count = len(inputs[2])
    ctx.save_for_backward(inputs[0], *inputs[1])


def _refuse(ctx: Any, incoming: list[Tensor]) -> Any:
    dx, *rest = [_no_gradient(like, incoming) for like in ctx.saved_tensors]
    return dx, rest, [None] * ctx.weight_count, None, None, None, None, None


recurrence.register_autograd(_pull_back, setup_context=_save)
packed_recurrence.register_autograd(_refuse, setup_context=_save_inputs)
