"""What a session's options and providers mean for rnnl's nodes."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state

from rnnl.base.errors import Unimplemented
from rnnl.engines.memory.engine import Engine
from rnnl.engines.system import forks

_CPU = "CPUExecutionProvider"
_FATAL = 4  # the level of logging
_WITHOUT_RECURRENCE = ("AzureExecutionProvider", "XnnpackExecutionProvider")


class StockSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A session that ``rnnl.enable`` leaves alone."""


def engine_for(options: Any) -> Engine:
    usual = Engine("cpu")
    return (
        Engine("cpu", threads=options.intra_op_num_threads)
        if 0 < options.intra_op_num_threads < usual.threads
        else usual
    )


def threads_spin(options: Any) -> bool:
    return entry(options, "session.intra_op.allow_spinning") != "0"


def entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def files_written(options: Any) -> list[Path]:
    """Those of the optimized model."""
    if not options.optimized_model_filepath:
        return []
    model = Path(options.optimized_model_filepath)
    return [model, model.parent / entry(options, "session.optimized_model_external_initializers_file_name")]


def check_providers(options: Any, providers: Any) -> None:
    """Refuse a provider that comes before the CPU's: it may have the nodes on its device, where they should stay."""
    if not providers and getattr(options, "has_providers", bool)():
        raise Unimplemented("sess_options has providers of its own")
    for provider in providers if isinstance(providers, Sequence) else ():
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if name == _CPU:
            return
        if name in onnxruntime.get_available_providers() and name not in _WITHOUT_RECURRENCE:
            raise Unimplemented(f"{name} comes before the CPU")


def model_of(graph: Any) -> bytes:
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10).SerializeToString()
    )


def loaded_with(settings: Any) -> Any:
    """A native session that is loaded but not initialized. It gives copies of its options, as nothing else does."""
    values = [helper.make_tensor_value_info("value", TensorProto.FLOAT, None)]
    model = model_of(helper.make_graph([], "passing", values, values))
    return _pybind_state.InferenceSession(settings, model, False, False)


def copy_of(settings: Any) -> Any:
    """A copy of these options, without their libraries of operators and their providers."""
    with forks.undisturbed():
        profiles = settings.enable_profiling
        settings.enable_profiling = False  # or it would leave a profile of its own
        try:
            copy = loaded_with(settings).session_options
        finally:
            settings.enable_profiling = profiles
    copy.enable_profiling = profiles
    return copy


def with_entry(settings: Any, key: str, value: str) -> Any:
    copy = copy_of(settings)
    if entry(copy, key) != value:  # ONNX Runtime warns of a second one
        copy.add_session_config_entry(key, value)
    return copy


@contextlib.contextmanager
def as_source(chunks: Iterable[bytes], as_bytes: bool = False) -> Iterator[str | bytes]:
    """A model as a passing file if there can be one, as ONNX Runtime would make two more copies of bytes."""
    with contextlib.ExitStack() as stack:
        path = None
        with contextlib.suppress(OSError):
            if not as_bytes and hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
                descriptor = os.memfd_create("rnnl-model")
                stack.callback(os.close, descriptor)
                path = Path(f"/proc/self/fd/{descriptor}")
            elif not as_bytes:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rnnl-")), "model.onnx")
        if path is None:
            yield b"".join(chunks)
            return
        with path.open("wb") as file:
            file.writelines(chunks)
        yield str(path)


def helper_session(model: bytes | str, scratch: Any, folds: bool = False) -> Any:
    """A stock session for a question of rnnl's own, which ``folds`` constants or not. It changes ``scratch``."""
    quiet(scratch)
    if folds:
        scratch.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return StockSession(model, scratch, [_CPU], enable_fallback=0, read_config_from_model=0)


def quiet(scratch: Any) -> Any:
    """These options, changed so that a session starts no thread, optimizes nothing and writes nothing."""
    scratch.intra_op_num_threads = 1
    scratch.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    scratch.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    scratch.optimized_model_filepath = ""
    scratch.enable_profiling = False
    scratch.log_severity_level = _FATAL
    return scratch
