"""One layer on a primitive: the only place where host arrays meet an engine.

Sequences are indexed (T, N, C) whatever their order in memory, and states (D, N, C). T and N are runtime dims, so one
primitive serves every batch.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.engines.runtime.buffers import Array
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.tf._arrays import DATA_TYPES, DType, empty, swap_unless
from rnnl.primitives.dropout import dropout
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder

_KEPT_PRIMITIVES = 32  # each keeps its scratchpad
_SOURCES, _RESULTS = ("src_layer", "src_iter", "src_iter_c"), ("dst_layer", "dst_iter", "dst_iter_c")
_VALIDITY = {
    "seq_lengths": MemoryDesc((RUNTIME_DIM,), "s32", "x"),
    "resets": MemoryDesc((RUNTIME_DIM, RUNTIME_DIM), "u8", "tn"),
}

_Layouts = tuple[tuple[str, tuple[int, ...], DType, tuple[int, ...]], ...]  # name, shape, type, strides in bytes


def _reads_host_memory(engine: Engine) -> bool:
    return engine.kind == "cpu"


class Cell(NamedTuple):
    kind: str
    options: tuple[tuple[str, Any], ...] = ()


class Batch(NamedTuple):
    """What all the layers of a call share."""

    steps: int
    rows: int
    lengths: Array | None
    time_major: bool
    engine: Engine
    checkpoint_interval: int = 0
    resets: Array | None = None  # (T, N) of bool

    def valid(self) -> Array | None:
        return None if self.lengths is None else np.arange(self.steps)[:, None] < self.lengths

    def mirrored(self, sequence: Array) -> Array:
        """Each row's own steps in reverse, which is its own inverse and its own derivative."""
        times, lengths = np.arange(self.steps)[:, None], self.steps if self.lengths is None else self.lengths
        return sequence[np.where(times < lengths, lengths - 1 - times, times), np.arange(self.rows)]

    def cuts(self, backwards: bool) -> Array | None:
        """The times before whose step the state is zeros, when they are taken in this direction."""
        if self.resets is None:
            return None
        resets = self.resets if (valid := self.valid()) is None else self.resets & valid
        return np.concatenate([resets[1:], np.zeros_like(resets[:1])]) if backwards else resets

    def sequence(self, channels: int, dtype: DType, room: Array | None = None) -> Array:
        """A sequence in the caller's order of axes: a new one, or one that lies in the bytes of ``room``."""
        shape = (self.steps, self.rows, channels) if self.time_major else (self.rows, self.steps, channels)
        return swap_unless(self.time_major, empty(shape, dtype) if room is None else np.ndarray(shape, dtype, room))

    def drop(self, src: Array, dst: Array, rate: float, seed: int, offset: int) -> Array:
        """Dropout from one ``sequence`` into another, or into itself."""
        desc = MemoryDesc(src.shape, DATA_TYPES[src.dtype], "tnc" if self.time_major else "ntc")
        if _reads_host_memory(self.engine):
            dropout(src, Memory(desc, self.engine, dst), rate, seed=seed, offset=offset)
        else:
            staged = reorder(src, Memory(desc, self.engine))
            dst[...] = dropout(staged, staged, rate, seed=seed, offset=offset).numpy()
        return dst


class _Problem(NamedTuple):
    cell: Cell
    direction: str
    weights: _Layouts
    validity: tuple[str, ...]
    time_major: bool
    engine: Engine
    checkpoint_interval: int


class Layer:
    """``weights`` are views in the primitive's logical order. ``src`` and ``dst`` list a sequence, h and perhaps c.

    What is read may have any strides and float type. What is written comes from ``Batch.sequence``, or is contiguous.
    """

    def __init__(self, cell: Cell, direction: str, weights: Mapping[str, Array], batch: Batch) -> None:
        self._given = {name: _with_plain_strides(array) for name, array in weights.items()}
        self._batch, self._dtype = batch, weights["weights_iter"].dtype
        validity = {} if batch.lengths is None else {"seq_lengths": batch.lengths}
        validity |= {} if batch.resets is None else {"resets": batch.resets.view(np.uint8)}
        settings = batch.time_major, batch.engine, batch.checkpoint_interval
        self._problem = _Problem(cell, direction, _layouts(self._given), tuple(validity), *settings)
        self._given |= validity

    def workspace_size(self) -> int:
        pd = _primitive(self._problem, "forward_training").pd
        return pd.arg_desc("workspace", steps=self._batch.steps, batch=self._batch.rows).size

    def forward(self, src: Sequence[Array], dst: Sequence[Array], workspace: Array | None) -> None:
        """Fill ``dst``. With a workspace, it is a training pass."""
        outputs = _named(_RESULTS, dst) | ({} if workspace is None else {"workspace": workspace})
        primitive = _primitive(self._problem, "forward_inference" if workspace is None else "forward_training")
        self._execute(primitive, _named(_SOURCES, self._dense(src)), outputs)

    def backward(
        self,
        src: Sequence[Array],
        dst: Sequence[Array],
        workspace: Array,
        diff_dst: Sequence[Array],
        diff_weights: Mapping[str, Array],
    ) -> list[Array]:
        """Fill ``diff_weights``, and return the gradients of ``src``."""
        diff_src = [self._batch.sequence(src[0].shape[2], self._dtype), *(empty(s.shape, self._dtype) for s in src[1:])]
        inputs = _named(_SOURCES, self._dense(src)) | _named(_RESULTS, self._dense(dst)) | {"workspace": workspace}
        inputs |= _named(_RESULTS, self._dense(diff_dst), "diff_")
        gradients = {f"diff_{name}": array for name, array in diff_weights.items()}
        primitive = _primitive(self._problem, "backward", _layouts(gradients))
        self._execute(primitive, inputs, gradients | _named(_SOURCES, diff_src, "diff_"))
        return diff_src

    def _dense(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays themselves, as a rule: only others than the descriptors describe are copied."""
        time_major = self._batch.time_major
        sequence = np.ascontiguousarray(swap_unless(time_major, arrays[0]), self._dtype)
        return [swap_unless(time_major, sequence), *(np.ascontiguousarray(state, self._dtype) for state in arrays[1:])]

    def _execute(self, primitive: Primitive, inputs: dict[str, Array], outputs: dict[str, Array]) -> None:
        pd, batch, stream = primitive.pd, self._batch, Stream(self._batch.engine)
        inputs |= self._given
        if _reads_host_memory(batch.engine):
            return primitive.execute(stream, inputs | outputs)
        args = {name: Memory(pd.arg_desc(name, steps=batch.steps, batch=batch.rows), batch.engine) for name in pd.args}
        for name, array in inputs.items():
            reorder(array, args[name])
        primitive.execute(stream, args)
        stream.wait()
        for name, array in outputs.items():
            array[...] = args[name].numpy()


def _named(names: Sequence[str], arrays: Sequence[Array], prefix: str = "") -> dict[str, Array]:
    return {prefix + name: array if name.endswith("layer") else array[None] for name, array in zip(names, arrays)}


def _with_plain_strides(array: Array) -> Array:
    return array.copy() if any(stride < 0 or stride % array.itemsize for stride in array.strides) else array


def _layouts(arrays: Mapping[str, Array]) -> _Layouts:
    return tuple([(name, array.shape, array.dtype, array.strides) for name, array in arrays.items()])


@functools.lru_cache(maxsize=_KEPT_PRIMITIVES)
def _primitive(problem: _Problem, prop_kind: str, gradients: _Layouts = ()) -> Primitive:
    tensors = {}
    for name, shape, dtype, strides in problem.weights + gradients:
        steps = [stride // dtype.itemsize for stride in strides] if _reads_host_memory(problem.engine) else None
        tensors[name] = MemoryDesc(shape, DATA_TYPES[dtype], strides=steps)
    _, directions, state, _, hidden = tensors["weights_iter"].dims
    channels, data_type = tensors["weights_layer"].dims[2], tensors["weights_iter"].data_type
    tag, state_widths = "tnc" if problem.time_major else "ntc", [state, hidden][: 1 + (problem.cell.kind == "lstm")]
    for prefix in ("", "diff_") if gradients else ("",):
        for names, width in ((_SOURCES, channels), (_RESULTS, directions * state)):
            tensors[prefix + names[0]] = MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, width), data_type, tag)
            for name, size in zip(names[1:], state_widths):
                tensors[prefix + name] = MemoryDesc((1, directions, RUNTIME_DIM, size), data_type, "ldnc")
    tensors |= {name: _VALIDITY[name] for name in problem.validity}
    attr = PrimitiveAttr()
    attr.set_checkpoint_interval(problem.checkpoint_interval)
    flags, hint = ("diff_weights_overwrite", _primitive(problem, "forward_training").pd) if gradients else (None, None)
    desc = RnnDesc(problem.cell.kind, prop_kind, problem.direction, tensors | dict(problem.cell.options), flags)
    return Primitive(PrimitiveDesc(desc, problem.engine, attr, hint=hint))
