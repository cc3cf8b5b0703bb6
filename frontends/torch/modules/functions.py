"""Drop-ins for the eight functions of PyTorch's on which ``torch.nn``'s recurrent modules end.

Whatever rnnl does not take goes to PyTorch's own, so the caller gets its result or its error.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from rnnl.base.errors import InvalidArguments, Unimplemented
from rnnl.frontends.shared.usage import count
from rnnl.frontends.torch.modules import stock
from rnnl.frontends.torch.modules.floats import with_dropout
from rnnl.frontends.torch.modules.invocations import MALFORMED, Invocation, SequenceInvocation, invocation_of
from rnnl.frontends.torch.support import tools
from rnnl.frontends.torch.support.internals import (
    DeviceContext,
    DisableTorchFunction,
    _disabled_torch_function_impl,
    _get_builtin_table,
    _get_current_function_mode_stack,
    _is_tracing,
    hide_frames_from_dynamo,
)
from rnnl.frontends.torch.support.versions import JOINS_GRAPHS, is_exporting, uncompiled

Function = Callable[..., Any]

_MODES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}
_KINDS = {  # by PyTorch's function: the mode, and whether it is a cell's
    getattr(torch, name + suffix): (mode, bool(suffix)) for name, mode in _MODES.items() for suffix in ("", "_cell")
}
_UNREAD = "rnnl cannot read its arguments"


class _DropIn(NamedTuple):
    function: Function  # PyTorch's
    mode: str
    is_cell: bool
    devices: tuple[str, ...]
    counts: bool  # it then serves a program that never asked for rnnl


def drop_ins(devices: tuple[str, ...], counts: bool) -> dict[Function, Function]:
    """By each of PyTorch's functions, one that runs rnnl's kernels on these types of device."""
    return {function: _function_for(_DropIn(function, *kind, devices, counts)) for function, kind in _KINDS.items()}


def install(replacements: dict[Function, Function], namespace: ModuleType) -> Callable[[], None]:
    """Gives drop-ins PyTorch's names in ``namespace``. The result undoes that."""
    attributes, builtins = vars(namespace), _get_builtin_table()  # type: ignore[no-untyped-call]
    named = {drop_in.__name__: drop_in for drop_in in replacements.values()}
    earlier = {name: attributes[name] for name in named if name in attributes}
    for name, drop_in in named.items():
        builtins[id(drop_in)] = f"aten::{name}"  # so that TorchScript compiles PyTorch's own operator
    attributes.update(named)

    def remove() -> None:
        for name, drop_in in named.items():
            attributes.pop(name, None)
            builtins.pop(id(drop_in), None)
        attributes.update(earlier)

    return remove


def as_cells(function: Function, *args: Any, **kwargs: Any) -> Any:
    """What one of PyTorch's eight functions returns, computed by its cells alone."""
    mode, is_cell = _KINDS[function]
    if is_cell:
        return function(*args, **kwargs)
    call = invocation_of(mode, is_cell, args, kwargs)
    if call.batch_sizes is not None:
        raise Unimplemented(f"{function.__name__} of a PackedSequence as a loop over cells: pass the padded tensor")
    assert isinstance(call, SequenceInvocation)
    x = call.x.transpose(0, 1) if call.batch_first else call.x
    states = call.hx if mode == "LSTM" else [call.hx]
    run = functools.partial(stock.run, lengths=None, resets=None)
    y, *final = with_dropout(run, call.read_form(), x, states, call.parameters, call.dropout)
    return y.transpose(0, 1) if call.batch_first else y, *final


def _function_for(kind: _DropIn) -> Function:
    function = kind.function

    def drop_in(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            results = _under_dynamo(kind, args, kwargs)
        elif (results := _eagerly(kind, args, kwargs)) is None and _is_tracing():
            return _among_the_locals_of(sys._getframe(1), functools.partial(function, *args, **kwargs))
        return function(*args, **kwargs) if results is None else results

    drop_in.__name__ = drop_in.__qualname__ = function.__name__
    hide_frames_from_dynamo(drop_in)
    return drop_in


def _among_the_locals_of(frame: FrameType, call: Callable[[], Any]) -> Any:
    """The tracer names values after its caller's variables, and those names become the inputs' in an ONNX file."""
    return eval("_rnnl_call()", {"_rnnl_call": call}, frame.f_locals)


@uncompiled
def _eagerly(kind: _DropIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The results on rnnl, or None."""
    try:
        call = invocation_of(kind.mode, kind.is_cell, args, kwargs)
    except MALFORMED:
        return _counted(kind, None, _UNREAD, None)
    if not has_torch_function(call.tensors):
        return _run(kind, call, None)
    # A default device is a mode too, but only one for new tensors.
    watchers = [type(mode) for mode in _get_current_function_mode_stack() if type(mode) is not DeviceContext]  # type: ignore[no-untyped-call]
    watchers += [type(tensor) for tensor in call.tensors if _overrides_functions(tensor)]
    if any(watcher.__module__.startswith("rnnl.") for watcher in watchers):  # Scan or from_torch: it is not the program
        return None
    tool = tools.active_tool()
    reason = f"under {tool}" if tool else f"{watchers[0].__name__} has a __torch_function__" if watchers else None
    if reason and not kind.counts:
        return None
    with DisableTorchFunction():
        return _run(kind, call, reason)


def _run(kind: _DropIn, call: Invocation, reason: str | None) -> Any:
    """The results on rnnl. None if there is a ``reason`` against it, or one turns up."""
    try:
        call.read_form()
    except MALFORMED:
        return _counted(kind, None, reason or _UNREAD, None)
    if reason:
        return _counted(kind, call, reason, None)
    _prepare(kind, call)
    try:
        results = call.eagerly()
    except (InvalidArguments, Unimplemented) as error:
        return _counted(kind, call, str(error), None)
    return _counted(kind, call, call.reason, results)


def _under_dynamo(kind: _DropIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if tools.is_in_a_compiled_scan() or (kind.counts and tools.back_end() == "rnnl"):
        return None  # both find PyTorch's operator in the graph, and take it from there
    if not JOINS_GRAPHS:  # a graph break would fail a program that compiles whole without rnnl
        return _counted(kind, None, "under torch.compile, before PyTorch 2.13", None)
    try:
        call = invocation_of(kind.mode, kind.is_cell, args, kwargs)
    except MALFORMED:
        return _counted(kind, None, _UNREAD, None)
    if call.batch_sizes is not None and not is_exporting():  # its values choose the shapes
        return tools.outside_the_graph(_eagerly, kind, args, kwargs)
    if not all(type(tensor) is Tensor or type(tensor) is nn.Parameter for tensor in call.tensors):
        return _counted(kind, None, "an argument is no plain tensor", None)
    _prepare(kind, call)
    try:
        call.read_form()
        results = call.carefully()
    except MALFORMED:  # which has InvalidArguments
        return _counted(kind, None, _UNREAD, None)
    return _counted(kind, call, call.reason, results)


def _prepare(kind: _DropIn, call: Invocation) -> None:
    call.kernel_devices = kind.devices
    call._loops_under_vmap = not kind.counts


def _overrides_functions(value: Any) -> bool:
    handler = getattr(type(value), "__torch_function__", _disabled_torch_function_impl)
    return type(value) is not Tensor and handler is not _disabled_torch_function_impl


def _counted(kind: _DropIn, call: Invocation | None, reason: str | None, results: Any) -> Any:
    if kind.counts:
        form = None if call is None else call._known_form
        inputs, hidden = (0, 0) if form is None else (form.input, form.hidden)
        _count(kind.mode, kind.is_cell, inputs, hidden, reason)
    return results


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count(mode: str, is_cell: bool, inputs: int, hidden: int, reason: str | None) -> bool:
    """Dynamo runs this as it meets it, and leaves nothing of it in the graph."""
    count("torch", _described(mode, is_cell, inputs, hidden), reason)
    return True


@functools.lru_cache(maxsize=256)
def _described(mode: str, is_cell: bool, inputs: int, hidden: int) -> str:
    name = mode.partition("_")[0] + ("Cell" if is_cell else "")
    return f"{name} {inputs} -> {hidden}" if hidden else name


COUNTED = drop_ins(("cpu",), counts=True)
