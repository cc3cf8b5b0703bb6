"""A layer's ``inner_loop`` on rnnl. ``RNN.call`` has by then dealt with the states, and drawn the dropout masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from rnnl.base.errors import Unimplemented
from rnnl.frontends.importers.keras import conventions
from rnnl.frontends.importers.keras.parts import is_keras
from rnnl.frontends.keras import exports
from rnnl.frontends.keras.back_ends import BackEnd
from rnnl.frontends.keras.loops import Loop, recurrence_of
from rnnl.frontends.keras.reference import Reference
from rnnl.frontends.shared.recurrence import Recurrence
from rnnl.frontends.shared.usage import count

_CELLS = tuple(getattr(keras.layers, name) for name in conventions.CELLS)
_STEP_METHODS = (
    "call",
    "_compute_carry_and_output",
    "_compute_carry_and_output_fused",
    "get_dropout_mask",
    "get_recurrent_dropout_mask",
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")  # of a PyTorch module


def unlike_a_built_in(cell: Any) -> str | None:
    """How a cell's step may differ from those of rnnl's built-in cells, if it may."""
    if type(cell) not in _CELLS:
        return f"its cell is a {type(cell).__name__}"
    for name in _STEP_METHODS:
        if hasattr(cell, name) and (name in vars(cell) or not is_keras(getattr(cell, name))):
            return f"its cell's {name} has been replaced"
    for argument in conventions.activation_arguments(str(conventions.kind_of(cell))).values():
        function = getattr(cell, argument)
        if not conventions.has_own_name(function) or not conventions.activation_named_as(function):
            return f"{argument}={conventions.name_of(function)} is none of Keras' {conventions.KNOWN_ACTIVATIONS}"
    return None


def described(layer: Any) -> str:
    """The layer's row in ``usage``."""
    name = type(layer).__name__
    if type(layer.cell) not in _CELLS or not layer.cell.built:
        return name
    return f"{type(layer.cell).__name__.removesuffix('Cell')} {layer.cell.kernel.shape[0]} -> {layer.cell.units}"


def attempt(back_end: BackEnd, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any) -> Any:
    """What ``inner_loop`` returns, or None if Keras must run it. Either way the call is counted."""
    what = described(layer)
    try:
        _check_layer(layer, mask)
        loop, tensors = _read(back_end, layer, sequences, initial_state, mask, training)
        recurrence = recurrence_of(loop, back_end.threads())
        _check_shapes(recurrence, tensors)
    except Unimplemented as reason:
        count("keras", what, str(reason))
        return None
    count("keras", what, None)
    results = back_end.apply(recurrence, tensors, Reference(loop), lambda reason: count("keras", what, reason))
    return _as_keras_gives(layer, loop, tensors, results)


def _check_layer(layer: Any, mask: Any) -> None:
    cell = layer.cell
    if exports.is_exporting():
        raise Unimplemented("under Keras' export")
    if reason := unlike_a_built_in(cell):
        raise Unimplemented(reason)
    if other := next((part for part in (layer, cell) if part.compute_dtype != "float32"), None):
        raise Unimplemented(f"it computes in {other.compute_dtype}")
    if getattr(layer, "use_cudnn", None) is True:
        raise Unimplemented("use_cudnn=True")
    if layer.unroll and mask is not None:  # each back end has rules of its own
        raise Unimplemented("unroll=True with a mask")
    if any(getattr(cell, hooks, None) for hooks in _HOOKS):
        raise Unimplemented("its cell has a hook")
    if not cell.built or cell.activity_regularizer is not None:
        raise Unimplemented("its cell has an activity_regularizer" if cell.built else "its cell is not built")


def _read(
    back_end: BackEnd, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: Any
) -> tuple[Loop, list[Any]]:
    """The call's loop, and its tensors. Their shapes are yet to be checked."""
    cell = layer.cell
    kind = str(conventions.kind_of(cell))
    states = list(initial_state) if isinstance(initial_state, list | tuple) else [initial_state]
    if isinstance(mask, list | tuple) and isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
        mask = mask[0]  # the others are those of the states
    weights = [getattr(cell, name) for name in conventions.weight_names(cell.use_bias)]
    input_masks, state_masks = _dropout_masks(layer, kind, training)
    floats = [sequences, *states, *weights, *input_masks, *state_masks]
    values = floats if mask is None else [*floats, mask]
    tensors = back_end.checked([value.value if isinstance(value, keras.Variable) else value for value in values])
    for tensor in tensors[: len(floats)]:
        if tensor.dtype != back_end.FLOAT:
            raise Unimplemented(f"it is given {keras.backend.standardize_dtype(tensor.dtype)}")
    if mask is not None:
        tensors[-1] = ops.cast(tensors[-1], "bool")
    if layer.stateful and keras.backend.backend() == "torch":  # Keras overwrites them before the backward pass
        tensors[1 : 1 + len(states)] = [state.clone() for state in tensors[1 : 1 + len(states)]]
    # JAX's loop gives all the outputs in any case, and a subclass may read them.
    has_outputs = bool(layer.return_sequences) or (keras.backend.backend() == "jax" and not is_keras(type(layer)))
    loop = Loop(
        type(cell),
        kind,
        int(weights[0].shape[0]),
        int(cell.units),
        bool(cell.use_bias),
        tuple(getattr(cell, argument) for argument in conventions.activation_arguments(kind).values()),
        len(input_masks),
        len(state_masks),
        bool(layer.go_backwards),
        masked=mask is not None,
        repeats=bool(mask is not None and has_outputs and not layer.zero_output_for_mask),
        has_outputs=has_outputs,
    )
    if len(states) != loop.states or (cell.bias is None) == loop.use_bias:
        raise Unimplemented("its states or its weights are not those of its cell")
    return loop, tensors


def _dropout_masks(layer: Any, kind: str, training: Any) -> tuple[list[Any], list[Any]]:
    """Those that Keras has drawn for x and for h, if they apply."""
    cell = layer.cell
    if not cell.dropout and not cell.recurrent_dropout:
        return [], []
    if not isinstance(training, int | None):
        raise Unimplemented("training is not a bool")
    if not training:
        return [], []
    if max(cell.dropout, cell.recurrent_dropout) >= 1:  # Keras' paths disagree on it
        raise Unimplemented("a dropout rate of 1")
    is_by_gate = kind != "vanilla_rnn" and cell.implementation == 1
    if kind != "vanilla_rnn" and is_by_gate != bool(cell.recurrent_dropout):
        raise Unimplemented(f"implementation={cell.implementation} with recurrent_dropout={cell.recurrent_dropout}")
    drawn = [
        getattr(cell, "_dropout_mask", None) if cell.dropout else [],
        getattr(cell, "_recurrent_dropout_mask", None) if cell.recurrent_dropout else [],
    ]
    input_masks, state_masks = (masks if isinstance(masks, list) else [masks] for masks in drawn)
    if not {len(input_masks), len(state_masks)} <= {0, conventions.gates_of(kind) if is_by_gate else 1}:
        raise Unimplemented("its cell has another number of dropout masks than Keras' own")
    return list(input_masks), list(state_masks)


def _check_shapes(recurrence: Recurrence, tensors: Sequence[Any]) -> None:
    """TensorFlow's sizes may be None for now. Its back end checks them at each run."""
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if len(shapes[0]) != 3 or 0 in shapes[0]:
        raise Unimplemented("its input is empty, or is not (batch, steps, features)")
    if not all(isinstance(size, int | None) for size in shapes[0]):
        raise Unimplemented("its input has a symbolic shape")
    steps, batch = recurrence.extent(shapes[0])
    for name, shape in zip(recurrence.arguments, shapes, strict=True):
        expected = recurrence.shape(name, steps, batch)
        if shape != expected and not _may_be(shape, expected):
            raise Unimplemented("the shapes of its input, states, weights and masks do not agree")


def _may_be(shape: Sequence[int | None], expected: Sequence[int | None]) -> bool:
    return len(shape) == len(expected) and all(a is None or b is None or a == b for a, b in zip(shape, expected))


def _as_keras_gives(layer: Any, loop: Loop, tensors: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The last output, all of them in the order of processing, and the states. Keras reads one of the first two."""
    states = list(results[-loop.states :])
    h, mask = states[0], tensors[-1]
    # Until its first valid step, a row repeats zeros. On JAX it repeats its initial h.
    repeats_state = keras.backend.backend() == "jax" and not layer.zero_output_for_mask
    last = h
    if loop.masked and layer.zero_output_for_mask and not loop.has_outputs:
        last = ops.where(mask[:, :1] if loop.go_backwards else mask[:, -1:], h, 0.0)
    elif loop.masked and not repeats_state and not loop.has_outputs:
        last = ops.where(ops.any(mask, 1, keepdims=True), h, 0.0)
    if not loop.has_outputs:
        return last, last[:, None], states
    outputs = ops.flip(results[0], 1) if loop.go_backwards else results[0]
    if loop.masked and repeats_state:
        has_begun = ops.cumsum(ops.flip(mask, 1) if loop.go_backwards else mask, 1) > 0
        outputs = ops.where(has_begun[:, :, None], outputs, tensors[1][:, None])
    return outputs[:, -1], outputs, states
