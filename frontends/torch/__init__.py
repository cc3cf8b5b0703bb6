"""``torch.nn.RNN``, ``LSTM`` and ``GRU`` on rnnl's primitives."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        'rnnl.frontends.torch needs PyTorch: pip install torch, or pip install ".[torch]" in a clone', name="torch"
    ) from None

from rnnl.frontends import pickles as _pickles
from rnnl.frontends.torch.modules import GRU, LSTM, RNN, ShapeError, convert
from rnnl.frontends.torch.scan.module import Scan

__all__ = ["GRU", "LSTM", "RNN", "Scan", "ShapeError", "convert"]

_pickles.publish(__name__)
