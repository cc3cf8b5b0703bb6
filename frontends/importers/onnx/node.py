"""One recurrent ONNX node as a Layer: its attributes, and its weights in our layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.onnx.graph import Node
from rnnl.frontends.model.layer import Layer, gates_of, merged_bias, owned

QUANTIZED = "com.microsoft.DynamicQuantizeLSTM"
_QPARAMS = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # of the quantized operator
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P", *_QPARAMS)
WEIGHTS = tuple(name for name in INPUTS if name[0] in "WRBP")


class RecurrentOperator(NamedTuple):
    cell: str
    take: list[int]  # for each of our gates, ONNX's block
    activations: dict[str, str]  # our option for each of its functions, in order, with the default


_GATED = {"gate_activation": "logistic", "activation": "tanh"}
_LSTM = RecurrentOperator("lstm", [0, 2, 3, 1], _GATED | {"output_activation": "tanh"})
OPERATORS = {
    "RNN": RecurrentOperator("vanilla_rnn", [0], {"activation": "tanh"}),
    "GRU": RecurrentOperator("gru", [0, 1, 2], _GATED),
    "LSTM": _LSTM,
    QUANTIZED: _LSTM,
}
_DIRECTIONS = {b"forward": "left2right", b"reverse": "right2left", b"bidirectional": "bidirectional_concat"}
_PLAIN = {"sigmoid": "logistic", "tanh": "tanh", "relu": "relu"}
_ATTRIBUTES = {"activation_alpha": "FLOATS", "activation_beta": "FLOATS", "activations": "STRINGS"}
_ATTRIBUTES |= {"clip": "FLOAT", "direction": "STRING"}
_ATTRIBUTES |= dict.fromkeys(("hidden_size", "layout", "input_forget", "linear_before_reset", "output_sequence"), "INT")


def is_batch_first(node: Node) -> bool:
    return any(attribute.name == "layout" and attribute.i for attribute in node.proto.attribute)


def layer_of(node: Node, inputs: Mapping[str, Array], tolerance: float = 0.0) -> Layer:
    """The layer that a node computes. ``inputs`` has those of ``WEIGHTS`` that the node was given.

    ``tolerance`` is the relative L2 error that a quantized node's matrix may take on in order to fit s8.
    """
    _check_attributes(node)
    attributes = node.attributes()
    cell, take, _ = OPERATORS[node.op]
    direction = _DIRECTIONS.get(attributes.get("direction", b"forward"))
    if direction is None:
        raise mismatch(f"direction of {node.name}", "forward, reverse or bidirectional", attributes["direction"])
    count = 2 if direction == "bidirectional_concat" else 1
    cell = "lbr_gru" if cell == "gru" and attributes.get("linear_before_reset") else cell
    options = _options(node, attributes, count)
    _check_shapes(node, inputs, count, len(take), attributes.get("hidden_size"))

    weights, scales = {}, {}
    for name, key in (("weights_layer", "W"), ("weights_iter", "R")):
        if node.op == QUANTIZED:
            rows = inputs[key].shape[2]
            scale, zero = (inputs[f"{key}_{part}"].reshape(count, -1, 1) for part in ("scale", "zero_point"))
            weights[name] = gates_of(owned(inputs[key].swapaxes(1, 2)) - owned(zero), take)
            scales[name] = gates_of(np.broadcast_to(owned(scale), (count, rows, 1)), take)[:, 0]
        else:
            weights[name] = gates_of(np.asarray(inputs[key], np.float32), take)
    if "B" in inputs:
        input_side, recurrent_side = np.split(inputs["B"], 2, axis=1)
        weights["bias"] = merged_bias(cell, input_side, recurrent_side, take)
    if "P" in inputs:
        weights["weights_peephole"] = owned(inputs["P"].reshape(count, 3, -1)[:, [0, 2, 1]])
    if cell == "lstm" and attributes.get("input_forget"):
        options = tuple(side | {"input_forget": True} for side in options)
    return _with_steps(Layer(cell, direction, options, weights), scales, tolerance)


def _check_attributes(node: Node) -> None:
    for attribute in node.proto.attribute:
        if attribute.name not in _ATTRIBUTES or (node.op, attribute.name) == (QUANTIZED, "layout"):
            raise Unimplemented(f"{node.name}: rnnl does not know the attribute {attribute.name}")
        expected = _ATTRIBUTES[attribute.name]
        got = attribute.ref_attr_name or attribute.AttributeType.Name(attribute.type)
        if attribute.ref_attr_name or got != expected:
            raise mismatch(f"{attribute.name} of {node.name}", f"a value of type {expected}", got)


def _with_steps(layer: Layer, steps: Mapping[str, Array], tolerance: float) -> Layer:
    """The layer, whose matrices hold whole numbers of ``steps``, in s8 if they fit, or else dequantized to f32."""
    if not steps:
        return layer
    weights = {**layer.weights, **{name: layer.weights[name] * step[:, None] for name, step in steps.items()}}
    scales = {}
    for name in ("weights_iter", "weights_layer"):  # no kernel has the input product alone in int8
        fitted = _in_s8(layer.weights[name], steps[name], tolerance)
        if fitted is None:
            break
        weights[name], scales[name] = fitted
    return Layer(layer.cell, layer.direction, layer.options, weights, scales)


def _in_s8(counts: Array, step: Array, tolerance: float) -> tuple[Array, Array] | None:
    """The integers and the scales of a matrix. Only the output channels that overflow s8 are rounded again."""
    if not ((step > 1e-30) & (step < 1e30)).all():
        return None
    widening = np.maximum(np.maximum(counts.max(axis=1) / 127, counts.min(axis=1) / -128), 1)
    integers = np.rint(counts / widening[:, None])
    error, size = (
        (np.square(array).sum(axis=1) * np.square(step, dtype=np.float64)).sum()
        for array in (integers * widening[:, None] - counts, counts)
    )
    return (integers.astype(np.int8), owned(1 / (step * widening))) if error <= tolerance**2 * size else None


def _check_shapes(node: Node, inputs: Mapping[str, Array], count: int, gates: int, hidden: int | None) -> None:
    quantized = node.op == QUANTIZED
    for name in ("W", "R", *(_QPARAMS if quantized else ())):
        if name not in inputs or (len(name) == 1 and inputs[name].ndim != 3):
            raise mismatch(
                f"{name} of {node.name}", "a tensor of that operator", getattr(inputs.get(name), "shape", None)
            )
    channels, state = (inputs[name].shape[1 if quantized else 2] for name in "WR")
    if hidden and hidden != state and inputs["R"].size == count * gates * state * state:
        raise mismatch(f"hidden_size of {node.name}", f"{state}, as in its weights", hidden)
    hidden = hidden or state
    rows = gates * hidden
    shapes = {
        "W": (count, rows, channels),
        "R": (count, rows, hidden),
        "B": (count, 2 * rows),
        "P": (count, 3 * hidden),
    }
    if quantized:
        shapes |= {"W": (count, channels, rows), "R": (count, hidden, rows)}
    for name, array in inputs.items():
        allowed = [shapes[name]] if name in shapes else [(count,), (count, rows)]
        if array.shape not in allowed or not array.size:
            raise mismatch(f"{name} of {node.name}", "shape " + " or ".join(map(str, allowed)), array.shape)


def _options(node: Node, attributes: Mapping[str, Any], count: int) -> tuple[dict[str, Any], ...]:
    defaults = OPERATORS[node.op].activations
    names = [name.decode(errors="replace") for name in attributes.get("activations", ())]
    # The RNN operator's default lists two functions whatever the direction, and some files repeat that.
    if len(names) not in (0, count * len(defaults), 2 if node.op == "RNN" else 0):
        raise mismatch(f"activations of {node.name}", f"{count * len(defaults)} names", names)
    alphas, betas = (iter(attributes.get(name, ())) for name in ("activation_alpha", "activation_beta"))
    functions = [_function(node, name, alphas, betas) for name in names]
    functions = functions or [(kind, 0.0) for kind in defaults.values()] * count
    sides = []
    for side in range(count):
        chosen = dict(zip(defaults, functions[side * len(defaults) :]))
        slopes = {slope for kind, slope in chosen.values() if kind == "relu"}
        if len(slopes) > 1:
            raise Unimplemented(f"{node.name}: LeakyRelu and Relu must have one slope in a cell, not {sorted(slopes)}")
        usual = defaults | {"output_activation": chosen["activation"][0]}
        options: dict[str, Any] = {name: kind for name, (kind, _) in chosen.items() if kind != usual[name]}
        if any(slopes):
            options["alpha"] = slopes.pop()
        if attributes.get("clip", np.inf) < 3e38:  # some exporters write "no clip" as the largest float
            options["clip"] = attributes["clip"]
        sides.append(options)
    return tuple(sides)


def _function(node: Node, name: str, alphas: Iterator[float], betas: Iterator[float]) -> tuple[str, float]:
    """Our activation, and its slope below zero if it is relu."""
    kind = name.lower()
    if kind in _PLAIN:
        return _PLAIN[kind], 0.0
    if kind == "leakyrelu":
        return "relu", next(alphas, 0.01)
    if kind in ("hardsigmoid", "affine"):
        slope, offset = (0.2, 0.5) if kind == "hardsigmoid" else (1.0, 0.0)
        slope, offset = next(alphas, slope), next(betas, offset)
        for *theirs, ours in (
            ("hardsigmoid", np.float32(1 / 5), 0.5, "hard_sigmoid"),
            ("hardsigmoid", np.float32(1 / 6), 0.5, "hard_sigmoid6"),
            ("affine", 1.0, 0.0, "identity"),
        ):
            if theirs == [kind, np.float32(slope), offset]:
                return ours, 0.0
        name += f" with alpha {slope:g} and beta {offset:g}"
    raise Unimplemented(
        f"{node.name}: no kernel has the activation {name}; there are Sigmoid, Tanh, Relu, LeakyRelu, "
        "HardSigmoid with alpha 1/5 or 1/6 and beta 1/2, and Affine as the identity"
    )
