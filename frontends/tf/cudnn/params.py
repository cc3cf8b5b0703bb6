"""cuDNN's flat parameters: all the matrices, layer by layer and direction by direction, then all the biases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import InvalidArguments, integer, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.shared.conventions import MODES, Mode
from rnnl.frontends.tf.support.arrays import as_dtype, empty, raw_op, tensor, working_type

_MODES = {name.lower(): mode for name, mode in MODES.items()}
_INPUT_MODES = ("linear_input", "skip_input", "auto_select")
_DIRECTIONS = ("unidirectional", "bidirectional")


class CudnnCanonical(NamedTuple):
    weights: list[Array]
    biases: list[Array]


class _LayerViews(NamedTuple):
    """One layer's part of the flat buffer."""

    input: Array  # (D, G, H, in)
    recurrent: Array  # (D, G, H, P)
    projection: Array  # (D, P, H), or empty
    biases: Array  # (D, 2, G, H)


class ParamLayout(NamedTuple):
    """The sizes of a stack of layers, and where each of its tensors lies in the flat parameters."""

    mode: Mode
    layers: int
    directions: int
    input: int
    hidden: int
    projection: int  # 0 for none
    skips_input: bool

    @property
    def gates(self) -> int:
        return self.mode.gates

    @property
    def state(self) -> int:
        """The width of h."""
        return self.projection or self.hidden

    @property
    def size(self) -> int:
        return self._start(self.layers) + self.layers * self.directions * 2 * self.gates * self.hidden

    def checked_params(self, params: Any, dtype: Any = None) -> Array:
        flat = tensor("params", params, dtype)
        if flat.shape != (self.size,):
            direction = _DIRECTIONS[self.directions - 1]
            sizes = f"{self.layers} {direction} layers of {self.hidden} units on {self.input} inputs"
            raise mismatch("params", f"shape ({self.size},), as cudnn_rnn_params_size gives for {sizes}", flat.shape)
        return np.ascontiguousarray(flat, working_type("params", flat.dtype) if dtype else None)

    def canonical(self, params: Array) -> CudnnCanonical:
        """Views of the matrices and the biases in ``params``, one for each gate."""
        result = CudnnCanonical([], [])
        for layer in range(self.layers):
            for inputs, recurrent, projection, biases in zip(*self._views(params, layer)):
                result.weights.extend([*inputs, *recurrent])
                if self.projection:
                    result.weights.append(projection)
                result.biases.extend([*biases[0], *biases[1]])
        return result

    def holders(self, params: Array) -> list[Array]:
        """The arrays that hold all the weights: ``params``, and an identity for an input product that is skipped."""
        if not self.skips_input:
            return [params]
        return [params, np.broadcast_to(np.eye(self.hidden, dtype=params.dtype), self._square())]

    def gradient_holders(self, gradient: Array) -> list[Array]:
        """Where the primitives are to write the gradients of ``holders``. The identity's is thrown away."""
        return [gradient, empty(self._square(), gradient.dtype)] if self.skips_input else [gradient]

    def tensors(self, layer: int, holders: Sequence[Array]) -> dict[str, tuple[int, Array]]:
        """A layer's tensors for the primitive: the position of each one's holder, and a view of that."""
        views = self._views(holders[0], layer)
        holder, inputs = (0, views.input) if views.input.size else (1, holders[1])
        tensors = {
            "weights_layer": (holder, inputs.transpose(0, 3, 1, 2)[None]),
            "weights_iter": (0, views.recurrent.transpose(0, 3, 1, 2)[None]),
            "bias": (0, views.biases[None, :, 0]),
            "bias_iter": (0, views.biases[None, :, 1]),
        }
        if self.projection:
            tensors["weights_projection"] = 0, views.projection.transpose(0, 2, 1)[None]
        return tensors

    def _square(self) -> tuple[int, ...]:
        return self.directions, self.gates, self.hidden, self.hidden

    def _inputs(self, layer: int) -> int:
        """The columns of a layer's input matrices."""
        if layer:
            return self.directions * self.state
        return 0 if self.skips_input else self.input

    def _start(self, layer: int) -> int:
        """The offset of a layer's matrices. That of one past the last layer is the offset of the biases."""
        columns = (self._inputs(0) + (layer - 1) * self._inputs(1) if layer else 0) + layer * self.state
        return self.directions * self.hidden * (self.gates * columns + layer * self.projection)

    def _views(self, params: Array, layer: int) -> _LayerViews:
        d, g, h, inputs = self.directions, self.gates, self.hidden, self._inputs(layer)
        matrices = params[self._start(layer) : self._start(layer + 1)].reshape(d, -1)
        first, second = g * h * inputs, g * h * (inputs + self.state)
        return _LayerViews(
            matrices[:, :first].reshape(d, g, h, inputs),
            matrices[:, first:second].reshape(d, g, h, self.state),
            matrices[:, second:].reshape(d, self.projection, h),
            params[self._start(self.layers) :].reshape(self.layers, d, 2, g, h)[layer],
        )


def _choice(name: str, value: Any, choices: Sequence[str]) -> str:
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if not isinstance(text, str) or text not in choices:
        raise mismatch(name, "one of " + ", ".join(choices), repr(value))
    return text


def direction_count(direction: str) -> int:
    return 1 + _DIRECTIONS.index(_choice("direction", direction, _DIRECTIONS))


def mode_of(rnn_mode: str) -> Mode:
    if type(rnn_mode) is str and rnn_mode in _MODES:
        return _MODES[rnn_mode]
    return _MODES[_choice("rnn_mode", rnn_mode, list(_MODES))]


def layout_of(
    num_layers: int, num_units: int, input_size: int, rnn_mode: str, input_mode: str, direction: str, num_proj: int
) -> ParamLayout:
    mode = mode_of(rnn_mode)
    input_mode = _choice("input_mode", input_mode, _INPUT_MODES)
    layers = integer("num_layers", num_layers, 1)
    hidden = integer("num_units", num_units, 1)
    channels = integer("input_size", input_size, 1)
    projection = integer("num_proj", num_proj, 0, hidden)
    if projection and mode.cell != "lstm":
        raise mismatch("num_proj", "0, as only the LSTM has a projection", projection)
    if input_mode == "skip_input" and channels != hidden:
        raise mismatch("input_size", f"num_units = {hidden} for skip_input", channels)
    skips = input_mode != "linear_input" and channels == hidden
    projection = 0 if projection == hidden else projection  # as in cuDNN
    return ParamLayout(mode, layers, direction_count(direction), channels, hidden, projection, skips)


@raw_op
def cudnn_rnn_params_size(
    num_layers: int,
    num_units: int,
    input_size: int,
    T: Any = None,
    S: Any = None,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: int = 0,
    name: str | None = None,
    *,
    engine: Engine | str | None = None,
) -> Any:
    """The number of elements in ``params``, as an int, or of type ``S``. It is the same on every engine."""
    checked_engine(engine)
    size = layout_of(num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj).size
    if T is not None:
        working_type("T", as_dtype("T", T))
    if S is None:
        return size
    kind = as_dtype("S", S)
    if kind not in (np.int32, np.int64) or size > np.iinfo(kind).max:
        raise mismatch("S", f"int32 or int64, with room for {size}", kind)
    return kind.type(size)


@raw_op
def cudnn_rnn_params_to_canonical(
    num_layers: int,
    num_units: int,
    input_size: int,
    params: Any,
    num_params_weights: int | None = None,
    num_params_biases: int | None = None,
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: int = 0,
    name: str | None = None,
    *,
    engine: Engine | str | None = None,
) -> CudnnCanonical:
    """Copies of the (out, in) matrices and of the biases, one for each gate, in cuDNN's order."""
    checked_engine(engine)
    layout = layout_of(num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj)
    flat = layout.checked_params(params)
    working_type("params", flat.dtype)
    result = layout.canonical(flat.copy())
    for field, count, arrays in zip(result._fields, (num_params_weights, num_params_biases), result):
        if count is not None and integer(f"num_params_{field}", count) != len(arrays):
            raise mismatch(f"num_params_{field}", len(arrays), count)
    return result


@raw_op
def cudnn_rnn_canonical_to_params(
    num_layers: int,
    num_units: int,
    input_size: int,
    weights: Sequence[Any],
    biases: Sequence[Any],
    rnn_mode: str = "lstm",
    input_mode: str = "linear_input",
    direction: str = "unidirectional",
    dropout: float = 0,
    seed: int = 0,
    seed2: int = 0,
    num_proj: int = 0,
    name: str | None = None,
    *,
    engine: Engine | str | None = None,
) -> Array:
    """The flat ``params`` that hold these matrices and biases."""
    checked_engine(engine)
    layout = layout_of(num_layers, num_units, input_size, rnn_mode, input_mode, direction, num_proj)
    projections = 1 if layout.projection else 0
    for field, arrays, extra in (("weights", weights, projections), ("biases", biases, 0)):
        if not isinstance(arrays, list | tuple):
            raise TypeError(f"{field}: expected a list of arrays, got {type(arrays).__name__}")
        count = (2 * layout.gates + extra) * layout.layers * layout.directions
        if len(arrays) != count:
            raise mismatch(field, f"{count} arrays", len(arrays))
    dtype = tensor("weights[0]", weights[0]).dtype
    working_type("weights", dtype)
    given = [
        (f"{field}[{position}]", tensor(f"{field}[{position}]", array, dtype))
        for field, arrays in (("weights", weights), ("biases", biases))
        for position, array in enumerate(arrays)
    ]
    total = sum(array.size for _, array in given)
    if total != layout.size:
        raise InvalidArguments(f"weights and biases: expected shapes with {layout.size} elements in all, got {total}")
    params = np.empty(layout.size, dtype)
    targets = layout.canonical(params)
    for (label, array), target in zip(given, targets.weights + targets.biases):
        target[...] = tensor(label, array, shape=target.shape)
    return params
