"""Checks of the arguments that the front ends on NumPy arrays share."""

from __future__ import annotations

from typing import Any

import numpy as np

from rnnl.base.errors import instance, mismatch
from rnnl.engines.memory import loans
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine


def checked_engine(engine: Engine | str | None) -> Engine:
    if engine is None or isinstance(engine, str):
        return Engine("cpu" if engine is None else engine)
    return instance("engine", engine, Engine)


def real_array(name: str, values: Any) -> Array:
    if type(values) is np.ndarray:
        array = values
    elif isinstance(values, np.ma.MaskedArray):
        raise mismatch(name, "a plain array", "a masked array, whose mask would be ignored")
    elif loans.is_tensor(values) and values._is_zerotensor():  # early releases of PyTorch would give NumPy garbage
        raise mismatch(name, "a tensor that holds its values", "a ZeroTensor, which has no storage; use .clone()")
    else:
        try:
            array = np.asarray(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise mismatch(name, "an array of real numbers", f"{type(values).__name__} ({error})") from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise mismatch(name, "an array of real numbers", array.dtype if array.ndim else type(values).__name__)
    return array


def checked_validity(
    lengths: Any, mask: Any, resets: Any, shape: tuple[int, ...], batch_first: bool = False
) -> dict[str, Array]:
    """The primitive's arguments for those that are given, each a new array. ``shape`` has the first two axes of x."""
    if mask is not None and lengths is not None:
        raise mismatch("lengths and mask", "at most one of them", "both")
    checked = {} if lengths is None else {"seq_lengths": _lengths(lengths, *shape[:: -1 if batch_first else 1])}
    for name, given in (("mask", mask), ("resets", resets)):
        if given is not None:
            flags = real_array(name, given)
            if flags.shape != shape:
                raise mismatch(name, f"shape {'(N, T)' if batch_first else '(T, N)'} = {shape}", flags.shape)
            checked[name] = np.not_equal(flags.T if batch_first else flags, 0, order="C").view(np.uint8)
    return checked


def _lengths(given: Any, steps: int, batch: int) -> Array:
    lengths = real_array("lengths", given)
    if lengths.shape != (batch,) or (batch and lengths.dtype.kind not in "iu"):
        raise mismatch("lengths", f"integers of shape (N,) = ({batch},)", f"{lengths.dtype} of shape {lengths.shape}")
    if batch and lengths.astype(np.uint64).max() > steps:  # negative ones are huge as unsigned
        row = int(np.argmax((lengths < 0) | (lengths.astype(np.uint64) > steps)))
        raise mismatch("lengths", f"lengths from 0 to T = {steps}", f"{lengths[row]} in row {row}")
    return lengths.astype(np.int32)
