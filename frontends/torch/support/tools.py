"""Which of PyTorch's tools is at work. None of them can see what a kernel does to an address."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from rnnl.frontends.torch.support import versions
from rnnl.frontends.torch.support.internals import (
    DispatchKey,
    InstructionTranslator,
    TransformType,
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    get_interpreter_stack,
)
from rnnl.frontends.torch.support.versions import is_exporting


def active_tool() -> str | None:
    """The name of a tool that must be given PyTorch's own operators. Not for use under Dynamo."""
    if _is_tracing():
        return "torch.jit.trace"
    if _len_torch_dispatch_stack() or (
        _is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    ):
        return "torch.export" if is_exporting() else "make_fx or another dispatch mode"
    if _are_functorch_transforms_active():
        return "vmap and the other transforms of torch.func"
    return "forward-mode autograd" if forward_ad._current_level >= 0 else None


def needs_the_loop() -> bool:
    """Whether a Scan must give a tool PyTorch's own operators. A dispatch mode can take ``rnnl::scan``."""
    return is_exporting() or _are_functorch_transforms_active() or _is_tracing() or forward_ad._current_level >= 0


def active_tool_under_dynamo() -> str | None:
    """The name of a tool that must be given PyTorch's own operators, asked in a way that Dynamo can read."""
    if is_exporting():
        return "torch.export"
    if _are_functorch_transforms_active():
        return "vmap and the other transforms of torch.func"
    return "forward-mode autograd" if forward_ad._current_level >= 0 else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_under_vmap() -> bool:
    return any(level.key() == TransformType.Vmap for level in get_interpreter_stack() or ())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_a_compiled_scan() -> bool:
    """Whether Dynamo is reading the cell of a Scan. Only for use under Dynamo."""
    reader: Any = InstructionTranslator.current_tx().output.current_tx
    while reader is not None and reader.f_globals.get("__name__") != "rnnl.frontends.torch.scan.dynamo":
        reader = getattr(reader, "parent", None)
    return reader is not None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def back_end() -> str:
    """The name of the back end that will get the graph. Only for use under Dynamo."""
    return str(getattr(InstructionTranslator.current_tx().output.compiler_fn, "_compiler_name", ""))


def between_graphs(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a call that runs after a graph break, as this release of Dynamo cannot read it."""
    if torch.compiler.is_dynamo_compiling():  # or it has given up on this frame
        versions.allow_graph_break()  # not as a global, which Dynamo would replace by its result
    return outside_the_graph(function, *arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_the_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a call, which under Dynamo is a graph break."""
    return function(*arguments)
