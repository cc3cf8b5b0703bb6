"""One layer of one direction, forward and backward: its graph, evaluated node by node and step by step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.cells.graph import Graph, Node
from rnnl.cells.operations import Op, unhandled
from rnnl.descriptors.tensors import gradient_name
from rnnl.engines.contract import precision
from rnnl.engines.contract.operation import Operation
from rnnl.engines.contract.strips import seen_through
from rnnl.engines.memory.buffers import Array

Tensors = Mapping[str, Array]


def _rows(index: Array, lookup: Node) -> Any:
    """The rows of a table that a broadcast index names, or else the nearest."""
    return np.nan_to_num(index[:, 0]).clip(0, lookup.window.shape[0] - 1).astype(np.intp)


class Layer:
    """``tensors`` has this layer's states, weights and their gradients, with real values; some may be missing.

    Sequences are given in the direction's order, and static int8 ones hold the integers.
    """

    def __init__(self, operation: Operation, tensors: Tensors, valid: Array, reset_first: Array) -> None:
        """``valid`` is (T, N). ``reset_first`` marks the rows in which a reset precedes the first valid step."""
        self._operation = operation
        self._tensors = tensors
        self._valid = valid
        self._reset_first = reset_first
        self._history: dict[int, list[Any]] = {}

    def forward(self, sequences: Tensors) -> None:
        graph = self._operation.passes.differentiated[0] if self._operation.is_backward else self._operation.graph
        states = self._initial(graph)
        self._restart(graph, states)
        for step in range(len(self._valid)):
            values = self._step(graph, step, sequences, states, lambda node: None)
            if self._operation.is_backward:
                self._history[step] = values
        self._deliver(graph, states)

    def backward(self, sequences: Tensors) -> None:
        forward, graph = self._operation.passes.differentiated
        states = self._initial(graph)
        tensors = self._tensors
        previous = {state.source: state.value for state in forward.states}
        for step, kept in reversed(self._history.items()):

            def recalled(node: Node, kept: list[Any] = kept) -> Any:
                return kept[forward.taped[node.integer] if node.op is Op.taped else previous[node.tensor]]

            values = self._step(graph, step, sequences, states, recalled)
            for window, value in graph.totals:
                if (gradient := gradient_name(window.tensor)) in tensors:
                    node, target = graph.nodes[value], seen_through(tensors[gradient], window)
                    if node.op is Op.put:
                        np.add.at(target, _rows(values[node.args[1]], node), values[value])
                    else:
                        target += values[value].sum(0)
            for window, operand, planes in graph.outers:
                for plane, value in enumerate(planes):
                    target = seen_through(tensors[gradient_name(window.tensor)], window[0, :, plane])
                    target += values[operand].T @ values[value]
        self._restart(graph, states)
        self._deliver(graph, states)

    def _initial(self, graph: Graph) -> list[Array]:
        states = []
        for state in graph.states:
            width = graph.nodes[state.value].width
            zero = precision.zero_state(self._operation.desc, self._operation.attr) * (state.name in graph.narrow)
            states.append(np.full((self._valid.shape[1], width), zero))
            if state.source in self._tensors:
                states[-1][...] = self._tensors[state.source][:, state.start : state.start + width]
        return states

    def _restart(self, graph: Graph, states: Sequence[Array]) -> None:
        zero = precision.zero_state(self._operation.desc, self._operation.attr)
        for state, values in zip(graph.states, states):
            if self._operation.restarts(state):
                values[self._reset_first] = zero * (state.name in graph.narrow)

    def _deliver(self, graph: Graph, states: Sequence[Array]) -> None:
        for state, values in zip(graph.states, states):
            if state.target in self._tensors:
                self._tensors[state.target][:, state.start : state.start + values.shape[1]] = values

    def _step(
        self, graph: Graph, step: int, sequences: Tensors, states: Sequence[Array], recalled: Callable[[Node], Any]
    ) -> list[Any]:
        rows = self._valid[step]
        values = list[Any]()
        for node in graph.nodes:
            op, args, width, _ = node
            if op is Op.input:
                value = sequences[node.tensor][step, rows, node.channel : node.channel + width]
            elif op is Op.state:
                value = states[node.integer][rows]
            elif op in (Op.taped, Op.previous):
                value = recalled(node)
            else:
                value = self._computed(node, [values[arg] for arg in args])
            values.append(value if op is Op.products else np.broadcast_to(value, (int(np.count_nonzero(rows)), width)))
        for state, current in zip(graph.states, states):
            current[rows] = values[state.next]
        for tensor, start, output in graph.outputs:
            if tensor in sequences:
                sequences[tensor][step, rows, start : start + graph.nodes[output].width] = values[output]
        return values

    def _computed(self, node: Node, args: list[Any]) -> Any:
        op, _, width, _ = node
        if op.is_elementwise:
            return op.compute(*args, *([] if node.option is None else [node.option]))
        if op in (Op.literal, Op.number):
            return node.real
        if op is Op.vector:
            window = node.window
            return seen_through(self._tensors[window.tensor], window) if window.tensor in self._tensors else 0.0
        if op is Op.products:
            window = node.window
            operands = np.stack([self._as_multiplied(arg, window.tensor) for arg in args], 1)
            return np.tensordot(operands, seen_through(self._tensors[window.tensor], window))
        if op is Op.shift:
            units = np.arange(width) + node.integer
            return np.where((units >= 0) & (units < args[0].shape[1]), args[0].take(units, 1, mode="clip"), 0)
        if op is Op.take:
            return seen_through(self._tensors[node.window.tensor], node.window)[_rows(args[0], node)]
        if op is Op.view:
            return args[0][:, node.pattern.places()]
        if op.has_pattern:
            combine, neutral = (np.add, -0.0) if op is Op.fold else (np.maximum, -np.inf)
            folded = np.full((len(args[0]), width), neutral)
            combine.at(folded.T, node.pattern.places(), args[0].T)
            return folded
        if op.is_reduction:
            return getattr(args[0], op)(1, keepdims=True)
        if op is Op.plane:
            return args[0][:, node.integer]
        return args[0] if op in (Op.broadcast, Op.put) else unhandled(op, "the reference engine")

    def _as_multiplied(self, rows: Array, matrix: str) -> Any:
        attr = self._operation.attr
        if self._operation.scheme == "static":
            scale, shift = precision.data_qparams(attr)
            return (rows - shift) * (1 / scale)
        if self._operation.scheme == "dynamic" and precision.matrix_has_scales(attr, matrix):
            step = np.abs(rows).max(1, keepdims=True, initial=precision.SMALLEST_PEAK) / 127
            return np.rint(rows / step) * step
        return rows
