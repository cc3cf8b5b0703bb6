"""Block: the layers of a Model that one primitive runs, with their weights packed once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.enums import DataType
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.descriptors.tensors import MATRICES, VALIDITY, kind_of
from rnnl.engines.runtime.engine import Engine
from rnnl.engines.runtime.memory import Memory
from rnnl.frontends.models.layer import STATES, Layer
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import reorder


class Variant(NamedTuple):
    """What differs between the calls of one block, besides T and N."""

    validity: tuple[str, ...] = ()  # of seq_lengths, mask and resets
    tag: str = "tnc"


class Block:
    def __init__(self, layers: Sequence[Layer], first_row: int, data_type: DataType, engine: Engine) -> None:
        self.layers, self._data_type, self._engine = layers, data_type, engine
        self.rows = range(first_row, first_row + len(layers) * layers[0].directions)  # of the model's L·D states
        self._ready: dict[Variant, tuple[Primitive, dict[str, Memory]]] = {}
        self._packed: dict[tuple[str, MemoryDesc], Memory] = {}
        self.impl_info = self._describe(Variant()).impl_info

    def prepared(self, variant: Variant) -> tuple[Primitive, dict[str, Memory]]:
        """The primitive and its weights. Threads that race here at worst do the work twice."""
        if variant not in self._ready:
            pd = self._describe(variant)
            weights = {name: self._weights(name, pd.arg_desc(name)) for name in self.layers[0].weights}
            self._ready[variant] = Primitive(pd), weights
        return self._ready[variant]

    def _weights(self, name: str, desc: MemoryDesc) -> Memory:
        if (name, desc) not in self._packed:
            stacked = np.stack([layer.weights[name] for layer in self.layers])
            self._packed[name, desc] = reorder(stacked, Memory(desc, self._engine))
        return self._packed[name, desc]

    def _describe(self, variant: Variant) -> PrimitiveDesc:
        layer, count = self.layers[0], len(self.layers)
        tensors = {
            name: MemoryDesc((RUNTIME_DIM, RUNTIME_DIM, channels), self._data_type, variant.tag)
            for name, channels in (("src_layer", layer.input_size), ("dst_layer", layer.output_size))
        }
        for name, array in layer.weights.items():
            data_type = "s8" if name in layer.scales else self._data_type if name in MATRICES else "f32"
            tensors[name] = MemoryDesc((count, *array.shape), data_type)
        for name, channels, data_type in zip(STATES, layer.state_sizes, (self._data_type, "f32")):
            state = MemoryDesc((count, layer.directions, RUNTIME_DIM, channels), data_type, "ldnc")
            tensors[name] = tensors[name.replace("src", "dst")] = state
        for name in variant.validity:
            axes, tag = kind_of(name)
            tensors[name] = MemoryDesc([RUNTIME_DIM] * len(axes), VALIDITY[name], tag)
        options = dict(layer.options[0])
        flags = options.pop("flags", None)
        attr = PrimitiveAttr()
        if layer.scales:
            attr.set_rnn_dynamic_qparams(
                **{name: np.stack([each.scales[name] for each in self.layers]) for name in layer.scales}
            )
        desc = RnnDesc(layer.cell, "forward_inference", layer.direction, tensors | options, flags)
        return PrimitiveDesc(desc, self._engine, attr)


def stages_of(layers: Sequence[Layer], data_type: DataType, engine: Engine) -> Iterator[list[Block]]:
    """The blocks in order. A stage has two where the directions differ in options; their outputs are concatenated."""
    row = 0
    for _, equal in itertools.groupby(layers, _stacking_key):
        stack = list(equal)
        first = stack[0]
        if first.options[0] == first.options[-1]:
            yield [Block(stack, row, data_type, engine)]
        else:
            yield [Block([first.one_direction(d)], row + d, data_type, engine) for d in range(2)]
        row += len(stack) * first.directions


def _stacking_key(layer: Layer) -> object:
    """Equal for neighbours that one primitive can run. It would keep two directions apart, where a Model joins them."""
    if layer.directions == 2:
        return object()
    shapes = {name: array.shape for name, array in layer.weights.items()}
    return layer.cell, layer.direction, layer.options, shapes, sorted(layer.scales)
