"""The reference's plan, and how layers and directions meet. Backward runs forward again, so it needs no tape."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from rnnl.cells.compiler.variants import CUTS
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc, concrete, extent_of, is_output
from rnnl.descriptors.tensors import VALIDITY, Extent, is_sequence, is_weight
from rnnl.engines.contract import precision, strips
from rnnl.engines.contract.contents import STAMP_BYTES, Contents, Validity
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.plan import Addresses, Entry, Implementation, Plan, plain_layout, repack_advice
from rnnl.engines.memory.buffers import Array, allocate, bytes_at
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.memory.memory import Memory, array_of, wrap
from rnnl.engines.reference.layer import Layer

_NAME = "cpu:ref"


def _timeline(validity: Validity, extent: Extent, backwards: bool) -> tuple[Array, Array]:
    """In the direction's order, as (T, N): the valid steps, and the times that a reset precedes."""
    times, given = np.arange(extent.steps if extent.batch else 0)[:, None], validity.steps
    valid = within = times < (np.full(extent.batch, extent.steps) if given is None or given.ndim == 2 else given)
    if given is not None and given.ndim == 2:
        valid = given[: len(times)]
    resets = within & (False if validity.resets is None else validity.resets[: len(times)])
    if not backwards:
        return valid, resets
    return valid[::-1], np.concatenate([np.zeros_like(resets[:1]), resets[:0:-1]])


def _cuts(valid: Array, resets: Array) -> tuple[Array, Array]:
    """Whether a reset lies between each step and the next valid one or the end, and between the start and the first."""
    cuts, pending = np.zeros((*valid.shape, 1)), np.zeros(valid.shape[1], bool)
    for step in reversed(range(len(valid))):
        cuts[step, :, 0] = pending
        pending = resets[step] | (pending & ~valid[step])
    return cuts, pending


def _run_direction(operation: Operation, extent: Extent, t: Mapping[str, Array], validity: Validity, d: int) -> None:
    desc, graph = operation.desc, operation.graph
    backwards = bool(d) or desc.direction == "right2left"
    valid, resets = _timeline(validity, extent, backwards)
    cuts, fresh = _cuts(valid, resets)
    views = {name: array[:: -1 if backwards else 1][: len(valid)] for name, array in t.items() if is_sequence(name)}
    outputs = {output.tensor for output in graph.outputs}
    if desc.direction == "bidirectional_concat":
        views |= {name: np.split(views[name], 2, -1)[d] for name in views if name.removeprefix("diff_") in outputs}
    for name in outputs - views.keys():  # a backward pass may lack them
        width = sum(graph.nodes[output.value].width for output in graph.outputs if output.tensor == name)
        views[name] = np.zeros((*valid.shape, width))
    repeats = [
        (step, ~valid[step] & ~resets[step]) for step in range(1, len(valid)) if "masked_output_repeat" in desc.flags
    ]

    layers, seen, zero = [], [views | {CUTS: cuts}], precision.zero_state(desc, operation.attr)
    for layer in range(extent.layers):
        own = {name: array[layer, d] if graph.stacks else array for name, array in t.items() if not is_sequence(name)}
        layers.append(Layer(operation, own, valid, fresh))
        results = {name: np.full(views[name].shape, zero) for name in outputs}
        layers[-1].forward(seen[-1] | results)
        seen.append(seen[-1] | ({graph.inputs[0].tensor: results[graph.outputs[0].tensor]} if graph.stacks else {}))
    for name, result in results.items():
        for step, rows in repeats:
            result[step, rows] = result[step - 1, rows]
        views[name] += result
    if not operation.is_backward:
        return

    incoming = {name: views[name].copy() for name in (f"diff_{output}" for output in outputs) if name in views}
    for gradient in incoming.values():
        for step, rows in reversed(repeats):
            gradient[step - 1, rows] += gradient[step, rows]
    inputs = [f"diff_{it.tensor}" for it in graph.inputs if it.tensor != CUTS]
    for runner, sequences in reversed(list(zip(layers, seen))):
        results = {name: np.zeros(views[name].shape) for name in inputs}
        runner.backward(sequences | incoming | results)
        incoming = {name: results[inputs[0]] for name in incoming if graph.stacks}
    for name, result in results.items():
        views[name] += result


class _ReferencePlan(Plan, Entry):
    """It has no working state, so it is its own entry."""

    tape_format = ""

    def __init__(self, operation: Operation) -> None:
        self._operation, self._desc, self._attr = operation, operation.desc, operation.attr
        layouts = {name: plain_layout(name, tensor) for name, tensor in self._desc.tensors.items()}
        super().__init__(_NAME, self._desc, self._attr, layouts)

    def scratchpad_size(self, extent: Extent) -> int:
        return 0

    def workspace_size(self, extent: Extent) -> int:
        return STAMP_BYTES

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        return self

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        extent = extent_of(self._desc)._replace(steps=steps, batch=batch)
        layouts = {name: concrete(name, layout, extent) for name, layout in self.layouts.items()}
        layouts["workspace"] = MemoryDesc((STAMP_BYTES,), "u8", "x")
        memories = {
            name: wrap(name, layouts[name], stream.engine, bytes_at(address, layouts[name].size))
            for name, address in zip(self.args, addresses, strict=True)
            if name in layouts
        }
        contents = Contents(self._operation, self.tape_format, extent)
        contents.guard(memories, lambda validity: self._run(memories, extent, validity))()

    def _run(self, memories: Mapping[str, Memory], extent: Extent, validity: Validity) -> None:
        desc, t = self._desc, {}
        with np.errstate(all="ignore"):
            for name in desc.tensors.keys() - VALIDITY:
                array, layout = array_of(memories[name]), memories[name].desc
                t[name] = allocate(name, 8 * math.prod(layout.dims)).view(np.float64).reshape(layout.dims)
                accumulates = is_weight(name) and "diff_weights_overwrite" not in desc.flags
                if accumulates or not (is_output(desc, name) or name.startswith("dst")):
                    t[name][...] = self._decoded(name, array if layout.strides else strips.unpack(array, layout))
            for direction in range(extent.directions):
                _run_direction(self._operation, extent, t, validity, direction)
            for name, values in t.items():
                if is_output(desc, name):
                    array_of(memories[name])[...] = self._encoded(name, values)

    def _decoded(self, name: str, values: Array) -> Array:
        operation, data_type = self._operation, self._desc.tensors[name].data_type
        if name in operation.matrices and data_type == "s8":
            return values.astype(np.float64) / precision.matrix_scales(self._attr, name, values.shape).array
        if operation.scheme == "static" and name in operation.graph.narrow and data_type == "f32":
            return precision.quantize(values, *precision.data_qparams(self._attr), operation.data_type)
        return values

    def _encoded(self, name: str, values: Array) -> Array:
        desc, (scale, shift) = self._desc, precision.data_qparams(self._attr)
        if self._operation.scheme != "static" or name not in self._operation.graph.narrow:
            return values
        values = np.clip(values, *precision.RANGES[self._operation.data_type])
        terms = 2 if is_sequence(name) and desc.direction == "bidirectional_sum" else 1
        return precision.dequantize(values, scale, terms * shift) if desc.tensors[name].data_type == "f32" else values


def _plan(desc: RnnDesc, attr: Attributes, engine: Engine) -> Plan | str:
    if reason := precision.objection(desc, attr):
        return reason
    operation = Operation(desc, attr)
    for name, tensor in desc.tensors.items():
        if packing := packing_of(tensor):
            types = (tensor.data_type, "bf16" if precision.allows_bf16_products(desc, attr) else None)
            ours = name in operation.matrices and isinstance(packing, strips.Strips) and packing.weave.stored in types
            if not ours or packing != strips.strips_for(operation, name, strips.strips_of(tensor).weave):
                return repack_advice(name)
    return _ReferencePlan(operation)


IMPLEMENTATION = Implementation(_NAME, _plan)
