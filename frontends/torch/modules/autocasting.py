"""The types that ``torch.nn``'s recurrent modules give under autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnl.frontends.torch.modules.form import Form
from rnnl.frontends.torch.support.tensors import DATA_TYPES


def is_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and x.dtype in DATA_TYPES


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """The tensor in this type. As under autocast, float64 stays as it is, and so does what is no float tensor."""
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.dtype in DATA_TYPES else tensor


def result_types(form: Form, x: Tensor, initial: Sequence[Tensor], is_ragged: bool) -> list[torch.dtype]:
    """The types of the output, unless this is a cell, and of the final states. Ragged rows differ in length.

    cuDNN and oneDNN take everything in the narrow type. Otherwise only products are narrow, so a state that is carried
    over outside them, as a GRU's h and an LSTM's c are, keeps a wider type.
    """
    narrow = torch.get_autocast_dtype(x.device.type)
    carried = (initial[-1] if initial else x).dtype
    is_fusable = form.mode == "LSTM" and not (form.is_cell or form.projection or is_ragged)
    if (
        carried == narrow
        or not x.is_cpu
        or form.mode not in ("LSTM", "GRU")
        or (is_fusable and _onednn_takes(x.dtype, torch.is_grad_enabled()))
    ):
        h = c = narrow
    else:
        h = narrow if form.projection else torch.float32
        c = torch.float32
    states = [h, c] if form.mode == "LSTM" else [h]
    return states if form.is_cell else [h, *states]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _onednn_takes(dtype: torch.dtype, is_grad_enabled: bool) -> bool:
    """Whether ``torch.nn.LSTM`` hands an input of this type to oneDNN."""
    onednn: Any = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled):
        return False
    if dtype == torch.float16:
        return not is_grad_enabled and bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
