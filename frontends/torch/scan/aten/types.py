"""PyTorch's types on traced arrays, whose arithmetic is all f32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rnnl.cells.tracing.algebra import checked
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory.buffers import dtype_of
from rnnl.frontends.torch.support.tensors import DATA_TYPES

Function = Callable[..., Any]


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype.is_floating_point:
        return dtype_of(DATA_TYPES.get(dtype, DataType.f32))
    return np.dtype(bool if dtype == torch.bool else np.int64)


def cast(x: Any, dtype: torch.dtype) -> Any:
    """A copy in another type. Integers of every size are traced as int64, with a test of their own type's range."""
    if dtype.is_floating_point or dtype == torch.bool:
        return x.astype(numpy_type(dtype))
    return checked(x.astype(np.int64), False, np.dtype(str(dtype).removeprefix("torch.")))


def in_type(x: Any, dtype: torch.dtype) -> Any:
    """An operator's result, as the kind of number that PyTorch gives. Floats are not rounded to 16 bits."""
    if dtype.is_floating_point:
        return x if x.dtype.kind in "fV" else x.astype(np.float32)
    return x if x.dtype == numpy_type(dtype) and dtype in (torch.bool, torch.int64) else cast(x, dtype)
