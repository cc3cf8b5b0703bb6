"""from_keras: a Model from a recurrent layer of Keras 2 or 3. Keras itself is never imported."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rnnl.cells.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.runtime.buffers import Array
from rnnl.frontends.models.layer import Layer, merged_bias, owned
from rnnl.frontends.models.model import EngineLike, Model

_PACKAGES = ("keras", "tf_keras", "tensorflow")
_CELLS = {"SimpleRNNCell": "vanilla_rnn", "LSTMCell": "lstm", "GRUCell": "gru"}
_ACTIVATIONS = {"tanh": "tanh", "sigmoid": "logistic", "relu": "relu", "linear": "identity"}
_DEFAULTS = {"activation": "tanh", "gate_activation": "logistic"}


def from_keras(layer: Any, *, engine: EngineLike = None) -> Model:
    """Import a built ``SimpleRNN``, ``LSTM``, ``GRU``, ``RNN`` of their cells, or ``Bidirectional`` of one.

    Called with ``batch_first=True``, the model's ``y`` is what the layer gives with ``return_sequences=True``.
    """
    two_way = "Bidirectional" in _lineage(layer)
    if not two_way and "RNN" not in _lineage(layer):
        expected = "a Keras SimpleRNN, LSTM, GRU, RNN or Bidirectional layer, such as model.get_layer(name)"
        raise mismatch("layer", expected, type(layer).__name__)
    if layer.stateful:
        raise Unimplemented(
            "stateful=True: a Model keeps no state between calls. Set layer.stateful = False for the import, "
            "and pass each call the state that the one before returned"
        )
    if not two_way:
        return Model(_layers(layer), engine, "reverse" if layer.go_backwards else None)
    _check_stock(layer)
    if layer.merge_mode is None:
        raise Unimplemented("merge_mode=None: a Model has one output. Import with 'concat', and split y in two")
    if layer.forward_layer.go_backwards:
        raise Unimplemented("go_backwards=True inside Bidirectional: swap its two layers, or import each by itself")
    forward, *deeper = _layers(layer.forward_layer)
    backward, *_ = _layers(layer.backward_layer)
    shapes = [{name: array.shape for name, array in side.weights.items()} for side in (forward, backward)]
    alike = forward.cell == backward.cell and shapes[0] == shapes[1]
    if deeper or _ or not alike or (layer.merge_mode == "sum" and forward.options != backward.options):
        raise Unimplemented(
            "Bidirectional of unlike or stacked cells: import its forward_layer and backward_layer apart"
        )
    both = Layer(
        forward.cell,
        "bidirectional_sum" if layer.merge_mode == "sum" else "bidirectional_concat",
        forward.options + backward.options,
        {name: np.concatenate([forward.weights[name], backward.weights[name]]) for name in forward.weights},
    )
    return Model([both], engine, layer.merge_mode if layer.merge_mode in ("mul", "ave") else None)


def _is_keras(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _PACKAGES


def _lineage(thing: Any) -> list[str]:
    return [kind.__name__ for kind in type(thing).__mro__ if _is_keras(kind)]


def _check_stock(thing: Any) -> None:
    if not _is_keras(type(thing).call):
        raise Unimplemented(f"{type(thing).__name__} has a call method of its own, which rnnl cannot run")


def _layers(rnn: Any) -> list[Layer]:
    _check_stock(rnn)
    cells = rnn.cell.cells if "StackedRNNCells" in _lineage(rnn.cell) else [rnn.cell]
    return [_layer(rnn, cell) for cell in cells]


def _layer(rnn: Any, cell: Any) -> Layer:
    kind = next((_CELLS[name] for name in _lineage(cell) if name in _CELLS), None)
    if kind is None:
        raise Unimplemented(f"cell {type(cell).__name__}: only {', '.join(_CELLS)} can be imported")
    _check_stock(cell)
    kind = "lbr_gru" if kind == "gru" and cell.reset_after else kind
    arrays = cell.get_weights()
    if not arrays:
        raise InvalidArguments(f"layer: {rnn.name} has no weights yet; build it, or call it once")
    if len(arrays) != 2 + bool(cell.use_bias):
        raise Unimplemented(f"cell {type(cell).__name__} has weights beyond kernel, recurrent_kernel and bias")
    kernel, recurrent = (owned(array).reshape(1, len(array), -1, cell.units) for array in arrays[:2])
    weights: dict[str, Array] = {"weights_layer": kernel, "weights_iter": recurrent}
    if cell.use_bias and kind == "lbr_gru":
        weights["bias"] = merged_bias(kind, arrays[2][:1], arrays[2][1:], [0, 1, 2])
    elif cell.use_bias:
        weights["bias"] = owned(arrays[2]).reshape(1, -1, cell.units)
    options = {"activation": _activation("activation", cell.activation)}
    if kind != "vanilla_rnn":
        options["gate_activation"] = _activation("recurrent_activation", cell.recurrent_activation)
    if not rnn.zero_output_for_mask:
        options["flags"] = "masked_output_repeat"
    changed = {name: value for name, value in options.items() if value != _DEFAULTS.get(name)}
    return Layer(kind, "right2left" if rnn.go_backwards else "left2right", (changed,), weights)


def _activation(argument: str, function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if _is_keras(function) and name == "hard_sigmoid":  # Keras 3 changed its slope
        package = function.__module__.partition(".")[0]
        return "hard_sigmoid" if sys.modules[package].__version__.startswith("2.") else "hard_sigmoid6"
    if not _is_keras(function) or name not in _ACTIVATIONS:
        known = ", ".join([*_ACTIVATIONS, "hard_sigmoid"])
        raise Unimplemented(f"{argument}={name}: rnnl runs only Keras' own {known}")
    return _ACTIVATIONS[name]
