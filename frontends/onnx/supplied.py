"""The tensors that a session's options supply in place of the model's own.

Options do not tell what they hold. So each question is put to ONNX Runtime, on a copy of them.
"""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state

from rnnl.engines.system import forks
from rnnl.frontends.onnx import options

_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


class Supplied:
    """The tensors that a session's options supply.

    ``awaited`` has those external initializers of the model whose values ``add_external_initializers`` gives.
    """

    def __init__(self, settings: Any, model: onnx.ModelProto) -> None:
        self._loaded = _loaded_with(settings)
        self._any_value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        external = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
        self.awaited = [_copy(tensor, tensor.name) for tensor in external if self._awaits(tensor.name)]

    def overrides(self, name: str) -> bool:
        """Whether ``add_initializer`` has given a value for this name."""
        return _is_refused(self._copy_of_options().add_initializer, name, self._any_value)

    def override(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """The initializer with the value that ``add_initializer`` has given it."""
        (value,) = self._values([tensor])
        result = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=value.shape())
        result.raw_data = _bytes_of(value)
        return result

    def external_data(self, tensors: Sequence[onnx.TensorProto]) -> list[bytes]:
        """The external data of these tensors, as ONNX Runtime finds it for a model in bytes."""
        renamed = [
            tensor if tensor in self.awaited else _copy(tensor, f"rnnl/external/{position}")
            for position, tensor in enumerate(tensors)
        ]
        return [_bytes_of(value) for value in self._values(renamed)]

    def leaves_data_beside_model(self) -> bool:
        """Whether a model's file takes its external data from its own folder, as it does without options."""
        return self._finds_data_on_disk(names_folder=False)

    def has_files_in_memory(self) -> bool:
        return not self._finds_data_on_disk(names_folder=True)

    def _finds_data_on_disk(self, *, names_folder: bool) -> bool:
        """Whether these options open a trial model whose external data lies beside it."""
        data = bytes(range(16))
        tensor = numpy_helper.from_array(np.frombuffer(data, np.uint8), "rnnl/sample")
        onnx.external_data_helper.set_external_data(tensor, "rnnl-sample")
        tensor.ClearField("raw_data")
        settings = self._copy_of_options()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "rnnl-sample").write_bytes(data)
            Path(folder, "model.onnx").write_bytes(self._model_of([tensor]))
            if names_folder:
                settings.add_session_config_entry(_FOLDER_ENTRY, folder)
            try:
                options.helper_session(Path(folder, "model.onnx"), settings).run(None, {})
            except Exception:  # ONNX Runtime's errors have no base of their own
                return False
        return True

    def _awaits(self, name: str) -> bool:
        return _is_refused(self._copy_of_options().add_external_initializers, [name], [self._any_value])

    def _copy_of_options(self) -> Any:
        return self._loaded.session_options

    def _model_of(self, tensors: Sequence[onnx.TensorProto]) -> bytes:
        """A model whose outputs are these tensors and the awaited ones, without which the options would fail."""
        initializers = {tensor.name: tensor for tensor in (*tensors, *self.awaited)}
        return _model_giving(list(initializers.values()))

    def _values(self, tensors: Sequence[onnx.TensorProto]) -> list[Any]:
        session = options.helper_session(self._model_of(tensors), self._copy_of_options())
        values = session.run_with_ort_values([tensor.name for tensor in tensors], {})
        for value in values:
            value.owner = session  # an output that is an initializer may lie in the session's memory
        return list(values)


def awaiting(model: bytes, awaited: Sequence[onnx.TensorProto]) -> bytes:
    """The model with these as external initializers, which ONNX Runtime requires of those that its options supply."""
    if not awaited:
        return model
    changed = onnx.ModelProto.FromString(model)
    present = {tensor.name: tensor for tensor in changed.graph.initializer}
    made = {name for proto in changed.graph.node for name in proto.output}
    for tensor in awaited:
        (present.get(tensor.name) or changed.graph.initializer.add()).CopyFrom(tensor)
        shape = f"rnnl/shape/{tensor.name}"
        if shape not in made:  # ONNX Runtime drops an initializer that no node uses, and then misses it
            changed.graph.node.append(helper.make_node("Shape", [tensor.name], [shape]))
    return bytes(changed.SerializeToString())


def _loaded_with(settings: Any) -> Any:
    """A native session that is loaded but not initialized. It gives copies of its options, as nothing else does."""
    model = _model_giving([numpy_helper.from_array(np.zeros(1, np.float32), "zero")])
    with forks.undisturbed():
        profiles = settings.enable_profiling
        settings.enable_profiling = False  # or it would leave a profile of its own
        try:
            scratch = _pybind_state.InferenceSession(settings, model, False, False).session_options
        finally:
            settings.enable_profiling = profiles
    return _pybind_state.InferenceSession(options.quiet(scratch), model, False, False)  # this one holds no threads


def _model_giving(initializers: Sequence[onnx.TensorProto]) -> bytes:
    outputs = [helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in initializers]
    graph = helper.make_graph([], "initializers", [], outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return bytes(model.SerializeToString())


def _is_refused(add: Any, *arguments: Any) -> bool:
    """Whether the options refuse to add a value, as they do if its name has one already."""
    try:
        add(*arguments)
    except RuntimeError:
        return True
    return False


def _copy(tensor: onnx.TensorProto, name: str) -> onnx.TensorProto:
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    copy.name = name
    return copy


def _bytes_of(value: Any) -> bytes:
    if hasattr(value, "tensor_size_in_bytes"):  # older releases lack it; it serves the types that NumPy lacks too
        return ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return bytes(value.numpy().tobytes())
