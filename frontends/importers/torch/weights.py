"""Layers from tensors with PyTorch's names. Where the names leave the weights in doubt, they are refused."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.frontends.importers.torch.pickles import Placeholder
from rnnl.frontends.importers.torch.tensors import StoredTensor
from rnnl.frontends.model.layer import Layer, gates_of, merged_bias, owned
from rnnl.frontends.shared.arguments import real_array

PLAIN = re.compile(r"(?:weight|bias)_(?:ih|hh|hr)(?:_l\d+(?:_reverse)?)?")
PACKED = re.compile(r"_all_weight_values\.\d+\.param|_packed_weight_(?:ih|hh)")  # of dynamic quantization
_CELLS = {1: ("vanilla_rnn", [0]), 3: ("lbr_gru", [1, 0, 2]), 4: ("lstm", [0, 1, 2, 3])}  # by the number of gates


def layers_of(prefix: str, parameters: Mapping[str, Any], nonlinearity: str | None) -> list[Layer]:
    """The layers of one module, whose whole state dict ``parameters`` is."""
    label = f"{prefix}." if prefix else ""
    left = unpacked(label, parameters)
    for name in left:
        if not PLAIN.fullmatch(name):
            raise Unimplemented(f"{label}{name} {_doubt(name)}")
    is_cell = "weight_ih" in left
    sides = ["", "_reverse"] if any(name.endswith("_reverse") for name in left) else [""]
    used = ["weight_ih", "weight_hh"]
    if any(name.startswith("weight_hr") for name in left):
        used.append("weight_hr")
    if any(name.startswith("bias") for name in left):
        used += ["bias_ih", "bias_hh"]
    layers: list[Layer] = []
    while left:
        level = "" if is_cell and not layers else f"_l{len(layers)}"
        suffixes = [level + side for side in sides]
        arrays = {name: [_take(left, label, name + suffix) for suffix in suffixes] for name in used}
        layers.append(_layer(label, suffixes, arrays, nonlinearity))
    return layers


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _doubt(name: str) -> str:
    advice = "pass the module instead of its state dict"
    if name.endswith("_raw"):
        return f"is turned into a weight by code: {advice}, or, if that is weight drop, rename it to {name[:-4]}"
    if PLAIN.search(name):
        return f"is not a plain parameter: if it comes of pruning, weight norm or a parametrization, {advice}"
    return (
        f"lies among the recurrent weights, as in a subclass whose own forward may use it: {advice}, "
        "or, if the recurrence does not use it, a dict without it"
    )


def unpacked(label: str, parameters: Mapping[str, Any], bidirectional: bool | None = None) -> dict[str, Any]:
    """``parameters``, with plain tensors for the packed objects of dynamic quantization or their placeholders."""
    result = {name: value for name, value in parameters.items() if not PACKED.fullmatch(name)}
    keys = sorted(filter(PACKED.fullmatch, parameters), key=lambda key: (len(key), key))
    try:
        linears = {key.removeprefix("_packed_weight_"): parameters[key] for key in keys if key.startswith("_packed")}
        cell_count = len(keys) - len(linears)
        cells = [parameters[f"_all_weight_values.{index}.param"].__getstate__()[0][4] for index in range(cell_count)]
        if cells and bidirectional is None:
            widths = [[linear.__getstate__()[0][0].shape[1] for linear in cell] for cell in cells]
            bidirectional = _is_bidirectional(label, widths)
        for position, (input_side, recurrent_side) in enumerate(cells):
            layer, side = divmod(position, 2 if bidirectional else 1)
            suffix = f"_l{layer}_reverse" if side else f"_l{layer}"
            linears |= {f"ih{suffix}": input_side, f"hh{suffix}": recurrent_side}
        for name, linear in linears.items():
            result[f"weight_{name}"], result[f"bias_{name}"] = linear.__getstate__()[0]
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
        if isinstance(error, Unimplemented):
            raise
        raise mismatch(label + keys[0], "the packed weights of a dynamically quantized module", "others") from error
    return {name: value for name, value in result.items() if value is not None}


def _is_bidirectional(label: str, widths: list[list[int]]) -> bool:
    """Whether there are two directions, judged by the channels of x and h of each layer and direction, in order."""
    if widths == [[widths[0][1]] * 2] * 2:
        raise Unimplemented(
            f"{label}_all_weight_values may be two layers or two directions, as input_size is hidden_size: "
            "pass the quantized module instead of its state dict"
        )
    return any(inputs != state for inputs, state in widths[1:])


def _take(parameters: dict[str, Any], label: str, name: str) -> Array:
    if name not in parameters:
        raise InvalidArguments(f"{label}{name} is missing")
    array = _floats(label + name, parameters.pop(name))
    if array.ndim != (2 if name.startswith("weight") else 1) or not array.size:
        raise mismatch(label + name, "a matrix" if name.startswith("weight") else "a vector", f"shape {array.shape}")
    return owned(array)


def _floats(name: str, value: Any) -> Array:
    """A weight as an array of floats. Integers are refused, as they need scales that only other code knows."""
    if isinstance(value, Placeholder):
        raise mismatch(name, "a tensor", f"an object that only running {value.name} would make")
    if isinstance(value, StoredTensor):
        value = value.read(name)
    elif is_tensor(value):
        torch = sys.modules["torch"]
        value = value.dequantize() if value.is_quantized else value
        if not value.is_floating_point() or value.is_meta or value.layout != torch.strided:
            raise mismatch(name, "dense float values", f"{value.dtype} on {value.device}, {value.layout}")
        try:
            value = value.detach().to("cpu", torch.float32).numpy(force=True)  # which resolves the negative bit
        except (RuntimeError, TypeError, ValueError) as error:
            raise mismatch(name, "dense float values", f"{type(value).__name__} of {value.dtype} ({error})") from None
    array = real_array(name, value)
    if array.dtype.kind in "iub" and not isinstance(value, list | tuple):
        raise mismatch(name, "float values", f"{array.dtype}; dequantize it first")
    return array


def _layer(label: str, suffixes: list[str], arrays: dict[str, list[Array]], nonlinearity: str | None) -> Layer:
    rows, state = arrays["weight_hh"][0].shape
    hidden = arrays["weight_hr"][0].shape[1] if "weight_hr" in arrays else state
    if rows % hidden or rows // hidden not in ((4,) if "weight_hr" in arrays else _CELLS):
        raise mismatch(f"{label}weight_hh{suffixes[0]}", f"1, 3 or 4 gates of {hidden} rows", f"{rows} rows")
    shapes = {"weight_ih": (rows, arrays["weight_ih"][0].shape[1]), "weight_hh": (rows, state)}
    shapes["weight_hr"] = (state, hidden)
    for name, sides in arrays.items():
        for suffix, array in zip(suffixes, sides):
            if array.shape != shapes.get(name, (rows,)):
                raise mismatch(label + name + suffix, f"shape {shapes.get(name, (rows,))}", array.shape)
    cell, take = _CELLS[rows // hidden]
    both = {name: np.stack(sides) for name, sides in arrays.items()}
    weights = {"weights_layer": gates_of(both["weight_ih"], take), "weights_iter": gates_of(both["weight_hh"], take)}
    if "weight_hr" in both:
        weights["weights_projection"] = owned(both["weight_hr"].swapaxes(1, 2))
    if "bias_ih" in both:
        weights["bias"] = merged_bias(cell, both["bias_ih"], both["bias_hh"], take)
    options = {"activation": "relu"} if (cell, nonlinearity) == ("vanilla_rnn", "relu") else {}
    direction = "bidirectional_concat" if len(suffixes) == 2 else "left2right"
    return Layer(cell, direction, (options,) * len(suffixes), weights)
