"""One call of a Scan: the checks of its arguments, which ``torch.compile`` reads too, and its way to a program."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from rnnl.base import nests
from rnnl.base.errors import Unimplemented, mismatch
from rnnl.base.nests import Nest
from rnnl.descriptors.tensors import is_sequence
from rnnl.frontends.shared.arguments import check_not_both, check_validity, checked_validity
from rnnl.frontends.torch.scan import operators
from rnnl.frontends.torch.scan.guards import guard_of_rows
from rnnl.frontends.torch.scan.launches import zeros
from rnnl.frontends.torch.scan.plain.origin import Origin
from rnnl.frontends.torch.scan.program import Program
from rnnl.frontends.torch.scan.records import StepSetting
from rnnl.frontends.torch.scan.steps import TensorSpec
from rnnl.frontends.torch.scan.traces import Traces, remember
from rnnl.frontends.torch.support.internals import _len_torch_dispatch_stack
from rnnl.frontends.torch.support.tensors import DATA_TYPES, ShapeError, has_bytes
from rnnl.frontends.torch.support.versions import allows_tf32

SYMBOLIC_TRACE = "torch.fx.symbolic_trace, unless it is a leaf module"

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_UNKNOWN = None, ()
# The primitive's name, the user's, and the count of axes for T and N.
_ROLES = ("src_layer", "x", 2), ("src_iter", "state", 1), ("constants", "constants", 1)


def scanned(
    traces: Traces,
    cell: Callable[..., Any],
    setting: StepSetting,
    given: list[Tensor],
    validity: Mapping[str, Tensor],
    reverse: bool,
) -> tuple[Program, list[Tensor]]:
    """The program of what the cell does now, and its results in the cell's shapes and types."""
    program, weights = traces.find(cell, setting, given)
    arguments = given + weights
    if program.draws:
        arguments += [draw.made(given[0]) for draw in program.draws]
    origin = Origin(traces, cell, setting, weights) if program.step.functions else None
    return program, computed(program, setting, arguments, validity, reverse, origin)


def computed(
    program: Program,
    setting: StepSetting,
    arguments: list[Tensor],
    validity: Mapping[str, Tensor],
    reverse: bool,
    origin: Origin | None,
) -> list[Tensor]:
    """The results for x, the state, the constants, the weights and the draws."""
    if program.reshaped or program.unlearned or program.converted or setting is not program.setting:
        _fit(program, setting, arguments)
    if _len_torch_dispatch_stack() or not _have_bytes(arguments):  # as under make_fx
        results = operators.run_in_graph(program, arguments, validity, reverse)
    else:
        results = operators.run(program, arguments, validity, reverse, origin)
    if results and results[0].requires_grad:
        has_gradient = program.have_gradients(tuple([argument.requires_grad for argument in arguments]))
        results = [result if has else result.detach() for result, has in zip(results, has_gradient)]
    for position in program.restored:
        name, shape, dtype = program.step_results[position]
        result = results[position]
        result = result if len(shape) == 1 else result.reshape((*result.shape[:-1], *shape))
        ends_early = setting.stops and result.dtype is not dtype and is_sequence(name) and result.numel()
        results[position] = _cast_start(result, dtype, int(results[-1].max())) if ends_early else result.to(dtype)
    return results


def _cast_start(outputs: Tensor, dtype: torch.dtype, steps: int) -> Tensor:
    """The outputs in another type. Past these steps they are zeros, which are not touched."""
    result = zeros(outputs.shape, dtype, outputs.device)
    result[:steps] = outputs[:steps]
    return result


def _have_bytes(arguments: list[Tensor]) -> bool:
    """``has_bytes`` for all of some tensors that are known to be dense."""
    return _PLAIN_TYPES.issuperset(map(type, arguments)) or all(map(has_bytes, arguments))


def refuse(tool: str) -> NoReturn:
    raise Unimplemented(f"Scan does not run under {tool}; call its cell in a Python loop there")


def recognized(known: dict[object, Any], x: Nest, state: Nest, constants: Nest) -> tuple[StepSetting, list[Tensor]]:
    """What ``checked`` gives. That is only asked about a call that differs from an earlier one in more than T and N."""
    given: list[Any] = []
    x_outline = nests.outline(x, given)
    inputs = len(given)
    if not inputs or type(given[0]) not in _PLAIN_TYPES:
        return checked(x, state, constants)
    key: tuple[Any, ...] = x_outline, nests.outline(state, given), _modes_for(given[0])
    if constants is not None:  # whose sizes often differ from call to call, as a memory's length does
        first = len(given)
        key += nests.outline(constants, given), *[tensor.shape[1:] for tensor in given[first:] if _is_plain(tensor)]
    setting, guards = known.get(key, _UNKNOWN)
    if setting and all(map(operator.call, guards, given)) and _have_one_extent(given, inputs):
        return setting, given
    setting, given = checked(x, state, constants)
    if _PLAIN_TYPES.issuperset(map(type, given)):
        guards = [guard_of_rows(tensor, 2 if position < inputs else 1) for position, tensor in enumerate(given)]
        remember(known, key, (setting, guards))
    return setting, given


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN_TYPES and not value.is_nested


def _have_one_extent(given: list[Tensor], inputs: int) -> bool:
    """Whether all agree on T and N. The first ``inputs`` are those of x."""
    first = given[0].shape
    for position in range(1, len(given)):
        shape = given[position].shape
        if (shape[0] != first[0] or shape[1] != first[1]) if position < inputs else shape[0] != first[1]:
            return False
    return True


def _modes_for(first: Tensor) -> tuple[torch.dtype | None, bool, torch.dtype, bool]:
    kind = "cpu" if first.is_cpu else "cuda"
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return autocast, torch.is_grad_enabled(), torch.get_default_dtype(), kind == "cuda" and allows_tf32(True)


def checked(x: Nest, state: Nest, constants: Nest) -> tuple[StepSetting, list[Tensor]]:
    """The setting of a call, and its tensors: those of x, of the state, and of any constants."""
    if state is None:
        raise mismatch("state", "the initial state, such as zeros of shape (N, width)", None)
    x_form, inputs = nests.flattened("src_layer", x)
    state_form, states = nests.flattened("src_iter", state)
    if not inputs:
        raise mismatch("x", "at least one tensor, which gives T and N", "none")
    first = next(iter(inputs.values()))
    constants_form, others = nests.flattened("constants", constants)
    given = []
    for (role, spoken, skipped), found in zip(_ROLES, (inputs, states, others)):
        for name, tensor in found.items():
            _check(spoken + name[len(role) :], tensor, skipped, first)
            given.append(TensorSpec(name, tuple([operator.index(dim) for dim in tensor.shape[skipped:]]), tensor.dtype))
    forms = (x_form, state_form) if constants is None else (x_form, state_form, constants_form)
    tensors = [*inputs.values(), *states.values(), *others.values()]
    return StepSetting(forms, tuple(given), first.device, *_modes_for(first)), tensors


def with_axes_swapped(nest: Nest) -> Nest:
    """Sequences that are (N, T, ...) as (T, N, ...), or the other way. What is no sequence is left for the checks."""
    form, named = nests.flattened("x", nest)
    for name, tensor in named.items():
        if isinstance(tensor, Tensor) and tensor.dim() >= 2 and not tensor.is_nested:
            named[name] = tensor.transpose(0, 1)
    return nests.rebuilt(form, named)


def _check(name: str, tensor: Any, skipped: int, first: Tensor) -> None:
    """Raises unless a tensor of a call fits the first of x. ``skipped`` counts its axes for T and N."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        if isinstance(tensor, torch.fx.Proxy):
            refuse(SYMBOLIC_TRACE)
        raise mismatch(name, "a dense tensor", type(tensor).__name__)
    shape = tuple(tensor.shape)
    extent = tuple(first.shape)[:2]
    if len(extent) < 2 or shape[:skipped] != extent[2 - skipped :] or 0 in shape[skipped:]:
        axes = "(T, N, width)" if skipped == 2 else "(N, width)"
        known = "" if tensor is first else f" with (T, N) = {extent}"
        raise ShapeError(f"{name}: expected shape {axes}{known}, got {shape}")
    if tensor.dtype not in DATA_TYPES and (tensor.is_floating_point() or tensor.is_complex()):
        raise Unimplemented(f"{name}: Scan has no kernels for {tensor.dtype}; use float32, bfloat16 or float16")
    if tensor.device != first.device:
        raise ShapeError(f"{name}: expected a tensor on {first.device}, as x is, got one on {tensor.device}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Unimplemented(f"{name}: Scan has no kernels for {tensor.device}; use the CPU or CUDA")


def _fit(program: Program, setting: StepSetting, arguments: list[Tensor]) -> None:
    """Gives the arguments the shapes and types that the program takes. It converts integers itself, to check them."""
    for position, leading in program.reshaped:
        tensor = arguments[position]
        arguments[position] = tensor.reshape(*tensor.shape[:leading], math.prod(tensor.shape[leading:]))
    for position in program.unlearned:
        arguments[position] = arguments[position].detach()
    device = program.device
    for position in program.converted if setting == program.setting else range(len(arguments)):
        tensor, dtype = arguments[position], program.argument_types[position]
        if tensor.dtype is not dtype or tensor.device != device:
            arguments[position] = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)


def validity_of(lengths: Any, mask: Any, resets: Any, x: Tensor, batch_first: bool) -> dict[str, Tensor]:
    """The lengths, mask and resets by the primitive's names, as new tensors: the caller may change theirs later."""
    if lengths is None and mask is None and resets is None:
        return {}
    check_not_both(lengths, mask)
    axes, shape = ("(N, T)", (x.shape[1], x.shape[0])) if batch_first else ("(T, N)", (x.shape[0], x.shape[1]))
    found = {}
    for name, given in (("lengths", lengths), ("mask", mask), ("resets", resets)):
        if given is None:
            continue
        if not isinstance(given, Tensor) and not torch.compiler.is_dynamo_compiling():
            named: Any = {"lengths": None, "mask": None, "resets": None, name: given}
            (given,) = checked_validity(**named, shape=tuple(x.shape[:2]) if name == "lengths" else shape).values()
        tensor = torch.as_tensor(given)
        if name == "lengths":  # the primitive checks their range
            is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
            check_validity(name, tensor.shape, tensor.dtype, "(N,)", x.shape[1:2], ShapeError, is_integer)
            found["seq_lengths"] = tensor.long().clamp(-(2**31), 2**31 - 1).to(x.device, torch.int32)
        else:
            check_validity(name, tensor.shape, tensor.dtype, axes, shape, ShapeError)
            found[name] = ((tensor.T if batch_first else tensor) != 0).to(x.device, torch.uint8)
    return found
