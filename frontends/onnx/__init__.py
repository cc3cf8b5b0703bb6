"""ONNX: a back end for the recurrent operators, and a session of ONNX Runtime that runs them on rnnl."""

import importlib.util
from typing import TYPE_CHECKING, Any

from rnnl.frontends.shared.packages import require

if not TYPE_CHECKING:
    require("onnx", "rnnl.frontends.onnx")

from rnnl.frontends.onnx.backend import Backend

__all__ = ["Backend", "InferenceSession"]

if TYPE_CHECKING:
    from rnnl.frontends.onnx.session import InferenceSession
else:
    if not importlib.util.find_spec("onnxruntime"):
        __all__.remove("InferenceSession")

    def __getattr__(name: str) -> Any:
        """The back end needs no ONNX Runtime."""
        if name != "InferenceSession":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require("onnxruntime", f"{__name__}.{name}")
        return require(f"{__name__}.session", name).InferenceSession
