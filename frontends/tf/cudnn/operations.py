"""CudnnRNNV3 and CudnnRNNBackpropV3: a primitive for each layer, with dropout in between."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, finite, integer, mismatch
from rnnl.engines.memory.buffers import CACHE_LINE, Array, allocate
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.tf.cudnn.params import ParamLayout, direction_count, layout_of, mode_of
from rnnl.frontends.tf.support.arrays import DType, checked_flags, checked_lengths, empty, raw_op, swap_unless, tensor
from rnnl.frontends.tf.support.layer import ArrayLayer, Batch, CellSpec, LayerCache

# reserve_space holds this, then each layer's workspace, then the output of each layer but the last.
_HEADER = struct.Struct("16sQQ")  # a digest of the call, and the seed and the offset of its masks

_offsets: dict[int, Iterator[int]] = {}  # by seed: counts the calls that have drawn masks
_forms = LayerCache()
_PLAIN = frozenset((str, bytes, bool, int, float))


class CudnnOutputs(NamedTuple):
    output: Array
    output_h: Array
    output_c: Array
    reserve_space: Array
    host_reserved: Array


class CudnnGradients(NamedTuple):
    input_backprop: Array
    input_h_backprop: Array
    input_c_backprop: Array
    params_backprop: Array


class _Form:
    """All that follows from a call's attributes and widths, checked. It serves every T and N."""

    def __init__(self, x: Array, h: Array, c: Array, params: Array, attributes: Sequence[Any], batch: Batch) -> None:
        rnn_mode, input_mode, direction, dropout, seed, seed2, num_proj = attributes
        directions = direction_count(direction)
        count = h.shape[0 if batch.time_major else 1]
        if not count or count % directions:
            raise mismatch("input_h", f"{directions} states for each of one or more layers", count)
        layout = layout_of(count // directions, c.shape[2], x.shape[2], rnn_mode, input_mode, direction, num_proj)
        self.layout: ParamLayout = layout
        self.state_count = count
        self.widths = [layout.state, layout.hidden] if layout.mode.cell == "lstm" else [layout.state]
        outer = (count, batch.rows) if batch.time_major else (batch.rows, count)
        tensor("input_h", h, shape=(*outer, layout.state))  # a wrong width would otherwise be blamed on params
        self.output_width = directions * layout.state
        self.rate = finite("dropout", dropout)
        if not 0 <= self.rate <= 1:
            raise mismatch("dropout", "a probability from 0 to 1", dropout)
        self.drops = self.rate > 0 and layout.layers > 1
        self.seed = (integer("seed", seed, -(2**63)) << 32 | integer("seed2", seed2, -(2**63))) % 2**64
        holders = layout.holders(layout.checked_params(params, x.dtype))
        self.dtype = holders[0].dtype  # in which the primitives work
        order = "bidirectional_concat" if directions == 2 else "left2right"
        cell = CellSpec(layout.mode.cell, layout.mode.options)
        views = [functools.partial(layout.tensors, layer) for layer in range(layout.layers)]
        self.layers = [ArrayLayer(cell, order, own, holders, batch) for own in views]


class _CudnnCall:
    """The checked arguments that both operations take."""

    def __init__(
        self, tensors: Sequence[Any], attributes: tuple[Any, ...], time_major: bool, engine: Engine | str | None
    ) -> None:
        """``attributes`` are those of ``_Form``."""
        given_x, given_h, given_c, params, lengths, resets = tensors
        self.time_major = time_major = bool(time_major)
        x = _three_axes("input", given_x, None)
        self.dtype = dtype = x.dtype
        h = _three_axes("input_h", given_h, dtype)
        c = _three_axes("input_c", given_c, dtype) if mode_of(attributes[0]).cell == "lstm" else h
        self.x = x = x if time_major else x.swapaxes(0, 1)
        steps, rows, channels = x.shape
        if not steps:
            raise mismatch("input", "at least one step", "T = 0")
        lengths = checked_lengths("sequence_lengths", lengths, steps, rows, InvalidArguments)
        resets = None if resets is None else checked_flags("resets", resets, steps, rows, time_major)
        self.batch = batch = Batch(steps, rows, lengths, time_major, checked_engine(engine), 0, resets)
        params = tensor("params", params, dtype)

        # Only attributes that cannot change make a key, and with their types, as 1.0 is no seed.
        types = tuple(map(type, attributes))
        count = h.shape[0 if time_major else 1]
        key = attributes, types, dtype, channels, count, c.shape[2], params.shape, batch.key()
        is_plain = _PLAIN.issuperset(types)
        form: _Form | None = _forms.get(key) if is_plain else None
        if not form:
            form = _Form(x, h, c, params, attributes, batch)
            if is_plain:
                _forms.add(key, form)
        self.form = form
        self.states = self.checked_states(("input_h", "input_c"), h, c)
        self.weights = form.layout.holders(np.ascontiguousarray(params, form.dtype))

    def checked_states(self, names: tuple[str, str], *given: Any) -> list[Array]:
        count, rows = self.form.state_count, self.batch.rows
        states = []
        for name, state, width in zip(names, given, self.form.widths):
            if self.time_major:
                states.append(tensor(name, state, self.dtype, (count, rows, width)))
            else:
                states.append(tensor(name, state, self.dtype, (rows, count, width)).swapaxes(0, 1))
        return states

    def checked_output(self, name: str, value: Any) -> Array:
        extent = self.batch[:2] if self.time_major else self.batch[1::-1]
        return swap_unless(self.time_major, tensor(name, value, self.dtype, (*extent, self.form.output_width)))

    def of_layer(self, layer: int, sequence: Array, states: Sequence[Array]) -> list[Array]:
        """The sequence, and one layer's part of each state."""
        if len(self.form.layers) == 1:
            return [sequence, *states]
        directions = self.form.layout.directions
        return [sequence, *[state[layer * directions : (layer + 1) * directions] for state in states]]

    def new_output(self, buffer: Array | None = None) -> Array:
        return self.batch.sequence(self.form.output_width, self.form.dtype, buffer)

    def results(self, sequence: Array, states: Sequence[Array]) -> list[Array]:
        """The output, h and c in the caller's order and type, with a placeholder for a c that the cell lacks."""
        arrays = [sequence, *states]
        if not self.time_major or self.dtype is not self.form.dtype:
            arrays = [np.ascontiguousarray(swap_unless(self.time_major, array), self.dtype) for array in arrays]
        if len(states) == 1:
            arrays.append(np.zeros((), self.dtype))
        return arrays

    def digest(self) -> bytes:
        call = (
            self.form.layout,
            self.x.shape,
            self.dtype.name,
            self.time_major,
            self.form.rate,
            self.form.seed,
            self.batch.resets is None,
        )
        return hashlib.blake2b(repr(call).encode(), digest_size=16).digest()

    def reserve_parts(self) -> tuple[list[slice], int]:
        """Where the workspaces and the inner outputs lie, and the size of it all."""
        output = self.batch.steps * self.batch.rows * self.form.output_width
        sizes = [layer.workspace_size(self.batch) for layer in self.form.layers]
        parts = []
        end = CACHE_LINE  # past the header
        for size in sizes + [output * self.form.dtype.itemsize] * (len(sizes) - 1):
            parts.append(slice(end, end + size))
            end += size + -size % CACHE_LINE
        return parts, end

    def drop(self, src: Array, dst: Array, layer: int, seed: int, offset: int) -> Array:
        """``dst``, filled with ``src`` under the dropout that follows this layer."""
        return self.batch.drop(src, dst, self.form.rate, seed, (offset * len(self.form.layers) + layer) % 2**64)


def _three_axes(name: str, value: Any, dtype: DType | None) -> Array:
    array = tensor(name, value, dtype)
    if array.ndim != 3:
        raise mismatch(name, "3 axes", f"shape {array.shape}")
    return array


@raw_op
def cudnn_rnn_v3(
    input: Any,
    input_h: Any,
    input_c: Any,
    params: Any,
    sequence_lengths: Any,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: int = 0,
    is_training: bool = True,
    time_major: bool = True,
    name: str | None = None,
    *,
    resets: Any = None,
    offset: int | None = None,
    engine: Engine | str | None = None,
) -> CudnnOutputs:
    """``tf.raw_ops.CudnnRNNV3``.

    The dropout masks follow from the seeds and ``offset``, which by default counts the calls that have drawn masks
    with those seeds. Two zero seeds take new entropy.
    """
    tensors = input, input_h, input_c, params, sequence_lengths, resets
    call = _CudnnCall(tensors, (rnn_mode, input_mode, direction, dropout, seed, seed2, num_proj), time_major, engine)
    form = call.form
    offset = None if offset is None else integer("offset", offset, 0, 2**64 - 1)
    count = len(form.layers)
    drops = bool(is_training) and form.drops
    parts, size = call.reserve_parts() if is_training else ([], 0)
    reserve = allocate("reserve_space", size, transient=True) if size else np.empty(0, np.uint8)
    masks = _seed_and_offset(form.seed, bool(seed or seed2), offset) if drops else (0, 0)
    if is_training:
        _HEADER.pack_into(reserve.data, 0, call.digest(), *masks)

    x = call.x
    finals = [empty(state.shape, form.dtype) for state in call.states]
    for number, layer in enumerate(form.layers):
        inner = number + 1 < count
        y = call.new_output(reserve[parts[count + number]] if is_training and inner else None)
        workspace = reserve[parts[number]] if is_training else None
        src, dst = call.of_layer(number, x, call.states), call.of_layer(number, y, finals)
        layer.forward(call.batch, call.weights, src, dst, workspace)
        x = call.drop(y, call.new_output(), number, *masks) if drops and inner else y
    return CudnnOutputs._make([*call.results(x, finals), reserve, np.empty(0, np.int8)])


@raw_op
def cudnn_rnn_backprop_v3(
    input: Any,
    input_h: Any,
    input_c: Any,
    params: Any,
    sequence_lengths: Any,
    output: Any,
    output_h: Any,
    output_c: Any,
    output_backprop: Any,
    output_h_backprop: Any,
    output_c_backprop: Any,
    reserve_space: Any,
    host_reserved: Any,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: int = 0,
    time_major: bool = True,
    name: str | None = None,
    *,
    resets: Any = None,
    engine: Engine | str | None = None,
) -> CudnnGradients:
    """``tf.raw_ops.CudnnRNNBackpropV3``. The attributes, resets and engine must be those of the forward call."""
    tensors = input, input_h, input_c, params, sequence_lengths, resets
    call = _CudnnCall(tensors, (rnn_mode, input_mode, direction, dropout, seed, seed2, num_proj), time_major, engine)
    form = call.form
    call.checked_output("output", output)
    call.checked_states(("output_h", "output_c"), output_h, output_c)
    dy = call.checked_output("output_backprop", output_backprop)
    diff_finals = call.checked_states(("output_h_backprop", "output_c_backprop"), output_h_backprop, output_c_backprop)
    parts, size = call.reserve_parts()
    reserve, masks = _checked_reserve(reserve_space, size, call.digest())

    count = len(form.layers)
    gradient = empty(call.weights[0].shape, form.dtype)
    diff_weights = form.layout.gradient_holders(gradient)
    diff_states = []
    for number in reversed(range(count)):
        below = call.new_output(reserve[parts[count + number - 1]]) if number else call.x
        drops = form.drops and number > 0
        x = call.drop(below, call.new_output(), number - 1, *masks) if drops else below
        dx, *diffs = form.layers[number].backward(
            call.batch,
            call.weights,
            call.of_layer(number, x, call.states),
            reserve[parts[number]],
            call.of_layer(number, dy, diff_finals),
            diff_weights,
        )
        diff_states.append(diffs)
        dy = call.drop(dx, dx, number - 1, *masks) if drops else dx
    states = [np.concatenate(layers[::-1]) if count > 1 else layers[0] for layers in zip(*diff_states)]
    return CudnnGradients._make([*call.results(dy, states), gradient.astype(call.dtype, copy=False)])


def _seed_and_offset(seed: int, is_seeded: bool, offset: int | None) -> tuple[int, int]:
    """The two numbers that decide a call's dropout masks."""
    if not is_seeded:
        return int.from_bytes(os.urandom(8)), 0
    if offset is None:
        offset = next(_offsets.setdefault(seed, itertools.count()))
    return seed, offset


def _checked_reserve(reserve_space: Any, size: int, digest: bytes) -> tuple[Array, list[int]]:
    """The bytes of ``reserve_space``, and the seed and the offset of the masks."""
    reserve = tensor("reserve_space", reserve_space)
    if not reserve.size:
        raise mismatch("reserve_space", "that of a call with is_training=True", "an empty one")
    if reserve.dtype == np.uint8 and reserve.shape == (size,):
        reserve = np.ascontiguousarray(reserve)
        found, *masks = _HEADER.unpack_from(reserve.data)
        if found == digest:
            return reserve, masks
    raise mismatch("reserve_space", "that of cudnn_rnn_v3 with the same shapes, attributes and engine", "another")
