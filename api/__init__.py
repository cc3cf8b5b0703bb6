"""Recurrent-network primitives with oneDNN's programming model.

The names here are the public API. The subpackages are private.
"""

import typing as _typing

from rnnl import ops as ops
from rnnl.base.errors import Error, InvalidArguments, OutOfMemory, Unimplemented
from rnnl.cells.kinds import Activation, CellKind
from rnnl.cells.options import CellOptions
from rnnl.descriptors.attr import PrimitiveAttr
from rnnl.descriptors.constructors import (
    augru_backward_desc,
    augru_forward_desc,
    gru_backward_desc,
    gru_forward_desc,
    lbr_augru_backward_desc,
    lbr_augru_forward_desc,
    lbr_gru_backward_desc,
    lbr_gru_forward_desc,
    lstm_backward_desc,
    lstm_forward_desc,
    vanilla_rnn_backward_desc,
    vanilla_rnn_forward_desc,
)
from rnnl.descriptors.enums import (
    DataType,
    Direction,
    EngineKind,
    FormatKind,
    FormatTag,
    FpmathMode,
    PropKind,
    Query,
    RnnFlags,
    ScratchpadMode,
)
from rnnl.descriptors.memory_desc import RUNTIME_DIM, MemoryDesc
from rnnl.descriptors.rnn_desc import RnnDesc
from rnnl.engines.memory.engine import Engine, Stream
from rnnl.engines.memory.memory import Memory
from rnnl.engines.system import forks as _forks
from rnnl.frontends.cell import Cell
from rnnl.frontends.migrations import names as _pickles
from rnnl.frontends.model.layer import Layer
from rnnl.frontends.model.model import Model, load
from rnnl.frontends.model.report import LayerReport, Report
from rnnl.frontends.quantize.quantizer import quantize
from rnnl.frontends.shared.packages import MissingPackage
from rnnl.frontends.shared.usage import usage
from rnnl.frontends.switch.frameworks import disable, enable
from rnnl.primitives.cache import get_primitive_cache_capacity, set_primitive_cache_capacity
from rnnl.primitives.dropout import dropout
from rnnl.primitives.primitive import Primitive
from rnnl.primitives.primitive_desc import PrimitiveDesc
from rnnl.primitives.reorder import Reorder, reorder

if _typing.TYPE_CHECKING:
    from rnnl.frontends.importers.keras.importer import from_keras
    from rnnl.frontends.importers.onnx.importer import from_onnx
    from rnnl.frontends.importers.torch.importer import from_torch
else:

    def __getattr__(name: str) -> object:
        """Loads an importer on first use. They would be a sixth of every program's import."""
        if name not in ("from_keras", "from_onnx", "from_torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importer = getattr(_forks.imported(f"rnnl.frontends.importers.{name.removeprefix('from_')}.importer"), name)
        importer.__module__ = __name__  # which pickles store
        globals()[name] = importer
        return importer

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "RUNTIME_DIM",
    "Activation",
    "Cell",
    "CellKind",
    "CellOptions",
    "DataType",
    "Direction",
    "Engine",
    "EngineKind",
    "Error",
    "FormatKind",
    "FormatTag",
    "FpmathMode",
    "InvalidArguments",
    "Layer",
    "LayerReport",
    "Memory",
    "MemoryDesc",
    "MissingPackage",
    "Model",
    "OutOfMemory",
    "Primitive",
    "PrimitiveAttr",
    "PrimitiveDesc",
    "PropKind",
    "Query",
    "Reorder",
    "Report",
    "RnnDesc",
    "RnnFlags",
    "ScratchpadMode",
    "Stream",
    "Unimplemented",
    "augru_backward_desc",
    "augru_forward_desc",
    "disable",
    "dropout",
    "enable",
    "from_keras",
    "from_onnx",
    "from_torch",
    "get_primitive_cache_capacity",
    "gru_backward_desc",
    "gru_forward_desc",
    "lbr_augru_backward_desc",
    "lbr_augru_forward_desc",
    "lbr_gru_backward_desc",
    "lbr_gru_forward_desc",
    "load",
    "lstm_backward_desc",
    "lstm_forward_desc",
    "quantize",
    "reorder",
    "set_primitive_cache_capacity",
    "usage",
    "vanilla_rnn_backward_desc",
    "vanilla_rnn_forward_desc",
]

_pickles.publish(__name__)
