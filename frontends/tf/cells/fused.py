"""A built-in cell over a whole sequence, or two alike in both directions, as one primitive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest, is_nested
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.tf.stepping.loop import StepResult, no_pullback
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import F32, DType, empty, tensor, working_type
from rnnl.frontends.tf.support.layer import ArrayLayer, Batch, CellSpec

# Views of a cell's variables, gate by gate in the primitive's order, under the name of its tensor.
# "kernel" is weights_layer on top of weights_iter.
Blocks = dict[str, list[Array]]

LSTM_ORDER = (0, 2, 1, 3)  # TensorFlow has the candidate second; the exchange is its own inverse


class FusableCell(Protocol):
    """What ``run_fused`` needs of a built-in cell."""

    _cell: CellSpec
    _units: int
    _forget_bias: float
    output_size: Any

    def _variables(self, channels: int, dtype: DType) -> dict[str, Array]: ...
    def _blocks(self, variables: Mapping[str, Array]) -> Blocks: ...
    def _split(self, state: Nest) -> list[Any]: ...
    def _join(self, states: Sequence[Array]) -> Nest: ...


def run_fused(
    cells: Sequence[FusableCell], direction: str, x: Nest, states: Sequence[Nest], batch: Batch, training: bool
) -> StepResult:
    """The result of all the steps. Its outputs, its states and the weights' gradients list an entry for each cell."""
    first = cells[0]
    count = len(cells)
    if is_nested(x) or x.ndim != 3 or not x.shape[2]:
        raise mismatch("inputs", f"one array of 3 axes for a {type(first).__name__}", nest.map_leaves(np.shape, x))
    dtype = working_type("inputs", x.dtype)
    channels = x.shape[2]
    width = first.output_size
    src = [x, *_stacked_states(cells, states, batch.rows, x.dtype)]
    variables = [cell._variables(channels, x.dtype) for cell in cells]
    weights = _gathered(cells, variables, dtype)
    if training:  # the pullback reads these again, when the caller may have changed its own
        src = [array.copy("K") for array in src]
        weights = {name: _private(array, variables[0].values()) for name, array in weights.items()}
    if first._cell.kind == "lstm":
        weights["bias"][:, 1] += np.array([[cell._forget_bias] for cell in cells], F32)
    layer = ArrayLayer(first._cell, direction, _tensors(weights, channels), batch)
    dst = [batch.sequence(count * width, dtype), *(empty(state.shape, dtype) for state in src[1:])]
    workspace = empty((layer.workspace_size(),), np.uint8) if training else None
    layer.forward(src, dst, workspace)

    def by_cell(arrays: Sequence[Array]) -> list[Nest]:
        return [cell._join([array[d].astype(x.dtype, copy=False) for array in arrays]) for d, cell in enumerate(cells)]

    def pullback(d_outputs: Nest, d_states: Nest) -> tuple[Nest, Nest, Nest]:
        assert workspace is not None
        dy = d_outputs[0] if count == 1 else np.concatenate(d_outputs, 2, batch.sequence(count * width, x.dtype))
        sums = {name: empty(array.shape, array.dtype) for name, array in weights.items()}
        diff_dst = [dy, *_stacked_states(cells, d_states, batch.rows, x.dtype)]
        dx, *d_initial = layer.backward(src, workspace, diff_dst, _tensors(sums, channels))
        d_weights = [_scattered(cell, own, sums, d) for d, (cell, own) in enumerate(zip(cells, variables))]
        return dx.astype(x.dtype, copy=False), by_cell(d_initial), d_weights

    y = dst[0].astype(x.dtype, copy=False)
    outputs = [y[..., d * width : (d + 1) * width] for d in range(count)]
    return StepResult(outputs, by_cell(dst[1:]), pullback if training else no_pullback)


def _private(array: Array, others: Iterable[Array]) -> Array:
    """The array, or a copy if it may share memory with one of ``others``."""
    return array.copy("K") if any(np.may_share_memory(array, other) for other in others) else array


def _stacked_states(cells: Sequence[FusableCell], states: Sequence[Nest], rows: int, dtype: DType) -> list[Array]:
    """The cells' states as h and perhaps c, each (D, N, size)."""
    first = cells[0]
    widths = [first.output_size, first._units] if first._cell.kind == "lstm" else [first.output_size]
    parts = [cell._split(state) for cell, state in zip(cells, states)]
    for part in parts:
        if len(part) != len(widths):
            raise mismatch("state", f"{len(widths)} arrays for a {type(first).__name__}", len(part))
    checked = [[tensor("state", part[i], dtype, (rows, width)) for part in parts] for i, width in enumerate(widths)]
    return [np.stack(arrays) if len(arrays) > 1 else arrays[0][None] for arrays in checked]


def _gathered(cells: Sequence[FusableCell], variables: Sequence[Mapping[str, Array]], dtype: DType) -> dict[str, Array]:
    """The cells' matrices as (D, rows, G, H), and vectors as (D, G, H). A matrix that is one block is not copied."""
    result = {}
    directions = [cell._blocks(own) for cell, own in zip(cells, variables)]
    for name, (block, *others) in directions[0].items():
        if block.ndim == 2 and not others and len(directions) == 1:
            result[name] = block.astype(dtype, copy=False)[None, :, None]
            continue
        shape = (len(directions), *block.shape[:-1], 1 + len(others), block.shape[-1])
        result[name] = empty(shape, dtype if block.ndim == 2 else F32)
        for target, blocks, own in zip(result[name], directions, variables):
            if name == "kernel" and cells[0]._cell.kind == "lstm":
                _exchange(own[name], target)
                continue
            for gate, source in enumerate(blocks[name]):
                target[..., gate, :] = source
    return result


def _scattered(
    cell: FusableCell, variables: Mapping[str, Array], sums: Mapping[str, Array], d: int
) -> dict[str, Array]:
    """The gradients of one direction's variables."""
    if cell._cell.kind == "vanilla_rnn":
        return {name: sums[name][d, ..., 0, :].astype(like.dtype, copy=False) for name, like in variables.items()}
    gradients = {name: np.empty(like.shape, like.dtype) for name, like in variables.items()}
    for name, blocks in cell._blocks(gradients).items():
        if name == "kernel" and cell._cell.kind == "lstm":
            _exchange(sums[name][d], gradients[name])
            continue
        for gate, target in enumerate(blocks):
            target[...] = sums[name][d, ..., gate, :]
    return gradients


def _exchange(kernel: Array, into: Array) -> None:
    """Copy an LSTM's kernel from TensorFlow's order of gates into the primitive's, or back."""
    # One pass over the rows is quicker than one for each gate. With "clip", NumPy does not buffer the result.
    shape = len(kernel), len(LSTM_ORDER), -1
    np.take(kernel.astype(into.dtype, copy=False).reshape(shape), LSTM_ORDER, 1, into.reshape(shape), "clip")


def _tensors(gathered: Mapping[str, Array], channels: int) -> dict[str, Array]:
    tensors = {name: array[None] for name, array in gathered.items()}
    kernel = tensors.pop("kernel")
    if "weights_projection" in tensors:
        tensors["weights_projection"] = tensors["weights_projection"][..., 0, :]
    return tensors | {"weights_layer": kernel[:, :, :channels], "weights_iter": kernel[:, :, channels:]}
