"""An ONNX back end for the RNN, LSTM and GRU operators. Their weights may be inputs of the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from rnnl.base.errors import InvalidArguments, Unimplemented, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.frontends.importers.onnx.graph import CASTS, FILLS, RESHAPING, Graph, Node, initializers
from rnnl.frontends.importers.onnx.int8 import is_marked, restored
from rnnl.frontends.importers.onnx.node import INPUTS, OPERATORS, WEIGHTS, is_batch_first, layer_of
from rnnl.frontends.importers.onnx.values import QUANTIZERS, Values, evaluate
from rnnl.frontends.model.model import Model
from rnnl.frontends.shared.arguments import real_array

# What exporters put around and between recurrent nodes. ONNX's own evaluator runs these.
_GLUE = {*RESHAPING, *CASTS, *FILLS, *QUANTIZERS, "Constant", "Shape", "Gather", "Slice", "Split", "Concat", "Expand"}
_GLUE |= {"Tile", "Mul", "Equal", "Where"}  # with which PyTorch spreads a state and computes shapes
_KINDS = {"CPU": "cpu", "CUDA": "gpu"}


class Backend(base.Backend):
    """Runs graphs of recurrent nodes and of the operators that rearrange their tensors."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.partition(":")
        return kind in _KINDS and (index or "0").isdecimal() and int(index or 0) < Engine.count(_KINDS[kind])

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device) and not _unsupported_operators(Graph(model))

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise Unimplemented(f"device: there is no {device}; expected CPU, or CUDA where rnnl has a GPU engine")
        graph = Graph(model)
        if names := ", ".join(_unsupported_operators(graph)):
            raise Unimplemented(f"this back end has no {names}; rnnl.from_onnx imports the recurrent part")
        kind, _, index = device.partition(":")
        return _Prepared(graph, Engine(_KINDS[kind], int(index or 0)))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        ends = (
            [onnx.helper.make_empty_tensor_value_info(n) for n in names if n] for names in (node.input, node.output)
        )
        return cls.prepare(onnx.helper.make_model(onnx.helper.make_graph([node], "node", *ends)), device).run(inputs)  # type: ignore[arg-type]


def _unsupported_operators(graph: Graph) -> list[str]:
    return sorted({node.op for node in graph.nodes if not is_marked(node)} - {*OPERATORS, *_GLUE})


class _Prepared(base.BackendRep):
    def __init__(self, graph: Graph, engine: Engine) -> None:
        self._graph = graph
        self._engine = engine
        proto = graph.model.graph
        self._constants = {name: graph.array(tensor) for name, tensor in initializers(proto).items()}
        self._inputs = [value.name for value in proto.input]
        self._required = [name for name in self._inputs if name not in self._constants]
        self._outputs = [value.name for value in proto.output]
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._models: dict[int, Model] = {}  # with the file's own weights, so packed once

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """``inputs`` are in the graph's order, or in a mapping by name. Those with an initializer may be left out."""
        feeds = self._feeds(inputs)
        values = self._constants | feeds
        fed = set(feeds)  # the names of what depends on a feed
        for node in self._graph.nodes:
            if unknown := [name for name in node.proto.input if name and name not in values]:
                raise InvalidArguments(f"{node.name}: nothing before it makes its input {unknown[0]}")
            arguments = [values[name] if name else None for name in node.proto.input]
            if node.op in OPERATORS:
                own = not any(name in fed for role, name in zip(INPUTS, node.proto.input) if role in WEIGHTS)
                results = self._recurrent(node, arguments, own)
            else:
                results = evaluate(self._graph, node, arguments)
            values.update(zip(node.proto.output, results))
            if fed.intersection(node.proto.input):
                fed.update(filter(None, node.proto.output))
        return tuple.__new__(self._results, [values[name] for name in self._outputs])

    def _feeds(self, inputs: Any) -> dict[str, Array]:
        optional = [name for name in self._inputs if name in self._constants]
        wanted = f"one for each of {self._required}"
        if optional:
            wanted += f", and perhaps for {optional}"
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, Sequence) else [inputs]
            names = self._required if len(inputs) == len(self._required) else self._inputs[: len(inputs)]
            if len(names) != len(inputs) or not set(self._required) <= set(names):
                raise mismatch("inputs", wanted, len(inputs))
            inputs = dict(zip(names, inputs))
        if not set(self._required) <= inputs.keys() <= set(self._inputs):
            raise mismatch("inputs", wanted, list(inputs))
        return {name: real_array(name, value) for name, value in inputs.items()}

    def _recurrent(self, node: Node, arguments: Sequence[Array | None], own_weights: bool) -> list[Array]:
        given = {name: value for name, value in zip(INPUTS, arguments) if value is not None}
        x = given["X"]
        batch_first = is_batch_first(node)
        if x.dtype == np.float64:
            raise Unimplemented(f"{node.name}: X is double, and rnnl computes in float")
        if x.ndim != 3:
            raise mismatch(f"X of {node.name}", "3 dims", x.shape)
        model = self._model(node, given, own_weights)
        layer = model.layers[0]
        batch = x.shape[0 if batch_first else 1]
        zeros = np.zeros((layer.directions, batch, layer.state_sizes[0]), np.float32)
        states = [
            zeros if name not in given else given[name].swapaxes(0, 1) if batch_first else given[name]
            for name in ("initial_h", "initial_c")
        ]
        has_c = layer.cell == "lstm"
        y, last = model(x, states if has_c else states[0], lengths=given.get("sequence_lens"), batch_first=batch_first)
        y = y.reshape(*y.shape[:2], layer.directions, zeros.shape[2])
        finals = last if has_c else [last]
        results = [y, *(state.swapaxes(0, 1) for state in finals)] if batch_first else [y.swapaxes(1, 2), *finals]
        return [np.ascontiguousarray(result, x.dtype) for result in results]

    def _model(self, node: Node, given: Mapping[str, Array], own_weights: bool) -> Model:
        if own_weights and id(node) in self._models:
            return self._models[id(node)]
        layer = layer_of(node, {name: given[name] for name in WEIGHTS if name in given})
        if not own_weights:
            return Model([layer], self._engine)
        self._models[id(node)] = Model([restored(layer, node, Values(self._graph))], self._engine)
        return self._models[id(node)]
