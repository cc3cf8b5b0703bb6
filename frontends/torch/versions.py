"""What the releases of PyTorch from 2.5 on spell differently, or lack."""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rnnl.frontends.packages import release_of, require_release

_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch)

require_release(torch, (2, 5), "rnnl.frontends.torch")


def _any_requires_grad(*tensors: Any) -> bool:
    return any(isinstance(it, Tensor) and it.requires_grad for it in tensors)


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Before 2.7 PyTorch does not say, and in some later releases Dynamo says yes under ``torch.compile`` too."""
    flags, dynamo = vars(torch.compiler), sys.modules.get("torch._dynamo.symbolic_convert")
    reader = dynamo and getattr(dynamo.tls, "current_tx", None)
    return bool(flags.get("_is_exporting_flag", flags["_is_compiling_flag"]) or (reader and reader.output.export))


is_exporting: Callable[[], bool] = torch.compiler.is_exporting if RELEASE >= (2, 13) else _is_exporting


def custom_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    """An operator that changes none of its arguments. Earlier releases know only ``typing``'s spelling of a list."""

    def define(function: Callable[..., Any]) -> Any:
        lists: Any = vars(typing)["List"]
        function.__annotations__ = {
            argument: lists[typing.get_args(hint)] if typing.get_origin(hint) is list else hint
            for argument, hint in typing.get_type_hints(function).items()
        }
        return torch.library.custom_op(name, function, mutates_args=())

    return define


def uncompiled(function: _Function) -> _Function:
    """After a graph break, Dynamo leaves it and all that it calls alone. ``torch.compiler.disable`` costs each call."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):
        return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def allows_tf32(is_cell: int) -> bool:
    """By the switch that governs ``torch.nn``'s module: its cells multiply with cuBLAS, and the others with cuDNN."""
    backends: Any = torch.backends
    by_cudnn = backends.cudnn.enabled and not is_cell
    if not hasattr(backends.cudnn, "fp32_precision"):
        return bool((backends.cudnn if by_cudnn else backends.cuda.matmul).allow_tf32)
    return bool((backends.cudnn.rnn if by_cudnn else backends.cuda.matmul).fp32_precision == "tf32")


def add_guard(builder: Any, holds: Callable[[object], bool], reason: str) -> None:
    """One more condition for the graph that Dynamo is building."""
    add = builder.guard_manager.root.add_lambda_guard
    try:
        add(holds, [reason], None)
    except TypeError:  # earlier releases take no stack of the user's
        add(holds, [reason])
