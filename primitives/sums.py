"""The sum of some sequences, as a cell without states, so that every engine has it."""

from __future__ import annotations

import functools

from rnnl.cells.graph import sum_of_inputs
from rnnl.cells.tracing.trace import Trace
from rnnl.descriptors.cell_desc import CellDesc
from rnnl.descriptors.enums import DataType, Direction, PropKind
from rnnl.descriptors.memory_desc import MemoryDesc
from rnnl.descriptors.tensors import Extent
from rnnl.engines.contract.plan import Plan
from rnnl.engines.memory.engine import Engine
from rnnl.primitives.primitive_desc import PrimitiveDesc


@functools.lru_cache(maxsize=64)
def adder(layout: MemoryDesc, engine: Engine) -> Plan:
    """The plan whose arguments are two terms and their sum, which may be one of the terms."""
    steps, batch, width = layout.dims
    trace = Trace(sum_of_inputs(2, width))
    tensors = dict.fromkeys(("src_layer.0", "src_layer.1", "dst_layer"), layout)
    extent = Extent(steps, batch)
    desc = CellDesc("sum", trace, PropKind.forward_inference, Direction.left2right, tensors, extent, DataType.f32)
    return PrimitiveDesc(desc, engine)._plan
