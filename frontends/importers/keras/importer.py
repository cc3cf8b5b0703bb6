"""from_keras: a Model from a recurrent layer of Keras 2 or 3. Keras itself is never imported."""

from __future__ import annotations

import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.keras import conventions, proof
from rnnl.frontends.importers.keras.parts import Keras, cells_of, is_time_major, lineage, sides_of, zeroes_masked_steps
from rnnl.frontends.importers.proof import user_code
from rnnl.frontends.model import files
from rnnl.frontends.model.layer import Layer, merged_bias, owned
from rnnl.frontends.model.model import EngineLike, Model

_DEFAULTS = {"activation": "tanh", "gate_activation": "logistic"}


def from_keras(layer: Any, *, engine: EngineLike = None) -> Model:
    """Import a built ``SimpleRNN``, ``LSTM``, ``GRU``, ``RNN`` of their cells, or ``Bidirectional`` of one.

    Called with ``batch_first=True``, the model's ``y`` is what the layer gives with ``return_sequences=True``. The
    layer is run, and refused if code of its own could change a result. It is left as it was.
    """
    if isinstance(layer, str | os.PathLike):
        raise _path_error(layer)
    two_way = "Bidirectional" in lineage(layer)
    if not two_way and "RNN" not in lineage(layer):
        expected = "a Keras SimpleRNN, LSTM, GRU, RNN or Bidirectional layer, such as model.get_layer(name)"
        raise mismatch("layer", expected, type(layer).__name__)
    if layer.stateful:
        raise Unimplemented(
            "stateful=True: a Model keeps no state between calls. Set layer.stateful = False for the import"
            + (", on its forward_layer and backward_layer too" if two_way else "")
            + ", and pass each call the state that the one before returned"
        )
    if two_way:
        layers = [_both_ways(layer)]
        finish = layer.merge_mode if layer.merge_mode in ("mul", "ave") else None
    else:
        layers = _layers(layer, layer)
        finish = "reverse" if layer.go_backwards else None
    model = Model(layers, engine, finish, required=() if is_time_major(layer) else ("batch_first",))
    proof.prove(model, layer)
    if any(side.unroll and side.go_backwards and side.zero_output_for_mask for side in sides_of(layer)):
        message = "with unroll=True, Keras may zero the wrong steps of a masked backward pass; y is as without it"
        warnings.warn(f"{layer.name}: {message}", stacklevel=2)
    return model


def _path_error(path: Any) -> InvalidArguments:
    advice = "Load a Keras file with keras.models.load_model(path), and pass model.get_layer(name)"
    kind = f", which is {files.identify(Path(path)).what}" if os.path.isfile(path) else ""
    return mismatch("layer", "a Keras layer", f"the path {str(path)!r}{kind}. {advice}")


def _both_ways(layer: Any) -> Layer:
    if layer.merge_mode is None:
        raise Unimplemented("merge_mode=None: a Model has one output. Import with 'concat', and split y in two")
    if layer.forward_layer.go_backwards:
        raise Unimplemented("go_backwards=True inside Bidirectional: swap its two layers, or import each by itself")
    forward, *more_forward = _layers(layer, layer.forward_layer)
    backward, *more_backward = _layers(layer, layer.backward_layer)
    shapes = [{name: array.shape for name, array in side.weights.items()} for side in (forward, backward)]
    alike = forward.cell == backward.cell and shapes[0] == shapes[1]
    if (
        more_forward
        or more_backward
        or not alike
        or (layer.merge_mode == "sum" and forward.options != backward.options)
    ):
        raise Unimplemented(
            "Bidirectional of unlike or stacked cells: import its forward_layer and backward_layer apart"
        )
    return Layer(
        forward.cell,
        "bidirectional_sum" if layer.merge_mode == "sum" else "bidirectional_concat",
        forward.options + backward.options,
        {name: np.concatenate([forward.weights[name], backward.weights[name]]) for name in forward.weights},
    )


def _layers(layer: Any, rnn: Any) -> list[Layer]:
    """The layers of ``rnn``, which is ``layer`` or one direction of it."""
    if "RNN" not in lineage(rnn):
        raise Unimplemented(f"Bidirectional of {type(rnn).__name__}: only one of an RNN layer can be imported")
    return [_layer(rnn, cell, zeroes_masked_steps(layer, rnn)) for cell in cells_of(rnn)]


def _arrays(rnn: Any, cell: Any) -> list[Array]:
    """A cell's weights, read by attribute as Keras reads them: a subclass may derive them from other weights."""
    if not cell.weights:
        raise InvalidArguments(f"layer: {rnn.name} has no weights yet; build it, or call it once")
    keras = Keras(cell)
    arrays = []
    for name in conventions.weight_names(cell.use_bias):
        if getattr(cell, name, None) is None:
            raise Unimplemented(f"cell {type(cell).__name__} has no {name} among its weights")
        arrays.append(keras.array(getattr(cell, name), None))
        if arrays[-1].dtype.kind in "iub" or "float8" in arrays[-1].dtype.name:
            raise Unimplemented(f"cell {type(cell).__name__} has a quantized {name}, of {arrays[-1].dtype}")
    return arrays


def _layer(rnn: Any, cell: Any, zeroes: bool) -> Layer:
    kind = conventions.kind_of(cell)
    if kind is None:
        raise Unimplemented(f"cell {type(cell).__name__}: only {', '.join(conventions.CELLS)} can be imported")
    arrays = _arrays(rnn, cell)
    shapes = conventions.weight_shapes(kind, next(iter(arrays[0].shape), 0), cell.units)
    if any(array.shape != shape for array, shape in zip(arrays, shapes)):
        raise Unimplemented(f"cell {type(cell).__name__} has weights of other shapes than Keras' own, {shapes}")
    kernel, recurrent = (owned(array).reshape(1, len(array), -1, cell.units) for array in arrays[:2])
    weights: dict[str, Array] = {"weights_layer": kernel, "weights_iter": recurrent}
    if cell.use_bias and kind == "lbr_gru":
        weights["bias"] = merged_bias(kind, arrays[2][:1], arrays[2][1:], [0, 1, 2])
    elif cell.use_bias:
        weights["bias"] = owned(arrays[2]).reshape(1, -1, cell.units)
    arguments = conventions.activation_arguments(kind)
    options = {option: _activation(argument, getattr(cell, argument)) for option, argument in arguments.items()}
    if not zeroes:
        options["flags"] = "masked_output_repeat"
    changed = {name: value for name, value in options.items() if value != _DEFAULTS.get(name)}
    return Layer(kind, "right2left" if rnn.go_backwards else "left2right", (changed,), weights)


def _activation(argument: str, function: Any) -> str:
    is_watched = inspect.isfunction(function) and not user_code.is_library(function.__globals__.get("__name__", ""))
    known = conventions.KNOWN_ACTIVATIONS
    if not conventions.has_own_name(function) and not is_watched:  # such as a partial with a max_value
        raise Unimplemented(f"{argument}={function!r}: rnnl runs only Keras' own {known}, with their default options")
    if (activation := conventions.activation_named_as(function)) is None:
        raise Unimplemented(f"{argument}={conventions.name_of(function)}: rnnl runs only Keras' own {known}")
    return activation
