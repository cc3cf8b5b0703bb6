"""A call of the kernels outside any compiled graph, and its node in autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, get_num_threads, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from rnnl.frontends.torch.modules import stock
from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.modules.launcher import ForwardCall, Incoming, Setting, Wanted, setting_of, validity_addresses
from rnnl.frontends.torch.modules.tally import Tally, awaited
from rnnl.frontends.torch.modules.weights import LiveWeights, Weights
from rnnl.frontends.torch.support import tensors, tools
from rnnl.frontends.torch.support.internals import _has_storage, _is_checkpoint_valid, any_requires_grad
from rnnl.frontends.torch.support.tensors import addresses, workspace
from rnnl.frontends.torch.support.versions import allows_tf32, uncompiled

_CPU = torch.device("cpu")
_WORTH_ASKING = 1 << 23  # multiplications by one matrix, which take about ten times as long as to ask about it


def attempt(
    form: Form, x: Tensor, initial: Sequence[Any], weights: Weights, parameters: Sequence[Tensor] = ()
) -> tuple[Tensor, ...] | None:
    """The results of an ordinary call on unchecked tensors. None if the call needs a closer look.

    The caller has checked the weights and the number of states. Autograd learns of the call if it has ``parameters``.
    """
    try:
        shape, dtype = x.shape, x.dtype
    except RuntimeError:  # a nested tensor
        return None
    if x.is_cpu:
        device, variant = _CPU, get_num_threads()
    else:
        device, variant = x.device, allows_tf32(form.is_cell)
    setting: Any = form, dtype, device, variant, len(initial), False, False
    binding = weights.bindings.get(setting) or weights.bind(Setting(*setting))
    if binding is None:
        return None
    launcher, weight_addresses = binding
    sizes = launcher.sizes(shape)
    if sizes is None:
        return None
    given = addresses((x, *initial), sizes.given, dtype, device)
    if given is None:
        if tensors.has_bytes(x) and not x.is_contiguous():  # as common as x[:, t]
            return attempt(form, tensors.copied("input", x), initial, weights, parameters)
        return None
    if parameters and is_grad_enabled() and any_requires_grad(x, *initial, *parameters):
        call = ForwardCall(launcher, sizes, weight_addresses, None, None)
        return _train(call, given, weight_addresses, weights, x, initial, parameters)
    return launcher.forward(sizes, x, given, weight_addresses)


def run(
    form: Form,
    x: Tensor,
    initial: Sequence[Tensor],
    weights: Weights | None,
    parameters: Sequence[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    reserve: Tensor | None = None,
) -> Sequence[Tensor]:
    """The results of any call on checked tensors. Without ``weights``, the kernels read the ``parameters`` in place.

    With ``reserve``, what the backward pass needs is written there, and autograd does not learn of the call.
    """
    x, *initial = [tensors.readable(name, tensor) for name, tensor in zip(("input", "h_0", "c_0"), (x, *initial))]
    if resets is not None:
        resets = resets.contiguous()
    weights = weights or LiveWeights(parameters)
    setting = setting_of(form, x, len(initial), lengths is not None, resets is not None)
    binding = weights.bindings.get(setting) or weights.bind(setting)
    assert binding is not None
    launcher, weight_addresses = binding
    sizes = launcher.sizes(x.shape)
    assert sizes is not None
    given = addresses((x, *initial), sizes.given, x.dtype, x.device)
    assert given is not None
    others = *weight_addresses, *validity_addresses(lengths, resets)
    if reserve is None and parameters and is_grad_enabled() and any_requires_grad(x, *initial, *parameters):
        call = ForwardCall(launcher, sizes, weight_addresses, lengths, resets)
        return _train(call, given, others, weights, x, initial, parameters)
    return launcher.forward(sizes, x, given, others, reserve)


def _train(
    call: ForwardCall,
    given: list[int],
    others: Sequence[int],
    weights: Weights,
    x: Tensor,
    initial: Sequence[Tensor],
    parameters: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """The results of a forward pass in training, joined to autograd."""
    launcher, sizes, _, _, _ = call
    reserve = workspace(launcher.reserve_size(sizes.steps, sizes.batch), x)
    results = launcher.forward(sizes, x, given, others, reserve)
    assert isinstance(weights, LiveWeights)
    is_in_a_loop = initial and initial[0].grad_fn
    tally = weights.tally(parameters) if is_in_a_loop and launcher.on_cpu and x.dtype is float32 else None
    link = tally.link if tally else None
    # PyTorch saves no input of frozen weights, so a program may go on to change it in place, as in x += gru(x)[0].
    if not parameters[0].requires_grad:
        x = x.clone()
    if not parameters[1].requires_grad:
        initial = [state.clone() for state in initial]
    return _record((call, weights, reserve, results, tally), link, x, *initial, *parameters)  # type: ignore[no-any-return, no-untyped-call]


class Recurrence(torch.autograd.Function):
    """Tells autograd of a call that has already run."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], link: Tensor | None, *given: Tensor) -> Any:
        ctx.call, weights, reserve, results, ctx.tally = done
        ctx.weights = weights if weights.are_parameters else None  # others must be freed with the saved tensors
        ctx.save_for_backward(reserve, *given)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        if is_dynamo_compiling():  # compiled autograd
            return tools.outside_the_graph(Recurrence.gradients, ctx, incoming, wanted, None)
        # This is false if the pass was told its inputs, which needs_input_grad does not reflect.
        if not _is_checkpoint_valid():  # type: ignore[no-untyped-call]
            wanted = _narrowed(ctx, wanted)
        return Recurrence.gradients(ctx, incoming, wanted, ctx.tally)

    @staticmethod
    @uncompiled
    def gradients(ctx: Any, incoming: Incoming, wanted: Wanted, tally: Tally | None) -> Any:
        call: ForwardCall = ctx.call
        reserve, *saved = ctx.saved_tensors
        setting = call.launcher.setting
        found: list[Any] | None
        if not any(wanted) or (incoming[0] is None and all(seed is None for seed in incoming)):
            found = [None] * len(saved)
        elif incoming[0] is None and stock.leaves_a_part_out(setting.form, call.sizes.given[0], incoming):
            found = None
            for tensor in saved:
                tensors.check_storage("a saved tensor", tensor)
        else:
            found = _by_kernels(call, ctx.weights, saved, reserve, incoming, wanted, tally)
        if found is None:
            found = stock.gradients(setting.form, saved, setting.state_count, call.lengths, call.resets, incoming)
        return None, None, *found


def _narrowed(ctx: Any, wanted: Wanted) -> Wanted:
    """Those gradients that the running pass has a use for. A small call computes them sooner than it could ask."""
    launcher, sizes, _, _, _ = ctx.call
    form = launcher.setting.form
    if sizes.steps * sizes.batch * form.gates * form.hidden**2 >= _WORTH_ASKING:
        return awaited(ctx.next_functions[-len(wanted) :])
    return wanted[: len(sizes.given)] + ctx.tally.wanted() if ctx.tally else wanted


def _by_kernels(
    call: ForwardCall,
    weights: LiveWeights | None,
    saved: list[Tensor],
    reserve: Tensor,
    incoming: Incoming,
    wanted: Wanted,
    tally: Tally | None,
) -> list[Any] | None:
    """The gradients of a Recurrence. None if they need PyTorch's operators."""
    if is_grad_enabled() or tools.active_tool():
        return None
    first_parameter = len(call.sizes.given)
    if tally:  # in a loop a gradient is mostly a strided slice, and the careful way below would cost it the tally
        incoming = [*map(_dense, incoming)]
    if weights and weights.watch.is_unmoved(saved[first_parameter:]):
        found = call.launcher.backward(call, saved, reserve, incoming, wanted, tally)
        if found:
            return found
    if not all(tensors.has_bytes(seed) and _has_storage(seed) for seed in incoming if seed is not None):
        return None
    as_run = list(saved)
    for position, alias in enumerate(weights.watch.aliases if weights else (), first_parameter):
        if isinstance(saved[position], torch.nn.Parameter):  # whose .data may have been assigned to
            as_run[position] = alias
    return call.launcher.checked_backward(call, as_run, reserve, incoming, wanted)


def _dense(seed: Tensor | None) -> Tensor | None:
    if seed is None or not tensors.has_bytes(seed) or seed.is_contiguous() or not _has_storage(seed):
        return seed
    return tensors.copied("a gradient", seed)


_record = super(torch.autograd.Function, Recurrence).apply  # past the checks for torch.func
