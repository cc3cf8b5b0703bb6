"""ArrayPass: one pass of a cell on NumPy arrays, which it brings into the layouts of its primitive."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnl.descriptors.memory_desc import MemoryDesc, type_of
from rnnl.descriptors.rnn_desc import extent_of
from rnnl.descriptors.tensors import Extent, is_sequence, is_weight
from rnnl.engines.runtime import buffers
from rnnl.engines.runtime.buffers import Array, dtype_of
from rnnl.engines.runtime.engine import Stream, device_of
from rnnl.engines.runtime.memory import Memory
from rnnl.primitives.entry import entry_of
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder


def skipped_axes(name: str) -> int:
    """How many of (T, N) an argument lacks."""
    return 2 if is_weight(name) else 0 if is_sequence(name) else 1


class _Form(NamedTuple):
    """Of a dense argument."""

    skipped: int
    dims: tuple[int, ...]  # after T and N
    dtype: np.dtype[Any]
    order: Any


def _form_of(name: str, layout: MemoryDesc) -> _Form:
    skipped = skipped_axes(name)
    order = "F" if layout.strides and layout.strides[-1] != 1 else "C"
    return _Form(skipped, layout.dims[2 - skipped :], dtype_of(type_of(layout)), order)


class ArrayPass:
    def __init__(self, pd: PrimitiveDesc, stream: Stream) -> None:
        self.pd, self._stream, self._primitive = pd, stream, Primitive(pd)
        self._names, self._stack = pd.args, extent_of(pd.desc)[2:]
        self._forms = {name: _form_of(name, pd.arg_desc(name)) for name in pd.args if name != "workspace"}
        self._writes_workspace = pd.desc.prop_kind == "forward_training"
        self._enter = entry_of(self._primitive) if device_of(pd.engine).is_host else None

    def __call__(self, inputs: Mapping[str, Array], extent: tuple[int, ...], args: dict[str, Any]) -> dict[str, Array]:
        """The results. ``args`` has the arguments that are ready, and gets the others."""
        missing = [name for name in self._forms if name not in args]
        results, (steps, batch) = [name for name in missing if name not in inputs], extent
        if not self._enter:
            self._upload(missing, inputs, extent, args)
            self._primitive.execute(self._stream, args)
            self._stream.wait()
            return {name: args[name].numpy() for name in results}
        with np.errstate(all="ignore"):
            for name in missing:
                skipped, dims, dtype, order = self._forms[name]
                dims, array = extent[skipped:] + dims, inputs.get(name)
                args[name] = (
                    np.empty(dims, dtype, order) if array is None else np.asarray(array.reshape(dims), dtype, order)
                )
        if self._writes_workspace:
            size = self.pd._plan.workspace_size(Extent(steps, batch, *self._stack))
            args["workspace"] = buffers.allocate("workspace", size, transient=True)
        self._enter(self._stream, steps, batch, buffers.addresses_of(map(args.__getitem__, self._names)))
        return {name: args[name] for name in results}

    def _upload(
        self, names: list[str], inputs: Mapping[str, Array], extent: tuple[int, ...], args: dict[str, Any]
    ) -> None:
        for name in names + ["workspace"] * self._writes_workspace:
            args[name] = Memory(self.pd.arg_desc(name, steps=extent[0], batch=extent[1]), self.pd.engine)
            if name in inputs:
                reorder(inputs[name].reshape(args[name].desc.dims), args[name], stream=self._stream)
