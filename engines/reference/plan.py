"""The last implementation in the list: the cells on float64 NumPy arrays, one step at a time.

It is slow, and exists to be compared with. Backward runs forward again, so its workspace is the stamp alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import packing_of
from rnnl.descriptors.rnn_desc import RnnDesc, is_output
from rnnl.descriptors.tensors import MATRICES, PARAMETERS, TENSORS, VALIDITY, Sizes
from rnnl.engines.cells import Inputs, Result, Stage, constants_of, stages_of
from rnnl.engines.runtime import precision, strips
from rnnl.engines.runtime.buffers import Array, allocate, dtype_of
from rnnl.engines.runtime.contents import STAMP_BYTES, Contents
from rnnl.engines.runtime.engine import Engine, Stream
from rnnl.engines.runtime.memory import Memory, array_of
from rnnl.engines.runtime.plan import Executor, Implementation, Plan, Run, plain_layout, repack_advice


class _NumpyMath:
    def logistic(self, x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

    def tanh(self, x: Array) -> Any:
        return np.tanh(x)

    def round_to(self, x: Array, data_type: DataType) -> Any:
        return np.rint(x) if data_type in precision.RANGES else x.astype(dtype_of(data_type)).astype(np.float64)

    def clamp(self, x: Array, low: float, high: float) -> Any:
        return np.clip(x, low, high)

    def where_positive(self, x: Array, then: Array, otherwise: Array) -> Any:
        return np.where(x > 0, then, otherwise)


class _Layer:
    """One layer of one direction. ``t`` has every tensor and gradient, zeros where absent.

    Matrices hold real values, and static int8 data the integers.
    """

    def __init__(
        self, desc: RnnDesc, attr: Attributes, t: Mapping[str, Array], valid: Array, layer: int, direction: int
    ) -> None:
        self._desc, self._stages, self._valid = desc, stages_of(desc), valid
        self._attr, self._constants = attr, constants_of(desc, attr)
        self._t = {
            name: array[layer, direction] if TENSORS[name.removeprefix("diff_")].axes[0] == "layers" else array
            for name, array in t.items()
        }
        for name in ("weights_projection", "diff_weights_projection"):
            self._t[name] = self._t[name][:, None]
        self.times = range(len(valid))[:: -1 if direction or desc.direction == "right2left" else 1]
        self._history: list[tuple[int, Array, list[tuple[Array, Result]]]] = []

    def forward(self, x: Array) -> Array:
        t = self._t
        h, c = t["src_iter"].copy(), t["src_iter_c"].copy()
        y = np.full((*x.shape[:2], t["dst_iter"].shape[1]), precision.zero_state(self._desc, self._attr))
        for time in self.times:
            rows = self._valid[time]
            operand, trail = h[rows], []
            peephole, attention = list(t["weights_peephole"]), t["attention"][time, rows]
            inputs = Inputs((), operand, c[rows], peephole, attention, self._constants)
            for stage in self._stages:
                result = stage(_NumpyMath(), inputs._replace(z=self._sums(stage, x[time, rows], operand)))
                trail.append((operand, result))
                operand, inputs = result.out, inputs._replace(c=result.c) if stage.writes_c else inputs
            if h.shape != y.shape[1:]:  # the single step whose initial state has another width
                h = y[time].copy()
            y[time, rows], h[rows], c[rows] = operand, operand, inputs.c
            if self._desc.prop_kind == "backward":
                self._history.append((time, x[time, rows], trail))
        t["dst_iter"][...], t["dst_iter_c"][...] = h, c
        return y

    def backward(self, dy: Array) -> Array:
        t = self._t
        dh, dc = t["diff_dst_iter"].copy(), t["diff_dst_iter_c"].copy()
        dx = np.zeros((*dy.shape[:2], len(t["weights_layer"])))
        for time, x, trail in reversed(self._history):
            rows = self._valid[time]
            d_out, d_c, direct = dh[rows] + dy[time, rows], dc[rows], 0
            for stage, (operand, result) in zip(self._stages[::-1], trail[::-1]):
                d = result.pullback(d_out, d_c)
                d_out = np.zeros_like(operand)
                for (input_gate, recurrent_gate, bias_row), dz in zip(stage.sums, d.z):
                    if input_gate is not None:
                        dx[time, rows] += dz @ t["weights_layer"][:, input_gate].T
                        t["diff_weights_layer"][:, input_gate] += x.T @ dz
                    if recurrent_gate is not None:
                        d_out += dz @ t[stage.matrix][:, recurrent_gate].T
                        t[f"diff_{stage.matrix}"][:, recurrent_gate] += operand.T @ dz
                    if bias_row is not None:
                        t["diff_bias"][bias_row] += dz.sum(0)
                if stage.peephole:
                    t["diff_weights_peephole"] += np.sum(d.peephole, 1)
                if stage.attention:
                    t["diff_attention"][time, rows] = d.attention.sum(1, keepdims=True)
                direct, d_c = direct + d.h if stage.reads_h else direct, d.c if stage.reads_c else d_c
            if dh.shape != t["src_iter"].shape:
                dh = np.zeros(t["src_iter"].shape)
            dh[rows], dc[rows] = d_out + direct, d_c
        t["diff_src_iter"][...], t["diff_src_iter_c"][...] = dh, dc
        return dx

    def _sums(self, stage: Stage, x: Array, operand: Array) -> list[Any]:
        t, x, operand = self._t, self._as_multiplied(x, "weights_layer"), self._as_multiplied(operand, stage.matrix)
        return [
            (0 if input_gate is None else x @ t["weights_layer"][:, input_gate])
            + (0 if recurrent_gate is None else operand @ t[stage.matrix][:, recurrent_gate])
            + (0 if bias_row is None else t["bias"][bias_row])
            for input_gate, recurrent_gate, bias_row in stage.sums
        ]

    def _as_multiplied(self, rows: Array, matrix: str) -> Any:
        scheme = precision.scheme_of(self._desc, self._attr)
        if scheme == "static":
            return (rows - self._constants.shift) * self._constants.inverse_scale
        if scheme == "dynamic" and precision.matrix_has_scales(self._attr, matrix):
            step = np.abs(rows).max(1, keepdims=True, initial=precision.SMALLEST_PEAK) / 127
            return np.rint(rows / step) * step
        return rows


def _compute(desc: RnnDesc, attr: Attributes, sizes: Sizes, t: Mapping[str, Array], valid: Array) -> None:
    for direction in range(sizes.directions):
        layers = [_Layer(desc, attr, t, valid, layer, direction) for layer in range(sizes.layers)]
        y = t["src_layer"]
        for layer in layers:
            y = layer.forward(y)
        times = layers[0].times
        repeats = list(pairwise(times)) if "masked_output_repeat" in desc.flags else []
        for before, time in repeats:
            y[time, ~valid[time]] = y[before, ~valid[time]]
        first = direction * sizes.state if desc.direction == "bidirectional_concat" else 0
        t["dst_layer"][..., first : first + sizes.state] += y
        if desc.prop_kind == "backward":
            dy = t["diff_dst_layer"][..., first : first + sizes.state].copy()
            for before, time in reversed(repeats):
                dy[before, ~valid[time]] += dy[time, ~valid[time]]
            for layer in reversed(layers):
                dy = layer.backward(dy)
            t["diff_src_layer"][...] += dy


class _ReferencePlan(Plan):
    name = "cpu:ref"
    tape_format = ""

    def __init__(self, desc: RnnDesc, attr: Attributes) -> None:
        self._desc, self._attr = desc, attr
        self.layouts = {name: plain_layout(name, tensor) for name, tensor in desc.tensors.items()}

    def scratchpad_size(self, sizes: Sizes) -> int:
        return 0

    def workspace_size(self, sizes: Sizes) -> int:
        return STAMP_BYTES

    def compile(self) -> Callable[[], Executor]:
        return lambda: self

    def bind(self, stream: Stream, memories: Mapping[str, Memory], sizes: Sizes) -> Run:
        contents = Contents(self._desc, self._attr, self.tape_format, sizes)
        return contents.guard(memories, lambda validity: self._run(memories, sizes, validity))

    def _run(self, memories: Mapping[str, Memory], sizes: Sizes, validity: Array | None) -> None:
        desc = self._desc
        names = [prefix + name for name in TENSORS if name not in VALIDITY for prefix in ("", "diff_")]
        sizes_in_bytes = {name: 8 * math.prod(sizes.dims(name)) for name in names}
        t = {
            name: allocate(name, size).view(np.float64).reshape(sizes.dims(name))
            for name, size in sizes_in_bytes.items()
        }
        accumulated = [] if "diff_weights_overwrite" in desc.flags else [f"diff_{name}" for name in PARAMETERS]
        present = [name for name in names if name in memories]
        if validity is None:
            validity = np.full(sizes.batch, sizes.steps)
        times = np.arange(sizes.steps if sizes.batch else 0)
        valid = validity[: len(times)] if validity.ndim == 2 else times[:, None] < validity
        with np.errstate(all="ignore"):
            for name in present:
                if name in accumulated or not (is_output(desc, name) or name.startswith("dst")):
                    array, layout = array_of(memories[name]), memories[name].desc
                    t[name][...] = array if layout.strides else strips.unpack(array, layout)
            self._decode(t)
            _compute(desc, self._attr, sizes, t, valid)
            for name in present:
                if is_output(desc, name):
                    array_of(memories[name])[...] = self._encoded(name, t[name])

    def _decode(self, t: dict[str, Array]) -> None:
        desc, attr, tensors = self._desc, self._attr, self._desc.tensors
        for name in MATRICES:
            if name in tensors and tensors[name].data_type == "s8":
                t[name] /= precision.matrix_scales(attr, name, t[name].shape).array
        if precision.scheme_of(desc, attr) == "static" and (
            "src_iter" not in tensors or tensors["src_iter"].data_type == "f32"
        ):
            t["src_iter"][...] = precision.quantize(
                t["src_iter"], *precision.data_qparams(attr), precision.state_type(desc)
            )

    def _encoded(self, name: str, values: Array) -> Array:
        desc, (scale, shift) = self._desc, precision.data_qparams(self._attr)
        if precision.scheme_of(desc, self._attr) != "static" or name not in precision.STATES:
            return values
        values = np.clip(values, *precision.RANGES[precision.state_type(desc)])
        terms = 2 if name == "dst_layer" and desc.direction == "bidirectional_sum" else 1
        return precision.dequantize(values, scale, terms * shift) if desc.tensors[name].data_type == "f32" else values


def _plan(desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    if reason := precision.objection(desc, attr):
        return reason
    for name, tensor in desc.tensors.items():
        if packing := packing_of(tensor):
            types = (tensor.data_type, "bf16" if precision.allows_bf16_products(desc, attr) else None)
            ours = name in MATRICES and isinstance(packing, strips.Strips) and packing.weave.stored in types
            if not ours or packing != strips.strips_for(desc, attr, name, strips.strips_of(tensor).weave):
                return repack_advice(name)
    return _ReferencePlan(desc, attr)


IMPLEMENTATION = Implementation(_ReferencePlan.name, _plan)
