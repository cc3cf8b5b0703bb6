"""What a session's options and providers mean for rnnl's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from rnnl.cells.errors import Unimplemented
from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.engine import Engine

OLDEST_MINOR = 20
_CPU = "CPUExecutionProvider"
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


def data_folder(options: Any) -> str:
    """Where the external data of a model in bytes lies, if the options say."""
    return _entry(options, "session.model_external_initializers_file_folder_path")


def _entry(options: Any, key: str) -> str:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def check_providers(options: Any, providers: Any) -> None:
    """A provider that comes before the CPU's may have the nodes on its device, where they should stay."""
    if not providers and getattr(options, "has_providers", bool)():
        raise Unimplemented("sess_options has providers of its own")
    for provider in providers if isinstance(providers, Sequence) else ():
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if name == _CPU:
            return
        if name in onnxruntime.get_available_providers() and name not in _WITHOUT_RECURRENCE:
            raise Unimplemented(f"{name} comes before the CPU")


def overridden(spare: Any, tensors: Mapping[str, onnx.TensorProto]) -> dict[str, Array]:
    """Those that ``add_initializer`` has given other values, which only a session can tell. It changes ``spare``."""
    if not tensors:
        return {}
    prefix = max(tensors, key=len)
    nodes = [helper.make_node("Identity", [name], [f"{prefix}/{name}"]) for name in tensors]
    outputs = [helper.make_tensor_value_info(f"{prefix}/{name}", it.data_type, None) for name, it in tensors.items()]
    graph = helper.make_graph(nodes, "initializers", [], outputs, list(tensors.values()))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    spare.enable_profiling, spare.optimized_model_filepath = False, ""
    spare.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    found = onnxruntime.InferenceSession(model.SerializeToString(), spare, [_CPU]).run(None, {})
    return {
        name: value
        for (name, tensor), value in zip(tensors.items(), found)
        if not np.array_equal(value, numpy_helper.to_array(tensor), equal_nan=value.dtype.kind == "f")
    }
