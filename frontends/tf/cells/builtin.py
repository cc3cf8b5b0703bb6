"""TensorFlow's own cells: their variables, and where each gate of a primitive lies in them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rnnl.base.errors import finite, integer, mismatch
from rnnl.base.nests import Nest
from rnnl.cells.builtin import checked_options
from rnnl.cells.kinds import CellKind
from rnnl.cells.recording.stand_ins import StandIn
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.shared.arguments import checked_engine
from rnnl.frontends.tf.cells.activations import activation_options
from rnnl.frontends.tf.cells.base import SteppedCell, check_layer_keywords, split_state
from rnnl.frontends.tf.cells.fused import LSTM_ORDER, Blocks, run_fused
from rnnl.frontends.tf.cells.traced_builtin import traced_step
from rnnl.frontends.tf.stepping.loop import StepResult, no_pullback
from rnnl.frontends.tf.support import nest
from rnnl.frontends.tf.support.arrays import DType, is_float, tensor
from rnnl.frontends.tf.support.layer import Batch, CellSpec
from rnnl.frontends.tf.support.stored import Field

Initializer = Callable[..., Any] | None
GivenWeights = Mapping[str, Any] | None


class LSTMStateTuple(NamedTuple):
    c: Any
    h: Any

    @property
    def dtype(self) -> Any:
        if self.c.dtype != self.h.dtype:
            raise TypeError(f"c is {self.c.dtype}, but h is {self.h.dtype}")
        return self.c.dtype


class BuiltinCell(SteppedCell):
    """The base of the cells that run as one primitive.

    ``weights`` maps the names of TensorFlow's variables to arrays, and is read at every call. If it is None, the first
    call fills it as TensorFlow would.
    """

    _forget_bias = 0.0
    _stored: ClassVar = {
        "_cell": Field("kind and options", tuple, CellSpec._make),
        "_units": Field("num_units"),
        "_initializers": Field("initializers"),
        "_projection": Field("num_proj"),
        "_peepholes": Field("peepholes"),
        "_forget_bias": Field("forget_bias"),
        "_state_is_tuple": Field("state_is_tuple"),
    }

    def __init__(self, cell: CellSpec, num_units: int, weights: GivenWeights, *initializers: Initializer) -> None:
        if weights is not None and not isinstance(weights, Mapping):
            raise TypeError(f"weights: expected a mapping from names to arrays, got {type(weights).__name__}")
        if not all(initializer is None or callable(initializer) for initializer in initializers):
            raise TypeError(f"an initializer must be a function of the shape, or None, but there are {initializers}")
        self._cell = cell
        self.weights = weights
        self._initializers = initializers  # of the kernels, and of the biases
        self._units = self.state_size = self.output_size = integer("num_units", num_units, 1)

    def _shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the variables, if a kernel has so many rows."""
        raise NotImplementedError

    def _blocks(self, variables: Mapping[str, Array]) -> Blocks:
        raise NotImplementedError

    def _copied_blocks(self, variables: Mapping[str, Array]) -> Blocks:
        """The blocks that are copied one by one: all but an LSTM's kernel and bias, which are copied whole."""
        return self._blocks(variables)

    def _split(self, state: Nest) -> list[Any]:
        """The arrays of a state: h, then perhaps c."""
        return nest.flatten(state)

    def _join(self, states: Sequence[Array]) -> Nest:
        return states[0]

    def _variables(self, channels: int, dtype: DType) -> dict[str, Array]:
        shapes = self._shapes(channels + self.output_size)
        if self.weights is None:
            self.weights = {name: self._initial(name, shape).astype(dtype) for name, shape in shapes.items()}
        if self.weights.keys() != shapes.keys():
            raise mismatch("weights", ", ".join(shapes), ", ".join(map(str, self.weights)) or "none")
        variables = {}
        for name, shape in shapes.items():
            variables[name] = variable = tensor(name, self.weights[name], None, shape)
            if not is_float(variable.dtype):
                raise mismatch(name, "a float type", variable.dtype)
        return variables

    def _initial(self, name: str, shape: tuple[int, ...]) -> Array:
        is_bias = name.endswith("bias")
        initializer = self._initializers[1 if is_bias else 0]
        if initializer:
            return tensor(f"the initial {name}", initializer(shape), shape=shape)
        if is_bias:
            return np.full(shape, 1.0 if name == "gates/bias" else 0.0)
        limit = math.sqrt(6 / (shape[0] + shape[-1]))  # Glorot's
        return np.random.default_rng().uniform(-limit, limit, shape)

    def _step(self, inputs: Nest, state: Nest, training: bool) -> StepResult:
        x = tensor("inputs", inputs)
        if x.ndim != 2:
            raise mismatch("inputs", "shape (N, C)", x.shape)
        if isinstance(inputs, StandIn):
            return StepResult(*traced_step(self, inputs, state), no_pullback)
        batch = Batch(1, len(x), None, True, checked_engine(None))
        (y,), (final,), back = run_fused([self], "left2right", x[None], [state], batch, training)

        def pullback(dy: Nest, d_state: Nest) -> tuple[Nest, Nest, Nest]:
            dx, (ds,), (dw,) = back([dy[None]], [d_state])
            return dx[0], nest.pack(state, nest.flatten(ds)), dw

        return StepResult(y[0], final, pullback)


def _gates(variable: Array, width: int, *order: int) -> list[Array]:
    return [variable[..., gate * width : (gate + 1) * width] for gate in order]


class BasicRNNCell(BuiltinCell):
    """A plain RNN cell, whose variables are ``kernel`` and ``bias``."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        weights: GivenWeights = None,
        **kwargs: Any,
    ) -> None:
        check_layer_keywords(self, kwargs)
        super().__init__(CellSpec("vanilla_rnn", activation_options(activation)), num_units, weights, None, None)

    def _shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        return {"kernel": (rows, self._units), "bias": (self._units,)}

    def _blocks(self, variables: Mapping[str, Array]) -> Blocks:
        return {name: [variable] for name, variable in variables.items()}


class GRUCell(BuiltinCell):
    """A GRU with the variables ``gates/kernel``, ``gates/bias`` (r, u), ``candidate/kernel`` and ``candidate/bias``."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Initializer = None,
        bias_initializer: Initializer = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        weights: GivenWeights = None,
        **kwargs: Any,
    ) -> None:
        check_layer_keywords(self, kwargs)
        cell = CellSpec("gru", activation_options(activation))
        super().__init__(cell, num_units, weights, kernel_initializer, bias_initializer)

    def _shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        h = self._units
        return {
            "gates/kernel": (rows, 2 * h),
            "gates/bias": (2 * h,),
            "candidate/kernel": (rows, h),
            "candidate/bias": (h,),
        }

    def _blocks(self, variables: Mapping[str, Array]) -> Blocks:
        return {
            name: [*_gates(variables[f"gates/{name}"], self._units, 1, 0), variables[f"candidate/{name}"]]
            for name in ("kernel", "bias")
        }


class LSTMCell(BuiltinCell):
    """An LSTM, whose state is (c, h).

    Its variables are ``kernel`` and ``bias`` (i, j, f, o), the peepholes ``w_i_diag``, ``w_f_diag`` and ``w_o_diag``,
    and ``projection/kernel``.
    """

    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Initializer = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: int | None = None,
        num_proj_shards: int | None = None,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        weights: GivenWeights = None,
        **kwargs: Any,
    ) -> None:
        check_layer_keywords(self, kwargs)
        self._projection = 0 if num_proj is None else integer("num_proj", num_proj)
        clips = {"cell_clip": cell_clip, "proj_clip": proj_clip if self._projection else None}
        options = tuple(checked_options(CellKind.lstm, True, clips).changed().items())
        super().__init__(
            CellSpec("lstm", activation_options(activation) + options), num_units, weights, initializer, None
        )
        self._peepholes = ["w_i_diag", "w_f_diag", "w_o_diag"] if use_peepholes else []
        self._forget_bias = finite("forget_bias", forget_bias)
        self._state_is_tuple = bool(state_is_tuple)
        self.output_size = self._projection or self._units
        sizes = LSTMStateTuple(self._units, self.output_size)
        self.state_size = sizes if state_is_tuple else sum(sizes)

    def _shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        h = self._units
        shapes = {"kernel": (rows, 4 * h), "bias": (4 * h,)}
        for name in self._peepholes:
            shapes[name] = (h,)
        if self._projection:
            shapes["projection/kernel"] = h, self._projection
        return shapes

    def _blocks(self, variables: Mapping[str, Array]) -> Blocks:
        blocks = {name: _gates(variables[name], self._units, *LSTM_ORDER) for name in ("kernel", "bias")}
        return blocks | self._copied_blocks(variables)

    def _copied_blocks(self, variables: Mapping[str, Array]) -> Blocks:
        blocks = {}
        if self._peepholes:
            blocks["weights_peephole"] = [variables[name] for name in self._peepholes]
        if self._projection:
            blocks["weights_projection"] = [variables["projection/kernel"]]
        return blocks

    def _split(self, state: Nest) -> list[Any]:
        parts = nest.flatten(state) if self._state_is_tuple else split_state(state, [self._units, self.output_size])
        return parts[::-1]

    def _join(self, states: Sequence[Array]) -> Nest:
        return LSTMStateTuple(states[1], states[0]) if self._state_is_tuple else np.concatenate(states[::-1], axis=1)


class BasicLSTMCell(LSTMCell):
    """An LSTM without peepholes, projection or clips."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        weights: GivenWeights = None,
        **kwargs: Any,
    ) -> None:
        check_layer_keywords(self, kwargs)
        super().__init__(
            num_units, forget_bias=forget_bias, state_is_tuple=state_is_tuple, activation=activation, weights=weights
        )
