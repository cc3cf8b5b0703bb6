"""What the releases of PyTorch from 2.5 on spell differently, or lack."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from rnnl.frontends.shared.packages import release_of, require_release

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch)

require_release(torch, (2, 5), "rnnl.frontends.torch")


def _any_requires_grad(*tensors: Any) -> bool:
    return any(isinstance(it, Tensor) and it.requires_grad for it in tensors)


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)


is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)

JOINS_GRAPHS = RELEASE >= (2, 13)  # an earlier Dynamo cannot read the modules, so they run between its graphs


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allow_graph_break() -> bool:
    """Runs as Dynamo meets it, and raises if Dynamo must make one graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if (reader := InstructionTranslator.current_tx()).output.export:
        require_release(torch, (2, 13), "a strict torch.export of rnnl's modules", "; pass strict=False")
    if reader.one_graph:
        require_release(torch, (2, 13), "torch.compile(fullgraph=True) of rnnl's modules", "; leave fullgraph off")
    return True


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """An operator that changes none of its arguments. Earlier releases know only ``typing``'s spelling of a list."""

    def define(function: Callable[..., Any]) -> CustomOpDef:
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
