"""Layer: one recurrent layer of a Model, as plain arrays that belong to no engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rnnl.descriptors.enums import DataType
from rnnl.descriptors.tensors import MATRICES
from rnnl.engines.memory.buffers import Array, dtype_of

STATES = ("src_iter", "src_iter_c")


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One recurrent layer. Its arrays have oneDNN's names, logical dims and gate order, without the axis L."""

    cell: str
    direction: str
    options: tuple[dict[str, Any], ...]  # the descriptor's keywords, for each direction
    weights: Mapping[str, Array]
    scales: Mapping[str, Array] = field(default_factory=dict)  # of the s8 matrices; they multiply real values
    initial: Mapping[str, Array] = field(default_factory=dict)  # the states that stand in for zeros: (D, 1 or N, ·)

    @property
    def directions(self) -> int:
        return len(self.options)

    @property
    def input_size(self) -> int:
        return int(self.weights["weights_layer"].shape[1])

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The channels of h, then of an LSTM's c."""
        _, state, _, hidden = self.weights["weights_iter"].shape
        return (state, hidden) if self.cell == "lstm" else (state,)

    @property
    def output_size(self) -> int:
        return self.state_sizes[0] * (2 if self.direction == "bidirectional_concat" else 1)

    @property
    def matrices(self) -> tuple[str, ...]:
        return tuple(name for name in MATRICES if name in self.weights)

    @property
    def precision(self) -> dict[str, str]:
        """The precision of each matrix, "int8" or "f32", as the quantizer reports it."""
        return {name: "int8" if name in self.scales else "f32" for name in self.matrices}

    def multiplications(self, names: Sequence[str]) -> int:
        """How many multiplications one step of one row does with these matrices."""
        return sum(self.weights[name].size for name in names)

    def one_direction(self, index: int) -> Layer:
        def part(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {name: array[index : index + 1] for name, array in arrays.items()}

        direction = ("left2right", "right2left")[index]
        return Layer(self.cell, direction, (self.options[index],), part(self.weights), part(self.scales))

    def cast(self, data_type: DataType) -> Layer:
        """A copy of the layer with its matrices in a float type."""
        real = {name: self.weights[name] / scales[:, None] for name, scales in self.scales.items()}
        matrices = {name: real.get(name, self.weights[name]).astype(dtype_of(data_type)) for name in self.matrices}
        return replace(self, weights={**self.weights, **matrices}, scales={})

    def quantized(self, names: Sequence[str]) -> Layer:
        """A copy of the layer with these f32 matrices in s8. The largest weight of each output channel becomes 127."""
        weights = dict(self.weights)
        scales = {}
        for name in names:
            peaks = np.abs(weights[name]).max(axis=1)
            scales[name] = 127 / np.where(peaks > 1e-20, peaks, np.float32(1))
            weights[name] = np.rint(weights[name] * scales[name][:, None]).astype(np.int8)
        return replace(self, weights=weights, scales=scales)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        Layer.__init__(self, **state)  # which gives their defaults to fields that are newer than the pickle

    def __repr__(self) -> str:
        words = [f"{self.cell} {self.input_size} -> {self.output_size}", self.direction]
        if "weights_peephole" in self.weights:
            words.append("peepholes")
        if "weights_projection" in self.weights:
            words.append(f"projected from {self.state_sizes[-1]}")
        words += dict.fromkeys(f"{name}={value}" for options in self.options for name, value in options.items())
        if self.initial:
            words.append("stored initial state")
        if self.scales:
            words.append("int8" if "weights_layer" in self.scales else "int8 but for the input product")
        return ", ".join(words)


def owned(array: Any) -> Array:
    """An f32 copy, which later changes to the source do not reach."""
    return np.array(array, np.float32, order="C")


def gates_of(matrices: Array, take: Sequence[int]) -> Array:
    """(D, G·H, in) as (D, in, G, H), where gate g is the source's block ``take[g]``."""
    directions, _, channels = matrices.shape
    return np.ascontiguousarray(matrices.reshape(directions, len(take), -1, channels)[:, take].transpose(0, 3, 1, 2))


def merged_bias(cell: str, input_side: Array, recurrent_side: Array, take: Sequence[int]) -> Array:
    """The bias (D, rows, H) from two of (D, G·H)."""
    first, second = (owned(bias).reshape(len(bias), len(take), -1)[:, take] for bias in (input_side, recurrent_side))
    if cell != "lbr_gru":
        return owned(first + second)
    # The reset gate scales the candidate's recurrent bias, so that one stays apart.
    return owned(np.concatenate([first[:, :2] + second[:, :2], first[:, 2:], second[:, 2:]], axis=1))
