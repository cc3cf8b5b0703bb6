"""What ``rnnl.enable`` does to ONNX Runtime: it replaces the step of ``InferenceSession`` that opens the model.

The class itself stays, so it makes no difference when a program imported it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from rnnl.engines.system import forks
from rnnl.frontends.onnx import releases

_STEP = "_create_inference_session"

releases.minor_version()  # which refuses an old one, before anything is changed


def switch_on() -> Callable[[], None]:
    stock = getattr(InferenceSession, _STEP)

    @functools.wraps(stock)
    def create(self: Any, *arguments: Any, **keywords: Any) -> None:
        # Imported late, as rnnl's own session may be what imports ONNX Runtime.
        forks.imported("rnnl.frontends.onnx.adopting").create(self, stock, *arguments, **keywords)

    setattr(InferenceSession, _STEP, create)
    return functools.partial(setattr, InferenceSession, _STEP, stock)
