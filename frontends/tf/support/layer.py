"""One layer of host arrays, on the runner.

Sequences are indexed (T, N, C) whatever their order in memory, and states (D, N, C).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import TENSORS
from rnnl.engines.contract.strips import dense_strides
from rnnl.engines.memory.buffers import Array, address_of, addresses_of
from rnnl.engines.memory.engine import Engine, Stream, device_of
from rnnl.engines.memory.memory import Memory
from rnnl.frontends.shared.runner import runner_of
from rnnl.frontends.shared.stacks import Gradients, Layouts, Part, Stack
from rnnl.frontends.shared.staging import Staging, host_stream
from rnnl.frontends.tf.support.arrays import DATA_TYPES, DType, empty, is_absent
from rnnl.primitives.dropout import dropout
from rnnl.primitives.reorder import reorder

# From the arrays that hold a layer's weights, its tensors: the position of each one's array, and a view of that.
Views = Callable[[Sequence[Array]], Mapping[str, tuple[int, Array]]]

_KEPT_LAYERS = 64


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

    def key(self) -> Hashable:
        """It is equal for the batches that one ArrayLayer serves."""
        _, _, lengths, time_major, engine, interval, resets = self
        return lengths is None, resets is None, time_major, engine.kind, engine.index, engine.threads, interval

    def validity(self) -> dict[str, Array]:
        """The primitive's arguments for the lengths and the resets that there are."""
        given = ("seq_lengths", self.lengths, np.int32), ("resets", self.resets, np.bool_)
        return {name: np.ascontiguousarray(flags, dtype) for name, flags, dtype in given if flags is not None}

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
        array = empty(shape, dtype) if buffer is None else np.ndarray(shape, dtype, buffer)
        return array if self.time_major else array.swapaxes(0, 1)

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
    """One layer, in one or both directions, that runs on NumPy arrays. It serves every T and N, and keeps no array.

    Each call brings ``weights``: arrays of the types, shapes and strides of the first ones, in which ``views`` finds
    the primitive's tensors. ``src`` and ``dst`` list a sequence, h and perhaps c.
    What is read may have any strides and float type. What is written comes from ``Batch.sequence``, or is contiguous.
    """

    def __init__(self, cell: CellSpec, direction: str, views: Views, weights: Sequence[Array], batch: Batch) -> None:
        self._views = views
        self._engine = batch.engine
        self._host_stream = host_stream(batch.engine)
        found = views(weights)
        self._dtype = found["weights_iter"][1].dtype
        self._layouts, self._offsets = self._placed(weights)
        attr = Attributes(checkpoint_interval=batch.checkpoint_interval)
        self._part = Part(cell.kind, direction, self._layouts, cell.options, attr)
        data_type = DataType(DATA_TYPES[self._dtype])
        tag = "tnc" if batch.time_major else "ntc"
        self._stack = Stack(((self._part,),), batch.engine, (data_type, data_type), tag, tuple(batch.validity()))
        self._runner = runner_of(self._stack)

    def workspace_size(self, batch: Batch) -> int:
        return self._runner.reserve_size(batch.steps, batch.rows)

    def forward(
        self, batch: Batch, weights: Sequence[Array], src: list[Array], dst: list[Array], workspace: Array | None
    ) -> None:
        """Fill ``dst``. With a workspace, it is a training pass."""
        x, *initial = self._dense(batch, src)
        validity = batch.validity().values() if self._stack.validity else ()
        chain = self._runner.inference if workspace is None else self._runner.training
        if self._host_stream:  # a single step counts every call on the way
            addresses = addresses_of((x, dst[0], *initial, *dst[1:]))
            for position, offset in self._offsets:
                addresses.append(address_of(weights[position]) + offset)
            if validity:
                addresses += addresses_of(validity)
            addresses.append(0 if workspace is None else address_of(workspace))
            chain.run(self._host_stream, batch.steps, batch.rows, addresses)
            return
        staging = Staging(Stream(self._engine))
        addresses = [staging.given(x), staging.result(dst[0]), *staging.all_given(initial)]
        addresses += [*staging.all_results(dst[1:]), *self._staged(staging.given, weights, self._layouts)]
        addresses += [*map(staging.given, validity), 0 if workspace is None else staging.result(workspace)]
        chain.run(staging.stream, batch.steps, batch.rows, addresses)
        staging.finish()

    def backward(
        self,
        batch: Batch,
        weights: Sequence[Array],
        src: list[Array],
        workspace: Array,
        diff_dst: list[Array],
        diff_weights: Sequence[Array],
    ) -> list[Array]:
        """Fill ``diff_weights``, and return the gradients of ``src``. An absent one of ``diff_dst`` is not read."""
        diff_src = [batch.sequence(src[0].shape[2], self._dtype), *(empty(s.shape, self._dtype) for s in src[1:])]
        staging = Staging(self._host_stream or Stream(self._engine))
        addresses = staging.all_given(self._dense(batch, src)) + self._staged(staging.given, weights, self._layouts)
        addresses += [*map(staging.given, batch.validity().values()), staging.given(workspace), 0]
        has = [not is_absent(gradient) for gradient in diff_dst]
        has[0] |= not any(has)  # a pass needs one
        dy = staging.given(self._dense(batch, diff_dst[:1])[0]) if has[0] else 0
        states = zip(diff_dst[1:], has[1:])
        final = [staging.given(np.ascontiguousarray(state, self._dtype)) if given else 0 for state, given in states]
        dx, *initial = staging.all_results(diff_src)
        layouts, _ = self._placed(diff_weights)
        addresses += [dx, dy, *initial, *final, *self._staged(staging.result, diff_weights, layouts)]
        runner = runner_of(self._stack._replace(levels=((self._part._replace(gradients=layouts),),)))
        runner.backward(Gradients(has[0], (has[1], has[-1]))).run(staging.stream, batch.steps, batch.rows, addresses)
        staging.finish()
        return diff_src

    def _dense(self, batch: Batch, arrays: list[Array]) -> list[Array]:
        """A sequence and its states in the type and the layouts of the descriptors, copied only if they differ."""
        dtype = self._dtype
        dense = [np.ascontiguousarray(arrays[0] if batch.time_major else arrays[0].swapaxes(0, 1), dtype)]
        for state in arrays[1:]:
            dense.append(np.ascontiguousarray(state, dtype))
        return dense

    def _placed(self, weights: Sequence[Array]) -> tuple[Layouts, list[tuple[int, int]]]:
        """The layouts of the tensors in these arrays, and for each its array's position and its offset in that.

        The layouts are the views' own on the host, and dense ones on a device.
        """
        found = self._views(weights)
        layouts, offsets = [], []
        for name in filter(found.__contains__, TENSORS):
            position, view = found[name]
            layouts.append((name, _layout(view.shape, view.dtype, view.strides if self._host_stream else ())))
            offsets.append((position, address_of(view) - address_of(weights[position])))
        return tuple(layouts), offsets

    def _staged(
        self, stage: Callable[[Array, MemoryDesc], int], weights: Sequence[Array], layouts: Layouts
    ) -> list[int]:
        found = self._views(weights)
        return [stage(found[name][1], layout) for name, layout in layouts]


class LayerCache(dict[Hashable, Any]):
    """Layers by all that they were made of. When it is full, it starts again."""

    def add(self, key: Hashable, value: Any) -> Any:
        if len(self) >= _KEPT_LAYERS:
            self.clear()
        self[key] = value
        return value


def with_plain_strides(array: Array) -> Array:
    """The array, or a copy if no descriptor has its strides."""
    return array.copy() if any(stride < 0 or stride % array.itemsize for stride in array.strides) else array


@functools.lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> MemoryDesc:
    steps = [stride // dtype.itemsize for stride in strides] or dense_strides(shape, 1)
    return MemoryDesc(shape, DATA_TYPES[dtype], strides=steps)
