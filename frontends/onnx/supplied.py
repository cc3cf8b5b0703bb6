"""The tensors that a session's options supply in place of the model's own.

Options do not tell what they hold. So each question is put to ONNX Runtime, on a copy of them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state

from rnnl.frontends.onnx import options

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"


class Supplied:
    """The tensors that a session's options supply.

    ``awaited`` has those of a model's ``external`` initializers whose values ``add_external_initializers`` gives.
    """

    def __init__(self, settings: Any, external: Sequence[onnx.TensorProto]) -> None:
        self._loaded = options.loaded_with(options.quiet(options.copy_of(settings)))  # which holds no threads
        self._any_value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
        self.awaited = [_copy(tensor, tensor.name) for tensor in external if self._awaits(tensor.name)]

    def overrides(self, name: str) -> bool:
        """Whether ``add_initializer`` has given a value for this name."""
        return _is_refused(self.copy_of_options().add_initializer, name, self._any_value)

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

    def data_folders(self, model: Path | None) -> list[Path]:
        """The folder of the external data of a model in a file or in bytes, and any other that its links may reach."""
        named = options.entry(self.copy_of_options(), FOLDER_ENTRY)
        if named and self.heeds_folder(as_bytes=model is None):
            return [Path(named).resolve()]
        if model is None:
            return [Path.cwd().resolve()]
        return [model.parent.resolve(), model.resolve().parent]  # a link to a model may lie elsewhere than its data

    def has_files_in_memory(self) -> bool:
        can_have = hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory")
        return can_have and not self.heeds_folder(as_bytes=True)

    def heeds_folder(self, *, as_bytes: bool) -> bool:
        """Whether these options open a trial model, in bytes or in a file, by the external data in FOLDER_ENTRY."""
        sample = Path(onnxruntime_pybind11_state.__file__).resolve()  # any file will do, so none is written
        tensor = numpy_helper.from_array(np.zeros(16, np.uint8), "rnnl/sample")
        onnx.external_data_helper.set_external_data(tensor, sample.name, 0, 16)
        tensor.ClearField("raw_data")
        settings = options.with_entry(self.copy_of_options(), FOLDER_ENTRY, str(sample.parent))
        with options.as_source([self._model_of([tensor])], as_bytes) as source:
            try:
                options.helper_session(source, settings).run(None, {})
            except Exception:  # ONNX Runtime's errors have no base of their own
                return False
        return True

    def _awaits(self, name: str) -> bool:
        return _is_refused(self.copy_of_options().add_external_initializers, [name], [self._any_value])

    def copy_of_options(self) -> Any:
        return self._loaded.session_options

    def _model_of(self, tensors: Sequence[onnx.TensorProto]) -> bytes:
        """A model whose outputs are these tensors and the awaited ones, without which the options would fail."""
        initializers = {tensor.name: tensor for tensor in (*tensors, *self.awaited)}
        return _model_giving(list(initializers.values()))

    def _values(self, tensors: Sequence[onnx.TensorProto]) -> list[Any]:
        session = options.helper_session(self._model_of(tensors), self.copy_of_options())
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


def _model_giving(initializers: Sequence[onnx.TensorProto]) -> bytes:
    outputs = [helper.make_tensor_value_info(tensor.name, tensor.data_type, None) for tensor in initializers]
    return options.model_of(helper.make_graph([], "initializers", [], outputs, initializers))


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
