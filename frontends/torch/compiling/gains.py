"""Whether a loop is worth rolling. This is a rule, not a timing, so that a program always gives the same results."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rnnl.base.errors import Unimplemented
from rnnl.frontends.torch.compiling.batch_axes import Misfit
from rnnl.frontends.torch.compiling.bodies import Body, Call
from rnnl.frontends.torch.compiling.examples import size_of, tensors_in
from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.compiling.reading import Value
from rnnl.frontends.torch.compiling.slices import Timeline
from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.tensors import DATA_TYPES

_CELL = 10  # operations, about, inside one of PyTorch's cells
_LEAST_WORK = 28  # operations in all the steps, which take PyTorch as long as a primitive's call takes
_MOST_CALLS = 1000  # in one step. More would take minutes to compile
_FEW_CALLS = 4  # with more, fusing them always gains
_CALL = 3072  # elements that PyTorch could pass through memory in the time that it takes to start an operation
_PRODUCTS = "linear", "matmul", "mm", "bmm", "addmm", "einsum"


def work_of(body: Body) -> int:
    """The operations that each step spares PyTorch."""
    return sum(_CELL if _is_recurrent_layer(call) else 1 for call in body.calls)


def check_gain(loop: Loop, body: Body, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> None:
    """Raises Unimplemented unless there are kernels for a loop with one step's tensors, and they would be faster."""
    place = body.calls[0].operation.place
    for tensor in states:
        if not tensor.is_cpu:
            raise Unimplemented(f"{place}: it is on {tensor.device.type}")
        if tensor.dtype not in DATA_TYPES and (tensor.is_floating_point() or tensor.is_complex()):
            raise Unimplemented(f"{place}: it is in {str(tensor.dtype).removeprefix('torch.')}")
    for call in filter(_is_full_convolution, body.calls):
        raise Misfit(call.place, f"{call.operation.place}: its time goes into a convolution, which is no faster here")
    if work_of(body) < 2 or (work_of(body) + len(inputs)) * len(loop.steps) < _LEAST_WORK:
        raise Unimplemented(loop.reason or f"{place}: it does too little to be any faster")
    if _is_bound_by_copies(loop, body, inputs, states):
        raise Unimplemented(loop.reason or f"{place}: it does too little with too much data to be any faster")
    if len(body.calls) > _MOST_CALLS:
        raise Unimplemented(f"{place}: a step has more than {_MOST_CALLS} operations")


def _is_recurrent_layer(call: Call) -> bool:
    target = call.operation.node.target
    return target in functions.COUNTED or target is torch.ops.rnnl.recurrence.default


def _is_full_convolution(call: Call) -> bool:
    """Whether it is one that mixes channels."""
    return call.operation.name.startswith("conv") and call.operation.values[1].example.shape[1] != 1


def _is_bound_by_copies(loop: Loop, body: Body, inputs: Sequence[Tensor], states: Sequence[Tensor]) -> bool:
    """Whether a primitive would pass more through memory than a short step's own operations do."""
    if work_of(body) > _FEW_CALLS or any(call.operation.name in _PRODUCTS for call in body.calls):
        return False
    results = [size_of(tensor) for call in body.calls for tensor in tensors_in(Value(call.operation.node).example)]
    carried = sum(map(size_of, states))
    outputs = carried * bool(body.outputs)
    theirs = sum(results) + outputs + _CALL * (len(body.calls) + len(inputs))
    ours = outputs + sum(map(size_of, inputs))
    if any(isinstance(steps, Timeline) and steps.times.axis for steps in body.inputs):
        ours *= 2  # it takes time first, so all is transposed
    if body.follows_gradients and any(tensor.requires_grad for tensor in tensors_in(_results_of(body))):
        ours += carried * 5 // 4  # the tape
        for steps, tensor in zip(body.inputs, inputs):
            if (
                tensor.requires_grad
                and isinstance(steps, Timeline)
                and len(loop.reading.readers[steps.whole.source]) > 1
            ):
                theirs += size_of(tensor) * len(loop.steps) // 4  # the gradient of each index is a whole tensor
    return ours > theirs


def _results_of(body: Body) -> list[Tensor]:
    return [Value(call.operation.node).example for call in body.calls]
