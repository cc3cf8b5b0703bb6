"""``torch.nn.RNN``, ``LSTM`` and ``GRU``, their cells and users' own, on rnnl's primitives."""

from rnnl.frontends.shared.packages import require_release as _require_release

try:
    import torch as _torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'rnnl.frontends.torch needs PyTorch: pip install torch, or pip install ".[torch]" in a clone', name="torch"
    ) from None
else:
    _require_release(_torch, (2, 5), "rnnl.frontends.torch")

from rnnl.frontends.migrations import names as _pickles
from rnnl.frontends.torch.int8.modules import Int8Cell, Int8Recurrent
from rnnl.frontends.torch.int8.quantizing import quantize
from rnnl.frontends.torch.modules.cells import GRUCell, LSTMCell, RNNCell
from rnnl.frontends.torch.modules.conversion import convert
from rnnl.frontends.torch.modules.layers import GRU, LSTM, RNN
from rnnl.frontends.torch.modules.subclasses import restore_subclass
from rnnl.frontends.torch.scan.module import Scan
from rnnl.frontends.torch.support.tensors import ShapeError

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "Int8Cell",
    "Int8Recurrent",
    "LSTMCell",
    "RNNCell",
    "Scan",
    "ShapeError",
    "convert",
    "quantize",
]

_pickles.publish(__name__)
restore_subclass.__module__ = __name__  # only pickles call it, by a name that must never change
