"""What the releases of PyTorch from 2.5 on spell differently, or lack."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from rnnl.frontends.shared.packages import release_of, require_release
from rnnl.frontends.torch.support.internals import (
    CustomOpDef,
    InstructionTranslator,
    _get_cublas_allow_tf32,
    _get_cudnn_allow_tf32,
    _get_cudnn_enabled,
    fp32_precision,
    hide_from_dynamo,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch)

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)

JOINS_GRAPHS = RELEASE >= (2, 13)  # an earlier Dynamo cannot read the modules, so they run between its graphs
FUSES_EVEN_PACKS = RELEASE >= (2, 13)  # an LSTM hands packed rows of one length to oneDNN, which narrows the states

# The kernels cannot be captured, so this tag keeps the operators out of the CUDA graphs of mode="reduce-overhead".
_HAS_TAG = hasattr(torch.Tag, "cudagraph_unsafe") and "tags" in inspect.signature(torch.library.custom_op).parameters
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if _HAS_TAG else {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allow_graph_break() -> bool:
    """Runs as Dynamo meets it, and raises if Dynamo must make one graph."""
    reader = InstructionTranslator.current_tx()
    if reader.output.export:
        require_release(torch, (2, 13), "a strict torch.export of rnnl's modules", "; pass strict=False")
    if reader.one_graph:
        require_release(torch, (2, 13), "torch.compile(fullgraph=True) of rnnl's modules", "; leave fullgraph off")
    return True


def _as_typing(hint: Any) -> Any:
    """A type with ``typing.List`` and ``typing.Union``, the only spellings that earlier releases know."""
    name = {list: "List", types.UnionType: "Union"}.get(typing.get_origin(hint))
    return getattr(typing, name)[tuple(map(_as_typing, typing.get_args(hint)))] if name else hint


def custom_op(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """A decorator that registers an operator which changes no argument. ``fake`` gives its results without values."""

    def define(function: Callable[..., Any]) -> CustomOpDef:
        function.__annotations__ = {name: _as_typing(hint) for name, hint in typing.get_type_hints(function).items()}
        operator = torch.library.custom_op(name, function, mutates_args=(), **_TAGS)
        operator.register_fake(fake)
        return operator

    return define


def uncompiled(function: _Function) -> _Function:
    """The function, which Dynamo now skips after a graph break, at no cost to a call where the release allows."""
    if hide_from_dynamo(function):
        return function
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allows_tf32(is_cell: int) -> bool:
    """Whether ``torch.nn`` would use TF32: its cells follow the switch of cuBLAS, and its layers that of cuDNN."""
    by_cudnn = not is_cell and _get_cudnn_enabled()
    if fp32_precision is None:
        return _get_cudnn_allow_tf32() if by_cudnn else _get_cublas_allow_tf32()
    # Not torch.backends.cudnn.rnn: in 2.9 and 2.10, .cuda() replaces that with a module which lacks the switch.
    precision: str = fp32_precision("cuda", "rnn" if by_cudnn else "matmul")
    return precision == "tf32"
