"""Whether a loop is worth rolling. This is a rule, not a timing, so that a program always gives the same results."""

from __future__ import annotations

import torch

from rnnl.base.errors import Unimplemented
from rnnl.frontends.torch.compiling.bodies import Body, Call
from rnnl.frontends.torch.compiling.examples import tensors_in
from rnnl.frontends.torch.compiling.loops import Loop
from rnnl.frontends.torch.modules import functions
from rnnl.frontends.torch.support.tensors import DATA_TYPES

_CELL = 10  # operations, about, inside one of PyTorch's cells
_LEAST_WORK = 24  # operations in all the steps, which take PyTorch as long as a primitive's call takes
_MOST_CALLS = 1000  # in one step. More would take minutes to compile


def work_of(body: Body) -> int:
    """The operations that each step spares PyTorch."""
    return sum(_CELL if _is_recurrent_layer(call) else 1 for call in body.calls)


def check_gain(loop: Loop, body: Body) -> None:
    """Raises Unimplemented unless there are kernels for the loop, and they would be faster."""
    place = body.calls[0].operation.place
    for tensor in (each for state in body.states for each in tensors_in(state.initial.example)):
        if not tensor.is_cpu:
            raise Unimplemented(f"{place}: it is on {tensor.device.type}")
        if tensor.dtype not in DATA_TYPES and (tensor.is_floating_point() or tensor.is_complex()):
            raise Unimplemented(f"{place}: it is in {str(tensor.dtype).removeprefix('torch.')}")
    if work_of(body) < 2 or work_of(body) * len(loop.steps) < _LEAST_WORK:
        raise Unimplemented(loop.reason or f"{place}: it does too little to be any faster")
    if len(body.calls) > _MOST_CALLS:
        raise Unimplemented(f"{place}: a step has more than {_MOST_CALLS} operations")


def _is_recurrent_layer(call: Call) -> bool:
    target = call.operation.node.target
    return target in functions.COUNTED or target is torch.ops.rnnl.recurrence.default
