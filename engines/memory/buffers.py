"""Host bytes as NumPy arrays: allocated, or borrowed from another library without a copy."""

import ctypes
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnl.base.errors import InvalidArguments, OutOfMemory, mismatch
from rnnl.descriptors.enums import DataType
from rnnl.engines.memory import dlpack, loans
from rnnl.engines.system import forks, machine

Array = NDArray[Any]

CACHE_LINE = 64
HUGE_PAGE = 2 << 20

_DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "s32": np.dtype(np.int32),
    "s8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
}

# All of memory, counted from just past the header that every Python object has.
_WORDS = memoryview((ctypes.c_char * (1 << 62)).from_address(object.__basicsize__)).cast("B").cast("Q")


def dtype_of(data_type: DataType) -> np.dtype[Any]:
    if data_type not in _DTYPES:
        _DTYPES[data_type] = np.dtype(forks.imported("ml_dtypes").bfloat16)
    return _DTYPES[data_type]


def address_of(array: Array) -> int:
    """The address of an array's first element.

    It is read from the array object, whose first field it is in NumPy's ABI: ``array.ctypes.data`` takes as long as a
    small step. ``_check_address_of`` makes sure at import that the two agree.
    """
    return _WORDS[id(array) >> 3]


def addresses_of(arrays: Iterable[Array]) -> list[int]:
    return [_WORDS[id(array) >> 3] for array in arrays]


def _check_address_of() -> None:
    probe = np.empty(2, np.uint8)[1:]
    if address_of(probe) != probe.ctypes.data:
        raise ImportError(f"rnnl cannot find the data of arrays with this build of Python and NumPy {np.__version__}")


_check_address_of()


def bytes_at(address: int, size: int) -> Array:
    """An array over memory that it does not own."""
    interface = {"version": 3, "data": (address or CACHE_LINE, False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))  # which takes no null pointer


def allocate(name: str, size: int, *, transient: bool = False) -> Array:
    """Zeroed bytes on a cache line. Large ones lie on huge pages, which spread evenly over a core's L2.

    ``transient`` ones, for a single call, are neither zeroed nor on huge pages: that would cost a small call as much
    as its work. ``name`` is for the error, if there is not enough memory.
    """
    if size > machine.memory_bytes():
        raise OutOfMemory(f"{name}: cannot allocate {size} bytes; the machine has {machine.memory_bytes()}")
    alignment = HUGE_PAGE if size >= HUGE_PAGE // 8 and not transient else CACHE_LINE
    try:
        # NumPy asks for huge pages from 4 MiB on. The slack is never touched, so it costs addresses only.
        raw = (np.empty if transient else np.zeros)(size + 2 * alignment, np.uint8)
    except MemoryError:
        raise OutOfMemory(f"{name}: cannot allocate {size} bytes") from None
    start = -address_of(raw) % alignment
    return raw[start : start + size]


def borrow(name: str, data: Any) -> Array:
    """An array over the very bytes of ``data``."""
    if isinstance(data, np.ndarray):
        # Not np.ma.MaskedArray: that imports on first use, and a child forked meanwhile would wait for ever.
        if hasattr(data, "recordmask"):
            raise mismatch(name, "a plain array", "a masked array, whose mask would be ignored")
        return data.view(np.ndarray)  # ours, so that a later change of the caller's shape does not reach it
    try:
        if loans.is_tensor(data):
            loans.check_tensor(name, data)
        elif hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] == dlpack.MANAGED:
            raise mismatch(name, "host memory for a CPU engine", "a CUDA array in managed memory")
        if hasattr(data, "__dlpack__"):
            array, is_bf16 = dlpack.take(data)
            return array.view(dtype_of(DataType.bf16)) if is_bf16 else array
        if not hasattr(data, "__cuda_array_interface__"):
            return np.asarray(memoryview(data))
    except InvalidArguments:
        raise
    except TypeError:
        raise mismatch(name, "an array (DLPack or the buffer protocol)", type(data).__name__) from None
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArguments(f"{name}: cannot use the memory of this {type(data).__name__}: {error}") from None
    raise mismatch(name, "host memory for a CPU engine", "a CUDA array")
