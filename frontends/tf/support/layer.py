"""One layer of host arrays, on the runner.

Sequences are indexed (T, N, C) whatever their order in memory, and states (D, N, C).
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import TENSORS
from rnnl.engines.contract.strips import dense_strides
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, Stream, device_of
from rnnl.engines.memory.memory import Memory
from rnnl.frontends.shared.runner import Runner, runner_of
from rnnl.frontends.shared.stacks import Gradients, Layouts, Part, Stack
from rnnl.frontends.shared.staging import Staging
from rnnl.frontends.tf.support.arrays import DATA_TYPES, DType, empty, swap_unless
from rnnl.primitives.dropout import dropout
from rnnl.primitives.reorder import reorder


class CellSpec(NamedTuple):
    """A kind of built-in cell, and the keywords of its descriptor."""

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
        """(T, N) of bool, true within each row's length; or None if every step is valid."""
        return None if self.lengths is None else np.arange(self.steps)[:, None] < self.lengths

    def mirrored(self, sequence: Array) -> Array:
        """The sequence with each row's valid steps reversed. This is its own inverse and its own derivative."""
        times = np.arange(self.steps)[:, None]
        lengths = self.steps if self.lengths is None else self.lengths
        return sequence[np.where(times < lengths, lengths - 1 - times, times), np.arange(self.rows)]

    def restarts(self, backwards: bool) -> Array | None:
        """(T, N) of bool, true where the state is zeroed before the step when running this way; or None."""
        if self.resets is None:
            return None
        valid = self.valid()
        resets = self.resets if valid is None else self.resets & valid
        return np.concatenate([resets[1:], np.zeros_like(resets[:1])]) if backwards else resets

    def sequence(self, channels: int, dtype: DType, buffer: Array | None = None) -> Array:
        """A sequence in the caller's order of axes: a new one, or one that lies in the bytes of ``buffer``."""
        shape = (self.steps, self.rows, channels) if self.time_major else (self.rows, self.steps, channels)
        return swap_unless(self.time_major, empty(shape, dtype) if buffer is None else np.ndarray(shape, dtype, buffer))

    def drop(self, src: Array, dst: Array, rate: float, seed: int, offset: int) -> Array:
        """``dst``, filled with ``src`` under dropout. Both come from ``sequence``, and may be the same array."""
        desc = MemoryDesc(src.shape, DATA_TYPES[src.dtype], "tnc" if self.time_major else "ntc")
        if device_of(self.engine).is_host:
            dropout(src, Memory(desc, self.engine, dst), rate, seed=seed, offset=offset)
        else:
            staged = reorder(src, Memory(desc, self.engine))
            dst[...] = dropout(staged, staged, rate, seed=seed, offset=offset).numpy()
        return dst


class ArrayLayer:
    """One layer, in one or both directions, that runs on NumPy arrays.

    ``weights`` are views in the primitive's logical order. ``src`` and ``dst`` list a sequence, h and perhaps c.
    What is read may have any strides and float type. What is written comes from ``Batch.sequence``, or is contiguous.
    """

    def __init__(self, cell: CellSpec, direction: str, weights: Mapping[str, Array], batch: Batch) -> None:
        self._weights = {name: _with_plain_strides(weights[name]) for name in TENSORS if name in weights}
        self._batch = batch
        self._dtype = weights["weights_iter"].dtype
        self._validity: dict[str, Array] = {}
        for name, flags, dtype in (("seq_lengths", batch.lengths, np.int32), ("resets", batch.resets, np.bool_)):
            if flags is not None:
                self._validity[name] = np.ascontiguousarray(flags, dtype)
        attr = Attributes(checkpoint_interval=batch.checkpoint_interval)
        self._part = Part(cell.kind, direction, self._layouts(self._weights), cell.options, attr)

    def workspace_size(self) -> int:
        return self._runner(self._part).reserve_size(self._batch.steps, self._batch.rows)

    def forward(self, src: Sequence[Array], dst: Sequence[Array], workspace: Array | None) -> None:
        """Fill ``dst``. With a workspace, it is a training pass."""
        staging = Staging(Stream(self._batch.engine))
        runner = self._runner(self._part)
        x, *initial = self._given(staging, src)
        y, *final = map(staging.result, dst)
        addresses = [x, y, *initial, *final, *self._weights_and_validity(staging)]
        if workspace is None:
            runner.inference.run(staging.stream, *self._batch[:2], [*addresses, 0])
        else:
            runner.training.run(staging.stream, *self._batch[:2], [*addresses, staging.result(workspace)])
        staging.finish()

    def backward(
        self, src: Sequence[Array], workspace: Array, diff_dst: Sequence[Array], diff_weights: Mapping[str, Array]
    ) -> list[Array]:
        """Fill ``diff_weights``, and return the gradients of ``src``."""
        diff_src = [self._batch.sequence(src[0].shape[2], self._dtype), *(empty(s.shape, self._dtype) for s in src[1:])]
        staging = Staging(Stream(self._batch.engine))
        layouts = self._layouts(diff_weights)
        addresses = [*self._given(staging, src), *self._weights_and_validity(staging), staging.given(workspace), 0]
        dx, *initial = map(staging.result, diff_src)
        dy, *final = self._given(staging, diff_dst)
        addresses += [dx, dy, *initial, *(final or [0] * len(self._part.state_widths))]
        addresses += [staging.result(diff_weights[name], layout) for name, layout in layouts]
        runner = self._runner(self._part._replace(gradients=layouts))
        runner.backward(Gradients(final=(bool(final), bool(final)))).run(staging.stream, *self._batch[:2], addresses)
        staging.finish()
        return diff_src

    def _runner(self, part: Part) -> Runner:
        data_type = DataType(DATA_TYPES[self._dtype])
        tag = "tnc" if self._batch.time_major else "ntc"
        return runner_of(Stack(((part,),), self._batch.engine, (data_type, data_type), tag, tuple(self._validity)))

    def _given(self, staging: Staging, arrays: Sequence[Array]) -> list[int]:
        return [*map(staging.given, self._dense(arrays))]

    def _weights_and_validity(self, staging: Staging) -> list[int]:
        weights = [staging.given(self._weights[name], layout) for name, layout in self._part.weights]
        return [*weights, *map(staging.given, self._validity.values())]

    def _dense(self, arrays: Sequence[Array]) -> list[Array]:
        """A sequence and its states in the type and the layouts of the descriptors, copied only if they differ."""
        time_major = self._batch.time_major
        sequence = np.ascontiguousarray(swap_unless(time_major, arrays[0]), self._dtype)
        return [swap_unless(time_major, sequence), *(np.ascontiguousarray(state, self._dtype) for state in arrays[1:])]

    def _layouts(self, arrays: Mapping[str, Array]) -> Layouts:
        """The layouts of the weights or their gradients: the arrays' own on the host, and dense ones on a device."""
        in_place = device_of(self._batch.engine).is_host
        layouts = []
        for name in self._weights:
            array = arrays[name]
            layouts.append((name, _layout(array.shape, array.dtype, array.strides if in_place else ())))
        return tuple(layouts)


def _with_plain_strides(array: Array) -> Array:
    return array.copy() if any(stride < 0 or stride % array.itemsize for stride in array.strides) else array


@functools.lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> MemoryDesc:
    steps = [stride // dtype.itemsize for stride in strides] or dense_strides(shape, 1)
    return MemoryDesc(shape, DATA_TYPES[dtype], strides=steps)
