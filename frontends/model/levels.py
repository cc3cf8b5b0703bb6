"""A Model's layers as the parts of a stack, with their weights packed once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rnnl.descriptors.attr import PrimitiveAttr, frozen
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import MATRICES, TENSORS
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine
from rnnl.engines.memory.memory import Memory
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.state import StateLayout
from rnnl.frontends.shared.packed_stack import PackedStack
from rnnl.frontends.shared.runner import Runner
from rnnl.frontends.shared.stacks import Part, Stack
from rnnl.primitives.reorder import reorder_once


class Levels:
    def __init__(
        self, layers: Sequence[Layer], states: StateLayout, data_type: DataType, engine: Engine, exact: bool
    ) -> None:
        """``exact`` asks for the float64 reference."""
        levels = list(_levels(layers))
        self._layers = [group for level in levels for _, group in level]
        parts = tuple(tuple(_part(group, data_type, *states.find(row)) for row, group in level) for level in levels)
        self._stack = Stack(parts, engine, (data_type, DataType.f32), on_reference=exact)
        self.packed = PackedStack()
        self.ready: dict[tuple[str, ...], tuple[Runner, list[int]]] = {}
        self.impl_info = tuple(pd.impl_info for pd in Runner(self._stack).descs())

    def prepare(self, tag: str, *validity: str, has_initial: bool = True) -> tuple[Runner, list[int]]:
        """The runner and the addresses of its weights. Threads that race here at worst do the work twice."""
        runner = self.runner(tag, *validity, has_initial=has_initial)
        weights = self.packed.addresses(runner, self._pack)
        runner.inference  # noqa: B018, which compiles
        return self.ready.setdefault((tag, *validity), (runner, weights)) if has_initial else (runner, weights)

    def runner(self, tag: str, *validity: str, has_initial: bool = True) -> Runner:
        return Runner(self._stack._replace(tag=tag, validity=validity, has_initial=has_initial))

    def arrays(self) -> list[Array]:
        """The weights before they are packed, in a runner's order."""
        parts = [part for level in self._stack.levels for part in level]
        return [self._stacked(number, name) for number, part in enumerate(parts) for name, _ in part.weights]

    def _pack(self, number: int, name: str, layout: MemoryDesc) -> Memory:
        return reorder_once(self._stacked(number, name), Memory(layout, self._stack.engine))

    def _stacked(self, number: int, name: str) -> Array:
        arrays = [layer.weights[name] for layer in self._layers[number]]
        return np.stack(arrays) if len(arrays) > 1 else arrays[0][None]  # which needs no copy


def _part(layers: Sequence[Layer], data_type: DataType, state: int, row: int) -> Part:
    layer = layers[0]
    attr = PrimitiveAttr()
    types = {name: "s8" if name in layer.scales else data_type if name in MATRICES else "f32" for name in layer.weights}
    weights = [
        (name, MemoryDesc((len(layers), *layer.weights[name].shape), types[name])) for name in TENSORS if name in types
    ]
    if layer.scales:
        attr.set_rnn_dynamic_qparams(
            **{name: np.stack([each.scales[name] for each in layers]) for name in layer.scales}
        )
    return Part(layer.cell, layer.direction, tuple(weights), tuple(layer.options[0].items()), frozen(attr), state, row)


def _levels(layers: Sequence[Layer]) -> Iterator[list[tuple[int, list[Layer]]]]:
    """The layers of each part, with its first row among the states. Directions that differ in options are two parts."""
    row = 0
    for _, equal in itertools.groupby(layers, _stacking_key):
        group = list(equal)
        first = group[0]
        if first.options[0] == first.options[-1]:
            yield [(row, group)]
        else:
            yield [(row + direction, [first.one_direction(direction)]) for direction in range(2)]
        row += len(group) * first.directions


def _stacking_key(layer: Layer) -> object:
    """A value that is equal for neighbouring layers which one primitive can run."""
    if layer.directions == 2:  # a primitive keeps the directions apart between layers, where a Model joins them
        return object()
    shapes = {name: array.shape for name, array in layer.weights.items()}
    return layer.cell, layer.direction, layer.options, shapes, sorted(layer.scales)
