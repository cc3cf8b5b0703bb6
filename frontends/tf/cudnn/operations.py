"""CudnnRNNV3 and CudnnRNNBackpropV3: a primitive for each layer, with dropout in between."""

from __future__ import annotations

import hashlib
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, finite, integer, mismatch
from rnnl.engines.memory.buffers import CACHE_LINE, Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.tf.cudnn.params import direction_count, layout_of, mode_of
from rnnl.frontends.tf.support.arrays import checked_flags, checked_lengths, empty, raw_op, swap_unless, tensor
from rnnl.frontends.tf.support.layer import ArrayLayer, Batch, CellSpec

# reserve_space holds this, then each layer's workspace, then the output of each layer but the last.
_HEADER = struct.Struct("16sQQ")  # a digest of the call, and the seed and the offset of its masks

_offsets: dict[int, Iterator[int]] = {}  # by seed: counts the calls that have drawn masks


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


class _CudnnCall:
    """The checked arguments that both operations take."""

    def __init__(
        self,
        tensors: Sequence[Any],
        modes: tuple[str, str, str],
        dropout: float,
        seeds: tuple[int, int],
        num_proj: int,
        time_major: bool,
        engine: Engine | str | None,
    ) -> None:
        given_x, given_h, given_c, params, lengths, resets = tensors
        rnn_mode, _, direction = modes
        self.time_major = bool(time_major)
        directions = direction_count(direction)
        x = self._three_axes("input", tensor("input", given_x))
        self.dtype = x.dtype
        h = self._three_axes("input_h", tensor("input_h", given_h, x.dtype))
        lstm = mode_of(rnn_mode).cell == "lstm"
        c = self._three_axes("input_c", tensor("input_c", given_c, x.dtype)) if lstm else h
        steps, rows, channels = x.shape
        if not steps:
            raise mismatch("input", "at least one step", "T = 0")
        if not len(h) or len(h) % directions:
            raise mismatch("input_h", f"{directions} states for each of one or more layers", len(h))
        self.layout = layout = layout_of(len(h) // directions, c.shape[2], channels, *modes, num_proj)
        self.widths = [layout.state, layout.hidden] if lstm else [layout.state]
        self.batch = Batch(
            steps,
            rows,
            checked_lengths("sequence_lengths", lengths, steps, rows, InvalidArguments),
            self.time_major,
            checked_engine(engine),
            resets=checked_flags("resets", resets, steps, rows, self.time_major),
        )
        self.x = x
        self.states = self.checked_states("input_{}", given_h, given_c)
        self.params = layout.checked_params(params, x.dtype)
        self.rate = finite("dropout", dropout)
        if not 0 <= self.rate <= 1:
            raise mismatch("dropout", "a probability from 0 to 1", dropout)
        self.drops = self.rate > 0 and layout.layers > 1
        high, low = (integer(name, seed, -(2**63)) for name, seed in zip(("seed", "seed2"), seeds))
        self.seed = (high << 32 | low) % 2**64
        order = "bidirectional_concat" if directions == 2 else "left2right"
        cell = CellSpec(layout.mode.cell, layout.mode.options)
        self.layers = [
            ArrayLayer(cell, order, layout.weights(self.params, layer), self.batch) for layer in range(layout.layers)
        ]

    def _three_axes(self, name: str, array: Array) -> Array:
        if array.ndim != 3:
            raise mismatch(name, "3 axes", f"shape {array.shape}")
        return swap_unless(self.time_major, array)

    def _checked(self, name: str, value: Any, outer: int, width: int) -> Array:
        shape = (outer, self.batch.rows, width) if self.time_major else (self.batch.rows, outer, width)
        return swap_unless(self.time_major, tensor(name, value, self.dtype, shape))

    def checked_states(self, pattern: str, h: Any, c: Any) -> list[Array]:
        count = self.layout.layers * self.layout.directions
        states = zip("hc", (h, c), self.widths)
        return [self._checked(pattern.format(letter), state, count, width) for letter, state, width in states]

    def checked_output(self, name: str, value: Any) -> Array:
        return self._checked(name, value, self.batch.steps, self.layout.directions * self.layout.state)

    def of_layer(self, layer: int, sequence: Array, states: Sequence[Array]) -> list[Array]:
        """The sequence, and one layer's part of each state."""
        directions = self.layout.directions
        return [sequence, *(state[layer * directions : (layer + 1) * directions] for state in states)]

    def new_output(self, buffer: Array | None = None) -> Array:
        return self.batch.sequence(self.layout.directions * self.layout.state, self.params.dtype, buffer)

    def results(self, sequence: Array, states: Sequence[Array]) -> list[Array]:
        """The output, h and c in the caller's order and type, with a placeholder for a c that the cell lacks."""
        arrays = [
            np.ascontiguousarray(swap_unless(self.time_major, array), self.dtype) for array in (sequence, *states)
        ]
        if len(states) == 1:
            arrays.append(np.zeros((), self.dtype))
        return arrays

    def digest(self) -> bytes:
        call = (
            self.layout,
            self.x.shape,
            self.dtype.name,
            self.time_major,
            self.rate,
            self.seed,
            self.batch.resets is None,
        )
        return hashlib.blake2b(repr(call).encode(), digest_size=16).digest()

    def reserve_parts(self) -> tuple[list[slice], int]:
        """Where the workspaces and the inner outputs lie, and the size of it all."""
        output = self.batch.steps * self.batch.rows * self.layout.directions * self.layout.state
        sizes = [layer.workspace_size() for layer in self.layers]
        parts = []
        end = CACHE_LINE  # past the header
        for size in sizes + [output * self.params.itemsize] * (len(sizes) - 1):
            parts.append(slice(end, end + size))
            end += size + -size % CACHE_LINE
        return parts, end

    def drop(self, src: Array, dst: Array, layer: int, seed: int, offset: int) -> Array:
        """``dst``, filled with ``src`` under the dropout that follows this layer."""
        return self.batch.drop(src, dst, self.rate, seed, (offset * len(self.layers) + layer) % 2**64)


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
    modes = rnn_mode, input_mode, direction
    call = _CudnnCall(tensors, modes, dropout, (seed, seed2), num_proj, time_major, engine)
    offset = None if offset is None else integer("offset", offset, 0, 2**64 - 1)
    count = len(call.layers)
    drops = bool(is_training) and call.drops
    parts, size = call.reserve_parts() if is_training else ([], 0)
    reserve = empty((size,), np.uint8)
    masks = _seed_and_offset(call.seed, bool(seed or seed2), offset) if drops else (0, 0)
    if is_training:
        _HEADER.pack_into(reserve.data, 0, call.digest(), *masks)

    x = call.x
    finals = [empty(state.shape, call.params.dtype) for state in call.states]
    for number, layer in enumerate(call.layers):
        inner = number + 1 < count
        y = call.new_output(reserve[parts[count + number]] if is_training and inner else None)
        workspace = reserve[parts[number]] if is_training else None
        layer.forward(call.of_layer(number, x, call.states), call.of_layer(number, y, finals), workspace)
        x = call.drop(y, call.new_output(), number, *masks) if drops and inner else y
    return CudnnOutputs._make([*call.results(x, finals), reserve, np.zeros(0, np.int8)])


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
    modes = rnn_mode, input_mode, direction
    call = _CudnnCall(tensors, modes, dropout, (seed, seed2), num_proj, time_major, engine)
    call.checked_output("output", output)
    call.checked_states("output_{}", output_h, output_c)
    dy = call.checked_output("output_backprop", output_backprop)
    diff_finals = call.checked_states("output_{}_backprop", output_h_backprop, output_c_backprop)
    parts, size = call.reserve_parts()
    reserve, masks = _checked_reserve(reserve_space, size, call.digest())

    count = len(call.layers)
    gradient = empty(call.params.shape, call.params.dtype)
    diff_states = []
    for number in reversed(range(count)):
        below = call.new_output(reserve[parts[count + number - 1]]) if number else call.x
        drops = call.drops and number > 0
        x = call.drop(below, call.new_output(), number - 1, *masks) if drops else below
        dx, *diffs = call.layers[number].backward(
            call.of_layer(number, x, call.states),
            reserve[parts[number]],
            call.of_layer(number, dy, diff_finals),
            call.layout.gradient_targets(gradient, number),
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
