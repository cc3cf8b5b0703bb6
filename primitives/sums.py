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
    """It takes two terms and their sum, which may be one of them."""
    trace, tensors = (
        Trace(sum_of_inputs(2, layout.dims[2])),
        dict.fromkeys(("src_layer.0", "src_layer.1", "dst_layer"), layout),
    )
    desc = CellDesc(
        "sum", trace, PropKind.forward_inference, Direction.left2right, tensors, Extent(*layout.dims[:2]), DataType.f32
    )
    return PrimitiveDesc(desc, engine)._plan
