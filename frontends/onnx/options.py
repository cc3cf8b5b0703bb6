"""What a session's options and providers mean for rnnl's nodes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from rnnl.base.errors import Unimplemented
from rnnl.engines.memory.engine import Engine

OLDEST_MINOR = 20
_CPU = "CPUExecutionProvider"
_FATAL = 4  # the level of logging
_WITHOUT_RECURRENCE = ("AzureExecutionProvider", "XnnpackExecutionProvider")


def minor_version() -> int:
    major, minor, *_ = f"{onnxruntime.__version__}.".split(".")
    if major != "1" or not minor.isdecimal() or int(minor) < OLDEST_MINOR:
        raise Unimplemented(
            f"InferenceSession needs ONNX Runtime 1.{OLDEST_MINOR} or a later 1.x, not {onnxruntime.__version__}: "
            "pip install 'rnnl[onnxruntime]'"
        )
    return int(minor)


def engine_for(options: Any) -> Engine:
    usual = Engine("cpu")
    return (
        Engine("cpu", threads=options.intra_op_num_threads)
        if 0 < options.intra_op_num_threads < usual.threads
        else usual
    )


def threads_spin(options: Any) -> bool:
    return _entry(options, "session.intra_op.allow_spinning") != "0"


def _entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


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


def helper_session(model: bytes | Path, scratch: Any) -> Any:
    """A stock session for a question of rnnl's own. It changes the options ``scratch``."""
    return onnxruntime.InferenceSession(model, quiet(scratch), [_CPU], enable_fallback=0, read_config_from_model=0)


def quiet(scratch: Any) -> Any:
    """These options, changed so that a session starts no thread, optimizes nothing and writes nothing."""
    scratch.intra_op_num_threads = 1
    scratch.execution_mode = onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    scratch.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    scratch.optimized_model_filepath = ""
    scratch.log_severity_level = _FATAL
    return scratch
