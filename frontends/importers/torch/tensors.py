"""The tensors of a checkpoint, without PyTorch. Their values are read from the file only when they are asked for."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnnl.base.errors import InvalidArguments, mismatch
from rnnl.engines.memory.buffers import Array
from rnnl.engines.system import forks

# PyTorch's classes of storage, without "Storage", and NumPy's names of their elements.
_ELEMENTS = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "Untyped": "uint8",
    "QInt32": "int32",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_READABLE = re.compile(r"b?float\d+|float8_\w+|u?int(8|16|32|64)")
_PER_CHANNEL = ("torch.per_channel_affine", "torch.per_channel_affine_float_qparams")


class _Sealed:
    """A pickle cannot change an object of this class after its checks."""

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a tensor or a storage takes no state")


@dataclass(frozen=True, eq=False)
class Storage(_Sealed):
    """The bytes that one or more tensors lie in."""

    kind: str  # a key of _ELEMENTS
    size: int  # in bytes
    read: Callable[[], bytes]
    is_swapped: bool = False  # whether the file's byte order is not this machine's
    start: int = 0  # in what ``read`` returns

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.kind)


def element_bytes(kind: str) -> int:
    return _numpy_type(_ELEMENTS[kind]).itemsize


@dataclass(frozen=True, eq=False)
class StoredTensor(_Sealed):
    """A view of a storage. The offset and the strides count elements."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool = False
    quantization: tuple[Any, ...] | None = None  # the scheme, scales, zero points and, if per channel, the axis

    def __post_init__(self) -> None:
        if min(self.offset, *self.shape, *self.strides, 0) < 0 or len(self.shape) != len(self.strides):
            raise ValueError("a tensor has a malformed offset, shape or strides")
        if all(self.shape) and _READABLE.fullmatch(self.dtype):
            last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
            if (last + 1) * _numpy_type(self.dtype).itemsize > self.storage.size:
                raise ValueError("a tensor reaches beyond its storage")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def read(self, name: str) -> Array:
        """The values, in f32 unless they are plain integers. ``name`` is that of the tensor, for errors."""
        try:
            with np.errstate(all="ignore"):
                array = self._elements(name)
                if self.quantization is not None:
                    array = _dequantized(name, array, *self.quantization)
                if "float" in array.dtype.name:
                    array = array.astype(np.float32)
                return -array if self.is_negated else array
        except InvalidArguments:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError) as error:
            raise InvalidArguments(f"{name} is damaged: {error}") from None

    def _elements(self, name: str) -> Array:
        if not _READABLE.fullmatch(self.dtype):  # so its bounds were not checked either
            raise mismatch(name, "dense float values", self.dtype)
        dtype = _numpy_type(self.dtype)
        if not all(self.shape):
            return np.empty(self.shape, dtype)
        bits = np.dtype(f"u{dtype.itemsize}")  # bf16 and float8 have no byte order in NumPy
        stored = bits.newbyteorder() if self.storage.is_swapped else bits
        start = self.storage.start + self.offset * bits.itemsize
        strides = [stride * bits.itemsize if size > 1 else 0 for size, stride in zip(self.shape, self.strides)]
        data = self.storage.read()
        if len(data) < self.storage.start + self.storage.size:
            raise ValueError("its storage is shorter than the file says")
        view: Array = np.ndarray(self.shape, stored, data, start, strides)
        return view.astype(bits, copy=False).view(dtype)


def _numpy_type(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        scalar: type[np.generic] = getattr(forks.imported("ml_dtypes"), name)
        return np.dtype(scalar)
    return np.dtype(name)


def _dequantized(name: str, integers: Array, scheme: Any, scales: Any, zero_points: Any, axis: Any = None) -> Array:
    if scheme.name == "torch.per_tensor_affine":
        return (integers.astype(np.float32) - operator.index(zero_points)) * np.float32(float(scales))
    if scheme.name not in _PER_CHANNEL:
        raise mismatch(name, "affine quantization", scheme.name)
    shape = [1] * integers.ndim
    shape[axis] = integers.shape[axis]
    scales, zero_points = (
        np.reshape(part._elements(name) if isinstance(part, StoredTensor) else list(map(float, part)), shape)
        for part in (scales, zero_points)
    )
    return np.asarray((integers.astype(np.float64) - zero_points) * scales)


def _tensor(
    storage: Storage, offset: Any, shape: Any, strides: Any, dtype: str = "", flags: Any = None
) -> StoredTensor:
    if not isinstance(storage, Storage):
        raise TypeError("a tensor has no storage")
    is_packed = storage.kind in ("QUInt4x2", "QUInt2x4")  # several elements in a byte
    return StoredTensor(
        storage,
        dtype or (storage.kind if is_packed else _ELEMENTS[storage.kind]),
        operator.index(offset),
        tuple(map(operator.index, shape)),
        tuple(map(operator.index, strides)),
        is_negated=bool(flags and flags.get("neg")),
    )


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, flags: Any = None) -> Any:
    return _tensor(storage, offset, shape, strides, flags=flags)


def _tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    name = dtype.name.removeprefix("torch.")
    if name.startswith("float8") and not hasattr(forks.imported("ml_dtypes"), name):
        name = dtype.name  # which is not readable
    return _tensor(storage, offset, shape, strides, name, flags)


def _quantized_tensor(storage: Any, offset: Any, shape: Any, strides: Any, quantization: Any, *_: Any) -> Any:
    return replace(_tensor(storage, offset, shape, strides), quantization=tuple(quantization))


def _tensor_with_attributes(rebuild: Any, cls: Any, arguments: Any, _attributes: Any) -> Any:
    """The tensor if its class is PyTorch's own. A subclass may mean something else by its values."""
    if cls.name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return rebuild(*arguments)
    subclass = cls()
    subclass.name = f"torch._tensor._rebuild_from_type with {cls.name}"
    return subclass


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


# What takes the place of the functions by which PyTorch pickles tensors.
BUILDERS: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": lambda storage, offset, shape, strides: _tensor(storage, offset, shape, strides),
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_qtensor": _quantized_tensor,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
}
