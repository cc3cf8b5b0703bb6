"""Callers' values as checked NumPy arrays, and new arrays for results."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import ml_dtypes
import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.cells.tracing.arrays import Symbolic
from rnnl.engines.memory.buffers import Array, allocate
from rnnl.frontends.shared.arguments import extremes

DType = np.dtype[Any]
P = ParamSpec("P")
R = TypeVar("R")

F32 = np.dtype(np.float32)
DATA_TYPES = {F32: "f32", np.dtype(np.float16): "f16", np.dtype(ml_dtypes.bfloat16): "bf16"}

_SMALL = 4096  # elements. To align so few would cost more than it saves
_ZERO = np.zeros(1, np.clongdouble)  # the bytes of every absent gradient
_ZERO.flags.writeable = False


def raw_op(function: Callable[P, R]) -> Callable[P, R]:
    """The function, with its default for each argument that is given as None, as in ``tf.raw_ops``."""
    parameters = inspect.signature(function).parameters
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }
    defaults_by_position = {position: defaults.get(name) for position, name in enumerate(parameters)}

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> R:
        for value in (*args, *kwargs.values()):
            if value is None:
                break
        else:
            return function(*args, **kwargs)
        ordered: Any = [defaults_by_position.get(i) if value is None else value for i, value in enumerate(args)]
        named: Any = {name: defaults.get(name) if value is None else value for name, value in kwargs.items()}
        return function(*ordered, **named)

    return operation


def as_dtype(name: str, value: Any) -> DType:
    """The NumPy type for anything that NumPy takes as one, or for a ``tf.DType``."""
    try:
        if value is not None:
            return np.dtype(getattr(value, "as_numpy_dtype", value))  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name}: expected a data type, got {value!r}")


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in DATA_TYPES


def working_type(name: str, dtype: DType) -> DType:
    """The type in which the primitives compute on data of type ``dtype``."""
    if dtype in DATA_TYPES:
        return dtype
    if dtype != np.float64:
        raise mismatch(name, "float32, float16, bfloat16 or float64", dtype)
    return F32


def tensor(name: str, value: Any, dtype: DType | None = None, shape: tuple[int, ...] | None = None) -> Array:
    """``value`` as an array. As in TensorFlow, Python's numbers take ``dtype`` or float32, but arrays must have it."""
    if type(value) is np.ndarray and (shape is None or value.shape == shape):  # the usual call, by a shorter way
        own = value.dtype
        if (own is dtype or dtype is None) and (own is F32 or own.kind in "biufc"):
            return value
    try:
        array: Array = value if isinstance(value, Symbolic) else np.asarray(value)  # type: ignore[assignment]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArguments(f"{name}: cannot make an array of this {type(value).__name__}: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype not in DATA_TYPES:
        raise mismatch(name, "an array of numbers", type(value).__name__)
    if not hasattr(value, "dtype"):
        if dtype is None:
            array = array.astype(F32) if array.dtype == np.float64 else array
        elif np.can_cast(array.dtype, F32 if is_float(dtype) else dtype, "same_kind") or not array.size:
            array = array.astype(dtype)
    if dtype is not None and array.dtype != dtype:
        raise mismatch(name, f"type {dtype}", array.dtype)
    if shape is not None and array.shape != shape:
        raise mismatch(name, f"shape {shape}", array.shape)
    return array


def checked_lengths(name: str, value: Any, steps: int, rows: int, wrong_type: type[Exception]) -> Array | None:
    """A private int32 copy of the lengths, or None if no sequence is shorter than T."""
    lengths = tensor(name, value, shape=(rows,))
    if rows and lengths.dtype.kind not in "iu":
        raise wrong_type(f"{name}: expected int32 or int64, got {lengths.dtype}")
    shortest, longest = extremes(lengths) if rows else (steps, steps)
    if shortest < 0 or longest > steps:
        row = int(np.argmax((lengths < 0) | (lengths > steps)))
        raise mismatch(name, f"lengths from 0 to T = {steps}", f"{lengths[row]} in row {row}")
    return lengths.astype(np.int32) if shortest < steps else None


def checked_flags(name: str, value: Any, steps: int, rows: int, time_major: bool) -> Array | None:
    """A mask or resets, laid out like the inputs, as a private (T, N) array of bool."""
    if value is None:
        return None
    flags = tensor(name, value)
    shape = (steps, rows) if time_major else (rows, steps)
    if flags.shape not in (shape, (*shape, 1)):
        raise mismatch(name, f"shape {shape} or {(*shape, 1)}", flags.shape)
    return np.ascontiguousarray(swap_unless(time_major, flags.reshape(shape) != 0))


def swap_unless(time_major: bool, array: Array) -> Array:
    """A view with T and N swapped, unless ``time_major``: from the caller's order to (T, N), or back."""
    return array if time_major else array.swapaxes(0, 1)


def empty(shape: Sequence[int], dtype: Any) -> Array:
    """An uninitialized array. Unless small, it begins on a cache line, so that no vector of a kernel straddles two."""
    count = math.prod(shape)
    if count <= _SMALL:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, allocate("an array", count * np.dtype(dtype).itemsize, transient=True))


def absent_like(array: Array) -> Array:
    """A gradient that was given as None: zeros that take no memory, cannot be written, and are known in any view."""
    return np.ndarray(array.shape, array.dtype, _ZERO, 0, (0,) * array.ndim)


def is_absent(gradient: Array) -> bool:
    return gradient.base is _ZERO


def present(gradient: Array) -> Array:
    """The gradient as an ordinary array, for a user's code."""
    return np.zeros(gradient.shape, gradient.dtype) if is_absent(gradient) else gradient
