"""bf16 through DLPack, which NumPy refuses: the capsule travels as uint16, with its type code changed on the way."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

_UINT, _BFLOAT = 1, 4
# Where a capsule of each name holds its DLTensor, and where that holds the type's code, bits and lanes.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_TYPE_OFFSET = 20

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _recode(capsule: object, old: int, new: int) -> bool:
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        return False
    kind = (ctypes.c_uint8 * 2).from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _TYPE_OFFSET)
    if list(kind) != [old, 16]:
        return False
    kind[0] = new
    return True


class _Relay:
    def __init__(self, source: Any) -> None:
        self._source, self.recoded = source, False

    def __dlpack__(self, **options: Any) -> object:
        capsule = self._source.__dlpack__(**options)
        self.recoded = _recode(capsule, _BFLOAT, _UINT)
        return capsule


def take(source: Any) -> tuple[NDArray[Any], bool]:
    """An array over the bytes of ``source``, and whether it is bf16 in the guise of uint16."""
    try:
        return np.from_dlpack(source), False
    except (BufferError, RuntimeError):
        relay: Any = _Relay(source)
        return np.from_dlpack(relay), relay.recoded


def give(array: NDArray[Any], **options: Any) -> object:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _recode(capsule, _UINT, _BFLOAT)
    return capsule
