"""The reference's plan, and how layers and directions meet. Backward runs forward again, so it needs no tape."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from rnnl.cells.compiler.variants import CUTS
from rnnl.descriptors.attr import Attributes
from rnnl.descriptors.memory_desc import MemoryDesc, packing_of
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import VALIDITY, Extent, gradient_name
from rnnl.engines.contract import convert, precision, strips
from rnnl.engines.contract.contents import STAMP_BYTES, Validity, checked_contents
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.plan import Addresses, Entry, Implementation, Plan, repack_advice
from rnnl.engines.memory.buffers import Array, allocate, bytes_at
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.memory.memory import Memory, array_of, wrap
from rnnl.engines.reference.layer import Layer

_NAME = "cpu:ref"


def _timeline(validity: Validity, extent: Extent, backwards: bool) -> tuple[Array, Array]:
    """The valid steps, and the times that a reset precedes: each as (T, N), in the direction's order."""
    times = np.arange(extent.steps if extent.batch else 0)[:, None]
    given = np.full(extent.batch, extent.steps) if validity.steps is None else validity.steps
    if given.ndim == 1:  # lengths
        valid = within = times < given
    else:  # a mask
        valid = given[: len(times)]
        within = np.ones_like(valid)
    resets = within & (False if validity.resets is None else validity.resets[: len(times)])
    if not backwards:
        return valid, resets
    return valid[::-1], np.concatenate([np.zeros_like(resets[:1]), resets[:0:-1]])


def _cuts(valid: Array, resets: Array) -> tuple[Array, Array]:
    """Whether a reset lies between each step and the next valid one or the end, and between the start and the first."""
    cuts = np.zeros((*valid.shape, 1))
    pending = np.zeros(valid.shape[1], bool)
    for step in reversed(range(len(valid))):
        cuts[step, :, 0] = pending
        pending = resets[step] | (pending & ~valid[step])
    return cuts, pending


def _sequences(
    operation: Operation, arrays: Mapping[str, Array], direction: int, backwards: bool, valid: Array
) -> dict[str, Array]:
    """Views of the sequences in a direction's order, and of its half of a concatenated output."""
    views = {}
    for name, array in arrays.items():
        tensor = operation.tensors[name]
        if tensor.is_sequence:
            views[name] = (array[::-1] if backwards else array)[: len(valid)]
            if tensor.is_result and operation.desc.direction == "bidirectional_concat":
                views[name] = np.split(views[name], 2, -1)[direction]
    graph = operation.graph
    for name in {output.tensor for output in graph.outputs} - views.keys():  # which may be left out
        width = sum(graph.nodes[output.value].width for output in graph.outputs if output.tensor == name)
        views[name] = np.zeros((*valid.shape, width))
    return views


def _run_direction(
    operation: Operation, extent: Extent, arrays: Mapping[str, Array], validity: Validity, direction: int
) -> None:
    """Run all the layers of one direction, and add its results to ``arrays``."""
    desc, graph = operation.desc, operation.graph
    backwards = direction == 1 or desc.direction == "right2left"
    valid, resets = _timeline(validity, extent, backwards)
    cuts, reset_first = _cuts(valid, resets)
    views = _sequences(operation, arrays, direction, backwards, valid)
    outputs = {output.tensor for output in graph.outputs}
    repeats = []  # for each step, the rows that repeat the output of the step before
    if "masked_output_repeat" in desc.flags:
        repeats = [(step, ~valid[step] & ~resets[step]) for step in range(1, len(valid))]

    layers = []  # each with the sequences that it read
    sequences = views | {CUTS: cuts}
    zero = precision.zero_state(desc, operation.attr)
    for number in range(extent.layers):
        own = {name: array for name, array in arrays.items() if not operation.tensors[name].is_sequence}
        if graph.stacks:
            own = {name: array[number, direction] for name, array in own.items()}
        layer = Layer(operation, own, valid, reset_first)
        results = {name: np.full(views[name].shape, zero) for name in outputs}
        layer.forward(sequences | results)
        layers.append((layer, sequences))
        if graph.stacks:
            sequences = sequences | {graph.inputs[0].tensor: results[graph.outputs[0].tensor]}
    for name, result in results.items():
        for step, rows in repeats:
            result[step, rows] = result[step - 1, rows]
        views[name] += result
    if not operation.is_backward:
        return

    incoming = {name: views[name].copy() for name in map(gradient_name, outputs) if name in views}
    for gradient in incoming.values():
        for step, rows in reversed(repeats):
            gradient[step - 1, rows] += gradient[step, rows]
    shapes = {gradient_name(leaf.tensor): views[leaf.tensor].shape for leaf in graph.inputs if leaf.tensor != CUTS}
    if graph.stacks:  # whose upper layers read zeros for a gradient that is left out
        incoming.setdefault("diff_dst_layer", np.zeros(views["dst_layer"].shape))
    for layer, sequences in reversed(layers):
        results = {name: np.zeros(shape) for name, shape in shapes.items()}
        layer.backward(sequences | incoming | results)
        if graph.stacks:
            incoming = {"diff_dst_layer": results["diff_src_layer"]}
    for name in results.keys() & views.keys():
        views[name] += results[name]


class _ReferencePlan(Plan, Entry):
    """A plan without working state, which is therefore its own entry."""

    tape_format = ""

    def __init__(self, operation: Operation) -> None:
        layouts = {name: tensor.plain_layout() for name, tensor in operation.tensors.items()}
        super().__init__(_NAME, operation.desc, operation.attr, layouts)
        self._operation = operation

    def scratchpad_size(self, extent: Extent) -> int:
        return 0

    def workspace_size(self, extent: Extent) -> int:
        return STAMP_BYTES

    def entry(self, shares_scratchpads: bool = False) -> Entry:
        return self

    def run(self, stream: Stream, steps: int, batch: int, addresses: Addresses, owners: object = None) -> None:
        operation = self._operation
        extent = operation.problem.extent._replace(steps=steps, batch=batch)
        layouts = {name: operation.tensors[name].layout_at(layout, extent) for name, layout in self.layouts.items()}
        layouts["workspace"] = MemoryDesc((STAMP_BYTES,), "u8", "x")
        memories = {
            name: wrap(name, layouts[name], stream.engine, bytes_at(address, layouts[name].size))
            for name, address in zip(self.args, addresses, strict=True)
            if name in layouts
        }
        with checked_contents(operation, self.tape_format, extent, memories) as validity, np.errstate(all="ignore"):
            arrays = {name: self._loaded(name, memories[name]) for name in operation.tensors if name not in VALIDITY}
            for direction in range(extent.directions):
                _run_direction(operation, extent, arrays, validity, direction)
            for name in operation.problem.outputs & arrays.keys():
                array_of(memories[name])[...] = self._encoded(name, arrays[name])

    def _loaded(self, name: str, memory: Memory) -> Array:
        """A tensor's values as float64; zeros for one that this pass computes from nothing."""
        operation = self._operation
        tensor = operation.tensors[name]
        dims = memory.desc.dims
        values = allocate(name, 8 * math.prod(dims)).view(np.float64).reshape(dims)
        is_computed = name in operation.problem.outputs or (tensor.is_result and not tensor.is_gradient)
        if not is_computed or (tensor.is_weight and operation.accumulates):
            values[...] = self._decoded(name, convert.load(memory))
        return values

    def _decoded(self, name: str, values: Array) -> Array:
        """The values as the layers take them: real weights, and in static int8 integer states."""
        operation = self._operation
        data_type = self.layouts[name].data_type
        if name in operation.matrices and data_type == "s8":
            return values.astype(np.float64) / precision.matrix_scales(operation.attr, name, values.shape).array
        if operation.scheme == "static" and name in operation.graph.narrow and data_type == "f32":
            return precision.quantize(values, *precision.data_qparams(operation.attr), operation.data_type)
        return values

    def _encoded(self, name: str, values: Array) -> Array:
        """The layers' results as the caller's tensor holds them."""
        operation = self._operation
        if operation.scheme != "static" or name not in operation.graph.narrow:
            return values
        values = np.clip(values, *precision.RANGES[operation.data_type])
        if self.layouts[name].data_type != "f32":
            return values
        scale, shift = precision.data_qparams(operation.attr)
        terms = 2 if operation.tensors[name].is_sequence and self.desc.direction == "bidirectional_sum" else 1
        return precision.dequantize(values, scale, terms * shift)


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
