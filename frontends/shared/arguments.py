"""Checks of the arguments that the front ends share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, instance, mismatch
from rnnl.engines.memory import loans
from rnnl.engines.memory.buffers import Array
from rnnl.engines.memory.engine import Engine, _default_threads


def checked_engine(engine: Engine | str | None) -> Engine:
    if type(engine) is Engine:
        return engine
    if engine is None:
        return _cpu_engine(_default_threads())
    return Engine(engine) if isinstance(engine, str) else instance("engine", engine, Engine)


@functools.lru_cache(maxsize=16)
def _cpu_engine(threads: int) -> Engine:
    return Engine("cpu", threads=threads)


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


def check_not_both(lengths: object, mask: object) -> None:
    if mask is not None and lengths is not None:
        raise mismatch("lengths and mask", "at most one of them", "both")


def check_validity(
    name: str,
    shape: Sequence[int],
    dtype: object,
    axes: str,
    expected: Sequence[int],
    error: type[InvalidArguments] = InvalidArguments,
    is_integer: bool = True,
) -> None:
    """Raises ``error`` unless the lengths, the mask or the resets, of any framework, have the ``expected`` shape.

    ``axes`` spells that shape for the message. Lengths must also be integers. ``torch.compile`` can read this.
    """
    if name == "lengths" and (shape != expected or not is_integer):
        raise error(
            f"lengths: expected integers of shape {axes} = {tuple(expected)}, got {dtype} of shape {tuple(shape)}"
        )
    if shape != expected:
        raise error(f"{name}: expected shape {axes} = {tuple(expected)}, got {tuple(shape)}")


def checked_validity(
    lengths: Any, mask: Any, resets: Any, shape: tuple[int, ...], batch_first: bool = False
) -> dict[str, Array]:
    """The primitive's arguments for those that are given, each a new array. ``shape`` has the first two axes of x."""
    check_not_both(lengths, mask)
    checked = {}
    if lengths is not None:
        steps, batch = shape[::-1] if batch_first else shape
        checked["seq_lengths"] = _lengths(lengths, steps, batch)
    for name, given in (("mask", mask), ("resets", resets)):
        if given is not None:
            flags = real_array(name, given)
            check_validity(name, flags.shape, flags.dtype, "(N, T)" if batch_first else "(T, N)", shape)
            checked[name] = np.not_equal(flags.T if batch_first else flags, 0, order="C").view(np.uint8)
    return checked


def valid_steps(validity: Mapping[str, Array], steps: int, batch: int) -> Array:
    """The (T, N) truths that the lengths or the mask among a primitive's arguments stand for."""
    if "mask" in validity:
        return validity["mask"].view(bool)
    return np.less.outer(np.arange(steps), validity.get("seq_lengths", np.full(batch, steps)))


def extremes(lengths: Array) -> tuple[int, int]:
    """The least and the greatest of one or more integers. For a few, Python finds them sooner than NumPy."""
    if len(lengths) > 64:
        return int(lengths.min()), int(lengths.max())
    ordered = sorted(lengths.tolist())
    return ordered[0], ordered[-1]


def _lengths(given: Any, steps: int, batch: int) -> Array:
    lengths = real_array("lengths", given)
    is_integer = lengths.dtype.kind in "iu" or not batch  # NumPy takes an empty list for floats
    check_validity("lengths", lengths.shape, lengths.dtype, "(N,)", (batch,), is_integer=is_integer)
    shortest, longest = extremes(lengths) if batch else (0, 0)
    if shortest < 0 or longest > steps:
        row = int(np.argmax((lengths < 0) | (lengths.astype(np.uint64) > steps)))
        raise mismatch("lengths", f"lengths from 0 to T = {steps}", f"{lengths[row]} in row {row}")
    return lengths.astype(np.int32)
