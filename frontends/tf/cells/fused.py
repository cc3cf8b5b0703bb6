"""A built-in cell over a whole sequence, or two alike in both directions, as one primitive."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rnnl.base.errors import mismatch
from rnnl.base.nests import Nest, is_nested
from rnnl.engines.memory.buffers import Array, allocate
from rnnl.frontends.tf.stepping.loop import StepResult, no_pullback
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import F32, DType, absent_like, empty, is_absent, tensor, working_type
from rnnl.frontends.tf.support.layer import ArrayLayer, Batch, CellSpec, LayerCache, with_plain_strides

# Views of a cell's variables, gate by gate in the primitive's order, under the name of its tensor.
# "kernel" is weights_layer on top of weights_iter.
Blocks = dict[str, list[Array]]

LSTM_ORDER = (0, 2, 1, 3)  # TensorFlow has the candidate second; the exchange is its own inverse
_LSTM_INDICES = np.array(LSTM_ORDER)
_EXCHANGED = ("kernel", "bias")

_layers = LayerCache()


class FusableCell(Protocol):
    """What ``run_fused`` needs of a built-in cell."""

    _cell: CellSpec
    _units: int
    _forget_bias: float
    output_size: Any

    def _variables(self, channels: int, dtype: DType) -> dict[str, Array]: ...
    def _blocks(self, variables: Mapping[str, Array]) -> Blocks: ...
    def _copied_blocks(self, variables: Mapping[str, Array]) -> Blocks: ...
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
    own_type = x.dtype
    dtype = working_type("inputs", own_type)
    channels = x.shape[2]
    width = first.output_size
    src = [x, *_stacked_states(cells, states, batch.rows, own_type)]
    variables = [cell._variables(channels, own_type) for cell in cells]
    gathered = _gathered(cells, variables, dtype)
    if training:  # the pullback reads these again, when the caller may have changed its own
        src = [array.copy("K") for array in src]
        gathered = {name: _private(array, variables[0].values()) for name, array in gathered.items()}
    weights = [*gathered.values()]
    layer = _layer_of(first._cell, direction, gathered, channels, batch)
    dst = [batch.sequence(count * width, dtype)]
    for state in src[1:]:
        dst.append(empty(state.shape, dtype))
    workspace = allocate("a workspace", layer.workspace_size(batch), transient=True) if training else None
    layer.forward(batch, weights, src, dst, workspace)

    y, *finals = dst if own_type is dtype else [array.astype(own_type, copy=False) for array in dst]
    outputs = [y] if count == 1 else [y[..., :width], y[..., width:]]
    if workspace is None:
        return StepResult(outputs, _by_cell(cells, finals), no_pullback)

    def pullback(d_outputs: Nest, d_states: Nest) -> tuple[Nest, Nest, Nest]:
        dy = d_outputs[0]
        if count == 2:
            dy = batch.sequence(count * width, own_type)
            dy = absent_like(dy) if all(map(is_absent, d_outputs)) else np.concatenate(d_outputs, 2, dy)
        sums = {name: empty(array.shape, array.dtype) for name, array in gathered.items()}
        diff_dst = [dy, *_stacked_states(cells, d_states, batch.rows, own_type)]
        diff_src = layer.backward(batch, weights, src, workspace, diff_dst, [*sums.values()])
        dx, *d_initial = (array.astype(own_type, copy=False) for array in diff_src)
        d_weights = [_scattered(cell, own, sums, d) for d, (cell, own) in enumerate(zip(cells, variables))]
        return dx, _by_cell(cells, d_initial), d_weights

    return StepResult(outputs, _by_cell(cells, finals), pullback)


def _layer_of(cell: CellSpec, direction: str, gathered: Mapping[str, Array], channels: int, batch: Batch) -> ArrayLayer:
    facts: list[Any] = [cell, direction, channels, batch.key()]
    for name, array in gathered.items():
        facts += name, array.shape, array.strides, array.dtype
    key = tuple(facts)
    layer: ArrayLayer | None = _layers.get(key)
    if not layer:
        views = functools.partial(_tensors, tuple(gathered), channels)
        _layers.add(key, layer := ArrayLayer(cell, direction, views, [*gathered.values()], batch))
    return layer


def _by_cell(cells: Sequence[FusableCell], stacked: Sequence[Array]) -> list[Nest]:
    """The inverse of ``_stacked_states``."""
    states = []
    for d, cell in enumerate(cells):
        states.append(cell._join([array[d] for array in stacked]))
    return states


def _private(array: Array, others: Iterable[Array]) -> Array:
    """The array, or a copy if it may share memory with one of ``others``."""
    return array.copy("K") if any(np.may_share_memory(array, other) for other in others) else array


def _stacked_states(cells: Sequence[FusableCell], states: Sequence[Nest], rows: int, dtype: DType) -> list[Array]:
    """The cells' states as h and perhaps c, each (D, N, size)."""
    first = cells[0]
    widths = [first.output_size, first._units] if first._cell.kind == "lstm" else [first.output_size]
    stacked: list[Array] = []
    for d, cell in enumerate(cells):
        parts = cell._split(states[d])
        if len(parts) != len(widths):
            raise mismatch("state", f"{len(widths)} arrays for a {type(first).__name__}", len(parts))
        for i, width in enumerate(widths):
            array = tensor("state", parts[i], dtype, (rows, width))[None]
            if d:
                both = np.concatenate([stacked[i], array])
                stacked[i] = absent_like(both) if is_absent(stacked[i]) and is_absent(array) else both
            else:
                stacked.append(array)
    return stacked


def _gathered(cells: Sequence[FusableCell], variables: Sequence[Mapping[str, Array]], dtype: DType) -> dict[str, Array]:
    """The cells' matrices as (D, rows, G, H), and vectors as (D, G, H). A matrix that is one block is not copied."""
    first = cells[0]
    count = len(cells)
    result = {}
    if first._cell.kind == "lstm":
        result["kernel"] = kernels = empty((count, len(variables[0]["kernel"]), 4, first._units), dtype)
        result["bias"] = biases = np.empty((count, 4, first._units), F32)
        for d, cell in enumerate(cells):
            _exchange(variables[d]["kernel"], kernels[d])
            _exchange(variables[d]["bias"], biases[d])
            if cell._forget_bias:
                forget = biases[d, 1]
                forget += np.float32(cell._forget_bias)
    for name, (block, *others) in first._copied_blocks(variables[0]).items():
        if block.ndim == 2 and not others and count == 1:
            result[name] = with_plain_strides(block.astype(dtype, copy=False))[None, :, None]
            continue
        shape = (count, *block.shape[:-1], 1 + len(others), block.shape[-1])
        result[name] = target = empty(shape, dtype if block.ndim == 2 else F32)
        for d, cell in enumerate(cells):
            for gate, source in enumerate(cell._copied_blocks(variables[d])[name] if d else (block, *others)):
                target[d, ..., gate, :] = source
    return result


def _scattered(
    cell: FusableCell, variables: Mapping[str, Array], sums: Mapping[str, Array], d: int
) -> dict[str, Array]:
    """The gradients of one direction's variables."""
    if cell._cell.kind == "vanilla_rnn":
        return {name: sums[name][d, ..., 0, :].astype(like.dtype, copy=False) for name, like in variables.items()}
    gradients = {name: np.empty(like.shape, like.dtype) for name, like in variables.items()}
    for name in _EXCHANGED if cell._cell.kind == "lstm" else ():
        _exchange(sums[name][d], gradients[name].reshape(sums[name][d].shape))
    for name, blocks in cell._copied_blocks(gradients).items():
        for gate, target in enumerate(blocks):
            target[...] = sums[name][d, ..., gate, :]
    return gradients


def _exchange(source: Array, into: Array) -> None:
    """Copy an LSTM's kernel or bias from TensorFlow's order of gates into the primitive's, or back.

    The last two axes of ``into`` are (G, H).
    """
    # One pass over the rows is quicker than one for each gate. With "clip", NumPy does not buffer the result.
    source = source if source.dtype is into.dtype else source.astype(into.dtype)
    source.reshape(into.shape).take(_LSTM_INDICES, -2, into, "clip")


def _tensors(names: Sequence[str], channels: int, gathered: Sequence[Array]) -> dict[str, tuple[int, Array]]:
    """The ``Views`` of the arrays of ``_gathered``."""
    tensors = {}
    for position, (name, array) in enumerate(zip(names, gathered)):
        if name == "kernel":
            tensors["weights_layer"] = position, array[None, :, :channels]
            tensors["weights_iter"] = position, array[None, :, channels:]
        else:
            tensors[name] = position, array[None, ..., 0, :] if name == "weights_projection" else array[None]
    return tensors
