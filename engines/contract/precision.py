"""The number formats: which mixes of types the engines take, and the scales that the attributes give each tensor.

There are three schemes. In all of them the gates, the bias and any state that no product reads are f32.

* Floats. Data and matrices are f32, bf16 or f16, sums are f32, and each stage's output is rounded to the type.
* Static int8, which is oneDNN's. Data is u8 or s8 under one scale and shift, and so is each stage's output.
* Dynamic int8. Data is f32, and a product quantizes each row of its operand by that row's own largest value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from rnnl.base.errors import Unimplemented, mismatch
from rnnl.cells.compiler.variants import RANGES as RANGES
from rnnl.descriptors.attr import Attributes, DataQparams, WeightsQparams
from rnnl.descriptors.cell_desc import matrices_of
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc, problem_of
from rnnl.descriptors.scales import Scales
from rnnl.descriptors.tensors import MATRICES, VALIDITY
from rnnl.engines.memory.buffers import Array

Scheme = Literal["float", "static", "dynamic"]

STATES = ("src_layer", "src_iter", "dst_layer", "dst_iter")  # the tensors under the data's scale and shift
MAX_INT8_DEPTH = 1 << 16  # 255 * 128 times this still fits an s32 sum
SMALLEST_PEAK = 1e-30  # a row of zeros is scaled as if this were its largest value


def scheme_of(desc: RnnDesc, attr: Attributes) -> Scheme:
    if attr.dynamic_qparams:
        return "dynamic"
    return "static" if problem_of(desc).data_type in RANGES else "float"


def data_qparams(attr: Attributes) -> DataQparams:
    return attr.data_qparams or DataQparams(1.0, 0.0)


def zero_state(desc: RnnDesc, attr: Attributes) -> float:
    """The number that stands for a real 0 among the states."""
    if scheme_of(desc, attr) != "static":
        return 0.0
    return float(quantize(np.zeros(()), *data_qparams(attr), problem_of(desc).data_type))


def allows_bf16_products(desc: RnnDesc, attr: Attributes) -> bool:
    return attr.fpmath_mode in ("bf16", "any") and problem_of(desc).data_type == "f32" and not attr.dynamic_qparams


def objection(desc: RnnDesc, attr: Attributes) -> str | None:
    """Why no kernel takes these types and attributes, or None. Scales that contradict the dims raise."""
    problem = problem_of(desc)
    data = problem.data_type
    tensors = {name: layout for name, layout in desc.tensors.items() if name not in VALIDITY}
    if problem.trace:
        return _objection_to_traced(tensors, data, matrices_of(problem.trace), attr)
    scheme = scheme_of(desc, attr)
    if data == "s32":
        return "src_layer is s32; expected f32, bf16, f16, u8 or s8"
    if attr.has_static_qparams and scheme != "static":
        return f"set_rnn_data_qparams and the weights' qparams need u8 or s8 data, but src_layer is {data}"
    if scheme != "float" and desc.prop_kind != "forward_inference":
        return "int8 is for inference only"
    for name, tensor in tensors.items():
        allowed = _allowed_types(name, scheme, data, attr)
        if tensor.data_type not in allowed:
            context = "set_rnn_dynamic_qparams" if scheme == "dynamic" else f"{data} src_layer"
            return f"{name} is {tensor.data_type}; with {context} it must be {' or '.join(dict.fromkeys(allowed))}"
    return _objection_to_scales(tensors, attr)


def _objection_to_scales(tensors: Mapping[str, MemoryDesc], attr: Attributes) -> str | None:
    if "weights_projection" not in tensors and matrix_has_scales(attr, "weights_projection"):
        raise mismatch("attr", "no scales for weights_projection, which is absent", "some")
    for name in MATRICES:
        if name in tensors and tensors[name].data_type == "s8":
            dims = tensors[name].dims
            if dims[2] > MAX_INT8_DEPTH:
                return f"{name} has {dims[2]} inputs, and a sum of more than {MAX_INT8_DEPTH} may overflow"
            try:
                matrix_scales(attr, name, dims)
            except Unimplemented as error:
                return str(error)
    return None


def _objection_to_traced(
    tensors: Mapping[str, MemoryDesc], data: DataType, matrices: set[str], attr: Attributes
) -> str | None:
    if attr.has_static_qparams or attr.dynamic_qparams:
        return "int8 is for the built-in cells only"
    for name, tensor in tensors.items():
        allowed = (data,) if name in matrices else ("f32", "bf16", "f16")
        if tensor.data_type not in allowed:
            context = "with this src_layer " if name in matrices else ""
            return f"{name} is {tensor.data_type}; {context}it must be {' or '.join(allowed)}"
    return None


def _allowed_types(name: str, scheme: Scheme, data: DataType, attr: Attributes) -> tuple[str, ...]:
    """The types that a built-in cell's tensor may have."""
    if scheme == "dynamic":
        is_integer = name in MATRICES and (name != "weights_layer" or matrix_has_scales(attr, name))
        return ("s8",) if is_integer else ("f32",)
    if scheme == "float":
        return (data,) if name in MATRICES or name in STATES else ("f32", data)
    if name in MATRICES:
        return ("s8",)
    return (data, "f32") if name in STATES else ("f32",)


def matrix_has_scales(attr: Attributes, name: str) -> bool:
    if attr.dynamic_qparams:
        return getattr(attr.dynamic_qparams, name) is not None
    return (attr.projection_qparams if name == "weights_projection" else attr.weights_qparams) is not None


def matrix_scales(attr: Attributes, name: str, dims: Sequence[int]) -> Scales:
    """The scales of an s8 matrix, shaped to broadcast against it."""
    stack, channels = tuple(dims[:2]), tuple(dims[3:])
    if attr.dynamic_qparams:
        scales: Scales | None = getattr(attr.dynamic_qparams, name)
        if scales is None or scales.shape != stack + channels:
            raise mismatch(f"the scales of {name}", f"shape {stack + channels}", scales.shape if scales else "none")
        return Scales((*stack, 1, *channels), scales.data)
    projection = name == "weights_projection"
    mask, values = (attr.projection_qparams if projection else attr.weights_qparams) or WeightsQparams(0, (1.0,))
    per_channel = (8,) if projection else (24, 3)  # 3 is how oneDNN 1.0 spelled 24
    count = math.prod(channels) if mask else 1
    by_layer = mask == 3 and len(values) == math.prod(stack) != count
    if mask not in (0, *per_channel) or by_layer:
        raise Unimplemented(f"the scales of {name} have mask {mask}; expected 0, or {per_channel[0]} for one a channel")
    if len(values) != count:
        raise mismatch(f"the scales of {name}", f"a count of {count} for mask {mask}", len(values))
    return Scales((1, 1, 1, *channels) if mask else (1,) * len(dims), np.array(values, np.float32).tobytes())


class Qparams(NamedTuple):
    """The scales of a tensor, shaped to broadcast against it, and its shift."""

    scale: Array
    shift: float = 0.0

    def equals(self, other: Qparams) -> bool:
        return self.shift == other.shift and bool(np.all(self.scale == other.scale))


def quantize(values: Array, scale: Array | float, shift: float, data_type: str) -> Array:
    """The quantized values, as whole numbers in an f32 array. The arithmetic is f32, as in oneDNN."""
    scaled: Array = values.astype(np.float32) * np.float32(scale) + np.float32(shift)
    return np.clip(np.rint(scaled), *RANGES[data_type])


def dequantize(values: Array, scale: Array | float, shift: float) -> Array:
    result: Array = (values.astype(np.float32) - np.float32(shift)) / np.float32(scale)
    return result
